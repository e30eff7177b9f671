"""NUTS on the differentiable coordinates, given the others.

Their conditional scale can depend on discrete nodes: a coefficient is concentrated while its indicator is 1, and has
its prior's scale while it is 0. No single step size suits both. A leapfrog step with a large energy error is therefore
split into 2, 4, ... substeps, and accepted only if the reverse step splits equally, which preserves reversibility.

Momenta and forces are in whitened coordinates. Each row of `scratch` is a phase-space point: position, momentum,
force, log density.
"""

import math
from collections.abc import Iterable

import numpy as np

from bugs2pymc.sampling.mass_matrix import estimate_from_gradients
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import (
    Record,
    draw_normal,
    draw_uniform,
    evaluate_gradient,
    jittable,
    logaddexp,
)
from bugs2pymc.sampling.steps.shared.metric import MetricKernel, adapt_step_size, apply_low_rank_factor

MAX_TREE_DEPTH = 10  # the usual NUTS default
MAX_SPLIT_LEVELS = 7  # 1, 2, ... 64 substeps; heuristic: the range of scales against the cost of a divergence
MAX_ENERGY_ERROR = 3.0  # per step; heuristic: acceptance rate against the number of splits
MAX_TRANSIENT_ENERGY_ERROR = 1000.0  # the usual NUTS divergence threshold
BOUNDARY_SPLIT_LEVEL = 2  # heuristic: a zero density at this split level is a support boundary, not an overflow
DIVERGED, HIT_BOUNDARY = -1, -2

# Rows of `scratch`. MOMENTUM_SUM_ROW holds the tree and subtree sums; a checkpoint holds a momentum and a sum.
(
    LEFT_ROW,
    RIGHT_ROW,
    TRIAL_ROW,
    REVERSE_ROW,
    SAMPLE_ROW,
    SUBTREE_SAMPLE_ROW,
    MOMENTUM_SUM_ROW,
    TEMPORARY_ROW,
    FIRST_CHECKPOINT_ROW,
) = range(9)
SCRATCH_ROW_COUNT = FIRST_CHECKPOINT_ROW + MAX_TREE_DEPTH

# The full position, its gradient, the differentiable indices, their scales, the eigenvectors, and `scratch`.
type Buffers = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class Nuts(StepMethod):
    description = "sampled by NUTS"
    uses_gradient = is_default = True

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        if context.unassigned_mask.any():
            yield Assignment(np.flatnonzero(context.unassigned_mask))

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        indices = np.sort(model.get_position_indices(assignment.nodes))
        gradient, scratch = np.zeros(model.density.size), np.zeros((SCRATCH_ROW_COUNT, 3 * len(indices) + 1))
        return _NutsKernel(_take_nuts_step, indices, model.target_accept, gradient, scratch)


class _NutsKernel(MetricKernel):
    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        self.set_mass_matrix(
            estimate_from_gradients(positions[:, self.indices], gradients[:, self.indices], self.scale)
        )


@jittable
def _copy_point(source: np.ndarray, target: np.ndarray, n: int) -> None:
    for i in range(3 * n + 1):
        target[i] = source[i]


@jittable
def _update_position(point: np.ndarray, step_size: float, tuning: Record, buffers: Buffers) -> None:
    _, _, _, scale, eigenvectors, scratch = buffers
    n = len(scale)
    velocity = scratch[TEMPORARY_ROW]
    for i in range(n):
        velocity[i] = point[n + i]
    apply_low_rank_factor(velocity, tuning, eigenvectors)
    for i in range(n):
        point[i] += step_size * scale[i] * velocity[i]


@jittable
def _evaluate_point(point: np.ndarray, state: Record, tuning: Record, buffers: Buffers) -> None:
    x, gradient, indices, scale, eigenvectors, scratch = buffers
    n = len(scale)
    for i in range(n):
        x[indices[i]] = point[i]
    point[3 * n] = evaluate_gradient(state, x, gradient)
    force = scratch[TEMPORARY_ROW]
    for i in range(n):
        force[i] = scale[i] * gradient[indices[i]]
    apply_low_rank_factor(force, tuning, eigenvectors)
    for i in range(n):
        point[2 * n + i] = force[i]


@jittable
def _compute_energy(point: np.ndarray, n: int) -> float:
    total = 0.0
    for i in range(n, 2 * n):
        total += point[i] * point[i]
    return 0.5 * total - point[3 * n]


@jittable
def _take_leapfrog_step(
    source: np.ndarray,
    point: np.ndarray,
    step_size: float,
    split_level_count: int,
    state: Record,
    tuning: Record,
    buffers: Buffers,
) -> int:
    """Integrate from `source` into `point` in the fewest substeps. Return the split level, or a failure code."""
    n = len(buffers[2])
    initial_energy = _compute_energy(source, n)
    for split_level in range(split_level_count):
        _copy_point(source, point, n)
        substep_size = step_size / (1 << split_level)
        for _ in range(1 << split_level):
            for i in range(n):
                point[n + i] += 0.5 * substep_size * point[2 * n + i]
            _update_position(point, substep_size, tuning, buffers)
            _evaluate_point(point, state, tuning, buffers)
            for i in range(n):
                point[n + i] += 0.5 * substep_size * point[2 * n + i]
            state.n_steps += 1
            if point[3 * n] == -math.inf:
                break
        energy_error = _compute_energy(point, n) - initial_energy
        if state.is_transient:  # far from the typical set, errors are large and an energy decrease is acceptable
            return (
                0
                if energy_error < MAX_TRANSIENT_ENERGY_ERROR
                else DIVERGED
                if math.isfinite(energy_error)
                else HIT_BOUNDARY
            )
        if abs(energy_error) <= MAX_ENERGY_ERROR:
            return split_level
        if split_level >= BOUNDARY_SPLIT_LEVEL and not math.isfinite(energy_error):
            return HIT_BOUNDARY
    return DIVERGED


@jittable
def _extend_subtree(leaf_index: int, point: np.ndarray, scratch: np.ndarray, n: int) -> bool:
    """Add `point` to the new subtree, and return whether any subtree that it completes makes a U-turn."""
    checkpoint_row, bits = FIRST_CHECKPOINT_ROW, leaf_index >> 1
    while bits:
        checkpoint_row += bits & 1
        bits >>= 1
    for i in range(n):
        if leaf_index % 2 == 0:
            scratch[checkpoint_row, i] = point[n + i]
            scratch[checkpoint_row, n + i] = scratch[MOMENTUM_SUM_ROW, n + i]
        scratch[MOMENTUM_SUM_ROW, n + i] += point[n + i]
    while leaf_index & 1:
        start_projection = end_projection = 0.0
        for i in range(n):
            momentum_sum = scratch[MOMENTUM_SUM_ROW, n + i] - scratch[checkpoint_row, n + i]
            start_projection += momentum_sum * scratch[checkpoint_row, i]
            end_projection += momentum_sum * point[n + i]
        if start_projection <= 0 or end_projection <= 0:
            return True
        checkpoint_row -= 1
        leaf_index >>= 1
    return False


@jittable
def _merge_subtree(scratch: np.ndarray, n: int) -> bool:
    """Add the new subtree's momentum sum to the tree's, and return whether the tree makes a U-turn."""
    left_projection = right_projection = 0.0
    for i in range(n):
        scratch[MOMENTUM_SUM_ROW, i] += scratch[MOMENTUM_SUM_ROW, n + i]
        scratch[MOMENTUM_SUM_ROW, n + i] = 0.0
        left_projection += scratch[MOMENTUM_SUM_ROW, i] * scratch[LEFT_ROW, n + i]
        right_projection += scratch[MOMENTUM_SUM_ROW, i] * scratch[RIGHT_ROW, n + i]
    return left_projection <= 0 or right_projection <= 0


@jittable
def _run_nuts_transition(state: Record, tuning: Record, buffers: Buffers) -> float:
    """Replace the point in `scratch[SAMPLE_ROW]` by a NUTS draw. Return the mean acceptance probability."""
    scratch = buffers[5]
    n = len(buffers[2])
    sample_point, trial_point = scratch[SAMPLE_ROW], scratch[TRIAL_ROW]
    _copy_point(sample_point, scratch[LEFT_ROW], n)
    _copy_point(sample_point, scratch[RIGHT_ROW], n)
    for i in range(n):
        scratch[MOMENTUM_SUM_ROW, i], scratch[MOMENTUM_SUM_ROW, n + i] = sample_point[n + i], 0.0
    initial_energy = _compute_energy(sample_point, n)
    # A fixed step size can resonate with a normal posterior.
    step_size = tuning.step_size * (0.8 + 0.4 * draw_uniform(state))
    tree_log_weight = acceptance_sum = 0.0
    step_count = 0
    for depth in range(MAX_TREE_DEPTH):
        is_forward = draw_uniform(state) < 0.5
        endpoint, signed_step_size = (
            scratch[RIGHT_ROW if is_forward else LEFT_ROW],
            step_size if is_forward else -step_size,
        )
        subtree_log_weight = -math.inf
        for leaf_index in range(1 << depth):
            split_level = _take_leapfrog_step(
                endpoint, trial_point, signed_step_size, MAX_SPLIT_LEVELS, state, tuning, buffers
            )
            if split_level == HIT_BOUNDARY:  # a smaller step would not help, so step size adaptation excludes this one
                state.hit_wall = True
                return acceptance_sum / max(step_count, 1)
            step_count += 1
            if split_level == DIVERGED:
                state.diverging = True
                return acceptance_sum / step_count
            if (
                split_level > 0
                and _take_leapfrog_step(
                    trial_point, scratch[REVERSE_ROW], -signed_step_size, split_level, state, tuning, buffers
                )
                != DIVERGED
            ):
                return acceptance_sum / step_count
            _copy_point(trial_point, endpoint, n)
            log_weight = initial_energy - _compute_energy(endpoint, n)
            if split_level == 0:
                acceptance_sum += math.exp(min(0.0, log_weight))
            subtree_log_weight = logaddexp(subtree_log_weight, log_weight)
            if math.log(draw_uniform(state)) <= log_weight - subtree_log_weight:
                _copy_point(endpoint, scratch[SUBTREE_SAMPLE_ROW], n)
            if _extend_subtree(leaf_index, endpoint, scratch, n):
                return acceptance_sum / step_count
        if math.log(draw_uniform(state)) <= subtree_log_weight - tree_log_weight:
            _copy_point(scratch[SUBTREE_SAMPLE_ROW], sample_point, n)
        tree_log_weight = logaddexp(tree_log_weight, subtree_log_weight)
        if _merge_subtree(scratch, n):
            break
    return acceptance_sum / step_count


@jittable
def _take_nuts_step(
    state: Record,
    x: np.ndarray,
    tunings: np.ndarray,
    indices: np.ndarray,
    scale: np.ndarray,
    eigenvectors: np.ndarray,
    gradient: np.ndarray,
    scratch: np.ndarray,
) -> None:
    tuning, buffers = tunings[0], (x, gradient, indices, scale, eigenvectors, scratch)
    n, sample_point = len(indices), scratch[SAMPLE_ROW]
    for i in range(n):
        sample_point[i] = x[indices[i]]
    _evaluate_point(sample_point, state, tuning, buffers)
    if sample_point[3 * n] == -math.inf or state.should_stop:
        return
    for i in range(n):
        sample_point[n + i] = draw_normal(state)
    acceptance = _run_nuts_transition(state, tuning, buffers)
    for i in range(n):
        x[indices[i]] = sample_point[i]
    state.lp = sample_point[3 * n]
    if state.is_adapting:
        adapt_step_size(tuning, acceptance)
