"""Estimation of a density's normalizing constant from its draws by bridge sampling (Meng and Wong, 1996)."""

import math
from collections.abc import Callable

import numpy as np
from scipy import linalg, special

from bugs2pymc.diagnostics.estimators import compute_diagnostics

MIN_PROPOSAL_DRAWS = 10_000  # heuristic that trades Monte Carlo error against density evaluations
MAX_ITERATIONS = 1000  # heuristic bound on the run time of a fixed-point iteration that does not converge
STEP_TOLERANCE = 1e-9  # in log units; heuristic, far below the Monte Carlo error
MAX_FINAL_STEP = 1e-3  # in log units; heuristic: after a larger last step, the error is reported as infinite


class Proposal:
    """A normal fitted to the continuous coordinates, times the empirical distribution of each discrete coordinate."""

    def __init__(self, points: np.ndarray, is_discrete: np.ndarray) -> None:
        self.is_continuous = ~is_discrete
        self.frequency_tables = {
            coordinate: np.unique(points[:, coordinate], return_counts=True)
            for coordinate in np.flatnonzero(is_discrete)
        }
        continuous_points = points[:, self.is_continuous]
        point_count, dimension = continuous_points.shape
        self.mean, self.scale = continuous_points.mean(axis=0), continuous_points.std(axis=0)
        self.cholesky_factor = None  # of the correlation matrix; None if there are too few draws to estimate it
        if 1 < dimension < point_count / 2:
            z_scores = (continuous_points - self.mean) / self.scale
            shrinkage = (dimension / point_count) ** 2
            correlation = (1 - shrinkage) * z_scores.T @ z_scores / point_count + shrinkage * np.eye(dimension)
            self.cholesky_factor = linalg.cholesky(correlation, lower=True)

    def draw_points(self, point_count: int, rng: np.random.Generator) -> np.ndarray:
        points = np.empty((point_count, len(self.is_continuous)))
        noise = rng.standard_normal((point_count, len(self.mean)))
        points[:, self.is_continuous] = self.mean + self.scale * (
            noise if self.cholesky_factor is None else noise @ self.cholesky_factor.T
        )
        for coordinate, (values, counts) in self.frequency_tables.items():
            points[:, coordinate] = rng.choice(values, point_count, p=counts / counts.sum())
        return points

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        z_scores = (points[:, self.is_continuous] - self.mean) / self.scale
        log_normalizer = np.log(self.scale).sum() + len(self.mean) * math.log(2 * math.pi) / 2
        if self.cholesky_factor is not None:
            z_scores = linalg.solve_triangular(self.cholesky_factor, z_scores.T, lower=True).T
            log_normalizer += np.log(self.cholesky_factor.diagonal()).sum()
        log_density = -np.square(z_scores).sum(axis=1) / 2 - log_normalizer
        for coordinate, (values, counts) in self.frequency_tables.items():
            value_indices = np.searchsorted(values, points[:, coordinate]).clip(max=len(values) - 1)
            log_density += np.where(
                values[value_indices] == points[:, coordinate], np.log(counts / counts.sum())[value_indices], -np.inf
            )
        return log_density

    def reflect_points(self, points: np.ndarray) -> np.ndarray:
        reflected_points = points.copy()
        reflected_points[:, self.is_continuous] = 2 * self.mean - points[:, self.is_continuous]
        return reflected_points


def estimate_log_normalizer(
    log_density: Callable[[np.ndarray], np.ndarray],
    draws: np.ndarray,
    is_discrete: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return the log integral of the density and its standard error, from `draws` (chain, draw, coordinate).

    The first half of each chain fits the proposal, and the second half enters the estimator.
    """
    chain_count, draw_count, dimension = draws.shape
    proposal = Proposal(draws[:, : draw_count // 2].reshape(-1, dimension), is_discrete)
    held_out_draws = draws[:, draw_count // 2 :].reshape(-1, dimension)

    def compute_log_ratio(points: np.ndarray) -> np.ndarray:
        # Averaging the density with its reflection preserves its integral and removes its skewness.
        log_densities = np.nan_to_num(
            [log_density(points), log_density(proposal.reflect_points(points))], nan=-np.inf, neginf=-np.inf
        )
        return np.logaddexp(*log_densities) - math.log(2) - proposal.compute_log_density(points)

    posterior_ratios = compute_log_ratio(held_out_draws)
    batch_size = min(len(held_out_draws), MIN_PROPOSAL_DRAWS)
    batch_count = math.ceil(max(len(held_out_draws), MIN_PROPOSAL_DRAWS) / batch_size)
    proposal_ratios = np.concatenate(
        [compute_log_ratio(proposal.draw_points(batch_size, rng)) for _ in range(batch_count)]
    )
    return estimate_log_ratio(posterior_ratios.reshape(chain_count, -1), proposal_ratios)


def _estimate_ess(series: np.ndarray) -> float:
    """Return the effective size of `series` (chain, draw). A vector is an independent sample."""
    if series.ndim == 1 or not np.ptp(series):
        return series.size
    return min(series.size, float(compute_diagnostics(series[..., None]).bulk_ess[0]))


def estimate_log_ratio(posterior_ratios: np.ndarray, proposal_ratios: np.ndarray) -> tuple[float, float]:
    """Return the log ratio of two densities' integrals, and its standard error.

    The arguments are the log ratios of the densities at draws from the numerator and from the denominator.
    """
    if not (np.isfinite(posterior_ratios).any() and np.isfinite(proposal_ratios).any()):
        return math.nan, math.inf
    estimate = float(np.median(posterior_ratios[np.isfinite(posterior_ratios)]))
    log_odds = math.log(
        _estimate_ess(special.expit(posterior_ratios - estimate))
        / _estimate_ess(special.expit(proposal_ratios - estimate))
    )
    for _ in range(MAX_ITERATIONS):
        # With the optimal bridge function, each term is the probability that its point is from the other sample.
        numerator, denominator = (
            special.log_expit(proposal_ratios - estimate + log_odds),
            special.log_expit(estimate - posterior_ratios - log_odds),
        )
        step = (
            special.logsumexp(numerator, b=1 / numerator.size)
            - special.logsumexp(denominator, b=1 / denominator.size)
            - log_odds
        )
        estimate += float(step)
        if abs(step) < STEP_TOLERANCE:
            break
    scaled_terms = (np.exp(terms - terms.max()) for terms in (numerator, denominator))
    variance = sum(terms.var() / terms.mean() ** 2 / _estimate_ess(terms) for terms in scaled_terms)
    return estimate, math.sqrt(variance) if abs(step) < MAX_FINAL_STEP else math.inf
