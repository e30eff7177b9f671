"""Every vector and matrix entry, and the transforms through which they are sampled."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import assume, given, settings
from numpy.testing import assert_allclose
from pymc.distributions.distribution import support_point
from scipy import stats

from bugs2pymc.library import find_distribution
from bugs2pymc.library.code import make_literal
from bugs2pymc.library.domains import COUNT
from tests.library import oracles
from tests.library.support import (
    FAST_SETTINGS,
    MULTIVARIATE_DISTRIBUTIONS,
    RNG_STRATEGY,
    draw_valid_params,
    emit_variable,
    evaluate_graph,
    execute_code,
    format_test_id,
    make_argument_names,
)

parametrize_entries = pytest.mark.parametrize("dist", MULTIVARIATE_DISTRIBUTIONS, ids=format_test_id)


@parametrize_entries
@settings(FAST_SETTINGS, max_examples=4)
@given(rng=RNG_STRATEGY)
def test_density_agrees_with_an_independent_formula(dist, rng):
    params = [param[0] for param in draw_valid_params(dist, rng, 1)]
    for x in (dist.draw_values(rng, *params), dist.compute_typical_value(*params)):
        assume(x.ndim == 1 or np.linalg.cond(x) < 1e8)  # a Wishart's draw may be singular to rounding error
        assert_allclose(
            dist.log_density(x, *params),
            oracles.MULTIVARIATE_ORACLES[dist.name](x, *params),
            rtol=1e-6,
            atol=1e-6,
        )


@parametrize_entries
def test_draws_have_unit_mean_likelihood_ratio(dist):
    """E[p'(x) / p(x)] is 1 for any other parameters only if the draws come from p."""
    rng = np.random.default_rng(1)
    params = [param[0] for param in draw_valid_params(dist, rng, 1)]
    x = dist.draw_values(rng, *(np.broadcast_to(param, (20000, *param.shape)) for param in params))
    for k, param in enumerate(params):
        if dist.params[k].domain is COUNT:
            continue
        perturbation = 1 + 0.03 * np.linspace(1, 2, len(param)) if param.ndim == 1 else 1.03
        ratio = np.exp(
            dist.log_density(x, *params[:k], param * perturbation, *params[k + 1 :]) - dist.log_density(x, *params)
        )
        assert abs(ratio.mean() - 1) <= 4 * stats.sem(ratio) + 1e-12
    if np.isfinite(variance := dist.variance(*params)).all():
        assert (np.abs(x.mean(0) - dist.mean(*params)) <= 4 * np.sqrt(variance / len(x))).all()
        assert_allclose(x.var(0), variance, rtol=0.15)


@parametrize_entries
@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_pymc_agrees_with_numpy(dist, batch):
    rng = np.random.default_rng(2)
    params = [param if batch else param[0] for param in draw_valid_params(dist, rng, 2)]
    x = dist.draw_values(rng, *params)
    value, *args = make_argument_names(1 + dist.arity)
    # PyMC draws only with an integer-typed count, which the translation generator provides.
    args = [
        arg.call_method("astype", "int64") if p.domain is COUNT else arg
        for arg, p in zip(args, dist.params, strict=True)
    ]
    with pm.Model() as model:
        codes = emit_variable(dist, "x", args, shape=x.shape), dist.emit_log_density(value, args)
        variable, formula = execute_code(make_literal(codes), x, *params)
    transform = model.rvs_to_transforms[variable]
    unconstrained_value = (
        evaluate_graph([transform.forward(x, *variable.owner.inputs)])[0] if transform else x.astype(variable.dtype)
    )
    outputs = [*model.logp(sum=False, jacobian=False), formula, support_point(variable)]
    *logps, initial_value = evaluate_graph(outputs, {model.rvs_to_values[variable]: unconstrained_value})
    assert_allclose(logps, [dist.log_density(x, *params)] * 2, rtol=1e-6)
    assert np.isfinite(dist.log_density(initial_value, *params)).all()
    assert np.isfinite(dist.log_density(pm.draw(variable, random_seed=1), *params)).all()


def test_cholesky_jacobian_matches_finite_differences():
    with pm.Model() as model:
        variable = execute_code(emit_variable(find_distribution("dwish"), "x", make_argument_names(2)), np.eye(3), 3.5)
    transform, inputs = model.rvs_to_transforms[variable], variable.owner.inputs
    unconstrained_value = np.random.default_rng(3).normal(size=6)
    perturbed_values = unconstrained_value + 1e-6 * np.stack([np.eye(6), -np.eye(6)])
    matrices, log_jacobian = evaluate_graph(
        [
            transform.backward(pm.math.constant(perturbed_values), *inputs),
            transform.log_jac_det(pm.math.constant(unconstrained_value), *inputs),
        ]
    )
    jacobian = (matrices[0] - matrices[1])[:, *np.tril_indices(3)] / 2e-6
    assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1], rtol=1e-6)


def test_a_censored_normal_vector_is_sampled_within_its_bounds():
    dist, lower, mu = find_distribution("dmnorm"), np.array([0.5, -np.inf]), np.array([1.0, 2.0])
    low, *args = make_argument_names(3)
    with pm.Model() as model:
        execute_code(emit_variable(dist, "x", args, low, None, False), lower, mu, np.eye(2))
    [logp] = evaluate_graph([model.logp()], {model.value_vars[0]: np.array([-1.0, 0.3])})
    assert_allclose(logp, stats.norm.logpdf([0.5 + np.exp(-1), 0.3], mu).sum() - 1)


def test_dirichlet_zeros_are_fixed_at_zero():
    dist, alpha = find_distribution("ddirch"), np.array([2.0, 0.0, 1e-5, 3.0])
    x = dist.draw_values(np.random.default_rng(4), alpha)
    assert x[1] == 0 and x[2] > 0
    assert_allclose(dist.log_density([0.3, 0, 0.7], [2, 0, 3]), stats.beta.logpdf(0.3, 2, 3))
    assert dist.log_density([0.3, 0.1, 0.6], [2, 0, 3]) == -np.inf


def test_indefinite_matrix_affects_only_its_batch_element():
    precision = np.array([np.eye(2), [[1, 2], [2, 1]]])
    assert_allclose(
        find_distribution("dmnorm").log_density(np.zeros(2), np.zeros(2), precision), [-np.log(2 * np.pi), -np.inf]
    )
