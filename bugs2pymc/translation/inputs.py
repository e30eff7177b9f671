"""Determine which values the translation reads from `data`, and which constant statements it computes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bugs2pymc.ir.editing import find_definitions
from bugs2pymc.ir.expressions import Const, Expr, LoopCounter, Ref, get_children
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.library.code import Code, make_call, make_literal, make_name


def walk_unfolded(*exprs: Expr) -> Iterator[Expr]:
    """Yield `exprs` and all their subexpressions, including the unfolded expressions of constants."""
    for expr in exprs:
        yield expr
        if not isinstance(expr, Const):
            yield from walk_unfolded(*get_children(expr))
        elif expr.source_expr is not None and not isinstance(expr.source_expr, LoopCounter):
            yield from walk_unfolded(expr.source_expr)


def collect_array_names(*exprs: Expr) -> set[str]:
    return {node.name for node in walk_unfolded(*exprs) if isinstance(node, Ref)}


def collect_read_names(statements: Sequence[Statement], definitions: Sequence[Deterministic]) -> set[str]:
    """Return the arrays that `statements` read, directly or through `definitions`."""
    names = collect_array_names(*(expr for statement in statements for expr in statement.inputs))
    while new_names := collect_array_names(*(s.value for s in definitions if s.target.name in names)) - names:
        names |= new_names
    return names


def find_single_definition(
    graph: Graph, name: str, flat_indices: np.ndarray
) -> tuple[Deterministic | Stochastic, np.ndarray] | None:
    """If each row of `flat_indices` is the entire target of a row of one statement, return it and those rows."""
    for source, member_indices, rows in find_definitions(graph, name, flat_indices.ravel()):
        if len(member_indices) == flat_indices.size:
            first_rows = rows.reshape(len(flat_indices), -1)[:, 0]
            if np.array_equal(source.target.flat_indices[first_rows], flat_indices):
                return source, first_rows
    return None


def partition_known_values(graph: Graph) -> tuple[list[Deterministic], dict[str, np.ndarray]]:
    """Return the constant statements that have a formula, and each array's known elements that they do not define."""
    unprintable_relations = {
        statement.syntax_node
        for statement in graph.constants
        if isinstance(statement.value, Const) and statement.value.source_expr is None and statement.value.value.size > 1
    }
    printable_statements = [
        statement
        for statement in graph.constants
        if not unprintable_relations or statement.syntax_node not in unprintable_relations
    ]
    input_data = {name: array.known_values for name, array in graph.arrays.items()}
    for name in {statement.target.name for statement in printable_statements}:
        input_data[name] = input_data[name].copy()
    for statement in printable_statements:
        input_data[statement.target.name].reshape(-1)[statement.target.flat_indices] = np.nan
    return printable_statements, {name: values for name, values in input_data.items() if not np.isnan(values).all()}


def find_integer_arrays(statements: Sequence[Statement]) -> set[str]:
    """Return the arrays whose elements are used as subscripts, as in `alpha[school[i]]`, or as trial counts."""
    exprs = [
        expr
        for statement in statements
        for expr in (*statement.inputs, *(() if isinstance(statement, Potential) else [statement.target]))
    ]
    integer_exprs = [index for node in walk_unfolded(*exprs) if isinstance(node, Ref) for index in node.indices]
    integer_exprs += [
        statement.distribution.args[1]
        for statement in statements
        if isinstance(statement, Stochastic) and statement.distribution.family.has_trial_count
    ]
    return {
        node.source_expr.name for node in integer_exprs if isinstance(node, Const) and isinstance(node.source_expr, Ref)
    }


def list_fill_values(graph: Graph, input_data: Mapping[str, np.ndarray], is_discrete: bool) -> list[tuple[float, Code]]:
    """Return simple initial values and their code: 1, 0, and an upper bound on each observed array of `input_data`."""
    fill_values = [(float(number), make_literal(number if is_discrete else float(number))) for number in (1, 0)]
    for name in dict.fromkeys(statement.target.name for statement in graph.get_stochastic(Role.OBSERVED)):
        if name in input_data:
            maximum, code = np.nanmax(input_data[name]), make_call("np.nanmax", make_name("data")[name])
            if not is_discrete:
                fill_values.append((maximum + 1, code + 1))
            elif maximum % 1 == 0:
                fill_values.append((maximum, make_call("int", code)))
    return fill_values
