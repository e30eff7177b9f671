"""A ragged or partly observed recurrence as a function from its values to their conditional distributions."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.codegen.axis_layout import CodeValue
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.codegen.source_tree import Line, Return, Suite, find_read_names
from bugs2pymc.ir.editing import broadcast_rows
from bugs2pymc.ir.expressions import Const, LoopCounter, Ref, collect_accesses
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Stochastic
from bugs2pymc.library.code import CallCode, Code, make_call, make_name, make_runtime_name
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.idioms.markov_chain import build_transform_keyword, emit_determined_statements
from bugs2pymc.translation.inputs import walk_unfolded
from bugs2pymc.translation.local_scope import use_local_scope
from bugs2pymc.translation.statement_printer import StatementPrinter
from bugs2pymc.translation.stochastic_recurrences import has_scan_form, match_stochastic_recurrence

NO_STEP = -np.inf


@dataclass(frozen=True, eq=False)
class IrregularRecurrence(Match):
    statement: Stochastic
    counter: str  # each row depends only on rows with a lower value of this counter


def match_irregular_recurrence(component: StrongComponent, graph: Graph) -> IrregularRecurrence | None:
    """Match a continuous recurrence with one `~`. PyMC's Gibbs steps need a discrete one to be a Bernoulli variable."""
    match [statement for statement in component.statements if not isinstance(statement, Deterministic)]:
        case [Stochastic() as statement] if statement.role is not Role.OBSERVED and not statement.target.shape:
            lagged_counters = _find_lagged_counters(statement)
        case _:
            return None
    # If no two missing values are adjacent, the rows of a series are independent, but only for these data.
    is_partly_observed = any(
        other.syntax_node is statement.syntax_node for other in graph.get_stochastic(Role.OBSERVED)
    )
    if (
        (component.levels is None and not (is_partly_observed and lagged_counters))
        or statement.distribution.family.is_discrete
        or not has_scan_form(statement)
        or match_stochastic_recurrence(component, graph)
    ):
        return None
    for counter in [*lagged_counters, *reversed([*statement.iterations.counters])]:
        if _is_ordered_by(statement.iterations.counters[counter], statement, component, graph):
            return IrregularRecurrence(component.statements, statement, counter)
    return None


def count_irregular_recurrences(graph: Graph) -> int:
    """Count the unobserved statements of recurrences that are neither a PyMC class nor one `scan`."""
    flat_count = sum(s.split_source is not None for s in graph.get_stochastic(Role.LATENT, Role.GENERATED))
    return flat_count + len(list(IrregularRecurrenceIdiom().find_matches(graph)))


def _find_lagged_counters(statement: Stochastic) -> list[str]:
    """Return each counter that indexes the target on an axis along which `statement` reads earlier elements."""
    if not isinstance(target := statement.target, Ref):
        return []
    refs = [node for node in walk_unfolded(*statement.inputs) if isinstance(node, Ref) and node.name == target.name]
    return [
        index.source_expr.name
        for ref in refs
        for index, read_index in zip(target.indices, ref.indices, strict=True)
        if isinstance(index, Const) and isinstance(index.source_expr, LoopCounter)
        if isinstance(read_index, Const) and not read_index.shape and (read_index.value < index.value).all()
    ]


def _is_ordered_by(steps: np.ndarray, statement: Stochastic, component: StrongComponent, graph: Graph) -> bool:
    """Return whether each row of `statement` depends only on rows with lower `steps`."""
    definitions = [member for member in component.statements if isinstance(member, Deterministic | Stochastic)]
    last_steps = {s.target.name: np.full(graph.arrays[s.target.name].size, NO_STEP) for s in definitions}
    read_indices = {
        member: [
            (access.name, broadcast_rows(access.get_candidate_indices(), member.iterations.row_count))
            for access in collect_accesses(*member.inputs)
            if access.name in last_steps
        ]
        for member in component.statements
    }
    written_indices = {member: member.target.get_candidate_indices() for member in definitions}
    for member, rows in component.iterate_steps():
        assert isinstance(member, Deterministic | Stochastic)
        columns = [last_steps[name][indices[rows]].max(axis=1) for name, indices in read_indices[member]]
        read_steps = np.max([np.full(len(rows), NO_STEP), *columns], axis=0)
        if member is statement and (read_steps >= steps[rows]).any():
            return False
        row_steps = steps[rows] if member is statement else read_steps
        last_steps[member.target.name][written_indices[member][rows]] = row_steps[:, None]
    return bool(steps.min() >= 1)


class IrregularRecurrenceIdiom(Idiom):
    def find_matches(self, graph: Graph) -> Iterator[Match]:
        return filter(None, (match_irregular_recurrence(component, graph) for component in schedule_statements(graph)))

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        assert isinstance(match, IrregularRecurrence)
        name, allocate_name = match.statement.target.name, printer.body.name_allocator.allocate_name
        function, values = (make_name(allocate_name(to_identifier(f"{name} {word}"))) for word in ("given", "values"))
        printer.emit_comment(match.statement)
        lines: list[Line] = []
        local_names = {member.target.name for member in match.statements if isinstance(member, Deterministic)} | {name}
        with use_local_scope(printer, lines, local_names):
            statement, layout = printer.choose_layout(match.statement)
            assert isinstance(statement, Stochastic)
            with printer.use_layout(layout):
                printer.emit_segment(statement, CodeValue(values, layout.axes))
            emit_determined_statements(match.statement, match.statements, printer)
            statement, layout = printer.choose_layout(match.statement)
            assert isinstance(statement, Stochastic)
            with printer.use_layout(layout):
                conditional = printer.emit_base_distribution(statement.distribution, layout.axes)
            assert conditional is not None
            lines.append(Return(_forward_keywords(conditional)))
        tensors = [value.code for value in (*printer.arrays.values(), *printer.data_tensors.values())]
        tensor_names = {code.text for code in (*tensors, *printer.missing_masks.values())}
        params = [make_name(variable) for variable in sorted(find_read_names(lines) & tensor_names)]
        printer.body.lines.append(Suite("def", _forward_keywords(make_call(function, values, *params)), lines))
        printer.previous_statement = match.statement
        statement, layout = printer.choose_layout(match.statement)
        assert isinstance(statement, Stochastic)
        with printer.use_layout(layout):
            counter = Const(statement.iterations.counters[match.counter].astype(float), LoopCounter(match.counter))
            steps = printer.broadcast_to_layout(printer.emit_offset_constant(counter, -1)).code
            callee, keywords = make_runtime_name("create_recurrence"), build_transform_keyword(statement)
            printer.declare_variable(statement, make_call(callee, function, steps, *params, **keywords))
        emit_determined_statements(match.statement, match.statements, printer)


def _forward_keywords(call: CallCode) -> Code:
    """Return `call` with a final `**kwargs`."""
    assert isinstance(call.node, ast.Call)
    keywords = [*call.node.keywords, ast.keyword(None, ast.Name("kwargs"))]
    return Code(ast.Call(call.node.func, call.node.args, keywords), call.dependencies)
