"""Builds elementwise nodes and applies algebraic simplification rules.

The rules improve stability (`log(1 - sigmoid(x))` never rounds to `log(0)`) and speed (work happens in the smallest
shape, and branches share transcendental calls). Rules that change rounding apply only to `DIFFERENTIABLE` nodes:
arithmetic on data and on discrete values stays exact, since it may feed `floor` or `==`.
"""

import math
from collections.abc import Callable

from bugs2pymc.native import ir, movement
from bugs2pymc.native.ir import DATA, DIFFERENTIABLE, MOVEMENT_OPS, Node, Operand, make_scalar

# Movement, `where` and `mul` nodes between an inverse link and its logarithm. Heuristic: stability against search time.
MAX_LINK_SEARCH_DEPTH = 6
# Heuristic: up to this magnitude, repeated squaring is preferred to `exp` and `log`.
MAX_UNROLLED_EXPONENT = 8
# Gather size over source size. Heuristic: hoisting a function must at least halve its evaluations.
MIN_HOIST_SIZE_RATIO = 2
# Source size over gather size. Heuristic: from here, one call per gathered element beats two per source element.
MIN_SINK_SIZE_RATIO = 0.75
# Just above the machine epsilon (2.2e-16), so that `c * (1 / c)` folds to 1.
UNIT_FACTOR_TOLERANCE = 3e-16
INVERSE_LINK_OPS = frozenset({"exp", "sigmoid", "ndtr", "one_minus_exp"})
EXPENSIVE_OPS = INVERSE_LINK_OPS | {"log", "log1p", "log_sigmoid", "log_ndtr", "lgamma"}

type Rule = Callable[..., Operand | None]

_RULES: dict[str, Rule] = {}


def apply_op(op: str, *operands: Operand, attr: str | None = None) -> Node:
    args = [x if isinstance(x, Node) else make_scalar(x) for x in operands]
    return ir.memoize_simplification(
        (op, *args, attr), lambda with_rules: _build_elementwise(op, args, attr, with_rules)
    )


def _build_elementwise(op: str, args: list[Node], attr: str | None, with_rules: bool) -> Node:
    shape = max(arg.shape for arg in args)
    if shape and any(arg.op == "broadcast" for arg in args):
        args = [arg.args[0] if arg.op == "broadcast" and not arg.attr else arg for arg in args]
        if all(arg.op == "broadcast" or not arg.shape for arg in args):
            axes = tuple(sorted({axis for arg in args if arg.shape for axis in arg.attr}))
            if len(axes) < len(shape):
                reduced_args = [movement.restrict_broadcast(arg, axes) for arg in args]
                return movement.broadcast(apply_op(op, *reduced_args, attr=attr), shape, axes)
    rule = _RULES.get(op)
    result = rule(*args) if rule and with_rules and any(arg.dependence for arg in args) else None
    if result is None:
        return ir.make_node(op, tuple(args), shape, attr)
    return movement.broadcast_scalar(result if isinstance(result, Node) else make_scalar(result), shape)


Node.apply_op = staticmethod(apply_op)


def where(condition: Operand, a: Operand, b: Operand) -> Node:
    return apply_op("where", condition, a, b)


def exp(x: Operand) -> Node:
    return apply_op("exp", x)


def log(x: Operand) -> Node:
    return apply_op("log", x)


def equal(a: Operand, b: Operand) -> Node:
    return apply_op("eq", a, b)


def call_external(name: str, *args: Operand) -> Node:
    """Build a call to the function `name` of the C library or of `scipy.special`."""
    return apply_op("call", *args, attr=name)


def power(base: Node, exponent: Node) -> Node:
    n = _get_uniform_value(exponent)
    if n in (0, 1):
        return movement.broadcast_scalar(base if n else make_scalar(1), max(base.shape, exponent.shape))
    if max(base.dependence, exponent.dependence) < DIFFERENTIABLE:
        return base * base if n == 2 else call_external("pow", base, exponent)
    if n is not None and abs(n) <= MAX_UNROLLED_EXPONENT and (2 * n).is_integer():
        if base.op == "exp":
            return exp(n * base.args[0])
        if n < 0:
            return 1 / power(base, make_scalar(-n))
        if not n.is_integer():
            return apply_op("sqrt", base) * power(base, make_scalar(n - 0.5))
        half_power = power(base, make_scalar(n // 2))
        return half_power * half_power * base if n % 2 else half_power * half_power
    is_integer, is_even = (equal(apply_op("floor", x), x) for x in (exponent, exponent * 0.5))
    return where(base < 0, where(is_even, 1, where(is_integer, -1, math.nan)), 1) * exp(exponent * log(abs(base)))


def _get_uniform_value(x: Node) -> float | None:
    return x.args[0].scalar_value if x.op == "broadcast" else x.scalar_value


def _register_rule(op: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers the rule for `op`. A rule returns a simpler form, or None."""

    def register_function(function: Rule) -> Rule:
        _RULES[op] = function
        return function

    return register_function


def _get_other_arg(binary_node: Node, arg: Node) -> Node | None:
    """Return the argument of `binary_node` that is not `arg`, or None if `arg` is not an argument."""
    return binary_node.args[binary_node.args[0] is arg] if arg in binary_node.args else None


def _is_cheap(x: Node, reference_node: Node) -> bool:
    """Return whether a function of `x` is cheap relative to the same function of `reference_node`."""
    return x.dependence <= DATA or x.op == "broadcast" or x.size < reference_node.size


def _contains_inverse_link(
    x: Node, link_ops: frozenset[str] = INVERSE_LINK_OPS, depth: int = MAX_LINK_SEARCH_DEPTH
) -> bool:
    """Return whether `x` is the result of one of `link_ops`, possibly through movement, `where` or `mul` nodes."""
    if x.dependence < DIFFERENTIABLE or not depth:
        return False
    operands = x.args[:1] if x.op in MOVEMENT_OPS else x.args[1:] if x.op == "where" else x.args
    is_transparent = x.op in MOVEMENT_OPS or x.op in ("where", "concat", "mul")
    return x.op in link_ops or (
        is_transparent and any(_contains_inverse_link(operand, link_ops, depth - 1) for operand in operands)
    )


def _push_through(function: Callable[[Node], Node], x: Node) -> Node | None:
    """Apply the elementwise `function` to the operands of `x` if it is a movement, `concat` or `where` node."""
    if x.op in MOVEMENT_OPS:
        return movement.replace_source(x, function(x.args[0]))
    if x.op == "concat":
        return movement.concat([function(segment) for segment in x.args])
    if x.op == "where":
        return where(x.args[0], function(x.args[1]), function(x.args[2]))
    return None


def _hoist_above_gather(op: str, x: Node) -> Node | None:
    """Apply `op` to the source of the gather `x` if it repeats elements, so that each is evaluated once."""
    if x.op == "gather" and x.dependence > DATA and MIN_HOIST_SIZE_RATIO * x.args[0].size <= x.size:
        return _push_through(lambda source: apply_op(op, source), x)
    return None


@_register_rule("add")
def _simplify_add(a: Node, b: Node) -> Operand | None:
    if b.scalar_value is not None:
        a, b = b, a
    if a.scalar_value == 0:
        return b
    if a.scalar_value == 1 and b.op == "call" and b.attr == "erf":
        return 2 * apply_op("ndtr", math.sqrt(2) * b.args[0])
    if b.op == "neg":
        return a - b.args[0]
    if a.op == "neg":
        return b - a.args[0]
    return ir.make_node("add", (a, b) if a.serial < b.serial else (b, a), max(a.shape, b.shape))


@_register_rule("sub")
def _simplify_sub(a: Node, b: Node) -> Operand | None:
    if b.scalar_value == 0:
        return a
    if a.scalar_value == 0:
        return -b
    if b.op == "neg":
        return a + b.args[0]
    return _build_complement(b) if a.scalar_value == 1 and b.dependence == DIFFERENTIABLE else None


def _build_complement(p: Node) -> Node | None:
    """Return `1 - p` in a form without cancellation, or None."""
    match p.op:
        case "sigmoid" | "ndtr":
            return apply_op(p.op, -p.args[0])
        case "exp":
            return apply_op("one_minus_exp", p.args[0])
        case "one_minus_exp":
            return exp(p.args[0])
        case "sub" if p.args[0].scalar_value == 1:
            return p.args[1]
        case "mul":
            for weight, link in (p.args, p.args[::-1]):
                if weight.dependence < DIFFERENTIABLE and _contains_inverse_link(link, INVERSE_LINK_OPS - {"exp"}):
                    return (1 - weight) + weight * (1 - link)
    # This helps only links that saturate; for `exp` it would only double the gathers.
    return (
        _push_through(lambda operand: 1 - operand, p) if _contains_inverse_link(p, INVERSE_LINK_OPS - {"exp"}) else None
    )


@_register_rule("neg")
def _simplify_neg(x: Node) -> Operand | None:
    if x.op == "mul" and x.args[0].scalar_value is not None:
        return -x.args[0].scalar_value * x.args[1]
    return x.args[0] if x.op == "neg" else None


@_register_rule("mul")
def _simplify_mul(a: Node, b: Node) -> Operand | None:
    if b.scalar_value is not None or (a.scalar_value is None and b.serial < a.serial):
        a, b = b, a
    if a.scalar_value in (0, 1, -1):
        return 0 if a.scalar_value == 0 else b if a.scalar_value == 1 else -b
    if a.op == "neg":
        return -(a.args[0] * b)
    if b.op == "neg":
        return -(a * b.args[0])
    if (
        a.scalar_value is not None
        and b.dependence == DIFFERENTIABLE
        and b.op == "mul"
        and b.args[0].scalar_value is not None
    ):
        factor = a.scalar_value * b.args[0].scalar_value
        return (round(factor) if math.isclose(abs(factor), 1, rel_tol=UNIT_FACTOR_TOLERANCE) else factor) * b.args[1]
    return ir.make_node("mul", (a, b), max(a.shape, b.shape))


@_register_rule("div")
def _simplify_div(a: Node, b: Node) -> Operand | None:
    if b.scalar_value == 1:
        return a
    if b.dependence == DIFFERENTIABLE:
        if b.op == "exp":
            return a * exp(-b.args[0])
        if b.op == "add" and (odds := _get_other_arg(b, make_scalar(1))) and odds.op == "exp":
            if a is odds:
                return apply_op("sigmoid", odds.args[0])
            if a.op == "exp":  # `a` may equal `odds` in value, and a product could then round to more than 1
                return exp(a.args[0] + apply_op("log_sigmoid", -odds.args[0]))
            return a * apply_op("sigmoid", -odds.args[0])
        if b.op == "div" and b.args[0].scalar_value == 1:
            return a * b.args[1]
    if (
        a.scalar_value != 1
        and max(a.dependence, b.dependence) == DIFFERENTIABLE
        and _is_cheap(b, a)
        and not _is_cheap(a, b)
    ):
        return a * (1 / b)
    return None


@_register_rule("abs")
def _simplify_abs(x: Node) -> Operand | None:
    if x.low >= 0:
        return x
    if x.op == "neg":
        return abs(x.args[0])
    if x.op == "mul" and _contains_inverse_link(x):
        return abs(x.args[0]) * abs(x.args[1])
    return None


@_register_rule("sqrt")
def _simplify_sqrt(x: Node) -> Operand | None:
    return exp(0.5 * x.args[0]) if x.op == "exp" and x.dependence == DIFFERENTIABLE else _hoist_above_gather("sqrt", x)


@_register_rule("exp")
def _simplify_exp(x: Node) -> Operand | None:
    if x.op == "log_sigmoid":
        return apply_op("sigmoid", x.args[0])
    if x.op == "log" and x.dependence == DIFFERENTIABLE and x.args[0].low >= 0:
        return x.args[0]
    return _hoist_above_gather("exp", x)


@_register_rule("log")
def _simplify_log(x: Node) -> Operand | None:
    if (
        x.op == "where"
        and any(branch.scalar_value is not None for branch in x.args[1:])
        and x.dependence < DIFFERENTIABLE
    ):
        return _push_through(log, x)
    if x.dependence < DIFFERENTIABLE:
        return None
    match x.op:
        case "exp":
            return x.args[0]
        case "sigmoid" | "ndtr":
            return apply_op(f"log_{x.op}", x.args[0])
        case "add" if addend := _get_other_arg(x, make_scalar(1)):
            return apply_op("log1p", addend)
        case "sqrt":
            return 0.5 * log(x.args[0])
        case "sub" if x.args[0].scalar_value == 1:
            return ir.make_node("log_near_one", (x, -x.args[1]), x.shape)
        case "mul" | "div":
            a, b = x.args
            has_cheap_log = [
                _is_cheap(operand, x) or _contains_inverse_link(operand, frozenset({"exp"})) for operand in x.args
            ]
            # With one nonnegative factor, the other determines the sign and hence whether the result is NaN.
            if (
                any(has_cheap_log)
                and (a.low >= 0 or b.low >= 0)
                and (_contains_inverse_link(a) or _contains_inverse_link(b))
            ):
                return _expand_log_product(a, b) if x.op == "mul" else log(a) - log(b)
    return _push_through(log, x) if _contains_inverse_link(x) else _hoist_above_gather("log", x)


def _expand_log_product(a: Node, b: Node) -> Node:
    total = log(a) + log(b)
    for factor in (a, b):
        if factor.dependence < DIFFERENTIABLE and factor.low <= 0 <= factor.high:
            total = where(factor, total, -math.inf)  # `mul` defines 0 * x as 0 for every x
    return total


@_register_rule("log1p")
def _simplify_log1p(x: Node) -> Operand | None:
    if x.op == "exp":
        return -apply_op("log_sigmoid", -x.args[0])
    if x.op == "neg" and (complement := _build_complement(x.args[0])) and x.dependence == DIFFERENTIABLE:
        if complement.op == "one_minus_exp":
            return ir.make_node("log_near_one", (complement, x), x.shape)
        return log(complement)
    return None


@_register_rule("lgamma")
def _simplify_lgamma(x: Node) -> Operand | None:
    return _hoist_above_gather("lgamma", x)


@_register_rule("trunc")
def _simplify_trunc(x: Node) -> Operand | None:
    return x if x.op in ir.BOOLEAN_OPS or x.op in ("trunc", "floor", "rint") else None


def _strip_positive_factors(x: Node) -> Node:
    """Return `x` without its positive factors, for comparison with 0."""
    while x.op == "mul" and (x.args[0].low > 0 or x.args[1].low > 0):
        x = x.args[1] if x.args[0].low > 0 else x.args[0]
    return x


def _simplify_comparison(op: str, a: Node, b: Node) -> Node | None:
    if b.scalar_value == 0 and _strip_positive_factors(a) is not a:
        return apply_op(op, _strip_positive_factors(a), b)
    if a.scalar_value == 0 and _strip_positive_factors(b) is not b:
        return apply_op(op, a, _strip_positive_factors(b))
    return None


@_register_rule("lt")
def _simplify_lt(a: Node, b: Node) -> Operand | None:
    if a.high < b.low or (a.is_finite and b.scalar_value == math.inf) or (b.is_finite and a.scalar_value == -math.inf):
        return 1
    return 0 if a.low >= b.high else _simplify_comparison("lt", a, b)


@_register_rule("le")
def _simplify_le(a: Node, b: Node) -> Operand | None:
    return 1 if a.high <= b.low else 0 if a.low > b.high else _simplify_comparison("le", a, b)


@_register_rule("eq")
def _simplify_eq(a: Node, b: Node) -> Operand | None:
    if a is b:  # the test for NaN
        return 1 if a.is_finite else None
    if (
        a.high < b.low
        or b.high < a.low
        or any(x.is_finite and abs(y.scalar_value or 0) == math.inf for x, y in ((a, b), (b, a)))
    ):
        return 0
    if a.op in ir.BOOLEAN_OPS and b.scalar_value in (0, 1):
        return a if b.scalar_value else ~a
    return _simplify_comparison("eq", a, b)


def _infer_boolean(x: Node) -> bool | None:
    return True if x.low > 0 or x.high < 0 else False if x.low == x.high else None


def to_boolean(x: Node) -> Node:
    return x if x.op in ir.BOOLEAN_OPS else ~equal(x, 0)


@_register_rule("not")
def _simplify_not(x: Node) -> Operand | None:
    return to_boolean(x.args[0]) if x.op == "not" else None


@_register_rule("and")
def _simplify_and(a: Node, b: Node) -> Operand | None:
    for x, other_arg in ((a, b), (b, a)):
        if (static_value := _infer_boolean(x)) is not None:
            return to_boolean(other_arg) if static_value else 0
    return to_boolean(a) if a is b else None


@_register_rule("or")
def _simplify_or(a: Node, b: Node) -> Operand | None:
    for x, other_arg in ((a, b), (b, a)):
        if (static_value := _infer_boolean(x)) is not None:
            return 1 if static_value else to_boolean(other_arg)
    return to_boolean(a) if a is b else None


@_register_rule("max")
def _simplify_max(a: Node, b: Node) -> Operand | None:
    return a if a.low >= b.high and b.is_finite else b if b.low >= a.high and a.is_finite else None


@_register_rule("min")
def _simplify_min(a: Node, b: Node) -> Operand | None:
    return a if a.high <= b.low and b.is_finite else b if b.high <= a.low and a.is_finite else None


@_register_rule("where")
def _simplify_where(condition: Node, a: Node, b: Node) -> Operand | None:
    if (static_value := _infer_boolean(condition)) is not None:
        return a if static_value else b
    if a is b:
        return a
    if condition.op == "not":
        return where(condition.args[0], b, a)
    if a.scalar_value == 0 and b.op == "mul" and any(_implies_zero(condition, factor) for factor in b.args):
        return b
    if (
        a.op == b.op == "gather"
        and a.args[1] is b.args[1]
        and max(condition.dependence, a.args[1].dependence) <= DATA < b.dependence
    ):
        return _merge_gathers(condition, a, b)
    if a.op == "where" and a.args[0] is condition:
        return where(condition, a.args[1], b)
    if b.op == "where" and b.args[0] is condition:
        return where(condition, a, b.args[2])
    if a.shape == b.shape >= condition.shape and min(a.dependence, b.dependence) == DIFFERENTIABLE:
        if a.op == b.op and a.op in EXPENSIVE_OPS:
            return apply_op(a.op, where(condition, a.args[0], b.args[0]))
        if (
            "log_near_one" in (a.op, b.op)
            and (args_a := _to_log_near_one_args(a))
            and (args_b := _to_log_near_one_args(b))
        ):
            return apply_op("log_near_one", *(where(condition, x, y) for x, y in zip(args_a, args_b, strict=True)))
    return None


def _implies_zero(condition: Node, x: Node) -> bool:
    conjuncts = condition.args if condition.op == "and" else (condition,)
    return any(conjunct.op == "eq" and _get_other_arg(conjunct, make_scalar(0)) is x for conjunct in conjuncts)


def _merge_gathers(condition: Node, a: Node, b: Node) -> Node:
    """Build `where(condition, a, b)` for two gathers with the same index."""
    (source_a, index), source_b = a.args, b.args[0]
    if source_a.op == source_b.op and source_a.op in EXPENSIVE_OPS and source_a.size >= MIN_SINK_SIZE_RATIO * a.size:
        return apply_op(
            source_a.op, where(condition, *(movement.gather(x.args[0], index) for x in (source_a, source_b)))
        )
    source_b_offset = float(movement.compute_segment_offsets([source_a])[-1])
    return movement.gather(movement.concat([source_a, source_b]), index + where(condition, 0, source_b_offset))


def _to_log_near_one_args(x: Node) -> tuple[Node, ...] | None:
    """Return the `log_near_one` arguments `(u, u - 1)` if `x` is a logarithm of `u`, or None."""
    if x.op == "log":
        return x.args[0], x.args[0] - 1
    if x.op == "log1p":
        return x.args[0] + 1, x.args[0]
    return x.args if x.op == "log_near_one" else None
