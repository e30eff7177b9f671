"""IR expressions, specialized to the data. Each one is vectorized over the rows (loop iterations) of its statement.

A value has the axes `(rows, *shape)`. `rows` is 1 if the value is the same in every row, and `shape` is the shape of
one row's value: `()` for a scalar, `(k,)` for a vector.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from bugs2pymc.errors import Span
    from bugs2pymc.library import Distribution, Function


@dataclass(frozen=True, eq=False)
class LoopCounter:
    """A loop counter. It occurs only inside the `source_expr` of a constant."""

    name: str


@dataclass(frozen=True, eq=False)
class Const:
    """A constant. `source_expr` is the expression that was folded into it; None for a literal or a generated table."""

    value: np.ndarray
    source_expr: Expr | LoopCounter | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape[1:]


@dataclass(frozen=True, eq=False)
class Ref:
    """An array access with one 1-based index for each axis.

    An index is a scalar or a constant vector; vectors select their Cartesian product. A non-`Const` index is random.
    """

    name: str
    extents: tuple[int, ...]
    indices: tuple[Expr, ...]
    span: Span | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(index.shape[0] for index in self.indices if index.shape)

    @property
    def strides(self) -> list[int]:
        return [prod(self.extents[axis + 1 :]) for axis in range(len(self.extents))]

    @property
    def random_axes(self) -> list[int]:
        return [axis for axis, index in enumerate(self.indices) if not isinstance(index, Const)]

    @cached_property
    def flat_indices(self) -> np.ndarray:
        """Indices into the flat (C order) array, shaped `(rows, *shape)`, with every random index set to 1."""
        flat_indices = np.zeros((1,) * (1 + len(self.shape)), dtype=np.intp)
        result_axis = 0
        for index, stride in zip(self.indices, self.strides, strict=True):
            result_axis += bool(index.shape)
            if isinstance(index, Const):
                broadcast_shape = [len(index.value)] + [1] * len(self.shape)
                if index.shape:
                    broadcast_shape[result_axis] = index.shape[0]
                flat_indices = flat_indices + (index.value.astype(np.intp) - 1).reshape(broadcast_shape) * stride
        return flat_indices

    def get_candidate_indices(self) -> np.ndarray:
        """Return the flat indices that each row may access for any value of the random indices: `(rows, count)`."""
        flat_indices = self.flat_indices
        for axis in self.random_axes:
            flat_indices = flat_indices[..., None] + np.arange(self.extents[axis]) * self.strides[axis]
        return flat_indices.reshape(len(flat_indices), -1)


@dataclass(frozen=True, eq=False)
class FlatAccess:
    """An array access by 0-based flat (C order) indices, shaped `(rows, *shape)`. Mostly created by transforms."""

    name: str
    flat_indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.flat_indices.shape[1:]

    def get_candidate_indices(self) -> np.ndarray:
        return self.flat_indices.reshape(len(self.flat_indices), -1)


@dataclass(frozen=True, eq=False)
class Call:
    """A function call whose arguments match its signature.

    An elementwise call may have any `shape`; each argument is then a scalar or has that shape.
    """

    function: Function
    args: tuple[Expr, ...]
    shape: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Take:
    """The same gather in each row: `gather_indices`, in the result's shape, index the row's flat (C order) value."""

    arg: Expr
    gather_indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gather_indices.shape


@dataclass(frozen=True, eq=False)
class DistributionCall:
    """A distribution family with its arguments and inclusive bounds.

    The density is zero outside the bounds. Inside, it is divided by their probability mass if `is_normalized`
    (truncation), and unchanged otherwise (censoring, constraints).
    """

    family: Distribution
    args: tuple[Expr, ...]
    lower: Expr | None = None
    upper: Expr | None = None
    is_normalized: bool = True

    @property
    def is_bounded(self) -> bool:
        return self.lower is not None or self.upper is not None

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*self.args, *(bound for bound in (self.lower, self.upper) if bound is not None))

    def map_operands(self, transform: Callable[[Expr], Expr]) -> DistributionCall:
        lower, upper = (None if bound is None else transform(bound) for bound in (self.lower, self.upper))
        return replace(self, args=tuple(map(transform, self.args)), lower=lower, upper=upper)


@dataclass(frozen=True, eq=False)
class LogDensity:
    """The log density of `value`, with normalizing constants; -inf outside the support or for invalid parameters."""

    distribution: DistributionCall
    value: Expr
    shape: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class LogMass:
    """The log probability that the untruncated family assigns to the interval between the bounds of `distribution`."""

    distribution: DistributionCall
    shape: tuple[int, ...] = ()


type ArrayAccess = Ref | FlatAccess
type Expr = Const | Ref | FlatAccess | Call | Take | LogDensity | LogMass


def make_scalar(value: float) -> Const:
    return Const(np.array([value], dtype=float))


def get_children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Ref():
            return expr.indices
        case Call():
            return expr.args
        case Take():
            return (expr.arg,)
        case LogDensity():
            return (*expr.distribution.operands, expr.value)
        case LogMass():
            return expr.distribution.operands
    return ()


def map_children(expr: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    match expr:
        case Ref():
            return replace(expr, indices=tuple(map(transform, expr.indices)))
        case Call():
            return replace(expr, args=tuple(map(transform, expr.args)))
        case Take():
            return replace(expr, arg=transform(expr.arg))
        case LogDensity():
            return replace(expr, distribution=expr.distribution.map_operands(transform), value=transform(expr.value))
        case LogMass():
            return replace(expr, distribution=expr.distribution.map_operands(transform))
    return expr


def walk_expressions(*exprs: Expr) -> Iterator[Expr]:
    """Yield `exprs` and their subexpressions in preorder, without entering the `source_expr` of constants."""
    for expr in exprs:
        yield expr
        yield from walk_expressions(*get_children(expr))


def collect_accesses(*exprs: Expr) -> list[ArrayAccess]:
    return [expr for expr in walk_expressions(*exprs) if isinstance(expr, Ref | FlatAccess)]


def select_expr_rows(expr: Expr, row_indices: np.ndarray) -> Expr:
    """Return `expr` restricted to the rows at `row_indices`, which may repeat."""
    match expr:
        case Const(value, source_expr):
            if source_expr is not None and not isinstance(source_expr, LoopCounter):
                source_expr = select_expr_rows(source_expr, row_indices)
            return Const(value[row_indices] if len(value) > 1 else value, source_expr)
        case FlatAccess(name, flat_indices):
            return FlatAccess(name, flat_indices[row_indices]) if len(flat_indices) > 1 else expr
    return map_children(expr, lambda child: select_expr_rows(child, row_indices))
