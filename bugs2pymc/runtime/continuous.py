"""Densities, tails and quantiles of continuous scalar distributions, with their BUGS parameters."""

import numpy as np
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor, TensorPair, cast_to_float64, log_beta, mask_logp, xlog1my, xlogy
from bugs2pymc.runtime.functions import normal_icdf
from bugs2pymc.runtime.tails import (
    clamp_tails,
    from_hazard,
    from_smaller_tail,
    log_lower_beta,
    log_lower_gamma,
    log_normal_cdf,
    log_upper_gamma,
)


@cast_to_float64
def normal_logp(x: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    return mask_logp(tau > 0, 0.5 * (pt.log(tau) - np.log(2 * np.pi) - tau * (x - mu) ** 2))


@cast_to_float64
def normal_tails(x: Tensor, mu: Tensor, tau: Tensor) -> TensorPair:
    z = (x - mu) * pt.sqrt(tau)
    return log_normal_cdf(z), log_normal_cdf(-z)


@cast_to_float64
def normal_quantile(q: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    return mu + normal_icdf(q) / pt.sqrt(tau)


@cast_to_float64
def lognormal_logp(x: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    return mask_logp(x > 0, normal_logp(pt.log(x), mu, tau) - pt.log(x))


@cast_to_float64
def lognormal_tails(x: Tensor, mu: Tensor, tau: Tensor) -> TensorPair:
    return clamp_tails(x <= 0, 0, *normal_tails(pt.log(pt.switch(x > 0, x, 1.0)), mu, tau))


def lognormal_quantile(q: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    return pt.exp(normal_quantile(q, mu, tau))


@cast_to_float64
def student_logp(x: Tensor, mu: Tensor, tau: Tensor, k: Tensor) -> Tensor:
    kernel = -(k + 1) / 2 * pt.log1p(tau * (x - mu) ** 2 / k)
    constant = pt.gammaln((k + 1) / 2) - pt.gammaln(k / 2) + 0.5 * pt.log(tau / (k * np.pi))
    return mask_logp((tau > 0) & (k > 0), kernel + constant)


@cast_to_float64
def student_tails(x: Tensor, mu: Tensor, tau: Tensor, k: Tensor) -> TensorPair:
    z = (x - mu) * pt.sqrt(tau)
    # At z = 0 the incomplete beta function has no gradient, so the cdf is linearized there.
    linear_threshold = 1e-10  # on z**2 / k; the linearization error is of order z**3
    is_central = z**2 < linear_threshold * k
    log_linear_cdf = pt.log(0.5 + pt.switch(is_central, z, 0.0) * pt.exp(student_logp(0.0, 0.0, 1.0, k)))
    log_tail = log_lower_beta(k / 2, np.float64(0.5), k / (k + pt.switch(is_central, 1.0, z**2))) - np.log(2)
    return from_smaller_tail(is_central | (z < 0), pt.switch(is_central, log_linear_cdf, log_tail))


@cast_to_float64
def student_quantile(q: Tensor, mu: Tensor, tau: Tensor, k: Tensor) -> Tensor:
    tail_quantile, central_quantile = (
        pt.betaincinv(k / 2, 0.5, 2 * pt.minimum(q, 1 - q)),
        pt.betaincinv(0.5, k / 2, pt.abs(2 * q - 1)),
    )
    ratio = pt.switch(
        tail_quantile < 0.5, (1 - tail_quantile) / tail_quantile, central_quantile / (1 - central_quantile)
    )
    return mu + pt.sign(q - 0.5) * pt.sqrt(k * ratio / tau)


@cast_to_float64
def laplace_logp(x: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    return mask_logp(tau > 0, pt.log(tau / 2) - tau * pt.abs(x - mu))


@cast_to_float64
def laplace_tails(x: Tensor, mu: Tensor, tau: Tensor) -> TensorPair:
    return from_smaller_tail(x < mu, tau * pt.switch(x < mu, x - mu, mu - x) - np.log(2))


@cast_to_float64
def laplace_quantile(q: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    return mu + pt.switch(q < 0.5, pt.log(2 * q), -pt.log(2 - 2 * q)) / tau


@cast_to_float64
def logistic_logp(x: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    z = tau * (x - mu)
    return mask_logp(tau > 0, pt.log(tau) - z - 2 * pt.softplus(-z))


@cast_to_float64
def logistic_tails(x: Tensor, mu: Tensor, tau: Tensor) -> TensorPair:
    z = tau * (x - mu)
    return -pt.softplus(-z), -pt.softplus(z)


@cast_to_float64
def logistic_quantile(q: Tensor, mu: Tensor, tau: Tensor) -> Tensor:
    return mu + (pt.log(q) - pt.log1p(-q)) / tau


@cast_to_float64
def uniform_logp(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return mask_logp((x >= a) & (x <= b) & (a < b), -pt.log(b - a))


@cast_to_float64
def uniform_tails(x: Tensor, a: Tensor, b: Tensor) -> TensorPair:
    return clamp_tails(x <= a, x >= b, pt.log((x - a) / (b - a)), pt.log((b - x) / (b - a)))


@cast_to_float64
def uniform_quantile(q: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return a + q * (b - a)


@cast_to_float64
def beta_logp(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    logp = xlogy(a - 1, x) + xlog1my(b - 1, x) - log_beta(a, b)
    return mask_logp((x >= 0) & (x <= 1) & (a > 0) & (b > 0), logp)


@cast_to_float64
def beta_tails(x: Tensor, a: Tensor, b: Tensor) -> TensorPair:
    safe_x = pt.switch((x > 0) & (x < 1), x, 0.5)
    return clamp_tails(x <= 0, x >= 1, log_lower_beta(a, b, safe_x), log_lower_beta(b, a, 1 - safe_x))


@cast_to_float64
def beta_quantile(q: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return pt.betaincinv(a, b, q)


@cast_to_float64
def gamma_logp(x: Tensor, shape: Tensor, rate: Tensor) -> Tensor:
    logp = shape * pt.log(rate) - pt.gammaln(shape) + xlogy(shape - 1, x) - rate * x
    return mask_logp((x >= 0) & (shape > 0) & (rate > 0), logp)


@cast_to_float64
def gamma_tails(x: Tensor, shape: Tensor, rate: Tensor) -> TensorPair:
    scaled_x = rate * pt.switch(x > 0, x, 1.0)
    return clamp_tails(x <= 0, 0, log_lower_gamma(shape, scaled_x), log_upper_gamma(shape, scaled_x))


@cast_to_float64
def gamma_quantile(q: Tensor, shape: Tensor, rate: Tensor) -> Tensor:
    return pt.gammaincinv(shape, q) / rate


@cast_to_float64
def exponential_logp(x: Tensor, rate: Tensor) -> Tensor:
    return mask_logp((x >= 0) & (rate > 0), pt.log(rate) - rate * x)


@cast_to_float64
def exponential_tails(x: Tensor, rate: Tensor) -> TensorPair:
    return from_hazard(rate * pt.maximum(x, 0))


@cast_to_float64
def exponential_quantile(q: Tensor, rate: Tensor) -> Tensor:
    return -pt.log1p(-q) / rate


@cast_to_float64
def weibull_logp(x: Tensor, shape: Tensor, rate: Tensor) -> Tensor:
    logp = pt.log(shape) + pt.log(rate) + xlogy(shape - 1, x) - rate * x**shape
    return mask_logp((x >= 0) & (shape > 0) & (rate > 0), logp)


@cast_to_float64
def weibull_tails(x: Tensor, shape: Tensor, rate: Tensor) -> TensorPair:
    return clamp_tails(x <= 0, 0, *from_hazard(rate * pt.switch(x > 0, x, 1.0) ** shape))


@cast_to_float64
def weibull_quantile(q: Tensor, shape: Tensor, rate: Tensor) -> Tensor:
    return (-pt.log1p(-q) / rate) ** (1 / shape)


@cast_to_float64
def pareto_logp(x: Tensor, alpha: Tensor, c: Tensor) -> Tensor:
    return mask_logp((x >= c) & (alpha > 0) & (c > 0), pt.log(alpha / x) - alpha * pt.log(x / c))


@cast_to_float64
def pareto_tails(x: Tensor, alpha: Tensor, c: Tensor) -> TensorPair:
    return from_hazard(alpha * pt.log(pt.switch(x > c, x / c, 1.0)))


@cast_to_float64
def pareto_quantile(q: Tensor, alpha: Tensor, c: Tensor) -> Tensor:
    return c * (1 - q) ** (-1 / alpha)


@cast_to_float64
def flat_logp(x: Tensor) -> Tensor:
    return pt.zeros_like(x)
