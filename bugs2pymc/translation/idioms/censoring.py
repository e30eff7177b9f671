"""Censored values as observations: of one `pm.Censored` together with the exact values, wherever possible."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from bugs2pymc.codegen.axis_layout import (
    AxisLayout,
    align_axes,
)
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    LogMass,
    Ref,
    map_children,
)
from bugs2pymc.ir.graph import Graph, Potential, Role, Stochastic
from bugs2pymc.library.code import Code, make_call, make_literal, make_name
from bugs2pymc.syntax import tree
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.idioms.truncation import has_exact_tails
from bugs2pymc.translation.row_merging import expand_rows, expand_statement, is_symbolic
from bugs2pymc.translation.statement_printer import StatementPrinter


@dataclass(frozen=True, eq=False)
class CensoringMatch(Match):
    potentials: Mapping[Potential, DistributionCall]
    observed_statement: Stochastic | None


class CensoringIdiom(Idiom):
    def find_matches(self, graph: Graph) -> Iterator[Match]:
        groups: defaultdict[int, dict[Potential, DistributionCall]] = defaultdict(dict)
        for statement in graph.statements:
            match statement:
                case Potential(value=LogMass(distribution), syntax_node=tree.Stochastic() as relation) if all(
                    isinstance(bound, Const) for bound in distribution.operands[len(distribution.args) :]
                ):
                    groups[id(relation)][statement] = distribution
        for key, potentials in groups.items():
            observed, latent = (
                [statement for statement in graph.get_stochastic(role) if id(statement.syntax_node) == key]
                for role in (Role.OBSERVED, Role.LATENT)
            )
            if len(observed) == 1:
                yield CensoringMatch((*observed, *potentials), potentials, observed[0])
            elif observed or not latent:  # bounds on a latent node alone constrain a prior
                yield CensoringMatch(tuple(potentials), potentials, None)

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        assert isinstance(match, CensoringMatch)
        if match.observed_statement:
            if _try_emit_single_variable(match.observed_statement, match.potentials, printer):
                return
            printer.emit_statement(match.observed_statement)
        for potential in match.potentials:
            printer.emit_comment(potential)
            reordered_potential, layout = printer.choose_layout(potential)
            assert isinstance(reordered_potential, Potential)
            with printer.use_layout(layout):
                _emit_censored_rows(reordered_potential, printer)


def is_censoring_exact(distribution: DistributionCall) -> bool:
    """Return whether `pm.Censored` is exact for a value known to lie beyond one bound."""
    return (
        not distribution.family.is_discrete
        and (distribution.lower is None) != (distribution.upper is None)
        and has_exact_tails(distribution)
    )


def _emit_censored_rows(potential: Potential, printer: StatementPrinter) -> None:
    assert isinstance(potential.value, LogMass)
    distribution, axes = potential.value.distribution, printer.layout.axes
    label = printer.names.label_allocator.allocate_name(potential.name.rstrip("_"))
    if is_censoring_exact(distribution):
        _, lower, upper = printer.emit_arguments_and_bounds(distribution, axes)
        bound = printer.broadcast_to_layout(printer.emit_argument(distribution.operands[-1])).code
        # A value above the bound is recorded at the bound, so `lower` and `upper` are swapped.
        base_distribution = printer.emit_base_distribution(distribution, axes)
        variable = make_call("pm.Censored", label, base_distribution, lower=upper, upper=lower, observed=bound)
    else:
        probability = make_call("pt.exp", align_axes(printer.emit_expression(potential.value), axes))
        ones = make_call("pt.ones", tuple(printer.emit_extents()), dtype=make_name("int")) if axes else make_literal(1)
        variable = make_call("pm.Bernoulli", label, p=probability, observed=ones)
    printer.body.add_side_effect(variable)


def _try_emit_single_variable(
    observed_statement: Stochastic, potentials: Mapping[Potential, DistributionCall], printer: StatementPrinter
) -> bool:
    """Emit the exact and the censored rows as one variable if the data show which are which; return whether they do."""
    graph, array = printer.graph, observed_statement.target.name
    statement = expand_statement(observed_statement, list(potentials), graph)
    if statement is None or statement.distribution.is_bounded:
        return False
    sides: dict[str, tuple[Code, Expr]] = {}
    for potential, distribution in potentials.items():
        bound, side = distribution.operands[-1], "lower" if distribution.lower is None else "upper"
        if side in sides or not is_censoring_exact(distribution) or not is_symbolic(potential.iterations, bound):
            return False
        target = map_children(
            observed_statement.target, partial(expand_rows, iteration_space=potential.iterations, graph=graph)
        )
        assert isinstance(target, Ref)
        if (mask := printer.emit_element_mask(array, target.flat_indices)) is None:
            return False
        sides[side] = mask, expand_rows(bound, statement.iterations, graph)
    layout = AxisLayout.from_statement(statement)
    if not layout.counters:
        return False
    with printer.use_grid(statement, layout):
        if not printer.covers_entire_array(statement):
            return False
        printer.emit_comment(observed_statement)
        observed_values = printer.get_data_tensor(array).code
        limits: dict[str, Code] = {}
        for side, (mask, bound) in sorted(sides.items()):
            bound_code = align_axes(printer.emit_argument(bound), layout.axes)
            limits[side] = make_call("pt.where", mask, bound_code, -np.inf if side == "lower" else np.inf)
            observed_values = make_call("pt.where", mask, bound_code, observed_values)
        printer.body.add_side_effect(
            make_call(
                "pm.Censored",
                printer.allocate_segment_label(observed_statement),
                printer.emit_base_distribution(statement.distribution, layout.axes),
                **limits,
                observed=observed_values,
                **printer.build_shape_keywords(statement),
            )
        )
    return True
