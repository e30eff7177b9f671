"""The proposals of global moves: steps that cross between modes and scales, where NUTS cannot."""

from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.dependencies import build_one_hot_matrix
from bugs2pymc.diagnostics.accuracy import find_accurate
from bugs2pymc.diagnostics.coverage import MAX_NEWTON_SIZE, Coverage
from bugs2pymc.diagnostics.line_scans import rank_coordinates
from bugs2pymc.initialization.mixture import Mixture
from bugs2pymc.initialization.multistart import select_distinct_components
from bugs2pymc.native import Density
from bugs2pymc.sampling.compound.bound_steps import BoundStep, bind_to_coordinates
from bugs2pymc.sampling.steps.interface import Assignment, StepMethod
from bugs2pymc.sampling.steps.mixture_jump import MixtureJump
from bugs2pymc.sampling.steps.nuts import Nuts
from bugs2pymc.sampling.steps.principal_directions import PrincipalDirections
from bugs2pymc.sampling.steps.shared.batches import UpdateBatch
from bugs2pymc.sampling.steps.slice_sampling import SliceSampling

# Each costs about six evaluations of the density in every iteration. Up to this size, the search covers all of them.
MAX_SLICED_COORDINATES = MAX_NEWTON_SIZE
# Heuristics that trade the fit of the mixture against time.
MOMENT_MATCHING_ROUNDS, MOMENT_MATCHING_DRAW_COUNT = 4, 200  # draws per component
MISSED_POSITION_COUNT = 10
JOINT_JUMP_COUNT = 8  # per iteration; heuristic: about the cost of one coordinate's slice step
# Proposing in proportion to the square root of a component's mass lets chains return from light ones often enough.
WEIGHT_EXPONENT = 0.5
MIN_RELATIVE_LOG_WEIGHT = -12.0  # a lighter component is never visited in a run of usual length
# Multiples of a coordinate's posterior scale. These components reach whatever the search did not, such as a vague slab.
DEFENSIVE_SCALES, DEFENSIVE_LOG_WEIGHTS = np.array([1, 10, 100, 1000]), np.log([0.3, 0.1, 0.05, 0.05])


@dataclass(frozen=True, eq=False)
class GlobalMoves:
    """`coordinates` get slice steps, and jumps from their `marginals`. The whole position gets jumps from `joint`."""

    coordinates: np.ndarray
    marginals: tuple[Mixture, ...]
    joint: Mixture | None

    def bind_steps(self, density: Density, has_planned_steps: bool) -> list[BoundStep]:
        """Return the steps that follow the planned ones, or that replace NUTS if they update every coordinate."""
        all_coordinates = np.arange(density.size)
        single_sites = UpdateBatch(build_one_hot_matrix(self.coordinates, density.size))
        steps: list[tuple[StepMethod, Assignment]] = [
            (SliceSampling(), Assignment(shared_nodes=self.coordinates, details=single_sites)),
            (MixtureJump(), Assignment(shared_nodes=self.coordinates, details=self.marginals)),
        ]
        if len(self.coordinates) > 1:
            steps.append((PrincipalDirections(), Assignment(shared_nodes=self.coordinates, details=self.coordinates)))
        if self.joint is not None:
            blocks = np.tile(all_coordinates, JOINT_JUMP_COUNT)
            steps.append((MixtureJump(), Assignment(shared_nodes=blocks, details=[self.joint] * JOINT_JUMP_COUNT)))
        if not has_planned_steps and len(self.coordinates) < density.size:
            steps.append((Nuts(), Assignment(all_coordinates)))
        return [bind_to_coordinates(method, assignment, density) for method, assignment in steps]


def build_global_moves(
    density: Density, draws: np.ndarray, coverage: Coverage, rng: np.random.Generator
) -> GlobalMoves:
    """Fit proposals to `draws` (draw, size) and to what the search beyond them found."""
    missed_positions = coverage.missed_positions[:MISSED_POSITION_COUNT]
    is_missed = ((missed_positions < draws.min(axis=0)) | (missed_positions > draws.max(axis=0))).any(axis=0)
    coordinates = rank_coordinates(density)
    if density.size > MAX_SLICED_COORDINATES:  # NUTS continues, and suffices for the elements of a long vector
        lengths = [position_slice.stop - position_slice.start for position_slice in density.slices.values()]
        is_sliced = is_missed | (np.repeat(lengths, lengths) <= MAX_SLICED_COORDINATES)
        coordinates = coordinates[is_sliced[coordinates]] if is_sliced[coordinates].any() else coordinates
    coordinates = coordinates[np.argsort(~is_missed[coordinates], kind="stable")][:MAX_SLICED_COORDINATES]
    joint = None if coverage.components is None else _fit_mixture(density, coverage.components, draws, rng)
    marginals = tuple(_build_marginal(k, draws[:, k], missed_positions[:, k], joint) for k in coordinates)
    return GlobalMoves(coordinates, marginals, joint)


def _fit_mixture(density: Density, mixture: Mixture, draws: np.ndarray, rng: np.random.Generator) -> Mixture:
    with np.errstate(all="ignore"):
        for _ in range(MOMENT_MATCHING_ROUNDS):
            positions, _, log_masses = mixture.draw_importance_sample(density, MOMENT_MATCHING_DRAW_COUNT, rng)
            mixture = mixture.match_moments(
                positions, np.where(find_accurate(density, positions, draws), log_masses, -np.inf)
            )
    log_weights = mixture.log_weights - mixture.log_weights.max()
    flattened = Mixture(mixture.means, mixture.factors, WEIGHT_EXPONENT * log_weights)
    return flattened.select_components(np.flatnonzero(log_weights > MIN_RELATIVE_LOG_WEIGHT))


def _build_marginal(coordinate: int, values: np.ndarray, missed_values: np.ndarray, joint: Mixture | None) -> Mixture:
    center, scale = values.mean(), values.std() or 1.0
    marginal = _build_univariate(
        np.full(len(DEFENSIVE_SCALES), center), scale * DEFENSIVE_SCALES, DEFENSIVE_LOG_WEIGHTS
    )
    if joint is None:
        scales = np.full(len(missed_values), scale)
        candidates = _build_univariate(missed_values, scales, np.full(len(scales), DEFENSIVE_LOG_WEIGHTS[1]))
    else:
        scales = np.linalg.norm(joint.factors[:, coordinate], axis=1)
        candidates = _build_univariate(joint.means[:, coordinate], scales, joint.log_weights)
    return marginal.concatenate(candidates.select_components(select_distinct_components(candidates)))


def _build_univariate(means: np.ndarray, scales: np.ndarray, log_weights: np.ndarray) -> Mixture:
    return Mixture(means[:, None], scales[:, None, None], log_weights)
