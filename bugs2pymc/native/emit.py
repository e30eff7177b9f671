"""Code generation for an entire graph: emits the scheduled steps and allocates buffers by live range."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bugs2pymc.native import derivatives, evaluate, gathers, jit, layout, markov, memory, movement, routines
from bugs2pymc.native.ir import DATA, LoopBody, Node
from bugs2pymc.native.llvm import Function, Module, Value, Variable, call_subroutine
from bugs2pymc.native.loops import ARITHMETIC_OPS, LoopNest, emit_loop
from bugs2pymc.native.memory import SCATTER_TABLE, VALUE_TABLE, round_up_to_block
from bugs2pymc.native.schedule import Step, find_dependencies, materialize_loads, schedule_nodes

# Heuristic: LLVM's compile time is superlinear in function length, while each split adds a call.
MAX_FUNCTION_LINE_COUNT = 1500
# Heuristics: extra scatter copies must be cleared and summed, which pays only with this many updates per
# output element and in total.
MIN_SCATTER_UPDATES_PER_ELEMENT = 8
MIN_SCATTER_UPDATE_COUNT = 64
# Status codes of `logp_grad` in nutpie's calling convention.
NONFINITE_GRADIENT_STATUS = 3
NONFINITE_LOGP_STATUS = 4


class CompilationUnit:
    """The functions of one model, which share a workspace and tables."""

    def __init__(self) -> None:
        self.module = Module()
        self.workspace = memory.Arena(memory.HEADER_DOUBLES)
        self.tables = memory.TableAllocator()
        self.callbacks: list[Any] = []

    def define_procedure(self, name: str, results: Sequence[Node], is_hot: bool) -> str:
        """Define the function `name(workspace, tables, inputs, out)`, which writes `results` contiguously to `out`."""
        ProcedureEmitter(self, name, is_hot).emit_results(
            materialize_loads(derivatives.expand_composite_ops([node for node in results if node.size]))
        )
        return name


class ProcedureEmitter:
    def __init__(self, unit: CompilationUnit, name: str, is_hot: bool) -> None:
        self.unit, self.name, self.is_hot = unit, name, is_hot
        self.function_names: list[str] = []
        self.buffers: dict[Node, tuple[int, int]] = {}  # (offset, size) in the workspace
        self._start_function()

    def _start_function(self) -> None:
        self.function_names.append(f"{self.name}.{len(self.function_names)}")
        self.function = Function(self.unit.module, self.function_names[-1], ["ptr"] * 4)
        self.workspace, self.tables, self.inputs, self.out = self.function.params

    def get_pointer(self, node: Node, kind: str = VALUE_TABLE) -> Value:
        if node.dependence <= DATA:
            return self.tables + self.unit.tables.get_offset(node, kind)
        if node.op == "input" and not node.shape:
            return self.inputs + node.attr
        return self.workspace + self.buffers[node][0]

    def emit_results(self, results: Sequence[Node]) -> None:
        steps = schedule_nodes(results)
        last_use = {source: step for step in steps for node in step.nodes for source in find_dependencies(node)}
        stored_nodes = set(results)
        for step in steps:
            step_nodes = set(step.nodes)
            stored_nodes.update(
                source for node in step.nodes for source in find_dependencies(node) if source not in step_nodes
            )
        output_offsets: dict[Node, list[int]] = defaultdict(list)
        for node, start in zip(results, np.cumsum([0, *(node.size for node in results)]), strict=False):
            output_offsets[node].append(int(start))
        expiring_nodes: dict[Step, list[Node]] = defaultdict(list)

        for step in [Step(None, [node]) for node in output_offsets if node.dependence <= DATA] + steps:
            if len(self.function.lines) > MAX_FUNCTION_LINE_COUNT:
                self.function.finish_definition()
                self._start_function()
            for node in step.nodes:
                if node.dependence > DATA and node in stored_nodes:
                    buffer_size = _compute_buffer_size(node)
                    self.buffers[node] = (self.unit.workspace.allocate_buffer(buffer_size), buffer_size)
                    expiring_nodes[last_use.get(node, step)].append(node)
            if step.domain:
                emit_loop(LoopNest(self, *step.domain, should_inline=self.is_hot), step.nodes, stored_nodes)
            elif step.nodes[0].dependence > DATA:
                self._emit_routine(step.nodes[0])
            for node in step.nodes:
                for start in output_offsets.get(node, ()):
                    self.function.emit_memcpy(self.out + start, self.get_pointer(node), node.size)
            for node in expiring_nodes.pop(step, ()):
                self.unit.workspace.free_buffer(*self.buffers[node])
        self.function.finish_definition()

        entry_function = Function(self.unit.module, self.name, ["ptr"] * 4)
        for function_name in self.function_names:
            entry_function.emit_call(function_name, entry_function.params)
        entry_function.finish_definition()

    def _emit_routine(self, node: Node) -> None:
        function, out = self.function, self.get_pointer(node)
        match node.op:
            case "input":
                if node.shape:
                    function.emit_memcpy(out, self.inputs + node.attr, node.size)
            case "concat":
                for segment, start in zip(node.args, movement.compute_segment_offsets(node.args), strict=False):
                    function.emit_memcpy(
                        out + int(start), self.get_pointer(segment), layout.compute_extent(segment.shape)
                    )
            case "scatter":
                self._emit_scatter(node)
            case "accumulate":
                self._emit_accumulate(node)
            case "loop":
                self._emit_sequential_loop(node)
            case "callback":
                self._emit_callback(node)
            case "markov":
                markov.ChainEmitter(node.attr, out, *map(self.get_pointer, node.args)).emit_log_likelihood()
            case "matmul":
                batch_size, row_count, inner_size, column_count = node.attr
                a, b = map(self.get_pointer, node.args)
                with function.emit_for(0, batch_size) as k:
                    matrices = (
                        out + k * (row_count * column_count),
                        a + k * (row_count * inner_size),
                        b + k * (inner_size * column_count),
                    )
                    call_subroutine(routines.matmul, *matrices, row_count, inner_size, column_count)
            case _:
                batch_size, n = node.attr
                use_lapack = n >= routines.MIN_LAPACK_DIMENSION and node.op in routines.LAPACK_ROUTINES
                routine = (routines.LAPACK_ROUTINES if use_lapack else routines.BATCHED_ROUTINES)[node.op]
                scratch_args = [out + node.size] if node.op == "invert" else []
                with function.emit_for(0, batch_size) as k:
                    source = self.get_pointer(node.args[0]) + k * (node.args[0].size // batch_size)
                    call_subroutine(routine, out + k * (node.size // batch_size), source, n, *scratch_args)

    def _emit_scatter(self, node: Node) -> None:
        function, out, extent = self.function, self.get_pointer(node), layout.compute_extent(node.shape)
        copy_count, copy_stride = _count_scatter_copies(node), _compute_scatter_stride(node)
        function.emit_zero_fill(out, copy_count * copy_stride)
        for values, addressing in evaluate.iterate_scatter_updates(node.args, node.attr):
            if isinstance(addressing, Node) and addressing.dependence <= DATA and values.shape:
                table = self.tables + self.unit.tables.get_offset(addressing, SCATTER_TABLE, extent)
                count, effective_stride = layout.compute_capacity(values.shape), copy_stride if copy_count > 1 else 0
                call_subroutine(gathers.scatter_add, out, self.get_pointer(values), table, count, effective_stride)
                continue
            is_contiguous = (
                not isinstance(addressing, Node)
                and bool(values.shape)
                and addressing[1][layout.get_vector_axis(values.shape)] == 1
            )
            loop = LoopNest(self, values.shape, is_contiguous)
            with loop.emit_outer_loops(), loop.emit_inner_loop():
                if isinstance(addressing, Node):
                    target = out + loop.emit_address(addressing, extent)
                else:
                    target = out + addressing[0] + loop.compute_offset(addressing[1])
                target.store(target.load(lanes=loop.lanes) + loop.mask_padding(loop.get_double(values), 0))
        if copy_count > 1:
            lanes = jit.get_lane_count()
            with function.emit_for(0, extent, lanes) as k:
                first_copy, *other_copies = [
                    (out + k + copy_index * copy_stride).load(lanes=lanes) for copy_index in range(copy_count)
                ]
                out[k] = sum(other_copies, first_copy)

    def _emit_accumulate(self, node: Node) -> None:
        kind, axis, is_reversed = node.attr
        shape, length, stride = node.shape, node.shape[axis], layout.compute_strides(node.shape)[axis]
        is_vector_axis = axis == layout.get_vector_axis(shape)
        outer_shape = shape[:axis] + shape[axis + 1 :]
        loop = LoopNest(self, outer_shape, not is_vector_axis)
        with loop.emit_outer_loops(), loop.emit_inner_loop():
            start = loop.compute_offset(
                layout.compute_strides(shape)[:axis] + layout.compute_strides(shape)[axis + 1 :]
            )
            source, out = self.get_pointer(node.args[0]) + start, self.get_pointer(node) + start
            accumulator = Variable(self.function.make_constant(evaluate.REDUCTION_IDENTITIES[kind], lanes=loop.lanes))
            with self.function.emit_for(0, length) as k:
                offset = (length - 1 - k if is_reversed else k) * stride
                accumulator.store(ARITHMETIC_OPS[kind](accumulator.load(), (source + offset).load(lanes=loop.lanes)))
                out[offset] = accumulator.load()

    def _emit_sequential_loop(self, node: Node) -> None:
        function = self.function
        body: LoopBody = node.attr
        body_name = self.unit.define_procedure(f"{self.name}.body{node.serial}", body.results, self.is_hot)
        frame = self.get_pointer(node) + node.size
        input_copies = [
            (frame + x.attr, self.get_pointer(arg), x.size) for x, arg in zip(body.inputs, node.args, strict=True)
        ]
        for target, source, size in input_copies[body.sequence_count :]:
            function.emit_memcpy(target, source, size)
        with function.emit_for(0, body.iteration_count) as k:
            row = body.iteration_count - 1 - k if body.is_reversed else k
            for target, source, size in input_copies[: body.sequence_count]:
                function.emit_memcpy(target, source + row * size, size)
            out = self.get_pointer(node) + row * body.row_size
            function.emit_call(body_name, [self.workspace, self.tables, frame, out])
            for target, _, size in input_copies[body.sequence_count :][: body.state_count]:
                function.emit_memcpy(target, out, size)
                out += size

    def _emit_callback(self, node: Node) -> None:
        callback = _wrap_as_c_function(node.attr, [node.size, *(arg.size for arg in node.args)])
        self.unit.callbacks.append(callback)
        address = self.function.make_constant(ctypes.cast(callback, ctypes.c_void_p).value or 0, "i64")
        self.function.emit_call(address.cast("inttoptr", "ptr").name, [self.get_pointer(x) for x in (node, *node.args)])


def _wrap_as_c_function(function: Callable[..., np.ndarray], sizes: Sequence[int]) -> Any:
    def call_with_pointers(*pointers: Any) -> None:
        out, *args = (np.ctypeslib.as_array(pointer, (size,)) for pointer, size in zip(pointers, sizes, strict=True))
        with np.errstate(all="ignore"):
            out[:] = np.ravel(function(*args))

    return ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_double)] * len(sizes))(call_with_pointers)


def _count_scatter_copies(node: Node) -> int:
    table_sizes = [
        index.size
        for _, index in evaluate.iterate_scatter_updates(node.args, node.attr)
        if isinstance(index, Node) and index.dependence <= DATA
    ]
    return (
        gathers.SCATTER_COPY_COUNT
        if sum(table_sizes) >= max(MIN_SCATTER_UPDATES_PER_ELEMENT * node.size, MIN_SCATTER_UPDATE_COUNT)
        else 1
    )


def _compute_scatter_stride(node: Node) -> int:
    """Return the size in doubles of one copy of the result, plus the slots that padding lanes add to."""
    return (
        round_up_to_block(layout.compute_extent(node.shape))
        + (2 if node.size >= layout.MIN_UNROLLED_AXIS_LENGTH else 1) * layout.BLOCK_DOUBLES
    )


def _compute_buffer_size(node: Node) -> int:
    if node.op == "scatter":
        return _count_scatter_copies(node) * _compute_scatter_stride(node)
    if node.op == "loop":
        return round_up_to_block(node.size + sum(x.size for x in node.attr.inputs)) + layout.BLOCK_DOUBLES
    if node.op == "markov":
        return round_up_to_block(sum(node.attr.buffer_sizes)) + 2 * layout.BLOCK_DOUBLES
    if node.op == "invert":
        return round_up_to_block(node.size + node.attr[1] * (node.attr[1] + 1)) + layout.BLOCK_DOUBLES
    return layout.compute_capacity(node.shape)


def _emit_finite_check(values: Value, count: int) -> Value:
    """Emit a finiteness test, using that inf or NaN times 0 is NaN. `values` must be zero-padded to a full vector."""
    function, lanes = values.function, jit.get_lane_count()
    total = Variable(function.make_constant(0, lanes=lanes))
    with function.emit_for(0, count, lanes) as start:
        total.store((values + start).load(lanes=lanes).fma(0, total.load()))
    return total.load().reduce_lanes(ARITHMETIC_OPS["add"]).compare_equal(0)


def emit_entry_points(
    unit: CompilationUnit, size: int, density_outputs: Sequence[Node], expanded_outputs: Sequence[Node]
) -> None:
    """Emit `logp_grad` and `expand` with nutpie's signatures, and their variants that loop over rows.

    `density_outputs` holds the gradient nodes, then the log density.
    """
    module, expanded_size = unit.module, sum(node.size for node in expanded_outputs)
    result_offset = unit.workspace.allocate_buffer(round_up_to_block(size + 1))
    unit.define_procedure("density", density_outputs, is_hot=True)
    unit.define_procedure("values", expanded_outputs, is_hot=False)

    function = Function(module, "logp_grad", ["i64", "ptr", "ptr", "ptr", "ptr"])
    _, x, gradient, logp, workspace = function.params
    out = workspace + result_offset
    function.emit_call("density", [workspace, workspace.load("ptr"), x, out])
    function.emit_memcpy(gradient, out, size)
    value = out[size]
    logp.store(value.compare_equal(value).select(value, -math.inf))
    status_code = _emit_finite_check(out, size + 1).select(function.make_constant(0, "i64"), NONFINITE_GRADIENT_STATUS)
    function.finish_definition((abs(value) < math.inf).select(status_code, NONFINITE_LOGP_STATUS), is_exported=True)

    function = Function(module, "expand", ["i64", "i64", "ptr", "ptr", "ptr"])
    _, _, x, out, workspace = function.params
    function.emit_call("values", [workspace, workspace.load("ptr"), x, out])
    function.finish_definition(function.make_constant(0, "i64"), is_exported=True)

    function = Function(module, "logp_grad_rows", ["i64", "ptr", "ptr", "ptr", "ptr"])
    row_count, x, gradient, logp, workspace = function.params
    with function.emit_for(0, row_count) as row:
        function.emit_call("logp_grad", [size, x + row * size, gradient + row * size, logp + row, workspace], "i64")
    function.finish_definition(is_exported=True)

    function = Function(module, "expand_rows", ["i64", "ptr", "ptr", "ptr"])
    row_count, x, out, workspace = function.params
    with function.emit_for(0, row_count) as row:
        function.emit_call("expand", [size, expanded_size, x + row * size, out + row * expanded_size, workspace], "i64")
    function.finish_definition(is_exported=True)


def emit_extra_entry_point(unit: CompilationUnit, symbol: str, results: Sequence[Node]) -> None:
    """Emit `void symbol(double* x, double* out, void* workspace)`, which writes `results` contiguously to `out`."""
    procedure_name = unit.define_procedure(f"{symbol}.values", results, is_hot=True)
    function = Function(unit.module, symbol, ["ptr"] * 3)
    x, out, workspace = function.params
    function.emit_call(procedure_name, [workspace, workspace.load("ptr"), x, out])
    function.finish_definition(is_exported=True)
