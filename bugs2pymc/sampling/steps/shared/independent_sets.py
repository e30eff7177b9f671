"""Greedy graph coloring of update blocks into conditionally independent sets, which are updated simultaneously."""

from __future__ import annotations

import numpy as np

from bugs2pymc.lazy_imports import sparse

MIN_SET_SIZE = 5  # a set costs two more density evaluations than a single update block
MAX_VISITED_ENTRIES = 50_000_000  # heuristic: planning time against the number of blocks left to sequential updates


def find_independent_sets(terms: sparse.csr_array) -> list[np.ndarray]:
    """Return disjoint sets of rows of `terms` that share no column. Rows in no set are updated sequentially."""
    row_count = terms.shape[0]
    # A row that shares a term with most others cannot join a large set, and would only slow the search.
    max_term_degree = (
        terms.multiply(terms.sum(axis=0)[None, :]).max(axis=1).toarray() if terms.nnz else np.zeros(row_count)
    )
    remaining_rows = np.flatnonzero(max_term_degree * MIN_SET_SIZE <= row_count)
    # In index order, a Markov chain would yield only one row per round.
    remaining_rows = remaining_rows[np.random.default_rng(0).permutation(len(remaining_rows))]
    independent_sets: list[np.ndarray] = []
    visited_entries = 0
    while len(remaining_rows) >= MIN_SET_SIZE and visited_entries < MAX_VISITED_ENTRIES:
        remaining_terms = terms[remaining_rows]
        visited_entries += remaining_terms.nnz
        is_selected = find_maximal_independent_set(remaining_terms)
        if is_selected.sum() < MIN_SET_SIZE:
            break
        independent_sets.append(np.sort(remaining_rows[is_selected]))
        remaining_rows = remaining_rows[~is_selected]
    return independent_sets


def find_maximal_independent_set(terms: sparse.csr_array) -> np.ndarray:
    """Return a maximal set of rows that share no column. Each round selects the candidates first in all columns."""
    row_count, column_count = terms.shape
    rows, columns = terms.nonzero()
    is_selected, is_candidate = np.zeros(row_count, bool), np.ones(row_count, bool)
    while is_candidate.any():
        first_row = np.full(column_count, row_count, rows.dtype)
        np.minimum.at(first_row, columns, rows)
        newly_selected = is_candidate.copy()
        newly_selected[rows[first_row[columns] != rows]] = False
        is_column_used = np.zeros(column_count, bool)
        is_column_used[columns[newly_selected[rows]]] = True
        is_selected |= newly_selected
        is_candidate &= ~newly_selected
        is_candidate[rows[is_column_used[columns]]] = False
        rows, columns = rows[is_candidate[rows]], columns[is_candidate[rows]]
    return is_selected
