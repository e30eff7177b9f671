"""Log tail probabilities that stay accurate in the far tails.

A distribution's `tails(x, *params)` gives log P(X <= x) and log P(X > x) for any finite x.
"""

import numpy as np
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Formula, Tensor, TensorPair, log_beta, mask_logp


def log_normal_cdf(z: Tensor) -> Tensor:
    log_far_tail = pt.log(pt.erfcx(pt.maximum(-z, 0) / np.sqrt(2)) / 2) - z**2 / 2
    return pt.switch(z < -1, log_far_tail, pt.log1p(-pt.erfc(pt.maximum(z, -1) / np.sqrt(2)) / 2))


def log_lower_gamma(a: Tensor, x: Tensor) -> Tensor:
    """Return the log regularized lower incomplete gamma function, by a continued fraction where it underflows."""
    underflow_threshold = 1e-280  # a margin above the subnormal range, where digits are lost
    mass, fraction = pt.gammainc(a, x), a + 4 - x
    for k in (4, 3, 2, 1):
        fraction = a + (k - 1) - x + k * x / fraction
    return pt.switch(mass > underflow_threshold, pt.log(mass), a * pt.log(x) - x - pt.gammaln(a) - pt.log(fraction))


def log_upper_gamma(a: Tensor, x: Tensor) -> Tensor:
    """Return the log regularized upper incomplete gamma function, by a continued fraction where it underflows."""
    underflow_threshold = 1e-280  # a margin above the subnormal range, where digits are lost
    mass, fraction = pt.gammaincc(a, x), x + 7 - a
    for k in (3, 2, 1):
        fraction = x + (2 * k - 1) - a + k * (a - k) / fraction
    return pt.switch(mass > underflow_threshold, pt.log(mass), a * pt.log(x) - x - pt.gammaln(a) - pt.log(fraction))


def log_lower_beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """Return the log regularized incomplete beta function, by a continued fraction where it underflows."""
    underflow_threshold = 1e-280  # a margin above the subnormal range, where digits are lost
    mass, fraction = pt.betainc(a, b, x), 1
    for k in (2, 1, 0):
        even = (k + 1) * (b - k - 1) * x / ((a + 2 * k + 1) * (a + 2 * k + 2))
        odd = (a + k) * (a + b + k) * x / ((a + 2 * k) * (a + 2 * k + 1))
        fraction = 1 - odd / (1 + even / fraction)
    log_far_tail = a * pt.log(x) + b * pt.log1p(-x) - log_beta(a, b) - pt.log(a * fraction)
    return pt.switch(mass > underflow_threshold, pt.log(mass), log_far_tail)


def from_hazard(cumulative_hazard: Tensor) -> TensorPair:
    return pt.log1mexp(-cumulative_hazard), -cumulative_hazard


def from_smaller_tail(is_lower: Tensor, log_tail: Tensor) -> TensorPair:
    """Return both log tails from the smaller, more accurate one. `is_lower` marks where that is the lower tail."""
    log_complement = pt.log1mexp(pt.minimum(log_tail, 0))
    return pt.switch(is_lower, log_tail, log_complement), pt.switch(is_lower, log_complement, log_tail)


def clamp_tails(is_below_support: Tensor, is_above_support: Tensor, log_cdf: Tensor, log_sf: Tensor) -> TensorPair:
    """Return `log_cdf` and `log_sf`, replaced by their exact values outside the support."""
    return (
        pt.switch(is_below_support, -np.inf, pt.switch(is_above_support, 0.0, log_cdf)),
        pt.switch(is_below_support, 0.0, pt.switch(is_above_support, -np.inf, log_sf)),
    )


def from_cdf(is_below_support: Tensor, is_above_support: Tensor, cdf: Tensor) -> TensorPair:
    return clamp_tails(is_below_support, is_above_support, pt.log(cdf), pt.log1p(-cdf))


def compute_log_mass(tails: Formula, lower: Tensor, upper: Tensor, *params: Tensor) -> Tensor:
    """Return log P(lower < X <= upper). A bound may be None or infinite."""

    def evaluate_tails(bound: Tensor) -> TensorPair:
        finite_bound = pt.switch(pt.isinf(bound), 1.0, bound)
        return clamp_tails(pt.eq(bound, -np.inf), pt.eq(bound, np.inf), *tails(finite_bound, *params))

    if lower is None:
        return evaluate_tails(upper)[0]
    if upper is None:
        return evaluate_tails(lower)[1]
    (lower_log_cdf, lower_log_sf), (upper_log_cdf, upper_log_sf) = evaluate_tails(lower), evaluate_tails(upper)
    use_cdf = upper_log_cdf < lower_log_sf
    log_minuend = pt.switch(use_cdf, upper_log_cdf, lower_log_sf)
    log_subtrahend = pt.switch(use_cdf, lower_log_cdf, upper_log_sf)
    return mask_logp(log_minuend > log_subtrahend, log_minuend + pt.log1mexp(log_subtrahend - log_minuend))


def compute_discrete_log_mass(tails: Formula, lower: Tensor, upper: Tensor, *params: Tensor) -> Tensor:
    """Return log P(lower <= X <= upper) for an integer-valued distribution."""
    lower = None if lower is None else pt.ceil(lower) - 1.0
    return compute_log_mass(tails, lower, None if upper is None else pt.floor(upper), *params)


def search_grid(target: Tensor, increasing_function: Formula, start: float, width: float, round_count: int) -> Tensor:
    """Return the last point from `start` at which `increasing_function` is below `target`.

    The resolution is width / 32**round_count. Each round evaluates 31 points along a new last axis.
    """
    point = pt.zeros_like(target) + start
    for _ in range(round_count):
        width /= 32
        grid_values = increasing_function(point[..., None] + width * np.arange(1.0, 32.0))
        point = point + width * pt.sum(grid_values < target[..., None], axis=-1)
    return point


def search_discrete_quantile(tails: Formula, q: Tensor, *params: Tensor) -> Tensor:
    target, *float_params = (pt.cast(arg, "float64") for arg in (q, *params))
    expanded_params = [param[..., None] for param in float_params]
    tolerance = 1e-13  # exceeds the rounding error of a log cdf, so that quantile(cdf(k)) is k
    return search_grid(pt.log(target) - tolerance, lambda x: tails(x, *expanded_params)[0], -1.0, 32.0**7, 7) + 1


def search_continuous_quantile(logp: Formula, tails: Formula, q: Tensor, *params: Tensor) -> Tensor:
    """Return the `q` quantile by grid search and one Newton step, which also provides the gradient."""
    target, *float_params = (pt.cast(arg, "float64") for arg in (q, *params))
    expanded_params = [param[..., None] for param in float_params]
    scale = 1e-100  # scale * sinh(t) for |t| <= 300 covers magnitudes from 1e-100 to 1e30, of either sign
    grid_point = search_grid(pt.log(target), lambda t: tails(scale * pt.sinh(t), *expanded_params)[0], -300.0, 600.0, 7)
    x = scale * pt.sinh(grid_point)
    return x + (target - pt.exp(tails(x, *float_params)[0])) / pt.exp(logp(x, *float_params))


def bisect_predicate(predicate: Formula, low: np.ndarray, high: np.ndarray, is_integer: bool) -> np.ndarray:
    """Return the smallest value in [low, high] at which the monotonic `predicate` holds."""
    max_magnitude = 1e150  # replaces an infinite bound; its square is still finite

    def to_rank(x: np.ndarray) -> np.ndarray:
        if is_integer:
            return np.ceil(np.clip(np.nan_to_num(x), -(2.0**53), 2.0**53)).astype("int64")
        # The bit pattern of a non-negative float is its rank, so 64 bisections find any float.
        return np.sign(np.nan_to_num(x)).astype("int64") * np.fmin(np.abs(x), max_magnitude).view("int64")

    def from_rank(rank: np.ndarray) -> np.ndarray:
        return rank.astype("float64") if is_integer else np.sign(rank) * np.abs(rank).view("float64")

    low_rank, high_rank, max_step = to_rank(low), to_rank(high), 8
    while (low_rank < high_rank).any():
        middle_rank = (low_rank >> 1) + (high_rank >> 1) + (low_rank & high_rank & 1)
        if is_integer:  # exponential search, because counts are usually small
            middle_rank, max_step = np.minimum(middle_rank, low_rank + max_step), min(4 * max_step, 2**54)
        is_satisfied = predicate(from_rank(middle_rank))
        low_rank, high_rank = (
            np.where(is_satisfied, low_rank, np.minimum(middle_rank + 1, high_rank)),
            np.where(is_satisfied, middle_rank, high_rank),
        )
    return from_rank(high_rank)


def sum_unimodal_series(log_term: Formula, mode: Tensor, width: Tensor) -> Tensor:
    """Return the log sum of a unimodal series over the integers, from 97 terms around `mode` on a new last axis.

    For a large `width` the terms vary so smoothly that every `stride`-th term, weighted by `stride`, has the same sum.
    """
    stride = pt.maximum(pt.ceil(width / 5), 1)
    points = pt.floor(mode)[..., None] + stride[..., None] * np.arange(-48.0, 49.0)
    return pt.logsumexp(log_term(points), axis=-1) + pt.log(stride)


def sum_tails(logp: Formula, x: Tensor, max_count: Tensor, *params: Tensor) -> TensorPair:
    """Return both log tails of a count in [0, max_count] by summing its mass function."""
    counts = pt.arange(pt.max(max_count) + 1)
    terms, is_lower = logp(counts, *(param[..., None] for param in params)), counts <= x[..., None]
    return pt.logsumexp(mask_logp(is_lower, terms), axis=-1), pt.logsumexp(mask_logp(~is_lower, terms), axis=-1)
