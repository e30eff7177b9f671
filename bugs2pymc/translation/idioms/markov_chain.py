"""A stochastic recurrence as a `pm.CustomDist` with one `scan`, from which PyMC derives both draws and density."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.codegen.axis_layout import AxisLayout, CodeValue, cast_to_float
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.codegen.source_tree import CodeLine, Line, Return, Suite, find_read_names
from bugs2pymc.ir.editing import build_distribution_call
from bugs2pymc.ir.expressions import Const, Expr, Ref, get_children, select_expr_rows
from bugs2pymc.ir.graph import Graph, Statement, Stochastic
from bugs2pymc.library.code import CallCode, Code, make_call, make_literal, make_name
from bugs2pymc.translation import loops
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.statement_printer import StatementPrinter
from bugs2pymc.translation.stochastic_recurrences import (
    SUPPORT_TRANSFORMS,
    Definition,
    StochasticRecurrence,
    match_stochastic_recurrence,
)
from bugs2pymc.translation.unrolling import emit_component


@dataclass(frozen=True, eq=False)
class RecurrenceMatch(Match):
    recurrence: StochasticRecurrence


def find_recurrences(graph: Graph) -> Iterator[StochasticRecurrence]:
    return filter(None, (match_stochastic_recurrence(component, graph) for component in schedule_statements(graph)))


def complete_recurrence(recurrence: StochasticRecurrence, printer: StatementPrinter) -> None:
    """Emit the other statements of the component, which the declared variable determines, and note fixed bounds."""
    if loops.find_grid_axes(recurrence.layout, printer.sizes, require_symbolic=True) is None:
        printer.hardcoded_nodes.append(recurrence.statement.target.name)
    emit_determined_statements(recurrence.statement, recurrence.component.statements, printer)


def emit_determined_statements(statement: Stochastic, members: Sequence[Statement], printer: StatementPrinter) -> None:
    """Emit the `members` of a recurrence other than `statement`, whose values the printer has."""
    declaration = replace(statement, distribution=build_distribution_call("dflat"))
    for component in schedule_statements(printer.graph.replace_statements({statement: [declaration]})):
        if component.statements[0] in members:
            emit_component(printer, component)


def build_transform_keyword(statement: Stochastic) -> dict[str, Code]:
    """Return the transform of the family's own class, which a `pm.CustomDist` does not infer."""
    family = statement.distribution.family
    transform = None if family.is_discrete else SUPPORT_TRANSFORMS[family.support.lower, family.support.upper]
    return {"default_transform": make_name(f"pm.distributions.transforms.{transform}")} if transform else {}


class MarkovChainIdiom(Idiom):
    def find_matches(self, graph: Graph) -> Iterator[Match]:
        for recurrence in find_recurrences(graph):
            yield RecurrenceMatch(recurrence.component.statements, recurrence)

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        assert isinstance(match, RecurrenceMatch)
        _ScanEmitter(match.recurrence, printer).emit_variable()
        complete_recurrence(match.recurrence, printer)


class _ScanEmitter:
    """The step function shadows the variables that it reads, so that its formulas keep their BUGS names."""

    def __init__(self, recurrence: StochasticRecurrence, printer: StatementPrinter) -> None:
        self.recurrence, self.printer = recurrence, printer
        self.sources: list[Definition] = [recurrence.statement, *recurrence.updates]
        self.sequences: dict[Code, Code] = {}  # the parameter for each
        self.is_discrete = recurrence.distribution.family.is_discrete

    def allocate_name(self, array: str, suffix: str) -> Code:
        return make_name(self.printer.body.name_allocator.allocate_name(to_identifier(f"{array} {suffix}")))

    def emit_variable(self) -> None:
        recurrence, printer, statement = self.recurrence, self.printer, self.recurrence.statement
        printer.emit_comment(statement)
        initial_states = {source: self.emit_initial_state(source) for source in self.sources}
        with printer.use_grid(statement, recurrence.layout):
            step, constants = self.emit_step_function()
            parameters = {
                source: self.allocate_name(source.target.name, "initial")
                for source, state in initial_states.items()
                if state
            }
            outputs_info: list[Code | None] = []
            for source in self.sources:
                _, lag = recurrence.find_deepest_access(source) or (None, 0)
                taps = {"initial": parameters[source], "taps": make_literal([*range(-lag, 0)])} if lag > 1 else None
                outputs_info.append(make_literal(taps) if taps else parameters.get(source))
            options = {"sequences": [*self.sequences.values()], "non_sequences": constants}
            scan = make_call(
                "pytensor.scan",
                step.code.callee if isinstance(step.code, CallCode) else step.code,
                outputs_info=[*outputs_info, make_call("pt.random.shared_rng", seed=None)],
                **{keyword: make_literal([*codes]) for keyword, codes in options.items() if codes},
                n_steps=printer.emit_extents()[0],
                return_updates=False,
            )
            function_name = self.allocate_name(statement.target.name, "dist")
            signature = make_call(
                function_name, *parameters.values(), *self.sequences.values(), *constants, make_name("size")
            )
            printer.body.lines += [step, Suite("def", signature, [Return(scan[0])])]
            declaration = make_call(
                "pm.CustomDist",
                *filter(None, initial_states.values()),
                *self.sequences,
                *constants,
                dist=function_name,
                **build_transform_keyword(statement),
            )
            printer.declare_variable(statement, declaration)

    def emit_initial_state(self, source: Definition) -> Code | None:
        """Emit the values that the first steps read in place of earlier results of `source`, if any."""
        if not (deepest_access := self.recurrence.find_deepest_access(source)):
            return None
        printer, (access, lag), codes = self.printer, deepest_access, []
        for rows in self.recurrence.step_rows[:lag]:
            first_step = self.recurrence.statement.select_rows(np.sort(rows))
            with printer.use_grid(first_step, AxisLayout.from_statement(first_step)):
                value = printer.broadcast_to_layout(
                    printer.to_tensor(printer.emit_expression(select_expr_rows(access, np.sort(rows))))
                )
                is_integer = self.is_discrete and source is self.recurrence.statement
                codes.append((printer.cast_to_integer(access, value) if is_integer else cast_to_float(value)).code)
        return codes[0] if lag == 1 else make_call("pt.stack", [*codes])

    def emit_step_function(self) -> tuple[Suite, list[Code]]:
        """Return the definition of the step, and the tensors that it reads in every step."""
        recurrence, printer, statement = self.recurrence, self.printer, self.recurrence.statement
        batch_axes, rng = recurrence.layout.axes[1:], make_name("rng")
        states: dict[tuple[Definition, int], Code] = {}
        for source in self.sources:
            _, max_lag = recurrence.find_deepest_access(source) or (None, 0)
            for lag in range(max_lag, 0, -1):
                states[source, lag] = self.allocate_name(source.target.name, f"lag{lag}" if max_lag > 1 else "previous")
        state_parameters = [*states.values()]
        states[statement, 0] = result = self.allocate_name(statement.target.name, "new")
        for expr in (*recurrence.distribution.args, *recurrence.updates.values()):
            self.register_sequences(expr)
        for access, key in recurrence.lagged_accesses.items():
            printer.value_cache[access] = CodeValue(
                states[key], batch_axes, access.shape, is_integer=self.is_discrete and key[0] is statement
            )
        lines: list[Line] = []
        counter_values = dict(printer.counter_values)
        with printer.body.collect_lines(lines):
            draw = printer.emit_base_distribution(recurrence.distribution, batch_axes)
            assert draw is not None
            lines.append(CodeLine((rng.text, result.text), draw.add_arguments(rng=rng, return_next_rng=True)))
            updates = [cast_to_float(printer.emit_expression(value)).code for value in recurrence.updates.values()]
            lines.append(Return(make_literal((result, *updates, rng))))
        printer.counter_values = counter_values
        tensor_names = {value.code.text for value in (*printer.arrays.values(), *printer.data_tensors.values())}
        constants = [make_name(name) for name in sorted(find_read_names(lines) & tensor_names)]
        signature = make_call(
            self.allocate_name(statement.target.name, "step"),
            *self.sequences.values(),
            *state_parameters,
            rng,
            *constants,
        )
        return Suite("def", signature, lines), constants

    def register_sequences(self, expr: Expr) -> None:
        """Replace each access or constant in `expr` that differs between steps by a parameter of the step."""
        printer = self.printer
        if expr in self.recurrence.lagged_accesses or not self.recurrence.varies_by_step(expr):
            return
        if not isinstance(expr, Const | Ref) or self.recurrence.reads_state(expr):
            for child in get_children(expr):
                self.register_sequences(child)
            return
        value = printer.to_tensor(printer.emit_expression(expr))
        if value.axes[:1] == (0,):
            formula = expr.source_expr if isinstance(expr, Const) else expr
            if value.code not in self.sequences:
                self.sequences[value.code] = self.allocate_name(
                    formula.name if isinstance(formula, Ref) else "term", self.recurrence.layout.counters[0]
                )
            printer.value_cache[expr] = replace(value, code=self.sequences[value.code], axes=value.axes[1:])
