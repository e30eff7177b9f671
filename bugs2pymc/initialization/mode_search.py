"""Mode search and Laplace approximation, from which chains are initialized."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.initialization import hessian

if TYPE_CHECKING:
    from bugs2pymc.native import Density

# A mode with e**-9 of the best one's mass changes no printed figure, but a chain that starts in it may never leave.
NEGLIGIBLE_LOG_MASS_GAP = 9.0
# Heuristics that trade the accuracy of the approximation against gradient evaluations.
MAX_FULL_HESSIAN_SIZE = 80  # dimensions; each costs one gradient
LBFGS_HISTORY_LENGTH = 8
MAX_STEPS_PER_ROUND = 25
MIN_LOG_DENSITY_GAIN = 0.02  # per round
MIN_PREDICTED_GAIN = MIN_LOG_DENSITY_GAIN / 20  # per L-BFGS step
ELBO_ANTITHETIC_PAIR_COUNT = NOISE_PROBE_COUNT = 4
MAX_LOG_MASS_DROP = 200  # heuristic: a search that has lost this much log mass is in a narrow mode and will not recover
SAME_MODE_DISTANCE = 0.5  # in standard deviations of every coordinate; a mixture of normals so close has one mode
MAX_SAME_MODE_LOG_DENSITY_GAP = 1.0  # heuristic: a larger gap suggests that one of two searches has further to go
ARMIJO_COEFFICIENT = 0.1  # heuristic: the fraction of the predicted gain that a step must achieve
# Heuristic: over a relative step of 1e-12, only rounding error gives a second difference this large.
NOISE_ABSOLUTE_THRESHOLD, NOISE_RELATIVE_THRESHOLD = 0.01, 1e-9


@dataclass(frozen=True, eq=False)
class LaplaceApproximation:
    """A normal approximation at `position`. `covariance_factor` is L in L @ L.T, or a vector of standard deviations."""

    position: np.ndarray
    log_density: float
    covariance_factor: np.ndarray
    log_mass: float  # up to a constant

    def unwhiten_vector(self, whitened_vector: np.ndarray) -> np.ndarray:
        return (
            self.covariance_factor @ whitened_vector
            if self.covariance_factor.ndim == 2
            else self.covariance_factor * whitened_vector
        )

    @cached_property
    def marginal_sd(self) -> np.ndarray:
        factor = self.covariance_factor
        return np.sqrt((factor**2).sum(axis=1)) if factor.ndim == 2 else factor

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return (
            gradient @ self.covariance_factor if self.covariance_factor.ndim == 2 else self.covariance_factor * gradient
        )


def fit_laplace_approximation(density: Density, x: np.ndarray) -> LaplaceApproximation:
    """Return the normal approximation at `x`. Negative curvature is replaced by its absolute value."""
    continuous_mask = ~density.discrete_mask
    if len(x) <= MAX_FULL_HESSIAN_SIZE:
        (log_density,), _, negative_hessians = hessian.compute_derivatives(density, x[None])
        (factor,), (log_volume,) = hessian.factorize_inverse(negative_hessians, np.zeros((1, len(x))))
        return LaplaceApproximation(x, log_density, continuous_mask[:, None] * factor, log_density + log_volume)
    slices = [position_slice for position_slice in density.slices.values() if continuous_mask[position_slice].all()]
    diagonal = hessian.estimate_negative_hessian_diagonal(density, x, slices, hessian.compute_step_sizes(x))
    log_density, scales = density.logp_grad(x)[0], hessian.compute_scales(abs(diagonal))
    return LaplaceApproximation(x, log_density, scales * continuous_mask, log_density + float(np.log(scales).sum()))


def estimate_elbo(density: Density, approximation: LaplaceApproximation) -> LaplaceApproximation:
    """Return `approximation` shrunk to the scale that maximizes the ELBO, with that ELBO as its `log_mass`."""
    continuous_mask = ~density.discrete_mask
    noise = np.random.default_rng(0).standard_normal((ELBO_ANTITHETIC_PAIR_COUNT, len(continuous_mask)))
    noise *= np.sqrt(len(continuous_mask) / (noise**2).sum(axis=1, keepdims=True))
    displacements = np.array([sign * approximation.unwhiten_vector(row) for row in noise for sign in (1, -1)])
    best_approximation = replace(approximation, log_mass=-np.inf)
    if find_rounding_noise(density, approximation.position[None])[0]:
        return best_approximation
    for shrink_factor in 0.5 ** np.arange(0, 12, 1.5):
        log_volume = approximation.log_mass - approximation.log_density + continuous_mask.sum() * np.log(shrink_factor)
        elbo = density.logp_grad(approximation.position + shrink_factor * displacements)[0].mean() + log_volume
        if elbo < best_approximation.log_mass:
            break
        if elbo > best_approximation.log_mass:
            best_approximation = replace(
                approximation, covariance_factor=shrink_factor * approximation.covariance_factor, log_mass=elbo
            )
    return best_approximation


def find_rounding_noise(density: Density, positions: np.ndarray) -> np.ndarray:
    """Return a mask of the `positions` where cancellation error imitates a high mode, as at a gamma shape of 1e20."""
    directions = np.random.default_rng(0).standard_normal((NOISE_PROBE_COUNT, density.size)) * ~density.discrete_mask
    offsets = np.concatenate([directions, -directions, np.zeros((1, density.size))])
    points = positions[:, None] + 1e-12 * np.maximum(abs(positions), 1)[:, None] * offsets
    log_densities = density.logp_grad(points.reshape(-1, density.size))[0].reshape(-1, len(offsets))
    forward, backward, central = np.split(log_densities, [NOISE_PROBE_COUNT, 2 * NOISE_PROBE_COUNT], axis=1)
    second_differences = abs(forward + backward - 2 * central)
    threshold = NOISE_ABSOLUTE_THRESHOLD + NOISE_RELATIVE_THRESHOLD * np.maximum(-central, 0)
    return ((second_differences > threshold) & np.isfinite(second_differences)).any(axis=1)


def find_modes(density: Density, starts: Iterable[np.ndarray], max_rounds: int) -> list[LaplaceApproximation]:
    """Return the result of `find_mode` for each of `starts`. A search ends where it meets an earlier result."""
    modes: list[LaplaceApproximation] = []
    for x in starts:
        modes.append(find_mode(density, x, max_rounds, modes))
    return modes


def find_mode(
    density: Density, x: np.ndarray, max_rounds: int, known_modes: Sequence[LaplaceApproximation] = ()
) -> LaplaceApproximation:
    """Run up to `max_rounds` rounds of L-BFGS, each preconditioned by the normal approximation at its initial point.

    Return the approximation along the path with the highest ELBO, as Pathfinder does (Zhang, Carpenter, Gelman and
    Vehtari, 2022). In a hierarchical model the density's maximum is often a narrow mode with little mass.
    """
    candidates: list[LaplaceApproximation] = []
    previous_log_density = -np.inf
    with np.errstate(all="ignore"):
        for round_index in range(max_rounds + 1):
            if known_mode := _find_known_mode(density, x, known_modes):
                candidates.append(known_mode)
                break
            approximation = fit_laplace_approximation(density, x)
            candidates.append(estimate_elbo(density, approximation))
            has_converged = round_index and not approximation.log_density - previous_log_density > MIN_LOG_DENSITY_GAIN
            has_lost_mass = candidates[-1].log_mass < max(mode.log_mass for mode in candidates) - MAX_LOG_MASS_DROP
            if has_converged or has_lost_mass or round_index == max_rounds:
                break
            previous_log_density = approximation.log_density
            x = _run_lbfgs(density, approximation, min(2 + 2**round_index, MAX_STEPS_PER_ROUND))
    return max(reversed(candidates), key=lambda mode: mode.log_mass)


def _find_known_mode(
    density: Density, x: np.ndarray, modes: Sequence[LaplaceApproximation]
) -> LaplaceApproximation | None:
    """Return one of `modes` that is near `x` and has about its density: the scale of a flat point covers any `x`."""
    for mode in modes:
        is_near = np.isfinite(mode.log_mass) and (abs(x - mode.position) <= SAME_MODE_DISTANCE * mode.marginal_sd).all()
        if is_near and abs(density.logp_grad(x)[0] - mode.log_density) < MAX_SAME_MODE_LOG_DENSITY_GAP:
            return mode
    return None


def are_separate_modes(density: Density, first_mode: LaplaceApproximation, second_mode: LaplaceApproximation) -> bool:
    """Return whether the log density between the two points falls far below its value at both."""
    segment_points = first_mode.position + np.linspace(0, 1, 20)[:, None] * (second_mode.position - first_mode.position)
    return bool(
        density.logp_grad(segment_points)[0].min()
        < min(first_mode.log_density, second_mode.log_density) - NEGLIGIBLE_LOG_MASS_GAP
    )


def _run_lbfgs(density: Density, approximation: LaplaceApproximation, max_steps: int) -> np.ndarray:
    x = approximation.position
    log_density, gradient = density.logp_grad(x)
    whitened_gradient = approximation.whiten_gradient(gradient)
    history: list[tuple[np.ndarray, np.ndarray, float]] = []
    for _ in range(max_steps):
        direction = _compute_lbfgs_direction(whitened_gradient, history)
        predicted_gain = direction @ whitened_gradient
        if not predicted_gain > MIN_PREDICTED_GAIN:
            break
        displacement = approximation.unwhiten_vector(direction)
        for step_length in 0.3 ** np.arange(30):
            new_log_density, gradient = density.logp_grad(x + step_length * displacement)
            if new_log_density > log_density + ARMIJO_COEFFICIENT * step_length * predicted_gain and np.isfinite(
                new_log_density + gradient.sum()
            ):
                break
        else:
            break
        new_whitened_gradient = approximation.whiten_gradient(gradient)
        step, gradient_change = step_length * direction, whitened_gradient - new_whitened_gradient
        if step @ gradient_change > 0:
            history = [*history[1 - LBFGS_HISTORY_LENGTH :], (step, gradient_change, step @ gradient_change)]
        x, log_density, whitened_gradient = x + step_length * displacement, new_log_density, new_whitened_gradient
    return x


def _compute_lbfgs_direction(gradient: np.ndarray, history: list[tuple[np.ndarray, np.ndarray, float]]) -> np.ndarray:
    direction, weights = gradient, []
    for step, gradient_change, inner_product in reversed(history):
        weights.append(step @ direction / inner_product)
        direction = direction - weights[-1] * gradient_change
    if history:
        direction = direction * history[-1][2] / (history[-1][1] @ history[-1][1])
    for (step, gradient_change, inner_product), weight in zip(history, reversed(weights), strict=True):
        direction = direction + (weight - gradient_change @ direction / inner_product) * step
    return direction


def draw_overdispersed_position(
    density: Density, approximation: LaplaceApproximation, rng: np.random.Generator
) -> np.ndarray:
    """Draw from `approximation` at 1.5 times its scale, halving the scale while the log density is too low."""
    size = len(approximation.position)
    displacement = approximation.unwhiten_vector(rng.standard_normal(size))
    for scale in 1.5 * 0.5 ** np.arange(12):
        log_density, gradient = density.logp_grad(approximation.position + scale * displacement)
        if log_density > approximation.log_density - size - 3 and np.isfinite(log_density + gradient.sum()):
            return approximation.position + scale * displacement
    return approximation.position
