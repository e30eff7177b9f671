"""Selection indicators with vague slabs and correlated covariates, against enumeration."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from bugs2pymc.sampling.planning import force_candidate
from tests.sampling.compound.checks import assert_mean, sample_model

SLAB_SD, SPIKE_SD, ROW_COUNT = 100, 1e-3, 50


def simulate_regression(covariate_count, correlation):
    rng = np.random.default_rng(1)
    lags = abs(np.subtract.outer(*[np.arange(covariate_count)] * 2))
    X = 2 + rng.multivariate_normal(np.zeros(covariate_count), correlation**lags, ROW_COUNT)
    return X, 3 + X[:, [0, 3, 7]] @ [1.5, -1.2, 0.9] + rng.normal(size=ROW_COUNT)


def enumerate_inclusion(X, y, indicator_count, off_sd):
    """Return the inclusion probabilities for unit noise. Each indicator switches an equal share of the columns."""
    configurations = np.array(list(itertools.product([0, 1], repeat=indicator_count)))
    sds = np.where(np.repeat(configurations, X.shape[1] // indicator_count, axis=1), SLAB_SD, off_sd)
    designs = np.c_[np.ones(len(y)), X] * np.c_[np.full(len(sds), SLAB_SD), sds][:, None]
    precisions, scores = designs.mT @ designs + np.eye(designs.shape[2]), y @ designs
    quadratic_forms = (scores * np.linalg.solve(precisions, scores[..., None])[..., 0]).sum(axis=1)
    return special.softmax((quadratic_forms - np.linalg.slogdet(precisions)[1]) / 2) @ configurations


@pytest.mark.parametrize(
    ("prior", "indicator_count", "off_sd", "correlation"),
    [
        ("b[j] ~ dnorm(0, 1.0E-4)  beta[j] <- g[j] * b[j]", 14, 0, 0.9),
        ("b[j] ~ dnorm(0, 1.0E-4)  beta[j] <- ifelse(g[j], b[j], 0)", 12, 0, 0.998),
        ("beta[j] ~ dnorm(0, g[j] * 1.0E-4 + (1 - g[j]) * 1.0E6)", 12, SPIKE_SD, 0.9),
        ("for (k in (2 * j - 1):(2 * j)) { b[k] ~ dnorm(0, 1.0E-4)  beta[k] <- g[j] * b[k] }", 10, 0, 0.7),
    ],
    ids=["product", "collinear", "spike-and-slab", "groups"],
)
def test_inclusion_probabilities_match_enumeration(prior, indicator_count, off_sd, correlation):
    model = f"""model {{ alpha ~ dnorm(0, 1.0E-4)
        for (j in 1:{indicator_count}) {{ g[j] ~ dbern(0.5)  {prior} }}
        for (i in 1:{ROW_COUNT}) {{ y[i] ~ dnorm(alpha + inprod(X[i, ], beta[]), 1) }} }}"""
    X, y = simulate_regression(indicator_count * (2 if "k in" in prior else 1), correlation)
    with force_candidate("the default plan"):
        fit = sample_model(model, {"X": X, "y": y}, monitor="g", ess=2000)
    assert any("jointly with the indicators" in description for description in fit.plan)
    # An indicator that changes in fewer than one draw in a thousand has no usable standard error.
    assert_mean(fit.draws("g"), enumerate_inclusion(X, y, indicator_count, off_sd), absolute_tolerance=1e-3)


def test_jumps_are_exact_for_a_skewed_likelihood_and_a_heavy_tailed_slab():
    model = """model { for (j in 1:10) { g[j] ~ dbern(0.5)  b[j] ~ dt(0, 0.04, 3)  beta[j] <- g[j] * b[j] }
        for (i in 1:10) { y[i] ~ dpois(exp(inprod(X[i, ], beta[]))) } }"""
    y, grid = np.arange(10), np.linspace(-600, 6, 200_001)
    weights = stats.poisson.pmf(y[:, None], np.exp(grid)) * stats.t.pdf(grid, 3, scale=5) * (grid[1] - grid[0])
    evidence = weights.sum(axis=1) + stats.poisson.pmf(y, 1)
    fit = sample_model(model, {"X": np.eye(10), "y": y}, monitor="g, beta")
    assert any("jointly with the indicators" in description for description in fit.plan)
    assert_mean(fit.draws("g"), weights.sum(axis=1) / evidence, absolute_tolerance=1e-3)
    assert_mean(fit.draws("beta"), weights @ grid / evidence)
