"""Value range analysis, used to remove checks that cannot fail.

A range is `(low, high, is_finite)`. The bounds hold in exact arithmetic for non-NaN elements, so `exp` is positive.
`is_finite` excludes infinity and NaN, except from overflow in a sum or a product.
"""

import math
from collections.abc import Sequence
from typing import Any

type Range = tuple[float, float, bool]

INF = math.inf
MIN_POSITIVE = math.ulp(0.0)  # the lower bound of a strictly positive value
MAX_FINITE_EXP_ARGUMENT = 700  # `exp` overflows at 709.78
# Heuristic: a lower bound above this cannot round to 0, so division by the value and its `log` are finite.
NONZERO_BOUND_THRESHOLD = 1e-100
UNKNOWN_RANGE: Range = (-INF, INF, False)
BOOLEAN_RANGE: Range = (0.0, 1.0, True)


def infer_range(op: str, args: Sequence[Range], attr: Any) -> Range:
    low, high, is_finite = args[0]
    match op:
        case "broadcast" | "view" | "gather" | "copy" | "detach":
            return args[0]
        case "add":
            return _add_ranges(args[0], args[1])
        case "sub":
            return _add_ranges(args[0], (-args[1][1], -args[1][0], args[1][2]))
        case "mul" | "times":
            return _multiply_ranges(args[0], args[1])
        case "div" if args[1][0] >= 0:
            divisor_low, divisor_high, is_divisor_finite = args[1]
            inverse = (
                max(1 / divisor_high, MIN_POSITIVE) if divisor_high else INF,
                1 / divisor_low if divisor_low else INF,
            )
            return _multiply_ranges(args[0], (*inverse, is_divisor_finite and divisor_low > NONZERO_BOUND_THRESHOLD))
        case "neg":
            return -high, -low, is_finite
        case "abs":
            return max(low, -high, 0.0), max(high, -low), is_finite
        case "sqrt":
            return (MIN_POSITIVE if low > 0 else 0.0), math.sqrt(max(high, 0.0)), is_finite and low >= 0
        case "floor" | "trunc" | "rint":
            return (0.0 if low >= 0 else -INF), INF, is_finite
        case "max" | "min":
            select_bound = max if op == "max" else min
            return select_bound(low, args[1][0]), select_bound(high, args[1][1]), is_finite and args[1][2]
        case "where" | "concat":
            lows, highs, finite_flags = zip(*(args[1:] if op == "where" else args), strict=True)
            return min(lows), max(highs), all(finite_flags)
        case "exp":
            is_positive = is_finite or low > -INF
            return (
                (MIN_POSITIVE if is_positive else 0.0),
                (math.exp(high) if high < MAX_FINITE_EXP_ARGUMENT else INF),
                is_finite and high < MAX_FINITE_EXP_ARGUMENT,
            )
        case "sigmoid" | "ndtr":
            return (MIN_POSITIVE if is_finite else 0.0), 1.0, is_finite
        case "one_minus_exp":
            return (0.0 if high <= 0 else -INF), 1.0, is_finite and high <= 0
        case "log_sigmoid" | "log_ndtr":
            return -INF, 0.0, is_finite
        case "log":
            return (0.0 if low >= 1 else -INF), (0.0 if high <= 1 else INF), is_finite and low > NONZERO_BOUND_THRESHOLD
        case "reduce" | "accumulate":
            if attr[0] == "max":
                return args[0]
            return ((MIN_POSITIVE if low > 0 else 0.0) if low >= 0 else -INF), INF, is_finite
    return UNKNOWN_RANGE


def _add_ranges(a: Range, b: Range) -> Range:
    low, high = a[0] + b[0], a[1] + b[1]
    return (low if low == low else -INF), (high if high == high else INF), a[2] and b[2]


def _multiply_ranges(a: Range, b: Range) -> Range:
    corners = [_multiply_bounds(x, y) for x in a[:2] for y in b[:2]]
    return min(corners), max(corners), a[2] and b[2]


def _multiply_bounds(x: float, y: float) -> float:
    """Return `x * y`, preserving its sign on underflow."""
    return (x * y or math.copysign(MIN_POSITIVE, x * y)) if x and y else 0.0
