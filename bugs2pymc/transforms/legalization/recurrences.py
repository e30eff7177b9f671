"""Legalize stochastic recurrences, as in state-space models, autoregressions and multi-arm trials."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bugs2pymc.analysis.element_reads import iterate_reads
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.ir.editing import (
    build_distribution_call,
    build_potential,
    filter_rows,
    format_target_names,
    get_density_statements,
)
from bugs2pymc.ir.expressions import Expr, FlatAccess, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.transforms.bounds import Side
from bugs2pymc.transforms.density_splitting import split_density
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram, build_recomputation

STATEMENT_DESCRIPTION = "a recurrence: the values are declared first, then their density"
# Heuristic: unrolling keeps the original parameterization, but compile time grows with the number of steps.
MAX_UNROLLED_STEPS = 24


def legalize_recurrences(
    graph: Graph, is_excluded: Callable[[StrongComponent, Graph], object] = lambda *_: False
) -> Rewrite | None:
    """Split each stochastic statement of a recurrence into a flat declaration and a potential, unless `is_excluded`.

    If continuous values bound each other, a flat declaration would leave support boundaries. Such a recurrence is
    unrolled by level up to `MAX_UNROLLED_STEPS`, and otherwise reparameterized by the gaps between its values.
    """
    replacements: dict[Statement, list[Statement]] = {}
    gaps = _GapReparameterization(graph)
    for component in schedule_statements(graph):
        stochastics = [statement for statement in component.statements if isinstance(statement, Stochastic)]
        if component.levels is None or not stochastics or is_excluded(component, graph):
            continue
        reads_component = build_dependency_predicate(component, graph)
        bounded_statements = [
            statement for statement in stochastics if _has_recurrent_bound(statement, reads_component)
        ]
        if bounded_statements and sum(len(np.unique(level)) for level in component.levels) <= MAX_UNROLLED_STEPS:
            for statement, rows in component.iterate_steps():
                replacements.setdefault(statement, []).append(statement.select_rows(rows))
            continue
        for statement in stochastics:
            if statement in bounded_statements:
                replacements[statement] = [
                    replacement
                    for split_statement in split_density(statement, graph, STATEMENT_DESCRIPTION)
                    for replacement in gaps.reparameterize_statement(split_statement)
                ]
            else:
                replacements[statement] = split_density(statement, graph, STATEMENT_DESCRIPTION, reads_component)
    if not replacements:
        return None
    new_graph = _promote_generated_ancestors(graph.replace_statements(replacements, *gaps.arrays))
    descriptions = (
        f"{format_target_names(statement for statement in replacements if isinstance(statement, Stochastic))}: "
        "a recurrence, with one joint density",
    )
    if not gaps.arrays:
        return Rewrite(new_graph, descriptions)
    forward_map = StatementProgram(replace(graph, arrays=new_graph.arrays), tuple(gaps.forward_statements))
    return Rewrite(
        new_graph, descriptions, build_recomputation(new_graph, gaps.recovery_statements), forward_map=forward_map
    )


def build_dependency_predicate(component: StrongComponent, graph: Graph) -> Callable[[Expr], bool]:
    """Return a predicate for whether an expression reads an unknown element that `component` defines."""
    # The last entry is for UNDEFINED_INDEX.
    in_component = np.array([*(statement in component.statements for statement in graph.statements), False])

    def reads_component(expr: Expr) -> bool:
        return any(
            in_component[reads.find_defining_statements(graph)].any()
            for reads in iterate_reads([expr], graph.definitions)
        )

    return reads_component


def _has_recurrent_bound(statement: Stochastic, reads_component: Callable[[Expr], bool]) -> bool:
    if statement.distribution.family.is_discrete or statement.target.shape:
        return False
    bounds = (
        bound
        for side in Side
        for bound in (side.get_bound(statement.distribution), side.get_support_argument(statement.distribution))
    )
    return any(bound is not None and reads_component(bound) for bound in bounds)


@dataclass
class _GapReparameterization:
    """Reparameterizes flat nodes by the distance from their one bound, or by the fraction of their interval."""

    graph: Graph
    arrays: list[Array] = field(default_factory=list)
    recovery_statements: list[Deterministic] = field(default_factory=list)
    forward_statements: list[Deterministic] = field(default_factory=list)  # compute the gaps from the values

    def reparameterize_statement(self, statement: Statement) -> list[Statement]:
        if not isinstance(statement, Stochastic):
            return [statement]
        name = self.graph.make_unique_name(f"{statement.target.name}_gap{len(self.arrays) + 1}")
        self.arrays.append(Array(name, np.full(statement.iterations.row_count, np.nan)))
        gap = FlatAccess(name, np.arange(statement.iterations.row_count))
        lower, upper = statement.distribution.lower, statement.distribution.upper
        base = upper if lower is None else lower
        assert base is not None
        is_two_sided = lower is not None and upper is not None
        width = (
            build_call("-", upper, base)
            if is_two_sided and upper is not None
            else make_scalar(-1 if lower is None else 1)
        )
        value = build_call("+", base, build_call("*", width, gap))
        deterministic = Deterministic(
            target=statement.target,
            value=value,
            iterations=statement.iterations,
            syntax_node=statement.syntax_node,
            note=STATEMENT_DESCRIPTION,
        )
        self.recovery_statements.append(deterministic)
        self.forward_statements.append(
            replace(deterministic, target=gap, value=build_call("/", build_call("-", statement.target, base), width))
        )
        distribution = build_distribution_call(
            "dflat", lower=make_scalar(0), upper=make_scalar(1) if is_two_sided else None
        )
        jacobian = (
            [build_potential(statement, build_call("log", width), "jacobian", STATEMENT_DESCRIPTION)]
            if is_two_sided
            else []
        )
        return [replace(statement, target=gap, distribution=distribution), deterministic, *jacobian]


def _promote_generated_ancestors(graph: Graph) -> Graph:
    """Make generated rows latent if a density now depends on them."""
    if not (generated_statements := graph.get_stochastic(Role.GENERATED)):
        return graph
    ancestor_rows = find_ancestors(
        graph, [expr for statement in get_density_statements(graph) for expr in statement.inputs]
    ).row_masks
    replacements: dict[Statement, list[Statement]] = {}
    for statement in generated_statements:
        if (rows := ancestor_rows[statement]).any():
            replacements[statement] = [
                *filter_rows(replace(statement, role=Role.LATENT), rows),
                *filter_rows(statement, ~rows),
            ]
    return graph.replace_statements(replacements)
