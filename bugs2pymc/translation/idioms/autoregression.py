"""A normal recurrence that is affine in its earlier values as `pm.GaussianRandomWalk` or `pm.AR`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc import library
from bugs2pymc.codegen.axis_layout import AxisLayout
from bugs2pymc.ir.editing import find_definitions
from bugs2pymc.ir.expressions import Call, Expr, Ref, make_scalar
from bugs2pymc.ir.graph import Graph, IterationSpace, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.code import CallCode, make_call
from bugs2pymc.semantics.resolver import make_full_axis_index
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.idioms.markov_chain import complete_recurrence, find_recurrences
from bugs2pymc.translation.idioms.standard_deviation import match_standard_deviation
from bugs2pymc.translation.ordering import find_parents
from bugs2pymc.translation.statement_printer import StatementPrinter
from bugs2pymc.translation.stochastic_recurrences import StochasticRecurrence

INTERCEPT = 0  # the key of the constant term among the lags
ONE = make_scalar(1)


@dataclass(frozen=True, eq=False)
class AutoregressionMatch(Match):
    recurrence: StochasticRecurrence
    coefficients: Mapping[int, Expr]  # by lag
    initial_statement: Stochastic | None  # if None, the first step of the recurrence is the initial distribution


class AutoregressionIdiom(Idiom):
    def find_matches(self, graph: Graph) -> Iterator[Match]:
        for recurrence in find_recurrences(graph):
            family = recurrence.distribution.family
            if (
                family is not library.find_distribution("dnorm", 2)
                or recurrence.updates
                or len(recurrence.layout.axes) > 1
            ):
                continue
            mean, precision = recurrence.distribution.args
            coefficients = _find_coefficients(mean, recurrence)
            if (
                not coefficients
                or recurrence.reads_state(precision)
                or any(map(recurrence.varies_by_step, (precision, *coefficients.values())))
            ):
                continue
            initial_statement = _find_initial_statement(recurrence, max(coefficients), graph)
            if initial_statement or max(coefficients) == 1:
                statements = (*recurrence.component.statements, *filter(None, [initial_statement]))
                yield AutoregressionMatch(statements, recurrence, coefficients, initial_statement)

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        assert isinstance(match, AutoregressionMatch)
        recurrence, statement = match.recurrence, match.recurrence.statement
        if match.initial_statement:
            printer.emit_comment(match.initial_statement)
        printer.emit_comment(statement, separates=not match.initial_statement)
        first_step = match.initial_statement or replace(statement, distribution=recurrence.distribution).select_rows(
            recurrence.step_rows[0]
        )
        with printer.use_grid(first_step, layout := AxisLayout.from_statement(first_step)):
            init_dist = printer.emit_base_distribution(first_step.distribution, layout.axes)
        with printer.use_grid(statement, recurrence.layout):
            declaration = _emit_process(match, printer).add_arguments(init_dist=init_dist)
            if not match.initial_statement:
                printer.declare_variable(statement, declaration)
        if match.initial_statement:
            name, shape = statement.target.name, printer.graph.arrays[statement.target.name].shape
            entire_array = replace(
                statement, iterations=IterationSpace(), target=Ref(name, shape, (make_full_axis_index(shape[0]),))
            )
            printer.segment_counts[name] = 1
            with printer.use_grid(entire_array, AxisLayout(entire_array.iterations)):
                printer.declare_variable(entire_array, declaration)
        complete_recurrence(recurrence, printer)


def _emit_process(match: AutoregressionMatch, printer: StatementPrinter) -> CallCode:
    distribution, order = match.recurrence.distribution, max(match.coefficients)
    codes = {lag: printer.emit_argument(coefficient).code for lag, coefficient in match.coefficients.items()}
    scale = match_standard_deviation(distribution, printer.graph)
    if order == 1 and match.coefficients[1] is ONE:
        sigma = printer.emit_argument(scale or build_call("^", distribution.args[1], make_scalar(-0.5))).code
        return make_call(
            "pm.GaussianRandomWalk", **({"mu": codes[INTERCEPT]} if INTERCEPT in codes else {}), sigma=sigma
        )
    return make_call(
        "pm.AR",
        rho=[codes.get(lag, 0.0) for lag in range(INTERCEPT not in codes, order + 1)],
        **{"sigma" if scale else "tau": printer.emit_argument(scale or distribution.args[1]).code},
        constant=INTERCEPT in codes,
    )


def _find_coefficients(expr: Expr, recurrence: StochasticRecurrence) -> dict[int, Expr] | None:
    """Return the coefficient of each lag in `expr`, and any intercept; None if `expr` is not affine."""
    if expr in recurrence.lagged_accesses:
        return {recurrence.lagged_accesses[expr][1]: ONE}
    if not recurrence.reads_state(expr):
        return {INTERCEPT: expr}
    if not isinstance(expr, Call) or expr.function.name not in ("+", "-", "*", "/"):
        return None
    operator, (left, right) = expr.function.name, (_find_coefficients(arg, recurrence) for arg in expr.args)
    if not left or not right:
        return None
    if operator in "+-":
        for lag, term in right.items():
            left[lag] = (
                build_call(operator, left[lag], term)
                if lag in left
                else term
                if operator == "+"
                else build_call("neg", term)
            )
        return left
    if operator == "*" and left.keys() == {INTERCEPT}:
        return {
            lag: left[INTERCEPT] if term is ONE else build_call("*", left[INTERCEPT], term)
            for lag, term in right.items()
        }
    if right.keys() != {INTERCEPT}:
        return None
    return {
        lag: right[INTERCEPT] if term is ONE and operator == "*" else build_call(operator, term, right[INTERCEPT])
        for lag, term in left.items()
    }


def _find_initial_statement(recurrence: StochasticRecurrence, order: int, graph: Graph) -> Stochastic | None:
    """Return the statement for the first `order` elements, if it can form one variable with the recurrence."""
    statement = recurrence.statement
    array = graph.arrays[statement.target.name]
    definitions = list(find_definitions(graph, array.name, np.arange(order)))
    if (
        len(array.shape) != 1
        or len(definitions) != 1
        or not np.array_equal(statement.target.flat_indices, np.arange(order, array.size))
    ):
        return None
    candidate, member_indices, _ = definitions[0]
    if not (
        isinstance(candidate, Stochastic)
        and candidate.role is statement.role
        and len(member_indices) == order
        and not candidate.target.shape
        and not candidate.distribution.is_bounded
        and candidate.distribution.family.location_scale is not None
        and candidate.distribution.family.support == statement.distribution.family.support
    ):
        return None
    members = {candidate, *recurrence.component.statements}
    pending = {parent for member in members for parent in find_parents(member, graph)} - members
    ancestors = set(pending)
    while pending:
        pending = {parent for ancestor in pending for parent in find_parents(ancestor, graph)} - ancestors
        ancestors |= pending
    return None if candidate in ancestors else candidate
