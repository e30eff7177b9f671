"""The form that a translation's `main` samples: marginalized and non-centered, and still one formula per statement."""

from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.editing import format_target_names
from bugs2pymc.ir.expressions import collect_accesses
from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.patterns.latent_states import LatentStates, find_latent_states
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.translation.idioms.mixture import match_mixture
from bugs2pymc.translation.idioms.noncentering import RandomEffect, find_plain_effects
from bugs2pymc.translation.marginal_form import replace_terms
from bugs2pymc.translation.row_merging import merge_all_rows
from bugs2pymc.translation.state_terms import build_state_formulas

# PyMC's Gibbs steps evaluate the entire density for each element. Heuristic: at this count, a run takes minutes.
MAX_GIBBS_ELEMENTS = 400
MAX_MARGINAL_VALUES = 5_000_000  # heuristic: states times rows, at which one gradient takes about 0.1 s


def marginalize_states(graph: Graph, find_upper_bound: Callable[[], float], marginalizes_all: bool) -> Rewrite | None:
    """Marginalize mixtures and chains. `find_upper_bound` gives the limit for an unbounded count.

    Unless `marginalizes_all`, a small mixture that has no PyMC class is left to PyMC's Gibbs steps.
    """
    descriptions = []
    for name in [match.name for match in find_latent_states(graph)]:
        # With all its rows, a prior is one term for any data. Observed rows stay apart if no other term is left.
        candidates = (
            (candidate, match)
            for candidate in (merge_all_rows(graph, name), graph)
            for match in find_latent_states(candidate)
            if match.name == name
        )
        source_graph, match = next(candidates, (graph, None))
        if not match or not _reads_only_states(match, source_graph):
            continue
        states = match if np.isfinite(match.upper) else replace(match, upper=find_upper_bound())
        method = "marginalized" if states.time_axis is None else "marginalized by the forward algorithm"
        if np.isinf(match.upper):
            method = f"{method} up to {states.upper:.0f}, a limit that was checked for these data only"
        state_count = (states.upper - states.lower + 1) ** (1 if states.time_axis is None else 2)
        if state_count * sum(term.iterations.row_count for term in states.terms) > MAX_MARGINAL_VALUES:
            continue
        formulas = build_state_formulas(states, source_graph)
        has_pymc_class = states.element_count > 1 and match_mixture(states, formulas, source_graph)
        if marginalizes_all or has_pymc_class or not _has_gibbs_step(states):
            graph = replace_terms(source_graph, states, formulas)
            descriptions.append(f"{name}: {method}, and drawn after sampling")
    return Rewrite(graph, tuple(descriptions)) if descriptions else None


def _reads_only_states(states: LatentStates, graph: Graph) -> bool:
    """Return whether each access to the array is to one element, which is a possible state if it is known."""
    statements: list[Statement] = [*states.deterministics, *states.terms]
    exprs = (expr for statement in statements for expr in statement.inputs)
    accesses = [access for access in collect_accesses(*exprs) if access.name == states.name]
    known_values = graph.arrays[states.name].known_values.ravel()
    read_values = (known_values[access.get_candidate_indices()] for access in accesses)
    return not any(access.shape for access in accesses) and not any(
        ((values < states.lower) | (values > states.upper) | (values % 1 > 0)).any() for values in read_values
    )


def _has_gibbs_step(states: LatentStates) -> bool:
    distributions = [prior.distribution for prior in states.priors]
    return (
        states.time_axis is None
        and states.element_count <= MAX_GIBBS_ELEMENTS
        and all((d.family.is_bernoulli or d.family.is_categorical) and not d.is_bounded for d in distributions)
    )


def noncenter_effects(graph: Graph) -> Rewrite | None:
    """Mark the random effects with an unknown precision. Recurrences have a transform of their own."""
    recurrent_statements = {
        statement
        for component in schedule_statements(graph)
        if component.levels is not None
        for statement in component.statements
    }
    replacements: dict[Statement, list[Statement]] = {
        effect: [RandomEffect(**{field.name: getattr(effect, field.name) for field in fields(effect)})]
        for effect in find_plain_effects(graph)
        if effect not in recurrent_statements
    }
    description = f"{format_target_names(replacements)}: non-centered"
    return Rewrite(graph.replace_statements(replacements), (description,)) if replacements else None
