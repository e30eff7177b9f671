"""The compiled loop over iterations, stages and steps. It calls the kernels by address."""

import math

import numpy as np

from bugs2pymc.sampling.steps.primitives import (
    Record,
    build_dtype,
    call_void_function,
    evaluate_gradient,
    jittable,
)

# One kernel with its argument, and the entry points of its assignment. The counts include warm-up.
STEP_DTYPE = build_dtype("kernel argument log_density_entry outputs_entry run_count evaluation_count")
# One part of the model. Only a model with `cut()` has more than one. An iteration runs the steps before `default_start`
# `sweep_count` times, then the others. The `cut_kernel` of a stage after a cut runs its iterations instead.
STAGE_DTYPE = build_dtype(
    "step_start default_start step_stop sweep_count "
    "cut_kernel cut_argument sources_entry continuous_count autocorrelation_time repeat_count",
    boolean_fields="has_zero_density",
)
STATS_DTYPE = build_dtype("n_steps", "lp", "diverging hit_wall")


@jittable
def _run_steps(state: Record, steps: np.ndarray, start: int, stop: int) -> None:
    for step_index in range(start, stop):
        step, previous_evaluation_count = steps[step_index], state.evaluation_count
        state.log_density_entry, state.outputs_entry, state.lp = step.log_density_entry, step.outputs_entry, math.nan
        call_void_function(step.kernel, (step.argument,))
        step.run_count += 1
        step.evaluation_count += state.evaluation_count - previous_evaluation_count


@jittable
def iterate_stage(state: Record, stage: Record, steps: np.ndarray, iteration_count: int) -> None:
    state.lp = math.nan
    for _ in range(iteration_count):
        if state.should_stop:
            return
        for _ in range(stage.sweep_count):
            _run_steps(state, steps, stage.step_start, stage.default_start)
        _run_steps(state, steps, stage.default_start, stage.step_stop)


@jittable
def run_iterations(
    state: Record,
    x: np.ndarray,
    stages: np.ndarray,
    steps: np.ndarray,
    gradient: np.ndarray,
    thin: np.ndarray,
    positions: np.ndarray,
    gradients: np.ndarray,
    stats: np.ndarray,
) -> None:
    """Fill `positions`, `stats` and, if it has rows, `gradients`. Count the rows in `state.draw_count`."""
    for row in range(len(positions)):
        if state.draw_count >= state.requested_count:
            return
        state.n_steps, state.diverging, state.hit_wall = 0, False, False
        for stage_iteration in range(thin[0] * len(stages)):
            stage = stages[stage_iteration % len(stages)]
            if stage.cut_kernel:
                call_void_function(stage.cut_kernel, (stage.cut_argument,))
            else:
                iterate_stage(state, stage, steps, stage.repeat_count)
            if math.isnan(state.lp) or len(gradients):
                state.lp = evaluate_gradient(state, x, gradient)
            stage.has_zero_density = state.lp == -math.inf
            if state.should_stop or stage.has_zero_density:
                return
        for i in range(len(x)):
            positions[row, i] = x[i]
            if len(gradients):
                gradients[row, i] = gradient[i]
        stats[row].lp, stats[row].n_steps = state.lp, state.n_steps
        stats[row].diverging, stats[row].hit_wall = state.diverging, state.hit_wall
        state.draw_count += 1
