"""The kernel that gradient-free methods share: it moves update blocks along their directions.

A method supplies four `jittable` hooks; see `update_groups`. All blocks of a group propose simultaneously.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bugs2pymc.analysis.dependencies import NO_INDEX, build_incidence_matrix
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.sampling.steps.interface import Kernel, KernelContext
from bugs2pymc.sampling.steps.primitives import (
    Record,
    build_dtype,
    draw_uniform,
    evaluate_log_density,
    evaluate_outputs,
    jittable,
)
from bugs2pymc.sampling.steps.shared.batches import UpdateBatch

INITIAL_WIDTH = 4.0  # of a block's proposals; heuristic, which warm-up adapts
OUTSIDE_SUPPORT, UNCHANGED, CHANGED = 0, 1, 2

# In these tables, fields `x_start` and `x_stop` delimit a range of rows in table `x`.
# One coordinate of an update block. `origin` (the value before the update) and `offset` are scratch fields.
COORDINATE_DTYPE = build_dtype("position_index bound_count", "weight lower upper origin offset", "is_integer")
# The coordinates that one update changes. The fields from `log_level` on are scratch fields.
UPDATE_BLOCK_DTYPE = build_dtype(
    "coordinate_start coordinate_stop term_start term_stop adaptation_count rejection_count",
    "width log_level left right displacement selected_displacement selected_log_density",
    "is_active is_pending is_wide",
)
# Blocks that are updated simultaneously. If `is_local`, each reads only its own terms; otherwise there is one block.
GROUP_DTYPE = build_dtype("block_start block_stop max_proposals repeat_count", "active_fraction", "is_local")


class BlockKernel(Kernel):
    """The tables of `batch`, for a `function(state, x, *tables)` that calls `update_groups`."""

    def __init__(self, function: Callable[..., None], batch: UpdateBatch, model: KernelContext) -> None:
        blocks = _map_to_positions(batch.blocks, model)
        nonempty_rows = np.flatnonzero(np.diff(blocks.indptr))
        blocks = blocks[nonempty_rows]
        self.coordinates = np.zeros(blocks.nnz, COORDINATE_DTYPE)
        self.coordinates["position_index"], self.coordinates["weight"] = blocks.indices, 1.0
        for name in model.domains.dtype.names or ():
            self.coordinates[name] = model.domains[name][blocks.indices]

        self.blocks = np.zeros(len(nonempty_rows), UPDATE_BLOCK_DTYPE)
        self.blocks["coordinate_start"], self.blocks["coordinate_stop"] = blocks.indptr[:-1], blocks.indptr[1:]
        self.blocks["width"] = INITIAL_WIDTH
        group_starts, term_indices = np.arange(len(self.blocks) + 1), np.empty(0, np.intp)
        if batch.terms is not None:
            terms = batch.terms[nonempty_rows]
            self.blocks["term_start"], self.blocks["term_stop"] = terms.indptr[:-1], terms.indptr[1:]
            group_starts, term_indices = np.array([0, len(self.blocks)]), terms.indices.astype(np.intp)

        self.groups = np.zeros(len(group_starts) - 1, GROUP_DTYPE)
        self.groups["block_start"], self.groups["block_stop"] = group_starts[:-1], group_starts[1:]
        self.groups["max_proposals"] = self.groups["repeat_count"] = self.groups["active_fraction"] = 1
        self.groups["is_local"] = batch.terms is not None
        super().__init__(function, self.groups, self.blocks, self.coordinates, term_indices, model.allocate_outputs())

    def reduce_to_groups(self, block_values: np.ndarray) -> np.ndarray:
        """Return the maximum of `block_values` in each group."""
        return np.maximum.reduceat(block_values, self.groups["block_start"])


def _map_to_positions(blocks: sparse.csr_array, model: KernelContext) -> sparse.csr_array:
    rows, nodes = blocks.nonzero()
    indices = model.position_indices[nodes]
    has_position = indices != NO_INDEX
    return build_incidence_matrix(rows[has_position], indices[has_position], (blocks.shape[0], len(model.domains)))


@jittable
def restore_origin(block: Record, coordinates: np.ndarray, x: np.ndarray) -> None:
    for k in range(block.coordinate_start, block.coordinate_stop):
        x[coordinates[k].position_index] = coordinates[k].origin


@jittable
def apply_displacement(block: Record, coordinates: np.ndarray, x: np.ndarray) -> int:
    """Move `block` by its `displacement` along its direction, unless the result is outside the support."""
    status = UNCHANGED
    for k in range(block.coordinate_start, block.coordinate_stop):
        coordinate = coordinates[k]
        shift = block.displacement * coordinate.weight
        # An integer is the floor of an auxiliary real number that is uniform on its unit interval.
        value = coordinate.origin + (np.floor(coordinate.offset + shift) if coordinate.is_integer else shift)
        if not coordinate.lower <= value <= coordinate.upper:
            restore_origin(block, coordinates, x)
            return OUTSIDE_SUPPORT
        if value != coordinate.origin:
            status = CHANGED
        x[coordinate.position_index] = value
    return status


@jittable
def _sum_local_terms(
    block: Record, coordinates: np.ndarray, terms: np.ndarray, x: np.ndarray, outputs: np.ndarray
) -> float:
    total = 0.0
    for k in range(block.term_start, block.term_stop):
        total += outputs[terms[k]]
    coordinate = coordinates[block.coordinate_start]
    position = x[coordinate.position_index]
    if coordinate.bound_count == 1:  # the terms exclude the Jacobian of the transform
        total += position
    elif coordinate.bound_count == 2:
        total -= abs(position) + 2.0 * math.log1p(math.exp(-abs(position)))
    return total if math.isfinite(total) else -math.inf


@jittable
def update_groups(hooks: tuple, state: Record, x: np.ndarray, tables: tuple) -> None:
    """Update each group of a `BlockKernel`'s `tables`. For each block, `hooks` are called in this order.

    `begin(state, block, coordinates)` prepares the update; `block.selected_log_density` is the current log density.
    `propose(state, attempt, block, coordinates, x)` moves to the next candidate, or returns False if there is none.
    `decide(state, block, coordinates, x, log_density)` records a selected candidate's `selected_log_density`, and
    clears `block.is_pending` if no more candidates are needed.
    `finish(state, block, coordinates, x)` leaves the selected value in `x`.
    """
    log_density = evaluate_log_density(state, x)
    state.evaluation_count -= 1  # the cost of a sweep is measured by its proposals
    for group in tables[0]:
        for _ in range(group.repeat_count):
            if not state.should_stop:
                log_density = _update_group(hooks, state, x, group, tables, log_density)


@jittable
def _update_group(
    hooks: tuple, state: Record, x: np.ndarray, group: Record, tables: tuple, initial_log_density: float
) -> float:
    """Update the blocks of `group`, and return the new conditional log density."""
    begin, propose, decide, finish = hooks
    _, blocks, coordinates, terms, outputs = tables
    is_local = group.is_local
    if is_local:
        evaluate_outputs(state, x, outputs)
    local_log_ratio = 0.0  # the change in log density according to the local terms
    for block_index in range(group.block_start, group.block_stop):
        block = blocks[block_index]
        block.is_active = block.is_pending = (
            group.active_fraction >= 1.0 or draw_uniform(state) <= group.active_fraction
        )
        if block.is_active:
            for k in range(block.coordinate_start, block.coordinate_stop):
                coordinates[k].origin = x[coordinates[k].position_index]
            block.selected_log_density = (
                _sum_local_terms(block, coordinates, terms, x, outputs) if is_local else initial_log_density
            )
            local_log_ratio -= block.selected_log_density
            begin(state, block, coordinates)

    for attempt in range(group.max_proposals):
        has_proposal = False
        for block_index in range(group.block_start, group.block_stop):
            block = blocks[block_index]
            if block.is_pending:
                block.is_pending = propose(state, attempt, block, coordinates, x)
                has_proposal |= block.is_pending
        if not has_proposal:
            break
        log_density = 0.0
        if is_local:
            evaluate_outputs(state, x, outputs)
        else:
            log_density = evaluate_log_density(state, x)
        for block_index in range(group.block_start, group.block_stop):
            block = blocks[block_index]
            if block.is_pending:
                if is_local:
                    log_density = _sum_local_terms(block, coordinates, terms, x, outputs)
                decide(state, block, coordinates, x, log_density)

    for block_index in range(group.block_start, group.block_stop):
        block = blocks[block_index]
        if block.is_active:
            local_log_ratio += block.selected_log_density
            finish(state, block, coordinates, x)
    if not is_local:
        return blocks[group.block_start].selected_log_density

    # The update is reversible for the local terms, so this Metropolis test makes it exact for the full density. It
    # rejects only if terms were omitted, as `drop_global_constraints` does.
    log_density = evaluate_log_density(state, x)
    is_accepted = (
        initial_log_density == -math.inf
        or math.log(draw_uniform(state)) <= log_density - initial_log_density - local_log_ratio
    )
    if not is_accepted:
        for block_index in range(group.block_start, group.block_stop):
            if blocks[block_index].is_active:
                restore_origin(blocks[block_index], coordinates, x)
    if state.is_adapting:
        min_fraction = 1.0 / (group.block_stop - group.block_start)
        group.active_fraction = min(1.0, max(min_fraction, group.active_fraction * (1.1 if is_accepted else 0.9)))
    return log_density if is_accepted else initial_log_density
