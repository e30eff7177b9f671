"""Exact Gibbs steps for integer nodes with few values: the density is evaluated at every value."""

import math
from collections.abc import Iterable

import numpy as np

from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, draw_uniform, jittable, logaddexp
from bugs2pymc.sampling.steps.shared.batches import assign_single_sites, get_batch
from bugs2pymc.sampling.steps.shared.block_updates import CHANGED, BlockKernel, apply_displacement, update_groups

# Heuristic: enumeration costs one evaluation per value. Categories are unordered, so slice sampling suits them less.
MAX_ENUMERATED_COUNTS, MAX_ENUMERATED_CATEGORIES = 12, 300


class Enumeration(StepMethod):
    description = "sampled by exact Gibbs steps"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        if not (integer_mask := context.unassigned_mask & context.integer_mask).any():
            return ()
        category_mask = context.build_mask(
            [
                statement
                for statement in context.statements
                if statement.distribution.family.is_categorical or statement.distribution.family.is_flat
            ]
        )
        max_value_counts = np.where(category_mask, MAX_ENUMERATED_CATEGORIES, MAX_ENUMERATED_COUNTS)
        has_few_values = context.domains["upper"] - context.domains["lower"] < max_value_counts
        return assign_single_sites(context, integer_mask & has_few_values)

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        kernel = BlockKernel(_enumerate_values, get_batch(assignment, model), model)
        alternative_counts = kernel.coordinates["upper"] - kernel.coordinates["lower"]
        kernel.groups["max_proposals"] = kernel.reduce_to_groups(alternative_counts)
        return kernel


@jittable
def _begin_enumeration(state: Record, block: Record, coordinates: np.ndarray) -> None:
    block.selected_displacement, block.log_level = 0.0, block.selected_log_density


@jittable
def _propose_next_value(state: Record, attempt: int, block: Record, coordinates: np.ndarray, x: np.ndarray) -> bool:
    coordinate = coordinates[block.coordinate_start]
    alternative_count = coordinate.upper - coordinate.lower
    block.displacement = attempt + 1.0
    if coordinate.origin + block.displacement > coordinate.upper:
        block.displacement -= alternative_count + 1
    return attempt < alternative_count and apply_displacement(block, coordinates, x) == CHANGED


@jittable
def _update_reservoir(state: Record, block: Record, coordinates: np.ndarray, x: np.ndarray, log_density: float) -> None:
    """Select the value by reservoir sampling: `log_level` is the log of the cumulative weight."""
    if log_density > -math.inf:
        block.log_level = logaddexp(block.log_level, log_density)
        if math.log(draw_uniform(state)) <= log_density - block.log_level:
            block.selected_displacement, block.selected_log_density = block.displacement, log_density


@jittable
def _store_selected_value(state: Record, block: Record, coordinates: np.ndarray, x: np.ndarray) -> None:
    coordinate = coordinates[block.coordinate_start]
    x[coordinate.position_index] = coordinate.origin + block.selected_displacement


@jittable
def _enumerate_values(state: Record, x: np.ndarray, *tables: np.ndarray) -> None:
    update_groups((_begin_enumeration, _propose_next_value, _update_reservoir, _store_selected_value), state, x, tables)
