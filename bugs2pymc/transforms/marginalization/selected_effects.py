"""Marginalize beta effects of which a latent index selects one as the probability of a count, possibly clamped.

In `hits[i] ~ dbin(min(0.98, skill[i, z[i]]), n)`, each alternative gives a closed form: a beta-binomial term between
the clamps, and a binomial term times the prior's tail beyond each. The index then selects among these.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from bugs2pymc.analysis.definitions import resolve_definition
from bugs2pymc.analysis.linear_terms import build_index_offset, list_index_offsets
from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.ir.editing import (
    broadcast_rows,
    build_distribution_call,
    build_potential,
    filter_rows,
    find_definitions,
    format_target_names,
    get_density_statements,
    rebind_counters,
)
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    Ref,
    Take,
    make_scalar,
)
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_constants, fold_node
from bugs2pymc.transforms.marginalization.conjugate import STATEMENT_DESCRIPTION, build_log_moment
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.transforms.simplification.dead_code import build_live_graph

MAX_ALTERNATIVE_COUNT = 8  # heuristic: each adds its own terms to the source, and so to the time to compile it
MAX_CLAMP_COUNT = 4  # models have two; the limit ends the search in a recurrence


@dataclass(frozen=True, eq=False)
class _Selection:
    """Each row of `child` has the probability `access`, clamped to `limits`. `alternatives` have the same rows."""

    child: Stochastic
    access: Ref
    limits: tuple[float, float]
    alternatives: list[Stochastic]


def marginalize_selected_effects(graph: Graph) -> Rewrite | None:
    """This precedes discrete marginalization, which would hide the conjugate prior."""
    steps: list[Deterministic | Stochastic] = []
    effects, regions = list[Stochastic](), list[Array]()
    for child in graph.get_stochastic(Role.OBSERVED):
        if selection := _match_selection(child, graph):
            name = graph.make_unique_name(f"{selection.access.name}_region{len(regions) + 1}")
            regions.append(Array(name, np.full(child.iterations.row_count, np.nan)))
            graph, recoveries = _marginalize_selection(selection, graph, FlatAccess(name, np.arange(regions[-1].size)))
            steps[:0] = StatementProgram(graph, recoveries).steps
            graph, effects = build_live_graph(graph), effects + selection.alternatives
    if not steps:
        return None
    return Rewrite(
        graph,
        (f"{format_target_names(effects)}: conjugate effects marginalized, and drawn after sampling",),
        StatementProgram(
            graph.replace_statements({}, *regions),
            tuple(steps),
            temporary_names=frozenset(item.name for item in regions),
        ),
    )


def _match_selection(child: Stochastic, graph: Graph) -> _Selection | None:
    distribution, row_count = child.distribution, child.iterations.row_count
    if (
        "dbeta" not in distribution.family.conjugate_priors.values()
        or distribution.is_bounded
        or not all(isinstance(arg, Const) for arg in distribution.args[1:])
    ):
        return None
    access, limits = _strip_clamps(distribution.args[0], row_count, graph)
    if not (isinstance(access, Ref) and access.random_axes and len(access.flat_indices) == row_count):
        return None
    elements = access.flat_indices + list_index_offsets(access)[:, None]
    if len(elements) > MAX_ALTERNATIVE_COUNT or len(np.unique(elements)) < elements.size or limits[0] >= limits[1]:
        return None
    alternatives = [
        _align_rows(statement, rows, child)
        for flat_indices in elements
        for statement, indices, rows in find_definitions(graph, access.name, flat_indices)
        if isinstance(statement, Stochastic)
        and len(indices) == row_count
        and statement.distribution.family.name == "dbeta"
        and not statement.distribution.is_bounded
    ]
    if len(alternatives) < len(elements):
        return None
    dependents = find_descendants(graph, [FlatAccess(access.name, elements)], is_deterministic)
    has_other_reader = any(map(dependents.intersects, access.indices)) or any(
        dependents.row_masks[reader].any() for reader in get_density_statements(graph) if reader is not child
    )
    return None if has_other_reader else _Selection(child, access, limits, alternatives)


def _align_rows(statement: Stochastic, rows: np.ndarray, child: Stochastic) -> Stochastic:
    aligned = replace(statement.select_rows(rows), iterations=child.iterations)
    target = FlatAccess(statement.target.name, broadcast_rows(aligned.target.flat_indices, len(rows)))
    return replace(aligned.map_inputs(lambda expr: rebind_counters(expr, child.iterations)), target=target)


def _strip_clamps(expr: Expr, row_count: int, graph: Graph) -> tuple[Expr, tuple[float, float]]:
    """Return the operand of the `min` and `max` calls that define `expr`, and the interval to which they clamp it."""
    lower, upper = 0.0, 1.0
    for _ in range(MAX_CLAMP_COUNT + 1):
        expr = resolve_definition(expr, row_count, graph)
        if not (isinstance(expr, Call) and expr.function.name in ("pmin", "pmax")):
            break
        operand, limit = sorted(expr.args, key=lambda arg: isinstance(arg, Const))
        if not isinstance(limit, Const) or np.ptp(limit.value):
            break
        value = float(limit.value[0])
        lower, upper = (max(lower, value), upper) if expr.function.name == "pmax" else (lower, min(upper, value))
        expr = operand
    return expr, (lower, upper)


def _count_outcomes(child: Stochastic, graph: Graph) -> tuple[Expr, Expr]:
    successes = fold_constants(child.target, graph)
    return successes, build_call("-", (*child.distribution.args[1:], make_scalar(1))[0], successes)


def _build_region_terms(
    selection: _Selection, effect: Stochastic, graph: Graph
) -> Iterator[tuple[tuple[float, float], Expr]]:
    """Yield the interval between the clamps and then each beyond one, with its share of the count's log probability."""
    (lower, upper), child, prior = selection.limits, selection.child, effect.distribution
    counts = _count_outcomes(child, graph)

    def compute_log_likelihood(probability: float) -> Expr:
        distribution = replace(child.distribution, args=(make_scalar(probability), *child.distribution.args[1:]))
        return fold_node(LogDensity(distribution, counts[0]))

    def compute_log_mass(args: tuple[Expr, ...], start: float, stop: float) -> Expr:
        bounds = (make_scalar(start) if start > 0 else None, make_scalar(stop) if stop < 1 else None)
        return (
            fold_node(LogMass(replace(prior, args=args, lower=bounds[0], upper=bounds[1])))
            if any(bounds)
            else make_scalar(0)
        )

    log_coefficient = build_call(
        "-",
        build_call("logfact", build_call("+", *counts)),
        build_call("+", *(build_call("logfact", count) for count in counts)),
    )
    posterior_args = tuple(build_call("+", *pair) for pair in zip(prior.args, counts, strict=True))
    summands = (log_coefficient, build_log_moment(prior, counts), compute_log_mass(posterior_args, lower, upper))
    yield (lower, upper), reduce(partial(build_call, "+"), summands)
    for start, stop, probability in ((0.0, lower, lower), (upper, 1.0, upper)):
        if start < stop:
            yield (
                (start, stop),
                build_call("+", compute_log_mass(prior.args, start, stop), compute_log_likelihood(probability)),
            )


def _marginalize_selection(
    selection: _Selection, graph: Graph, region: FlatAccess
) -> tuple[Graph, tuple[Stochastic, ...]]:
    """Return the graph without the effects, and their recovery, which first draws the interval of each in `region`."""
    child, name = selection.child, selection.access.name
    offset = rebind_counters(build_index_offset(selection.access), child.iterations)
    log_likelihood: Expr = make_scalar(-np.inf)  # of an index out of range
    recoveries: list[Stochastic] = []
    for effect, effect_offset in zip(selection.alternatives, list_index_offsets(selection.access), strict=True):
        is_selected = build_call("==", offset, make_scalar(effect_offset))
        intervals, terms = zip(*_build_region_terms(selection, effect, graph), strict=True)
        marginal = reduce(partial(build_call, "logaddexp"), terms)
        log_likelihood = build_call("ifelse", is_selected, marginal, log_likelihood)
        distribution, has_counts = effect.distribution, is_selected
        if len(terms) > 1:
            log_weights = build_call("c", *(Take(term, np.zeros(1, np.intp)) for term in terms))
            weights = build_call("exp", build_call("-", log_weights, marginal))
            recoveries.append(replace(effect, target=region, distribution=build_distribution_call("dcat", weights)))
            has_counts = build_call("*", is_selected, build_call("==", region, make_scalar(1)))
            lower, upper = (
                build_call("ifelse", is_selected, _select_constant(region, ends), make_scalar(support_end))
                for ends, support_end in zip(zip(*intervals, strict=True), (0, 1), strict=True)
            )
            distribution = replace(distribution, lower=lower, upper=upper)
        args = tuple(
            build_call("+", arg, build_call("*", has_counts, count))
            for arg, count in zip(distribution.args, _count_outcomes(child, graph), strict=True)
        )
        recoveries.append(replace(effect, distribution=replace(distribution, args=args)))

    elements = selection.access.get_candidate_indices()
    replacements: dict[Statement, list[Statement]] = {
        statement: filter_rows(statement, ~np.isin(statement.target.flat_indices, elements))
        for statement, _, _ in find_definitions(graph, name, elements.ravel())
    }
    replacements[child] = [build_potential(child, log_likelihood, "counts", STATEMENT_DESCRIPTION)]
    return graph.replace_statements(replacements), tuple(recoveries)


def _select_constant(index: Expr, values: tuple[float, ...]) -> Expr:
    """Return the entry of `values` at the one-based `index`."""
    result: Expr = make_scalar(values[0])
    for number, value in enumerate(values[1:], 2):
        result = build_call("ifelse", build_call("==", index, make_scalar(number)), make_scalar(value), result)
    return result
