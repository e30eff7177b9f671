"""The choice of the latent variables to integrate out, of their enumerated states and of the quadrature order."""

import numpy as np
from scipy import sparse

from bugs2pymc.analysis.dependencies import build_one_hot_matrix
from bugs2pymc.ir.interpreter import draw_values
from bugs2pymc.results.interval_transform import IntervalTransform
from bugs2pymc.results.pointwise.blocks import partition_variables
from bugs2pymc.results.pointwise.factors import FactorGraph
from bugs2pymc.results.pointwise.integration import BlockIntegrator, VariableRanges
from bugs2pymc.results.pointwise.units import NO_UNIT
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import evaluate_broadcast, recompute_variables

# Heuristic: a larger support is enumerated only over the range of the variable's prior and posterior draws, widened on
# each side by a fraction of that range and a few states. About 1 / RANGE_DRAW_COUNT of the mass lies outside the range.
MAX_FULL_SUPPORT_STATES = 64
RANGE_DRAW_COUNT = 400
RANGE_MARGIN_FRACTION, RANGE_MARGIN_STATES = 0.2, 2
# The order is the lowest at which each block agrees with the next order, on average over a few draws.
QUADRATURE_ORDERS = (1, 3, 5, 8, 13, 21, 34, 55, 89)
MAX_QUADRATURE_POINTS = 4096  # 8 points on each of 4 axes
CALIBRATION_DRAW_COUNT = 12
# In log units, for each block; and for the sum over n blocks, times sqrt(n). Heuristic: below the Monte Carlo errors.
QUADRATURE_TOLERANCE = 0.002
MAX_QUADRATURE_ERROR = 0.05  # in log units; heuristic: beyond it, a block is not integrated


class IntegrationPlan:
    """The `integrators` of a fit, and masks of the units that have variables of their own that none integrates.

    Conditioning on such a variable is still valid importance sampling if it is continuous. A discrete one may have
    states that only the unit's observations exclude, which no draw then visits and no diagnostic detects.
    """

    def __init__(self, fit: Posterior, graph: FactorGraph) -> None:
        self.fit, self.graph = fit, graph
        self.integrators: list[BlockIntegrator] = []
        self.has_conditioned_discrete, self.has_conditioned_continuous = np.zeros((2, graph.units.count), bool)
        self._select_integrators()
        is_conditioned = np.ones(len(graph.variable_factors), bool)
        for integrator in self.integrators:
            is_conditioned[integrator.layout.variables] = False
        # The density of a vector includes its missing elements, unless they are integrated out.
        self.has_missing_elements = np.isin(
            np.arange(graph.units.count), graph.factor_units[graph.variable_factors[is_conditioned]]
        )

    def _select_integrators(self) -> None:
        graph = self.graph
        is_owned = graph.owner_units != NO_UNIT
        variables = np.flatnonzero(is_owned | graph.is_discrete)
        if not len(variables):
            return
        is_discrete, is_owned = graph.is_discrete[variables], is_owned[variables]
        scopes = graph.dependencies.compute_term_reachability(graph.variable_nodes[variables])
        if scopes is None:
            self.has_conditioned_discrete[:], self.has_conditioned_continuous[:] = is_discrete.any(), is_owned.any()
            return
        row_units = graph.units.row_units
        unit_scopes = scopes[:, : len(row_units)] @ build_one_hot_matrix(row_units, graph.units.count)
        # A discrete parent of most units is a parameter. Its draws suffice, unless they have only one value.
        is_local = is_owned | (2 * np.diff(unit_scopes.indptr) <= graph.units.count)
        self.ranges, state_counts, is_constant = self._compute_ranges(variables)
        is_pending = graph.is_integrable[variables] & (is_local | is_constant)
        is_conditioned = is_local.copy()
        # Each round conditions on more variables in the blocks that remain, which splits them into smaller ones.
        for is_allowed in (is_pending, is_local, is_owned, is_local & is_discrete):
            selected = np.flatnonzero(is_pending & is_allowed)
            for integrator in self._build_integrators(variables[selected], scopes[selected], state_counts[selected]):
                # A factor belongs to one block at most, so the other variables in its scope stay conditioned.
                is_pending = is_pending & (np.diff(scopes[:, integrator.layout.factors].indptr) == 0)
                is_conditioned &= ~np.isin(variables, integrator.layout.variables)
                self.integrators.append(integrator)
        self.has_conditioned_discrete[unit_scopes[np.flatnonzero(is_conditioned & is_discrete)].indices] = True
        self.has_conditioned_continuous[graph.owner_units[variables[is_conditioned & ~is_discrete]]] = True

    def _compute_ranges(self, variables: np.ndarray) -> tuple[VariableRanges, np.ndarray, np.ndarray]:
        """Return the ranges, and for each of `variables` its number of states and whether its draws are constant."""
        graph, rng = self.graph, self.fit.create_rng("ranges")
        origins, scales = np.zeros(len(graph.lower)), np.ones(len(graph.lower))
        state_counts, is_constant = np.ones(len(variables)), np.zeros(len(variables), bool)
        draw_indices = self.fit.select_draw_indices(RANGE_DRAW_COUNT).ravel()
        for statement, indices, target in graph.locate_variables(variables):
            selected = variables[indices]
            lower, upper = graph.lower[selected], graph.upper[selected]
            chunks = list(recompute_variables(self.fit, [target], draw_indices=draw_indices))
            draws = np.concatenate([evaluate_broadcast(target, values, len(indices)) for values in chunks])
            if not statement.distribution.family.is_discrete:
                draws = np.ma.masked_invalid(IntervalTransform(lower, upper).to_unconstrained(draws))
                origins[selected] = draws.mean(axis=0).filled(0)
                scales[selected] = np.ma.masked_equal(draws.std(axis=0), 0).filled(1)
                continue
            first, last = draws.min(axis=0), draws.max(axis=0)
            is_constant[indices] = first == last
            is_small = upper - lower < MAX_FULL_SUPPORT_STATES
            if not is_small.all():
                for values in recompute_variables(self.fit, [statement.log_density], draw_indices=draw_indices):
                    prior_draws = draw_values(statement.distribution, statement.iterations.row_count, values, rng)
                    values.store_value(statement.target, prior_draws)
                    draws = evaluate_broadcast(target, values, len(indices))
                    first, last = np.fmin(first, np.fmin.reduce(draws)), np.fmax(last, np.fmax.reduce(draws))
            margin = np.where(is_small, np.inf, RANGE_MARGIN_FRACTION * (last - first) + RANGE_MARGIN_STATES)
            origins[selected] = np.ceil(np.maximum(first - margin, lower))
            state_counts[indices] = np.floor(np.minimum(last + margin, upper)) - origins[selected] + 1
        return VariableRanges(origins, scales), state_counts, is_constant

    def _build_integrators(
        self, variables: np.ndarray, scopes: sparse.csr_array, state_counts: np.ndarray
    ) -> list[BlockIntegrator]:
        integrators = []
        for layout in partition_variables(self.graph, variables, scopes, state_counts) if len(variables) else ():
            integrator = BlockIntegrator(self.graph, layout, self.ranges)
            is_accurate = self._calibrate_order(integrator)[layout.variable_blocks]
            if is_accurate.all():
                integrators.append(integrator)
            else:
                kept = np.flatnonzero(np.isin(variables, layout.variables[is_accurate]))
                integrators += self._build_integrators(variables[kept], scopes[kept], state_counts[kept])
        return integrators

    def _calibrate_order(self, integrator: BlockIntegrator) -> np.ndarray:
        """Set the quadrature order of `integrator`, and return a mask of the blocks for which it is accurate."""
        dimension = integrator.layout.continuous_count
        if not dimension:
            return np.ones(integrator.layout.block_count, bool)
        draw_indices = self.fit.select_draw_indices(CALIBRATION_DRAW_COUNT).ravel()
        previous_order, previous_results, errors = 0, np.full((), np.inf), np.full(1, np.inf)
        for order in (order for order in QUADRATURE_ORDERS if order**dimension <= MAX_QUADRATURE_POINTS):
            integrator.order = order
            chunks = recompute_variables(self.fit, integrator.inputs, None, draw_indices, integrator.table_size)
            results = np.concatenate(list(map(integrator.integrate, chunks)))
            errors = np.abs(results - previous_results).mean(axis=0)
            bias = abs((results - previous_results).mean()) * np.sqrt(len(errors))
            if max(errors.max(), bias) < QUADRATURE_TOLERANCE:
                integrator.order = previous_order
                break
            previous_order, previous_results = order, results
        return errors < MAX_QUADRATURE_ERROR
