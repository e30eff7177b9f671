"""Conjugate draws of the sticks of a stick-breaking mixture, and swaps of adjacent components.

The prior favors large components first, but Gibbs steps almost never reorder two that are occupied. A swap exchanges
their weights, parameters and labels. That leaves the likelihood as it is, so only the sticks' prior decides on it.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.analysis.dependencies import NO_INDEX
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.patterns.mixtures import StickBreaking, find_component_elements, find_stick_breaking
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import (
    Record,
    build_dtype,
    draw_index,
    draw_uniform,
    evaluate_log_density,
    evaluate_outputs,
    jittable,
    logaddexp,
)
from bugs2pymc.sampling.steps.shared.output_table import OutputTable
from bugs2pymc.sampling.steps.shared.variates import (
    BETA,
    decode_position,
    draw_position,
    encode_position,
)

SWAPS_PER_COMPONENT = 2  # in each iteration; heuristic: mixing of the order against the time of the other steps
COMPONENT_NANOSECONDS = 600.0  # measured

# One row for each component. A last weight that is the remainder has the stick 1, and `NO_INDEX` as its position.
# `source` is the component whose parameters move here, and `destination` is the inverse permutation.
COMPONENT_DTYPE = build_dtype(
    "position_index a_index b_index source destination", "lower upper a b label_count log_stick log_complement"
)


class StickBreakingGibbs(StepMethod):
    description = "sampled by conjugate Gibbs steps, with swaps of the components"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        for prior in find_stick_breaking(context.graph):
            if context.unassigned_mask[context.get_nodes(prior.sticks.target)].all():
                yield _assign_sticks(prior, context)

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        table, components, label_nodes, parameter_nodes = assignment.details
        components = components.copy()
        components["position_index"][: len(assignment.nodes)] = model.get_position_indices(assignment.nodes)
        parameter_indices = model.position_indices[parameter_nodes]
        parameter_indices = np.ascontiguousarray(parameter_indices[:, (parameter_indices != NO_INDEX).all(axis=0)])
        label_indices, saved_position = model.get_position_indices(label_nodes), np.zeros(model.density.size)
        return Kernel(
            _update_sticks, components, label_indices, parameter_indices, table.allocate_buffer(), saved_position
        )

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        yield f"{self.description}: {context.format_names(np.concatenate([item.nodes for item in assignments]))}"


def _assign_sticks(prior: StickBreaking, context: PlanningContext) -> Assignment:
    table, components = OutputTable(), np.zeros(prior.mixtures[0].state_count, COMPONENT_DTYPE)
    components["position_index"] = NO_INDEX
    sticks = components[: prior.sticks.iterations.row_count]
    sticks["a_index"], sticks["b_index"] = (
        table.add_values(arg, prior.sticks.iterations) for arg in prior.sticks.distribution.args
    )
    sticks["lower"], sticks["upper"] = compute_constant_bounds(prior.sticks)
    label_nodes = np.concatenate([context.get_nodes(mixture.labels.target) for mixture in prior.mixtures])
    parameter_nodes = np.hstack(
        [
            np.empty((len(components), 0), np.intp),
            *(
                context.offsets[name] + flat_indices
                for name, flat_indices in find_component_elements(context.graph, prior.mixtures).items()
            ),
        ]
    )
    return Assignment(
        context.get_nodes(prior.sticks.target),
        np.concatenate([label_nodes, parameter_nodes.ravel()]),
        table.outputs,
        (table, components, label_nodes, parameter_nodes),
        estimated_cost=COMPONENT_NANOSECONDS * len(components),
    )


@jittable
def _decode_sticks(x: np.ndarray, components: np.ndarray) -> tuple[float, float]:
    """Set the logarithms of the sticks. Return the log prior density of their positions, and the log total weight."""
    log_prior = log_remainder = 0.0
    for stick in components:
        stick.log_stick, stick.log_complement = 0.0, -math.inf
        if stick.position_index != NO_INDEX:
            position = x[stick.position_index]
            _, stick.log_stick, stick.log_complement, log_jacobian = decode_position(position, stick.lower, stick.upper)
            log_prior += (stick.a - 1.0) * stick.log_stick + (stick.b - 1.0) * stick.log_complement + log_jacobian
        log_remainder += stick.log_complement
    return log_prior, math.log(-math.expm1(log_remainder))


@jittable
def _swap_adjacent(state: Record, x: np.ndarray, first: Record, second: Record) -> None:
    """Take a Metropolis step that exchanges two weights. The other weights stay as they are."""
    log_stick = second.log_stick + first.log_complement
    log_remainder = first.log_complement + second.log_complement
    log_complement = logaddexp(first.log_stick, log_remainder)
    next_log_stick, next_log_complement = first.log_stick - log_complement, log_remainder - log_complement
    log_ratio = (first.a - 1.0) * (log_stick - first.log_stick) + (first.b - 1.0) * (
        log_complement - first.log_complement
    )
    position, next_position = (
        encode_position(math.exp(log_stick), log_stick, log_complement, first.lower, first.upper),
        0.0,
    )
    if second.position_index != NO_INDEX:
        log_ratio += first.log_complement - log_complement  # the Jacobian
        log_ratio += (second.a - 1.0) * (next_log_stick - second.log_stick)
        log_ratio += (second.b - 1.0) * (next_log_complement - second.log_complement)
        next_position = encode_position(
            math.exp(next_log_stick), next_log_stick, next_log_complement, second.lower, second.upper
        )
    if math.isfinite(position + next_position) and math.log(draw_uniform(state)) < log_ratio:
        first.log_stick, first.log_complement = log_stick, log_complement
        second.log_stick, second.log_complement = next_log_stick, next_log_complement
        first.source, second.source = second.source, first.source
        x[first.position_index] = position
        if second.position_index != NO_INDEX:
            x[second.position_index] = next_position


@jittable
def _copy_position(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@jittable
def _update_sticks(
    state: Record,
    x: np.ndarray,
    components: np.ndarray,
    label_indices: np.ndarray,
    parameter_indices: np.ndarray,
    outputs: np.ndarray,
    saved_position: np.ndarray,
) -> None:
    if state.outputs_entry:
        evaluate_outputs(state, x, outputs)
    for k in range(len(components)):
        stick = components[k]
        stick.a, stick.b, stick.label_count, stick.source = outputs[stick.a_index], outputs[stick.b_index], 0.0, k
    for index in label_indices:
        components[int(x[index]) - 1].label_count += 1.0

    _copy_position(x, saved_position)
    previous_log_total, later_count = _decode_sticks(x, components)[1], float(len(label_indices))
    for stick in components:
        later_count -= stick.label_count
        if stick.position_index != NO_INDEX:
            a, b = stick.a + stick.label_count, stick.b + later_count
            x[stick.position_index] = draw_position(
                state, BETA, a, b, stick.lower, stick.upper, x[stick.position_index]
            )
    log_prior, log_total = _decode_sticks(x, components)
    log_density = evaluate_log_density(state, x)
    # Weights that add up to less than 1 are normalized, which makes the conjugate draw a Metropolis proposal.
    if log_density == -math.inf or math.log(draw_uniform(state)) > len(label_indices) * (
        previous_log_total - log_total
    ):
        _copy_position(saved_position, x)
        return

    _copy_position(x, saved_position)
    for _ in range(SWAPS_PER_COMPONENT * (len(components) - 1)):
        k = draw_index(state, len(components) - 1)
        _swap_adjacent(state, x, components[k], components[k + 1])
    for k in range(len(components)):
        source = components[k].source
        components[source].destination = k
        for column in range(parameter_indices.shape[1]):
            x[parameter_indices[k, column]] = saved_position[parameter_indices[source, column]]
    for index in label_indices:
        x[index] = components[int(x[index]) - 1].destination + 1.0
    # The swaps are reversible for the sticks' prior. This test corrects for components that are not exchangeable.
    log_ratio = evaluate_log_density(state, x) - log_density - (_decode_sticks(x, components)[0] - log_prior)
    if not math.log(draw_uniform(state)) <= log_ratio:
        _copy_position(saved_position, x)
