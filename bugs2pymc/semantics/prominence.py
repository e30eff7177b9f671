"""Ranking of a model's arrays by how likely each is to be a quantity of interest."""

from enum import IntEnum

import numpy as np

from bugs2pymc.analysis.reachability import find_rows_read_by
from bugs2pymc.ir.graph import Graph, Potential, Role, Stochastic
from bugs2pymc.syntax import tree


class Prominence(IntEnum):
    """In display order."""

    PARAMETER = 0  # latent, and scalar or without a latent parent
    RESULT = 1  # deterministic or generated
    EFFECT = 2  # any other latent array
    ROW = 3  # any array that has elements for each row of the data


def rank_arrays(graph: Graph) -> dict[str, Prominence]:
    """Return the prominence of each array that a statement defines."""
    row_bounds = {_get_longest_loop_bound(statement) for statement in graph.get_stochastic(Role.OBSERVED)} - {None}
    ranks: dict[str, Prominence] = {}
    for statement in graph.statements:
        if isinstance(statement, Potential):
            continue
        if any(_get_upper_bound(loop) in row_bounds for loop in statement.iterations.loops):
            rank = Prominence.ROW
        elif not (isinstance(statement, Stochastic) and statement.role is Role.LATENT):
            rank = Prominence.RESULT
        elif statement.iterations.loops and _has_latent_parent(statement, graph):
            rank = Prominence.EFFECT
        else:
            rank = Prominence.PARAMETER
        ranks[statement.target.name] = max(rank, ranks.get(statement.target.name, rank))
    return ranks


def _has_latent_parent(statement: Stochastic, graph: Graph) -> bool:
    parent_rows = find_rows_read_by(graph, [statement])
    return any(parent_rows[other].any() for other in graph.get_stochastic(Role.LATENT))


def _get_upper_bound(loop: tree.Loop) -> tree.Expr:
    return loop.iterable.last if isinstance(loop.iterable, tree.Range) else loop.iterable


def _get_longest_loop_bound(statement: Stochastic) -> tree.Expr | None:
    counters = statement.iterations.counters
    loops = [loop for loop in statement.iterations.loops if loop.counter in counters]
    return _get_upper_bound(max(loops, key=lambda loop: np.ptp(counters[loop.counter]))) if loops else None
