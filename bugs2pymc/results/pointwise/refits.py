"""Exact cross-validation of single units, by sampling the posterior without them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from numbers import Integral

import numpy as np

from bugs2pymc import sampling
from bugs2pymc.errors import BugsError, format_name_list, make_error
from bugs2pymc.ir.editing import filter_rows
from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.results import bridge
from bugs2pymc.results.pointwise.factors import find_observation_rows
from bugs2pymc.results.pointwise.integration import Statistic
from bugs2pymc.results.pointwise.likelihood import PointwiseLikelihood
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.trust import emit_trust_warnings
from bugs2pymc.sampling.run import Settings
from bugs2pymc.semantics.roles import mark_generated
from bugs2pymc.transforms.simplification.dead_code import build_live_graph

STATISTIC_REFIT_ESS = 4000  # four times the default, because an extreme tail probability varies much across draws
# Heuristic, in log units: a refit is extended until the first error, and is reliable up to the second.
TARGET_ELPD_ERROR, MAX_ELPD_ERROR = 0.1, 0.3
# Heuristic limits on extending a refit: a few seconds of sampling and of evaluation.
ESS_GROWTH_FACTOR = 4
MAX_REFIT_ESS = 100_000
MAX_REFIT_EVALUATION_COUNT = 10_000_000


def _remove_unit(likelihood: PointwiseLikelihood, unit: int) -> Graph:
    """Return the graph without the observations of `unit`. Latent nodes that only they informed become generated."""
    graph, units = likelihood.fit.model.graph, likelihood.units
    held_out_statements = [
        statement
        for term, term_units in zip(units.observations.terms, units.term_units, strict=True)
        for statement in filter_rows(term.statement, term_units == unit)
    ]
    replacements: dict[Statement, list[Statement]] = {
        statement: [*filter_rows(statement, ~row_mask)]
        for statement, row_mask in find_observation_rows(graph, held_out_statements).items()
    }
    return mark_generated(graph.replace_statements(replacements))


def _iterate_refits(likelihood: PointwiseLikelihood, unit: int, ess: float, deadline: float) -> Iterator[Posterior]:
    """Yield ever longer runs without `unit`, while they converge and until the `deadline` (of `time.monotonic`)."""
    fit, graph = likelihood.fit, _remove_unit(likelihood, unit)
    model, live_graph = replace(fit.model, graph=graph), build_live_graph(graph)
    max_ess = min(MAX_REFIT_ESS, MAX_REFIT_EVALUATION_COUNT / likelihood.evaluation_count)
    settings = replace(
        fit.settings, monitor=(), draws=None, burn_in=None, thin=1, method="auto", ess=max(ess, fit.settings.ess)
    )
    with closing(sampling.Sampler(replace(model, graph=live_graph), settings)) as sampler:
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            sampler.settings = replace(settings, max_time=remaining_seconds)
            run = sampler.extend_run()
            if run.problems:
                return
            yield Posterior(model, settings, run)
            settings = replace(settings, ess=ESS_GROWTH_FACTOR * settings.ess)
            if settings.ess > max_ess:
                return


def refit_elpd(likelihood: PointwiseLikelihood, unit: int, log_likelihoods: np.ndarray, deadline: float) -> float:
    """Return the elpd of `unit`, or NaN if it is unreliable. `log_likelihoods` (chain, draw) are from the full fit.

    The elpd is the log ratio of the two posteriors' normalizing constants, so bridge sampling can use both samples.
    """
    elpd, error = math.nan, math.inf
    for refit in _iterate_refits(likelihood, unit, Settings.ess, deadline):
        elpd, error = bridge.estimate_log_ratio(log_likelihoods, likelihood.compute_column(refit, unit))
        if error < TARGET_ELPD_ERROR:
            break
    return elpd if error < MAX_ELPD_ERROR else math.nan


def refit_mean(likelihood: PointwiseLikelihood, unit: int, statistic: Statistic, deadline: float) -> float:
    """Return the mean of `statistic` for `unit` given all other units, or NaN if the refit does not converge."""
    for refit in _iterate_refits(likelihood, unit, STATISTIC_REFIT_ESS, deadline):
        return float(likelihood.compute_column(refit, unit, statistic).mean())
    return math.nan


def check_refit_count(max_refits: int) -> None:
    if not (isinstance(max_refits, Integral) and max_refits >= 0):
        raise make_error("bad-option", f"refits must be an integer of at least 0, not {max_refits!r}")


def refit_units(
    likelihood: PointwiseLikelihood, units: np.ndarray, estimates: np.ndarray, refit: Callable[[int, float], float]
) -> np.ndarray:
    """Replace the `estimates` of `units` by `refit(unit, deadline)`, and return a mask of those that were replaced."""
    deadline, is_refitted = time.monotonic() + likelihood.fit.settings.max_time, np.zeros(len(estimates), bool)
    for unit in units[~likelihood.plan.has_missing_elements[units]]:
        try:
            estimate = refit(unit, deadline)
        except BugsError:  # for example, the posterior is improper without the unit
            continue
        if not math.isnan(estimate):
            estimates[unit], is_refitted[unit] = estimate, True
    return is_refitted


def report_unreliable_units(
    subject: str, likelihood: PointwiseLikelihood, failed_units: np.ndarray, is_refitted: np.ndarray, max_refits: int
) -> np.ndarray:
    """Warn of the `failed_units` that have no refit, and return their mask."""
    attempted_units = failed_units[:max_refits]
    units_by_outcome = {
        ", and the refit was inaccurate or exceeded max_time": attempted_units[~is_refitted[attempted_units]],
        f" for {len(failed_units)} in all, and refits={max_refits}": failed_units[max_refits:],
    }
    for outcome, units in units_by_outcome.items():
        if len(units):
            names = format_name_list(likelihood.units.labels[units])
            emit_trust_warnings(f"{subject} is unreliable for {names}: importance sampling failed{outcome}.")
    return np.isin(np.arange(len(is_refitted)), failed_units) & ~is_refitted
