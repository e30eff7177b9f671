"""A model's log density and gradient in machine code, bound to one data set."""

import ctypes
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bugs2pymc import limits
from bugs2pymc.native import cache as programs
from bugs2pymc.native import memory
from bugs2pymc.native.program import IS_EXACT_KEY, EntryPoint, Program, format_entry_symbol
from bugs2pymc.native.row_parallelism import run_on_rows

# Heuristic: bounds the temporary buffer of `expand` at about 16 MiB, however few variables are requested.
MAX_EXPAND_CHUNK_DOUBLES = 1 << 21


def compile_density(
    source: str,
    data: Mapping[str, Any],
    structure: Collection[str] = (),
    outputs: Sequence[str] = (),
    entry_points: Sequence[EntryPoint] = (),
) -> "Density":
    """Compile the density of the `pm.Model` returned by `build_model(data)` in `source`.

    `structure` names the data whose values determine the model's structure; new values of other data need no
    recompilation. `outputs` names the deterministics that `expand` returns in addition to the free variables.
    """
    arrays = {name: np.asarray(value) for name, value in data.items()}
    key = programs.compute_key(source, arrays, structure, outputs, entry_points)
    program = programs.load_program(key)
    if program is None or not program.matches_data(arrays):
        from bugs2pymc.native.compiler import compile_source  # imports PyMC

        program = compile_source(source, arrays, structure, outputs, entry_points)
        programs.store_program(key, program)
    return Density(program, arrays, (source, structure, outputs, entry_points))


def compile_pymc_model(model: Any, outputs: Sequence[str] = (), entry_points: Sequence[EntryPoint] = ()) -> "Density":
    """Compile the density of an existing `pm.Model`, with its current data as constants. It is not cached."""
    from bugs2pymc.native.compiler import compile_program

    return Density(
        compile_program(lambda data: model, {}, (), outputs, entry_points), {}, ("", (), outputs, entry_points)
    )


def _compute_slices(lengths: Iterable[tuple[str, int]]) -> dict[str, slice]:
    slices, start = {}, 0
    for name, length in lengths:
        slices[name], start = slice(start, start + length), start + length
    return slices


class Workspace:
    """Per-thread memory, and the addresses of C functions that take `user_data` as their last argument.

    `logp_grad` is `int64(uint64 size, double* x, double* gradient, double* logp, void* user_data)`. It returns 0, or 3
    if the gradient is not finite, or 4 if the log density is not. `expand` is
    `int64(uint64 size, uint64 expanded_size, double* x, double* out, void* user_data)`.
    """

    def __init__(self, program: Program, tables: np.ndarray) -> None:
        self._keepalive = (program, tables)
        self._memory = memory.allocate_aligned(program.workspace_size)
        self._memory.view(np.uint64)[0] = tables.ctypes.data
        self.user_data: int = self._memory.ctypes.data
        self.logp_grad = program.library.get_address("logp_grad")
        self.expand = program.library.get_address("expand")


class Density:
    """A compiled log density. Positions are flat and unconstrained; discrete variables are floats with gradient 0."""

    def __init__(
        self,
        program: Program,
        data: Mapping[str, np.ndarray],
        model: tuple[str, Collection[str], Sequence[str], Sequence[EntryPoint]],
        is_exact: bool = True,
    ) -> None:
        self.program, self._data, self._model, self._is_exact = program, data, model, is_exact
        self.slices = _compute_slices((name, length) for name, length, _ in program.free_variables)
        masks = [np.full(length, is_discrete) for _, length, is_discrete in program.free_variables]
        self.discrete_mask = np.concatenate([np.zeros(0, bool), *masks])
        self.size = len(self.discrete_mask)
        self.expanded_slices = _compute_slices(program.expanded_variables)
        self.expanded_size = sum(length for _, length in program.expanded_variables)
        table_values = program.table_graph.evaluate_results({**data, IS_EXACT_KEY: np.array(float(is_exact))})
        self._tables = memory.fill_tables(program.tables_size, program.tables, table_values)
        self._thread_local = threading.local()
        pointer, get_address = ctypes.c_void_p, program.library.get_address
        self._logp_grad_rows = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[pointer] * 4)(get_address("logp_grad_rows"))
        self._expand_rows = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[pointer] * 3)(get_address("expand_rows"))

    def create_workspace(self) -> Workspace:
        return Workspace(self.program, self._tables)

    def get_entry_address(self, entry_point: EntryPoint) -> int:
        """Return the address of one of the `entry_points` that were passed to `compile_density`."""
        *_, entry_points = self._model
        return self.program.library.get_address(format_entry_symbol(entry_points.index(entry_point)))

    def _get_user_data(self) -> int:
        if not hasattr(self._thread_local, "workspace"):
            self._thread_local.workspace = self.create_workspace()
        return self._thread_local.workspace.user_data

    def _validate_positions(self, x: np.ndarray) -> np.ndarray:
        rows = np.ascontiguousarray(np.atleast_2d(x), dtype=float)
        if rows.ndim != 2 or rows.shape[1] != self.size:
            raise ValueError(f"expected positions of length {self.size}, got shape {np.shape(x)}")
        return rows

    def logp_grad(self, x: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return the log density (never NaN) and its gradient, at the position `x` or at each row of `x`."""
        limits.check_deadline()  # every search and initialization loops over this call
        rows = self._validate_positions(x)
        logp, gradient = np.empty(len(rows)), np.empty(rows.shape)

        def evaluate_rows(start: int, stop: int) -> None:
            pointers = (array[start:].ctypes.data for array in (rows, gradient, logp))
            self._logp_grad_rows(stop - start, *pointers, self._get_user_data())

        run_on_rows(evaluate_rows, len(rows))
        return (logp, gradient) if np.ndim(x) == 2 else (float(logp[0]), gradient[0])

    def expand(self, positions: np.ndarray, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Return the values of the free variables and outputs, each with shape `(row count, flat size)`."""
        rows = self._validate_positions(positions)
        column_slices = self.expanded_slices if names is None else {name: self.expanded_slices[name] for name in names}
        values = {
            name: np.empty((len(rows), column_slice.stop - column_slice.start))
            for name, column_slice in column_slices.items()
        }
        chunk_row_count = 1 + MAX_EXPAND_CHUNK_DOUBLES // (self.expanded_size + 1)
        for start in range(0, len(rows), chunk_row_count):
            chunk = rows[start : start + chunk_row_count]
            out = np.empty((len(chunk), self.expanded_size))
            self._expand_rows(len(chunk), chunk.ctypes.data, out.ctypes.data, self._get_user_data())
            for name, column_slice in column_slices.items():
                values[name][start : start + chunk_row_count] = out[:, column_slice]
        return values

    def position(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return the unconstrained position at which the free variables have the flat `values`."""
        lengths = self.program.expanded_variables[: len(self.slices)]
        flat_values = np.concatenate([[], *(np.reshape(values[name], length) for name, length in lengths)])
        return np.concatenate(
            [
                [],
                *(
                    segment.ravel()
                    for segment in self.program.unconstrain_graph.evaluate_results(self._data, flat_values)
                ),
            ]
        )

    def with_data(self, data: Mapping[str, Any]) -> "Density":
        """Return the density of the same model with the entries of `data` replaced."""
        source, structure, outputs, entry_points = self._model
        density = compile_density(source, {**self._data, **data}, structure, outputs, entry_points)
        return density.with_reading(self._is_exact)

    def with_reading(self, is_exact: bool) -> "Density":
        """Return the exact density, or the smooth surrogate of a model with dequantized counts: see `relaxation.py`."""
        if is_exact == self._is_exact or not self.program.has_surrogate:
            return self
        return Density(self.program, self._data, self._model, is_exact)
