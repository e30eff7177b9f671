"""The order in which the parts of a model with `cut()` are sampled.

`sampling.cut` replaces each cut value by a flat latent node (its copy) and a deterministic node (its source).
"""

from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.dependencies import DependencyGraph
from bugs2pymc.errors import make_error
from bugs2pymc.ir.graph import Graph, Role, Stochastic


def get_source_name(copy: Stochastic, graph: Graph) -> str:
    source_name = graph.arrays[copy.target.name].cut_source
    assert source_name is not None
    return source_name


def find_copy_statements(graph: Graph) -> list[Stochastic]:
    return [
        statement for statement in graph.get_stochastic(Role.LATENT) if graph.arrays[statement.target.name].cut_source
    ]


@dataclass(frozen=True, eq=False)
class StageAssignment:
    """The stage index of every node, and the nodes of the copies paired with those of their sources."""

    stage_indices: np.ndarray
    copy_nodes: np.ndarray
    source_nodes: np.ndarray


def find_stages(dependency_graph: DependencyGraph) -> StageAssignment:
    """Assign each independent component to the stage after the latest component that it reads through a cut."""
    copy_statements = find_copy_statements(dependency_graph.graph)
    if not copy_statements:
        return StageAssignment(
            np.zeros(dependency_graph.node_count, np.intp), np.empty(0, np.intp), np.empty(0, np.intp)
        )
    copy_nodes = np.concatenate(
        [dependency_graph.get_element_nodes(statement.target).ravel() for statement in copy_statements]
    )
    source_nodes = np.concatenate(
        [
            dependency_graph.offsets[get_source_name(statement, dependency_graph.graph)]
            + statement.target.flat_indices.ravel()
            for statement in copy_statements
        ]
    )
    component_labels = dependency_graph.label_components()
    component_stages = np.zeros(component_labels.max() + 1, np.intp)
    violates_order = component_labels[copy_nodes] == component_labels[source_nodes]
    for _ in range(0 if violates_order.any() else len(copy_nodes) + 1):
        violates_order = (
            component_stages[component_labels[copy_nodes]] <= component_stages[component_labels[source_nodes]]
        )
        if not violates_order.any():
            return StageAssignment(component_stages[component_labels], copy_nodes, source_nodes)
        np.maximum.at(
            component_stages, component_labels[copy_nodes], component_stages[component_labels[source_nodes]] + 1
        )
    statement = next(
        statement
        for statement in copy_statements
        if np.isin(dependency_graph.get_element_nodes(statement.target), copy_nodes[violates_order]).any()
    )
    raise make_error(
        "unsupported-cut",
        "this cut() does not split the model into stages",
        statement.syntax_node.span if statement.syntax_node else None,
        note="the nodes after it also depend on its argument by a path that is not cut, so no posterior is defined",
        help="use cut() on every unknown node that the two parts share",
    )
