"""Lowering rules for elementwise operations, reductions and checks."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Composite, ScalarOp
from pytensor.tensor import special
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.math import Argmax
from pytensor.tensor.sort import ArgSortOp, SortOp

from bugs2pymc.native import evaluate, jit, relaxation, tensor
from bugs2pymc.native.algebra import apply_op, call_external, equal, exp, log, power, to_boolean, where
from bugs2pymc.native.ir import Node
from bugs2pymc.native.lowering.indexing import take_along_last_axis
from bugs2pymc.native.lowering.translator import Translator, UnsupportedOpError, register_rule
from bugs2pymc.native.tensor import Tensor, map_elementwise

# Heuristic: up to this count, comparing every knot is cheaper than the gathers of bisection.
MAX_LINEAR_SEARCH_KNOT_COUNT = 16


def _make_variadic(op: str) -> Callable[..., Node]:
    return lambda *args: reduce(partial(apply_op, op), args)


def _sign(x: Node) -> Node:
    return (x > 0) - (x < 0)


def _log_add_exp(*terms: Node) -> Node:
    shift = tensor.build_log_sum_exp_shift(_make_variadic("max")(*terms))
    return log(_make_variadic("add")(*(exp(term - shift) for term in terms))) + shift


# By the name of the scalar operation's class.
SCALAR_RULES: dict[str, Callable[..., Node]] = {
    **{name: _make_variadic(op) for name, op in {"Add": "add", "Mul": "mul", "AND": "and", "OR": "or"}.items()},
    **{name: _make_variadic(op) for name, op in {"Maximum": "max", "Minimum": "min"}.items()},
    **{name: partial(apply_op, name.lower()) for name in "Sub Neg Abs Sqrt Exp Log Log1p Floor Trunc".split()},  # noqa: SIM905
    **{name: partial(apply_op, name.lower()) for name in ("LT", "LE", "EQ", "Sigmoid", "Erfcx")},
    "TrueDiv": partial(apply_op, "div"),
    "RoundHalfToEven": partial(apply_op, "rint"),
    "GammaLn": partial(apply_op, "lgamma"),
    "Psi": partial(apply_op, "digamma"),
    "Invert": partial(apply_op, "not"),
    "Switch": where,
    "SelectExact": relaxation.select_exact,
    "Dequantize": relaxation.dequantize,
    "Pow": power,
    "Sign": _sign,
    "Identity": lambda x: x,
    "Second": lambda _, x: x,
    "GT": lambda a, b: a > b,
    "GE": lambda a, b: a >= b,
    "NEQ": lambda a, b: ~equal(a, b),
    "XOR": lambda a, b: ~equal(a, b),
    "IsNan": lambda x: ~equal(x, x),
    "IsInf": lambda x: equal(abs(x), math.inf),
    "IntDiv": lambda a, b: apply_op("floor", a / b),
    "Mod": lambda a, b: a - b * apply_op("floor", a / b),
    "Clip": lambda x, low, high: apply_op("min", apply_op("max", x, low), high),
    "Ceil": lambda x: -apply_op("floor", -x),
    "RoundHalfAwayFromZero": lambda x: apply_op("trunc", x + 0.49999999999999994 * _sign(x)),
    "Reciprocal": lambda x: 1 / x,
    "Sqr": lambda x: x * x,
    "Log2": lambda x: log(x) / math.log(2),
    "Log10": lambda x: log(x) / math.log(10),
    "Exp2": lambda x: power(x * 0 + 2, x),
    "Expm1": lambda x: -apply_op("one_minus_exp", x),
    "Softplus": lambda x: -apply_op("log_sigmoid", -x),
    "Log1mexp": lambda x: apply_op("log1p", -exp(x)),
    "Erfc": lambda x: 2 * apply_op("ndtr", -math.sqrt(2) * x),
}
LOGICAL_OP_NAMES = frozenset({"AND", "OR", "XOR", "Invert"})  # on integers these are bitwise, which has no rule


def _find_scalar_rule(op: ScalarOp, node: Apply) -> Callable[..., Node]:
    name, result_kind = type(op).__name__.removeprefix("Scalar"), np.dtype(node.outputs[0].type.dtype).kind
    if result_kind == "c" or (name in LOGICAL_OP_NAMES and result_kind != "b"):
        raise UnsupportedOpError
    if name == "Cast":
        is_from_float = np.dtype(node.inputs[0].type.dtype).kind == "f"
        return (
            to_boolean
            if result_kind == "b"
            else partial(apply_op, "trunc")
            if is_from_float and result_kind != "f"
            else lambda x: x
        )
    if name in SCALAR_RULES:
        return (
            (lambda *args: to_boolean(SCALAR_RULES[name](*args)))
            if result_kind == "b" and name == "Add"
            else SCALAR_RULES[name]
        )
    function_name = (getattr(op, "nfunc_spec", None) or [""])[0].rpartition(".")[2]
    if function_name.replace("arc", "a") in evaluate.C_FUNCTIONS:
        return partial(call_external, function_name.replace("arc", "a"))
    if function_name and jit.resolve_symbol(f"special.{function_name}.{len(node.inputs)}"):
        return partial(call_external, function_name)
    raise UnsupportedOpError


@register_rule(Elemwise, ScalarOp)
def _lower_elemwise(op: Any, translator: Translator, node: Apply, *args: Tensor) -> Any:
    scalar_op = getattr(op, "scalar_op", op)
    if isinstance(scalar_op, Composite):
        return translator.inline_graph(scalar_op.inputs, scalar_op.outputs, args)
    return map_elementwise(_find_scalar_rule(scalar_op, node), *args)


@register_rule(CAReduce)
def _lower_reduction(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    match type(op.scalar_op).__name__.removeprefix("Scalar"):
        case "Add" | "Mul" | "Maximum" as name:
            return x.reduce(name[:3].lower(), op.axis)
        case "Minimum":
            return -(-x).reduce("max", op.axis)
        case "OR" if node.outputs[0].type.dtype == "bool":
            return map_elementwise(lambda count: ~~count, map_elementwise(to_boolean, x).reduce("add", op.axis))
        case "AND" if node.outputs[0].type.dtype == "bool":
            return map_elementwise(Node.__invert__, map_elementwise(Node.__invert__, x).reduce("add", op.axis))
    raise UnsupportedOpError


@register_rule(special.LogSumExp)
def _lower_log_sum_exp(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    return tensor.log_sum_exp(x, op.axis)


@register_rule(special.LogAddExp)
def _lower_log_add_exp(op: Any, translator: Translator, node: Apply, *terms: Tensor) -> Tensor:
    return map_elementwise(_log_add_exp, *terms)


@register_rule(special.XLogY, special.XLog1PY)
def _lower_xlogy(op: Any, translator: Translator, node: Apply, x: Tensor, y: Tensor) -> Tensor:
    return x * map_elementwise(partial(apply_op, "log" if isinstance(op, special.XLogY) else "log1p"), y)


@register_rule(CumOp)
def _lower_cumulative(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    return x.reshape(x.size).accumulate(op.mode, 0) if op.axis is None else x.accumulate(op.mode, op.axis)


@register_rule(Argmax)
def _lower_argmax(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    axes = range(x.ndim) if op.axis is None else op.axis
    lengths = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    flat_indices = tensor.make_constant(np.arange(math.prod(lengths)).reshape(lengths))
    maxima = x.reduce("max", axes, keepdims=True)
    return -map_elementwise(lambda x, maximum, k: where(x < maximum, -math.inf, -k), x, maxima, flat_indices).reduce(
        "max", axes
    )


@register_rule(SortOp, ArgSortOp)
def _lower_sort(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    def swap_sort_axis(y: Tensor) -> Tensor:
        return y.apply_movement(lambda addresses: addresses.swapaxes(op.axis, -1))

    rows = swap_sort_axis(x)
    if x.size == 0:
        return x
    order = tensor.apply_routine("argsort", [rows], rows.shape, (x.size // rows.shape[-1], rows.shape[-1]))
    return swap_sort_axis(order if isinstance(op, ArgSortOp) else take_along_last_axis(rows, order))


@register_rule(SearchsortedOp)
def _lower_searchsorted(
    op: Any, translator: Translator, node: Apply, knots: Tensor, x: Tensor, *sorter: Tensor
) -> Tensor:
    compare_knot = Node.__lt__ if op.side == "left" else Node.__le__
    if sorter:
        raise UnsupportedOpError
    if knots.size <= MAX_LINEAR_SEARCH_KNOT_COUNT:
        return map_elementwise(compare_knot, knots, x.reshape(*x.shape, 1)).reduce("add", [-1])
    # Branch-free bisection: the insertion index is between `low` and `low + length`.
    low, length = tensor.make_constant(np.zeros(x.shape)), knots.size
    while length:
        step = (length + 1) // 2
        probe = take_along_last_axis(knots, low + tensor.make_constant(step - 1))
        low += map_elementwise(compare_knot, probe, x) * tensor.make_constant(step)
        length //= 2
    return low


@register_rule(CheckAndRaise)
def _lower_check(op: Any, translator: Translator, node: Apply, x: Tensor, *conditions: Tensor) -> Tensor:
    if translator.check_parameters or not (isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf):
        translator.checks += [condition.node for condition in conditions]
    return x


@register_rule(IfElse)
def _lower_if_else(op: Any, translator: Translator, node: Apply, condition: Tensor, *branches: Tensor) -> list[Tensor]:
    return [
        map_elementwise(where, condition, a, b)
        for a, b in zip(branches[: op.n_outs], branches[op.n_outs :], strict=True)
    ]
