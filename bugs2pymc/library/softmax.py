"""The internal distribution from which marginalized discrete nodes are recovered."""

import numpy as np

from bugs2pymc.library.code import make_call
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.domains import NON_NEGATIVE_SUPPORT, Domain, make_params
from bugs2pymc.library.traits import Formulas

MIN_LOG_WEIGHT = -100  # far below the resolution of a uniform draw; `exp` is ten times slower when it underflows
MAX_STATE_MAJOR_STATES = 64  # heuristic: NumPy reduces a last axis that is shorter than this slowly


def compute_state_weights(log_weights: np.ndarray) -> np.ndarray:
    """Return weights with a maximum of 1, with the states moved from the last axis to the first."""
    log_weights = np.moveaxis(log_weights, -1, 0)
    if len(log_weights) <= MAX_STATE_MAJOR_STATES:
        log_weights = np.ascontiguousarray(log_weights)
    weights = log_weights - log_weights.max(axis=0)
    return np.exp(np.maximum(weights, MIN_LOG_WEIGHT, out=weights), out=weights)


def _draw_states(rng: np.random.Generator, log_weights: np.ndarray) -> np.ndarray:
    weights = compute_state_weights(log_weights)
    if len(weights) > MAX_STATE_MAJOR_STATES:
        np.cumsum(weights, axis=0, out=weights)
    else:
        for state in range(1, len(weights)):
            weights[state] += weights[state - 1]
    return (weights[:-1] <= rng.random(weights.shape[1:]) * weights[-1]).sum(axis=0, dtype=np.int32)


DSOFTMAX = Distribution(
    name="dsoftmax",
    description="Categorical on 0..K-1, with probabilities proportional to exp(log_weights)",
    params=make_params(log_weights=Domain("numbers", lambda log_weights: ~np.isnan(log_weights[..., 0]))),
    signature="(k)->()",
    formulas=Formulas("softmax_logp"),
    support=NON_NEGATIVE_SUPPORT,
    is_discrete=True,
    is_internal=True,
    pymc_emitter=lambda log_weights: make_call("pm.Categorical", logit_p=log_weights),
    sampler=_draw_states,
    typical_formula=lambda log_weights: log_weights.argmax(axis=-1),
)
