"""The likelihood of the observations in a layout's blocks, with the blocks' variables integrated out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from bugs2pymc.analysis.dependencies import build_one_hot_matrix, get_log_density_term
from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.analysis.reachability import find_descendants
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import Expr, collect_accesses
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.results.interval_transform import IntervalTransform
from bugs2pymc.results.observations import LikelihoodTerm
from bugs2pymc.results.pointwise import enumeration, quadrature
from bugs2pymc.results.pointwise.blocks import BlockLayout
from bugs2pymc.results.pointwise.factors import FactorGraph
from bugs2pymc.results.pointwise.units import NO_UNIT
from bugs2pymc.results.recompute import evaluate_broadcast

# Stands for log(0), so that a factor can be subtracted from a sum. Float64 resolves 1e-9 at this magnitude.
LOG_ZERO = -1e7
NEWTON_EVALUATION_COUNT = 15  # per continuous variable; typical of the mode search, for cost estimates only
SIMULATION_COUNT = 16  # per draw; heuristic: with 2000 draws, a tail probability of 0.001 has an error below 20%

# Returns a value for each draw and row of a term.
type Statistic = Callable[[LikelihoodTerm, ValueStore], np.ndarray]


def sum_columns(columns: np.ndarray, incidence: sparse.csr_array) -> np.ndarray:
    """Return `columns @ incidence`, for `columns` (draw, column) and a matrix with at most one entry in each row."""
    if incidence.shape[1] == incidence.nnz == len(incidence.indptr) - 1 and (np.diff(incidence.indices) == 1).all():
        return columns
    return columns @ incidence


@dataclass(frozen=True, eq=False)
class VariableRanges:
    """For each variable, the first state to enumerate, or the mean and sd of its unconstrained posterior draws."""

    origins: np.ndarray
    scales: np.ndarray


class BlockIntegrator:
    """Evaluates the `parts` of a layout. A part is the likelihood of one unit's observations in one block, given the
    other units' observations and all nodes outside the block.
    """

    def __init__(self, graph: FactorGraph, layout: BlockLayout, ranges: VariableRanges, order: int = 1) -> None:
        self.graph, self.layout, self.ranges, self.order = graph, layout, ranges, order
        self.origins, self.scales = ranges.origins[layout.variables], ranges.scales[layout.variables]
        self.targets = [(indices, target) for _, indices, target in graph.locate_variables(layout.variables)]
        self.is_continuous = ~graph.is_discrete[layout.variables]
        self.transform = IntervalTransform(
            *(bound[layout.variables[self.is_continuous]] for bound in (graph.lower, graph.upper))
        )
        located_factors = [(index, rows) for index, _, rows in graph.locate_factors(layout.factors)]
        self.statements = [graph.statements[index].select_rows(rows) for index, rows in located_factors]
        terms = graph.units.observations.terms
        self.terms = [terms[index].select_rows(rows) for index, rows in located_factors if index < len(terms)]
        self.dependent_masks = find_descendants(
            graph.graph, [target for _, target in self.targets], lambda item: not isinstance(item, Stochastic)
        ).element_masks
        self.plan = self._plan_evaluation(graph.deterministic_graph)

        self.step_count = int(layout.factor_steps.max()) + 1
        cell_count = self.step_count * layout.block_count
        cells = layout.factor_steps * layout.block_count + layout.factor_blocks
        units = graph.factor_units[layout.factors]
        units = units[units != NO_UNIT]  # the observed factors come first
        self.cell_incidence = build_one_hot_matrix(cells, cell_count)
        keys = (layout.factor_blocks if layout.has_split_units else cells)[: len(units)].astype(np.int64)
        parts, factor_parts = np.unique(keys * graph.units.count + units, return_inverse=True)
        self.part_cells, self.part_units = np.divmod(parts, graph.units.count)
        self.part_incidence = build_one_hot_matrix(factor_parts, len(parts))

    def select_unit(self, unit: int) -> "BlockIntegrator":
        """Return an integrator of only the blocks that have observations of `unit`."""
        blocks = np.unique(self.layout.factor_blocks[self.graph.factor_units[self.layout.factors] == unit])
        return BlockIntegrator(self.graph, self.layout.select_blocks(blocks), self.ranges, self.order)

    def _plan_evaluation(self, graph: Graph) -> EvaluationPlan:
        """Return the plan that updates the inputs of the factors after the variables change."""
        return EvaluationPlan(
            graph,
            collect_accessed_indices(collect_accesses(*map(get_log_density_term, self.statements))),
            {name: np.flatnonzero(~mask) for name, mask in self.dependent_masks.items()},
        )

    @cached_property
    def _simulation_plan(self) -> EvaluationPlan:
        graph = self.graph.graph
        priors = graph.get_stochastic(Role.LATENT)
        return self._plan_evaluation(
            graph.replace_statements({prior: [replace(prior, role=Role.GENERATED)] for prior in priors})
        )

    @property
    def inputs(self) -> list[Expr]:
        """The expressions that the store passed to `integrate` must be able to evaluate."""
        return [
            *map(get_log_density_term, self.statements),
            *(expr for step in self.plan.steps for expr in step.inputs),
        ]

    @property
    def table_size(self) -> int:
        """The order of the number of values that `integrate` allocates for each draw."""
        return prod(self.layout.state_counts) * len(self.layout.factors) * (1 + self.layout.continuous_count)

    @property
    def evaluation_count(self) -> int:
        """The approximate number of factors that `integrate` evaluates for each draw."""
        dimension = self.layout.continuous_count
        point_count = self.order**dimension + NEWTON_EVALUATION_COUNT * dimension
        return prod(self.layout.state_counts) * len(self.layout.factors) * point_count

    def integrate(self, values: ValueStore) -> np.ndarray:
        """Return the log likelihood (draw, part). This overwrites the variables in `values`."""
        if self.layout.continuous_count:
            return self._integrate_by_quadrature(values)
        log_factors = self._tabulate_states(values, self._evaluate_factors)
        if not self.layout.has_split_units:
            log_marginals, log_cavities = self._compute_cavities(log_factors)
            return enumeration.compute_log_sum(log_marginals) - enumeration.compute_log_sum(log_cavities)
        log_normalizers = enumeration.compute_log_normalizers(self._sum_cells(log_factors))
        log_factors[..., : self.part_incidence.shape[0]] = 0
        return log_normalizers - enumeration.compute_log_normalizers(self._sum_cells(log_factors))

    def compute_expectation(self, values: ValueStore, statistic: Statistic, rng: np.random.Generator) -> np.ndarray:
        """Return the mean of `statistic` (draw, part) over the variables, given all but the part's one observation."""

        def evaluate_statistic(values: ValueStore) -> np.ndarray:
            return sum_columns(np.hstack([statistic(term, values) for term in self.terms]), self.part_incidence)

        if self.layout.continuous_count:  # a tail probability can be a step function, which quadrature does not resolve
            total = np.zeros(())
            for _ in range(SIMULATION_COUNT):
                self._simulation_plan.evaluate_steps(values, rng)
                total = total + evaluate_statistic(values)
            return total / SIMULATION_COUNT
        log_cavities = self._compute_cavities(self._tabulate_states(values, self._evaluate_factors))[1]
        weights = np.exp(log_cavities - enumeration.compute_log_sum(log_cavities))
        return (weights * np.nan_to_num(self._tabulate_states(values, evaluate_statistic))).sum(axis=0)

    def _assign_variables(self, values: ValueStore, variable_values: np.ndarray) -> None:
        for indices, target in self.targets:
            values.store_value(target, variable_values[..., indices])
        self.plan.evaluate_steps(values)

    def _get_state_values(self, state: Sequence[int]) -> np.ndarray:
        return self.origins + np.array([*state, *[0] * self.layout.continuous_count])[self.layout.variable_axes]

    def _evaluate_factors(self, values: ValueStore) -> np.ndarray:
        log_factors = np.hstack(
            [
                evaluate_broadcast(get_log_density_term(statement), values, statement.iterations.row_count)
                for statement in self.statements
            ]
        )
        return np.where(log_factors < np.inf, np.maximum(log_factors, LOG_ZERO), LOG_ZERO)

    def _tabulate_states(self, values: ValueStore, evaluate: Callable[[ValueStore], np.ndarray]) -> np.ndarray:
        """Return the results of `evaluate` for each state of the window, stacked on a new first axis."""
        results = []
        for state in np.ndindex(self.layout.state_counts):
            self._assign_variables(values, self._get_state_values(state))
            results.append(evaluate(values))
        return np.stack(results)

    def _sum_cells(self, log_factors: np.ndarray) -> np.ndarray:
        table = sum_columns(log_factors.reshape(-1, log_factors.shape[-1]), self.cell_incidence)
        return table.reshape(*self.layout.state_counts, -1, self.step_count, self.layout.block_count)

    def _compute_cavities(self, log_factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log marginal (state, draw, part) of each part's window, with and without its observations."""
        shape, observed_count = (*log_factors.shape[:2], -1), self.part_incidence.shape[0]
        log_marginals = enumeration.compute_log_marginals(self._sum_cells(log_factors)).reshape(shape)
        log_marginals = log_marginals.take(self.part_cells, axis=-1)
        log_parts = sum_columns(log_factors[..., :observed_count].reshape(-1, observed_count), self.part_incidence)
        return log_marginals, log_marginals - log_parts.reshape(shape)

    def _integrate_by_quadrature(self, values: ValueStore) -> np.ndarray:
        layout, is_continuous = self.layout, self.is_continuous
        shape = (layout.block_count, layout.continuous_count)
        # Each continuous variable's index in the flattened points (block, dimension).
        slots = (layout.variable_blocks * shape[1] + layout.variable_axes - len(layout.state_counts))[is_continuous]
        slot_order = np.argsort(slots)
        variable_values = np.empty((values.draw_count, len(layout.variables)))
        for indices, target in self.targets:
            variable_values[:, indices] = evaluate_broadcast(target, values, len(indices))
        start = self.transform.to_unconstrained(variable_values[:, is_continuous])
        start = np.where(np.isfinite(start), start, self.origins[is_continuous])[:, slot_order].reshape(-1, *shape)
        scale = self.scales[is_continuous][slot_order].reshape(shape)

        def compute_log_integrand(points: np.ndarray) -> np.ndarray:
            unconstrained_values = points.reshape(len(points), -1).take(slots, axis=1)
            variable_values[:, is_continuous] = self.transform.to_constrained(unconstrained_values)
            self._assign_variables(values, variable_values)
            log_jacobians = self.transform.compute_log_jacobian(unconstrained_values).take(slot_order, axis=1)
            log_densities = sum_columns(self._evaluate_factors(values), self.cell_incidence)
            return log_densities + log_jacobians.reshape(points.shape).sum(axis=-1)

        log_integrals = []
        for state in np.ndindex(layout.state_counts):
            variable_values[:] = self._get_state_values(state)
            log_integrals.append(
                quadrature.compute_log_integral(compute_log_integrand, start, scale, self.order, LOG_ZERO / 2)
            )
        return enumeration.compute_log_sum(np.stack(log_integrals))
