"""Graph algorithms: strongly connected components, topological levels, cycle detection and independent sets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain

import numpy as np

from bugs2pymc.lazy_imports import csgraph, sparse

UNDEFINED_LEVEL = -1


def find_strong_components[T: Hashable](parents: Mapping[T, Iterable[T]]) -> list[list[T]]:
    """Return the strongly connected components in topological order: the postorder of a search in input order."""
    nodes = list(parents)
    node_indices = {node: index for index, node in enumerate(nodes)}
    successors = [[node_indices[parent] for parent in parents[node]] for node in nodes]
    postorder = _sort_in_postorder(successors)
    ranks = {index: rank for rank, index in enumerate(postorder)}
    if all(ranks[parent] <= ranks[index] for index in postorder for parent in successors[index]):
        return [[nodes[index]] for index in postorder]  # the usual case, in which SciPy is not imported
    offsets = np.cumsum([0, *map(len, successors)])
    edges = sparse.csr_array((np.ones(offsets[-1]), list(chain(*successors)), offsets), shape=(len(nodes),) * 2)
    edges.sum_duplicates()  # `connected_components` requires distinct edges
    labels = csgraph.connected_components(edges, connection="strong")[1]
    members: dict[int, list[T]] = defaultdict(list)
    for node, label in zip(nodes, labels, strict=True):
        members[label].append(node)
    # A component is complete when the search leaves its last member.
    return [members[label] for label in reversed(dict.fromkeys(labels[postorder[::-1]]))]


def _sort_in_postorder(successors: list[list[int]]) -> list[int]:
    """Return the nodes in the order in which a depth-first search, started from each in turn, leaves them."""
    postorder, visited = [], set()
    stack = [(-1, iter(range(len(successors))))]  # a virtual root
    while stack:
        successor = next((index for index in stack[-1][1] if index not in visited), None)
        if successor is None:
            postorder.append(stack.pop()[0])
        else:
            visited.add(successor)
            stack.append((successor, iter(successors[successor])))
    return postorder[:-1]


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + count)` for each pair of `starts` and `counts`."""
    ends = np.cumsum(counts)
    return np.repeat(starts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0)


def compute_topological_levels(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the length of the longest path into each node; `UNDEFINED_LEVEL` on or downstream of a cycle."""
    targets = targets[np.argsort(sources, kind="stable")]
    out_degree = np.bincount(sources, minlength=node_count)
    edge_offsets = np.cumsum(out_degree) - out_degree
    in_degree = np.bincount(targets, minlength=node_count)
    level = np.full(node_count, UNDEFINED_LEVEL)
    frontier, depth = np.flatnonzero(in_degree == 0), 0
    while len(frontier):
        level[frontier] = depth
        successors = targets[concatenate_ranges(edge_offsets[frontier], out_degree[frontier])]
        np.subtract.at(in_degree, successors, 1)
        frontier, depth = np.unique(successors[in_degree[successors] == 0]), depth + 1
    return level


def find_cycle(level: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> list[int]:
    """Return one cycle among the nodes whose `level` is undefined. Each node is followed by one of its parents."""
    blocked_edges = level[sources] == UNDEFINED_LEVEL
    parent = dict(zip(targets[blocked_edges].tolist(), sources[blocked_edges].tolist(), strict=True))
    node = min(parent)
    visited_nodes: dict[int, None] = {}
    while node not in visited_nodes:
        visited_nodes[node] = None
        node = parent[node]
    path = list(visited_nodes)
    return path[path.index(node) :]


def find_independent_set(
    adjacency: sparse.csr_array, is_candidate: np.ndarray, keys: tuple[np.ndarray, ...]
) -> np.ndarray:
    """Return a maximal independent set of the candidates, preferring low `keys` (the last key is primary)."""
    priority = np.empty(len(is_candidate), np.intp)
    priority[np.lexsort(keys)] = np.arange(len(is_candidate))
    edge_sources, edge_targets = adjacency.nonzero()
    is_outranked = priority[edge_targets] < priority[edge_sources]
    edge_sources, edge_targets = edge_sources[is_outranked], edge_targets[is_outranked]
    is_selected = np.zeros(len(is_candidate), bool)
    while is_candidate.any():
        is_active_edge = is_candidate[edge_sources] & is_candidate[edge_targets]
        edge_sources, edge_targets = edge_sources[is_active_edge], edge_targets[is_active_edge]
        is_local_minimum = is_candidate.copy()
        is_local_minimum[edge_sources] = False
        is_selected |= is_local_minimum
        is_candidate = is_candidate & ~is_local_minimum
        is_candidate[edge_sources[is_local_minimum[edge_targets]]] = False
    return is_selected
