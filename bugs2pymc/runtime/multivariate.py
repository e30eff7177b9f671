"""Densities and draws of vector and matrix distributions, with their BUGS parameters."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Size, Tensor, cast_to_float64, mask_logp, xlogy
from bugs2pymc.runtime.discrete import normalize_weights
from bugs2pymc.runtime.functions import compute_ranks, get_diagonal, invert_spd_matrix, log_determinant
from bugs2pymc.runtime.tails import search_grid
from bugs2pymc.runtime.variables import create_custom_variable


def mask_nan_logp(logp: Tensor) -> Tensor:
    """Replace NaN, which the Cholesky factor of an indefinite matrix produces, by -inf."""
    return mask_logp(~pt.isnan(logp), logp)


def quadratic_form(vector: Tensor, matrix: Tensor) -> Tensor:
    return pt.sum(vector * pt.matvec(matrix, vector), axis=-1)


@cast_to_float64
def mv_normal_logp(x: Tensor, mu: Tensor, precision: Tensor) -> Tensor:
    constant = log_determinant(precision) - precision.shape[-1] * np.log(2 * np.pi)
    return mask_nan_logp(0.5 * (constant - quadratic_form(x - mu, precision)))


@cast_to_float64
def mv_normal_cov_logp(x: Tensor, mu: Tensor, covariance: Tensor) -> Tensor:
    factor = pt.linalg.cholesky(covariance)
    z = pt.linalg.solve_triangular(factor, x - mu, lower=True, b_ndim=1)
    return mask_nan_logp(-pt.sum(0.5 * (z**2 + np.log(2 * np.pi)) + pt.log(get_diagonal(factor)), axis=-1))


@cast_to_float64
def mv_student_logp(x: Tensor, mu: Tensor, precision: Tensor, k: Tensor) -> Tensor:
    p = precision.shape[-1]
    constant = pt.gammaln((k + p) / 2) - pt.gammaln(k / 2) + 0.5 * (log_determinant(precision) - p * pt.log(k * np.pi))
    return mask_logp(k >= 2, mask_nan_logp(constant - (k + p) / 2 * pt.log1p(quadratic_form(x - mu, precision) / k)))


def restrict_degrees_of_freedom(k: Tensor) -> Tensor:
    """Replace k < 2, for which BUGS gives dmt zero density, by a value that PyMC rejects too."""
    return pt.switch(k >= 2, k, -1.0)


@cast_to_float64
def dirichlet_logp(x: Tensor, alpha: Tensor) -> Tensor:
    """Return the log density of the elements with alpha > 0. The other elements of `x` must be 0."""
    sum_tolerance = 1e-5  # heuristic: accepts proportions that were rounded in a data file
    is_free = alpha > 0
    terms = pt.switch(is_free, xlogy(alpha - 1, x) - pt.gammaln(alpha), 0.0)
    is_in_support = pt.all(pt.switch(is_free, x >= 0, pt.eq(x, 0) & pt.eq(alpha, 0)), axis=-1) & (
        pt.abs(pt.sum(x, axis=-1) - 1) < sum_tolerance
    )
    return mask_logp(is_in_support, pt.sum(terms, axis=-1) + pt.gammaln(pt.sum(alpha, axis=-1)))


@cast_to_float64
def rounded_dirichlet_logp(x: Tensor, alpha: Tensor) -> Tensor:
    """Evaluate the Dirichlet formula at proportions `x` that sum only approximately to 1."""
    total = pt.sum(x, axis=-1)
    power = pt.sum(pt.switch(alpha > 0, alpha - 1, 0.0), axis=-1)
    return dirichlet_logp(x / total[..., None], alpha) + power * pt.log(total)


@cast_to_float64
def compute_multinomial_probabilities(weights: Tensor, n: Tensor) -> Tensor:
    """Normalize `weights`, which may all be zero if there are no trials."""
    is_empty = pt.eq(n, 0) & pt.all(pt.eq(weights, 0), axis=-1)
    return normalize_weights(weights + pt.switch(is_empty, 1.0, 0.0)[..., None])


@cast_to_float64
def multinomial_logp(x: Tensor, weights: Tensor, n: Tensor) -> Tensor:
    p = compute_multinomial_probabilities(weights, n)
    logp = pt.gammaln(n + 1) + pt.sum(xlogy(x, p) - pt.gammaln(x + 1), axis=-1)
    return mask_logp(pt.all((x >= 0) & (p >= 0), axis=-1) & pt.eq(pt.sum(x, axis=-1), n), logp)


def log_multigamma(a: Tensor, p: Tensor) -> Tensor:
    return p * (p - 1) / 4 * np.log(np.pi) + pt.sum(pt.gammaln(a[..., None] - pt.arange(p) / 2), axis=-1)


@cast_to_float64
def wishart_logp(x: Tensor, rate: Tensor, k: Tensor) -> Tensor:
    p = rate.shape[-1]
    kernel = (k - p - 1) * log_determinant(x) - pt.sum(rate * x, axis=(-2, -1))
    logp = 0.5 * (kernel + k * (log_determinant(rate) - p * np.log(2))) - log_multigamma(k / 2, p)
    return mask_logp((k >= p) & ~pt.isnan(logp), logp)


def wishart_random(rate: np.ndarray, k: np.ndarray, rng: np.random.Generator, size: Size = None) -> np.ndarray:
    """Draw by the Bartlett decomposition."""
    p = rate.shape[-1]
    batch_shape = np.broadcast_shapes(rate.shape[:-2], np.shape(k), () if size is None else size)
    diagonal = np.sqrt(rng.chisquare(np.expand_dims(k, -1) - np.arange(p), size=(*batch_shape, p)))
    bartlett = np.tril(rng.standard_normal((*batch_shape, p, p)), -1) + diagonal[..., None] * np.eye(p)
    factor = np.linalg.solve(np.linalg.cholesky(rate).mT, bartlett)
    return factor @ factor.mT


class CholeskyTransform(pm.distributions.transforms.Transform):
    """The lower triangle of the Cholesky factor, with the log of its diagonal."""

    name = "cholesky"
    ndim_supp = 2

    def compute_layout(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the matrix dimension, and the row and column indices of the lower triangle."""
        p = inputs[2].shape[-1]
        flat_index = pt.arange(p * (p + 1) // 2)
        row = pt.floor((pt.sqrt(8.0 * flat_index + 1.5) - 1) / 2).astype("int64")
        return p, row, flat_index - row * (row + 1) // 2

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        _, row, column = self.compute_layout(inputs)
        packed_factor = pt.linalg.cholesky(value)[..., row, column]
        return pt.switch(pt.eq(row, column), pt.log(packed_factor), packed_factor)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        row = pt.arange(inputs[2].shape[-1])[:, None]
        square_matrix = value[..., row * (row + 1) // 2 + pt.minimum(row.T, row)]
        factor = pt.switch(pt.eq(row, row.T), pt.exp(square_matrix), square_matrix * (row > row.T))
        return factor @ factor.mT

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        p, row, column = self.compute_layout(inputs)
        return p * np.log(2) + pt.sum(value * pt.eq(row, column) * (p + 1 - row), axis=-1)


def create_wishart_variable(name: str, rate: Tensor, k: Tensor, **kwargs: Any) -> Tensor:
    """Create a BUGS Wishart variable with mean k inverse(rate). pm.Wishart would truncate k to an integer."""

    def compute_mean(rate: Tensor, k: Tensor) -> Tensor:
        return k[..., None, None] * invert_spd_matrix(rate)

    formulas = wishart_logp, wishart_random, compute_mean
    return create_custom_variable(
        name, "(p,p),()->(p,p)", *formulas, rate, k, default_transform=CholeskyTransform(), **kwargs
    )


@cast_to_float64
def scaled_wishart_logp(x: Tensor, scale: Tensor, k: Tensor) -> Tensor:
    p, df = scale.shape[-1], k[..., None]
    diagonal_terms = (
        pt.gammaln((df + p) / 2)
        - pt.log(scale * np.sqrt(np.pi))
        - (df + p) / 2 * pt.log(df * get_diagonal(x) + scale**-2)
    )
    constant = p * (k + p - 1) / 2 * pt.log(k) - log_multigamma((k + p - 1) / 2, p)
    return mask_nan_logp((k - 2) / 2 * log_determinant(x) + pt.sum(diagonal_terms, axis=-1) + constant)


def scaled_wishart_random(scale: np.ndarray, k: np.ndarray, rng: np.random.Generator, size: Size = None) -> np.ndarray:
    p = scale.shape[-1]
    batch_shape = np.broadcast_shapes(scale.shape[:-1], np.shape(k), () if size is None else size)
    rates = np.expand_dims(k, -1) * rng.chisquare(1, size=(*batch_shape, p)) * scale**2
    return wishart_random(rates[..., None] * np.eye(p), k + p - 1, rng)


def compute_scaled_wishart_initval(scale: Tensor, k: Tensor) -> Tensor:
    return pt.eye(scale.shape[-1]) / scale[..., None] ** 2


def create_scaled_wishart_variable(name: str, scale: Tensor, k: Tensor, **kwargs: Any) -> Tensor:
    """Create a precision matrix whose standard deviations are half-t with `scale` and `k` degrees of freedom."""
    formulas = scaled_wishart_logp, scaled_wishart_random, compute_scaled_wishart_initval
    return create_custom_variable(
        name, "(p),()->(p,p)", *formulas, scale, k, default_transform=CholeskyTransform(), **kwargs
    )


@cast_to_float64
def subset_logp(x: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """Return the log mass of independent indicators with odds proportional to `weights`, conditional on their sum `k`.

    The odds are tilted so that the expected sum is `k`; a Fourier sum then gives its probability without cancellation.
    """
    n, log_weights = weights.shape[-1], pt.log(weights)
    log_odds = log_weights - pt.mean(log_weights, axis=-1, keepdims=True)

    def compute_expected_total(tilts: Tensor) -> Tensor:
        return pt.sum(pt.sigmoid(log_odds[..., None, :] + tilts[..., None]), axis=-1)

    log_odds = log_odds + search_grid(pt.clip(k, 0.5, n - 0.5), compute_expected_total, -200.0, 400.0, 3)[..., None]
    p, angle = pt.sigmoid(log_odds)[..., None, :], 2 * np.pi * pt.arange(2 * n + 1) / (2 * n + 1)
    real_part, imaginary_part = 1 - p + p * pt.cos(angle)[:, None], p * pt.sin(angle)[:, None]
    modulus = pt.exp(pt.sum(pt.log(real_part**2 + imaginary_part**2), axis=-1) / 2)
    phase = pt.sum(pt.arctan2(imaginary_part, real_part), axis=-1) - k[..., None] * angle
    logp = pt.sum(x * log_odds - pt.softplus(log_odds), axis=-1) - pt.log(pt.mean(modulus * pt.cos(phase), axis=-1))
    return mask_logp(pt.all((x >= 0) & (x <= 1) & (weights > 0), axis=-1) & pt.eq(pt.sum(x, axis=-1), k), logp)


def subset_random(weights: np.ndarray, k: np.ndarray, rng: np.random.Generator, size: Size = None) -> np.ndarray:
    n = weights.shape[-1]
    batch_shape = np.broadcast_shapes(weights.shape[:-1], np.shape(k), () if size is None else size)
    log_weights, remaining_count = np.log(weights), np.broadcast_to(k, batch_shape).astype("int64")[..., None]
    # log_totals[i][..., j + 1] is the log total weight of all subsets of size j of the elements from i onwards.
    log_totals = [np.full((*batch_shape, remaining_count.max(initial=0) + 2), -np.inf)]
    log_totals[0][..., 1] = 0
    for i in reversed(range(n)):
        log_included = np.roll(log_totals[0], 1, axis=-1) + log_weights[..., i, None]
        log_included[..., 0] = -np.inf
        log_totals.insert(0, np.logaddexp(log_totals[0], log_included))
    indicators = []
    for i in range(n):
        log_excluded, log_combined = (
            np.take_along_axis(log_total, remaining_count + 1, axis=-1)
            for log_total in (log_totals[i + 1], log_totals[i])
        )
        indicators.append(rng.random(remaining_count.shape) >= np.exp(log_excluded - log_combined))
        remaining_count = remaining_count - indicators[-1]
    return np.concatenate(indicators, axis=-1).astype("int64")


def compute_subset_initval(weights: Tensor, k: Tensor) -> Tensor:
    return compute_ranks(-weights) <= k[..., None]


def create_subset_variable(name: str, weights: Tensor, k: Tensor, **kwargs: Any) -> Tensor:
    """Create a binary vector with `k` ones, with probability proportional to the product of the selected `weights`."""
    return create_custom_variable(
        name, "(n),()->(n)", subset_logp, subset_random, compute_subset_initval, weights, k, dtype="int64", **kwargs
    )
