"""What a kernel function may call: the model's entry points and random numbers, all by address.

Kernel functions are plain Python until `compound.jit` compiles them, so this package imports no Numba.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

type Record = Any  # one row of a structured array

JIT_FUNCTIONS: list[Callable] = []


def jittable[F: Callable](function: F) -> F:
    """Mark `function` for Numba's nopython mode. It must not allocate arrays: pass it scratch arrays instead."""
    JIT_FUNCTIONS.append(function)
    return function


def build_dtype(integer_fields: str = "", float_fields: str = "", boolean_fields: str = "") -> np.dtype:
    field_groups = ((integer_fields, np.int64), (float_fields, np.float64), (boolean_fields, np.bool_))
    return np.dtype([(name, field_type) for names, field_type in field_groups for name in names.split()], align=True)


# A chain's addresses and status. Another thread reads `draw_count`, and sets `requested_count` and `should_stop`.
# `lp` is NaN when a kernel begins; a kernel that knows the full log density at its result saves an evaluation by
# setting it.
STATE_DTYPE = build_dtype(
    "logp_grad log_density_entry outputs_entry log_density_buffer gradient_buffer workspace uniform generator "
    "evaluation_count n_steps draw_count requested_count",
    "lp",
    "is_adapting is_transient diverging hit_wall should_stop",
)


def call_void_function(address: int, arguments: tuple) -> None:
    """Call the C function at `address` with word-sized `arguments`. `compound.jit` defines it for compiled code."""
    raise NotImplementedError


def call_float_function(address: int, arguments: tuple) -> float:
    """Like `call_void_function`, for a function that returns a double."""
    raise NotImplementedError


def load_float(address: int) -> float:
    """Return the double at `address`. `compound.jit` defines it for compiled code."""
    raise NotImplementedError


@jittable
def draw_uniform(state: Record) -> float:
    """Draw uniformly from (0, 1], so that the logarithm is finite."""
    return 1.0 - call_float_function(state.uniform, (state.generator,))


@jittable
def draw_index(state: Record, count: int) -> int:
    return int((1.0 - draw_uniform(state)) * count)


@jittable
def draw_normal(state: Record) -> float:
    return math.sqrt(-2.0 * math.log(draw_uniform(state))) * math.cos(2.0 * math.pi * draw_uniform(state))


@jittable
def evaluate_log_density(state: Record, x: np.ndarray) -> float:
    """Return the conditional log density of the assignment's nodes up to a constant, or -inf if it is not finite."""
    state.evaluation_count += 1
    if state.log_density_entry:
        call_void_function(state.log_density_entry, (x.ctypes.data, state.log_density_buffer, state.workspace))
    else:
        arguments = (len(x), x.ctypes.data, state.gradient_buffer, state.log_density_buffer, state.workspace)
        call_void_function(state.logp_grad, arguments)
    log_density = load_float(state.log_density_buffer)
    return log_density if math.isfinite(log_density) else -math.inf


@jittable
def evaluate_outputs(state: Record, x: np.ndarray, outputs: np.ndarray) -> None:
    """Write the assignment's `required_outputs` to `outputs`, flat and in order."""
    state.evaluation_count += 1
    call_void_function(state.outputs_entry, (x.ctypes.data, outputs.ctypes.data, state.workspace))


@jittable
def evaluate_gradient(state: Record, x: np.ndarray, gradient: np.ndarray) -> float:
    """Write the gradient of the full log density to `gradient`. Return the log density, or -inf if it is not finite."""
    state.evaluation_count += 1
    arguments = (len(x), x.ctypes.data, gradient.ctypes.data, state.log_density_buffer, state.workspace)
    call_void_function(state.logp_grad, arguments)
    log_density = load_float(state.log_density_buffer)
    return log_density if math.isfinite(log_density) else -math.inf


@jittable
def logaddexp(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))
