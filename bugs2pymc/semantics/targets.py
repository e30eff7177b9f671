"""The left sides of relations: the elements that each defines, from which array shapes are inferred."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from bugs2pymc import limits
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.ir.expressions import Const, Expr, Ref, select_expr_rows
from bugs2pymc.ir.graph import Array, IterationSpace
from bugs2pymc.semantics.resolver import Resolver, make_full_axis_index, make_size_limit_error
from bugs2pymc.semantics.symbol_table import (
    RaggedRangeError,
    SymbolTable,
    collect_used_names,
    describe_shape,
    format_number,
    locate_first_error,
    require_integer_constant,
)
from bugs2pymc.syntax import tree


@dataclass(frozen=True, eq=False)
class RelationFragment:
    """Rows of a relation that have the same shape, with the indices of their left side."""

    relation: tree.Relation
    iterations: IterationSpace
    indices: tuple[Expr, ...] = ()

    def select_rows(self, row_indices: np.ndarray) -> "RelationFragment":
        return RelationFragment(
            self.relation,
            self.iterations.select_rows(row_indices),
            tuple(select_expr_rows(index, row_indices) for index in self.indices),
        )

    def build_target(self, array: Array) -> Ref:
        return Ref(array.name, array.shape, self.indices if array.shape else (), self.relation.target.span)


def map_uniform_fragments[T](fragment: RelationFragment, function: Callable[[RelationFragment], T]) -> list[T]:
    """Apply `function` to `fragment`, or to each group of rows with equal lengths if it has a ragged range."""
    try:
        return [function(fragment)]
    except RaggedRangeError as ragged_error:
        row_groups = (np.flatnonzero(ragged_error.lengths == length) for length in np.unique(ragged_error.lengths))
        return [
            result
            for row_indices in row_groups
            for result in map_uniform_fragments(fragment.select_rows(row_indices), function)
        ]


def resolve_target_indices(
    fragment: RelationFragment, symbols: SymbolTable, infer_shape: Callable[[RelationFragment], tuple[int, ...]]
) -> RelationFragment:
    """Return `fragment` with its indices. An empty index takes the array's extent if allocated, else the value's."""
    target = fragment.relation.target
    resolver = Resolver(symbols, fragment.iterations)
    array = symbols.arrays.get(target.name)
    if array is not None:
        index_nodes = resolver.get_index_nodes(target, array)
        extents = list(array.shape or (1,))
    elif None in target.indices or not target.indices:
        shape = infer_shape(fragment)
        index_nodes = target.indices or (None,) * len(shape)
        vector_axes = [axis for axis, node in enumerate(index_nodes) if node is None or isinstance(node, tree.Range)]
        sizes = dict(zip(vector_axes, shape, strict=False))
        extents = [sizes.get(axis, 1) for axis in range(len(index_nodes))]
    else:
        index_nodes, extents = target.indices, [0] * len(target.indices)
    indices: list[Expr] = []
    for node, extent in zip(index_nodes, extents, strict=False):
        if node is None:
            indices.append(make_full_axis_index(extent))
            continue
        index = resolver.resolve_index(node)
        values = require_integer_constant(index, node.span, "an index on the left", fragment.iterations, symbols)
        invalid_mask = (values < 1) | (values > (extent if array else np.inf))
        if invalid_mask.any():
            raise _make_out_of_range_error(fragment, node, values, invalid_mask, array, symbols)
        indices.append(index)
    return replace(fragment, indices=tuple(indices))


def _make_out_of_range_error(
    fragment: RelationFragment,
    node: tree.Expr,
    values: np.ndarray,
    invalid_mask: np.ndarray,
    array: Array | None,
    symbols: SymbolTable,
) -> BugsError:
    error_index, iteration_text = locate_first_error(invalid_mask, fragment.iterations)
    target = fragment.relation.target
    label = f"{node.span.text} is {format_number(values[error_index])}" + iteration_text * (
        node.span.text not in fragment.iterations.counters
    )
    if array is None or values[error_index] < 1:
        return make_error("index-out-of-range", f"an index of {target.name} is below 1", target.span, label=label)
    return make_error(
        "index-out-of-range",
        f"{target.name} is defined at an index that is out of range: it is {describe_shape(array.shape)}",
        target.span,
        label=label,
        note=symbols.describe_shape_origin(target.name) if target.name in symbols.data_names else "",
        help="check the loop's bounds, or pad the data with NA for values to be predicted",
    )


def allocate_array(name: str, fragments: list[RelationFragment]) -> Array:
    """Return the smallest array that holds the targets of `fragments`, filled with NaN."""
    max_rank_fragment = max(fragments, key=lambda fragment: len(fragment.indices))
    shape = np.ones(len(max_rank_fragment.indices))
    for fragment in fragments:
        if len(fragment.indices) != len(shape):
            raise make_error(
                "index-count",
                f"{name} is defined with different numbers of indices",
                fragment.relation.target.span,
                note=(
                    f"line {max_rank_fragment.relation.span.line} defines {max_rank_fragment.relation.target.span.text}"
                ),
            )
        shape = np.maximum(shape, [index.value.max() for index in fragment.indices if isinstance(index, Const)])
        if prod(shape.tolist()) > limits.MAX_ARRAY_ELEMENTS:
            raise make_size_limit_error(name, fragment.relation.target.span)
    return Array(name, np.full(tuple(shape.astype(int)), np.nan))


def check_defined_once(
    array: Array, fragments: list[RelationFragment], data_mask: np.ndarray | None, symbols: SymbolTable
) -> None:
    """Raise `BugsError` if an element has two `<-` definitions, two `~` definitions, or both `<-` and data."""
    for relation_type in (tree.Assignment, tree.Stochastic):
        defining_fragment = np.full(array.size, -1, np.int32)
        for fragment_index, fragment in enumerate(fragments):
            if not isinstance(fragment.relation, relation_type):
                continue
            flat_indices = fragment.build_target(array).get_candidate_indices()
            flat_indices = np.broadcast_to(flat_indices, (fragment.iterations.row_count, flat_indices.shape[1]))
            if (defined_mask := defining_fragment[flat_indices] >= 0).any():
                flat_index = flat_indices[defined_mask][0]
                raise _make_redefinition_error(
                    array.format_element(flat_index), fragment, fragments[defining_fragment[flat_index]]
                )
            defining_fragment[flat_indices] = fragment_index
            if flat_indices.size > 1 and np.count_nonzero(defining_fragment == fragment_index) < flat_indices.size:
                raise _make_redefinition_error(
                    array.format_element(int(np.argmax(np.bincount(flat_indices.ravel()) > 1))), fragment, fragment
                )
            if relation_type is tree.Assignment and data_mask is not None and data_mask[flat_indices].any():
                element = array.format_element(flat_indices[data_mask[flat_indices]][0])
                raise make_error(
                    "data-for-computed-node",
                    f"{element} is computed with <-, but the data also give it a value",
                    fragment.relation.target.span,
                    help=f"remove {array.name} from the data, or set to NA the elements that the model computes",
                )


def _make_redefinition_error(element: str, fragment: RelationFragment, first_fragment: RelationFragment) -> BugsError:
    target = fragment.relation.target
    if first_fragment.relation is not fragment.relation:
        note, help_text = (
            f"line {first_fragment.relation.span.line} defines it first",
            "keep one of the two definitions",
        )
    else:
        unused_counters = [name for name in fragment.iterations.counters if name not in set(collect_used_names(target))]
        note = (
            f"the loop over {unused_counters[-1]} defines it again in each iteration"
            if unused_counters
            else "the indices repeat"
        )
        help_text = (
            f"give {target.name} the index {unused_counters[-1]}, or move the statement out of the loop"
            if unused_counters
            else ""
        )
    return make_error("defined-twice", f"{element} is defined more than once", target.span, note=note, help=help_text)
