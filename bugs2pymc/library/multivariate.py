"""Vector and matrix distributions, one entry each."""

from dataclasses import replace

import numpy as np

from bugs2pymc.library.batches import unbroadcast_array
from bugs2pymc.library.code import CallCode, Code, make_call, make_runtime_name
from bugs2pymc.library.distribution import MIN_POSITIVE_VALUE, Distribution
from bugs2pymc.library.domains import (
    AT_LEAST_TWO,
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_DEFINITE,
    REAL,
    UNIT_INTERVAL,
    WEIGHTS,
    Domain,
    Support,
    make_array_domain,
    make_params,
)
from bugs2pymc.library.formulas import compile_numpy_function, make_numpy_caller
from bugs2pymc.library.numpy_tensor import NUMPY_TENSOR
from bugs2pymc.library.traits import Conjugacy, Formulas, LocationScale, PyMCForm

_linalg = NUMPY_TENSOR.linalg
_invert_matrix = make_numpy_caller("invert_spd_matrix")
_normalize_weights = make_numpy_caller("normalize_weights")
_compute_probabilities = make_numpy_caller("compute_multinomial_probabilities")
_get_diagonal = np.linalg.diagonal


def draw_noise_from_precision(rng: np.random.Generator, shape: tuple[int, ...], precision: np.ndarray) -> np.ndarray:
    cholesky_factor = _linalg.cholesky(unbroadcast_array(precision, 2))
    return _linalg.solve_triangular(cholesky_factor.mT, rng.standard_normal(shape), lower=False, b_ndim=1)


def draw_noise_from_covariance(rng: np.random.Generator, shape: tuple[int, ...], covariance: np.ndarray) -> np.ndarray:
    return np.matvec(_linalg.cholesky(unbroadcast_array(covariance, 2)), rng.standard_normal(shape))


def _draw_student(rng: np.random.Generator, mu: np.ndarray, precision: np.ndarray, k: np.ndarray) -> np.ndarray:
    return mu + draw_noise_from_precision(rng, mu.shape, precision) * np.sqrt(k / rng.chisquare(k))[..., None]


def _emit_student(mu: Code, precision: Code, k: Code) -> CallCode:
    nu = k if k.value else make_call(make_runtime_name("restrict_degrees_of_freedom"), k)
    return make_call("pm.MvStudentT", nu=nu, mu=mu, tau=precision)


def _emit_multinomial(weights: Code, n: Code) -> CallCode:
    if n.value:
        return make_call("pm.Multinomial", n=n, p=make_call(make_runtime_name("normalize_weights"), weights))
    return make_call(
        "pm.Multinomial", n=n, p=make_call(make_runtime_name("compute_multinomial_probabilities"), weights, n)
    )


def _draw_dirichlet(rng: np.random.Generator, alpha: np.ndarray) -> np.ndarray:
    # Gamma draws with a small shape underflow, so they are generated on the log scale.
    log_draws = np.log(rng.standard_gamma(alpha + 1)) - rng.standard_exponential(alpha.shape) / alpha
    return np.where(
        alpha > 0,
        np.maximum(_normalize_weights(np.exp(log_draws - log_draws.max(-1, keepdims=True))), MIN_POSITIVE_VALUE),
        0,
    )


def _compute_dirichlet_variance(alpha: np.ndarray) -> np.ndarray:
    mean = _normalize_weights(alpha)
    return mean * (1 - mean) / (alpha.sum(-1, keepdims=True) + 1)


def _apportion_counts(weights: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Return integer counts that are close to their means and sum to `n`."""
    return np.diff(np.round(_compute_probabilities(weights, n).cumsum(-1) * n[..., None]), prepend=0)


def _compute_wishart_variance(rate: np.ndarray, k: np.ndarray) -> np.ndarray:
    scale = _invert_matrix(rate)
    return k[..., None, None] * (scale**2 + _get_diagonal(scale)[..., None] * _get_diagonal(scale)[..., None, :])


DMNORM = Distribution(
    name="dmnorm",
    description="Multivariate normal with a precision matrix",
    params=make_params(mu=make_array_domain(REAL), precision=POSITIVE_DEFINITE),
    signature="(n),(n,n)->(n)",
    formulas=Formulas("mv_normal_logp"),
    # PyMC's own `tau=` gives a wrong density for a batch of matrices.
    pymc_emitter=lambda mu, precision: make_call(
        "pm.MvNormal", mu=mu, cov=make_call(make_runtime_name("invert_spd_matrix"), precision)
    ),
    sampler=lambda rng, mu, precision: mu + draw_noise_from_precision(rng, mu.shape, precision),
    mean_formula=lambda mu, precision: mu,
    variance_formula=lambda mu, precision: _get_diagonal(_invert_matrix(precision)),
    location_scale=LocationScale("precision", is_normal=True),
    conjugate_priors={"mu": "dmnorm", "precision": "dwish"},
    has_unconstrained_elements=True,
    is_partly_observable=True,
)
DMNORM_VCOV = Distribution(
    name="dmnorm.vcov",
    description="Multivariate normal with a covariance matrix",
    params=make_params(mu=make_array_domain(REAL), covariance=POSITIVE_DEFINITE),
    signature="(n),(n,n)->(n)",
    formulas=Formulas("mv_normal_cov_logp"),
    pymc_emitter=lambda mu, covariance: make_call("pm.MvNormal", mu=mu, cov=covariance),
    sampler=lambda rng, mu, covariance: mu + draw_noise_from_covariance(rng, mu.shape, covariance),
    mean_formula=lambda mu, covariance: mu,
    variance_formula=lambda mu, covariance: _get_diagonal(covariance),
    location_scale=LocationScale("covariance", is_normal=True),
    conjugate_priors={"mu": "dmnorm"},
    has_unconstrained_elements=True,
    is_partly_observable=True,
)
DMT = Distribution(
    name="dmt",
    description="Multivariate t with k degrees of freedom and the inverse of its scale matrix",
    params=make_params(mu=make_array_domain(REAL), precision=POSITIVE_DEFINITE, k=AT_LEAST_TWO),
    signature="(n),(n,n),()->(n)",
    formulas=Formulas("mv_student_logp"),
    pymc_emitter=_emit_student,
    sampler=_draw_student,
    mean_formula=lambda mu, precision, k: mu,
    variance_formula=lambda mu, precision, k: (
        _get_diagonal(_invert_matrix(precision)) * np.where(k > 2, k / (k - 2), np.inf)[..., None]
    ),
    location_scale=LocationScale("precision"),
    has_unconstrained_elements=True,
    is_partly_observable=True,
)
DWISH = Distribution(
    name="dwish",
    description="Wishart with k degrees of freedom and mean k inverse(R)",
    params=make_params(R=POSITIVE_DEFINITE, k=POSITIVE),
    constraints=(Domain("k must be at least the dimension of R", lambda rate, k: k >= rate.shape[-1]),),
    signature="(n,n),()->(n,n)",
    formulas=Formulas("wishart_logp"),
    pymc_emitter=lambda rate, k: make_call(make_runtime_name("create_wishart_variable"), rate, k),
    sampler=lambda rng, rate, k: compile_numpy_function("wishart_random")(rate, k, rng),
    mean_formula=lambda rate, k: k[..., None, None] * _invert_matrix(rate),
    variance_formula=_compute_wishart_variance,
)
DDIRCH = Distribution(
    name="ddirch",
    aliases=("ddirich",),
    description="Dirichlet; an element whose alpha is 0 is fixed at 0",
    params=make_params(alpha=WEIGHTS),
    signature="(n)->(n)",
    formulas=Formulas("dirichlet_logp"),
    support=UNIT_INTERVAL,
    pymc_emitter=lambda alpha: make_call("pm.Dirichlet", a=alpha),
    sampler=_draw_dirichlet,
    mean_formula=_normalize_weights,
    variance_formula=_compute_dirichlet_variance,
    conjugacy=Conjugacy("log_dirichlet_moment", shape_param_count=1),
)
# For rounded data, which JAGS accepts and PyMC would give zero density.
DDIRCH_ROUNDED = replace(
    DDIRCH,
    name="ddirch.rounded",
    aliases=(),
    is_internal=True,
    formulas=Formulas("rounded_dirichlet_logp"),
    pymc_emitter=lambda *_: None,
    conjugacy=None,
)
DMULTI = Distribution(
    name="dmulti",
    aliases=("dmultinom",),
    description="Multinomial: n draws with probabilities weights / sum(weights)",
    params=make_params(weights=make_array_domain(NON_NEGATIVE), n=COUNT),
    constraints=(
        Domain("the weights must not all be zero unless n is 0", lambda weights, n: (weights > 0).any(-1) | (n == 0)),
    ),
    signature="(k),()->(k)",
    formulas=Formulas("multinomial_logp"),
    support=Support(0.0, "n"),
    is_discrete=True,
    pymc_emitter=_emit_multinomial,
    sampler=lambda rng, weights, n: rng.multinomial(n.astype(np.int64), _compute_probabilities(weights, n)),
    typical_formula=_apportion_counts,
    mean_formula=lambda weights, n: n[..., None] * _compute_probabilities(weights, n),
    variance_formula=lambda weights, n: n[..., None] * (p := _compute_probabilities(weights, n)) * (1 - p),
    conjugate_priors={"weights": "ddirch"},
    has_trial_count=True,
    has_fixed_total=True,
    is_zero_at_zero=True,
    pymc_form=PyMCForm(starts_at_typical_value=True),
)
DSAMPLE = Distribution(
    name="dsample",
    description="Zeros and k ones, with probability in proportion to the product of the chosen weights",
    params=make_params(weights=make_array_domain(POSITIVE), k=COUNT),
    constraints=(Domain("k must be at most the number of weights", lambda weights, k: k <= weights.shape[-1]),),
    signature="(n),()->(n)",
    formulas=Formulas("subset_logp"),
    support=UNIT_INTERVAL,
    is_discrete=True,
    pymc_emitter=lambda weights, k: make_call(make_runtime_name("create_subset_variable"), weights, k),
    sampler=lambda rng, weights, k: compile_numpy_function("subset_random")(weights, k, rng),
    typical_formula=make_numpy_caller("compute_subset_initval"),
    has_fixed_total=True,
)
DSCALED_WISHART = Distribution(
    name="dscaled.wishart",
    description="A precision matrix whose standard deviations are half-t with these scales and k degrees of freedom",
    params=make_params(scale=make_array_domain(POSITIVE), k=POSITIVE),
    signature="(n),()->(n,n)",
    formulas=Formulas("scaled_wishart_logp"),
    pymc_emitter=lambda scale, k: make_call(make_runtime_name("create_scaled_wishart_variable"), scale, k),
    sampler=lambda rng, scale, k: compile_numpy_function("scaled_wishart_random")(scale, k, rng),
    typical_formula=make_numpy_caller("compute_scaled_wishart_initval"),
)

MULTIVARIATE_DISTRIBUTIONS = (DMNORM, DMNORM_VCOV, DMT, DWISH, DSCALED_WISHART, DDIRCH, DDIRCH_ROUNDED, DMULTI, DSAMPLE)
