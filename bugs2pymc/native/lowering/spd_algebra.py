"""Algebra on symmetric positive definite matrices, which factorizes as few and as constant matrices as possible.

It works on lowered values, so it does not matter through which variables, loops or copies a model passes a matrix.
The inverse of an inverse cancels, a scalar factor leaves the matrix, and rows that share a matrix share its factor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from bugs2pymc.native import algebra, ir, movement, spd
from bugs2pymc.native.ir import Node
from bugs2pymc.native.tensor import MIN_BLAS_DIMENSION, Tensor, make_constant, map_elementwise

type Selector = Callable[[Tensor], Tensor]

MAX_SCALE_SEARCH_DEPTH = 8  # factors and copies around a matrix; a heuristic bound on the recursion depth


@dataclass(frozen=True)
class _ScaledMatrix:
    """`scale` times a packed matrix or its inverse. `scale` has the batch axes, followed by two of length 1."""

    scale: Tensor
    packed: Tensor
    is_inverted: bool = False

    def compute_log_determinant(self) -> Tensor:
        log_determinant = spd.compute_log_determinant(self.packed)
        n = spd.get_dimension(self.packed)
        scale_term = map_elementwise(lambda x: algebra.where(x > 0, n * algebra.log(x), math.nan), self.scale)
        return scale_term[..., 0, 0] + (-log_determinant if self.is_inverted else log_determinant)

    def scale_result(self, result: Tensor) -> Tensor:
        """Return `scale * result`, or NaN if this matrix is not positive definite."""
        log_determinant = self.compute_log_determinant()
        return map_elementwise(
            lambda check, x: algebra.where(algebra.equal(check, check), x, math.nan),
            log_determinant.reshape(*log_determinant.shape, 1, 1),
            self.scale * result,
        )

    def to_dense(self) -> Tensor:
        return self.scale_result(self.expand_unscaled())

    def expand_unscaled(self) -> Tensor:
        return spd.invert(self.packed) if self.is_inverted else spd.unpack_symmetric(self.packed)


class SpdAlgebra:
    """Remembers which nodes of one graph are inverses, or selections from a batch of matrices."""

    def __init__(self) -> None:
        self._inverses: dict[Node, _ScaledMatrix] = {}
        self._selections: dict[Node, tuple[Tensor, Selector]] = {}

    def record_selection(self, result: Tensor, source: Tensor, select: Selector) -> None:
        """Record that `result` is `select(source)`, where `select` indexes only the batch axes."""
        if result.node.serial > source.node.serial:  # two permutations that undo each other would form a cycle
            self._selections.setdefault(result.node, (source, select))

    def invert(self, matrices: Tensor) -> Tensor:
        """Return the inverse, reading only the lower triangle. It is NaN unless positive definite."""
        if selection := self._find_selection(matrices):
            source, select = selection
            inverses = self.invert(source)
            result = select(inverses).reshape(*_drop_repeats(matrices).shape)
            self.record_selection(result, inverses, select)
            return result.broadcast_to(matrices.shape)
        form = self._decompose(matrices)
        inverse = _ScaledMatrix(map_elementwise(lambda x: 1 / x, form.scale), form.packed, not form.is_inverted)
        result = inverse.to_dense()
        self._inverses[result.node] = inverse
        return result.broadcast_to(matrices.shape)

    def compute_log_determinant(self, matrices: Tensor) -> Tensor:
        if selection := self._find_selection(matrices):
            source, select = selection
            values = self.compute_log_determinant(source)
            values = select(values.reshape(*values.shape, 1, 1)).reshape(*_drop_repeats(matrices).shape[:-2])
        else:
            values = self._decompose(matrices).compute_log_determinant()
        return values.broadcast_to(matrices.shape[:-2])

    def multiply(self, matrices: Tensor, columns: Tensor) -> Tensor | None:
        """Return `matrices @ columns` if `matrices` is a multiple of an inverse, and otherwise None."""
        n, column_count = columns.shape[-2:]
        if not (matrices.shape[-2] == n > column_count and (form := self._find_inverse(matrices))):
            return None
        result_shape = (matrices[..., :1, :1] * columns).shape
        columns = columns.broadcast_to(result_shape)
        # The rows that share one large matrix become its columns, for one BLAS call.
        is_shared = form.packed.size == form.packed.shape[-1] and n >= MIN_BLAS_DIMENSION
        if is_shared:
            form = replace(form, packed=form.packed.reshape(form.packed.size))
            columns = columns.T.reshape(columns.size // n, n).T
        if form.is_inverted and columns.size // (n * columns.shape[-1]) == form.packed.size // form.packed.shape[-1]:
            packed = form.packed.reshape(*columns.shape[:-2], form.packed.shape[-1])
            product = spd.solve(packed, columns)
        else:
            product = form.expand_unscaled() @ columns
        return form.scale_result(product.T.reshape(*result_shape[:-2], column_count, n).T if is_shared else product)

    def _find_selection(self, matrices: Tensor) -> tuple[Tensor, Selector] | None:
        """Return the batch that `matrices` selects from, if working on all of it costs no more."""
        matrices = _drop_repeats(matrices)
        source, select = self._selections.get(matrices.node, (None, None))
        if source is None or select is None or source.shape[-2:] != matrices.shape[-2:]:
            return None
        return (source, select) if source.size <= matrices.size or self._find_inverse(source) else None

    def _find_inverse(self, matrices: Tensor, depth: int = MAX_SCALE_SEARCH_DEPTH) -> _ScaledMatrix | None:
        matrices = _drop_repeats(matrices)
        if matrices.node.shape[-2:] != matrices.shape[-2:]:
            return None
        if form := self._inverses.get(matrices.node) or self._inverses.get(matrices.T.node):
            return _align_batch_axes(form, matrices)
        if depth and (factors := _split_scale(matrices)) and (form := self._find_inverse(factors[1], depth - 1)):
            return replace(form, scale=factors[0] * form.scale)
        return None

    def _decompose(self, matrices: Tensor) -> _ScaledMatrix:
        if form := self._find_inverse(matrices):
            return form
        matrices = remainder = _drop_repeats(matrices)
        scale = make_constant([[1]])
        for _ in range(MAX_SCALE_SEARCH_DEPTH):
            if not (factors := _split_scale(remainder)):
                break
            scale, remainder = scale * factors[0], _drop_repeats(factors[1])
        if remainder.size == matrices.size and remainder.node.dependence >= min(matrices.node.dependence, ir.DATA + 1):
            return _ScaledMatrix(make_constant([[1]]), spd.pack_lower_triangle(matrices))
        # Both factors may be negative.
        sign = map_elementwise(lambda x: algebra.where(x < 0, -1, 1), remainder[..., :1, :1])
        return _ScaledMatrix(scale * sign, spd.pack_lower_triangle(remainder * sign))


def _drop_repeats(matrices: Tensor) -> Tensor:
    """Return `matrices` with length 1 along each batch axis on which they are broadcast."""
    if matrices.node.op != "broadcast":
        return matrices
    is_repeated = (
        not set(matrices.to_node_axes([axis])) & set(matrices.node.attr) for axis in range(matrices.ndim - 2)
    )
    return matrices[tuple(slice(1) if flag else slice(None) for flag in is_repeated)]


def _align_batch_axes(form: _ScaledMatrix, matrices: Tensor) -> _ScaledMatrix:
    """Return `form` with the axes of length 1 that `matrices`, its dense value, has gained or lost."""
    batch_shape = (form.scale[..., 0] * form.packed[..., :1]).shape[:-1]
    axes = [axis for axis, length in enumerate(batch_shape) if length != 1]

    def align_tensor(x: Tensor, core_ndim: int) -> Tensor:
        padded_shape = (1,) * (len(batch_shape) + core_ndim - x.ndim) + x.shape
        lengths = (padded_shape[axis] for axis in axes)
        return x.reshape(*(1 if n == 1 else next(lengths) for n in matrices.shape[:-2]), *x.shape[-core_ndim:])

    return _ScaledMatrix(align_tensor(form.scale, 2), align_tensor(form.packed, 1), form.is_inverted)


def _split_scale(matrices: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return a factor that is constant within each matrix, shaped like a 1 x 1 matrix, and the other factor."""
    node = matrices.node
    is_moved = node.op in ir.MOVEMENT_OPS
    product = node.args[0] if is_moved else node
    if product.op not in ("mul", "div") or product.dependence <= ir.DATA:
        return None
    a, b = product.args
    for factor, cofactor in ((b, a), (a, b)) if product.op == "mul" else ((b, a),):
        is_per_matrix = factor.op == "broadcast" and not set(factor.attr) & set(matrices.to_node_axes([-2, -1]))
        if cofactor.shape and (not factor.shape or (is_per_matrix and not is_moved)):
            scale = Tensor(factor, matrices.shape)[..., :1, :1] if factor.shape else Tensor(factor, (1, 1))
            remainder = Tensor(movement.replace_source(node, cofactor) if is_moved else cofactor, matrices.shape)
            return scale if product.op == "mul" else map_elementwise(lambda x: 1 / x, scale), remainder
    return None
