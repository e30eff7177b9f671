"""Discrete scalar distributions, one entry each."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bugs2pymc.lazy_imports import special
from bugs2pymc.library.code import CallCode, Code, make_call, make_runtime_name
from bugs2pymc.library.continuous import mask_moment
from bugs2pymc.library.distribution import Distribution, derive_fields
from bugs2pymc.library.domains import (
    AT_LEAST_ONE_SUPPORT,
    COUNT,
    GREATER_THAN_ONE,
    INCREASING,
    INTEGER,
    NON_NEGATIVE,
    NON_NEGATIVE_SUPPORT,
    POSITIVE,
    POSITIVE_PROBABILITY,
    PROBABILITY,
    RATE_MATRIX,
    REAL,
    UNIT_INTERVAL,
    WEIGHTS,
    Domain,
    Support,
    make_array_domain,
    make_params,
)
from bugs2pymc.library.formulas import compile_numpy_function, make_dispatcher
from bugs2pymc.library.numpy_tensor import NUMPY_TENSOR
from bugs2pymc.library.traits import Formulas, PyMCForm

MAX_POISSON_MEAN = 1e18  # NumPy's Poisson generator rejects means near the int64 maximum
HYPERGEOMETRIC_SCRATCH_ELEMENTS = 100  # per row: the 97 terms of `sum_unimodal_series`, rounded up


def _draw_poisson(rng: np.random.Generator, mean: np.ndarray) -> np.ndarray:
    # Above MAX_POISSON_MEAN the standard deviation is below 1e-9 of the mean, so the mean is returned.
    return np.where(mean < MAX_POISSON_MEAN, rng.poisson(np.minimum(mean, MAX_POISSON_MEAN)), mean)


def _draw_binomial(rng: np.random.Generator, p: np.ndarray, n: np.ndarray) -> np.ndarray:
    # A vague prior can draw an `n` beyond int64. The mean then stands for the draw, as in `_draw_poisson`.
    counts = rng.binomial(np.round(np.minimum(n, MAX_POISSON_MEAN)).astype(np.int64), p)
    return np.where(n < MAX_POISSON_MEAN, counts, np.round(n * p))


def _emit_negative_binomial(p: Code, r: Code) -> CallCode | None:
    # PyMC has no density at r = 0, which zero-inflated models reach by multiplying r by an indicator.
    return make_call("pm.NegativeBinomial", p=p, n=r) if r.value else None


def build_categorical_fields(weight_function: Callable[..., np.ndarray], first_value: int = 1) -> dict[str, Any]:
    """Return the fields of a distribution on consecutive integers from `first_value`, given its weight function."""

    def draw_category(rng: np.random.Generator, *params: np.ndarray) -> np.ndarray:
        cumulative_weights = weight_function(*params).cumsum(axis=-1)
        return first_value + NUMPY_TENSOR.sum(
            cumulative_weights <= rng.random((*cumulative_weights.shape[:-1], 1)) * cumulative_weights[..., -1:],
            axis=-1,
        )

    def compute_moment(power: int, *params: np.ndarray) -> np.ndarray:
        w = weight_function(*params)
        return w @ np.arange(first_value, first_value + w.shape[-1]) ** power / w.sum(axis=-1)

    return {
        "is_discrete": True,
        "support": Support(float(first_value)),
        "sampler": draw_category,
        "typical_formula": lambda *params: first_value + weight_function(*params).argmax(axis=-1),
        "mean_formula": lambda *params: compute_moment(1, *params),
        "variance_formula": lambda *params: compute_moment(2, *params) - compute_moment(1, *params) ** 2,
    }


def _compute_hypergeometric_weights(*params: np.ndarray) -> np.ndarray:
    counts = np.arange(np.nanmax(np.minimum(params[0], params[2]), initial=0) + 1)
    return np.exp(compile_numpy_function("hypergeometric_logp")(counts, *(param[..., None] for param in params)))


def _build_geometric(first_value: int) -> Distribution:
    return Distribution(
        name=f"dgeom{first_value}",
        aliases=("dgeom",) if first_value else (),  # OpenBUGS counts trials, where R counts failures
        description=f"Geometric, counted from {first_value}",
        params=make_params(p=POSITIVE_PROBABILITY),
        formulas=Formulas("geometric_logp", tails="geometric_tails"),
        param_converter=lambda p: (p, float(first_value)),
        support=Support(float(first_value)),
        is_discrete=True,
        pymc_emitter=lambda p: (
            make_call("pm.Geometric", p=p) if first_value else make_call("pm.NegativeBinomial", p=p, n=1.0)
        ),
        sampler=lambda rng, p: first_value + np.floor(rng.standard_exponential(p.shape) / -np.log1p(-p)),
        typical_formula=lambda p: first_value + np.floor((1 - p) / p),
        mean_formula=lambda p: first_value + (1 - p) / p,
        variance_formula=lambda p: (1 - p) / p**2,
    )


def _build_ordinal(link: str, inverse_link: str, formulas: Formulas) -> Distribution:
    def compute_weights(mu: np.ndarray, cutpoints: np.ndarray) -> np.ndarray:
        categories = np.arange(1, cutpoints.shape[-1] + 2)
        return np.exp(compile_numpy_function(formulas.logp)(categories, mu[..., None], cutpoints[..., None, :]))

    return Distribution(
        name=f"dordered.{link}",
        description=f"Ordinal on 1..K+1, with P(x <= k) = {inverse_link}(cuts[k] - mu)",
        params=make_params(mu=REAL, cuts=INCREASING),
        signature="(),(k)->()",
        formulas=formulas,
        pymc_form=PyMCForm(ordinal_class="pm.OrderedLogistic" if link == "logit" else "pm.OrderedProbit"),
        **build_categorical_fields(compute_weights),
    )


DBERN = Distribution(
    name="dbern",
    description="Bernoulli",
    params=make_params(p=PROBABILITY),
    formulas=Formulas("bernoulli_logp", tails="bernoulli_tails"),
    support=UNIT_INTERVAL,
    is_discrete=True,
    pymc_emitter=lambda p: make_call("pm.Bernoulli", p=p),
    sampler=lambda rng, p: rng.random(p.shape) < p,
    typical_formula=lambda p: p >= 0.5,
    mean_formula=lambda p: p,
    variance_formula=lambda p: p * (1 - p),
    conjugate_priors={"p": "dbeta"},
    pymc_form=PyMCForm(logit_signature=("pm.Bernoulli", "logit_p"), starts_at_typical_value=True),
)
DBIN = Distribution(
    name="dbin",
    aliases=("dbinom",),
    description="Binomial",
    params=make_params(p=PROBABILITY, n=COUNT),
    formulas=Formulas("binomial_logp", tails="binomial_tails"),
    support=Support(0.0, "n"),
    is_discrete=True,
    pymc_emitter=lambda p, n: make_call("pm.Binomial", n=n, p=p),
    sampler=_draw_binomial,
    typical_formula=lambda p, n: np.minimum(np.round(n * p), np.floor(n)),
    mean_formula=np.multiply,
    variance_formula=lambda p, n: n * p * (1 - p),
    conjugate_priors={"p": "dbeta"},
    has_trial_count=True,
    is_zero_at_zero=True,
    fractional_variant="dbin.real",
    pymc_form=PyMCForm(logit_signature=("pm.Binomial", "logit_p", "n"), has_logcdf=True, starts_at_typical_value=True),
)
DPOIS = Distribution(
    name="dpois",
    description="Poisson",
    params=make_params(mean=NON_NEGATIVE),
    formulas=Formulas("poisson_logp", tails="poisson_tails"),
    support=NON_NEGATIVE_SUPPORT,
    is_discrete=True,
    pymc_emitter=lambda mean: make_call("pm.Poisson", mu=mean),
    sampler=_draw_poisson,
    typical_formula=np.floor,
    mean_formula=lambda mean: mean,
    variance_formula=lambda mean: mean,
    conjugate_priors={"mean": "dgamma"},
    gamma_statistics=lambda call, x, mean: (x, 1),
    is_zero_at_zero=True,
    fractional_variant="dpois.real",
    pymc_form=PyMCForm(has_logcdf=True),
)
DNEGBIN = Distribution(
    name="dnegbin",
    aliases=("dnbinom",),
    description="Negative binomial: failures before success number r",
    params=make_params(p=POSITIVE_PROBABILITY, r=NON_NEGATIVE),
    formulas=Formulas("negative_binomial_logp", tails="negative_binomial_tails"),
    support=NON_NEGATIVE_SUPPORT,
    is_discrete=True,
    pymc_emitter=_emit_negative_binomial,
    sampler=lambda rng, p, r: _draw_poisson(rng, rng.standard_gamma(r) * (1 - p) / p),
    typical_formula=lambda p, r: np.floor(r * (1 - p) / p),
    mean_formula=lambda p, r: r * (1 - p) / p,
    variance_formula=lambda p, r: r * (1 - p) / p**2,
)
DCAT = Distribution(
    name="dcat",
    description="Categorical on 1..K, with probabilities weights / sum(weights)",
    params=make_params(weights=WEIGHTS),
    signature="(k)->()",
    formulas=Formulas("categorical_logp", tails="categorical_tails", limits="categorical_limits"),
    pymc_emitter=lambda weights: make_call(
        "pm.Categorical", p=make_call(make_runtime_name("pad_probabilities"), weights)
    ),
    **build_categorical_fields(lambda weights: weights),
    is_categorical=True,
    conjugate_priors={"weights": "ddirch"},
    pymc_form=PyMCForm(starts_at_typical_value=True),
)

DBETABIN = Distribution(
    name="dbetabin",
    aliases=("dbetabinom",),
    description="Binomial whose probability is dbeta(a, b)",
    params=make_params(a=POSITIVE, b=POSITIVE, n=COUNT),
    formulas=Formulas("beta_binomial_logp", tails="beta_binomial_tails"),
    support=Support(0.0, "n"),
    is_discrete=True,
    pymc_emitter=lambda a, b, n: make_call("pm.BetaBinomial", alpha=a, beta=b, n=n),
    sampler=lambda rng, a, b, n: _draw_binomial(rng, rng.beta(a, b), n),
    typical_formula=lambda a, b, n: np.round(n * a / (a + b)),
    mean_formula=lambda a, b, n: n * a / (a + b),
    variance_formula=lambda a, b, n: n * a * b * (a + b + n) / ((a + b) ** 2 * (a + b + 1)),
)
DHYPER = Distribution(
    name="dhyper",
    dialect="jags",
    description="Hypergeometric: of m drawn from groups of n1 and n2, with odds ratio psi, how many are of the first",
    params=make_params(n1=COUNT, n2=COUNT, m=COUNT, psi=POSITIVE),
    constraints=(Domain("m must be at most n1 + n2", lambda n1, n2, m, psi: m <= n1 + n2),),
    formulas=Formulas("hypergeometric_logp", tails="hypergeometric_tails", limits="hypergeometric_limits"),
    scratch_size=lambda row_count, _: HYPERGEOMETRIC_SCRATCH_ELEMENTS * row_count,
    pymc_emitter=lambda n1, n2, m, psi: (
        make_call("pm.HyperGeometric", N=n1 + n2, k=n1, n=m) if psi.value == 1 else None
    ),
    **build_categorical_fields(_compute_hypergeometric_weights, first_value=0),
)
DHYPER_WINBUGS = Distribution(
    name="dhyper",
    dialect="winbugs",
    description="Hypergeometric: of m drawn from N, with odds ratio psi, how many are of a group of n",
    params=make_params(n=COUNT, m=COUNT, N=COUNT, psi=POSITIVE),
    constraints=(Domain("n and m must be at most N", lambda n, m, total, psi: np.maximum(n, m) <= total),),
    support=NON_NEGATIVE_SUPPORT,
    scratch_size=DHYPER.scratch_size,
    **derive_fields(DHYPER, lambda n, m, total, psi: (n, total - n, m, psi)),
)
DZIPF = Distribution(
    name="dzipf",
    description="Zipf: in proportion to x^-alpha",
    params=make_params(alpha=GREATER_THAN_ONE),
    formulas=Formulas("zipf_logp", tails="zipf_tails"),
    support=AT_LEAST_ONE_SUPPORT,
    is_discrete=True,
    sampler=lambda rng, alpha: rng.zipf(alpha),
    typical_formula=np.ones_like,
    mean_formula=lambda alpha: mask_moment(alpha > 2, special.zeta(alpha - 1) / special.zeta(alpha)),
    variance_formula=lambda alpha: mask_moment(
        alpha > 3, special.zeta(alpha - 2) / special.zeta(alpha) - (special.zeta(alpha - 1) / special.zeta(alpha)) ** 2
    ),
)
DMSTATE = Distribution(
    name="dmstate",
    description="A Markov process's state: row `state` of mexp(time * Q)",
    params=make_params(state=COUNT, time=NON_NEGATIVE, Q=RATE_MATRIX),
    constraints=(Domain("state must be a row of Q", lambda state, time, q: (state >= 1) & (state <= q.shape[-1])),),
    signature="(),(),(k,k)->()",
    support=AT_LEAST_ONE_SUPPORT,
    **derive_fields(DCAT, lambda *args: (make_dispatcher("compute_transition_row")(*args),)),
)
DPICK = Distribution(
    name="dpick",
    description="a with probability p, else b",
    params=make_params(p=PROBABILITY, a=INTEGER, b=INTEGER),
    formulas=Formulas("pick_logp", tails="pick_tails", limits="pick_limits"),
    is_discrete=True,
    sampler=lambda rng, p, a, b: np.where(rng.random(p.shape) < p, a, b),
    typical_formula=lambda p, a, b: np.where(p >= 0.5, a, b),
    mean_formula=lambda p, a, b: p * a + (1 - p) * b,
    variance_formula=lambda p, a, b: p * (1 - p) * (a - b) ** 2,
    has_integer_values=False,
)
DPOIS_CONV = Distribution(
    name="dpois.conv",
    description="Poisson with mean sum(mu)",
    params=make_params(mu=make_array_domain(NON_NEGATIVE)),
    signature="(n)->()",
    support=NON_NEGATIVE_SUPPORT,
    **derive_fields(DPOIS, lambda mu: (make_dispatcher("sum_poisson_rates")(mu),)),
)

# WinBUGS accepts fractional observed counts, which PyMC would truncate to integers.
_FRACTIONAL_FIELDS: dict[str, Any] = {
    "aliases": (),
    "is_internal": True,
    "is_discrete": False,
    "pymc_emitter": lambda *_: None,
    "is_fractional": True,
    "conjugate_priors": {},
    "has_trial_count": False,
    "is_zero_at_zero": False,
    "fractional_variant": None,
    "pymc_form": PyMCForm(),
}
DPOIS_REAL = replace(DPOIS, name="dpois.real", **_FRACTIONAL_FIELDS)
DBIN_REAL = replace(DBIN, name="dbin.real", params=make_params(p=PROBABILITY, n=NON_NEGATIVE), **_FRACTIONAL_FIELDS)

DISCRETE_DISTRIBUTIONS = (
    *(
        DBERN,
        DBIN,
        DPOIS,
        DNEGBIN,
        DCAT,
        DBETABIN,
        DHYPER,
        DHYPER_WINBUGS,
        _build_geometric(0),
        _build_geometric(1),
        DZIPF,
    ),
    *(
        _build_ordinal(
            "logit",
            "ilogit",
            Formulas("ordered_logit_logp", tails="ordered_logit_tails", limits="ordered_logit_limits"),
        ),
        _build_ordinal(
            "probit",
            "phi",
            Formulas("ordered_probit_logp", tails="ordered_probit_tails", limits="ordered_probit_limits"),
        ),
        DMSTATE,
        DPICK,
        DPOIS_CONV,
        DPOIS_REAL,
        DBIN_REAL,
    ),
)
