"""Exact Gibbs steps for all the labels of a mixture, from one evaluation of a table of their log densities."""

import math
from collections.abc import Iterable

import numpy as np

from bugs2pymc.patterns.mixtures import Mixture, find_mixtures
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, build_dtype, draw_uniform, evaluate_outputs, jittable
from bugs2pymc.sampling.steps.shared.output_table import ZERO_INDEX, OutputTable

# An exponential for each entry would take most of the time. States are proposed by a tabulated upper bound on their
# weights instead, and accepted with the exact ratio. The steps make that about 0.97; the last covers all the rest.
ENVELOPE_STEPS_PER_UNIT, ENVELOPE_SIZE = 16.0, 512
# A blocked Gibbs sampler needs about 30 iterations for an effective draw, so it stores and warms up at this interval.
ITERATIONS_PER_DRAW = 12
ENTRY_NANOSECONDS = 2.0  # for each entry of the table; measured

LABEL_DTYPE = build_dtype("position_index term_start term_stop")
TERM_DTYPE = build_dtype("output_index state_stride")


class MixtureLabels(StepMethod):
    description = "sampled together by exact Gibbs steps"
    uses_outputs_only = True

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        for mixture in find_mixtures(context.graph):
            if context.unassigned_mask[context.get_nodes(mixture.labels.target)].all():
                yield _assign_labels(mixture, context)

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        table, terms, term_counts, state_count = assignment.details
        labels = np.zeros(len(assignment.nodes), LABEL_DTYPE)
        labels["position_index"], labels["term_stop"] = (
            model.get_position_indices(assignment.nodes),
            term_counts.cumsum(),
        )
        labels["term_start"] = labels["term_stop"] - term_counts
        envelope = np.exp(-np.arange(ENVELOPE_SIZE) / ENVELOPE_STEPS_PER_UNIT)
        terms, outputs = terms.copy(), table.allocate_buffer()
        terms["output_index"] %= len(outputs)
        return Kernel(_draw_labels, labels, terms, outputs, envelope, *np.zeros((2, state_count)))


def _assign_labels(mixture: Mixture, context: PlanningContext) -> Assignment:
    table, term_parts, all_terms = OutputTable(), [], (mixture.prior, *mixture.likelihoods)
    for terms in all_terms:
        indices = table.add_values(terms.table, terms.table_iterations).reshape(mixture.state_count, -1)
        part = np.zeros(len(terms.label_rows), TERM_DTYPE)
        part["output_index"], part["state_stride"] = indices[0], indices[1 % len(indices)] - indices[0]
        term_parts.append(part)
    label_rows = np.concatenate([terms.label_rows for terms in all_terms])
    # The kernel is fastest with two terms for each label, so one with its prior alone gets a zero.
    childless_rows = np.flatnonzero(np.bincount(label_rows) == 1)
    term_parts.append(np.full(len(childless_rows), np.array((ZERO_INDEX, 0), TERM_DTYPE)))
    label_rows = np.concatenate([label_rows, childless_rows])
    sorted_terms = np.concatenate(term_parts)[np.argsort(label_rows, kind="stable")]
    return Assignment(
        context.get_nodes(mixture.labels.target),
        required_outputs=table.outputs,
        details=(table, sorted_terms, np.bincount(label_rows), mixture.state_count),
        estimated_cost=ENTRY_NANOSECONDS * len(label_rows) * mixture.state_count,
        iterations_per_draw=ITERATIONS_PER_DRAW if context.method == "nuts" else 1,
    )


@jittable
def _draw_labels(
    state: Record,
    x: np.ndarray,
    labels: np.ndarray,
    terms: np.ndarray,
    outputs: np.ndarray,
    envelope: np.ndarray,
    log_weights: np.ndarray,
    cumulative_bounds: np.ndarray,
) -> None:
    if state.outputs_entry:
        evaluate_outputs(state, x, outputs)
    state_count = len(log_weights)
    for label in labels:
        max_log_weight = -math.inf
        first, second = terms[label.term_start], terms[label.term_start + 1]
        for k in range(state_count):
            log_weight = _get_term(outputs, first, k) + _get_term(outputs, second, k)
            for term_index in range(label.term_start + 2, label.term_stop):
                log_weight += _get_term(outputs, terms[np.uint64(term_index)], k)
            log_weights[k] = log_weight
            max_log_weight = log_weight if log_weight > max_log_weight else max_log_weight
        if not math.isfinite(max_log_weight):
            continue
        total = 0.0
        for k in range(state_count):
            total += _bound_weight(envelope, max_log_weight - log_weights[k])
            cumulative_bounds[k] = total
        while True:
            threshold, selected = draw_uniform(state) * total, 0
            for k in range(state_count):
                selected += cumulative_bounds[k] < threshold
            log_gap = max_log_weight - log_weights[selected]
            if log_gap == 0.0 or draw_uniform(state) * _bound_weight(envelope, log_gap) <= math.exp(-log_gap):
                x[label.position_index] = selected + 1.0
                break


@jittable
def _get_term(outputs: np.ndarray, term: Record, state_index: int) -> float:
    """An unsigned index spares Numba's test for a negative one."""
    return outputs[np.uint64(term.output_index + state_index * term.state_stride)]


@jittable
def _bound_weight(envelope: np.ndarray, log_gap: float) -> float:
    """Return an upper bound on `exp(-log_gap)`. A NaN gets the smallest bound, and is never accepted."""
    step = log_gap * ENVELOPE_STEPS_PER_UNIT
    return envelope[np.uint32(step if step < ENVELOPE_SIZE - 1.0 else ENVELOPE_SIZE - 1.0)]
