"""Reduces the factors of Markov chains to emission and transition tables, by eliminating the side variables.

Each variable has a window, the range of values that its unary factors allow. Factors of several variables are expanded
on the hull of the windows of each statement, so that rows with different windows still share a table.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bugs2pymc.ir.editing import find_distinct_rows, group_indices_by_key
from bugs2pymc.ir.graph import Graph
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.library.markov import count_transitions
from bugs2pymc.patterns.markov_chains import ChainStructure
from bugs2pymc.transforms.marginalization.discrete.chain_tables import ChainTables, build_chain_tables
from bugs2pymc.transforms.marginalization.discrete.eliminate import Bucket, clip_slope, marginalize_bucket
from bugs2pymc.transforms.marginalization.discrete.expand import Expander
from bugs2pymc.transforms.marginalization.discrete.factors import Factors, find_feasible_states
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import ERROR, ZERO, ScalarIR
from bugs2pymc.transforms.marginalization.discrete.scopes import DependentRows, Scopes
from bugs2pymc.transforms.marginalization.discrete.shared_tables import (
    RowClassifier,
    SummedTables,
    TablePool,
    merge_equal_tables,
)
from bugs2pymc.transforms.marginalization.discrete.tables import (
    NO_VARIABLE,
    Domains,
    FactorTables,
    MarginalizationError,
    TableLayout,
    build_padded_scopes,
    enumerate_segments,
)
from bugs2pymc.transforms.marginalization.discrete.truncation import TruncatedSupports
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables
from bugs2pymc.transforms.simplification.deduplication import ValueNumbering

MAX_SHARED_ENTRIES = 8_000_000  # of the distinct tables of one sum; heuristic: seconds of planning, and 1 GB
ENTRY_COST = 16  # of evaluating one table entry, in transitions of the forward algorithm; from timings
EXPANSION_OVERHEAD = 8  # heuristic: entries that are expanded for each one that remains distinct
SIDE_LABEL = 2  # variables on a path have the labels 0 and 1 in turn, so that the variables of a factor differ


@dataclass(frozen=True, eq=False)
class EliminatedChains:
    scalar_ir: ScalarIR
    hulls: Domains
    buckets: list[Bucket]  # of the side variables, in elimination order
    chain_tables: ChainTables
    term_nodes: np.ndarray  # the terms that no state changes


class ChainEliminator:
    """Every variable in `is_marginalized` must belong to a chain of `structure`."""

    def __init__(
        self,
        duplicates: ValueNumbering,
        variables: DiscreteVariables,
        is_marginalized: np.ndarray,
        scopes: Scopes,
        structure: ChainStructure,
    ) -> None:
        self._graph: Graph = duplicates.graph
        self._duplicates, self._variables, self._is_marginalized = duplicates, variables, is_marginalized
        self._scopes, self._structure = scopes, structure
        self._labels = np.full(variables.count, SIDE_LABEL)
        self._labels[structure.path_variables] = structure.positions % 2
        previous_variables = np.where(structure.positions > 0, np.roll(structure.path_variables, 1), NO_VARIABLE)
        self._pairs = np.column_stack([previous_variables, structure.path_variables])
        self._classifier = RowClassifier(self._graph, variables, is_marginalized, self._labels)

    def eliminate_side_variables(self, supports: TruncatedSupports, max_cost: float = np.inf) -> EliminatedChains:
        """Reject all variables, as early as possible, if a gradient would cost over `max_cost` transitions."""
        scalar_ir, windows, unary_factors = self._build_unary_factors(supports)
        self._check_limit(windows.sizes[self._pairs].prod(axis=1, dtype=float).sum(), max_cost)
        max_entry_count = int(min(MAX_SHARED_ENTRIES, EXPANSION_OVERHEAD * max_cost / ENTRY_COST))
        hulls, pool = self._build_hulls(windows), TablePool(scalar_ir, max_entry_count)
        for dependent, tables in zip(self._select_rows(self._scopes.factors, True), unary_factors.tables, strict=True):
            layout = TableLayout(build_padded_scopes(dependent.scope), windows)
            pool.add_tables(FactorTables(layout, tables.nodes), windows.lower_values)
        self._add_shared_factors(
            pool, Expander(scalar_ir, self._variables, self._is_marginalized, hulls, max_entry_count)
        )
        buckets = [
            bucket
            for variables, neighbours in self._structure.side_rounds
            for bucket in self._eliminate_round(pool, scalar_ir, hulls, variables, neighbours)
        ]
        chain_tables = self._build_chain_tables(pool, unary_factors, windows, hulls)
        entry_count = sum(map(len, chain_tables.node_groups)) + sum(bucket.log_weights.size for bucket in buckets)
        self._check_limit(count_transitions(chain_tables.steps) + ENTRY_COST * entry_count, max_cost)
        term_nodes = np.concatenate(unary_factors.state_independent_nodes)
        if (scalar_ir.batch_indices[np.concatenate([term_nodes, *chain_tables.node_groups])] == ERROR).any():
            # An index is out of range at some state. Variable elimination finds out whether that state is feasible.
            raise MarginalizationError(np.flatnonzero(self._is_marginalized))
        return EliminatedChains(scalar_ir, hulls, buckets, chain_tables, term_nodes)

    def _check_limit(self, value: float, limit: float) -> None:
        if value > limit:
            raise MarginalizationError(np.flatnonzero(self._is_marginalized))

    def _select_rows(self, dependents: list[DependentRows], selects_unary: bool) -> list[DependentRows]:
        """Return the rows whose only variable is on a path if `selects_unary`, and otherwise the other rows."""
        selections = []
        for dependent in dependents:
            scope = dependent.scope
            is_unary = (np.diff(scope.indptr) == 1) & (self._labels[scope.indices[scope.indptr[:-1]]] != SIDE_LABEL)
            if len(rows := np.flatnonzero(is_unary == selects_unary)):
                selections.append(dependent.select_rows(rows))
        return selections

    def _build_unary_factors(self, supports: TruncatedSupports) -> tuple[ScalarIR, Domains, Factors]:
        """Return the factors on windows that exclude the infeasible values at both ends of `supports`."""
        lower, upper = (np.where(self._is_marginalized, bound, 0) for bound in (supports.lower, supports.upper))
        self._check_limit((upper - lower).sum(), MAX_SHARED_ENTRIES)
        while True:
            windows, scalar_ir = Domains.from_bounds(lower, upper), ScalarIR(self._graph, self._duplicates)
            expander = Expander(scalar_ir, self._variables, self._is_marginalized, windows)
            for dependent in self._select_rows(self._scopes.deterministics, True):
                expander.expand_deterministic(dependent)
            factors = Factors(expander, self._select_rows(self._scopes.factors, True))
            feasible = windows.select_values(find_feasible_states(factors.tables, windows))
            if not feasible.sizes.all():
                raise MarginalizationError(np.flatnonzero(feasible.sizes == 0))
            feasible_bounds = feasible.lower_values[:-1], feasible.values[feasible.offsets + feasible.sizes - 1][:-1]
            if np.array_equal(feasible_bounds, (lower, upper)):
                return scalar_ir, windows, factors
            lower, upper = feasible_bounds

    def _build_hulls(self, windows: Domains) -> Domains:
        lower, upper = windows.lower_values[:-1].copy(), (windows.lower_values + windows.sizes - 1)[:-1]
        for _, _, variables in self._variables.iterate_selected(self._is_marginalized):
            lower[variables], upper[variables] = lower[variables].min(), upper[variables].max()
        self._check_limit((upper - lower).sum(), MAX_SHARED_ENTRIES)
        return Domains.from_bounds(lower, upper)

    def _add_shared_factors(self, pool: TablePool, expander: Expander) -> None:
        hulls = expander.domains
        for dependent in self._scopes.deterministics:
            expander.expand_deterministic(dependent, self._classifier.classify_rows(dependent))
        for dependent in self._select_rows(self._scopes.factors, False):
            first_rows, classes = self._classifier.classify_rows(dependent)
            (tables,) = Factors(expander, [dependent.select_rows(first_rows)], linearizes_counts=False).tables
            pool.add_tables(tables.share_rows(classes, build_padded_scopes(dependent.scope), hulls), hulls.lower_values)

    def _eliminate_round(
        self, pool: TablePool, scalar_ir: ScalarIR, hulls: Domains, variables: np.ndarray, neighbours: sparse.csr_array
    ) -> list[Bucket]:
        buckets = []
        for size, members in group_indices_by_key(hulls.sizes[variables]):
            scopes = np.column_stack([build_padded_scopes(neighbours[members]), variables[members]])
            scope_indices = np.full(len(hulls.sizes), -1)
            scope_indices[variables[members]] = np.arange(len(members))
            scalar_ir.label = "joint"
            joint = pool.sum_tables(scope_indices[pool.scopes].max(axis=1), scopes, hulls.lower_values, hulls.sizes)
            scalar_ir.label, matrix = "marginal", joint.nodes.reshape(-1, size)
            first_rows, weight_rows = find_distinct_rows([matrix], len(matrix))
            layout = TableLayout(scopes[:, :-1], hulls, joint.offsets[joint.classes] // size)
            buckets.append(
                Bucket(variables[members], layout, weight_rows, matrix[first_rows], np.full(len(first_rows), ZERO))
            )
            marginals = marginalize_bucket(scalar_ir, buckets[-1])[weight_rows]
            pool.add_tables(FactorTables(layout, marginals), hulls.lower_values)
        return buckets

    def _build_chain_tables(
        self, pool: TablePool, unary_factors: Factors, windows: Domains, hulls: Domains
    ) -> ChainTables:
        scalar_ir, pairs, variables = unary_factors.scalar_ir, self._pairs, self._structure.path_variables
        step_indices = np.full(len(hulls.sizes), -1)
        step_indices[variables] = np.arange(len(variables))
        scalar_ir.label, is_pair = "transition", (pool.scopes != NO_VARIABLE).sum(axis=1) > 1
        pair_indices = np.where(is_pair, step_indices[pool.scopes].max(axis=1), -1)
        matrices = pool.sum_tables(pair_indices, pairs, hulls.lower_values, hulls.sizes)
        scalar_ir.label = "emission"
        emissions = pool.sum_tables(
            step_indices[pool.scopes].max(axis=1), variables[:, None], windows.lower_values, windows.sizes
        )
        emissions = _add_slopes(scalar_ir, emissions, unary_factors.sum_slopes()[variables])
        block_starts = (windows.lower_values - hulls.lower_values)[pairs]
        return build_chain_tables(
            scalar_ir,
            emissions,
            matrices,
            block_starts,
            windows.sizes[pairs],
            variables,
            windows.lower_values[variables],
        )


def _add_slopes(scalar_ir: ScalarIR, emissions: SummedTables, slopes: np.ndarray) -> SummedTables:
    """Add to each variable's table its one of `slopes` times the state."""
    if (slopes == ZERO).all():
        return emissions
    first_variables, classes = find_distinct_rows([emissions.classes, slopes], len(slopes))
    old_classes = emissions.classes[first_variables]
    table_indices, states = enumerate_segments(emissions.extents[old_classes, 0])
    finite_slopes = scalar_ir.add_operation(clip_slope, [slopes[first_variables]])
    nodes = scalar_ir.add_operation(
        lambda log_weight, slope, state: build_call("+", log_weight, build_call("*", slope, state)),
        [
            emissions.nodes[emissions.offsets[old_classes][table_indices] + states],
            finite_slopes[table_indices],
            scalar_ir.intern_constants(states.astype(float)),
        ],
    )
    return merge_equal_tables(SummedTables(nodes, emissions.extents[old_classes], classes))
