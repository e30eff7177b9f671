"""Domains of discrete variables, and factor tables with one entry per joint state of their scope."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bugs2pymc.lazy_imports import sparse

NO_VARIABLE = -1  # pads a scope; arrays indexed by variable have one extra last entry for it


class MarginalizationError(Exception):
    """`variables` cannot be marginalized and must remain in the graph."""

    def __init__(self, variables: np.ndarray) -> None:
        self.variables = variables[variables != NO_VARIABLE]


def enumerate_segments(segment_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For concatenated segments of `segment_lengths`, return each item's segment index and its index within it."""
    segment_indices = np.repeat(np.arange(len(segment_lengths)), segment_lengths)
    return segment_indices, np.arange(len(segment_indices)) - (np.cumsum(segment_lengths) - segment_lengths)[
        segment_indices
    ]


def sort_unique(numbers: np.ndarray) -> np.ndarray:
    """Return the sorted unique values. `return_counts` makes NumPy sort: hashing is slower if most values differ."""
    return np.unique(numbers, return_counts=True)[0]


def build_set_matrix(members: np.ndarray, universe_size: int) -> sparse.csr_array:
    """Return a sparse boolean matrix with one set per row of `members`."""
    set_count, width = members.shape
    sets = sparse.csr_array(
        (np.ones(members.size, bool), members.flatten(), np.arange(set_count + 1) * width),
        shape=(set_count, universe_size),
    )
    sets.sum_duplicates()
    return sets


def filter_members(sets: sparse.csr_array, member_mask: np.ndarray) -> sparse.csr_array:
    """Return `sets` restricted by `member_mask`, which has one boolean per stored member."""
    prefix_counts = np.concatenate([[0], np.cumsum(member_mask)])
    return sparse.csr_array(
        (sets.data[member_mask], sets.indices[member_mask], prefix_counts[sets.indptr]), shape=sets.shape
    )


def build_padded_scopes(sets: sparse.csr_array) -> np.ndarray:
    """Return `sets` as a dense matrix with sorted rows, padded with NO_VARIABLE."""
    sets = sets.sorted_indices()
    widths = np.diff(sets.indptr)
    scopes = np.full((len(widths), widths.max(initial=0)), NO_VARIABLE)
    scopes[enumerate_segments(widths)] = sets.indices
    return scopes


@dataclass(frozen=True, eq=False)
class Domains:
    """The concatenated, ascending `values` of all variables. A state is an index into one variable's segment."""

    sizes: np.ndarray
    values: np.ndarray

    @classmethod
    def from_bounds(cls, lower: np.ndarray, upper: np.ndarray) -> Domains:
        sizes = np.append(upper - lower + 1, 1).astype(np.intp)
        variable, state = enumerate_segments(sizes)
        return cls(sizes, np.append(lower, 0.0)[variable] + state)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def lower_values(self) -> np.ndarray:
        return self.values[self.offsets].astype(np.intp)

    @cached_property
    def variable_indices(self) -> np.ndarray:
        """The variable to which each of `values` belongs."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def select_values(self, value_mask: np.ndarray) -> Domains:
        return Domains(
            np.bincount(self.variable_indices[value_mask], minlength=len(self.sizes)), self.values[value_mask]
        )

    def drop_fixed_variables(self, sets: sparse.csr_array) -> sparse.csr_array:
        """Return `sets` without the variables that have only one state."""
        return filter_members(sets, self.sizes[sets.indices] > 1)


@dataclass(frozen=True, eq=False)
class TableEntries:
    """Joint states. Each has a row index, the scope of that row, and the state of each variable in the scope."""

    row_indices: np.ndarray
    scope: np.ndarray
    states: np.ndarray

    def __len__(self) -> int:
        return len(self.row_indices)

    def select_entries(self, entry_indices: np.ndarray) -> TableEntries:
        return TableEntries(self.row_indices[entry_indices], self.scope[entry_indices], self.states[entry_indices])


class TableLayout:
    """The layout of concatenated tables, one per row of `scope`. The last variable of a scope varies fastest.

    With `offsets`, rows may share a table, and `entries` has no meaning.
    """

    def __init__(self, scope: np.ndarray, domains: Domains, offsets: np.ndarray | None = None) -> None:
        self.scope = scope
        self.extents = domains.sizes[scope]
        self.sizes = self.extents.prod(axis=1)
        self.strides = self.sizes[:, None] // self.extents.cumprod(axis=1)
        self.offsets = np.cumsum(self.sizes) - self.sizes if offsets is None else offsets

    @cached_property
    def entries(self) -> TableEntries:
        row_indices, local_indices = enumerate_segments(self.sizes)
        return TableEntries(
            row_indices,
            self.scope[row_indices],
            local_indices[:, None] // self.strides[row_indices] % self.extents[row_indices],
        )

    def find_entry_indices(self, row_indices: np.ndarray, entries: TableEntries) -> np.ndarray:
        """Return the index of each of `entries` in the table of its row. Its scope must include that row's scope."""
        entry_indices = self.offsets[row_indices]
        for variables, strides in zip(self.scope[row_indices].T, self.strides[row_indices].T, strict=True):
            for entry_variables, states in zip(entries.scope.T, entries.states.T, strict=True):
                entry_indices = entry_indices + (variables == entry_variables) * states * strides
        return entry_indices


@dataclass(frozen=True, eq=False)
class FactorTables:
    """The scalar IR nodes for each entry of `layout`, with shape `(entries, ...)`."""

    layout: TableLayout
    nodes: np.ndarray

    def share_rows(self, row_indices: np.ndarray, scope: np.ndarray, domains: Domains) -> FactorTables:
        """Return tables in which each row of `scope` uses the table of its one of `row_indices`."""
        return FactorTables(TableLayout(scope, domains, self.layout.offsets[row_indices]), self.nodes)
