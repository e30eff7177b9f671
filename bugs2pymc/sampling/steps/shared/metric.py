"""The metric and step size of joint updates of continuous coordinates, and their adaptation.

In whitened coordinates z, `x = scale * (I + V' (S - I) V) z` for eigenvector rows V and their scales S.
"""

import math
from collections.abc import Callable

import numpy as np

from bugs2pymc.sampling.mass_matrix import MAX_RANK, MassMatrix
from bugs2pymc.sampling.steps.interface import Kernel
from bugs2pymc.sampling.steps.primitives import Record, build_dtype, jittable

INITIAL_STEP_SIZE = 0.1  # heuristic; dual averaging corrects it
# The usual dual averaging constants of NUTS: t0, 1 / gamma and kappa.
DUAL_AVERAGING_OFFSET, DUAL_AVERAGING_GAIN, DUAL_AVERAGING_DECAY = 10, 20.0, 0.75
MAX_LOG_STEP_SIZE = 20.0  # prevents overflow on a flat density

TUNING_DTYPE = build_dtype(
    "rank adaptation_count", "step_size target_accept log_step_center mean_accept_error mean_log_step"
)


class MetricKernel(Kernel):
    """The kernel `function(state, x, tunings, indices, scale, eigenvectors, *arrays)`; `tunings` has one row."""

    def __init__(
        self, function: Callable[..., None], indices: np.ndarray, target_accept: float, *arrays: np.ndarray
    ) -> None:
        tunings, size = np.zeros(1, TUNING_DTYPE), len(indices)
        self.tuning, self.indices, self.scale = tunings[0], indices, np.ones(size)
        self._eigenvectors = np.zeros((min(MAX_RANK, size), 2, size))
        self.tuning["target_accept"] = target_accept
        self._reset_dual_averaging(INITIAL_STEP_SIZE)
        super().__init__(function, tunings, indices, self.scale, self._eigenvectors, *arrays)

    def set_mass_matrix(self, mass_matrix: MassMatrix) -> None:
        scale, eigenvectors, eigenvector_scales = mass_matrix
        self.scale[:], self.tuning["rank"] = scale, len(eigenvectors)
        self._eigenvectors[: len(eigenvectors)] = np.stack(
            [eigenvectors, eigenvectors * (eigenvector_scales[:, None] - 1)], axis=1
        )
        self._reset_dual_averaging(0.5 * len(scale) ** -0.25)

    def finish_warmup(self) -> None:
        if self.tuning["adaptation_count"]:
            self.tuning["step_size"] = np.exp(self.tuning["mean_log_step"])

    def _reset_dual_averaging(self, step_size: float) -> None:
        tuning = self.tuning
        tuning["step_size"], tuning["log_step_center"] = step_size, np.log(2 * step_size)
        tuning["adaptation_count"] = tuning["mean_accept_error"] = tuning["mean_log_step"] = 0


@jittable
def apply_low_rank_factor(vector: np.ndarray, tuning: Record, eigenvectors: np.ndarray) -> None:
    """Scale `vector` in place. `eigenvectors[k, 0]` is a unit vector; `eigenvectors[k, 1]` is it times (scale - 1)."""
    size = eigenvectors.shape[2]
    for k in range(tuning.rank):
        projection = 0.0
        for i in range(size):
            projection += eigenvectors[k, 0, i] * vector[i]
        for i in range(size):
            vector[i] += projection * eigenvectors[k, 1, i]


@jittable
def adapt_step_size(tuning: Record, acceptance: float) -> None:
    """Take one step of dual averaging (Hoffman and Gelman, 2014)."""
    tuning.adaptation_count += 1
    count, accept_error = tuning.adaptation_count, tuning.target_accept - acceptance
    tuning.mean_accept_error += (accept_error - tuning.mean_accept_error) / (count + DUAL_AVERAGING_OFFSET)
    log_step = min(
        tuning.log_step_center - DUAL_AVERAGING_GAIN * math.sqrt(count) * tuning.mean_accept_error, MAX_LOG_STEP_SIZE
    )
    tuning.mean_log_step += (log_step - tuning.mean_log_step) * count**-DUAL_AVERAGING_DECAY
    tuning.step_size = math.exp(log_step)
