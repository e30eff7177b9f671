"""The transforms in the order in which they run."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile

from bugs2pymc.ir.graph import Graph
from bugs2pymc.transforms.legalization.censoring import convert_censoring_to_bounds
from bugs2pymc.transforms.legalization.dirichlet import drop_dirichlet_zeros
from bugs2pymc.transforms.legalization.equality_constraints import eliminate_equality_constraints
from bugs2pymc.transforms.legalization.order_constraints import legalize_order_constraints
from bugs2pymc.transforms.legalization.recurrences import legalize_recurrences
from bugs2pymc.transforms.legalization.vectors import split_count_vectors, split_normal_vectors
from bugs2pymc.transforms.marginalization.censored_leaves import marginalize_censored_leaves
from bugs2pymc.transforms.marginalization.conjugate import (
    marginalize_conjugates,
    marginalize_conjugates_with_discrete_parents,
)
from bugs2pymc.transforms.marginalization.discrete import marginalize_chains, marginalize_discrete
from bugs2pymc.transforms.marginalization.discrete.thinning import marginalize_thinned_poisson
from bugs2pymc.transforms.marginalization.selected_effects import marginalize_selected_effects
from bugs2pymc.transforms.reparameterization.conditional_normals import factorize_multivariate_normals
from bugs2pymc.transforms.reparameterization.eigenbasis import reparameterize_in_eigenbasis
from bugs2pymc.transforms.reparameterization.noncentering import noncenter_random_effects
from bugs2pymc.transforms.reparameterization.random_walks import rotate_random_walks
from bugs2pymc.transforms.reparameterization.support_boundaries import convert_support_boundaries_to_bounds
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.simplification.dead_code import eliminate_dead_code
from bugs2pymc.transforms.simplification.deduplication import deduplicate_rows
from bugs2pymc.transforms.simplification.reroll import reroll_statements
from bugs2pymc.transforms.simplification.stick_weights import simplify_stick_weights
from bugs2pymc.transforms.tuning import TransformArguments

type Transform = Callable[[Graph], Rewrite | None]

# After these transforms, every latent node has a density, and bounds that depend only on earlier nodes.
STRUCTURAL_TRANSFORMS: tuple[Transform, ...] = (
    legalize_order_constraints,
    drop_dirichlet_zeros,
    split_normal_vectors,
    split_count_vectors,
    eliminate_equality_constraints,
    convert_censoring_to_bounds,
)


def legalize(graph: Graph) -> list[Rewrite]:
    """Apply only the transforms that PyMC needs to represent the model one to one."""
    return run_transforms(graph, [*STRUCTURAL_TRANSFORMS, legalize_recurrences])


# These are a gain for every plan.
PREPARATORY_TRANSFORMS: tuple[Transform, ...] = (
    eliminate_dead_code,
    reroll_statements,
    *STRUCTURAL_TRANSFORMS,
    convert_support_boundaries_to_bounds,
    marginalize_censored_leaves,
    eliminate_dead_code,
)
# A candidate plan may skip any of these.
OPTIMIZING_TRANSFORMS: tuple[Transform, ...] = (
    simplify_stick_weights,
    marginalize_selected_effects,
    marginalize_conjugates_with_discrete_parents,
    marginalize_thinned_poisson,
    marginalize_chains,
    marginalize_discrete,
    marginalize_conjugates,
    reparameterize_in_eigenbasis,
    rotate_random_walks,
    factorize_multivariate_normals,
    noncenter_random_effects,
    legalize_recurrences,
    deduplicate_rows,
)


def optimize(
    graph: Graph,
    arguments: TransformArguments | None = None,
    optimizing_transforms: Iterable[Transform] = OPTIMIZING_TRANSFORMS,
) -> list[Rewrite]:
    """Apply all transforms, producing the graph that is sampled."""
    return run_transforms(graph, [*PREPARATORY_TRANSFORMS, *optimizing_transforms], arguments)


def get_prepared_graph(graph: Graph, rewrites: Iterable[Rewrite]) -> Graph:
    """Return `graph` after the preparatory transforms, given the `rewrites` that `optimize` returned for it."""
    for rewrite in takewhile(lambda rewrite: rewrite.transform in PREPARATORY_TRANSFORMS, rewrites):
        graph = rewrite.graph
    return graph


def keep_switches(arguments: TransformArguments | None) -> TransformArguments:
    """Return `arguments` for a sampler that updates indicators jointly with the coefficients that they switch."""
    return merge_arguments(arguments or {}, {marginalize_discrete: {"keeps_switches": True}})


def merge_arguments(arguments: TransformArguments, overrides: TransformArguments) -> TransformArguments:
    return {
        transform: {**arguments.get(transform, {}), **overrides.get(transform, {})}
        for transform in (*arguments, *overrides)
    }


def run_transforms(
    graph: Graph, transforms: Iterable[Transform], arguments: TransformArguments | None = None
) -> list[Rewrite]:
    """Apply `transforms` in order. Return at least one rewrite; the graph of the last one is the result."""
    rewrites = []
    for transform in transforms:
        if rewrite := transform(graph, **(arguments or {}).get(transform, {})):
            rewrites.append(replace(rewrite, transform=transform))
            graph = rewrite.graph
    return rewrites or [Rewrite(graph)]
