"""Every scalar entry: NumPy against SciPy, PyMC against NumPy, and draws against the cdf."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy import stats

from bugs2pymc.library.code import make_literal, make_name
from tests.library import oracles
from tests.library.support import (
    FAST_SETTINGS,
    RNG_STRATEGY,
    SCALAR_DISTRIBUTIONS,
    draw_valid_params,
    emit_variable,
    evaluate_graph,
    execute_code,
    format_test_id,
    make_argument_names,
)

pytestmark = [
    pytest.mark.parametrize("dist", SCALAR_DISTRIBUTIONS, ids=format_test_id),
    pytest.mark.filterwarnings("error:::bugs2pymc"),
]


@FAST_SETTINGS
@given(rng=RNG_STRATEGY)
def test_numpy_agrees_with_scipy(dist, rng):
    params = [param[0] for param in draw_valid_params(dist, rng, 1)]
    oracle = oracles.SCALAR_ORACLES[format_test_id(dist)](*params)
    x = np.array(
        [*dist.draw_values(rng, *(np.stack([p] * 4) for p in params)), dist.compute_typical_value(*params), -3.0, 7.0]
    )
    x = np.minimum(x, 1e4) if dist.is_discrete else x
    expected = oracle.logpmf(x) if dist.is_discrete else oracle.logpdf(x)
    is_comparable = (expected > -600) | (dist.log_density(x, *params) == -np.inf)  # SciPy underflows first
    assert_allclose(dist.log_density(x, *params)[is_comparable], expected[is_comparable], rtol=1e-8, atol=1e-9)
    assert np.isfinite(expected[4])
    assert_allclose(np.exp(dist.compute_log_mass(-np.inf, x, *params)), oracle.cdf(x), atol=1e-9)
    assert_allclose(np.exp(dist.compute_log_mass(x + dist.is_discrete, np.inf, *params)), 1 - oracle.cdf(x), atol=1e-9)
    if np.isfinite(variance := dist.variance(*params)):
        assert_allclose([dist.mean(*params), variance], [oracle.mean(), oracle.var()], rtol=1e-6, atol=1e-9)


def test_quantile_inverts_the_cdf(dist):
    params, q = draw_valid_params(dist, np.random.default_rng(1), 4), np.array([0.01, 0.3, 0.6, 0.95])
    x = dist.quantile(q, *params)
    cdf = np.exp(dist.compute_log_mass(-np.inf, x, *params))
    if dist.is_discrete:
        assert (cdf >= q).all() and (np.exp(dist.compute_log_mass(-np.inf, x - 1, *params)) < q).all()
    else:
        assert_allclose(cdf, q, rtol=1e-8)


def test_draws_follow_the_cdf(dist):
    rng, count = np.random.default_rng(2), 2000
    params = [np.repeat(param, count // 5, axis=0) for param in draw_valid_params(dist, rng, 5)]
    lower, upper = (np.repeat(dist.quantile(q, *(p[:: count // 5] for p in params)), count // 5) for q in (0.3, 0.9))
    for x, bounds in (
        (dist.draw_values(rng, *params), (-np.inf, np.inf)),
        (dist.draw_truncated(rng, lower, upper, *params), (lower, upper)),
    ):
        cdf_values = np.exp(dist.compute_log_mass(bounds[0], x, *params))
        if dist.is_discrete:
            cdf_values -= rng.random(count) * np.exp(dist.log_density(x, *params))
        assert stats.kstest(cdf_values / np.exp(dist.compute_log_mass(*bounds, *params)), "uniform").pvalue > 1e-4


def test_invalid_parameters_give_zero_density_and_nan_draws(dist):
    rng = np.random.default_rng(3)
    params = draw_valid_params(dist, rng, 2)
    x = dist.compute_typical_value(*params)
    for k, param in enumerate(params):
        for invalid_value in (-1.0, np.nan):
            modified_params = [
                *params[:k],
                np.stack([np.full_like(param[0], invalid_value), param[1]]),
                *params[k + 1 :],
            ]
            if not dist.has_valid_params(*modified_params)[0]:
                assert np.isfinite(dist.log_density(x, *modified_params)).tolist() == [False, True]
                assert np.isnan(dist.draw_values(rng, *modified_params)).tolist() == [True, False]


def test_pymc_agrees_with_numpy(dist):
    rng = np.random.default_rng(4)
    params = draw_valid_params(dist, rng, 3)
    lower, upper = (dist.quantile(q, *params) for q in (0.2, 0.9))
    x = dist.draw_truncated(rng, lower, upper, *params)
    value, low, high, *args = make_argument_names(3 + dist.arity)
    codes = (
        emit_variable(dist, "unbounded", args, shape=(3,)),
        emit_variable(dist, "truncated", args, low, high, observed=value),
        emit_variable(dist, "censored", args, low, None, False, shape=(3,)),
        dist.emit_log_density(value, args),
        dist.emit_log_mass(low, make_name("np.inf"), args),
    )
    with pm.Model() as model:
        unbounded_variable, _, censored_variable, *formulas = execute_code(
            make_literal(codes), x, lower, upper, *params
        )
    point = {}
    for variable in (unbounded_variable, censored_variable):
        transform = model.rvs_to_transforms[variable]
        unconstrained_value = evaluate_graph([transform.forward(x, *variable.owner.inputs)])[0] if transform else x
        point[model.rvs_to_values[variable]] = unconstrained_value.astype(variable.dtype)
    logps = model.logp([model[key] for key in ("unbounded", "truncated", "censored")], sum=False, jacobian=False)
    logp, mass = dist.log_density(x, *params), dist.compute_log_mass(lower, upper, *params)
    expected = [logp, logp - mass, logp, logp, dist.compute_log_mass(lower, np.inf, *params)]
    assert_allclose(evaluate_graph([*logps, *formulas], point), expected, rtol=1e-6, atol=1e-7)
