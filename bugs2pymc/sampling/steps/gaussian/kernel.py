"""The kernel: Metropolis moves of the hyperparameters at a fixed `z`, then an update of `z`.

Every move is accepted on the model's own density. The quadratic form only defines the map from `z` to the block, so
an inaccurate one costs efficiency and not exactness. If it is exact, the moves see the marginal density.
"""

import math
from collections.abc import Sequence

import numpy as np

from bugs2pymc.patterns.quadratic_form import UNIT_INDEX
from bugs2pymc.sampling.steps.gaussian.hyperparameter_moves import HyperparameterMoves, finish_move, propose_move
from bugs2pymc.sampling.steps.gaussian.layout import BlockLayout
from bugs2pymc.sampling.steps.gaussian.whitening import (
    factorize_matrix,
    project_vector,
    read_block,
    solve_lower,
    write_block,
)
from bugs2pymc.sampling.steps.interface import KernelContext, PoolingKernel
from bugs2pymc.sampling.steps.primitives import (
    Record,
    build_dtype,
    draw_normal,
    draw_uniform,
    evaluate_gradient,
    evaluate_log_density,
    evaluate_outputs,
    jittable,
)

TRAJECTORY_ANGLE = math.pi / 2  # after it, a standard normal is independent of its start
TARGET_ACCEPT = 0.9  # heuristic: a step costs much less than a factorization
INITIAL_STEP_SIZE, MAX_STEP_COUNT = 0.3, 40  # heuristic; adaptation corrects the first
STEP_JITTER = 0.3  # relative; heuristic: avoids resonance with the residual force
MAX_FITTED_DRAW_COUNT = 12  # heuristic: the accuracy of the pseudo-observations against the time of their fit

_TUNING_DTYPE = build_dtype("adaptation_count", "step_size", "is_exact is_factor_valid")
Z_ROW, TRIAL_ROW, MOMENTUM_ROW, WORK_ROW = range(4)  # of `vectors`


class GaussianBlockKernel(PoolingKernel):
    def __init__(self, layout: BlockLayout, hyperparameter_nodes: np.ndarray, model: KernelContext) -> None:
        self._layout, self._model = layout, model
        self._tuning = np.zeros(1, _TUNING_DTYPE)
        self._tuning["is_exact"] = is_exact = not layout.pseudo_observations.count
        self._moves = HyperparameterMoves(np.sort(model.get_position_indices(hyperparameter_nodes)), is_exact)
        self._tuning["step_size"] = TRAJECTORY_ANGLE if is_exact else INITIAL_STEP_SIZE
        symbolic, (products, targets) = layout.symbolic, layout.assembly
        self._weights = np.zeros(len(targets))
        factor_values = np.ones((2, layout.form.factor_count))
        indices = (products, targets, symbolic.column_starts, symbolic.rows, *symbolic.updates, *layout.constraints)
        super().__init__(
            _update_block,
            self._tuning,
            *self._moves.arrays,
            factor_values,
            np.zeros(len(products)),
            self._weights,
            *np.zeros((2, layout.factor_length)),
            np.zeros((WORK_ROW + 1, symbolic.size)),
            np.zeros(model.density.size),
            layout.find_coordinates(model),
            *(np.ascontiguousarray(array, np.uint32) for array in indices),
        )

    def initialize_at_position(self, position: np.ndarray) -> None:
        self._fit_weights(position[None])

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        if not self._tuning["is_exact"][0]:
            self._fit_weights(positions[:: -math.ceil(len(positions) / MAX_FITTED_DRAW_COUNT)])

    def adapt_to_pooled_windows(self, windows: Sequence[np.ndarray]) -> None:
        self._moves.adapt_to_windows(windows)

    def finish_warmup(self) -> None:
        self._moves.choose_proposal_count()

    def _fit_weights(self, positions: np.ndarray) -> None:
        values = self._model.compute_latent_values(self._layout.block.graph, positions)
        self._weights[:] = self._layout.form.compute_weights(*self._layout.pseudo_observations.fit_to_draws(values))
        self._tuning["is_factor_valid"] = self._tuning["adaptation_count"] = 0


@jittable
def _copy_vector(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@jittable
def _update_block(
    state: Record,
    x: np.ndarray,
    tunings: np.ndarray,
    move_settings: np.ndarray,
    hyperparameters: np.ndarray,
    move_matrices: np.ndarray,
    knots: np.ndarray,
    factor_values: np.ndarray,
    coefficients: np.ndarray,
    weights: np.ndarray,
    factor: np.ndarray,
    saved_factor: np.ndarray,
    vectors: np.ndarray,
    gradient: np.ndarray,
    coordinates: np.ndarray,
    products: np.ndarray,
    targets: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    update_starts: np.ndarray,
    updates: np.ndarray,
    member_starts: np.ndarray,
    members: np.ndarray,
) -> None:
    tuning, settings, values, saved_values = tunings[0], move_settings[0], factor_values[0], factor_values[1]
    z, trial, momentum, work = vectors[Z_ROW], vectors[TRIAL_ROW], vectors[MOMENTUM_ROW], vectors[WORK_ROW]
    size, entry_count, constraint_count = len(z), len(rows), len(member_starts) - 1

    # Round 0 finds `z` at the current hyperparameters. Each later round is a proposal.
    log_target, move, log_ratio = 0.0, 0, 0.0
    for round_index in range(settings.proposal_count + 1):
        if round_index:
            move, log_ratio = propose_move(state, x, settings, hyperparameters, move_matrices, knots)
        if len(values) > UNIT_INDEX + 1:  # without outputs there is no entry point
            evaluate_outputs(state, x, values[UNIT_INDEX + 1 :])
        is_cached = tuning.is_factor_valid and not round_index
        for i in range(len(values)):
            is_cached &= values[i] == saved_values[i]
        if not is_cached:
            _assemble_matrix(values, products, coefficients, targets, weights, factor)
            factor[len(factor) - 1] = factorize_matrix(factor, starts, rows, update_starts, updates, work)
            _factorize_constraints(factor, starts, rows, member_starts, members, work)
        if not round_index:
            read_block(x, coordinates, member_starts, members, work)
            _whiten_block(state, work, factor, starts, rows, constraint_count, z)
        proposed = write_block(x, z, factor, starts, rows, coordinates, member_starts, members, work)
        proposed += evaluate_log_density(state, x)
        is_accepted = not round_index or math.log(draw_uniform(state)) < proposed - log_target + log_ratio
        if round_index:
            finish_move(state, x, settings, hyperparameters, move, is_accepted)
        if is_accepted:
            log_target = proposed
            if not is_cached:
                _copy_vector(factor, saved_factor)
                _copy_vector(values, saved_values)
        if state.should_stop or round_index == settings.proposal_count:
            if not is_accepted:
                _copy_vector(saved_factor, factor)
            break
    tuning.is_factor_valid = True

    # HMC that solves the standard normal part exactly, as a rotation. If it is the only part, one step is a new draw.
    step_count = min(math.ceil(TRAJECTORY_ANGLE / tuning.step_size), MAX_STEP_COUNT)
    angle = min(TRAJECTORY_ANGLE / step_count, tuning.step_size)
    if not tuning.is_exact:
        angle *= 1 + STEP_JITTER * (draw_uniform(state) - 0.5)
    cosine, sine, log_ratio = math.cos(angle), math.sin(angle), -log_target if tuning.is_exact else 0.0
    for j in range(size):
        trial[j], momentum[j] = z[j], draw_normal(state)
        log_ratio += 0.5 * momentum[j] * momentum[j]
    for step in range(1 if tuning.is_exact else 0, step_count + 1):
        for j in range(size if step else 0):
            trial[j], momentum[j] = cosine * trial[j] + sine * momentum[j], cosine * momentum[j] - sine * trial[j]
        log_target = write_block(x, trial, factor, starts, rows, coordinates, member_starts, members, work)
        log_target += evaluate_log_density(state, x) if tuning.is_exact else evaluate_gradient(state, x, gradient)
        if tuning.is_exact or not log_target > -math.inf:
            break
        log_ratio -= 0.0 if step else log_target
        read_block(gradient, coordinates, member_starts, members, work)
        solve_lower(factor, starts, rows, work)
        for j in range(size):
            work[j] += trial[j]
        project_vector(factor, entry_count, constraint_count, work)
        for j in range(size):
            momentum[j] += (angle if 0 < step < step_count else 0.5 * angle) * work[j]
    for j in range(size):
        log_ratio -= 0.5 * momentum[j] * momentum[j]
    log_ratio += log_target
    acceptance = 1.0 if log_ratio >= 0 else math.exp(log_ratio) if log_ratio < 0 else 0.0
    if draw_uniform(state) > acceptance:
        write_block(x, z, factor, starts, rows, coordinates, member_starts, members, work)
    state.n_steps += settings.proposal_count + step_count
    if state.is_adapting and not tuning.is_exact:
        tuning.adaptation_count += 1
        change = math.exp((acceptance - TARGET_ACCEPT) / math.sqrt(tuning.adaptation_count))
        tuning.step_size = min(tuning.step_size * change, TRAJECTORY_ANGLE)


@jittable
def _assemble_matrix(
    values: np.ndarray,
    products: np.ndarray,
    coefficients: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    factor: np.ndarray,
) -> None:
    """Fill `factor` with the precision and minus the linear term. A row of `targets` is an entry and a coefficient."""
    for k in range(len(coefficients)):
        coefficients[k] = 1.0
        for i in range(products.shape[1]):
            coefficients[k] *= values[products[k, i]]
    for p in range(len(factor)):
        factor[p] = 0.0
    for k in range(len(weights)):
        factor[targets[k, 0]] += weights[k] * coefficients[targets[k, 1]]


@jittable
def _factorize_constraints(
    factor: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    member_starts: np.ndarray,
    members: np.ndarray,
    work: np.ndarray,
) -> None:
    """Complete `factor`, which holds `L`: orthonormalize `G`, add its part of the Jacobian, and solve for `y`."""
    size, constraint_count = len(work), len(member_starts) - 1
    for k in range(constraint_count + 1):
        offset = len(rows) + (k + 1) % (constraint_count + 1) * size
        for j in range(size):
            work[j] = -factor[offset + j]
        if k < constraint_count:
            for p in range(member_starts[k], member_starts[k + 1]):
                work[members[p]] = 1.0
        solve_lower(factor, starts, rows, work)
        project_vector(factor, len(rows), k, work)
        scale = 1.0
        if k < constraint_count:
            squared_norm = 0.0
            for j in range(size):
                squared_norm += work[j] * work[j]
            scale = 1 / math.sqrt(squared_norm)
            factor[len(factor) - 1] += math.log(scale)
        for j in range(size):
            factor[offset + j] = work[j] * scale


@jittable
def _whiten_block(
    state: Record,
    block: np.ndarray,
    factor: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    constraint_count: int,
    z: np.ndarray,
) -> None:
    """Set `z` to `L' block - y`, with a new draw of its auxiliary part."""
    for j in range(len(z)):
        z[j] = block[j] / factor[starts[j]] - factor[len(rows) + j]
        for p in range(np.uint64(starts[j] + 1), starts[j + 1]):
            z[j] += factor[p] * block[rows[p]]
    project_vector(factor, len(rows), constraint_count, z)
    for k in range(constraint_count):
        auxiliary = draw_normal(state)
        for j in range(len(z)):
            z[j] += auxiliary * factor[len(rows) + (k + 1) * len(z) + j]
