"""`dbern(ilogit(x))` and `dbin(ilogit(x), n)` with `logit_p=x`."""

from bugs2pymc.codegen.axis_layout import AxisLabels, align_axes
from bugs2pymc.ir.expressions import Call, DistributionCall
from bugs2pymc.library.code import CallCode, make_call
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter


class LogitIdiom(Idiom):
    """A probability that is a node stays `p=`, so that `pm.do` on it reaches the likelihood."""

    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        signature = distribution.family.pymc_form.logit_signature
        if not signature or distribution.is_bounded:
            return None
        match distribution.args[0]:
            case Call(function, (logit,)) if function.name == "ilogit":
                return make_call(
                    signature[0],
                    logit_p=align_axes(printer.emit_expression(logit), axes),
                    **printer.build_trial_count_keyword(distribution, axes),
                )
        return None
