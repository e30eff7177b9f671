import numpy as np
import pytest

from bugs2pymc.errors import BugsError
from bugs2pymc.initialization.initial_point import find_initial_point
from bugs2pymc.transforms.pipeline import legalize, optimize
from tests.transforms.integrals import NA, build_graph, compute_log_density

VAGUE_PRIOR_MODEL = """a ~ dnorm(0, 1e-6); b ~ dunif(-1000, 1000); tau ~ dgamma(0.001, 0.001); s ~ dunif(0, 1000)
    l ~ dlnorm(0, 1e-6)
    for (i in 1:2) { u[i] ~ dnorm(0, tau); y[i] ~ dnorm(a + b + u[i], l / s) }
    new ~ dgamma(0.001, 0.001)"""

CONSTRAINED_MODELS = {
    "capture histories": (
        """phi ~ dbeta(1, 9); for (i in 1:2) { z[i, 1] <- 1
           for (t in 2:12) { z[i, t] ~ dbern(phi * z[i, t - 1]); y[i, t] ~ dbern(0.5 * z[i, t]) } }""",
        {"y": [[NA, *[0] * 10, 1], [NA, 1, *[0] * 10]]},
    ),
    "survivors": (
        """m ~ dgamma(0.001, 0.001); n[1] ~ dpois(m); y ~ dbin(0.5, n[5])
           for (t in 2:5) { n[t] ~ dbin(0.5, n[t - 1]) }""",
        {"y": 400},
    ),
    "unordered cut points": (
        """for (k in 1:7) { c[k] ~ dnorm(0, 1e-4); q[k] <- ilogit(c[k]) }
           p[1] <- q[1]; p[8] <- 1 - q[7]; for (k in 2:7) { p[k] <- q[k] - q[k - 1] }
           for (i in 1:8) { y[i] ~ dcat(p[]) }""",
        {"y": np.arange(1, 9)},
    ),
    "identity link": (
        "a ~ dnorm(0, 1e-6); b ~ dnorm(0, 1e-6); for (i in 1:20) { y[i] ~ dpois(a + b * (i - 10) * 100) }",
        {"y": np.arange(20)},
    ),
    "a sum": ("for (k in 1:4) { n[k] ~ dbin(0.1, 10) }\n y ~ sum(n[])", {"y": 38}),
    "censoring": ("r ~ dgamma(0.001, 0.001); t ~ dweib(2, r); y ~ dinterval(t, 5000)", {"y": 1}),
    "a censored vector": (
        "m ~ dnorm(0, 1); z[1:2] ~ dmnorm(c(m, m), P); for (j in 1:2) { y[j] ~ dinterval(z[j], 3 * j - 3) }",
        {"y": [0, 1], "P": np.eye(2)},
    ),
    "support far from the prior mean": (
        "m ~ dnorm(0, 1e-6); for (i in 1:2) { y[i] ~ dunif(m - 1, m + 1) }",
        {"y": [700, 701.9]},
    ),
    "nonlinear bound": ("s ~ dnorm(0, 1e-6); y ~ dunif(0, s * s * s)", {"y": 1e6}),
    "multinomial counts": ("n[1:3] ~ dmulti(w[], 30); y ~ dbin(0.5, n[1])", {"y": 25, "w": [1, 5, 5]}),
    "a precision matrix": (
        "P[1:2, 1:2] ~ dwish(R, 2); x[1:2] ~ dmnorm(m, P); y ~ dnorm(x[1], 1)",
        {"y": 1, "m": [0, 0], "R": np.eye(2)},
    ),
}


@pytest.mark.parametrize("transform_pipeline", [None, legalize, optimize])
@pytest.mark.parametrize("case", CONSTRAINED_MODELS)
def test_initial_point_has_positive_density(case, transform_pipeline):
    graph = build_graph(CONSTRAINED_MODELS[case][0], **CONSTRAINED_MODELS[case][1])
    graph = transform_pipeline(graph)[-1].graph if transform_pipeline else graph
    for rng in (None, np.random.default_rng(1)):
        assert np.isfinite(compute_log_density(graph, find_initial_point(graph, {}, rng)))


def test_vague_priors_give_dispersed_unit_scale_values():
    graph = build_graph(VAGUE_PRIOR_MODEL, y=[1, 2])
    initial_points = [find_initial_point(graph, {}, np.random.default_rng(seed)) for seed in range(20)]
    for name in ("a", "b", "u", "tau", "s", "l", "new"):
        values = np.array([initial_point[name][0, 0] for initial_point in initial_points])
        unconstrained_values = values if name in "abu" else np.log(values)
        assert np.abs(unconstrained_values).max() < 2 and unconstrained_values.std() > 0.2


def test_large_covariate_reduces_dispersion():
    graph = build_graph("b ~ dnorm(0, 1e-6); y ~ dpois(exp(b * 200))", y=3)
    assert all(find_initial_point(graph, {}, np.random.default_rng(seed))["b"] * 200 < 6 for seed in range(20))


def test_initial_values_are_kept_and_parents_are_adjusted():
    graph = build_graph("top ~ dexp(0.001); for (i in 1:2) { x[i] ~ dunif(0, top) }\n y ~ dnorm(sum(x), 1)", y=1)
    initial_point = find_initial_point(graph, {"x": np.array([NA, 50])}, np.random.default_rng(0))
    assert initial_point["x"][0, 1] == 50 < initial_point["top"] and not initial_point.replacement_messages


def test_only_infeasible_values_are_replaced_and_reported():
    body = "p ~ dbeta(1, 1); tau ~ dexp(1); for (i in 1:3) { z[i] ~ dbern(p); y[i] ~ dbern(z[i] * exp(-tau)) }"
    initial_point = find_initial_point(
        build_graph(body, y=[0, 1, 0]), {"z": np.zeros(3), "tau": np.array(-1.0), "p": np.array(0.9)}
    )
    assert initial_point["z"].tolist() == [[0, 1, 0]] and initial_point["tau"] > 0 and initial_point["p"] == 0.9
    assert [message.split()[3] for message in sorted(initial_point.replacement_messages)] == ["tau", "z[2]"]


def test_infeasible_data_error_names_node_and_value():
    graph = build_graph("n ~ dbin(0.5, 10); for (i in 1:2) { y[i] ~ dbin(0.5, n) }", y=[3, 12])
    with pytest.raises(BugsError, match=r"make y\[2\] = 12 possible"):
        find_initial_point(graph)


@pytest.mark.parametrize("step", ["x[t] ~ dnorm(m[t], 1)", "x[t] ~ dunif(m[t], m[t] + 1)", "x[t] ~ dpois(m[t] + 1)"])
def test_long_recurrence_has_feasible_initial_point(step):
    graph = build_graph(f"x[1] <- 1; for (t in 2:80) {{ m[t] <- x[t - 1]; {step} }}\n y ~ dnorm(x[80], 1)", y=1)
    assert np.isfinite(compute_log_density(graph, find_initial_point(graph, {}, np.random.default_rng(0))))


@pytest.mark.parametrize(("distribution", "y"), [("dweib(r, 1)", 0), ("dgamma(r, 2)", 0), ("dbeta(2, r)", 1)])
def test_data_on_support_boundary_with_unknown_shape_raise(distribution, y):
    with pytest.raises(BugsError, match=f"make y = {y} possible") as error_info:
        find_initial_point(build_graph(f"r ~ dexp(1); y ~ {distribution}", y=y), {}, np.random.default_rng(0))
    assert "edge of the range" in error_info.value.format_message()


def test_asymmetric_precision_matrix_raises():
    body = "r ~ dunif(-1, 1); P[1, 1] <- 1; P[2, 2] <- 1; P[1, 2] <- r; P[2, 1] <- r / 2; y ~ dmnorm(c(0, 0), P)"
    with pytest.raises(BugsError, match="must be symmetric"):
        find_initial_point(build_graph(body, y=[1, 2]), {}, np.random.default_rng(0))
