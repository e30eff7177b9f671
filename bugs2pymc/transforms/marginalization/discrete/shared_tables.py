"""Factor tables that many rows share, such as the transition matrix of every step of a chain.

Rows are compared before they are expanded, so the work grows with the number of distinct tables only.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.graph_algorithms import concatenate_ranges
from bugs2pymc.ir.editing import find_distinct_rows, group_indices_by_key
from bugs2pymc.ir.graph import Graph, Stochastic
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import ScalarIR
from bugs2pymc.transforms.marginalization.discrete.scopes import DependentRows
from bugs2pymc.transforms.marginalization.discrete.tables import (
    NO_VARIABLE,
    FactorTables,
    MarginalizationError,
    build_padded_scopes,
    enumerate_segments,
)
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables
from bugs2pymc.transforms.simplification.deduplication import compute_value_numbering

MAX_SCOPE_SIZE = 3  # a side variable between two others


class RowClassifier:
    """Finds the rows that are the same function of their variables.

    Variables of one statement with the same one of `labels` count as the same, and must have the same domain.
    """

    def __init__(self, graph: Graph, variables: DiscreteVariables, is_included: np.ndarray, labels: np.ndarray) -> None:
        representatives: dict[str, np.ndarray] = {}
        self._roles = np.full(variables.count + 1, NO_VARIABLE)  # the first variable that counts as the same
        for name, flat_indices, variable_indices in variables.iterate_selected(is_included):
            first_rows, classes = find_distinct_rows([labels[variable_indices]], len(variable_indices))
            self._roles[variable_indices] = variable_indices[first_rows[classes]]
            array_representatives = representatives.setdefault(name, np.arange(graph.arrays[name].size))
            array_representatives[flat_indices] = flat_indices[first_rows[classes]]
        self._numbering = compute_value_numbering(graph, only_if_profitable=False, representatives=representatives)

    def classify_rows(self, dependent: DependentRows) -> tuple[np.ndarray, np.ndarray]:
        """Return the first row of each class, and the class of each row."""
        statement, row_count = dependent.statement, len(dependent.row_indices)
        value = statement.log_density if isinstance(statement, Stochastic) else statement.value
        roles = self._roles[build_padded_scopes(dependent.scope)]
        sorted_roles = np.sort(roles, axis=1)
        is_ambiguous = ((np.diff(sorted_roles) == 0) & (sorted_roles[:, 1:] != NO_VARIABLE)).any(axis=1)
        keys = [
            self._numbering.classify_rows(value, row_count)[1],
            roles,
            np.where(is_ambiguous, np.arange(row_count), -1),
        ]
        return find_distinct_rows(keys, row_count)


def classify_segments(items: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `find_distinct_rows` for the consecutive segments of `items` that have `lengths`."""
    offsets, first_equal = np.cumsum(lengths) - lengths, np.empty(len(lengths), np.intp)
    for length, indices in group_indices_by_key(lengths):
        first_rows, classes = find_distinct_rows([items[offsets[indices, None] + np.arange(length)]], len(indices))
        first_equal[indices] = indices[first_rows[classes]]
    return np.unique(first_equal, return_inverse=True)


@dataclass(frozen=True, eq=False)
class SummedTables:
    """The distinct tables in `nodes`, in C order with `extents`, and the class of each requested scope."""

    nodes: np.ndarray
    extents: np.ndarray
    classes: np.ndarray

    @property
    def offsets(self) -> np.ndarray:
        sizes = self.extents.prod(axis=1)
        return np.cumsum(sizes) - sizes


class TablePool:
    """The tables that have not been summed yet. Each row is a view into `nodes`, indexed by the variables' values."""

    def __init__(self, scalar_ir: ScalarIR, max_entry_count: int) -> None:
        self._scalar_ir, self._max_entry_count = scalar_ir, max_entry_count
        self._nodes, self._offsets = np.zeros(0, np.intp), np.zeros(0, np.intp)
        self._strides = np.zeros((0, MAX_SCOPE_SIZE), np.intp)
        self.scopes = np.zeros((0, MAX_SCOPE_SIZE), np.intp)

    def add_tables(self, tables: FactorTables, lower_values: np.ndarray) -> None:
        """Add `tables`, in which state 0 of each variable is its one of `lower_values`."""
        layout = tables.layout
        padding = ((0, 0), (0, MAX_SCOPE_SIZE - layout.scope.shape[1]))
        offsets = len(self._nodes) + layout.offsets - (lower_values[layout.scope] * layout.strides).sum(axis=1)
        self._offsets = np.concatenate([self._offsets, offsets])
        self._nodes = np.concatenate([self._nodes, tables.nodes])
        self._strides = np.vstack([self._strides, np.pad(layout.strides, padding)])
        self.scopes = np.vstack([self.scopes, np.pad(layout.scope, padding, constant_values=NO_VARIABLE)])

    def sum_tables(
        self, scope_indices: np.ndarray, scopes: np.ndarray, lower_values: np.ndarray, sizes: np.ndarray
    ) -> SummedTables:
        """Sum each row into the one of `scopes` that `scope_indices` gives, if that is not negative, and remove it."""
        is_taken = scope_indices >= 0
        targets, strides = scope_indices[is_taken], self._strides[is_taken]
        strides = ((self.scopes[is_taken, None] == scopes[targets][..., None]) * strides[:, None]).sum(axis=2)
        strides *= scopes[targets] != NO_VARIABLE
        offsets = self._offsets[is_taken] + (strides * lower_values[scopes[targets]]).sum(axis=1)
        self._offsets, self._strides = self._offsets[~is_taken], self._strides[~is_taken]
        self.scopes = self.scopes[~is_taken]

        views = find_distinct_rows([offsets, strides], len(offsets))[1]
        order, term_counts = np.lexsort((views, targets)), np.bincount(targets, minlength=len(scopes))
        extents = sizes[scopes]
        first_scopes, classes = find_distinct_rows(
            [classify_segments(views[order], term_counts)[1], extents], len(scopes)
        )
        extents, term_starts = extents[first_scopes], (np.cumsum(term_counts) - term_counts)[first_scopes]
        table_sizes, term_counts = extents.prod(axis=1), term_counts[first_scopes]
        if table_sizes @ term_counts.clip(1) > self._max_entry_count:
            raise MarginalizationError(scopes.ravel())
        terms, term_classes = order[concatenate_ranges(term_starts, term_counts)], enumerate_segments(term_counts)[0]
        term_indices, local_indices = enumerate_segments(table_sizes[term_classes])
        entry_classes, terms = term_classes[term_indices], terms[term_indices]
        groups, node_indices = (np.cumsum(table_sizes) - table_sizes)[entry_classes] + local_indices, offsets[terms]
        for axis in reversed(range(scopes.shape[1])):
            local_indices, states = np.divmod(local_indices, extents[entry_classes, axis])
            node_indices += states * strides[terms, axis]
        nodes = self._scalar_ir.sum_groups(groups, self._nodes[node_indices], table_sizes.sum())
        return merge_equal_tables(SummedTables(nodes, extents, classes))


def merge_equal_tables(tables: SummedTables) -> SummedTables:
    sizes = tables.extents.prod(axis=1)
    keys: Sequence[np.ndarray] = [classify_segments(tables.nodes, sizes)[1], tables.extents]
    first_tables, classes = find_distinct_rows(keys, len(sizes))
    nodes = tables.nodes[concatenate_ranges(tables.offsets[first_tables], sizes[first_tables])]
    return SummedTables(nodes, tables.extents[first_tables], classes[tables.classes])
