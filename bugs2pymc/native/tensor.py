"""A NumPy-like interface to the IR: axes of length 1, implicit broadcasting, and linear algebra."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from bugs2pymc.native import algebra, ir, layout, movement, reductions
from bugs2pymc.native.ir import Node
from bugs2pymc.native.layout import Shape, squeeze_shape

MIN_BLAS_DIMENSION = 12  # heuristic: with a smaller dimension, fused generated loops are preferred to a BLAS call


@dataclass(frozen=True, slots=True)
class Tensor:
    node: Node
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.node.size

    def to_node_axes(self, axes: Sequence[int]) -> Shape:
        """Map tensor `axes` to axes of `node`, omitting those of length 1."""
        non_unit_axes = [axis for axis, length in enumerate(self.shape) if length != 1]
        return tuple(k for k, axis in enumerate(non_unit_axes) if axis in axes or axis - self.ndim in axes)

    def broadcast_to(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        if 0 in shape:
            return make_constant(np.zeros(shape))
        padded_shape = (1,) * (len(shape) - self.ndim) + self.shape
        lengths = [source_length for source_length, length in zip(padded_shape, shape, strict=True) if length != 1]
        axes = tuple(axis for axis, length in enumerate(lengths) if length != 1)
        return Tensor(movement.broadcast(self.node, squeeze_shape(shape), axes), shape)

    def apply_movement(self, function: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """Apply the NumPy `function`, which may only move elements, to this tensor."""
        addresses = np.asarray(function(layout.compute_addresses(self.node.shape).reshape(self.shape)))
        return Tensor(movement.gather_static(self.node, addresses.squeeze()), addresses.shape)

    def reshape(self, *shape: int) -> "Tensor":
        if squeeze_shape(shape) == self.node.shape:
            return Tensor(self.node, shape)
        return self.apply_movement(lambda addresses: addresses.reshape(shape))

    def __getitem__(self, index: Any) -> "Tensor":
        return self.apply_movement(lambda addresses: addresses[index])

    @property
    def flat(self) -> Node:
        return self.reshape(self.size).node

    @property
    def T(self) -> "Tensor":
        return self.apply_movement(lambda addresses: addresses.mT)

    def reduce(self, kind: str, axes: Sequence[int] | None = None, keepdims: bool = False) -> "Tensor":
        axes = range(self.ndim) if axes is None else [axis % self.ndim for axis in axes]
        shape = tuple(1 if k in axes else n for k, n in enumerate(self.shape) if keepdims or k not in axes)
        return Tensor(reductions.reduce(kind, self.node, self.to_node_axes(axes)), shape)

    def accumulate(self, kind: str, axis: int) -> "Tensor":
        if self.shape[axis] == 1 or not self.size:
            return self
        attr = (kind, *self.to_node_axes([axis]), False)
        return Tensor(ir.make_node("accumulate", (self.node,), self.node.shape, attr), self.shape)

    def __add__(self, other: "Tensor") -> "Tensor":
        return map_elementwise(Node.__add__, self, other)

    def __mul__(self, other: "Tensor") -> "Tensor":
        return map_elementwise(Node.__mul__, self, other)

    def __neg__(self) -> "Tensor":
        return Tensor(-self.node, self.shape)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        (row_count, inner_size), column_count = self.shape[-2:], other.shape[-1]
        if (
            min(row_count, inner_size, column_count) < MIN_BLAS_DIMENSION
            and max(self.node.dependence, other.node.dependence) > ir.DATA
        ):
            return (
                self.reshape(*self.shape, 1) * other.reshape(*other.shape[:-2], 1, inner_size, column_count)
            ).reduce("add", [-2])
        batch_shape = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        if not (self.size and other.size):
            return make_constant(np.zeros((*batch_shape, row_count, column_count)))
        factors = [x.broadcast_to(batch_shape + x.shape[-2:]) for x in (self, other)]
        return apply_routine(
            "matmul",
            factors,
            (*batch_shape, row_count, column_count),
            (math.prod(batch_shape), row_count, inner_size, column_count),
        )


def make_constant(value: Any) -> Tensor:
    array = np.asarray(value, dtype=float)
    return Tensor(ir.make_constant(array.squeeze()), array.shape)


def from_flat(node: Node, shape: Shape) -> Tensor:
    return Tensor(node, (node.size,)).reshape(*shape)


def map_elementwise(function: Callable[..., Node], *args: Tensor) -> Tensor:
    shapes = {arg.shape for arg in args}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    if 0 in shape:
        return make_constant(np.zeros(shape))
    nodes = [arg.broadcast_to(shape).node if arg.size > 1 else arg.node for arg in args]
    return Tensor(movement.broadcast_scalar(function(*nodes), squeeze_shape(shape)), shape)


def trace_movement(function: Callable[..., np.ndarray], *sources: Tensor) -> Tensor:
    """Apply the NumPy `function`, which may only move elements, to `sources`."""
    shape: Shape = ()

    def apply_to_addresses(*address_arrays: np.ndarray) -> np.ndarray:
        nonlocal shape
        result = function(*(array.reshape(source.shape) for array, source in zip(address_arrays, sources, strict=True)))
        shape = result.shape
        return result

    node = movement.trace_movement(apply_to_addresses, [source.node for source in sources])
    return Tensor(node, shape)


def apply_routine(op: str, args: Sequence[Tensor], shape: Shape, attr: Any) -> Tensor:
    """Build the operation `op`, whose arguments and result are stored in C order."""
    return from_flat(ir.make_node(op, tuple(arg.flat for arg in args), squeeze_shape((math.prod(shape),)), attr), shape)


def _apply_matrix_routine(op: str, matrices: Tensor, core_shape: Shape) -> Tensor:
    batch_shape = matrices.shape[:-2]
    return apply_routine(op, [matrices], batch_shape + core_shape, (math.prod(batch_shape), matrices.shape[-1]))


def cholesky(matrices: Tensor) -> Tensor:
    """Return the lower Cholesky factor, reading only the lower triangle. It is NaN unless positive definite."""
    return _apply_matrix_routine("cholesky", matrices, matrices.shape[-2:])


def invert_lower(matrices: Tensor) -> Tensor:
    return _apply_matrix_routine("invert_lower", matrices, matrices.shape[-2:])


def invert_from_cholesky(factors: Tensor) -> Tensor:
    """Return the inverse of `factors @ factors.T`. It has no derivative, and needs a dimension that goes to LAPACK."""
    return _apply_matrix_routine("invert_from_cholesky", factors, factors.shape[-2:])


def get_diagonal(matrices: Tensor) -> Tensor:
    return matrices.apply_movement(lambda addresses: addresses.diagonal(0, -2, -1))


def invert(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inverse, and the sign and logarithm of the determinant."""
    packed_result = _apply_matrix_routine("invert", matrices, (matrices.shape[-1] ** 2 + 2,))
    return unpack_inverse(packed_result)


def unpack_inverse(packed_result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n = math.isqrt(packed_result.shape[-1] - 2)
    return (
        packed_result[..., :-2].reshape(*packed_result.shape[:-1], n, n),
        packed_result[..., -2],
        packed_result[..., -1],
    )


def log_sum_exp(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    shift = map_elementwise(build_log_sum_exp_shift, x.reduce("max", axes, keepdims=True))
    total = map_elementwise(lambda x, shift: algebra.exp(x - shift), x, shift).reduce("add", axes)
    return map_elementwise(partial(algebra.apply_op, "log"), total) + shift.reshape(*total.shape)


def build_log_sum_exp_shift(maximum: Node) -> Node:
    """Return the shift to subtract before `exp`: `maximum`, or 0 if not finite. It cancels, so it is detached."""
    maximum = algebra.apply_op("detach", maximum)
    return algebra.where(abs(maximum) < math.inf, maximum, 0)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    return trace_movement(lambda *address_arrays: np.stack(address_arrays), *tensors)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return trace_movement(lambda *address_arrays: np.concatenate(address_arrays, axis), *tensors)


def split_loop_results(loop_node: Node, body: ir.LoopBody) -> list[Tensor]:
    """Split the value of `loop_node` into the results of `body`, each with shape `(iteration count, flat size)`."""
    rows = from_flat(loop_node, (body.iteration_count, body.row_size))
    return [rows[:, start:stop] for start, stop in pairwise(np.cumsum([0, *(x.size for x in body.results)]))]
