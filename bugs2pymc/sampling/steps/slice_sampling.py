"""Slice sampling with shrinkage (Neal, 2003), for the remaining nodes that have no gradient."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, draw_uniform, jittable
from bugs2pymc.sampling.steps.shared.batches import UpdateBatch, assign_single_sites, get_batch
from bugs2pymc.sampling.steps.shared.block_updates import (
    CHANGED,
    OUTSIDE_SUPPORT,
    BlockKernel,
    apply_displacement,
    restore_origin,
    update_groups,
)

MAX_SEQUENTIAL_PROPOSALS = 60  # heuristic: enough for shrinkage to end almost every slice update
MAX_LOCAL_PROPOSALS = 6  # heuristic: each proposal costs a full evaluation, however few blocks are still pending
# Heuristic: some slice updates use a much wider interval, which costs evaluations but can reach other modes.
WIDE_SLICE_PROBABILITY = 0.25
WIDE_SLICE_FACTOR = 100.0
MIN_WIDE_SLICE_WIDTH = 16.0  # spans nearly the entire range of a bounded node on the logit scale
WIDE_REJECTIONS_BEFORE_SHRINKING = 10  # shrinking at once would soon exclude the other modes
TARGET_REJECTION_COUNT = 1.5  # per update, which width adaptation aims for; heuristic: step length against evaluations
MIN_INTEGER_SLICE_WIDTH = 4.0  # heuristic: a narrower interval seldom reaches a neighboring integer
MAX_INTEGER_SLICE_WIDTH = 1e15  # below 2**53, so that integers stay exact
MIN_SLICE_WIDTH, MAX_SLICE_WIDTH = 1e-100, 1e100  # prevent underflow and overflow


class SliceSampling(StepMethod):
    description = "sampled by slice steps"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        return assign_single_sites(context, context.unassigned_mask & context.gradient_free_mask)

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        return SliceKernel(get_batch(assignment, model), model)

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        nodes = np.concatenate([assignment.nodes for assignment in assignments])
        is_integer = context.integer_mask[nodes]
        if is_integer.any():
            yield f"sampled by integer slice steps: {context.format_names(nodes[is_integer])}"
        if not is_integer.all():
            reason = "" if context.method == "gibbs" else ", as the density is not differentiable in them"
            yield f"{self.description}{reason}: {context.format_names(nodes[~is_integer])}"


class SliceKernel(BlockKernel):
    """Slices each block of `batch` along the direction that its coordinates' weights give."""

    def __init__(self, batch: UpdateBatch, model: KernelContext) -> None:
        super().__init__(_slice_blocks, batch, model)
        self.groups["max_proposals"] = MAX_SEQUENTIAL_PROPOSALS if batch.terms is None else MAX_LOCAL_PROPOSALS


@jittable
def _draw_interval(state: Record, block: Record, coordinates: np.ndarray) -> None:
    block.rejection_count = 0
    block.log_level = block.selected_log_density + math.log(draw_uniform(state))
    width = block.width
    block.is_wide = draw_uniform(state) < WIDE_SLICE_PROBABILITY
    if block.is_wide:
        width *= max(WIDE_SLICE_FACTOR, MIN_WIDE_SLICE_WIDTH / width) ** (0.25 + 0.75 * draw_uniform(state))
    block.left = -width * draw_uniform(state)
    block.right = block.left + width
    for k in range(block.coordinate_start, block.coordinate_stop):
        if coordinates[k].is_integer:
            coordinates[k].offset = 1.0 - draw_uniform(state)


@jittable
def _shrink_interval(block: Record) -> None:
    block.rejection_count += 1
    if block.displacement < 0:
        block.left = block.displacement
    else:
        block.right = block.displacement


@jittable
def _propose_in_interval(state: Record, attempt: int, block: Record, coordinates: np.ndarray, x: np.ndarray) -> bool:
    while True:
        block.displacement = block.left + draw_uniform(state) * (block.right - block.left)
        status = apply_displacement(block, coordinates, x)
        if status != OUTSIDE_SUPPORT:
            return status == CHANGED
        _shrink_interval(block)


@jittable
def _accept_or_shrink(state: Record, block: Record, coordinates: np.ndarray, x: np.ndarray, log_density: float) -> None:
    if log_density > block.log_level:
        block.selected_log_density, block.is_pending = log_density, False
        return
    restore_origin(block, coordinates, x)
    if block.is_wide and block.rejection_count < WIDE_REJECTIONS_BEFORE_SHRINKING:
        block.rejection_count += 1
    else:
        _shrink_interval(block)


@jittable
def _adapt_width(state: Record, block: Record, coordinates: np.ndarray, x: np.ndarray) -> None:
    if not state.is_adapting or block.is_wide:
        return
    block.adaptation_count += 1
    block.width *= math.exp(
        max(TARGET_REJECTION_COUNT - block.rejection_count, -4.0) * max(0.02, 0.7 / math.sqrt(block.adaptation_count))
    )
    is_single_integer = (
        block.coordinate_stop - block.coordinate_start == 1 and coordinates[block.coordinate_start].is_integer
    )
    min_width = MIN_INTEGER_SLICE_WIDTH if is_single_integer else MIN_SLICE_WIDTH
    max_width = MAX_INTEGER_SLICE_WIDTH if is_single_integer else MAX_SLICE_WIDTH
    block.width = min(max(block.width, min_width), max_width)


@jittable
def _slice_blocks(state: Record, x: np.ndarray, *tables: np.ndarray) -> None:
    update_groups((_draw_interval, _propose_in_interval, _accept_or_shrink, _adapt_width), state, x, tables)
