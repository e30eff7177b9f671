"""A precision such as `pow(s, -2)` as `sigma=s`."""

from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.codegen.axis_layout import AxisLabels, align_axes
from bugs2pymc.ir.expressions import Call, Const, DistributionCall, Expr, Ref
from bugs2pymc.ir.graph import Graph
from bugs2pymc.library.code import CallCode, make_call
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter


class StandardDeviationIdiom(Idiom):
    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        if (scale := match_standard_deviation(distribution, printer.graph)) is None:
            return None
        pymc_class, *keywords = distribution.family.pymc_form.sigma_signature
        args = [
            align_axes(printer.emit_argument(arg), axes)
            for arg in (distribution.args[0], scale, *distribution.args[2:])
        ]
        return make_call(pymc_class, **dict(zip(keywords, args, strict=True)))


def match_standard_deviation(distribution: DistributionCall, graph: Graph) -> Expr | None:
    """Return `s` if the precision is `pow(s, -2)`, `1 / s^2` or `1 / (s * s)` and `s` is nonnegative."""
    if not distribution.family.pymc_form.sigma_signature or distribution.is_bounded:
        return None
    scale = _match_power_base(distribution.args[1], -2)
    match _get_unfolded_expression(distribution.args[1]):
        case Call(function, (numerator, denominator)) if function.name == "/" and _is_constant_equal(numerator, 1):
            scale = _match_power_base(denominator, 2)
            match _get_unfolded_expression(denominator):
                case Call(operator, (Ref(span=left_span) as left, Ref(span=right_span))) if operator.name == "*":
                    scale = left if left_span and right_span and left_span.text == right_span.text else None
    return scale if scale is not None and compute_value_range(scale, graph)[0] >= 0 else None


def _get_unfolded_expression(expr: Expr) -> object:
    return expr.source_expr if isinstance(expr, Const) else expr


def _match_power_base(expr: Expr, exponent: int) -> Expr | None:
    match _get_unfolded_expression(expr):
        case Call(function, (base, power)) if function.name in ("^", "pow") and _is_constant_equal(power, exponent):
            return base
    return None


def _is_constant_equal(expr: Expr, number: int) -> bool:
    return isinstance(expr, Const) and not isinstance(expr.source_expr, Ref) and bool((expr.value == number).all())
