"""A search for other modes and plateaus, by Newton's method from many starts at once.

The search needs only the density. Positions are unconstrained, so logistic draws cover a bounded parameter's range
uniformly, and magnitudes spread over many orders cover every prior and data scale of an unbounded one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.initialization.hessian import compute_derivatives, factorize_inverse
from bugs2pymc.initialization.mixture import Mixture

if TYPE_CHECKING:
    from bugs2pymc.native import Density

# From a spike prior of precision 1e8 to a vague prior of precision 1e-10, the extremes of published models.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-4, 1e5
# Newton's method converges in a few iterations near a mode; the others cross the distance from a far start.
PROFILE_ITERATION_COUNT, FREE_ITERATION_COUNT = 8, 20
# Multiples of the Newton step. The long ones cross the exponential tails of log-transformed parameters.
STEP_LENGTHS = np.array([16, 4, 1, 0.3, 0.05, 0.002])
MIN_LOG_DENSITY_GAIN = 1e-4  # per iteration; the last gain of a quadratically converging search is far smaller
# Heuristics: a t component is a good proposal for one within this many standard deviations, if not far narrower.
DISTINCT_DISTANCE, DISTINCT_LOG_VOLUME_GAP = 3.0, 2.0
MAX_EXTRAPOLATION_ROUNDS, STARTS_PER_MODE = 3, 8  # heuristic: the chance of finding every mode against time
MAX_COMPONENT_COUNT = 40  # heuristic: each costs a matrix-vector product in every jump


def count_evaluations_per_start(size: int) -> int:
    """Return the typical cost of one start in gradient evaluations: about half of the iteration limit is used."""
    return (PROFILE_ITERATION_COUNT + FREE_ITERATION_COUNT) // 2 * (size + 1 + len(STEP_LENGTHS))


def generate_candidate_values(
    centers: np.ndarray, scales: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `3 * count` stratified values for each coordinate with the posterior `centers` and `scales`.

    A third each are logistic, of every magnitude around 0, and at every multiple of the scale around the center.
    """
    uniforms = (np.arange(count) + rng.random((3, *centers.shape, count))) / count
    signs, exponents = np.sign(uniforms - 0.5), abs(2 * uniforms - 1)
    return np.concatenate(
        [
            np.log(uniforms[0] / (1 - uniforms[0])),
            signs[1] * MIN_MAGNITUDE * (MAX_MAGNITUDE / MIN_MAGNITUDE) ** exponents[1],
            centers[..., None] + signs[2] * scales[..., None] * np.sinh(np.arcsinh(MAX_MAGNITUDE) * exponents[2]),
        ],
        axis=-1,
    )


def generate_starts(draws: np.ndarray, start_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return posterior `draws` in which some coordinates are replaced, and a mask of one replaced coordinate each."""
    starts = draws[rng.integers(len(draws), size=start_count)]
    size = starts.shape[1]
    candidates = generate_candidate_values(starts, np.broadcast_to(draws.std(axis=0), starts.shape), 2, rng)
    # Reflections find the modes that a sign symmetry of the likelihood creates.
    candidates = np.concatenate([candidates, -starts[..., None]], axis=2)
    choices = rng.integers(candidates.shape[2], size=(start_count, size, 1))
    fixed_mask = np.eye(size, dtype=bool)[np.arange(start_count) % size]
    is_replaced = fixed_mask | (rng.random(starts.shape) < rng.choice([0, 0, 1 / size, 1], (start_count, 1)))
    return np.where(is_replaced, np.take_along_axis(candidates, choices, 2)[..., 0], starts), fixed_mask


def find_components(density: Density, starts: np.ndarray, fixed_mask: np.ndarray) -> tuple[Mixture, Mixture]:
    """Return Laplace approximations at the profile optima, where `fixed_mask` is held, and at the modes beyond them.

    A profile optimum can lie on a plateau that has much mass and no mode. The weights are the Laplace masses.
    """
    with np.errstate(all="ignore"):
        has_profile = fixed_mask.any(axis=1, keepdims=True)
        profile_optima = find_profile_optima(density, starts, fixed_mask | ~has_profile)
        modes = _run_newton(density, profile_optima, np.ones_like(fixed_mask), FREE_ITERATION_COUNT)
        return _fit_components(density, np.where(has_profile, profile_optima, modes)), _fit_components(density, modes)


def find_profile_optima(density: Density, starts: np.ndarray, fixed_mask: np.ndarray) -> np.ndarray:
    """Return the maximum of the density from each of `starts`, over the coordinates outside its row of `fixed_mask`."""
    return _run_newton(density, starts, ~fixed_mask, PROFILE_ITERATION_COUNT)


def extrapolate_modes(density: Density, modes: Mixture, start_count: int, rng: np.random.Generator) -> Mixture:
    """Return further modes, from starts on the lines through pairs of `modes`, as in differential evolution.

    Modes often lie in a row or on a lattice, like those of a knot's positions or of several sign symmetries.
    """
    known_count = 1
    all_modes = modes
    for _ in range(MAX_EXTRAPOLATION_ROUNDS):
        parents = all_modes.select_components(np.flatnonzero(find_converged(density, all_modes)))
        means = parents.means[select_distinct_components(parents)]
        if len(means) <= known_count:
            break
        known_count = len(means)
        # Heavier modes come first, and are chosen more often.
        indices = (known_count * rng.random((3, min(start_count, STARTS_PER_MODE * known_count))) ** 2).astype(int)
        origins, heads, tails = means[indices]
        starts = origins + rng.choice([1, 0.5, 0.25, 0.1], (len(origins), 1)) * (heads - tails)
        all_modes = all_modes.concatenate(find_components(density, starts, np.zeros(starts.shape, bool))[1])
    return all_modes.select_components(np.arange(len(modes), len(all_modes)))


def find_converged(density: Density, modes: Mixture) -> np.ndarray:
    """Return a mask of the components at whose mean another Newton step would gain almost nothing."""
    whitened_gradients = np.vecmat(density.logp_grad(modes.means)[1], modes.factors)
    return (whitened_gradients**2).sum(axis=1) < MIN_LOG_DENSITY_GAIN


def select_distinct_components(candidates: Mixture) -> np.ndarray:
    """Return the indices of the heaviest `candidates`, without any that a heavier one of similar scale covers."""
    remaining, selected = np.argsort(-candidates.log_weights), list[int]()
    log_volumes = candidates.log_volumes
    while len(remaining) and len(selected) < MAX_COMPONENT_COUNT:
        selected.append(remaining[0])
        distances = candidates.select_components(remaining[:1]).compute_squared_distances(candidates.means[remaining])
        is_narrower = log_volumes[remaining] < log_volumes[remaining[0]] - DISTINCT_LOG_VOLUME_GAP
        remaining = remaining[(distances[0] > DISTINCT_DISTANCE**2) | is_narrower]
    return np.array(selected, dtype=np.intp)


def _run_newton(density: Density, starts: np.ndarray, free_mask: np.ndarray, iteration_count: int) -> np.ndarray:
    positions = starts.copy()
    active = np.flatnonzero(free_mask.any(axis=1))
    for _ in range(iteration_count):
        if not len(active):
            break
        x, is_free = positions[active], free_mask[active]
        log_densities, gradients, negative_hessians = compute_derivatives(density, x)
        gradients = gradients * is_free
        # Where the density is linear, the damping limits the step to about the magnitude of the coordinate.
        factors, _ = factorize_inverse(
            negative_hessians * is_free[:, None] * is_free[:, :, None], abs(gradients) / np.maximum(abs(x), 2) / 4
        )
        directions = np.matvec(factors, np.vecmat(gradients, factors)) * is_free
        trials = x[:, None] + STEP_LENGTHS[:, None] * directions[:, None]
        trial_log_densities = density.logp_grad(trials.reshape(-1, x.shape[1]))[0].reshape(len(x), -1)
        gains = trial_log_densities.max(axis=1) - log_densities
        positions[active[gains > 0]] = trials[np.arange(len(x)), trial_log_densities.argmax(axis=1)][gains > 0]
        active = active[gains > MIN_LOG_DENSITY_GAIN]
    return positions


def _fit_components(density: Density, positions: np.ndarray) -> Mixture:
    log_densities, gradients, negative_hessians = compute_derivatives(density, positions)
    # On a slope, the scale is the distance over which the log density changes by 1.
    factors, log_volumes = factorize_inverse(negative_hessians, gradients**2)
    log_masses = log_densities + log_volumes + positions.shape[1] / 2 * np.log(2 * np.pi)
    return Mixture(positions, factors, np.where(np.isfinite(log_masses), log_masses, -np.inf))
