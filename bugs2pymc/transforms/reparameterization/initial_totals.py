"""Samples vague initial population sizes as a total and its parts, where a count observes them together.

The data then fix only their sum. That is a straight ridge, but a sharply curved one on the log scale of each size.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from bugs2pymc.analysis.dependencies import DependencyGraph
from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import build_distribution_call, build_potential, filter_rows, format_target_names
from bugs2pymc.ir.expressions import ArrayAccess, Call, Const, Expr, FlatAccess, make_scalar, walk_expressions
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.lazy_imports import csgraph
from bugs2pymc.library.discrete import DBIN
from bugs2pymc.library.relaxation import RELAXED_DENSITIES, RELAXED_ROUND
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram, build_recomputation

MAX_SIZE_COUNT = 24  # heuristic: each initial size gets statements of its own, which take time to compile


def reparameterize_initial_totals(graph: Graph) -> Rewrite | None:
    """Transform a graph that `relax_counts` returned."""
    sizes = _find_initial_sizes(graph)
    if not 2 <= len(sizes) <= MAX_SIZE_COUNT:
        return None
    kept_rows = {statement: np.ones(statement.iterations.row_count, bool) for statement, _ in sizes}
    statements: list[Statement] = []
    forward_statements: list[Deterministic] = []
    definitions: list[Deterministic] = []
    for group in _group_by_observations(graph, sizes):
        name = graph.make_unique_name("initial_total")
        graph = graph.replace_statements({}, Array(name, np.full(len(group), np.nan)))
        parts = [statement.select_rows(np.array([row])) for statement, row in group]
        coordinates = [FlatAccess(name, np.array([index])) for index in range(len(parts))]
        for statement, row in group:
            kept_rows[statement][row] = False
        # The coordinates are the total, and each part but the last. The Jacobian is 1.
        forward_values = [
            _reduce_terms("+", [part.target for part in parts]),
            *(part.target for part in parts[:-1]),
        ]
        remainder = _reduce_terms("-", coordinates)
        statements += _declare_coordinates(parts, coordinates)
        forward_statements += map(_define_element, coordinates, forward_values)
        definitions += map(_define_element, (part.target for part in parts), [*coordinates[1:], remainder])
        statements += [
            build_potential(part, part.log_density, "prior", "of an initial size")
            for part in parts
            if not part.distribution.family.is_flat
        ]
    if not definitions:
        return None
    new_graph = graph.replace_statements(
        {statement: filter_rows(statement, mask) for statement, mask in kept_rows.items()}
    )
    new_graph = replace(new_graph, statements=(*new_graph.statements, *statements, *definitions))
    sources = [statement.split_source or statement for statement, mask in kept_rows.items() if not mask.all()]
    return Rewrite(
        new_graph,
        (f"{format_target_names(sources)}: the initial sizes are sampled as a total and its parts",),
        build_recomputation(new_graph, definitions),
        StatementProgram(graph, tuple(forward_statements)),
    )


def _find_initial_sizes(graph: Graph) -> list[tuple[Stochastic, int]]:
    """Return the rows with a constant prior and lower bound: categorical counts, and real nodes that act as counts."""
    calls = walk_expressions(*(expr for statement in graph.statements for expr in statement.inputs))
    count_arguments = [
        call.args[-1]
        for call in calls
        if isinstance(call, Call) and call.function in (RELAXED_ROUND, RELAXED_DENSITIES[DBIN])
    ]
    row_masks, sizes = find_ancestors(graph, count_arguments, is_deterministic).row_masks, []
    for statement in graph.get_stochastic(Role.LATENT):
        source = statement.split_source or statement
        family = source.distribution.family
        if statement.target.shape or statement.distribution.family.is_discrete or family in RELAXED_DENSITIES:
            continue
        if all(isinstance(expr, Const) for expr in (*source.inputs, *statement.inputs)):
            is_size = (row_masks[statement] | family.is_categorical) & np.isfinite(
                compute_constant_bounds(statement)[0]
            )
            sizes += [(statement, int(row)) for row in np.flatnonzero(is_size)]
    return sizes


def _group_by_observations(graph: Graph, sizes: list[tuple[Stochastic, int]]) -> list[list[tuple[Stochastic, int]]]:
    """Return the sets of several sizes that observed rows connect."""
    dependency_graph = DependencyGraph(graph)
    nodes = np.array([dependency_graph.get_element_nodes(statement.target)[row] for statement, row in sizes])
    if (reachability := dependency_graph.compute_term_reachability(nodes)) is None:
        return []
    is_observed = np.concatenate(
        [
            np.full(len(term_nodes), _is_observation(statement))
            for statement, term_nodes in dependency_graph.terms.items()
        ]
    )
    observations = reachability[:, np.flatnonzero(is_observed)]
    group_count, labels = csgraph.connected_components(observations @ observations.T, directed=False)
    groups = ([sizes[index] for index in np.flatnonzero(labels == label)] for label in range(group_count))
    return [group for group in groups if len(group) > 1]


def _is_observation(statement: Statement) -> bool:
    source = statement.split_source or statement
    return isinstance(source, Stochastic) and source.role is Role.OBSERVED


def _declare_coordinates(parts: list[Stochastic], coordinates: list[FlatAccess]) -> list[Stochastic]:
    """Declare the total and the leading parts as flat, within the bounds that keep every part in its support."""
    lower, upper = np.array([compute_constant_bounds(part) for part in parts])[:, :, 0].T
    bounds: list[tuple[Expr, Expr | None]] = [
        (make_scalar(lower.sum()), make_scalar(upper.sum()) if np.isfinite(upper.sum()) else None)
    ]
    for index in range(len(parts) - 1):
        remainder = _reduce_terms("-", coordinates[: index + 1])
        smallest, largest = (
            build_call("-", remainder, make_scalar(bound[index + 1 :].sum())) for bound in (upper, lower)
        )
        bounds.append(
            (
                build_call("pmax", make_scalar(lower[index]), smallest),
                build_call("pmin", make_scalar(upper[index]), largest),
            )
        )
    return [
        Stochastic(
            target=coordinate,
            distribution=build_distribution_call("dflat", lower=lower_bound, upper=upper_bound),
            role=Role.LATENT,
            iterations=IterationSpace(),
            syntax_node=parts[0].syntax_node,
        )
        for coordinate, (lower_bound, upper_bound) in zip(coordinates, bounds, strict=True)
    ]


def _define_element(target: ArrayAccess, value: Expr) -> Deterministic:
    return Deterministic(target=target, value=value, iterations=IterationSpace())


def _reduce_terms(operator: str, terms: Sequence[Expr]) -> Expr:
    return reduce(partial(build_call, operator), terms)
