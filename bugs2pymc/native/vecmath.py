"""Transcendental functions as branch-free vector code, accurate to a few units in the last place."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from bugs2pymc.lazy_imports import special
from bugs2pymc.native import evaluate
from bugs2pymc.native.llvm import Value, Variable, call_subroutine

LN2_HIGH = 0.693145751953125  # short enough for exact products with an exponent
LN2_LOW = 1.4286068203094173e-06
ROUNDING_CONSTANT = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
SMALLEST_NORMAL = 2.0**-1022
GAMMA_RECURRENCE_SHIFT = 8  # from this argument on, the asymptotic series of lgamma and digamma reach double precision
BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
ERFCX_CENTRE = 4.0
MIN_EXP_ARGUMENT = -708  # log(SMALLEST_NORMAL) is -708.4; smaller results are flushed to 0
MAX_EXP_ARGUMENT = 709.782712893384  # the logarithm of the largest double
EXPM1_THRESHOLD = 0.34  # just below log(2) / 2, where range reduction leaves the argument unchanged
MAX_ERFCX_ARGUMENT = 1e150  # keeps the intermediate 2 * x**2 finite


def _to_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _economize_series(series: Sequence[float], low: float, high: float, degree: int) -> list[float]:
    """Return the Chebyshev economization of the power `series` on `[low, high]` to `degree`."""
    power_basis = np.polynomial.Polynomial
    chebyshev_series = power_basis(series).convert(domain=[low, high], kind=chebyshev.Chebyshev)
    return chebyshev_series.cutdeg(degree).convert(kind=power_basis).coef.tolist()


@cache
def _compute_exp_coefficients() -> list[float]:
    """Return polynomial coefficients of (exp(r) - 1 - r) / r**2."""
    return _economize_series([1 / math.factorial(k + 2) for k in range(14)], -0.347, 0.347, 9)


@cache
def _compute_log_coefficients() -> list[float]:
    """Return polynomial coefficients of (2 atanh(s) - 2 s) / s**3, in s**2."""
    return _economize_series([2 / (2 * k + 3) for k in range(12)], 0, 0.0295, 6)


@cache
def _compute_erfcx_coefficients() -> list[float]:
    """Return polynomial coefficients of the nearly constant (1 + 2 x) erfcx(x), in t = (x - c) / (x + c)."""
    node_count, degree = 512, 22  # many Chebyshev nodes average out the rounding errors
    odd_integers = 2 * np.arange(node_count) + 1
    cosines = np.cos(np.pi * (np.outer(np.arange(degree + 1), odd_integers) % (4 * node_count)) / (2 * node_count))
    x = ERFCX_CENTRE * (1 + cosines[1]) / (1 - cosines[1])
    coefficients = 2 * (cosines * ((1 + 2 * x) * special.erfcx(x) - 1.2)).mean(axis=1)
    coefficients[0] = coefficients[0] / 2 + 1.2
    return chebyshev.cheb2poly(coefficients).tolist()


def _emit_horner(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.coerce_operand(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.fma(x, coefficient)
    return result


def _emit_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate even and odd terms separately, which halves the chain of dependent instructions."""
    square = x * x
    return _emit_horner(square, coefficients[1::2]).fma(x, _emit_horner(square, coefficients[::2]))


def _emit_exp_and_expm1(x: Value) -> tuple[Value, Value]:
    """Return exp(x), and exp(x) - 1 (valid for |x| < log(2) / 2). Subnormal results are flushed to 0."""
    biased_exponent = x.fma(1 / math.log(2), ROUNDING_CONSTANT)
    k = biased_exponent - ROUNDING_CONSTANT
    r = k.fma(-LN2_LOW, k.fma(-LN2_HIGH, x))
    excess = (r * r).fma(_emit_polynomial(r, _compute_exp_coefficients()), r)
    result = ((excess + 1).cast("bitcast", "i64") + (biased_exponent.cast("bitcast", "i64") << 52)).cast(
        "bitcast", "double"
    )
    return (x < MIN_EXP_ARGUMENT).select(0, (x <= MAX_EXP_ARGUMENT).select(result, x + math.inf)), excess


def exp(x: Value) -> Value:
    return _emit_exp_and_expm1(x)[0]


def one_minus_exp(x: Value) -> Value:
    exp_x, excess = _emit_exp_and_expm1(x)
    return (abs(x) < EXPM1_THRESHOLD).select(0 - excess, 1 - exp_x)


def _emit_log_kernel(u: Value, excess: Value | None = None, offset: Value | None = None) -> Value:
    """Return log(u) + offset * log(2). Near 1, use `excess`, which is u - 1 before rounding."""
    bits = u.cast("bitcast", "i64")
    exponent = (bits - _to_bits(math.sqrt(0.5))) >> 52
    f = (bits - (exponent << 52)).cast("bitcast", "double") - 1
    k = (exponent + _to_bits(ROUNDING_CONSTANT)).cast("bitcast", "double") - ROUNDING_CONSTANT
    if offset:
        k = k + offset
    if excess:
        f = k.compare_equal(0).select(excess, f)
    s = f / (f + 2)
    z = s * s
    return k.fma(math.log(2), s.fma(z.fma(_emit_polynomial(z, _compute_log_coefficients()), -f), f))


def log_of_normal(u: Value, excess: Value) -> Value:
    """Return log(u), where `u` is a positive normal double or NaN."""
    return u.fma(0, _emit_log_kernel(u, excess))


def log_near_one(u: Value, excess: Value | None) -> Value:
    is_subnormal = u < SMALLEST_NORMAL
    result = _emit_log_kernel(is_subnormal.select(u * 2.0**54, u), excess, is_subnormal.select(-54, 0))
    special_value = u.compare_equal(0).select(-math.inf, (u < 0).select(math.nan, u))
    return ((u > 0) & (u < math.inf)).select(result, special_value)


def log(x: Value) -> Value:
    return log_near_one(x, None)


def log1p(x: Value) -> Value:
    return log_near_one(x + 1, x)


def log1p_of_fraction(x: Value) -> Value:
    """Return log1p(x), where 0 <= x <= 1 or `x` is NaN."""
    is_upper_range = x > math.sqrt(2) - 1
    f = is_upper_range.select(x.fma(0.5, -0.5), x)
    s = f / (f + 2)
    z = s * s
    return is_upper_range.select(math.log(2), 0) + s.fma(z.fma(_emit_polynomial(z, _compute_log_coefficients()), -f), f)


def erfcx_positive(x: Value) -> Value:
    x = (x > MAX_ERFCX_ARGUMENT).select(MAX_ERFCX_ARGUMENT, x)
    shifted_x, scale = x + ERFCX_CENTRE, x.fma(2, 1)
    inverse = 1 / (shifted_x * scale)
    return _emit_polynomial((x - ERFCX_CENTRE) * scale * inverse, _compute_erfcx_coefficients()) * (shifted_x * inverse)


def _emit_gamma_recurrence(x: Value) -> tuple[Value, Value, Value, Value]:
    """Return z >= GAMMA_RECURRENCE_SHIFT, log(z), p such that gamma(x) = gamma(z) / p, and dp/dx."""
    needs_shift = x < GAMMA_RECURRENCE_SHIFT
    # x (x + 1) ... (x + 7) is u (u + 6) (u + 10) (u + 12), pairing the factors from both ends.
    u = x * (x + 7)
    left, right = u * (u + 6), (u + 10) * (u + 12)
    product_derivative = x.fma(2, 7) * left.fma(u.fma(2, 22), right * u.fma(2, 6))
    z = needs_shift.select(x + GAMMA_RECURRENCE_SHIFT, x)
    return z, call_subroutine(log, z), needs_shift.select(left * right, 1), needs_shift.select(product_derivative, 0)


def lgamma(x: Value) -> Value:
    z, log_z, product, _ = _emit_gamma_recurrence(x)
    r = 1 / z
    series = r * _emit_polynomial(r * r, [b / ((2 * k + 1) * (2 * k + 2)) for k, b in enumerate(BERNOULLI_NUMBERS)])
    result = (z - 0.5).fma(log_z - 1, series + (math.log(2 * math.pi) - 1) / 2) - call_subroutine(log, product)
    result = (x.compare_equal(1) | x.compare_equal(2)).select(0, result)
    return _handle_nonpositive_arguments(x, result, math.inf, "gammaln")


def digamma(x: Value) -> Value:
    z, log_z, product, product_derivative = _emit_gamma_recurrence(x)
    r = 1 / z
    series = _emit_polynomial(r * r, [b / (2 * k + 2) for k, b in enumerate(BERNOULLI_NUMBERS)])
    return _handle_nonpositive_arguments(
        x, log_z - r * r.fma(series, 0.5) - product_derivative / product, math.nan, "psi"
    )


def _handle_nonpositive_arguments(x: Value, result: Value, pole_value: float, name: str) -> Value:
    """Return `result` with `pole_value` at poles. Other negative `x` are rare and use the SciPy function `name`."""
    function = x.function
    is_pole = (x <= 0) & x.call_intrinsic("floor").compare_equal(x)
    needs_fallback = (x < 0) & ~is_pole
    corrected_result = Variable(is_pole.select(pole_value, result))
    with function.emit_if(needs_fallback.any()), function.emit_for(0, x.lanes) as lane:
        argument = x if x.lanes == 1 else function.emit_value(f"extractelement {x}, {lane}", "double")
        with function.emit_if(argument < 0):
            value = emit_external_call(name, argument)
            corrected_result.store(
                value
                if x.lanes == 1
                else x.emit_instruction(f"insertelement {corrected_result.load()}, {value}, {lane}")
            )
    return corrected_result.load()


def emit_external_call(name: str, *args: Value) -> Value:
    """Emit a call to the scalar function `name` of the C library or of `scipy.special`."""
    function = args[0].function
    if name in evaluate.C_FUNCTIONS:
        return function.emit_call(name, args, "double")
    symbol = f"special.{name}.{len(args)}"
    function.module.imports.add(symbol)
    return function.emit_call(symbol, [*args, function.make_constant(0, "i32")], "double")


# The implementation of each transcendental IR operation.
VECTOR_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "one_minus_exp": one_minus_exp,
    "log": log,
    "log1p": log1p,
    "log_near_one": log_near_one,
    "erfcx_positive": erfcx_positive,
    "lgamma": lgamma,
    "digamma": digamma,
}
