"""Utilities for querying and editing a graph."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import cast

import numpy as np

from bugs2pymc import library
from bugs2pymc.errors import Span, format_name_list
from bugs2pymc.ir.expressions import (
    ArrayAccess,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LoopCounter,
    Ref,
    Take,
    collect_accesses,
    map_children,
    select_expr_rows,
    walk_expressions,
)
from bugs2pymc.ir.graph import (
    UNDEFINED_INDEX,
    Deterministic,
    Graph,
    IterationSpace,
    Potential,
    Role,
    Statement,
    Stochastic,
)


def collect_accessed_indices(accesses: Iterable[ArrayAccess]) -> dict[str, np.ndarray]:
    """Return the flat indices that `accesses` may read, by array name."""
    indices_by_name: dict[str, list[np.ndarray]] = {}
    for access in accesses:
        indices_by_name.setdefault(access.name, []).append(access.get_candidate_indices().ravel())
    return {name: np.concatenate(index_arrays) for name, index_arrays in indices_by_name.items()}


def build_distribution_call(
    name: str, *args: Expr, lower: Expr | None = None, upper: Expr | None = None
) -> DistributionCall:
    """Return a call of the distribution `name`. The bounds `lower` and `upper` are not normalized."""
    family = library.find_distribution(name, len(args))
    assert family is not None, name
    return DistributionCall(family, args, lower, upper, is_normalized=lower is None and upper is None)


def build_potential(statement: Deterministic | Stochastic, value: Expr, suffix: str, description: str) -> Potential:
    """Return a potential with the rows of `statement`, named `<target>_<suffix>`."""
    return Potential(
        name=f"{statement.target.name}_{suffix}",
        value=value,
        iterations=statement.iterations,
        syntax_node=statement.syntax_node,
        note=description,
    )


def filter_rows[B: Statement](statement: B, row_mask: np.ndarray) -> list[B]:
    """Return a list with `statement` restricted to `row_mask`, or an empty list if no row is selected."""
    if row_mask.all():
        return [statement]
    return [cast("B", statement.select_rows(np.flatnonzero(row_mask)))] if row_mask.any() else []


def broadcast_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Broadcast axis 0 of `array` from length 1 to `row_count`. The result is a read-only view."""
    return np.broadcast_to(array, (row_count, *array.shape[1:]))


def build_constant(value: np.ndarray) -> Const:
    """Return a constant with the rows of `value`, reduced to a single row if all are equal."""
    return Const(np.array(value[:1] if (value == value[0]).all() else value, dtype=float))


def find_distinct_rows(columns: Sequence[np.ndarray], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row index of each class of equal rows, in ascending order, and the class of every row.

    Each array in `columns` holds integers or floats, shaped `(row_count | 1, ...)`.
    """
    varying_columns = [column.reshape(row_count, -1) for column in columns if len(column) > 1]
    if not varying_columns:
        return np.zeros(min(row_count, 1), np.intp), np.zeros(row_count, np.intp)
    table = np.hstack([column.astype(float) for column in varying_columns]).view(np.uint64)
    # Sorting one hash per row is many times faster than sorting the rows.
    mixed_bits = (table ^ (table >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    weights = np.random.default_rng(0).integers(0, 2**64, table.shape[1], np.uint64) | np.uint64(1)
    _, first_rows, row_classes = np.unique(
        (mixed_bits ^ (mixed_bits >> np.uint64(29))) @ weights, return_index=True, return_inverse=True
    )
    if len(first_rows) < row_count and (table[first_rows[row_classes]] != table).any():
        _, first_rows, row_classes = np.unique(table, axis=0, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    return first_rows[order], rank[row_classes]


def count_rows(expr: Expr) -> int:
    """Return 1 if `expr` is the same in all rows of its statement, and otherwise the number of rows."""
    tables = (
        node.value if isinstance(node, Const) else node.flat_indices
        for node in walk_expressions(expr)
        if isinstance(node, Const | FlatAccess)
    )
    return max(map(len, tables), default=1)


def group_indices_by_key(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct key in ascending order, with its indices in `keys`."""
    order = np.argsort(keys, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[indices[0]]), indices


def find_definitions(
    graph: Graph, name: str, flat_indices: np.ndarray
) -> Iterator[tuple[Deterministic | Stochastic, np.ndarray, np.ndarray]]:
    """Yield (statement, indices into `flat_indices`, defining rows) for the unknown elements of array `name`."""
    if name in graph.definitions:
        definition_map = graph.definitions[name]
        is_unknown = np.isnan(graph.arrays[name].known_values.ravel()[flat_indices])
        for statement_index, indices in group_indices_by_key(
            np.where(is_unknown, definition_map.statement_index[flat_indices], UNDEFINED_INDEX)
        ):
            statement = graph.statements[statement_index]
            if statement_index != UNDEFINED_INDEX and not isinstance(statement, Potential):
                yield statement, indices, definition_map.row_index[flat_indices[indices]]


def is_fixed_access(expr: Expr) -> bool:
    """Return whether `expr` is an array access without a random index."""
    return isinstance(expr, FlatAccess) or (isinstance(expr, Ref) and not expr.random_axes)


def select_entries(expr: Expr, rows: np.ndarray, entries: np.ndarray) -> Iterator[tuple[np.ndarray, Expr]]:
    """Yield (indices into `rows`, scalar expression) pairs that select flat entry `entries[k]` of row `rows[k]`."""
    all_indices = np.arange(len(rows))
    if not expr.shape:
        yield all_indices, select_expr_rows(expr, rows)
    elif isinstance(expr, Const):
        yield all_indices, Const(expr.value.reshape(len(expr.value), -1)[rows % len(expr.value), entries])
    elif isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr):
        yield all_indices, FlatAccess(expr.name, expr.get_candidate_indices()[rows % len(expr.flat_indices), entries])
    else:
        for entry, indices in group_indices_by_key(entries):
            yield indices, Take(select_expr_rows(expr, rows[indices]), np.array(entry))


def enumerate_entries(row_count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the flat index within the row for every entry of `row_count` rows of `shape`."""
    return np.divmod(np.arange(row_count * prod(shape)), prod(shape))


def rebind_counters(expr: Expr, iteration_space: IterationSpace) -> Expr:
    """Return `expr` without the symbolic loop counters whose values differ in `iteration_space`."""
    if not isinstance(expr, Const):
        return map_children(expr, lambda child: rebind_counters(child, iteration_space))
    if isinstance(expr.source_expr, LoopCounter):
        counter = iteration_space.counters.get(expr.source_expr.name)
        return expr if counter is not None and (counter == expr.value).all() else Const(expr.value)
    return (
        expr
        if expr.source_expr is None
        else replace(expr, source_expr=rebind_counters(expr.source_expr, iteration_space))
    )


def get_density_statements(graph: Graph) -> list[Stochastic | Potential]:
    """Return the statements that contribute to the log density."""
    return [
        statement
        for statement in graph.statements
        if isinstance(statement, Potential)
        or (isinstance(statement, Stochastic) and statement.role is not Role.GENERATED)
    ]


def get_span(statement: Statement) -> Span | None:
    return statement.syntax_node.span if statement.syntax_node else None


def format_target_names(statements: Iterable[Statement]) -> str:
    """Format the names of the arrays that `statements` define, for a description."""
    return format_name_list(statement.target.name for statement in statements if not isinstance(statement, Potential))


def count_reads(graph: Graph, name: str) -> np.ndarray:
    """Return the number of possible reads of each element of the array `name`."""
    counts = np.zeros(graph.arrays[name].size, int)
    for statement in graph.statements:
        for access in collect_accesses(*statement.inputs):
            if access.name == name:
                flat_indices = access.get_candidate_indices()
                counts += np.bincount(flat_indices.ravel(), minlength=len(counts)) * (
                    statement.iterations.row_count // len(flat_indices)
                )
    return counts
