"""Log densities, interval probabilities and the BUGS density and cdf functions as `pm.logp` and `pm.logcdf`."""

from dataclasses import replace

from bugs2pymc import library
from bugs2pymc.codegen.axis_layout import CodeValue, align_axes
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.ir.expressions import Call, Const, DistributionCall, Expr, LogDensity, LogMass
from bugs2pymc.ir.graph import Potential
from bugs2pymc.library.code import make_call, make_literal
from bugs2pymc.library.derived import make_derived_name
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.idioms.truncation import has_exact_tails
from bugs2pymc.translation.statement_printer import StatementPrinter

# For the prefix of each derived function: PyMC's function, and whether the BUGS function is its exponential.
DERIVED_FUNCTIONS = {"logdensity.": ("pm.logp", False), "pdf.": ("pm.logp", True), "cdf.": ("pm.logcdf", True)}


class LogDensityIdiom(Idiom):
    """One invalid parameter sets every element of `pm.logp` to -inf, so no element may be discarded afterwards."""

    def emit_expression(self, expr: Expr, printer: StatementPrinter) -> CodeValue | None:
        statement = printer.current_statement
        is_addend = isinstance(statement, Potential) and expr in _collect_addends(statement.value)
        match expr:
            case LogDensity(distribution, value) if is_addend and not distribution.is_bounded:
                return _emit_pymc_function("pm.logp", distribution, value, printer)
            case LogMass(distribution) if (
                is_addend and not distribution.family.is_discrete and has_exact_tails(distribution)
            ):
                return _emit_log_mass(distribution, printer)
            case Call(function) if function.source_distribution and function.is_elementwise and not expr.shape:
                return None if _may_discard_elements(printer) else _emit_derived_function(expr, printer)
        return None


def _emit_pymc_function(
    function: str, distribution: DistributionCall, value: Expr, printer: StatementPrinter
) -> CodeValue | None:
    family, argument = distribution.family, printer.emit_argument(value)
    is_integer = argument.is_integer or (isinstance(value, Const) and bool((value.value % 1 == 0).all()))
    if (family.is_discrete and not is_integer) or not (
        family.pymc_form.has_logcdf or family.is_bernoulli or family.is_categorical
    ):
        return None
    if argument.code.value is not None and not family.is_discrete:
        argument = replace(argument, code=make_literal(float(argument.code.value)))
    axes = printer.collect_batch_axes([*distribution.args, value])
    base_distribution = printer.emit_base_distribution(distribution, axes)
    return (
        CodeValue(make_call(function, base_distribution, align_axes(argument, axes)), axes)
        if base_distribution
        else None
    )


def _emit_log_mass(distribution: DistributionCall, printer: StatementPrinter) -> CodeValue | None:
    if distribution.lower is None or distribution.upper is None:
        function = "pm.logcdf" if distribution.lower is None else "pm.logccdf"
        return _emit_pymc_function(function, distribution, distribution.operands[-1], printer)
    axes = printer.collect_batch_axes(distribution.operands)
    _, lower, upper = printer.emit_arguments_and_bounds(distribution, axes)
    base_distribution = printer.emit_base_distribution(distribution, axes)
    assert base_distribution is not None
    variable = printer.body.share_code(base_distribution, to_identifier(f"{printer.get_target_name()} dist"))
    return CodeValue(
        make_call("pm.math.logdiffexp", *(make_call("pm.logcdf", variable, bound) for bound in (upper, lower))), axes
    )


def _emit_derived_function(expr: Call, printer: StatementPrinter) -> CodeValue | None:
    family = library.find_distribution(expr.function.source_distribution or "", len(expr.args) - 1)
    for prefix, (function, is_exponential) in DERIVED_FUNCTIONS.items():
        if family and family.pymc_form.has_logcdf and expr.function.name == make_derived_name(prefix, family.name):
            value = _emit_pymc_function(function, DistributionCall(family, expr.args[1:]), expr.args[0], printer)
            return replace(value, code=make_call("pt.exp", value.code)) if value and is_exponential else value
    return None


def _may_discard_elements(printer: StatementPrinter) -> bool:
    """Return whether the graph enumerates discrete states, or the current statement has a conditional."""
    return any(array.is_state_table for array in printer.graph.arrays.values()) or any(
        call.name == "ifelse" for call in printer.statement_calls
    )


def _collect_addends(expr: Expr) -> list[Expr]:
    if isinstance(expr, Call) and expr.function.name in ("+", "neg"):
        return [addend for arg in expr.args for addend in _collect_addends(arg)]
    return [expr]
