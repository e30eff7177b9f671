"""Gibbs steps for selection indicators in a regression, with the coefficients integrated out."""

from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.analysis.node_rows import NO_ROW
from bugs2pymc.ir.editing import broadcast_rows
from bugs2pymc.ir.expressions import Const, make_scalar
from bugs2pymc.ir.graph import IterationSpace, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.patterns.variable_selection import IDENTITY_LINK, StateValues, VariableSelection, find_variable_selection
from bugs2pymc.sampling.steps import selection_kernel as kernel
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.shared.output_table import ZERO_INDEX, OutputTable

ITERATIONS_PER_DRAW = 3  # heuristic: about the autocorrelation time, and an iteration costs no more than storing a draw
PARTNER_COUNT = 3  # heuristic: an indicator exchanges states with its most correlated few; others can change singly
# Heuristic: the cost of an update grows with the square of the number of included coefficients, which is unknown.
EXPECTED_INCLUDED_COUNT, EXPECTED_INCLUDED_FRACTION = 5, 0.1
UPDATE_NANOSECONDS, PRODUCT_NANOSECONDS, TRIAL_NANOSECONDS = 200.0, 0.5, 150.0  # measured
PRIOR_CODES = {"dt": kernel.STUDENT_PRIOR, "ddexp": kernel.LAPLACE_PRIOR}


def estimate_iteration_cost(selection: VariableSelection) -> float:
    """Return the kernel's nominal nanoseconds for one iteration."""
    switched_count = (selection.owners != NO_ROW).sum()
    included_count = len(selection.owners) - switched_count
    included_count += min(switched_count, EXPECTED_INCLUDED_COUNT + EXPECTED_INCLUDED_FRACTION * switched_count)
    update_cost = UPDATE_NANOSECONDS + PRODUCT_NANOSECONDS * included_count**2
    product_count = selection.design.size * (1 if selection.common_precision else 2 + included_count)
    trial_count = sum(
        broadcast_rows(item.weight.value, item.statement.iterations.row_count).sum()
        for item in selection.likelihoods
        if item.link != IDENTITY_LINK and isinstance(item.weight, Const)
    )
    return float(
        len(selection.owners) * update_cost + PRODUCT_NANOSECONDS * product_count + TRIAL_NANOSECONDS * trial_count
    )


class CollapsedSelection(StepMethod):
    uses_outputs_only = True

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        if selection := find_variable_selection(context.graph):
            tables = _KernelTables(selection, context)
            nodes = np.concatenate([tables.indicator_nodes, tables.coefficient_nodes])
            if context.unassigned_mask[nodes].all():
                context.unconstrained_mask[nodes] = True
                yield Assignment(
                    nodes,
                    required_outputs=tables.table.outputs,
                    details=tables,
                    estimated_cost=estimate_iteration_cost(selection),
                    iterations_per_draw=ITERATIONS_PER_DRAW,
                )

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        tables: _KernelTables = assignment.details
        indicators, coefficients = tables.indicators.copy(), tables.coefficients.copy()
        indicators["position_index"] = model.get_position_indices(tables.indicator_nodes)
        coefficients["position_index"] = model.get_position_indices(tables.coefficient_nodes)
        size = len(coefficients)
        coefficients["has_gram_row"] = has_fixed_weights = tables.status["has_fixed_weights"].item()
        weights, gram_matrix = (
            array if has_fixed_weights else array.copy() for array in (tables.weights, tables.gram_matrix)
        )
        arrays = (tables.status.copy(), indicators, coefficients, tables.partners, tables.design, weights, gram_matrix)
        scratch = (tables.table.allocate_buffer(), np.zeros(size), np.zeros(size, np.intp), np.zeros((size + 1, size)))
        if has_fixed_weights:
            return Kernel(kernel.update_selection, *arrays, *scratch)
        return Kernel(kernel.update_reweighted_selection, tables.observations, *arrays, *scratch)

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        for tables in (assignment.details for assignment in assignments):
            indicator_names, coefficient_names = map(
                context.format_names, (tables.indicator_nodes, tables.coefficient_nodes)
            )
            yield f"sampled by Gibbs steps with the coefficients integrated out: {indicator_names}"
            yield f"drawn together, given the indicators: {coefficient_names}"


class _KernelTables:
    """The coefficients are sorted by their indicator, with the unswitched ones first."""

    def __init__(self, selection: VariableSelection, context: PlanningContext) -> None:
        def get_nodes(statements: list[Stochastic]) -> np.ndarray:
            return np.concatenate([context.get_nodes(statement.target) for statement in statements])

        self.table, self.status = OutputTable(), np.zeros(1, kernel.STATUS_DTYPE)
        self.observations = self._build_observations(selection)
        self.status["has_fixed_weights"] = selection.common_precision is not None
        self.weights: np.ndarray
        self.weights, precision = selection.common_precision or (np.ones(len(self.observations)), make_scalar(1))
        self.status["precision_index"] = self.table.add_values(precision, IterationSpace())

        order = np.argsort(selection.owners, kind="stable")
        self.indicator_nodes, self.coefficient_nodes = (
            get_nodes(selection.indicators),
            get_nodes(selection.coefficients)[order],
        )
        self.coefficients = self._build_coefficients(selection)[order]
        self.indicators = indicators = np.zeros(len(self.indicator_nodes), kernel.INDICATOR_DTYPE)
        indicators["start"], indicators["stop"] = (
            np.searchsorted(self.coefficients["owner"], np.arange(len(indicators)), side) for side in ("left", "right")
        )
        indicators["lower"] = selection.lower_values
        indicators["log_prior_indices"] = self._add_state_values(selection.log_priors, len(indicators))

        self.design = design = np.ascontiguousarray(selection.design[:, order])
        gram_matrix = design.T @ (design * self.weights[:, None])
        self.gram_matrix = np.vstack([gram_matrix, gram_matrix.diagonal()])
        self.partners = _find_partners(design[:, np.minimum(indicators["start"], len(order) - 1)])

    def _build_observations(self, selection: VariableSelection) -> np.ndarray:
        """Begin the outputs with the residual, or for a count the predictor, of each observation."""
        for item in selection.likelihoods:
            value = (
                build_call("-", item.statement.target, item.predictor) if item.link == IDENTITY_LINK else item.predictor
            )
            self.table.add_output(value, item.statement.iterations)
        parts = []
        for item in () if selection.common_precision else selection.likelihoods:
            parts.append(part := np.zeros(item.statement.iterations.row_count, kernel.OBSERVATION_DTYPE))
            part["link"], part["weight_index"] = (
                item.link,
                self.table.add_values(item.weight, item.statement.iterations),
            )
            if item.link != IDENTITY_LINK:
                part["count_index"] = self.table.add_values(item.statement.target, item.statement.iterations)
        return np.concatenate([np.zeros(0, kernel.OBSERVATION_DTYPE), *parts])

    def _build_coefficients(self, selection: VariableSelection) -> np.ndarray:
        coefficients = np.zeros(len(selection.owners), kernel.COEFFICIENT_DTYPE)
        coefficients["owner"], coefficients["multipliers"] = selection.owners, selection.multipliers
        coefficients["prior"] = np.repeat(
            [PRIOR_CODES.get(item.distribution.family.name, kernel.NORMAL_PRIOR) for item in selection.coefficients],
            [item.iterations.row_count for item in selection.coefficients],
        )
        for name, parts in zip(("mean_indices", "scale_indices", "dof_indices"), selection.prior_args, strict=True):
            coefficients[name] = self._add_state_values(parts, len(coefficients))  # a flat prior has the precision 0
        return coefficients

    def _add_state_values(self, parts: list[StateValues], row_count: int) -> np.ndarray:
        indices = np.full((row_count, 2), ZERO_INDEX)
        for part in parts:
            for state, expr in enumerate(part.exprs):
                indices[part.rows, state] = self.table.add_values(expr, IterationSpace(len(part.rows)))
        return indices


def _find_partners(columns: np.ndarray) -> np.ndarray:
    """Return, for each column, the others that are most correlated with it."""
    columns = columns - columns.mean(axis=0)
    norms = np.linalg.norm(columns, axis=0)
    correlations = abs(columns.T @ columns) / np.where(norms > 0, norms, 1)
    np.fill_diagonal(correlations, -1)
    return np.ascontiguousarray(np.argsort(-correlations, axis=1, kind="stable")[:, :PARTNER_COUNT])
