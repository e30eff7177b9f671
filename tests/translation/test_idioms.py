"""Each idiom gives PyMC's own form, with the log density of the BUGS statements."""

import json
import os
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bugs2pymc import semantics
from bugs2pymc.ir.graph import Role
from bugs2pymc.ir.interpreter import evaluate_expr
from bugs2pymc.translation import to_pymc, translate_model
from tests.codegen.densities import (
    PYTHON_MODE,
    build_pymc_model,
    compute_initial_point,
    compute_numpy_log_density,
    evaluate_nodes_and_density,
    evaluate_outputs,
)
from tests.translation.test_translation import assert_matches_interpreter, load_statements

NA = np.nan
SERIES = {"T": 5, "y": [0.3, -1.0, 0.5, 2.0, 1.0], "u": [0.1, 0.4, -0.2, 0.0, 0.7]}
SCALES = "s ~ dunif(0, 3)  a ~ dnorm(0.2, 4)  r ~ dunif(-1, 1)"
SERIES_LIKELIHOOD = f"{SCALES}  for (t in 1:T) {{ y[t] ~ dnorm(x[t], 1) }}"
SURVIVAL = "a ~ dgamma(2, 1)  for (i in 1:N) {{ c[i] ~ dinterval(t[i], limit[i])  t[i] ~ {} }}"
SURVIVAL_DATA = {"N": 4, "t": [0.5, NA, 1.5, NA], "c": [0, 1, 0, 1], "limit": [2, 1, 2, 3]}

# For each case: the expected PyMC form, the BUGS statements and their data.
CASES = {
    "logit": ("logit_p=a", "a ~ dnorm(0, 1)  y ~ dbin(ilogit(a), 4)", {"y": 1}),
    "standard deviation": ("sigma=s", "s ~ dexp(1)  y ~ dt(0, pow(s, -2), 4)", {"y": 1}),
    "truncation": ("pm.Truncated", "a ~ dbeta(2, 1)  b ~ dbeta(2, 3) T(1 - a, )  y ~ dexp(b) T(1, )", {"y": 2}),
    "right censoring": ("pm.Censored", SURVIVAL.format("dweib(a, 0.5)"), SURVIVAL_DATA),
    "censoring on both sides": ("pm.Censored", SURVIVAL.format("dnorm(a, 1)"), SURVIVAL_DATA | {"c": [0, 1, 0, 0]}),
    "interval censoring": ("pm.Bernoulli", "a ~ dnorm(0, 1)  x ~ dnorm(a, 1)  y ~ dround(x, 0)", {"y": 1}),
    "random walk": (
        "pm.GaussianRandomWalk",
        f"{SERIES_LIKELIHOOD}  x[1] ~ dnorm(0, 0.1)  for (t in 2:T) {{ x[t] ~ dnorm(x[t - 1] + a, pow(s, -2)) }}",
        SERIES,
    ),
    "random walk from a constant": (
        "pm.GaussianRandomWalk",
        f"{SERIES_LIKELIHOOD}  x[1] <- 0  for (t in 1:(T - 1)) {{ x[t + 1] ~ dnorm(x[t], s) }}",
        SERIES,
    ),
    "autoregression with a separate first mean": (
        "pm.AR",
        f"{SERIES_LIKELIHOOD}  m[1] <- a  for (t in 2:T) {{ m[t] <- a + r * (x[t - 1] - a) }}"
        "for (t in 1:T) { x[t] ~ dnorm(m[t], s) }",
        SERIES,
    ),
    "second-order autoregression": (
        "pm.AR",
        f"{SERIES_LIKELIHOOD}  for (t in 1:2) {{ x[t] ~ dnorm(t, 1) }}"
        "for (t in 3:T) { x[t] ~ dnorm(r * x[t - 1] - x[t - 2] / 3, s) }",
        SERIES,
    ),
    "scan with two lags and a covariate": (
        "pytensor.scan",
        f"{SERIES_LIKELIHOOD}  x[1] ~ dnorm(0, 1)  x[2] <- a"
        "  for (t in 3:T) { x[t] ~ dt(sin(x[t - 1]) + r * x[t - 2] + a * u[t], s, 4) }",
        SERIES,
    ),
    "scan with a deterministic state": (
        "pytensor.scan",
        f"{SERIES_LIKELIHOOD}  x[1] <- a"
        "  for (t in 1:(T - 1)) { e[t] ~ dgamma(2, exp(x[t]))  x[t + 1] <- x[t] - e[t] }",
        SERIES,
    ),
    "discrete scan for several units": (
        "pytensor.scan",
        "for (k in 1:2) { P[k, 1:2] ~ ddirch(c(2, 3))  m[k] ~ dnorm(k, 1) }  for (i in 1:2) { z[i, 1] ~ dcat(P[1, ])"
        "  for (t in 2:4) { z[i, t] ~ dcat(P[z[i, t - 1], ])  y[i, t] ~ dnorm(m[z[i, t]], 1) } }",
        {"y": [[NA, 1, 2, 0], [NA, 0, 3, 1]]},
    ),
    "multivariate scan": (
        "pytensor.scan",
        "r ~ dunif(0, 1)  x[1, 1:2] ~ dmnorm(c(0, 1), Q)  for (t in 1:T) { y[t] ~ dnorm(x[t, 1] + x[t, 2], 1) }"
        "for (t in 2:T) { m[t, 1:2] <- r * x[t - 1, ]  x[t, 1:2] ~ dmnorm(m[t, ], Q) }",
        SERIES | {"Q": [[2, 0.5], [0.5, 1]]},
    ),
    "ragged random walks": (
        "create_recurrence",
        f"{SCALES}  for (i in 1:3) {{ x[i, 1] ~ dnorm(a, 1)  for (t in 2:n[i]) {{ x[i, t] ~ dt(x[i, t - 1], s, 4) }}"
        "  for (t in 1:n[i]) { y[i, t] ~ dnorm(x[i, t], 1) } }",
        {"n": [3, 1, 4], "y": np.arange(12).reshape(3, 4) / 5},
    ),
    "partly observed autoregression": (
        "create_recurrence",
        f"{SCALES}  for (t in 2:6) {{ m[t] <- exp(r * y[t - 1])  y[t] ~ dgamma(s, m[t]) }}",
        {"y": [1, NA, NA, 0.5, NA, 2]},
    ),
    "ragged deterministic recurrence": (
        "np.unique",
        f"{SCALES}  for (i in 1:3) {{ x[i, f[i]] <- a  for (t in (f[i] + 1):4) {{ x[i, t] <- sin(x[i, t - 1]) + r * t"
        "  y[i, t] ~ dnorm(x[i, t], s) } }",
        {"f": [2, 1, 3], "y": np.ones((3, 4))},
    ),
    "product with a logarithm": (
        "xlogy",
        "a ~ dexp(1)  for (i in 1:2) { y[i] ~ dpois(a)  d[i] <- y[i] * log(y[i] / a) }",
        {"y": [0, 3]},
    ),
    "intrinsic CAR": (
        "create_connected_car",
        "s ~ dexp(1)  u[1:3] ~ car.normal(adj[], w[], num[], s)  for (i in 1:3) { y[i] ~ dnorm(u[i], 1) }",
        {"adj": [2, 1, 3, 2], "w": [1, 1, 2, 2], "num": [1, 2, 1], "y": [1, 0, -2]},
    ),
    "bounded flat": (
        "pm.logp(",
        "p ~ dbeta(2, 2)  for (t in 3:6) { z[t] ~ dbern(p * (1 + z[t - 1] * z[t - 2]) / 2) }",
        {"z": [1, 1, NA, NA, 0, 1]},
    ),
    "ordinal": (
        "pm.OrderedProbit",
        "a ~ dnorm(0, 1)  for (i in 1:3) { y[i] ~ dordered.probit(a * i, cuts)  w[i] ~ dordered.logit(a, cuts) }",
        {"y": [1, 2, 3], "w": [3, 1, 2], "cuts": [-0.5, 1]},
    ),
    "negative binomial": ("pm.NegativeBinomial", "s ~ dexp(1)  r <- 1 / s  y ~ dnegbin(0.4, r)", {"y": 2}),
    "precision matrix": (
        "pm.Wishart",
        "Q[1:2, 1:2] ~ dwish(R, 3)  S <- inverse(Q)  for (i in 1:2) { y[i, 1:2] ~ dmnorm(c(0, 1), Q) }",
        {"R": [[2, 0.5], [0.5, 1]], "y": [[1, 0], [2, 3]]},
    ),
    "functions": (
        "pm.logcdf",
        "p ~ dbeta(2, 2)  y ~ dnorm(pbin(2, p, 5) + dpois(1, p) + phi(p) + probit(p) + sd(c(p, 1, 3)), 1)",
        {"y": 1},
    ),
    "masked range": (
        "pt.where",
        "for (i in 1:3) { a[i] ~ dnorm(0, 1)  y[i] ~ dnorm(sum(a[1:i]), 1) }",
        {"y": [1, 2, 3]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_idiom_has_equal_log_density_and_needs_no_density_helper(name):
    expected_form, text, data = CASES[name]
    model = load_statements(text, data)
    translation = translate_model(model)
    assert expected_form in translation.source
    assert "mask_logp" not in translation.source
    assert_matches_interpreter(model, build_pymc_model(translation.source, model.data))


@pytest.mark.parametrize(
    "name",
    [
        "random walk",
        "multivariate scan",
        "intrinsic CAR",
        "ragged random walks",
        "partly observed autoregression",
        "scan with a deterministic state",
        "discrete scan for several units",
    ],
)
def test_recurrence_supports_prior_sampling(name):
    pymc_model = to_pymc(load_statements(*CASES[name][1:]))
    assert not pymc_model.potentials
    for draws in pm.draw(pymc_model.free_RVs, 20, random_seed=0, mode="FAST_COMPILE"):
        assert np.ptp(draws, axis=0).all()


def test_ragged_random_walks_are_drawn_with_their_prior_covariance():
    text = """for (i in 1:N) { x[i, 1] <- 0
    for (t in 2:n[i]) { x[i, t] ~ dnorm(x[i, t - 1] + 1, 1)  y[i, t] ~ dnorm(x[i, t], 1) } }"""
    pymc_model = to_pymc(load_statements(text, {"N": 4000, "n": np.tile([4, 2], 2000), "y": np.ones((4000, 4))}))
    x = pm.draw(pymc_model["x"], random_seed=0, mode="FAST_COMPILE")[::2, 1:]
    assert x.mean(axis=0) == pytest.approx([1, 2, 3], abs=0.15)
    assert np.cov(x.T) == pytest.approx(np.minimum.outer([1, 2, 3], [1, 2, 3]), rel=0.15)


def test_censored_and_exact_values_are_one_observed_variable():
    pymc_model = to_pymc(load_statements(*CASES["right censoring"][1:]))
    (variable,) = pymc_model.observed_RVs
    (terms,) = evaluate_outputs(
        pymc_model, lambda model: model.logp([variable], sum=False), {"a": 2, "t_missing": [4, 4]}
    )
    weibull = stats.weibull_min(2, scale=0.5**-0.5)
    np.testing.assert_allclose(terms, [weibull.logpdf(0.5), weibull.logsf(1), weibull.logpdf(1.5), weibull.logsf(3)])


def test_intervention_on_probability_reaches_likelihood():
    pymc_model = pm.do(to_pymc(load_statements("a ~ dnorm(0, 1)  logit(p) <- a  y ~ dbin(p, 9)", {"y": 4})), {"p": 1.0})
    assert (pm.draw(pymc_model["y"], 5, mode=PYTHON_MODE) == 9).all()


def test_mutually_bounded_uniforms_are_uniform_on_ordered_region():
    """Such statements are full conditionals, so their product is not the joint density."""
    model = semantics.load_model(
        "model { a ~ dunif(0, b)  b ~ dunif(a, 10)  y ~ dnorm(b - a, 1) }", {"y": 1}, dialect="winbugs"
    )
    pymc_model = to_pymc(model)
    _, density = evaluate_nodes_and_density(pymc_model, model.graph, {"a": 2.0, "b": 5.0})
    assert density == pytest.approx(stats.norm.logpdf(1, 3))


@pytest.mark.skipif("BUGS2PYMC_CORPUS" not in os.environ, reason="needs the corpus")
def test_jama_omits_only_the_widths_of_its_ordered_uniforms():
    directory = Path(os.environ["BUGS2PYMC_CORPUS"], "openbugs", "jama")
    spec = json.loads((directory / "case.json").read_text())
    model = semantics.load_model(directory / spec["model"], [directory / name for name in spec["data"]])
    pymc_model = to_pymc(model)
    values, density = evaluate_nodes_and_density(pymc_model, model.graph, compute_initial_point(pymc_model))
    bounds = [
        [evaluate_expr(arg, values).item() for arg in statement.distribution.args]
        for statement in model.graph.get_stochastic(Role.LATENT)
        if statement.target.name in ("alpha", "beta")
    ]
    log_widths = sum(np.log(upper - lower) for lower, upper in bounds)
    assert density == pytest.approx(compute_numpy_log_density(model.graph, values) + log_widths)


def test_long_survival_times_have_finite_initial_density():
    data = SURVIVAL_DATA | {"t": [900, NA, 1500, NA], "limit": [2000] * 4}
    pymc_model = to_pymc(load_statements(SURVIVAL.format("dexp(a)"), data))
    assert_matches_interpreter(load_statements(SURVIVAL.format("dexp(a)"), data), pymc_model)


def test_ordinal_gradient_is_finite():
    pymc_model = to_pymc(load_statements(*CASES["ordinal"][1:]))
    assert np.isfinite(evaluate_outputs(pymc_model, lambda model: [model.dlogp()], {"a": 0.3})).all()
