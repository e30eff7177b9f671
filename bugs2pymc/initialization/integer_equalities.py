"""Solves the linear equalities of integer nodes, which a random search would seldom satisfy."""

from collections.abc import Mapping
from itertools import islice

import numpy as np

from bugs2pymc.analysis.dependencies import DependencyGraph
from bugs2pymc.analysis.linear_constraints import (
    MAX_COMPONENT_COUNT,
    find_linear_forms,
    solve_equalities,
    split_into_components,
)
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.graph import Graph, Role, Statement
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr


class IntegerEqualities:
    def __init__(self, graph: Graph) -> None:
        self.statements = [
            statement for statement in graph.get_stochastic(Role.LATENT) if statement.distribution.family.is_discrete
        ]
        self.dependency_graph = DependencyGraph(graph)
        integer_mask = np.zeros(self.dependency_graph.element_count, bool)
        self.bounds = np.zeros((2, len(integer_mask)))
        for statement in self.statements:
            nodes = self.dependency_graph.get_element_nodes(statement.target)
            integer_mask[nodes], self.bounds[:, nodes] = True, compute_constant_bounds(statement)
        self.forms = find_linear_forms(self.dependency_graph, integer_mask)

    def project_values(
        self,
        values: ValueStore,
        infeasible_rows: Mapping[Statement, np.ndarray],
        pinned_masks: Mapping[str, np.ndarray],
    ) -> bool:
        """Move the unpinned integer ancestors of `infeasible_rows` to a nearby solution. Return whether any moved."""
        dependency_graph, weights, totals = self.dependency_graph, self.forms.weights, self.forms.totals
        if not len(equality_rows := np.flatnonzero(np.isfinite(totals))):
            return False
        node_values = np.zeros(dependency_graph.element_count)
        for statement in self.statements:
            node_values[dependency_graph.get_element_nodes(statement.target)] = evaluate_expr(statement.target, values)[
                0
            ]
        node_values = np.nan_to_num(node_values, posinf=0, neginf=0)
        bounds = self.bounds.copy()
        for name in pinned_masks.keys() & dependency_graph.offsets.keys():
            pinned_nodes = dependency_graph.offsets[name] + np.flatnonzero(pinned_masks[name])
            bounds[:, pinned_nodes] = node_values[pinned_nodes]
        infeasible_terms = [
            terms[infeasible_rows[statement]]
            for statement, terms in dependency_graph.terms.items()
            if statement in infeasible_rows
        ]
        ancestor_mask = dependency_graph.find_ancestors(np.concatenate(infeasible_terms))[: len(node_values)]
        is_violated = (abs(weights) @ ancestor_mask > 0) & ~np.isclose(weights @ node_values, totals, rtol=1e-12)

        has_moved = False
        components = (rows for rows in split_into_components(weights, equality_rows) if is_violated[rows].any())
        for rows in islice(components, MAX_COMPONENT_COUNT):
            nodes = np.unique(weights[rows].indices)
            solution, _ = solve_equalities(weights[rows][:, nodes], totals[rows], bounds[:, nodes], node_values[nodes])
            if solution is not None:
                node_values[nodes], has_moved = solution, True
        for statement in self.statements:
            values.store_value(statement.target, node_values[dependency_graph.get_element_nodes(statement.target)])
        return has_moved
