"""Print statements into a nested function, whose arrays are plain tensors."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from bugs2pymc.codegen.source_tree import Line
from bugs2pymc.translation.statement_printer import StatementPrinter


@contextmanager
def use_local_scope(printer: StatementPrinter, lines: list[Line], local_names: Collection[str]) -> Iterator[None]:
    """Print into `lines`, where the arrays `local_names` are not PyMC variables. Afterwards, restore all arrays."""
    state = printer.arrays, printer.user_arrays, printer.pending_segment_counts, printer.counter_values
    tensor_counters, has_discrete_recurrence = set(printer.tensor_counters), printer.has_discrete_recurrence
    printer.arrays, printer.user_arrays = dict(printer.arrays), set(printer.user_arrays).difference(local_names)
    printer.pending_segment_counts, printer.counter_values = printer.pending_segment_counts.copy(), {}
    with printer.body.collect_lines(lines):
        yield
    printer.arrays, printer.user_arrays, printer.pending_segment_counts, printer.counter_values = state
    printer.tensor_counters, printer.has_discrete_recurrence = tensor_counters, has_discrete_recurrence
    printer.previous_statement = None
