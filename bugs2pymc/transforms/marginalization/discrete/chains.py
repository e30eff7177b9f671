"""Marginalization of Markov chains by the forward algorithm, where that is cheaper than variable elimination."""

from dataclasses import replace
from functools import partial

import numpy as np

from bugs2pymc.ir.expressions import Call
from bugs2pymc.ir.graph import Graph, IterationSpace, Potential, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.library.markov import MARKOV_LOG_LIKELIHOOD
from bugs2pymc.patterns.markov_chains import ChainStructure, find_chain_structure
from bugs2pymc.transforms.marginalization.discrete.chain_elimination import ChainEliminator, EliminatedChains
from bugs2pymc.transforms.marginalization.discrete.chain_truncation import (
    ChainTruncationTuner,
    estimate_chain_supports,
)
from bugs2pymc.transforms.marginalization.discrete.count_sums import substitute_count_sums
from bugs2pymc.transforms.marginalization.discrete.elimination_order import check_operation_count
from bugs2pymc.transforms.marginalization.discrete.emit import Emitter
from bugs2pymc.transforms.marginalization.discrete.marginalizer import DENSITY_NOTE, Marginalizer, add_potentials
from bugs2pymc.transforms.marginalization.discrete.recover import build_recovery
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import LOG_ZERO
from bugs2pymc.transforms.marginalization.discrete.scopes import Scopes
from bugs2pymc.transforms.marginalization.discrete.tables import Domains, MarginalizationError
from bugs2pymc.transforms.marginalization.discrete.truncation import TruncatedSupports
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.transforms.simplification.deduplication import remove_unread_rows

# From timings of gradients. The forward algorithm wins from MIN_STATE_COUNT states. With fewer, it needs enough steps
# to repay its compilation, and varied observations: variable elimination shares the work for equal histories.
MIN_STATE_COUNT, MIN_STEP_COUNT, MIN_DISTINCT_OBSERVATIONS = 5, 50, 8
# Limits on the cost of a gradient, in transitions. Heuristic: step methods mix faster above 100 states for a count
# and 300 for a category, unless the gradient takes under about 2 ms.
MAX_COST_PER_COUNT, MAX_COST_PER_CATEGORY, MAX_EXCESS_COST = 10_000, 100_000, 4_000_000


def marginalize_chains(graph: Graph, supports: TruncatedSupports | None = None) -> Rewrite | None:
    if not any(statement.distribution.family.is_discrete for statement in graph.get_stochastic(Role.LATENT)):
        return None
    substitution = substitute_count_sums(graph)
    marginalizer = _ChainMarginalizer(substitution.graph if substitution else graph, supports)
    rewrite = marginalizer.marginalize_variables()
    if not (rewrite and substitution):
        return rewrite
    for statement, variable_indices in marginalizer.variables.iterate_statements():
        if statement in substitution.changed_statements and not marginalizer.is_marginalized[variable_indices].all():
            return None  # step methods need the sums as they were written
    statements = (*rewrite.recover.statements, *substitution.recovery_steps)
    return replace(rewrite, recover=replace(rewrite.recover, statements=statements))


class _ChainMarginalizer(Marginalizer):
    method_name = " by the forward algorithm"

    def try_marginalize(self) -> Rewrite | None:
        scopes = Scopes(self.graph, self.components, self.variables, self.is_marginalized)
        structure = self._find_structure(scopes)
        if self.exclude_switches():
            return None
        base_graph = self.remove_dependent_rows(scopes)
        component_indices = structure.component_indices
        supports = self.fixed_supports or estimate_chain_supports(
            self.graph, self.variables, self.is_marginalized, scopes, component_indices
        )
        eliminator = ChainEliminator(self.duplicates, self.variables, self.is_marginalized, scopes, structure)
        max_cost = self._compute_max_cost()
        chains = eliminator.eliminate_side_variables(supports, max_cost)
        if (chains.term_nodes == LOG_ZERO).any():
            return None
        is_truncated = (self.is_marginalized & ~self.variables.is_bounded).any()
        if is_truncated and not self.fixed_supports and not chains.chain_tables.has_feasible_states():
            raise MarginalizationError(np.flatnonzero(self.is_marginalized))  # as after a large count that is given
        graph = self._add_likelihood(chains, base_graph)
        row_count = sum(len(factor.row_indices) for factor in scopes.factors)
        check_operation_count(graph.statements[len(base_graph.statements) :], row_count, chains.hulls.sizes)
        tuner = None
        if is_truncated:
            tuner = ChainTruncationTuner(
                marginalize_chains,
                partial(self._build_reference_recovery, eliminator, base_graph),
                self.graph,
                self.variables,
                self.is_marginalized,
                scopes,
                supports,
                chains.hulls,
                is_initial_estimate=not self.fixed_supports,
                component_indices=component_indices,
            )
        recovery = self._build_recovery(chains, replace(base_graph, arrays=graph.arrays))
        return Rewrite(remove_unread_rows(graph), self.build_notes(supports), recovery, tuner=tuner)

    def _compute_max_cost(self) -> float:
        max_cost = 0
        for statement, variables in self.variables.iterate_statements():
            limit = MAX_COST_PER_CATEGORY if statement.distribution.family.is_categorical else MAX_COST_PER_COUNT
            max_cost += limit * int(self.is_marginalized[variables].sum())
        return max(max_cost, MAX_EXCESS_COST)

    def _find_structure(self, scopes: Scopes) -> ChainStructure:
        """Return the structure of the variables, or reject those that are not in a chain that suits the algorithm."""
        if all(factor.scope.nnz <= len(factor.row_indices) for factor in scopes.factors):
            raise MarginalizationError(np.flatnonzero(self.is_marginalized))
        structure = find_chain_structure(scopes.stack_factor_scopes(), self.is_marginalized)
        components, state_counts = structure.component_indices, self.variables.upper - self.variables.lower + 1
        # A single large variable, such as a count with an indicator of zero inflation, has no large matrix.
        has_many_states = np.bincount(components, state_counts >= MIN_STATE_COUNT) > 1
        is_suitable = structure.is_chain & has_many_states
        is_long = structure.is_chain & (np.bincount(components) > 2)
        for _, _, variables in self.variables.iterate_selected(self.is_marginalized):
            # The chains of one statement stay together, whatever their lengths.
            if 2 * is_suitable[components[variables]].sum() > len(variables) or (
                is_long[components[variables]].sum() >= MIN_STEP_COUNT
                and self._count_distinct_observations(scopes, variables) >= MIN_DISTINCT_OBSERVATIONS
            ):
                is_suitable[components[variables]] = structure.is_chain[components[variables]]
        if (is_rejected := self.is_marginalized & ~is_suitable[components]).any():
            raise MarginalizationError(np.flatnonzero(is_rejected))
        return structure

    def _count_distinct_observations(self, scopes: Scopes, variables: np.ndarray) -> int:
        observations = [
            evaluate_expr(factor.statement.target, ValueStore(self.graph)).ravel()
            for factor in scopes.factors
            if isinstance(factor.statement, Stochastic)
            and factor.statement.role is Role.OBSERVED
            and np.isin(factor.scope.indices, variables).any()
        ]
        return len(np.unique(np.concatenate([[], *observations])))

    def _add_likelihood(self, chains: EliminatedChains, base_graph: Graph) -> Graph:
        name = self.list_targets()[0][0].name
        graph = add_potentials(chains.scalar_ir, base_graph, chains.term_nodes, name)
        emitter = Emitter(chains.scalar_ir, graph, chains.chain_tables.node_groups)
        value = Call(MARKOV_LOG_LIKELIHOOD, chains.chain_tables.emit_arguments(emitter))
        return emitter.build_graph(
            Potential(name=f"{name}_chains", value=value, iterations=IterationSpace(), note=DENSITY_NOTE)
        )

    def _build_recovery(self, chains: EliminatedChains, graph: Graph, has_marginals: bool = False) -> StatementProgram:
        return build_recovery(
            chains.scalar_ir,
            graph,
            chains.buckets,
            chains.hulls,
            self.list_targets(),
            chains.chain_tables,
            has_marginals,
        )

    def _build_reference_recovery(
        self, eliminator: ChainEliminator, base_graph: Graph, supports: TruncatedSupports
    ) -> tuple[StatementProgram, Domains]:
        chains = eliminator.eliminate_side_variables(supports)
        return self._build_recovery(chains, base_graph, has_marginals=True), chains.hulls
