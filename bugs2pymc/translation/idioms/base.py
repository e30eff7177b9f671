"""The interface of an idiom."""

from collections.abc import Iterable
from dataclasses import dataclass

from bugs2pymc.codegen.axis_layout import AxisLabels, CodeValue
from bugs2pymc.ir.expressions import DistributionCall, Expr
from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.library.code import CallCode
from bugs2pymc.translation.statement_printer import StatementPrinter


@dataclass(frozen=True, eq=False)
class Match:
    """Statements that an idiom emits together, after all of their other parents. A subclass can carry details."""

    statements: tuple[Statement, ...]


class Idiom:
    """A PyMC form with the same log density as the construct that it replaces.

    A subclass overrides the methods for what it replaces: statements, a distribution or an expression.
    """

    def find_matches(self, graph: Graph) -> Iterable[Match]:
        return ()

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        """Add the lines for `match`, a result of `find_matches`, to `printer.body`."""
        raise NotImplementedError

    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        """Return the call, without a name, that declares `distribution` over the batch `axes`, or None."""
        return None

    def emit_expression(self, expr: Expr, printer: StatementPrinter) -> CodeValue | None:
        """Return the code for `expr`, or None."""
        return None
