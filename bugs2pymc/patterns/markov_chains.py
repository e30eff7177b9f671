"""Markov chains among discrete variables, however their statements are written, and sums of latent counts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.graph_algorithms import find_independent_set
from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.analysis.value_properties import IntegerPredicate
from bugs2pymc.ir.editing import count_reads, find_definitions, is_fixed_access
from bugs2pymc.ir.expressions import ArrayAccess, Call, Expr, FlatAccess, Ref
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Stochastic
from bugs2pymc.lazy_imports import csgraph, sparse
from bugs2pymc.library.discrete import DBIN

MAX_SIDE_ROUNDS = 3  # enough for survivors, recruits and immigrants; a chain of second order would need many more


@dataclass(frozen=True, eq=False)
class ChainStructure:
    """Variables whose interaction graph is a set of paths, once some side variables are eliminated.

    A side variable hangs on one variable, or lies between two adjacent ones, so its elimination adds no edge.
    """

    component_indices: np.ndarray  # for each variable
    is_chain: np.ndarray  # for each component
    # In elimination order: variables that share no factor, with the set of neighbours of each.
    side_rounds: list[tuple[np.ndarray, sparse.csr_array]]
    path_variables: np.ndarray  # the paths, one after another
    positions: np.ndarray  # of each of `path_variables` in its path


def find_chain_structure(scopes: sparse.csr_array, is_included: np.ndarray) -> ChainStructure:
    """Analyze the variables in `is_included`, given the set of variables of each factor."""
    adjacency = (scopes.T @ scopes).astype(np.int32).tocsr()
    adjacency.setdiag(0)
    adjacency.eliminate_zeros()
    component_count, component_indices = csgraph.connected_components(adjacency, directed=False)
    factor_counts = np.bincount(scopes.indices, minlength=len(is_included))
    is_remaining, side_rounds = is_included.copy(), []
    for _ in range(MAX_SIDE_ROUNDS):
        is_side = find_independent_set(adjacency, _find_side_candidates(adjacency), (factor_counts,))
        if not is_side.any():
            break
        side_rounds.append((np.flatnonzero(is_side), adjacency[np.flatnonzero(is_side)].astype(bool)))
        is_remaining &= ~is_side
        adjacency.data *= is_remaining[adjacency.indices] & np.repeat(is_remaining, np.diff(adjacency.indptr))
        adjacency.eliminate_zeros()
    degrees = np.diff(adjacency.indptr)
    ends = np.flatnonzero(is_remaining & (degrees < 2))
    components_with_end, first_indices = np.unique(component_indices[ends], return_index=True)
    is_chain = np.isin(np.arange(component_count), components_with_end)
    is_chain[component_indices[degrees > 2]] = False
    distances = csgraph.dijkstra(adjacency, indices=ends[first_indices], unweighted=True, min_only=True)
    variables = np.flatnonzero(is_remaining & is_chain[component_indices])
    variables = variables[np.lexsort((distances[variables], component_indices[variables]))]
    return ChainStructure(component_indices, is_chain, side_rounds, variables, distances[variables].astype(np.intp))


def _find_side_candidates(adjacency: sparse.csr_array) -> np.ndarray:
    """Return the mask of the leaves on a branching variable, and of the variables between two adjacent ones."""
    degrees, is_candidate = np.diff(adjacency.indptr), np.zeros(adjacency.shape[0], bool)
    leaves, pairs = np.flatnonzero(degrees == 1), np.flatnonzero(degrees == 2)
    is_candidate[leaves] = degrees[adjacency.indices[adjacency.indptr[leaves]]] > 2
    if len(pairs):
        first, second = (adjacency.indices[adjacency.indptr[pairs] + offset] for offset in range(2))
        is_candidate[pairs] = adjacency[first, second] != 0
    return is_candidate


@dataclass(frozen=True, eq=False)
class CountSum:
    """A non-negative integer `total`, such as `N[t] <- S[t] + R[t]`, which is the only reader of its latent `term`."""

    total: Deterministic
    term: ArrayAccess
    other_terms: list[tuple[Expr, int]]  # each with its sign


def find_count_sums(graph: Graph) -> Iterator[CountSum]:
    """Yield the sums of latent counts. `term` is not binomial if there is a choice: it then has fewer parents."""
    is_integer = IntegerPredicate(graph)
    for total in graph.statements:
        if not isinstance(total, Deterministic) or total.target.shape:
            continue
        if len(terms := list_signed_terms(total.value)) < 2:
            continue
        candidates = [
            (any(prior.distribution.family is DBIN for prior in priors), index, term)
            for index, (term, sign) in enumerate(terms)
            if sign > 0 and isinstance(term, Ref | FlatAccess) and (priors := find_private_priors(term, total, graph))
        ]
        if candidates and is_integer(total.value) and _is_non_negative(total, graph):
            _, index, term = min(candidates, key=lambda candidate: candidate[:2])
            yield CountSum(total, term, terms[:index] + terms[index + 1 :])


def list_signed_terms(expr: Expr, sign: int = 1) -> list[tuple[Expr, int]]:
    if isinstance(expr, Call) and expr.function.name in ("+", "-"):
        second_sign = sign if expr.function.name == "+" else -sign
        return list_signed_terms(expr.args[0], sign) + list_signed_terms(expr.args[1], second_sign)
    return [(expr, sign)]


def find_private_priors(term: ArrayAccess, total: Deterministic, graph: Graph) -> list[Stochastic]:
    """Return the statements of `term` if it is a latent count in each row, which nothing else reads."""
    if not is_fixed_access(term):
        return []
    priors, row_count = [], 0
    for prior, rows, _ in find_definitions(graph, term.name, term.flat_indices):
        is_count = isinstance(prior, Stochastic) and prior.role is Role.LATENT and prior.distribution.family.is_discrete
        if not is_count or prior.target.shape:
            return []
        assert isinstance(prior, Stochastic)
        priors.append(prior)
        row_count += len(rows)
    is_private = (
        row_count == total.iterations.row_count and (count_reads(graph, term.name)[term.flat_indices] == 1).all()
    )
    return priors if is_private else []


def _is_non_negative(total: Deterministic, graph: Graph) -> bool:
    """Return whether `total` is non-negative by its terms, or because it is the size of a binomial."""
    is_size = np.zeros(graph.arrays[total.target.name].size, bool)
    for statement in graph.get_stochastic(Role.LATENT, Role.OBSERVED):
        size = statement.distribution.args[1] if statement.distribution.family is DBIN else None
        if isinstance(size, Ref | FlatAccess) and size.name == total.target.name and is_fixed_access(size):
            is_size[size.flat_indices] = True
    return bool(is_size[total.target.flat_indices].all()) or compute_value_range(total.value, graph)[0] >= 0
