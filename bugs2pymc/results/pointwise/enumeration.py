"""The forward-backward algorithm over a sliding window of discrete variables.

A table of log potentials has the axes (*window, draw, step, block). Step t > 0 replaces the variable of window axis
(t - 1) % width.
"""

import numpy as np


def compute_log_sum(log_values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the log of the sum of exp(`log_values`), which are finite. SciPy's checks take several times as long."""
    maximum = log_values.max(axis=axis, keepdims=True)
    return np.log(np.exp(log_values - maximum).sum(axis=axis)) + maximum.squeeze(axis)


def _eliminate_axis(message: np.ndarray, step: int) -> np.ndarray:
    axis = (step - 1) % (message.ndim - 2)
    return np.expand_dims(compute_log_sum(message, axis), axis)


def _run_forward_pass(table: np.ndarray) -> np.ndarray:
    messages = table.copy()
    for step in range(1, table.shape[-2]):
        messages[..., step, :] += _eliminate_axis(messages[..., step - 1, :], step)
    return messages


def compute_log_normalizers(table: np.ndarray) -> np.ndarray:
    """Return the log sum over all states of each block, with shape (draw, block)."""
    last_messages = _run_forward_pass(table)[..., -1, :]
    return compute_log_sum(last_messages.reshape(-1, *last_messages.shape[-2:]))


def compute_log_marginals(table: np.ndarray) -> np.ndarray:
    """Return the unnormalized log marginal of the window at each step, in the shape of `table`."""
    marginals, message = _run_forward_pass(table), np.zeros(())
    for step in range(table.shape[-2] - 1, 0, -1):
        message = _eliminate_axis(message + table[..., step, :], step)
        marginals[..., step - 1, :] += message
    return marginals
