"""Emit deterministic recurrences: as a cumulative sum or product where possible, otherwise as a scan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import numpy as np

from bugs2pymc.analysis.scheduling import StrongComponent
from bugs2pymc.codegen.axis_layout import AxisLayout, CodeValue, ValueKind, align_axes, build_subscript, cast_to_float
from bugs2pymc.codegen.printer import Printer
from bugs2pymc.codegen.source_tree import CodeLine, Return, Suite
from bugs2pymc.ir.expressions import (
    ArrayAccess,
    Call,
    Expr,
    FlatAccess,
    Ref,
    collect_accesses,
    get_children,
    make_scalar,
    map_children,
)
from bugs2pymc.ir.graph import Deterministic, Graph, IterationSpace
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.code import Code, make_call, make_literal, make_name

EXTERNAL_INDEX = -1
# For each kind of accumulation: the operator, its inverse, and the cumulative function.
ACCUMULATIONS = (("+", "-", "pt.cumsum"), ("*", "/", "pt.cumprod"))


class Recurrence:
    """The statements of a strongly connected component, with their elements indexed by statement, then by row."""

    def __init__(self, component: StrongComponent, graph: Graph) -> None:
        assert component.levels is not None
        assert all(isinstance(statement, Deterministic) for statement in component.statements), (
            "a recurrence must be deterministic"
        )
        self.component, self.graph = component, graph
        first_levels = {
            statement: level.min() for statement, level in zip(component.statements, component.levels, strict=True)
        }
        self.statements = sorted(
            (statement for statement in component.statements if isinstance(statement, Deterministic)),
            key=first_levels.__getitem__,
        )
        self.element_indices = {
            statement.target.name: np.full(graph.arrays[statement.target.name].size, EXTERNAL_INDEX)
            for statement in self.statements
        }
        self.element_count = 0
        for statement in self.statements:
            flat_indices = statement.target.flat_indices
            self.element_indices[statement.target.name][flat_indices] = self.element_count + np.arange(
                flat_indices.size
            ).reshape(flat_indices.shape)
            self.element_count += flat_indices.size

    def find_source_indices(self, access: ArrayAccess, row_count: int) -> np.ndarray:
        """Return the index in the recurrence of each element that each row of `access` may read."""
        flat_indices = access.get_candidate_indices()
        source_indices = (
            self.element_indices[access.name][flat_indices]
            if access.name in self.element_indices
            else np.full(flat_indices.shape, EXTERNAL_INDEX)
        )
        return np.broadcast_to(source_indices, (row_count, flat_indices.shape[1]))

    def is_internal_access(self, access: ArrayAccess) -> bool:
        return access.name in self.element_indices and bool(
            (self.element_indices[access.name][access.get_candidate_indices()] != EXTERNAL_INDEX).any()
        )

    def has_internal_access(self, expr: Expr) -> bool:
        return any(map(self.is_internal_access, collect_accesses(expr)))

    def assign_steps(self) -> dict[Deterministic, np.ndarray]:
        """Return the earliest step at which each row can be evaluated, if each step runs the statements in order."""
        statement_order = {statement: index for index, statement in enumerate(self.statements)}
        writer_order = np.repeat(
            [*statement_order.values(), 0], [*(statement.target.flat_indices.size for statement in self.statements), 1]
        )
        write_steps = np.full(self.element_count + 1, -1)  # the last entry is for EXTERNAL_INDEX
        row_steps = {statement: np.zeros(statement.iterations.row_count, int) for statement in self.statements}
        sources = {
            statement: np.hstack(
                [
                    self.find_source_indices(access, statement.iterations.row_count)
                    for access in collect_accesses(statement.value)
                    if self.is_internal_access(access)
                ]
            )
            for statement in self.statements
        }
        for statement, row_indices in self.component.iterate_steps():
            assert isinstance(statement, Deterministic)
            access = sources[statement][row_indices]
            step = (write_steps[access] + (writer_order[access] >= statement_order[statement])).max(axis=1).clip(0)
            row_steps[statement][row_indices] = step
            flat_indices = statement.target.flat_indices[row_indices]
            write_steps[self.element_indices[statement.target.name][flat_indices.reshape(len(row_indices), -1)]] = step[
                :, None
            ]
        return row_steps


def emit_recurrence(
    printer: Printer, recurrence: Recurrence, try_emit_loop: Callable[[], bool] = lambda: False
) -> None:
    """Emit `recurrence`. `try_emit_loop` may emit a simpler form than a scan, and returns whether it did."""
    for statement in recurrence.statements:
        printer.emit_comment(statement)
    if not try_emit_accumulation(printer, recurrence) and not try_emit_loop():
        ScanEmitter(printer, recurrence).emit_scan()


def try_emit_accumulation(printer: Printer, recurrence: Recurrence) -> bool:
    """Emit `recurrence` if it is `x[t] <- x[t - 1] + ...` or `x[t] <- x[t - 1] * ...`; return whether it is."""
    statement = recurrence.statements[0]
    internal_accesses = [
        read_indices
        for read_indices in collect_accesses(statement.value)
        if recurrence.is_internal_access(read_indices)
    ]
    if (
        len(recurrence.statements) > 1
        or len(internal_accesses) > 1
        or statement.target.shape
        or not _is_static_scalar_access(internal_accesses[0])
    ):
        return False
    layout, previous_access = AxisLayout.from_statement(statement), internal_accesses[0]
    row_indices = layout.reshape_rows(np.arange(statement.iterations.row_count))
    read_indices, write_indices = (
        np.broadcast_to(previous_access.flat_indices, row_indices.size)[row_indices],
        statement.target.flat_indices[row_indices],
    )
    for axis in layout.axes:
        if not np.array_equal(np.delete(read_indices, 0, axis), np.delete(write_indices, -1, axis)):
            continue
        initial_indices = np.empty(row_indices.size, np.intp)
        initial_indices[row_indices] = read_indices.take([0], axis)
        for operator, inverse, function in ACCUMULATIONS:
            increment = _extract_increment(statement.value, previous_access, operator, inverse)
            if increment is None or recurrence.is_internal_access(
                initial_access := FlatAccess(previous_access.name, initial_indices)
            ):
                continue
            printer.choose_layout(statement)
            with printer.use_layout(layout):
                increments = cast_to_float(
                    printer.broadcast_to_layout(printer.to_tensor(printer.emit_expression(increment)))
                )
                cumulative_code = make_call(
                    function, increments.code, **({"axis": make_literal(axis)} if len(layout.axes) > 1 else {})
                )
                code = align_axes(printer.emit_expression(initial_access), layout.axes)
                printer.emit_deterministic(
                    statement,
                    CodeValue(code + cumulative_code if operator == "+" else code * cumulative_code, layout.axes),
                )
            return True
    return False


def _is_static_scalar_access(access: ArrayAccess) -> bool:
    return not access.shape and not (isinstance(access, Ref) and access.random_axes)


def _extract_increment(expr: Expr, previous_access: ArrayAccess, operator: str, inverse: str) -> Expr | None:
    """Return the `increment` for which `expr` is `previous_access <operator> increment`, or None."""
    if not isinstance(expr, Call) or expr.function.name not in (operator, inverse):
        return None
    left, right = expr.args
    is_direct_operator = expr.function.name == operator
    if is_direct_operator and previous_access in collect_accesses(right):
        left, right = right, left
    if left is previous_access:
        return (
            right
            if is_direct_operator
            else build_call("neg", right)
            if operator == "+"
            else build_call("/", make_scalar(1), right)
        )
    increment = _extract_increment(left, previous_access, operator, inverse)
    return None if increment is None else build_call(expr.function.name, increment, right)


@dataclass(frozen=True)
class StepLayout:
    """The row indices of a statement, grouped by step. Steps with fewer rows are padded with row 0."""

    row_indices: np.ndarray
    valid_mask: np.ndarray

    @staticmethod
    def from_steps(row_steps: np.ndarray, step_count: int) -> "StepLayout":
        row_counts = np.bincount(row_steps, minlength=step_count)
        valid_mask = np.arange(row_counts.max()) < row_counts[:, None]
        row_indices = np.zeros(valid_mask.shape, np.intp)
        row_indices[valid_mask] = np.argsort(row_steps, kind="stable")
        return StepLayout(row_indices, valid_mask)


class ScanEmitter:
    """Emits one scan iteration per step. Results stay in a ring buffer for as long as later steps read them."""

    def __init__(self, printer: Printer, recurrence: Recurrence) -> None:
        self.printer, self.recurrence = printer, recurrence
        self.sequences: dict[Code, str] = {}  # each with its parameter name in the step function
        self.non_sequences: dict[str, Code] = {}
        steps = recurrence.assign_steps()
        self.step_count = 1 + max(int(step.max()) for step in steps.values())
        self.step_layouts = {
            statement: StepLayout.from_steps(step, self.step_count) for statement, step in steps.items()
        }
        self.expressions = {
            statement: self._expand_random_indices(statement.value) for statement in recurrence.statements
        }

        widths = [
            step_layout.row_indices.shape[1] * prod(statement.target.shape)
            for statement, step_layout in self.step_layouts.items()
        ]
        output_indices = np.arange(self.step_count * sum(widths)).reshape(self.step_count, -1)
        self.output_indices = dict(
            zip(self.step_layouts, np.split(output_indices, np.cumsum(widths)[:-1], axis=1), strict=True)
        )
        self.element_output_indices = np.full(recurrence.element_count + 1, EXTERNAL_INDEX)
        for statement, step_layout in self.step_layouts.items():
            element_indices = recurrence.element_indices[statement.target.name][
                statement.target.get_candidate_indices()[step_layout.row_indices[step_layout.valid_mask]]
            ]
            self.element_output_indices[element_indices] = self.output_indices[statement].reshape(
                *step_layout.row_indices.shape, -1
            )[step_layout.valid_mask]
        max_lag = 0
        for statement, step in steps.items():
            for access in filter(recurrence.is_internal_access, collect_accesses(self.expressions[statement])):
                source_outputs = self.element_output_indices[recurrence.find_source_indices(access, len(step))]
                max_lag = max(
                    max_lag,
                    int((step[:, None] - source_outputs // sum(widths))[source_outputs != EXTERNAL_INDEX].max()),
                )
        self.buffer_size = (max_lag + 1) * sum(widths)

    def _expand_random_indices(self, expr: Expr) -> Expr:
        """Rewrite each random index into the recurrence's arrays as a conditional over constant indices."""
        expr = map_children(expr, self._expand_random_indices)
        if not isinstance(expr, Ref) or not expr.random_axes:
            return expr
        axis = expr.random_axes[0]
        if not self.recurrence.is_internal_access(expr) and not any(
            map(self.recurrence.has_internal_access, expr.indices)
        ):
            return expr

        def add_branch(else_branch: Expr, value: int) -> Expr:
            indices = (*expr.indices[:axis], make_scalar(value), *expr.indices[axis + 1 :])
            then_branch = self._expand_random_indices(replace(expr, indices=indices))
            return build_call(
                "ifelse", build_call("==", expr.indices[axis], make_scalar(value)), then_branch, else_branch
            )

        out_of_bounds_value: Expr = make_scalar(np.nan)
        return reduce(add_branch, range(1, expr.extents[axis] + 1), out_of_bounds_value)

    def iter_leaves(self, expr: Expr) -> Iterator[Expr]:
        """Yield the accesses to the recurrence's results, and the maximal subexpressions that contain none."""
        if isinstance(expr, Ref | FlatAccess) or not self.recurrence.has_internal_access(expr):
            yield expr
        else:
            for child in get_children(expr):
                yield from self.iter_leaves(child)

    def register_sequence(self, code: Code, name_hint: str) -> Code:
        if code not in self.sequences:
            self.sequences[code] = self.printer.body.name_allocator.allocate_name(name_hint)
        return make_name(self.sequences[code])

    def to_step_input(self, value: CodeValue, statement: Deterministic) -> CodeValue:
        """Convert `value`, given for all rows of `statement`, to an input of the step function."""
        printer = self.printer
        value = printer.to_tensor(cast_to_float(value))
        if not value.axes:
            # A closure would capture all the node's ancestors, including random variables, in the scan.
            variable = printer.body.share_code(value.code, "fixed")
            self.non_sequences[variable.text] = variable
            return replace(value, code=variable)
        row_offsets = np.empty(statement.iterations.row_count, np.intp)
        extents = [extent if axis in value.axes else 1 for axis, extent in enumerate(printer.layout.extents)]
        row_offsets[printer.layout.reshape_rows(np.arange(statement.iterations.row_count))] = np.arange(
            prod(extents)
        ).reshape(extents)
        flat_code = (
            value.code.call_method("reshape", make_literal((-1, *value.shape))) if len(value.axes) > 1 else value.code
        )
        row_indices = printer.emit_table(row_offsets[self.step_layouts[statement].row_indices], "rows")
        return CodeValue(self.register_sequence(build_subscript(flat_code, [row_indices]), "given"), (0,), value.shape)

    def emit_leaf(self, expr: Expr, statement: Deterministic, ring_buffer: Code) -> CodeValue:
        printer, step_layout = self.printer, self.step_layouts[statement]
        if not isinstance(expr, Ref | FlatAccess) or not self.recurrence.is_internal_access(expr):
            value = printer.emit_expression(expr)
            return value if value.kind is ValueKind.NUMBER else self.to_step_input(value, statement)
        output_indices = self.element_output_indices[
            self.recurrence.find_source_indices(expr, statement.iterations.row_count)
        ].reshape(-1, *expr.shape)
        slots = np.where(output_indices == EXTERNAL_INDEX, EXTERNAL_INDEX, output_indices % self.buffer_size)[
            step_layout.row_indices
        ]
        slot = self.register_sequence(printer.emit_table_tensor(slots, "slots"), "read")
        code = build_subscript(ring_buffer, [slot])
        if (output_indices == EXTERNAL_INDEX).any():
            flat_indices = np.broadcast_to(expr.flat_indices, output_indices.shape)
            external_access = FlatAccess(
                expr.name,
                np.where(
                    output_indices == EXTERNAL_INDEX, flat_indices, flat_indices[output_indices == EXTERNAL_INDEX][0]
                ),
            )
            external_code = align_axes(self.to_step_input(printer.emit_expression(external_access), statement), (0,))
            code = make_call("pt.where", make_call("pt.eq", slot, make_literal(EXTERNAL_INDEX)), external_code, code)
        return CodeValue(code, (0,), expr.shape)

    def emit_inputs(self, statement: Deterministic, ring_buffer: Code) -> dict[Expr, CodeValue]:
        with self.printer.use_layout(AxisLayout.from_statement(statement)):
            leaf_values = {
                leaf: self.emit_leaf(leaf, statement, ring_buffer)
                for leaf in dict.fromkeys(self.iter_leaves(self.expressions[statement]))
            }
        if self.step_layouts[statement].valid_mask.all():
            return leaf_values
        # Padding rows get the input 1.0, so that they cannot propagate NaN to the gradient.
        valid_mask = CodeValue(
            self.register_sequence(
                self.printer.emit_table_tensor(self.step_layouts[statement].valid_mask.astype(int), "real"), "real"
            ),
            (0,),
        )
        for leaf, value in leaf_values.items():
            if value.kind is not ValueKind.NUMBER:
                code = make_call(
                    "pt.where", align_axes(valid_mask, (0,), len(value.shape)), value.code, make_literal(1.0)
                )
                leaf_values[leaf] = CodeValue(code, (0,), value.shape)
        return leaf_values

    def emit_scan(self) -> None:
        printer, body = self.printer, self.printer.body
        step_function, ring_buffer = (
            body.name_allocator.allocate_name("step"),
            body.name_allocator.allocate_name("memory"),
        )
        inputs = {statement: self.emit_inputs(statement, make_name(ring_buffer)) for statement in self.step_layouts}
        write_slots = {
            statement: self.register_sequence(
                printer.emit_table_tensor(output_indices % self.buffer_size, "slots"), "write"
            )
            for statement, output_indices in self.output_indices.items()
        }
        results = []
        body.add_comment(
            "(a recursion: each step reads earlier results from a ring of memory, and writes its own there)"
        )
        parameters = map(make_name, [*self.sequences.values(), ring_buffer, *self.non_sequences])
        with body.open_suite(Suite("def", make_call(step_function, *parameters))):
            for statement, step_layout in self.step_layouts.items():
                with printer.use_layout(AxisLayout.create_flat(IterationSpace(step_layout.row_indices.shape[1]))):
                    printer.value_cache.update(inputs[statement])
                    result = body.share_code(
                        printer.emit_expression(self.expressions[statement]).code.call_method("ravel"), "result"
                    )
                results.append(result)
                body.add_assignment(
                    ring_buffer,
                    build_subscript(make_name(ring_buffer), [write_slots[statement]]).call_method("set", result),
                )
                body.common_subexpressions = {
                    code: variable
                    for code, variable in body.common_subexpressions.items()
                    if ring_buffer not in code.names
                }
            body.lines.append(Return(make_literal((make_name(ring_buffer), *results))))
        outputs = [body.name_allocator.allocate_name("steps") for _ in results]
        scan = make_call(
            "pytensor.scan",
            make_name(step_function),
            sequences=list(self.sequences),
            outputs_info=make_literal([make_call("pt.zeros", make_literal(self.buffer_size)), *[None] * len(results)]),
            non_sequences=list(self.non_sequences.values()),
            return_updates=False,
        )
        body.lines.append(CodeLine(("_", *outputs), scan))
        for (statement, step_layout), output in zip(self.step_layouts.items(), outputs, strict=True):
            row_offsets = np.empty(statement.iterations.row_count, np.intp)
            row_offsets[step_layout.row_indices[step_layout.valid_mask]] = np.flatnonzero(step_layout.valid_mask)
            with printer.use_layout(AxisLayout.from_statement(statement)):
                flat_code = make_name(output).call_method("reshape", make_literal((-1, *statement.target.shape)))
                code = build_subscript(
                    flat_code, [printer.emit_table(printer.layout.reshape_rows(row_offsets), "order")]
                )
                printer.emit_deterministic(statement, CodeValue(code, printer.layout.axes, statement.target.shape))
