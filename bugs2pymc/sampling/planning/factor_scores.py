"""Proposes to integrate out the scores of a factor model, which leaves its loadings and variances to NUTS."""

from collections.abc import Iterable

from bugs2pymc.ir.expressions import Call, Const, walk_expressions
from bugs2pymc.ir.graph import Role
from bugs2pymc.sampling.plan import Candidate
from bugs2pymc.sampling.planning.context import CandidateContext
from bugs2pymc.sampling.planning.nuts_cost import estimate_nuts_cost

MIN_SCORE_COUNT = 50  # heuristic: with fewer, the default plan ends before the larger model has compiled
# Measured on confirmatory factor models: the loadings and variances mix this much more slowly beside the scores.
SCORE_SLOWDOWN = 3.0
RECOVERY_NANOSECONDS = 60.0  # for each score, in each effective draw


def propose_candidates(context: CandidateContext) -> Iterable[Candidate]:
    graph = context.graph
    if not any(
        statement.distribution.family.is_normal and statement.target.flat_indices.size >= MIN_SCORE_COUNT
        for statement in graph.get_stochastic(Role.LATENT)
    ):
        return
    from bugs2pymc.analysis.linear_terms import BILINEAR_FUNCTIONS

    # Without unknown loadings it is a mixed model, whose effects the default plan non-centers.
    products = [
        expr
        for expr in walk_expressions(*(expr for statement in graph.statements for expr in statement.inputs))
        if isinstance(expr, Call) and expr.function.name in BILINEAR_FUNCTIONS
        if not any(isinstance(arg, Const) for arg in expr.args)
    ]
    if not products:
        return
    from bugs2pymc.transforms.marginalization.factor_scores import find_score_block, marginalize_scores

    block = find_score_block(graph)
    if block and any(map(block.find_linear_names, products)) and (rewrite := marginalize_scores(graph)):
        yield Candidate(
            "integration over the factor scores",
            estimate_nuts_cost(rewrite.graph) + RECOVERY_NANOSECONDS * block.size,
            default_slowdown=SCORE_SLOWDOWN,
            added_transforms=(marginalize_scores,),
        )
