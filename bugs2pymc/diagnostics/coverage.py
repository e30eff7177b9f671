"""Whether the chains have missed posterior mass, which R-hat cannot show if all of them missed it.

The mass outside the visited region is estimated along lines through the draws, and by importance sampling around the
optima of a multistart search. Both estimates can miss mass. Neither is likely to report mass that does not exist.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.diagnostics.accuracy import find_accurate
from bugs2pymc.diagnostics.line_scans import scan_lines
from bugs2pymc.diagnostics.permutations import restore_order
from bugs2pymc.diagnostics.visited_region import MIN_RELATIVE_LOG_MASS, TRIMMED_FRACTION, VisitedRegion
from bugs2pymc.initialization.mixture import Mixture
from bugs2pymc.initialization.multistart import (
    count_evaluations_per_start,
    extrapolate_modes,
    find_components,
    find_converged,
    generate_starts,
    select_distinct_components,
)

if TYPE_CHECKING:
    from bugs2pymc.native import Density

# A missed fraction w shifts a mean by up to sqrt(w) standard deviations: 0.05, the Monte Carlo error at an ESS of 400.
MISSED_MASS_THRESHOLD = 0.003
# N independent draws leave 1 / N of the mass beyond each extreme; more than 10 / N has probability e**-10.
MISSED_DRAW_COUNT_THRESHOLD = 10
OUTSIDE_DRAW_FACTOR = 3  # heuristic: the estimate may exceed the fraction of the draws outside by this factor
# The modes of two labelings of a mixture have equal density, to the tolerance of the optimizer.
RELABELING_LOG_DENSITY_TOLERANCE = 2e-4
# Heuristics that trade the chance of finding a mode against time.
MAX_NEWTON_SIZE = 60  # dimensions; an iteration costs a gradient for each, and an eigendecomposition
MAX_DRAW_COUNT = 4000
SCAN_BUDGET_FRACTION = 0.3
STARTS_PER_COORDINATE, MIN_START_COUNT = 40, 4
IMPORTANCE_DRAW_COUNT = 100  # per component


@dataclass(frozen=True, eq=False)
class Coverage:
    missed_fraction: float  # of the posterior mass; 0 if it is below the threshold
    missed_positions: np.ndarray  # points outside the visited region, in order of decreasing mass
    components: Mixture | None  # approximates the whole posterior, if the multistart search applied


def assess_coverage(
    density: Density, chain_draws: np.ndarray, evaluation_budget: int, has_labels: bool, rng: np.random.Generator
) -> Coverage:
    """Search for mass that `chain_draws` (chain, draw, size) miss, with about `evaluation_budget` gradients.

    With `has_labels`, the model has discrete latent nodes, so a relabeling need not permute the coordinates.
    """
    draws = chain_draws.reshape(-1, density.size)
    draws = draws[:: -(-len(draws) // MAX_DRAW_COUNT)]
    start_count = min(
        int((1 - SCAN_BUDGET_FRACTION) * evaluation_budget / count_evaluations_per_start(density.size)),
        STARTS_PER_COORDINATE * density.size * max(1, evaluation_budget // 100_000),
    )
    uses_newton = (
        density.size <= min(MAX_NEWTON_SIZE, len(draws) // 4)
        and start_count >= MIN_START_COUNT
        and not density.discrete_mask.any()
    )
    with np.errstate(all="ignore"):
        log_densities = density.logp_grad(draws)[0]
        region = VisitedRegion(draws, log_densities, uses_newton, bool(density.discrete_mask.any()))
        is_inside = ~region.find_outside(draws, log_densities)
        threshold = max(MISSED_MASS_THRESHOLD, MISSED_DRAW_COUNT_THRESHOLD / len(draws))
        threshold += OUTSIDE_DRAW_FACTOR * (1 - is_inside.mean())
        scan_budget = SCAN_BUDGET_FRACTION * evaluation_budget if uses_newton else evaluation_budget
        positions, log_masses, peaks = scan_lines(density, draws[is_inside], region, int(scan_budget), rng)
        estimates, components = [(positions, log_masses)], None
        if uses_newton:
            starts, fixed_mask = generate_starts(draws, start_count, rng)
            starts_in_draws = draws[rng.integers(len(draws), size=start_count // 10)]
            peaks = np.concatenate([chain_draws[:, -1], starts_in_draws, peaks[: start_count // 2]])
            components, is_relabeling = _search_components(
                density,
                np.concatenate([peaks, starts]),
                np.concatenate([np.zeros(peaks.shape, bool), fixed_mask]),
                draws,
                region,
                has_labels,
                rng,
            )
            estimates.append(_weigh_components(density, components, is_relabeling, draws, log_densities, region, rng))
            components = components.select_components(np.flatnonzero(~is_relabeling))
        positions, log_masses = max(
            (_drop_inaccurate(density, draws, *estimate) for estimate in estimates),
            key=lambda estimate: np.logaddexp.reduce(estimate[1]),
        )
        missed_fraction = float(1 / (1 + np.exp(-np.logaddexp.reduce(log_masses))))
    return Coverage(missed_fraction if missed_fraction > threshold else 0.0, positions, components)


def have_equal_modes(density: Density, positions: np.ndarray) -> bool:
    """Return whether two of the `positions` lead to distinct modes of equal density, as two labelings do."""
    if density.discrete_mask.any():
        return True  # the modes cannot be compared, so this does not rule out label switching
    modes = find_components(density, positions, np.zeros(positions.shape, bool))[1]
    log_densities = density.logp_grad(modes.means)[0]
    is_equal = abs(log_densities[:, None] - log_densities) < RELABELING_LOG_DENSITY_TOLERANCE
    return bool((is_equal & (modes.compute_squared_distances(modes.means) > 1)).any())


def _search_components(
    density: Density,
    starts: np.ndarray,
    fixed_mask: np.ndarray,
    draws: np.ndarray,
    region: VisitedRegion,
    has_labels: bool,
    rng: np.random.Generator,
) -> tuple[Mixture, np.ndarray]:
    """Return the distinct components that `starts` lead to, and a mask of those that relabel a visited mode."""
    profile_optima, modes = find_components(density, starts, fixed_mask)
    further_modes = extrapolate_modes(density, modes, len(starts) // 2, rng)
    profile_optima, modes = profile_optima.concatenate(further_modes), modes.concatenate(further_modes)
    log_densities = density.logp_grad(modes.means)[0]
    is_visited = ~region.find_outside(modes.means, log_densities) & np.isfinite(modes.log_weights)
    is_equivalent = abs(log_densities[:, None] - log_densities[is_visited]) < RELABELING_LOG_DENSITY_TOLERANCE
    if has_labels:  # a mode that differs only in signs is a symmetry of the continuous parameters
        magnitudes = abs(modes.means)
        is_equivalent &= ~np.isclose(magnitudes[:, None], magnitudes[is_visited], 1e-2, 1e-2).all(axis=2)
    else:
        sorted_means = np.sort(modes.means)
        is_equivalent &= np.isclose(sorted_means[:, None], sorted_means[is_visited], 1e-2, 1e-2).all(axis=2)
    # The mode of a hierarchical model has a higher density than any draw, so only the coordinates are compared here.
    images = restore_order(density, modes.means, log_densities, draws.mean(axis=0))
    is_outside, is_image_outside = (region.find_outside(x, np.full(len(x), -np.inf)) for x in (modes.means, images))
    is_relabeling = (is_equivalent.any(axis=1) & ~is_visited) | (is_outside & ~is_image_outside)
    # Where relabelings exist, a search that has not converged may be on its way to another one.
    is_usable = find_converged(density, modes) | is_visited | is_relabeling | ~is_relabeling.any()
    candidates, is_relabeling = modes.concatenate(profile_optima), np.tile(is_relabeling, 2)
    min_log_mass = modes.log_weights[is_visited].max(initial=-np.inf) + MIN_RELATIVE_LOG_MASS
    indices = np.flatnonzero((candidates.log_weights > min_log_mass) & np.tile(is_usable, 2))
    indices = indices[find_accurate(density, candidates.means[indices], draws)]
    indices = indices[select_distinct_components(candidates.select_components(indices))]
    return Mixture.from_draws(draws[None]).concatenate(candidates.select_components(indices)), np.append(
        False, is_relabeling[indices]
    )


def _weigh_components(
    density: Density,
    components: Mixture,
    is_relabeling: np.ndarray,
    draws: np.ndarray,
    draw_log_densities: np.ndarray,
    region: VisitedRegion,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of an importance sample that `draws` miss, and their log masses relative to `region`.

    A point is missed if it lies outside `region`, or in a mode between visited ones that has too few of the draws.
    """
    is_inside = ~region.find_outside(components.means, density.logp_grad(components.means)[0])
    is_inside[0] = True
    is_mode = find_converged(density, components) & ~is_relabeling
    is_mode[0] = False
    if (is_inside | is_relabeling).all() and is_mode.sum() < 2:
        return draws[:0], np.zeros(0)
    # Reciprocal importance sampling (Gelfand and Dey, 1994) errs towards too much visited mass.
    inside_components = components.select_components(np.flatnonzero(is_inside))
    log_ratios = np.logaddexp.reduce(inside_components.compute_component_log_densities(draws)) - draw_log_densities
    # The search started from these draws, so a component can sit on one of them and inflate its ratio.
    log_ratios = np.minimum(log_ratios, np.quantile(log_ratios, 1 - TRIMMED_FRACTION))
    visited_log_mass = np.log(len(draws) * len(inside_components)) - np.logaddexp.reduce(log_ratios)
    positions, log_densities, log_masses = components.draw_importance_sample(density, IMPORTANCE_DRAW_COUNT, rng)
    log_masses -= visited_log_mass
    draw_log_shares = components.compute_component_log_densities(draws)
    draw_shares = np.exp(draw_log_shares - np.logaddexp.reduce(draw_log_shares)).mean(axis=1)
    max_masses = OUTSIDE_DRAW_FACTOR * draw_shares + MISSED_DRAW_COUNT_THRESHOLD / len(draws)
    is_undersampled = is_mode & (draw_shares < TRIMMED_FRACTION) & (np.exp(log_masses).sum(axis=1) > max_masses)
    is_missed = (region.find_outside(positions, log_densities) | is_undersampled[:, None]) & ~is_relabeling[:, None]
    return positions, np.logaddexp.reduce(np.where(is_missed, log_masses, -np.inf))


def _drop_inaccurate(
    density: Density, draws: np.ndarray, positions: np.ndarray, log_masses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `positions` with any mass, heaviest first, without those where the density is inaccurate."""
    order = np.argsort(-log_masses)[: np.sum(log_masses > MIN_RELATIVE_LOG_MASS)]
    order = order[find_accurate(density, positions[order], draws)]
    return positions[order], log_masses[order]
