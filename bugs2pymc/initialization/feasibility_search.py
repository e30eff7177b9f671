"""Search for a point with positive density by regenerating the ancestors of each infeasible row."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from bugs2pymc.analysis.reachability import accept_any_statement, find_ancestors, is_deterministic
from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.analysis.support import compute_row_support
from bugs2pymc.initialization.candidates import Perturbation, SearchDirection, generate_candidate
from bugs2pymc.initialization.integer_equalities import IntegerEqualities
from bugs2pymc.ir.editing import broadcast_rows, filter_rows, get_density_statements
from bugs2pymc.ir.expressions import ArrayAccess, Expr
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr

type ElementMasks = Mapping[str, np.ndarray]

SEARCH_DIRECTIONS: tuple[SearchDirection, ...] = ("none", "up", "down", "increasing", "decreasing", "uniform")
# Heuristic range of the log-uniform perturbation scale: wide enough to reach data far from unit scale.
MAX_PERTURBATION_SCALE = 1e4
MIN_LOG_PERTURBATION_SCALE = -3
# Heuristic: the largest scale grows by a factor e per this many iterations, so that small moves are tried first.
SCALE_GROWTH_ITERATIONS = 5
# Heuristic: after this many sequential steps of a recurrence, tiling is tried, since each step has Python overhead.
SEQUENTIAL_STEP_THRESHOLD = 40
# Heuristic: the first iterations only increase discrete nodes, at scales 1, 10 and 100.
DISCRETE_INCREASE_ITERATIONS = 3
# Heuristic: discrete nodes are the more common cause of zero density.
DISCRETE_MOVE_PROBABILITY = 0.7


@dataclass(frozen=True, eq=False)
class EvaluatedPoint:
    values: ValueStore
    infeasible_rows: dict[Statement, np.ndarray]  # masks of the zero-density rows, for the statements that have any
    log_density: float

    @property
    def infeasible_count(self) -> int:
        return sum(int(rows.sum()) for rows in self.infeasible_rows.values())


def copy_values(values: ValueStore, graph: Graph) -> ValueStore:
    copied_values = ValueStore(graph)
    copied_values.arrays = {name: array.copy() for name, array in values.arrays.items()}
    return copied_values


def evaluate_log_densities(statement: Stochastic | Potential, values: ValueStore) -> np.ndarray:
    """Return per-row log densities. A continuous unknown on a bound gets -inf: no sampler can start there."""
    if isinstance(statement, Potential):
        return broadcast_rows(evaluate_expr(statement.value, values)[0], statement.iterations.row_count)
    density = evaluate_expr(statement.log_density, values)[0]
    if (
        statement.role is not Role.OBSERVED
        and not statement.distribution.family.is_discrete
        and not statement.target.shape
    ):
        value, (lower, upper) = evaluate_expr(statement.target, values)[0], compute_row_support(statement, values)
        return np.where((value > lower) & (value < upper), density, -np.inf)
    return density


def evaluate_point(graph: Graph, values: ValueStore) -> EvaluatedPoint:
    row_log_densities = {
        statement: evaluate_log_densities(statement, values) for statement in get_density_statements(graph)
    }
    infeasible_rows: dict[Statement, np.ndarray] = {
        statement: ~np.isfinite(density)
        for statement, density in row_log_densities.items()
        if not np.isfinite(density).all()
    }
    return EvaluatedPoint(
        values,
        infeasible_rows,
        -np.inf if infeasible_rows else float(sum(row_values.sum() for row_values in row_log_densities.values())),
    )


class FeasibilitySearch:
    """Generates and repairs values for the nodes of `graph` that have the given `role`."""

    def __init__(self, graph: Graph, role: Role = Role.LATENT) -> None:
        self.graph, self.role = graph, role
        self.components = [
            component for component in schedule_statements(graph) if any(map(self._is_step, component.statements))
        ]
        self._step_cache: dict[tuple[StrongComponent, int], Deterministic | Stochastic] = {}
        self._levels = {
            component: [step for step in component.iterate_steps() if self._is_step(step[0])]
            for component in self.components
        }

    def _is_step(self, statement: Statement) -> bool:
        return isinstance(statement, Deterministic) or (
            isinstance(statement, Stochastic) and statement.role is self.role
        )

    def run_sweep(self, values: ValueStore, perturbation: Perturbation, pinned_masks: ElementMasks) -> None:
        """In topological order, generate each value that is missing, or infeasible and not in `pinned_masks`."""
        for component in self.components:
            for step_index, (statement, rows) in enumerate(self._levels[component]):
                if step_index == SEQUENTIAL_STEP_THRESHOLD and self._tile_recurrence(component, values):
                    break
                if (component, step_index) not in self._step_cache:
                    self._step_cache[component, step_index] = cast(
                        "Deterministic | Stochastic", statement.select_rows(rows) if component.levels else statement
                    )
                self._fill_step(self._step_cache[component, step_index], values, perturbation, pinned_masks)

    def _fill_step(
        self,
        step: Deterministic | Stochastic,
        values: ValueStore,
        perturbation: Perturbation,
        pinned_masks: ElementMasks,
    ) -> None:
        if isinstance(step, Deterministic):
            values.store_value(step.target, evaluate_expr(step.value, values))
            return
        current_values = evaluate_expr(step.target, values)[0]
        needs_candidate = np.isnan(current_values)
        if not needs_candidate.all():
            is_infeasible = ~np.isfinite(evaluate_log_densities(step, values)) & ~needs_candidate.reshape(
                len(needs_candidate), -1
            ).any(axis=1)
            is_free = self.graph.compute_unknown_mask(step.target).reshape(needs_candidate.shape) & ~_get_pinned_mask(
                pinned_masks, step.target
            )
            needs_candidate |= is_free & is_infeasible.reshape(-1, *[1] * len(step.target.shape))
        if needs_candidate.any():
            values.store_value(
                step.target, np.where(needs_candidate, generate_candidate(step, values, perturbation), current_values)
            )

    def _tile_recurrence(self, component: StrongComponent, values: ValueStore) -> bool:
        """Complete a long recurrence by tiling its first values. Return False, changing nothing, if infeasible."""
        trial_values = copy_values(values, self.graph)
        stochastics = [
            statement
            for statement in component.statements
            if isinstance(statement, Stochastic) and self._is_step(statement)
        ]
        deterministics = [statement for statement in component.statements if isinstance(statement, Deterministic)]
        for statement in stochastics:
            current_values = evaluate_expr(statement.target, trial_values)[0]
            filled_rows = current_values[~np.isnan(current_values).reshape(len(current_values), -1).any(axis=1)]
            trial_values.store_value(
                statement.target,
                np.where(np.isnan(current_values), np.resize(filled_rows, current_values.shape), current_values),
            )
        for deterministic in deterministics:
            trial_values.store_value(deterministic.target, np.array(np.nan))
        for deterministic in deterministics * len(deterministics):
            trial_values.store_value(deterministic.target, evaluate_expr(deterministic.value, trial_values))
        if any(np.isnan(evaluate_expr(deterministic.target, trial_values)).any() for deterministic in deterministics):
            return False
        if is_feasible := all(
            np.isfinite(evaluate_log_densities(statement, trial_values)).all() for statement in stochastics
        ):
            values.arrays = trial_values.arrays
        return is_feasible

    def generate_point(
        self, initial_values: ValueStore, perturbation: Perturbation, pinned_masks: ElementMasks
    ) -> EvaluatedPoint:
        values = copy_values(initial_values, self.graph)
        self.run_sweep(values, perturbation, pinned_masks)
        return evaluate_point(self.graph, values)

    def repair_point(
        self, point: EvaluatedPoint, rng: np.random.Generator, pinned_masks: ElementMasks, iteration_count: int
    ) -> EvaluatedPoint:
        """Run up to `iteration_count` moves that reduce the number of infeasible rows of `point`.

        A continuous move must reduce it strictly, so that values stay near unit scale. A discrete move may tie.
        """
        if any(statement.distribution.family.is_discrete for statement in self.graph.get_stochastic(Role.LATENT)):
            point = self._solve_equalities(point, rng, pinned_masks) if point.infeasible_rows else point
        generations = None
        for iteration in range(iteration_count):
            generations = generations or (
                self._find_ancestor_generations(point, pinned_masks) if point.infeasible_rows else None
            )
            if not generations:
                break
            selected_statements, perturbation = _propose_move(generations, iteration, rng)
            values = copy_values(point.values, self.graph)
            for statement in selected_statements:
                values.store_value(statement.target, evaluate_expr(statement.target, ValueStore(self.graph)))
            self.run_sweep(values, perturbation, pinned_masks)
            trial_point = evaluate_point(self.graph, values)
            if (
                trial_point.infeasible_count
                < point.infeasible_count + selected_statements[0].distribution.family.is_discrete
            ):
                point, generations = trial_point, None
        return point

    @cached_property
    def _integer_equalities(self) -> IntegerEqualities:
        return IntegerEqualities(self.graph)

    def _solve_equalities(
        self, point: EvaluatedPoint, rng: np.random.Generator, pinned_masks: ElementMasks
    ) -> EvaluatedPoint:
        """Return `point` with its linear integer equalities solved, if that leaves fewer infeasible rows."""
        values = copy_values(point.values, self.graph)
        if not self._integer_equalities.project_values(values, point.infeasible_rows, pinned_masks):
            return point
        self.run_sweep(values, Perturbation(rng, 0.0), pinned_masks)
        return min(point, evaluate_point(self.graph, values), key=lambda candidate: candidate.infeasible_count)

    def _find_ancestor_generations(
        self, point: EvaluatedPoint, pinned_masks: ElementMasks, depth: int = 3
    ) -> list[list[Stochastic]]:
        """Return growing sets of unpinned latent ancestors of the infeasible rows: parents first, all of them last."""
        exprs: list[Expr] = []
        for statement, rows in point.infeasible_rows.items():
            for subset in filter_rows(statement, rows):
                exprs += [*subset.inputs, *([subset.target] if isinstance(subset, Stochastic) else [])]
        generations = []
        for generation in range(depth):
            ancestor_rows = find_ancestors(
                self.graph, exprs, is_deterministic if generation < depth - 1 else accept_any_statement
            ).row_masks
            statements = []
            for statement in self.graph.get_stochastic(Role.LATENT):
                exprs += [expr for subset in filter_rows(statement, ancestor_rows[statement]) for expr in subset.inputs]
                is_pinned = (
                    _get_pinned_mask(pinned_masks, statement.target)
                    .reshape(statement.iterations.row_count, -1)
                    .any(axis=1)
                )
                statements += filter_rows(statement, ancestor_rows[statement] & ~is_pinned)
            generations += [statements] * bool(statements)
        return generations


def _get_pinned_mask(pinned_masks: ElementMasks, target: ArrayAccess) -> np.ndarray:
    return (
        pinned_masks[target.name][target.flat_indices]
        if target.name in pinned_masks
        else np.zeros(target.flat_indices.shape, bool)
    )


def _propose_move(
    generations: list[list[Stochastic]], iteration: int, rng: np.random.Generator
) -> tuple[list[Stochastic], Perturbation]:
    """Select rows to regenerate, all discrete or all continuous, and a perturbation that grows with `iteration`."""
    # Zero density is usually caused by presence indicators or abundances that are too low.
    if iteration < DISCRETE_INCREASE_ITERATIONS and (
        discrete_statements := [
            statement for statement in generations[-(iteration > 0)] if statement.distribution.family.is_discrete
        ]
    ):
        return discrete_statements, Perturbation(rng, 10.0**iteration, "up")
    ancestor_statements = generations[min(rng.geometric(0.5), len(generations)) - 1]
    discrete_statements = [statement for statement in ancestor_statements if statement.distribution.family.is_discrete]
    continuous_statements = [
        statement for statement in ancestor_statements if not statement.distribution.family.is_discrete
    ]
    selected_statements = (
        discrete_statements
        if discrete_statements and (not continuous_statements or rng.random() < DISCRETE_MOVE_PROBABILITY)
        else continuous_statements
    )
    if rng.random() < 0.5:
        statement, row_fraction = (
            selected_statements[rng.integers(len(selected_statements))],
            rng.choice([1, 1, 0.5, 0.1]),
        )
        selected_statements = [
            statement.select_rows(
                np.sort(
                    rng.permutation(statement.iterations.row_count)[
                        : int(np.ceil(row_fraction * statement.iterations.row_count))
                    ]
                )
            )
        ]
    max_log_scale = min(np.log(MAX_PERTURBATION_SCALE), 1 + iteration / SCALE_GROWTH_ITERATIONS)
    scale = np.exp(rng.uniform(MIN_LOG_PERTURBATION_SCALE, max_log_scale))
    return selected_statements, Perturbation(rng, scale, SEARCH_DIRECTIONS[rng.integers(len(SEARCH_DIRECTIONS))])
