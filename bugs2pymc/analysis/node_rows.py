"""Numbers the rows of several statements consecutively, so that a pattern can identify a node by one integer."""

from collections.abc import Sequence

import numpy as np

from bugs2pymc.ir.graph import Graph, Stochastic

NO_ROW = -1


def number_rows(graph: Graph, statements: Sequence[Stochastic]) -> dict[str, np.ndarray]:
    """Return, for each array that `statements` define, the number of each element's row, or `NO_ROW`."""
    numbers = {item.target.name: np.full(graph.arrays[item.target.name].size, NO_ROW) for item in statements}
    start = 0
    for statement in statements:
        rows = start + np.arange(statement.iterations.row_count)
        numbers[statement.target.name][statement.target.get_candidate_indices()] = rows[:, None]
        start += len(rows)
    return numbers
