"""Subscripts for the elements that a statement reads or writes: slices where possible, otherwise gathers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bugs2pymc.codegen.axis_layout import (
    AxisLabels,
    build_subscript,
    collapse_constant_axes,
    find_varying_axes,
    insert_axes,
    merge_labels,
    transpose_axes,
)
from bugs2pymc.library.code import Code, Printable


@dataclass(frozen=True)
class Gather:
    """Code for zero-based indices along one axis, and the axis labels of that index array."""

    code: Code
    labels: AxisLabels


@dataclass(frozen=True)
class AxisIndex:
    """The index along one axis of an array.

    `table` holds the indices, with one axis per label, or None if they must not be treated as constants.
    `emit_gather` is called only if the index cannot be a slice.
    """

    table: np.ndarray | None
    emit_gather: Callable[[], Gather]
    # Returns the code for the stop of a slice, given its axis label and numeric stop.
    emit_stop: Callable[[int, int], Printable] = lambda label, stop: stop
    needs_explicit_stop: bool = False  # the axis may be longer at run time


@dataclass(frozen=True)
class Selection:
    subscripts: tuple[Printable, ...]
    labels: AxisLabels  # the axes of the result, in order

    def apply_to(self, source: Code) -> Code:
        """Return the selected elements of `source`, with their axes sorted by label."""
        return transpose_axes(build_subscript(source, self.subscripts), self.labels, tuple(sorted(self.labels)))


def to_range(table: np.ndarray) -> range | None:
    """Return `table` as a range if it increases by a constant step along exactly one axis, otherwise None."""
    if len(find_varying_axes(table)) != 1:
        return None
    values = table.ravel()
    step = int(values[1] - values[0])
    if step < 1 or (np.diff(values) != step).any():
        return None
    return range(int(values[0]), int(values[-1]) + 1, step)


def unravel_indices(flat_indices: np.ndarray, shape: tuple[int, ...], batch_rank: int) -> list[np.ndarray]:
    """Return an index table per axis of `shape`. Together they retain every core axis of `flat_indices`."""
    tables = [collapse_constant_axes(table, table.ndim) for table in np.unravel_index(flat_indices, shape)]
    varying_axes = merge_labels([find_varying_axes(table) for table in tables])
    collapsed_shape = [
        extent if axis >= batch_rank and axis not in varying_axes else 1
        for axis, extent in enumerate(flat_indices.shape)
    ]
    tables[0] = np.broadcast_to(tables[0], np.broadcast_shapes(tables[0].shape, collapsed_shape))
    return tables


def build_selection(indices: Sequence[AxisIndex], shape: tuple[int, ...]) -> Selection:
    subscripts: dict[int, Printable] = {}
    gathers: dict[int, Gather] = {}
    ranges: dict[int, tuple[int, range]] = {}
    for axis, index in enumerate(indices):
        if index.table is not None and index.table.size == 1:
            subscripts[axis] = int(index.table.item())
        elif index.table is not None and (index_range := to_range(index.table)):
            ranges[axis] = find_varying_axes(index.table)[0], index_range
        else:
            gathers[axis] = index.emit_gather()

    # Two indices that vary along the same label, as on a diagonal, cannot be slices.
    used_labels = [label for label, _ in ranges.values()] + list(
        merge_labels([gather.labels for gather in gathers.values()])
    )
    for axis in [axis for axis, (label, _) in ranges.items() if used_labels.count(label) > 1]:
        gathers[axis] = indices[axis].emit_gather()
        del ranges[axis]

    for axis, (label, index_range) in ranges.items():
        reaches_end = index_range.stop + index_range.step > shape[axis] and not indices[axis].needs_explicit_stop
        stop = None if reaches_end else indices[axis].emit_stop(label, index_range.stop)
        subscripts[axis] = slice(index_range.start or None, stop, index_range.step if index_range.step > 1 else None)
    gather_labels = merge_labels([gather.labels for gather in gathers.values()])
    for axis, gather in gathers.items():
        subscripts[axis] = insert_axes(gather.code, gather.labels, gather_labels)

    # NumPy keeps advanced-index axes in position if those indices (integers too) are adjacent, else puts them first.
    advanced_axes = [axis for axis in range(len(indices)) if axis not in ranges]
    insertion_index = (
        advanced_axes[0] if advanced_axes and advanced_axes[-1] - advanced_axes[0] == len(advanced_axes) - 1 else 0
    )
    slice_labels = tuple(label for label, _ in ranges.values())
    return Selection(
        tuple(subscripts[axis] for axis in range(len(indices))),
        slice_labels[:insertion_index] + gather_labels + slice_labels[insertion_index:],
    )
