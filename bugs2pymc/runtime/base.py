"""Types and helpers shared by all formulas."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

type Tensor = Any  # a PyTensor variable, or a NumPy array
type TensorPair = tuple[Tensor, Tensor]
type Formula = Callable[..., Any]
type Size = tuple[int, ...] | None


def cast_to_float64(formula: Formula) -> Formula:
    """Cast the arguments of `formula` to float64; PyTensor would evaluate Python numbers in int8 or float32."""
    return lambda *args: formula(*(pt.cast(arg, "float64") for arg in args))


def mask_logp(condition: Tensor, logp: Tensor) -> Tensor:
    return pt.switch(condition, logp, -np.inf)


def xlogy(x: Tensor, y: Tensor) -> Tensor:
    """Return x log(y), or 0 where x is 0."""
    return pt.switch(pt.eq(x, 0) & pt.eq(y, 0), 0.0, x * pt.log(y))


def xlog1my(x: Tensor, y: Tensor) -> Tensor:
    """Return x log(1 - y), or 0 where x is 0."""
    return pt.switch(pt.eq(x, 0) & pt.eq(y, 1), 0.0, x * pt.log1p(-y))


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b)


def log_choose(n: Tensor, k: Tensor) -> Tensor:
    return pt.gammaln(n + 1) - pt.gammaln(k + 1) - pt.gammaln(n - k + 1)


def get_element(vectors: Tensor, index: Tensor) -> Tensor:
    """Return element `index` (one-based) of each vector, or 0 if out of range. The leading axes broadcast."""
    indices = pt.arange(1, vectors.shape[-1] + 1)
    return pt.sum(pt.switch(pt.eq(indices, index[..., None]), vectors, 0.0), axis=-1)


@cast_to_float64
def to_vector(x: Tensor) -> Tensor:
    return x[..., None]
