"""Slice steps that shift or stretch an interval with random bounds, together with the sliced nodes inside it.

The nodes stop each bound, and the bounds stop the nodes, so single-site steps change a narrow interval very slowly.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.analysis.support import has_random_support
from bugs2pymc.ir.editing import is_fixed_access
from bugs2pymc.ir.expressions import ArrayAccess, Expr, FlatAccess, LogDensity, Ref
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, draw_index, draw_uniform, evaluate_log_density, jittable
from bugs2pymc.sampling.steps.slice_sampling import MAX_SEQUENTIAL_PROPOSALS, WIDE_SLICE_PROBABILITY, SliceSampling

MAX_INTERVAL_COUNT = 50  # heuristic: each costs about ten evaluations of the density in every iteration
# Heuristic slice widths: of a stretch on the log scale, and of a shift relative to the interval's length.
SLICE_WIDTH, MAX_WIDE_SHIFT_FACTOR = 4.0, 1000.0


class IntervalMoves(StepMethod):
    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        slice_mask = context.claimed_masks.get(SliceSampling)
        if context.method != "nuts" or slice_mask is None or context.term_reachability is None:
            return
        # The moves are affine in the position, so each coordinate must be its node's value.
        is_movable = slice_mask & ~context.integer_mask & (context.domains["bound_count"] == 0)
        if groups := _find_groups(context, is_movable)[:MAX_INTERVAL_COUNT]:
            yield Assignment(shared_nodes=np.unique(np.concatenate(groups)), details=groups)

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        starts = np.cumsum([0, *map(len, assignment.details)])
        indices = model.get_position_indices(np.concatenate(assignment.details))
        return Kernel(_move_intervals, starts, indices, np.zeros(len(indices)))

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        return ()  # to the user, these are part of the slice steps


def _find_groups(context: PlanningContext, is_movable: np.ndarray) -> list[np.ndarray]:
    """Return the movable nodes that determine each distinct interval, followed by those in it; the largest first."""
    assert context.term_reachability is not None
    reachability, nodes = context.term_reachability.tocsc(), np.flatnonzero(context.gradient_free_mask)
    members_by_bounds: dict[frozenset[int], set[int]] = defaultdict(set)
    first_column = 0
    for statement in context.dependency_graph.terms:
        term = context.log_density_terms[statement]
        if (target := _get_bounded_target(term)) and target.name in context.graph.definitions:
            targets = context.get_nodes(target)
            for row in np.flatnonzero(is_movable[targets]):
                start, stop = reachability.indptr[first_column + row : first_column + row + 2]
                parents = nodes[reachability.indices[start:stop]]
                members_by_bounds[frozenset(parents[is_movable[parents]]) - {targets[row]}].add(targets[row])
        first_column += statement.iterations.row_count
    groups = [np.array(sorted(bounds | members)) for bounds, members in members_by_bounds.items() if bounds]
    return sorted((group for group in groups if len(group) > 2), key=len, reverse=True)


def _get_bounded_target(term: Expr) -> ArrayAccess | None:
    """Return the scalar nodes whose log density `term` is, if their bounds are random."""
    if isinstance(term, LogDensity) and isinstance(term.value, Ref | FlatAccess) and is_fixed_access(term.value):
        return term.value if has_random_support(term.distribution) and not term.value.shape else None
    return None


@jittable
def _move_intervals(state: Record, x: np.ndarray, starts: np.ndarray, indices: np.ndarray, origin: np.ndarray) -> None:
    """For each group, slice the shift `t` of all its nodes, then their log stretch `t` around a random one of them."""
    log_density = evaluate_log_density(state, x)
    for move in range(2 * (len(starts) - 1)):
        start, stop, is_stretch = starts[move // 2], starts[move // 2 + 1], move % 2 == 1
        lowest, highest = math.inf, -math.inf
        for k in range(start, stop):
            origin[k] = x[indices[k]]
            lowest, highest = min(lowest, origin[k]), max(highest, origin[k])
        pivot = origin[start + draw_index(state, stop - start)]
        width = SLICE_WIDTH if is_stretch else SLICE_WIDTH * (highest - lowest)
        if not is_stretch and draw_uniform(state) < WIDE_SLICE_PROBABILITY:
            width *= MAX_WIDE_SHIFT_FACTOR ** draw_uniform(state)
        log_level = log_density + math.log(draw_uniform(state))
        left = -width * draw_uniform(state)
        right = left + width
        for attempt in range(MAX_SEQUENTIAL_PROPOSALS + 1):
            t = left + draw_uniform(state) * (right - left) if attempt < MAX_SEQUENTIAL_PROPOSALS else 0.0
            growth = math.expm1(t) if is_stretch else 0.0
            for k in range(start, stop):
                x[indices[k]] = origin[k] + (growth * (origin[k] - pivot) if is_stretch else t)
            log_density = evaluate_log_density(state, x)
            log_jacobian = (stop - start - 1) * t if is_stretch else 0.0
            if log_density + log_jacobian > log_level:
                break
            left, right = (t, right) if t < 0 else (left, t)
