"""Compiled replacements for the NumPy implementations of the functions that recover Markov chains."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.library.markov import IMPLEMENTATIONS, MARKOV_MARGINALS, MARKOV_STATES
from bugs2pymc.native import jit, memory
from bugs2pymc.native.llvm import Function, Module

if TYPE_CHECKING:  # every run imports this module, and `markov` imports most of the compiler
    from bugs2pymc.native.markov import ChainSizes

MAX_LOADED_LIBRARIES = 8  # a run needs two for each set of truncated supports
_PARAMETER_KINDS = ["i64", "i64", *["ptr"] * 7]
_FUNCTION_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 7)
_compile_lock = Lock()  # chunks of draws are recovered in threads


@lru_cache(maxsize=MAX_LOADED_LIBRARIES)
def _compile_library(sizes: ChainSizes, draws_states: bool) -> jit.Library:
    """Compile `run`, which writes `output_size` states or marginals for each draw."""
    from bugs2pymc.native.markov import ChainEmitter

    function = Function(Module(), "run", _PARAMETER_KINDS)
    draw_count, output_size, outputs, scratch, log_weights, tables, steps, step_indices, uniforms = function.params
    with function.emit_for(0, draw_count) as draw:
        emitter = ChainEmitter(
            sizes, scratch, log_weights + draw * sizes.weight_count, tables, steps, has_gradient=False
        )
        output, draw_uniforms = outputs + draw * output_size, uniforms + draw * output_size
        if draws_states:
            emitter.emit_log_likelihood(
                emit_sequel=lambda: emitter.emit_backward_sampling(output, step_indices, draw_uniforms, output_size)
            )
        else:
            emitter.emit_log_likelihood(marginals=output)
    function.finish_definition(is_exported=True)
    return jit.Library(jit.compile_module(function.module))


def _run_library(sizes: ChainSizes, outputs: np.ndarray, log_weights: np.ndarray, *args: np.ndarray) -> np.ndarray:
    draws_states = len(args) > 2
    with _compile_lock:
        library = _compile_library(sizes, draws_states)
        run: Callable[..., None] = _FUNCTION_TYPE(library.get_address("run"))
    padded_weights = memory.allocate_aligned(log_weights.size)
    padded_weights[: log_weights.size].reshape(log_weights.shape)[:] = log_weights
    scratch = memory.allocate_aligned(sum(sizes.buffer_sizes))
    arrays = [outputs, scratch, padded_weights, *(np.ascontiguousarray(arg, float) for arg in args)]
    run(len(outputs), outputs[0].size, *(array.ctypes.data for array in arrays), *[None] * (4 - len(args)))
    return outputs


def _draw_states(log_weights: np.ndarray, tables: np.ndarray, steps: np.ndarray, *args: np.ndarray) -> np.ndarray:
    from bugs2pymc.native.markov import ChainSizes

    states = np.empty((len(log_weights), len(args[0])))
    return _run_library(ChainSizes.from_tables(tables, steps), states, log_weights, tables, steps, *args)


def _compute_marginals(log_weights: np.ndarray, tables: np.ndarray, steps: np.ndarray) -> np.ndarray:
    from bugs2pymc.native.markov import ChainSizes

    sizes = ChainSizes.from_tables(tables, steps)
    marginals = np.zeros((len(log_weights), len(steps), sizes.row_width))
    return _run_library(sizes, marginals, log_weights, tables, steps)[..., : sizes.max_state_count]


IMPLEMENTATIONS.update({MARKOV_STATES.name: _draw_states, MARKOV_MARGINALS.name: _compute_marginals})
