"""Hidden Markov chains. `log_joint[t, a, b, ...]` is the log density of step t if the state moves from a to b."""

import pymc as pm
import pytensor
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor


def filter_forward(log_joint: Tensor) -> Tensor:
    """Return log p(state t, data up to t), by the forward algorithm."""
    return pytensor.scan(
        lambda step, log_alpha: pt.logsumexp(log_alpha[:, None] + step, axis=0),
        pt.maximum(log_joint, -1e100),  # -inf would make the gradient NaN
        pt.zeros_like(log_joint[0, 0]) - pt.log(log_joint.shape[1].astype(float)),
        return_updates=False,
    )


def sample_backward(name: str, log_joint: Tensor) -> Tensor:
    """Draw the states from their joint conditional, by the Gumbel-max trick."""

    def step_back(choices: Tensor, state: Tensor) -> Tensor:
        return pt.take_along_axis(choices, state[None], axis=0).reshape(state.shape)

    log_alpha = filter_forward(log_joint)
    scores = log_alpha + pm.Gumbel(name, 0, 1, shape=log_alpha.shape)
    choices = (scores[:-1, :, None] + log_joint[1:]).argmax(axis=1)
    last = scores[-1].argmax(axis=0)
    states = pytensor.scan(step_back, choices[::-1], last, return_updates=False)
    return pt.concatenate([states[::-1], last[None]])
