"""Chain initialization near the modes with most mass, found by optimizing from user-supplied and random points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.initialization.initial_point import find_initial_point
from bugs2pymc.initialization.mode_search import (
    NEGLIGIBLE_LOG_MASS_GAP,
    LaplaceApproximation,
    are_separate_modes,
    draw_overdispersed_position,
    find_mode,
    find_modes,
)
from bugs2pymc.ir.graph import Role
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.tuning import update_parameters

CANDIDATE_COUNT = 10  # heuristic: the chance of finding a second mode against initialization time
MIN_INITIAL_POINT_COUNT = 4  # heuristic: enough to estimate their spread
# Heuristic: above this many rows, more than one mode search per chain costs too much.
SMALL_MODEL_ROW_THRESHOLD = 8000
STATEMENT_COST_ROWS = 20  # heuristic: the fixed cost of a statement in the search for an initial point
# Heuristics that trade the quality of the initial positions against initialization time.
MAX_MODE_SEARCH_ROUNDS = 16
MAX_ROUNDS_BETWEEN_UPDATES, MAX_ROUNDS_AFTER_UPDATE = 4, 3  # of mode search, around reparameterization updates
REPARAMETERIZATION_UPDATE_COUNT = 3
MAX_INITIALIZATION_ATTEMPTS = 5


@dataclass(frozen=True, eq=False)
class ChainInitialization:
    compiled_model: CompiledModel
    positions: np.ndarray  # (chain, size)
    descriptions: tuple[str, ...] = ()


def initialize_chains(
    compiled_model: CompiledModel,
    inits: Sequence[Mapping[str, np.ndarray]],
    chain_count: int,
    rng: np.random.Generator,
    start_at_inits: bool = False,
) -> ChainInitialization:
    """Choose an initial position for each chain. With `start_at_inits`, use `inits` as they are, not their modes."""
    if not compiled_model.density.size:
        if not np.isfinite(compiled_model.density.logp_grad(np.zeros(0))[0]):
            find_initial_point(compiled_model.plan.source_graph)  # raises an error that names the responsible node
            raise make_error("no-start", "the data have probability 0 under this model")
        return ChainInitialization(compiled_model, np.zeros((chain_count, 0)))
    compiled_model = compiled_model.with_reading(is_exact=False)  # an optimizer needs a smooth density
    descriptions: list[str] = []
    user_positions = [_find_initial_position(compiled_model, chain, rng, descriptions) for chain in inits[:chain_count]]
    # Gradient ascent cannot change a discrete node or cross a discontinuity, so its ELBOs are then not comparable.
    are_masses_comparable = compiled_model.plan.steps is None
    is_small_model = (
        compiled_model.row_count + STATEMENT_COST_ROWS * len(compiled_model.plan.source_graph.statements)
        < SMALL_MODEL_ROW_THRESHOLD
    )
    candidate_count = max(chain_count, CANDIDATE_COUNT if are_masses_comparable and is_small_model else 0)
    central_positions = [] if user_positions else [_find_initial_position(compiled_model, {}, None, descriptions)]
    random_count = candidate_count - len(user_positions) - len(central_positions)
    try:
        random_positions = _draw_random_positions(compiled_model, random_count, chain_count, rng, descriptions)
    except BugsError:  # the search failed without initial values, which does not make those of the user invalid
        if not user_positions:
            raise
        random_positions = [user_positions[index % len(user_positions)] for index in range(random_count)]
    starts = np.array([*user_positions, *central_positions, *random_positions])

    for _ in range(REPARAMETERIZATION_UPDATE_COUNT if compiled_model.plan.has_tunable_parameters else 0):
        compiled_model, starts = update_parameters(compiled_model, starts[:1], starts)
        first_position = find_mode(compiled_model.density, starts[0], MAX_ROUNDS_BETWEEN_UPDATES).position
        starts = np.array([first_position, *starts[1:]])
    modes = find_modes(compiled_model.density, starts, MAX_MODE_SEARCH_ROUNDS)
    if compiled_model.plan.has_tunable_parameters:
        best_position = max(modes, key=_get_log_mass).position
        distinct_modes = list(dict.fromkeys(modes))
        compiled_model, starts = update_parameters(
            compiled_model, best_position[None], np.array([mode.position for mode in distinct_modes])
        )
        updated_modes = find_modes(compiled_model.density, starts, MAX_ROUNDS_AFTER_UPDATE)
        modes = [updated_modes[distinct_modes.index(mode)] for mode in modes]

    min_log_mass = (
        max(map(_get_log_mass, modes)) - NEGLIGIBLE_LOG_MASS_GAP - np.sqrt(compiled_model.density.size)
        if are_masses_comparable
        else -np.inf
    )
    selected_modes = (
        _select_dispersed_modes([mode for mode in modes if _get_log_mass(mode) >= min_log_mass], chain_count)
        if are_masses_comparable
        else modes[:chain_count]
    )
    best_mode = selected_modes[0]
    for chain in range(chain_count if user_positions else 0):
        user_mode = modes[chain % len(user_positions)]
        if _get_log_mass(user_mode) >= min_log_mass:
            selected_modes[chain] = user_mode
        elif chain < len(user_positions) and are_separate_modes(compiled_model.density, user_mode, best_mode):
            descriptions.append(
                f"the initial values of chain {chain + 1} lead to a mode of negligible mass; it started elsewhere"
            )
    positions = [draw_overdispersed_position(compiled_model.density, mode, rng) for mode in selected_modes]
    if start_at_inits and user_positions:
        positions = [
            _find_initial_position(compiled_model, inits[chain % len(user_positions)], rng, [])
            for chain in range(chain_count)
        ]
    return ChainInitialization(
        compiled_model.with_reading(is_exact=True), np.array(positions), tuple(dict.fromkeys(descriptions))
    )


def _draw_random_positions(
    compiled_model: CompiledModel, count: int, chain_count: int, rng: np.random.Generator, descriptions: list[str]
) -> list[np.ndarray]:
    """Return `count` dispersed positions. After one for each chain, they are normal draws with the spread of those.

    An initial point of the model costs several passes of the interpreter, which is more than the search for its mode.
    """
    point_count = min(count, max(chain_count, MIN_INITIAL_POINT_COUNT))
    points = [_find_initial_position(compiled_model, {}, rng, descriptions) for _ in range(point_count)]
    draws = [rng.normal(np.mean(points, axis=0), np.std(points, axis=0, ddof=1)) for _ in range(count - point_count)]
    return points + [
        x if _is_feasible(compiled_model, x) else _find_initial_position(compiled_model, {}, rng, descriptions)
        for x in draws
    ]


def _is_feasible(compiled_model: CompiledModel, x: np.ndarray) -> bool:
    log_density, gradient = compiled_model.density.logp_grad(x)
    return bool(np.isfinite(log_density + gradient.sum() + x.sum()))


def _get_log_mass(mode: LaplaceApproximation) -> float:
    return mode.log_mass if np.isfinite(mode.log_mass) else -np.inf


def _find_initial_position(
    compiled_model: CompiledModel,
    initial_values: Mapping[str, np.ndarray],
    rng: np.random.Generator | None,
    descriptions: list[str],
) -> np.ndarray:
    """Return a position with a finite log density and gradient, keeping `initial_values` where possible."""
    for attempt in range(MAX_INITIALIZATION_ATTEMPTS):
        if attempt == MAX_INITIALIZATION_ATTEMPTS // 2 and initial_values:
            descriptions.append("some initial values are too extreme to sample from, and were replaced")
            initial_values = {}
        x, replacement_messages = compiled_model.propose_position(initial_values, rng)
        descriptions += replacement_messages
        if _is_feasible(compiled_model, x):
            return x
        rng = rng or np.random.default_rng(attempt)
    names = [statement.target.name for statement in compiled_model.plan.source_graph.get_stochastic(Role.LATENT)]
    raise make_error(
        "no-start",
        "found no initial point at which the density and its gradient are finite",
        help=f"give initial values for {', '.join(dict.fromkeys(names)) or 'the free variables'} with --inits",
    )


def _select_dispersed_modes(modes: list[LaplaceApproximation], mode_count: int) -> list[LaplaceApproximation]:
    """Select the mode of highest mass, then repeatedly the farthest one, so that distinct modes get distinct chains."""
    selected_modes = [max(modes, key=_get_log_mass)]
    marginal_sd = selected_modes[0].marginal_sd
    points = np.array([mode.position for mode in modes]) / marginal_sd
    distance = abs(points - selected_modes[0].position / marginal_sd).max(axis=1)
    while len(selected_modes) < mode_count:
        farthest_index = int(np.argmax(distance))
        selected_modes.append(modes[farthest_index] if distance[farthest_index] > 0 else selected_modes[0])
        distance = np.minimum(distance, abs(points - points[farthest_index]).max(axis=1))
    return selected_modes
