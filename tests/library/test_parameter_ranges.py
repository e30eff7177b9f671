"""Outside a parameter's range the density is zero, as in JAGS, in NumPy and in PyMC alike."""

import numpy as np
import pymc as pm
import pytensor
import pytest

from bugs2pymc.library import find_distribution
from tests.library.support import (
    MULTIVARIATE_DISTRIBUTIONS,
    SCALAR_DISTRIBUTIONS,
    compile_graph,
    draw_valid_params,
    emit_variable,
    evaluate_graph,
    execute_code,
    format_test_id,
    make_argument_names,
)

IDENTITY = np.eye(2)
PROBE_VALUES = (-1.0, 0.0, 1.0, 3.0, 50.0)


def compute_pymc_log_density(dist, x, params):
    value, *args = make_argument_names(1 + len(params))
    with pm.Model() as model:
        execute_code(emit_variable(dist, "x", args, observed=value), x, *params)
    return evaluate_graph([model.logp()])[0]


@pytest.mark.parametrize(
    ("name", "x", "params", "is_valid"),
    [
        ("dmt", [1, 0], ([0, 0], IDENTITY, 1.99), False),
        ("dmt", [1, 0], ([0, 0], IDENTITY, 2), True),
        ("dwish", IDENTITY, (IDENTITY, 1.99), False),
        ("dwish", IDENTITY, (IDENTITY, 2), True),
        ("dmulti", [0, 0], ([0, 0], 0), True),
        ("dmulti", [1, 0], ([0, 0], 1), False),
        ("dmulti", [0, 0], ([-1, 2], 0), False),
        ("dnegbin", 0, (0.5, 0), True),
        ("dnegbin", 0, (0, 1), False),
        ("dbin", 0, (0.5, 0), True),
        ("dpois", 0, (0,), True),
    ],
)
def test_range_boundaries_match_jags(name, x, params, is_valid):
    dist = find_distribution(name)
    assert dist.has_valid_params(*params) == is_valid
    log_density = dist.log_density(x, *params)
    assert np.isfinite(log_density) == is_valid
    assert compute_pymc_log_density(dist, x, params) == pytest.approx(log_density)


@pytest.mark.parametrize("dist", [*SCALAR_DISTRIBUTIONS, *MULTIVARIATE_DISTRIBUTIONS], ids=format_test_id)
def test_every_invalid_parameter_gives_zero_density(dist):
    params = [param[0] for param in draw_valid_params(dist, np.random.default_rng(5), 1)]
    x = dist.compute_typical_value(*params)
    value, *args = make_argument_names(1 + len(params))
    inputs = {f"arg{k}": pytensor.shared(np.asarray(param), shape=np.shape(param)) for k, param in enumerate(params, 1)}
    with pm.Model() as model:
        execute_code(emit_variable(dist, "x", args, observed=value), x, **inputs)
    compute_log_density = compile_graph([model.logp()])
    for k, param in enumerate(params):
        for probe_value in PROBE_VALUES:
            probe_params = [*params[:k], np.array(param), *params[k + 1 :]]
            probe_params[k].flat[0] = probe_value
            if not dist.has_valid_params(*probe_params):
                for variable, probe_param in zip(inputs.values(), probe_params, strict=True):
                    variable.set_value(probe_param)
                assert dist.log_density(x, *probe_params) == -np.inf, (k, probe_value)
                assert not compute_log_density()[0] > -np.inf, (k, probe_value)
