import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csgraph

from bugs2pymc.analysis import graph_algorithms

NODE_COUNT = 8
EDGE_LISTS = st.lists(st.tuples(st.integers(0, NODE_COUNT - 1), st.integers(0, NODE_COUNT - 1)), max_size=14)


@settings(derandomize=True, max_examples=200)
@given(EDGE_LISTS)
def test_strong_components_match_scipy_in_topological_order(edges):
    components = graph_algorithms.find_strong_components(
        {node: [a for a, b in edges if b == node] for node in range(NODE_COUNT)}
    )
    adjacency_matrix = np.zeros((NODE_COUNT, NODE_COUNT))
    for a, b in edges:
        adjacency_matrix[a, b] = 1
    labels = csgraph.connected_components(adjacency_matrix, connection="strong")[1]
    assert sorted(components) == sorted(np.flatnonzero(labels == label).tolist() for label in set(labels))
    component_index = {node: k for k, members in enumerate(components) for node in members}
    assert all(component_index[a] <= component_index[b] for a, b in edges)


@settings(derandomize=True, max_examples=200)
@given(EDGE_LISTS)
def test_levels_are_longest_path_lengths_unless_a_cycle_is_found(edges):
    sources, targets = np.array(edges, int).reshape(-1, 2).T
    level = graph_algorithms.compute_topological_levels(NODE_COUNT, sources, targets)
    if (level == graph_algorithms.UNDEFINED_LEVEL).any():
        cycle = graph_algorithms.find_cycle(level, sources, targets)
        assert all((parent, node) in edges for node, parent in zip(cycle, [*cycle[1:], cycle[0]], strict=True))
    else:
        assert all(
            level[node] == max((level[a] + 1 for a, b in edges if b == node), default=0) for node in range(NODE_COUNT)
        )
