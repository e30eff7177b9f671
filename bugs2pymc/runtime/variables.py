"""PyMC variables defined by a log density."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Formula, Size, Tensor, mask_logp
from bugs2pymc.runtime.tails import bisect_predicate, compute_discrete_log_mass, compute_log_mass


def from_density(
    name: str,
    logp: Formula,
    *params: Tensor,
    tails: Formula | None = None,
    lower: Tensor = None,
    upper: Tensor = None,
    truncated: bool = True,
    support: tuple[Tensor, Tensor] = (None, None),
    discrete: bool = False,
    signature: str | None = None,
    interval: Formula = pm.distributions.transforms.Interval,
    **kwargs: Any,
) -> Tensor:
    """Create a variable with the log density `logp(value, *params)` in [lower, upper], and zero density outside.

    If `truncated`, the density is divided by the mass between the bounds, which, unlike in pm.Truncated, stays accurate
    in the far upper tail. Otherwise the bounds censor or constrain the variable.
    """
    low, high = select_tighter_bound(pt.maximum, lower, support[0]), select_tighter_bound(pt.minimum, upper, support[1])
    log_mass_function = compute_discrete_log_mass if discrete else compute_log_mass
    inputs, _, output = (signature or ",".join(["()"] * len(params)) + "->()").partition("->")
    bounds = [-np.inf if low is None else low, np.inf if high is None else high]
    if output != "()":  # some elements may be unbounded, which the transform checks only when given both bounds
        low, high = bounds = [bound + pt.zeros_like(params[0]) for bound in bounds]

    def compute_bounded_logp(value: Tensor, a: Tensor, b: Tensor, *args: Tensor) -> Tensor:
        result = logp(value, *args)
        if lower is None and upper is None:
            return result
        is_in_bounds = (value >= a) & (value <= b)
        if truncated and tails:
            log_mass = log_mass_function(tails, None if lower is None else a, None if upper is None else b, *args)
            is_in_bounds, result = is_in_bounds & (log_mass > -np.inf), result - log_mass
        return mask_logp(is_in_bounds if output == "()" else pt.all(is_in_bounds, axis=-1), result)

    def compute_support_point(rv: Tensor, size: Tensor, a: Tensor, b: Tensor, *args: Tensor) -> Tensor:
        a, b = (pt.ceil(a), pt.floor(b)) if discrete else (a, b)
        point = pt.switch(pt.isinf(a), pt.minimum(b - 1, 0), pt.switch(pt.isinf(b), a + 1, (a + b) / 2))
        return pt.full(rv.shape, pt.floor(point) if discrete else point, dtype=rv.dtype)

    if not discrete and (low is not None or high is not None):
        bound_indices = [
            (None if low is None else 2),
            (None if high is None else 3),
        ]  # inputs 0 and 1 are the rng and the size
        kwargs["default_transform"] = interval(
            bounds_fn=lambda *args: [index and args[index] for index in bound_indices]
        )
    return pm.CustomDist(
        name,
        *(pt.cast(arg, "float64") for arg in (*bounds, *params)),
        logp=compute_bounded_logp,
        random=build_inverse_cdf_sampler(log_mass_function, tails, discrete) if tails else None,
        support_point=compute_support_point,
        signature=f"{output},{output},{inputs}".rstrip(",") + f"->{output}",
        dtype="int64" if discrete else "float64",
        **kwargs,
    )


class VectorInterval(pm.distributions.transforms.Interval):
    """Bounds on each element of a vector that has one joint density."""

    ndim_supp = 1

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return super().log_jac_det(value, *inputs).sum(axis=-1)


def select_tighter_bound(selector: Formula, bound: Tensor, support_bound: Tensor) -> Tensor:
    return support_bound if bound is None else bound if support_bound is None else selector(bound, support_bound)


def build_inverse_cdf_sampler(log_mass_function: Formula, tails: Formula, is_discrete: bool) -> Formula:
    """Return a function that draws between two bounds by inverting the cdf."""
    function_cache = {}

    def draw_values(*args: np.ndarray, rng: np.random.Generator, size: Size) -> np.ndarray:
        low, high, *params = (np.asarray(arg, dtype="float64") for arg in args)
        shape = np.broadcast_shapes(
            low.shape, *(p.shape[: low.ndim] for p in (high, *params)), () if size is None else size
        )
        params = [np.broadcast_to(p, shape + p.shape[low.ndim :]) for p in params]
        low, high = np.broadcast_to(low, shape), np.broadcast_to(high, shape)
        ranks = tuple(arg.ndim for arg in (low, high, *params))
        if ranks not in function_cache:
            symbols = [pt.tensor(shape=(None,) * rank) for rank in ranks]
            function_cache[ranks] = pm.compile(symbols, log_mass_function(tails, *symbols), on_unused_input="ignore")
        target = np.log(rng.random(shape)) + function_cache[ranks](low, high, *params)
        return bisect_predicate(lambda x: function_cache[ranks](low, x, *params) >= target, low, high, is_discrete)

    return draw_values


def create_custom_variable(
    name: str, signature: str, logp: Formula, random: Formula, support_point: Formula, *params: Tensor, **kwargs: Any
) -> Tensor:
    """Create a vector or matrix variable from `logp`, `random` and `support_point`, each a function of `params`."""
    return pm.CustomDist(
        name,
        *(pt.cast(param, "float64") for param in params),
        signature=signature,
        logp=logp,
        random=random,
        support_point=lambda rv, size, *args: pt.full(rv.shape, support_point(*args), dtype=rv.dtype),
        **kwargs,
    )
