"""Looks through the deterministic nodes that merely name an expression."""

from bugs2pymc.ir.editing import broadcast_rows, find_definitions, is_fixed_access
from bugs2pymc.ir.expressions import Expr, FlatAccess, Ref, select_expr_rows
from bugs2pymc.ir.graph import Deterministic, Graph

MAX_COPY_DEPTH = 8  # of nodes that copy each other; it ends the search in a recurrence


def resolve_definition(expr: Expr, row_count: int, graph: Graph) -> Expr:
    """Return the definition of the scalar access `expr` if one statement defines all its rows, or else `expr`."""
    for _ in range(MAX_COPY_DEPTH):
        if not (isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr)):
            break
        match list(find_definitions(graph, expr.name, broadcast_rows(expr.flat_indices, row_count))):
            case [(Deterministic() as statement, _, rows)] if len(rows) == row_count and not statement.target.shape:
                expr = select_expr_rows(statement.value, rows)
            case _:
                break
    return expr
