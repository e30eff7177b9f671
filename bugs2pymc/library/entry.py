"""The base class of library entries, and the entry of a function."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bugs2pymc.library.code import Code
from bugs2pymc.library.formulas import call_without_warnings
from bugs2pymc.syntax.tree import Dialect

type Integrality = Literal["always", "if_args", "never"]


def make_scalar_signature(arity: int) -> str:
    return ",".join(["()"] * arity) + "->()"


def _parse_core_dims(signature_side: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(re.findall(r"\w+", group)) for group in re.findall(r"\(([^)]*)\)", signature_side))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Entry:
    name: str
    signature: str  # the core axes of the arguments and the result, as for a NumPy gufunc
    description: str = ""  # for the reference page and for messages
    aliases: tuple[str, ...] = ()
    dialect: Dialect | None = None  # set only where the same text means something else in the other dialect
    is_internal: bool = False  # created by the analysis or a transform; not available to models

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @cached_property
    def arg_dims(self) -> tuple[tuple[str, ...], ...]:
        return _parse_core_dims(self.signature.partition("->")[0])

    @cached_property
    def out_dims(self) -> tuple[str, ...]:
        return _parse_core_dims(self.signature.partition("->")[2])[0]

    @property
    def arity(self) -> int:
        return len(self.arg_dims)

    @cached_property
    def is_elementwise(self) -> bool:
        return not (self.out_dims or any(self.arg_dims))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Function(Entry):
    """A function. Its arguments have any leading batch axes, then the core axes of `signature`."""

    numpy_function: Callable[..., Any]
    emitter: Callable[..., Code]
    arg_names: tuple[str, ...] = ()
    is_discontinuous: bool = False  # piecewise constant or discontinuous
    integrality: Integrality = "never"  # when the result is an integer; "if_args" means whenever all arguments are
    is_variadic: bool = False  # any number of arguments, each like the first
    is_smooth_after_first_arg: bool = False  # a discontinuous function that is differentiable in its other arguments
    value_range: tuple[float, float] = (-np.inf, np.inf)  # inclusive bounds on the result, for any arguments
    is_sign_preserving: bool = False  # the result is non-negative whenever all arguments are
    source_distribution: str | None = None  # the distribution of which this is a density, cdf or quantile

    def evaluate_numpy(self, *args: Any) -> np.ndarray:
        return np.asarray(call_without_warnings(self.numpy_function, *args), dtype=float)
