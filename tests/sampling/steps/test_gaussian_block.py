"""Gaussian blocks: the detection, the quadratic form against the density, and draws against quadrature."""

import threading

import numpy as np
import pytest
from scipy import linalg, special, stats

from bugs2pymc import semantics
from bugs2pymc.analysis.dependencies import NO_INDEX, get_log_density_term
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.graph import Role
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.patterns.gaussian_blocks import find_gaussian_block
from bugs2pymc.patterns.quadratic_form import number_variables
from bugs2pymc.sampling.compound.window_exchange import WindowExchange
from bugs2pymc.sampling.planning import Planner, force_candidate
from bugs2pymc.sampling.steps.gaussian.layout import build_layout
from bugs2pymc.sampling.steps.gaussian.symbolic_factor import analyze_pattern
from bugs2pymc.sampling.steps.gaussian.whitening import factorize_matrix
from tests.sampling.compound.checks import assert_mean, sample_model

# A path of four areas, a triangle, and an area without neighbours.
MAP = {"adj": [2, 1, 3, 2, 4, 3, 6, 7, 5, 7, 5, 6], "num": [1, 2, 2, 1, 2, 2, 2, 0], "w": np.ones(12)}
ADJACENCY = np.zeros((8, 8))
ADJACENCY[np.repeat(np.arange(8), MAP["num"]), np.array(MAP["adj"]) - 1] = 1
LAPLACIAN = np.diag(MAP["num"]) - ADJACENCY
Y = np.array([0.3, 1.9, 2.4, 3.0, -0.5, 0.2, 2.2, 1.0])
DATA = {**MAP, "y": Y, "A": ADJACENCY, "D": np.diag(np.add(MAP["num"], 1.0)), "ones": np.ones(8), "t": np.arange(8.0)}
OBSERVATIONS = "for (i in 1:8) { y[i] ~ dnorm(a + rho * u[i], tau) }; a ~ dflat()"
HYPERPRIORS = "tau ~ dgamma(1, 1); rho ~ dunif(0, 0.4)"


def load_graph(body, data=DATA):
    return semantics.load_model(f"model {{ {body} }}", data).graph


@pytest.mark.parametrize(
    ("prior", "expected_names"),
    [
        ("u[1] ~ dnorm(0, 1); for (i in 2:8) { u[i] ~ dnorm(b * u[i - 1], 1) }; b ~ dnorm(0, 1)", {"a", "u"}),
        ("for (i in 1:8) { u[i] ~ dnorm(b, exp(c)) }; b ~ dnorm(0, 1); c ~ dnorm(0, 1)", {"a", "b", "u"}),
        ("u[1] ~ dnorm(0, 1); for (i in 2:8) { u[i] ~ dnorm(sin(u[i - 1]), 1) }", {"a"}),
        ("for (i in 1:8) { u[i] ~ dnorm(0, 1) T(0, ) }", {"a"}),
        ("for (i in 1:8) { u[i] ~ dnorm(0, 1); v[i] ~ dunif(u[i], 9); t[i] ~ dnorm(v[i], 1) }", {"a"}),
    ],
)
def test_block_has_only_jointly_gaussian_nodes(prior, expected_names):
    assert find_gaussian_block(load_graph(f"{OBSERVATIONS}; {HYPERPRIORS}; {prior}")).names == expected_names


@pytest.mark.parametrize(
    "prior",
    [
        "u[1:8] ~ car.normal(adj[], w[], num[], tau)",
        "u[1:8] ~ car.proper(t[], w[], adj[], num[], ones[], tau, rho)",
        "u[1:8] ~ spatial.exp(t[], t[], ones[], tau, rho, 1)",
        "u[1:8] ~ dmnorm(a * t, tau * (D - rho * A))",
        "u[1:8] ~ dmnorm.vcov(t, D - rho * A)",
        "u[1:8] ~ drw1(tau, t + 1)",
        "u[1] <- 2; u[2] ~ dnorm(0, 1); for (i in 3:8) { u[i] ~ dnorm(2 * u[i - 1] - rho * u[i - 2], tau / i) }",
        "u[1:8] <- A %*% b / tau; for (i in 1:8) { b[i] ~ dnorm(rho, tau); ones[i] ~ dlnorm(b[i], 3) }",
        "u[1:8] <- s[1, ] - s[2, ]; s[1:2, 1:8] ~ mv.car(adj[], w[], num[], D[1:2, 1:2] - rho * A[1:2, 1:2])",
    ],
)
def test_quadratic_form_is_the_log_density(prior):
    graph = load_graph(f"{OBSERVATIONS}; {HYPERPRIORS}; {prior}")
    block = find_gaussian_block(graph)
    form, values = build_layout(block).form, ValueStore(graph, 5)
    points = np.c_[np.random.default_rng(0).normal(size=(5, form.size)), np.ones(5)]
    values["tau"][:], values["rho"][:] = 1.7, 0.3
    for name, indices in number_variables(block)[0].items():
        is_unknown = np.isnan(graph.arrays[name].known_values.ravel())
        values[name][:, is_unknown] = np.where(indices == NO_INDEX, 0, points[:, indices])[:, is_unknown]
    compute_variables(graph, values)
    expected = sum(evaluate_expr(get_log_density_term(s), values).sum(axis=1) for s in get_density_statements(graph))
    factors = np.concatenate([[1], *(evaluate_expr(output.value, values)[0].ravel() for output in form.outputs)])
    entries = form.entries
    weights = form.compute_weights(np.zeros(0), np.zeros(0)) * factors[entries.products].prod(axis=1)
    weights[entries.rows == entries.columns] /= 2
    actual = -(points[:, entries.rows] * points[:, entries.columns]) @ weights
    assert len(block.statements) > 1
    np.testing.assert_allclose(np.diff(actual), np.diff(expected))


def test_sparse_factor_equals_dense_factor():
    rng = np.random.default_rng(0)
    lower = np.tril(rng.normal(size=(40, 40)) * (rng.random((40, 40)) < 0.15), -1)
    matrix = lower + lower.T + 9 * np.eye(40)
    rows, columns = np.tril(matrix).nonzero()
    symbolic = analyze_pattern(40, rows, columns)
    factor = np.zeros(len(symbolic.rows))
    factor[symbolic.find_entries(rows, columns)] = matrix[rows, columns]
    log_jacobian = factorize_matrix(factor, symbolic.column_starts, symbolic.rows, *symbolic.updates, np.zeros(40))
    order = np.argsort(symbolic.ranks)
    expected = np.linalg.cholesky(matrix[np.ix_(order, order)])
    np.fill_diagonal(expected, 1 / np.diag(expected))
    assert set(symbolic.updates[1][:, 2]) == {1, 4}
    np.testing.assert_allclose(factor, expected[symbolic.rows, symbolic.columns], atol=1e-12)
    np.testing.assert_allclose(log_jacobian, -np.linalg.slogdet(matrix)[1] / 2)


def sample_block(body, data, monitor):
    with force_candidate("Gaussian block"):
        return sample_model(f"model {{ {body} }}", data, monitor=monitor)


def test_field_with_islands_matches_quadrature():
    fit = sample_block(
        """for (i in 1:8) { y[i] ~ dnorm(a + u[i], noise) }; u[1:8] ~ car.normal(adj[], w[], num[], tau)
        a ~ dflat(); tau ~ dgamma(2, 1); noise ~ dgamma(2, 1)""",
        {**MAP, "y": Y},
        ["tau", "noise", "u"],
    )
    grid = np.exp(np.linspace(-6, 3.5, 60))
    tau, noise = (values.ravel() for values in np.meshgrid(grid, grid))
    contrasts, field_covariance = linalg.null_space(np.ones((1, 8))), linalg.pinv(LAPLACIAN) / tau[:, None, None]
    covariance = contrasts.T @ field_covariance @ contrasts + np.eye(7) / noise[:, None, None]
    solution = np.matvec(np.linalg.inv(covariance), Y @ contrasts)
    log_likelihood = -(np.linalg.slogdet(covariance)[1] + solution @ (Y @ contrasts)) / 2
    weights = special.softmax(log_likelihood + 2 * np.log(tau * noise) - tau - noise)
    assert_mean(np.log(fit.draws("tau")), weights @ np.log(tau))
    assert_mean(np.log(fit.draws("noise")), weights @ np.log(noise))
    assert_mean(fit.draws("u"), weights @ np.matvec(field_covariance @ contrasts, solution), 1e-12)


def test_walk_without_hyperparameters_matches_closed_form():
    fit = sample_block(
        "for (i in 1:8) { y[i] ~ dnorm(u[i], 2) }; u[1] ~ dflat(); for (i in 2:8) { u[i] ~ dnorm(u[i - 1], 1) }",
        {"y": Y},
        ["u"],
    )
    differences = np.diff(np.eye(8), axis=0)
    covariance = np.linalg.inv(2 * np.eye(8) + differences.T @ differences)
    assert_mean(fit.draws("u"), covariance @ (2 * Y))
    assert_mean((fit.draws("u") - covariance @ (2 * Y)) ** 2, np.diag(covariance))


def test_poisson_walk_matches_importance_sampling():
    counts = np.array([0, 0, 1, 2, 4, 2, 0, 1])
    fit = sample_block(
        """for (i in 1:8) { y[i] ~ dpois(exp(a + u[i])) }; u[1:8] ~ drw1(tau, t)
        a ~ dnorm(0, 4); tau ~ dgamma(3, 1)""",
        {"y": counts, "t": np.arange(1, 9)},
        ["tau", "u"],
    )
    rng, draw_count = np.random.default_rng(0), 600_000
    tau = rng.gamma(3, size=draw_count)
    walks = rng.normal(size=(draw_count, 8)).cumsum(axis=1) / np.sqrt(tau)[:, None]
    walks -= walks.mean(axis=1, keepdims=True)
    means = np.exp(walks + rng.normal(0, 0.5, (draw_count, 1)))
    weights = special.softmax(stats.poisson.logpmf(counts, means).sum(axis=1))
    assert 1 / (weights @ weights) > 10_000  # so the reference has a standard error below 0.005
    assert_mean(np.log(fit.draws("tau")), weights @ np.log(tau), 0.01)
    assert_mean(fit.draws("u"), weights @ walks, 0.01)
    assert_mean(fit.draws("u") ** 2, weights @ walks**2, 0.01)


@pytest.mark.parametrize(
    ("prior", "size", "uses_block"),
    [
        ("u[1] ~ dnorm(0, 1); for (i in 2:n) { u[i] ~ dnorm(u[i - 1], tau) }", 2000, True),
        ("u[1] ~ dnorm(0, 1); for (i in 2:n) { u[i] ~ dnorm(u[i - 1], tau) }", 20, False),
        ("for (i in 1:n) { u[i] ~ dnorm(0, tau) }", 2000, False),
    ],
)
def test_planner_uses_the_block_only_for_large_correlated_nodes(prior, size, uses_block):
    data = {"n": size, "y": np.random.default_rng(0).poisson(3, size)}
    plan = Planner(
        load_graph(f"for (i in 1:n) {{ y[i] ~ dpois(exp(u[i])) }}; tau ~ dexp(1); {prior}", data)
    ).build_plan()
    assert (plan.steps is not None) == uses_block
    assert ("u" in {statement.target.name for statement in plan.graph.get_stochastic(Role.LATENT)}) == uses_block


def test_aborted_exchange_releases_a_waiting_chain():
    exchange = WindowExchange()
    first_index, _ = exchange.add_chain(), exchange.add_chain()
    threading.Thread(target=exchange.abort_exchanges).start()
    with pytest.raises(threading.BrokenBarrierError):
        exchange.exchange_window(first_index, np.zeros((1, 1)))
