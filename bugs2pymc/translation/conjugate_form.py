"""Marginalize a node with one binomial observation in closed form, as a distribution that PyMC has."""

from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.ir.editing import build_distribution_call, get_density_statements
from bugs2pymc.ir.expressions import Const, Ref, collect_accesses, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.continuous import DBETA
from bugs2pymc.library.discrete import DBIN, DPOIS
from bugs2pymc.transforms.rewrite import Rewrite

CONDITIONAL_NOTE = "drawn from its conditional distribution"


def marginalize_binomial_parents(graph: Graph) -> Rewrite | None:
    """Replace beta effects by a beta-binomial likelihood, and Poisson totals by a thinned Poisson likelihood."""
    descriptions = []
    for prior in graph.get_stochastic(Role.LATENT):
        family = prior.distribution.family
        has_unknown_prior = not all(isinstance(arg, Const) for arg in prior.distribution.args)
        if family is DBETA and has_unknown_prior and (child := _find_only_child(prior, graph, 0)):
            graph = _marginalize_probability(prior, child, graph)
        elif family is DPOIS and (child := _find_only_child(prior, graph, 1)):
            graph = _marginalize_total(prior, child, graph)
        else:
            continue
        descriptions.append(f"{prior.target.name}: marginalized in closed form, and drawn after sampling")
    return Rewrite(graph, tuple(descriptions)) if descriptions else None


def _find_only_child(prior: Stochastic, graph: Graph, arg_index: int) -> Stochastic | None:
    """Return the observed binomial in the loops of `prior` that is its only child, in argument `arg_index`."""
    if prior not in graph.statements or prior.distribution.is_bounded or not isinstance(prior.target, Ref):
        return None
    reachability = find_descendants(graph, [prior.target], is_deterministic)
    match [statement for statement in get_density_statements(graph) if reachability.row_masks[statement].any()]:
        case [Stochastic(role=Role.OBSERVED) as child] if child.distribution.family is DBIN:
            access, other_arg = child.distribution.args[arg_index], child.distribution.args[1 - arg_index]
        case _:
            return None
    counters = child.iterations.counters
    is_paired = (
        isinstance(access, Ref)
        and access.name == prior.target.name
        and np.array_equal(access.get_candidate_indices(), prior.target.get_candidate_indices())
        and counters.keys() == prior.iterations.counters.keys()
        and all(np.array_equal(counters[name], values) for name, values in prior.iterations.counters.items())
    )
    is_other_arg_dependent = any(
        reachability.element_masks[other.name][other.get_candidate_indices()].any()
        for other in collect_accesses(other_arg)
        if other.name in reachability.element_masks
    )
    return child if is_paired and not is_other_arg_dependent and not child.distribution.is_bounded else None


def _marginalize_probability(prior: Stochastic, child: Stochastic, graph: Graph) -> Graph:
    (a, b), trial_count = prior.distribution.args, child.distribution.args[1]
    failure_count = build_call("-", trial_count, child.target)
    conditional = build_distribution_call("dbeta", build_call("+", a, child.target), build_call("+", b, failure_count))
    likelihood = build_distribution_call("dbetabin", a, b, trial_count)
    return graph.replace_statements(
        {
            child: [replace(child, distribution=likelihood, note=f"with {prior.target.name} marginalized")],
            prior: [replace(prior, distribution=conditional, role=Role.GENERATED, note=CONDITIONAL_NOTE)],
        }
    )


def _marginalize_total(prior: Stochastic, child: Stochastic, graph: Graph) -> Graph:
    assert isinstance(prior.target, Ref)
    (rate,), p = prior.distribution.args, child.distribution.args[0]
    failures = replace(prior.target, name=graph.make_unique_name(f"{prior.target.name}_failures"))
    conditional = build_distribution_call("dpois", build_call("*", rate, build_call("-", make_scalar(1), p)))
    likelihood = build_distribution_call("dpois", build_call("*", rate, p))
    total = Deterministic(
        iterations=prior.iterations,
        syntax_node=prior.syntax_node,
        target=prior.target,
        value=build_call("+", child.target, failures),
    )
    draw = replace(prior, target=failures, distribution=conditional, role=Role.GENERATED, note=CONDITIONAL_NOTE)
    return graph.replace_statements(
        {
            child: [replace(child, distribution=likelihood, note=f"with {prior.target.name} marginalized")],
            prior: [draw, total],
        },
        Array(failures.name, np.full(failures.extents, np.nan)),
    )
