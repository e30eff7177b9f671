"""The interface through which the sampler fits a rewrite to the posterior without knowing its transform."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from bugs2pymc.ir.graph import Array
from bugs2pymc.ir.interpreter import ValueStore

# For a transform of the pipeline, the keyword arguments to call it with.
type TransformArguments = Mapping[Callable[..., object], Mapping[str, object]]


class PilotDraws(Protocol):
    """Approximate posterior draws of the graph that a rewrite produced."""

    @property
    def values(self) -> ValueStore:
        """The latent nodes of the rewrite's graph."""

    def compute_derivatives(self, names: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the gradient and negative Hessian diagonal of the log density for each unbounded latent array.

        Both have the shape `(draws, elements)`.
        """


class Tuner:
    """Fits a rewrite to pilot draws. A subclass overrides either update."""

    @property
    def tuned_variables(self) -> tuple[str, ...]:
        """The unbounded latent arrays whose meaning `update_parameters` changes."""
        return ()

    def update_parameters(self, pilot_draws: PilotDraws) -> list[Array]:
        """Return new values for known arrays of the rewrite's graph. They take effect without recompilation."""
        return []

    def update_arguments(self, pilot_draws: PilotDraws) -> TransformArguments:
        """Return arguments with which to repeat the transforms, or nothing if the rewrite is adequate."""
        return {}
