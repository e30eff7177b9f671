"""Proposes to integrate out the latent nodes of each unit."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from bugs2pymc.ir.graph import Role
from bugs2pymc.sampling.plan import Candidate, build_plan
from bugs2pymc.sampling.planning.context import CandidateContext
from bugs2pymc.sampling.planning.nuts_cost import estimate_nuts_cost
from bugs2pymc.transforms.marginalization.discrete import marginalize_discrete
from bugs2pymc.transforms.pipeline import Transform

# Nominal nanoseconds for an effective draw. A default plan below this ends before the unit's statements compile.
MIN_DEFAULT_COST = 100_000
# Measured on capture-recapture models. An indicator gives its unit's other nodes a flat region and a peak, so that no
# step size suits them; and single-site steps take many tries to move a node between pixels.
INDICATOR_SLOWDOWN, SINGLE_SITE_SLOWDOWN = 4.0, 300.0
# Heuristic, for each effective draw of a default run: a family's rule is fitted, and compiled with its recovery.
FAMILY_NANOSECONDS = 1_000_000
RECOVERY_NANOSECONDS = 250.0  # for each latent node that was integrated out, in each effective draw


def propose_candidates(context: CandidateContext) -> Iterable[Candidate]:
    default_graph, default_steps = context.default_plan.rewrites[-1].graph, context.default_plan.steps
    if default_steps is None and estimate_nuts_cost(default_graph) < MIN_DEFAULT_COST:
        return
    from bugs2pymc.sampling.compiled_table import CompiledTable
    from bugs2pymc.transforms.marginalization.units.grid import build_axes
    from bugs2pymc.transforms.marginalization.units.transform import find_integrable_families, marginalize_units

    if not (families := find_integrable_families(context.graph)):
        return
    candidate = Candidate(
        "integration over each unit",
        0.0,
        transform_arguments={
            marginalize_units: {"compile_table": CompiledTable},
            # The few units that remain can look like variable selection, although the entire model does not.
            marginalize_discrete: {"keeps_switches": default_steps is not None},
        },
        added_transforms=(cast("Transform", marginalize_units),),
    )
    plan = build_plan(context.default_plan.source_graph, candidate=candidate)
    if not any(rewrite.transform is marginalize_units for rewrite in plan.rewrites):
        return
    statements = [(family, statement) for family in families for statement in family.get_stochastic(Role.LATENT)]
    recovery_cost = RECOVERY_NANOSECONDS * sum(family.rows[statement].size for family, statement in statements)
    has_indicator = any(axis.is_indicator for family in families for axis in build_axes(family, 0))
    slowdown = INDICATOR_SLOWDOWN if has_indicator else 1.0
    yield replace(
        candidate,
        estimated_cost=estimate_nuts_cost(plan.rewrites[-1].graph) + recovery_cost + FAMILY_NANOSECONDS * len(families),
        default_slowdown=SINGLE_SITE_SLOWDOWN if default_steps and not plan.steps else slowdown,
    )
