"""Code generation for one fused loop nest."""

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

from bugs2pymc.native import evaluate, gathers, jit, layout, movement, vecmath
from bugs2pymc.native.ir import DATA, Node
from bugs2pymc.native.layout import Shape
from bugs2pymc.native.llvm import Function, Number, Value, Variable, call_subroutine
from bugs2pymc.native.memory import GATHER_TABLE, VALUE_TABLE
from bugs2pymc.native.schedule import is_load

# Heuristic: smaller loops call `exp` and `log` as subroutines, which trades run time for compile time.
MIN_INLINE_ELEMENT_COUNT = 128
# A bound this close to 0 may underflow to it: the value is a margin above the smallest normal double (2.2e-308).
UNDERFLOW_THRESHOLD = 1e-300


def _maximum(a: Value, b: Value) -> Value:
    return ((a < b) | b.compare_not_equal(b)).select(b, a)


def _minimum(a: Value, b: Value) -> Value:
    return ((a > b) | b.compare_not_equal(b)).select(b, a)


ARITHMETIC_OPS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "times": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "max": _maximum,
    "min": _minimum,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.compare_equal,
    "copy": lambda x: x,
}
LOGICAL_OPS: dict[str, Callable[..., Value]] = {"and": operator.and_, "or": operator.or_, "not": operator.invert}
INTRINSICS = frozenset({"sqrt", "floor", "trunc", "rint"})


def _is_table(index: Node) -> bool:
    return index.dependence <= DATA and index.op != "broadcast"


class BufferResolver(Protocol):
    function: Function

    def get_pointer(self, node: Node, kind: str = VALUE_TABLE) -> Value: ...


class LoopNest:
    """A loop nest over `shape`, with the vector axis innermost."""

    def __init__(
        self, resolver: BufferResolver, shape: Shape, is_vectorized: bool, should_inline: bool = False
    ) -> None:
        self.resolver, self.function, self.shape = resolver, resolver.function, shape
        self.axis = layout.get_vector_axis(shape) if shape else 0
        self.length = shape[self.axis] if shape else 1
        self.lanes = (
            jit.get_lane_count() * (2 if self.length >= layout.MIN_UNROLLED_AXIS_LENGTH else 1) if is_vectorized else 1
        )
        self.should_inline = should_inline and layout.compute_extent(shape) >= MIN_INLINE_ELEMENT_COUNT
        self.counters: dict[int, Value] = {}
        self.values: dict[Node, Value] = {}
        self._offsets: dict[Shape, Number] = {}
        self._mask: Value | None = None

    @contextmanager
    def emit_outer_loops(self) -> Iterator[None]:
        with ExitStack() as stack:
            for axis, length in enumerate(self.shape):
                if axis != self.axis:
                    self.counters[axis] = stack.enter_context(self.function.emit_for(0, length))
            yield

    @contextmanager
    def emit_inner_loop(self) -> Iterator[None]:
        with self.function.emit_for(0, self.length, self.lanes) as self.counters[self.axis]:
            yield
        self._offsets.clear()

    def compute_offset(self, strides: Shape) -> Number:
        """Return the offset of the current element in an array with `strides`."""
        if strides not in self._offsets:
            terms = [
                self.counters[k] if stride == 1 else self.counters[k] * stride
                for k, stride in enumerate(strides)
                if stride
            ]
            self._offsets[strides] = sum(terms[1:], terms[0]) if terms else 0
        return self._offsets[strides]

    def get_element_pointer(self, node: Node, kind: str = VALUE_TABLE) -> Value:
        """Return a pointer to the current element of `node`, which has the loop's shape."""
        offset = self.compute_offset(layout.compute_strides(node.shape))
        return self.resolver.get_pointer(node, kind).offset_pointer(offset, "double" if kind == VALUE_TABLE else "i32")

    def mask_padding(self, value: Value, padding: float) -> Value:
        """Return `value` with the lanes past the end of the vector axis set to `padding`."""
        if self.length % self.lanes == 0:
            return value
        if self._mask is None:
            remaining_count = (self.length - self.counters[self.axis]).cast("trunc", "i32")
            self._mask = self.function.make_index_vector(range(self.lanes)) < remaining_count.splat(self.lanes)
        return self._mask.select(value, padding)

    def get_value(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self._emit_load(node)
        return self.values[node]

    def get_double(self, node: Node) -> Value:
        value = self.get_value(node)
        return value.select(1, 0) if value.kind == "i1" else value

    def get_boolean(self, node: Node) -> Value:
        value = self.get_value(node)
        return value if value.kind == "i1" else value.compare_not_equal(0)

    def _emit_load(self, node: Node) -> Value:
        if node.scalar_value is not None:
            return self.function.make_constant(node.scalar_value, lanes=self.lanes)
        if node.op == "broadcast" and not node.attr:
            return self.get_value(node.args[0])
        if is_load(node):
            addressing = movement.get_addressing(node)
            assert not isinstance(addressing, Node)
            start, strides = addressing
            pointer = self.resolver.get_pointer(node.args[0]) + start + self.compute_offset(strides)
            is_contiguous = bool(strides and strides[self.axis])
        else:
            pointer, is_contiguous = self.get_element_pointer(node), bool(node.shape)
        return pointer.load(lanes=self.lanes) if is_contiguous else pointer.load().splat(self.lanes)

    def emit_address(self, index: Node, extent: int) -> Value:
        """Return `index` as i32 addresses that are safe to access in every lane."""
        if _is_table(index):
            return self.get_element_pointer(index, GATHER_TABLE).load("i32", self.lanes)
        value = self.get_double(index)
        return ((value >= 0) & (value < extent)).select(value, 0).cast("fptosi", "i32")

    def _emit_gather(self, node: Node) -> Value:
        source, lanes = self.resolver.get_pointer(node.args[0]), range(self.lanes)
        if node.op == "view":
            start, strides = node.attr
            source += start + self.compute_offset(strides)
            index = self.mask_padding(self.function.make_index_vector([lane * strides[self.axis] for lane in lanes]), 0)
        elif _is_table(node.args[1]):
            table = self.get_element_pointer(node.args[1], GATHER_TABLE)
            return gathers.gather(source, [table.offset_pointer(lane, "i32").load("i32") for lane in lanes])
        else:
            index = self.emit_address(node.args[1], layout.compute_extent(node.args[0].shape))
        return gathers.gather(source, [index.extract_lanes(lane, 1) for lane in lanes])

    def emit_node(self, node: Node) -> Value:
        op, args = node.op, node.args
        if op in LOGICAL_OPS:
            return LOGICAL_OPS[op](*map(self.get_boolean, args))
        if op == "where":
            return self.get_boolean(args[0]).select(self.get_double(args[1]), self.get_double(args[2]))
        if op in ("view", "gather"):
            return self._emit_gather(node)
        values = [self.get_double(arg) for arg in args]
        if op == "mul":
            return self._emit_product(node, *values)
        if op in ARITHMETIC_OPS:
            return ARITHMETIC_OPS[op](*values)
        if op in INTRINSICS:
            return values[0].call_intrinsic(op)
        if op == "call":
            return vecmath.emit_external_call(node.attr, *values)
        function = vecmath.VECTOR_FUNCTIONS[op]
        if op == "log1p" and args[0].low >= 0 and args[0].high <= 1:
            function = vecmath.log1p_of_fraction
        elif op == "log_near_one" and node.attr == "normal":
            function = vecmath.log_of_normal
        return function(*values) if self.should_inline and "gamma" not in op else call_subroutine(function, *values)

    def _emit_product(self, node: Node, a: Value, b: Value) -> Value:
        """Emit `a * b` with 0 * x = 0. A factor is tested only if it may be 0 and the other may be non-finite."""
        zero_tests = [
            value.compare_equal(0)
            for value, factor, other_factor in zip((a, b), node.args, node.args[::-1], strict=True)
            if factor is not other_factor
            and not other_factor.is_finite
            and factor.low < UNDERFLOW_THRESHOLD
            and factor.high > -UNDERFLOW_THRESHOLD
        ]
        return (zero_tests[0] | zero_tests[-1]).select(0, a * b) if zero_tests else a * b


def emit_fill(resolver: BufferResolver, node: Node, value: float) -> None:
    lanes = jit.get_lane_count()
    with resolver.function.emit_for(0, layout.compute_capacity(node.shape), lanes) as start:
        resolver.get_pointer(node)[start] = resolver.function.make_constant(value, lanes=lanes)


def emit_loop(loop: LoopNest, nodes: Sequence[Node], stored_nodes: Container[Node]) -> None:
    """Emit `nodes` as one fused loop, and store those in `stored_nodes` for other steps to read."""
    resolver, function = loop.resolver, loop.function
    reduction_nodes = [node for node in nodes if node.op == "reduce"]

    def create_accumulator(node: Node) -> Variable:
        return Variable(function.make_constant(evaluate.REDUCTION_IDENTITIES[node.attr[0]], lanes=loop.lanes))

    def get_output_pointer(node: Node) -> Value:
        strides = iter(layout.compute_strides(node.shape))
        return resolver.get_pointer(node) + loop.compute_offset(
            tuple(0 if k in node.attr[1] else next(strides) for k in range(len(loop.shape)))
        )

    def is_written_once(node: Node) -> bool:
        return node.attr[1] == (loop.axis,)

    for node in reduction_nodes:
        if node.shape and not is_written_once(node):
            emit_fill(resolver, node, evaluate.REDUCTION_IDENTITIES[node.attr[0]])
    scalar_accumulators = {node: create_accumulator(node) for node in reduction_nodes if not node.shape}
    with loop.emit_outer_loops():
        row_accumulators = {
            node: create_accumulator(node) for node in reduction_nodes if node.shape and loop.axis in node.attr[1]
        }
        with loop.emit_inner_loop():
            for node in nodes:
                if node.op != "reduce":
                    loop.values[node] = loop.emit_node(node)
                    if node in stored_nodes:
                        loop.get_element_pointer(node).store(loop.get_double(node))
                    continue
                combine, term = ARITHMETIC_OPS[node.attr[0]], loop.get_double(node.args[0])
                if accumulator := scalar_accumulators.get(node) or row_accumulators.get(node):
                    accumulator.store(
                        combine(
                            accumulator.load(), loop.mask_padding(term, evaluate.REDUCTION_IDENTITIES[node.attr[0]])
                        )
                    )
                else:
                    pointer = get_output_pointer(node)
                    pointer.store(combine(pointer.load(lanes=loop.lanes), term))
        for node, accumulator in row_accumulators.items():
            combine, pointer = ARITHMETIC_OPS[node.attr[0]], get_output_pointer(node)
            row_result = accumulator.load().reduce_lanes(combine)
            pointer.store(row_result if is_written_once(node) else combine(pointer.load(), row_result))
    for node, accumulator in scalar_accumulators.items():
        resolver.get_pointer(node).store(accumulator.load().reduce_lanes(ARITHMETIC_OPS[node.attr[0]]))
