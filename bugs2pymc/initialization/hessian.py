"""Hessians of a log density by differences of its gradient, and the normal approximations that they give."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from bugs2pymc.native import Density

RELATIVE_DIFFERENCE_STEP = 1e-6  # heuristic: truncation error against rounding error
# Heuristics that trade the accuracy of a diagonal against gradient evaluations.
MAX_EXACT_PROBE_SIZE = 40  # elements of a variable; each costs two gradients
RANDOM_PROBE_COUNT = 3
MAX_GRADIENT_MAGNITUDE = 1e100  # the square of a larger gradient may overflow, so it is treated as 0
# Numerical guards, from the rounding error of the differences. Curvature below either minimum is treated as 1.
MIN_HESSIAN_DIAGONAL, MIN_SCALED_EIGENVALUE, MAX_SCALED_HESSIAN_ENTRY = 1e-100, 1e-9, 1e3


def compute_step_sizes(positions: np.ndarray) -> np.ndarray:
    return RELATIVE_DIFFERENCE_STEP * np.maximum(abs(positions), 1)


def compute_derivatives(density: Density, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log density, the gradient and the negative Hessian, by forward differences, at each position."""
    count, size = positions.shape
    step_sizes = compute_step_sizes(positions)
    points = positions[:, None] + np.eye(size + 1, size) * (step_sizes * ~density.discrete_mask)[:, None]
    log_densities, gradients = density.logp_grad(points.reshape(-1, size))
    gradients = gradients.reshape(count, size + 1, size)
    differences = (gradients[:, size:] - gradients[:, :size]) / step_sizes[:, :, None]
    return (
        log_densities[size :: size + 1],
        np.where(abs(gradients[:, size]) < MAX_GRADIENT_MAGNITUDE, gradients[:, size], 0),
        _zero_nonfinite((differences + differences.mT) / 2),
    )


def estimate_negative_hessian_diagonal(
    density: Density,
    x: np.ndarray,
    position_slices: list[slice],
    step_sizes: np.ndarray,
    max_exact_size: int = MAX_EXACT_PROBE_SIZE,
) -> np.ndarray:
    """Estimate the diagonal of the negative Hessian at `x` in `position_slices`, by central differences.

    A slice longer than `max_exact_size` is probed with random sign vectors. That is exact if no term of the density
    depends on two of its elements.
    """
    rng = np.random.default_rng(0)
    diagonal = np.zeros(len(x))
    for position_slice in position_slices:
        size = position_slice.stop - position_slice.start
        probes = np.eye(size) if size <= max_exact_size else rng.choice([-1.0, 1.0], (RANDOM_PROBE_COUNT, size))
        displacements = np.zeros((len(probes), len(x)))
        displacements[:, position_slice] = probes * step_sizes[position_slice]
        forward_gradients, backward_gradients = np.split(
            density.logp_grad(np.concatenate([x + displacements, x - displacements]))[1][:, position_slice], 2
        )
        diagonal[position_slice] = (probes * (backward_gradients - forward_gradients)).sum(axis=0) / (
            2 * step_sizes[position_slice] * abs(probes).sum(axis=0)
        )
    return _zero_nonfinite(diagonal)


def compute_scales(curvatures: np.ndarray) -> np.ndarray:
    """Return the conditional standard deviations for the nonnegative diagonal `curvatures`."""
    return np.where(curvatures > MIN_HESSIAN_DIAGONAL, curvatures, 1) ** -0.5


def factorize_inverse(negative_hessians: np.ndarray, damping: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a square root of the inverse of each Hessian, and its log determinant.

    The eigenvalues are replaced by their absolute values, and `damping` is added to the diagonal.
    """
    scales = compute_scales(abs(np.diagonal(negative_hessians, axis1=1, axis2=2)) + damping)[:, :, None]
    eigenvalues, eigenvectors = np.linalg.eigh(
        (negative_hessians * scales * scales.mT).clip(-MAX_SCALED_HESSIAN_ENTRY, MAX_SCALED_HESSIAN_ENTRY)
    )
    eigenvalues = abs(eigenvalues) + (eigenvectors**2 * damping[:, :, None] * scales**2).sum(axis=1)
    axis_lengths = np.where(eigenvalues > MIN_SCALED_EIGENVALUE, eigenvalues, 1)[:, None] ** -0.5
    return scales * eigenvectors * axis_lengths, np.log(scales.mT * axis_lengths).sum(axis=(1, 2))


def _zero_nonfinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)
