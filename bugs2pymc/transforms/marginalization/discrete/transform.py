"""Marginalization of discrete latent nodes by variable elimination."""

from dataclasses import replace
from functools import partial

import numpy as np

from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.transforms.marginalization.discrete.decided_comparisons import fold_decided_comparisons
from bugs2pymc.transforms.marginalization.discrete.eliminate import eliminate_variables
from bugs2pymc.transforms.marginalization.discrete.elimination_order import (
    MAX_TABLE_ENTRIES,
    EliminationRound,
    check_operation_count,
    plan_rounds,
)
from bugs2pymc.transforms.marginalization.discrete.expand import Expander
from bugs2pymc.transforms.marginalization.discrete.factors import Factors, find_feasible_states
from bugs2pymc.transforms.marginalization.discrete.marginalizer import Marginalizer, add_potentials
from bugs2pymc.transforms.marginalization.discrete.recover import build_recovery
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import LOG_ZERO, ScalarIR
from bugs2pymc.transforms.marginalization.discrete.scopes import Scopes
from bugs2pymc.transforms.marginalization.discrete.state_augmentation import augment_state
from bugs2pymc.transforms.marginalization.discrete.tables import Domains, MarginalizationError
from bugs2pymc.transforms.marginalization.discrete.truncation import (
    TruncatedSupports,
    estimate_initial_supports,
)
from bugs2pymc.transforms.marginalization.discrete.truncation_tuner import TruncationTuner
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.transforms.simplification.deduplication import (
    remove_unread_rows,
)

# To find a feasible state in a truncated support. Heuristic: each retry at least quadruples the support.
MAX_SUPPORT_ATTEMPTS = 4


def marginalize_discrete(
    graph: Graph, supports: TruncatedSupports | None = None, keeps_switches: bool = False
) -> Rewrite | None:
    """Marginalize `graph`. If some variables remain, try folded comparisons and state augmentation for more of them.

    With `keeps_switches`, several indicators that switch coefficients remain: marginalizing them would leave a mode
    for each combination of their values.
    """
    if not any(statement.distribution.family.is_discrete for statement in graph.get_stochastic(Role.LATENT)):
        return None
    marginalizer = _TableMarginalizer(graph, supports)
    has_switches = keeps_switches and marginalizer.exclude_switches()
    result = marginalizer.marginalize_variables()
    if has_switches or marginalizer.is_marginalized.all() or not marginalizer.variables.is_bounded.all():
        return result
    if folded_graph := fold_decided_comparisons(graph, marginalizer.variables):
        folded_marginalizer = _TableMarginalizer(folded_graph, None)
        folded_result = folded_marginalizer.marginalize_variables()
        if folded_result and folded_marginalizer.is_marginalized.sum() > marginalizer.is_marginalized.sum():
            return folded_result
    augmented_graph, auxiliary_statements = augment_state(graph)
    if not auxiliary_statements:
        return result
    augmented_marginalizer = _TableMarginalizer(augmented_graph, None, auxiliary_statements)
    augmented_result = augmented_marginalizer.marginalize_variables()
    is_improvement = (
        augmented_marginalizer.is_marginalized[~augmented_marginalizer.is_original].all()
        and augmented_marginalizer.is_marginalized[augmented_marginalizer.is_original].sum()
        > marginalizer.is_marginalized.sum()
    )
    return augmented_result if augmented_result and is_improvement else result


class _TableMarginalizer(Marginalizer):
    def try_marginalize(self) -> Rewrite | None:
        scopes = Scopes(self.graph, self.components, self.variables, self.is_marginalized)
        base_graph = self.remove_dependent_rows(scopes)
        supports = self.fixed_supports or estimate_initial_supports(self.graph, self.variables, scopes)
        supports, domains, rounds, factors = self._build_feasible_factors(scopes, supports)
        scalar_ir = factors.scalar_ir
        term_nodes, buckets = eliminate_variables(scalar_ir, factors, rounds, domains)
        if (term_nodes == LOG_ZERO).any():
            return None  # the data have zero probability; the initial point search reports this precisely
        graph = add_potentials(scalar_ir, base_graph, term_nodes, self.list_targets()[0][0].name)
        row_count = sum(len(factor.row_indices) for factor in scopes.factors)
        check_operation_count(graph.statements[len(base_graph.statements) :], row_count, domains.sizes)
        # The density's arrays are included so that the recovery's temporaries get other names.
        recovery = build_recovery(
            scalar_ir, replace(base_graph, arrays=graph.arrays), buckets, domains, self.list_targets()
        )
        tuner = None
        if (self.is_marginalized & ~self.variables.is_bounded).any():
            tuner = TruncationTuner(
                marginalize_discrete,
                partial(self._build_reference_recovery, scopes, base_graph),
                self.graph,
                self.variables,
                self.is_marginalized,
                scopes,
                supports,
                domains,
                is_initial_estimate=not self.fixed_supports,
            )
        return Rewrite(remove_unread_rows(graph), self.build_notes(supports), recovery, tuner=tuner)

    def _build_reference_recovery(
        self, scopes: Scopes, base_graph: Graph, supports: TruncatedSupports
    ) -> tuple[StatementProgram, Domains]:
        """Return the recovery over `supports`. It runs once for each check, so it may cost more than a density."""
        _, domains, rounds, factors = self._build_feasible_factors(scopes, supports, limits_time=False)
        buckets = eliminate_variables(factors.scalar_ir, factors, rounds, domains)[1]
        return build_recovery(factors.scalar_ir, base_graph, buckets, domains, self.list_targets()), domains

    def _build_feasible_factors(
        self, scopes: Scopes, supports: TruncatedSupports, limits_time: bool = True
    ) -> tuple[TruncatedSupports, Domains, list[EliminationRound], Factors]:
        """Build the factors over only the states that are feasible given the data."""
        for _ in range(MAX_SUPPORT_ATTEMPTS):
            domains = self._build_domains(supports)
            rounds, factors = self._build_factors(scopes, domains, limits_time)
            is_feasible = find_feasible_states(factors.tables, domains)
            if is_feasible.all():
                return supports, domains, rounds, factors
            domains = domains.select_values(is_feasible)
            is_empty = domains.sizes[:-1] == 0
            if not is_empty.any():
                return supports, domains, *self._build_factors(scopes, domains, limits_time)
            if self.variables.is_bounded[is_empty].all():
                break
            supports = supports.expand_bounds(is_empty, self.variables)
        raise MarginalizationError(np.flatnonzero(is_empty))

    def _build_domains(self, supports: TruncatedSupports) -> Domains:
        lower, upper = (np.where(self.is_marginalized, bound, 0) for bound in (supports.lower, supports.upper))
        if (upper - lower).sum() > MAX_TABLE_ENTRIES:
            raise MarginalizationError(np.flatnonzero(2 * (upper - lower) > (upper - lower).max()))
        return Domains.from_bounds(lower, upper)

    def _build_factors(
        self, scopes: Scopes, domains: Domains, limits_time: bool
    ) -> tuple[list[EliminationRound], Factors]:
        free_scopes = domains.drop_fixed_variables(scopes.stack_factor_scopes())
        rounds = plan_rounds(free_scopes, domains.sizes[:-1], limits_time)
        expander = Expander(ScalarIR(self.graph, self.duplicates), self.variables, self.is_marginalized, domains)
        for dependent in scopes.deterministics:
            expander.expand_deterministic(dependent)
        return rounds, Factors(expander, scopes.factors)
