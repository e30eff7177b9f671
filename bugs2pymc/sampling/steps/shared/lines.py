"""Operations on the conditional log density along a line through the position.

A line is `(indices, origin, direction, size)`: at `t`, `x[indices[i]] = origin[i] + t * direction[i]` for `i < size`.
The direction should be scaled so that the standard deviation of `t` is near 1.
"""

import math

import numpy as np

from bugs2pymc.sampling.steps.primitives import Record, draw_normal, draw_uniform, evaluate_log_density, jittable

type Line = tuple[np.ndarray, np.ndarray, np.ndarray, int]

MAX_ITERATIONS = 60  # of shrinkage or of a mode search; heuristic: enough to change the scale by 1e15
# A parabola is fitted to points that are 0.5 to 3 standard deviations apart: the drop is half the square of that.
MIN_LOG_DENSITY_DROP, MAX_LOG_DENSITY_DROP = 0.125, 4.5
MAX_EXTRAPOLATION_SDS = 2.5  # heuristic: a parabola's vertex that is further away is checked by another fit
# The slice interval has this many standard deviations, times a log-normal factor in case the scale is wrong.
MIN_SLICE_WIDTH, SLICE_LOG_WIDTH_SD = 4.0, 2.0


@jittable
def evaluate_on_line(state: Record, x: np.ndarray, line: Line, t: float) -> float:
    indices, origin, direction, size = line
    for i in range(size):
        x[indices[i]] = origin[i] + t * direction[i]
    return evaluate_log_density(state, x)


@jittable
def fit_normal(state: Record, x: np.ndarray, line: Line) -> tuple[float, float, float]:
    """Return the mode, standard deviation and peak log density of a Laplace approximation. It changes `x`."""
    center, spacing = 0.0, 1.0
    peak = evaluate_on_line(state, x, line, center)
    for _ in range(MAX_ITERATIONS if peak > -math.inf else 0):
        left, right = (
            evaluate_on_line(state, x, line, center - spacing),
            evaluate_on_line(state, x, line, center + spacing),
        )
        drop = peak - 0.5 * (left + right)
        if drop > MAX_LOG_DENSITY_DROP:
            spacing *= max(math.sqrt(0.5 / drop), 0.1)
        elif drop < MIN_LOG_DENSITY_DROP:
            if max(left, right) > peak:
                center, peak = center + (spacing if right > left else -spacing), max(left, right)
            spacing *= min(math.sqrt(0.5 / abs(drop)), 10.0) if drop > 0 else 3.0
        else:
            sd = spacing / math.sqrt(2.0 * drop)
            shift = (right - left) / (2.0 * spacing) * sd * sd
            if abs(shift) < MAX_EXTRAPOLATION_SDS * sd:
                return center + shift, sd, peak + 0.5 * (shift / sd) ** 2
            for _ in range(MAX_ITERATIONS):
                shifted_peak = evaluate_on_line(state, x, line, center + shift)
                if shifted_peak > peak or abs(shift) < sd:
                    break
                shift *= 0.5
            if not shifted_peak > peak:
                return center, sd, peak
            center, spacing, peak = center + shift, sd, shifted_peak
    return center, spacing, peak


@jittable
def slice_line(state: Record, x: np.ndarray, line: Line, log_density: float) -> float:
    """Take a slice step from the line's origin, where the log density is `log_density`. Return the new one."""
    log_level = log_density + math.log(draw_uniform(state))
    width = MIN_SLICE_WIDTH * math.exp(SLICE_LOG_WIDTH_SD * max(draw_normal(state), 0.0))
    left = -width * draw_uniform(state)
    right = left + width
    for _ in range(MAX_ITERATIONS):
        t = left + draw_uniform(state) * (right - left)
        proposed_log_density = evaluate_on_line(state, x, line, t)
        if proposed_log_density > log_level:
            return proposed_log_density
        left, right = (t, right) if t < 0 else (left, t)
    return evaluate_on_line(state, x, line, 0.0)
