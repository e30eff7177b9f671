"""User-defined distributions and functions, written with NumPy and traced into code."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.library import domains, registry
from bugs2pymc.library.code import Code, make_binary, make_call, make_literal, make_name
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.domains import Param, Support
from bugs2pymc.library.entry import Function, make_scalar_signature
from bugs2pymc.library.formulas import is_defined, make_call_emitter, make_numpy_caller, set_definition
from bugs2pymc.library.traits import Formulas

# The parameter domains that users may declare, each with a source template for its check.
DOMAINS = {
    "real": (domains.REAL, "~pt.isnan({0})"),
    "positive": (domains.POSITIVE, "({0} > 0)"),
    "non-negative": (domains.NON_NEGATIVE, "({0} >= 0)"),
    "probability": (domains.PROBABILITY, "({0} >= 0) & ({0} <= 1)"),
    "count": (domains.COUNT, "({0} >= 0)"),
}

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}
_PREDICATES = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!="}
_PREDICATES |= {
    "logical_and": "&&",
    "bitwise_and": "&&",
    "logical_or": "||",
    "bitwise_or": "||",
    "logical_not": "!",
    "invert": "!",
}
_PYTENSOR_UFUNC_NAMES = (
    "exp expm1 log log1p log2 log10 sqrt square sign floor ceil trunc maximum minimum logaddexp sin cos tan sinh cosh "
    "tanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh gammaln erf erfc erfcx erfinv erfcinv gammainc "
    "gammaincc betainc"
)
_EMITTERS: dict[str, Callable[..., Code]] = {
    **{ufunc: lambda *args, ufunc=ufunc: make_call(f"pt.{ufunc}", *args) for ufunc in _PYTENSOR_UFUNC_NAMES.split()},
    **{ufunc: lambda a, b, sign=sign: make_binary(a, sign, b) for ufunc, sign in _OPERATORS.items()},
    **{ufunc: registry.FUNCTIONS.by_name[sign][0].emitter for ufunc, sign in _PREDICATES.items()},
    "negative": lambda x: -x,
    "absolute": lambda x: make_call("pt.abs", x),
    "expit": lambda x: make_call("pt.sigmoid", x),
    "logit": lambda p: make_call("pt.log", p) - make_call("pt.log1p", -p),
    "gamma": lambda x: make_call("pt.gamma", x),
    "where": lambda *args: make_call("pt.switch", *args),
    "clip": lambda *args: make_call("pt.clip", *args),
    "betaln": make_call_emitter("log_beta"),
    "xlogy": make_call_emitter("xlogy"),
    "ndtr": make_call_emitter("normal_cdf"),
    "ndtri": make_call_emitter("normal_icdf"),
    "log_ndtr": make_call_emitter("log_normal_cdf"),
}
_DISCONTINUOUS_OPERATIONS = {*_PREDICATES, "sign", "floor", "ceil", "trunc"}
_REGISTERED_NAMES: set[str] = set()


class _Tracer(NDArrayOperatorsMixin):
    """A symbolic argument that records the NumPy operations on it as code."""

    def __init__(self, code: Code, is_discontinuous: bool = False) -> None:
        self.code, self.is_discontinuous = code, is_discontinuous

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> "_Tracer":
        keywords.pop("out", None)  # `x += 1` only needs to rebind x
        return _record_operation(ufunc.__name__ if method == "__call__" else method, args, keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, keywords: Any) -> "_Tracer":
        return _record_operation(function.__name__, args, keywords)

    def __bool__(self) -> bool:
        raise TypeError(
            "`if`, `and`, `or`, `min` and `max` cannot test an argument; use np.where, np.minimum or np.maximum"
        )

    def __float__(self) -> float:
        raise TypeError("the `math` module cannot take an argument; use NumPy's function of the same name")

    def __array__(self, *args: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("an argument cannot be made into an array, as scipy.stats does; write the formula out")


def _record_operation(operation: str, args: Iterable[Any], keywords: Mapping[str, Any]) -> _Tracer:
    if operation not in _EMITTERS or keywords:
        raise TypeError(f"{operation} is not supported here; these are: {', '.join(sorted(_EMITTERS))}")
    tracers = list(map(_to_tracer, args))
    return _Tracer(
        _EMITTERS[operation](*(arg.code for arg in tracers)),
        operation in _DISCONTINUOUS_OPERATIONS or any(arg.is_discontinuous for arg in tracers),
    )


def _to_tracer(value: Any) -> _Tracer:
    return value if isinstance(value, _Tracer) else _Tracer(make_literal(float(value)))


def _make_registration_error(bugs_name: str, reason: object) -> BugsError:
    return make_error("bad-registration", f"cannot register {bugs_name}: {reason}")


def _trace_formula(bugs_name: str, formula: Callable[..., Any], arguments: list[str]) -> _Tracer:
    try:
        return _to_tracer(formula(*(_Tracer(make_name(argument)) for argument in arguments)))
    except (TypeError, AttributeError, ValueError) as exception:
        raise _make_registration_error(bugs_name, exception) from None


def _define_formula(python_name: str, arguments: list[str], result: str) -> None:
    set_definition(python_name, f"@cast_to_float64\ndef {python_name}({', '.join(arguments)}):\n    return {result}")


def _make_python_name(bugs_name: str) -> str:
    """Return a unique identifier for the definition of `bugs_name` in generated source."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9._]*", bugs_name):
        raise _make_registration_error(repr(bugs_name), "a name is a letter, then letters, digits, dots or underscores")
    if bugs_name not in _REGISTERED_NAMES and (
        registry.find_distribution(bugs_name) or registry.find_function(bugs_name)
    ):
        raise _make_registration_error(bugs_name, "it is a built-in name")
    return "user_" + bugs_name.replace("_", "__").replace(".", "_dot_")


def _make_argument_names(names: Iterable[str]) -> list[str]:
    """Return argument names that shadow neither a module nor a runtime function that traced code calls."""
    return [f"{argument}_" if argument in ("np", "pt") or is_defined(argument) else argument for argument in names]


def register_function(name: str, formula: Callable[..., Any]) -> None:
    """Register `formula`, a scalar function written with NumPy and `scipy.special`, as the BUGS function `name`.

    Registering a name again replaces it.
    """
    python_name, arg_names = _make_python_name(name), tuple(inspect.signature(formula).parameters)
    arguments = _make_argument_names(arg_names)
    result = _trace_formula(name, formula, arguments)
    _define_formula(python_name, arguments, result.code.text)
    entry = Function(
        name=name,
        arg_names=arg_names,
        signature=make_scalar_signature(len(arguments)),
        numpy_function=make_numpy_caller(python_name),
        emitter=make_call_emitter(python_name),
        is_discontinuous=result.is_discontinuous,
    )
    _REGISTERED_NAMES.add(name)
    registry.FUNCTIONS.replace_entry(entry)


def register_distribution(
    name: str,
    log_density: Callable[..., Any],
    *,
    params: Mapping[str, str] | None = None,
    support: tuple[float | str, float | str] = (-np.inf, np.inf),
    discrete: bool = False,
    cdf: Callable[..., Any] | None = None,
    draw: Callable[..., Any] | None = None,
) -> None:
    """Register a scalar distribution as `name`. Registering a name again replaces it.

    `log_density(x, *parameters)` and `cdf(x, *parameters)` are written with NumPy and `scipy.special`, and must be
    valid only within `support`, whose bounds are numbers or parameter names. `params` maps a parameter to its domain:
    "real" (the default), "positive", "non-negative", "probability" or "count".

    Truncation and censoring require `cdf`. Predictions require `cdf` or `draw(rng, *parameters)`, which takes arrays.
    """
    python_name, names = _make_python_name(name), list(inspect.signature(log_density).parameters)
    if not names:
        raise _make_registration_error(name, "log_density must take the value and then the parameters")
    domain_names = dict.fromkeys(names[1:], "real") | dict(params or {})
    for param in [*domain_names, *(bound for bound in support if isinstance(bound, str))]:
        if param not in names[1:]:
            raise _make_registration_error(name, f"log_density has no parameter called {param}")
        if domain_names[param] not in DOMAINS:
            raise _make_registration_error(name, f"the domain of {param} must be one of {', '.join(DOMAINS)}")
    x, *_ = arguments = _make_argument_names(names)
    python_names = dict(zip(names, arguments, strict=True))
    lower, upper = (
        python_names[bound] if isinstance(bound, str) else make_literal(float(bound)).text for bound in support
    )
    conditions = [
        f"({x} >= {lower})",
        f"({x} <= {upper})",
        *(DOMAINS[domain_name][1].format(python_names[p]) for p, domain_name in domain_names.items()),
    ]
    logp = _trace_formula(name, log_density, arguments).code
    cdf_code = cdf and _trace_formula(name, cdf, arguments).code
    formulas = Formulas(f"{python_name}_logp", tails=f"{python_name}_tails" if cdf_code else None)
    _define_formula(formulas.logp, arguments, f"mask_logp({' & '.join(conditions)}, {logp})")
    if formulas.tails:
        _define_formula(formulas.tails, arguments, f"from_cdf({x} < {lower}, {x} >= {upper}, {cdf_code})")
    entry = Distribution(
        name=name,
        params=tuple(Param(param, DOMAINS[domain_name][0]) for param, domain_name in domain_names.items()),
        formulas=formulas,
        support=Support(*(bound if isinstance(bound, str) else float(bound) for bound in support)),
        is_discrete=discrete,
        sampler=draw,
        is_drawable=bool(draw or cdf),
    )
    _REGISTERED_NAMES.add(name)
    registry.add_distribution(entry)
