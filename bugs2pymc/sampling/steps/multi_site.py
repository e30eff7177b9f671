"""Metropolis moves of two to four integer nodes at once, for nodes that a constraint may prevent from moving alone."""

import math
from collections.abc import Iterable

import numpy as np

from bugs2pymc.analysis.dependencies import build_one_hot_matrix
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, draw_index, draw_uniform, jittable
from bugs2pymc.sampling.steps.shared.batches import UpdateBatch, split_into_batches
from bugs2pymc.sampling.steps.shared.block_updates import (
    CHANGED,
    BlockKernel,
    apply_displacement,
    restore_origin,
    update_groups,
)
from bugs2pymc.sampling.steps.shared.constraints import find_multi_site_blocks

MAX_REPEAT_COUNT = 50  # heuristic: mixing of a large block against evaluations per iteration
# Heuristic cumulative probabilities of the moves; the remainder are independent small increments.
SWAP_THRESHOLD, TWO_SITE_TRANSFER_THRESHOLD, FOUR_SITE_TRANSFER_THRESHOLD = 0.25, 0.55, 0.7


class MultiSiteMoves(StepMethod):
    description = "also updated jointly, in case a constraint blocks single updates"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        integer_mask = context.integer_mask & context.stage_mask & ~context.unconstrained_mask
        if integer_mask.sum() < 2:
            return
        nodes = np.flatnonzero(context.gradient_free_mask)
        for blocks, has_fixed_total in find_multi_site_blocks(
            context.dependency_graph, context.term_reachability, integer_mask[nodes]
        ):
            for batch, outputs in split_into_batches(context, blocks @ build_one_hot_matrix(nodes, context.node_count)):
                yield Assignment(
                    shared_nodes=np.unique(batch.blocks.indices),
                    required_outputs=outputs,
                    details=(batch, has_fixed_total),
                )

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        batch, has_fixed_total = assignment.details
        return _MultiSiteKernel(batch, has_fixed_total, model)


class _MultiSiteKernel(BlockKernel):
    def __init__(self, batch: UpdateBatch, has_fixed_total: bool, model: KernelContext) -> None:
        super().__init__(_move_blocks, batch, model)
        if has_fixed_total:  # no other step can change these nodes
            sizes = self.blocks["coordinate_stop"] - self.blocks["coordinate_start"]
            self.groups["repeat_count"] = self.reduce_to_groups(np.minimum(sizes, MAX_REPEAT_COUNT))

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        first_indices = self.coordinates["position_index"][self.blocks["coordinate_start"]]
        self.blocks["width"] = 2 + 3 * positions.std(axis=0)[first_indices]


@jittable
def _draw_move(state: Record, block: Record, coordinates: np.ndarray) -> None:
    """Set the weights to a symmetric random move of two to four coordinates that can preserve a constraint."""
    block.log_level = block.selected_log_density + math.log(draw_uniform(state))
    start, coordinate_count = block.coordinate_start, block.coordinate_stop - block.coordinate_start
    for k in range(start, block.coordinate_stop):
        coordinates[k].weight = 0.0
    first_offset = draw_index(state, coordinate_count)
    first = coordinates[start + first_offset]
    second = coordinates[start + (first_offset + 1 + draw_index(state, coordinate_count - 1)) % coordinate_count]
    move_selector = draw_uniform(state)
    if move_selector < SWAP_THRESHOLD:
        first.weight = second.origin - first.origin
        second.weight = -first.weight
    elif move_selector < FOUR_SITE_TRANSFER_THRESHOLD:
        step_size = np.floor(block.width ** draw_uniform(state)) if draw_uniform(state) < 0.5 else 1.0
        first.weight, second.weight = step_size, -step_size
        if move_selector > TWO_SITE_TRANSFER_THRESHOLD:  # preserving both margins of a table takes four cells
            coordinates[start + draw_index(state, coordinate_count)].weight += step_size
            coordinates[start + draw_index(state, coordinate_count)].weight -= step_size
    else:
        for k in range(2 + draw_index(state, 2)):
            coordinate = (
                first if k == 0 else second if k == 1 else coordinates[start + draw_index(state, coordinate_count)]
            )
            coordinate.weight += (1.0 if draw_uniform(state) < 0.7 else 2.0) * (
                1.0 if draw_uniform(state) < 0.5 else -1.0
            )


@jittable
def _apply_move(state: Record, attempt: int, block: Record, coordinates: np.ndarray, x: np.ndarray) -> bool:
    block.displacement = 1.0
    return apply_displacement(block, coordinates, x) == CHANGED


@jittable
def _accept_or_reject(state: Record, block: Record, coordinates: np.ndarray, x: np.ndarray, log_density: float) -> None:
    if log_density > block.log_level:
        block.selected_log_density = log_density
    else:
        restore_origin(block, coordinates, x)


@jittable
def _keep_position(state: Record, block: Record, coordinates: np.ndarray, x: np.ndarray) -> None:
    """Do nothing: `_accept_or_reject` has left the result in `x`."""


@jittable
def _move_blocks(state: Record, x: np.ndarray, *tables: np.ndarray) -> None:
    update_groups((_draw_move, _apply_move, _accept_or_reject, _keep_position), state, x, tables)
