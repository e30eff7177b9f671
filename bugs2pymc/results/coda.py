"""The diagnostics of R's coda package that ArviZ lacks, and the CODA file format. Draws are (chain, draw, element)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import linalg, special

from bugs2pymc.errors import make_error
from bugs2pymc.files import PathLike
from bugs2pymc.results.coda_files import JAGS_LAYOUT, Series
from bugs2pymc.results.scaling import normalize_elements
from bugs2pymc.results.summary import tabulate_elements
from bugs2pymc.results.variable_draws import VariableDraws, concatenate_draws

MIN_DRAWS_PER_CHAIN = 20  # heuristic: Geweke's default first segment (10%) then has 3 draws
MAX_MULTIVARIATE_ELEMENTS = 1000  # heuristic bound on the cubic cost of the eigenvalue problem
SINGULAR_EIGENVALUE_THRESHOLD = 1e-10  # for standardized draws; heuristic that allows for rounding error


@dataclass(frozen=True, eq=False)
class GelmanRubin:
    """The potential scale reduction factors with their upper limits, and the multivariate factor.

    `multivariate` is NaN if the elements are collinear or there is only one.
    """

    table: pd.DataFrame
    multivariate: float

    def __repr__(self) -> str:
        return f"{self.table.round(3)}\n\nmultivariate: {self.multivariate:.3f}"


def estimate_spectrum_at_zero(series: np.ndarray) -> np.ndarray:
    """Estimate the spectral density at 0 from the Yule-Walker autoregression with minimum AIC. Time is axis 0."""
    draw_count = len(series)
    deviations = series - series.mean(axis=0)
    max_order = min(draw_count - 1, int(10 * math.log10(draw_count)))
    covariance = np.array([(deviations[lag:] * deviations[: draw_count - lag]).mean(axis=0) * (1 - lag / draw_count)
                           for lag in range(max_order + 1)])  # fmt: skip
    coefficients, variance = np.zeros_like(covariance[:0]), covariance[0]
    min_aic, spectrum = np.full_like(variance, np.inf), np.zeros_like(variance)
    with np.errstate(all="ignore"):
        for order in range(max_order + 1):
            if order:  # a step of the Levinson-Durbin recursion
                reflection = (
                    covariance[order] - (coefficients * covariance[order - 1 : 0 : -1]).sum(axis=0)
                ) / variance
                coefficients = np.concatenate([coefficients - reflection * coefficients[::-1], reflection[None]])
                variance = variance * (1 - reflection**2)
            aic = draw_count * np.log(variance) + 2 * order
            estimate = variance * draw_count / np.float64(draw_count - order - 1) / (1 - coefficients.sum(axis=0)) ** 2
            spectrum, min_aic = np.where(aic < min_aic, estimate, spectrum), np.fmin(aic, min_aic)
    return spectrum


def compute_standard_errors(draws: np.ndarray) -> dict[str, np.ndarray]:
    """Return the standard errors of coda's `summary`, and its `effectiveSize`."""
    chain_count, draw_count = draws.shape[:2]
    draws, scales = normalize_elements(draws)
    spectrum = estimate_spectrum_at_zero(draws.swapaxes(0, 1))
    effective_sizes = np.where(spectrum > 0, draw_count * draws.var(axis=1, ddof=1) / spectrum, 0)
    return {
        "naive_se": scales * draws.std(axis=(0, 1), ddof=1) / math.sqrt(chain_count * draw_count),
        "time_series_se": scales * np.sqrt(spectrum.mean(axis=0) / (chain_count * draw_count)),
        "effective_size": effective_sizes.sum(axis=0),
    }


def compute_geweke_scores(draws: np.ndarray, first_fraction: float = 0.1, last_fraction: float = 0.5) -> np.ndarray:
    """Return each chain's z-score for the difference between the means of its first and last segments."""
    draw_count = draws.shape[1]
    series = normalize_elements(draws)[0].swapaxes(0, 1)
    first_segment, last_segment = (
        series[: math.ceil(1 + first_fraction * (draw_count - 1))],
        series[math.floor(draw_count - last_fraction * (draw_count - 1)) - 1 :],
    )
    variance = estimate_spectrum_at_zero(first_segment) / len(first_segment) + estimate_spectrum_at_zero(
        last_segment
    ) / len(last_segment)
    return (first_segment.mean(axis=0) - last_segment.mean(axis=0)) / np.sqrt(variance)


def compute_scale_reduction(draws: np.ndarray) -> dict[str, np.ndarray]:
    """Return the Gelman-Rubin factor, with the Brooks-Gelman degrees-of-freedom correction, and its 97.5% limit."""
    m, n = draws.shape[:2]
    draws, _ = normalize_elements(draws)
    variances, means = draws.var(axis=1, ddof=1), draws.mean(axis=1)
    squared_deviations = (means - means.mean(axis=0)) ** 2
    within, between = variances.mean(axis=0), n * squared_deviations.sum(axis=0) / (m - 1)
    inflation = 1 + 1 / m
    within_variance = variances.var(axis=0, ddof=1) / m
    covariance = n / m * ((variances - within) * squared_deviations).sum(axis=0) / (m - 1)
    pooled = ((n - 1) * within + inflation * between) / n
    pooled_variance = (
        (n - 1) ** 2 * within_variance + inflation**2 * 2 * between**2 / (m - 1) + 2 * (n - 1) * inflation * covariance
    ) / n**2
    correction = 1 + 2 / (2 * pooled**2 / pooled_variance + 1)
    f_quantile = special.fdtri(m - 1, 2 * within**2 / within_variance, 0.975)
    variance_ratio = inflation * between / (n * within)
    return {
        "psrf": np.sqrt(correction * ((n - 1) / n + variance_ratio)),
        "upper_limit": np.sqrt(correction * ((n - 1) / n + f_quantile * variance_ratio)),
    }


def compute_multivariate_scale_reduction(draws: np.ndarray) -> float:
    m, n, element_count = draws.shape
    if element_count < 2:
        return math.nan
    draws, _ = normalize_elements(draws)
    draws = draws / draws.std(axis=(0, 1))
    means = draws.mean(axis=1)
    deviations = (draws - means[:, None]).reshape(-1, element_count)
    within = deviations.T @ deviations / (m * (n - 1))
    if linalg.eigvalsh(within)[0] < SINGULAR_EIGENVALUE_THRESHOLD:
        return math.nan
    max_eigenvalue = linalg.eigvalsh(np.cov(means.T), within)[-1]
    # coda divides by the number of variables here, where the paper has the number of chains.
    return math.sqrt((n - 1) / n + (1 + 1 / element_count) * max_eigenvalue)


def select_diagnosable_elements(
    variables: Sequence[VariableDraws], description: str, min_chains: int = 1
) -> list[VariableDraws]:
    """Return the finite, non-constant elements. Raise an error if there are none, or too few chains or draws."""
    varying_variables = [
        variable for variable in map(VariableDraws.select_varying, variables) if len(variable.flat_indices)
    ]
    if not varying_variables:
        raise make_error("nothing-varies", f"{description} needs a node whose draws are finite and vary")
    if varying_variables[0].values.shape[0] < min_chains:
        raise make_error("too-few-chains", f"{description} needs at least {min_chains} chains")
    if varying_variables[0].values.shape[1] < MIN_DRAWS_PER_CHAIN:
        raise make_error("too-few-draws", f"{description} needs at least {MIN_DRAWS_PER_CHAIN} draws per chain")
    return varying_variables


def compute_gelman_rubin(variables: Sequence[VariableDraws], second_half: bool) -> GelmanRubin:
    variables = select_diagnosable_elements(variables, "the Gelman-Rubin diagnostic", min_chains=2)
    start = (variables[0].values.shape[1] + 1) // 2 if second_half else 0
    table = tabulate_elements(variables, lambda draws: compute_scale_reduction(draws[:, start:])).to_frame()
    if len(table) > MAX_MULTIVARIATE_ELEMENTS or not np.isfinite(table["psrf"]).all():
        return GelmanRubin(table, math.nan)
    return GelmanRubin(table, compute_multivariate_scale_reduction(concatenate_draws(variables)[:, start:]))


def tabulate_geweke_scores(
    variables: Sequence[VariableDraws], first_fraction: float, last_fraction: float
) -> pd.DataFrame:
    if not (first_fraction > 0 and last_fraction > 0 and first_fraction + last_fraction <= 1):
        raise make_error("bad-option", "first and last must be positive fractions of the chain that do not overlap")

    def compute_columns(draws: np.ndarray) -> dict[str, np.ndarray]:
        return {
            f"chain {chain_number}": scores
            for chain_number, scores in enumerate(compute_geweke_scores(draws, first_fraction, last_fraction), 1)
        }

    return tabulate_elements(select_diagnosable_elements(variables, "Geweke's diagnostic"), compute_columns).to_frame()


def tabulate_standard_errors(variables: Sequence[VariableDraws]) -> pd.DataFrame:
    return tabulate_elements(
        select_diagnosable_elements(variables, "the time-series standard error"), compute_standard_errors
    ).to_frame()


def write_coda_files(stem: PathLike, variables: Sequence[VariableDraws], thin: int) -> list[Path]:
    """Write `STEMindex.txt` and one `STEMchainN.txt` per chain, as JAGS does."""
    series = [Series(variable, 1 + thin * np.arange(variable.values.shape[1])) for variable in variables]
    return JAGS_LAYOUT.write_files(stem, series)
