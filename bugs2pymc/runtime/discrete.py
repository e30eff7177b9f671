"""Mass functions and tails of discrete scalar distributions, with their BUGS parameters. `x` is an integer."""

import numpy as np
import pytensor.tensor as pt

from bugs2pymc.runtime.base import (
    Formula,
    Tensor,
    TensorPair,
    cast_to_float64,
    get_element,
    log_beta,
    log_choose,
    mask_logp,
    xlog1my,
    xlogy,
)
from bugs2pymc.runtime.conjugate import log_pochhammer
from bugs2pymc.runtime.continuous import logistic_tails, normal_tails
from bugs2pymc.runtime.functions import find_interval, matrix_exp, round_to_decimals
from bugs2pymc.runtime.tails import (
    clamp_tails,
    compute_log_mass,
    from_hazard,
    log_lower_beta,
    log_lower_gamma,
    log_upper_gamma,
    sum_tails,
    sum_unimodal_series,
)


@cast_to_float64
def bernoulli_logp(x: Tensor, p: Tensor) -> Tensor:
    return mask_logp((x >= 0) & (x <= 1) & (p >= 0) & (p <= 1), pt.switch(x > 0, pt.log(p), pt.log1p(-p)))


@cast_to_float64
def bernoulli_tails(x: Tensor, p: Tensor) -> TensorPair:
    return clamp_tails(x < 0, x >= 1, pt.log1p(-p), pt.log(p))


@cast_to_float64
def binomial_logp(x: Tensor, p: Tensor, n: Tensor) -> Tensor:
    logp = log_choose(n, x) + xlogy(x, p) + xlog1my(n - x, p)
    return mask_logp((x >= 0) & (x <= n) & (p >= 0) & (p <= 1), logp)


@cast_to_float64
def binomial_tails(x: Tensor, p: Tensor, n: Tensor) -> TensorPair:
    successes, failures = pt.maximum(x + 1, 1), pt.maximum(n - x, 1)
    return clamp_tails(
        x < 0, x >= n, log_lower_beta(failures, successes, 1 - p), log_lower_beta(successes, failures, p)
    )


@cast_to_float64
def poisson_logp(x: Tensor, mean: Tensor) -> Tensor:
    return mask_logp((x >= 0) & (mean >= 0), xlogy(x, mean) - mean - pt.gammaln(x + 1))


@cast_to_float64
def poisson_tails(x: Tensor, mean: Tensor) -> TensorPair:
    shape = pt.maximum(x + 1, 1)
    return clamp_tails(x < 0, 0, log_upper_gamma(shape, mean), log_lower_gamma(shape, mean))


@cast_to_float64
def negative_binomial_logp(x: Tensor, p: Tensor, r: Tensor) -> Tensor:
    """Return the log mass, which is concentrated at 0 if `r` is 0."""
    size = pt.switch(r > 0, r, 1.0)
    logp = log_pochhammer(size, x) - pt.gammaln(x + 1) + size * pt.log(p) + xlog1my(x, p)
    return mask_logp(
        (x >= 0) & (p > 0) & (p <= 1) & ((r > 0) | (pt.eq(r, 0) & pt.eq(x, 0))), pt.switch(r > 0, logp, 0.0)
    )


@cast_to_float64
def negative_binomial_tails(x: Tensor, p: Tensor, r: Tensor) -> TensorPair:
    failures = pt.maximum(x + 1, 1)
    return clamp_tails(x < 0, pt.eq(r, 0), log_lower_beta(r, failures, p), log_lower_beta(failures, r, 1 - p))


def normalize_weights(weights: Tensor) -> Tensor:
    """Normalize `weights` along the last axis. A negative weight stays negative, which makes the density zero."""
    return weights / pt.sum(pt.abs(weights), axis=-1, keepdims=True)


def pad_probabilities(weights: Tensor) -> Tensor:
    """Normalize `weights` and prepend a zero, so that PyMC's categories are one-based as in BUGS."""
    p = normalize_weights(weights)
    return pt.concatenate([pt.zeros_like(p[..., :1]), p], axis=-1)


@cast_to_float64
def categorical_logp(x: Tensor, weights: Tensor) -> Tensor:
    weight = get_element(weights, x)
    return mask_logp((weight > 0) & pt.all(weights >= 0, axis=-1), pt.log(weight / pt.sum(weights, axis=-1)))


@cast_to_float64
def softmax_logp(x: Tensor, log_weights: Tensor) -> Tensor:
    is_selected = pt.eq(pt.arange(log_weights.shape[-1]), x[..., None])
    return pt.max(mask_logp(is_selected, log_weights), axis=-1) - pt.logsumexp(log_weights, axis=-1)


@cast_to_float64
def categorical_tails(x: Tensor, weights: Tensor) -> TensorPair:
    p, is_lower = normalize_weights(weights), pt.arange(weights.shape[-1]) < x[..., None]
    return pt.log(pt.sum(p * is_lower, axis=-1)), pt.log(pt.sum(p * ~is_lower, axis=-1))


@cast_to_float64
def categorical_limits(weights: Tensor) -> TensorPair:
    return 1.0, pt.cast(weights.shape[-1], "float64")


@cast_to_float64
def beta_binomial_logp(x: Tensor, a: Tensor, b: Tensor, n: Tensor) -> Tensor:
    logp = log_choose(n, x) + log_beta(a + x, b + n - x) - log_beta(a, b)
    return mask_logp((x >= 0) & (x <= n) & (a > 0) & (b > 0), logp)


@cast_to_float64
def loglik_logp(x: Tensor, log_likelihood: Tensor) -> Tensor:
    return log_likelihood + pt.zeros_like(x)


@cast_to_float64
def interval_logp(x: Tensor, value: Tensor, cutpoints: Tensor) -> Tensor:
    return mask_logp(pt.eq(x, find_interval(value, cutpoints)), np.float64(0))


@cast_to_float64
def interval_limits(value: Tensor, cutpoints: Tensor) -> TensorPair:
    return 0.0, pt.cast(cutpoints.shape[-1], "float64")


@cast_to_float64
def rounded_logp(x: Tensor, value: Tensor, decimals: Tensor) -> Tensor:
    tolerance = 1e-6 * 10**-decimals  # heuristic: far below the rounding unit, above floating-point error
    return mask_logp(pt.abs(x - round_to_decimals(value, decimals)) < tolerance, np.float64(0))


@cast_to_float64
def total_logp(x: Tensor, total: Tensor) -> Tensor:
    tolerance = 1.5e-8 + 1e-14 * pt.abs(x)  # sqrt(eps), plus the rounding error of a large sum
    return mask_logp(pt.abs(x - total) <= tolerance, np.float64(0))


@cast_to_float64
def beta_binomial_tails(x: Tensor, a: Tensor, b: Tensor, n: Tensor) -> TensorPair:
    return sum_tails(beta_binomial_logp, x, n, a, b, n)


@cast_to_float64
def geometric_logp(x: Tensor, p: Tensor, first_value: Tensor) -> Tensor:
    return mask_logp((x >= first_value) & (p > 0) & (p <= 1), pt.log(p) + xlog1my(x - first_value, p))


@cast_to_float64
def geometric_tails(x: Tensor, p: Tensor, first_value: Tensor) -> TensorPair:
    return from_hazard(-xlog1my(pt.maximum(x - first_value + 1, 0), p))


@cast_to_float64
def hypergeometric_limits(n1: Tensor, n2: Tensor, m: Tensor, psi: Tensor) -> TensorPair:
    return pt.maximum(m - n2, 0), pt.minimum(n1, m)


@cast_to_float64
def hypergeometric_logp(x: Tensor, n1: Tensor, n2: Tensor, m: Tensor, psi: Tensor) -> Tensor:
    """Return the log mass of Fisher's non-central form: x of m draws come from group n1, with odds ratio psi."""

    def compute_log_weight(k: Tensor) -> Tensor:
        a, b, sample_size = n1[..., None], n2[..., None], m[..., None]
        is_in_support = (k >= 0) & (k <= a) & (k <= sample_size) & (sample_size - k <= b)
        return mask_logp(is_in_support, log_choose(a, k) + log_choose(b, sample_size - k) + k * pt.log(psi[..., None]))

    linear_coefficient = psi * (n1 + m + 2) + n2 - m
    constant = psi * (n1 + 1) * (m + 1)
    mode = 2 * constant / (linear_coefficient + pt.sqrt(linear_coefficient**2 - 4 * (psi - 1) * constant))
    cells = (mode, n1 - mode, m - mode, n2 - m + mode)
    width = sum(1 / pt.maximum(cell, 1) for cell in cells) ** -0.5
    logp = compute_log_weight(x[..., None])[..., 0] - sum_unimodal_series(compute_log_weight, mode, width)
    return mask_logp((psi > 0) & (m >= 0) & (m <= n1 + n2), logp)


@cast_to_float64
def hypergeometric_tails(x: Tensor, n1: Tensor, n2: Tensor, m: Tensor, psi: Tensor) -> TensorPair:
    return sum_tails(hypergeometric_logp, x, pt.minimum(n1, m), n1, n2, m, psi)


def log_hurwitz_zeta(a: Tensor, first_value: Tensor) -> Tensor:
    """Return log sum(k^-a) over k >= `first_value`: 12 terms, then the Euler-Maclaurin remainder."""
    partial_sum = pt.sum((1 + np.arange(12.0) / first_value[..., None]) ** -a[..., None], axis=-1)
    n, correction = first_value + 12, 0.5
    factor = a / n
    for j, coefficient in enumerate((1 / 12, -1 / 720, 1 / 30240, -1 / 1209600)):
        correction, factor = correction + coefficient * factor, factor * (a + 2 * j + 1) * (a + 2 * j + 2) / n**2
    return pt.log(partial_sum + (n / first_value) ** -a * (n / (a - 1) + correction)) - a * pt.log(first_value)


@cast_to_float64
def zipf_logp(x: Tensor, a: Tensor) -> Tensor:
    return mask_logp((x >= 1) & (a > 1), -a * pt.log(x) - log_hurwitz_zeta(a, pt.ones_like(a)))


@cast_to_float64
def zipf_tails(x: Tensor, a: Tensor) -> TensorPair:
    return from_hazard(log_hurwitz_zeta(a, pt.ones_like(a)) - log_hurwitz_zeta(a, pt.maximum(x + 1, 1)))


def get_upper_cutpoint(x: Tensor, cutpoints: Tensor) -> Tensor:
    """Return the upper bound of category `x` on the latent scale."""
    return pt.switch(x < 1, -np.inf, pt.switch(x > cutpoints.shape[-1], np.inf, get_element(cutpoints, x)))


def ordered_logp(latent_tails: Formula, x: Tensor, mu: Tensor, cutpoints: Tensor) -> Tensor:
    logp = compute_log_mass(
        latent_tails, get_upper_cutpoint(x - 1, cutpoints), get_upper_cutpoint(x, cutpoints), mu, 1.0
    )
    return mask_logp(pt.all(cutpoints[..., 1:] > cutpoints[..., :-1], axis=-1), logp)


@cast_to_float64
def ordered_logit_logp(x: Tensor, mu: Tensor, cutpoints: Tensor) -> Tensor:
    return ordered_logp(logistic_tails, x, mu, cutpoints)


@cast_to_float64
def ordered_logit_tails(x: Tensor, mu: Tensor, cutpoints: Tensor) -> TensorPair:
    return clamp_tails(x < 1, x > cutpoints.shape[-1], *logistic_tails(get_element(cutpoints, x), mu, 1.0))


@cast_to_float64
def ordered_logit_limits(mu: Tensor, cutpoints: Tensor) -> TensorPair:
    return 1.0, pt.cast(cutpoints.shape[-1] + 1, "float64")


@cast_to_float64
def ordered_probit_logp(x: Tensor, mu: Tensor, cutpoints: Tensor) -> Tensor:
    return ordered_logp(normal_tails, x, mu, cutpoints)


@cast_to_float64
def ordered_probit_tails(x: Tensor, mu: Tensor, cutpoints: Tensor) -> TensorPair:
    return clamp_tails(x < 1, x > cutpoints.shape[-1], *normal_tails(get_element(cutpoints, x), mu, 1.0))


def ordered_probit_limits(mu: Tensor, cutpoints: Tensor) -> TensorPair:
    return ordered_logit_limits(mu, cutpoints)


@cast_to_float64
def compute_transition_row(state: Tensor, time: Tensor, rates: Tensor) -> Tensor:
    """Return the probability of each state after `time`, starting from `state`; zeros if an argument is invalid."""
    is_balanced = pt.abs(pt.sum(rates, axis=-1)) <= 1e-6 * pt.maximum(pt.sum(pt.abs(rates), axis=-1), 1)  # as in JAGS
    has_valid_signs = pt.all(rates * (1 - pt.eye(rates.shape[-1])) >= 0, axis=-1)
    is_valid = pt.all(is_balanced & has_valid_signs, axis=-1) & (time >= 0)
    row = pt.maximum(get_element(matrix_exp(time[..., None, None] * rates).mT, state[..., None]), 0)
    return pt.switch(is_valid[..., None], row, 0.0)


@cast_to_float64
def sum_poisson_rates(rates: Tensor) -> Tensor:
    """Return the sum of `rates`, or a negative number, which has zero density, if any rate is negative."""
    return pt.switch(pt.all(rates >= 0, axis=-1), pt.sum(rates, axis=-1), -1.0)


@cast_to_float64
def pick_logp(x: Tensor, p: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return mask_logp((p >= 0) & (p <= 1) & ~pt.isnan(a + b), pt.log(p * pt.eq(x, a) + (1 - p) * pt.eq(x, b)))


@cast_to_float64
def pick_tails(x: Tensor, p: Tensor, a: Tensor, b: Tensor) -> TensorPair:
    return pt.log(p * (a <= x) + (1 - p) * (b <= x)), pt.log(p * (a > x) + (1 - p) * (b > x))


@cast_to_float64
def pick_limits(p: Tensor, a: Tensor, b: Tensor) -> TensorPair:
    return pt.minimum(a, b), pt.maximum(a, b)
