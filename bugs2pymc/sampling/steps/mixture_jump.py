"""Metropolis jumps between the components of a mixture that approximates the posterior, or one of its marginals.

A jump picks a component by weight. It either draws from it, or maps the position from its own component, chosen by
responsibility, to the same standardized coordinates in the new one. For both, the acceptance ratio is that of an
independence sampler, so the chain weighs the modes itself and errors in the mixture cost only efficiency.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.initialization.mixture import DEGREES_OF_FREEDOM, Mixture
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import (
    Record,
    draw_normal,
    draw_uniform,
    evaluate_log_density,
    jittable,
    logaddexp,
)

# Heuristic: a fresh draw mixes at once in few dimensions, and a mapped position is accepted more often in many.
FRESH_DRAW_PROBABILITY = 0.5


class MixtureJump(StepMethod):
    """The restart policy assigns this method, as its proposals need draws. `details` has each block's mixture."""

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        return ()

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        blocks = model.get_position_indices(assignment.shared_nodes).reshape(len(assignment.details), -1)
        return _build_jump_kernel(blocks, assignment.details)


def _build_jump_kernel(blocks: np.ndarray, mixtures: Sequence[Mixture]) -> Kernel:
    """Return a kernel that proposes once for each row of position indices in `blocks`, from its mixture."""
    block_count, size = blocks.shape
    shape = (block_count, max(map(len, mixtures)))
    means, log_weights, log_constants = np.zeros((*shape, size)), np.full(shape, -np.inf), np.full(shape, -np.inf)
    factors, inverse_factors = np.zeros((2, *shape, size, size))
    for block, mixture in enumerate(mixtures):
        count = len(mixture)
        means[block, :count], factors[block, :count] = mixture.means, mixture.factors
        inverse_factors[block, :count] = np.linalg.inv(mixture.factors)
        log_weights[block, :count] = mixture.log_weights - np.logaddexp.reduce(mixture.log_weights)
        log_constants[block, :count] = log_weights[block, :count] - mixture.log_volumes
    tables = (np.ascontiguousarray(blocks), means, factors, inverse_factors, np.exp(log_weights), log_constants)
    return Kernel(_jump_blocks, *tables, np.zeros((3, size)))


@jittable
def _standardize_values(values: np.ndarray, mean: np.ndarray, inverse_factor: np.ndarray, result: np.ndarray) -> float:
    """Write the standardized `values` to `result`, and return their squared norm."""
    squared_norm = 0.0
    for i in range(len(values)):
        total = 0.0
        for j in range(len(values)):
            total += inverse_factor[i, j] * (values[j] - mean[j])
        result[i] = total
        squared_norm += total * total
    return squared_norm


@jittable
def _evaluate_mixture(
    state: Record,
    values: np.ndarray,
    means: np.ndarray,
    inverse_factors: np.ndarray,
    log_constants: np.ndarray,
    scratch: np.ndarray,
) -> tuple[float, int]:
    """Return the mixture's log density at `values`, up to a constant, and a component drawn by responsibility."""
    log_density, component = -math.inf, 0
    for k in range(len(means)):
        if log_constants[k] > -math.inf:
            squared_norm = _standardize_values(values, means[k], inverse_factors[k], scratch)
            exponent = (DEGREES_OF_FREEDOM + len(values)) / 2
            term = log_constants[k] - exponent * math.log1p(squared_norm / DEGREES_OF_FREEDOM)
            log_density = logaddexp(log_density, term)
            if draw_uniform(state) <= math.exp(term - log_density):
                component = k
    return log_density, component


@jittable
def _draw_standard_t(state: Record, result: np.ndarray) -> None:
    chi_square = 0.0
    for _ in range(DEGREES_OF_FREEDOM // 2):
        chi_square -= 2.0 * math.log(draw_uniform(state))
    for i in range(len(result)):
        result[i] = draw_normal(state) * math.sqrt(DEGREES_OF_FREEDOM / chi_square)


@jittable
def _draw_component(state: Record, weights: np.ndarray) -> int:
    remainder = draw_uniform(state)
    for k in range(len(weights)):
        remainder -= weights[k]
        if remainder <= 0:
            return k
    return 0


@jittable
def _jump_blocks(
    state: Record,
    x: np.ndarray,
    blocks: np.ndarray,
    means: np.ndarray,
    factors: np.ndarray,
    inverse_factors: np.ndarray,
    weights: np.ndarray,
    log_constants: np.ndarray,
    scratch: np.ndarray,
) -> None:
    origin, proposal, standardized = scratch[0], scratch[1], scratch[2]
    current_log_density = evaluate_log_density(state, x)
    for b in range(len(blocks)):
        indices = blocks[b]
        for i in range(len(indices)):
            origin[i] = x[indices[i]]
        origin_log_density, source = _evaluate_mixture(
            state, origin, means[b], inverse_factors[b], log_constants[b], standardized
        )
        if draw_uniform(state) < FRESH_DRAW_PROBABILITY:
            _draw_standard_t(state, standardized)
        else:
            _standardize_values(origin, means[b, source], inverse_factors[b, source], standardized)
        target = _draw_component(state, weights[b])
        for i in range(len(indices)):
            value = means[b, target, i]
            for j in range(len(indices)):
                value += factors[b, target, i, j] * standardized[j]
            x[indices[i]] = proposal[i] = value
        proposal_log_density, _ = _evaluate_mixture(
            state, proposal, means[b], inverse_factors[b], log_constants[b], standardized
        )
        log_density = evaluate_log_density(state, x)
        if (
            math.log(draw_uniform(state))
            < log_density - proposal_log_density - current_log_density + origin_log_density
        ):
            current_log_density = log_density
        else:
            for i in range(len(indices)):
                x[indices[i]] = origin[i]
