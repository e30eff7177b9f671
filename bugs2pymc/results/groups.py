"""Draws in ArviZ's group layout, shared by saved fits and `Fit.idata`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.ir.graph import Graph
from bugs2pymc.results.variable_draws import VariableDraws

if TYPE_CHECKING:
    import xarray as xr

SAMPLE_DIMS = ("chain", "draw")


@dataclass
class DatasetGroup:
    """Variables as (dimension names, values), and the coordinates of the dimensions that have any."""

    variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = field(default_factory=dict)
    coords: dict[str, np.ndarray] = field(default_factory=dict)

    def add_draws(self, name: str, draws: np.ndarray, axes: Mapping[str, np.ndarray] | None = None) -> None:
        axes = {"chain": np.arange(draws.shape[0]), "draw": np.arange(draws.shape[1]), **(axes or {})}
        self.variables[name] = (tuple(axes), draws)
        self.coords |= axes

    def to_dataset(self) -> xr.Dataset:
        import xarray as xr

        return xr.Dataset(self.variables, self.coords)


def build_variable_group(variables: Iterable[VariableDraws], graph: Graph | None = None) -> DatasetGroup:
    """Return a group of `variables`, in order, with 1-based coordinates. A conflicting name gets the suffix `_`."""
    variables = [variable for variable in variables if len(variable.flat_indices)]
    used_names = {*SAMPLE_DIMS, *(variable.name for variable in variables)}

    def reserve_unique_name(name: str) -> str:
        while name in used_names:
            name += "_"
        used_names.add(name)
        return name

    group = DatasetGroup()
    for variable in variables:
        name = reserve_unique_name(variable.name) if variable.name in SAMPLE_DIMS else variable.name
        known_values = graph.arrays[variable.name].known_values if graph and variable.name in graph.arrays else None
        axes = {
            reserve_unique_name(f"{name}_dim_{axis_index}"): coordinates
            for axis_index, coordinates in enumerate(variable.compute_subarray_indices()[0])
        }
        group.add_draws(name, variable.to_dense(known_values), axes)
    return group


def build_stats_group(stats: Mapping[str, np.ndarray]) -> DatasetGroup:
    group = DatasetGroup()
    for name, values in stats.items():
        group.add_draws(name, values)
    return group
