"""A NumPy implementation of the `pytensor.tensor` subset that the runtime library uses, so formulas serve both."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from bugs2pymc.lazy_imports import special

MAX_SHORT_AXIS_LENGTH = 8  # heuristic: up to this length, the faster reduction outweighs the transposed copy


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of each matrix, or NaN where it does not exist, as PyTensor does."""
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        factor = np.zeros_like(matrix)
        for j in range(matrix.shape[-1]):
            column = matrix[..., j:, j] - np.matvec(factor[..., j:, :j], factor[..., j, :j])
            factor[..., j:, j] = column / np.sqrt(column[..., :1])
        return np.where(np.isnan(factor).any(axis=(-2, -1), keepdims=True), np.nan, factor)


def _solve_triangular(factor: np.ndarray, b: np.ndarray, *, lower: bool, b_ndim: int) -> np.ndarray:
    """Solve by substitution, vectorized over the batch; SciPy would loop over it."""
    if b_ndim == 1:
        return _solve_triangular(factor, b[..., None], lower=lower, b_ndim=2)[..., 0]
    if not lower:
        return _solve_triangular(factor[..., ::-1, ::-1], b[..., ::-1, :], lower=True, b_ndim=2)[..., ::-1, :]
    if factor.ndim == b.ndim > 2 and factor.shape[-3] == b.shape[-1] == 1 < b.shape[-3]:
        # Vectors that share a factor are solved as the columns of one matrix.
        return _solve_triangular(factor, b.swapaxes(-3, -1), lower=True, b_ndim=2).swapaxes(-3, -1)
    x = np.empty(np.broadcast_shapes(factor.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    for j in range(b.shape[-2]):
        x[..., j, :] = (b[..., j, :] - np.vecmat(factor[..., j, :j], x[..., :j, :])) / factor[..., j, j, None]
    return x


def _eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_finite = np.isfinite(matrix).all(axis=(-2, -1), keepdims=True)
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(is_finite, matrix, 0))
    return np.where(is_finite[..., 0], eigenvalues, np.nan), np.where(is_finite, eigenvectors, np.nan)


def _wrap_reduction(reduction: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Wrap `reduction` to move a short last axis to the front, where NumPy reduces it ten times faster."""

    def reduce_axis(x: np.ndarray, axis: Any = None, **keywords: Any) -> np.ndarray:
        if axis == -1 and not keywords and x.shape[-1] <= MAX_SHORT_AXIS_LENGTH:
            return reduction(np.ascontiguousarray(np.moveaxis(x, -1, 0)), axis=0)
        return reduction(x, axis=axis, **keywords)

    return reduce_axis


def _log1mexp(x: np.ndarray) -> np.ndarray:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _logsumexp(x: np.ndarray, axis: int) -> np.ndarray:
    maximum = np.max(x, axis=axis, keepdims=True, initial=-np.inf)
    maximum = np.where(np.isfinite(maximum), maximum, 0)
    return np.log(np.exp(x - maximum).sum(axis=axis)) + maximum.squeeze(axis)


class _NumpyTensor(SimpleNamespace):
    """A namespace whose missing attributes resolve to NumPy, then to `scipy.special`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np if hasattr(np, name) else special, name)


NUMPY_TENSOR = _NumpyTensor(
    cast=lambda x, dtype: np.asarray(x).astype(dtype, copy=False),
    switch=np.where,
    eq=np.equal,
    neq=np.not_equal,
    lt=np.less,
    le=np.less_equal,
    gt=np.greater,
    ge=np.greater_equal,
    sigmoid=special.expit,
    softplus=lambda x: np.logaddexp(0, x),
    log1mexp=_log1mexp,
    logsumexp=_wrap_reduction(_logsumexp),
    sum=_wrap_reduction(np.sum),
    all=_wrap_reduction(np.all),
    linalg=SimpleNamespace(cholesky=_cholesky, solve_triangular=_solve_triangular, eigh=_eigh),
)
