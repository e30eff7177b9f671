"""Random-walk Metropolis on all continuous nodes at once, for `method="metropolis"`."""

import math
from collections.abc import Iterable

import numpy as np

from bugs2pymc.sampling.mass_matrix import estimate_from_covariance
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, draw_normal, draw_uniform, evaluate_log_density, jittable
from bugs2pymc.sampling.steps.shared.metric import MetricKernel, adapt_step_size, apply_low_rank_factor

OPTIMAL_SCALE, TARGET_ACCEPT = 2.4, 0.3  # near the optimal scaling of random-walk Metropolis for a normal target
# Per warm-up iteration. Heuristic: a random walk's autocorrelation time grows with the dimension.
WARMUP_PROPOSALS_PER_COORDINATE, MAX_WARMUP_PROPOSALS = 10, 500


class RandomWalk(StepMethod):
    description = "sampled by a Metropolis random walk"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        if context.method == "metropolis" and context.unassigned_mask.any():
            yield Assignment(np.flatnonzero(context.unassigned_mask))

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        indices = np.sort(model.get_position_indices(assignment.nodes))
        return _RandomWalkKernel(_take_random_walk_steps, indices, TARGET_ACCEPT, *np.zeros((2, len(indices))))


class _RandomWalkKernel(MetricKernel):
    has_covariance = False

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        self.set_mass_matrix(estimate_from_covariance(positions[:, self.indices], self.scale))
        self.has_covariance = True

    def finish_warmup(self) -> None:
        super().finish_warmup()
        if self.has_covariance:
            self.tuning["step_size"] = OPTIMAL_SCALE / np.sqrt(len(self.indices))


@jittable
def _take_random_walk_steps(
    state: Record,
    x: np.ndarray,
    tunings: np.ndarray,
    indices: np.ndarray,
    scale: np.ndarray,
    eigenvectors: np.ndarray,
    origin: np.ndarray,
    velocity: np.ndarray,
) -> None:
    tuning, size = tunings[0], len(indices)
    log_density = evaluate_log_density(state, x)
    for _ in range(min(WARMUP_PROPOSALS_PER_COORDINATE * size, MAX_WARMUP_PROPOSALS) if state.is_adapting else 1):
        if log_density == -math.inf or state.should_stop:
            return
        for i in range(size):
            origin[i], velocity[i] = x[indices[i]], draw_normal(state)
        apply_low_rank_factor(velocity, tuning, eigenvectors)
        for i in range(size):
            x[indices[i]] += tuning.step_size * scale[i] * velocity[i]
        proposed_log_density = evaluate_log_density(state, x)
        state.n_steps += 1
        acceptance = math.exp(min(0.0, proposed_log_density - log_density))
        if draw_uniform(state) <= acceptance:
            log_density = proposed_log_density
        else:
            for i in range(size):
                x[indices[i]] = origin[i]
        if state.is_adapting:
            adapt_step_size(tuning, acceptance)
