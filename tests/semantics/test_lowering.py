"""The semantics of programs: node values and the roles of rows."""

import numpy as np
import pytest
from scipy import stats

from bugs2pymc import semantics
from bugs2pymc.analysis import evaluation_plan
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.graph import Role
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.semantics import monitors


def build_graph(body, dialect=None, **data):
    return semantics.load_model(f"model {{ {body} }}", data, dialect=dialect).graph


def evaluate_nodes(graph, **latent_values):
    values = ValueStore(graph)
    for name, value in latent_values.items():
        values[name][:] = np.ravel(value)
    evaluation_plan.compute_variables(graph, values)
    return {name: values.get_readonly(name).reshape(array.shape) for name, array in graph.arrays.items()}


def get_element_names(graph, role):
    return {
        graph.arrays[statement.target.name].format_element(flat_index)
        for statement in graph.get_stochastic(role)
        for flat_index in statement.target.flat_indices.ravel()
    }


MATRIX = np.arange(1.0, 7).reshape(2, 3)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("c(M)", [1, 4, 2, 5, 3, 6]),
        ("M[c(2, 1), c(3, 1)]", [[6, 4], [3, 1]]),
        ("t(M) %*% M[, 1]", [17, 22, 27]),
        ("dim(M[, 1])", [2, 1]),
        ("rep(M[, 1], 2)", [1, 4, 1, 4]),
        ("rep(M[, 1], c(1, 3))", [1, 4, 4, 4]),
        ("max(M[1, ], 2.5)", 3),
        ("sum(M, 1, M[1, 1:2])", 25),
        ("M[1:1, 2:3] * 2", [4, 6]),
        ("length(M) + M[4 / 2, 1]", 10),
        ("-".join(["M[1, 2]"] * 100), 2 - 99 * 2),
        ("M[2, 1]" + " / M[1, 2] * M[1, 2]" * 30 + " / M[1, 2]", 2),
    ],
)
@pytest.mark.parametrize("source", ["A[i, j]", "A[i, j] + zero"], ids=["constant", "random"])
def test_array_expressions(expression, expected, source):
    body = f"zero ~ dnorm(0, 1); for (i in 1:2) {{ for (j in 1:3) {{ M[i, j] <- {source} }} }}; a <- {expression}"
    np.testing.assert_allclose(evaluate_nodes(build_graph(body, "jags", A=MATRIX), zero=0)["a"], expected)


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("sum(x[1:t])", lambda x: x.sum()),
        ("prod(x[1:t] + 1)", lambda x: (x + 1).prod()),
        ("mean(x[1:t])", lambda x: x.mean()),
        ("inprod(x[1:t], x[1:t])", lambda x: x @ x),
        ("max(x[1:t])", lambda x: x.max()),
        ("sum(x[1:t] - mean(x[1:t]) + 1)", len),
        ("sum(sort(x[1:t]))", lambda x: x.sum()),
    ],
)
def test_ragged_ranges(expression, reference):
    x = np.array([0.5, -2, 3, 1.5])
    graph = build_graph(f"for (t in 1:4) {{ x[t] ~ dnorm(0, 1); s[t] <- {expression} }}")
    np.testing.assert_allclose(evaluate_nodes(graph, x=x)["s"], [reference(x[:t]) for t in range(1, 5)])


def test_ragged_sum_lowers_to_one_statement():
    assert len(build_graph("for (t in 1:50) { x[t] ~ dnorm(0, 1); s[t] <- sum(x[1:t]) }").statements) == 2


def test_loop_bounds_fold_from_a_recurrence_in_any_statement_order():
    body = """
        for (g in 1:3) { for (i in (end[g] + 1):end[g + 1]) { group[i] <- g } }
        for (g in 1:3) { end[g + 1] <- end[g] + size[g] }
        end[1] <- 0"""
    assert evaluate_nodes(build_graph(body, size=[2, 0, 3]))["group"].tolist() == [1, 1, 3, 3, 3]


def test_backward_recurrence_is_one_strong_component():
    graph = build_graph("for (t in 1:299) { r[t] <- a * r[t + 1] + 1 }; r[300] <- 0; a ~ dunif(0, 1)")
    assert [len(component.statements) for component in schedule_statements(graph)] == [1, 1]
    assert evaluate_nodes(graph, a=0.5)["r"][0] == pytest.approx(2)


def test_loop_invariant_reduction_has_the_expected_values():
    x = np.random.default_rng(1).normal(size=(3000, 2))
    graph = build_graph("for (i in 1:3000) { for (j in 1:2) { z[i, j] <- x[i, j] - mean(x[, j]) } }", x=x)
    np.testing.assert_allclose(evaluate_nodes(graph)["z"], x - x.mean(axis=0))


def test_roles_are_assigned_per_element():
    body = "x[1] ~ dnorm(0, 1); for (t in 2:4) { x[t] ~ dnorm(x[t - 1], 1) }; for (t in 1:4) { y[t] ~ dnorm(x[t], 1) }"
    graph = build_graph(body, y=[None, 1.0, None, None])
    assert get_element_names(graph, Role.OBSERVED) == {"y[2]"}
    assert get_element_names(graph, Role.LATENT) == {"x[1]", "x[2]"}
    assert get_element_names(graph, Role.GENERATED) == {"x[3]", "x[4]", "y[1]", "y[3]", "y[4]"}


def test_censored_node_is_latent_and_contributes_to_the_deviance():
    graph = build_graph("r ~ dgamma(1, 1); for (i in 1:2) { t[i] ~ dexp(r) C(c[i], ) }", t=[1.5, None], c=[None, 2])
    assert get_element_names(graph, Role.LATENT) == {"r", "t[2]"}
    values = ValueStore(graph)
    values["r"][:], values["t"][:, 1] = 0.7, 9
    distribution = stats.expon(scale=1 / 0.7)
    assert evaluation_plan.compute_deviance(graph, values) == pytest.approx(
        -2 * (distribution.logpdf(1.5) + distribution.logsf(2))
    )


def test_transformed_data_can_be_observed():
    graph = build_graph("z <- sqrt(y); z ~ dnorm(mu, 1); mu ~ dnorm(0, 1)", y=9)
    assert get_element_names(graph, Role.OBSERVED) == {"z"}
    assert graph.arrays["z"].known_values == 3


def test_data_block_is_evaluated_before_the_model():
    model = semantics.load_model(
        "data { n <- length(y); z <- y - mean(y) } model { for (i in 1:n) { z[i] ~ dnorm(0, 1) } }", {"y": [1, 5]}
    )
    assert model.graph.arrays["z"].known_values.tolist() == [-2, 2]


def test_node_functions_use_the_distribution_of_their_argument():
    body = """mu ~ dnorm(0, 1)
        for (i in 1:2) { y[i] ~ dnorm(mu, 4); u[i] <- cumulative(y[i], y[i]); copy[i] <- replicate.post(y[i]) }"""
    graph = build_graph(body, y=[0.1, 0.9])
    np.testing.assert_allclose(evaluate_nodes(graph, mu=0.3)["u"], stats.norm(0.3, 0.5).cdf([0.1, 0.9]))
    assert get_element_names(graph, Role.GENERATED) == {"copy[1]", "copy[2]"}


def test_inverse_with_indices_gives_one_element():
    body = """P[1:2, 1:2] ~ dwish(R[,], 3)
        for (i in 1:2) { for (j in 1:2) { V[i, j] <- inverse(P[,], i, j) } }"""
    values = evaluate_nodes(build_graph(body, R=np.eye(2)), P=np.array([[2.0, 1.0], [1.0, 3.0]]))
    np.testing.assert_allclose(values["V"], [[0.6, -0.2], [-0.2, 0.4]])


def test_dialect_is_inferred_when_only_one_is_valid():
    assert evaluate_nodes(build_graph("a <- sum(x[1:k-1])", x=[1, 2, 4], k=3))["a"] == 3


@pytest.mark.parametrize(
    ("body", "jags", "winbugs"),
    [("a <- trunc(-1.5)", -1, -2), ("for (k in 1:4) { b[k] <- k }; a <- sum(b[2:n-1])", 6, 5)],
)
def test_ambiguous_model_requires_a_dialect(body, jags, winbugs):
    assert [evaluate_nodes(build_graph(body, dialect, n=4))["a"] for dialect in ("jags", "winbugs")] == [jags, winbugs]
    with pytest.raises(BugsError, match="--dialect"):
        build_graph(body, n=4)


@pytest.mark.parametrize(
    "body", ["u ~ dunif(1, 5); a <- trunc(u)", "k ~ dpois(2); a <- equals(k, 1)", "a <- trunc(2.5)"]
)
def test_dialect_is_optional_when_both_agree(body):
    assert "a" in build_graph(body).arrays


def test_monitors_accept_names_elements_and_ranges():
    graph = build_graph("for (i in 1:2) { for (j in 1:3) { p[i, j] ~ dbeta(1, 1) } }; s <- sum(p)")
    indices_by_name = monitors.select_monitors(graph, ["p[2,1]", "p[1,2:3]", "s"])
    assert {name: flat_indices.tolist() for name, flat_indices in indices_by_name.items()} == {"p": [1, 2, 3], "s": [0]}


def test_default_monitors_are_parameters_and_derived_outputs():
    body = "for (i in 1:3) { mu[i] <- a * i; y[i] ~ dnorm(mu[i], tau) }; a ~ dnorm(0, 1); tau ~ dexp(1); v <- 1 / tau"
    assert list(monitors.select_monitors(build_graph(body, y=[1, 2, 3]))) == ["a", "tau", "v"]


def test_2000_statements_and_terms_stay_within_the_recursion_limit():
    body = "\n".join(f"x{k} ~ dnorm({f'x{k - 1}' if k else 0}, 1)" for k in range(2000))
    graph = build_graph(f"{body}\n y ~ dnorm({' + '.join(f'x{k}' for k in range(2000))}, 1)", y=1)
    assert len(graph.get_stochastic(Role.LATENT)) == 2000


def test_dirichlet_density_does_not_renormalize_rounded_proportions():
    graph = build_graph("a ~ dexp(1); y ~ ddirch(c(a, 2, 4))", y=[0.33, 0.33, 0.33])
    values = ValueStore(graph)
    values["a"][:] = 3
    # The normalizing constant is 8! / (2! 1! 3!).
    assert evaluation_plan.compute_deviance(graph, values) == pytest.approx(-2 * np.log(3360 * 0.33**6))
