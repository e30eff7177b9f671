"""The symbol table of a program block, and helpers for diagnostics about names, shapes and constants."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from bugs2pymc.analysis.value_properties import is_integer
from bugs2pymc.errors import BugsError, Span, make_error, suggest_name
from bugs2pymc.ir.expressions import Call, Const, Expr, collect_accesses
from bugs2pymc.ir.graph import Array, Graph, IterationSpace
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import walk_tree

R_CONSTANTS = {"pi": "3.141592653589793", "TRUE": "1", "FALSE": "0", "Inf": "1.0E300"}
# Heuristic: keeps a diagnostic's note to one line.
MAX_LISTED_LINES = 6


class UnresolvedShapeError(Exception):
    """An array is accessed before its shape has been inferred from all of its statements."""


class RaggedRangeError(Exception):
    """A range's length differs between rows, so the rows must be grouped by `lengths`."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths


@dataclass
class SymbolTable:
    """The arrays of one `model` or `data` block that have been allocated so far."""

    arrays: dict[str, Array]
    dialect: tree.Dialect
    data_names: Collection[str]
    # The relations that define each array. An array that is here but not in `arrays` has no shape yet.
    definitions: dict[str, list[tree.Relation]] = field(default_factory=dict)
    ambiguities: dict[Span, tree.Ambiguity] = field(default_factory=dict)
    # Ambiguities that apply only if the mapped expression can be negative.
    value_dependent_calls: dict[Span, Call] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.graph = Graph(self.arrays, ())

    def lookup_array(self, ref: tree.Ref) -> Array:
        if ref.name in self.arrays:
            return self.arrays[ref.name]
        if ref.name in self.definitions:
            raise UnresolvedShapeError(ref.name)
        if ref.name in R_CONSTANTS:
            help_text = f"BUGS has no built-in {ref.name}: add {ref.name} <- {R_CONSTANTS[ref.name]}"
        else:
            help_text = suggest_name(ref.name, {*self.arrays, *self.definitions} if len(ref.name) > 1 else ())
        raise make_error(
            "undefined-name",
            f"{ref.name} is used, but it is not in the data and no statement defines it",
            ref.span,
            help=help_text or f"add {ref.name} to the data, or define it with ~ or <-",
        )

    def describe_shape_origin(self, name: str) -> str:
        """Return a note on the data or the source lines that determine the shape of `name`."""
        if name in self.data_names:
            return f"the data give {describe_shape(self.arrays[name].shape)} for {name}"
        lines = sorted({statement.span.line for statement in self.definitions.get(name, [])})
        if not lines:
            return ""
        if len(lines) == 1:
            return f"line {lines[0]} defines {self.definitions[name][0].target.span.text}"
        return f"lines {', '.join(map(str, lines[:MAX_LISTED_LINES]))} define {name}"


def describe_shape(shape: tuple[int, ...]) -> str:
    if not shape:
        return "one number"
    if len(shape) == 1:
        return f"a vector of {shape[0]}"
    return f"a {' x '.join(map(str, shape))} {'matrix' if len(shape) == 2 else 'array'}"


def format_number(value: float | np.ndarray) -> str:
    return "NA" if np.isnan(value) else f"{value:.10g}"


def locate_first_error(invalid_mask: np.ndarray, iterations: IterationSpace) -> tuple[tuple[int, ...], str]:
    """Return the index of the first true entry of the `(rows, ...)` mask, and text with the loop counters there."""
    error_index = tuple(int(i) for i in np.argwhere(invalid_mask)[0])
    if not iterations.counters or len(invalid_mask) < iterations.row_count:
        return error_index, ""
    additional_count = int(invalid_mask.reshape(len(invalid_mask), -1).any(axis=1).sum()) - 1
    suffix = f" (and {additional_count} more iteration{'s' * (additional_count > 1)})" if additional_count else ""
    return error_index, f" when {iterations.format_counters(error_index[0])}{suffix}"


def make_non_constant_error(expr: Expr, span: Span, description: str, symbols: SymbolTable) -> BugsError:
    """Return the error for an `expr` that must be a constant but accesses unknown elements."""
    for access in reversed(collect_accesses(expr)):
        unknown_mask = np.isnan(evaluate_expr(access, ValueStore(symbols.graph))[0])
        if unknown_mask.any():
            element = symbols.arrays[access.name].format_element(
                access.flat_indices[np.broadcast_to(unknown_mask, access.flat_indices.shape)][0]
            )
            cause = "is not fixed by them" if access.name in symbols.definitions else "is NA"
            help_text = "loop over the largest range that can occur, and switch terms on and off with step()"
            if expr.shape:
                help_text = "pick one element at a time, inside a loop"
            return make_error(
                "not-fixed",
                f"{description} must follow from the data alone, but {element} {cause}",
                span,
                note=symbols.describe_shape_origin(access.name),
                help=help_text * (access.name in symbols.definitions),
            )
    return make_error("not-fixed", f"{description} must follow from the data alone", span)


def require_integer_constant(
    expr: Expr, span: Span, description: str, iterations: IterationSpace, symbols: SymbolTable
) -> np.ndarray:
    """Return the value of `expr` as floats. Raise `BugsError` unless it is constant and integer-valued."""
    if not isinstance(expr, Const):
        raise make_non_constant_error(expr, span, description, symbols)
    invalid_mask = ~is_integer(expr.value)
    if invalid_mask.any():
        error_index, iteration_text = locate_first_error(invalid_mask, iterations)
        raise make_error(
            "not-whole",
            f"{description} must be a whole number",
            span,
            label=f"this is {format_number(expr.value[error_index])}{iteration_text}",
            help="use round() or trunc() if a fraction is expected here",
        )
    return np.rint(expr.value)


def collect_used_names(node: tree.Expr | tree.Statement | None) -> list[str]:
    """Return the names that an expression, a relation or a loop header uses, without the name of a target."""
    if node is None:
        return []
    names = [
        descendant.name
        for descendant in walk_tree(node.iterable if isinstance(node, tree.Loop) else node)
        if isinstance(descendant, tree.Ref)
    ]
    return names[1:] if isinstance(node, tree.Stochastic | tree.Assignment) else names
