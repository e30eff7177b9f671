"""Lookup of functions and distributions by name, and matching of arguments to their signatures."""

from dataclasses import replace
from math import prod

import numpy as np

from bugs2pymc import library
from bugs2pymc.errors import BugsError, Diagnostic, Span, make_error, suggest_name
from bugs2pymc.ir.expressions import Expr, Take
from bugs2pymc.ir.interpreter import fold_node
from bugs2pymc.library import Distribution, Function
from bugs2pymc.semantics.symbol_table import SymbolTable, describe_shape
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.expressions import NamedArgumentDiagnostic
from bugs2pymc.syntax.nimble import NIMBLE_FUNCTION_HELP, is_nimble_source

RANK_DESCRIPTIONS = ("one number", "a vector", "a matrix")


def find_function(call: tree.Call, symbols: SymbolTable) -> Function:
    function = library.find_function(call.name, len(call.args), symbols.dialect)
    if function is None or (function.is_internal and call.name[0].isalpha() and call.name != "neg"):
        if library.find_distribution(call.name, len(call.args), symbols.dialect):
            raise _make_distribution_as_function_error(call)
        raise _make_unknown_name_error("function", call, library.list_function_names())
    if len(function.arg_dims) != len(call.args):
        distribution = library.find_distribution(call.name, len(call.args), symbols.dialect)
        if distribution and len(distribution.params) == len(call.args):
            raise _make_distribution_as_function_error(call)
        raise make_argument_count_error(call, len(function.arg_dims))
    _record_ambiguity(call, symbols)
    return function


def find_distribution(call: tree.Call, symbols: SymbolTable) -> Distribution:
    distribution = library.find_distribution(call.name, len(call.args), symbols.dialect)
    if distribution is None:
        if library.find_function(call.name, len(call.args), symbols.dialect):
            raise make_error(
                "tilde-for-arrow",
                f"{call.name} is a function, not a distribution",
                call.span,
                help="write <- in place of ~ to compute a node",
            )
        raise _make_unknown_name_error("distribution", call, library.list_distribution_names())
    if len(distribution.params) != len(call.args):
        raise make_argument_count_error(call, len(distribution.params), _format_usage(call.name, distribution))
    _record_ambiguity(call, symbols)
    return distribution


def _format_usage(name: str, distribution: Distribution) -> str:
    return f"write {name}({', '.join(param.name for param in distribution.params)})"


def add_parameter_help(diagnostic: Diagnostic) -> Diagnostic:
    """Return `diagnostic`. For a named argument, its help gives the order and the meaning of the parameters."""
    if isinstance(diagnostic, NamedArgumentDiagnostic):
        name = diagnostic.function_name
        if distribution := library.find_distribution(name):
            return replace(diagnostic, help=f"{_format_usage(name, distribution)}: {distribution.description}")
    return diagnostic


def _record_ambiguity(call: tree.Call, symbols: SymbolTable) -> None:
    if dialect_descriptions := library.describe_dialect_difference(call.name, len(call.args)):
        symbols.ambiguities[call.span] = tree.Ambiguity(call.span, *dialect_descriptions)


def _make_distribution_as_function_error(call: tree.Call) -> BugsError:
    return make_error(
        "arrow-for-tilde",
        f"{call.name} is a distribution, but it is used as a function here",
        call.span,
        help="write ~ in place of <- to give a node this distribution",
    )


def _make_unknown_name_error(kind: str, call: tree.Call, known_names: list[str]) -> BugsError:
    if call.name in library.UNSUPPORTED_NAMES:
        return make_error(
            "unsupported", f"{call.name} is not supported: {library.UNSUPPORTED_NAMES[call.name]}", call.span
        )
    bugs_name = library.FOREIGN_ALIASES.get(call.name)
    help_text = f"BUGS writes this as {bugs_name}" if bugs_name else suggest_name(call.name, known_names)
    note = NIMBLE_FUNCTION_HELP if is_nimble_source(call.span.source) else ""
    return make_error(f"unknown-{kind}", f"there is no {kind} called {call.name}", call.span, note=note, help=help_text)


def make_argument_count_error(call: tree.Call, expected_count: int, help_text: str = "") -> BugsError:
    actual_count = len(call.args)
    return make_error(
        "argument-count",
        f"{call.name} takes {expected_count} argument{'s' * (expected_count != 1)}, "
        f"but {actual_count} {'is' if actual_count == 1 else 'are'} given",
        call.span,
        help=help_text,
    )


def reshape(expr: Expr, shape: tuple[int, ...]) -> Expr:
    """Return `expr` reshaped to `shape` in C order."""
    return expr if expr.shape == shape else fold_node(Take(expr, np.arange(prod(shape)).reshape(shape)))


def flatten_column_major(expr: Expr) -> Expr:
    """Return `expr` flattened to a vector in column-major order, as in BUGS."""
    if len(expr.shape) == 1:
        return expr
    return fold_node(Take(expr, np.arange(prod(expr.shape)).reshape(expr.shape).ravel(order="F")))


def squeeze(expr: Expr) -> Expr:
    return reshape(expr, tuple(extent for extent in expr.shape if extent != 1))


def match_signature(
    name: str, arg_dims: tuple[tuple[str, ...], ...], args: list[Expr], spans: list[Span]
) -> tuple[tuple[Expr, ...], dict[str, int]]:
    """Return `args` coerced to the ranks of `arg_dims`, and the size of each named dimension."""
    matched_args = []
    sizes: dict[str, int] = {}
    defining_spans: dict[str, Span] = {}
    for dims, arg, span in zip(arg_dims, args, spans, strict=True):
        actual_shape = arg.shape
        if len(dims) == 1:
            arg = flatten_column_major(arg)
        elif not actual_shape:
            arg = reshape(arg, (1,) * len(dims))
        if len(arg.shape) != len(dims):
            raise make_error(
                "wrong-shape",
                f"{name} needs {RANK_DESCRIPTIONS[len(dims)]} here, but {span.text} is {describe_shape(actual_shape)}",
                span,
                help="" if dims else "pick one element with an index, inside a loop",
            )
        for dim, size in zip(dims, arg.shape, strict=True):
            if sizes.setdefault(dim, size) != size:
                defining_span = defining_spans[dim]
                requirement = (
                    "be square" if defining_span is span else f"match {defining_span.text}, which has size {sizes[dim]}"
                )
                raise make_error(
                    "wrong-shape",
                    f"{span.text} is {describe_shape(actual_shape)}, but in {name} it must {requirement}",
                    span,
                )
            defining_spans.setdefault(dim, span)
        matched_args.append(arg)
    return tuple(matched_args), sizes
