"""The mass outside the visited region, by integration along single coordinates through some of the draws.

Averaged over the draws, the conditional odds of lying outside the region equal the marginal odds, in any dimension.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.diagnostics.permutations import restore_order
from bugs2pymc.diagnostics.visited_region import MIN_RELATIVE_LOG_MASS, VisitedRegion
from bugs2pymc.initialization.multistart import generate_candidate_values

if TYPE_CHECKING:
    from bugs2pymc.native import Density

# Heuristics that trade the chance of finding a mode against time.
STRATUM_COUNT, MAX_LINES_PER_COORDINATE = 32, 16
# The odds of a line have a heavy tail, so one unusual draw can dominate a mean of few lines. The coordinates with the
# highest odds above this, a third of the threshold for a restart, get further sets of lines. The counts are heuristics.
MIN_REFINED_ODDS = 0.001
MAX_REFINED_COORDINATES, MAX_REFINEMENT_COUNT = 3, 8


@dataclass(frozen=True, eq=False)
class _Scan:
    """Lines along one coordinate: their points outside the region with their log odds, and their other local maxima."""

    coordinate: int
    line_count: int
    outside_points: np.ndarray
    log_odds: np.ndarray
    peaks: np.ndarray
    peak_log_densities: np.ndarray


def rank_coordinates(density: Density) -> np.ndarray:
    """Return the continuous coordinates, those of short variables first: they are the top-level parameters."""
    slices = sorted(density.slices.values(), key=lambda position_slice: position_slice.stop - position_slice.start)
    coordinates = np.concatenate([np.arange(density.size)[position_slice] for position_slice in slices])
    return coordinates[~density.discrete_mask[coordinates]]


def scan_lines(
    density: Density, draws: np.ndarray, region: VisitedRegion, evaluation_budget: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return points outside `region`, their shares of its log odds, and the lines' local maxima in decreasing order."""
    total_line_count = max(evaluation_budget // (3 * STRATUM_COUNT), 1)
    coordinates = rank_coordinates(density)
    line_count = int(np.clip(total_line_count // len(coordinates), 1, MAX_LINES_PER_COORDINATE))
    scans = [_scan_coordinate(density, draws, region, k, line_count, rng) for k in coordinates[:total_line_count]]
    peaks = np.concatenate([scan.peaks for scan in scans])
    heights = np.concatenate([scan.peak_log_densities for scan in scans])
    for scan in sorted(scans, key=lambda scan: -_compute_mean_odds([scan]))[:MAX_REFINED_COORDINATES]:
        pooled_scans = [scan]
        while _compute_mean_odds(pooled_scans) > MIN_REFINED_ODDS and len(pooled_scans) <= MAX_REFINEMENT_COUNT:
            pooled_scans.append(
                _scan_coordinate(density, draws, region, scan.coordinate, MAX_LINES_PER_COORDINATE, rng)
            )
        scans += pooled_scans[1:]
    line_counts = np.bincount([scan.coordinate for scan in scans], [scan.line_count for scan in scans])
    return (
        np.concatenate([scan.outside_points for scan in scans]),
        np.concatenate([scan.log_odds - np.log(line_counts[scan.coordinate]) for scan in scans]),
        peaks[np.lexsort([-heights, ~region.find_outside(peaks, heights)])],
    )


def _compute_mean_odds(scans: list[_Scan]) -> float:
    return sum(np.exp(scan.log_odds).sum() for scan in scans) / sum(scan.line_count for scan in scans)


def _scan_coordinate(
    density: Density,
    draws: np.ndarray,
    region: VisitedRegion,
    coordinate: int,
    line_count: int,
    rng: np.random.Generator,
) -> _Scan:
    origins = draws[rng.integers(len(draws), size=line_count)]
    centers = origins[:, coordinate]
    values = generate_candidate_values(centers, np.full(line_count, draws[:, coordinate].std()), STRATUM_COUNT, rng)
    values = np.sort(np.column_stack([values, centers]))
    points = np.repeat(origins, values.shape[1], axis=0)
    points[:, coordinate] = values.ravel()
    log_densities = density.logp_grad(points)[0]
    is_outside = region.find_outside(points, log_densities)
    lines = log_densities.reshape(values.shape)
    inside_lines = np.where(is_outside.reshape(lines.shape), -np.inf, lines)
    inside_log_masses = np.logaddexp.reduce(inside_lines + np.log(np.gradient(values, axis=1)), axis=1)
    # A point outside counts for its shorter gap: across the longer one, a tail may have decayed.
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    log_odds = (lines + np.log(np.minimum(gaps[:, 1:], gaps[:, :-1])) - inside_log_masses[:, None]).ravel()
    indices = np.flatnonzero(is_outside & (log_odds > MIN_RELATIVE_LOG_MASS))
    images = restore_order(density, points[indices], log_densities[indices], origins[indices // values.shape[1]])
    indices = indices[region.find_outside(images, log_densities[indices])]
    is_peak = (lines > np.roll(lines, 1, axis=1)) & (lines > np.roll(lines, -1, axis=1))
    is_peak[np.arange(line_count), abs(values - centers[:, None]).argmin(axis=1)] = False
    return _Scan(coordinate, line_count, points[indices], log_odds[indices], points[is_peak.ravel()], lines[is_peak])
