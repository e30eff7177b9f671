"""The evaluation order of statements. Statements may form a cycle although their elements do not.

It builds edges between rows only inside a cycle of statements; elsewhere the edges between statements suffice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from bugs2pymc.analysis import graph_algorithms
from bugs2pymc.analysis.element_reads import find_parent_indices, iterate_reads
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.ir.expressions import Expr
from bugs2pymc.ir.graph import Graph, Potential, Statement, Stochastic

# Heuristic: keeps the error message for a cycle to about one line.
MAX_LISTED_CYCLE_NODES = 8


@dataclass(frozen=True, eq=False)
class StrongComponent:
    """A strongly connected component of statements. In a recurrence, each row depends only on rows of lower `levels`.

    If `has_bound_cycle`, elements form a cycle through their bounds only, and `levels` ignores the bounds.
    """

    statements: tuple[Statement, ...]
    levels: tuple[np.ndarray, ...] | None = None
    has_bound_cycle: bool = False

    def iterate_steps(self) -> Iterator[tuple[Statement, np.ndarray]]:
        """Yield each statement with its row indices of one level, in ascending order of level."""
        if self.levels is None:
            yield self.statements[0], np.arange(self.statements[0].iterations.row_count)
            return
        steps = []
        for statement, row_levels in zip(self.statements, self.levels, strict=True):
            order = np.argsort(row_levels, kind="stable")
            for row_indices in np.split(order, np.flatnonzero(np.diff(row_levels[order])) + 1):
                steps.append((row_levels[row_indices[0]], statement, row_indices))
        for _, statement, row_indices in sorted(steps, key=lambda step: step[0]):
            yield statement, row_indices


_SCHEDULE_CACHE: WeakKeyDictionary[Graph, list[StrongComponent]] = WeakKeyDictionary()


def schedule_statements(graph: Graph) -> list[StrongComponent]:
    """Return the strongly connected components of the statements in topological order."""
    if graph not in _SCHEDULE_CACHE:
        parents = {
            statement_index: find_parent_indices(statement, graph)
            for statement_index, statement in enumerate(graph.statements)
        }
        _SCHEDULE_CACHE[graph] = [
            _schedule_recurrence(statement_indices, graph)
            if len(statement_indices) > 1 or statement_indices[0] in parents[statement_indices[0]]
            else StrongComponent((graph.statements[statement_indices[0]],))
            for statement_indices in graph_algorithms.find_strong_components(parents)
        ]
    return _SCHEDULE_CACHE[graph]


def _get_inputs_without_bounds(statement: Statement) -> tuple[Expr, ...]:
    if not isinstance(statement, Stochastic):
        return statement.inputs
    return () if statement.distribution.family.is_uniform else statement.distribution.args


def _schedule_recurrence(statement_indices: list[int], graph: Graph) -> StrongComponent:
    statements = tuple(graph.statements[statement_index] for statement_index in statement_indices)
    row_offsets = np.cumsum([0, *(statement.iterations.row_count for statement in statements)])
    offset_by_statement = np.full(len(graph.statements) + 1, -1)  # the last entry is for UNDEFINED_INDEX
    offset_by_statement[statement_indices] = row_offsets[:-1]

    def build_edges(get_inputs: Callable[[Statement], tuple[Expr, ...]]) -> tuple[np.ndarray, np.ndarray]:
        sources, targets = [np.zeros(0, int)], [np.zeros(0, int)]
        for row_offset, statement in zip(row_offsets, statements, strict=False):
            for reads in iterate_reads(get_inputs(statement), graph.definitions):
                source_offsets = offset_by_statement[reads.find_defining_statements(graph)]
                in_component = source_offsets >= 0
                if in_component.any():
                    source = source_offsets + reads.find_defining_rows(graph)
                    source, in_component, row_indices = np.broadcast_arrays(
                        source, in_component, np.arange(statement.iterations.row_count)[:, None]
                    )
                    sources.append(source[in_component])
                    targets.append(row_offset + row_indices[in_component])
        return np.concatenate(sources), np.concatenate(targets)

    for has_bound_cycle, get_inputs in (
        (False, lambda statement: statement.inputs),
        (True, _get_inputs_without_bounds),
    ):
        edge_arrays = build_edges(get_inputs)
        level = graph_algorithms.compute_topological_levels(row_offsets[-1], *edge_arrays)
        if (level != graph_algorithms.UNDEFINED_LEVEL).all():
            return StrongComponent(statements, tuple(np.split(level, row_offsets[1:-1])), has_bound_cycle)
    cycle = graph_algorithms.find_cycle(level, *edge_arrays)
    member_indices = np.searchsorted(row_offsets, cycle, side="right") - 1
    raise _make_cycle_error(
        [
            (statements[member_index], node - row_offsets[member_index])
            for member_index, node in zip(member_indices, cycle, strict=True)
        ],
        graph,
    )


def _make_cycle_error(cycle: list[tuple[Statement, int]], graph: Graph) -> BugsError:
    names = [
        graph.arrays[statement.target.name].format_element(statement.target.get_candidate_indices()[row, 0])
        for statement, row in cycle
        if not isinstance(statement, Potential)
    ]
    path = names[:MAX_LISTED_CYCLE_NODES] + ["..."] * (len(names) > MAX_LISTED_CYCLE_NODES) + names[:1]
    relation = cycle[0][0].syntax_node
    return make_error(
        "directed-cycle",
        f"{names[0]} depends on itself: {' needs '.join(path)}",
        relation.span if relation else None,
        note="BUGS statements are definitions in any order, not steps that update a value",
        help="define one of these nodes without the others, or give the new value a name of its own",
    )
