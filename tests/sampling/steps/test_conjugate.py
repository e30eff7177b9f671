"""Conjugate Gibbs steps against closed forms and enumeration. Each model joins independent parts, to compile once."""

from itertools import product

import numpy as np
import pytest
from scipy import special, stats

from bugs2pymc.ir.graph import Role
from bugs2pymc.patterns.conjugate_pairs import find_conjugate_pair
from bugs2pymc.semantics import load_model
from tests.sampling.compound.checks import assert_mean, sample_model

Y = np.array([0.6, 1.9, 1.1])


def sample_by_gibbs(model, data, **options):
    fit = sample_model(model, data, method="gibbs", **options)
    assert not any("slice" in description for description in fit.plan)
    return fit


def assert_moments(draws, distribution):
    assert_mean(draws, distribution.mean())
    assert_mean((draws - distribution.mean()) ** 2, distribution.var())


def test_scalar_pairs_match_closed_forms():
    model = """model {
        rate ~ dgamma(2, 3)  tau ~ dexp(2)  p ~ dunif(0, 1)  q ~ dbeta(2, 2) T(0.9, )  m ~ dnorm(0, 1) T(4, )
        vague ~ dgamma(0.001, 0.001)  none ~ dpois(vague)  r ~ dchisqr(3) T(, 0.5)
        for (i in 1:3) {
            count[i] ~ dpois(rate * y[i])  wait[i] ~ dexp(rate)  life[i] ~ dweib(2, rate)  size[i] ~ dgamma(3, r)
            y[i] ~ dnorm(1, 4 * tau)  w[i] ~ dlnorm(0, tau)  v[i] ~ ddexp(1, tau)
            k[i] ~ dbin(p, 5)  hit[i] ~ dbern(q)  u[i] ~ dnorm(2 * m - 1, 0.25)
        }
    }"""
    data = dict.fromkeys(["y", "wait", "life", "size", "w", "v", "u"], Y)
    data |= {"count": [0, 4, 2], "k": [1, 0, 3], "hit": [1, 0, 0], "none": 0}
    fit = sample_by_gibbs(model, data, monitor="rate, tau, p, q, m, r, vague")
    assert_moments(fit.draws("rate"), stats.gamma(2 + 6 + 3 + 3, scale=1 / (3 + 2 * Y.sum() + Y @ Y)))
    tau_rate = 2 + 2 * ((Y - 1) ** 2).sum() + (np.log(Y) ** 2).sum() / 2 + abs(Y - 1).sum()
    assert_moments(fit.draws("tau"), stats.gamma(1 + 1.5 + 1.5 + 3, scale=1 / tau_rate))
    assert_moments(fit.draws("p"), stats.beta(1 + 4, 1 + 11))
    mean = (Y + 1).sum() / 8
    assert_moments(fit.draws("m"), stats.truncnorm((4 - mean) * 2, np.inf, mean, 0.5))
    assert_mean(fit.draws("q"), stats.beta(3, 4).expect(lb=0.9, conditional=True))
    assert_mean(fit.draws("r"), stats.gamma(10.5, scale=1 / (0.5 + Y.sum())).expect(ub=0.5, conditional=True))
    assert_mean(fit.draws("vague") < 1e-100, stats.gamma(0.001, scale=1 / 1.001).cdf(1e-100))


def test_vector_and_matrix_pairs_match_closed_forms():
    model = """model {
        b[1:2] ~ dmnorm(zero[], R[1:2, 1:2])  x[1] ~ dnorm(0, 1)  W[1:3, 1:3] ~ dwish(R[, ], 3.5)  p[1:3] ~ ddirch(a[])
        for (t in 2:3) { x[t] ~ dnorm(0.8 * x[t - 1], 2) }
        for (i in 1:3) {
            y[i] ~ dnorm(b[1] + b[2] * i + b[2], 3)  u[i] ~ dnorm(x[i], 1)
            V[i, 1:3] ~ dmnorm(a[], W[, ])  c[i] ~ dcat(p[])
        }
        pair[1:2] ~ dmnorm.vcov(b[], R[2:3, 2:3])  n[1:3] ~ dmulti(p[], 6)
    }"""
    rate, a = np.array([[2, 0.8, -0.3], [0.8, 1, 0.4], [-0.3, 0.4, 3]]), np.array([0.02, 1, 2])
    vectors = np.array([[0.3, 2, 1], [-1, 0.5, 2.5], [1, 1.4, 0]])
    data = {"zero": [0, 0], "R": rate, "a": a, "y": Y, "u": Y, "V": vectors, "c": [2, 3, 3], "n": [0, 5, 1]}
    fit = sample_by_gibbs(model, data | {"pair": Y[:2]})
    design, pair_precision = np.array([[1, 2], [1, 3], [1, 4]]), np.linalg.inv(rate[1:, 1:])
    innovations = np.eye(3) - 0.8 * np.eye(3, k=-1)
    for name, precision, shift in [
        ("b", rate[:2, :2] + 3 * design.T @ design + pair_precision, 3 * design.T @ Y + pair_precision @ Y[:2]),
        ("x", innovations.T @ np.diag([1, 2, 2]) @ innovations + np.eye(3), Y),
    ]:
        deviations = fit.draws(name) - np.linalg.solve(precision, shift)
        assert_mean(deviations, 0)
        assert_mean(deviations[..., None] * deviations[..., None, :], np.linalg.inv(precision))
    assert_moments(fit.draws("W"), stats.wishart(6.5, np.linalg.inv(rate + (vectors - a).T @ (vectors - a))))
    assert_moments(fit.draws("p"), stats.dirichlet(a + np.array([0, 6, 3])))


def test_children_selected_by_latent_indices_match_enumeration():
    model = """model {
        z[1] ~ dcat(a[])
        for (t in 2:3) { z[t] ~ dcat(P[z[t - 1], ]) }
        for (k in 1:2) {
            P[k, 1:2] ~ ddirch(a[])  mu[k] ~ dnorm(k, 1)  slope[k] ~ dnorm(0, 1)  rate[k] ~ dgamma(k, 1)
            for (t in 1:3) { line[t, k] <- slope[k] * t }
        }
        p ~ dbeta(1, 2)
        for (t in 1:3) {
            y[t] ~ dnorm(mu[z[t]] + line[t, z[t]], 2)  n[t] ~ dpois(t * rate[z[t]])  hit[t] ~ dbern(equals(z[t], 2) * p)
        }
    }"""
    a, counts, times = np.array([2.0, 1]), np.array([0, 5, 2]), np.arange(1, 4)
    fit = sample_by_gibbs(model, {"a": a, "y": Y, "n": counts, "hit": [0, 1, 0]})
    weights, means = [], []
    for z in (np.array([first, 1, last]) for first, last in product([0, 1], repeat=2)):
        membership, transitions = np.eye(2)[z], a + np.eye(2)[z[:-1]].T @ np.eye(2)[z[1:]]
        design = np.hstack([membership, membership * times[:, None]])
        covariance, prior_mean = design @ design.T + np.eye(3) / 2, np.array([1, 2, 0, 0])
        shape, rate = [1, 2] + counts @ membership, 1 + times @ membership
        weights.append(
            a[z[0]]
            * special.beta(*transitions.T).prod()
            * special.beta(2, 1 + z.sum())
            * (special.gamma(shape) / rate**shape).prod()
            * stats.multivariate_normal(design @ prior_mean, covariance).pdf(Y)
        )
        coefficients = prior_mean + design.T @ np.linalg.solve(covariance, Y - design @ prior_mean)
        means.append([*coefficients, *shape / rate, *transitions[:, 0] / transitions.sum(axis=1), 2 / (3 + z.sum())])
    draws = [*map(fit.draws, ["mu", "slope", "rate"]), fit.draws("P")[..., 0], fit.draws("p")[..., None]]
    assert_mean(np.concatenate(draws, axis=-1), np.average(means, axis=0, weights=weights))


@pytest.mark.parametrize(
    "relations",
    [
        "x ~ dnorm(0, 1)  y ~ dnorm(x * x, 1)",
        "x ~ dnorm(0, 1)  y ~ dnorm(x, exp(x))",
        "x ~ dnorm(0, 1)  y ~ dnorm(x, 1) T(0, )",
        "x ~ dnorm(0, 1)  y ~ dt(x, 1, 3)",
        "x ~ dnorm(0, 1)  u ~ dnorm(0, 1) T(x, )  y ~ dnorm(u, 1)",
        "x ~ dgamma(1, 1)  y ~ dpois(x + 1)",
        "x ~ dgamma(1, 1)  y ~ dgamma(x, 1)",
        "x ~ dgamma(1, 1)  y ~ dnorm(0, 1 / x)",
        "x ~ dbeta(1, 1)  y ~ dbern(x / 2)",
        "x ~ dbeta(1, 1)  u ~ dbeta(1, 1)  y ~ dbern(x * u)",
        "x[1:3] ~ ddirch(c(1, 1, 1))  y ~ dcat(x[1:2])",
        "x[1:2] ~ ddirch(c(1, 1))  y ~ dcat(c(x[2], x[1]))",
    ],
)
def test_nonconjugate_child_is_not_matched(relations):
    graph = load_model(f"model {{ {relations} }}", {"y": 1}).graph
    (statement,) = (item for item in graph.get_stochastic(Role.LATENT) if item.target.name == "x")
    assert find_conjugate_pair(graph, statement) is None
