"""The forward algorithm, change points and closed-form thinning, compared with enumeration and with SciPy."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from bugs2pymc import semantics
from bugs2pymc.ir.expressions import Call, walk_expressions
from bugs2pymc.ir.interpreter import evaluate_expr
from bugs2pymc.library import markov
from bugs2pymc.runtime import markov_tables
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.plan import build_plan
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.marginalization.discrete import marginalize_chains, marginalize_discrete
from tests.transforms.marginalization.test_discrete_marginalization import (
    NA,
    assert_matches_enumeration,
    build_graph,
    build_values,
    compute_log_density,
    get_discrete_names,
    refine_until_stable,
)

rng = np.random.default_rng(0)
P = rng.dirichlet(np.ones(5), 5)
STATES, COUNTS = range(1, 6), range(8)
CHAIN = "z[1] ~ dcat(P[1, ]); for (t in 2:T) { z[t] ~ dcat(P[z[t - 1], ]) }; a ~ dnorm(0, 1);"
OPEN_POPULATION = """for (i in 1:n) {
    N[i, 1] ~ dpois(rate)
    for (t in 2:T) { S[i, t] ~ dbin(phi, N[i, t - 1]); G[i, t] ~ dpois(%s); N[i, t] <- S[i, t] + G[i, t] }
    for (t in 1:T) { y[i, t] ~ dbin(p, N[i, t]) }
}
rate ~ dexp(1); phi ~ dunif(0, 1); p ~ dunif(0, 1); g ~ dexp(1)"""
SMALL_POPULATION = {"n": 1, "T": 3, "y": [[1, 2, 1]]}, {"rate": 0.1, "phi": 0.6, "p": 0.9, "g": 0.05}
CASES = {
    "hidden Markov": (
        CHAIN + "for (t in 1:T) { y[t] ~ dnorm(a * z[t], 1) }",
        {"T": 5, "P": P, "y": [1, 3, NA, 2, 0.5]},
        {"a": 0.7},
        {"z": STATES},
    ),
    "switching autoregression, with a known state": (
        CHAIN + "for (t in 2:T) { m[t] <- y[t - 1] - a * z[t - 1]; y[t] ~ dnorm(a * z[t] + m[t] / 2, 1) }",
        {"T": 6, "P": P, "y": [1, 3, 4, 2, 0.5, 1], "z": [NA, NA, 2, NA, NA, NA]},
        {"a": 0.7},
        {"z": STATES},
    ),
    "an outlier indicator at each step": (
        CHAIN + "for (t in 1:T) { o[t] ~ dbern(0.2); y[t] ~ dnorm(a * z[t], 1 / (1 + 9 * o[t])) }",
        {"T": 5, "P": P, "y": [1, 3, 9, 2, 0.5]},
        {"a": 0.7},
        {"z": STATES, "o": (0, 1)},
    ),
    "equal chains, states that the data fix, and matrices that change": (
        """for (t in 1:2) { for (j in 1:5) { for (k in 1:5) { w[t, j, k] <- step(k - j) * exp(a * t * (k - j)) } } }
        for (i in 1:2) {
            z[i, 1] ~ dcat(P[1, ])
            for (t in 2:3) { z[i, t] ~ dcat(w[t - 1, z[i, t - 1], ]) }
            for (t in 1:3) { y[i, t] ~ dbern(equals(z[i, t], 3) * 0.8) }
        }
        a ~ dnorm(0, 1)""",
        {"P": P, "y": [[0, 1, 0], [0, 1, 0]]},
        {"a": -0.3},
        {"z": STATES},
    ),
    "constant recruitment": (OPEN_POPULATION % "g", *SMALL_POPULATION, dict.fromkeys("NSG", COUNTS)),
    "recruitment per head": (OPEN_POPULATION % "g * N[i, t - 1]", *SMALL_POPULATION, dict.fromkeys("NSG", COUNTS)),
    "deaths, births and immigrants": (
        """first ~ dpois(0.2); D ~ dbin(q, first); B ~ dpois(0.1 * first); M ~ dpois(0.05)
        second <- first - D + B + M
        y1 ~ dbin(0.6, first); y2 ~ dbin(0.6, second); q ~ dunif(0, 1)""",
        {"y1": 1, "y2": 2},
        {"q": 0.3},
        dict.fromkeys(["first", "D", "B", "M"], range(11)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_enumeration(name):
    text, data, point, ranges = CASES[name]
    assert_matches_enumeration(build_graph(text, **data), point, ranges, marginalize_chains)


def test_reference_implementation_equals_enumeration(monkeypatch):
    monkeypatch.setattr(markov, "IMPLEMENTATIONS", {})
    test_equals_enumeration("equal chains, states that the data fix, and matrices that change")


def run_forward_algorithm(log_initial, log_matrix, log_emissions):
    log_alpha = log_initial + log_emissions[0]
    for log_emission in log_emissions[1:]:
        log_alpha = special.logsumexp(log_alpha[:, None] + log_matrix, axis=0) + log_emission
    return special.logsumexp(log_alpha)


@pytest.mark.parametrize("state_count", [2, 10, 23])
def test_compiled_density_is_exact_where_probabilities_underflow(state_count):
    """The chain only moves up, and the data favour the last state first. A large `a` makes early states underflow."""
    matrix = np.triu(np.ones((state_count, state_count)))
    matrix /= matrix.sum(axis=1, keepdims=True)
    y = np.repeat([state_count, 1.0], [20, 41]) + np.linspace(0, 0.1, 61)
    text = CHAIN + "for (t in 1:T) { y[t] ~ dnorm(z[t], exp(a)) }"
    model = semantics.load_model(f"model {{ {text} }}", {"T": len(y), "P": matrix, "y": y})
    compiled_model = CompiledModel.from_plan(build_plan(model.graph))

    @np.errstate(divide="ignore")
    def compute_expected(a):
        log_emissions = stats.norm.logpdf(y[:, None], np.arange(1, state_count + 1), np.exp(-a / 2))
        return run_forward_algorithm(np.log(matrix[0]), np.log(matrix), log_emissions) + stats.norm.logpdf(a)

    for a in (-4.0, 0.0, 6.0):
        logp, gradient = compiled_model.density.logp_grad(np.array([a]))
        assert logp == pytest.approx(compute_expected(a), rel=1e-12)
        assert gradient[0] == pytest.approx((compute_expected(a + 1e-5) - compute_expected(a - 1e-5)) / 2e-5, rel=1e-6)
    if state_count == 2:
        states = compiled_model.recover_source_values(np.full((5, 1), 6.0), np.random.default_rng(0))["z"]
        assert (states == 1).all()


@pytest.mark.parametrize("implementations", [markov.IMPLEMENTATIONS, {}], ids=["compiled", "reference"])
def test_truncated_supports_of_a_chain_grow_with_the_posterior(implementations, monkeypatch):
    monkeypatch.setattr(markov, "IMPLEMENTATIONS", implementations)
    y, point = np.array([2, 1, 3]), {"rate": 16, "phi": 0.5, "p": 0.1, "g": 8}
    rewrites = refine_until_stable(build_graph(OPEN_POPULATION % "g", n=1, T=3, y=[y]), point, marginalize_chains)
    N = np.arange(80)
    matrix = stats.binom.pmf(N, N[:, None], 0.5) @ stats.poisson.pmf(N - N[:, None], 8)
    expected = run_forward_algorithm(
        stats.poisson.logpmf(N, 16), np.log(matrix), stats.binom.logpmf(y[:, None], N, 0.1)
    )
    marginal_graph = rewrites[-1].graph
    assert len(rewrites) > 1
    assert compute_log_density(marginal_graph, build_values(marginal_graph, point))[0] == pytest.approx(
        expected - 16 - 8, abs=2e-3
    )


def test_shared_matrices_are_stored_once():
    y = np.random.default_rng(0).poisson(2, (200, 10))
    graph = pipeline.optimize(build_graph(OPEN_POPULATION % "g", n=200, T=10, y=y))[-1].graph
    assert not get_discrete_names(graph)
    assert graph.arrays["log_weights"].size < 5000


@pytest.mark.parametrize(
    ("text", "data"),
    [
        (CHAIN + "for (t in 3:T) { y[t] ~ dnorm(z[t] + z[t - 2], 1) }", {"T": 30, "P": P, "y": np.ones(30)}),
        (OPEN_POPULATION % "g", {"n": 5, "T": 10, "y": np.full((5, 10), 2000)}),
        (
            "N[1] ~ dpois(9); for (t in 2:5) { N[t] ~ dpois(N[t - 1]); y[t] ~ dnorm(log(N[t]), tau) }; tau ~ dexp(1)",
            {"y": np.full(5, 8.0)},
        ),
        (
            """N[1] <- 500; q ~ dunif(0, 1)
            for (t in 2:4) {
                D[t] ~ dbin(q, N[t - 1]); B[t] ~ dpois(1); N[t] <- N[t - 1] - D[t] + B[t]; y[t] ~ dbin(0.01, N[t])
            }""",
            {"y": [NA, 4, 5, 3]},
        ),
        (
            """for (j in 1:2) { k[j] ~ dcat(q) }; b ~ dnorm(0, 1)
            for (t in 1:100) { y[t] ~ dnorm(b * (abs(t - k[1]) + abs(t - k[2]) / 1000), 1) }""",
            {"q": np.ones(100), "y": rng.normal(size=100)},
        ),
    ],
    ids=["second order", "large counts", "counts on another scale", "a large given count", "long sums"],
)
def test_unsuitable_chains_are_not_rewritten(text, data):
    assert marginalize_chains(build_graph(text, **data)) is None


def test_repeated_thinning_equals_enumeration():
    graph = build_graph(
        "N[1] ~ dpois(rate); for (t in 2:4) { N[t] ~ dbin(p[t], N[t - 1]) }; rate ~ dexp(1)",
        N=[NA, NA, NA, 1],
        p=[NA, 0.5, 0.8, 0.3],
    )
    rewrite = assert_matches_enumeration(graph, {"rate": 0.7}, {"N": range(16)})
    assert rewrite.tuner is None


def test_thinning_has_a_closed_form_at_any_depth():
    text = "N[1] ~ dpois(rate); for (t in 2:60) { N[t] ~ dbin(p, N[t - 1]) }; y ~ dbin(p, N[60]); p ~ dunif(0, 1)"
    rewrites = pipeline.optimize(build_graph(text, y=300, rate=1000))
    assert not any(rewrite.tuner for rewrite in rewrites)
    graph = rewrites[-1].graph
    assert compute_log_density(graph, build_values(graph, {"p": 0.98}))[0] == pytest.approx(
        stats.poisson.logpmf(300, 1000 * 0.98**60)
    )


def test_pytensor_forms_equal_the_reference():
    """A tuned translation prints these."""
    text, data, point, _ = CASES["equal chains, states that the data fix, and matrices that change"]
    rewrite = marginalize_chains(build_graph(text, **{**data, "y": [[0, 1, 0], [0, 1, 0], [0, 0, 0]]}))
    values = build_values(rewrite.graph, point)
    _, values = next(rewrite.recover.run_chunks(values, np.random.default_rng(0)))
    (call,) = (
        e
        for s in rewrite.recover.statements
        for e in walk_expressions(*s.inputs)
        if isinstance(e, Call) and e.function is markov.MARKOV_STATES
    )
    args = [evaluate_expr(arg, values) for arg in call.args]
    tensors = [pt.as_tensor(arg[0, 0]) for arg in args]
    outputs = [markov_tables.markov_log_likelihood(*tensors[:3]), markov_tables.markov_states(*tensors)]
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        log_likelihood, states = pytensor.function([], outputs)()
    assert log_likelihood == pytest.approx(markov.MARKOV_LOG_LIKELIHOOD.evaluate_numpy(*args[:3]).item())
    assert np.array_equal(states, evaluate_expr(call, values)[0, 0])


@pytest.mark.parametrize(
    ("offset_prior", "passed_count"),
    [
        ("dcat(q[j, 1:20]); k[j] <- 20 * j - 19", "step(t - k[1]) + (t >= k[2]) + step(t - k[3])"),
        ("dcat(w[j, ]); k[j] <- 1", "sum(step(t - k[]))"),
    ],
)
def test_change_points_in_separate_ranges_are_marginalized_separately(offset_prior, passed_count):
    y, rates = np.random.default_rng(0).poisson(3, 64), np.array([2, 5, 3, 1.0])
    graph = build_graph(
        f"""for (j in 1:3) {{ offset[j] ~ {offset_prior} + offset[j] }}
        for (t in 1:64) {{ y[t] ~ dpois(rate[1 + {passed_count}]) }}
        for (j in 1:4) {{ rate[j] ~ dflat() }}""",
        y=y,
        **({"q": np.ones((3, 20))} if "q[" in offset_prior else {"w": np.repeat(np.eye(3), 20, axis=1)}),
    )
    marginal_graph = marginalize_discrete(graph).graph
    changes = np.indices((20, 20, 20)).reshape(3, -1, 1) + np.array([2, 22, 42])[:, None, None]
    joint = stats.poisson.logpmf(y, rates[(np.arange(1, 65) >= changes).sum(axis=0)]).sum(axis=1)
    assert not get_discrete_names(marginal_graph)
    assert compute_log_density(marginal_graph, build_values(marginal_graph, {"rate": rates}))[0] == pytest.approx(
        special.logsumexp(joint) - np.log(len(joint))
    )
