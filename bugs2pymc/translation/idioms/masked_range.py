"""Emit a reduction over a variable-length range as a masked reduction over the entire axis, without an index table."""

from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.codegen.axis_layout import CodeValue, align_axes, merge_labels
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.expressions import Call, Const, Expr, Ref
from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.library.code import make_binary, make_call
from bugs2pymc.semantics.resolver import Resolver, make_full_axis_index
from bugs2pymc.semantics.symbol_table import SymbolTable
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import walk_tree
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter


class MaskedRangeIdiom(Idiom):
    def emit_expression(self, expr: Expr, printer: StatementPrinter) -> CodeValue | None:
        if printer.current_statement is None or not printer.is_statement_layout():
            return None
        match = match_masked_range(expr, printer.current_statement, printer.graph)
        return _emit_masked_range(match, printer) if match else None


@dataclass(frozen=True, eq=False)
class MaskedRange:
    """`ref`, whose index on `axis` runs from `first` to `last`, padded with `fill_value`."""

    ref: Ref
    axis: int
    first: Const
    last: Const
    fill_value: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        other_indices = (index for axis, index in enumerate(self.ref.indices) if axis != self.axis)
        return (*other_indices, self.first, self.last, self.fill_value)


def match_masked_range(expr: Expr, statement: Statement, graph: Graph) -> MaskedRange | None:
    """Match the padded `ifelse(range_mask, x[first:last], fill_value)` inside a reduction of `statement`."""
    match (expr.function.name, expr.args) if isinstance(expr, Call) else None:
        case "ifelse", (Const(range_mask, None), Ref() as ref, fill_value) | (
            Const(range_mask, None),
            Const(source_expr=Ref() as ref),
            fill_value,
        ):
            nodes = walk_tree(statement.syntax_node) if statement.syntax_node else ()
            node = next((node for node in nodes if isinstance(node, tree.Ref) and node.span == ref.span), None)
        case _:
            return None
    if node is None or len(ref.shape) != 1 or len(node.indices) != len(ref.indices):
        return None
    axis = next(axis for axis, index in enumerate(ref.indices) if index.shape)
    if not isinstance(range_node := node.indices[axis], tree.Range) or not isinstance(
        index := ref.indices[axis], Const
    ):
        return None
    resolver = Resolver(SymbolTable(dict(graph.arrays), "jags", ()), statement.iterations)
    try:
        first, last = resolver(range_node.first), resolver(range_node.last)
    except BugsError:
        return None
    if not isinstance(first, Const) or not isinstance(last, Const):
        return None
    if (first.value != index.value[:, 0]).any() or (last.value - first.value + 1 != range_mask.sum(axis=1)).any():
        return None
    return MaskedRange(ref, axis, first, last, fill_value)


def _emit_masked_range(match: MaskedRange, printer: StatementPrinter) -> CodeValue:
    ref, axis, first, last, fill_value = match.ref, match.axis, match.first, match.last, match.fill_value
    full_indices = (*ref.indices[:axis], make_full_axis_index(ref.extents[axis]), *ref.indices[axis + 1 :])
    terms = printer.emit_expression(replace(ref, indices=full_indices, span=None))
    bounds = [(">=", printer.emit_expression(first))] * bool(np.any(first.value > 1)) + [
        ("<=", printer.emit_expression(last))
    ]
    axes = merge_labels([terms.axes, *(bound.axes for _, bound in bounds)])
    axis_indices = make_call("pt.arange", 1, (printer.sizes.get_extent(ref.name, axis) + 1).code)
    conditions = [make_binary(axis_indices, operator, align_axes(bound, axes, 1)) for operator, bound in bounds]
    in_range = conditions[0] if len(conditions) == 1 else make_binary(conditions[0], "&", conditions[1])
    variable = printer.body.name_allocator.allocate_name(to_identifier(f"{ref.name} mask"))
    in_range = printer.body.add_assignment(variable, in_range)
    return CodeValue(
        make_call("pt.where", in_range, align_axes(terms, axes), printer.emit_expression(fill_value).code),
        axes,
        terms.shape,
    )
