"""Folding of the comparisons that the supports of discrete nodes decide, row by row.

With change points in separate ranges, `step(t - k[j])` is constant in each row for all but one j. After folding, no row
depends on two change points, so each is marginalized on its own.
"""

import numpy as np

from bugs2pymc.ir.editing import count_rows, find_distinct_rows, group_indices_by_key, is_fixed_access, select_entries
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    Expr,
    FlatAccess,
    Ref,
    Take,
    map_children,
    walk_expressions,
)
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr, fold_node
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables
from bugs2pymc.transforms.simplification.deduplication import schedule_deterministics

MONOTONE_COMPARISONS = frozenset({"step", "<", "<=", ">", ">="})
MAX_ROW_GROUPS = 32  # heuristic limit on code size: each group of rows becomes a statement


def fold_decided_comparisons(graph: Graph, variables: DiscreteVariables) -> Graph | None:
    """Return an equivalent graph with the same latent statements, or None if no comparison is decided."""
    statements = [
        statement
        for statement in graph.statements
        if (isinstance(statement, Deterministic) or statement in graph.get_stochastic(Role.OBSERVED))
        and any(map(_is_comparison, walk_expressions(*statement.inputs)))
    ]
    if not statements:
        return None
    bounds = _compute_element_bounds(graph, variables)
    replacements: dict[Statement, list[Statement]] = {
        statement: _split_statement(statement, bounds) for statement in statements
    }
    is_changed = any(parts != [statement] for statement, parts in replacements.items())
    return graph.replace_statements(replacements) if is_changed else None


def _is_comparison(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.function.name in MONOTONE_COMPARISONS


def _scalarize_comparisons(expr: Expr) -> Expr:
    """Return `expr` with each short vector of comparisons, as in `sum(step(t - k[]))`, as a vector of scalar ones."""
    if _is_comparison(expr) and len(expr.shape) == 1 and expr.shape[0] < MAX_ROW_GROUPS:
        return build_call(
            "c", *(Take(_select_entry(expr, entry), np.zeros(1, np.intp)) for entry in range(expr.shape[0]))
        )
    return map_children(expr, _scalarize_comparisons)


def _select_entry(expr: Expr, entry: int) -> Expr:
    if isinstance(expr, Call) and expr.function.is_elementwise:
        return Call(expr.function, tuple(_select_entry(arg, entry) for arg in expr.args))
    rows = np.arange(count_rows(expr))
    return next(select_entries(expr, rows, np.full(len(rows), entry)))[1]


def _compute_element_bounds(graph: Graph, variables: DiscreteVariables) -> ValueStore:
    """Return a lower and an upper bound on each element, as two draws. An unknown bound is NaN."""
    bounds = ValueStore(graph, 2)
    for prior, indices in variables.iterate_statements():
        lower, upper = variables.lower[indices], variables.upper[indices]
        if prior.distribution.family.is_categorical and isinstance(weights := prior.distribution.args[0], Const):
            is_possible = weights.value != 0
            lower = np.maximum(lower, 1 + is_possible.argmax(axis=1))
            upper = np.minimum(upper, is_possible.shape[1] - is_possible[:, ::-1].argmax(axis=1))
        bounds.store_value(prior.target, np.array([lower, upper]))
    for component in schedule_deterministics(graph):
        statement = component.statements[0]
        if component.levels is None and isinstance(statement, Deterministic) and not statement.target.shape:
            bounds.store_value(statement.target, _bound_rows(statement.value, bounds))
    return bounds


def _bound_rows(expr: Expr, bounds: ValueStore) -> np.ndarray:
    """Return the bounds of the scalar `expr`, shaped `(2 | 1, rows | 1)`."""
    if isinstance(expr, Const) or (isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr)):
        return evaluate_expr(expr, bounds)
    if not (isinstance(expr, Call) and expr.function.name in {"+", "-", "*", "neg", *MONOTONE_COMPARISONS}):
        return np.full((1, 1), np.nan)
    # These functions are monotone in each argument, so their extremes are at the corners.
    first, *others = (_bound_rows(arg, bounds) for arg in expr.args)
    corners = expr.function.evaluate_numpy(first[:, None], *(other[None] for other in others))
    return np.array([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))])


def _split_statement(original: Statement, bounds: ValueStore) -> list[Statement]:
    """Return `statement` as one statement for each set of decided comparisons."""
    statement, row_count = original.map_inputs(_scalarize_comparisons), original.iterations.row_count
    comparisons = [expr for expr in walk_expressions(*statement.inputs) if _is_comparison(expr) and not expr.shape]
    comparison_bounds = [_bound_rows(comparison, bounds) for comparison in comparisons]
    decided_masks = [np.broadcast_to(lower == upper, row_count) for lower, upper in comparison_bounds]
    first_rows, classes = find_distinct_rows(decided_masks, row_count)
    if len(first_rows) > MAX_ROW_GROUPS or not np.any(decided_masks):
        return [original]

    def fold_comparisons(expr: Expr) -> Expr:
        if _is_comparison(expr) and not expr.shape:
            lower, upper = _bound_rows(expr, bounds)
            if (lower == upper).all():
                return Const(lower)
        return fold_node(map_children(expr, fold_comparisons))

    return [statement.select_rows(rows).map_inputs(fold_comparisons) for _, rows in group_indices_by_key(classes)]
