"""A mixture of multivariate t distributions that approximates a posterior with several modes or scales."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import lgamma, log, pi
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from bugs2pymc.native import Density

# Heuristic: tails heavy enough to bound the importance weights, at a small loss of efficiency for a normal mode.
DEGREES_OF_FREEDOM = 6  # even, so that a chi-square draw is a sum of exponentials
# Heuristic: in an update, a component's old moments count as this many effective draws per dimension.
PRIOR_DRAWS_PER_DIMENSION = 4


@dataclass(frozen=True, eq=False)
class Mixture:
    """Component `k` is `means[k] + factors[k] @ z` for a standard t vector `z`. The weights need not sum to 1."""

    means: np.ndarray
    factors: np.ndarray
    log_weights: np.ndarray

    def __len__(self) -> int:
        return len(self.means)

    @staticmethod
    def from_draws(draws: np.ndarray) -> Mixture:
        """Return a component with the moments of each group of `draws`, which have shape (group, draw, size)."""
        means = draws.mean(axis=1)
        deviations = draws - means[:, None]
        return Mixture(means, factorize_covariances(deviations.mT @ deviations / draws.shape[1]), np.zeros(len(draws)))

    @cached_property
    def _whitening_matrices(self) -> np.ndarray:
        return np.linalg.inv(self.factors).mT

    @cached_property
    def log_volumes(self) -> np.ndarray:
        return np.linalg.slogdet(self.factors)[1]

    def select_components(self, indices: np.ndarray) -> Mixture:
        return Mixture(self.means[indices], self.factors[indices], self.log_weights[indices])

    def concatenate(self, other: Mixture) -> Mixture:
        return Mixture(
            np.concatenate([self.means, other.means]),
            np.concatenate([self.factors, other.factors]),
            np.concatenate([self.log_weights, other.log_weights]),
        )

    def compute_squared_distances(self, positions: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distances, with shape (component, position)."""
        deviations = (positions - self.means[:, None]) @ self._whitening_matrices
        return np.vecdot(deviations, deviations)

    def compute_component_log_densities(self, positions: np.ndarray) -> np.ndarray:
        size = self.means.shape[1]
        exponent = (DEGREES_OF_FREEDOM + size) / 2
        constant = lgamma(exponent) - lgamma(DEGREES_OF_FREEDOM / 2) - size / 2 * log(DEGREES_OF_FREEDOM * pi)
        kernels = -exponent * np.log1p(self.compute_squared_distances(positions) / DEGREES_OF_FREEDOM)
        return kernels + (constant - self.log_volumes)[:, None]

    def compute_log_density(self, positions: np.ndarray) -> np.ndarray:
        return sum_logarithms(self.compute_component_log_densities(positions) + self.log_weights[:, None])

    def draw_positions(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws from the mixture, whose weights must sum to 1."""
        indices = rng.choice(len(self), draw_count, p=np.exp(self.log_weights))
        return self.means[indices] + np.matvec(self.factors[indices], self._draw_noise((draw_count,), rng))

    def _draw_noise(self, batch_shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((*batch_shape, self.means.shape[1]))
        return noise / np.sqrt(rng.chisquare(DEGREES_OF_FREEDOM, (*batch_shape, 1)) / DEGREES_OF_FREEDOM)

    def draw_importance_sample(
        self, density: Density, draw_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw `draw_count` positions from each component. Return them, their log densities and their log masses.

        The log masses have shape (component, position): each importance weight is divided among the components in
        proportion to their densities. Their total is an unbiased estimate of the integral of `density`.
        """
        noise = self._draw_noise((len(self), draw_count), rng)
        positions = (self.means[:, None] + noise @ self.factors.mT).reshape(-1, self.means.shape[1])
        log_densities = density.logp_grad(positions)[0]
        component_log_densities = self.compute_component_log_densities(positions)
        log_proposals = np.logaddexp.reduce(component_log_densities)
        return positions, log_densities, log_densities + component_log_densities - 2 * log_proposals - log(draw_count)

    def match_moments(self, positions: np.ndarray, log_masses: np.ndarray) -> Mixture:
        """Return the mixture after one EM step on an importance sample, shrunk towards the current moments."""
        log_weights = sum_logarithms(log_masses.T)
        weights = np.nan_to_num(np.exp(log_masses - log_weights[:, None]))
        step_sizes = 1 / (1 + PRIOR_DRAWS_PER_DIMENSION * positions.shape[1] * (weights**2).sum(axis=1))
        step_sizes = np.where(np.isfinite(log_weights), step_sizes, 0)[:, None]
        means = self.means + step_sizes * (weights @ positions - self.means)
        deviations = positions - means[:, None]
        covariances = self.factors @ self.factors.mT
        covariances += step_sizes[:, :, None] * ((deviations * weights[:, :, None]).mT @ deviations - covariances)
        return Mixture(means, factorize_covariances(covariances), log_weights)


def sum_logarithms(log_terms: np.ndarray) -> np.ndarray:
    """Return `np.logaddexp.reduce(log_terms)`, several times faster."""
    maximum = log_terms.max(axis=0)
    shift = np.where(np.isfinite(maximum), maximum, 0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(log_terms - shift).sum(axis=0)) + shift


def factorize_covariances(covariances: np.ndarray) -> np.ndarray:
    """Return invertible square roots of stacked `covariances`, which may be singular or badly scaled."""
    scales = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2)).clip(1e-100)[:, :, None]
    eigenvalues, eigenvectors = np.linalg.eigh(covariances / scales / scales.mT)
    # The symmetric root keeps the axes of similar components aligned, which a jump between them relies on.
    return scales * (eigenvectors * np.sqrt(eigenvalues.clip(1e-12))[:, None]) @ eigenvectors.mT
