"""Marginal likelihood factors of counts with conjugate beta, gamma and Dirichlet effects."""

import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor, cast_to_float64, mask_logp, xlogy


def log_pochhammer(a: Tensor, k: Tensor) -> Tensor:
    """Return log(gamma(a + k) / gamma(a)), by Stirling's series for large `a`."""
    series_threshold = 1e4  # above this, the difference of log-gamma values loses digits to cancellation
    series = (a - 0.5) * pt.log1p(k / a) + k * (pt.log(a + k) - 1) - k / (12 * a * (a + k))
    return pt.switch(a > series_threshold, series, pt.gammaln(a + k) - pt.gammaln(a))


@cast_to_float64
def log_beta_moment(a: Tensor, b: Tensor, successes: Tensor, failures: Tensor) -> Tensor:
    """Return log E[p^successes (1 - p)^failures] for p ~ dbeta(a, b)."""
    moment = log_pochhammer(a, successes) + log_pochhammer(b, failures) - log_pochhammer(a + b, successes + failures)
    return mask_logp((a > 0) & (b > 0), moment)


@cast_to_float64
def log_gamma_moment(shape: Tensor, rate: Tensor, count: Tensor, exposure: Tensor) -> Tensor:
    """Return log E[x^count exp(-exposure x)] for x ~ dgamma(shape, rate)."""
    moment = log_pochhammer(shape, count) - shape * pt.log1p(exposure / rate) - count * pt.log(rate + exposure)
    return mask_logp((shape > 0) & (rate > 0) & (exposure >= 0), moment)


@cast_to_float64
def log_dirichlet_moment(alpha: Tensor, counts: Tensor) -> Tensor:
    """Return log E[prod(p^counts)] for p ~ ddirch(alpha)."""
    moment = pt.sum(log_pochhammer(alpha, counts), axis=-1) - log_pochhammer(
        pt.sum(alpha, axis=-1), pt.sum(counts, axis=-1)
    )
    return mask_logp(pt.all(alpha > 0, axis=-1), moment)


@cast_to_float64
def log_exposure_factor(count: Tensor, exposure: Tensor) -> Tensor:
    """Return the terms of the log mass of dpois(exposure * x) that do not depend on x."""
    return mask_logp(exposure >= 0, xlogy(count, exposure) - pt.gammaln(count + 1))
