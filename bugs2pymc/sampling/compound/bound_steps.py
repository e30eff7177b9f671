"""Steps in terms of a compiled density: what a chain needs to build its kernels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.errors import Span
from bugs2pymc.sampling.steps.context import build_domain_table
from bugs2pymc.sampling.steps.interface import Assignment, KernelContext, StepMethod

if TYPE_CHECKING:
    from bugs2pymc.native import Density


@dataclass(frozen=True, eq=False)
class BoundStep:
    method: StepMethod
    assignment: Assignment
    model: KernelContext
    # The addresses of the assignment's entry points. Without the first, a kernel evaluates the full log density.
    log_density_entry: int = 0
    outputs_entry: int = 0
    # In leapfrog steps of the whole model: the kernel's own work in one run, and each of its evaluations.
    run_cost: float = 0.0
    evaluation_cost: float = 1.0


def bind_to_coordinates(method: StepMethod, assignment: Assignment, density: Density) -> BoundStep:
    """Return a step that needs no plan: the nodes of `assignment` are position indices of `density`."""
    domains = build_domain_table(density.size)
    domains["is_integer"] = density.discrete_mask
    return BoundStep(method, assignment, KernelContext(density, np.arange(density.size), domains))


@dataclass(frozen=True, eq=False)
class BoundStage:
    """One part of the model with its steps. Only a model with `cut()` has more than one stage."""

    steps: tuple[BoundStep, ...]
    # The coordinates that hold the values of `cut()`, and the outputs of `sources_entry` that they are copied from.
    copy_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    source_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    sources_entry: int = 0
    source_count: int = 0
    span: Span | None = None

    def add_steps(self, *steps: BoundStep) -> BoundStage:
        return replace(self, steps=(*self.steps, *steps))
