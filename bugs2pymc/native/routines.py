"""Code generation for sorting and linear algebra.

Matrices are stored in C order, which LAPACK reads as their transpose. Small matrices use generated loops instead.
"""

import math
from collections.abc import Callable

from bugs2pymc.native import vecmath
from bugs2pymc.native.llvm import Function, Number, Value, Variable, call_subroutine

# Heuristic: below this matrix dimension, LAPACK's call overhead outweighs its faster kernels.
MIN_LAPACK_DIMENSION = 16


def _call_fortran(function: Function, symbol: str, *args: Value | int | float | str) -> Value:
    """Emit a call to a BLAS or LAPACK routine, passing `args` by reference. Return the last argument as i32."""
    function.module.imports.add(symbol)
    pointers = []
    for arg in args:
        if isinstance(arg, str):
            arg = function.make_constant(ord(arg), "i8")
        elif not isinstance(arg, Value):
            arg = function.make_constant(arg, "double" if isinstance(arg, float) else "i32")
        elif arg.kind == "i64":
            arg = arg.cast("trunc", "i32")
        pointers.append(arg if arg.kind == "ptr" else Variable(arg).pointer)
    function.emit_call(symbol, pointers)
    return pointers[-1].load("i32")


def _fill_if(condition: Value, out: Value, count: Value, value: float) -> None:
    with out.function.emit_if(condition), out.function.emit_for(0, count) as k:
        out[k] = value


def _dot(a: Value, b: Value, start: Number, stop: Value, b_stride: Number = 1) -> Value:
    total = Variable(a.function.make_constant(0))
    with a.function.emit_for(start, stop) as k:
        total.store(a[k].fma(b[k * b_stride], total.load()))
    return total.load()


def _copy_lower_triangle(out: Value, a: Value, n: Value) -> None:
    out.function.emit_zero_fill(out, n * n)
    with out.function.emit_for(0, n) as i:
        out.function.emit_memcpy(out + i * n, a + i * n, i + 1)


def cholesky(out: Value, a: Value, n: Value) -> None:
    function = out.function
    has_failed = Variable(function.make_constant(0, "i1"))
    with function.emit_for(0, n) as i:
        row = out + i * n
        with function.emit_for(0, i) as j:
            row[j] = (a[i * n + j] - _dot(row, out + j * n, 0, j)) / out[j * n + j]
            out[j * n + i] = 0
        squared_pivot = a[i * n + i] - _dot(row, row, 0, i)
        has_failed.store(has_failed.load() | ~(squared_pivot > 0))
        row[i] = squared_pivot.call_intrinsic("sqrt")
    _fill_if(has_failed.load(), out, n * n, math.nan)


def cholesky_lapack(out: Value, a: Value, n: Value) -> None:
    _copy_lower_triangle(out, a, n)
    _fill_if(_call_fortran(out.function, "lapack.dpotrf", "U", n, out, n, 0).compare_not_equal(0), out, n * n, math.nan)


def invert_lower(out: Value, a: Value, n: Value) -> None:
    with out.function.emit_for(0, n) as i:
        row = a + i * n
        out[i * n + i] = pivot = 1 / row[i]
        with out.function.emit_for(0, i) as j:
            out[i * n + j] = -_dot(row, out + j, j, i, n) * pivot
            out[j * n + i] = 0


def invert_lower_lapack(out: Value, a: Value, n: Value) -> None:
    _copy_lower_triangle(out, a, n)
    _fill_if(
        _call_fortran(out.function, "lapack.dtrtri", "U", "N", n, out, n, 0).compare_not_equal(0), out, n * n, math.nan
    )


def invert_from_cholesky_lapack(out: Value, factor: Value, n: Value) -> None:
    function = out.function
    function.emit_memcpy(out, factor, n * n)
    _call_fortran(function, "lapack.dpotri", "U", n, out, n, 0)
    with function.emit_for(0, n) as i, function.emit_for(0, i) as j:
        out[j * n + i] = out[i * n + j]


def _store_identity(out: Value, n: Value) -> None:
    out.function.emit_zero_fill(out, n * n)
    with out.function.emit_for(0, n) as i:
        out[i * n + i] = 1


def _store_log_determinant(out: Value, n: Value, triangular_factor: Value, sign: Variable) -> None:
    """Store the determinant's sign and logarithm after the inverse in `out`, from a triangular factor's diagonal."""
    log_det = Variable(out.function.make_constant(0))
    with out.function.emit_for(0, n) as i:
        pivot = triangular_factor[i * n + i]
        sign.store((pivot < 0).select(-sign.load(), sign.load()))
        log_det.store(
            pivot.compare_equal(0).select(-math.inf, log_det.load() + call_subroutine(vecmath.log, abs(pivot)))
        )
    is_singular = log_det.load().compare_equal(-math.inf)
    _fill_if(is_singular, out, n * n, math.nan)
    out[n * n], out[n * n + 1] = is_singular.select(0, sign.load()), log_det.load()


def invert(out: Value, a: Value, n: Value, scratch: Value) -> None:
    """Emit Gauss-Jordan elimination with partial pivoting."""
    function = out.function
    function.emit_memcpy(scratch, a, n * n)
    _store_identity(out, n)
    sign = Variable(function.make_constant(1))
    with function.emit_for(0, n) as k:
        pivot_row = Variable(k)
        with function.emit_for(k + 1, n) as i:
            pivot_row.store(
                (abs(scratch[i * n + k]) > abs(scratch[pivot_row.load() * n + k])).select(i, pivot_row.load())
            )
        with function.emit_if(pivot_row.load().compare_not_equal(k)):
            sign.store(-sign.load())
            with function.emit_for(0, n) as j:
                for matrix in (scratch, out):
                    row_offset, pivot_offset = k * n + j, pivot_row.load() * n + j
                    matrix[row_offset], matrix[pivot_offset] = matrix[pivot_offset], matrix[row_offset]
        pivot = scratch[k * n + k]
        with function.emit_for(0, n) as i, function.emit_if(i.compare_not_equal(k) & pivot.compare_not_equal(0)):
            factor = -scratch[i * n + k] / pivot
            scratch[i * n + k] = 0
            with function.emit_for(k + 1, n) as j:
                scratch[i * n + j] = factor.fma(scratch[k * n + j], scratch[i * n + j])
            with function.emit_for(0, n) as j:
                out[i * n + j] = factor.fma(out[k * n + j], out[i * n + j])
    with function.emit_for(0, n) as i, function.emit_for(0, n) as j:
        out[i * n + j] = out[i * n + j] / scratch[i * n + i]
    _store_log_determinant(out, n, scratch, sign)


def invert_lapack(out: Value, a: Value, n: Value, scratch: Value) -> None:
    function, pivots = out.function, scratch + n * n
    function.emit_memcpy(scratch, a, n * n)
    _store_identity(out, n)
    _call_fortran(function, "lapack.dgesv", n, n, scratch, n, pivots, out, n, 0)
    sign = Variable(function.make_constant(1))
    with function.emit_for(0, n) as i:
        is_swapped = pivots.offset_pointer(i, "i32").load("i32").cast("sext", "i64").compare_not_equal(i + 1)
        sign.store(is_swapped.select(-sign.load(), sign.load()))
    _store_log_determinant(out, n, scratch, sign)


def matmul(out: Value, a: Value, b: Value, row_count: Value, inner_size: Value, column_count: Value) -> None:
    _call_fortran(
        out.function,
        "blas.dgemm",
        "N",
        "N",
        column_count,
        row_count,
        inner_size,
        1.0,
        b,
        column_count,
        a,
        inner_size,
        0.0,
        out,
        column_count,
    )


def argsort(out: Value, keys: Value, n: Value) -> None:
    """Emit a Shell sort of the indices, with a gap ratio of 5/11. Ties keep their order."""
    function = out.function
    with function.emit_for(0, n) as i:
        out[i] = i.cast("sitofp", "double")
    gap = Variable(n)
    with function.emit_while() as continue_if:
        continue_if(gap.load() > 1)
        gap.store((gap.load() < 5).select(n.coerce_operand(1), gap.load() * 5 / 11))
        with function.emit_for(gap.load(), n) as i:
            key_index, insert_index = out[i], Variable(i)
            key = keys[key_index.cast("fptosi", "i64")]
            with function.emit_while() as shift_if:
                previous_index = insert_index.load() - gap.load()
                shift_if(previous_index >= 0)
                previous_key = keys[out[previous_index].cast("fptosi", "i64")]
                shift_if((previous_key > key) | (previous_key.compare_equal(key) & (out[previous_index] > key_index)))
                out[insert_index.load()] = out[previous_index]
                insert_index.store(previous_index)
            out[insert_index.load()] = key_index


# By IR operation: routines that take `(out, source, n)` for one batch element. `invert` also takes scratch memory.
BATCHED_ROUTINES: dict[str, Callable[..., None]] = {
    "cholesky": cholesky,
    "invert_lower": invert_lower,
    "invert": invert,
    "argsort": argsort,
}
LAPACK_ROUTINES: dict[str, Callable[..., None]] = {
    "cholesky": cholesky_lapack,
    "invert_lower": invert_lower_lapack,
    "invert": invert_lapack,
    "invert_from_cholesky": invert_from_cholesky_lapack,
}
