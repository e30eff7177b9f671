"""Slice sampling along the principal directions of the slice-sampled nodes, which warm-up estimates.

The differentiable nodes follow by regression, so a correlated node moves on the scale of its marginal distribution.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.analysis.dependencies import build_incidence_matrix
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.shared.batches import UpdateBatch
from bugs2pymc.sampling.steps.shared.block_updates import INITIAL_WIDTH
from bugs2pymc.sampling.steps.slice_sampling import SliceKernel, SliceSampling

# Heuristic: each direction costs a slice update, so fewer are used above the threshold of slice-sampled coordinates.
SLICE_COORDINATE_THRESHOLD = 100
MAX_DIRECTION_COUNT, HIGH_DIMENSION_DIRECTION_COUNT = 40, 4
MAX_NODE_COUNT = 2000  # heuristic: one adaptation window cannot estimate the correlations of more nodes
MIN_SINGULAR_VALUE = 1e-8  # of standardized draws; smaller ones are rounding error
INITIAL_ADAPTATION_COUNT = 10  # heuristic: a new direction is already scaled, so its width adapts in small steps


class PrincipalDirections(StepMethod):
    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        slice_mask = context.claimed_masks.get(SliceSampling)
        if context.method == "nuts" and slice_mask is not None:
            nodes = np.flatnonzero(slice_mask | context.unassigned_mask)
            if 1 < len(nodes) <= MAX_NODE_COUNT:
                yield Assignment(shared_nodes=nodes, details=np.flatnonzero(slice_mask))

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        return _DirectionKernel(assignment.shared_nodes, assignment.details, model)

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        return ()  # to the user, these are part of the slice steps


class _DirectionKernel(SliceKernel):
    def __init__(self, nodes: np.ndarray, slice_nodes: np.ndarray, model: KernelContext) -> None:
        self._slice_indices = np.sort(model.get_position_indices(slice_nodes))
        slice_count = len(self._slice_indices)
        direction_count = (
            min(slice_count, MAX_DIRECTION_COUNT)
            if slice_count <= SLICE_COORDINATE_THRESHOLD
            else HIGH_DIMENSION_DIRECTION_COUNT
        )
        blocks = build_incidence_matrix(
            np.repeat(np.arange(direction_count), len(nodes)),
            np.tile(nodes, direction_count),
            (direction_count, len(model.position_indices)),
        )
        super().__init__(UpdateBatch(blocks), model)
        self._indices = np.sort(model.get_position_indices(nodes))
        self.groups["repeat_count"] = 0  # until warm-up has estimated the directions

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        directions = _estimate_directions(
            positions[:, self._slice_indices], positions[:, self._indices], len(self.blocks)
        )
        self.coordinates["weight"], self.groups["repeat_count"] = directions.ravel(), directions.any(axis=1)
        self.blocks["width"], self.blocks["adaptation_count"] = INITIAL_WIDTH, INITIAL_ADAPTATION_COUNT


def _estimate_directions(slice_draws: np.ndarray, direction_draws: np.ndarray, direction_count: int) -> np.ndarray:
    """Regress `direction_draws` on the leading standardized principal components of `slice_draws`."""
    draw_sd = slice_draws.std(axis=0)
    scores, singular_values, _ = np.linalg.svd(
        (slice_draws - slice_draws.mean(axis=0)) / np.where(draw_sd > 0, draw_sd, 1), False
    )
    scores = (scores * (singular_values > MIN_SINGULAR_VALUE))[:, :direction_count]
    directions = np.zeros((direction_count, direction_draws.shape[1]))
    directions[: scores.shape[1]] = (
        scores.T @ (direction_draws - direction_draws.mean(axis=0)) / np.sqrt(len(direction_draws))
    )
    return directions
