"""Where a compiled density can be trusted. Far from the draws, overflow and cancellation can imitate a mode."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.initialization.hessian import compute_step_sizes
from bugs2pymc.initialization.mode_search import find_rounding_noise

if TYPE_CHECKING:
    from bugs2pymc.native import Density

MAX_MAGNITUDE = 1e100  # a product of three such values, or of their reciprocals, is still a normal float
# Relative errors that an accurate density stays far below. Some gradients are themselves finite differences.
GRADIENT_TOLERANCE, LOG_DENSITY_TOLERANCE = 0.01, 1e-11
# Along one direction, the terms of a wrong gradient cancel to that tolerance in about 2% of the positions.
PROBE_DIRECTION_COUNT = 4
REFERENCE_DRAW_COUNT = 100  # heuristic: enough to show which variables are often extreme


def find_accurate(density: Density, positions: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return a mask of the `positions` where the density is smooth, agrees with its gradient, and cannot overflow.

    A variable may be extreme if it is so in the posterior `draws`, like a rate with a vague prior and no events.
    """
    rng, is_consistent = np.random.default_rng(0), np.ones(len(positions), bool)
    for _ in range(PROBE_DIRECTION_COUNT):
        is_consistent[is_consistent] = _agrees_with_gradient(density, positions[is_consistent], rng)
    may_be_extreme = _find_extreme_values(density, draws[:: 1 + len(draws) // REFERENCE_DRAW_COUNT]).any(axis=0)
    is_in_range = (may_be_extreme | ~_find_extreme_values(density, positions)).all(axis=1)
    return is_consistent & is_in_range & ~find_rounding_noise(density, positions)


def _agrees_with_gradient(density: Density, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return whether the gradient predicts the change in the density along a random direction at each position."""
    direction = rng.choice([-1, 1], positions.shape) * rng.uniform(0.5, 1, positions.shape) * ~density.discrete_mask
    steps = compute_step_sizes(positions) * direction
    (lower, lower_gradients), (central, gradients), (upper, upper_gradients) = (
        density.logp_grad(positions + sign * steps) for sign in (-1, 0, 1)
    )
    # Simpson's rule, whose terms do not vanish at a mode, keeps the curvature of a narrow one from counting as error.
    terms = np.hstack([lower_gradients * steps, 4 * gradients * steps, upper_gradients * steps]) / 3
    tolerance = GRADIENT_TOLERANCE * abs(terms).sum(axis=1) + LOG_DENSITY_TOLERANCE * (1 + abs(central))
    return np.isfinite(tolerance) & (abs(upper - lower - terms.sum(axis=1)) <= tolerance)


def _find_extreme_values(density: Density, positions: np.ndarray) -> np.ndarray:
    magnitudes = abs(np.hstack(list(density.expand(positions, density.slices).values())))
    return (magnitudes > MAX_MAGNITUDE) | (magnitudes < 1 / MAX_MAGNITUDE)
