"""Fits a t mixture to a posterior of few dimensions, by adaptive importance sampling from its Laplace approximation."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.initialization.mixture import Mixture, factorize_covariances, sum_logarithms
from bugs2pymc.initialization.multistart import find_profile_optima

if TYPE_CHECKING:
    from bugs2pymc.initialization.mode_search import LaplaceApproximation
    from bugs2pymc.native import Density

# Heuristics that trade the fit against time.
CONFIRMING_ROUND_COUNT, MAX_ROUND_COUNT, EM_STEP_COUNT, MAX_COMPONENT_COUNT = 2, 12, 4, 8
MIN_ROUND_DRAW_COUNT, ROUND_DRAWS_PER_DIMENSION = 500, 40
ESS_PER_PARAMETER = 4  # of the pooled draws, for each mean and covariance entry of a mixture
MIN_FITTED_ESS_PER_DIMENSION = 2
MIN_EFFICIENCY_PER_ROUND = 0.05  # heuristic: a fit that succeeds gains more than this in each round after the second
# For the posterior and the tempered posterior. Heuristics: the fit ends at the first pair, and a final efficiency below
# the second suggests unbounded weights.
SUFFICIENT_EFFICIENCIES, MIN_EFFICIENCIES = (0.45, 0.3), (0.3, 0.25)
# Heuristics: the weights of the three parts of a proposal, and how much wider the second and third are.
PART_WEIGHTS = (0.55, 0.3, 0.15)
TEMPERING_STRENGTH = 2.0  # the temperature is 1 plus this over the square root of the dimension
DEFENSIVE_STRETCH = 3.0  # in standard deviations
# Ridges are sought at this tail probability, plus this fraction of the range between the two tails. A chain would leave
# a point with this importance weight after about as many steps. All three are heuristics.
TAIL_PROBABILITY, TAIL_MARGIN, MAX_RIDGE_WEIGHT = 0.003, 0.05, 25
SPLIT_OFFSET = 0.6  # in standard deviations; heuristic: far enough apart for EM to separate the halves


class _PooledSample:
    """The draws of all rounds, as one importance sample from the mean of their proposals."""

    def __init__(self, density: Density) -> None:
        self._density, self._proposals = density, list[Mixture]()
        self._round_draw_count = max(MIN_ROUND_DRAW_COUNT, ROUND_DRAWS_PER_DIMENSION * density.size)
        self.positions = np.zeros((0, density.size))
        self._log_densities = self._log_proposal_sums = self._last_log_proposals = np.zeros(0)

    def add_round(self, proposal: Mixture, rng: np.random.Generator) -> None:
        positions = proposal.draw_positions(self._round_draw_count, rng)
        log_sums = np.full(len(positions), -np.inf)
        for earlier_proposal in self._proposals:
            log_sums = np.logaddexp(log_sums, earlier_proposal.compute_log_density(positions))
        self._proposals.append(proposal)
        self.positions = np.concatenate([self.positions, positions])
        self._log_densities = np.concatenate([self._log_densities, self._density.logp_grad(positions)[0]])
        self._last_log_proposals = proposal.compute_log_density(self.positions)
        self._log_proposal_sums = np.logaddexp(np.append(self._log_proposal_sums, log_sums), self._last_log_proposals)

    def compute_log_weights(self, temperature: float) -> np.ndarray:
        return self._log_densities / temperature - self._log_proposal_sums

    def estimate_log_integral(self) -> float:
        return float(sum_logarithms(self.compute_log_weights(1)) - np.log(self._round_draw_count))

    def estimate_efficiency(self, temperature: float) -> float:
        """Return the reciprocal of the target's mean ratio of its normalized density to the last proposal."""
        log_weights = self.compute_log_weights(temperature)
        log_ratios = self._log_densities / temperature - self._last_log_proposals
        log_efficiency = 2 * sum_logarithms(log_weights) - sum_logarithms(log_weights + log_ratios)
        return float(np.nan_to_num(np.exp(log_efficiency))) / self._round_draw_count


def fit_importance_mixture(
    density: Density, mode: LaplaceApproximation, rng: np.random.Generator
) -> tuple[Mixture, float] | None:
    """Return a mixture whose weights sum to 1, and its efficiency: the expected ESS for each importance draw.

    One part fits the posterior. Another fits it tempered, and so follows ridges and funnels far into the tails.
    The result is None unless it is efficient for both, and covers the ridges.
    """
    temperature = 1 + TEMPERING_STRENGTH / np.sqrt(density.size)
    core = Mixture(mode.position[None], mode.covariance_factor[None], np.zeros(1))
    tails = Mixture(core.means, np.sqrt(temperature) * core.factors, core.log_weights)
    sample, history = _PooledSample(density), list[tuple[float, float]]()
    for round_count in range(1, MAX_ROUND_COUNT + 1):
        proposal = _combine_parts(core, tails, _build_defensive_mixture(core))
        sample.add_round(proposal, rng)
        history.append((sample.estimate_efficiency(1), sample.estimate_efficiency(temperature)))
        # An estimate is too high until a draw finds the region that the proposal lacks, so one round proves little.
        efficiencies = np.min(history[-CONFIRMING_ROUND_COUNT:], axis=0)
        is_hopeless = not max(history)[0] > MIN_EFFICIENCY_PER_ROUND * max(round_count - 2, 0)
        is_sufficient = round_count >= CONFIRMING_ROUND_COUNT and (efficiencies > SUFFICIENT_EFFICIENCIES).all()
        if is_hopeless or is_sufficient or round_count == MAX_ROUND_COUNT:
            break
        core = _refit_mixture(core, sample.positions, sample.compute_log_weights(1), rng)
        tails = _refit_mixture(tails, sample.positions, sample.compute_log_weights(temperature), rng)
    is_adequate = (efficiencies > MIN_EFFICIENCIES).all() and _covers_ridges(density, proposal, sample)
    return (proposal, efficiencies[0]) if is_adequate else None


def _covers_ridges(density: Density, proposal: Mixture, sample: _PooledSample) -> bool:
    """Return whether `proposal` has mass where the density peaks, just beyond the sample's tails in each coordinate.

    No draw finds the end of a thin curved ridge that the proposal omits, but an optimizer follows it.
    """
    log_weights = sample.compute_log_weights(1)
    weights, order = np.exp(log_weights - sum_logarithms(log_weights)), np.argsort(sample.positions, axis=0)
    cumulative_weights, coordinates = weights[order].cumsum(axis=0), np.arange(density.size)
    lower_points, upper_points = (
        sample.positions[order[(cumulative_weights > probability).argmax(axis=0), coordinates]]
        for probability in (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)
    )
    offsets = TAIL_MARGIN * np.diag(np.diag(upper_points - lower_points))
    starts = np.concatenate([lower_points - offsets, upper_points + offsets])
    optima = find_profile_optima(density, starts, np.tile(np.eye(density.size, dtype=bool), (2, 1)))
    log_ratios = density.logp_grad(optima)[0] - proposal.compute_log_density(optima) - sample.estimate_log_integral()
    return bool((log_ratios < np.log(MAX_RIDGE_WEIGHT)).all())


def _compute_ess(log_weights: np.ndarray) -> float:
    return float(np.exp(2 * sum_logarithms(log_weights) - sum_logarithms(2 * log_weights)))


def _combine_parts(*parts: Mixture) -> Mixture:
    weighted_parts = (
        Mixture(part.means, part.factors, part.log_weights - sum_logarithms(part.log_weights) + np.log(weight))
        for part, weight in zip(parts, PART_WEIGHTS, strict=True)
    )
    return reduce(Mixture.concatenate, weighted_parts)


def _build_defensive_mixture(mixture: Mixture) -> Mixture:
    """Return components with the moments of `mixture`, each of which is wider in one coordinate.

    A parameter near a bound or on a plateau has a long tail of its own, where a multivariate t has almost no mass.
    """
    weights = np.exp(mixture.log_weights - sum_logarithms(mixture.log_weights))
    mean = weights @ mixture.means
    deviations = mixture.means - mean
    covariance = np.tensordot(weights, mixture.factors @ mixture.factors.mT, 1) + weights * deviations.T @ deviations
    stretches = DEFENSIVE_STRETCH**2 * np.eye(len(mean))[:, None] * np.diag(np.diag(covariance))
    return Mixture(np.tile(mean, (len(mean), 1)), factorize_covariances(covariance + stretches), np.zeros(len(mean)))


def _refit_mixture(
    mixture: Mixture, positions: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
) -> Mixture:
    """Return `mixture` with as many components as the sample supports, after a few EM steps."""
    size, ess = positions.shape[1], _compute_ess(log_weights)
    if ess < MIN_FITTED_ESS_PER_DIMENSION * size:  # equalize the largest weights, or they would collapse the fit
        log_weights = np.minimum(log_weights, np.sort(log_weights)[-MIN_FITTED_ESS_PER_DIMENSION * size])
    component_count = int(ess / (ESS_PER_PARAMETER * size * (size + 3) / 2))
    mixture = _split_components(mixture, min(component_count, MAX_COMPONENT_COUNT), rng)
    for _ in range(EM_STEP_COUNT if len(mixture) > 1 else 1):
        log_shares = mixture.compute_component_log_densities(positions) + mixture.log_weights[:, None]
        mixture = mixture.match_moments(positions, log_weights + log_shares - sum_logarithms(log_shares))
    return mixture


def _split_components(mixture: Mixture, component_count: int, rng: np.random.Generator) -> Mixture:
    """Split the heaviest components in random directions, until there are `component_count` or all are split."""
    indices = np.argsort(-mixture.log_weights)[: max(component_count - len(mixture), 0)]
    offsets = np.zeros(mixture.means.shape)
    offsets[indices] = SPLIT_OFFSET * np.matvec(mixture.factors[indices], rng.standard_normal(offsets[indices].shape))
    log_weights = mixture.log_weights - np.log(2) * np.isin(np.arange(len(mixture)), indices)
    halves = [Mixture(mixture.means + sign * offsets, mixture.factors, log_weights) for sign in (1, -1)]
    return halves[0].concatenate(halves[1].select_components(indices))
