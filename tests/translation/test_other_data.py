"""A translation serves other data, and its model accepts the draws of a fit."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bugs2pymc
from bugs2pymc.translation import to_pymc, translate_model
from tests.codegen.densities import PYTHON_MODE, build_pymc_model, evaluate_outputs
from tests.translation.test_translation import assert_matches_interpreter, extract_docstring, load_statements

NA = np.nan
OPTIONS = {"compile_kwargs": {"mode": PYTHON_MODE}, "progressbar": False}

# For each case: the BUGS statements, the data of the translation, and other data.
CASES = {
    "counts that bound a latent total": (
        "p ~ dbeta(2, 2)  for (i in 1:R) { n[i] ~ dpois(1)  y[i] ~ dbin(p, n[i]) }",
        {"R": 14, "y": np.arange(14)},
        {"R": 2, "y": [30, 1]},
    ),
    "rows that fold to constants": (
        "p ~ dbeta(2, 2)  q[1] <- 0  q[2] <- p  for (i in 1:N) { e[i] <- 2 * q[g[i]]  y[i] ~ dnorm(e[i], 1) }",
        {"N": 30, "g": np.arange(30) % 2 + 1, "y": np.ones(30)},
        {"N": 3, "g": [2, 2, 1], "y": [0, 1, 2]},
    ),
    "ragged loops with empty last rows": (
        "a ~ dnorm(0, 1)  for (i in 1:N) { for (t in f[i]:2) { m[i, t] <- a * t  y[i, t] ~ dnorm(m[i, t], 1) } }",
        {"N": 3, "f": [1, 2, 3], "y": np.ones((3, 2))},
        {"N": 5, "f": [2, 1, 1, 2, 3], "y": np.ones((5, 2))},
    ),
    "missing values in part of an array": (
        "a ~ dnorm(0, 1)  y[1] ~ dnorm(0, 1)  for (t in 2:5) { y[t] ~ dnorm(a * t, 1) }",
        {"y": [1, 2, 3, NA, NA]},
        {"y": [1, NA, 3, 4, 5]},
    ),
    "a series whose missing values become adjacent": (
        "a ~ dnorm(0.5, 1)  for (t in 2:T) { y[t] ~ dnorm(1 + a * y[t - 1], 1) }",
        {"T": 6, "y": [1, NA, 3, NA, 2, 1]},
        {"T": 5, "y": [1, NA, NA, 4, 5]},
    ),
    "censoring": (
        "a ~ dexp(1)  for (i in 1:N) { c[i] ~ dinterval(t[i], limit[i])  t[i] ~ dexp(a) }",
        {"N": 3, "t": [1, NA, 1], "c": [0, 1, 0], "limit": [2, 2, 2]},
        {"N": 4, "t": [NA, 1, NA, 2], "c": [1, 0, 1, 0], "limit": [1.5, 2, 3, 4]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_source_needs_only_user_data(name):
    text, data, other_data = CASES[name]
    translation, other_model = translate_model(load_statements(text, data)), load_statements(text, other_data)
    assert translation.data.keys() <= data.keys()
    assert_matches_interpreter(other_model, build_pymc_model(translation.source, other_model.data), seed=None)


def test_docstring_says_that_a_forecast_allows_no_other_gap():
    model = load_statements("a ~ dnorm(0, 1)  for (t in 2:4) { y[t] ~ dnorm(a * y[t - 1], 1) }", {"y": [1, 1, 2, NA]})
    assert "no observed node depends on a missing value of y" in extract_docstring(model)


def test_marginalized_mixture_accepts_other_missing_values():
    text = "a ~ dnorm(0, 1)  for (i in 1:3) { z[i] ~ dbern(0.3)  y[i] ~ dnorm(a * z[i], 1) }"
    source = translate_model(load_statements(text, {"y": [1, NA, 3]}), tuned=True).source
    point = {"a": 0.6, "z_state": [0, 0, 0], "y_missing": [0]}
    (terms,) = evaluate_outputs(
        build_pymc_model(source, {"y": [NA, 2, 3]}), lambda model: model.logp(model.observed_RVs, sum=False), point
    )
    np.testing.assert_allclose(np.exp(terms), [1, *(stats.norm.pdf([[2], [3]], [0, 0.6]) @ [0.7, 0.3])])


def test_set_data_changes_which_values_are_missing():
    text = "b ~ dnorm(0, 1)  for (i in 1:N) { y[i] ~ dnorm(b * x[i], 1) }"
    with to_pymc(load_statements(text, {"N": 3, "x": [1, 2, 3], "y": [1, NA, 2]})) as pymc_model:
        pm.set_data({"x": [1, 2, 3, 4], "y_data": [0, 5, 0, 7], "y_is_missing": [True, False, True, False]})
    (terms,) = evaluate_outputs(
        pymc_model, lambda model: model.logp(model.observed_RVs, sum=False), {"b": 2, "y_missing": [0, 0]}
    )
    np.testing.assert_allclose(terms, stats.norm.logpdf([5, 7], [4, 8]))


def test_set_data_changes_the_missing_values_of_a_series():
    text = "for (t in 2:4) { y[t] ~ dnorm(y[t - 1], 1) }"
    with to_pymc(load_statements(text, {"y": [1, NA, 2, 3]})) as pymc_model:
        pm.set_data({"y_data": [1, 5, 0, 0], "y_is_missing": [False, False, True, True]})
    (density,) = evaluate_outputs(pymc_model, lambda model: [model.logp()], {"y_missing": [3, 2]})
    assert density == pytest.approx(stats.norm.logpdf([4, -2, -1]).sum())


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImplicitFreezeWarning")
def test_file_with_only_the_noncentered_form_predicts_from_idata():
    text = """model { tau ~ dgamma(1, 20)
    for (i in 1:2) { d[i, 1] <- 0
    for (k in 2:n[i]) { d[i, k] ~ dnorm(d[i, k - 1], tau)  y[i, k] ~ dnorm(d[i, k], 100) } } }"""
    data = {"n": [3, 2], "y": [[NA, 5, 10], [NA, -5, NA]]}
    fit = bugs2pymc.sample(text, data, monitor="tau", seed=1, chains=1, draws=40, progress=False)
    with build_pymc_model(bugs2pymc.translate(text, data), data):
        predictions = pm.sample_posterior_predictive(fit.idata, random_seed=1, **OPTIONS)["posterior_predictive"]
    np.testing.assert_allclose(predictions["y"].mean(["chain", "draw"]), [5, 10, -5], atol=0.3)


@pytest.mark.parametrize("monitor", ["a", ["b[3]", "u[2]"]])
def test_model_accepts_idata_whatever_was_monitored(monitor):
    text = """model { for (i in 1:4) { y[i] ~ dnorm(a + b[g[i]] + u[i], 100)  u[i] ~ dnorm(0, 100) }
      a ~ dnorm(0, 0.01)  b[1] <- 0  for (k in 2:3) { b[k] ~ dnorm(0, 0.01) } }"""
    data = {"g": [1, 2, 3, 3], "y": [0, 5, 10, NA]}
    fit = bugs2pymc.sample(text, data, monitor=monitor, seed=1, chains=1, draws=40, progress=False)
    with bugs2pymc.to_pymc(text, data):
        predictions = pm.sample_posterior_predictive(fit.idata, random_seed=1, **OPTIONS)["posterior_predictive"]
        log_likelihood = pm.compute_log_likelihood(fit.idata, extend_inferencedata=False, **OPTIONS)
    np.testing.assert_allclose(predictions["y_observed"].mean(["chain", "draw"]), [0, 5, 10], atol=0.3)
    means = fit.draws("a")[..., None] + fit.draws("b") + fit.draws("u")[..., :3]
    np.testing.assert_allclose(
        log_likelihood["y_observed"], stats.norm.logpdf([0, 5, 10], means, 0.1), rtol=1e-4, atol=1e-3
    )
