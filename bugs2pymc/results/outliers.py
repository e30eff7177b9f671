"""Outlier diagnostics for each observation: Pearson residuals and cross-validated p-values."""

from __future__ import annotations

import numpy as np
import pandas as pd

from bugs2pymc.errors import make_error
from bugs2pymc.ir.expressions import DistributionCall
from bugs2pymc.ir.graph import Role
from bugs2pymc.ir.interpreter import ValueStore, evaluate_bounds, evaluate_expr
from bugs2pymc.results.observations import LikelihoodTerm, Observations
from bugs2pymc.results.pointwise import importance, refits
from bugs2pymc.results.pointwise.likelihood import PointwiseLikelihood
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import check_memory_limit, concatenate_chunks, evaluate_broadcast, recompute_variables
from bugs2pymc.results.variable_draws import VariableDraws

# Moments of truncated distributions. The values are heuristics that trade accuracy against run time.
QUADRATURE_POINT_COUNT = 32
MAX_SUMMED_STATES = 2000
NEGLIGIBLE_TAIL_MASS = 1e-12  # omitted from each tail of a discrete distribution
TOTAL_WEIGHT_TOLERANCE = 1e-4  # the mean is NaN unless the weights sum to 1 within this


def _has_known_value(term: LikelihoodTerm) -> bool:
    """Return whether `term` is uncensored, entirely observed, and from a proper distribution."""
    statement = term.statement
    return not term.censoring_interval and statement.role is Role.OBSERVED and statement.distribution.family.is_proper


def compute_residuals(fit: Posterior) -> list[VariableDraws]:
    """Return (y - mean) / sd for each observed element whose distribution has a mean and a finite variance."""
    graph = fit.model.graph
    statements = [term.statement for term in Observations(graph).terms if _has_known_value(term)]
    check_memory_limit(fit, element_count := sum(statement.target.flat_indices.size for statement in statements))
    chunks: list[list[np.ndarray]] = [[] for _ in statements]
    for values in recompute_variables(
        fit, [statement.log_density for statement in statements], output_size=element_count
    ):
        for statement, statement_chunks in zip(statements, chunks, strict=True):
            with np.errstate(all="ignore"):
                mean, variance = _compute_moments(statement.distribution, values)
                deviation = evaluate_broadcast(statement.target, values, statement.iterations.row_count) - mean
                residuals = np.where(
                    deviation == 0, 0, deviation / np.sqrt(np.where(np.isinf(variance), np.nan, variance))
                )
            statement_chunks.append(residuals.reshape(values.draw_count, -1))
    variables = []
    for name in dict.fromkeys(statement.target.name for statement in statements):
        statement_indices = [index for index, statement in enumerate(statements) if statement.target.name == name]
        flat_indices = np.concatenate([statements[index].target.flat_indices.ravel() for index in statement_indices])
        draws = np.concatenate([concatenate_chunks(fit, chunks[index]) for index in statement_indices], axis=-1)
        variables.append(
            VariableDraws(
                name, graph.arrays[name].shape, np.sort(flat_indices), draws[..., np.argsort(flat_indices)]
            ).drop_undefined()
        )
    if not any(len(variable.flat_indices) for variable in variables):
        raise make_error(
            "no-residuals", "no observation has a known value and a distribution with a mean and a variance"
        )
    return variables


def _compute_moments(distribution: DistributionCall, values: ValueStore) -> tuple[np.ndarray, np.ndarray]:
    family, args = distribution.family, [evaluate_expr(arg, values) for arg in distribution.args]
    if not distribution.is_bounded:
        return family.mean(*args), family.variance(*args)
    lower, upper = evaluate_bounds(distribution, values)
    mass = np.exp(family.compute_log_mass(lower, upper, *args))
    if family.is_discrete:
        min_state = np.ceil(np.maximum(lower, family.quantile(np.array(NEGLIGIBLE_TAIL_MASS), *args)))
        max_state = np.minimum(upper, family.quantile(np.array(1 - NEGLIGIBLE_TAIL_MASS), *args))
        state_count = int(np.nan_to_num(np.max(max_state - min_state)).clip(0, MAX_SUMMED_STATES)) + 1
        points = (min_state + offset for offset in range(state_count))
        quadrature_rule = ((x, np.where(x <= upper, np.exp(family.log_density(x, *args)) / mass, 0)) for x in points)
    else:
        lower_tail_mass = np.exp(family.compute_log_mass(np.array(-np.inf), lower, *args))
        legendre_rule = zip(*np.polynomial.legendre.leggauss(QUADRATURE_POINT_COUNT), strict=True)
        quadrature_rule = (
            (family.quantile(lower_tail_mass + mass * (u + 1) / 2, *args), np.array(weight / 2))
            for u, weight in legendre_rule
        )
    terms = (np.stack(np.broadcast_arrays(weight, weight * x, weight * x**2)) for x, weight in quadrature_rule)
    total_weight, mean, second_moment = sum(terms)  # type: ignore[misc]
    return np.where(np.abs(total_weight - 1) < TOTAL_WEIGHT_TOLERANCE, mean, np.nan), second_moment - mean**2


def _has_tail_probability(term: LikelihoodTerm) -> bool:
    return _has_known_value(term) and not term.statement.target.shape and term.statement.distribution.family.has_cdf


def _compute_upper_tail(term: LikelihoodTerm, values: ValueStore) -> np.ndarray:
    """Return P(Y > y) + P(Y = y) / 2 for each draw and row, or 0 if `term` has no tail probability."""
    if not _has_tail_probability(term):
        return np.zeros((values.draw_count, term.row_count))
    statement = term.statement
    family, args = statement.distribution.family, [evaluate_expr(arg, values) for arg in statement.distribution.args]
    observed_values, (lower, upper) = (
        evaluate_broadcast(statement.target, values, statement.iterations.row_count),
        evaluate_bounds(statement.distribution, values),
    )
    with np.errstate(all="ignore"):
        log_normalizer = family.compute_log_mass(lower, upper, *args) if statement.distribution.is_bounded else 0
        tail = np.exp(family.compute_log_mass(np.maximum(observed_values, lower), upper, *args) - log_normalizer)
        return tail - np.exp(evaluate_expr(statement.log_density, values)) / 2 if family.is_discrete else tail


def compute_mid_p(fit: Posterior, max_refits: int) -> pd.DataFrame:
    refits.check_refit_count(max_refits)
    likelihood = PointwiseLikelihood(fit)
    observed_values = np.full(likelihood.units.count, np.nan)
    for term, units in zip(likelihood.units.observations.terms, likelihood.units.term_units, strict=True):
        if _has_tail_probability(term):
            observed_values[units] = evaluate_expr(term.statement.target, ValueStore(fit.model.graph))[0]
    has_p_value = ~np.isnan(observed_values)
    if not has_p_value.any():
        raise make_error(
            "no-p-values", "p-values need observations that are single numbers with a distribution function"
        )
    draw_indices = likelihood.select_draws()
    result = importance.cross_validate(
        likelihood,
        likelihood.compute_matrix(draw_indices),
        likelihood.compute_matrix(draw_indices, _compute_upper_tail),
    )
    failed_units = result.failed_units[has_p_value[result.failed_units]]
    is_refitted = refits.refit_units(
        likelihood,
        failed_units[:max_refits],
        result.means,
        lambda unit, deadline: refits.refit_mean(likelihood, unit, _compute_upper_tail, deadline),
    )
    refits.report_unreliable_units("The p-value", likelihood, failed_units, is_refitted, max_refits)
    columns = {"observed": observed_values, "p": result.means, "pareto_k": result.pareto_k, "refitted": is_refitted}
    return pd.DataFrame(columns, index=pd.Index(likelihood.units.labels, name="observation"))[has_p_value]
