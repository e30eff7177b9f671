"""Exact draws from conjugate conditional distributions, one statement at a time."""

from collections.abc import Callable, Iterable, Sequence
from math import prod

import numpy as np

from bugs2pymc.analysis.linear_terms import Factor, LinearTerm, build_index_offset
from bugs2pymc.analysis.node_rows import number_rows
from bugs2pymc.ir.editing import count_rows, enumerate_entries
from bugs2pymc.ir.expressions import Expr, FlatAccess, Ref, make_scalar
from bugs2pymc.ir.graph import Graph, IterationSpace
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.patterns.conjugate_pairs import (
    BETA,
    DIRICHLET,
    GAMMA,
    NORMAL,
    WISHART,
    ChildStatistics,
    ConjugatePair,
    find_conjugate_pair,
)
from bugs2pymc.sampling.steps import conjugate_kernels as kernels
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.shared import variates
from bugs2pymc.sampling.steps.shared.output_table import ONE_INDEX, ZERO_INDEX, OutputTable

TERM_NANOSECONDS, VARIATE_NANOSECONDS = 5.0, 100.0  # measured
# For each family: its name for users, its kernel, and its code in `variates` if it is scalar.
FAMILIES: dict[str, tuple[str, Callable[..., None], int]] = {
    NORMAL: ("normal", kernels.draw_normal_nodes, variates.NORMAL),
    GAMMA: ("gamma", kernels.draw_scalar_nodes, variates.GAMMA),
    BETA: ("beta", kernels.draw_scalar_nodes, variates.BETA),
    DIRICHLET: ("Dirichlet", kernels.draw_dirichlet_nodes, 0),
    WISHART: ("Wishart", kernels.draw_wishart_nodes, 0),
}


class ConjugateGibbs(StepMethod):
    """Claims every unassigned statement that is conjugate, so other methods of a candidate must precede it."""

    uses_outputs_only = True

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        for statement in context.statements:
            nodes = context.get_nodes(statement.target).ravel()
            if context.unassigned_mask[nodes].all() and (pair := find_conjugate_pair(context.graph, statement)):
                tables = _KernelTables(context.graph, pair)
                cost = TERM_NANOSECONDS * len(tables.terms) + VARIATE_NANOSECONDS * len(nodes)
                yield Assignment(nodes, required_outputs=tables.table.outputs, details=tables, estimated_cost=cost)

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        tables: _KernelTables = assignment.details
        pair, nodes = tables.pair, tables.nodes.copy()
        nodes["position_start"] = model.position_indices[assignment.nodes.reshape(len(nodes), -1)[:, 0]]
        side = (*pair.statement.target.shape, 1)[0]
        param_count = sum(prod(param.shape) for param in pair.prior_params)
        params = np.zeros(side if pair.family_name == NORMAL else (len(nodes), param_count))
        matrix = np.zeros((0, 0) if pair.family_name == DIRICHLET else (side, side))
        arrays = (tables.elements, tables.terms.copy(), tables.factor_indices, tables.table.allocate_buffer())
        return Kernel(FAMILIES[pair.family_name][1], nodes, *arrays, params, matrix)

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        for family_name, (description, _, _) in FAMILIES.items():
            if nodes := [item.nodes for item in assignments if item.details.pair.family_name == family_name]:
                names = context.format_names(np.concatenate(nodes))
                yield f"sampled by conjugate Gibbs steps from {description} distributions: {names}"


class _KernelTables:
    def __init__(self, graph: Graph, pair: ConjugatePair) -> None:
        self.pair, self.table, statement = pair, OutputTable(), pair.statement
        self._factor_outputs: dict[Expr, np.ndarray] = {}
        self._index_offsets: dict[Expr, Expr] = {}
        self._parts: list[tuple[np.ndarray, list[np.ndarray]]] = []
        self.nodes = np.zeros(statement.iterations.row_count, kernels.NODE_DTYPE)
        self.nodes["family"] = FAMILIES[pair.family_name][2]
        self.nodes["lower_index"] = self.table.add_values(pair.lower, statement.iterations)
        self.nodes["upper_index"] = self.table.add_values(pair.upper, statement.iterations)
        self.elements = np.zeros(graph.arrays[statement.target.name].size, kernels.ELEMENT_DTYPE)
        self.elements["row"] = number_rows(graph, [statement])[statement.target.name]
        self.elements["entry"][statement.target.get_candidate_indices()] = np.arange(prod(statement.target.shape))
        if pair.family_name == NORMAL:
            self._add_normal_terms()
        else:
            first_elements = FlatAccess(statement.target.name, statement.target.get_candidate_indices()[:, 0])
            identity = LinearTerm(np.arange(len(self.nodes)), np.ones(len(self.nodes)), (), first_elements)
            for child in (ChildStatistics(statement.iterations, pair.prior_params, [identity], 1), *pair.children):
                self._add_statistics(child)
        self.terms, self.factor_indices = self._concatenate_parts()

    def _get_factor_indices(self, expr: Expr, factor: Factor) -> np.ndarray:
        if expr not in self._factor_outputs:
            indices = self.table.add_values(expr, IterationSpace(count_rows(expr)))
            self._factor_outputs[expr] = indices.reshape(len(indices), -1)
        indices = self._factor_outputs[expr]
        return indices[factor.row_indices % len(indices), factor.entry_indices % indices.shape[1]]

    def _add_part(self, term: LinearTerm, members: np.ndarray, dtype: np.dtype, is_scaled: bool = True) -> np.ndarray:
        """Append and return a record for each of `members`, which index `term`."""
        assert term.variable is not None
        records = np.zeros(len(members), dtype)
        records["element"], records["offset_index"] = term.variable.flat_indices[members], ZERO_INDEX
        records["weight"] = term.weights[members] if is_scaled else 1
        if (access := term.indexed_access) and isinstance(access.expr, Ref):
            offset = self._index_offsets.setdefault(access.expr, build_index_offset(access.expr))
            records["offset_index"] = self._get_factor_indices(offset, access)[members]
        factors = term.factors if is_scaled else ()
        self._parts.append((records, [self._get_factor_indices(factor.expr, factor)[members] for factor in factors]))
        return records

    def _add_normal_terms(self) -> None:
        for density in self.pair.normal_terms:
            iterations, size = density.statement.iterations, prod(density.residual.shape)
            residual_indices = self.table.add_output(density.residual, iterations).reshape(-1, size)[:, 0]
            precision_indices = self.table.add_values(density.precision, iterations).reshape(-1, size**2)[:, 0]
            for term in density.terms:
                records = self._add_part(term, np.arange(len(term.weights)), kernels.NORMAL_TERM_DTYPE)
                rows, records["residual_entry"] = np.divmod(term.form_indices, size)
                records["residual_index"], records["precision_index"] = residual_indices[rows], precision_indices[rows]
                records["residual_size"] = size

    def _add_statistics(self, child: ChildStatistics) -> None:
        entry_indices = np.full(child.iterations.row_count, ZERO_INDEX)
        if child.category is not None:
            entry_indices = self.table.add_values(build_call("-", child.category, make_scalar(1)), child.iterations)
        first_entry = 0
        for statistic in child.statistics or (make_scalar(1),):
            value_indices = self.table.add_values(statistic, child.iterations).reshape(len(entry_indices), -1)
            is_scaled = self.pair.family_name != GAMMA or first_entry > 0
            for term in child.terms:
                first_members = np.flatnonzero(term.form_indices % child.entry_count == 0)
                member_indices, entries = enumerate_entries(len(first_members), statistic.shape)
                members = first_members[member_indices]
                records = self._add_part(term, members, kernels.STATISTIC_DTYPE, is_scaled)
                rows = term.form_indices[members] // child.entry_count
                records["value_index"], records["entry"] = value_indices[rows, entries], first_entry + entries
                records["entry_index"] = entry_indices[rows]
            first_entry += value_indices.shape[1]

    def _concatenate_parts(self) -> tuple[np.ndarray, np.ndarray]:
        terms = np.concatenate([records for records, _ in self._parts])
        factor_indices = np.full((len(terms), max(len(factors) for _, factors in self._parts)), ONE_INDEX)
        start = 0
        for records, factors in self._parts:
            for column, indices in enumerate(factors):
                factor_indices[start : start + len(records), column] = indices
            start += len(records)
        if self.pair.family_name != NORMAL:
            return terms, factor_indices
        order = np.argsort(terms["residual_index"], kind="stable")
        return terms[order], factor_indices[order]
