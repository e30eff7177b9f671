"""A low-rank preconditioner for high dimensions, from the mean negative Hessian at a few typical positions.

nutpie estimates one from draws, which takes longer than all the sampling once there are a hundred dimensions.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from bugs2pymc.initialization.hessian import estimate_negative_hessian_diagonal
from bugs2pymc.native import Density
from bugs2pymc.native.preconditioner import PreconditionedDensity
from bugs2pymc.sampling.nuts import NutsChain

FINITE_DIFFERENCE_STEP = 1e-3  # in units of the scale; heuristic: truncation error against rounding error
# Heuristic: an eigenvalue within this factor of 1 does not repay its eigenvector's cost in each gradient.
EIGENVALUE_RATIO_THRESHOLD = 2.0
# Relative to the diagonal; only a term that couples many nodes gives such an eigenvalue.
STIFF_EIGENVALUE_THRESHOLD = 30.0
# Heuristics that trade the accuracy of the preconditioner against its setup time.
MAX_RESCALINGS, DIAGONAL_PROBE_COUNT = 2, 32
MAX_FULL_SPECTRUM_SIZE = 200  # dimensions
KRYLOV_BLOCK_SIZE, KRYLOV_STEP_COUNT = 16, 14
MAX_RANK = 48  # heuristic: each eigenvector adds to the cost of every gradient
EIGENVECTORS_PER_STEP_COST = 75  # this many eigenvectors double the cost of a leapfrog step, for the cheapest densities
# A Hessian-vector product costs one gradient per position, so this limits the number of positions.
MAX_GRADIENT_EVALUATIONS = 1500
FALLBACK_SD = 1e-3  # for a coordinate that is constant in the pilot draws; heuristic
MIN_DEFLATED_DIAGONAL = 1e-8  # keeps the rescaling finite


def estimate_preconditioner(density: Density, positions: np.ndarray) -> PreconditionedDensity:
    """Estimate the preconditioner from the `positions` of one chain; other chains may be in symmetric modes."""
    size = density.size
    product_count = size if size <= MAX_FULL_SPECTRUM_SIZE else KRYLOV_BLOCK_SIZE * KRYLOV_STEP_COUNT
    points = positions[
        np.unique(np.linspace(0, len(positions) - 1, MAX_GRADIENT_EVALUATIONS // product_count).astype(int))
    ]
    gradients = density.logp_grad(points)[1]
    pilot_sd = np.where(positions.std(axis=0) > 0, positions.std(axis=0), FALLBACK_SD)
    diagonal = np.mean(
        [
            estimate_negative_hessian_diagonal(
                density, x, list(density.slices.values()), FINITE_DIFFERENCE_STEP * pilot_sd
            )
            for x in points
        ],
        axis=0,
    )
    scale = np.fmax(diagonal, (3 * pilot_sd) ** -2 * (diagonal <= 0) + 1e-3 * pilot_sd**-2) ** -0.5

    def multiply_hessian(vectors: np.ndarray) -> np.ndarray:
        """Multiply each row of `vectors` by the mean negative Hessian, in units of the current `scale`."""
        gradient_changes = (
            gradient - density.logp_grad(x + FINITE_DIFFERENCE_STEP * scale * vectors)[1]
            for x, gradient in zip(points, gradients, strict=True)
        )
        return (
            sum(np.nan_to_num(gradient_change, posinf=0, neginf=0) for gradient_change in gradient_changes)
            * scale
            / (FINITE_DIFFERENCE_STEP * len(points))
        )

    eigenvalues, eigenvectors = _compute_eigenpairs(multiply_hessian, size)
    for _ in range(MAX_RESCALINGS):
        if not (is_stiff := eigenvalues > STIFF_EIGENVALUE_THRESHOLD).any():
            break
        scale = scale / np.sqrt(_estimate_deflated_diagonal(multiply_hessian, eigenvectors[is_stiff]))
        eigenvalues, eigenvectors = _compute_eigenpairs(multiply_hessian, size)
    # Where an eigenvalue is not positive, use the variance of the draws along its eigenvector.
    center = positions.mean(axis=0)
    projected_variance = (((positions - center) / scale) @ eigenvectors.T).var(axis=0)
    eigenvalues = np.where(eigenvalues > 0, eigenvalues, 1 / np.maximum(projected_variance, 1))
    selected_indices = _select_eigenvectors(np.log(eigenvalues))
    return PreconditionedDensity(
        density, center, scale, eigenvectors[selected_indices], eigenvalues[selected_indices] ** -0.5
    )


def _select_eigenvectors(log_eigenvalues: np.ndarray) -> np.ndarray:
    """Return the indices that minimize cost: trajectory length grows as sqrt(condition number), step cost with rank."""
    order = np.argsort(-abs(log_eigenvalues))
    ranks = np.arange(min(MAX_RANK, int((abs(log_eigenvalues) > np.log(EIGENVALUE_RATIO_THRESHOLD)).sum())) + 1)
    costs = [
        np.ptp(np.r_[0, log_eigenvalues[order[rank:]]]) / 2 + np.log1p(rank / EIGENVECTORS_PER_STEP_COST)
        for rank in ranks
    ]
    return order[: np.argmin(costs)]


def _compute_eigenpairs(
    multiply_hessian: Callable[[np.ndarray], np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues and eigenvectors (as rows): all up to `MAX_FULL_SPECTRUM_SIZE`, else the extreme ones."""
    basis, image = (
        (np.eye(size), multiply_hessian(np.eye(size)))
        if size <= MAX_FULL_SPECTRUM_SIZE
        else _build_krylov_basis(multiply_hessian, size)
    )
    projected = basis @ image.T
    eigenvalues, vectors = np.linalg.eigh((projected + projected.T) / 2)
    return eigenvalues, vectors.T @ basis


def _estimate_deflated_diagonal(
    multiply_hessian: Callable[[np.ndarray], np.ndarray], eigenvectors: np.ndarray
) -> np.ndarray:
    """Estimate the diagonal with `eigenvectors` projected out; a constraint on a sum would inflate every entry."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (DIAGONAL_PROBE_COUNT, eigenvectors.shape[1]))
    image = multiply_hessian(signs - signs @ eigenvectors.T @ eigenvectors)
    return np.maximum(
        abs((signs * (image - image @ eigenvectors.T @ eigenvectors)).mean(axis=0)), MIN_DEFLATED_DIAGONAL
    )


def _build_krylov_basis(
    multiply_hessian: Callable[[np.ndarray], np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal rows that span the extreme eigenvectors, and their images (block Lanczos)."""
    block_vectors = np.random.default_rng(0).standard_normal((KRYLOV_BLOCK_SIZE, size))
    basis, image = np.zeros((0, size)), np.zeros((0, size))
    while len(basis) < min(KRYLOV_BLOCK_SIZE * KRYLOV_STEP_COUNT, size - KRYLOV_BLOCK_SIZE):
        for _ in range(2):
            block_vectors = np.linalg.qr((block_vectors - block_vectors @ basis.T @ basis).T)[0].T
        basis, block_vectors = np.vstack([basis, block_vectors]), multiply_hessian(block_vectors)
        image = np.vstack([image, block_vectors])
    return basis, image


class PreconditionedChain(NutsChain):
    """NUTS in preconditioned coordinates, where nutpie adapts only a diagonal. Inputs and outputs are positions."""

    def __init__(self, pilot_draws: np.ndarray, density: Density, seed: int, **options: Any) -> None:
        """Estimate the preconditioner from `pilot_draws`, and start at the last of them."""
        preconditioner = estimate_preconditioner(density, pilot_draws)
        super().__init__(
            cast("Density", preconditioner),
            preconditioner.to_coordinates(pilot_draws[-1]),
            seed,
            low_rank=False,
            **options,
        )
        self._preconditioner = preconditioner

    def take(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        coordinates, stats = super().take(start, stop)
        return self._preconditioner.to_position(coordinates), stats
