"""Estimators of a diagonal plus low-rank mass matrix from warm-up draws."""

import numpy as np

MAX_RANK = 64  # heuristic: each eigenvector adds to the cost of every leapfrog step
# Above this many coordinates, a subset of the draws spans the search subspace. Heuristic: accuracy against cubic cost.
MAX_DENSE_SIZE = 200
MAX_BASIS_DRAW_COUNT = 60
# Heuristic: a variance within this factor of 1 does not repay the cost of its eigenvector.
VARIANCE_RATIO_THRESHOLD = 2.0
RIDGE = 1e-5  # keeps rank-deficient covariance estimates invertible
MIN_LOW_RANK_DRAW_COUNT = 10  # heuristic: eigenvectors from fewer draws are noise
MIN_DRAWS_PER_DIMENSION = 4  # heuristic: a sample correlation matrix from fewer draws is too noisy


type MassMatrix = tuple[np.ndarray, np.ndarray, np.ndarray]  # diagonal scale, eigenvectors as rows, scales along them


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * np.maximum(eigenvalues, RIDGE**2) ** exponent) @ eigenvectors.T


def _select_eigenvectors(covariance: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvectors (as rows) whose variances are furthest from 1, and the standard deviation along each."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    eigenvalues = np.maximum(eigenvalues, RIDGE**2)
    log_distance = np.abs(np.log(eigenvalues))
    selected_indices = np.argsort(-log_distance)[: min(MAX_RANK, int((log_distance >= np.log(threshold)).sum()))]
    return eigenvectors[:, selected_indices].T, np.sqrt(eigenvalues[selected_indices])


def estimate_from_gradients(draws: np.ndarray, gradients: np.ndarray, scale: np.ndarray) -> MassMatrix:
    """Return the NUTS metric as (diagonal scale, eigenvectors, scales along the eigenvectors).

    It is the geometric mean of the covariance of `draws` and the inverse covariance of `gradients`, which is exact for
    a normal posterior from very few draws. Coordinates without a valid estimate keep their `scale`.
    """
    with np.errstate(all="ignore"):
        draw_sd = np.where(np.ptp(draws, axis=0) > 0, draws.std(axis=0), np.nan)
        estimated_scale = np.sqrt(draw_sd / gradients.std(axis=0))
    is_valid = np.isfinite(estimated_scale) & (estimated_scale > 0)
    scale = np.where(is_valid, estimated_scale, scale)
    size = len(scale)
    if not is_valid.all() or len(draws) < MIN_LOW_RANK_DRAW_COUNT:
        return scale, np.empty((0, size)), np.empty(0)
    if size > MAX_DENSE_SIZE:
        draw_indices = np.linspace(0, len(draws) - 1, min(len(draws), MAX_BASIS_DRAW_COUNT)).astype(int)
        draws, gradients = draws[draw_indices], gradients[draw_indices]
    draws, gradients = (draws - draws.mean(axis=0)) / scale, (gradients - gradients.mean(axis=0)) * scale
    basis = np.linalg.qr(np.vstack([draws, gradients]).T)[0]
    ridge = RIDGE * np.eye(basis.shape[1])
    draw_covariance, gradient_covariance = (
        projection.T @ projection / len(projection) + ridge for projection in (draws @ basis, gradients @ basis)
    )
    root, inverse_root = (
        _compute_matrix_power(gradient_covariance, 0.5),
        _compute_matrix_power(gradient_covariance, -0.5),
    )
    eigenvectors, eigenvector_scales = _select_eigenvectors(
        inverse_root @ _compute_matrix_power(root @ draw_covariance @ root, 0.5) @ inverse_root,
        VARIANCE_RATIO_THRESHOLD,
    )
    return scale, eigenvectors @ basis.T, eigenvector_scales


def estimate_from_covariance(draws: np.ndarray, scale: np.ndarray) -> MassMatrix:
    """Return (diagonal scale, eigenvectors, scales along them) that give a random walk the covariance of `draws`."""
    is_varying = np.ptp(draws, axis=0) > 0
    scale = np.where(is_varying, draws.std(axis=0), scale)
    if not is_varying.all() or len(draws) < MIN_DRAWS_PER_DIMENSION * len(scale):
        return scale, np.empty((0, len(scale))), np.empty(0)
    return scale, *_select_eigenvectors(np.atleast_2d(np.corrcoef(draws.T)), 1.0)
