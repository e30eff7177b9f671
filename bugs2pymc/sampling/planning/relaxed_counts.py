"""Proposes NUTS on dequantized counts."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.sampling.plan import Candidate, build_plan
from bugs2pymc.sampling.planning.context import CandidateContext
from bugs2pymc.sampling.planning.nuts_cost import estimate_nuts_cost
from bugs2pymc.transforms.reparameterization.initial_totals import reparameterize_initial_totals
from bugs2pymc.transforms.reparameterization.relaxed_counts import find_relaxable_counts, relax_counts

# Measured on integrated population models with counts of 5 to 5,000.
COST_FACTOR = 2.0  # relative to a well-conditioned NUTS: both readings are evaluated, and the counts are correlated
ROUNDING_VARIANCE = 0.3  # of the log density less its surrogate, for each count, times (1 + its size) ** 1.5
SINGLE_SITE_SLOWDOWN = 15.0  # of updating one count at a time, if the counts are small
MAX_ROUNDING_VARIANCE = 12.0  # NUTS hardly moves beyond it
UNKNOWN_COUNT_SIZE = 10.0  # heuristic: assumed if no observation depends on the counts directly


def propose_candidates(context: CandidateContext) -> Iterable[Candidate]:
    if not (counts := find_relaxable_counts(context.graph)):
        return
    size = _estimate_count_size(context.graph, counts)
    variance = ROUNDING_VARIANCE * sum(statement.iterations.row_count for statement in counts) / (1 + size) ** 1.5
    if variance > MAX_ROUNDING_VARIANCE:
        return
    candidate = Candidate(
        "NUTS on dequantized counts", 0.0, added_transforms=(relax_counts, reparameterize_initial_totals)
    )
    plan, default_steps = build_plan(context.default_plan.source_graph, candidate=candidate), context.default_plan.steps
    if plan.steps is None:  # any other step method would ignore the density of the counts' offsets
        is_single_site = default_steps is not None and default_steps.context.integer_mask.any()
        yield replace(
            candidate,
            estimated_cost=COST_FACTOR * np.exp(variance / 2) * estimate_nuts_cost(plan.graph),
            default_slowdown=SINGLE_SITE_SLOWDOWN * np.sqrt(1 + size / 10) if is_single_site else 1.0,
        )


def _estimate_count_size(graph: Graph, counts: list[Stochastic]) -> float:
    """Return the median of the observations that depend on `counts` directly."""
    row_masks = find_descendants(graph, [statement.target for statement in counts], is_deterministic).row_masks
    values = [
        graph.arrays[statement.target.name].known_values.ravel()[statement.target.flat_indices[row_masks[statement]]]
        for statement in graph.get_stochastic(Role.OBSERVED)
    ]
    observations = np.concatenate([np.empty(0), *values], axis=None)
    return float(np.median(abs(observations))) if len(observations) else UNKNOWN_COUNT_SIZE
