"""Collapsed Gibbs steps for variable selection, against enumeration of the models and quadrature."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

from bugs2pymc.patterns.variable_selection import find_variable_selection
from bugs2pymc.sampling.planning import Planner
from bugs2pymc.sampling.steps import primitives
from bugs2pymc.sampling.steps.shared.augmentation import draw_polya_gamma
from bugs2pymc.semantics import load_model
from tests.sampling.compound.checks import assert_mean, sample_model

RNG = np.random.default_rng(3)
X = RNG.normal(size=(12, 6)) + 1.5 * RNG.normal(size=(12, 1))
Y = 1 + X[:, 0] - 0.7 * X[:, 3] + RNG.normal(size=12)


def sample_collapsed(model, data):
    fit = sample_model(model, data)
    assert any("integrated out" in description for description in fit.plan)
    return fit


def test_every_kind_of_switch_matches_enumeration():
    model = """model {
        for (i in 1:12) { y[i] ~ dnorm(a + inprod(X[i, ], theta[]), w[i] * tau) }
        for (j in 1:5) { g[j] ~ dbern(share) }
        for (j in 1:2) { b[j] ~ dnorm(0.5, 0.25)  theta[j] <- g[1] * b[j] }
        theta[3] ~ dnorm(0.1, ifelse(g[2], 0.5, 30))
        c ~ dnorm(3 * (1 - g[3]), 5 - 4 * g[3])  theta[4] <- ifelse(g[3], c, 0)
        d[1] <- 0  d[2] ~ dnorm(0, 0.1)  theta[5] <- d[g[4] + 1]
        e[1] ~ dnorm(0, 100)  e[2] ~ dnorm(0, 1)  theta[6] <- g[5] * e[1] + (1 - g[5]) * e[2]
        a ~ dnorm(0, 0.1)  share ~ dbeta(2, 3)  tau <- pow(sigma, -2)  sigma ~ dunif(0.3, 3)
    }"""
    weights, sigmas = np.linspace(0.5, 2, 12), np.linspace(0.3, 3, 201)[1::2]
    design, masses, means = np.column_stack([np.ones(12), X]), [], []
    for g in map(np.array, product([0, 1], repeat=5)):
        mean = np.array([0, 0.5 * g[0], 0.5 * g[0], 0.1, 0, 0, 0])
        variance = np.array([10, 4 * g[0], 4 * g[0], 2 if g[1] else 1 / 30, g[2], 10 * g[3], 0.01 if g[4] else 1])
        covariances = design * variance @ design.T + sigmas[:, None, None] ** 2 * np.diag(1 / weights)
        residual = Y - design @ mean
        solutions = np.linalg.solve(covariances, residual)
        prior = stats.betabinom(5, 2, 3).pmf(g.sum()) / (32 * stats.binom(5, 0.5).pmf(g.sum()))
        masses.append(prior * np.exp(-solutions @ residual / 2) / np.sqrt(np.linalg.det(covariances)))
        means.append(np.column_stack([np.tile(g, (100, 1)), (mean + solutions @ design * variance)[:, 1:], sigmas]))
    fit = sample_collapsed(model, {"X": X, "y": Y, "w": weights})
    draws = np.concatenate([fit.draws("g"), fit.draws("theta"), fit.draws("sigma")[..., None]], axis=-1)
    assert_mean(draws, np.average(np.concatenate(means), axis=0, weights=np.concatenate(masses)))


def test_heavy_tailed_slabs_and_every_link_match_quadrature():
    model = """model {
        for (i in 1:12) { eta[i] <- g[1] * X[i, 1] * b[1] + X[i, 2] * b[2] }
        for (i in 1:4) {
            y[i] ~ dnorm(eta[i], 0.3)  logit(p[i]) <- eta[i + 4]  k[i] ~ dbin(p[i], i - 1)
            m[i] ~ dbin(phi(eta[i + 8]), 2)
        }
        g[1] ~ dbern(0.4)  g[2] ~ dbern(0.4)  b[1] ~ dt(0, 25, 1)  b[2] ~ ddexp(0, 20 - 19 * g[2])
    }"""
    k, m = np.array([0, 1, 0, 3]), np.array([2, 0, 1, 2])
    quantiles, masses, means = (np.arange(600) + 0.5) / 600, [], []
    for g in product([0, 1], repeat=2):
        slabs = g[0] * stats.cauchy(0, 0.2).ppf(quantiles), stats.laplace(0, 1 / (20 - 19 * g[1])).ppf(quantiles)
        effects = np.stack(np.meshgrid(*slabs), axis=-1).reshape(-1, 2)
        normal, logit, probit = np.split(effects @ X[:, :2].T, 3, axis=1)
        terms = -0.15 * (Y[:4] - normal) ** 2 + k * logit - np.arange(4) * np.logaddexp(0, logit)
        terms += m * special.log_ndtr(probit) + (2 - m) * special.log_ndtr(-probit)
        masses.append((2 / 3) ** sum(g) * np.exp(terms.sum(axis=1)))
        means.append(np.column_stack([np.tile(g, (len(effects), 1)), abs(effects)]))
    fit = sample_collapsed(model, {"X": X, "y": Y[:4], "k": k, "m": m})
    effects = fit.draws("b") * np.where([True, False], fit.draws("g"), 1)
    expected = np.average(np.concatenate(means), axis=0, weights=np.concatenate(masses))
    assert_mean(np.concatenate([fit.draws("g"), abs(effects)], axis=-1), expected)


@pytest.mark.parametrize("log_odds", [0.01, -2.5, 4, 30])
def test_polya_gamma_variates_have_their_laplace_transform(log_odds, monkeypatch):
    rng = np.random.default_rng(1)
    monkeypatch.setattr(primitives, "call_float_function", lambda address, arguments: rng.random())
    state = SimpleNamespace(uniform=0, generator=0)
    draws = np.array([draw_polya_gamma(state, 2, log_odds) for _ in range(4000)]).reshape(4, -1, 1)
    arguments = np.array([1, 10])
    expected = (np.cosh(log_odds / 2) / np.cosh(np.sqrt(log_odds**2 / 4 + arguments / 2))) ** 2
    assert_mean(np.exp(-arguments * draws), expected)


def load_regression(likelihood):
    model = f"""model {{
        for (i in 1:12) {{ {likelihood} }}
        for (j in 1:6) {{ g[j] ~ dbern(0.5)  b[j] ~ dnorm(0, 1)  theta[j] <- g[j] * b[j] }}
        tau ~ dgamma(1, 1)
    }}"""
    return load_model(model, {"X": X, "y": Y}).graph


@pytest.mark.parametrize(
    "likelihood",
    [
        "y[i] ~ dnorm(inprod(X[i, ], theta[]), tau)",
        "y[i] ~ dnorm(X[i, ] %*% (g[] * b[]), tau)",
        "y[i] ~ dnorm(inprod(g[] * X[i, ], b[]), tau)",
        "for (j in 1:6) { part[i, j] <- X[i, j] * g[j] * b[j] }  y[i] ~ dnorm(sum(part[i, ]), tau)",
    ],
)
def test_design_is_found_however_it_is_written(likelihood):
    graph = load_regression(likelihood)
    selection = find_variable_selection(graph)
    assert selection.design == pytest.approx(X)
    assert selection.multipliers.tolist() == [[0, 1]] * 6
    assert selection.owners.tolist() == list(range(6))


@pytest.mark.parametrize(
    "likelihood",
    [
        "y[i] ~ dt(inprod(X[i, ], theta[]), tau, 4)",
        "y[i] ~ dnorm(inprod(X[i, ], theta[]), tau + g[1])",
        "y[i] ~ dnorm(inprod(X[i, ], theta[]) + g[1], tau)",
        "y[i] ~ dnorm(inprod(X[i, ], theta[]) * g[1], tau)",
        "y[i] ~ dnorm(inprod(X[i, ], theta[]) + b[1], tau)",
        "y[i] ~ dnorm(inprod(X[i, ], theta[]), tau) T(-20, )",
    ],
)
def test_other_regressions_keep_the_default_plan(likelihood):
    assert not any("collapsed" in item.description for item in Planner(load_regression(likelihood)).candidates)


def test_indicators_whose_prior_reads_switched_coefficients_are_not_matched():
    model = """model {
        for (j in 1:6) { g[j] ~ dbern(0.5)  b[j] ~ dnorm(0, 100 - 99 * g[j]) }
        for (i in 1:12) { z[i] ~ dbern(ilogit(inprod(X[i, ], b[])))  c[i] ~ dnorm(0, 1)  y[i] ~ dnorm(z[i] * c[i], 1) }
    }"""
    assert find_variable_selection(load_model(model, {"X": X, "y": Y}).graph) is None
