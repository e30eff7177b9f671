"""The less common continuous scalar distributions, one entry each."""

from typing import Any

import numpy as np

from bugs2pymc.lazy_imports import special
from bugs2pymc.library.code import make_call
from bugs2pymc.library.continuous import DWEIB, mask_moment
from bugs2pymc.library.discrete import DCAT
from bugs2pymc.library.distribution import Distribution, derive_fields
from bugs2pymc.library.domains import (
    NON_NEGATIVE,
    NON_NEGATIVE_SUPPORT,
    POSITIVE,
    REAL,
    WEIGHTS,
    Domain,
    Support,
    make_array_domain,
    make_params,
)
from bugs2pymc.library.formulas import make_dispatcher
from bugs2pymc.library.traits import Formulas

# Below these |shape| values the Gumbel limit is used: rounding error grows as eps / shape and eps / shape**2.
GUMBEL_MEAN_THRESHOLD = 1e-8
GUMBEL_VARIANCE_THRESHOLD = 1e-5
NONCENTRAL_CHI2_SCRATCH_ELEMENTS = 100  # per row: the 97 terms of `sum_unimodal_series`, rounded up
NONCENTRAL_T_SCRATCH_ELEMENTS = 1000  # per row; heuristic: between the grid sizes of the density and the tails

_normalize_weights = make_dispatcher("normalize_weights")


def _compute_noncentral_t_mean(mu: np.ndarray, tau: np.ndarray, k: np.ndarray) -> np.ndarray:
    return mask_moment(k > 1, mu * np.sqrt(k / 2) * special.poch(k / 2, -0.5), np.nan)


def _compute_extreme_value_mean(mu: np.ndarray, sigma: np.ndarray, shape: np.ndarray) -> np.ndarray:
    standard_moment = np.where(
        np.abs(shape) < GUMBEL_MEAN_THRESHOLD, np.euler_gamma, (special.gamma(1 - shape) - 1) / shape
    )
    return mask_moment(shape < 1, mu + sigma * standard_moment)


def _compute_extreme_value_variance(mu: np.ndarray, sigma: np.ndarray, shape: np.ndarray) -> np.ndarray:
    standard_moment = np.where(
        np.abs(shape) < GUMBEL_VARIANCE_THRESHOLD,
        np.pi**2 / 6,
        (special.gamma(1 - 2 * shape) - special.gamma(1 - shape) ** 2) / shape**2,
    )
    return mask_moment(shape < 0.5, sigma**2 * standard_moment)


def _compute_trapezium_moments(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    b, c, d = b - a, c - a, d - a
    mean = (d**2 + d * c + c**2 - b**2) / (3 * (d + c - b))
    return a + mean, ((d + c) * (d**2 + c**2) - b**3) / (6 * (d + c - b)) - mean**2


def _draw_mixture(rng: np.random.Generator, mu: np.ndarray, tau: np.ndarray, weights: np.ndarray) -> np.ndarray:
    component_indices = DCAT.draw_values(rng, weights).astype(int)[..., None] - 1
    return rng.normal(*(np.take_along_axis(values, component_indices, axis=-1)[..., 0] for values in (mu, tau**-0.5)))


def _compute_mixture_mean(mu: np.ndarray, tau: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.vecdot(_normalize_weights(weights), mu)


def _compute_mixture_variance(mu: np.ndarray, tau: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.vecdot(
        _normalize_weights(weights), 1 / tau + (mu - _compute_mixture_mean(mu, tau, weights)[..., None]) ** 2
    )


def _is_ordered(*points: np.ndarray) -> Any:
    return (np.diff(np.broadcast_arrays(*points), axis=0) >= 0).all(axis=0) & (points[0] < points[-1])


DGEN_GAMMA = Distribution(
    name="dgen.gamma",
    aliases=("dggamma", "gen.gamma"),
    description="Generalised gamma: (rate x)^power is dgamma(shape, 1)",
    params=make_params(shape=POSITIVE, rate=POSITIVE, power=POSITIVE),
    formulas=Formulas("generalised_gamma_logp", tails="generalised_gamma_tails", quantile="generalised_gamma_quantile"),
    support=NON_NEGATIVE_SUPPORT,
    sampler=lambda rng, shape, rate, power: rng.standard_gamma(shape) ** (1 / power) / rate,
    typical_formula=lambda shape, rate, power: shape ** (1 / power) / rate,
    mean_formula=lambda shape, rate, power: special.poch(shape, 1 / power) / rate,
    variance_formula=lambda shape, rate, power: (
        (special.poch(shape, 2 / power) - special.poch(shape, 1 / power) ** 2) / rate**2
    ),
)
DF_SHIFTED = Distribution(
    name="df",
    description="mu + df(n, m) / sqrt(tau)",
    params=make_params(n=POSITIVE, m=POSITIVE, mu=REAL, tau=POSITIVE),
    formulas=Formulas("fisher_logp", tails="fisher_tails", quantile="fisher_quantile"),
    support=Support("mu"),
    sampler=lambda rng, n, m, mu, tau: mu + rng.f(n, m) / np.sqrt(tau),
    typical_formula=lambda n, m, mu, tau: mu + tau**-0.5,
    mean_formula=lambda n, m, mu, tau: mask_moment(m > 2, mu + m / (m - 2) / np.sqrt(tau)),
    variance_formula=lambda n, m, mu, tau: mask_moment(
        m > 4, 2 * m**2 * (n + m - 2) / (n * (m - 2) ** 2 * (m - 4) * tau)
    ),
)
DF = Distribution(
    name="df",
    description="F with n and m degrees of freedom",
    params=make_params(n=POSITIVE, m=POSITIVE),
    support=NON_NEGATIVE_SUPPORT,
    **derive_fields(DF_SHIFTED, lambda n, m: (n, m, 0.0, 1.0)),
)
DSCALED_GAMMA = Distribution(
    name="dscaled.gamma",
    description="A precision whose standard deviation is half-t with this scale and k degrees of freedom",
    params=make_params(scale=POSITIVE, k=POSITIVE),
    support=NON_NEGATIVE_SUPPORT,
    # scale^4, but negative if the scale is
    **derive_fields(DF_SHIFTED, lambda scale, k: (k, 1.0, 0.0, scale**3 * (scale**2) ** 0.5)),
)
DNCHISQR = Distribution(
    name="dnchisqr",
    aliases=("dnchisq",),
    description="Non-central chi-squared with mean k + delta",
    params=make_params(k=POSITIVE, delta=NON_NEGATIVE),
    formulas=Formulas("noncentral_chi2_logp", tails="noncentral_chi2_tails"),
    scipy_cdf=lambda x, k, delta: special.chndtr(np.maximum(x, 0), k, delta),
    scipy_quantile=lambda q, k, delta: special.chndtrix(q, k, delta),
    scratch_size=lambda row_count, _: NONCENTRAL_CHI2_SCRATCH_ELEMENTS * row_count,
    support=NON_NEGATIVE_SUPPORT,
    sampler=lambda rng, k, delta: rng.noncentral_chisquare(k, delta),
    typical_formula=np.add,
    mean_formula=np.add,
    variance_formula=lambda k, delta: 2 * k + 4 * delta,
)
DNT = Distribution(
    name="dnt",
    description="Non-central t: dnorm(mu, tau) / sqrt(dchisqr(k) / k)",
    params=make_params(mu=REAL, tau=POSITIVE, k=POSITIVE),
    formulas=Formulas("noncentral_t_logp", tails="noncentral_t_tails"),
    scipy_cdf=lambda x, mu, tau, k: special.nctdtr(k, mu * np.sqrt(tau), x * np.sqrt(tau)),
    scipy_quantile=lambda q, mu, tau, k: special.nctdtrit(k, mu * np.sqrt(tau), q) / np.sqrt(tau),
    scratch_size=lambda row_count, _: NONCENTRAL_T_SCRATCH_ELEMENTS * row_count,
    sampler=lambda rng, mu, tau, k: rng.normal(mu, tau**-0.5) * np.sqrt(k / rng.chisquare(k)),
    typical_formula=lambda mu, tau, k: mu,
    mean_formula=_compute_noncentral_t_mean,
    variance_formula=lambda mu, tau, k: mask_moment(
        k > 2, (mu**2 + 1 / tau) * k / (k - 2) - _compute_noncentral_t_mean(mu, tau, k) ** 2
    ),
)
DGEV = Distribution(
    name="dgev",
    description="Generalised extreme value, with cdf exp(-(1 + eta z)^(-1 / eta)) for z = (x - mu) / sigma",
    params=make_params(mu=REAL, sigma=POSITIVE, eta=REAL),
    formulas=Formulas(
        "extreme_value_logp",
        tails="extreme_value_tails",
        quantile="extreme_value_quantile",
        limits="extreme_value_limits",
    ),
    mean_formula=_compute_extreme_value_mean,
    variance_formula=_compute_extreme_value_variance,
)
DGPAR = Distribution(
    name="dgpar",
    description="Generalised Pareto, with survival (1 + eta z)^(-1 / eta) for z = (x - mu) / sigma",
    params=make_params(mu=REAL, sigma=POSITIVE, eta=REAL),
    formulas=Formulas(
        "generalised_pareto_logp",
        tails="generalised_pareto_tails",
        quantile="generalised_pareto_quantile",
        limits="generalised_pareto_limits",
    ),
    support=Support("mu"),
    mean_formula=lambda mu, sigma, eta: mask_moment(eta < 1, mu + sigma / (1 - eta)),
    variance_formula=lambda mu, sigma, eta: mask_moment(eta < 0.5, (sigma / (1 - eta)) ** 2 / (1 - 2 * eta)),
)
DWEIB3 = Distribution(
    name="dweib3",
    description="x0 + dweib(shape, rate)",
    params=make_params(shape=POSITIVE, rate=POSITIVE, x0=REAL),
    formulas=Formulas("shifted_weibull_logp", tails="shifted_weibull_tails", quantile="shifted_weibull_quantile"),
    support=Support("x0"),
    mean_formula=lambda shape, rate, x0: x0 + DWEIB.mean_formula(shape, rate),
    variance_formula=lambda shape, rate, x0: DWEIB.variance_formula(shape, rate),
)
DTRAP = Distribution(
    name="dtrap",
    description="Trapezium on [a, d], flat on [b, c]",
    params=make_params(a=REAL, b=REAL, c=REAL, d=REAL),
    constraints=(Domain("a, b, c and d must be in order, with a below d", _is_ordered),),
    formulas=Formulas("trapezium_logp", tails="trapezium_tails", quantile="trapezium_quantile"),
    support=Support("a", "d"),
    mean_formula=lambda *points: _compute_trapezium_moments(*points)[0],
    variance_formula=lambda *points: _compute_trapezium_moments(*points)[1],
)
DTRIANG = Distribution(
    name="dtriang",
    description="Triangle on [a, c] with its peak at b",
    params=make_params(a=REAL, b=REAL, c=REAL),
    constraints=(Domain("a, b and c must be in order, with a below c", _is_ordered),),
    support=Support("a", "c"),
    **derive_fields(DTRAP, lambda a, b, c: (a, b, b, c)),
)
DNORMMIX = Distribution(
    name="dnormmix",
    description="Mixture of normals, with probabilities weights / sum(weights)",
    params=make_params(mu=make_array_domain(REAL), tau=make_array_domain(POSITIVE), weights=WEIGHTS),
    signature="(k),(k),(k)->()",
    formulas=Formulas("normal_mixture_logp", tails="normal_mixture_tails"),
    pymc_emitter=lambda mu, tau, weights: make_call("pm.NormalMixture", w=_normalize_weights(weights), mu=mu, tau=tau),
    sampler=_draw_mixture,
    mean_formula=_compute_mixture_mean,
    variance_formula=_compute_mixture_variance,
)

UNCOMMON_DISTRIBUTIONS = (
    DGEN_GAMMA,
    DF,
    DF_SHIFTED,
    DSCALED_GAMMA,
    DNCHISQR,
    DNT,
    DGEV,
    DGPAR,
    DWEIB3,
    DTRIANG,
    DTRAP,
    DNORMMIX,
)
