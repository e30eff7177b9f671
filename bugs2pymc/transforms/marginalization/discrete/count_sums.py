"""A change of variables that makes a sum of latent counts a node of its own, so that it can be a chain's state.

In `N[t] <- S[t] + R[t]`, every reader of N depends on two counts. With N latent and `R[t] <- N[t] - S[t]`, it depends
on one, and `N[t - 1], S[t], N[t]` is a Markov chain. Several Poisson terms, such as births and immigrants, become one.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate

import numpy as np

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import (
    build_distribution_call,
    build_potential,
    collect_accessed_indices,
    filter_rows,
    find_definitions,
    rebind_counters,
)
from bugs2pymc.ir.expressions import (
    ArrayAccess,
    Const,
    Expr,
    FlatAccess,
    Ref,
    collect_accesses,
    make_scalar,
    select_expr_rows,
)
from bugs2pymc.ir.graph import Deterministic, Graph, IterationSpace, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.discrete import DPOIS
from bugs2pymc.library.distribution import MIN_POSITIVE_VALUE
from bugs2pymc.patterns.markov_chains import CountSum, find_count_sums, find_private_priors, list_signed_terms
from bugs2pymc.transforms.marginalization.discrete.factors import build_log_density

NOTE = "its sum with other counts is the state of a Markov chain"


@dataclass(frozen=True, eq=False)
class CountSubstitution:
    graph: Graph
    recovery_steps: list[Deterministic | Stochastic]  # from the latent nodes of `graph` to the former ones
    changed_statements: list[Stochastic]  # the new latent nodes, and those that lost their bounds


def substitute_count_sums(graph: Graph) -> CountSubstitution | None:
    """Return an equivalent graph. It suits only marginalization: its totals have no prior and its terms no bounds."""
    term_names = {
        access.name
        for statement in graph.statements
        if isinstance(statement, Deterministic) and len(list_signed_terms(statement.value)) > 1
        for access in collect_accesses(statement.value)
    }
    # A bound on one term that reads another would tie the chain's steps together.
    unbounded_terms = {
        statement: replace(statement, distribution=replace(statement.distribution, lower=None, upper=None))
        for statement in graph.get_stochastic(Role.LATENT)
        if statement.has_redundant_bounds
        and statement.distribution.family.is_discrete
        and statement.target.name in term_names
        and not all(isinstance(bound, Const) for bound in statement.inputs[len(statement.distribution.args) :])
    }
    graph = graph.replace_statements({old: [new] for old, new in unbounded_terms.items()})
    totals: list[Stochastic] = []
    recovery_statements: list[Deterministic | Stochastic] = []
    replacements: dict[Statement, list[Statement]] = {}
    replaced_rows: dict[Stochastic, np.ndarray] = {}
    for count_sum in find_count_sums(graph):
        total, term = count_sum.total, count_sum.term
        priors = _find_priors(term, graph)
        if all(np.isfinite(compute_constant_bounds(prior)[1]).all() for prior, _ in priors):
            continue  # a sum of bounded terms is enumerated exactly
        rates = _find_poisson_rates(count_sum, graph)
        difference: Expr = total.target
        for other_term, sign in count_sum.other_terms:
            if other_term not in rates:
                difference = build_call("-" if sign > 0 else "+", difference, other_term)
        flat_prior = build_distribution_call("dflat.whole", lower=make_scalar(0))
        totals.append(
            Stochastic(target=total.target, distribution=flat_prior, role=Role.LATENT, iterations=total.iterations)
        )
        if len(rates) > 1:
            priors = [pair for merged_term in rates for pair in _find_priors(merged_term, graph)]
            densities, draws = _merge_poisson_terms(rates, difference, total.iterations)
            replacements[total] = [totals[-1], *(build_potential(total, value, "density", NOTE) for value in densities)]
            recovery_statements += draws
        else:
            definition = Deterministic(target=term, value=difference, iterations=total.iterations, note=NOTE)
            selections = [prior.select_rows(rows) for prior, rows in priors]
            potentials = [build_potential(prior, prior.log_density, "density", NOTE) for prior in selections]
            replacements[total] = [totals[-1], definition, *potentials]
            recovery_statements.append(definition)
        for prior, rows in priors:
            replaced_rows.setdefault(prior, np.zeros(prior.iterations.row_count, bool))[rows] = True
    if not totals:
        return None
    replacements |= {prior: [*filter_rows(prior, ~row_mask)] for prior, row_mask in replaced_rows.items()}
    graph = graph.replace_statements(replacements)
    plan = EvaluationPlan(
        replace(graph, statements=tuple(dict.fromkeys([*graph.statements, *recovery_statements]))),
        collect_accessed_indices(statement.target for statement in recovery_statements),
    )
    return CountSubstitution(graph, plan.steps, [*totals, *unbounded_terms.values()])


def _find_priors(term: ArrayAccess, graph: Graph) -> list[tuple[Stochastic, np.ndarray]]:
    """Return the statements of the latent `term`, with their rows."""
    definitions = find_definitions(graph, term.name, term.flat_indices)
    return [(prior, rows) for prior, _, rows in definitions if isinstance(prior, Stochastic)]


def _find_poisson_rates(count_sum: CountSum, graph: Graph) -> dict[ArrayAccess, Expr]:
    """Return the rate of each Poisson term that only the sum reads, or nothing unless `count_sum.term` is one."""
    rates: dict[ArrayAccess, Expr] = {}
    for term, sign in [(count_sum.term, 1), *count_sum.other_terms]:
        if sign > 0 and isinstance(term, Ref | FlatAccess) and find_private_priors(term, count_sum.total, graph):
            (prior, rows), *other_priors = _find_priors(term, graph)
            if prior.distribution.family is DPOIS and not prior.distribution.is_bounded and not other_priors:
                rate = select_expr_rows(prior.distribution.args[0], rows)
                rates[term] = rebind_counters(rate, count_sum.total.iterations)
    return rates if count_sum.term in rates else {}


def _merge_poisson_terms(
    rates: dict[ArrayAccess, Expr], count: Expr, iterations: IterationSpace
) -> tuple[list[Expr], list[Deterministic | Stochastic]]:
    """Return the log densities of `count` as the sum of the Poisson terms in `rates`, and the draws that split it."""
    *terms, last_term = rates
    cumulative_rates = list(accumulate(reversed(rates.values()), partial(build_call, "+")))[::-1]
    min_rate = reduce(partial(build_call, "pmin"), rates.values())
    densities = [
        build_log_density("dpois", count, cumulative_rates[0]),
        build_call("+", build_log_density("dpois", make_scalar(0), min_rate), min_rate),  # 0 unless a rate is negative
    ]
    draws: list[Deterministic | Stochastic] = []
    for term, remaining_rate in zip(terms, cumulative_rates, strict=False):
        share = build_call("/", rates[term], build_call("pmax", remaining_rate, make_scalar(MIN_POSITIVE_VALUE)))
        distribution = build_distribution_call("dbin", share, count)
        draws.append(Stochastic(target=term, distribution=distribution, role=Role.GENERATED, iterations=iterations))
        count = build_call("-", count, term)
    return densities, [*draws, Deterministic(target=last_term, value=count, iterations=iterations)]
