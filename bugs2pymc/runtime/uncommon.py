"""Continuous scalar distributions that PyMC lacks, with their BUGS parameters."""

import numpy as np
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor, TensorPair, cast_to_float64, log_beta, mask_logp, xlogy
from bugs2pymc.runtime.continuous import (
    gamma_logp,
    gamma_tails,
    normal_logp,
    normal_tails,
    weibull_logp,
    weibull_quantile,
    weibull_tails,
)
from bugs2pymc.runtime.discrete import normalize_weights, poisson_logp
from bugs2pymc.runtime.tails import clamp_tails, from_hazard, from_smaller_tail, log_lower_beta, sum_unimodal_series


@cast_to_float64
def generalised_gamma_logp(x: Tensor, shape: Tensor, rate: Tensor, power: Tensor) -> Tensor:
    logp = pt.log(power * rate) - pt.gammaln(shape) + xlogy(power * shape - 1, rate * x) - (rate * x) ** power
    return mask_logp((x >= 0) & (shape > 0) & (rate > 0) & (power > 0), logp)


@cast_to_float64
def generalised_gamma_tails(x: Tensor, shape: Tensor, rate: Tensor, power: Tensor) -> TensorPair:
    return clamp_tails(x <= 0, 0, *gamma_tails((rate * pt.switch(x > 0, x, 1.0)) ** power, shape, 1.0))


@cast_to_float64
def generalised_gamma_quantile(q: Tensor, shape: Tensor, rate: Tensor, power: Tensor) -> Tensor:
    return pt.gammaincinv(shape, q) ** (1 / power) / rate


@cast_to_float64
def fisher_logp(x: Tensor, n: Tensor, m: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    """Return the log density of mu + F(n, m) / sqrt(tau)."""
    scale = n / m * pt.sqrt(tau)
    z = scale * (x - mu)
    logp = pt.log(scale) + xlogy(n / 2 - 1, z) - (n + m) / 2 * pt.log1p(z) - log_beta(n / 2, m / 2)
    return mask_logp((x >= mu) & (n > 0) & (m > 0) & (tau > 0), logp)


@cast_to_float64
def fisher_tails(x: Tensor, n: Tensor, m: Tensor, mu: Tensor, tau: Tensor) -> TensorPair:
    z = n / m * pt.sqrt(tau) * pt.switch(x > mu, x - mu, 1.0)
    return clamp_tails(x <= mu, 0, log_lower_beta(n / 2, m / 2, z / (1 + z)), log_lower_beta(m / 2, n / 2, 1 / (1 + z)))


@cast_to_float64
def fisher_quantile(q: Tensor, n: Tensor, m: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    beta_variate, complement = pt.betaincinv(n / 2, m / 2, q), pt.betaincinv(m / 2, n / 2, 1 - q)
    return mu + pt.switch(beta_variate < 0.5, beta_variate / (1 - beta_variate), (1 - complement) / complement) * m / (
        n * pt.sqrt(tau)
    )


def find_dominant_poisson_term(x: Tensor, k: Tensor, noncentrality: Tensor) -> Tensor:
    """Return the index of the largest term in the Poisson mixture form of the non-central chi-squared density."""
    return pt.maximum(pt.sqrt((k / 2 - 1) ** 2 + noncentrality * pt.maximum(x, 0)) - k / 2, 0) / 2


@cast_to_float64
def noncentral_chi2_logp(x: Tensor, k: Tensor, noncentrality: Tensor) -> Tensor:
    def compute_log_term(j: Tensor) -> Tensor:
        return poisson_logp(j, noncentrality[..., None] / 2) + gamma_logp(x[..., None], k[..., None] / 2 + j, 0.5)

    mode = find_dominant_poisson_term(x, k, noncentrality)
    return mask_logp(
        (x >= 0) & (k > 0) & (noncentrality >= 0), sum_unimodal_series(compute_log_term, mode, pt.sqrt(mode))
    )


@cast_to_float64
def noncentral_chi2_tails(x: Tensor, k: Tensor, noncentrality: Tensor) -> TensorPair:
    is_lower = x < k + noncentrality

    def compute_log_term(j: Tensor) -> Tensor:
        log_cdf, log_sf = gamma_tails(x[..., None], k[..., None] / 2 + pt.maximum(j, 0), 0.5)
        return poisson_logp(j, noncentrality[..., None] / 2) + pt.switch(is_lower[..., None], log_cdf, log_sf)

    mode = find_dominant_poisson_term(x, k, noncentrality)
    return clamp_tails(
        x <= 0, 0, *from_smaller_tail(is_lower, sum_unimodal_series(compute_log_term, mode, pt.sqrt(mode)))
    )


@cast_to_float64
def noncentral_t_logp(x: Tensor, mu: Tensor, tau: Tensor, k: Tensor) -> Tensor:
    """Integrate over the log of the divisor s by the trapezoidal rule, on a grid that is finest at the mode."""
    z, noncentrality, df = (x * pt.sqrt(tau))[..., None], (mu * pt.sqrt(tau))[..., None], k[..., None]
    quadratic_coefficient, linear_coefficient = df + z**2, z * noncentrality
    sqrt_discriminant = pt.sqrt(linear_coefficient**2 + 4 * quadratic_coefficient * (df + 1))
    mode = pt.switch(
        linear_coefficient > 0,
        (sqrt_discriminant + linear_coefficient) / (2 * quadratic_coefficient),
        2 * (df + 1) / (sqrt_discriminant - linear_coefficient),
    )
    width = (quadratic_coefficient * mode**2 + df + 1) ** -0.5
    grid = np.arange(-60, 41) * 0.075
    log_s = pt.log(mode) + width * np.sinh(grid)
    s = pt.exp(log_s)
    terms = (df + 1) * log_s - 0.5 * (df * s**2 + (z * s - noncentrality) ** 2) + pt.log(width * 0.075 * np.cosh(grid))
    constant = k / 2 * pt.log(k / 2) - pt.gammaln(k / 2) + 0.5 * pt.log(2 * tau / np.pi)
    return mask_logp((tau > 0) & (k > 0), constant + pt.logsumexp(terms, axis=-1))


@cast_to_float64
def noncentral_t_tails(x: Tensor, mu: Tensor, tau: Tensor, k: Tensor) -> TensorPair:
    """Return both log tails, computing the smaller by double exponential quadrature of the density."""
    grid = np.arange(-64, 73) / 16
    distance = pt.sqrt(1 / tau + x**2 / (k + 1))[..., None] * np.exp(np.pi / 2 * np.sinh(grid))
    points = x[..., None] + pt.switch((x < mu)[..., None], -distance, distance)
    terms = noncentral_t_logp(points, mu[..., None], tau[..., None], k[..., None])
    return from_smaller_tail(x < mu, pt.logsumexp(terms + pt.log(distance * np.pi / 32 * np.cosh(grid)), axis=-1))


def invert_shape_transform(z: Tensor, shape: Tensor) -> Tensor:
    """Return log(1 + shape z) / shape, whose limit at shape = 0 is z."""
    series_threshold = 1e-8  # about sqrt(eps): below it, two Taylor terms are exact to rounding
    exact_value = pt.log1p(pt.switch(shape * z > -1, shape * z, 0.0)) / pt.switch(pt.eq(shape, 0), 1.0, shape)
    return pt.switch(pt.abs(shape * z) < series_threshold, z - shape * z**2 / 2, exact_value)


def apply_shape_transform(w: Tensor, shape: Tensor) -> Tensor:
    """Return (exp(shape w) - 1) / shape, whose limit at shape = 0 is w."""
    series_threshold = 1e-8  # about sqrt(eps): below it, two Taylor terms are exact to rounding
    exact_value = pt.expm1(shape * w) / pt.switch(pt.eq(shape, 0), 1.0, shape)
    return pt.switch(pt.abs(shape * w) < series_threshold, w + shape * w**2 / 2, exact_value)


@cast_to_float64
def extreme_value_logp(x: Tensor, mu: Tensor, sigma: Tensor, shape: Tensor) -> Tensor:
    z = (x - mu) / sigma
    w = invert_shape_transform(z, shape)
    return mask_logp((shape * z > -1) & (sigma > 0), -pt.log(sigma) - (1 + shape) * w - pt.exp(-w))


@cast_to_float64
def extreme_value_tails(x: Tensor, mu: Tensor, sigma: Tensor, shape: Tensor) -> TensorPair:
    z = (x - mu) / sigma
    w, is_outside_support = invert_shape_transform(z, shape), shape * z <= -1
    asymptote_threshold = 40  # exp(-40) < eps, so above it the log survival function equals -w
    log_sf = pt.switch(w > asymptote_threshold, -w, pt.log1mexp(-pt.exp(-w)))
    return clamp_tails(is_outside_support & (z < 0), is_outside_support, -pt.exp(-w), log_sf)


@cast_to_float64
def extreme_value_quantile(q: Tensor, mu: Tensor, sigma: Tensor, shape: Tensor) -> Tensor:
    return mu + sigma * apply_shape_transform(-pt.log(-pt.log(q)), shape)


@cast_to_float64
def extreme_value_limits(mu: Tensor, sigma: Tensor, shape: Tensor) -> TensorPair:
    endpoint = mu - sigma / shape
    return pt.switch(shape > 0, endpoint, -np.inf), pt.switch(shape < 0, endpoint, np.inf)


@cast_to_float64
def generalised_pareto_logp(x: Tensor, mu: Tensor, sigma: Tensor, shape: Tensor) -> Tensor:
    z = (x - mu) / sigma
    return mask_logp(
        (z >= 0) & (shape * z > -1) & (sigma > 0), -pt.log(sigma) - (1 + shape) * invert_shape_transform(z, shape)
    )


@cast_to_float64
def generalised_pareto_tails(x: Tensor, mu: Tensor, sigma: Tensor, shape: Tensor) -> TensorPair:
    z = (x - mu) / sigma
    return clamp_tails(z <= 0, shape * z <= -1, *from_hazard(invert_shape_transform(z, shape)))


@cast_to_float64
def generalised_pareto_quantile(q: Tensor, mu: Tensor, sigma: Tensor, shape: Tensor) -> Tensor:
    return mu + sigma * apply_shape_transform(-pt.log1p(-q), shape)


@cast_to_float64
def generalised_pareto_limits(mu: Tensor, sigma: Tensor, shape: Tensor) -> TensorPair:
    return mu, pt.switch(shape < 0, mu - sigma / shape, np.inf)


@cast_to_float64
def shifted_weibull_logp(x: Tensor, shape: Tensor, rate: Tensor, origin: Tensor) -> Tensor:
    return weibull_logp(x - origin, shape, rate)


@cast_to_float64
def shifted_weibull_tails(x: Tensor, shape: Tensor, rate: Tensor, origin: Tensor) -> TensorPair:
    return weibull_tails(x - origin, shape, rate)


def shifted_weibull_quantile(q: Tensor, shape: Tensor, rate: Tensor, origin: Tensor) -> Tensor:
    return origin + weibull_quantile(q, shape, rate)


@cast_to_float64
def trapezium_logp(x: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    height = pt.switch(x < b, (x - a) / (b - a), pt.switch(x > c, (d - x) / (d - c), 1.0))
    is_ordered = (a <= b) & (b <= c) & (c <= d) & (a < d)
    return mask_logp((x >= a) & (x <= d) & is_ordered, pt.log(2 * height / (d + c - b - a)))


@cast_to_float64
def trapezium_tails(x: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> TensorPair:
    total, left_area, right_area = d + c - b - a, (x - a) ** 2 / (b - a), (d - x) ** 2 / (d - c)
    lower_area = pt.switch(x < b, left_area, pt.switch(x > c, total - right_area, 2 * x - a - b))
    upper_area = pt.switch(x > c, right_area, total - lower_area)
    return clamp_tails(x <= a, x >= d, pt.log(lower_area / total), pt.log(upper_area / total))


@cast_to_float64
def trapezium_quantile(q: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    lower_area, upper_area = q * (d + c - b - a), (1 - q) * (d + c - b - a)
    upper_quantile = pt.switch(upper_area < d - c, d - pt.sqrt(upper_area * (d - c)), (lower_area + a + b) / 2)
    return pt.switch(lower_area < b - a, a + pt.sqrt(lower_area * (b - a)), upper_quantile)


@cast_to_float64
def normal_mixture_logp(x: Tensor, mu: Tensor, tau: Tensor, weights: Tensor) -> Tensor:
    terms = pt.log(normalize_weights(weights)) + normal_logp(x[..., None], mu, tau)
    return mask_logp(pt.all((tau > 0) & (weights >= 0), axis=-1), pt.logsumexp(terms, axis=-1))


@cast_to_float64
def normal_mixture_tails(x: Tensor, mu: Tensor, tau: Tensor, weights: Tensor) -> TensorPair:
    log_p, (log_cdf, log_sf) = pt.log(normalize_weights(weights)), normal_tails(x[..., None], mu, tau)
    return pt.logsumexp(log_p + log_cdf, axis=-1), pt.logsumexp(log_p + log_sf, axis=-1)
