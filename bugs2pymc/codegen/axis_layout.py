"""Map the iteration space of a statement to the leading (batch) axes of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import prod

import numpy as np

from bugs2pymc.ir.graph import IterationSpace, Potential, Statement
from bugs2pymc.library.code import Code, Printable, make_literal, make_name

# Axes are labelled by integers: first the batch axes of the layout, then the core axes of one row.
type AxisLabels = tuple[int, ...]

FULL_SLICE = slice(None)


class ValueKind(Enum):
    NUMBER = "a Python number"
    ARRAY = "a NumPy array"
    TENSOR = "a PyTensor variable"


@dataclass(frozen=True)
class CodeValue:
    """Code for an array with the batch `axes` along which it varies, followed by core axes of `shape`."""

    code: Code
    axes: AxisLabels = ()
    shape: tuple[int, ...] = ()
    kind: ValueKind = ValueKind.TENSOR
    is_integer: bool = False


@dataclass(frozen=True, eq=False)
class AxisLayout:
    """The batch axes of a statement: one per loop, in the order of the target's indices, or one for ragged loops."""

    iteration_space: IterationSpace
    grid_shape: tuple[int, ...] = ()  # in loop order, without loops of one iteration
    axis_order: tuple[int, ...] = ()
    grid_counters: tuple[str, ...] | None = ()  # the counter of each axis of `grid_shape`; None if ragged

    @staticmethod
    def create_flat(iteration_space: IterationSpace) -> "AxisLayout":
        return AxisLayout(iteration_space, (iteration_space.row_count,), (0,), None)

    @staticmethod
    def from_statement(statement: Statement) -> "AxisLayout":
        iteration_space = statement.iterations
        if iteration_space.row_count == 1:
            return AxisLayout(iteration_space)
        if iteration_space.grid_shape is None:
            return AxisLayout.create_flat(iteration_space)
        loop_extents = {
            name: extent
            for name, extent in zip(iteration_space.counters, iteration_space.grid_shape, strict=True)
            if extent > 1
        }
        grid_shape = tuple(loop_extents.values())
        axis_order = tuple(range(len(grid_shape)))
        if not isinstance(statement, Potential):
            first_indices = statement.target.get_candidate_indices()[:, 0]
            strides = [abs(first_indices[prod(grid_shape[axis + 1 :])] - first_indices[0]) for axis in axis_order]
            axis_order = tuple(sorted(axis_order, key=lambda axis: -strides[axis]))
        return AxisLayout(iteration_space, grid_shape, axis_order, tuple(loop_extents))

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.grid_shape[axis] for axis in self.axis_order)

    @property
    def axes(self) -> AxisLabels:
        return tuple(range(len(self.grid_shape)))

    @property
    def counters(self) -> tuple[str, ...]:
        """The loop counter of each batch axis; empty if the iteration space is ragged."""
        return tuple(self.grid_counters[axis] for axis in self.axis_order) if self.grid_counters else ()

    def reshape_rows(self, values: np.ndarray) -> np.ndarray:
        """Reshape `values` from `(row_count | 1, *shape)` to the batch axes followed by `shape`."""
        if len(values) == 1:
            return values.reshape((1,) * len(self.grid_shape) + values.shape[1:])
        table = values.reshape(self.grid_shape + values.shape[1:])
        return table.transpose(*self.axis_order, *range(len(self.grid_shape), table.ndim))


SCALAR_LAYOUT = AxisLayout(IterationSpace())


def collapse_constant_axes(table: np.ndarray, axis_count: int) -> np.ndarray:
    """Reduce to length 1 each of the first `axis_count` axes along which `table` is constant."""
    for axis in range(axis_count):
        first_slice = table[(slice(None),) * axis + (slice(1),)]
        if table.shape[axis] > 1 and (table == first_slice).all():
            table = first_slice
    return table


def find_varying_axes(table: np.ndarray) -> AxisLabels:
    return tuple(axis for axis, extent in enumerate(table.shape) if extent > 1)


def merge_labels(label_groups: Sequence[AxisLabels]) -> AxisLabels:
    return tuple(sorted(set().union(*label_groups)))


def build_subscript(code: Code, indices: Sequence[Printable], *, keep_subscript: bool = False) -> Code:
    """Return `code[indices]` without trailing full slices. `keep_subscript` retains at least one index."""
    indices = list(indices)
    while len(indices) > keep_subscript and indices[-1] == FULL_SLICE:
        indices.pop()
    return code[tuple(indices)] if indices else code


def transpose_axes(code: Code, source_labels: AxisLabels, target_labels: AxisLabels) -> Code:
    permutation = [source_labels.index(label) for label in target_labels]
    if source_labels == target_labels:
        return code
    return (
        code.get_attribute("T")
        if permutation == sorted(permutation, reverse=True)
        else code.call_method("transpose", make_literal(tuple(permutation)))
    )


def insert_axes(
    code: Code, source_labels: AxisLabels, target_labels: AxisLabels, *, include_leading: bool = False
) -> Code:
    """Insert an axis for each label missing from `source_labels`. Leading axes broadcast unless `include_leading`."""
    indices = [FULL_SLICE if label in source_labels else None for label in target_labels]
    while indices and indices[0] is None and not include_leading:
        indices.pop(0)
    return build_subscript(code, indices)


def align_axes(value: CodeValue, axes: AxisLabels, rank: int | None = None) -> Code:
    """Return the code of `value`, broadcastable against the batch `axes` followed by `rank` core axes."""
    core_labels = tuple(range(-len(value.shape) if rank is None else -rank, 0))
    return insert_axes(value.code, value.axes + (core_labels if value.shape else ()), axes + core_labels)


def cast_to_float(value: CodeValue) -> CodeValue:
    if not value.is_integer or value.kind is ValueKind.NUMBER:
        return value
    return replace(value, code=value.code.call_method("astype", make_name("float")), is_integer=False)
