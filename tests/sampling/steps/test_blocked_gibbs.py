"""Blocked Gibbs sampling of mixtures, against enumeration of the labels."""

from itertools import product

import numpy as np
import pytest
from scipy import special, stats

from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.ir.interpreter import evaluate_expr
from bugs2pymc.patterns.mixtures import find_mixtures, find_stick_breaking
from bugs2pymc.sampling.planning import Planner, force_candidate
from bugs2pymc.semantics import load_model
from bugs2pymc.transforms.simplification.stick_weights import simplify_stick_weights
from tests.sampling.compound.checks import assert_mean, sample_model
from tests.transforms.integrals import build_graph, build_values, compute_log_density

Y = np.array([-2.0, -1.6, 1.5, 2.5])
LABELS = np.array(list(product(range(5), repeat=4)))
MEMBERSHIP = np.eye(5)[LABELS]  # (labeling, observation, component)
COUNTS = MEMBERSHIP.sum(axis=1)
LATER_COUNTS = 4 - COUNTS.cumsum(axis=1)
RECURSIVE_WEIGHTS = "w[1] <- v[1]  for (k in 2:5) { w[k] <- v[k] * (1 - v[k - 1]) * w[k - 1] / v[k - 1] }"


def assert_label_posterior(fit, masses):
    assert_mean(fit.draws("z")[..., None] == np.arange(1, 6), np.average(MEMBERSHIP, axis=0, weights=masses))
    ties = np.average(LABELS[:, :1] == LABELS[:, 1:], axis=0, weights=masses)
    assert_mean(fit.draws("z")[..., :1] == fit.draws("z")[..., 1:], ties)


def test_truncated_sticks_and_sliced_scales_match_enumeration():
    model = f"""model {{
        for (i in 1:4) {{ z[i] ~ dcat(w[])  m[i] <- mu[z[i]]  y[i] ~ dnorm(m[i], pow(sigma[z[i]], -2)) }}
        for (k in 1:5) {{ mu[k] ~ dnorm(0, 0.25)  sigma[k] ~ dunif(0.2, 2) }}
        for (k in 1:4) {{ v[k] ~ dbeta(1, alpha) T(, 0.8) }}
        v[5] <- 1  alpha ~ dunif(0.5, 3)  first_sigma <- sigma[z[1]]  {RECURSIVE_WEIGHTS}
    }}"""
    sigmas, alphas = np.linspace(0.2, 2, 121)[1::2], np.linspace(0.5, 3, 121)[1::2]
    a, b = 1 + COUNTS[:, :4, None], alphas + LATER_COUNTS[:, :4, None]
    priors = (special.beta(a, b) * special.betainc(a, b, 0.8) * alphas / (1 - 0.2**alphas)).prod(axis=1)
    counts, totals, squares = (((Y**power) @ MEMBERSHIP)[..., None] for power in range(3))
    likelihoods = np.exp((totals**2 / (counts + sigmas**2 / 4) - squares) / sigmas**2 / 2)
    likelihoods /= sigmas**counts * np.sqrt(1 + 4 * counts / sigmas**2)
    masses = priors.sum(axis=1) * likelihoods.mean(axis=2).prod(axis=1)
    with force_candidate("blocked Gibbs"):
        fit = sample_model(model, {"y": Y}, monitor="z, alpha, first_sigma")
    assert_label_posterior(fit, masses)
    assert_mean(fit.draws("alpha"), np.average(priors @ alphas / priors.sum(axis=1), weights=masses))
    first_likelihoods = likelihoods[np.arange(len(LABELS)), LABELS[:, 0]]
    expected_sigma = np.average(first_likelihoods @ sigmas / first_likelihoods.sum(axis=1), weights=masses)
    assert_mean(fit.draws("first_sigma"), expected_sigma)


def test_normalized_weights_and_repeated_counts_match_enumeration():
    model = f"""model {{
        for (i in 1:4) {{ z[i] ~ dcat(w[])  for (j in 1:2) {{ y[i, j] ~ dpois(j * rate[z[i]]) }} }}
        for (k in 1:5) {{ rate[k] ~ dgamma(2, 0.5)  v[k] ~ dbeta(0.7, 3 + k) }}
        {RECURSIVE_WEIGHTS}
    }}"""
    y = np.array([[0, 1], [1, 2], [6, 9], [3, 7]])
    # A quasi-Monte Carlo integral, as normalized weights have no closed form.
    sticks = stats.beta(0.7, 4 + np.arange(5)).ppf(stats.qmc.Sobol(5, rng=1).random(2**13))
    weights = sticks * np.cumprod(1 - sticks, axis=1) / (1 - sticks)
    priors = np.exp(COUNTS @ np.log(weights / weights.sum(axis=1, keepdims=True)).T).mean(axis=1)
    shapes = 2 + y.sum(axis=1) @ MEMBERSHIP
    with force_candidate("blocked Gibbs"):
        fit = sample_model(model, {"y": y}, monitor="z")
    assert_label_posterior(fit, priors * (special.gamma(shapes) / (0.5 + 3 * COUNTS) ** shapes).prod(axis=1))


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("for (k in 2:4) { w[k] <- v[k] * prod(1 - v[1:(k - 1)]) }  w[5] <- 1 - sum(w[1:4])", True),
        ("for (k in 2:4) { w[k] <- v[k] * (1 - sum(w[1:(k - 1)])) }  w[5] <- prod(1 - v[])", True),
        ("for (k in 2:4) { w[k] <- v[k] * (1 - v[k - 1]) }  w[5] <- 1 - v[4]", False),
        ("for (k in 2:4) { w[k] <- max(1.0E-4, v[k] * prod(1 - v[1:(k - 1)])) }  w[5] <- prod(1 - v[])", False),
        ("for (k in 2:4) { w[k] <- v[k] * prod(1 - v[1:(k - 1)]) }  w[5] <- mu[1]^2 * prod(1 - v[])", False),
    ],
)
def test_stick_breaking_is_recognized_by_its_values(weights, expected):
    model = f"""model {{
        for (i in 1:4) {{ z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], 1)  v[i] ~ dbeta(1, 2) }}
        for (k in 1:5) {{ mu[k] ~ dnorm(0, 1) }}
        w[1] <- v[1]  {weights}
    }}"""
    assert any(find_stick_breaking(load_model(model, {"y": Y}).graph)) == expected


@pytest.mark.parametrize(
    "likelihood",
    [
        "for (j in 1:2) { m[i, j] <- mu[z[i]] * j }  y[i, 1:2] ~ dmnorm(m[i, ], R[, ])",
        "m[i, 1:2] <- mu[z[i]] * R[1, ]  y[i, 1] ~ dt(m[i, 1], 1, 3)  y[i, 2] ~ dnorm(sum(m[i, ]), z[i])",
        "for (k in 1:3) { e[i, k] <- equals(z[i], k) }  y[i, 1] ~ dnorm(inprod(e[i, ], mu[]), 1)",
        "y[i, 1] ~ dnorm(mu[z[5 - i]], 1)  y[i, 2] ~ dnorm(ifelse(z[i] > 1, mu[1], 0), 1)",
    ],
)
def test_label_table_equals_the_changes_in_the_density(likelihood):
    body = f"for (i in 1:4) {{ z[i] ~ dcat(w[i, ])  {likelihood} }}  for (k in 1:3) {{ mu[k] ~ dnorm(0, 1) }}"
    rng = np.random.default_rng(1)
    graph = build_graph(body, y=rng.normal(size=(4, 2)), w=rng.random((4, 3)), R=[[2, 0.5], [0.5, 1]])
    (mixture,) = find_mixtures(graph)
    values, table = build_values(graph, 12, z=np.ones(4), mu=[0.3, -1, 2]), np.zeros((4, 3))
    values["z"][np.arange(12), np.arange(12) // 3] = np.arange(12) % 3 + 1
    log_densities = compute_log_density(graph, values).reshape(4, 3)
    for terms in (mixture.prior, *mixture.likelihoods):
        np.add.at(table, terms.label_rows, evaluate_expr(terms.table, values)[0].reshape(3, -1).T)
    assert np.diff(table) == pytest.approx(np.diff(log_densities))


@pytest.mark.parametrize("mean", ["z[i] + z[5 - i]", "mean(z[])", "z[z[i]]"])
def test_labels_that_share_a_term_are_no_mixture(mean):
    body = f"for (i in 1:4) {{ z[i] ~ dcat(w[])  y[i] ~ dnorm({mean}, 1) }}"
    assert not find_mixtures(build_graph(body, y=Y, w=[1, 1, 1]))


def test_remainder_that_rounds_below_zero_changes_neither_density_nor_predictions():
    body = """for (i in 1:4) { z[i] ~ dcat(w[])  y[i] ~ dnorm(z[i], 1)  v[i] ~ dbeta(1, 2) }
        w[1] <- v[1]  for (k in 2:4) { w[k] <- v[k] * prod(1 - v[1:(k - 1)]) }  w[5] <- 1 - sum(w[1:4])
        new ~ dcat(w[])"""
    graph, rng = build_graph(body, y=Y), np.random.default_rng(1)
    sticks = 1 - rng.random((100, 4)) * [1, 1, 1e-9, 1e-9]
    values = build_values(graph, 100, z=[1, 1, 1, 1])
    values["v"][:] = sticks
    compute_variables(graph, values, rng=rng)
    assert (values["w"][:, 4] < 0).any()
    assert np.isin(values["new"], [1, 2, 3]).all()
    expected = stats.beta(1, 2).logpdf(sticks).sum(axis=1) + 4 * np.log(sticks[:, 0]) + stats.norm(1).logpdf(Y).sum()
    assert compute_log_density(simplify_stick_weights(graph).graph, values) == pytest.approx(expected)


@pytest.mark.parametrize(("state_count", "mean", "is_first"), [(3, "0", False), (20, "k", False), (20, "0", True)])
def test_planner_prefers_gibbs_only_for_many_exchangeable_components(state_count, mean, is_first):
    model = f"""model {{
        for (i in 1:400) {{ z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], 1) }}
        for (k in 1:{state_count}) {{ mu[k] ~ dnorm({mean}, 0.1) }}
        w[1:{state_count}] ~ ddirch(a[])
    }}"""
    graph = load_model(model, {"y": np.linspace(-3, 3, 400), "a": np.ones(state_count)}).graph
    assert ("blocked Gibbs" in Planner(graph).candidates[0].description) == is_first
