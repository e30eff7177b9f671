"""Adaptive Gauss-Hermite quadrature (Liu and Pierce, 1994) of many low-dimensional integrands at once."""

import itertools
from collections.abc import Callable

import numpy as np

# Heuristic settings of the damped Newton search, in standard deviations of the current normal approximation. The rule
# needs only a rough center and scale.
MAX_NEWTON_ITERATIONS = 25
DIFFERENCE_STEP = 0.1
MAX_NEWTON_STEP = 4.0
CONVERGED_STEP = 0.3
MIN_CURVATURE, MAX_CURVATURE = 1 / 16, 1e8
MAX_CONVERGED_CURVATURE_RATIO = 2.0

# Maps points (..., dimension) to finite log integrands (...).
type LogIntegrand = Callable[[np.ndarray], np.ndarray]


def _apply_matrices(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return matrices[..., 0] * vectors if vectors.shape[-1] == 1 else np.einsum("...ij,...j->...i", matrices, vectors)


def _estimate_derivatives(
    log_integrand: LogIntegrand, center: np.ndarray, factor: np.ndarray, value: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and the negative Hessian along the columns of `factor`, by finite differences."""
    dimension, offsets = center.shape[-1], DIFFERENCE_STEP * np.moveaxis(factor, -1, 0)
    forward, backward = ([log_integrand(center + sign * offset) - value for offset in offsets] for sign in (1, -1))
    curvature = np.empty(factor.shape)
    for row in range(dimension):
        curvature[..., row, row] = -forward[row] - backward[row]
        for column in range(row):
            corner = log_integrand(center + offsets[row] + offsets[column]) - value
            curvature[..., row, column] = curvature[..., column, row] = forward[row] + forward[column] - corner
    gradient = np.stack(forward, axis=-1) - np.stack(backward, axis=-1)
    return gradient / (2 * DIFFERENCE_STEP), curvature / DIFFERENCE_STEP**2


def _find_normal_approximation(
    log_integrand: LogIntegrand, start: np.ndarray, scale: np.ndarray, min_value: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mode, a square root of the covariance there, and its log determinant."""
    center, step, dimension = start, np.zeros(start.shape), start.shape[-1]
    factor = np.broadcast_to(scale[..., None] * np.eye(dimension), (*start.shape, dimension))
    log_determinant, best_value = np.log(scale).sum(axis=-1), np.full(start.shape[:-1], -np.inf)
    is_done = np.zeros(start.shape[:-1], bool)
    for _ in range(MAX_NEWTON_ITERATIONS):
        value = log_integrand(candidate := center + step)
        is_done |= np.maximum(value, best_value) <= min_value
        is_accepted = (value >= best_value) & ~is_done
        gradient, curvature = _estimate_derivatives(log_integrand, candidate, factor, value)
        if dimension == 1:
            eigenvalues, eigenvectors = curvature[..., 0], np.ones(curvature.shape)
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(curvature)
        log_eigenvalues = np.log(eigenvalues.clip(MIN_CURVATURE, MAX_CURVATURE)) * is_accepted[..., None]
        whitening = eigenvectors * np.exp(-log_eigenvalues / 2)[..., None, :]
        direction = _apply_matrices(whitening.mT, gradient)
        new_factor = factor * whitening if dimension == 1 else factor @ whitening
        # Far from the mode, the curvature shrinks the scale, so the step is limited in the wider of the two scales.
        length = np.linalg.norm(direction, axis=-1)
        limited_length = np.minimum(length, np.linalg.norm(_apply_matrices(whitening, direction), axis=-1))
        new_step = _apply_matrices(new_factor, direction / np.maximum(limited_length / MAX_NEWTON_STEP, 1)[..., None])
        center, best_value = np.where(is_accepted[..., None], candidate, center), np.maximum(value, best_value)
        step = np.where(is_accepted[..., None], new_step, np.where(is_done[..., None], step, step / 2))
        factor = np.where(is_accepted[..., None, None], new_factor, factor)
        log_determinant = log_determinant - log_eigenvalues.sum(axis=-1) / 2
        has_stable_scale = (np.abs(log_eigenvalues) < np.log(MAX_CONVERGED_CURVATURE_RATIO)).all(axis=-1)
        is_done |= is_accepted & has_stable_scale & (length < CONVERGED_STEP)
        if is_done.all():
            break
    return center + step * is_done[..., None], factor, log_determinant


def compute_log_integral(
    log_integrand: LogIntegrand, start: np.ndarray, scale: np.ndarray, order: int, min_value: float
) -> np.ndarray:
    """Return the log integral over the real space, with `order` points on each axis.

    The search for the mode begins at `start`, with standard deviations `scale`. A log integrand of at most `min_value`
    stands for zero.
    """
    center, factor, log_determinant = _find_normal_approximation(log_integrand, start, scale, min_value)
    points, weights = np.polynomial.hermite_e.hermegauss(order)
    log_weights, log_sum = np.log(weights) + points**2 / 2, np.full(start.shape[:-1], -np.inf)
    for indices in map(list, itertools.product(range(order), repeat=start.shape[-1])):
        log_values = log_integrand(center + _apply_matrices(factor, points[indices]))
        log_sum = np.logaddexp(log_sum, log_values + log_weights[indices].sum())
    return log_sum + log_determinant
