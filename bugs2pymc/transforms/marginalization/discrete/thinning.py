"""Closed-form marginalization of a Poisson count whose only reader is one binomial count (thinning)."""

from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np

from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import (
    broadcast_rows,
    build_distribution_call,
    build_potential,
    count_reads,
    filter_rows,
    find_definitions,
    format_target_names,
    is_fixed_access,
    rebind_counters,
)
from bugs2pymc.ir.expressions import ArrayAccess, Const, Expr, FlatAccess, make_scalar, select_expr_rows
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.discrete import DBIN, DPOIS
from bugs2pymc.transforms.marginalization.discrete.factors import build_probability_check
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram

THINNING_NOTE = "the Poisson count is marginalized"


def marginalize_thinned_poisson(graph: Graph) -> Rewrite | None:
    """Rewrite `N ~ dpois(rate); y ~ dbin(p, N)` as `y ~ dpois(rate * p)`, with `N - y ~ dpois(rate * (1 - p))`.

    If `y` is latent, it is then a Poisson count itself, so the rewrite repeats.
    """
    priors: list[Stochastic] = []
    recovery_statements: list[Deterministic | Stochastic] = []
    while level := _marginalize_level(graph):
        graph, level_priors, level_statements = level
        priors, recovery_statements = priors + level_priors, level_statements + recovery_statements
    if not priors:
        return None
    names = format_target_names(priors)
    note = f"{names}: marginalized in closed form, as a thinned Poisson count, and drawn after sampling"
    return Rewrite(graph, (note,), StatementProgram(graph, tuple(recovery_statements)))


def _marginalize_level(graph: Graph) -> tuple[Graph, list[Stochastic], list[Deterministic | Stochastic]] | None:
    """Return the new graph, the priors of the marginalized counts, and their recovery."""
    replacements: dict[Statement, list[Statement]] = {}
    marginalized_rows: dict[Stochastic, np.ndarray] = {}
    arrays: list[Array] = []
    recovery_statements: list[Deterministic | Stochastic] = []
    for observation in graph.get_stochastic(Role.OBSERVED, Role.LATENT):
        if (
            observation.distribution.family is not DBIN
            or (observation.distribution.is_bounded and observation.distribution.is_normalized)
            or not is_fixed_access(observation.distribution.args[1])
        ):
            continue
        count_access = cast("ArrayAccess", observation.distribution.args[1])
        flat_indices = np.broadcast_to(count_access.flat_indices, observation.iterations.row_count)
        is_unchanged = np.ones(observation.iterations.row_count, bool)
        for prior, observation_rows, prior_rows in find_definitions(graph, count_access.name, flat_indices):
            if not isinstance(prior, Stochastic) or prior.distribution.family is not DPOIS:
                continue
            known_values = graph.arrays[observation.target.name].known_values.ravel()[observation.target.flat_indices]
            min_counts = np.fmax(known_values, compute_constant_bounds(observation)[0])[observation_rows]
            is_eligible = (
                count_reads(graph, count_access.name)[flat_indices[observation_rows]] == 1
            ) & _find_unconstrained_rows(min_counts, prior, prior_rows)
            if not is_eligible.any():
                continue
            thinned_statement = observation.select_rows(observation_rows[is_eligible])
            p, rate = (
                thinned_statement.distribution.args[0],
                rebind_counters(
                    select_expr_rows(prior.distribution.args[0], prior_rows[is_eligible]), thinned_statement.iterations
                ),
            )
            is_unchanged[observation_rows[is_eligible]] = False
            marginalized_rows.setdefault(prior, np.zeros(prior.iterations.row_count, bool))[prior_rows[is_eligible]] = (
                True
            )
            thinned_rate: Expr = build_call("*", rate, p)
            if observation.role is Role.LATENT:  # stored, so that expressions do not grow with the depth
                stored_rate = _add_array(graph, arrays, f"{observation.target.name}.rate", thinned_statement)
                replacements.setdefault(observation, []).append(
                    Deterministic(target=stored_rate, value=thinned_rate, iterations=thinned_statement.iterations)
                )
                thinned_rate = stored_rate
            replacements.setdefault(observation, []).extend(
                [
                    replace(
                        thinned_statement,
                        distribution=replace(thinned_statement.distribution, family=DPOIS, args=(thinned_rate,)),
                        note=THINNING_NOTE,
                    ),
                    build_potential(
                        thinned_statement, build_probability_check(p), "valid", "the probability must be in [0, 1]"
                    ),
                ]
            )
            remainder = _add_array(graph, arrays, f"{count_access.name}.unseen", thinned_statement)
            remainder_distribution = build_distribution_call(
                "dpois", build_call("*", rate, build_call("-", make_scalar(1), p))
            )
            total = FlatAccess(count_access.name, flat_indices[observation_rows[is_eligible]])
            recovery_statements += [
                Stochastic(
                    target=remainder,
                    distribution=remainder_distribution,
                    role=Role.GENERATED,
                    iterations=thinned_statement.iterations,
                ),
                Deterministic(
                    target=total,
                    value=build_call("+", thinned_statement.target, remainder),
                    iterations=thinned_statement.iterations,
                ),
            ]
        if observation in replacements:
            replacements[observation] += filter_rows(observation, is_unchanged)
    if not replacements:
        return None
    replacements |= {prior: list(filter_rows(prior, ~prior_rows)) for prior, prior_rows in marginalized_rows.items()}
    return graph.replace_statements(replacements, *arrays), list(marginalized_rows), recovery_statements


def _add_array(graph: Graph, arrays: list[Array], prefix: str, statement: Stochastic) -> FlatAccess:
    """Append to `arrays` a new array with one element for each row of `statement`, and return the access to it."""
    name = next(f"{prefix}{number}" for number in count(len(arrays) + 1) if f"{prefix}{number}" not in graph.arrays)
    arrays.append(Array(name, np.full(statement.iterations.row_count, np.nan)))
    return FlatAccess(name, np.arange(statement.iterations.row_count))


def _find_unconstrained_rows(min_counts: np.ndarray, prior: Stochastic, row_indices: np.ndarray) -> np.ndarray:
    """Return which rows of `prior` are unbounded, or have only a lower constraint that `min_counts` satisfies."""
    distribution = prior.distribution
    if (
        distribution.lower is None
        or distribution.upper is not None
        or distribution.is_normalized
        or not isinstance(distribution.lower, Const)
    ):
        return np.full(len(row_indices), not distribution.is_bounded)
    return broadcast_rows(distribution.lower.value, prior.iterations.row_count)[row_indices] <= min_counts
