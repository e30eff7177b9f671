"""Leave-one-out cross-validation and WAIC, and model comparison by these criteria or by DIC."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDData, ELPDDataLOO

from bugs2pymc.errors import format_name_list, make_error
from bugs2pymc.results.dic import PointwiseDic
from bugs2pymc.results.observations import Observations, check_same_data
from bugs2pymc.results.pointwise import importance, refits
from bugs2pymc.results.pointwise.likelihood import PointwiseLikelihood
from bugs2pymc.results.pointwise.units import assign_units
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import check_memory_limit
from bugs2pymc.results.trust import emit_trust_warnings

CRITERION_COLUMNS = {"loo": "LOOIC", "waic": "WAIC", "dic": "DIC"}
COMPARISON_PENALTIES = ("plummer", "plugin", "variance")  # in order of preference
MAX_WAIC_VARIANCE = 0.4  # ArviZ's limit on the variance of a pointwise log likelihood


@dataclass(kw_only=True, repr=False)
class Waic(ELPDData):
    _kind: ClassVar[str] = "waic"


@dataclass(kw_only=True, repr=False)
class Loo(ELPDDataLOO):
    """`refitted` marks the units whose elpd is from a refit, and `unreliable` those that needed one and have none."""

    refitted: xr.DataArray
    unreliable: xr.DataArray

    def __str__(self) -> str:
        refit_count = int(self.refitted.sum())
        return super().__str__() + f"\nRefitted without {refit_count} of them, which count as k = 0." * (
            refit_count > 0
        )


def _build_likelihood(fit: Posterior, group: str | None) -> PointwiseLikelihood:
    likelihood = PointwiseLikelihood(fit, group)
    emit_trust_warnings(*likelihood.units.observations.notes)
    return likelihood


def compute_labelled_log_likelihood(fit: Posterior, group: str | None = None) -> xr.DataArray:
    likelihood = _build_likelihood(fit, group)
    check_memory_limit(fit, likelihood.units.count)
    coords = {"chain": range(fit.shape[0]), "draw": range(fit.shape[1]), "observation": likelihood.units.labels}
    return xr.DataArray(likelihood.compute_matrix(), coords, name="log_likelihood")


def _collect_elpd_fields(
    labels: Any, elpd: np.ndarray, p: float, draw_count: int, max_pareto_k: float | None = None
) -> dict[str, Any]:
    return {
        "elpd": elpd.sum(),
        "se": math.sqrt(len(elpd) * elpd.var(ddof=1)) if len(elpd) > 1 else math.nan,
        "p": p,
        "n_samples": draw_count,
        "n_data_points": len(elpd),
        "scale": "log",
        "good_k": max_pareto_k,
        "elpd_i": xr.DataArray(elpd, coords={"observation": labels}),
    }


def compute_loo(fit: Posterior, group: str | None, max_refits: int) -> Loo:
    refits.check_refit_count(max_refits)
    likelihood = _build_likelihood(fit, group)
    log_likelihoods = likelihood.compute_matrix(draw_indices := likelihood.select_draws())
    result = importance.cross_validate(likelihood, log_likelihoods)
    is_refitted = refits.refit_units(
        likelihood,
        result.failed_units[:max_refits],
        result.elpd,
        lambda unit, deadline: refits.refit_elpd(likelihood, unit, log_likelihoods[..., unit], deadline),
    )
    is_unreliable = refits.report_unreliable_units("LOO", likelihood, result.failed_units, is_refitted, max_refits)
    fields = _collect_elpd_fields(
        likelihood.units.labels, result.elpd, (result.lppd - result.elpd).sum(), draw_indices.size, result.max_pareto_k
    )
    pareto_k, refitted, unreliable = (
        fields["elpd_i"].copy(data=column)
        for column in (np.where(is_refitted, 0, result.pareto_k), is_refitted, is_unreliable)  # k = 0 as in az.reloo
    )
    return Loo(
        **fields,
        warning=bool(is_unreliable.any()),
        pareto_k=pareto_k,
        refitted=refitted,
        unreliable=unreliable,
    )


def compute_waic(fit: Posterior, group: str | None = None) -> Waic:
    likelihood = _build_likelihood(fit, group)
    draw_indices, labels, plan = likelihood.select_draws(), likelihood.units.labels, likelihood.plan
    lppd, penalty = np.empty((2, len(labels)))
    for columns, batch in importance.iterate_columns(likelihood.compute_matrix(draw_indices)):
        with np.errstate(over="ignore"):  # an infinite variance is reported as unreliable
            lppd[columns], penalty[columns] = importance.compute_log_mean(batch), batch.var(axis=1, ddof=1)
    unreliable_masks = {
        f"the variance of the log likelihood is above {MAX_WAIC_VARIANCE}": penalty > MAX_WAIC_VARIANCE,
        "their own latent nodes cannot be integrated out": plan.has_conditioned_discrete
        | plan.has_conditioned_continuous
        | plan.has_missing_elements,
        "they bound a parameter": importance.find_bounding_units(likelihood),
    }
    messages = [
        f"WAIC is unreliable for {format_name_list(labels[mask])}: {cause}."
        for cause, mask in unreliable_masks.items()
        if mask.any()
    ]
    emit_trust_warnings(*messages)
    with np.errstate(over="ignore", invalid="ignore"):
        fields = _collect_elpd_fields(labels, lppd - penalty, penalty.sum(), draw_indices.size)
    return Waic(**fields, warning=bool(messages))


def tabulate_elpd(results: Mapping[str, ELPDData]) -> pd.DataFrame:
    """Return a row of totals for each of `results`, by the name of its criterion."""
    table = pd.DataFrame(
        {column: {name: result[column] for name, result in results.items()} for column in ("elpd", "se", "p")}
    )
    return table.assign(**{"-2 elpd": -2 * table["elpd"]}).rename_axis("criterion")


def _compute_dic_elpds(fits: Mapping[str, Posterior], group: str | None) -> tuple[dict[str, ELPDData], str]:
    """Return -DIC / 2 of each fit, with the first penalty that exists for all of them, and that penalty's name."""
    dics, results = {name: PointwiseDic(fit) for name, fit in fits.items()}, {}
    for penalty_name in COMPARISON_PENALTIES:
        penalties = {name: dic.compute_penalty(penalty_name) for name, dic in dics.items()}
        if not any(np.isnan(penalty).any() for penalty in penalties.values()):
            break
    else:
        raise make_error("too-few-draws", "no penalty of DIC can be estimated from these draws")
    for name, dic in dics.items():
        units = assign_units(dic.observations, group)
        elpd = np.bincount(units.row_units[dic.observations.sort_order], -(dic.deviance + penalties[name]) / 2)
        fields = _collect_elpd_fields(units.labels, elpd, penalties[name].sum(), prod(dic.fit.shape))
        results[name] = ELPDData(**fields, warning=False)
    return results, penalty_name


def _check_same_units(fits: Mapping[str, Posterior], group: str) -> None:
    all_units = [assign_units(Observations(fit.model.graph), group) for fit in fits.values()]
    reference, *others = (units.row_units[units.observations.sort_order] for units in all_units)
    for name, row_units in zip(list(fits)[1:], others, strict=True):
        if not np.array_equal(row_units, reference):
            message = f"group={group!r} groups the observations differently in {next(iter(fits))} and {name}"
            raise make_error("different-data", message)


def compare_fits(fits: Mapping[str, Posterior], criterion: str, group: str | None, max_refits: int) -> pd.DataFrame:
    if criterion not in CRITERION_COLUMNS:
        raise make_error(
            "bad-option", f"the criterion must be one of {', '.join(CRITERION_COLUMNS)}, not {criterion!r}"
        )
    if len(fits) < 2:
        raise make_error("bad-option", "a comparison needs at least two fits")
    check_same_data([fit.model.graph for fit in fits.values()], list(fits))
    if group is not None:
        _check_same_units(fits, group)
    text_columns = {}
    if criterion == "dic":
        results, text_columns["penalty"] = _compute_dic_elpds(fits, group)
    else:
        results = {
            name: compute_loo(fit, group, max_refits) if criterion == "loo" else compute_waic(fit, group)
            for name, fit in fits.items()
        }
    # The same observations may have other names in another model, and ArviZ aligns them by label.
    for result in results.values():
        result.elpd_i = result.elpd_i.drop_vars("observation")
    table = arviz_stats.compare(results, round_to="none")
    table = table[["elpd", "se", "p", "elpd_diff", "dse", "weight"]].astype(float).rename_axis("model")
    table.insert(0, "rank", np.arange(1, len(table) + 1))
    table.insert(1, CRITERION_COLUMNS[criterion], -2 * table["elpd"])
    return table.assign(**text_columns)
