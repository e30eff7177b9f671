"""Dequantized counts, and smooth surrogates of their densities.

A model that uses these has two readings. In the exact one, which is PyTensor's, each count is rounded. In the surrogate
one it is a real number. A surrogate only guides NUTS, so its accuracy affects the speed and never the result.
"""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor, cast_to_float64
from bugs2pymc.runtime.discrete import binomial_logp, negative_binomial_logp, poisson_logp


class SelectExact(pytensor.scalar.BinaryScalarOp):
    name = "select_exact"

    def impl(self, exact: float, surrogate: float) -> float:
        return exact


class Dequantize(pytensor.scalar.UnaryScalarOp):
    name = "dequantize"

    def impl(self, x: float) -> float:
        return np.floor(x + 0.5)


@cast_to_float64
def select_exact(exact: Tensor, surrogate: Tensor) -> Any:
    """Return `exact`, or `surrogate` in the surrogate reading."""
    return pt.elemwise.Elemwise(SelectExact())(exact, surrogate)


@cast_to_float64
def dequantize(x: Tensor) -> Any:
    """Return the nearest integer, or `x` in the surrogate reading. Nothing else in the model may read `x`."""
    return pt.elemwise.Elemwise(Dequantize())(x)


def keep_positive(count: Tensor) -> Tensor:
    """Return `count`. The surrogate is positive, and within 0.005 of `count` from 1 on."""
    return select_exact(count, pt.softplus(4 * count) / 4)


def extended_log_factorial(x: Tensor) -> Tensor:
    """Return log(x!), continued below -1/2 by its quadratic Taylor polynomial so that it has no poles."""
    deficit = pt.minimum(x + 0.5, 0)
    return pt.gammaln(pt.maximum(x, -0.5) + 1) + deficit * (np.pi**2 / 4 * deficit - np.euler_gamma - np.log(4))


def log_zero_cell_excess(mean: Tensor) -> Tensor:
    """Return about the log of the mass of mean**x / x! for |x| < 1/2, which grows without bound as `mean` falls."""
    slope = pt.maximum(-pt.log(mean) - np.euler_gamma, 1e-4)
    return slope / 2 + pt.log(-pt.expm1(-slope) / slope)


@cast_to_float64
def relaxed_poisson_logp(x: Tensor, mean: Tensor) -> Tensor:
    floored_mean = pt.maximum(mean, 1e-8)
    surrogate = x * pt.log(floored_mean) - mean - pt.gammaln(x + 1) - log_zero_cell_excess(floored_mean)
    return select_exact(poisson_logp(x, mean), surrogate)


@cast_to_float64
def relaxed_binomial_logp(x: Tensor, p: Tensor, n: Tensor) -> Tensor:
    success, failure = pt.maximum(p, 1e-8), pt.maximum(1 - p, 1e-8)
    surrogate = (
        extended_log_factorial(n)
        - pt.gammaln(x + 1)
        - extended_log_factorial(n - x)
        + x * pt.log(success)
        + pt.maximum(n - x, -0.5) * pt.log(failure)
        - log_zero_cell_excess(pt.maximum(n, 1) * pt.minimum(success, failure))
    )
    return select_exact(binomial_logp(x, p, n), surrogate)


@cast_to_float64
def relaxed_negative_binomial_logp(x: Tensor, p: Tensor, r: Tensor) -> Tensor:
    failure, size = pt.maximum(1 - p, 1e-8), pt.maximum(r, 1e-8)
    surrogate = (
        extended_log_factorial(x + size - 1)
        - extended_log_factorial(size - 1)
        - pt.gammaln(x + 1)
        + size * pt.log(p)
        + x * pt.log(failure)
        - log_zero_cell_excess(size * failure)
    )
    return select_exact(negative_binomial_logp(x, p, r), surrogate)


def relaxed_round(x: Tensor) -> Tensor:
    return select_exact(pt.floor(x + 0.5), x)
