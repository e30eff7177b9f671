"""A bijection between the real line and an interval, for each element of a vector."""

import numpy as np
from scipy import special


class IntervalTransform:
    """The identity, log or logit transform, by which of `lower` and `upper` are finite. Elements are the last axis."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
        self._two_sided, self._one_sided = np.flatnonzero(has_lower & has_upper), np.flatnonzero(has_lower ^ has_upper)
        self._lower, self._width = lower[self._two_sided], upper[self._two_sided] - lower[self._two_sided]
        self._bound = np.where(has_lower, lower, upper)[self._one_sided]
        self._sign = np.where(has_lower, 1, -1)[self._one_sided]

    @np.errstate(over="ignore")
    def to_constrained(self, unconstrained_values: np.ndarray) -> np.ndarray:
        values = np.array(unconstrained_values, dtype=float)
        values[..., self._two_sided] = self._lower + self._width * special.expit(values[..., self._two_sided])
        values[..., self._one_sided] = self._bound + self._sign * np.exp(values[..., self._one_sided])
        return values

    @np.errstate(divide="ignore", invalid="ignore")
    def to_unconstrained(self, constrained_values: np.ndarray) -> np.ndarray:
        values = np.array(constrained_values, dtype=float)
        values[..., self._two_sided] = special.logit((values[..., self._two_sided] - self._lower) / self._width)
        values[..., self._one_sided] = np.log(self._sign * (values[..., self._one_sided] - self._bound))
        return values

    def compute_log_jacobian(self, unconstrained_values: np.ndarray) -> np.ndarray:
        """Return the log absolute derivative of `to_constrained`, for each element."""
        log_jacobian, logits = np.zeros(unconstrained_values.shape), unconstrained_values[..., self._two_sided]
        log_jacobian[..., self._two_sided] = np.log(self._width) + 2 * special.log_expit(logits) - logits
        log_jacobian[..., self._one_sided] = unconstrained_values[..., self._one_sided]
        return log_jacobian
