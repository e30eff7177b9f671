"""BUGS functions that PyTensor lacks or defines differently."""

import numpy as np
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor, cast_to_float64, get_element


def multiply_or_zero(a: Tensor, b: Tensor) -> Tensor:
    """Return a * b, or 0 if either factor is 0, as in 0 * log(0)."""
    product = a * b
    return pt.switch(pt.isnan(product) & (pt.eq(a, 0) | pt.eq(b, 0)), 0.0, product)


@cast_to_float64
def normal_cdf(x: Tensor) -> Tensor:
    return pt.erfc(-x / np.sqrt(2)) / 2


@cast_to_float64
def normal_icdf(p: Tensor) -> Tensor:
    return -np.sqrt(2) * pt.erfcinv(2 * p)


@cast_to_float64
def round_to_decimals(x: Tensor, decimals: Tensor) -> Tensor:
    """Round `x` to `decimals` decimal places, with ties to even."""
    scale = 10 ** pt.abs(decimals)
    return pt.switch(decimals >= 0, pt.round(x * scale) / scale, pt.round(x / scale) * scale)


@cast_to_float64
def find_interval(x: Tensor, cutpoints: Tensor) -> Tensor:
    """Return the number of `cutpoints` below `x`."""
    return pt.sum(cutpoints < x[..., None], axis=-1).astype("float64")


@cast_to_float64
def sample_sd(x: Tensor) -> Tensor:
    deviations = x - pt.mean(x, axis=-1, keepdims=True)
    return pt.sqrt(pt.sum(deviations**2, axis=-1) / (x.shape[-1] - 1))


def compute_order(x: Tensor) -> Tensor:
    """Return the one-based indices that sort `x` stably."""
    return pt.argsort(x, axis=-1, stable=True).astype("float64") + 1


def compute_ranks(x: Tensor) -> Tensor:
    return compute_order(compute_order(x))


@cast_to_float64
def compute_element_rank(x: Tensor, index: Tensor) -> Tensor:
    return pt.sum(x <= get_element(x, index)[..., None], axis=-1).astype("float64")


@cast_to_float64
def get_order_statistic(x: Tensor, index: Tensor) -> Tensor:
    element = get_element(pt.sort(x, axis=-1), index)
    return pt.switch((index >= 1) & (index <= x.shape[-1]), element, np.nan)


@cast_to_float64
def interpolate_linear(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Interpolate (xs, ys) linearly at `x`, with constant extrapolation. Return NaN unless `xs` is monotonic."""
    gaps, direction = xs[..., 1:] - xs[..., :-1], pt.sign(xs[..., -1] - xs[..., 0])[..., None]
    if xs.ndim == ys.ndim == 1:
        left_index = pt.clip(pt.searchsorted(direction * xs, direction[0] * x) - 1, 0, xs.shape[0] - 2)
        value = ys[left_index] + pt.clip((x - xs[left_index]) / gaps[left_index], 0, 1) * (
            ys[left_index + 1] - ys[left_index]
        )
    else:
        segment_fractions = pt.clip((x[..., None] - xs[..., :-1]) / gaps, 0, 1)
        value = ys[..., 0] + pt.sum(segment_fractions * (ys[..., 1:] - ys[..., :-1]), axis=-1)
    return pt.switch(pt.all(direction * gaps >= 0, axis=-1), value, np.nan)


@cast_to_float64
def join_vectors(*vectors: Tensor) -> Tensor:
    """Concatenate `vectors` along the last axis; the other axes broadcast."""
    batch_zeros = sum(pt.zeros_like(vector[..., 0])[..., None] for vector in vectors)
    return pt.concatenate([vector + batch_zeros for vector in vectors], axis=-1)


def get_diagonal(matrix: Tensor) -> Tensor:
    return pt.diagonal(matrix, axis1=-2, axis2=-1)


@cast_to_float64
def log_determinant(matrix: Tensor) -> Tensor:
    """Return the log determinant of a symmetric positive definite `matrix`; NaN for any other."""
    return 2 * pt.sum(pt.log(get_diagonal(pt.linalg.cholesky(matrix))), axis=-1)


@cast_to_float64
def invert_spd_matrix(matrix: Tensor) -> Tensor:
    """Return the inverse of a symmetric positive definite `matrix`; NaN for any other."""
    inverse_factor = pt.linalg.solve_triangular(
        pt.linalg.cholesky(matrix), pt.eye(matrix.shape[-1]), lower=True, b_ndim=2
    )
    return inverse_factor.mT @ inverse_factor


@cast_to_float64
def get_inverse_element(matrix: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Return one element (one-based) of the inverse of `matrix`; NaN if it is out of range."""
    element = get_element(get_element(invert_spd_matrix(matrix), column[..., None]), row)
    is_in_range = (pt.minimum(row, column) >= 1) & (pt.maximum(row, column) <= matrix.shape[-1])
    return pt.switch(is_in_range, element, np.nan)


@cast_to_float64
def matrix_exp(matrix: Tensor) -> Tensor:
    """Return the matrix exponential, by scaling and squaring with a Taylor series of order 11."""
    max_squaring_count = 24  # heuristic: covers norms up to 2**22; each squaring enlarges the graph
    norm = pt.max(pt.sum(pt.abs(matrix), axis=-1, keepdims=True), axis=-2, keepdims=True)
    squaring_count = pt.clip(pt.ceil(pt.log2(norm)) + 2, 0, max_squaring_count)
    scaled_matrix, identity = matrix / 2**squaring_count, pt.eye(matrix.shape[-1])
    result = identity + scaled_matrix / 11
    for order in range(10, 0, -1):
        result = identity + scaled_matrix @ result / order
    for step in range(max_squaring_count):
        result = pt.switch(squaring_count > step, result @ result, result)
    return result
