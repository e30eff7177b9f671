"""A numbering of the scalar discrete latent nodes of a graph, with their unconditional support bounds."""

from collections.abc import Iterator

import numpy as np

from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import fold_constants

# Heuristic limit on table size: a larger support is treated as unbounded, and truncated.
MAX_ENUMERATED_STATES = 100_000


class DiscreteVariables:
    def __init__(self, graph: Graph) -> None:
        self.statements = [
            statement
            for statement in graph.get_stochastic(Role.LATENT)
            if statement.distribution.family.is_discrete and not statement.target.shape
        ]
        self.offsets = np.cumsum([0, *(statement.iterations.row_count for statement in self.statements)])
        self.count = int(self.offsets[-1])
        self.lower, self.upper = np.empty(self.count), np.empty(self.count)
        for statement, variable_indices in self.iterate_statements():
            lower, upper = compute_constant_bounds(statement.map_inputs(lambda expr: fold_constants(expr, graph)))
            self.lower[variable_indices], self.upper[variable_indices] = np.ceil(lower), np.floor(upper)
        self.is_bounded = self.upper - self.lower < MAX_ENUMERATED_STATES

    def iterate_statements(self) -> Iterator[tuple[Stochastic, np.ndarray]]:
        """Yield each statement with the variable index of each of its rows."""
        for statement, offset in zip(self.statements, self.offsets, strict=False):
            yield statement, offset + np.arange(statement.iterations.row_count)

    def iterate_selected(self, variable_mask: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield (array name, flat indices, variable indices) for each statement with variables in `variable_mask`."""
        for statement, variable_indices in self.iterate_statements():
            if (row_mask := variable_mask[variable_indices]).any():
                yield statement.target.name, statement.target.flat_indices[row_mask], variable_indices[row_mask]
