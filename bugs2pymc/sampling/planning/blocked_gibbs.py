"""Proposes blocked Gibbs sampling for a mixture with many components."""

from collections.abc import Iterable

from bugs2pymc.analysis.cost import estimate_evaluation_cost
from bugs2pymc.ir.graph import Role
from bugs2pymc.sampling.plan import Candidate
from bugs2pymc.sampling.planning.context import CandidateContext
from bugs2pymc.transforms import pipeline

MIN_STATE_COUNT = 5  # heuristic: with fewer components, NUTS on the marginalized mixture mixes well
# Measured on normal and Poisson mixtures of 400 rows and 15 to 30 components.
ITERATIONS_PER_EFFECTIVE_DRAW, TABLE_ENTRY_NANOSECONDS = 30, 4.0
# A spare component has its prior's scale while it is empty and a far smaller one otherwise, so NUTS takes short steps.
SPARE_COMPONENT_SLOWDOWN = 20.0
MIN_STATE_COUNT_WITH_SPARE_COMPONENTS = 10  # heuristic: a larger finite mixture approximates a Dirichlet process


def propose_candidates(context: CandidateContext) -> Iterable[Candidate]:
    graph = context.graph
    if not any(
        statement.distribution.family.is_categorical and statement.distribution.args[0].shape[0] >= MIN_STATE_COUNT
        for statement in graph.get_stochastic(Role.LATENT)
    ):
        return
    from bugs2pymc.patterns.mixtures import find_mixtures, find_stick_breaking, has_exchangeable_components
    from bugs2pymc.sampling.steps.conjugate import ConjugateGibbs
    from bugs2pymc.sampling.steps.grouped_slices import GroupedSlices
    from bugs2pymc.sampling.steps.mixture_labels import MixtureLabels
    from bugs2pymc.sampling.steps.stick_breaking import StickBreakingGibbs

    # Orders of components that are not exchangeable are modes of unequal mass, between which Gibbs steps do not move.
    mixtures = find_mixtures(graph)
    if not mixtures or not all(has_exchangeable_components(graph, mixture) for mixture in mixtures):
        return
    # Labels with discrete children, as in a Markov chain, mix poorly when they are updated separately.
    children = {terms.statement for mixture in mixtures for terms in mixture.likelihoods}
    if any(item.distribution.family.is_discrete and item in children for item in graph.get_stochastic(Role.LATENT)):
        return
    state_count = max(mixture.state_count for mixture in mixtures)
    has_spare_components = state_count >= MIN_STATE_COUNT_WITH_SPARE_COMPONENTS or any(find_stick_breaking(graph))
    entry_count = sum(terms.table_iterations.row_count for mixture in mixtures for terms in mixture.likelihoods)
    yield Candidate(
        "blocked Gibbs sampling of the mixture",
        ITERATIONS_PER_EFFECTIVE_DRAW * (TABLE_ENTRY_NANOSECONDS * entry_count + 2 * estimate_evaluation_cost(graph)),
        (MixtureLabels(), StickBreakingGibbs(), ConjugateGibbs(), GroupedSlices()),
        frozenset(pipeline.OPTIMIZING_TRANSFORMS) - {pipeline.simplify_stick_weights, pipeline.legalize_recurrences},
        default_slowdown=SPARE_COMPONENT_SLOWDOWN if has_spare_components else 1.0,
    )
