"""Metropolis proposals for the few nodes outside a Gaussian block.

A jump redraws the component and the residuals of the fitted approximation or, if too few such jumps are accepted, a
random subset of them. The other proposals are random walks along one direction, for regions that the fit misses.
"""

import math
from collections.abc import Sequence

import numpy as np

from bugs2pymc.sampling.steps.gaussian.marginal_approximation import (
    FIRST_SCORE,
    KNOT_COUNT,
    KNOT_SPACING,
    LOGISTIC_DEVIATION,
    MAX_COMPONENT_COUNT,
    estimate_covariance,
    fit_knots,
    fit_score_mixture,
)
from bugs2pymc.sampling.steps.primitives import (
    Record,
    build_dtype,
    draw_index,
    draw_normal,
    draw_uniform,
    jittable,
    logaddexp,
)

JUMP_FRACTION = 0.85  # heuristic: jumps are several times more efficient than walks, where they work
WALK_TARGET_ACCEPT, WALK_SCALE = 0.44, 2.4  # optimal for a univariate normal
JUMP_TARGET_ACCEPT = 0.3  # heuristic: smaller subsets are accepted more often, and move less
INITIAL_WALK_SCALE = 0.5  # heuristic; adaptation corrects it
MAX_SUBSET_FRACTION = 1.5  # heuristic: at this mean, a third of the jumps are still partial
# Heuristic: the gains of adaptation begin as if this many moves had been made, and fall with their square root.
WALK_GAIN_OFFSET, JUMP_GAIN_OFFSET = 4, 100
# The proposals of one iteration move the slowest coordinate by 2 variances, as an independent draw does, and by this
# much more for each coordinate. Heuristic: with more coordinates, a chain waits longer where the fit is poor.
INDEPENDENT_SQUARED_JUMP, EXTRA_SQUARED_JUMP = 2.0, 0.2
INITIAL_PROPOSALS_PER_COORDINATE = 2  # heuristic: warm-up time against its draws
# Heuristic. If the block is only approximately whitened, slow progress may come from conditioning on it, not the fit.
MAX_MARGINAL_PROPOSALS_PER_COORDINATE, MAX_CONDITIONAL_PROPOSALS_PER_COORDINATE = 8, 2
MIN_DRAWS_PER_COORDINATE = 3  # heuristic: fewer draws give no useful covariance
JUMP = -1  # a move, like the index of a walk's direction

SETTINGS_DTYPE = build_dtype("proposal_count attempt_count component_count", "jump_fraction subset_fraction")
COORDINATE_DTYPE = build_dtype("index", "value origin residual walk_scale squared_jump")
# `matrices[c]` has the factor of component `c`, then a column with its mean and one with its log weight.
MEAN_COLUMN, LOG_WEIGHT_COLUMN = -2, -1
WALK_MATRIX = MAX_COMPONENT_COUNT + 1  # its columns are the directions of the walks


class HyperparameterMoves:
    """`arrays` are the arguments of `propose_move`. `indices` are those of the hyperparameters in the position."""

    def __init__(self, indices: np.ndarray, is_marginal: bool) -> None:
        size = len(indices)
        self._max_proposal_count = size * (
            MAX_MARGINAL_PROPOSALS_PER_COORDINATE if is_marginal else MAX_CONDITIONAL_PROPOSALS_PER_COORDINATE
        )
        self._settings, self._coordinates = np.zeros(1, SETTINGS_DTYPE), np.zeros(size, COORDINATE_DTYPE)
        self._settings["proposal_count"], self._settings["subset_fraction"] = INITIAL_PROPOSALS_PER_COORDINATE * size, 1
        self._coordinates["index"], self._coordinates["walk_scale"] = indices, INITIAL_WALK_SCALE
        self._matrices, self._knots = (
            np.array([np.eye(size, size + 2)] * (WALK_MATRIX + 1)),
            np.zeros((size, KNOT_COUNT)),
        )
        self.arrays = (self._settings, self._coordinates, self._matrices, self._knots)
        self._windows: list[np.ndarray] = []
        self._variances = np.ones(size)

    def adapt_to_windows(self, windows: Sequence[np.ndarray]) -> None:
        """Fit the proposals to the positions of all chains: one alone often misses a tail with a tenth of the mass."""
        self._windows.append(np.concatenate([positions[:, self._coordinates["index"]] for positions in windows]))
        draws = np.concatenate(self._windows[(len(self._windows) + 1) // 3 :])  # the first windows may be transient
        draw_count, size = draws.shape
        if not size or draw_count < MIN_DRAWS_PER_COORDINATE * size or len(self._windows) == 1:
            return
        if not (np.isfinite(variances := draws.var(axis=0)).all() and np.ptp(draws, axis=0).all()):
            return
        self._variances = variances
        self.choose_proposal_count()
        self._knots[:] = fit_knots(draws)
        mixture = fit_score_mixture(draws, self._knots)
        components = self._matrices[: len(mixture.means)]
        components[..., :size] = mixture.factors / LOGISTIC_DEVIATION
        components[..., MEAN_COLUMN], components[..., LOG_WEIGHT_COLUMN] = mixture.means, mixture.log_weights[:, None]
        self._matrices[WALK_MATRIX, :, :size] = np.linalg.cholesky(estimate_covariance(draws))
        self._coordinates["walk_scale"] = WALK_SCALE
        self._settings["jump_fraction"], self._settings["component_count"] = JUMP_FRACTION, len(components)

    def choose_proposal_count(self) -> None:
        """Set the number of proposals in an iteration from their effect since the last call."""
        settings, size = self._settings[0], len(self._coordinates)
        if settings["jump_fraction"] and settings["attempt_count"]:
            squared_jump = np.min(self._coordinates["squared_jump"] / self._variances) / settings["attempt_count"]
            target = INDEPENDENT_SQUARED_JUMP + EXTRA_SQUARED_JUMP * size
            min_squared_jump = target / self._max_proposal_count
            settings["proposal_count"] = max(round(target / max(squared_jump, min_squared_jump)), 1)
        settings["attempt_count"] = self._coordinates["squared_jump"] = 0


@jittable
def _evaluate_component(component: int, coordinates: np.ndarray, matrices: np.ndarray, knots: np.ndarray) -> float:
    """Set each `residual` from the values, and return their weighted log density, up to a constant."""
    log_density = matrices[component, 0, LOG_WEIGHT_COLUMN]
    for i in range(len(coordinates)):
        value, k = coordinates[i].value, 0
        while k < KNOT_COUNT - 2 and value > knots[i, k + 1]:
            k += 1
        width, scale = knots[i, k + 1] - knots[i, k], matrices[component, i, i]
        residual = (
            FIRST_SCORE + KNOT_SPACING * (k + (value - knots[i, k]) / width) - matrices[component, i, MEAN_COLUMN]
        )
        for j in range(i):
            residual -= matrices[component, i, j] * coordinates[j].residual
        coordinates[i].residual = residual = residual / scale
        denominator = 1 + math.exp(-abs(residual))
        log_density -= abs(residual) + math.log(width * scale * denominator * denominator)
    return log_density


@jittable
def _evaluate_mixture(
    state: Record, count: int, coordinates: np.ndarray, matrices: np.ndarray, knots: np.ndarray
) -> tuple[int, float]:
    """Return a draw of the component given the values, and their log density."""
    component, total = 0, -math.inf
    for c in range(count):
        log_density = _evaluate_component(c, coordinates, matrices, knots)
        total = logaddexp(total, log_density)
        if draw_uniform(state) <= math.exp(log_density - total):
            component = c
    return component, total


@jittable
def propose_move(
    state: Record, x: np.ndarray, settings: Record, coordinates: np.ndarray, matrices: np.ndarray, knots: np.ndarray
) -> tuple[int, float]:
    """Change the hyperparameters in `x`. Return the move, and the log ratio of its reverse and forward densities."""
    size, log_ratio = len(coordinates), 0.0
    for i in range(size):
        coordinates[i].origin = coordinates[i].value = x[coordinates[i].index]
    move = draw_index(state, size)
    if draw_uniform(state) > settings.jump_fraction:
        step = coordinates[move].walk_scale * draw_normal(state)
        for i in range(size):
            coordinates[i].value += step * matrices[WALK_MATRIX, i, move]
    else:
        component, log_ratio = _evaluate_mixture(state, settings.component_count, coordinates, matrices, knots)
        _evaluate_component(component, coordinates, matrices, knots)
        # Partial jumps leave a point that the fit underrates much sooner than whole ones.
        fraction = 2 * draw_uniform(state) * settings.subset_fraction
        if draw_uniform(state) <= fraction:
            remainder = draw_uniform(state)
            for c in range(settings.component_count):
                component = c if remainder > 0 else component
                remainder -= math.exp(matrices[c, 0, LOG_WEIGHT_COLUMN])
        for i in range(size):
            if i == move or draw_uniform(state) <= fraction:
                coordinates[i].residual = math.log(1 / draw_uniform(state) - 1)
            score, k = matrices[component, i, MEAN_COLUMN], 0
            for j in range(i + 1):
                score += matrices[component, i, j] * coordinates[j].residual
            offset = (score - FIRST_SCORE) / KNOT_SPACING
            while k < KNOT_COUNT - 2 and offset > k + 1:
                k += 1
            coordinates[i].value = knots[i, k] + (offset - k) * (knots[i, k + 1] - knots[i, k])
        move = JUMP
        log_ratio -= _evaluate_mixture(state, settings.component_count, coordinates, matrices, knots)[1]
    for i in range(size):
        x[coordinates[i].index] = coordinates[i].value
    return move, log_ratio


@jittable
def finish_move(
    state: Record, x: np.ndarray, settings: Record, coordinates: np.ndarray, move: int, is_accepted: bool
) -> None:
    """Undo a rejected move. In warm-up, adapt the size of its kind."""
    for i in range(len(coordinates)):
        if is_accepted:
            distance = coordinates[i].value - coordinates[i].origin
            coordinates[i].squared_jump += distance * distance
        else:
            x[coordinates[i].index] = coordinates[i].origin
    settings.attempt_count += 1
    if state.is_adapting and move == JUMP:
        change = math.exp((is_accepted - JUMP_TARGET_ACCEPT) / math.sqrt(JUMP_GAIN_OFFSET + settings.attempt_count))
        settings.subset_fraction = min(settings.subset_fraction * change, MAX_SUBSET_FRACTION)
    elif state.is_adapting:
        gain = math.sqrt(WALK_GAIN_OFFSET / (WALK_GAIN_OFFSET + settings.attempt_count / len(coordinates)))
        coordinates[move].walk_scale *= math.exp((is_accepted - WALK_TARGET_ACCEPT) * gain)
