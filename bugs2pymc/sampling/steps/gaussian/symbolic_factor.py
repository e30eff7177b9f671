"""The fill-reducing order and the nonzero pattern of a sparse Cholesky factor, which planning computes once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bugs2pymc.lazy_imports import sparse

# Columns with one pattern update later columns this many at a time, which shares the indirect addressing among them.
PANEL_WIDTH = 4
# The usual threshold of minimum-degree orderings, times the square root of the size: denser columns go last.
DENSE_COLUMN_DEGREE = 10
# A factorization above this many multiplications takes 0.1 s, and a run needs about 30,000 of them.
MAX_MULTIPLICATION_COUNT = 300_000_000


@dataclass(frozen=True, eq=False)
class SymbolicFactor:
    """A lower triangle in compressed sparse column form. Each column begins with its diagonal entry."""

    ranks: np.ndarray  # the factor's row and column for each of the matrix's
    column_starts: np.ndarray
    rows: np.ndarray

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def multiplication_count(self) -> float:
        return float(np.sum(np.diff(self.column_starts) ** 2) / 2)

    @cached_property
    def columns(self) -> np.ndarray:
        return np.repeat(np.arange(self.size), np.diff(self.column_starts))

    def find_entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the index in the factor of each given entry of the symmetric matrix."""
        rows, columns = self.ranks[rows], self.ranks[columns]
        keys = np.minimum(rows, columns) * self.size + np.maximum(rows, columns)
        return np.searchsorted(self.columns * self.size + self.rows, keys)

    @cached_property
    def updates(self) -> tuple[np.ndarray, np.ndarray]:
        """The start of each column's updates, and for each update: its entry, its source column, and its width.

        Entry (j, k) updates column j by column k. Below a panel, the entry in its first column stands for all.
        """
        counts, indices = np.diff(self.column_starts), np.arange(self.size)
        parents = np.where(counts > 1, self.rows[np.minimum(self.column_starts[:-1] + 1, len(self.rows) - 1)], -1)
        continues_supernode = np.r_[False, (parents[:-1] == indices[1:]) & (counts[:-1] == counts[1:] + 1)]
        supernode_starts = np.maximum.accumulate(np.where(continues_supernode, 0, indices))
        panel_starts = indices - (indices - supernode_starts) % PANEL_WIDTH
        is_full_panel = np.bincount(panel_starts)[panel_starts] == PANEL_WIDTH
        is_wide = is_full_panel[self.columns] & (self.rows >= panel_starts[self.columns] + PANEL_WIDTH)
        entries = np.flatnonzero(
            np.where(is_wide, panel_starts[self.columns] == self.columns, self.rows > self.columns)
        )
        entries = entries[np.lexsort((is_wide[entries], self.rows[entries]))]
        table = np.column_stack([entries, self.columns[entries], np.where(is_wide[entries], PANEL_WIDTH, 1)])
        return np.searchsorted(self.rows[entries], np.arange(self.size + 1)), table


def analyze_pattern(size: int, rows: np.ndarray, columns: np.ndarray) -> SymbolicFactor | None:
    """Return the factor of a symmetric matrix with entries at (`rows`, `columns`), or None if it is too costly."""
    pattern = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))
    pattern = pattern + pattern.T + sparse.eye_array(size, dtype=bool)
    order = _find_elimination_order(pattern)
    upper = sparse.triu(pattern[order][:, order], format="csr")
    row_starts, indices = upper.indptr.tolist(), upper.indices.tolist()
    inherited_rows: dict[int, set[int]] = {}
    factor_rows: list[int] = []
    column_starts, multiplication_count = [0], 0
    for column in range(size):
        row_set = inherited_rows.pop(column, set())
        row_set.update(indices[row_starts[column] : row_starts[column + 1]])
        sorted_rows = sorted(row_set)
        factor_rows += sorted_rows
        column_starts.append(len(factor_rows))
        if (multiplication_count := multiplication_count + len(row_set) ** 2 // 2) > MAX_MULTIPLICATION_COUNT:
            return None
        if len(sorted_rows) > 1:
            inherited_rows.setdefault(sorted_rows[1], set()).update(sorted_rows[1:])
    return SymbolicFactor(np.argsort(order), np.array(column_starts), np.array(factor_rows))


def _find_elimination_order(pattern: sparse.csr_array) -> np.ndarray:
    from scipy.sparse.linalg import spilu  # slow to import

    size = pattern.shape[0]
    is_dense = np.diff(pattern.indptr) > min(DENSE_COLUMN_DEGREE * np.sqrt(size), size / 2)
    sparse_indices = np.flatnonzero(~is_dense)
    if len(sparse_indices):
        # SciPy exposes SuperLU's minimum-degree ordering only with a factorization. This one drops every entry.
        matrix = pattern[sparse_indices][:, sparse_indices] + size * sparse.eye_array(len(sparse_indices))
        ranks = spilu(
            sparse.csc_array(matrix),
            drop_tol=1,
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        ).perm_c
        sparse_indices = sparse_indices[np.argsort(ranks)]
    return np.concatenate([sparse_indices, np.flatnonzero(is_dense)])
