"""Finds the coefficients that an indicator switches: `g * b`, `ifelse(g, b, 0)`, `b ~ dnorm(0, precision[g])`."""

from __future__ import annotations

import numpy as np

from bugs2pymc.analysis.dependencies import NO_INDEX, NO_NODES, DependencyGraph
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.lazy_imports import sparse

SEVERAL_LABELS = -2
# Heuristic limits on the cost of joint updates, which take about 15 evaluations for each coefficient. The limit is
# lower if no term has this fraction of the coefficients, because other methods update such indicators simultaneously.
MAX_COEFFICIENT_COUNT, MAX_INDEPENDENT_COEFFICIENT_COUNT, MIN_COUPLED_FRACTION = 1000, 60, 0.2
MAX_STATE_COUNT, MAX_COEFFICIENTS_PER_INDICATOR = 12, 20


def find_coefficient_statements(graph: Graph) -> list[Stochastic]:
    """Return the latent statements of real scalars with no bounds."""
    return [
        statement
        for statement in graph.get_stochastic(Role.LATENT)
        for family in [statement.distribution.family]
        if not (family.is_discrete or statement.target.shape or statement.distribution.is_bounded)
        and (family.support.lower, family.support.upper) == (-np.inf, np.inf)
        and not graph.arrays[statement.target.name].cut_source
    ]


def find_switched_coefficients(dependency_graph: DependencyGraph) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes of the coefficients that a single indicator switches, and of that indicator, sorted by it."""
    graph, state_counts = dependency_graph.graph, np.zeros(dependency_graph.element_count)
    for statement in graph.get_stochastic(Role.LATENT):
        if statement.distribution.family.is_discrete:
            lower, upper = compute_constant_bounds(statement)
            state_counts[dependency_graph.get_element_nodes(statement.target)] = np.floor(upper) - np.ceil(lower) + 1
    targets = (statement.target for statement in find_coefficient_statements(graph))
    candidates = np.concatenate([NO_NODES, *map(dependency_graph.get_element_nodes, targets)])
    switching_nodes = _find_switching_nodes(dependency_graph, np.flatnonzero(state_counts > 1), candidates)
    indicators, counts = np.unique(switching_nodes[switching_nodes >= 0], return_counts=True)
    indicators = indicators[(state_counts[indicators] <= MAX_STATE_COUNT) & (counts <= MAX_COEFFICIENTS_PER_INDICATOR)]
    order = np.argsort(switching_nodes, kind="stable")
    order = order[np.isin(switching_nodes[order], indicators)]
    if not _is_within_cost_limit(dependency_graph, candidates[order]):
        return NO_NODES, NO_NODES
    return candidates[order], switching_nodes[order]


def _is_within_cost_limit(dependency_graph: DependencyGraph, coefficients: np.ndarray) -> bool:
    if not MAX_INDEPENDENT_COEFFICIENT_COUNT < len(coefficients) <= MAX_COEFFICIENT_COUNT:
        return len(coefficients) <= MAX_INDEPENDENT_COEFFICIENT_COUNT
    reachability = dependency_graph.compute_term_reachability(coefficients)
    return reachability is None or reachability.sum(axis=0).max() > MIN_COUPLED_FRACTION * len(coefficients)


def _find_switching_nodes(
    dependency_graph: DependencyGraph, integer_nodes: np.ndarray, coefficient_nodes: np.ndarray
) -> np.ndarray:
    """Return, for each of `coefficient_nodes`, the only integer node that switches it, or a negative number.

    A switch is a subexpression or term that depends on one integer node, through an operand with no coefficient in it.
    """
    edges = dependency_graph.edges
    labels = _propagate_labels(edges, integer_nodes, integer_nodes)
    has_coefficient = dependency_graph.find_descendants(coefficient_nodes)
    successors = np.unique(edges[np.flatnonzero((labels >= 0) & ~has_coefficient)].indices)
    switches = successors[(labels[successors] >= 0) & has_coefficient[successors]]
    return _propagate_labels(edges.T.tocsr(), switches, labels[switches])[coefficient_nodes]


def _propagate_labels(edges: sparse.csr_array, sources: np.ndarray, source_labels: np.ndarray) -> np.ndarray:
    """Return for each node the label of the `sources` that reach it: `NO_INDEX` if none, or `SEVERAL_LABELS`."""
    labels, frontier = np.full(edges.shape[0], NO_INDEX), sources
    labels[sources] = source_labels
    while len(frontier):  # a label changes at most twice
        rows = edges[frontier]
        children, incoming_labels = rows.indices, np.repeat(labels[frontier], np.diff(rows.indptr))
        previous_labels = labels[children]
        labels[children[previous_labels == NO_INDEX]] = incoming_labels[previous_labels == NO_INDEX]
        labels[children[labels[children] != incoming_labels]] = SEVERAL_LABELS
        frontier = np.unique(children[labels[children] != previous_labels])
    return labels
