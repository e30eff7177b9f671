"""The check of truncated supports: their excluded posterior mass, computed out to the tail of each count's prior.

The mass near a support's edge proves nothing, as a mixture prior can have another mode far beyond it. So a support must
include every class of such a prior, and the check marginalizes again over wider supports that reach the prior's tail.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import DistributionCall, collect_accesses
from bugs2pymc.ir.graph import Graph
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.transforms.marginalization.discrete.recover import estimate_marginals
from bugs2pymc.transforms.marginalization.discrete.scopes import Scopes
from bugs2pymc.transforms.marginalization.discrete.tables import Domains, MarginalizationError
from bugs2pymc.transforms.marginalization.discrete.truncation import (
    TAIL_MASS_THRESHOLD,
    TruncatedSupports,
    clip_supports,
    refine_supports,
)
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables
from bugs2pymc.transforms.rewrite import StatementProgram, copy_latent_draws
from bugs2pymc.transforms.tuning import PilotDraws, TransformArguments, Tuner

PRIOR_DRAW_COUNT = 400  # misses one of 30 joint states of a count's parents with probability 1e-6
PRIOR_TAIL_SDS = 8  # where the search for a prior's tail starts; a Poisson with a mean above 5 needs no second step
# Heuristic limits on the cost of a check: table entries of the reference, and entries evaluated over all draws.
MAX_REFERENCE_ENTRIES, MAX_REFERENCE_ENTRIES_PER_ROW = 1_000_000, 2000
MIN_EVALUATED_ENTRIES = 10_000_000
MIN_DRAWS_TO_SHRINK = 100  # heuristic: a few initial points underestimate the posterior spread


@dataclass(eq=False)
class TruncationTuner(Tuner):
    transform: Callable[..., object]  # takes the new supports as the argument `supports`
    build_recovery: Callable[[TruncatedSupports], tuple[StatementProgram, Domains]]
    graph: Graph  # before marginalization
    variables: DiscreteVariables
    is_marginalized: np.ndarray
    scopes: Scopes
    supports: TruncatedSupports
    domains: Domains
    is_initial_estimate: bool  # only an initial estimate may shrink, so that the updates terminate
    _reference: tuple[TruncatedSupports, StatementProgram, Domains] | None = None

    @property
    def max_value(self) -> float:
        return float(self.supports.upper[self.is_marginalized & ~self.variables.is_bounded].max())

    def update_arguments(self, pilot_draws: PilotDraws) -> TransformArguments:
        supports = self._refine_supports(pilot_draws.values)
        return {self.transform: {"supports": supports}} if supports else {}

    def _refine_supports(self, values: ValueStore) -> TruncatedSupports | None:
        prior_means, prior_tails = self.compute_prior_bounds(values)
        reference, is_mixture = self._choose_reference(prior_tails), self.find_mixture_counts()
        # Draws cannot judge a class that is excluded: without it, other parameters move to where it has no mass.
        is_reachable = is_mixture & (prior_means <= reference.upper)
        if (is_reachable & (prior_means > self.supports.upper)).any():
            upper = np.where(is_reachable, np.minimum(prior_tails, reference.upper), -np.inf)
            return clip_supports(self.supports.lower, np.maximum(self.supports.upper, upper), self.variables)
        if self._reference is None or not self._reference[0].contains_supports(reference):
            try:
                self._reference = reference, *self.build_recovery(reference)
            except MarginalizationError:
                return reference  # cannot be checked; the transform then leaves these counts to a step method
        reference, recovery, domains = self._reference
        max_entries = max(MIN_EVALUATED_ENTRIES, 2 * values.draw_count * self._count_entries(self.supports))
        stride = int(np.ceil(values.draw_count * self._count_entries(reference) / max_entries))
        mass = estimate_marginals(recovery, domains, copy_latent_draws(self.graph, values, slice(None, None, stride)))
        assert not np.isnan(mass).any(), "`values` lacks latent nodes of the marginalized graph"
        may_shrink = self.is_initial_estimate and values.draw_count >= MIN_DRAWS_TO_SHRINK and not is_mixture.any()
        return refine_supports(
            self.supports, reference, self.variables, self.is_marginalized, domains, mass, may_shrink
        )

    def find_mixture_counts(self) -> np.ndarray:
        """Return the mask of the truncated variables whose prior depends on a marginalized variable."""
        is_mixture = np.zeros(self.variables.count, bool)
        for statement, variables in self.variables.iterate_statements():
            scope = self.scopes.compute_scope(statement.distribution.args, np.arange(len(variables)))
            is_mixture[variables] = np.diff(scope.indptr) > 0
        return is_mixture & self.is_marginalized & ~self.variables.is_bounded

    def compute_prior_bounds(self, values: ValueStore) -> np.ndarray:
        """Return the largest mean and tail of each count's prior, over `values` and uniform states of its parents."""
        statements = [
            pair for pair in self.variables.iterate_statements() if not self.variables.is_bounded[pair[1]].all()
        ]
        accesses = collect_accesses(*(arg for statement, _ in statements for arg in statement.distribution.args))
        plan = EvaluationPlan(self.graph, collect_accessed_indices(accesses))
        rng, bounds = np.random.default_rng(0), np.full((2, self.variables.count), -np.inf)
        draw_indices = np.linspace(0, values.draw_count, PRIOR_DRAW_COUNT, endpoint=False).astype(int)
        for start in range(0, PRIOR_DRAW_COUNT, plan.chunk_draw_count):
            chunk_values = copy_latent_draws(self.graph, values, draw_indices[start : start + plan.chunk_draw_count])
            for name, flat_indices, variables in self.variables.iterate_selected(self.is_marginalized):
                states = rng.integers(self.domains.sizes[variables], size=(chunk_values.draw_count, len(variables)))
                chunk_values[name][:, flat_indices] = self.domains.values[self.domains.offsets[variables] + states]
            plan.evaluate_steps(chunk_values)
            for statement, variables in statements:
                bounds[:, variables] = np.maximum(
                    bounds[:, variables], _find_mean_and_tail(statement.distribution, chunk_values)
                )
        return bounds

    def _choose_reference(self, prior_tails: np.ndarray) -> TruncatedSupports:
        """Extend the supports by half their width, and then towards `prior_tails` as far as the cost limit allows."""
        lower, upper = self.supports.lower, self.supports.upper
        extension = self.is_marginalized * (upper - lower + 1) / 2
        target_upper = np.maximum(prior_tails, upper + extension)
        row_count = sum(len(factor.row_indices) for factor in self.scopes.factors)
        max_entries = max(MAX_REFERENCE_ENTRIES, MAX_REFERENCE_ENTRIES_PER_ROW * row_count)
        reference = clip_supports(lower - extension, upper + extension, self.variables)
        while True:
            extension = 2 * extension
            candidate = clip_supports(lower - extension, np.minimum(upper + extension, target_upper), self.variables)
            if reference.contains_supports(candidate) or self._count_entries(candidate) > max_entries:
                return reference
            reference = candidate

    def _count_entries(self, supports: TruncatedSupports) -> float:
        log_sizes = np.log(np.where(self.is_marginalized, supports.upper - supports.lower + 1, 1))
        return sum(float(np.exp(factor.scope @ log_sizes).sum()) for factor in self.scopes.factors)


def _find_mean_and_tail(distribution: DistributionCall, values: ValueStore) -> np.ndarray:
    """Return the mean of each row's widest draw, and a value that it rarely exceeds. Both are infinite if unknown."""
    family = distribution.family
    if not family.has_cdf or any(family.arg_dims):
        return np.full((2, 1), np.inf)
    args = np.broadcast_arrays(*(evaluate_expr(arg, values) for arg in distribution.args))
    bounds = family.mean(*args) + PRIOR_TAIL_SDS * np.sqrt(family.variance(*args))
    bounds = np.where(family.has_valid_params(*args), np.nan_to_num(bounds, nan=np.inf, posinf=np.inf), 0)
    widest = bounds.argmax(axis=0), np.arange(bounds.shape[1])
    bounds, row_args = np.ceil(bounds[widest]), [arg[widest] for arg in args]
    rows = np.flatnonzero(np.isfinite(bounds))
    while len(rows):
        log_tail = family.compute_log_mass(bounds[rows] + 1, np.inf, *(arg[rows] for arg in row_args))
        rows = rows[(log_tail > np.log(TAIL_MASS_THRESHOLD)) & np.isfinite(bounds[rows])]
        bounds[rows] = 2 * bounds[rows] + 1
    return np.array([np.fmin(family.mean(*row_args), bounds), bounds])
