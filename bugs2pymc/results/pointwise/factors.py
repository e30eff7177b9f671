"""The joint density as a factor graph: one factor for each row of a likelihood term, a prior or a constraint."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from bugs2pymc.analysis.dependencies import DependencyGraph
from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import build_potential, filter_rows, group_indices_by_key
from bugs2pymc.ir.expressions import FlatAccess
from bugs2pymc.ir.graph import Graph, Potential, Role, Stochastic
from bugs2pymc.results.pointwise.units import NO_UNIT, Units

NEGLIGIBLE_EDGE_WEIGHT = 1e-9  # csgraph reads 0 as no edge; a path of 1e8 such edges still rounds to 0


def find_observation_rows(graph: Graph, statements: list[Stochastic]) -> dict[Stochastic, np.ndarray]:
    """Return a mask per statement of the rows that observe the targets of `statements`, censoring rows included."""
    targets = [statement.target for statement in statements]
    element_masks = {target.name: np.zeros(graph.arrays[target.name].size, bool) for target in targets}
    for target in targets:
        element_masks[target.name][target.flat_indices] = True
    reader_rows = find_descendants(graph, targets, is_deterministic).row_masks
    return {
        statement: reader_rows[statement]
        if statement.distribution.family.is_censoring and statement.role is Role.OBSERVED
        else element_masks[statement.target.name][statement.target.get_candidate_indices()[:, 0]]
        if statement.target.name in element_masks
        else np.zeros(statement.iterations.row_count, bool)
        for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT)
    }


class FactorGraph:
    """Factors are numbered in the order of `statements`, which starts with the likelihood terms.

    The variables are the unknown elements that `statements` define, and each has the factor that defines it.
    """

    def __init__(self, units: Units) -> None:
        graph, terms = units.observations.graph, units.observations.terms
        self.units = units
        self.statements: list[Stochastic | Potential] = [
            build_potential(term.statement, term.log_likelihood, "censored", "")
            if term.censoring_interval
            else term.statement
            for term in terms
        ]
        for statement, row_mask in find_observation_rows(graph, [term.statement for term in terms]).items():
            self.statements += filter_rows(statement, ~row_mask)
        self.offsets = np.cumsum([0, *(statement.iterations.row_count for statement in self.statements)])
        self.factor_units = np.full(self.offsets[-1], NO_UNIT)
        self.factor_units[: len(units.row_units)] = units.row_units
        self.deterministic_graph = replace(graph, statements=tuple(filter(is_deterministic, graph.statements)))
        self.graph = replace(graph, statements=(*self.deterministic_graph.statements, *self.statements))
        self.dependencies = DependencyGraph(self.graph)

        columns = [np.zeros((0, 7))]
        for definition, offset in zip(self.statements, self.offsets, strict=False):
            if isinstance(definition, Stochastic) and definition.role is Role.LATENT:
                columns.append(self._tabulate_variables(definition, offset))
        table = np.concatenate(columns).T
        self.variable_factors, self.flat_indices, self.variable_nodes = table[:3].astype(np.intp)
        self.lower, self.upper = table[3:5]
        self.is_discrete, self.is_integrable = table[5:].astype(bool)

    def _tabulate_variables(self, statement: Stochastic, offset: int) -> np.ndarray:
        distribution, target = statement.distribution, statement.target
        family, flat_indices = distribution.family, target.get_candidate_indices()
        lower, upper = (bound.reshape(flat_indices.shape) for bound in compute_constant_bounds(statement))
        # Quadrature needs a normalized density on a box, which excludes simplices and matrices. Enumeration
        # needs a prior, which the missing elements of a partly observed vector lack.
        is_box = not target.shape or (len(target.shape) == 1 and np.isinf(family.support.lower))
        is_normalized = family.is_proper and (distribution.is_normalized or not distribution.is_bounded)
        columns = np.broadcast_arrays(
            offset + np.arange(len(flat_indices))[:, None],
            flat_indices,
            self.dependencies.offsets[target.name] + flat_indices,
            lower,
            upper,
            family.is_discrete,
            family.is_drawable
            and (offset >= len(self.units.row_units) if family.is_discrete else is_box and is_normalized),
        )
        return np.stack(columns, axis=-1)[self.graph.compute_unknown_mask(target)]

    @cached_property
    def owner_units(self) -> np.ndarray:
        """For each variable, the one unit that has all its observed descendants; otherwise `NO_UNIT`."""
        is_evidence = np.ones(len(self.factor_units), bool)
        is_evidence[self.variable_factors] = self.factor_units[self.variable_factors] != NO_UNIT
        units, unit_count = self.factor_units[is_evidence], self.units.count
        evidence_nodes = self.dependencies.term_nodes[is_evidence]
        # A constraint counts as both below and above every unit, so that no unit owns its ancestors.
        min_units = self._propagate_minimum(evidence_nodes, units + 2) - 2
        max_units = (
            unit_count + 1 - self._propagate_minimum(evidence_nodes, np.where(units < 0, 1, unit_count + 1 - units))
        )
        return np.where(min_units == max_units, min_units, NO_UNIT).astype(np.intp)

    def _propagate_minimum(self, nodes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return for each variable the least of the positive `labels` of its descendants among `nodes`."""
        parents, children = self.dependencies.edges.nonzero()
        root = self.dependencies.node_count
        tails = np.concatenate([children, self.variable_nodes, np.full(len(nodes), root)])
        heads = np.concatenate([parents, self.dependencies.term_nodes[self.variable_factors], nodes])
        weights = np.concatenate([np.full(len(tails) - len(nodes), NEGLIGIBLE_EDGE_WEIGHT), labels])
        distances = dijkstra(sparse.csr_array((weights, (tails, heads)), shape=(root + 1,) * 2), indices=root)
        return np.rint(distances[self.variable_nodes])

    def locate_factors(self, factors: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield (statement index, indices into `factors`, rows) for each statement that has one of `factors`."""
        for index, indices in group_indices_by_key(np.searchsorted(self.offsets, factors, side="right") - 1):
            yield index, indices, factors[indices] - self.offsets[index]

    def locate_variables(self, variables: np.ndarray) -> Iterator[tuple[Stochastic, np.ndarray, FlatAccess]]:
        """Yield (statement, indices into `variables`, elements) for each statement that defines one of `variables`."""
        for index, indices, _ in self.locate_factors(self.variable_factors[variables]):
            statement = self.statements[index]
            assert isinstance(statement, Stochastic)
            yield statement, indices, FlatAccess(statement.target.name, self.flat_indices[variables[indices]])
