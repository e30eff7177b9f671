"""The log likelihood of each unit for each draw, integrated over the unit's latent variables where possible."""

from collections.abc import Iterator

import numpy as np

from bugs2pymc import limits
from bugs2pymc.analysis.dependencies import build_one_hot_matrix
from bugs2pymc.ir.expressions import Expr
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.results.observations import LikelihoodTerm, Observations
from bugs2pymc.results.pointwise.factors import FactorGraph
from bugs2pymc.results.pointwise.integration import BlockIntegrator, Statistic, sum_columns
from bugs2pymc.results.pointwise.selection import IntegrationPlan
from bugs2pymc.results.pointwise.units import assign_units
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import concatenate_chunks, evaluate_broadcast, recompute_variables

# Heuristic: draws are thinned to about five seconds of density evaluations, but not below an effective sample at which
# the Monte Carlo error of the elpd is small beside its standard error.
MAX_EVALUATION_COUNT = 50_000_000
MIN_THINNED_DRAW_COUNT = 200
MAX_MATRIX_MEMORY_FRACTION = 0.25  # of the limit for draws: a criterion holds a few matrices (draw, unit) at a time


class PointwiseLikelihood:
    """The likelihood of the units that `group` defines."""

    def __init__(self, fit: Posterior, group: str | None = None) -> None:
        self.fit = fit
        self.units = assign_units(Observations(fit.model.graph), group)
        graph = FactorGraph(self.units)
        self.plan = IntegrationPlan(fit, graph)
        is_plain = np.ones(graph.offsets[-1], bool)
        for integrator in self.plan.integrators:
            is_plain[integrator.layout.factors] = False
        self._plain_rows = np.flatnonzero(is_plain[: len(self.units.row_units)])
        self.evaluation_count = len(self._plain_rows) + sum(item.evaluation_count for item in self.plan.integrators)

    def select_draws(self) -> np.ndarray:
        """Return indices (chain, draw) of evenly spaced draws, as many as time and memory allow."""
        memory_limit = int(MAX_MATRIX_MEMORY_FRACTION * limits.MAX_DRAW_BYTES) // (8 * self.units.count)
        time_limit = max(MIN_THINNED_DRAW_COUNT, MAX_EVALUATION_COUNT // self.evaluation_count)
        return self.fit.select_draw_indices(min(memory_limit, time_limit))

    def compute_matrix(self, draw_indices: np.ndarray | None = None, statistic: Statistic | None = None) -> np.ndarray:
        """Return the log likelihood (chain, draw, unit), or the mean of `statistic` given all but the unit's data."""
        if draw_indices is None:
            draw_indices = self.fit.select_draw_indices()
        matrix, start = np.empty((draw_indices.size, self.units.count)), 0
        for chunk in self._iterate_chunks(
            self.fit, draw_indices.ravel(), self._plain_rows, self.plan.integrators, statistic
        ):
            matrix[start : (start := start + len(chunk))] = chunk
        return matrix.reshape(*draw_indices.shape, -1)

    def compute_column(self, refit: Posterior, unit: int, statistic: Statistic | None = None) -> np.ndarray:
        """Return `compute_matrix` for one `unit` and the draws of `refit`, with shape (chain, draw)."""
        plain_rows = self._plain_rows[self.units.row_units[self._plain_rows] == unit]
        integrators = [item.select_unit(unit) for item in self.plan.integrators if unit in item.part_units]
        chunks = self._iterate_chunks(refit, None, plain_rows, integrators, statistic)
        return concatenate_chunks(refit, [chunk[:, unit].copy() for chunk in chunks])

    def _iterate_chunks(
        self,
        fit: Posterior,
        draw_indices: np.ndarray | None,
        plain_rows: np.ndarray,
        integrators: list[BlockIntegrator],
        statistic: Statistic | None,
    ) -> Iterator[np.ndarray]:
        """Yield chunks (draw, unit) of the sum of the `integrators` and the `plain_rows`, which need no integration."""
        units, rng = self.units, fit.create_rng("expectation")
        located_rows = self.plan.graph.locate_factors(plain_rows)
        plain_terms = [units.observations.terms[index].select_rows(rows) for index, _, rows in located_rows]
        column_units = np.concatenate([units.row_units[plain_rows], *(item.part_units for item in integrators)])
        unit_incidence = build_one_hot_matrix(column_units, units.count)
        exprs: list[Expr] = [term.log_likelihood for term in plain_terms]
        exprs += [expr for integrator in integrators for expr in integrator.inputs]
        output_size = len(units.row_units) + max((item.table_size for item in integrators), default=0)
        for values in recompute_variables(fit, exprs, None, draw_indices, output_size):
            columns = [(statistic or _evaluate_log_likelihood)(term, values) for term in plain_terms]
            columns += [
                integrator.compute_expectation(values, statistic, rng) if statistic else integrator.integrate(values)
                for integrator in integrators
            ]
            yield sum_columns(np.hstack(columns), unit_incidence)


def _evaluate_log_likelihood(term: LikelihoodTerm, values: ValueStore) -> np.ndarray:
    return evaluate_broadcast(term.log_likelihood, values, term.row_count)
