"""The elimination order, as rounds of variables that share no factor, and its cost model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import numpy as np

from bugs2pymc.analysis.graph_algorithms import find_independent_set
from bugs2pymc.ir.expressions import get_children, walk_expressions
from bugs2pymc.ir.graph import Statement
from bugs2pymc.lazy_imports import csgraph, sparse
from bugs2pymc.transforms.marginalization.discrete.scopes import MAX_JOINT_STATES
from bugs2pymc.transforms.marginalization.discrete.tables import (
    MarginalizationError,
    enumerate_segments,
    filter_members,
)

# All limits in this module are heuristics. They trade the compile time, memory and evaluation cost of the marginal
# density against the slower mixing of a compound step.
MAX_ROUNDS = 64  # each round adds statements
# A chain of up to this length is eliminated from its ends; a longer chain by cyclic reduction.
MAX_SEQUENTIAL_VARIABLES = 8
MAX_SMALL_TABLE_ENTRIES = 1000  # a variable with a table this small need not have the minimum cost in its component

# The unit of cost is one row's density evaluation. A unary table is mostly shared or linear in the state, and an
# elimination entry costs one addition per input table.
UNARY_ENTRY_COST, ELIMINATION_ENTRY_COST = 1 / 16, 1 / 12
MAX_COST_PER_ROW = 48
MAX_EXCESS_COST = 40_000  # per connected component, in addition to MAX_COST_PER_ROW
TOTAL_EXCESS_COST_FACTOR = 16  # the excess cost of all components is limited to this multiple of MAX_EXCESS_COST
MAX_OPERATIONS_PER_ROW, MAX_EXCESS_OPERATIONS = 400, 1_000_000  # scalar operations in the emitted statements
MAX_TABLE_ENTRIES = 40_000_000  # 320 MB per array of node indices
HUB_DEGREE_RATIO = 8  # a hub occurs in more than this multiple of the median number of rows per variable


@dataclass(frozen=True, eq=False)
class EliminationRound:
    variables: np.ndarray
    neighbours: sparse.csr_array  # per variable: the scope of the table that its elimination produces


def plan_rounds(scopes: sparse.csr_array, domain_sizes: np.ndarray, limits_time: bool = True) -> list[EliminationRound]:
    """Return rounds that eliminate every variable in `scopes`. Raise `MarginalizationError` above a cost limit.

    Without `limits_time`, only the limits on memory apply.
    """
    log_sizes = np.log(domain_sizes)
    scopes = scopes[np.flatnonzero(np.diff(scopes.indptr))]
    budget = _CostBudget(scopes, log_sizes, limits_time)
    component = budget.component
    component_sizes = np.bincount(component)
    rank = np.empty_like(component)
    rank[np.argsort(component, kind="stable")] = enumerate_segments(component_sizes)[1]
    bit_reversed_rank = _reverse_bits(rank)
    rounds: list[EliminationRound] = []
    while scopes.nnz:
        budget.check_limits()
        adjacency = (scopes.T @ scopes).tocsr()
        degree = np.diff(adjacency.indptr) - 1
        cost = np.where(degree >= 0, np.round(adjacency @ log_sizes, 9), np.inf)
        min_cost = np.full(len(component_sizes), np.inf)
        np.minimum.at(min_cost, component, cost)
        is_intractable = (degree >= 0) & (
            (min_cost[component] > np.log(MAX_JOINT_STATES)) | (len(rounds) == MAX_ROUNDS)
        )
        if is_intractable.any():
            budget.reject_components(np.bincount(component[is_intractable], minlength=len(component_sizes)) > 0)
        is_cheap = (cost <= np.log(MAX_SMALL_TABLE_ENTRIES)) & (
            (component_sizes[component] > MAX_SEQUENTIAL_VARIABLES) | (degree <= 1)
        )
        is_selected = find_independent_set(
            adjacency, (degree >= 0) & (is_cheap | (cost == min_cost[component])), (bit_reversed_rank, cost)
        )
        variables = np.flatnonzero(is_selected)
        adjacent_variables = adjacency[variables]
        neighbours = filter_members(adjacent_variables, ~is_selected[adjacent_variables.indices])
        table_counts = np.bincount(scopes.indices, minlength=len(domain_sizes))[variables]
        budget.add_cost(
            variables, np.exp(cost[variables]) * table_counts, np.where(degree[variables], ELIMINATION_ENTRY_COST, 0)
        )
        rounds.append(EliminationRound(variables, neighbours))
        scopes = sparse.vstack([scopes[np.flatnonzero(~(scopes @ is_selected))], neighbours], format="csr")
    budget.check_limits()
    return rounds


def check_operation_count(statements: Iterable[Statement], row_count: int, domain_sizes: np.ndarray) -> None:
    """Reject the variables with the largest domains if `statements` exceed the limit despite UNARY_ENTRY_COST."""
    operation_count = sum(
        statement.iterations.row_count * max(prod(operand.shape) for operand in (expr, *get_children(expr)))
        for statement in statements
        for expr in walk_expressions(*statement.inputs)
        if get_children(expr)
    )
    if (
        operation_count > MAX_OPERATIONS_PER_ROW * row_count + MAX_EXCESS_OPERATIONS
        and domain_sizes.max() > MAX_COST_PER_ROW
    ):
        raise MarginalizationError(np.flatnonzero(2 * domain_sizes > domain_sizes.max()))


def _reverse_bits(numbers: np.ndarray) -> np.ndarray:
    """Return sort keys in bit-reversal order: 0, 2, 4... precede 1, 3, 5..., recursively within each half."""
    reversed_bits = np.zeros(len(numbers), np.int64)
    for bit in range(int(numbers.max(initial=0)).bit_length()):
        reversed_bits = reversed_bits << 1 | (~numbers >> bit) & 1
    return -reversed_bits


class _CostBudget:
    """The cost of each connected component of variables, and its limit given the component's row count."""

    def __init__(self, scopes: sparse.csr_array, log_sizes: np.ndarray, limits_time: bool) -> None:
        self._limits_time = limits_time
        component_count, self.component = csgraph.connected_components(scopes.T @ scopes, directed=False)
        self._use_counts = np.bincount(scopes.indices, minlength=len(log_sizes))
        first_variables = scopes.indices[scopes.indptr[:-1]]
        self._row_counts = np.bincount(self.component[first_variables], minlength=component_count)
        self._costs, self._entry_counts = np.zeros(component_count), np.zeros(component_count)
        self.add_cost(
            first_variables, np.exp(scopes @ log_sizes), np.where(np.diff(scopes.indptr) > 1, 1, UNARY_ENTRY_COST)
        )

    def add_cost(self, variables: np.ndarray, entry_counts: np.ndarray, entry_cost: np.ndarray) -> None:
        self._costs += np.bincount(self.component[variables], entry_counts * entry_cost, len(self._costs))
        self._entry_counts += np.bincount(self.component[variables], entry_counts, len(self._costs))

    def check_limits(self) -> None:
        excess_cost = (self._costs - MAX_COST_PER_ROW * self._row_counts).clip(0) * self._limits_time
        if (excess_cost > MAX_EXCESS_COST).any():
            self.reject_components(excess_cost > MAX_EXCESS_COST)
        if excess_cost.sum() > TOTAL_EXCESS_COST_FACTOR * MAX_EXCESS_COST:
            self.reject_components(excess_cost > 0)
        if self._entry_counts.sum() > MAX_TABLE_ENTRIES:
            entries_per_row = self._entry_counts / self._row_counts.clip(1)
            self.reject_components(2 * entries_per_row > entries_per_row.max())

    def reject_components(self, component_mask: np.ndarray) -> None:
        """Reject the hubs in `component_mask`, which may decouple the other variables; without hubs, reject all."""
        is_rejected = component_mask[self.component]
        is_hub = is_rejected & (self._use_counts > HUB_DEGREE_RATIO * np.median(self._use_counts[is_rejected]))
        raise MarginalizationError(np.flatnonzero(is_hub if is_hub.any() else is_rejected))
