"""Truncated supports for chains of counts. The counts of one chain have a similar size, so they share their bounds."""

from dataclasses import dataclass

import numpy as np

from bugs2pymc.ir.editing import is_fixed_access
from bugs2pymc.ir.expressions import FlatAccess, Ref
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.transforms.marginalization.discrete.scopes import Scopes
from bugs2pymc.transforms.marginalization.discrete.tables import MarginalizationError
from bugs2pymc.transforms.marginalization.discrete.truncation import (
    TruncatedSupports,
    clip_supports,
    find_largest_observations,
)
from bugs2pymc.transforms.marginalization.discrete.truncation_tuner import TruncationTuner
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables

# Heuristic, and narrower than for a single count, as a step costs the square of the width. It suits a detection
# probability from about 0.4.
MIN_INITIAL_WIDTH = 10


def estimate_chain_supports(
    graph: Graph,
    variables: DiscreteVariables,
    is_marginalized: np.ndarray,
    scopes: Scopes,
    component_indices: np.ndarray,
) -> TruncatedSupports:
    """Bound the counts of each chain by a multiple of its largest observation. Reject counts of unknown size."""
    is_truncated = is_marginalized & ~variables.is_bounded
    count_names = {name for name, _, _ in variables.iterate_selected(is_truncated)}
    is_unknown_size = np.zeros(variables.count, bool)
    for factor in scopes.factors:
        statement = factor.statement
        if isinstance(statement, Stochastic) and not statement.distribution.family.is_discrete:
            # On another scale, as in `dnorm(log(N), tau)`, a large variance could hide a support that is far too low.
            form, mean = statement.distribution.family.location_scale, next(iter(statement.distribution.args), None)
            is_direct = isinstance(mean, Ref | FlatAccess) and is_fixed_access(mean) and mean.name in count_names
            is_unknown_size[factor.scope.indices] |= not (form and is_direct and statement.role is Role.OBSERVED)
    largest = np.fmax(*find_largest_observations(graph, variables, scopes, includes_continuous=True))
    if (is_truncated & is_unknown_size).any() or (is_truncated.any() and np.isnan(largest[is_truncated]).all()):
        raise MarginalizationError(np.flatnonzero(np.isin(component_indices, component_indices[is_truncated])))
    mean_largest = np.nanmean(largest[is_truncated]) if is_truncated.any() else 0
    chain_largest = _spread_maximum(np.nan_to_num(largest) * is_truncated, component_indices)
    lower = np.where(np.isfinite(variables.lower), variables.lower, 0)
    return clip_supports(lower, np.maximum(lower, MIN_INITIAL_WIDTH + 2 * chain_largest + mean_largest), variables)


def _spread_maximum(values: np.ndarray, component_indices: np.ndarray) -> np.ndarray:
    """Return for each variable the largest of `values` in its chain."""
    maxima = np.full(component_indices.max() + 1, -np.inf)
    np.maximum.at(maxima, component_indices, values)
    return maxima[component_indices]


@dataclass(eq=False, kw_only=True)
class ChainTruncationTuner(TruncationTuner):
    """Only the counts that start a chain have a prior tail: that of a later count grows with its parent's support."""

    component_indices: np.ndarray

    def _find_later_counts(self) -> np.ndarray:
        is_later = np.zeros(self.variables.count, bool)
        for statement, variables in self.variables.iterate_statements():
            scope = self.scopes.compute_scope(statement.distribution.args, np.arange(len(variables)))
            is_later[variables] = (scope @ ~self.variables.is_bounded) | statement.distribution.family.is_flat
        return is_later

    def find_mixture_counts(self) -> np.ndarray:
        is_mixture = super().find_mixture_counts() & ~self._find_later_counts()
        return (_spread_maximum(is_mixture, self.component_indices) > 0) & ~self.variables.is_bounded

    def compute_prior_bounds(self, values: ValueStore) -> np.ndarray:
        bounds = np.where(
            self._find_later_counts() | self.variables.is_bounded, -np.inf, super().compute_prior_bounds(values)
        )
        return np.array([_spread_maximum(row, self.component_indices) for row in bounds])
