"""Add the translation's variables to a posterior group, since PyMC redraws from the prior any that it lacks."""

from collections.abc import Mapping
from functools import cache, partial
from math import prod

import numpy as np
import xarray as xr

from bugs2pymc import limits
from bugs2pymc.codegen.function_body import NameAllocator
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.expressions import FlatAccess
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Role
from bugs2pymc.results.groups import SAMPLE_DIMS
from bugs2pymc.results.lazy_arrays import make_lazy_variable
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import concatenate_chunks, evaluate_broadcast, recompute_variables
from bugs2pymc.results.variable_draws import format_element_labels
from bugs2pymc.translation.variable_map import VariableMap, build_variable_map


def add_pymc_variables(posterior: xr.Dataset, fit: Posterior) -> xr.Dataset:
    """Return `posterior` with every free variable of the translation, and with entire arrays where PyMC reads them."""
    try:
        variable_map = build_variable_map(fit.model)
    except BugsError:  # the model has no translation
        return posterior
    accesses = {
        label: access
        for label, access in {**variable_map.free_variables, **variable_map.deterministics}.items()
        if (
            not _is_complete(posterior[label], access, fit)
            if label in posterior
            else label in variable_map.free_variables
        )
    }
    if 8 * prod(fit.shape) * sum(access.flat_indices.size for access in accesses.values()) > limits.MAX_DRAW_BYTES:
        # Keep the arrays that the run stores. PyMC draws the others correctly, as no data inform them.
        accesses = {label: access for label, access in accesses.items() if access.name in fit.run.latent}
    compute_draws = cache(partial(_compute_draws, fit, variable_map, accesses))
    posterior = posterior.drop_vars(accesses, errors="ignore")
    posterior = posterior.drop_dims(
        set(posterior.dims) - {*SAMPLE_DIMS, *(dim for item in posterior.values() for dim in item.dims)}
    )

    def get_draws(label: str) -> np.ndarray:
        return compute_draws()[label]

    for label, access in accesses.items():
        dim_allocator = NameAllocator([*map(str, posterior.variables), *accesses])
        coords = {
            dim_allocator.allocate_name(f"{label}_dim_{axis}"): values
            for axis, values in enumerate(_build_coordinates(access, fit))
        }
        variable = make_lazy_variable(
            (*SAMPLE_DIMS, *coords), (*fit.shape, *access.shape), float, partial(get_draws, label)
        )
        posterior = posterior.assign({label: variable}).assign_coords(coords)
    return posterior


def _is_complete(variable: xr.DataArray, access: FlatAccess, fit: Posterior) -> bool:
    """Return whether the monitored `variable` has the shape of `access`, and draws of all its unknown elements."""
    graph, monitored_draws = fit.model.graph, fit.run.monitored.get(access.name)
    if variable.shape[2:] != access.shape or monitored_draws is None:
        return False
    is_unknown = np.isnan(graph.arrays[access.name].known_values.ravel())
    is_unknown &= access.name in graph.definitions and graph.definitions[access.name].statement_index != UNDEFINED_INDEX
    is_unknown[monitored_draws.flat_indices] = False
    return not is_unknown.any()


def _build_coordinates(access: FlatAccess, fit: Posterior) -> list[np.ndarray]:
    """Return the BUGS indices or element names of a vector's elements; for more axes, one-based positions."""
    array = fit.model.graph.arrays.get(access.name)
    if array is None or len(access.shape) != 1:
        return [np.arange(1, extent + 1) for extent in access.shape]
    flat_indices = access.flat_indices[0]
    return [
        flat_indices + 1
        if len(array.shape) == 1
        else np.array(format_element_labels(array.name, array.shape, flat_indices))
    ]


def _compute_draws(
    fit: Posterior, variable_map: VariableMap, accesses: Mapping[str, FlatAccess]
) -> dict[str, np.ndarray]:
    graph = fit.model.graph
    source_accesses = [access for access in accesses.values() if access.name in graph.arrays]
    has_new_arrays = len(source_accesses) < len(accesses)
    latent_targets = [
        statement.target for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED) if has_new_arrays
    ]
    chunks: dict[str, list[np.ndarray]] = {label: [] for label in accesses}
    for values in recompute_variables(fit, [*source_accesses, *latent_targets]):
        for rewrite in variable_map.rewrites if has_new_arrays else ():
            values.graph = rewrite.graph
            rewrite.forward_map(values)
        for label, access in accesses.items():
            chunks[label].append(evaluate_broadcast(access, values)[:, 0])
    return {label: concatenate_chunks(fit, label_chunks) for label, label_chunks in chunks.items()}
