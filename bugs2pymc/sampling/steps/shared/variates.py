"""Draws from normal, gamma and beta distributions between bounds, on the scale of the position.

They are computed as logarithms, because a small shape parameter gives values that round to a bound.
"""

import math

from bugs2pymc.sampling.steps.primitives import Record, draw_normal, draw_uniform, jittable, logaddexp

# The parameters `a, b` are the mean and precision, the shape and rate, or the two shapes.
NORMAL, GAMMA, BETA = range(3)
MAX_REJECTION_COUNT = 40  # heuristic: bounds that hold a tenth of the mass then get an exact draw 98 times in 100
SLICE_WIDTH, MAX_SLICE_PROPOSALS = 10.0, 100  # in a tail, the log of the distance from the bound has a scale near 1


@jittable
def draw_log_gamma(state: Record, shape: float) -> float:
    """Return the log of a gamma variate with rate 1 (Marsaglia and Tsang, 2000), or NaN for an invalid `shape`."""
    if not 0.0 < shape < math.inf:
        return math.nan
    log_boost = 0.0
    if shape < 1.0:
        log_boost = math.log(draw_uniform(state)) / shape
        shape += 1.0
    scale = shape - 1.0 / 3.0
    while True:
        normal = draw_normal(state)
        root = 1.0 + normal / math.sqrt(9.0 * scale)
        if root > 0.0:
            cube = root * root * root
            if math.log(draw_uniform(state)) < 0.5 * normal * normal + scale * (1.0 - cube + math.log(cube)):
                return math.log(scale * cube) + log_boost


@jittable
def encode_position(value: float, log_value: float, log_complement: float, lower: float, upper: float) -> float:
    """Apply PyMC's interval transform. It is not finite outside the bounds. The logarithms may be NaN if unknown."""
    if lower == -math.inf:
        return value if upper == math.inf else math.log(upper - value)
    position = log_value if lower == 0.0 and not math.isnan(log_value) else math.log(value - lower)
    if upper < math.inf:
        position -= log_complement if upper == 1.0 and not math.isnan(log_complement) else math.log(upper - value)
    return position


@jittable
def decode_position(position: float, lower: float, upper: float) -> tuple[float, float, float, float]:
    """Return the value, its logarithm, the logarithm of 1 minus it, and the log Jacobian up to a constant."""
    log_gap_below = log_gap_above = log_jacobian = position
    if lower == -math.inf and upper == math.inf:
        return position, math.nan, math.nan, 0.0
    if lower == -math.inf:
        value = upper - math.exp(position)
    else:
        if upper < math.inf:
            log_gap_above = math.log(upper - lower) - logaddexp(0.0, position)
            log_gap_below = log_gap_above + position
            log_jacobian = log_gap_below + log_gap_above
        value = lower + math.exp(log_gap_below)
    log_value = log_gap_below if lower == 0.0 else math.log(value)
    return value, log_value, log_gap_above if upper == 1.0 else math.log1p(-value), log_jacobian


@jittable
def compute_log_density(family: int, a: float, b: float, lower: float, upper: float, position: float) -> float:
    """Return the log density of `position`, up to a constant."""
    value, log_value, log_complement, log_jacobian = decode_position(position, lower, upper)
    if family == NORMAL:
        return log_jacobian - 0.5 * b * (value - a) * (value - a)
    return log_jacobian + (a - 1.0) * log_value + (-b * value if family == GAMMA else (b - 1.0) * log_complement)


@jittable
def draw_position(
    state: Record, family: int, a: float, b: float, lower: float, upper: float, current_position: float
) -> float:
    """Draw by rejection. If that fails, which does not depend on `current_position`, take a slice step from there."""
    for _ in range(MAX_REJECTION_COUNT):
        log_value = log_complement = math.nan
        if family == NORMAL:
            value = a + draw_normal(state) / math.sqrt(b)
        else:
            log_value = draw_log_gamma(state, a)
            if family == GAMMA:
                log_value -= math.log(b)
            else:
                log_odds = log_value - draw_log_gamma(state, b)
                log_complement = -logaddexp(0.0, log_odds)
                log_value = log_odds + log_complement
            value = math.exp(log_value)
        position = encode_position(value, log_value, log_complement, lower, upper)
        if math.isfinite(position):
            return position
    log_level = compute_log_density(family, a, b, lower, upper, current_position) + math.log(draw_uniform(state))
    left = current_position - SLICE_WIDTH * draw_uniform(state)
    right = left + SLICE_WIDTH
    for _ in range(MAX_SLICE_PROPOSALS):
        position = left + draw_uniform(state) * (right - left)
        if compute_log_density(family, a, b, lower, upper, position) > log_level:
            return position
        if position < current_position:
            left = position
        else:
            right = position
    return current_position
