"""Emit a short recurrence as a Python `for` loop. This unrolls the PyTensor graph, so a long one needs a scan."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from bugs2pymc.analysis.scheduling import StrongComponent
from bugs2pymc.codegen.axis_layout import AxisLayout
from bugs2pymc.codegen.recurrence import Recurrence, emit_recurrence
from bugs2pymc.codegen.source_tree import CodeLine, Suite
from bugs2pymc.ir.expressions import Call, Expr, collect_accesses, map_children
from bugs2pymc.ir.graph import Deterministic, Graph
from bugs2pymc.library.code import Code, make_binary, make_call, make_name
from bugs2pymc.translation import loops
from bugs2pymc.translation.idioms.masked_range import match_masked_range
from bugs2pymc.translation.loops import LoopAxis
from bugs2pymc.translation.row_merging import is_symbolic
from bugs2pymc.translation.statement_printer import StatementPrinter

# A heuristic that trades the readability of a loop against the compile time of the unrolled graph.
MAX_UNROLLED_ITERATIONS = 50


def emit_component(printer: StatementPrinter, component: StrongComponent) -> None:
    """Emit a single statement or a deterministic recurrence."""
    if component.levels is None:
        printer.emit_statement(component.statements[0])
    else:
        recurrence = Recurrence(component, printer.graph)
        emit_recurrence(printer, recurrence, partial(try_emit_loop, printer, recurrence))


def find_step_counter(recurrence: Recurrence, max_step_count: int = MAX_UNROLLED_ITERATIONS) -> str | None:
    """Return the counter of a loop that carries every dependency, if all statements are formulas in the same loops."""
    statements, space = recurrence.statements, recurrence.statements[0].iterations
    if not all(
        statement.iterations.loops == space.loops
        and statement.iterations.row_count == space.row_count
        and all(np.array_equal(statement.iterations.counters[name], space.counters[name]) for name in space.counters)
        and is_symbolic(space, statement.target, _remove_range_tables(statement.value, statement, recurrence.graph))
        for statement in statements
    ):
        return None
    for counter, column in space.counters.items():
        # The time at which each row is written, if each iteration runs the statements in order.
        times = [column * len(statements) + index for index in range(len(statements))]
        element_times = [time.repeat(prod(s.target.shape)) for s, time in zip(statements, times, strict=True)]
        write_times = np.concatenate([*element_times, [-np.inf]])  # the last entry is for external elements
        if np.ptp(column) < max_step_count and all(
            (write_times[recurrence.find_source_indices(access, space.row_count)] < time[:, None]).all()
            for statement, time in zip(statements, times, strict=True)
            for access in collect_accesses(statement.value)
        ):
            return counter
    return None


def _remove_range_tables(expr: Expr, statement: Deterministic, graph: Graph) -> Expr:
    """Replace the arguments of each masked range by the formulas from which it is printed."""
    if isinstance(expr, Call) and (masked_range := match_masked_range(expr, statement, graph)):
        return replace(expr, args=masked_range.operands)
    return map_children(expr, lambda child: _remove_range_tables(child, statement, graph))


def try_emit_loop(printer: StatementPrinter, recurrence: Recurrence) -> bool:
    """Emit a loop and return True if the statements share their loops and one loop carries every dependency."""
    statements, counter = recurrence.statements, find_step_counter(recurrence)
    layout = AxisLayout.from_statement(statements[0])
    axes = loops.find_grid_axes(layout, printer.sizes, require_symbolic=True)
    variables = [*map(printer.sizes.get_counter_name, statements[0].iterations.counters)]
    ragged_indices = (
        None if axes or len(variables) < 2 else loops.match_ragged_loops(statements[0], printer.sizes, variables)
    )
    if counter is None or not (ragged_indices or (axes and counter in layout.counters)):
        return False
    for statement in statements:
        printer.initialize_array(statement.target.name, in_loop=True)
    printer.counter_values = {}
    if ragged_indices:
        _emit_ragged_loop(printer, statements, counter, ragged_indices)
    elif axes:
        _emit_grid_loop(printer, statements, counter, axes[layout.counters.index(counter)])
    printer.counter_values = {}
    for statement in statements:
        printer.complete_segment(statement.target.name)
    return True


def _emit_grid_loop(printer: StatementPrinter, statements: list[Deterministic], counter: str, axis: LoopAxis) -> None:
    column = statements[0].iterations.counters[counter]
    loop_range = make_call("range", axis.first.code, (axis.last + 1).code)
    with printer.body.open_suite(Suite("for", loop_range, target=printer.sizes.get_counter_name(counter))):
        printer.active_counter = counter
        for statement in statements:
            first_iteration = statement.select_rows(np.flatnonzero(column == column.min()))
            with printer.use_grid(first_iteration, AxisLayout.from_statement(first_iteration)):
                printer.assign_segment(first_iteration, printer.emit_expression(first_iteration.value))
        printer.active_counter = None


def _emit_ragged_loop(printer: StatementPrinter, statements: list[Deterministic], counter: str, indices: Code) -> None:
    """In each iteration, the counter variables hold the rows that have one value of `counter`."""
    body, counters = printer.body, [*statements[0].iterations.counters]
    variables = tuple(map(printer.sizes.get_counter_name, counters))
    rows, step = body.share_code(indices, "rows"), make_name(body.name_allocator.allocate_name("step"))
    column = rows[counters.index(counter)]
    with body.open_suite(Suite("for", make_call("np.unique", column), target=step.text)):
        body.lines.append(CodeLine(variables, rows[:, make_binary(column, "==", step)], trailing_comment="from 0"))
        printer.loop_axes, printer.tensor_counters = None, printer.tensor_counters - set(variables)
        for statement in statements:
            printer.set_statement(statement)
            with printer.use_layout(AxisLayout.create_flat(statement.iterations)):
                printer.assign_segment(statement, printer.emit_expression(statement.value))
