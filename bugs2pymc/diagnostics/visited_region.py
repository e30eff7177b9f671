"""The region of the position space that a set of draws covers."""

import numpy as np

from bugs2pymc.initialization.mixture import Mixture

RANGE_MARGIN = 0.25  # of a feature's range, added on each side: normal draws then span over 4 standard deviations
# Heuristic: a region that this few of the draws reach is treated as not visited, so its mass is checked.
TRIMMED_FRACTION = 0.005
LOG_DENSITY_MARGIN = 1.0  # heuristic: keeps the top of a mode inside when few draws come near it

# Heuristic: a point or component with less log mass than this, relative to the region, is far below any threshold.
MIN_RELATIVE_LOG_MASS = -12.0


class VisitedRegion:
    """The range of `draws`, with a margin, in each coordinate and the log density, and along the principal axes.

    The upper limit on the log density excludes a narrow mode that lies among the draws.
    """

    def __init__(
        self, draws: np.ndarray, log_densities: np.ndarray, has_axes: bool, has_discrete: bool = False
    ) -> None:
        self.whitening = np.linalg.inv(Mixture.from_draws(draws[None]).factors[0]).T if has_axes else None
        features = self._compute_features(draws, log_densities)
        # The coordinates share the trimming, so that the share of the draws outside does not grow with the dimension.
        trimmed_fraction = TRIMMED_FRACTION / draws.shape[1]
        lower, upper = np.quantile(features, [trimmed_fraction, 1 - trimmed_fraction], axis=0)
        self.lower, self.upper = lower - RANGE_MARGIN * (upper - lower), upper + RANGE_MARGIN * (upper - lower)
        self.lower[-1] = -np.inf  # a low density alone is a tail, which the other features bound
        # The log density is skewed to the left, so its margin follows the upper half of its range.
        median, top = np.quantile(log_densities, [0.5, 1 - TRIMMED_FRACTION])
        top = log_densities.max() if has_discrete else top  # a rare discrete state can have the highest density
        self.upper[-1] = top + 2 * RANGE_MARGIN * (top - median) + LOG_DENSITY_MARGIN

    def _compute_features(self, positions: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
        axes = [] if self.whitening is None else [positions @ self.whitening]
        return np.column_stack([positions, *axes, log_densities])

    def find_outside(self, positions: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
        features = self._compute_features(positions, log_densities)
        return ((features < self.lower) | (features > self.upper)).any(axis=1)
