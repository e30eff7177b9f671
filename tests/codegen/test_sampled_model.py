"""The generated model has the same log density and values as the NumPy interpreter."""

import numpy as np
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from bugs2pymc import semantics
from bugs2pymc.codegen import generate_model
from bugs2pymc.ir.editing import build_distribution_call
from bugs2pymc.ir.expressions import FlatAccess, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Stochastic
from bugs2pymc.transforms import pipeline
from tests.codegen import models
from tests.codegen.densities import (
    build_pymc_model,
    compute_numpy_log_density,
    evaluate_outputs,
    generate_test_point,
    to_pymc_point,
)


def assert_matches_interpreter(graph):
    generated_model = generate_model(graph, exports=list(graph.definitions))
    model, values = build_pymc_model(generated_model.source, generated_model.data), generate_test_point(graph)
    density, *exported_values = evaluate_outputs(
        model,
        lambda model: [model.logp(), *model.replace_rvs_by_values([model[name] for name in generated_model.exports])],
        to_pymc_point(generated_model, model, values),
    )
    assert np.isfinite(density)
    assert density == pytest.approx(compute_numpy_log_density(graph, values), rel=1e-10)
    for access, actual in zip(generated_model.exports.values(), exported_values, strict=True):
        np.testing.assert_allclose(
            actual.ravel(), values.get_readonly(access.name)[0, access.flat_indices.ravel()], rtol=1e-10
        )


def build_legalized_graph(text, data):
    return pipeline.legalize(semantics.load_model(f"model {{ {text} }}", data, dialect="jags").graph)[-1].graph


@pytest.mark.parametrize("name", models.MODELS)
def test_density_and_exports_match_interpreter(name):
    assert_matches_interpreter(pipeline.legalize(models.load_example(name).graph)[-1].graph)


@st.composite
def draw_array_accesses(draw):
    """Draw flat indices into a 3 x 4 x 2 array: each axis index is constant, follows a grid axis, or is arbitrary."""
    grid = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)))
    index_shape = grid + tuple(draw(st.lists(st.integers(1, 2), max_size=2)))
    rng, index_grids = np.random.default_rng(draw(st.integers(0, 99))), np.indices(index_shape)
    indices = []
    for extent in (3, 4, 2):
        axis_indices = index_grids[draw(st.integers(0, len(index_shape) - 1))]
        tables = (
            0 * axis_indices + 1,
            axis_indices % extent,
            rng.integers(extent, size=3)[axis_indices],
            rng.integers(extent, size=index_shape),
        )
        indices.append(tables[draw(st.integers(0, 3))])
    return grid, np.ravel_multi_index(indices, (3, 4, 2)).reshape(-1, *index_shape[len(grid) :])


def build_iteration_space(grid):
    columns = np.indices(grid).reshape(len(grid), -1) + 1
    return IterationSpace(columns.shape[1], dict(zip("ijk", columns, strict=False)))


@given(draw_array_accesses())
@settings(derandomize=True, max_examples=120, deadline=None)
def test_arbitrary_index_patterns_select_expected_elements(index_pattern):
    grid, flat_indices = index_pattern
    distribution = build_distribution_call("dnorm", make_scalar(0), make_scalar(1))
    statements = (
        Stochastic(
            iterations=build_iteration_space((3, 4, 2)),
            target=FlatAccess("x", np.arange(24)),
            distribution=distribution,
            role=Role.LATENT,
        ),
        Deterministic(
            iterations=build_iteration_space(grid),
            target=FlatAccess("y", np.arange(flat_indices.size).reshape(flat_indices.shape)),
            value=FlatAccess("x", flat_indices),
        ),
    )
    arrays = {"x": Array("x", np.full((3, 4, 2), np.nan)), "y": Array("y", np.full(flat_indices.size, np.nan))}
    generated_model = generate_model(Graph(arrays, statements), exports=["y"])
    model, (label,) = build_pymc_model(generated_model.source, generated_model.data), generated_model.exports
    (actual,) = evaluate_outputs(
        model, lambda m: m.replace_rvs_by_values([m[label]]), {"x": np.arange(24.0).reshape(3, 4, 2)}
    )
    np.testing.assert_array_equal(actual, flat_indices.ravel())


def test_regression_density_matches_scipy():
    x, y = models.VECTOR, models.VECTOR[::-1]
    text = "for (i in 1:5) { y[i] ~ dnorm(b * x[i], tau) }  b ~ dnorm(1, 4)  tau ~ dgamma(3, 0.5)"
    generated_model = generate_model(build_legalized_graph(text, {"x": x, "y": y}))
    (density,) = evaluate_outputs(
        build_pymc_model(generated_model.source, generated_model.data),
        lambda model: [model.logp()],
        {"b": 0.3, "tau": 4.0},
    )
    expected = (
        stats.norm(0.3 * x, 0.5).logpdf(y).sum() + stats.norm(1, 0.5).logpdf(0.3) + stats.gamma(3, scale=2).logpdf(4)
    )
    assert density == pytest.approx(expected, rel=1e-12)


def test_rectangular_loops_need_no_index_tables():
    text = """for (i in 1:3) { a[i] ~ dnorm(0, 1)  for (j in 2:4) { y[i, j] ~ dnorm(a[i] + b[j - 1] * x[j], 1) } }
    for (j in 1:4) { b[j] ~ dnorm(0, 1) }"""
    generated_model = generate_model(build_legalized_graph(text, {"y": models.MATRIX, "x": models.VECTOR}))
    assert sorted(values.shape for values in generated_model.data.values()) == [(3,), (3, 3)]
    assert "[:, None]" in generated_model.source


def test_source_is_independent_of_data_values():
    text = "for (i in 1:5) { y[i] ~ dnorm(a[g[i]], prec) }  for (k in 1:3) { a[k] ~ dnorm(0, 1) }"
    first = generate_model(build_legalized_graph(text, {"y": models.VECTOR, "g": [1, 3, 2, 2, 1], "prec": 2}))
    second = generate_model(build_legalized_graph(text, {"y": -models.VECTOR, "g": [2, 1, 1, 3, 3], "prec": 0.1}))
    assert first.source == second.source
    assert not first.structural_keys


def test_out_of_bounds_index_has_no_finite_log_density():
    generated_model = generate_model(
        build_legalized_graph("n ~ dpois(1)  y ~ dnorm(v[n + 1], 1)", {"v": [1, 2], "y": 0})
    )
    for n in (-1, 2):
        (density,) = evaluate_outputs(
            build_pymc_model(generated_model.source, generated_model.data), lambda model: [model.logp()], {"n": n}
        )
        assert not density > -np.inf


def test_recurrence_padding_keeps_gradient_finite():
    text = """a ~ dnorm(0, 1)  for (i in 1:2) { x[i, 1] <- exp(a)  y[i] ~ dnorm(x[i, n[i]], 1)
    for (t in 2:n[i]) { x[i, t] <- sqrt(h[i, t - 1]) }  for (t in 1:n[i]) { h[i, t] <- x[i, t] * exp(2 * a) } }"""
    generated_model = generate_model(build_legalized_graph(text, {"n": [2, 4], "y": [1, 2]}))

    def build_gradient(model):
        return [pytensor.grad(model.logp(), model.value_vars[0])]

    # Here log x[i, t] = c[t] * a, with c = 1, 3/2, 7/4, 15/8.
    a, c = 0.2, np.array([3 / 2, 15 / 8])
    (actual,) = evaluate_outputs(
        build_pymc_model(generated_model.source, generated_model.data), build_gradient, {"a": a}
    )
    assert actual == pytest.approx(-a + ((np.array([1, 2]) - np.exp(c * a)) * c * np.exp(c * a)).sum())


def test_line_count_is_independent_of_recurrence_length():
    text = "x[1] ~ dnorm(0, 1)  for (t in 2:T) { x[t] <- sin(x[t - 1]) }  y ~ dnorm(x[T], 1)"
    short_source, long_source = (
        generate_model(build_legalized_graph(text, {"T": count, "y": 0})).source for count in (10, 3000)
    )
    assert short_source.count("\n") == long_source.count("\n")


def test_sum_of_2000_terms_evaluates_correctly():
    terms = " + ".join(f"b[{k % 7 + 1}] * {k}" for k in range(2000))
    generated_model = generate_model(
        build_legalized_graph(f"for (k in 1:7) {{ b[k] ~ dnorm(0, 1) }}  s <- {terms}", {}), exports=["s"]
    )
    model, b = build_pymc_model(generated_model.source, generated_model.data), np.arange(7.0)
    (actual,) = evaluate_outputs(model, lambda model: model.replace_rvs_by_values([model["s"]]), {"b": b})
    assert actual.item() == sum(k % 7 * k for k in range(2000))
