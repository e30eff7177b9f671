"""Auxiliary variates given which a heavy-tailed prior, or a logit or probit likelihood, is normal."""

import math

from bugs2pymc.sampling.steps.primitives import Record, draw_normal, draw_uniform, jittable

SERIES_CROSSOVER = 0.64  # where Devroye's sampler changes between its two series, as in Polson and others (2013)
MAX_TILT_WITH_TAIL = 12.0  # beyond it, the mass above the crossover is below 1e-15
MIN_TAIL_BOUND = 0.3  # heuristic: from here on, exponential proposals need fewer uniform variates than normal ones


@jittable
def draw_reciprocal_wald(state: Record, reciprocal_mean: float) -> float:
    """Return 1 over an inverse Gaussian variate with shape 1 (Michael and others, 1976). `reciprocal_mean` may be 0."""
    normal = draw_normal(state)
    half_square = 0.5 * normal * normal
    root = reciprocal_mean + half_square + math.sqrt(half_square * (half_square + 2.0 * reciprocal_mean))
    return root if draw_uniform(state) * (root + reciprocal_mean) <= root else reciprocal_mean * reciprocal_mean / root


@jittable
def draw_normal_tail(state: Record, lower: float) -> float:
    """Return a standard normal variate above the finite bound `lower` (Robert, 1995)."""
    rate = 0.5 * (lower + math.sqrt(lower * lower + 4.0))
    while True:
        if lower < MIN_TAIL_BOUND:
            value = draw_normal(state)
            if value > lower:
                return value
        else:
            value = lower - math.log(draw_uniform(state)) / rate
            if math.log(draw_uniform(state)) <= -0.5 * (value - rate) * (value - rate):
                return value


@jittable
def draw_polya_gamma(state: Record, count: int, log_odds: float) -> float:
    """Return a Polya-Gamma variate, as a sum of `count` by Devroye's method. `log_odds` must be finite."""
    tilt, tail_probability = 0.5 * abs(log_odds), 0.0
    rate = 0.125 * math.pi * math.pi + 0.5 * tilt * tilt
    if tilt < MAX_TILT_WITH_TAIL:
        scale, growth = 1.0 / math.sqrt(2.0 * SERIES_CROSSOVER), math.exp(tilt)
        head_mass = math.erfc(scale * (1.0 - SERIES_CROSSOVER * tilt)) / growth
        head_mass += math.erfc(scale * (1.0 + SERIES_CROSSOVER * tilt)) * growth
        tail_mass = 0.5 * math.pi / rate * math.exp(-rate * SERIES_CROSSOVER)
        tail_probability = tail_mass / (tail_mass + head_mass)
    total = 0.0
    while count > 0:
        if draw_uniform(state) <= tail_probability:
            value = SERIES_CROSSOVER - math.log(draw_uniform(state)) / rate
            decay = 0.5 * math.pi * math.pi * value
        else:
            value = _draw_truncated_wald(state, tilt)
            decay = 2.0 / value
        # The partial sums of the density's alternating series bound it from below and above in turn.
        threshold, partial_sum, order, sign = draw_uniform(state), 1.0, 0, 1.0
        while (threshold <= partial_sum) == (sign > 0.0):
            order, sign = order + 1, -sign
            partial_sum += sign * (2 * order + 1) * math.exp(-decay * order * (order + 1))
        if sign < 0.0:
            total, count = total + 0.25 * value, count - 1
    return total


@jittable
def _draw_truncated_wald(state: Record, reciprocal_mean: float) -> float:
    """Return an inverse Gaussian variate with shape 1, below `SERIES_CROSSOVER`."""
    while True:
        if reciprocal_mean * SERIES_CROSSOVER < 1.0:
            normal = draw_normal_tail(state, 1.0 / math.sqrt(SERIES_CROSSOVER))
            value = 1.0 / (normal * normal)
            if draw_uniform(state) <= math.exp(-0.5 * reciprocal_mean * reciprocal_mean * value):
                return value
        else:
            value = 1.0 / draw_reciprocal_wald(state, reciprocal_mean)
            if value < SERIES_CROSSOVER:
                return value
