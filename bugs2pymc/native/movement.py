"""Data movement nodes: broadcasts, strided views, gathers, concatenation, and the scatter (the adjoint of a gather).

Chains of movement nodes fuse into one, and a constant index becomes a broadcast or a view where possible.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bugs2pymc.native import ir, layout
from bugs2pymc.native.ir import CONSTANT, DATA, Node
from bugs2pymc.native.layout import Shape

type Addressing = Node | tuple[int, Shape]  # an array of addresses, or an offset and one stride per axis

# Heuristic: composing two gathers saves a pass, but reads from a source up to this many times as large.
MAX_COMPOSED_SOURCE_RATIO = 2


def broadcast(x: Node, shape: Shape, axes: Shape) -> Node:
    """Broadcast `x` to `shape`; the axes of `x` become `axes` of the result."""
    if x.shape == shape:
        return x
    if x.op == "broadcast":
        x, axes = x.args[0], tuple(axes[axis] for axis in x.attr)
    return ir.make_node("broadcast", (x,), shape, axes)


def broadcast_scalar(x: Node, shape: Shape) -> Node:
    """Broadcast the scalar `x` to `shape`. An array that already has `shape` is returned unchanged."""
    return broadcast(x, shape, ())


def get_addressing(movement_node: Node) -> Addressing:
    """Return the addresses that `movement_node` reads in its source."""
    if movement_node.op == "gather":
        return movement_node.args[1]
    if movement_node.op == "view":
        return movement_node.attr
    strides = dict(zip(movement_node.attr, layout.compute_strides(movement_node.args[0].shape), strict=True))
    return 0, tuple(strides.get(axis, 0) for axis in range(len(movement_node.shape)))


def replace_source(movement_node: Node, source: Node) -> Node:
    """Return `movement_node` applied to `source`, which has the shape of its original source."""
    if movement_node.op == "broadcast":
        return broadcast(source, movement_node.shape, movement_node.attr)
    return (
        gather(source, movement_node.args[1])
        if movement_node.op == "gather"
        else gather_static(source, _compute_source_addresses(movement_node))
    )


def is_static_movement(x: Node) -> bool:
    return x.op in ir.MOVEMENT_OPS and (x.op != "gather" or x.args[1].dependence == CONSTANT)


def _compute_source_addresses(movement_node: Node) -> np.ndarray:
    addressing = get_addressing(movement_node)
    return (
        ir.get_constant_value(addressing).astype(np.intp)
        if isinstance(addressing, Node)
        else layout.build_affine_addresses(movement_node.shape, *addressing)
    )


def gather(x: Node, index: Node) -> Node:
    """Return the elements of `x` at the addresses `index`."""
    if index.dependence == CONSTANT:
        return gather_static(x, ir.get_constant_value(index).astype(np.intp))
    if index.op == "broadcast":
        return broadcast(gather(x, index.args[0]), index.shape, index.attr)
    if not x.shape:
        return broadcast_scalar(x, index.shape)
    if x.op == "neg":
        return -gather(x.args[0], index)
    if (
        index.dependence == DATA
        and x.op in ir.MOVEMENT_OPS
        and x.dependence > DATA
        and x.args[0].size <= MAX_COMPOSED_SOURCE_RATIO * max(x.size, index.size)
    ):
        inner_index = ir.make_constant(_compute_source_addresses(x)) if is_static_movement(x) else x.args[1]
        if inner_index.dependence <= DATA:
            return gather(x.args[0], gather(inner_index, index))
    return ir.make_node("gather", (x, index), index.shape)


def gather_static(x: Node, addresses: np.ndarray) -> Node:
    """Return the elements of `x` at the constant `addresses`."""
    shape = addresses.shape
    if addresses.size == 0:
        return ir.make_constant(addresses)
    if x.shape == shape and np.array_equal(addresses, layout.compute_addresses(shape)):
        return x
    reduced_addresses, axes = ir.drop_constant_axes(addresses)
    if reduced_addresses.shape != shape:
        return broadcast(gather_static(x, reduced_addresses), shape, axes)
    if is_static_movement(x):
        return gather_static(x.args[0], np.asarray(layout.pack_array(_compute_source_addresses(x))[addresses]))
    if x.op == "gather" and x.args[1].dependence == DATA:
        return gather(x.args[0], gather_static(x.args[1], addresses))
    if x.op == "neg":
        return -gather_static(x.args[0], addresses)
    if x.op == "concat":
        starts = compute_segment_offsets(x.args)
        segment_indices = np.searchsorted(starts, addresses, side="right") - 1
        used_indices = np.flatnonzero(np.bincount(segment_indices.ravel()))
        if len(used_indices) < len(x.args):
            segments = [x.args[index] for index in used_indices]
            shifts = compute_segment_offsets(segments)[:-1] - starts[used_indices]
            return gather_static(
                concat(segments), np.asarray(addresses + shifts[np.searchsorted(used_indices, segment_indices)])
            )
    offset = int(addresses.flat[0])
    strides = tuple(int(addresses[tuple(unit_index)]) - offset for unit_index in np.eye(len(shape), dtype=int))
    if np.array_equal(addresses, layout.build_affine_addresses(shape, offset, strides)):
        return ir.make_node("view", (x,), shape, (offset, strides))
    return ir.make_node("gather", (x, ir.make_constant(addresses)), shape)


def compute_segment_offsets(segments: Sequence[Node]) -> np.ndarray:
    """Return the offset of each segment in their concatenation, followed by the total extent."""
    return np.cumsum([0, *(layout.compute_extent(segment.shape) for segment in segments)])


def concat(segments: Sequence[Node]) -> Node:
    """Concatenate the buffers of `segments`, including their internal padding."""
    if len(segments) == 1:
        return segments[0]
    result = ir.make_node("concat", tuple(segments), (int(compute_segment_offsets(segments)[-1]),))
    if result.dependence > DATA and result.size > sum(segment.size for segment in segments):
        result.is_finite = False  # the padding inside a segment has arbitrary values
    return result


def trace_movement(function: Callable[..., np.ndarray], sources: Sequence[Node]) -> Node:
    """Apply the NumPy `function`, which may only move elements, to `sources` by tracing it on their addresses."""
    starts: dict[Node, int] = {}
    end = 0
    address_arrays = []
    for source in sources:
        # Reading through earlier concatenations keeps a chain of them flat.
        if is_static_movement(source) and (source.op == "broadcast" or source.args[0].op == "concat"):
            source, addresses = source.args[0], _compute_source_addresses(source)
        else:
            addresses = layout.compute_addresses(source.shape)
        if source.size:
            segments = source.args if source.op == "concat" else (source,)
            for segment in segments:
                if segment not in starts:
                    starts[segment], end = end, end + layout.compute_extent(segment.shape)
            old_starts = compute_segment_offsets(segments)[:-1]
            shifts = np.array([starts[segment] for segment in segments]) - old_starts
            addresses = addresses + shifts[np.searchsorted(old_starts, addresses, side="right") - 1]
        address_arrays.append(np.asarray(addresses))
    result = np.asarray(function(*address_arrays)).squeeze()
    return gather_static(concat(list(starts)), result) if result.size else ir.make_constant(result)


def scatter(shape: Shape, updates: Sequence[tuple[Node, Addressing]]) -> Node:
    """Return zeros of `shape`, with the values of each update added at its addresses."""
    args = [
        arg
        for values, addressing in updates
        for arg in ((values, addressing) if isinstance(addressing, Node) else (values,))
    ]
    return ir.make_node(
        "scatter",
        tuple(args),
        shape,
        tuple(None if isinstance(addressing, Node) else addressing for _, addressing in updates),
    )


def restrict_broadcast(x: Node, axes: Shape) -> Node:
    """Restrict the broadcast (or scalar) `x` to `axes`, which must include every axis along which it varies."""
    if not x.shape:
        return x
    return broadcast(x.args[0], tuple(x.shape[axis] for axis in axes), tuple(map(axes.index, x.attr)))
