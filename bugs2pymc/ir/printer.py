"""The IR as text in a BUGS-like notation. A table prints as its shape, so the text does not grow with the data."""

from collections.abc import Iterable

import numpy as np

from bugs2pymc.ir.expressions import (
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    LoopCounter,
    Ref,
    Take,
)
from bugs2pymc.ir.graph import Deterministic, IterationSpace, Potential, Statement


def format_statement(statement: Statement) -> str:
    """Return one line: the iteration space, the statement, and its role and note as a comment."""
    remarks = [statement.note]
    if isinstance(statement, Potential):
        text = f"potential {statement.name} += {format_expr(statement.value)}"
    elif isinstance(statement, Deterministic):
        text = f"{format_expr(statement.target)} <- {format_expr(statement.value)}"
    else:
        text = f"{format_expr(statement.target)} ~ {_format_distribution(statement.distribution)}"
        remarks.insert(0, statement.role.value)
    comment = "; ".join(filter(None, remarks))
    return _format_iterations(statement.iterations) + text + f"  # {comment}" * bool(comment)


def format_expr(expr: Expr | LoopCounter) -> str:
    match expr:
        case LoopCounter(name):
            return name
        case Const(value, source_expr):
            return _format_table(value) if source_expr is None else format_expr(source_expr)
        case Ref(name, _, indices):
            return f"{name}[{_format_list(indices)}]" if indices else name
        case FlatAccess(name, flat_indices):
            return f"{name}.flat[{_format_table(flat_indices)}]"
        case Take(arg, gather_indices):
            return f"take({format_expr(arg)}, {_format_table(gather_indices[None])})"
        case Call(function, (left, right)) if not function.name[0].isalpha():
            return f"({format_expr(left)} {function.name} {format_expr(right)})"
        case Call(function, args):
            return f"{function.name}({_format_list(args)})"
        case LogDensity(distribution, value):
            return f"log_density({format_expr(value)} ~ {_format_distribution(distribution)})"
        case LogMass(distribution):
            return f"log_mass({_format_distribution(distribution)})"


def _format_list(exprs: Iterable[Expr | None]) -> str:
    return ", ".join("" if expr is None else format_expr(expr) for expr in exprs)


def _format_distribution(distribution: DistributionCall) -> str:
    text = f"{distribution.family.name}({_format_list(distribution.args)})"
    if not distribution.is_bounded:
        return text
    bounds = _format_list((distribution.lower, distribution.upper))
    return f"{text} {'T' if distribution.is_normalized else 'I'}({bounds})"


def _format_table(values: np.ndarray) -> str:
    """Format `values`, shaped `(rows, *shape)`, as a number, a range or a shape."""
    if values.size == 1:
        return f"{values.item():g}"
    if values.size and values.shape == (1, values.size) and (np.diff(values) == 1).all():
        return f"{values[0, 0]:g}:{values[0, -1]:g}"
    return f"<{'x'.join(map(str, values.shape))}>"


def _format_iterations(iterations: IterationSpace) -> str:
    if iterations.row_count == 1 and not iterations.counters:
        return ""
    ranges = [f"{name} in {values.min()}:{values.max()}" for name, values in iterations.counters.items() if values.size]
    rows = f"{iterations.row_count} row{'s' * (iterations.row_count != 1)}"
    return f"for ({', '.join([*ranges, rows])}) "
