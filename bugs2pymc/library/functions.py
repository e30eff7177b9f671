"""Operators and functions, one entry each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bugs2pymc.lazy_imports import special
from bugs2pymc.library.code import Code, make_binary, make_call, make_literal, make_runtime_name
from bugs2pymc.library.entry import Function, make_scalar_signature
from bugs2pymc.library.formulas import make_call_emitter, make_numpy_caller
from bugs2pymc.library.numpy_tensor import NUMPY_TENSOR

# The absolute tolerance of `equals` in each dialect.
JAGS_EQUALITY_TOLERANCE = 16 * float(np.finfo(float).eps)
WINBUGS_EQUALITY_TOLERANCE = 1e-6

_UNIT_RANGE = (0.0, 1.0)
_NON_NEGATIVE_RANGE = (0.0, np.inf)


def _build_entry(
    usage: str, description: str, compute: Callable[..., Any], code: Callable[..., Code], **fields: Any
) -> Function:
    """Build a function entry. `usage` is its name followed by its argument names, such as "pow x y"."""
    name, *arg_names = usage.split()
    fields.setdefault("signature", make_scalar_signature(len(arg_names)))
    return Function(
        name=name, arg_names=tuple(arg_names), description=description, numpy_function=compute, emitter=code, **fields
    )


def _build_runtime_entry(usage: str, description: str, runtime_name: str, **fields: Any) -> Function:
    return _build_entry(usage, description, make_numpy_caller(runtime_name), make_call_emitter(runtime_name), **fields)


def _make_pt_emitter(name: str, **keywords: Any) -> Callable[..., Code]:
    return partial(make_call, f"pt.{name}", **keywords)


def _build_ufunc_entry(name: str, description: str, **fields: Any) -> Function:
    """Build the entry of a function that has the same name in BUGS, NumPy and PyTensor."""
    return _build_entry(f"{name} x", description, getattr(np, name), _make_pt_emitter(name), **fields)


def _build_reduction(name: str, description: str, **fields: Any) -> Function:
    return _build_entry(
        f"{name} v",
        description,
        partial(getattr(NUMPY_TENSOR, name), axis=-1),
        _make_pt_emitter(name, axis=-1),
        signature="(n)->()",
        is_sign_preserving=True,
        **fields,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _IndicatorCode(Code):
    """A condition cast to float64, because PyTensor adds booleans as a logical or."""

    condition: Code


def _emit_indicator(condition: Code) -> Code:
    return _IndicatorCode(
        condition.call_method("astype", "float64").node, dependencies=condition.dependencies, condition=condition
    )


def _emit_condition(x: Code) -> Code:
    return x.condition if isinstance(x, _IndicatorCode) else make_call("pt.neq", x, 0)


def _build_predicate(
    usage: str, description: str, compute: Callable[..., Any], code: Callable[..., Code], **fields: Any
) -> Function:
    """Build the entry of a function that returns 0 or 1, or NaN if an argument is NaN."""

    def propagate_nan(*args: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(args[0]) | np.isnan(args[-1]), np.nan, compute(*args))

    return _build_entry(
        usage,
        description,
        propagate_nan,
        lambda *args: _emit_indicator(code(*args)),
        is_discontinuous=True,
        integrality="always",
        value_range=_UNIT_RANGE,
        **fields,
    )


def _build_equals(tolerance: float, dialect: str) -> Function:
    return _build_predicate(
        "equals x y",
        f"1 if x and y differ by less than {tolerance:.2g}",
        lambda x, y: (x == y) | (np.abs(x - y) < tolerance),
        lambda x, y: make_call("pt.lt", make_call("pt.abs", x - y), float(f"{tolerance:.3g}")),
        dialect=dialect,
    )


def _multiply_or_zero(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    product = a * b
    return np.where((a == 0) | (b == 0), 0.0, product) if np.isnan(product).any() else product


def _emit_product(a: Code, b: Code) -> Code:
    # Explicit log-likelihood expressions rely on 0 * log(0) being 0.
    if not (a.value or b.value) and (a.contains_call("pt.log") or b.contains_call("pt.log")):
        return make_call(make_runtime_name("multiply_or_zero"), a, b)
    return a * b


def _emit_power(x: Code, y: Code) -> Code:
    # PyTensor rejects an integer raised to a negative integer power.
    return (x if x.value is None else make_literal(float(x.value))) ** (
        y if (y.value or 0) >= 0 else float(y.value or 0)
    )


def _emit_if_else(condition: Code, a: Code, b: Code) -> Code:
    switch_call = make_call("pt.switch", _emit_condition(condition), a, b)
    return switch_call if a.value is None or b.value is None else switch_call.call_method("astype", "float64")


def _log_gamma(x: np.ndarray) -> np.ndarray:
    return np.where(x >= 0, special.gammaln(x), np.nan)


_MATRIX_SIGNATURE = "(n,n)->(n,n)"
_STEP_FUNCTION_FIELDS: dict[str, Any] = {"is_discontinuous": True, "integrality": "always"}

OPERATORS = (
    _build_entry("+ x y", "sum", np.add, lambda x, y: x + y, is_sign_preserving=True, integrality="if_args"),
    _build_entry("- x y", "difference", np.subtract, lambda x, y: x - y, integrality="if_args"),
    _build_entry(
        "* x y",
        "product; 0 times anything is 0",
        _multiply_or_zero,
        _emit_product,
        is_sign_preserving=True,
        integrality="if_args",
    ),
    _build_entry("/ x y", "quotient", np.divide, lambda x, y: x / y, is_sign_preserving=True),
    _build_entry("^ x y", "power", np.power, _emit_power, is_sign_preserving=True),
    _build_entry("neg x", "negation", np.negative, lambda x: -x, integrality="if_args", is_internal=True),
    _build_predicate("! x", "1 if x is 0", np.logical_not, lambda x: make_call("pt.eq", x, 0)),
    _build_predicate("< x y", "1 if x is less than y", np.less, _make_pt_emitter("lt")),
    _build_predicate("<= x y", "1 if x is at most y", np.less_equal, _make_pt_emitter("le")),
    _build_predicate("> x y", "1 if x is greater than y", np.greater, _make_pt_emitter("gt")),
    _build_predicate(">= x y", "1 if x is at least y", np.greater_equal, _make_pt_emitter("ge")),
    _build_predicate("== x y", "1 if x is exactly y", np.equal, _make_pt_emitter("eq")),
    _build_predicate("!= x y", "1 unless x is exactly y", np.not_equal, _make_pt_emitter("neq")),
    _build_predicate(
        "&& x y",
        "1 if neither is 0",
        np.logical_and,
        lambda x, y: make_binary(_emit_condition(x), "&", _emit_condition(y)),
    ),
    _build_predicate(
        "|| x y",
        "1 unless both are 0",
        np.logical_or,
        lambda x, y: make_binary(_emit_condition(x), "|", _emit_condition(y)),
    ),
)

SCALAR_FUNCTIONS = (
    _build_ufunc_entry("abs", "absolute value", value_range=_NON_NEGATIVE_RANGE, integrality="if_args"),
    _build_ufunc_entry("sqrt", "square root", value_range=_NON_NEGATIVE_RANGE),
    _build_ufunc_entry("exp", "exponential", value_range=_NON_NEGATIVE_RANGE),
    _build_ufunc_entry("log", "natural logarithm"),
    _build_entry("pow x y", "x to the power y", np.power, _emit_power, is_sign_preserving=True),
    *(_build_ufunc_entry(name, text) for name, text in (("sin", "sine"), ("cos", "cosine"), ("tan", "tangent"))),
    *(_build_ufunc_entry(name, f"hyperbolic {name[:-1]}") for name in ("sinh", "cosh", "tanh")),
    *(
        _build_ufunc_entry(f"arc{name}", f"inverse of {name}", aliases=(f"a{name}",))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    ),
    _build_entry("logit p", "log(p / (1 - p))", special.logit, partial(make_call, "pm.math.logit")),
    _build_entry("ilogit x", "1 / (1 + exp(-x))", special.expit, _make_pt_emitter("sigmoid"), value_range=_UNIT_RANGE),
    _build_entry("probit p", "standard normal quantile", lambda p: special.ndtri(p), make_call_emitter("normal_icdf")),
    _build_entry(
        "phi x", "standard normal cdf", special.ndtr, make_call_emitter("normal_cdf"), value_range=_UNIT_RANGE
    ),
    _build_entry(
        "cloglog p",
        "log(-log(1 - p))",
        lambda p: np.log(-np.log1p(-p)),
        lambda p: make_call("pt.log", -make_call("pt.log1p", -p)),
    ),
    _build_entry(
        "icloglog x",
        "1 - exp(-exp(x))",
        lambda x: -np.expm1(-np.exp(x)),
        lambda x: -make_call("pt.expm1", -make_call("pt.exp", x)),
        value_range=_UNIT_RANGE,
    ),
    _build_entry("loggam x", "log of the gamma function", _log_gamma, _make_pt_emitter("gammaln")),
    _build_entry("logfact x", "loggam(x + 1)", lambda x: _log_gamma(x + 1), lambda x: make_call("pt.gammaln", x + 1)),
    _build_entry("gammap a x", "pgamma(x, a, 1)", special.gammainc, _make_pt_emitter("gammainc")),
    _build_predicate("step x", "1 if x >= 0", lambda x: x >= 0, lambda x: make_call("pt.ge", x, 0)),
    _build_entry(
        "round x",
        "floor(x + 0.5)",
        lambda x: np.floor(x + 0.5),
        lambda x: make_call("pt.floor", x + 0.5),
        is_sign_preserving=True,
        **_STEP_FUNCTION_FIELDS,
    ),
    _build_entry(
        "trunc x",
        "x rounded towards zero",
        np.trunc,
        _make_pt_emitter("trunc"),
        dialect="jags",
        is_sign_preserving=True,
        **_STEP_FUNCTION_FIELDS,
    ),
    _build_entry(
        "trunc x",
        "x rounded down",
        np.floor,
        _make_pt_emitter("floor"),
        dialect="winbugs",
        is_sign_preserving=True,
        **_STEP_FUNCTION_FIELDS,
    ),
    _build_equals(JAGS_EQUALITY_TOLERANCE, "jags"),
    _build_equals(WINBUGS_EQUALITY_TOLERANCE, "winbugs"),
    _build_entry(
        "ifelse c a b",
        "a where c is not 0, else b",
        lambda c, a, b: np.where(np.isnan(c), np.nan, np.where(c != 0, a, b)),
        _emit_if_else,
        is_smooth_after_first_arg=True,
        is_discontinuous=True,
        integrality="if_args",
    ),
    _build_entry("cut x", "x, with no information flowing back to it", lambda x: x, lambda x: x, integrality="if_args"),
    _build_runtime_entry(
        "dround x d",
        "x rounded to d decimal places, halves to even",
        "round_to_decimals",
        is_smooth_after_first_arg=True,
        is_discontinuous=True,
    ),
    _build_entry(
        "dsum x",
        "the sum of any number of arguments",
        lambda *x: sum(x),
        lambda *x: sum(x[1:], x[0]),
        integrality="if_args",
        is_variadic=True,
    ),
)

VECTOR_FUNCTIONS = (
    _build_reduction("sum", "sum of all elements of all arguments", integrality="if_args"),
    _build_reduction("prod", "product of all elements of all arguments", integrality="if_args"),
    _build_reduction("max", "largest of all elements of all arguments", integrality="if_args"),
    _build_reduction("min", "smallest of all elements of all arguments", integrality="if_args"),
    _build_reduction("mean", "mean"),
    _build_runtime_entry(
        "sd v",
        "standard deviation, dividing by n - 1",
        "sample_sd",
        value_range=_NON_NEGATIVE_RANGE,
        signature="(n)->()",
    ),
    _build_entry(
        "inprod u v",
        "sum of products",
        np.vecdot,
        lambda u, v: make_call("pt.sum", u * v, axis=-1),
        signature="(n),(n)->()",
        is_sign_preserving=True,
        integrality="if_args",
    ),
    _build_runtime_entry(
        "c v",
        "any number of arguments, flattened and joined",
        "join_vectors",
        signature="(n)->(m)",
        integrality="if_args",
        is_variadic=True,
    ),
    _build_entry(
        "sort v",
        "ascending order",
        np.sort,
        _make_pt_emitter("sort", axis=-1),
        signature="(n)->(n)",
        integrality="if_args",
    ),
    _build_runtime_entry(
        "order v", "the indices that sort v", "compute_order", signature="(n)->(n)", **_STEP_FUNCTION_FIELDS
    ),
    _build_runtime_entry(
        "rank v", "ranks; ties are broken by index", "compute_ranks", signature="(n)->(n)", **_STEP_FUNCTION_FIELDS
    ),
    _build_runtime_entry(
        "rank v i",
        "how many elements are at most v[i]",
        "compute_element_rank",
        signature="(n),()->()",
        **_STEP_FUNCTION_FIELDS,
    ),
    _build_runtime_entry(
        "ranked v i", "the i-th smallest element", "get_order_statistic", signature="(n),()->()", integrality="if_args"
    ),
    _build_runtime_entry(
        "interp.lin x xs ys",
        "linear interpolation, constant beyond both ends",
        "interpolate_linear",
        signature="(),(n),(n)->()",
    ),
    _build_runtime_entry(
        "dinterval x cuts",
        "how many cut points lie below x",
        "find_interval",
        signature="(),(n)->()",
        **_STEP_FUNCTION_FIELDS,
    ),
    _build_runtime_entry(
        "inverse M", "inverse of a symmetric positive definite matrix", "invert_spd_matrix", signature=_MATRIX_SIGNATURE
    ),
    _build_runtime_entry(
        "inverse.element M i j",
        "element i, j of the inverse; WinBUGS 1.3 writes it as inverse(M[,], i, j)",
        "get_inverse_element",
        signature="(n,n),(),()->()",
    ),
    _build_runtime_entry(
        "logdet M", "log determinant of a symmetric positive definite matrix", "log_determinant", signature="(n,n)->()"
    ),
    _build_runtime_entry("mexp M", "matrix exponential", "matrix_exp", signature=_MATRIX_SIGNATURE),
    _build_entry(
        "eigen.vals M",
        "eigenvalues of a symmetric matrix, ascending",
        lambda matrix: NUMPY_TENSOR.linalg.eigh(matrix)[0],
        lambda matrix: make_call("pt.linalg.eigh", matrix)[0],
        signature="(n,n)->(n)",
    ),
)

_build_internal_entry = partial(_build_entry, is_internal=True)

INTERNAL_FUNCTIONS = (
    _build_internal_entry(
        "pmax x y",
        "the larger",
        np.maximum,
        _make_pt_emitter("maximum"),
        is_sign_preserving=True,
        integrality="if_args",
    ),
    _build_internal_entry(
        "pmin x y",
        "the smaller",
        np.minimum,
        _make_pt_emitter("minimum"),
        is_sign_preserving=True,
        integrality="if_args",
    ),
    _build_internal_entry("floor x", "rounded down", np.floor, _make_pt_emitter("floor"), **_STEP_FUNCTION_FIELDS),
    _build_internal_entry("ceil x", "rounded up", np.ceil, _make_pt_emitter("ceil"), **_STEP_FUNCTION_FIELDS),
    _build_internal_entry("log1p x", "log(1 + x)", np.log1p, _make_pt_emitter("log1p")),
    _build_internal_entry("expm1 x", "exp(x) - 1", np.expm1, _make_pt_emitter("expm1")),
    _build_internal_entry("softplus x", "log(1 + exp(x))", NUMPY_TENSOR.softplus, _make_pt_emitter("softplus")),
    _build_internal_entry("logaddexp x y", "log(exp(x) + exp(y))", np.logaddexp, _make_pt_emitter("logaddexp")),
    _build_internal_entry(
        "logsumexp v",
        "log of the sum of exponentials",
        partial(NUMPY_TENSOR.logsumexp, axis=-1),
        _make_pt_emitter("logsumexp", axis=-1),
        signature="(n)->()",
    ),
    _build_internal_entry(
        "cumsum v",
        "cumulative sums",
        partial(np.cumsum, axis=-1),
        _make_pt_emitter("cumsum", axis=-1),
        signature="(n)->(n)",
        integrality="if_args",
    ),
    _build_internal_entry(
        "cumprod v",
        "cumulative products",
        partial(np.cumprod, axis=-1),
        _make_pt_emitter("cumprod", axis=-1),
        signature="(n)->(n)",
        integrality="if_args",
    ),
    _build_internal_entry(
        "matmul A B",
        "matrix product",
        np.matmul,
        lambda a, b: a @ b,
        signature="(n,k),(k,m)->(n,m)",
        integrality="if_args",
    ),
    _build_internal_entry(
        "matvec A v",
        "matrix times column",
        np.matvec,
        _make_pt_emitter("matvec"),
        signature="(n,k),(k)->(n)",
        integrality="if_args",
    ),
    _build_internal_entry(
        "vecmat v A",
        "row times matrix",
        np.vecmat,
        _make_pt_emitter("vecmat"),
        signature="(k),(k,m)->(m)",
        integrality="if_args",
    ),
    _build_internal_entry(
        "cholesky M",
        "lower Cholesky factor",
        NUMPY_TENSOR.linalg.cholesky,
        _make_pt_emitter("linalg.cholesky"),
        signature=_MATRIX_SIGNATURE,
    ),
)
