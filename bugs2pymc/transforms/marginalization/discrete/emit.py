"""Conversion of the live part of a scalar IR to graph statements."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from bugs2pymc.ir.expressions import Const, Expr, FlatAccess
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Statement
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import (
    CONSTANT,
    MAX_PADDING_ENTRIES,
    InputBatch,
    OperationBatch,
    ScalarIR,
)
from bugs2pymc.transforms.marginalization.discrete.tables import sort_unique

MAX_RECOMPUTATION_RATIO = 1.25  # mean reads per node above which it is stored; heuristic: recomputation against a copy


class Emitter:
    """Call `emit_expression` for each of `roots`, then `build_graph` for the statements that those expressions read.

    A batch with one reader is inlined into that reader's expression. Any other batch is stored in an array.
    """

    def __init__(self, scalar_ir: ScalarIR, base_graph: Graph, roots: Sequence[np.ndarray]) -> None:
        self._scalar_ir = scalar_ir
        self._base_graph = base_graph
        self._arrays = dict(base_graph.arrays)
        self._statements: list[Statement] = []
        self._stored_batches: dict[int, tuple[str, np.ndarray]] = {}  # by batch index: array name and nodes
        self._storage_indices = np.zeros(scalar_ir.node_count, np.intp)  # flat index of a stored node in its array
        self._is_live = np.zeros(scalar_ir.node_count, bool)
        self._reader_counts = np.zeros(len(scalar_ir.batches), int)
        for root in roots:
            self._mark_live(root)
        live_batches = {}
        for batch_index, batch in reversed(list(enumerate(scalar_ir.batches))):
            if isinstance(batch, OperationBatch) and self._reader_counts[batch_index]:
                is_live = self._is_live[batch.start : batch.start + batch.row_count * prod(batch.shape)]
                live_batches[batch_index] = batch, np.flatnonzero(is_live.reshape(batch.row_count, -1).any(axis=1))
                for arg in batch.select_args(live_batches[batch_index][1]):
                    self._mark_live(arg)
        for batch_index, (batch, live_rows) in reversed(live_batches.items()):
            if batch.shape or self._reader_counts[batch_index] > 1:
                self._store_batch(batch_index, batch, live_rows)

    def build_graph(self, *extra_statements: Statement) -> Graph:
        return replace(
            self._base_graph,
            arrays=self._arrays,
            statements=(*self._base_graph.statements, *self._statements, *extra_statements),
        )

    def emit_expression(self, nodes: np.ndarray) -> Expr:
        """Return an expression that evaluates to `nodes`, with shape `(rows, *shape)`."""
        if (nodes == nodes[0]).all():
            nodes = nodes[:1]
        batch_indices = self._scalar_ir.batch_indices[nodes]
        batch_index = int(batch_indices.flat[0])
        if (batch_indices != batch_index).any():
            return self._gather_nodes(nodes)
        if batch_index == CONSTANT:
            return Const(self._scalar_ir.constant_values[nodes])
        batch = self._scalar_ir.batches[batch_index]
        if isinstance(batch, InputBatch):
            return FlatAccess(batch.name, nodes - batch.start)
        if batch_index in self._stored_batches:
            return FlatAccess(self._stored_batches[batch_index][0], self._storage_indices[nodes])
        if nodes.ndim > 1 or len(nodes) > MAX_RECOMPUTATION_RATIO * len(sort_unique(nodes)):
            return self._gather_nodes(nodes)
        return self._emit_operation(batch, nodes - batch.start)

    def emit_concatenation(self, node_groups: Sequence[np.ndarray], label: str) -> FlatAccess:
        """Return one row that holds all of `node_groups`. Each is computed in its final order."""
        values = [self._emit_in_place(nodes) for nodes in node_groups]
        groups = np.split(np.arange(sum(map(len, node_groups))), np.cumsum([len(nodes) for nodes in node_groups])[:-1])
        known_values = np.full(groups[-1][-1] + 1, np.nan)
        name = self._add_array(label, known_values)
        for flat_indices, value in zip(groups, values, strict=True):
            if isinstance(value, Const):
                known_values[flat_indices] = value.value
            else:
                self._add_definition(name, flat_indices, value)
        return FlatAccess(name, np.arange(len(known_values))[None])

    def _emit_in_place(self, nodes: np.ndarray) -> Expr:
        """Like `emit_expression`, but compute distinct scalar `nodes` even if stored, which avoids a gather."""
        batch_indices = self._scalar_ir.batch_indices[nodes]
        batch = self._scalar_ir.batches[batch_indices[0]] if batch_indices.min() == batch_indices.max() >= 0 else None
        if isinstance(batch, OperationBatch) and not batch.shape and len(sort_unique(nodes)) == len(nodes):
            return self._emit_operation(batch, nodes - batch.start)
        return self.emit_expression(nodes)

    def _mark_live(self, nodes: np.ndarray) -> None:
        self._is_live[nodes] = True
        batch_indices = self._scalar_ir.batch_indices[nodes]
        self._reader_counts += np.bincount(batch_indices[batch_indices >= 0], minlength=len(self._reader_counts)) > 0

    def _emit_operation(self, batch: OperationBatch, row_indices: np.ndarray) -> Expr:
        return batch.builder(*map(self.emit_expression, batch.select_args(row_indices)))

    def _store_batch(self, batch_index: int, batch: OperationBatch, row_indices: np.ndarray) -> None:
        width = prod(batch.shape)
        flat_indices = np.arange(len(row_indices) * width).reshape(-1, width)
        nodes = batch.start + row_indices[:, None] * width + np.arange(width)
        self._storage_indices[nodes] = flat_indices
        value = self._emit_operation(batch, row_indices)
        name = self._add_array(batch.label, np.full(flat_indices.size, np.nan))
        self._stored_batches[batch_index] = name, nodes.ravel()
        self._add_definition(name, flat_indices.reshape(-1, *batch.shape), value)

    def _gather_nodes(self, nodes: np.ndarray) -> FlatAccess:
        """Return an access to `nodes` in a new array, which stores each distinct node once, ordered by batch."""
        batch_indices = self._scalar_ir.batch_indices[sort_unique(nodes)]
        # Copying an entire stored array avoids a gather.
        copied_arrays = [
            stored_nodes
            for batch_index, (_, stored_nodes) in self._stored_batches.items()
            if 0
            < (requested_count := np.count_nonzero(batch_indices == batch_index))
            < len(stored_nodes)
            <= MAX_PADDING_ENTRIES + 2 * requested_count
        ]
        unique_nodes, inverse_indices = np.unique(np.concatenate([nodes.ravel(), *copied_arrays]), return_inverse=True)
        order = np.argsort(self._scalar_ir.batch_indices[unique_nodes], kind="stable")
        unique_nodes, batch_indices = unique_nodes[order], self._scalar_ir.batch_indices[unique_nodes[order]]
        last_batch = self._scalar_ir.batches[batch_indices[-1]]
        label = last_batch.label if isinstance(last_batch, OperationBatch) else f"{last_batch.name}.given"
        name = self._add_array(label, self._scalar_ir.constant_values[unique_nodes])
        for batch_index in np.flatnonzero(np.bincount(batch_indices[batch_indices != CONSTANT])).tolist():
            flat_indices = np.flatnonzero(batch_indices == batch_index)
            self._add_definition(name, flat_indices, self.emit_expression(unique_nodes[flat_indices]))
        return FlatAccess(name, np.argsort(order)[inverse_indices[: nodes.size]].reshape(nodes.shape))

    def _add_array(self, label: str, known_values: np.ndarray) -> str:
        name, suffix = label, 1
        while name in self._arrays:
            suffix += 1
            name = f"{label}.{suffix}"
        self._arrays[name] = Array(name, known_values, is_state_table=True)
        return name

    def _add_definition(self, name: str, flat_indices: np.ndarray, value: Expr) -> None:
        note = "part of the discrete marginalization"
        self._statements.append(
            Deterministic(
                target=FlatAccess(name, flat_indices),
                value=value,
                iterations=IterationSpace(len(flat_indices)),
                note=note,
            )
        )
