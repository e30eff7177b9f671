"""The list of idioms, and the printer that tries them before the generic forms."""

from bugs2pymc.codegen.axis_layout import AxisLabels, CodeValue
from bugs2pymc.ir.expressions import DistributionCall, Expr
from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.library.code import CallCode
from bugs2pymc.translation.idioms.autoregression import AutoregressionIdiom
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.idioms.bounded_flat import BoundedFlatIdiom
from bugs2pymc.translation.idioms.censoring import CensoringIdiom
from bugs2pymc.translation.idioms.intrinsic_car import IntrinsicCarIdiom
from bugs2pymc.translation.idioms.irregular_recurrence import IrregularRecurrenceIdiom
from bugs2pymc.translation.idioms.log_density import LogDensityIdiom
from bugs2pymc.translation.idioms.logit import LogitIdiom
from bugs2pymc.translation.idioms.marginalization import MarginalizationIdiom
from bugs2pymc.translation.idioms.markov_chain import MarkovChainIdiom
from bugs2pymc.translation.idioms.masked_range import MaskedRangeIdiom
from bugs2pymc.translation.idioms.negative_binomial import NegativeBinomialIdiom
from bugs2pymc.translation.idioms.noncentering import NoncenteringIdiom
from bugs2pymc.translation.idioms.ordinal import OrdinalIdiom
from bugs2pymc.translation.idioms.precision_matrix import PrecisionMatrixIdiom
from bugs2pymc.translation.idioms.pytensor_functions import PyTensorFunctionIdiom
from bugs2pymc.translation.idioms.standard_deviation import StandardDeviationIdiom
from bugs2pymc.translation.idioms.truncation import TruncationIdiom
from bugs2pymc.translation.statement_printer import StatementPrinter

# The first idiom that applies is used.
IDIOMS: tuple[Idiom, ...] = (
    MarginalizationIdiom(),
    NoncenteringIdiom(),
    AutoregressionIdiom(),
    MarkovChainIdiom(),
    IrregularRecurrenceIdiom(),
    CensoringIdiom(),
    BoundedFlatIdiom(),
    LogitIdiom(),
    StandardDeviationIdiom(),
    TruncationIdiom(),
    OrdinalIdiom(),
    NegativeBinomialIdiom(),
    PrecisionMatrixIdiom(),
    IntrinsicCarIdiom(),
    LogDensityIdiom(),
    PyTensorFunctionIdiom(),
    MaskedRangeIdiom(),
)


def find_idiom_matches(graph: Graph) -> dict[Statement, tuple[Idiom, Match]]:
    """Return the idiom and the match of each statement that has one. Matches do not overlap."""
    matches: dict[Statement, tuple[Idiom, Match]] = {}
    for idiom in IDIOMS:
        for match in idiom.find_matches(graph):
            if matches.keys().isdisjoint(match.statements):
                matches |= dict.fromkeys(match.statements, (idiom, match))
    return matches


class IdiomPrinter(StatementPrinter):
    def emit_declaration(self, distribution: DistributionCall, axes: AxisLabels) -> CallCode:
        declarations = (idiom.emit_declaration(distribution, axes, self) for idiom in IDIOMS)
        return next(filter(None, declarations), None) or super().emit_declaration(distribution, axes)

    def dispatch_expression(self, expr: Expr) -> CodeValue:
        for idiom in IDIOMS:
            if value := idiom.emit_expression(expr, self):
                return value
        return super().dispatch_expression(expr)
