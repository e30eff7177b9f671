"""A density with a diagonal and low-rank linear preconditioner, which is equivalent to a mass matrix."""

import ctypes
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from bugs2pymc.native import jit, memory
from bugs2pymc.native.cache import load_or_compile_library
from bugs2pymc.native.density import Density
from bugs2pymc.native.llvm import Function, Module, Value, Variable
from bugs2pymc.native.program import Program

LANE_COUNT = 16  # two of the widest vector registers per iteration


@dataclass(frozen=True, eq=False)
class PreconditionedDensity:
    """The position is `centre + scale * y`, where `y` is `z` scaled by `factors` along orthonormal `eigenvectors`."""

    density: Density
    centre: np.ndarray
    scale: np.ndarray
    eigenvectors: np.ndarray  # (rank, size)
    factors: np.ndarray

    @property
    def size(self) -> int:
        return self.density.size

    def _apply_low_rank(self, z: np.ndarray, factors: np.ndarray) -> np.ndarray:
        # Avoid BLAS: its rounding depends on the row count, and draws must not depend on how they are batched.
        coefficients = np.einsum("...i,ki->...k", z, self.eigenvectors) * (factors - 1)
        return z + np.einsum("...k,ki->...i", coefficients, self.eigenvectors)

    def to_position(self, z: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * self._apply_low_rank(z, self.factors)

    def to_coordinates(self, x: np.ndarray) -> np.ndarray:
        return self._apply_low_rank((x - self.centre) / self.scale, 1 / self.factors)

    def logp_grad(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.density.logp_grad(self.to_position(z))
        return value, self._apply_low_rank(self.scale * gradient, self.factors)

    @property
    def program(self) -> Program:
        return self.density.program

    def with_reading(self, is_exact: bool) -> "PreconditionedDensity":
        return replace(self, density=self.density.with_reading(is_exact))

    def create_workspace(self) -> "PreconditionedWorkspace":
        return PreconditionedWorkspace(self)


class _KernelContext(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logp_grad", "user_data", "rows", "gains")),
        *((name, ctypes.c_int64) for name in ("padded_size", "rank")),
    )


class PreconditionedWorkspace:
    """Like `Workspace`. Its rows, zero-padded to full vectors, are scratch, centre, scale and the eigenvectors."""

    def __init__(self, density: PreconditionedDensity) -> None:
        size, rank = density.size, len(density.eigenvectors)
        padded_size = -(-size // LANE_COUNT) * LANE_COUNT
        self._base_workspace, self._gains = density.density.create_workspace(), density.factors - 1
        self._rows = memory.allocate_aligned(padded_size * (3 + rank))[: padded_size * (3 + rank)].reshape(
            -1, padded_size
        )
        self._rows[:] = 0
        self._rows[1:, :size] = [density.centre, density.scale, *density.eigenvectors]
        pointers = (
            self._base_workspace.logp_grad,
            self._base_workspace.user_data,
            self._rows.ctypes.data,
            self._gains.ctypes.data,
        )
        self._context = _KernelContext(*pointers, padded_size, rank)
        self.user_data = ctypes.addressof(self._context)
        self.logp_grad = _load_library().get_address("preconditioned_logp_grad")


@cache
def _load_library() -> jit.Library:
    module = Module()
    function = Function(module, "preconditioned_logp_grad", ["i64", "ptr", "ptr", "ptr", "ptr"])
    size, z, gradient, logp, context = function.params
    base_logp_grad, user_data, scratch, gains, padded_size, rank = (
        context.offset_pointer(getattr(_KernelContext, field[0]).offset, "i8").load(
            "ptr" if field[1] is ctypes.c_void_p else "i64"
        )
        for field in _KernelContext._fields_
    )
    centre, scale = scratch + padded_size, scratch + padded_size * 2

    def load_vector(row: Value, offset: Value) -> Value:
        return (row + offset).load(lanes=LANE_COUNT)

    def emit_low_rank_update() -> None:
        with function.emit_for(0, rank) as k:
            eigenvector, total = scratch + padded_size * (k + 3), Variable(function.make_constant(0, lanes=LANE_COUNT))
            with function.emit_for(0, padded_size, LANE_COUNT) as offset:
                total.store(load_vector(eigenvector, offset).fma(load_vector(scratch, offset), total.load()))
            coefficient = (total.load().reduce_lanes(lambda a, b: a + b) * gains[k]).splat(LANE_COUNT)
            with function.emit_for(0, padded_size, LANE_COUNT) as offset:
                (scratch + offset).store(
                    load_vector(eigenvector, offset).fma(coefficient, load_vector(scratch, offset))
                )

    def copy_to_scratch(source: Value) -> None:
        function.emit_memcpy(scratch, source, size)
        function.emit_zero_fill(
            scratch + size, padded_size - size
        )  # a non-finite evaluation may have left NaN in the padding

    copy_to_scratch(z)
    emit_low_rank_update()
    with function.emit_for(0, padded_size, LANE_COUNT) as offset:
        (scratch + offset).store(
            load_vector(scale, offset).fma(load_vector(scratch, offset), load_vector(centre, offset))
        )
    status_code = function.emit_call(base_logp_grad.name, [size, scratch, gradient, logp, user_data], "i64")
    copy_to_scratch(gradient)
    with function.emit_for(0, padded_size, LANE_COUNT) as offset:
        (scratch + offset).store(load_vector(scale, offset) * load_vector(scratch, offset))
    emit_low_rank_update()
    function.emit_memcpy(gradient, scratch, size)
    function.finish_definition(status_code, is_exported=True)
    return load_or_compile_library(module)
