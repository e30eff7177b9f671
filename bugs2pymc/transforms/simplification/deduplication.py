"""Common subexpression elimination and row deduplication: repeated observations become one weighted row."""

from dataclasses import dataclass, field, replace

import numpy as np

from bugs2pymc.analysis.reachability import find_rows_read_by
from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.ir.editing import filter_rows, find_distinct_rows, get_density_statements
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, Ref, get_children, map_children
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_constants
from bugs2pymc.transforms.rewrite import Rewrite

# Deduplication makes shapes depend on data values, so new data recompile. These heuristics require a worthwhile saving.
MIN_ROW_COUNT = 50
MAX_DISTINCT_FRACTION = 2 / 3


def schedule_deterministics(graph: Graph) -> list[StrongComponent]:
    """Schedule only the deterministic statements, so that a Markov chain is not a recurrence."""
    return schedule_statements(
        replace(
            graph, statements=tuple(statement for statement in graph.statements if isinstance(statement, Deterministic))
        )
    )


@dataclass(frozen=True, eq=False)
class ValueNumbering:
    """Maps each flat index to the first index with the same computation. Absent arrays map to themselves."""

    graph: Graph
    representatives: dict[str, np.ndarray] = field(default_factory=dict)

    def redirect_accesses(self, expr: Expr) -> Expr:
        """Return `expr` with each fixed access redirected to the representative elements."""
        if isinstance(expr, FlatAccess) or (isinstance(expr, Ref) and not expr.random_axes):
            flat_indices = (
                self.representatives[expr.name][expr.flat_indices]
                if expr.name in self.representatives
                else expr.flat_indices
            )
            return expr if np.array_equal(flat_indices, expr.flat_indices) else FlatAccess(expr.name, flat_indices)
        return map_children(expr, self.redirect_accesses)

    def classify_rows(self, expr: Expr, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `find_distinct_rows` for the `row_count` rows of `expr`."""
        return find_distinct_rows(self._collect_key_columns(expr), row_count)

    def merge_rows(self, statement: Deterministic, first_rows: np.ndarray, row_classes: np.ndarray) -> None:
        name, flat_indices = statement.target.name, statement.target.flat_indices
        if name not in self.representatives:
            self.representatives[name] = np.arange(self.graph.arrays[name].size)
        self.representatives[name][flat_indices] = flat_indices[first_rows[row_classes]]

    def _collect_key_columns(self, expr: Expr) -> list[np.ndarray]:
        if isinstance(expr, Const):
            return [expr.value]
        if isinstance(expr, Ref) and expr.random_axes:
            return [
                expr.flat_indices,
                *(column for axis in expr.random_axes for column in self._collect_key_columns(expr.indices[axis])),
            ]
        if isinstance(expr, Ref | FlatAccess):
            flat_indices = (
                self.representatives[expr.name][expr.flat_indices]
                if expr.name in self.representatives
                else expr.flat_indices
            )
            known_values = self.graph.arrays[expr.name].known_values.ravel()[flat_indices]
            is_unknown = np.isnan(known_values)
            return (
                [flat_indices]
                if is_unknown.all()
                else [np.where(is_unknown, flat_indices, -1), np.where(is_unknown, 0, known_values)]
            )
        return [column for child in get_children(expr) for column in self._collect_key_columns(child)]


def compute_value_numbering(
    graph: Graph, *, only_if_profitable: bool, representatives: dict[str, np.ndarray] | None = None
) -> ValueNumbering:
    """Assign value numbers to the deterministic rows in topological order, after those in `representatives`."""
    numbering = ValueNumbering(graph, representatives or {})
    for component in schedule_deterministics(graph):
        statement = component.statements[0]
        row_count = statement.iterations.row_count
        if (
            component.levels is None
            and isinstance(statement, Deterministic)
            and row_count >= (MIN_ROW_COUNT if only_if_profitable else 2)
            and not graph.arrays[statement.target.name].is_state_table  # already numbered, and its order matters
        ):
            first_rows, row_classes = numbering.classify_rows(statement.value, row_count)
            if _is_profitable(len(first_rows), row_count) if only_if_profitable else len(first_rows) < row_count:
                numbering.merge_rows(statement, first_rows, row_classes)
    return numbering


def remove_unread_rows(graph: Graph) -> Graph:
    """Return `graph` without the deterministic rows that its density does not read."""
    read_masks = find_rows_read_by(graph, get_density_statements(graph))
    copies = [
        statement for statement in graph.statements if _is_array_copy(statement, graph) and read_masks[statement].any()
    ]
    if not all(read_masks[statement].all() for statement in copies):
        read_masks = find_rows_read_by(graph, [*get_density_statements(graph), *copies])
    deterministics = [
        statement for statement in graph.statements if isinstance(statement, Deterministic) and statement not in copies
    ]
    return graph.replace_statements(
        {statement: filter_rows(statement, read_masks[statement]) for statement in deterministics}
    )


def _is_array_copy(statement: Statement, graph: Graph) -> bool:
    """Return whether `statement` copies an entire array, which is cheaper than copying a subset."""
    value = statement.value if isinstance(statement, Deterministic) else None
    return isinstance(value, FlatAccess) and np.array_equal(
        value.flat_indices, np.arange(graph.arrays[value.name].size)
    )


def deduplicate_rows(graph: Graph) -> Rewrite | None:
    numbering = compute_value_numbering(graph, only_if_profitable=True)
    replacements: dict[Statement, list[Statement]] = {}
    descriptions = []
    for statement in graph.statements:
        if isinstance(statement, Stochastic) and statement.role is not Role.OBSERVED:
            continue
        if not isinstance(statement, Deterministic) and (potential := _build_weighted_potential(statement, numbering)):
            replacements[statement] = [potential]
            descriptions.append(
                f"{potential.name}: {statement.iterations.row_count} rows "
                f"deduplicated to {potential.iterations.row_count} weighted rows"
            )
        elif numbering.representatives:
            replacements[statement] = [statement.map_inputs(numbering.redirect_accesses)]
    if not replacements:
        return None
    if not numbering.representatives:
        return Rewrite(graph.replace_statements(replacements), tuple(descriptions))
    descriptions.append(f"{', '.join(numbering.representatives)}: equal elements are computed once")
    return Rewrite(remove_unread_rows(graph.replace_statements(replacements)), tuple(descriptions))


def _build_weighted_potential(statement: Stochastic | Potential, numbering: ValueNumbering) -> Potential | None:
    """Return `statement` as a potential with one weighted row per class of equal rows, or None if unprofitable."""
    row_count = statement.iterations.row_count
    if row_count < MIN_ROW_COUNT:
        return None
    name, value = (
        (statement.name, statement.value)
        if isinstance(statement, Potential)
        else (statement.target.name, statement.log_density)
    )
    first_rows, row_classes = numbering.classify_rows(value, row_count)
    if not _is_profitable(len(first_rows), row_count):
        return None
    description = "distinct rows, weighted by their counts"
    potential = Potential(
        name=name, value=value, iterations=statement.iterations, syntax_node=statement.syntax_node, note=description
    ).select_rows(first_rows)
    value = fold_constants(numbering.redirect_accesses(potential.value), numbering.graph)
    return replace(potential, value=build_call("*", Const(np.bincount(row_classes).astype(float)), value))


def _is_profitable(distinct_count: int, row_count: int) -> bool:
    return distinct_count <= MAX_DISTINCT_FRACTION * row_count
