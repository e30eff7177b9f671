"""The internal functions of marginalized Markov chains, with reference implementations in log space.

They describe any number of chains by three arrays:

- `log_weights` concatenates tables: vectors of emission weights, and transition matrices in C order.
- `tables` has the columns of `TableColumn`, with one row for each table.
- `steps` has the columns of `StepColumn`, with one row for each variable, in chain order. A step reads one emission
  table and a block of one matrix. A chain starts at each step whose `PREVIOUS_SIZE` is 1.

Only `log_weights` and `uniforms` may differ between draws.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import numpy as np

from bugs2pymc.library.entry import Function
from bugs2pymc.library.formulas import make_call_emitter
from bugs2pymc.library.numpy_tensor import NUMPY_TENSOR

# Faster equivalents of the reference implementations, by function name. Importing `native` adds them.
IMPLEMENTATIONS: dict[str, Callable[..., np.ndarray]] = {}


class StepColumn(IntEnum):
    EMISSION_START = 0
    SIZE = 1
    MATRIX_START = 2
    MATRIX_STRIDE = 3
    PREVIOUS_SIZE = 4
    MULTIPLICITY = 5  # the number of equal chains that this one stands for


class TableColumn(IntEnum):
    SIZE = 0
    MULTIPLICITY = 1  # summed over the steps that read the table


def count_transitions(steps: np.ndarray) -> int:
    return int(steps[:, StepColumn.SIZE] @ steps[:, StepColumn.PREVIOUS_SIZE])


def _iterate_joint_weights(log_weights: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each step's transition plus emission weights, with shape (draws, previous states, states)."""
    for emission_start, size, matrix_start, stride, previous_size, _ in steps.tolist():
        states = np.arange(size)
        matrix_indices = matrix_start + stride * np.arange(previous_size)[:, None] + states
        yield log_weights[:, matrix_indices] + log_weights[:, None, emission_start + states]


def _filter_forward(joint_weights: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each step's filtered log probabilities, and the logarithm of their normalizing constant."""
    filtered: list[np.ndarray] = []
    log_scales = []
    for weights in joint_weights:
        log_alpha = NUMPY_TENSOR.logsumexp(weights + (filtered[-1][..., None] if weights.shape[1] > 1 else 0), axis=1)
        log_scales.append(NUMPY_TENSOR.logsumexp(log_alpha, axis=1))
        filtered.append(log_alpha - np.nan_to_num(log_scales[-1][:, None], neginf=0))
    return filtered, log_scales


def _compute_log_likelihood(log_weights: np.ndarray, tables: np.ndarray, steps: np.ndarray) -> np.ndarray:
    log_scales = _filter_forward(list(_iterate_joint_weights(log_weights, steps)))[1]
    return steps[:, StepColumn.MULTIPLICITY] @ np.array(log_scales)


def _compute_marginals(log_weights: np.ndarray, tables: np.ndarray, steps: np.ndarray) -> np.ndarray:
    joint_weights = list(_iterate_joint_weights(log_weights, steps))
    filtered, log_scales = _filter_forward(joint_weights)
    marginals = np.zeros((len(log_weights), len(steps), steps[:, StepColumn.SIZE].max()))
    log_beta = np.zeros((1, 1))
    for step, weights in reversed(list(enumerate(joint_weights))):
        marginals[:, step, : weights.shape[2]] = np.exp(filtered[step] + log_beta)
        log_beta = NUMPY_TENSOR.logsumexp(weights + log_beta[:, None], axis=2) - log_scales[step][:, None]
        log_beta = log_beta if weights.shape[1] > 1 else np.zeros((1, 1))
    return marginals


def _draw_states(
    log_weights: np.ndarray, tables: np.ndarray, steps: np.ndarray, step_indices: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    joint_weights = list(_iterate_joint_weights(log_weights, steps))
    filtered = _filter_forward(joint_weights)[0]
    states, log_next = np.zeros(uniforms.shape, np.intp), np.zeros((1, 1))
    for index, step in reversed(list(enumerate(step_indices))):
        log_conditional = filtered[step] + log_next
        cumulative = np.exp(log_conditional - log_conditional.max(axis=1, keepdims=True)).cumsum(axis=1)
        states[:, index] = (cumulative[:, :-1] <= uniforms[:, index, None] * cumulative[:, -1:]).sum(axis=1)
        is_start = joint_weights[step].shape[1] == 1
        log_next = np.zeros((1, 1)) if is_start else joint_weights[step][np.arange(len(states)), :, states[:, index]]
    return states


def _build_entry(name: str, signature: str, reference: Callable[..., np.ndarray], **fields: Any) -> Function:
    """An implementation takes one axis of draws and integer tables. The interpreter's arguments are (draws, 1 row)."""

    def evaluate_draws(log_weights: np.ndarray, *args: np.ndarray) -> np.ndarray:
        index_tables, uniforms = [arg[0, 0].astype(np.intp) for arg in args[:3]], [arg[:, 0] for arg in args[3:]]
        draw_count = max(map(len, [log_weights, *uniforms]))
        log_weights = np.broadcast_to(log_weights[:, 0], (draw_count, log_weights.shape[-1]))
        return IMPLEMENTATIONS.get(name, reference)(log_weights, *index_tables, *uniforms)[:, None]

    return Function(
        name=name,
        signature=f"(n),(t,a),(s,b){signature}",
        numpy_function=evaluate_draws,
        emitter=make_call_emitter(name),
        is_internal=True,
        **fields,
    )


MARKOV_LOG_LIKELIHOOD = _build_entry(
    "markov_log_likelihood",
    "->()",
    _compute_log_likelihood,
    description="the log of the total weight of all state sequences",
)
MARKOV_STATES = _build_entry(
    "markov_states",
    ",(v),(v)->(v)",
    _draw_states,
    description="a 0-based state for each of `step_indices`, which list whole chains, drawn by inverting `uniforms`",
    integrality="always",
    is_discontinuous=True,
)
# Only the check of truncated supports calls this, so it is never printed.
MARKOV_MARGINALS = _build_entry(
    "markov_marginals", "->(s,k)", _compute_marginals, description="the posterior probability of each step's states"
)
