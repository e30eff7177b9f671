"""`dnegbin` as `pm.NegativeBinomial`, which has no density where the size is 0."""

from bugs2pymc import library
from bugs2pymc.codegen.axis_layout import AxisLabels
from bugs2pymc.ir.editing import find_definitions
from bugs2pymc.ir.expressions import Call, Const, DistributionCall, Expr, FlatAccess, Ref
from bugs2pymc.ir.graph import Graph, Statement, Stochastic
from bugs2pymc.library.code import CallCode, make_call
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter

# These are 0 only on a null set, if their arguments are.
NONZERO_FUNCTIONS = frozenset({"*", "/", "^", "pow", "sqrt"})


class NegativeBinomialIdiom(Idiom):
    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        if (
            distribution.family is not library.find_distribution("dnegbin", 2)
            or distribution.is_bounded
            or not _is_nonzero(distribution.args[1], printer.graph, frozenset())
        ):
            return None
        (probability, size), _, _ = printer.emit_arguments_and_bounds(distribution, axes)
        return make_call("pm.NegativeBinomial", p=probability, n=size if size.value is None else float(size.value))


def _is_nonzero(expr: Expr, graph: Graph, visited_statements: frozenset[Statement]) -> bool:
    """Return whether `expr` is almost surely not 0."""
    match expr:
        case Const(value):
            return bool(value.all())
        case Call(function, args):
            return function.name == "exp" or (
                function.name in NONZERO_FUNCTIONS and all(_is_nonzero(arg, graph, visited_statements) for arg in args)
            )
        case Ref() | FlatAccess():
            flat_indices = expr.get_candidate_indices().ravel()
            return bool(graph.arrays[expr.name].known_values.ravel()[flat_indices].all()) and all(
                not statement.distribution.family.is_discrete
                if isinstance(statement, Stochastic)
                else statement not in visited_statements
                and _is_nonzero(statement.value, graph, visited_statements | {statement})
                for statement, _, _ in find_definitions(graph, expr.name, flat_indices)
            )
    return False
