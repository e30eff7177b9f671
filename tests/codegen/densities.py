"""Evaluate the log density of a graph at one point, with PyMC and with the NumPy interpreter."""

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_expression
from pytensor.compile.mode import Mode

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.graph import Deterministic, Potential, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr

# No compilation and no graph rewrites.
PYTHON_MODE = Mode(linker="py", optimizer=None)


def generate_test_point(graph, seed=0):
    """Return distinct values near the centre of each node's distribution, with all deterministic nodes evaluated."""
    rng = np.random.default_rng(seed)
    values = ValueStore(graph)
    for component in schedule_statements(graph):
        for statement, row_indices in component.iterate_steps():
            partial_statement = statement.select_rows(row_indices)
            if isinstance(partial_statement, Deterministic):
                values.store_value(partial_statement.target, evaluate_expr(partial_statement.value, values))
            elif (
                isinstance(partial_statement, Stochastic) and graph.compute_unknown_mask(partial_statement.target).all()
            ):
                values.store_value(partial_statement.target, _draw_central_value(partial_statement, values, rng))
    return values


def _draw_central_value(statement, values, rng):
    distribution, shape = statement.distribution, (1, statement.iterations.row_count)
    args = [
        np.broadcast_to(arg_value := evaluate_expr(arg, values), shape + arg_value.shape[2:])
        for arg in distribution.args
    ]
    value = np.broadcast_to(distribution.family.compute_typical_value(*args), shape + statement.target.shape)
    if distribution.family.is_discrete and distribution.family.is_proper and not distribution.is_bounded:
        return distribution.family.draw_values(rng, *args)
    if statement.target.shape:
        return value
    lower, upper = distribution.family.compute_support(*args)
    lower = lower if distribution.lower is None else np.maximum(lower, evaluate_expr(distribution.lower, values))
    upper = upper if distribution.upper is None else np.minimum(upper, evaluate_expr(distribution.upper, values))
    with np.errstate(invalid="ignore"):
        fraction = rng.uniform(0.3, 0.7, shape)
        value = np.where(
            np.isfinite(lower), lower + fraction, np.where(np.isfinite(upper), upper - fraction, value + fraction)
        )
        value = np.where(np.isfinite(lower + upper), lower + fraction * (upper - lower), value)
    return np.clip(np.round(value), lower, upper) if distribution.family.is_discrete else value


def compute_numpy_log_density(graph, values):
    total = 0.0
    for statement in graph.statements:
        if not isinstance(statement, Deterministic):
            terms = evaluate_expr(
                statement.value if isinstance(statement, Potential) else statement.log_density, values
            )
            total += np.broadcast_to(terms, (1, statement.iterations.row_count)).sum()
    return total


def remove_transforms(model):
    """Remove the transforms of `model`, so that its inputs are the constrained values, and return those inputs."""
    for variable in model.free_RVs:
        model.rvs_to_transforms[variable] = None
        model.rvs_to_values[variable] = variable.type(name=variable.name)
    return model.value_vars


def evaluate_outputs(model, build_outputs, point):
    """Evaluate `build_outputs(model)` at `point`, which maps free variable names to values."""
    inputs = remove_transforms(model)
    function = pm.compile(inputs, build_outputs(model), mode=PYTHON_MODE, on_unused_input="ignore")
    with np.errstate(all="ignore"):
        return function(*(np.asarray(point[variable.name]).astype(variable.dtype) for variable in inputs))


def build_pymc_model(source, data):
    namespace = {"__name__": "generated"}
    exec(compile(source, "<generated>", "exec"), namespace)
    return namespace["build_model"](data)


def to_pymc_point(generated_model, model, values):
    shapes = {variable.name: variable.type.shape for variable in model.free_RVs}
    return {
        name: values.get_readonly(access.name)[0, access.flat_indices.ravel()].reshape(shapes[name])
        for name, access in generated_model.free_variables.items()
    }


def compute_initial_point(model, seed=None):
    """Return PyMC's initial point for `model`. With a `seed`, continuous values are jittered independently."""
    jittered_variables = {variable for variable in model.free_RVs if seed is not None and variable.dtype == "float64"}
    expressions = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
        jitter_rvs=jittered_variables,
    )
    with np.errstate(all="ignore"):
        initial_values = pm.compile([], expressions, random_seed=seed, mode="FAST_COMPILE")()
    return {variable.name: value for variable, value in zip(model.free_RVs, initial_values, strict=True)}


def evaluate_nodes_and_density(model, graph, point):
    """Return the arrays of `graph`, read from the same-named variables of `model`, and the log density at `point`."""
    names = [name for name in graph.definitions if name in model.named_vars and model[name] in model.unobserved_RVs]
    density, *node_values = evaluate_outputs(
        model, lambda model: [model.logp(), *model.replace_rvs_by_values([model[n] for n in names])], point
    )
    values = ValueStore(graph)
    for name, value in zip(names, node_values, strict=True):
        assert value.shape == graph.arrays[name].shape, name
        values[name][:] = value.ravel()
    return values, density


def find_inconsistent_deterministics(graph, values):
    """Return the names of the deterministic arrays whose `values` differ from their defining expressions."""
    return [
        statement.target.name
        for statement in graph.statements
        if isinstance(statement, Deterministic)
        and not np.allclose(
            evaluate_expr(statement.target, values), evaluate_expr(statement.value, values), equal_nan=True
        )
    ]
