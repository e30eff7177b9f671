"""Units: sets of latent nodes and observations that are independent given the other nodes, such as individuals.

Units are found from the dependencies of rows, so the form of the loops does not matter.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.element_reads import iterate_reads
from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.editing import broadcast_rows, find_distinct_rows, group_indices_by_key
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, Ref, get_children
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.lazy_imports import csgraph, sparse

MIN_UNIT_COUNT = 20  # heuristic: a statement with fewer rows holds parameters, and fewer units are cheap to sample
MAX_ATTEMPT_COUNT = 3  # heuristic: each attempt takes one more crossed effect, such as that of traps, as a parameter
NO_UNIT = -1


@dataclass(frozen=True, eq=False)
class UnitFamily:
    """Units that have the same distribution, and differ at most in the observed values."""

    # The rows of each statement that belong to each unit, shaped (unit, rank). Statements are in topological order.
    rows: Mapping[Deterministic | Stochastic, np.ndarray]
    # For each observed statement, a key for each rank. Rows with equal keys have equal distributions.
    term_keys: Mapping[Stochastic, np.ndarray]

    @property
    def unit_count(self) -> int:
        return len(next(iter(self.rows.values())))

    def get_stochastic(self, role: Role) -> list[Stochastic]:
        return [statement for statement in self.rows if isinstance(statement, Stochastic) and statement.role is role]

    def get_observed_values(self, graph: Graph, statement: Stochastic) -> np.ndarray:
        """Return the values that `statement` observes, shaped (unit, rank, *shape)."""
        known_values = graph.arrays[statement.target.name].known_values.ravel()
        return known_values[statement.target.flat_indices[self.rows[statement]]]

    def classify_units(self, graph: Graph) -> tuple[np.ndarray, np.ndarray]:
        """Return the first unit of each class of equal observations, and the class of every unit."""
        values = [self.get_observed_values(graph, statement) for statement in self.term_keys]
        return find_distinct_rows(values, self.unit_count)

    def count_class_members(self, graph: Graph) -> np.ndarray:
        return np.bincount(self.classify_units(graph)[1])

    def select_units(self, unit_mask: np.ndarray) -> UnitFamily:
        return UnitFamily({statement: rows[unit_mask] for statement, rows in self.rows.items()}, self.term_keys)


def find_unit_families(graph: Graph) -> list[UnitFamily]:
    """Return the families whose units have scalar latent nodes and only discrete observations, largest first."""
    if not any(map(_is_discrete_observation, graph.statements)):
        return []
    statements = [statement for statement in graph.get_stochastic(Role.LATENT) if not statement.target.shape]
    row_counts = {statement.iterations.row_count for statement in statements}
    for min_row_count in sorted(count for count in row_counts if count >= MIN_UNIT_COUNT)[:MAX_ATTEMPT_COUNT]:
        local_statements = [statement for statement in statements if statement.iterations.row_count >= min_row_count]
        if families := list(_find_families(graph, local_statements)):
            return sorted(families, key=lambda family: -family.unit_count)
    return []


def _is_discrete_observation(statement: Statement) -> bool:
    """Return whether the density of `statement` is the probability of an observed outcome."""
    if not (isinstance(statement, Stochastic) and statement.role is Role.OBSERVED):
        return False
    family = statement.distribution.family
    return family.is_discrete and family.is_proper and not (family.is_fractional or family.observable_function)


def _find_families(graph: Graph, local_statements: list[Stochastic]) -> Iterator[UnitFamily]:
    labels, unit_count = _label_rows(graph, local_statements)
    is_valid = np.ones(unit_count, bool)
    for component in schedule_statements(graph):
        for statement in component.statements:
            is_supported = component.levels is None and (
                is_deterministic(statement) or statement in local_statements or _is_discrete_observation(statement)
            )
            if statement in labels and not is_supported:
                is_valid[labels[statement][labels[statement] != NO_UNIT]] = False
    if is_valid.sum() < 2:
        return
    ranks = {statement: rank_within_labels(row_labels) for statement, row_labels in labels.items()}
    row_hashes = _hash_rows(graph, {statement: ranks[statement] for statement in local_statements})
    unit_hashes = np.zeros(unit_count + 1, np.uint64)  # the last entry is for NO_UNIT
    for statement in labels.keys() & row_hashes.keys():
        np.add.at(unit_hashes, labels[statement], _combine_hashes(row_hashes[statement], ranks[statement]))
    valid_units = np.flatnonzero(is_valid)
    _, family_indices, sizes = np.unique(unit_hashes[valid_units], return_inverse=True, return_counts=True)
    in_family = sizes[family_indices] > 1
    row_orders = {statement: np.argsort(row_labels, kind="stable") for statement, row_labels in labels.items()}
    sorted_labels = {statement: labels[statement][order] for statement, order in row_orders.items()}
    for _, members in group_indices_by_key(family_indices[in_family]):
        units, rows = valid_units[in_family][members], {}
        for statement, order in row_orders.items():
            starts = np.searchsorted(sorted_labels[statement], units)
            rank_count = np.searchsorted(sorted_labels[statement], units[0], "right") - starts[0]
            if rank_count and isinstance(statement, Deterministic | Stochastic):
                rows[statement] = order[starts[:, None] + np.arange(rank_count)]
        term_keys = {
            statement: np.unique(row_hashes[statement][rows[statement][0]], return_inverse=True)[1]
            for statement in graph.get_stochastic(Role.OBSERVED)
            if statement in rows
        }
        if term_keys:
            yield UnitFamily(rows, term_keys)


def _label_rows(graph: Graph, local_statements: list[Stochastic]) -> tuple[dict[Statement, np.ndarray], int]:
    """Return the unit of each row, for the statements that have any in topological order, and the unit count."""
    descendants = find_descendants(graph, [statement.target for statement in local_statements], is_deterministic)
    offsets = np.cumsum([0, *(statement.iterations.row_count for statement in graph.statements)])
    readers, sources = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
    for statement, offset in zip(graph.statements, offsets, strict=False):
        for reads in iterate_reads(statement.inputs, graph.definitions):
            rows, columns = np.nonzero(descendants.element_masks[reads.name][reads.flat_indices])
            flat_indices, definition_map = reads.flat_indices[rows, columns], graph.definitions[reads.name]
            readers.append(offset + rows)
            sources.append(
                offsets[definition_map.statement_index[flat_indices]] + definition_map.row_index[flat_indices]
            )
            if reads.is_shared_by_rows and len(rows):
                readers.append(offset + np.arange(statement.iterations.row_count))
                sources.append(np.full(statement.iterations.row_count, offset))
    edges = (np.concatenate(readers), np.concatenate(sources))
    adjacency = sparse.csr_array((np.ones(len(edges[0]), bool), edges), shape=(offsets[-1], offsets[-1]))
    components = csgraph.connected_components(adjacency, directed=False)[1]
    in_unit = np.concatenate(
        [descendants.row_masks[statement] | (statement in local_statements) for statement in graph.statements]
    )
    row_labels = np.full(offsets[-1], NO_UNIT)
    unit_components, row_labels[in_unit] = np.unique(components[in_unit], return_inverse=True)
    labels = dict(zip(graph.statements, np.split(row_labels, offsets[1:-1]), strict=True))
    scheduled = (statement for component in schedule_statements(graph) for statement in component.statements)
    return {statement: labels[statement] for statement in scheduled if (labels[statement] != NO_UNIT).any()}, len(
        unit_components
    )


def rank_within_labels(labels: np.ndarray) -> np.ndarray:
    """Return, for each entry, the number of earlier entries with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.intp)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _hash_rows(graph: Graph, local_ranks: Mapping[Stochastic, np.ndarray]) -> dict[Statement, np.ndarray]:
    """Return a 64-bit hash of what each row computes. Local nodes of one statement and rank count as the same node."""
    element_hashes = {}
    for array_index, name in enumerate(graph.definitions):
        values = graph.arrays[name].known_values.ravel().astype(float)
        identities = _combine_hashes(np.array([array_index]), np.arange(len(values)))
        element_hashes[name] = np.where(np.isnan(values), identities, values.view(np.uint64))

    def hash_expression(expr: Expr) -> np.ndarray:
        if isinstance(expr, Const):
            return _hash_table_rows(expr.value.astype(float).view(np.uint64))
        if not isinstance(expr, Ref | FlatAccess):
            return _combine_hashes(*map(hash_expression, get_children(expr)))
        is_defined = expr.name in element_hashes
        elements = element_hashes[expr.name][expr.get_candidate_indices()] if is_defined else expr.flat_indices
        random_indices = (index for index in get_children(expr) if not isinstance(index, Const))
        return _combine_hashes(_hash_table_rows(elements), *map(hash_expression, random_indices))

    row_hashes: dict[Statement, np.ndarray] = {}
    for component_index, component in enumerate(schedule_statements(graph)):
        statement, salt = component.statements[0], np.array([-1 - component_index])
        if component.levels is not None:
            continue
        hashes = _combine_hashes(salt, *map(hash_expression, statement.inputs))
        row_hashes[statement] = broadcast_rows(hashes, statement.iterations.row_count)
        if isinstance(statement, Deterministic):
            flat_indices = statement.target.get_candidate_indices()
            element_hashes[statement.target.name][flat_indices] = _combine_hashes(
                hashes[:, None], np.arange(flat_indices.shape[1])
            )
        elif isinstance(statement, Stochastic) and statement in local_ranks:
            element_hashes[statement.target.name][statement.target.flat_indices] = _combine_hashes(
                salt, local_ranks[statement]
            )
    return row_hashes


def _hash_table_rows(table: np.ndarray) -> np.ndarray:
    table = table.reshape(len(table), -1)
    return _combine_hashes(table, np.arange(table.shape[1])).sum(axis=1)


def _combine_hashes(*operands: np.ndarray) -> np.ndarray:
    """Hash the integer `operands` in order, elementwise, with the finalizer of SplitMix64."""
    state = np.zeros(1, np.uint64)
    for operand in operands:
        state = state + operand.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state
