"""Lowering rules for data movement and shape operations."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.gradient import DisconnectedGrad, ZeroGrad
from pytensor.graph.basic import Apply
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from bugs2pymc.native import algebra, ir, layout, movement, tensor
from bugs2pymc.native.ir import Node
from bugs2pymc.native.lowering.translator import Translator, UnsupportedOpError, register_rule
from bugs2pymc.native.tensor import Tensor, map_elementwise

type Index = Any  # a slice, an array of constants or a tensor


@register_rule(basic.ScalarFromTensor, basic.TensorFromScalar, SpecifyShape, TypeCastingOp, DeepCopyOp)
def _lower_identity(op: Any, translator: Translator, node: Apply, x: Tensor, *ignored_args: Any) -> Tensor:
    return x


@register_rule(ZeroGrad, DisconnectedGrad)
def _lower_stop_gradient(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    return Tensor(algebra.apply_op("detach", x.node), x.shape)


@register_rule(Shape, Shape_i)
def _lower_shape(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    return tensor.make_constant(x.shape[op.i] if isinstance(op, Shape_i) else x.shape)


@register_rule(Reshape)
def _lower_reshape(op: Any, translator: Translator, node: Apply, x: Tensor, lengths: Tensor) -> Tensor:
    return x.reshape(*translator.evaluate_integers(lengths))


@register_rule(JoinDims, SplitDims)
def _lower_join_split_dims(op: Any, translator: Translator, node: Apply, *args: Tensor) -> Tensor:
    return args[0].reshape(*translator.infer_shapes(node, args, [0])[0])


@register_rule(DimShuffle)
def _lower_dimshuffle(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    lengths = tuple(1 if axis == "x" else x.shape[axis] for axis in op.new_order)
    order = [axis for axis in op.new_order if axis != "x" and x.shape[axis] != 1]
    if order == sorted(order):
        return Tensor(x.node, lengths)
    return x.apply_movement(lambda addresses: addresses.transpose(*op.shuffle, *op.drop).reshape(lengths))


@register_rule(basic.Alloc)
def _lower_alloc(op: Any, translator: Translator, node: Apply, x: Tensor, *lengths: Tensor) -> Tensor:
    return x.broadcast_to(tuple(map(translator.evaluate_integers, lengths)))


@register_rule(basic.AllocEmpty)
def _lower_alloc_empty(op: Any, translator: Translator, node: Apply, *lengths: Tensor) -> Tensor:
    return tensor.make_constant(0).broadcast_to(tuple(map(translator.evaluate_integers, lengths)))


@register_rule(basic.MakeVector)
def _lower_make_vector(op: Any, translator: Translator, node: Apply, *items: Tensor) -> Tensor:
    if all(item.node.scalar_value is not None for item in items):
        return tensor.make_constant([item.node.scalar_value for item in items])
    return Tensor(movement.concat([item.node for item in items]), (len(items),))


@register_rule(basic.Join)
def _lower_join(op: Any, translator: Translator, node: Apply, *tensors: Tensor) -> Tensor:
    return tensor.concatenate(tensors, op.axis)


@register_rule(basic.Split)
def _lower_split(op: Any, translator: Translator, node: Apply, x: Tensor, lengths: Tensor) -> list[Tensor]:
    boundaries = np.cumsum([0, *translator.evaluate_integers(lengths)])
    return [x[(slice(None),) * op.axis + (slice(start, stop),)] for start, stop in pairwise(boundaries)]


@register_rule(basic.ExtractDiag)
def _lower_extract_diag(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    return x.apply_movement(lambda addresses: addresses.diagonal(op.offset, op.axis1, op.axis2))


@register_rule(extra_ops.Repeat)
def _lower_repeat(op: Any, translator: Translator, node: Apply, x: Tensor, counts: Tensor) -> Tensor:
    return x.apply_movement(lambda addresses: addresses.repeat(translator.evaluate_integers(counts), op.axis))


def _parse_indices(op: Any, translator: Translator, node: Apply, args: Sequence[Tensor]) -> list[Index]:
    """Return one entry per axis. Only integer arrays that depend on the data or the position remain tensors."""
    variables = node.inputs[len(node.inputs) - len(args) :]
    mask_ids = {id(arg) for arg, variable in zip(args, variables, strict=True) if variable.type.dtype == "bool"}
    entries: list[Index] = []
    for entry in subtensor.unflatten_index_variables(args, op.idx_list):
        if isinstance(entry, slice):
            entries.append(
                slice(
                    *(bound and translator.evaluate_integers(bound) for bound in (entry.start, entry.stop, entry.step))
                )
            )
        elif id(entry) in mask_ids:
            entries += np.nonzero(translator.evaluate_static(entry))
        else:
            entries.append(
                translator.evaluate_static(entry).astype(np.intp) if entry.node.dependence == ir.CONSTANT else entry
            )
    return entries


def _check_index_bounds(translator: Translator, index: Node, length: int) -> tuple[Node, Node]:
    """Return a safe index and the mask of where `index` is in bounds. Any out-of-bounds element makes the density 0."""
    if translator.is_data(index):
        # Only data indices wrap: a computed index is a BUGS index minus 1, and BUGS has no index 0.
        index = algebra.where(index < 0, index + length, index)
    is_valid = (index >= 0) & (index <= length - 1)
    translator.checks.append(is_valid)
    return algebra.where(is_valid, index, 0), is_valid


def _build_addresses(translator: Translator, x: Tensor, entries: Sequence[Index]) -> tuple[Tensor, Tensor]:
    """Return the address in `x` of each element of `x[entries]`, and whether its computed indices are in bounds."""
    source_addresses = layout.compute_addresses(x.node.shape).reshape(x.shape)
    result = tensor.make_constant(
        source_addresses[tuple(np.zeros(e.shape, np.intp) if isinstance(e, Tensor) else e for e in entries)]
    )
    advanced_axes = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
    # NumPy keeps the axes of advanced indices at their original index if they are adjacent, and otherwise first.
    first_advanced_axis = (
        advanced_axes[0] if advanced_axes and advanced_axes[-1] - advanced_axes[0] == len(advanced_axes) - 1 else 0
    )
    trailing_axis_count = x.ndim - len(advanced_axes) - first_advanced_axis
    in_bounds_mask = tensor.make_constant(1)
    for axis, entry in enumerate(entries):
        if isinstance(entry, Tensor):
            index, is_valid = _check_index_bounds(translator, entry.node, x.shape[axis])
            stride = sum(layout.compute_strides(x.node.shape)[k] for k in x.to_node_axes([axis]))
            result += Tensor(index * stride, entry.shape + (1,) * trailing_axis_count)
            if not translator.is_data(index):
                in_bounds_mask = map_elementwise(
                    Node.__and__, in_bounds_mask, Tensor(is_valid, entry.shape + (1,) * trailing_axis_count)
                )
    return result, in_bounds_mask


def take_along_last_axis(rows: Tensor, indices: Tensor) -> Tensor:
    """Return the elements of each of `rows` at `indices`, which must be in bounds."""
    source_addresses = layout.compute_addresses(rows.node.shape).reshape(rows.shape)
    stride = source_addresses.flat[min(1, source_addresses.size - 1)]
    index = tensor.make_constant(source_addresses[..., :1]) + indices * tensor.make_constant(
        stride if rows.shape[-1] > 1 else 0
    )
    return Tensor(movement.gather(rows.node, index.node), index.shape)


@register_rule(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _lower_subtensor(op: Any, translator: Translator, node: Apply, x: Tensor, *args: Tensor) -> Tensor:
    entries = _parse_indices(op, translator, node, args)
    result = _select_elements(translator, entries, x)
    if x.ndim > 2 and all(
        isinstance(entry, slice) and entry.indices(n) == (0, n, 1)
        for entry, n in zip(entries[x.ndim - 2 :], x.shape[-2:], strict=False)
    ):
        translator.spd_algebra.record_selection(result, x, partial(_select_elements, translator, entries[: x.ndim - 2]))
    return result


def _select_elements(translator: Translator, entries: Sequence[Index], x: Tensor) -> Tensor:
    if not any(isinstance(entry, Tensor) for entry in entries):
        return x[tuple(entries)]
    index, in_bounds_mask = _build_addresses(translator, x, entries)
    elements = Tensor(movement.gather(x.node, index.node), index.shape)
    return map_elementwise(algebra.where, in_bounds_mask, elements, tensor.make_constant(np.nan))


@register_rule(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _lower_inc_subtensor(op: Any, translator: Translator, node: Apply, x: Tensor, y: Tensor, *args: Tensor) -> Tensor:
    entries = _parse_indices(op, translator, node, args)
    if op.set_instead_of_inc and not any(isinstance(entry, Tensor) for entry in entries):

        def overwrite_elements(old_values: np.ndarray, new_values: np.ndarray) -> np.ndarray:
            old_values = old_values.copy()
            old_values[tuple(entries)] = new_values
            return old_values

        return tensor.trace_movement(overwrite_elements, x, y)
    if getattr(op, "ignore_duplicates", False) and not op.set_instead_of_inc:
        raise UnsupportedOpError
    index, _ = _build_addresses(translator, x, entries)
    if not index.size:
        return x

    def scatter_values(values: Tensor) -> Tensor:
        return Tensor(movement.scatter(x.node.shape, [(values.broadcast_to(index.shape).node, index.node)]), x.shape)

    if not op.set_instead_of_inc:
        return x + scatter_values(y)
    # The result of several writes to one element is unspecified; here they are averaged.
    return map_elementwise(
        lambda old_values, new_values, write_count: algebra.where(write_count, new_values / write_count, old_values),
        x,
        scatter_values(y),
        scatter_values(tensor.make_constant(1)),
    )
