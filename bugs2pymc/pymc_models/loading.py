"""Converts a `pm.Model`, or a Python file that defines one, to a `PymcModel`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.basic import Variable

from bugs2pymc.data.files import read_source
from bugs2pymc.data.inputs import to_sequence
from bugs2pymc.data.named_values import read_named_values
from bugs2pymc.errors import Source, format_name_list, make_error, suggest_name
from bugs2pymc.pymc_models.files import run_model_file
from bugs2pymc.pymc_models.model import PymcModel, VariableInfo, build_pymc_model
from bugs2pymc.pymc_models.structure import PYTHON_MODE, ForwardSampler, find_sampled_variables, is_random_given
from bugs2pymc.pymc_models.target import PymcTarget
from bugs2pymc.semantics.monitors import MAX_DEFAULT_MONITOR_ELEMENTS
from bugs2pymc.syntax.tree import Dialect

# A larger deterministic is stored only if it is monitored. Heuristic: 32 MB for 4,000 draws.
MAX_STORED_DETERMINISTIC_ELEMENTS = 1000


def load_pymc_model(
    model: Any,
    data: Any = None,
    inits: Any = None,
    dialect: Dialect | None = None,
    monitored_nodes: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> PymcModel:
    """Load `model`. `dialect` only decides the element order of arrays in the files `data` and `inits`."""
    source, reported_names = Source("<PyMC model>", ""), tuple[str, ...]()
    if isinstance(model, str | os.PathLike):
        source = read_source(Path(model))
        names = set(re.findall(r"[\w.]+", source.text))
        model, reported_names = run_model_file(
            source, _read_data(data, names, dialect), _cast_integers(overrides or {})
        )
    elif data is not None:
        raise make_error("bad-option", "a pm.Model already holds its data", help="change them with pm.set_data")
    if not model.free_RVs:
        raise make_error("no-model", "the PyMC model has no free variables")
    if random_names := [rv.name for rv in model.observed_RVs if is_random_given(model.rvs_to_values[rv], [])]:
        raise make_error("unsupported", f"the observed values of {format_name_list(random_names)} are a minibatch")
    try:
        with pytensor.config.change_flags(mode=PYTHON_MODE, cxx=""), np.errstate(all="ignore"):
            monitored_names = {node.partition("[")[0] for node in monitored_nodes} | {*monitored_nodes, *reported_names}
            loaded_model = _analyze_model(model, source, monitored_names)
    except (NotImplementedError, ValueError, IndexError, AssertionError) as exception:
        cause = str(exception).partition("\n")[0]
        raise make_error("bad-model", f"PyMC cannot evaluate the model: {cause}") from exception
    chains = [_validate_inits(values, loaded_model) for values in _read_inits(inits, loaded_model, dialect)]
    return replace(loaded_model, inits=tuple(chains), monitors=_select_monitors(loaded_model, reported_names))


def _read_data(data: Any, names: set[str], dialect: Dialect | None) -> dict[str, Any] | None:
    """Return the values in `data`, or None if there is no source. Those in mappings are unchanged."""
    if not (sources := to_sequence(data)):
        return None
    files = [source for source in sources if not isinstance(source, Mapping)]
    arrays = _cast_integers(read_named_values(files, names, dialect))
    return arrays | {name: value for source in sources if isinstance(source, Mapping) for name, value in source.items()}


def _cast_integers(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Give integer-valued `arrays` an integer dtype, so that the model can use them as indices and sizes."""
    return {
        name: (values.astype(int) if (abs(values) < 2**53).all() and not (values % 1).any() else values)[()]
        for name, values in arrays.items()
    }


def _read_inits(inits: Any, model: PymcModel, dialect: Dialect | None) -> list[dict[str, np.ndarray]]:
    return [read_named_values([source], set(model.variables), dialect) for source in to_sequence(inits)]


def _analyze_model(model: pm.Model, source: Source, monitored_names: set[str]) -> PymcModel:
    point = make_initial_point_fn(model=model, jitter_rvs=set(), return_transformed=True)(0)
    named_variables = [*model.free_RVs, *model.deterministics, *model.observed_RVs]
    evaluate = model.compile_fn(
        model.replace_rvs_by_values(named_variables), inputs=model.value_vars, on_unused_input="ignore"
    )
    values = {
        variable.name: np.asarray(value) for variable, value in zip(named_variables, evaluate(point), strict=True)
    }
    is_stored = {
        variable: values[variable.name].size <= MAX_STORED_DETERMINISTIC_ELEMENTS or variable.name in monitored_names
        for variable in model.deterministics
    }
    deterministics = [variable for variable in model.deterministics if is_stored[variable]]
    sampled_variables = find_sampled_variables(model)
    try:
        forward_sampler = _build_forward_sampler(model, sampled_variables, deterministics, values)
    except NotImplementedError:  # a distribution has no random generator, so the chain samples all that it can
        sampled_variables = find_sampled_variables(model, [rv for rv in model.free_RVs if "float" in rv.dtype])
        forward_sampler = _build_forward_sampler(model, sampled_variables, deterministics, values)
    computed_names = [
        variable.name for variable in deterministics if not forward_sampler or variable not in forward_sampler.outputs
    ]
    variables = {
        variable.name: _describe_variable(model, variable.name, values[variable.name])
        for variable in named_variables
        if is_stored.get(variable, True) and values[variable.name].size
    }
    observations = {rv.name: values[rv.name] for rv in model.observed_RVs if rv.name in variables}
    coords = {dim: labels for dim, labels in model.coords.items() if labels is not None}
    omitted_names = [variable.name for variable in model.deterministics if not is_stored[variable]]
    target = PymcTarget(model, point, sampled_variables, computed_names, forward_sampler, values, omitted_names)
    return build_pymc_model(source, variables, coords, observations, target)


def _build_forward_sampler(
    model: pm.Model, sampled_variables: list[Variable], deterministics: list[Variable], values: dict[str, np.ndarray]
) -> ForwardSampler | None:
    inputs = [*sampled_variables, *model.observed_RVs]
    outputs = [variable for variable in (*model.free_RVs, *deterministics) if is_random_given(variable, inputs)]
    if not outputs:
        return None
    sampler = ForwardSampler(inputs, outputs)
    sampler.draw_values({name: value[None] for name, value in values.items()}, 1, np.random.default_rng(0))
    return sampler


def _describe_variable(model: pm.Model, name: str, value: np.ndarray) -> VariableInfo:
    named_dims = [*model.named_vars_to_dims.get(name, ()), *[None] * value.ndim]
    dims = tuple(named_dims[axis] or f"{name}_dim_{axis}" for axis in range(value.ndim))
    return VariableInfo(value.shape, str(value.dtype), dims)


def _select_monitors(model: PymcModel, reported_names: Sequence[str]) -> tuple[str, ...]:
    """Return the variables in `REPORTED` or else the small ones, or else all that are unobserved."""
    names = [name for name in model.variables if name not in model.data]
    small_names = [name for name in names if model.graph.arrays[name].size <= MAX_DEFAULT_MONITOR_ELEMENTS]
    return tuple([name for name in reported_names if name in names] or small_names or names)


def _validate_inits(inits: Mapping[str, np.ndarray], model: PymcModel) -> dict[str, np.ndarray]:
    assert model.target is not None
    free_names = [variable.name for variable in model.target.model.free_RVs]
    for name, values in inits.items():
        if name not in free_names:
            message = f"{name} is given an initial value, but it is not a free variable"
            raise make_error("bad-initial-value", message, help=suggest_name(name, free_names))
        if values.squeeze().shape != model.graph.arrays[name].known_values.squeeze().shape:
            message = f"the initial value of {name} has shape {values.shape}, not {model.variables[name].shape}"
            raise make_error("bad-initial-value", message)
    return dict(inits)
