"""Ancestors and descendants of one set of elements, as masks of elements and of statement rows.

A row depends on all that it reads, and a search may pass through stochastic statements. No edges are stored, so memory
is linear in the reads. `dependencies` is finer, separating the entries of a row, but covers only the log density.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.element_reads import ElementReads, iterate_reads
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.expressions import Expr
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph, Potential, Statement

# Heuristic: sorting is cheaper than a histogram when the index range exceeds the index count by this factor.
SPARSE_RANGE_RATIO_THRESHOLD = 20


@dataclass(frozen=True, eq=False)
class Reachability:
    """Flat masks of the reached unknown elements of each defined array, and masks of each statement's reached rows."""

    element_masks: dict[str, np.ndarray]
    row_masks: dict[Statement, np.ndarray]

    def intersects(self, expr: Expr) -> bool:
        """Return whether `expr` may read a reached element."""
        return any(
            self.element_masks[reads.name][reads.flat_indices].any()
            for reads in iterate_reads([expr], self.element_masks)
        )


def accept_any_statement(statement: Statement) -> bool:
    return True


def is_deterministic(statement: Statement) -> bool:
    return isinstance(statement, Deterministic)


def _make_empty_reachability(graph: Graph) -> Reachability:
    return Reachability(
        {name: np.zeros(graph.arrays[name].size, bool) for name in graph.definitions},
        {statement: np.zeros(statement.iterations.row_count, bool) for statement in graph.statements},
    )


def _find_unique_indices(indices: np.ndarray, size: int) -> np.ndarray:
    is_sparse = SPARSE_RANGE_RATIO_THRESHOLD * len(indices) < size
    return np.unique(indices) if is_sparse else np.flatnonzero(np.bincount(indices))


def find_ancestors(
    graph: Graph,
    exprs: Iterable[Expr],
    should_traverse: Callable[[Statement], bool] = accept_any_statement,
    known_indices: Mapping[str, np.ndarray] | None = None,
) -> Reachability:
    """Return the elements that `exprs` access, transitively through the statements that `should_traverse` accepts.

    The flat indices in `known_indices` are treated as known.
    """
    reachability = _make_empty_reachability(graph)
    unvisited_masks = {name: np.isnan(graph.arrays[name].known_values.ravel()) for name in graph.definitions}
    for name, flat_indices in (known_indices or {}).items():
        if name in unvisited_masks:
            unvisited_masks[name][flat_indices] = False
    inputs: dict[int, list[ElementReads]] = {}
    frontier: dict[str, list[np.ndarray]] = defaultdict(list)
    for reads in iterate_reads(exprs, graph.definitions):
        frontier[reads.name].append(reads.flat_indices.ravel())
    while frontier:
        name = next(iter(frontier))
        flat_indices = np.concatenate(frontier.pop(name))
        flat_indices = _find_unique_indices(flat_indices[unvisited_masks[name][flat_indices]], graph.arrays[name].size)
        unvisited_masks[name][flat_indices] = False
        reachability.element_masks[name][flat_indices] = True
        definition_map = graph.definitions[name]
        statement_indices = definition_map.statement_index[flat_indices]
        for statement_index in _find_unique_indices(
            statement_indices[statement_indices != UNDEFINED_INDEX], len(graph.statements)
        ):
            statement = graph.statements[statement_index]
            row_indices = definition_map.row_index[flat_indices[statement_indices == statement_index]]
            row_indices = _find_unique_indices(
                row_indices[~reachability.row_masks[statement][row_indices]], statement.iterations.row_count
            )
            reachability.row_masks[statement][row_indices] = True
            if len(row_indices) and should_traverse(statement):
                if statement_index not in inputs:
                    inputs[statement_index] = list(iterate_reads(statement.inputs, graph.definitions))
                for reads in inputs[statement_index]:
                    frontier[reads.name].append(reads.select_rows(row_indices).ravel())
    return reachability


def find_descendants(
    graph: Graph, exprs: Iterable[Expr], should_traverse: Callable[[Statement], bool] = accept_any_statement
) -> Reachability:
    """Return the rows that depend on the elements in `exprs`, through the statements that `should_traverse` accepts.

    `element_masks` holds the initial elements and the targets of the traversed rows.
    """
    reachability = _make_empty_reachability(graph)
    for reads in iterate_reads(exprs, graph.definitions):
        reachability.element_masks[reads.name][reads.flat_indices[reads.compute_unknown_mask(graph)]] = True
    for component in schedule_statements(graph):
        inputs = {
            statement: list(iterate_reads(statement.inputs, graph.definitions)) for statement in component.statements
        }
        steps = list(component.iterate_steps())
        has_changed = True
        while has_changed:
            has_changed = False
            for statement, row_indices in steps:
                dependent_mask = np.zeros(len(row_indices), bool)
                for reads in inputs[statement]:
                    dependent_mask |= reachability.element_masks[reads.name][reads.select_rows(row_indices)].any(axis=1)
                new_rows = row_indices[dependent_mask & ~reachability.row_masks[statement][row_indices]]
                reachability.row_masks[statement][new_rows] = True
                if len(new_rows) and should_traverse(statement) and not isinstance(statement, Potential):
                    flat_indices = statement.target.flat_indices[new_rows]
                    name = statement.target.name
                    reachability.element_masks[name][flat_indices] |= np.isnan(
                        graph.arrays[name].known_values.ravel()[flat_indices]
                    )
                    has_changed = component.has_bound_cycle
    return reachability


def find_rows_read_by(graph: Graph, statements: Iterable[Statement]) -> Mapping[Statement, np.ndarray]:
    """Return a mask per statement of the rows that `statements` read, directly or through deterministics."""
    return find_ancestors(
        graph, [expr for statement in statements for expr in statement.inputs], is_deterministic
    ).row_masks
