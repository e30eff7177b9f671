"""Collects the expressions that a kernel reads, and gives each value an index into one buffer."""

from math import prod

import numpy as np

from bugs2pymc.ir.editing import broadcast_rows, count_rows
from bugs2pymc.ir.expressions import Const, Expr
from bugs2pymc.ir.graph import IterationSpace
from bugs2pymc.sampling.steps.interface import Output

ONE_INDEX, ZERO_INDEX = -2, -1


class OutputTable:
    """`outputs` fill the buffer from its start. Constants need no evaluation: they end it, at negative indices."""

    def __init__(self) -> None:
        self.outputs: dict[str, Output] = {}
        self._output_size = 0
        self._constants = np.array([1.0, 0.0])

    def add_values(self, expr: Expr, iterations: IterationSpace) -> np.ndarray:
        """Return the index of each value of `expr`, shaped `(rows, *shape)`. Equal rows may share their indices."""
        if isinstance(expr, Const):
            self._constants = np.concatenate([expr.value.ravel(), self._constants])
            indices = np.arange(expr.value.size).reshape(expr.value.shape) - len(self._constants)
        else:
            indices = self.add_output(expr, iterations if count_rows(expr) > 1 else IterationSpace())
        return broadcast_rows(indices, iterations.row_count)

    def add_output(self, expr: Expr, iterations: IterationSpace) -> np.ndarray:
        """Like `add_values`, with distinct and consecutive indices that every evaluation overwrites."""
        shape = (iterations.row_count, *expr.shape)
        self.outputs[f"output{len(self.outputs)}"] = Output(expr, iterations)
        self._output_size += prod(shape)
        return np.arange(self._output_size - prod(shape), self._output_size).reshape(shape)

    def allocate_buffer(self) -> np.ndarray:
        return np.concatenate([np.zeros(self._output_size), self._constants])
