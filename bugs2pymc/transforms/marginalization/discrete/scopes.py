"""The scope of each statement row: the set of marginalized variables on which it depends.

`analysis.reachability` propagates one bit per element. This propagates a set, through deterministics only, and stops at
the first scope above MAX_JOINT_STATES, before the sets of a recurrence grow quadratically.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.element_reads import iterate_reads
from bugs2pymc.analysis.scheduling import StrongComponent
from bugs2pymc.ir.expressions import Expr, collect_accesses
from bugs2pymc.ir.graph import Deterministic, Graph, Statement, Stochastic
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.transforms.marginalization.discrete.tables import MarginalizationError, build_set_matrix
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables

MAX_JOINT_STATES = 2**20  # per row; heuristic limit on the size of one factor table
MAX_RECURRENCE_STEPS = 48  # heuristic limit on code size: each step of a deterministic recurrence is unrolled
ASSUMED_UNBOUNDED_STATES = 16  # heuristic support size of an unbounded variable before it is truncated


@dataclass(frozen=True, eq=False)
class DependentRows:
    """The rows of a statement that depend on marginalized variables, with the `scope` of each row."""

    original_statement: Statement
    row_indices: np.ndarray
    statement: Statement  # restricted to `row_indices`
    scope: sparse.csr_array

    def select_rows(self, indices: np.ndarray) -> DependentRows:
        """Return the rows at the distinct, ascending `indices`."""
        if len(indices) == len(self.row_indices):
            return self
        statement = self.statement.select_rows(indices)
        return DependentRows(self.original_statement, self.row_indices[indices], statement, self.scope[indices])


class Scopes:
    """The dependent `deterministics`, in topological order, and the dependent `factors` of the density."""

    def __init__(
        self, graph: Graph, components: list[StrongComponent], variables: DiscreteVariables, is_marginalized: np.ndarray
    ) -> None:
        self._graph = graph
        self._variable_count = variables.count
        state_counts = np.where(variables.is_bounded, variables.upper - variables.lower + 1, ASSUMED_UNBOUNDED_STATES)
        self._log_sizes = np.log(state_counts.clip(1))
        self._element_scopes: dict[str, sparse.csr_array] = {}
        for name, flat_indices, variable_indices in variables.iterate_selected(is_marginalized):
            self._record_scope(
                name, flat_indices[:, None], build_set_matrix(variable_indices[:, None], self._variable_count)
            )
        self.deterministics = [dependent for component in components for dependent in self._propagate_scopes(component)]
        self.factors = [
            factor
            for statement in graph.statements
            if not isinstance(statement, Deterministic)
            and (factor := self._find_dependent_rows(statement, np.arange(statement.iterations.row_count)))
        ]

    def stack_factor_scopes(self) -> sparse.csr_array:
        return sparse.vstack([factor.scope for factor in self.factors], format="csr")

    def compute_scope(self, exprs: tuple[Expr, ...], row_indices: np.ndarray) -> sparse.csr_array:
        """Return the set of variables on which each of `row_indices` of `exprs` depends."""
        scope = sparse.csr_array((len(row_indices), self._variable_count), dtype=bool)
        for reads in iterate_reads(exprs, self._element_scopes):
            element_scopes = self._element_scopes[reads.name]
            access_scope = build_set_matrix(reads.select_rows(row_indices), element_scopes.shape[0]) @ element_scopes
            self._check_joint_states(access_scope)
            scope = scope + (access_scope[np.zeros(len(row_indices), int)] if reads.is_shared_by_rows else access_scope)
        self._check_joint_states(scope)
        return scope

    def _record_scope(self, name: str, flat_indices: np.ndarray, scope: sparse.csr_array) -> None:
        new_scopes = (build_set_matrix(flat_indices, self._graph.arrays[name].size).T @ scope).tocsr()
        self._element_scopes[name] = (
            self._element_scopes[name] + new_scopes if name in self._element_scopes else new_scopes
        )

    def _propagate_scopes(self, component: StrongComponent) -> list[DependentRows]:
        dependents: list[DependentRows] = []
        if any(
            access.name in self._element_scopes
            for statement in component.statements
            for access in collect_accesses(*statement.inputs)
        ):
            for statement, row_indices in component.iterate_steps():
                if (dependent := self._find_dependent_rows(statement, row_indices)) and isinstance(
                    dependent.statement, Deterministic
                ):
                    if len(dependents) == MAX_RECURRENCE_STEPS:
                        raise MarginalizationError(dependent.scope.indices)
                    dependents.append(dependent)
                    self._record_scope(
                        dependent.statement.target.name,
                        dependent.statement.target.get_candidate_indices(),
                        dependent.scope,
                    )
        return dependents

    def _find_dependent_rows(self, statement: Statement, row_indices: np.ndarray) -> DependentRows | None:
        scope = self.compute_scope(
            (statement.log_density,) if isinstance(statement, Stochastic) else statement.inputs, row_indices
        )
        dependent_indices = np.flatnonzero(np.diff(scope.indptr))
        if not len(dependent_indices):
            return None
        return DependentRows(
            statement,
            row_indices[dependent_indices],
            statement
            if len(dependent_indices) == statement.iterations.row_count
            else statement.select_rows(row_indices[dependent_indices]),
            scope[dependent_indices],
        )

    def _check_joint_states(self, scope: sparse.csr_array) -> None:
        """If rows exceed MAX_JOINT_STATES, reject their most shared variables, which may decouple the others."""
        oversized_rows = np.flatnonzero(scope @ self._log_sizes > np.log(MAX_JOINT_STATES))
        if len(oversized_rows):
            use_counts = np.bincount(scope[oversized_rows].indices)
            raise MarginalizationError(np.flatnonzero(2 * use_counts > use_counts.max()))
