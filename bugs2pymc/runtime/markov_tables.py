"""Markov chains that share tables of log weights. `library.markov` describes the arguments."""

import pytensor
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor


def filter_markov_steps(log_weights: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return each step's log weights by previous and current state, and the forward algorithm's log weights."""
    emission, size, matrix, stride, previous_size = (steps[:, k, None, None].astype("int64") for k in range(5))
    state = pt.arange(size.max())
    previous = state[:, None] * (previous_size > 1)  # a chain starts from any state of the chain before it
    is_valid = (previous < previous_size) & (state < size)
    log_joint = log_weights[is_valid * (matrix + previous * stride + state)]
    log_joint += log_weights[(state < size) * (emission + state)]
    log_joint = pt.switch(is_valid, pt.maximum(log_joint, -1e100), -1e100)  # -inf would make the gradient NaN
    log_alpha = pytensor.scan(
        lambda step, last: pt.logsumexp((last - pt.logsumexp(last))[:, None] + step, axis=0),
        log_joint,
        pt.zeros_like(log_joint[0, 0]),
        return_updates=False,
    )
    return log_joint, log_alpha


def markov_log_likelihood(log_weights: Tensor, tables: Tensor, steps: Tensor) -> Tensor:
    """Return the log likelihood of the chains, by the forward algorithm."""
    inputs = [pt.dvector(), pt.dmatrix(), pt.dmatrix()]
    log_scales = pt.logsumexp(filter_markov_steps(inputs[0], inputs[2])[1], axis=1)
    operation = pytensor.OpFromGraph(inputs, [log_scales @ inputs[2][:, 5]], inline=True, name="markov_log_likelihood")
    return operation(log_weights, tables, steps)


def markov_states(log_weights: Tensor, tables: Tensor, steps: Tensor, step_indices: Tensor, uniforms: Tensor) -> Tensor:
    """Draw the states from their joint conditional, by backward sampling."""

    def draw_state(log_alpha: Tensor, next_log_joint: Tensor, uniform: Tensor, next_state: Tensor) -> Tensor:
        cumulative = pt.special.softmax(log_alpha + next_log_joint[:, next_state], axis=0).cumsum()
        return (cumulative[:-1] <= uniform * cumulative[-1]).sum()

    log_joint, log_alpha = (x[step_indices.astype("int64")] for x in filter_markov_steps(log_weights, steps))
    # The first step belongs to no earlier state, so it can follow the last.
    sequences = [
        log_alpha[::-1],
        pt.roll(log_joint - log_joint.max(axis=1, keepdims=True), -1, 0)[::-1],
        uniforms[::-1],
    ]
    return pytensor.scan(draw_state, sequences, pt.zeros((), "int64"), return_updates=False)[::-1].astype("float64")
