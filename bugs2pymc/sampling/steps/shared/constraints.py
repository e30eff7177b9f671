"""Terms that can have probability zero, and so can block single-site updates of a discrete node.

`reachability` has a row for each node with a gradient-free step, which marks the terms that depend on it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from bugs2pymc.analysis.dependencies import DependencyGraph, build_incidence_matrix, get_log_density_term
from bugs2pymc.ir.expressions import Call, Expr, FlatAccess, LogDensity, Ref, walk_expressions
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph
from bugs2pymc.lazy_imports import csgraph, sparse
from bugs2pymc.library import ObservableFunction

MAX_LOCAL_CONSTRAINT_NODES = 200  # heuristic: a bound on the total of more nodes is seldom active


def drop_global_constraints(dependency_graph: DependencyGraph, reachability: sparse.csr_array) -> sparse.csr_array:
    """Remove bounds on very many nodes from `reachability`. The Metropolis test after each update enforces them."""
    is_global = _build_term_mask(
        dependency_graph,
        lambda subexpression: subexpression.distribution.family.observable_function is ObservableFunction.INTERVAL,
    ) & (reachability.sum(axis=0) > MAX_LOCAL_CONSTRAINT_NODES)
    return reachability.multiply(~is_global[None, :]).tocsr() > 0


def find_multi_site_blocks(
    dependency_graph: DependencyGraph,
    reachability: sparse.csr_array | None,
    is_integer: np.ndarray,
) -> Iterator[tuple[sparse.csr_array, bool]]:
    """Yield sets of discrete nodes that share a constraining term, and whether the term fixes their total."""
    if reachability is None:
        yield _deduplicate_sets(sparse.csr_array(is_integer[None])), True
        return
    integer_nodes_by_term = (reachability.multiply(is_integer[:, None]).tocsr() > 0).T.tocsr()
    fixes_total = _build_term_mask(
        dependency_graph, lambda subexpression: _fixes_total(subexpression, dependency_graph.graph)
    )
    fixed_total_sets = _deduplicate_sets(integer_nodes_by_term[np.flatnonzero(fixes_total)])
    if fixed_total_sets.nnz:  # overlapping totals, such as the margins of a table, need joint moves
        component_count, labels = csgraph.connected_components(fixed_total_sets @ fixed_total_sets.T, directed=False)
        merged_sets = (
            build_incidence_matrix(labels, np.arange(len(labels)), (component_count, len(labels))) @ fixed_total_sets
        )
        yield _deduplicate_sets(sparse.vstack([fixed_total_sets, merged_sets], format="csr")), True
    can_be_zero = _build_term_mask(dependency_graph, _can_have_zero_probability)
    yield _deduplicate_sets(integer_nodes_by_term[np.flatnonzero(can_be_zero & ~fixes_total)]), False


def _build_term_mask(dependency_graph: DependencyGraph, predicate: Callable[[LogDensity], bool]) -> np.ndarray:
    """Return a mask of the terms that contain a log density which satisfies `predicate`."""
    statements = dependency_graph.terms
    matches = [
        any(
            isinstance(subexpression, LogDensity) and predicate(subexpression)
            for subexpression in walk_expressions(get_log_density_term(statement))
        )
        for statement in statements
    ]
    return np.repeat(matches, [statement.iterations.row_count for statement in statements])


def _fixes_total(density: LogDensity, graph: Graph) -> bool:
    distribution = density.distribution
    if distribution.family.is_bernoulli:  # as in 1 ~ dbern(equals(sum(z[]), 3))
        definitions = _resolve_definitions(distribution.args[0], graph)
        if any(
            isinstance(definition, Call) and definition.function.name in ("equals", "==") for definition in definitions
        ):
            return True
    # A computed count comes from an observed sum that a transform has solved for one summand.
    is_solved_count = distribution.family.is_discrete and any(
        isinstance(definition, Call) for definition in _resolve_definitions(density.value, graph)
    )
    is_equality = distribution.family.observable_function in (ObservableFunction.SUM, ObservableFunction.ROUND)
    return is_solved_count or is_equality or distribution.family.has_fixed_total


def _can_have_zero_probability(density: LogDensity) -> bool:
    family = density.distribution.family
    return family.is_categorical or family.is_bernoulli or family.observable_function is ObservableFunction.INTERVAL


def _resolve_definitions(expr: Expr, graph: Graph) -> list[Expr]:
    """Return the deterministic definitions of the elements that `expr` accesses, or else `[expr]`."""
    if not (isinstance(expr, Ref | FlatAccess) and expr.name in graph.definitions):
        return [expr]
    statements = (
        graph.statements[statement_index]
        for statement_index in np.unique(graph.definitions[expr.name].statement_index[expr.flat_indices])
        if statement_index != UNDEFINED_INDEX
    )
    return [statement.value for statement in statements if isinstance(statement, Deterministic)]


def _deduplicate_sets(sets: sparse.csr_array) -> sparse.csr_array:
    """Return the distinct rows of `sets` that have at least two entries."""
    sets = sets[np.flatnonzero(np.diff(sets.indptr) > 1)]
    row_hashes = sets @ np.random.default_rng(0).integers(2**40, size=sets.shape[1])
    return sets[np.sort(np.unique(row_hashes, return_index=True)[1])]
