"""Construction of the BUGS syntax trees that NIMBLE's calls and statements stand for."""

from collections.abc import Mapping, Set
from dataclasses import replace
from functools import cache
from itertools import islice

from bugs2pymc.errors import Source, Span, make_error
from bugs2pymc.syntax import nimble_calls
from bugs2pymc.syntax.expressions import ExpressionParser
from bugs2pymc.syntax.tree import (
    Assignment,
    Bounds,
    Call,
    Expr,
    Number,
    OperatorChain,
    Range,
    Ref,
    Statement,
    Stochastic,
)
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree

# A form may repeat an argument, so nested calls grow exponentially. Heuristic: far above any written expression.
MAX_ARGUMENT_NODES = 10_000
MATRIX_FORM = "matrix() is supported only as M[1:nrow, 1:ncol] <- matrix(c(...), nrow, ncol)"


@cache
def _parse_form(form: str) -> Expr:
    return ExpressionParser(Source("<form>", form), "jags").parse_expression()


def fill_matching_form(signature: nimble_calls.Signature, values: Mapping[str, Expr], name: Span, span: Span) -> Expr:
    name_sets = [find_referenced_names(_parse_form(form)) for form in signature.forms]
    if set(values) in name_sets:
        return fill_form(signature.forms[name_sets.index(set(values))], values, span)
    alternatives = (", ".join(filter(names.__contains__, signature.parameter_names)) for names in name_sets)
    raise make_error(
        "bad-parameter",
        f"{name.text} cannot be defined by {', '.join(values) or 'no arguments'}",
        span,
        help=f"give {' or '.join(f'({alternative})' for alternative in alternatives)}",
    )


def fill_form(form: str, values: Mapping[str, Expr], span: Span) -> Expr:
    """Return the BUGS expression `form` with `values` for its names, and `span` as the location of its own nodes."""
    if any(any(islice(walk_tree(value), MAX_ARGUMENT_NODES, None)) for value in values.values()):
        raise make_error("too-large", f"an argument has more than {MAX_ARGUMENT_NODES:,} terms", span)

    def substitute_names(node: Expr) -> Expr:
        match node:
            case Ref():
                return values[node.name]
            case Call():
                return Call(node.name, tuple(map(substitute_names, node.args)), span)
            case OperatorChain():
                return OperatorChain(tuple(map(substitute_names, node.operands)), node.operators, span)
            case Range():
                return Range(substitute_names(node.first), substitute_names(node.last), span)
        return replace(node, span=span)

    return substitute_names(_parse_form(form))


def expand_matrix_assignment(assignment: Assignment, rows: tuple[Expr, ...]) -> tuple[Statement, ...]:
    """Return one assignment for each element of `rows`."""
    target, span = assignment.target, assignment.target.span
    elements = [row.args for row in rows if isinstance(row, Call)]
    axes = [axis for axis, index in enumerate(target.indices) if isinstance(index, Range | None)]
    extents = [Range(Number(1, span), Number(count, span), span) for count in (len(elements), len(elements[0]))]
    if [target.indices[axis] for axis in axes] != extents:
        raise make_error("unsupported", MATRIX_FORM, assignment.span)
    statements = []
    for row_number, row in enumerate(elements, 1):
        for column_number, element in enumerate(row, 1):
            indices = list(target.indices)
            indices[axes[0]], indices[axes[1]] = Number(row_number, span), Number(column_number, span)
            statements.append(replace(assignment, target=replace(target, indices=tuple(indices)), value=element))
    return tuple(statements)


def make_unused_name(name: str, source_names: Set[str]) -> str:
    while name in source_names:
        name += "_"
    return name


def expand_derived_node(relation: Stochastic, source_names: Set[str]) -> tuple[Statement, ...]:
    """Return the BUGS statements for `relation`. Some NIMBLE distributions are functions of a BUGS distribution."""
    target, call, bounds, span = relation.target, relation.dist, relation.bounds, relation.span
    if call.name == "dhalfflat":
        bounds = bounds or Bounds("T", None, None, call.span)
        bounds = replace(bounds, lower=bounds.lower or Number(0, call.span))
        return (Stochastic(target, replace(call, name="dflat"), bounds, span),)
    base_call = call.args[0] if call.args else None
    if call.name not in ("reciprocal", "inverse", "free.mean") or not isinstance(base_call, Call):
        return (relation,)
    if call.name == "free.mean":
        scalar_indices = tuple(index for index in target.indices if not isinstance(index, Range | None))
        mean = Ref(make_unused_name(f"{target.name}.mean", source_names), scalar_indices, target.span)
        deviations = replace(target, name=make_unused_name(f"{target.name}.centered", source_names))
        return (
            Stochastic(mean, Call("dflat", (), call.span), None, span, is_expansion=True),
            Stochastic(deviations, base_call, bounds, span, is_expansion=True),
            Assignment(target, None, OperatorChain((mean, deviations), ("+",), call.span), span, is_expansion=True),
        )
    inverse = replace(target, name=make_unused_name(f"{target.name}.inverse", source_names))
    if bounds:
        lower, upper = (
            None if bound in (None, Number(0, span)) else bound and fill_form("1 / x", {"x": bound}, bound.span)
            for bound in (bounds.upper, bounds.lower)
        )
        bounds = replace(bounds, lower=lower, upper=upper) if lower or upper else None
    value = fill_form("1 / x" if call.name == "reciprocal" else "inverse(x)", {"x": inverse}, call.span)
    return Stochastic(inverse, base_call, bounds, span, is_expansion=True), Assignment(
        target, None, value, span, is_expansion=True
    )
