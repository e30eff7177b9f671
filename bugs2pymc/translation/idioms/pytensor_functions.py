"""BUGS functions that PyMC or PyTensor has, in place of the runtime formulas that the sampler compiles."""

from collections.abc import Callable

import numpy as np

from bugs2pymc.codegen.axis_layout import CodeValue, align_axes, cast_to_float, merge_labels
from bugs2pymc.ir.expressions import Call, Const, Expr, Ref
from bugs2pymc.library.code import Code, make_call
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.statement_printer import StatementPrinter

EMITTERS: dict[str, Callable[[Code], Code]] = {
    "phi": lambda x: make_call("pm.math.invprobit", x),
    "probit": lambda p: make_call("pm.math.probit", p),
    "sd": lambda x: make_call("pt.std", x, axis=-1, ddof=1),
    "inverse": lambda matrix: make_call("pt.linalg.inv", matrix),
}


class PyTensorFunctionIdiom(Idiom):
    def emit_expression(self, expr: Expr, printer: StatementPrinter) -> CodeValue | None:
        if isinstance(expr, Call) and expr.function.name == "rank" and len(expr.args) == 2:
            return _emit_element_rank(expr, printer)
        if isinstance(expr, Call) and expr.function.name == "*":
            return _emit_xlogy(expr, printer)
        if not isinstance(expr, Call) or expr.function.name not in EMITTERS:
            return None
        argument = printer.to_tensor(cast_to_float(printer.emit_expression(expr.args[0])))
        return CodeValue(EMITTERS[expr.function.name](argument.code), argument.axes, expr.shape)


def _emit_xlogy(expr: Call, printer: StatementPrinter) -> CodeValue | None:
    """Emit `x * log(y)`, which BUGS defines as 0 if `x` is 0."""
    for factor, logarithm in (expr.args, expr.args[::-1]):
        if isinstance(logarithm, Call) and logarithm.function.name == "log":
            x, y = printer.emit_expression(factor), printer.emit_expression(logarithm.args[0])
            if x.code.value is None and not x.code.contains_call("pt.log"):
                axes = merge_labels([x.axes, y.axes])
                codes = (align_axes(value, axes, len(expr.shape)) for value in (x, y))
                return CodeValue(make_call("pt.special.xlogy", *codes), axes, expr.shape)
    return None


def _emit_element_rank(expr: Call, printer: StatementPrinter) -> CodeValue | None:
    """Emit `rank(v, i)` for one vector `v` and a known index `i`, which needs no range check at run time."""
    vector, index = expr.args
    if not isinstance(vector, Ref) or not isinstance(index, Const) or index.shape:
        return None
    if not np.isin(index.value, np.arange(1, vector.shape[-1] + 1)).all():
        return None
    values = printer.to_tensor(printer.emit_expression(vector))
    if values.axes or len(vector.shape) != 1:
        return None
    elements = printer.emit_subscript(values, Ref(vector.name, vector.shape, (index,)))
    counts = make_call("pt.sum", make_call("pt.le", values.code, align_axes(elements, elements.axes, 1)), axis=-1)
    return CodeValue(counts, elements.axes, is_integer=True)
