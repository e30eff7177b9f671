"""Checks that need the complete graph: undefined elements, invalid parameters, and data outside the support."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.analysis.value_properties import IntegerPredicate, enumerate_index_values, get_constant_args, is_integer
from bugs2pymc.errors import Diagnostic, Span
from bugs2pymc.ir.expressions import ArrayAccess, Const, Ref, collect_accesses, get_children
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.library.domains import COUNT
from bugs2pymc.library.multivariate import DDIRCH_ROUNDED
from bugs2pymc.semantics.infinite_constants import check_infinite_constants
from bugs2pymc.semantics.roles import SIMPLEX_TOLERANCE, accepts_fractional_counts
from bugs2pymc.semantics.symbol_table import SymbolTable, format_number, locate_first_error
from bugs2pymc.syntax import tree

MAX_LISTED_VALUES = 6  # heuristic: keeps a diagnostic's label to one line
PROPORTION_ROUNDING_TOLERANCE = 0.005  # the maximum rounding error of a proportion with two decimal places


def check_definitions(graph: Graph) -> Iterator[Diagnostic]:
    """Report nodes with both `<-` and `~`, which is valid only if the `<-` statement folds to a constant."""
    for statement in graph.statements:
        if isinstance(statement, Potential):
            continue
        statement_indices = graph.definitions[statement.target.name].statement_index[
            statement.target.get_candidate_indices()
        ]
        for other_statement in (
            graph.statements[statement_index]
            for statement_index in np.flatnonzero(np.bincount(statement_indices.ravel()))
        ):
            if other_statement is not statement and other_statement.syntax_node and statement.syntax_node:
                yield Diagnostic(
                    "defined-twice",
                    f"{statement.target.name} has both a formula and a distribution",
                    other_statement.syntax_node.target.span,
                    note=f"line {statement.syntax_node.span.line} defines it too",
                    help="a node may have both only if its formula uses data alone, with no NA",
                )


def check_graph(graph: Graph, symbols: SymbolTable) -> Iterator[Diagnostic]:
    """Yield the first diagnostic of each statement."""
    is_integer_valued, is_valid = IntegerPredicate(graph), True
    for statement in graph.statements:
        checks = [
            _check_undefined_elements(statement, graph, symbols),
            _check_integer_indices(statement, is_integer_valued),
            _check_random_index_range(statement, graph),
            _check_nan_constants(statement),
        ]
        if isinstance(statement, Stochastic):
            checks += [_check_parameters(statement, graph), _check_support(statement, graph)]
        if diagnostic := next((diagnostic for check in checks for diagnostic in check), None):
            is_valid = False
            yield diagnostic
    if is_valid:
        yield from check_infinite_constants(graph)


def _get_span(statement: Statement) -> Span | None:
    return statement.syntax_node.span if statement.syntax_node else None


def _compute_undefined_mask(access: ArrayAccess, graph: Graph) -> np.ndarray:
    """Return a mask of the candidate indices of `access` that have neither a value nor a defining statement."""
    definition_map = graph.definitions.get(access.name)
    return graph.compute_unknown_mask(access) & (
        definition_map is None or definition_map.statement_index[access.get_candidate_indices()] == UNDEFINED_INDEX
    )


def _check_undefined_elements(statement: Statement, graph: Graph, symbols: SymbolTable) -> Iterator[Diagnostic]:
    for access in reversed(collect_accesses(*statement.inputs)):
        flat_indices, undefined_mask = access.get_candidate_indices(), _compute_undefined_mask(access, graph)
        if isinstance(access, Ref) and access.random_axes:
            undefined_mask &= undefined_mask.all(axis=1, keepdims=True)
        if undefined_mask.any():
            error_index, iteration_text = locate_first_error(undefined_mask, statement.iterations)
            element = graph.arrays[access.name].format_element(flat_indices[error_index])
            in_data = access.name in symbols.data_names
            yield Diagnostic(
                "missing-value" if in_data else "undefined-element",
                f"{element} is used, but " + ("it is NA in the data" if in_data else "no statement defines it"),
                access.span if isinstance(access, Ref) else _get_span(statement),
                label=f"this is {element}{iteration_text}" * bool(iteration_text),
                note="" if in_data else symbols.describe_shape_origin(access.name),
                help=f"give {element} a value or a distribution, or leave that row out"
                if in_data
                else f"define {element} too; a reference level is written {element} <- 0",
            )


def _check_integer_indices(statement: Statement, is_integer_valued: IntegerPredicate) -> Iterator[Diagnostic]:
    for access in collect_accesses(*statement.inputs):
        if isinstance(access, Ref):
            for index in (access.indices[axis] for axis in access.random_axes):
                if not is_integer_valued(index):
                    dependency_names = ", ".join(
                        dict.fromkeys(dependency.name for dependency in collect_accesses(index))
                    )
                    yield Diagnostic(
                        "continuous-index",
                        f"an index of {access.name} depends on {dependency_names} and may not be a whole number",
                        access.span,
                        help="give the index a discrete distribution such as dcat, or put round() around it",
                    )


def _check_random_index_range(statement: Statement, graph: Graph) -> Iterator[Diagnostic]:
    """Check that every element that a random index can select exists, as JAGS requires."""
    for access in collect_accesses(*statement.inputs):
        if not isinstance(access, Ref) or len(access.random_axes) != 1:
            continue
        (axis,) = access.random_axes
        array, index = graph.arrays[access.name], access.indices[axis]
        for value in enumerate_index_values(index, graph) or ():
            out_of_range = (value < 1) | (value > access.extents[axis])
            if out_of_range.any():
                reason = f"there is only {array.name}[{', '.join(f'1:{n}' for n in array.shape)}]"
            else:
                constant_access = replace(
                    access, indices=(*access.indices[:axis], Const(value), *access.indices[axis + 1 :])
                )
                if not (undefined_mask := _compute_undefined_mask(constant_access, graph)).any():
                    continue
                reason = (
                    f"{array.format_element(constant_access.get_candidate_indices()[undefined_mask][0])} has no value"
                )
            yield Diagnostic(
                "index-out-of-range",
                f"{collect_accesses(index)[0].name} can make an index of "
                f"{access.name} equal {format_number(value[np.argmax(out_of_range)])}, "
                f"but {reason}",
                access.span,
                help="BUGS counts from 1: add 1 to an index that starts at 0" * bool((value < 1).any()),
            )


def _check_nan_constants(statement: Statement) -> Iterator[Diagnostic]:
    worklist = list(statement.inputs)
    while worklist:
        expr = worklist.pop()
        if isinstance(expr, Const) and np.isnan(expr.value).any():
            yield Diagnostic(
                "invalid-value",
                "part of this statement is not a "
                f"number{locate_first_error(np.isnan(expr.value), statement.iterations)[1]}",
                _get_span(statement),
                help="look for the log or root of a negative number, 0 / 0, or a matrix that is not positive definite",
            )
        worklist += get_children(expr)


def _format_node(statement: Stochastic | Deterministic, graph: Graph, row: int) -> str:
    """Return the name of the node in `row`. A multivariate node is named by its first element."""
    name = graph.arrays[statement.target.name].format_element(statement.target.get_candidate_indices()[row, 0])
    return f"the node at {name}" if statement.target.shape else name


def _format_values(values: np.ndarray) -> str:
    text = ", ".join(map(format_number, values.ravel()[:MAX_LISTED_VALUES])) + ", ..." * (
        values.size > MAX_LISTED_VALUES
    )
    return f"({text})" if values.ndim else text


def _get_row(values: np.ndarray, row: int) -> np.ndarray:
    return values[row % len(values)]


def _get_fractional_count_help(statement: Stochastic) -> str:
    if accepts_fractional_counts(statement.distribution) and statement.role is Role.OBSERVED:
        return "WinBUGS accepts fractional counts, and JAGS does not: pass --dialect winbugs (dialect= in Python)"
    return "check that these data are counts, or use a continuous distribution"


def _check_parameters(statement: Stochastic, graph: Graph) -> Iterator[Diagnostic]:
    distribution, relation = statement.distribution, statement.syntax_node
    assert isinstance(relation, tree.Stochastic)
    name, arg_nodes = relation.dist.name, relation.dist.args
    for arg_index, (param, arg) in enumerate(zip(distribution.family.params, distribution.args, strict=True)):
        if isinstance(arg, Const) and (invalid_mask := ~np.atleast_1d(param.domain.contains_values(arg.value))).any():
            (row, *_), iteration_text = locate_first_error(invalid_mask, statement.iterations)
            yield Diagnostic(
                "bad-parameter",
                f"{param.name} in the {name} of {_format_node(statement, graph, row)} "
                f"must be {param.domain.description}",
                arg_nodes[arg_index].span if len(arg_nodes) == len(distribution.args) else relation.dist.span,
                label=f"this is {_format_values(arg.value[row])}{iteration_text}",
                help=_get_fractional_count_help(statement) if param.domain is COUNT and (arg.value >= 0).all() else "",
            )
    if all(isinstance(arg, Const) for arg in distribution.args):
        for constraint in distribution.family.constraints:
            if (invalid_mask := ~np.atleast_1d(constraint.contains_values(*get_constant_args(distribution)))).any():
                (row,), iteration_text = locate_first_error(invalid_mask, statement.iterations)
                yield Diagnostic(
                    "bad-parameter",
                    f"in the {name} of {_format_node(statement, graph, row)}, {constraint.description}",
                    relation.dist.span,
                    label=(
                        "the arguments are "
                        + ", ".join(_format_values(_get_row(arg, row)) for arg in get_constant_args(distribution))
                        + iteration_text
                    ),
                )
    if distribution.family.out_dims or not distribution.is_bounded:
        return
    lower, upper = compute_constant_bounds(statement)
    if (invalid_mask := lower > upper if distribution.family.is_discrete else lower >= upper).any():
        (row,), iteration_text = locate_first_error(invalid_mask, statement.iterations)
        yield Diagnostic(
            "empty-support",
            f"{_format_node(statement, graph, row)} has no possible value: "
            f"it must lie above {format_number(_get_row(lower, row))} "
            f"and below {format_number(_get_row(upper, row))}",
            relation.bounds.span if relation.bounds else relation.dist.span,
            label=iteration_text.strip(),
            help="the lower bound comes first",
        )


def _check_support(statement: Stochastic, graph: Graph) -> Iterator[Diagnostic]:
    distribution, relation = statement.distribution, statement.syntax_node
    assert isinstance(relation, tree.Stochastic)
    name = relation.dist.name
    if statement.role is Role.GENERATED and not distribution.family.is_proper and not distribution.family.out_dims:
        yield Diagnostic(
            "improper-posterior",
            f"{_format_node(statement, graph, 0)} has the improper prior {name}, and no data depend on it",
            relation.span,
            help="give it a proper prior, or check that the data were loaded",
        )
    if statement.role is not Role.OBSERVED or distribution.family.is_potential:
        return
    array, flat_indices = graph.arrays[statement.target.name], statement.target.flat_indices
    value = array.known_values.ravel()[flat_indices]
    violations = [(~np.isfinite(value), "only finite values", "")]
    if distribution.family.is_discrete and distribution.family.has_integer_values:
        violations.append((~is_integer(value), "only whole numbers", _get_fractional_count_help(statement)))
    for invalid_mask, support_text, help_text in violations:
        if invalid_mask.any():
            error_index, iteration_text = locate_first_error(invalid_mask, statement.iterations)
            yield _make_impossible_data_diagnostic(
                f"{array.format_element(flat_indices[error_index])} is "
                f"{format_number(value[error_index])}, but {name} gives {support_text}",
                relation,
                iteration_text,
                help_text,
            )
    if not distribution.family.out_dims:
        yield from _check_data_bounds(statement, graph, value)
    if distribution.family is DDIRCH_ROUNDED:
        total = value.sum(axis=1)
        if (
            invalid_mask := np.abs(total - 1) > PROPORTION_ROUNDING_TOLERANCE * value.shape[1] + SIMPLEX_TOLERANCE
        ).any():
            (row,), iteration_text = locate_first_error(invalid_mask, statement.iterations)
            message = (
                f"{_format_node(statement, graph, row)} adds up to "
                f"{format_number(total[row])}, but {name} gives a total of 1"
            )
            yield _make_impossible_data_diagnostic(
                message, relation, iteration_text, "divide the proportions by their total"
            )
    if all(isinstance(operand, Const) for operand in distribution.operands):
        invalid_mask = evaluate_expr(statement.log_density, ValueStore(graph))[0] == -np.inf
    elif distribution.family.has_fixed_total and isinstance(distribution.args[1], Const):
        invalid_mask = value.sum(axis=1) != distribution.args[1].value
    else:
        return
    if invalid_mask.any():
        (row,), iteration_text = locate_first_error(invalid_mask, statement.iterations)
        help_text = "the counts must add up to the last argument" if distribution.family.has_fixed_total else ""
        message = (
            f"{_format_node(statement, graph, row)} is {_format_values(value[row])}, "
            f"which has probability 0 under this {name}"
        )
        yield _make_impossible_data_diagnostic(message, relation, iteration_text, help_text)


def _check_data_bounds(statement: Stochastic, graph: Graph, value: np.ndarray) -> Iterator[Diagnostic]:
    distribution, relation = statement.distribution, statement.syntax_node
    assert isinstance(relation, tree.Stochastic)
    lower, upper = compute_constant_bounds(statement)
    for direction, bound, invalid_mask in (("below", lower, value < lower), ("above", upper, value > upper)):
        if invalid_mask.any():
            (row,), iteration_text = locate_first_error(invalid_mask, statement.iterations)
            is_zero_based = distribution.family.is_categorical and value[row] == 0
            yield _make_impossible_data_diagnostic(
                f"{_format_node(statement, graph, row)} is {format_number(value[row])}, "
                f"but this {relation.dist.name} gives no value {direction} {format_number(bound[row])}",
                relation,
                iteration_text,
                "BUGS numbers categories from 1: add 1 to the codes" if is_zero_based else "",
            )


def _make_impossible_data_diagnostic(
    message: str, relation: tree.Stochastic, iteration_text: str, help_text: str
) -> Diagnostic:
    return Diagnostic("impossible-data", message, relation.target.span, label=iteration_text.strip(), help=help_text)
