"""Censored values: latent nodes known only to lie within bounds, from `C()`, `I()`, `dinterval` or `dround`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.reachability import find_rows_read_by
from bugs2pymc.ir.editing import (
    broadcast_rows,
    find_definitions,
    get_density_statements,
    group_indices_by_key,
    is_fixed_access,
)
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    Take,
    collect_accesses,
    make_scalar,
    select_expr_rows,
)
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library import ObservableFunction


@dataclass(frozen=True, eq=False)
class CensoredRows:
    """The latent rows that an observed `dinterval` or `dround` censors. `interval` has the implied bounds."""

    statement: Stochastic
    interval: DistributionCall
    indicator_rows: np.ndarray  # the rows of the observed statement


def find_censored_leaves(graph: Graph) -> dict[Stochastic, np.ndarray]:
    """Return the latent statements with unnormalized bounds and a cdf, each with a mask of the rows no density reads.

    Such a row contributes only the probability of its interval. A row that is read is a constrained prior.
    """
    statements = [
        statement
        for statement in graph.get_stochastic(Role.LATENT)
        if statement.distribution.is_bounded
        and not statement.distribution.is_normalized
        and statement.distribution.family.has_cdf
    ]
    read_masks = find_rows_read_by(graph, get_density_statements(graph)) if statements else {}
    return {statement: ~read_masks[statement] for statement in statements}


def find_rows_censored_by(indicator: Stochastic, graph: Graph) -> Iterator[CensoredRows]:
    """Yield the latent rows whose only reader is one row of the observed statement `indicator`."""
    latent_argument = indicator.distribution.args[0]
    if not (indicator.distribution.family.is_censoring and is_fixed_access(latent_argument)):
        return
    access = collect_accesses(latent_argument)[0]
    flat_indices = broadcast_rows(access.flat_indices, indicator.iterations.row_count)
    other_statements = [statement for statement in get_density_statements(graph) if statement is not indicator]
    has_other_readers = find_rows_read_by(graph, other_statements)
    for definition, indicator_rows, definition_rows in find_definitions(graph, access.name, flat_indices):
        if not isinstance(definition, Stochastic) or not definition.distribution.family.has_cdf:
            continue
        is_censored = ~has_other_readers[definition][definition_rows] & (
            np.bincount(definition_rows)[definition_rows] == 1
        )
        indicator_rows, definition_rows = indicator_rows[is_censored], definition_rows[is_censored]
        if is_censored.any():
            for rows, lower, upper in iterate_censoring_bounds(indicator.select_rows(indicator_rows), graph):
                statement = definition.select_rows(definition_rows[rows])
                yield CensoredRows(
                    statement, _restrict_distribution(statement.distribution, lower, upper), indicator_rows[rows]
                )


def iterate_censoring_bounds(
    statement: Stochastic, graph: Graph
) -> Iterator[tuple[np.ndarray, Expr | None, Expr | None]]:
    """Yield row indices of an observed `dinterval` or `dround`, with the implied bounds on its first argument."""
    observed_values = get_observed_values(statement, graph)
    cut_points_or_digits = statement.distribution.args[1]
    if statement.distribution.family.observable_function is ObservableFunction.ROUND:
        yield np.arange(len(observed_values)), *build_rounding_bounds(observed_values, cut_points_or_digits)
        return
    for category, rows in group_indices_by_key(observed_values.astype(int)):
        cut_points = select_expr_rows(cut_points_or_digits, rows)
        lower, upper = (
            Take(cut_points, np.array(cut_index)) if is_bounded else None
            for cut_index, is_bounded in find_bounding_cut_points(np.array(category), cut_points.shape[0])
        )
        yield rows, lower, upper


def get_observed_values(statement: Stochastic, graph: Graph) -> np.ndarray:
    return graph.arrays[statement.target.name].known_values.ravel()[statement.target.flat_indices]


def find_bounding_cut_points(categories: np.ndarray, cut_point_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (0-based cut point indices, mask of those that exist) for the lower and upper bound of `dinterval`."""
    return [(indices, (indices >= 0) & (indices < cut_point_count)) for indices in (categories - 1, categories)]


def build_rounding_bounds(observed_values: np.ndarray, digits: Expr) -> tuple[Expr, Expr]:
    """Return the lower and upper bounds of the values that `dround` rounds to `observed_values`."""
    half_width = build_call("*", make_scalar(0.5), build_call("^", make_scalar(10), build_call("neg", digits)))
    return build_call("-", Const(observed_values), half_width), build_call("+", Const(observed_values), half_width)


def _restrict_distribution(distribution: DistributionCall, lower: Expr | None, upper: Expr | None) -> DistributionCall:
    if lower is not None and distribution.family.is_discrete:  # the lower cut point is excluded
        lower = build_call("floor", build_call("+", lower, make_scalar(1)))

    def tighten_bound(function_name: str, old_bound: Expr | None, new_bound: Expr | None) -> Expr | None:
        return build_call(function_name, old_bound, new_bound) if old_bound and new_bound else old_bound or new_bound

    return replace(
        distribution,
        lower=tighten_bound("pmax", distribution.lower, lower),
        upper=tighten_bound("pmin", distribution.upper, upper),
    )
