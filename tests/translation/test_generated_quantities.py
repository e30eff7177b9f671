"""The optimized translation recovers eliminated nodes from their exact conditional distribution."""

from itertools import product

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bugs2pymc import semantics
from bugs2pymc.errors import BugsError
from bugs2pymc.translation import translate_model
from tests.codegen.densities import PYTHON_MODE, build_pymc_model, evaluate_outputs

# Four standard errors of a frequency are then at most 0.082.
DRAW_COUNT = 600


def translate_optimized(text, data):
    return translate_model(semantics.load_model(f"model {{ {text} }}", data, dialect="jags"), tuned=True)


def draw_nodes(translation, names, **fixed_values):
    """Draw the nodes in `names`, with the sampled variables set to `fixed_values`."""
    model = pm.do(build_pymc_model(translation.source, translation.data), fixed_values)
    return pm.draw([model[name] for name in names], DRAW_COUNT, random_seed=1, mode=PYTHON_MODE)


def assert_frequencies(actual, expected):
    assert np.all(np.abs(actual - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAW_COUNT))


def test_cycle_of_states_is_recovered_jointly():
    text = """m ~ dnorm(0, 1)  z[1] ~ dcat(P[1, ])  for (t in 2:4) { z[t] ~ dcat(P[z[t - 1], ]) }
    for (t in 1:4) { y[t] ~ dnorm(m * z[t], 1) }  same <- equals(z[1], z[4])  v ~ dnorm(same, 1)"""
    transition_matrix, y, m = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([1.4, 2.2, 0.6, 1.9]), 1.1
    paths = np.array(list(product((0, 1), repeat=4)))
    weights = transition_matrix[0, paths[:, 0]] * transition_matrix[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    weights *= stats.norm(m * (paths + 1)).pdf(y).prod(axis=1) * stats.norm(paths[:, 0] == paths[:, 3]).pdf(0.8)
    translation = translate_optimized(text, {"P": transition_matrix, "y": y, "v": 0.8})
    assert "__main__" in translation.source
    assert "- y[t] ~ dnorm(m * z[t], 1)" in translation.source

    namespace = {"__name__": "tuned"}
    exec(translation.source, namespace)
    sampled_model = namespace["build_model"](translation.data, predict=False)
    (density,) = evaluate_outputs(sampled_model, lambda model: [model.logp()], {"m": m})
    assert density == pytest.approx(np.log(weights.sum()) + stats.norm.logpdf(m))

    z, endpoints_equal = draw_nodes(translation, ["z", "same"], m=m)
    assert_frequencies((z[:, None] == paths + 1).all(axis=2).mean(axis=0), weights / weights.sum())
    np.testing.assert_array_equal(endpoints_equal, z[:, 0] == z[:, 3])


def test_censored_values_follow_truncated_distribution():
    text = "m ~ dnorm(0, 1)  for (i in 1:2) { c[i] ~ dinterval(t[i], 1)  t[i] ~ dnorm(m, 1) }"
    (t,) = draw_nodes(translate_optimized(text, {"c": [0, 1], "t": [0.2, np.nan]}), ["t"], m=0.5)
    assert (t[:, 0] == 0.2).all()
    assert stats.kstest(t[:, 1], stats.truncnorm(0.5, np.inf, loc=0.5).cdf).pvalue > 0.001


def test_autoregressive_forecast_is_forward_sampled():
    text = "m ~ dnorm(0, 1)  y ~ dnorm(m, 1)  x[1] <- m  for (t in 2:4) { x[t] ~ dnorm(0.5 * x[t - 1], 1) }"
    (x,) = draw_nodes(translate_optimized(text, {"y": 0}), ["x"], m=4.0)
    assert stats.kstest(x[:, 3], stats.norm(0.5, np.sqrt(1 + 1 / 4 + 1 / 16)).cdf).pvalue > 0.001


def test_cut_is_rejected():
    with pytest.raises(BugsError, match="cut"):
        translate_optimized("a ~ dnorm(0, 1)  b <- cut(a)  y ~ dnorm(b, 1)", {"y": 1})
