"""Continuous scalar distributions, one entry each."""

from collections.abc import Callable

import numpy as np

from bugs2pymc.lazy_imports import special
from bugs2pymc.library.code import CallCode, Code, make_call
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.domains import NON_NEGATIVE_SUPPORT, POSITIVE, REAL, UNIT_INTERVAL, Domain, Support, make_params
from bugs2pymc.library.traits import Conjugacy, Formulas, LocationScale, PyMCForm


def _drop_absent_bounds(**bounds: Code | None) -> dict[str, Code]:
    return {side: bound for side, bound in bounds.items() if bound is not None}


def _is_half_distribution(lower: Code | None, upper: Code | None, mu: Code) -> bool:
    return upper is None and lower is not None and lower.value == 0 == mu.value


def _emit_truncated_normal(lower: Code | None, upper: Code | None, mu: Code, tau: Code) -> CallCode:
    if _is_half_distribution(lower, upper, mu):
        return make_call("pm.HalfNormal", tau=tau)
    return make_call("pm.TruncatedNormal", mu=mu, tau=tau, **_drop_absent_bounds(lower=lower, upper=upper))


def _emit_truncated_student(lower: Code | None, upper: Code | None, mu: Code, tau: Code, k: Code) -> CallCode | None:
    return make_call("pm.HalfStudentT", nu=k, lam=tau) if _is_half_distribution(lower, upper, mu) else None


def _build_precision_statistics[E](call: Callable[..., E], x: E, mu: E, tau: E) -> tuple[float, E]:
    residual = call("-", x, mu)
    return 0.5, call("*", 0.5, call("*", residual, residual))


def mask_moment(condition: np.ndarray, value: np.ndarray, fill_value: float = np.inf) -> np.ndarray:
    """Return `value` where `condition` holds (the moment exists), and `fill_value` elsewhere."""
    return np.where(condition, value, fill_value)


DNORM = Distribution(
    name="dnorm",
    description="Normal with variance 1 / tau",
    params=make_params(mu=REAL, tau=POSITIVE),
    formulas=Formulas("normal_logp", tails="normal_tails", quantile="normal_quantile"),
    pymc_emitter=lambda mu, tau: make_call("pm.Normal", mu=mu, tau=tau),
    truncated_emitter=_emit_truncated_normal,
    sampler=lambda rng, mu, tau: mu + rng.standard_normal(mu.shape) / np.sqrt(tau),
    typical_formula=lambda mu, tau: mu,
    mean_formula=lambda mu, tau: mu,
    variance_formula=lambda mu, tau: 1 / tau,
    location_scale=LocationScale("precision", is_normal=True),
    conjugate_priors={"mu": "dnorm", "tau": "dgamma"},
    gamma_statistics=_build_precision_statistics,
    pymc_form=PyMCForm(
        sigma_signature=("pm.Normal", "mu", "sigma"), has_logcdf=True, has_logccdf=True, has_exact_upper_tail=True
    ),
)
DLNORM = Distribution(
    name="dlnorm",
    description="Log-normal: log(x) is dnorm(mu, tau)",
    params=make_params(mu=REAL, tau=POSITIVE),
    formulas=Formulas("lognormal_logp", tails="lognormal_tails", quantile="lognormal_quantile"),
    support=NON_NEGATIVE_SUPPORT,
    pymc_emitter=lambda mu, tau: make_call("pm.LogNormal", mu=mu, tau=tau),
    sampler=lambda rng, mu, tau: rng.lognormal(mu, tau**-0.5),
    mean_formula=lambda mu, tau: np.exp(mu + 0.5 / tau),
    variance_formula=lambda mu, tau: np.expm1(1 / tau) * np.exp(2 * mu + 1 / tau),
    location_scale=LocationScale("precision", is_normal=True, is_log_scale=True),
    conjugate_priors={"mu": "dnorm", "tau": "dgamma"},
    gamma_statistics=lambda call, x, mu, tau: _build_precision_statistics(call, call("log", x), mu, tau),
    pymc_form=PyMCForm(
        sigma_signature=("pm.LogNormal", "mu", "sigma"),
        has_logcdf=True,
        has_logccdf=True,
        has_exact_upper_tail=True,
    ),
)
DT = Distribution(
    name="dt",
    description="Student's t with k degrees of freedom and scale 1 / sqrt(tau)",
    params=make_params(mu=REAL, tau=POSITIVE, k=POSITIVE),
    formulas=Formulas("student_logp", tails="student_tails", quantile="student_quantile"),
    pymc_emitter=lambda mu, tau, k: make_call("pm.StudentT", nu=k, mu=mu, lam=tau),
    truncated_emitter=_emit_truncated_student,
    sampler=lambda rng, mu, tau, k: mu + rng.standard_t(k) / np.sqrt(tau),
    typical_formula=lambda mu, tau, k: mu,
    mean_formula=lambda mu, tau, k: mask_moment(k > 1, mu, np.nan),
    variance_formula=lambda mu, tau, k: mask_moment(k > 2, k / (k - 2) / tau),
    location_scale=LocationScale("precision"),
    pymc_form=PyMCForm(sigma_signature=("pm.StudentT", "mu", "sigma", "nu"), has_logcdf=True),
)
DDEXP = Distribution(
    name="ddexp",
    description="Laplace with scale 1 / tau",
    params=make_params(mu=REAL, tau=POSITIVE),
    formulas=Formulas("laplace_logp", tails="laplace_tails", quantile="laplace_quantile"),
    pymc_emitter=lambda mu, tau: make_call("pm.Laplace", mu=mu, b=1 / tau),
    mean_formula=lambda mu, tau: mu,
    variance_formula=lambda mu, tau: 2 / tau**2,
    location_scale=LocationScale("inverse_scale"),
    conjugate_priors={"tau": "dgamma"},
    gamma_statistics=lambda call, x, mu, tau: (1, call("abs", call("-", x, mu))),
    pymc_form=PyMCForm(has_logcdf=True, has_exact_upper_tail=True),
)
DLOGIS = Distribution(
    name="dlogis",
    description="Logistic with scale 1 / tau",
    params=make_params(mu=REAL, tau=POSITIVE),
    formulas=Formulas("logistic_logp", tails="logistic_tails", quantile="logistic_quantile"),
    pymc_emitter=lambda mu, tau: make_call("pm.Logistic", mu=mu, s=1 / tau),
    mean_formula=lambda mu, tau: mu,
    variance_formula=lambda mu, tau: (np.pi / tau) ** 2 / 3,
    location_scale=LocationScale("inverse_scale"),
    pymc_form=PyMCForm(has_logcdf=True, has_exact_upper_tail=True),
)
DUNIF = Distribution(
    name="dunif",
    description="Uniform",
    params=make_params(lower=REAL, upper=REAL),
    constraints=(Domain("lower must be below upper", np.less),),
    formulas=Formulas("uniform_logp", tails="uniform_tails", quantile="uniform_quantile"),
    support=Support("lower", "upper"),
    pymc_emitter=lambda lower, upper: make_call("pm.Uniform", lower=lower, upper=upper),
    sampler=lambda rng, lower, upper: lower + rng.random(lower.shape) * (upper - lower),
    mean_formula=lambda lower, upper: (lower + upper) / 2,
    variance_formula=lambda lower, upper: (upper - lower) ** 2 / 12,
    is_uniform=True,
)
DBETA = Distribution(
    name="dbeta",
    description="Beta",
    params=make_params(a=POSITIVE, b=POSITIVE),
    formulas=Formulas("beta_logp", tails="beta_tails", quantile="beta_quantile"),
    support=UNIT_INTERVAL,
    pymc_emitter=lambda a, b: make_call("pm.Beta", alpha=a, beta=b),
    sampler=lambda rng, a, b: rng.beta(a, b),
    typical_formula=lambda a, b: a / (a + b),
    mean_formula=lambda a, b: a / (a + b),
    variance_formula=lambda a, b: a * b / ((a + b) ** 2 * (a + b + 1)),
    conjugacy=Conjugacy("log_beta_moment", shape_param_count=2),
    pymc_form=PyMCForm(has_logcdf=True),
)
DGAMMA = Distribution(
    name="dgamma",
    description="Gamma with mean shape / rate",
    params=make_params(shape=POSITIVE, rate=POSITIVE),
    formulas=Formulas("gamma_logp", tails="gamma_tails", quantile="gamma_quantile"),
    support=NON_NEGATIVE_SUPPORT,
    pymc_emitter=lambda shape, rate: make_call("pm.Gamma", alpha=shape, beta=rate),
    sampler=lambda rng, shape, rate: rng.standard_gamma(shape) / rate,
    typical_formula=np.divide,  # the median of a vague prior is far too close to 0
    mean_formula=np.divide,
    variance_formula=lambda shape, rate: shape / rate**2,
    conjugacy=Conjugacy("log_gamma_moment", shape_param_count=1, has_exposure=True),
    conjugate_priors={"rate": "dgamma"},
    gamma_statistics=lambda call, x, shape, rate: (shape, x),
    gamma_params=lambda call, shape, rate: (shape, rate),
    pymc_form=PyMCForm(has_logcdf=True),
)
DEXP = Distribution(
    name="dexp",
    description="Exponential with mean 1 / rate",
    params=make_params(rate=POSITIVE),
    formulas=Formulas("exponential_logp", tails="exponential_tails", quantile="exponential_quantile"),
    support=NON_NEGATIVE_SUPPORT,
    pymc_emitter=lambda rate: make_call("pm.Exponential", lam=rate),
    sampler=lambda rng, rate: rng.standard_exponential(rate.shape) / rate,
    mean_formula=lambda rate: 1 / rate,
    variance_formula=lambda rate: rate**-2,
    conjugate_priors={"rate": "dgamma"},
    gamma_statistics=lambda call, x, rate: (1, x),
    gamma_params=lambda call, rate: (1, rate),
    pymc_form=PyMCForm(has_logcdf=True, has_exact_upper_tail=True),
)
DCHISQR = Distribution(
    name="dchisqr",
    aliases=("dchisq",),
    description="Chi-squared with k degrees of freedom",
    params=make_params(k=POSITIVE),
    formulas=Formulas("gamma_logp", tails="gamma_tails", quantile="gamma_quantile"),
    param_converter=lambda k: (k / 2, 0.5),
    support=NON_NEGATIVE_SUPPORT,
    pymc_emitter=lambda k: make_call("pm.ChiSquared", nu=k),
    sampler=lambda rng, k: rng.chisquare(k),
    typical_formula=lambda k: k,
    mean_formula=lambda k: k,
    variance_formula=lambda k: 2 * k,
    gamma_params=lambda call, k: (call("/", k, 2), 0.5),
)
DWEIB = Distribution(
    name="dweib",
    aliases=("dweibull",),
    description="Weibull with survival exp(-rate x^shape)",
    params=make_params(shape=POSITIVE, rate=POSITIVE),
    formulas=Formulas("weibull_logp", tails="weibull_tails", quantile="weibull_quantile"),
    support=NON_NEGATIVE_SUPPORT,
    pymc_emitter=lambda shape, rate: make_call("pm.Weibull", alpha=shape, beta=rate ** (-1 / shape)),
    mean_formula=lambda shape, rate: special.gamma(1 + 1 / shape) * rate ** (-1 / shape),
    variance_formula=lambda shape, rate: (
        (special.gamma(1 + 2 / shape) - special.gamma(1 + 1 / shape) ** 2) * rate ** (-2 / shape)
    ),
    conjugate_priors={"rate": "dgamma"},
    gamma_statistics=lambda call, x, shape, rate: (1, call("pow", x, shape)),
    pymc_form=PyMCForm(has_logcdf=True, has_exact_upper_tail=True),
)
DPAR = Distribution(
    name="dpar",
    description="Pareto with survival (c / x)^alpha",
    params=make_params(alpha=POSITIVE, c=POSITIVE),
    formulas=Formulas("pareto_logp", tails="pareto_tails", quantile="pareto_quantile"),
    support=Support("c"),
    pymc_emitter=lambda alpha, c: make_call("pm.Pareto", alpha=alpha, m=c),
    mean_formula=lambda alpha, c: mask_moment(alpha > 1, alpha * c / (alpha - 1)),
    variance_formula=lambda alpha, c: mask_moment(alpha > 2, alpha * (c / (alpha - 1)) ** 2 / (alpha - 2)),
    pymc_form=PyMCForm(starts_at_typical_value=True),
)

CONTINUOUS_DISTRIBUTIONS = (DNORM, DLNORM, DT, DDEXP, DLOGIS, DUNIF, DBETA, DGAMMA, DEXP, DCHISQR, DWEIB, DPAR)
