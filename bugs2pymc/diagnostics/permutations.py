"""Positions that only permute the elements of a variable in which the density is symmetric, as under `sort`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from bugs2pymc.native import Density

LOG_DENSITY_RELATIVE_TOLERANCE = 1e-10  # heuristic: well above the rounding error of the sum of the terms


def restore_order(density: Density, points: np.ndarray, log_densities: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return `points` with each variable's elements in the order of `origins`, where that keeps `log_densities`."""
    result, origins = points.copy(), np.broadcast_to(origins, points.shape)
    for variable_slice in density.slices.values():
        permuted_points, order = result.copy(), np.argsort(origins[:, variable_slice])
        np.put_along_axis(permuted_points[:, variable_slice], order, np.sort(result[:, variable_slice]), axis=1)
        rows = np.flatnonzero((permuted_points != result).any(axis=1) & np.isfinite(log_densities))
        if len(rows):
            permuted_log_densities = density.logp_grad(permuted_points[rows])[0]
            rows = rows[np.isclose(permuted_log_densities, log_densities[rows], LOG_DENSITY_RELATIVE_TOLERANCE)]
            result[rows] = permuted_points[rows]
    return result
