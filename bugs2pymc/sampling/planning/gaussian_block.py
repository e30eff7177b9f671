"""Proposes to sample a large or strongly correlated Gaussian block through its Cholesky factor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.analysis.cost import estimate_evaluation_cost
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.expressions import Call, Const, walk_expressions
from bugs2pymc.ir.graph import Role
from bugs2pymc.sampling.plan import Candidate
from bugs2pymc.sampling.planning.context import CandidateContext
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.reparameterization.conditional_normals import (
    MAX_VECTOR_LENGTH,
    factorize_multivariate_normals,
)
from bugs2pymc.transforms.reparameterization.eigenbasis import reparameterize_in_eigenbasis
from bugs2pymc.transforms.reparameterization.noncentering import noncenter_random_effects
from bugs2pymc.transforms.reparameterization.random_walks import rotate_random_walks

if TYPE_CHECKING:
    from bugs2pymc.patterns.gaussian_blocks import GaussianBlock

# The block's own map replaces these reparameterizations.
SKIPPED_TRANSFORMS = frozenset(
    {reparameterize_in_eigenbasis, rotate_random_walks, factorize_multivariate_normals, noncenter_random_effects}
)
# Measured on CAR, state-space and spline models. NUTS slows in proportion to the number of correlated nodes, and by a
# further factor if the default plan leaves them centered, in a funnel with their precision.
NODES_PER_SLOWDOWN, CENTERED_SLOWDOWN, MAX_SLOWDOWN = 20, 2, 200
ITERATIONS_PER_EFFECTIVE_DRAW = 2.5  # with warm-up
MIN_BLOCK_SIZE = MAX_VECTOR_LENGTH + 1  # the default plan non-centers a shorter vector


def propose_candidates(context: CandidateContext) -> Iterable[Candidate]:
    families = [
        statement.distribution.family
        for statement in context.graph.get_stochastic(Role.LATENT)
        if statement.target.flat_indices.size >= MIN_BLOCK_SIZE
    ]
    if not any((family.base or family).is_normal or family.field_structure for family in families):
        return
    from bugs2pymc.patterns.gaussian_blocks import find_gaussian_block

    block = find_gaussian_block(context.graph)
    if block is None or not (lengths := _find_correlated_lengths(block)):
        return
    from bugs2pymc.sampling.steps.context import build_planning_context
    from bugs2pymc.sampling.steps.gaussian.method import HMC_STEP_COUNT, GaussianBlockMethod, estimate_proposal_count

    transforms = [transform for transform in pipeline.OPTIMIZING_TRANSFORMS if transform not in SKIPPED_TRANSFORMS]
    graph = pipeline.run_transforms(context.graph, transforms, pipeline.keep_switches(None))[-1].graph
    method = GaussianBlockMethod()
    for assignment in method.propose_assignments(build_planning_context(graph, "nuts")):
        # A proposal needs no gradient, which halves the cost of its evaluation.
        evaluation_count = estimate_proposal_count(len(assignment.details[1])) / 2 + HMC_STEP_COUNT
        iteration_cost = assignment.estimated_cost + evaluation_count * estimate_evaluation_cost(graph)
        yield Candidate(
            "a Gaussian block",
            ITERATIONS_PER_EFFECTIVE_DRAW * iteration_cost,
            (method,),
            SKIPPED_TRANSFORMS,
            default_slowdown=_estimate_slowdown(lengths, context),
        )


def _find_correlated_lengths(block: GaussianBlock) -> dict[str, int]:
    """Return the length of each array that is a field, a time series or the coefficients of a penalized basis.

    The others are exchangeable effects or coefficients with a fixed prior, which NUTS samples well.
    """
    lengths: list[tuple[frozenset[str], int]] = []
    penalized_names: set[str] = set()
    for term in block.normal_terms:
        target_names = block.find_linear_names(term.value)
        if not all(isinstance(precision, Const) for precision, _ in term.precisions):
            penalized_names |= target_names
            lengths.append((target_names, max(term.value.shape, default=0)))
    for expr in walk_expressions(*(expr for statement in block.graph.statements for expr in statement.inputs)):
        if isinstance(expr, Call) and len(expr.args) == 2 and not expr.function.is_elementwise:
            lengths += [
                (block.find_linear_names(arg) & penalized_names, arg.shape[-1]) for arg in expr.args if arg.shape
            ]
    for component in schedule_statements(block.graph):
        if component.levels is not None:
            statements = [statement for statement in block.statements if statement in component.statements]
            step_count = max(len(np.unique(levels)) for levels in component.levels)
            lengths.append((frozenset(statement.target.name for statement in statements), step_count))
    lengths.sort(key=lambda pair: pair[1])
    return {name: length for names, length in lengths if length >= MIN_BLOCK_SIZE for name in names}


def _estimate_slowdown(lengths: dict[str, int], context: CandidateContext) -> float:
    centered_names = {statement.target.name for statement in context.default_plan.graph.get_stochastic(Role.LATENT)}
    node_count = sum(length * (CENTERED_SLOWDOWN if name in centered_names else 1) for name, length in lengths.items())
    return min(max(node_count / NODES_PER_SLOWDOWN, 1), MAX_SLOWDOWN)
