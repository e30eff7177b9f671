"""`dmnorm` with `tau=` and `dwish` as `pm.Wishart`."""

from bugs2pymc import library
from bugs2pymc.codegen.axis_layout import AxisLabels, align_axes
from bugs2pymc.ir.expressions import DistributionCall
from bugs2pymc.library.code import CallCode, make_call
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter


class PrecisionMatrixIdiom(Idiom):
    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        if distribution.is_bounded:
            return None
        if distribution.family is library.find_distribution("dmnorm", 2):
            mean, precision = (printer.emit_argument(arg) for arg in distribution.args)
            if precision.axes:  # PyMC's `tau=` gives a wrong density for a batch of matrices
                covariance = make_call("pt.linalg.inv", align_axes(precision, axes))
                return make_call("pm.MvNormal", mu=align_axes(mean, axes), cov=covariance)
            return make_call("pm.MvNormal", mu=align_axes(mean, axes), tau=precision.code)
        if distribution.family is library.find_distribution("dwish", 2) and not axes:
            rate, degrees = (printer.emit_argument(arg) for arg in distribution.args)
            if degrees.is_integer:  # PyMC truncates fractional degrees of freedom
                return make_call("pm.Wishart", nu=degrees.code, V=make_call("pt.linalg.inv", rate.code))
        return None
