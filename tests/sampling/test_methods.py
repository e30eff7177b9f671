"""Metropolis, Gibbs and ADVI against exact answers."""

import numpy as np
import pytest

import bugs2pymc
from bugs2pymc.errors import BugsError

REGRESSION_MODEL = "model { a ~ dnorm(0, 0.01)  b ~ dnorm(0, 0.01)  for (i in 1:6) { y[i] ~ dnorm(a + b * x[i], 4) } }"
DATA = {"x": np.arange(1.0, 7), "y": np.array([1.2, 1.9, 3.2, 3.8, 5.1, 6.3])}
DESIGN = np.column_stack([np.ones(6), DATA["x"]])
PRECISION = 4 * DESIGN.T @ DESIGN + 0.01 * np.eye(2)
MEAN = np.linalg.solve(PRECISION, 4 * DESIGN.T @ DATA["y"])
COVARIANCE = np.linalg.inv(PRECISION)


def stack_coefficient_draws(fit):
    return np.stack([fit.draws("a"), fit.draws("b")], axis=-1)


@pytest.mark.parametrize("method", ["metropolis", "gibbs"])
def test_stepwise_methods_match_exact_posterior(method):
    fit = bugs2pymc.sample(REGRESSION_MODEL, DATA, method=method, seed=1, ess=4000)
    draws, sd = stack_coefficient_draws(fit).reshape(-1, 2), np.sqrt(np.diag(COVARIANCE))
    assert fit.trustworthy
    assert (abs(draws.mean(axis=0) - MEAN) < 4 * sd / np.sqrt(4000)).all()
    assert np.cov(draws.T) == pytest.approx(COVARIANCE, rel=0.09)


def test_metropolis_acceptance_rate_matches_theory():
    # In two dimensions, a proposal with covariance s^2 times the posterior's is accepted with 1 - s / sqrt(4 + s^2).
    s = 2.4 / np.sqrt(2)
    a = bugs2pymc.sample(REGRESSION_MODEL, DATA, method="metropolis", seed=1, draws=5000).draws("a")
    assert (np.diff(a) != 0).mean() == pytest.approx(1 - s / np.sqrt(4 + s * s), abs=0.03)


def test_advi_finds_mean_field_optimum_and_warns():
    with pytest.warns(bugs2pymc.TrustWarning, match="approximation"):
        fit = bugs2pymc.sample(REGRESSION_MODEL, DATA, method="advi", seed=1, draws=5000)
    draws = stack_coefficient_draws(fit).reshape(-1, 2)
    assert (abs(draws.mean(axis=0) - MEAN) < 0.1 * np.sqrt(np.diag(COVARIANCE))).all()
    assert draws.std(axis=0) == pytest.approx(np.diag(PRECISION) ** -0.5, rel=0.08)


def test_advi_rejects_discontinuous_density():
    with pytest.raises(BugsError, match="discontinuous in a"):
        bugs2pymc.sample("model { a ~ dnorm(0, 1)  y ~ dnorm(step(a), 1) }", {"y": 1}, method="advi")
