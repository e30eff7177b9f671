"""The emission and transition tables of Markov chains, as arguments of the functions in `library.markov`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.graph_algorithms import concatenate_ranges
from bugs2pymc.ir.editing import find_distinct_rows, group_indices_by_key
from bugs2pymc.ir.expressions import Const, Expr
from bugs2pymc.library.markov import MARKOV_LOG_LIKELIHOOD, StepColumn
from bugs2pymc.transforms.marginalization.discrete.emit import Emitter
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import CONSTANT, LOG_ZERO, ScalarIR
from bugs2pymc.transforms.marginalization.discrete.shared_tables import SummedTables, classify_segments
from bugs2pymc.transforms.marginalization.discrete.tables import enumerate_segments


@dataclass(frozen=True, eq=False)
class ChainTables:
    node_groups: list[np.ndarray]  # the concatenation is `log_weights`
    tables: np.ndarray
    steps: np.ndarray  # of the distinct chains
    variables: np.ndarray  # of all chains, in chain order
    step_indices: np.ndarray  # for each of `variables`
    lower_values: np.ndarray  # the value of state 0 of each of `variables`

    def has_feasible_states(self) -> bool:
        """Return False if every sequence of states has a weight of zero, whatever the parameters."""
        log_weights = np.where(np.concatenate(self.node_groups) == LOG_ZERO, -np.inf, 0)
        args = (array[None, None] for array in (log_weights, self.tables, self.steps))
        return bool(MARKOV_LOG_LIKELIHOOD.evaluate_numpy(*args).item() > -np.inf)

    def emit_arguments(self, emitter: Emitter) -> tuple[Expr, Expr, Expr]:
        """Return `log_weights`, `tables` and `steps`. `node_groups` must be roots of `emitter`."""
        log_weights = emitter.emit_concatenation(self.node_groups, "log_weights")
        return log_weights, Const(self.tables[None].astype(float)), Const(self.steps[None].astype(float))


def build_chain_tables(
    scalar_ir: ScalarIR,
    emissions: SummedTables,
    matrices: SummedTables,
    block_starts: np.ndarray,
    block_extents: np.ndarray,
    variables: np.ndarray,
    lower_values: np.ndarray,
) -> ChainTables:
    """Lay out the tables of `variables`. Each reads the block of its matrix that has its start and its extents."""
    # Crop each matrix to the blocks that are read.
    starts, stops = matrices.extents.copy(), np.zeros_like(matrices.extents)
    np.minimum.at(starts, matrices.classes, block_starts)
    np.maximum.at(stops, matrices.classes, block_starts + block_extents)
    extents = stops - starts
    matrix_indices, local_indices = enumerate_segments(extents.prod(axis=1))
    rows, columns = np.divmod(local_indices, extents[matrix_indices, 1]) + starts[matrix_indices].T
    matrix_nodes = matrices.nodes[
        matrices.offsets[matrix_indices] + rows * matrices.extents[matrix_indices, 1] + columns
    ]

    # A group of tables whose nodes come from one operation needs no gather.
    nodes = np.concatenate([emissions.nodes, matrix_nodes])
    sizes = np.concatenate([emissions.extents[:, 0], extents.prod(axis=1)])
    offsets, batch_indices = np.cumsum(sizes) - sizes, scalar_ir.batch_indices[nodes]
    lowest, highest = (ufunc.reduceat(batch_indices, offsets) for ufunc in (np.minimum, np.maximum))
    groups = [indices for _, indices in group_indices_by_key(np.where(lowest == highest, lowest, CONSTANT - 1))]
    order = np.concatenate(groups)
    table_starts = np.empty_like(offsets)
    table_starts[order] = np.cumsum(sizes[order]) - sizes[order]

    table_indices = np.column_stack([emissions.classes, len(emissions.extents) + matrices.classes])
    strides, (row, column) = extents[matrices.classes, 1], (block_starts - starts[matrices.classes]).T
    steps = np.ones((len(variables), len(StepColumn)), np.intp)
    steps[:, [StepColumn.PREVIOUS_SIZE, StepColumn.SIZE]] = block_extents
    steps[:, StepColumn.EMISSION_START] = table_starts[table_indices[:, 0]]
    steps[:, StepColumn.MATRIX_START] = table_starts[table_indices[:, 1]] + row * strides + column
    steps[:, StepColumn.MATRIX_STRIDE] = strides

    # Equal chains, such as equal capture histories, are computed once.
    chain_starts = np.flatnonzero(steps[:, StepColumn.PREVIOUS_SIZE] == 1)
    lengths = np.diff(chain_starts, append=len(steps))
    first_chains, classes = classify_segments(find_distinct_rows([steps], len(steps))[1], lengths)
    distinct_lengths = lengths[first_chains]
    distinct_steps = steps[concatenate_ranges(chain_starts[first_chains], distinct_lengths)]
    distinct_steps[:, StepColumn.MULTIPLICITY] = np.repeat(np.bincount(classes), distinct_lengths)
    return ChainTables(
        [nodes[concatenate_ranges(offsets[indices], sizes[indices])] for indices in groups],
        np.column_stack([sizes, np.bincount(table_indices.ravel(), minlength=len(sizes))])[order],
        distinct_steps,
        variables,
        concatenate_ranges((np.cumsum(distinct_lengths) - distinct_lengths)[classes], lengths),
        lower_values,
    )
