"""Evidence of an improper posterior: the marginal density of a node with a flat prior does not decay along a ray.

Chains can stay in a local mode and agree, although the mass beyond it is infinite. So each such node is moved far out
in both directions. At each offset, the ELBO of the other coordinates bounds the marginal density from below.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import cast

import numpy as np

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.initialization.mode_search import LaplaceApproximation, estimate_elbo, find_mode
from bugs2pymc.ir.editing import collect_accessed_indices, find_definitions
from bugs2pymc.ir.expressions import ArrayAccess, Const, collect_accesses
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.library.domains import POSITIVE
from bugs2pymc.native import Density

# Heuristics that bound the cost to a few thousand gradients for each coordinate.
MAX_TESTED_COORDINATES = 12
MAX_MODE_SEARCH_ROUNDS = 6
MAX_LOG_DENSITY_DROP = 1e4  # a normal marginal falls this far in 141 standard deviations
# Heuristic: a ray this long, in unconstrained units or standard deviations, passes any plateau of a proper posterior.
MIN_RAY_LENGTH, MIN_RAY_LENGTH_SDS = 1e6, 100
MAX_OFFSET_RANGE = 1e8  # the ratio of the last offset to the first
OFFSET_GROWTH_FACTORS = (4, 2, 1.4, 1.2)  # each applies until its next step would leave the accurate range
# A ray ends where a precision or rate has changed by this factor: soon after, rounding error dominates the density.
MAX_SCALE_PARAMETER_RATIO = 1e10
COMPARISON_OFFSET_RATIO = 0.7  # heuristic: far enough from the ray's end to measure decay, yet in the same tail


@dataclass(frozen=True)
class _ConditionalDensity:
    """A view of `density` that holds `coordinate` and `fixed_mask` constant, as mode search does with discrete ones."""

    density: Density
    coordinate: int
    fixed_mask: np.ndarray

    @property
    def size(self) -> int:
        return self.density.size

    @property
    def discrete_mask(self) -> np.ndarray:
        return self.density.discrete_mask | self.fixed_mask | (np.arange(self.size) == self.coordinate)

    @property
    def slices(self) -> dict[str, slice]:
        return self.density.slices

    def logp_grad(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_density, gradient = self.density.logp_grad(x)
        gradient[..., self.discrete_mask] = 0
        return log_density, gradient


def describe_improper_posterior(
    graph: Graph,
    density: Density,
    free_variables: Mapping[str, ArrayAccess],
    cut_mask: np.ndarray,
    positions: np.ndarray,
    initial_positions: np.ndarray,
    recover_values: Callable[[np.ndarray], ValueStore],
) -> str:
    """Return a problem message if there is evidence that the posterior of `graph` is improper, and "" otherwise.

    `positions` holds draws, shaped (count, size). `recover_values` maps positions to the latent nodes of `graph`.
    `cut_mask` marks the coordinates that hold values of `cut()`, on which their stage is conditional.
    """
    labels = _find_flat_coordinates(graph, density, free_variables)
    if not labels:
        return ""
    if abs(positions).max() > MIN_RAY_LENGTH * (1 + abs(initial_positions).max()):
        positions = initial_positions  # the chains have drifted to where rounding error dominates the density
    compute_log_scales = _build_log_scale_function(graph, recover_values)
    with np.errstate(all="ignore"):
        sds = np.ptp(positions, axis=0) / 4  # unlike the variance, the range does not overflow
        for coordinate in list(labels)[:MAX_TESTED_COORDINATES]:
            start = positions[np.argmin(abs(positions[:, coordinate]))]
            for sign, direction in ((-1, "decreases"), (1, "increases")):
                ray = _Ray(_ConditionalDensity(density, coordinate, cut_mask), start, sign, compute_log_scales)
                if ray.has_infinite_mass(sds[coordinate] or 1.0):
                    return (
                        f"the posterior may be improper: {labels[coordinate]} has a flat prior, and its density does "
                        f"not fall off as it {direction}; give it a proper prior"
                    )
    return ""


def _find_flat_coordinates(graph: Graph, density: Density, free_variables: Mapping[str, ArrayAccess]) -> dict[int, str]:
    """Return the name of each coordinate whose prior in `graph` is flat, with those of the smallest arrays first."""
    labels = {}
    for name, access in sorted(free_variables.items(), key=lambda item: item[1].flat_indices.size):
        flat_indices = access.flat_indices.ravel()
        for statement, indices, _ in find_definitions(graph, access.name, flat_indices):
            if isinstance(statement, Stochastic) and statement.distribution.family.is_flat:
                for index in indices[:MAX_TESTED_COORDINATES]:
                    labels[density.slices[name].start + index] = graph.arrays[access.name].format_element(
                        flat_indices[index]
                    )
    return labels


def _build_log_scale_function(
    graph: Graph, recover_values: Callable[[np.ndarray], ValueStore]
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a position to the logarithm of every random parameter that must be positive."""
    exprs = [
        arg
        for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT)
        for param, arg in zip(statement.distribution.family.params, statement.distribution.args, strict=True)
        if param.domain is POSITIVE and not isinstance(arg, Const)
    ]
    plan = EvaluationPlan(graph, collect_accessed_indices(collect_accesses(*exprs)))

    def compute_log_scales(position: np.ndarray) -> np.ndarray:
        if not exprs:
            return np.zeros(0)
        values = recover_values(position[None])
        values.graph = graph
        plan.evaluate_steps(values)
        return np.log(np.concatenate([evaluate_expr(expr, values).ravel() for expr in exprs]))

    return compute_log_scales


class _Ray:
    """The conditional modes at increasing offsets of one coordinate from `start`, in the direction `sign`."""

    def __init__(
        self,
        density: _ConditionalDensity,
        start: np.ndarray,
        sign: int,
        compute_log_scales: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._density, self._compute_log_scales = density, compute_log_scales
        self._offset, self._mode = 0.0, self._find_conditional_mode(start)
        self._slope = sign * np.eye(1, density.size, density.coordinate)[0]  # of the mode, with respect to the offset

    def has_infinite_mass(self, sd: float) -> bool:
        """Return whether the marginal density decays no faster than 1 / offset at the end of the ray."""
        initial_log_mass, initial_log_scales = self._mode.log_mass, self._compute_log_scales(self._mode.position)
        length = max(MIN_RAY_LENGTH, MIN_RAY_LENGTH_SDS * sd)
        min_offset = max(min(sd, 1), length / MAX_OFFSET_RANGE)
        for growth_factor in OFFSET_GROWTH_FACTORS:
            while self._offset < length:
                offset = growth_factor * max(self._offset, min_offset)
                log_scales = self._compute_log_scales(self._extrapolate_mode(offset))
                if (abs(log_scales - initial_log_scales) > np.log(MAX_SCALE_PARAMETER_RATIO)).any():
                    break
                self._move_to(offset)
                if not self._mode.log_mass > initial_log_mass - MAX_LOG_DENSITY_DROP:
                    return False
        if not self._offset:
            return False
        final_log_mass = self._mode.log_mass
        self._move_to(COMPARISON_OFFSET_RATIO * self._offset)
        return bool(np.log(COMPARISON_OFFSET_RATIO) < final_log_mass - self._mode.log_mass < MAX_LOG_DENSITY_DROP)

    def _extrapolate_mode(self, offset: float) -> np.ndarray:
        return self._mode.position + (offset - self._offset) * self._slope

    def _move_to(self, offset: float) -> None:
        # The other coordinates either follow a ridge, or stay where they are.
        starts = np.array([self._extrapolate_mode(offset), self._mode.position])
        starts[1, self._density.coordinate] = starts[0, self._density.coordinate]
        mode = self._find_conditional_mode(starts[np.argmax(self._density.logp_grad(starts)[0])])
        if not mode.log_mass >= mode.log_density + self._compute_log_volume() - mode.position.size:
            # Where the likelihood saturates, its curvature vanishes, and the previous covariance is a better guess.
            previous_shape = replace(
                mode,
                covariance_factor=self._mode.covariance_factor,
                log_mass=mode.log_density + self._compute_log_volume(),
            )
            mode = max(mode, estimate_elbo(cast("Density", self._density), previous_shape), key=attrgetter("log_mass"))
        self._slope = (mode.position - self._mode.position) / (offset - self._offset)
        self._offset, self._mode = offset, mode

    def _compute_log_volume(self) -> float:
        factor = self._mode.covariance_factor[~self._density.discrete_mask]
        return float(np.log(factor).sum() if factor.ndim == 1 else np.linalg.slogdet(factor @ factor.T)[1] / 2)

    def _find_conditional_mode(self, position: np.ndarray) -> LaplaceApproximation:
        return find_mode(cast("Density", self._density), position, MAX_MODE_SEARCH_ROUNDS)
