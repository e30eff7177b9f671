"""A PyMC model in the form that the sampler and `Fit` use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bugs2pymc.errors import Source
from bugs2pymc.ir.graph import Array, Graph
from bugs2pymc.semantics import Model
from bugs2pymc.syntax import tree

if TYPE_CHECKING:
    from bugs2pymc.pymc_models.target import PymcTarget


@dataclass(frozen=True)
class VariableInfo:
    shape: tuple[int, ...]
    dtype: str
    dims: tuple[str, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class PymcModel(Model):
    """A model whose graph has an array for each variable, and no statements. `data` holds the observed values."""

    variables: Mapping[str, VariableInfo]
    coords: Mapping[str, Sequence[Any]]
    target: PymcTarget | None  # None in a loaded fit, which holds no code

    def encode_metadata(self) -> dict[str, Any]:
        """Return the JSON form of `variables` and `coords`. A label that is not a number becomes a string."""
        coords = {dim: np.asarray(labels) for dim, labels in self.coords.items()}
        return {
            "variables": {name: asdict(info) for name, info in self.variables.items()},
            "coords": {
                dim: labels.tolist()
                if labels.dtype.kind in "biuf" and labels.ndim == 1
                else [*map(str, self.coords[dim])]
                for dim, labels in coords.items()
            },
        }


def build_pymc_model(
    source: Source,
    variables: Mapping[str, VariableInfo],
    coords: Mapping[str, Sequence[Any]],
    observations: Mapping[str, np.ndarray],
    target: PymcTarget | None = None,
) -> PymcModel:
    arrays = {
        name: Array(name, np.array(observations[name], float) if name in observations else np.full(info.shape, np.nan))
        for name, info in variables.items()
    }
    program = tree.Program((), (), (), (), source)
    return PymcModel(
        program,
        observations,
        "jags",
        Graph(arrays, (), is_opaque=True),
        variables=variables,
        coords=coords,
        target=target,
    )


def decode_pymc_model(source: Source, metadata: Mapping[str, Any], observations: Mapping[str, np.ndarray]) -> PymcModel:
    """The inverse of `PymcModel.encode_metadata`."""
    variables = {
        name: VariableInfo(tuple(info["shape"]), info["dtype"], tuple(info["dims"]))
        for name, info in metadata["variables"].items()
    }
    return build_pymc_model(source, variables, metadata["coords"], observations)
