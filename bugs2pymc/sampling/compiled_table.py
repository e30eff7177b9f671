"""Evaluates deterministic elements of a graph in machine code, for a recovery that NumPy would run too slowly."""

import threading
from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.ir.editing import build_distribution_call, filter_rows
from bugs2pymc.ir.expressions import FlatAccess
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore

_compilation_lock = threading.Lock()  # several threads recover draws at once


class CompiledTable:
    """Computes the elements of `table` from the stochastic nodes of `graph`. The first call compiles it."""

    def __init__(self, graph: Graph, table: FlatAccess) -> None:
        self._graph, self._table = graph, table
        self._is_compiled = False

    def __call__(self, values: ValueStore) -> np.ndarray:
        """Return the table at each draw, shaped `(draw, *table.flat_indices.shape)`."""
        with _compilation_lock:
            if not self._is_compiled:
                self._compile_table()
        positions = np.empty((values.draw_count, self._density.size))
        for label, access in self._inputs.items():
            positions[:, self._density.slices[label]] = values[access.name][:, access.flat_indices.ravel()]
        return self._density.expand(positions, [self._label])[self._label].reshape(-1, *self._table.flat_indices.shape)

    def _compile_table(self) -> None:
        from bugs2pymc import codegen, native

        graph, shape = self._graph, (1, self._table.flat_indices.size)
        output = Array(graph.make_unique_name("table"), np.full(shape[1], np.nan))
        statements: list[Statement] = [
            Deterministic(
                target=FlatAccess(output.name, np.arange(shape[1]).reshape(shape)),
                value=FlatAccess(self._table.name, self._table.flat_indices.reshape(shape)),
                iterations=IterationSpace(),
            )
        ]
        ancestors = find_ancestors(graph, [self._table], is_deterministic)
        for statement, row_mask in ancestors.row_masks.items():
            if isinstance(statement, Deterministic):
                statements += filter_rows(statement, row_mask)
            elif isinstance(statement, Stochastic) and row_mask.any():
                elements = statement.target.flat_indices.ravel()
                statements.append(
                    _declare_input(statement, elements[ancestors.element_masks[statement.target.name][elements]])
                )
        graph = replace(graph, arrays={**graph.arrays, output.name: output}, statements=tuple(statements))
        model = codegen.generate_model(graph, exports=[output.name])
        (self._label,), self._inputs = model.exports, model.free_variables
        self._density = native.compile_density(model.source, model.data, model.structural_keys, [self._label])
        self._is_compiled = True


def _declare_input(statement: Stochastic, elements: np.ndarray) -> Stochastic:
    """Declare `elements` as unbounded, so that their coordinates are their values."""
    return Stochastic(
        target=FlatAccess(statement.target.name, elements),
        distribution=build_distribution_call("dflat"),
        role=Role.LATENT,
        iterations=IterationSpace(len(elements)),
    )
