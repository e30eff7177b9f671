"""Entries with distribution syntax that are flat priors, likelihood terms or observed functions."""

import numpy as np

from bugs2pymc.library.code import make_call
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.domains import ANY_NUMBER, INCREASING, INTEGER, NON_NEGATIVE_SUPPORT, REAL, make_params
from bugs2pymc.library.formulas import compile_numpy_function, make_numpy_caller
from bugs2pymc.library.traits import Formulas, ObservableFunction

DFLAT = Distribution(
    name="dflat",
    description="Improper: constant on the real line",
    params=(),
    formulas=Formulas("flat_logp"),
    is_proper=False,
    pymc_emitter=lambda: make_call("pm.Flat"),
    truncated_emitter=lambda lower, upper: make_call("pm.HalfFlat") if upper is None and lower.value == 0 else None,
    sampler=lambda rng: np.nan,
    typical_formula=lambda: 0.0,
    is_flat=True,
)
DFLAT_INTEGER = Distribution(
    name="dflat.whole",
    description="Improper: 1 at each integer",
    params=(),
    formulas=Formulas("flat_logp"),
    is_discrete=True,
    is_proper=False,
    is_internal=True,
    sampler=lambda rng: np.nan,
    typical_formula=lambda: 0.0,
    is_flat=True,
)
DLOGLIK = Distribution(
    name="dloglik",
    description="Adds loglik to the log density, whatever the node's value",
    params=make_params(loglik=ANY_NUMBER),
    formulas=Formulas("loglik_logp"),
    is_proper=False,
    sampler=lambda rng, loglik: np.zeros_like(loglik),
    typical_formula=np.zeros_like,
    is_potential=True,
)
DINTERVAL = Distribution(
    name="dinterval",
    description="Censoring: the node is the number of cut points below x",
    params=make_params(x=ANY_NUMBER, cuts=INCREASING),
    signature="(),(n)->()",
    formulas=Formulas("interval_logp", limits="interval_limits"),
    support=NON_NEGATIVE_SUPPORT,
    is_discrete=True,
    sampler=lambda rng, x, cuts: compile_numpy_function("find_interval")(x, cuts),
    typical_formula=make_numpy_caller("find_interval"),
    observable_function=ObservableFunction.INTERVAL,
)
DROUND = Distribution(
    name="dround",
    description="Rounding: the node is x rounded to that many decimal places",
    params=make_params(x=REAL, places=INTEGER),
    formulas=Formulas("rounded_logp"),
    sampler=lambda rng, x, places: compile_numpy_function("round_to_decimals")(x, places),
    typical_formula=make_numpy_caller("round_to_decimals"),
    observable_function=ObservableFunction.ROUND,
)
DSUM = Distribution(
    name="dsum",
    description="The node is the sum of any number of terms; `~ sum(v)` adds all the elements of v",
    params=make_params(terms=REAL),
    formulas=Formulas("total_logp"),
    sampler=lambda rng, total: total,
    typical_formula=lambda total: total,
    observable_function=ObservableFunction.SUM,
)

SPECIAL_DISTRIBUTIONS = (DFLAT, DFLAT_INTEGER, DLOGLIK, DINTERVAL, DROUND, DSUM)
