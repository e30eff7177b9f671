"""Generate the PyMC model that is sampled. Every data-dependent constant is precomputed and passed in `data`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.codegen.axis_layout import (
    SCALAR_LAYOUT,
    CodeValue,
    ValueKind,
    build_subscript,
    cast_to_float,
    collapse_constant_axes,
    find_varying_axes,
)
from bugs2pymc.codegen.function_body import NameAllocator, to_identifier
from bugs2pymc.codegen.module import render_module
from bugs2pymc.codegen.printer import Printer
from bugs2pymc.codegen.recurrence import Recurrence, emit_recurrence
from bugs2pymc.codegen.selection import build_selection, to_range, unravel_indices
from bugs2pymc.codegen.source_tree import CodeLine, Return, Suite, eliminate_dead_lines, find_read_names
from bugs2pymc.ir.expressions import ArrayAccess, Const, Expr, FlatAccess, LoopCounter, Ref, get_children
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Array, Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.library.code import Code, make_call, make_literal, make_name

# In characters. Longer code gets a temporary: a heuristic that trades line count against nesting depth.
MAX_EXPRESSION_LENGTH = 300
# In characters. A heuristic: enough of a BUGS statement to identify it in a comment.
MAX_COMMENT_LENGTH = 200


@dataclass(frozen=True, eq=False)
class GeneratedModel:
    """Source that defines `build_model(data)`, its data, and the BUGS elements of each PyMC variable."""

    source: str
    data: dict[str, np.ndarray]
    # Keys whose values determine the PyTensor graph structure. Every other key is only a `pm.Data` of that name.
    structural_keys: frozenset[str]
    # For each variable, the elements that its flattened value fills, in the order of their flat indices.
    free_variables: dict[str, ArrayAccess]
    exports: dict[str, ArrayAccess]
    # For each array whose known elements the source reads: their key in `data`, and their flat indices.
    known_tables: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)

    def replace_known_values(self, arrays: Iterable[Array]) -> "GeneratedModel":
        """Return the model with the values of `arrays`, which must have the same known elements as before."""
        data = dict(self.data)
        for array in arrays:
            if array.name in self.known_tables:
                key, flat_indices = self.known_tables[array.name]
                data[key] = np.array(array.known_values.ravel()[flat_indices], order="C")
        return replace(self, data=data)


def generate_model(graph: Graph, *, exports: Iterable[str] = ()) -> GeneratedModel:
    """Generate source for `graph`, with a `pm.Deterministic` for each array in `exports`.

    Only deterministic statements may form recurrences.
    """
    printer = SampledModelPrinter(graph)
    for component in schedule_statements(graph):
        if component.levels is None:
            printer.emit_statement(component.statements[0])
        else:
            emit_recurrence(printer, Recurrence(component, graph))
    export_accesses = dict(map(printer.export_array, exports))
    model_suite = Suite("with", make_call("pm.Model"), [*printer.preamble, *printer.body.lines], "model")
    function = eliminate_dead_lines(
        [Suite("def", make_call("build_model", make_name("data")), [model_suite, Return(make_name("model"))])]
    )
    source, read_names = render_module([function]), find_read_names(function)
    data = {key: values for key, values in printer.data.items() if key in read_names}
    known_tables = {name: table for name, table in printer.known_tables.items() if table[0] in data}
    return GeneratedModel(source, data, frozenset(), printer.free_variables, export_accesses, known_tables)


def is_literal(expr: Expr) -> bool:
    """Return whether `expr` is independent of the data and of loop counters."""
    if isinstance(expr, Const):
        if expr.source_expr is None:
            return expr.value.size == 1
        return not isinstance(expr.source_expr, LoopCounter) and is_literal(expr.source_expr)
    return not isinstance(expr, Ref | FlatAccess) and all(map(is_literal, get_children(expr)))


@dataclass(frozen=True, eq=False)
class ArraySegment:
    """A tensor, and the flat index of each of its elements in its BUGS array."""

    value: CodeValue
    flat_indices: np.ndarray


class SampledModelPrinter(Printer):
    """Reads index the segment that a statement defined. Only a read that spans several segments concatenates them."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.data: dict[str, np.ndarray] = {}
        self.free_variables: dict[str, ArrayAccess] = {}
        self.label_allocator = NameAllocator({"chain", "draw"})
        self.preamble: list[CodeLine] = []
        self.known_tables: dict[str, tuple[str, np.ndarray]] = {}
        self.tables: dict[object, Code] = {}
        self.segments: dict[Statement | str, ArraySegment] = {}  # an array name keys its known elements
        self.segment_offsets: dict[str, np.ndarray] = {}  # per array, each element's offset in its segment

    def allocate_label(self, name_hint: str) -> str:
        return self.label_allocator.allocate_name(to_identifier(name_hint))

    def emit_comment(self, statement: Statement) -> None:
        if statement.syntax_node:
            self.body.add_comment(statement.syntax_node.span.text[:MAX_COMMENT_LENGTH])

    def emit_table(self, values: np.ndarray, name_hint: str, origin: object = None) -> Code:
        values = np.array(values, order="C")
        # Floats may be equal by coincidence, and another data set should produce the same source.
        cache_key = (origin, values.shape, values.tobytes()) if origin or values.dtype.kind == "i" else object()
        if cache_key not in self.tables:
            key = self.body.name_allocator.allocate_name(self.allocate_label(name_hint))
            while key in self.data or key in self.free_variables:
                key = self.body.name_allocator.allocate_name(self.allocate_label(name_hint))
            self.label_allocator.used_names.add(key)
            self.data[key] = values
            source = build_subscript(make_name("data"), [make_literal(key)])
            self.preamble.append(CodeLine((key,), make_call("pm.Data", key, source, shape=values.shape)))
            self.tables[cache_key] = make_name(key)
        return self.tables[cache_key]

    def bind_temporary(self, value: CodeValue, expr: Expr) -> CodeValue:
        return (
            self.share_value(value)
            if isinstance(expr, Ref | FlatAccess) or len(value.code.text) > MAX_EXPRESSION_LENGTH
            else value
        )

    def share_value(self, value: CodeValue) -> CodeValue:
        return replace(value, code=self.body.share_code(value.code, "v"))

    def emit_constant(self, const: Const) -> CodeValue:
        if not const.shape and len(const.value) == 1 and is_literal(const):
            number = float(const.value[0])
            return CodeValue(make_literal(number), kind=ValueKind.NUMBER)
        rank = len(self.layout.axes)
        full_table = self.layout.reshape_rows(const.value)
        table = collapse_constant_axes(full_table, rank)
        if const.source_expr is None and table.size == 1:
            table = full_table  # a transform may later update the values of its table
        axes = tuple(axis for axis in find_varying_axes(table) if axis < rank)
        table = table.reshape([table.shape[axis] for axis in axes] + list(const.shape)).astype(float)
        origin = const.source_expr.name if isinstance(const.source_expr, Ref) else None
        return CodeValue(self.emit_table(table, origin or "c", origin), axes, const.shape)

    # Arrays

    def register_segment(
        self, key: Statement | str, array_name: str, value: CodeValue, flat_indices: np.ndarray
    ) -> ArraySegment:
        if array_name not in self.segment_offsets:
            self.segment_offsets[array_name] = np.zeros(self.graph.arrays[array_name].size, np.intp)
        selector = tuple(slice(None) if axis in value.axes else 0 for axis in self.layout.axes)
        distinct_indices = flat_indices[selector]
        broadcast_shape = [
            extent if axis >= len(selector) or axis in value.axes else 1
            for axis, extent in enumerate(flat_indices.shape)
        ]
        self.segment_offsets[array_name][flat_indices] = np.arange(distinct_indices.size).reshape(broadcast_shape)
        self.segments[key] = ArraySegment(value, np.asarray(distinct_indices))
        return self.segments[key]

    def get_data_segment(self, array_name: str) -> ArraySegment:
        if array_name not in self.segments:
            known_values = self.graph.arrays[array_name].known_values
            flat_indices: np.ndarray = np.flatnonzero(~np.isnan(known_values))
            flat_indices = (
                flat_indices.reshape(known_values.shape) if flat_indices.size == known_values.size else flat_indices
            )
            table = self.emit_table(known_values.ravel()[flat_indices], array_name)
            self.known_tables[array_name] = table.text, flat_indices
            with self.use_layout(SCALAR_LAYOUT):
                self.register_segment(array_name, array_name, CodeValue(table), flat_indices)
        return self.segments[array_name]

    def emit_access(self, access: ArrayAccess) -> CodeValue:
        if isinstance(access, Ref) and access.random_axes:
            return self.emit_subscript(self.emit_reachable_array(access), access)
        return self.emit_elements(access.name, self.layout.reshape_rows(access.flat_indices))

    def emit_reachable_array(self, ref: Ref) -> CodeValue:
        """Emit the entire array, correct at every element that the random indices of `ref` can select."""
        array = self.graph.arrays[ref.name]
        is_reachable = np.zeros(array.size, bool)
        is_reachable[ref.get_candidate_indices()] = True
        is_defined = ~np.isnan(array.known_values.ravel())
        if ref.name in self.graph.definitions:
            statement_indices = self.graph.definitions[ref.name].statement_index
            is_defined |= np.isin(
                statement_indices,
                [
                    index
                    for index in np.unique(statement_indices)
                    if index != UNDEFINED_INDEX and self.graph.statements[index] in self.segments
                ],
            )
        flat_indices = np.where(is_defined, np.arange(array.size), np.argmax(is_reachable & is_defined)).reshape(
            array.shape
        )
        with self.use_layout(SCALAR_LAYOUT):
            return self.share_value(self.emit_elements(ref.name, flat_indices))

    def emit_elements(self, array_name: str, flat_indices: np.ndarray) -> CodeValue:
        """Emit the elements of `array_name` at `flat_indices`, which has one axis per label."""
        rank = len(self.layout.axes)
        flat_indices = collapse_constant_axes(flat_indices, rank)
        is_unknown = np.isnan(self.graph.arrays[array_name].known_values.ravel()[flat_indices])
        statement_indices = (
            np.where(is_unknown, self.graph.definitions[array_name].statement_index[flat_indices], UNDEFINED_INDEX)
            if is_unknown.any()
            else np.array(UNDEFINED_INDEX)
        )
        distinct_statements = np.flatnonzero(np.bincount(statement_indices.ravel() - UNDEFINED_INDEX)) + UNDEFINED_INDEX
        segments = {
            index: self.get_data_segment(array_name)
            if index == UNDEFINED_INDEX
            else self.segments[self.graph.statements[index]]
            for index in distinct_statements
        }
        offsets = self.segment_offsets[array_name][flat_indices]
        if len(segments) == 1:
            (segment,) = segments.values()
            return self.select_elements(segment.value, segment.flat_indices.shape, np.asarray(offsets))
        order = sorted(segments, key=lambda index: segments[index].flat_indices.flat[0])
        start_offsets = np.zeros(len(self.graph.statements) + 1, np.intp)  # the last entry is for UNDEFINED_INDEX
        sizes = [segments[index].flat_indices.size for index in order]
        start_offsets[order] = np.cumsum(sizes) - sizes
        return self.select_elements(
            self.concatenate_segments([segments[index] for index in order]),
            (sum(sizes),),
            start_offsets[statement_indices] + offsets,
        )

    def concatenate_segments(self, segments: list[ArraySegment]) -> CodeValue:
        values = [cast_to_float(segment.value).code for segment in segments]
        if all(segment.flat_indices.ndim == 0 for segment in segments):
            return CodeValue(self.body.share_code(make_call("pt.stack", make_literal(list(values))), "v"))
        vectors = [
            _flatten_code(code, segment.flat_indices.ndim) for code, segment in zip(values, segments, strict=True)
        ]
        return CodeValue(self.body.share_code(make_call("pt.concatenate", make_literal(list(vectors))), "v"))

    def select_elements(self, source: CodeValue, shape: tuple[int, ...], offsets: np.ndarray) -> CodeValue:
        """Select the flat `offsets` of `source` by slices if possible, else by a reshape, else by one gather."""
        rank = len(self.layout.axes)
        core_shape = offsets.shape[rank:]
        if not shape:
            if not core_shape:
                return CodeValue(source.code, is_integer=source.is_integer)
            source, shape = replace(source, code=_flatten_code(source.code, 0)), (1,)
        tables = unravel_indices(offsets, shape, rank)
        varying_tables = [table for table in tables if table.size > 1]
        labels = [label for table in varying_tables for label in find_varying_axes(table)]
        gather_count = sum(to_range(table) is None for table in varying_tables)
        flat_range = to_range(offsets.ravel())
        if len(set(labels)) < len(labels) or gather_count > 1 or (gather_count and flat_range):
            source, shape = replace(source, code=_flatten_code(source.code, len(shape))), (prod(shape),)
            if flat_range:
                slice_code = build_selection([self.build_constant_index(offsets.ravel())], shape).apply_to(source.code)
                axes = tuple(axis for axis in find_varying_axes(offsets) if axis < rank)
                result_shape = [offsets.shape[axis] for axis in axes] + list(core_shape)
                code = (
                    slice_code
                    if len(result_shape) == 1
                    else slice_code.call_method("reshape", make_literal(tuple(result_shape)))
                )
                return CodeValue(code, axes, core_shape, is_integer=source.is_integer)
            tables = unravel_indices(offsets, shape, rank)
        return self.apply_selection(
            source, build_selection([self.build_constant_index(table) for table in tables], shape), core_shape
        )

    # Statements

    def emit_deterministic(self, statement: Deterministic, value: CodeValue) -> None:
        value = self.share_value(self.to_tensor(value))
        self.register_segment(
            statement, statement.target.name, value, self.layout.reshape_rows(statement.target.flat_indices)
        )

    def emit_stochastic(self, statement: Stochastic) -> None:
        array_name, flat_indices = statement.target.name, self.layout.reshape_rows(statement.target.flat_indices)
        label = self.allocate_label(array_name)
        if statement.role is Role.OBSERVED:
            observed_values = self.emit_table(
                np.nan_to_num(
                    self.graph.arrays[array_name].known_values.ravel()[flat_indices], posinf=np.inf, neginf=-np.inf
                ),
                f"{array_name}_data",
            )
            self.body.add_side_effect(self.emit_random_variable(statement, label, observed=observed_values))
            return
        variable = self.emit_random_variable(
            statement, label, **({"shape": make_literal(tuple(flat_indices.shape))} if flat_indices.ndim else {})
        )
        code = self.body.add_assignment(self.body.name_allocator.allocate_name(label), variable, has_side_effect=True)
        value = CodeValue(
            code, self.layout.axes, statement.target.shape, is_integer=statement.distribution.family.is_discrete
        )
        self.register_segment(statement, array_name, value, flat_indices)
        self.free_variables[label] = FlatAccess(
            array_name, np.reshape(flat_indices, (statement.iterations.row_count, *statement.target.shape))
        )

    def emit_potential(self, statement: Potential, value: CodeValue) -> None:
        code = self.to_tensor(value).code
        repeat_count = prod(extent for axis, extent in enumerate(self.layout.extents) if axis not in value.axes)
        self.body.add_side_effect(
            make_call(
                "pm.Potential",
                make_literal(self.allocate_label(statement.name)),
                code * make_literal(repeat_count) if repeat_count > 1 else code,
            )
        )

    def export_array(self, array_name: str) -> tuple[str, ArrayAccess]:
        is_defined = ~np.isnan(self.graph.arrays[array_name].known_values.ravel())
        if array_name in self.graph.definitions:
            is_defined |= self.graph.definitions[array_name].statement_index != UNDEFINED_INDEX
        flat_indices, label = np.flatnonzero(is_defined), self.allocate_label(array_name)
        self.body.add_side_effect(
            make_call(
                "pm.Deterministic",
                make_literal(label),
                cast_to_float(self.emit_elements(array_name, flat_indices)).code,
            )
        )
        return label, FlatAccess(array_name, flat_indices[None])


def _flatten_code(code: Code, rank: int) -> Code:
    return code if rank == 1 else code.call_method("ravel") if rank else code[None]
