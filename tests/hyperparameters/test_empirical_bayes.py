"""Empirical Bayes estimates against closed forms and quadrature."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, stats

from bugs2pymc.errors import BugsError
from bugs2pymc.hyperparameters.empirical_bayes import EXACT_METHOD, MONTE_CARLO_METHOD, empirical_bayes

BETA_BINOMIAL_MODEL = "model { for (j in 1:8) { theta[j] ~ dbeta(a, b)  y[j] ~ dbin(theta[j], 40) } PRIORS }"
COUNTS = np.array([3, 12, 7, 20, 9, 5, 15, 10])


@pytest.mark.parametrize(
    ("priors", "initial_values"), [("", {}), ("", {"a": 50, "b": 2}), ("a ~ dgamma(9, 1)  b ~ dunif(0, 100)", {})]
)
def test_empirical_bayes_is_exact_for_a_conjugate_pair(priors, initial_values):
    expected = optimize.minimize(lambda x: -stats.betabinom.logpmf(COUNTS, 40, *np.exp(x)).sum(), [1, 2], tol=1e-9)
    estimates = empirical_bayes(BETA_BINOMIAL_MODEL.replace("PRIORS", priors), {"y": COUNTS, **initial_values}, "a, b")
    assert estimates.method == EXACT_METHOD
    assert [estimates["a"], estimates["b"]] == pytest.approx(np.exp(expected.x), rel=1e-4)
    assert estimates.log_likelihood == pytest.approx(-expected.fun)


def test_empirical_bayes_is_exact_after_discrete_marginalization():
    text = "model { p ~ dunif(0, 1)\n for (i in 1:10) { z[i] ~ dbern(p)\n y[i] ~ dbern(0.1 + 0.8 * z[i]) } }"
    estimates = empirical_bayes(text, {"y": [1] * 3 + [0] * 7}, "p")
    assert estimates.method == EXACT_METHOD
    assert (estimates["p"], estimates.log_likelihood) == pytest.approx((0.25, np.log(0.3**3 * 0.7**7)), abs=1e-4)


def test_empirical_bayes_by_monte_carlo_matches_quadrature():
    model = "model { for (j in 1:8) { u[j] ~ dnorm(mu, tau)  y[j] ~ dbin(ilogit(u[j]), 40) } }"
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def compute_negative_log_likelihood(x):
        probability = stats.logistic.cdf(x[0] + nodes * np.exp(-x[1] / 2))
        return -np.log(stats.binom.pmf(COUNTS[:, None], 40, probability) @ weights).sum()

    mu, log_tau = optimize.minimize(compute_negative_log_likelihood, [0, 0]).x
    estimates = empirical_bayes(model, {"y": COUNTS}, ["mu", "tau"])
    assert estimates.method == MONTE_CARLO_METHOD
    assert estimates["mu"] == pytest.approx(mu, abs=0.015)
    assert np.log(estimates["tau"]) == pytest.approx(log_tau, abs=0.05)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("aa", "no node aa"),
        ("m", "m is computed"),
        ("k", "must consist of continuous"),
        ("c", "no data depend on it"),
        ("", "one"),
    ],
)
def test_empirical_bayes_rejects_invalid_hyperparameters(names, message):
    model = "model { k ~ dpois(a)  m <- k + 1  y ~ dnorm(m, 1)  new ~ dnorm(c, 1) }"
    with pytest.raises(BugsError, match=message):
        empirical_bayes(model, {"y": 1, "a": 1, "c": 0}, names)


@pytest.mark.skipif("BUGS2PYMC_CORPUS" not in os.environ, reason="needs the corpus")
def test_empirical_bayes_matches_course_hospital_estimates():
    case_directory = Path(os.environ["BUGS2PYMC_CORPUS"], "course", "hospital-empirical-bayes")
    case = json.loads((case_directory / "case.json").read_text())
    estimates = empirical_bayes(
        case_directory / case["model"], [case_directory / case["data"][0], {"a": 1, "b": 1}], "a b"
    )
    assert (round(estimates["a"], 2), round(estimates["b"], 1)) == (8.25, 99.6)
