"""A value-numbered scalar IR, built in batches, with constant folding and common subexpression elimination.

A node is an integer that identifies one scalar: a constant, an array element of the graph, or an operation's result.
Operations take arrays of nodes and apply elementwise, so each row of a statement is simplified independently.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from bugs2pymc.ir.editing import find_distinct_rows
from bugs2pymc.ir.expressions import Const, Expr
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Graph
from bugs2pymc.ir.interpreter import build_call, evaluate_expr
from bugs2pymc.transforms.marginalization.discrete.tables import enumerate_segments
from bugs2pymc.transforms.simplification.deduplication import ValueNumbering

# Predefined nodes. UNDEFINED is an element that no statement defines.
LOG_ZERO, ZERO, ONE, UNDEFINED = range(4)
# Batch indices of the nodes that belong to no batch.
CONSTANT, ERROR = -1, -2

MAX_PADDING_ENTRIES = 256  # heuristic: this many padded entries cost less than one more statement
SUM_TREE_ARITY = 12  # heuristic that trades the depth of a tree of partial sums against the sharing between sums
MAX_PADDING_RATIO = 8  # padded entries per node; heuristic memory limit for deduplicating groups

type OperationBuilder = Callable[..., Expr]


@dataclass(frozen=True, eq=False)
class InputBatch:
    """The elements of the array `name`, numbered consecutively from the node `start`."""

    start: int
    name: str


@dataclass(frozen=True, eq=False)
class OperationBatch:
    """`builder(*args)` for each row, numbered from the node `start`. `args` are nodes of shape `(rows | 1, ...)`."""

    start: int
    row_count: int
    shape: tuple[int, ...]
    builder: OperationBuilder
    args: tuple[np.ndarray, ...]
    label: str

    def select_args(self, row_indices: np.ndarray) -> list[np.ndarray]:
        return [select_broadcast_rows(arg, row_indices) for arg in self.args]


def select_broadcast_rows(array: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return `array[row_indices]`, or `array` itself if its single row is broadcast."""
    return array[row_indices] if len(array) > 1 else array


def group_by_width(widths: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Yield groups of indices into `widths`, each with a width to which its members can be padded cheaply."""
    remaining_indices = np.arange(len(widths))
    while len(remaining_indices):
        width = int(widths[remaining_indices].max())
        in_group = 3 * widths[remaining_indices] >= 2 * width
        if (width - widths[remaining_indices[~in_group]]).sum() <= MAX_PADDING_ENTRIES + widths[
            remaining_indices
        ].sum() // 8:
            in_group[:] = True
        yield remaining_indices[in_group], width
        remaining_indices = remaining_indices[~in_group]


def pad_segments(nodes: np.ndarray, offsets: np.ndarray, widths: np.ndarray, width: int, fill_value: int) -> np.ndarray:
    """Return segments of `nodes` as matrix rows, padded to `width` with `fill_value`."""
    columns = np.arange(width)
    return np.where(columns < widths[:, None], nodes.take(offsets[:, None] + columns, mode="clip"), fill_value)


class ScalarIR:
    def __init__(self, graph: Graph, duplicates: ValueNumbering) -> None:
        self.graph = graph
        self.batches: list[InputBatch | OperationBatch] = []
        self.node_count = 4
        self.constant_values = np.array([-np.inf, 0, 1, np.nan])  # NaN for non-constant nodes
        self.batch_indices = np.array([CONSTANT, CONSTANT, CONSTANT, ERROR], np.int32)
        self.errors: dict[int, Exception] = {}
        self.label = ""  # base name of the arrays for the operations being added
        self._duplicates = duplicates
        self._input_nodes: dict[str, np.ndarray] = {}
        self._sorted_constants, self._constant_nodes = self.constant_values[:3].copy(), np.arange(3)

    def _allocate_nodes(self, node_count: int, batch_index: int) -> np.ndarray:
        start, self.node_count = self.node_count, self.node_count + node_count
        if self.node_count > len(self.constant_values):
            self.constant_values, self.batch_indices = (
                np.resize(self.constant_values, 2 * self.node_count),
                np.resize(self.batch_indices, 2 * self.node_count),
            )
        self.constant_values[start : self.node_count] = np.nan
        self.batch_indices[start : self.node_count] = batch_index
        return np.arange(start, self.node_count)

    def intern_constants(self, value: np.ndarray) -> np.ndarray:
        unique_values, inverse_indices = np.unique(value, return_inverse=True)
        insertion_indices = np.searchsorted(self._sorted_constants, unique_values)
        is_new = self._sorted_constants.take(insertion_indices, mode="clip") != unique_values
        nodes = self._constant_nodes.take(insertion_indices, mode="clip")
        nodes[is_new] = self._allocate_nodes(int(is_new.sum()), CONSTANT)
        self.constant_values[nodes[is_new]] = unique_values[is_new]
        self._sorted_constants = np.insert(self._sorted_constants, insertion_indices[is_new], unique_values[is_new])
        self._constant_nodes = np.insert(self._constant_nodes, insertion_indices[is_new], nodes[is_new])
        return nodes[inverse_indices].reshape(np.shape(value))

    def is_constant(self, nodes: np.ndarray) -> np.ndarray:
        return self.batch_indices[nodes] == CONSTANT

    def add_error(self, exception: Exception) -> int:
        """Return a poison node: it propagates to all results, and raises `exception` unless its state is infeasible."""
        node = int(self._allocate_nodes(1, ERROR)[0])
        self.errors[node] = exception
        return node

    def raise_if_error(self, nodes: np.ndarray) -> None:
        if self.errors and (error_nodes := nodes[self.batch_indices[nodes] == ERROR]).size:
            raise self.errors[int(error_nodes[0])]

    def get_input_nodes(self, name: str) -> np.ndarray:
        """Return the node of each flat index of the array `name`."""
        if name not in self._input_nodes:
            known_values = self.graph.arrays[name].known_values.ravel()
            self.batches.append(InputBatch(self.node_count, name))
            nodes = self._allocate_nodes(len(known_values), len(self.batches) - 1)
            if name in self._duplicates.representatives:
                nodes = nodes[self._duplicates.representatives[name]]
            nodes[
                self.graph.definitions[name].statement_index == UNDEFINED_INDEX
                if name in self.graph.definitions
                else ...
            ] = UNDEFINED
            nodes[~np.isnan(known_values)] = self.intern_constants(known_values[~np.isnan(known_values)])
            self._input_nodes[name] = nodes
        return self._input_nodes[name]

    def add_operation(
        self, builder: OperationBuilder, args: Sequence[np.ndarray], shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Return the nodes of `builder(*args)`, with shape `(rows, *shape)`."""
        if not all(len(arg) for arg in args):
            return np.zeros((0, *shape), np.intp)
        first_indices, inverse_indices = find_distinct_rows(args, max(map(len, args)))
        args = [select_broadcast_rows(arg, first_indices) for arg in args]
        is_constant, error_nodes = np.ones(len(first_indices), bool), np.zeros(len(first_indices), np.intp)
        for arg in args:
            flat_arg = arg.reshape(len(arg), -1)
            is_constant &= self.is_constant(flat_arg).all(axis=1)
            if self.errors:
                error_nodes = np.maximum(
                    error_nodes, np.where(self.batch_indices[flat_arg] == ERROR, flat_arg, 0).max(axis=1)
                )
        nodes = np.repeat(error_nodes, prod(shape)).reshape(-1, *shape)
        if is_constant.any():
            folded_values = evaluate_expr(
                builder(*(Const(self.constant_values[select_broadcast_rows(arg, is_constant)]) for arg in args))
            )
            nodes[is_constant] = self.intern_constants(folded_values[0])
        row_indices = np.flatnonzero(~is_constant & (error_nodes == 0))
        if len(row_indices):
            selected_args = tuple(select_broadcast_rows(arg, row_indices) for arg in args)
            self.batches.append(
                OperationBatch(self.node_count, len(row_indices), shape, builder, selected_args, self.label)
            )
            nodes[row_indices] = self._allocate_nodes(len(row_indices) * prod(shape), len(self.batches) - 1).reshape(
                -1, *shape
            )
        return nodes[inverse_indices]

    def add_elementwise(self, name: str, builder: OperationBuilder, args: Sequence[np.ndarray]) -> np.ndarray:
        """Apply the function `name` to scalar nodes, with no operation where an algebraic identity applies."""
        args = np.broadcast_arrays(*args)
        nodes = np.full(len(args[0]), -1)
        for is_match, result in self._match_identities(name, args):
            nodes = np.where(is_match, result, nodes)
        is_pending = nodes < 0
        nodes[is_pending] = self.add_operation(builder, [arg[is_pending] for arg in args])
        return nodes

    def _match_identities(self, name: str, args: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray | int]]:
        match name, args:
            case "*", (a, b):
                return [(a == ONE, b), (b == ONE, a), ((a == ZERO) | (b == ZERO), ZERO)]
            case "+", (a, b):
                return [(a == ZERO, b), (b == ZERO, a)]
            case "-", (a, b):
                return [(b == ZERO, a)]
            case "/", (a, b):
                return [(b == ONE, a)]
            case "^" | "pow", (a, b):
                return [(b == ONE, a), (b == ZERO, ONE)]
            case "ifelse", (condition, true_value, false_value):
                return [(~np.isnan(self.constant_values[condition]), true_value), (condition == ZERO, false_value)]
        return []

    def sum_groups(self, group_indices: np.ndarray, nodes: np.ndarray, group_count: int) -> np.ndarray:
        """Return the sum of the log density `nodes` in each of `group_count` groups."""
        is_constant = self.is_constant(nodes)
        constants = np.bincount(group_indices[is_constant], self.constant_values[nodes[is_constant]], group_count)
        is_feasible = constants > -np.inf
        is_retained = ~is_constant & is_feasible[group_indices]
        group_indices, nodes = self._share_partial_sums(group_indices[is_retained], nodes[is_retained], group_count)
        group_indices = np.concatenate([group_indices, np.arange(group_count)])
        nodes = np.concatenate([nodes, self.intern_constants(np.where(is_feasible, constants, -np.inf))])
        return self.reduce_groups("sum", group_indices, nodes, group_count, ZERO)

    def _share_partial_sums(
        self, group_indices: np.ndarray, nodes: np.ndarray, group_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convert long sums that differ in few terms, as for a change point, to trees with shared subtrees."""
        while (is_long := (widths := np.bincount(group_indices, minlength=group_count)) > 2 * SUM_TREE_ARITY).any():
            in_long_group = is_long[group_indices]
            terms = nodes[in_long_group][np.argsort(group_indices[in_long_group], kind="stable")]
            widths = widths[is_long]
            parent_groups, branch = enumerate_segments(-(-widths // SUM_TREE_ARITY))
            offsets = (np.cumsum(widths) - widths)[parent_groups] + branch * SUM_TREE_ARITY
            branches = pad_segments(
                terms, offsets, widths[parent_groups] - branch * SUM_TREE_ARITY, SUM_TREE_ARITY, ZERO
            )
            if 2 * len(find_distinct_rows([branches], len(branches))[0]) > len(branches):
                break
            group_indices = np.concatenate([group_indices[~in_long_group], np.flatnonzero(is_long)[parent_groups]])
            nodes = np.concatenate([nodes[~in_long_group], self.add_operation(partial(build_call, "sum"), [branches])])
        return group_indices, nodes

    def reduce_groups(
        self, name: str, group_indices: np.ndarray, nodes: np.ndarray, group_count: int, identity: int
    ) -> np.ndarray:
        """Reduce each group with the symmetric function `name`. Skip `identity` nodes; a single node is unchanged."""
        is_retained = nodes != identity
        # After sorting, groups with the same members have equal rows.
        group_indices, nodes = np.divmod(
            np.sort(group_indices[is_retained] * self.node_count + nodes[is_retained]), self.node_count
        )
        widths = np.bincount(group_indices, minlength=group_count)
        offsets = np.cumsum(widths) - widths
        result = np.full(group_count, identity)
        result[widths == 1] = nodes[offsets[widths == 1]]
        multi_node_groups = np.flatnonzero(widths > 1)
        inverse_indices = np.arange(len(multi_node_groups))
        first_indices = inverse_indices
        if 0 < len(multi_node_groups) * widths.max(initial=0) <= MAX_PADDING_RATIO * len(nodes):
            # Only distinct rows count towards the cost of padding.
            matrix = pad_segments(
                nodes, offsets[multi_node_groups], widths[multi_node_groups], int(widths.max()), identity
            )
            first_indices, inverse_indices = find_distinct_rows([matrix], len(matrix))
        distinct_groups = multi_node_groups[first_indices]
        for member_indices, width in group_by_width(widths[distinct_groups]):
            row_indices = distinct_groups[member_indices]
            matrix = pad_segments(nodes, offsets[row_indices], widths[row_indices], width, identity)
            result[row_indices] = self.add_operation(partial(build_call, name), [matrix])
        result[multi_node_groups] = result[distinct_groups[inverse_indices]]
        return result
