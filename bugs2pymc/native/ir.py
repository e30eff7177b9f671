"""The array IR of the native compiler.

Every value is an array of doubles with a fixed shape and no axis of length 1; booleans are 0 and 1. Nodes are
hash-consed, so equal expressions are one node. The arguments of an elementwise node are scalars or have the node's
shape. `evaluate.py` defines the operations.
"""

import hashlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bugs2pymc.native import evaluate, ranges
from bugs2pymc.native.layout import Shape, squeeze_shape

# Values of `Node.dependence`, in increasing order. The last two describe the node as a function of the position.
CONSTANT, DATA, PIECEWISE_CONSTANT, DIFFERENTIABLE = range(4)

BOOLEAN_OPS = frozenset({"lt", "le", "eq", "and", "or", "not"})
ZERO_GRADIENT_OPS = BOOLEAN_OPS | {"floor", "trunc", "rint", "detach", "argsort"}
MOVEMENT_OPS = frozenset({"broadcast", "view", "gather"})
# Heuristic: nested rewrite rules recurse in Python, so this trades simplification for stack depth.
MAX_RULE_DEPTH = 40

type Operand = Node | float

_serial_counter = itertools.count()


def _make_operator(op: str, swap: bool = False) -> Callable[["Node", Operand], "Node"]:
    return (lambda a, b: Node.apply_op(op, b, a)) if swap else (lambda a, b: Node.apply_op(op, a, b))


class Node:
    __slots__ = (
        "args",
        "attr",
        "dependence",
        "high",
        "is_finite",
        "low",
        "op",
        "scalar_value",
        "serial",
        "shape",
        "size",
    )
    apply_op: ClassVar[Callable[..., "Node"]]  # set by `algebra`, which imports this module

    def __init__(self, op: str, args: tuple["Node", ...], shape: Shape, attr: Any, dependence: int) -> None:
        self.op, self.args, self.shape, self.attr, self.dependence = op, args, shape, attr, dependence
        self.size = math.prod(shape)
        self.serial = next(_serial_counter)  # arguments are created first, so this is a topological order
        self.scalar_value: float | None = None  # the value of a scalar constant
        self.low, self.high, self.is_finite = ranges.UNKNOWN_RANGE

    __add__, __radd__ = _make_operator("add"), _make_operator("add", swap=True)
    __sub__, __rsub__ = _make_operator("sub"), _make_operator("sub", swap=True)
    __mul__, __rmul__ = _make_operator("mul"), _make_operator("mul", swap=True)
    __truediv__, __rtruediv__ = _make_operator("div"), _make_operator("div", swap=True)
    __lt__, __gt__ = _make_operator("lt"), _make_operator("lt", swap=True)
    __le__, __ge__ = _make_operator("le"), _make_operator("le", swap=True)
    __and__, __or__ = _make_operator("and"), _make_operator("or")

    def __neg__(self) -> "Node":
        return Node.apply_op("neg", self)

    def __invert__(self) -> "Node":
        return Node.apply_op("not", self)

    def __abs__(self) -> "Node":
        return Node.apply_op("abs", self)

    def __repr__(self) -> str:
        detail = "" if self.attr is None or (self.op == "const" and self.shape) else f" {self.attr}"
        return f"%{self.serial} = {self.op}{list(self.shape)}{detail}" + "".join(f" %{a.serial}" for a in self.args)


@dataclass(frozen=True)
class LoopBody:
    """The `attr` of a `loop` node, whose value has one row of results per iteration.

    The loop's arguments match `inputs`: sequences (one row per iteration), initial states, then loop invariants.
    The first `state_count` results of an iteration are the states of the next.
    """

    iteration_count: int
    is_reversed: bool
    sequence_count: int
    state_count: int
    inputs: tuple[Node, ...]
    results: tuple[Node, ...]

    @property
    def row_size(self) -> int:
        return sum(result.size for result in self.results)

    @property
    def shape(self) -> Shape:
        return squeeze_shape((self.iteration_count * self.row_size,))

    def to_serialized(self) -> Any:
        """Return the loop attribute in the form that `evaluate` takes."""
        graph = serialize_graph(self.results)
        input_ranges = [(x.attr, x.size) for x in self.inputs]
        return (
            self.iteration_count,
            self.sequence_count,
            self.state_count,
            input_ranges,
            graph.instructions,
            graph.result_indices,
            graph.constants.tolist(),
        )


_interned_nodes: dict[Any, Node] = {}
_rule_depth = 0
_lock = threading.Lock()


@contextmanager
def open_graph() -> Iterator[None]:
    """Open the scope in which nodes are created and interned."""
    with _lock, np.errstate(all="ignore"):
        try:
            yield
        finally:
            _interned_nodes.clear()


def memoize_simplification(key: Any, build_node: Callable[[bool], Node]) -> Node:
    """Return the memoized result of `build_node(with_rules)`; `with_rules` is false at `MAX_RULE_DEPTH`."""
    global _rule_depth
    if key not in _interned_nodes:
        _rule_depth += 1
        try:
            _interned_nodes[key] = build_node(_rule_depth < MAX_RULE_DEPTH)
        finally:
            _rule_depth -= 1
    return _interned_nodes[key]


def make_node(op: str, args: tuple[Node, ...], shape: Shape, attr: Any = None) -> Node:
    """Return the interned node without rewriting it, or fold it if all `args` are constant."""
    key = (op, args, shape, attr)
    if node := _interned_nodes.get(key):
        return node
    dependence = max(arg.dependence for arg in args)
    if dependence == CONSTANT and op not in ("broadcast", "loop"):
        node = make_constant(evaluate.evaluate_op(op, [get_constant_value(arg) for arg in args], shape, attr))
    else:
        dependence = max(dependence, DATA) if op == "loop" else dependence
        if dependence == DIFFERENTIABLE and (
            op in ZERO_GRADIENT_OPS
            or all(arg.dependence < DIFFERENTIABLE for arg in _get_differentiable_args(op, args))
        ):
            dependence = PIECEWISE_CONSTANT
        node = Node(op, args, shape, attr, dependence)
        arg_ranges = [(arg.low, arg.high, arg.is_finite) for arg in args]
        node.low, node.high, node.is_finite = (
            ranges.BOOLEAN_RANGE if op in BOOLEAN_OPS else ranges.infer_range(op, arg_ranges, attr)
        )
    _interned_nodes[key] = node
    return node


def clone_node(node: Node, args: tuple[Node, ...]) -> Node:
    """Return a copy of `node` on `args`, which must have the same values as `node.args`."""
    result = Node(node.op, args, node.shape, node.attr, node.dependence)
    result.low, result.high, result.is_finite = node.low, node.high, node.is_finite
    return result


def _get_differentiable_args(op: str, args: tuple[Node, ...]) -> tuple[Node, ...]:
    return args[1:] if op == "where" else args


def make_leaf(op: str, shape: Shape, attr: Any, dependence: int, is_finite: bool = True) -> Node:
    """Return a leaf. `attr` is the name of a `data` leaf, or the offset of an `input` leaf in the position."""
    key = (op, shape, attr, dependence, is_finite)
    if key not in _interned_nodes:
        _interned_nodes[key] = Node(op, (), shape, attr, dependence)
        _interned_nodes[key].is_finite = is_finite
    return _interned_nodes[key]


def make_scalar(value: float) -> Node:
    value = float(value)
    key = value if value == value else "nan"
    if key not in _interned_nodes:
        node = Node("const", (), (), np.array(value), CONSTANT)
        node.scalar_value = value
        if value == value:
            node.low, node.high, node.is_finite = value, value, math.isfinite(value)
        _interned_nodes[key] = node
    return _interned_nodes[key]


def drop_constant_axes(array: np.ndarray) -> tuple[np.ndarray, Shape]:
    """Return `array` without the axes along which it is constant, and the indices of the remaining axes."""
    varying_axes: list[int] = []
    for axis in range(array.ndim):
        index_prefix = (slice(None),) * len(varying_axes)
        first_slice = array[(*index_prefix, slice(1))]
        if (array[(*index_prefix, slice(-1, None))] == first_slice).all() and (array == first_slice).all():
            array = first_slice.squeeze(len(varying_axes))
        else:
            varying_axes.append(axis)
    return array, tuple(varying_axes)


def make_constant(array: np.ndarray) -> Node:
    if array.size == 0:
        return make_leaf("const", array.shape, 0, CONSTANT)
    reduced_array, axes = drop_constant_axes(array)
    if reduced_array.ndim < array.ndim:
        return make_node("broadcast", (make_constant(reduced_array),), array.shape, axes)
    if not array.ndim:
        return make_scalar(array.item())
    array = np.ascontiguousarray(array, dtype=float)
    key = (array.shape, hashlib.sha256(array.data).digest())
    if key not in _interned_nodes:
        node = Node("const", (), array.shape, array, CONSTANT)
        if not np.isnan(array).any():
            node.low, node.high, node.is_finite = float(array.min()), float(array.max()), bool(np.isfinite(array).all())
        _interned_nodes[key] = node
    return _interned_nodes[key]


def get_constant_value(node: Node) -> np.ndarray:
    """Return the value of a node whose dependence is `CONSTANT`."""
    if node.op == "broadcast":
        return evaluate.evaluate_op(node.op, [node.args[0].attr], node.shape, node.attr)
    return node.attr if node.size else np.zeros(node.shape)


def find_ancestors(roots: Iterable[Node], should_traverse: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """Return `roots` and their ancestors in topological order, expanding only nodes that satisfy `should_traverse`."""
    visited_nodes = set(roots)
    worklist = list(visited_nodes)
    while worklist:
        node = worklist.pop()
        if should_traverse(node):
            for arg in node.args:
                if arg not in visited_nodes:
                    visited_nodes.add(arg)
                    worklist.append(arg)
    return sorted(visited_nodes, key=lambda node: node.serial)


def serialize_graph(results: Sequence[Node]) -> evaluate.SerializedGraph:
    node_indices = {node: index for index, node in enumerate(find_ancestors(results))}
    instructions, constants, constant_offset = [], [np.zeros(0)], 0
    for node in node_indices:
        attr = node.attr
        if node.op == "const":
            constants.append(get_constant_value(node).ravel())
            attr, constant_offset = constant_offset, constant_offset + node.size
        elif node.op == "loop":
            body: LoopBody = attr
            attr = body.to_serialized()
        instructions.append((node.op, [node_indices[arg] for arg in node.args], node.shape, attr))
    return evaluate.SerializedGraph(instructions, [node_indices[node] for node in results], np.concatenate(constants))
