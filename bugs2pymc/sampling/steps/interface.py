"""The interface between step methods and the compound sampler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bugs2pymc.analysis.dependencies import NO_INDEX
from bugs2pymc.ir.expressions import ArrayAccess, Expr
from bugs2pymc.ir.graph import Graph, IterationSpace
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.sampling.steps.context import PlanningContext

if TYPE_CHECKING:
    from bugs2pymc.native import Density


@dataclass(frozen=True)
class Output:
    """An expression that a kernel reads: `value` in each row of `iterations`."""

    value: Expr
    iterations: IterationSpace = field(default_factory=IterationSpace)


@dataclass(frozen=True, eq=False)
class Assignment:
    """The nodes that one kernel changes, and the values that it needs from the model."""

    nodes: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))  # claimed: later methods do not get them
    shared_nodes: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))  # other methods update these too
    required_outputs: Mapping[str, Output] = field(default_factory=dict)  # for `evaluate_outputs`
    details: Any = None  # what `build_kernel` needs to know from planning
    estimated_cost: float = 0.0  # the kernel's nominal nanoseconds for each run, without its evaluations of the model
    iterations_per_draw: int = 1  # for cheap steps that mix slowly; the largest in the plan also lengthens warm-up

    @property
    def changed_nodes(self) -> np.ndarray:
        return np.concatenate([self.nodes, self.shared_nodes])


@dataclass(frozen=True, eq=False)
class KernelContext:
    """The compiled model, as one assignment sees it."""

    density: Density
    position_indices: np.ndarray  # of each node; `NO_INDEX` if it has none, like the last element of a simplex
    domains: np.ndarray  # a `DOMAIN_DTYPE` table of the position's coordinates
    output_slices: Mapping[str, slice] = field(default_factory=dict)  # in the array that `evaluate_outputs` fills
    target_accept: float = 0.8  # the restart policy raises it after divergences
    free_variables: Mapping[str, ArrayAccess] = field(default_factory=dict)  # the nodes of each variable of `density`

    def get_position_indices(self, nodes: np.ndarray) -> np.ndarray:
        """Return the position indices of those `nodes` that have one, in the same order."""
        indices = self.position_indices[nodes]
        return indices[indices != NO_INDEX]

    def compute_latent_values(self, graph: Graph, positions: np.ndarray) -> ValueStore:
        values = ValueStore(graph, len(positions))
        for name, draws in self.density.expand(positions, self.free_variables).items():
            values[self.free_variables[name].name][:, self.free_variables[name].flat_indices.ravel()] = draws
        return values

    def allocate_outputs(self) -> np.ndarray:
        return np.zeros(max((output_slice.stop for output_slice in self.output_slices.values()), default=0))


class Kernel:
    """One chain's transition: the `jittable` call `function(state, x, *arrays)` updates the position `x` in place.

    `arrays` are C-contiguous and are passed by address, so the warm-up hooks must change them in place.
    """

    def __init__(self, function: Callable[..., None], *arrays: np.ndarray) -> None:
        self.function, self.arrays = function, arrays

    def initialize_at_position(self, position: np.ndarray) -> None:
        """Prepare for a chain that starts at `position`. It is called once, before `function`."""

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        """Adapt to the draws of a warm-up window. `function` may also adapt, while `state.is_adapting`."""

    def finish_warmup(self) -> None:
        """Fix the adapted parameters. It is called once, even if there was no warm-up."""


class PoolingKernel(Kernel, ABC):
    """A kernel that also adapts to the other chains, which makes them wait for each other in warm-up."""

    @abstractmethod
    def adapt_to_pooled_windows(self, windows: Sequence[np.ndarray]) -> None:
        """Adapt to the positions of each chain in a warm-up window, after `adapt_to_window`."""


class StepMethod(ABC):
    description: str  # for the plan, where the names of the changed nodes follow it
    # True if `function` calls `evaluate_gradient` only, so that no entry point for `evaluate_log_density` is compiled.
    uses_gradient = False
    uses_outputs_only = False  # likewise, if `function` calls only `evaluate_outputs`
    # True for the method that takes all remaining nodes. The others may run several times for each run of it.
    is_default = False

    @abstractmethod
    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        """Yield assignments for one stage. Claim only nodes in `context.unassigned_mask`."""

    @abstractmethod
    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        """Return a new kernel, for one chain."""

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        nodes = np.concatenate([assignment.changed_nodes for assignment in assignments])
        yield f"{self.description}: {context.format_names(nodes)}"
