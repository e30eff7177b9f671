"""`T(,)` as `pm.Truncated`."""

import numpy as np

from bugs2pymc.codegen.axis_layout import AxisLabels
from bugs2pymc.ir.expressions import Const, DistributionCall, LogMass
from bugs2pymc.ir.interpreter import evaluate_expr
from bugs2pymc.library.code import CallCode, Code, make_call
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter

# 1 - cdf has a relative error of about 1e-16 / mass, which is 2e-12 at a mass of exp(-10).
MIN_TRUNCATED_LOG_MASS = -10


class TruncationIdiom(Idiom):
    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        if not is_truncation_exact(distribution):
            return None
        args, lower, upper = printer.emit_arguments_and_bounds(distribution, axes)
        if distribution.family.emit_declaration(args, lower, upper).is_pymc_call:
            return None
        bounds: dict[str, Code | float] = {}
        for side, bound, support_bound in zip(
            ("lower", "upper"), (lower, upper), get_implied_bounds(distribution), strict=True
        ):
            if bound is not None or np.isfinite(support_bound):
                bounds[side] = bound or support_bound
        base_distribution = printer.emit_base_distribution(distribution, axes)
        return base_distribution and make_call("pm.Truncated", base_distribution, **bounds)


def get_implied_bounds(distribution: DistributionCall) -> tuple[float, float]:
    """Return the support bounds to state too, since the transform of `pm.Truncated` knows only the stated bounds.

    With a random parameter there are none: the gradient of the log cdf is undefined at the edge of the support.
    """
    family = distribution.family
    if family.is_discrete or not all(isinstance(arg, Const) for arg in distribution.args):
        return -np.inf, np.inf
    return float(family.support.lower), float(family.support.upper)


def has_exact_tails(distribution: DistributionCall) -> bool:
    """Return whether PyMC's log cdf gives the mass between the bounds. For most families, 1 - cdf cancels."""
    form = distribution.family.pymc_form
    if not form.has_logcdf or distribution.lower is None:
        return form.has_logcdf
    if all(isinstance(operand, Const) for operand in distribution.operands):
        return bool((evaluate_expr(LogMass(distribution)) > MIN_TRUNCATED_LOG_MASS).all())
    if distribution.family.is_discrete:
        return isinstance(distribution.lower, Const) and bool((distribution.lower.value == 1).all())
    # A fixed density on a finite support has a negligible mass only for a bound within rounding error of its edge.
    return form.has_exact_upper_tail or bool(np.isfinite(get_implied_bounds(distribution)).all())


def is_truncation_exact(distribution: DistributionCall) -> bool:
    if not (distribution.is_bounded and distribution.is_normalized and has_exact_tails(distribution)):
        return False
    return not distribution.family.is_discrete or all(
        isinstance(bound, Const) and (bound.value % 1 == 0).all()
        for bound in distribution.operands[len(distribution.args) :]
    )
