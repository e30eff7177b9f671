"""Leave-one-out importance sampling, and the units for which it fails."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats

from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.analysis.support import get_bound_expressions
from bugs2pymc.diagnostics.estimators import compute_diagnostics
from bugs2pymc.errors import make_error
from bugs2pymc.ir.expressions import Call, Const, collect_accesses, walk_expressions
from bugs2pymc.results.observations import LikelihoodTerm
from bugs2pymc.results.pointwise.likelihood import PointwiseLikelihood
from bugs2pymc.results.recompute import evaluate_broadcast, recompute_variables
from bugs2pymc.results.variable_draws import MAX_BATCH_VALUES

MIN_LOO_DRAWS = 100  # the Pareto k limit, 1 - 1 / log10(draws), falls below 0.5 with fewer draws
MAX_PARETO_K = 0.7  # ArviZ's limit for reliable Pareto-smoothed importance sampling
MIN_SMOOTHED_LOG_RANGE = 0.25  # heuristic: weights within 13% of their midpoint have no tail that could matter
# Heuristic: below this multiple of the mean weight, a high k is noise, which would cause refits in any large data set.
MIN_HEAVY_TAIL_WEIGHT, MIN_HEAVY_TAIL_K = 1.5, 0.5
MIN_UNSMOOTHED_ESS_FRACTION = 0.1  # heuristic: where no Pareto tail can be fitted, this much relative ESS is reliable
# The posterior reaches a bound if the distances to it have an upper quantile this many times the lower one. The ratio
# is 10 for a density that is flat at the bound, and 3 for a normal 3 sd away.
SLACK_QUANTILES, MIN_SLACK_RATIO = (0.005, 0.05), 3
SLACK_DRAW_COUNT = 1000


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """Each unit's log `elpd` and `lppd`, mean statistic and Pareto k, and the `failed_units`, worst first."""

    elpd: np.ndarray
    lppd: np.ndarray
    means: np.ndarray
    pareto_k: np.ndarray
    max_pareto_k: float
    failed_units: np.ndarray


def iterate_columns(matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield batches of the units of `matrix` (chain, draw, unit): a slice, and its pooled draws (unit, draw)."""
    pooled_draws = matrix.reshape(-1, matrix.shape[-1])
    batch_width = max(1, MAX_BATCH_VALUES // len(pooled_draws))
    for start in range(0, pooled_draws.shape[1], batch_width):
        columns = slice(start, start + batch_width)
        yield columns, pooled_draws[:, columns].T


def compute_log_mean(log_values: np.ndarray) -> np.ndarray:
    maximum = log_values.max(axis=-1)
    return np.log(np.exp(log_values - maximum[..., None]).mean(axis=-1)) + maximum


def smooth_weights(log_likelihoods: np.ndarray, relative_efficiency: float) -> tuple[np.ndarray, np.ndarray]:
    """Return normalized log weights (unit, draw) and Pareto's k, which is 0 where the weights have no tail."""
    draw_count, minimum = log_likelihoods.shape[1], log_likelihoods.min(axis=1, keepdims=True)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        # Where ArviZ cannot fit a tail, it warns, returns k = NaN, and leaves the weights unsmoothed.
        warnings.filterwarnings("ignore", "Input contains infinite or NA values")
        log_weights = -log_likelihoods - compute_log_mean(-log_likelihoods)[:, None] - math.log(draw_count)
        pareto_k = np.zeros(len(log_weights))
        has_range = ~(log_likelihoods.max(axis=1) - minimum[:, 0] < MIN_SMOOTHED_LOG_RANGE)
        has_tail = has_range.copy()
        # If the largest weight is frequently tied, as with discrete parameters, there is no tail to smooth.
        has_tail[has_range] = (log_likelihoods[has_range] == minimum[has_range]).sum(axis=1) < math.sqrt(draw_count)
        if has_tail.any():
            log_weights[has_tail], pareto_k[has_tail] = array_stats.psislw(
                log_likelihoods[has_tail], r_eff=relative_efficiency
            )
        is_unfitted = np.isnan(pareto_k) | ~np.isfinite(minimum[:, 0])
        ess = 1 / np.exp(2 * log_weights[is_unfitted]).sum(axis=1)
    pareto_k[is_unfitted] = np.where(ess >= MIN_UNSMOOTHED_ESS_FRACTION * draw_count, 0, np.inf)
    is_heavy = pareto_k > MIN_HEAVY_TAIL_K
    is_uniform = log_weights[is_heavy].max(axis=1) < math.log(MIN_HEAVY_TAIL_WEIGHT / draw_count)
    pareto_k[is_heavy] = np.where(is_uniform, 0, pareto_k[is_heavy])
    return log_weights, pareto_k


def cross_validate(
    likelihood: PointwiseLikelihood, log_likelihoods: np.ndarray, statistics: np.ndarray | None = None
) -> CrossValidation:
    """Reweight the draws without each unit. `log_likelihoods` and `statistics` have the shape (chain, draw, unit)."""
    draw_count = log_likelihoods[..., 0].size
    if draw_count < MIN_LOO_DRAWS:
        raise make_error("too-few-draws", f"cross-validation needs at least {MIN_LOO_DRAWS} draws, not {draw_count}")
    joint_log_likelihood = log_likelihoods.sum(axis=-1, keepdims=True)
    ess = compute_diagnostics(joint_log_likelihood).bulk_ess[0] if np.ptp(joint_log_likelihood) > 0 else draw_count
    elpd, lppd, means, pareto_k = np.zeros((4, likelihood.units.count))
    for columns, batch in iterate_columns(log_likelihoods):
        log_weights, pareto_k[columns] = smooth_weights(batch, min(1, ess / draw_count))
        elpd[columns] = compute_log_mean(batch + log_weights) + math.log(draw_count)
        lppd[columns] = compute_log_mean(batch)
        if statistics is not None:
            means[columns] = (np.exp(log_weights) * statistics.reshape(draw_count, -1)[:, columns].T).sum(axis=1)
    max_pareto_k = min(MAX_PARETO_K, 1 - 1 / math.log10(draw_count))
    # No draw lies where a unit's likelihood is zero, so no weights can restore that region.
    pareto_k[find_bounding_units(likelihood)] = np.inf
    for term, units in zip(likelihood.units.observations.terms, likelihood.units.term_units, strict=True):
        if _is_discontinuous(likelihood, term):
            pareto_k[units[log_likelihoods.min(axis=(0, 1))[units] == 0]] = np.inf  # an indicator that is always 1
    failed_units = np.flatnonzero(
        (pareto_k > max_pareto_k) | likelihood.plan.has_conditioned_discrete | likelihood.plan.has_missing_elements
    )
    failed_units = failed_units[np.argsort(-pareto_k[failed_units], kind="stable")]
    return CrossValidation(elpd, lppd, means, pareto_k, max_pareto_k, failed_units)


def find_bounding_units(likelihood: PointwiseLikelihood) -> np.ndarray:
    is_bounding = np.zeros(likelihood.units.count, bool)
    for term, units in zip(likelihood.units.observations.terms, likelihood.units.term_units, strict=True):
        is_bounding[units[_find_bounding_rows(likelihood, term)]] = True
    return is_bounding


def _find_bounding_rows(likelihood: PointwiseLikelihood, term: LikelihoodTerm) -> np.ndarray:
    """Return a mask of the rows whose value is a boundary of the posterior of a random bound, as in dunif(0, top)."""
    fit, statement = likelihood.fit, term.statement
    is_bounding = np.zeros(term.row_count, bool)
    for bound in () if term.censoring_interval else get_bound_expressions(statement.distribution):
        is_conditioned = np.full(term.row_count, not isinstance(bound, Const))
        for access in collect_accesses(bound):
            for masks in (integrator.dependent_masks for integrator in likelihood.plan.integrators):
                if access.name in masks:
                    is_conditioned &= ~masks[access.name][access.get_candidate_indices()].any(axis=1)
        if is_conditioned.any():
            draw_indices = fit.select_draw_indices(min(SLACK_DRAW_COUNT, likelihood.select_draws().size)).ravel()
            chunks = []
            for values in recompute_variables(fit, [bound, statement.target], None, draw_indices, term.row_count):
                bounds, observed_values = (
                    evaluate_broadcast(expr, values, term.row_count).reshape(values.draw_count, term.row_count, -1)
                    for expr in (bound, statement.target)
                )
                chunks.append(np.abs(bounds - observed_values).min(axis=-1))
            slack = np.concatenate(chunks)
            lower_quantile, upper_quantile = np.quantile(slack, SLACK_QUANTILES, axis=0, method="lower")
            is_bounding |= (
                is_conditioned & np.isfinite(upper_quantile) & (upper_quantile >= MIN_SLACK_RATIO * lower_quantile)
            )
    return is_bounding


def _is_discontinuous(likelihood: PointwiseLikelihood, term: LikelihoodTerm) -> bool:
    """Return whether `term` applies a function such as step() to a random value, and no variable is integrated."""
    if likelihood.plan.integrators:
        return False
    row_masks = find_ancestors(likelihood.fit.model.graph, [term.log_likelihood], is_deterministic).row_masks
    ancestors = [statement for statement, mask in row_masks.items() if is_deterministic(statement) and mask.any()]
    exprs = walk_expressions(term.log_likelihood, *(expr for statement in ancestors for expr in statement.inputs))
    return any(isinstance(expr, Call) and expr.function.is_discontinuous for expr in exprs)
