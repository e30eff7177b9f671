"""Adding a step method, the kernel cache, and the entry points that kernels call."""

import ctypes
import importlib
import sys

import numpy as np
import pytest
from scipy import stats

import bugs2pymc
from bugs2pymc import semantics
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.compound import jit
from bugs2pymc.sampling.plan import build_plan
from bugs2pymc.sampling.steps.primitives import STATE_DTYPE
from bugs2pymc.sampling.steps.registry import STEP_METHODS
from tests.sampling.steps.toy_method import NormalMean


def test_a_new_method_takes_one_file_and_one_registry_line(request):
    STEP_METHODS.insert(0, NormalMean())
    request.addfinalizer(lambda: STEP_METHODS.pop(0))
    model = "model { mu ~ dflat()  s ~ dunif(0, 100)  for (i in 1:8) { y[i] ~ dnorm(mu, 1 / (s * s)) } }"
    y = np.array([1.2, 3.1, 2.2, 0.4, 2.9, 1.7, 2.0, 3.6])
    fit = bugs2pymc.sample(model, {"y": y}, seed=1, ess=4000)
    assert fit.plan[-2:] == ("sampled by a toy method: mu", "sampled by NUTS: s")
    posterior = stats.t(6, y.mean(), y.std() / np.sqrt(6))
    assert stats.kstest(fit.draws("mu").ravel(), posterior.cdf).statistic < 0.03


def test_a_step_evaluates_only_the_terms_that_depend_on_its_nodes():
    model = (
        "model { k ~ dpois(20)  a ~ dnorm(0, 1)  x ~ dnorm(k, 1)  w ~ dnorm(a, 1)  u ~ dunif(0, k)  v ~ dnorm(u, 1) }"
    )
    plan = build_plan(semantics.load_model(model, {"x": 18, "w": 1, "v": 3}).graph, method="metropolis")
    compiled_model = CompiledModel.from_plan(plan)
    density, slices = compiled_model.density, compiled_model.density.slices
    count_step = plan.steps.bind_to_density(compiled_model.generated_model, density)[0].steps[0]
    x, result, workspace = np.zeros(density.size), np.zeros(1), density.create_workspace()
    x[slices["k"]], x[slices["a"]] = 12, np.nan
    entry_point = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(count_step.log_density_entry)
    entry_point(x.ctypes.data, result.ctypes.data, workspace.user_data)
    # u is k / 2, and its prior times its Jacobian is 1 / 4.
    assert result[0] == pytest.approx(
        stats.poisson.logpmf(12, 20) + stats.norm.logpdf([18 - 12, 3 - 6]).sum() - np.log(4)
    )


def test_the_kernel_cache_notices_an_edit_of_a_callee(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    header = "from bugs2pymc.sampling.steps.primitives import jittable\n"
    (tmp_path / "edited_kernel.py").write_text(
        f"{header}from edited_callee import get_value\n@jittable\ndef store_value(state, x):\n    x[0] = get_value()\n"
    )
    for expected in (1, 22):
        (tmp_path / "edited_callee.py").write_text(f"{header}@jittable\ndef get_value():\n    return {expected}\n")
        importlib.invalidate_caches()
        x = np.zeros(1)
        jit.CompiledCall(importlib.import_module("edited_kernel").store_value, np.zeros(1, STATE_DTYPE), x)()
        assert x[0] == expected
        del sys.modules["edited_kernel"], sys.modules["edited_callee"]
