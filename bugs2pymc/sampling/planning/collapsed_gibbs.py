"""Proposes collapsed Gibbs sampling for variable selection in a normal, logit or probit regression."""

from collections.abc import Iterable

from bugs2pymc.analysis.cost import estimate_evaluation_cost
from bugs2pymc.sampling.plan import Candidate
from bugs2pymc.sampling.planning.context import CandidateContext
from bugs2pymc.transforms import pipeline

ITERATIONS_PER_EFFECTIVE_DRAW = 8  # measured with 4 to 400 predictors
# The default plan evaluates the model about 15 times for each coefficient, where NUTS takes about 10 steps in all.
MIN_DEFAULT_SLOWDOWN, DEFAULT_SLOWDOWN_PER_COEFFICIENT = 50.0, 2.5


def propose_candidates(context: CandidateContext) -> Iterable[Candidate]:
    if context.default_plan.steps is None:  # it has no indicators, or it marginalizes them
        return
    from bugs2pymc.patterns.variable_selection import find_variable_selection

    if selection := find_variable_selection(context.graph):
        from bugs2pymc.sampling.steps.collapsed_selection import CollapsedSelection, estimate_iteration_cost
        from bugs2pymc.sampling.steps.conjugate import ConjugateGibbs
        from bugs2pymc.sampling.steps.grouped_slices import GroupedSlices

        iteration_cost = estimate_iteration_cost(selection) + estimate_evaluation_cost(context.graph)
        yield Candidate(
            "collapsed Gibbs sampling of the selection indicators",
            ITERATIONS_PER_EFFECTIVE_DRAW * iteration_cost,
            (CollapsedSelection(), ConjugateGibbs(), GroupedSlices()),
            frozenset(pipeline.OPTIMIZING_TRANSFORMS) - {pipeline.legalize_recurrences},
            default_slowdown=max(MIN_DEFAULT_SLOWDOWN, DEFAULT_SLOWDOWN_PER_COEFFICIENT * len(selection.owners)),
        )
