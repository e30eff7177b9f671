"""`dordered.logit` and `dordered.probit` with the probabilities of `pm.OrderedLogistic` and `pm.OrderedProbit`."""

from bugs2pymc.codegen.axis_layout import AxisLabels
from bugs2pymc.ir.expressions import DistributionCall
from bugs2pymc.library.code import CallCode, make_call, make_runtime_name
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter


class OrdinalIdiom(Idiom):
    """PyMC's classes count from 0, so their probabilities go to a padded `pm.Categorical`, which counts from 1."""

    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        pymc_class = distribution.family.pymc_form.ordinal_class
        if pymc_class is None or distribution.is_bounded:
            return None
        args, _, _ = printer.emit_arguments_and_bounds(distribution, axes)
        probabilities = make_call(
            f"{pymc_class}.compute_p", *args, **({"sigma": 1.0} if pymc_class == "pm.OrderedProbit" else {})
        )
        return make_call("pm.Categorical", p=make_call(make_runtime_name("pad_probabilities"), probabilities))
