"""Truncated supports for marginalizing unbounded counts: an initial estimate, and its refinement from draws."""

from dataclasses import dataclass

import numpy as np

from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.library import ObservableFunction
from bugs2pymc.transforms.marginalization.discrete.scopes import Scopes
from bugs2pymc.transforms.marginalization.discrete.tables import Domains
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables

MIN_INITIAL_WIDTH = 24  # states; heuristic: table size against the chance of a recompilation
# The posterior mass that the supports may exclude, per count and in total: far below the Monte Carlo error of a run.
MAX_EXCLUDED_MASS, MAX_TOTAL_EXCLUDED_MASS = 1e-4, 2e-3
# Heuristic: refined supports keep every value with this mass, and a margin, so that later draws rarely fail the check.
TAIL_MASS_THRESHOLD = 1e-9
MARGIN_FRACTION = 0.2
# Shrinking requires recompilation, so it must remove a large fraction and a large number of states.
MAX_RETAINED_FRACTION, MIN_REMOVED_STATES = 0.5, 3000


@dataclass(frozen=True, eq=False)
class TruncatedSupports:
    """Inclusive bounds for each of a graph's `DiscreteVariables`. Bounded variables keep their entire support."""

    lower: np.ndarray
    upper: np.ndarray

    def contains_supports(self, other: "TruncatedSupports") -> bool:
        return bool((self.lower <= other.lower).all() and (self.upper >= other.upper).all())

    def expand_bounds(self, variable_mask: np.ndarray, variables: DiscreteVariables) -> "TruncatedSupports":
        margin = np.where(variable_mask, 3 * (self.upper - self.lower + 1), 0)
        return clip_supports(self.lower - margin, self.upper + margin, variables)


def clip_supports(lower: np.ndarray, upper: np.ndarray, variables: DiscreteVariables) -> TruncatedSupports:
    return TruncatedSupports(
        np.where(variables.is_bounded, variables.lower, np.maximum(np.floor(lower), variables.lower)),
        np.where(variables.is_bounded, variables.upper, np.minimum(np.ceil(upper), variables.upper)),
    )


def find_largest_observations(
    graph: Graph, variables: DiscreteVariables, scopes: Scopes, includes_continuous: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each variable its largest dependent count, and its largest observed sum. Either may be NaN."""
    max_observed, observed_total = np.full(variables.count, np.nan), np.full(variables.count, np.nan)
    for factor in scopes.factors:
        statement = factor.statement
        if isinstance(statement, Stochastic) and statement.role is Role.OBSERVED and not statement.target.shape:
            observed_values = np.abs(
                graph.arrays[statement.target.name].known_values.ravel()[statement.target.flat_indices]
            )
            observed_values = np.repeat(observed_values, np.diff(factor.scope.indptr))
            if statement.distribution.family.observable_function is ObservableFunction.SUM:
                np.fmin.at(observed_total, factor.scope.indices, observed_values)
            elif statement.distribution.family.is_discrete or includes_continuous:
                np.fmax.at(max_observed, factor.scope.indices, observed_values)
    return max_observed, observed_total


def estimate_initial_supports(graph: Graph, variables: DiscreteVariables, scopes: Scopes) -> TruncatedSupports:
    """Bound each count by a multiple of its dependent observations."""
    max_observed, observed_total = find_largest_observations(graph, variables, scopes)
    available_maxima = max_observed[~variables.is_bounded & ~np.isnan(max_observed)]
    mean_maximum = available_maxima.mean() if len(available_maxima) else 0
    lower = np.where(
        np.isfinite(variables.lower), variables.lower, 0
    )  # a count with no lower bound is not marginalized
    upper = (
        lower + MIN_INITIAL_WIDTH + 4 * np.where(np.isnan(max_observed), mean_maximum, max_observed) + 2 * mean_maximum
    )
    # A term of an observed sum rarely exceeds the sum.
    upper = np.where(observed_total >= variables.lower, observed_total, upper)
    return clip_supports(lower, upper, variables)


def refine_supports(
    supports: TruncatedSupports,
    reference: TruncatedSupports,
    variables: DiscreteVariables,
    is_marginalized: np.ndarray,
    domains: Domains,
    mass: np.ndarray,
    may_shrink: bool,
) -> TruncatedSupports | None:
    """Return new supports, or None if `supports` are adequate, given the posterior `mass` on the wider `reference`."""
    is_truncated = is_marginalized & ~variables.is_bounded
    is_variable = domains.variable_indices < variables.count
    variable_indices, value, mass = (
        domains.variable_indices[is_variable],
        domains.values[is_variable],
        mass[is_variable],
    )
    is_included = (value >= supports.lower[variable_indices]) & (value <= supports.upper[variable_indices])
    excluded_mass = np.bincount(variable_indices, mass * ~is_included)[is_truncated]
    min_value, max_value = reference.upper.copy(), reference.lower.copy()
    np.minimum.at(min_value, variable_indices[mass > TAIL_MASS_THRESHOLD], value[mass > TAIL_MASS_THRESHOLD])
    np.maximum.at(max_value, variable_indices[mass > TAIL_MASS_THRESHOLD], value[mass > TAIL_MASS_THRESHOLD])
    margin = 3 + MARGIN_FRACTION * (max_value - min_value)
    if excluded_mass.max() > MAX_EXCLUDED_MASS or excluded_mass.sum() > MAX_TOTAL_EXCLUDED_MASS:
        # The draws are biased towards the old supports. Counts share parameters, so the worst one widens them all.
        margin += 2 * excluded_mass.max() * (max_value - min_value)
        return clip_supports(
            np.minimum(supports.lower, min_value - margin), np.maximum(supports.upper, max_value + margin), variables
        )
    lower, upper = np.maximum(supports.lower, min_value - margin), np.minimum(supports.upper, max_value + margin)
    is_counted = is_included & is_truncated[variable_indices]
    retained_count = (is_counted & (value >= lower[variable_indices]) & (value <= upper[variable_indices])).sum()
    if (
        may_shrink
        and retained_count < MAX_RETAINED_FRACTION * is_counted.sum()
        and is_counted.sum() - retained_count > MIN_REMOVED_STATES
    ):
        return clip_supports(
            np.where(is_truncated, lower, supports.lower), np.where(is_truncated, upper, supports.upper), variables
        )
    return None
