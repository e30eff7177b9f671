"""User-defined distributions and functions."""

import math
import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bugs2pymc import semantics
from bugs2pymc.errors import BugsError
from bugs2pymc.library import (
    find_distribution,
    find_function,
    formulas,
    register_distribution,
    register_function,
    registry,
)
from bugs2pymc.library.code import make_literal
from tests.library.support import emit_variable, evaluate_graph, execute_code, make_argument_names


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    for table in (registry.DISTRIBUTIONS, registry.FUNCTIONS, registry.DERIVED_FUNCTIONS):
        monkeypatch.setattr(table, "by_name", {name: list(entries) for name, entries in table.by_name.items()})
    yield
    formulas._load_definitions.cache_clear()


def register_rayleigh(**options):
    register_distribution(
        "drayleigh",
        lambda x, sigma: np.log(x / sigma**2) - (x / sigma) ** 2 / 2,
        params={"sigma": "positive"},
        support=(0, np.inf),
        **options,
    )
    return find_distribution("drayleigh")


def test_function_runs_in_numpy_and_pymc_and_can_be_replaced():
    slope = 0.1
    register_function("leaky.logit", lambda x, pt: np.where(x > pt, special.expit(x), slope * x) + (x > 0) + (x > 1))
    entry, args = find_function("leaky.logit"), ([-2, 3], 0)
    pymc_value = evaluate_graph([execute_code(entry.emitter(*make_argument_names(2)), *args)])[0]
    assert_allclose([entry.evaluate_numpy(*args), pymc_value], [[-0.2, special.expit(3) + 2]] * 2)
    assert entry.is_discontinuous
    register_function("leaky.logit", lambda x: 2 * x)
    assert find_function("leaky.logit").evaluate_numpy(4) == 8


def test_cdf_enables_truncation_draws_and_derived_functions():
    dist, oracle = register_rayleigh(cdf=lambda x, sigma: -np.expm1(-((x / sigma) ** 2) / 2)), stats.rayleigh(scale=2)
    assert_allclose(dist.log_density([1, -1, 1], [2, 2, -2]), [oracle.logpdf(1), -np.inf, -np.inf])
    assert_allclose(find_function("qrayleigh").evaluate_numpy(0.3, 2), oracle.ppf(0.3))
    assert stats.kstest(dist.draw_values(np.random.default_rng(1), np.full(500, 2)), oracle.cdf).pvalue > 1e-3
    with pm.Model() as model:
        execute_code(emit_variable(dist, "x", [make_literal(2)], make_literal(1), None, observed=3.0))
    assert_allclose(evaluate_graph([model.logp()]), oracle.logpdf(3) - oracle.logsf(1))


def test_sampling_requires_only_the_log_density():
    register_rayleigh(cdf=lambda x, sigma: x)
    dist = register_rayleigh()
    assert not dist.has_cdf and not dist.is_drawable and find_function("prayleigh") is None
    assert np.isfinite(dist.log_density(dist.compute_typical_value(2), 2))
    with pm.Model() as model:
        execute_code(emit_variable(dist, "x", [make_literal(2)]))
    assert_allclose(
        evaluate_graph([model.logp()], {model.value_vars[0]: 0.5}), stats.rayleigh.logpdf(np.exp(0.5), scale=2) + 0.5
    )


def test_models_resolve_registered_names():
    register_rayleigh()
    register_function("twice", lambda x: 2 * x)
    model = semantics.load_model("model { s ~ dexp(1); y ~ drayleigh(s); k <- twice(y) }", {"y": 1.5})
    assert model.graph.arrays["k"].known_values == 3


def test_documented_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]), {})
    assert_allclose(find_distribution("dkumar").log_density(0.3, 1, 4), stats.beta.logpdf(0.3, 1, 4))
    assert_allclose(find_function("softplus.scaled").evaluate_numpy(0, 2), np.log(2) / 2)


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: register_function("exp", lambda x: x), "built-in"),
        (lambda: register_function("2x", lambda x: x), "a name is a letter"),
        (lambda: register_function("f", lambda x: x if x > 0 else 0), "np.where"),
        (lambda: register_function("f", lambda x: math.log(x)), "`math` module"),
        (lambda: register_function("f", lambda x: special.airy(x)), "airy is not supported"),
        (lambda: register_distribution("dmine", lambda x, a: stats.norm.logpdf(x, a)), "write the formula out"),
        (lambda: register_distribution("dmine", lambda x, a: -x, params={"b": "real"}), "no parameter called b"),
        (lambda: register_distribution("dmine", lambda x, a: -x, params={"a": "big"}), "must be one of real"),
    ],
)
def test_invalid_registration_raises_a_descriptive_error(register, message):
    with pytest.raises(BugsError, match=message):
        register()
