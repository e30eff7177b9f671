"""Effective sample sizes and R-hat for many nodes at once.

These are the estimators of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), which ArviZ computes one node at a
time. The stopping rule needs them after every batch of draws, for up to thousands of nodes.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np

MAX_CHUNK_ELEMENTS = 400_000  # heuristic: temporary memory per thread against per-call overhead
MIN_DRAW_COUNT = 4  # per chain: each half of a split chain needs two draws for a variance
CONSTANT_RELATIVE_TOLERANCE = 1e-13  # a range within a few hundred ulps is rounding error
MIN_SCORE_VARIANCE = 1e-20  # normal scores are of order 1, so a smaller variance is rounding error


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """Convergence diagnostics with one entry per node; NaN for a constant node."""

    bulk_ess: np.ndarray
    tail_ess: np.ndarray
    rhat: np.ndarray
    mcse: np.ndarray  # of the mean; 0 for a node that does not vary


def compute_diagnostics(draws: np.ndarray) -> Diagnostics:
    """Compute ESS, R-hat and MCSE from `draws` of shape (chain, draw, node)."""
    chain_count, draw_count, node_count = draws.shape
    if draw_count < MIN_DRAW_COUNT or not node_count:
        return Diagnostics(*np.full((4, node_count), np.nan))
    nodes_per_chunk = max(1, MAX_CHUNK_ELEMENTS // (chain_count * draw_count))
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        chunk_diagnostics = executor.map(
            _compute_chunk_diagnostics,
            (draws[:, :, start : start + nodes_per_chunk] for start in range(0, node_count, nodes_per_chunk)),
        )
        return Diagnostics(*np.concatenate(list(chunk_diagnostics), axis=1))


def _compute_chunk_diagnostics(draws: np.ndarray) -> np.ndarray:
    diagnostics = np.full((4, draws.shape[2]), np.nan)
    with np.errstate(all="ignore"):
        x = np.ascontiguousarray(draws.transpose(2, 0, 1), dtype=float)
        minimum, maximum = x.min(axis=(1, 2)), x.max(axis=(1, 2))
        tolerance = CONSTANT_RELATIVE_TOLERANCE * np.maximum(abs(minimum), abs(maximum))
        is_constant = (minimum == maximum) | (np.isfinite(maximum - minimum) & (maximum - minimum <= tolerance))
        diagnostics[3, is_constant] = 0
        is_varying = ~is_constant & ~np.isnan(minimum)
        if not is_varying.any():
            return diagnostics
        x = x[is_varying]
        half_length = x.shape[2] // 2
        split_chains = np.concatenate([x[:, :, :half_length], x[:, :, -half_length:]], axis=1)
        lower_quantile, upper_quantile = np.quantile(x.reshape(len(x), -1), [0.05, 0.95], axis=1)[:, :, None, None]
        scores = _compute_normal_scores(split_chains)
        folded_scores = _compute_normal_scores(
            abs(split_chains - np.median(split_chains.reshape(len(x), -1), axis=1)[:, None, None])
        )
        diagnostics[0, is_varying] = _compute_ess(scores)
        diagnostics[1, is_varying] = np.fmin(
            _compute_ess((split_chains <= lower_quantile).astype(float)),
            _compute_ess((split_chains <= upper_quantile).astype(float)),
        )
        diagnostics[2, is_varying] = np.fmax(_compute_rhat(scores), _compute_rhat(folded_scores))
        diagnostics[3, is_varying] = x.std(axis=(1, 2), ddof=1) / np.sqrt(_compute_ess(split_chains))
    return diagnostics


def _compute_normal_scores(x: np.ndarray) -> np.ndarray:
    """Replace each node's draws by the normal quantiles of their ranks. Ties get the mean rank."""
    pooled_draws = x.reshape(len(x), -1)
    size = pooled_draws.shape[1]
    order = np.argsort(pooled_draws, axis=1)
    sorted_draws = np.take_along_axis(pooled_draws, order, axis=1)
    is_new_value = np.ones((len(pooled_draws), size + 1), bool)
    is_new_value[:, 1:-1] = sorted_draws[:, 1:] != sorted_draws[:, :-1]
    ranks = np.arange(size)
    first_rank = np.maximum.accumulate(np.where(is_new_value[:, :-1], ranks, 0), axis=1)
    last_rank = np.minimum.accumulate(np.where(is_new_value[:, 1:], ranks, size)[:, ::-1], axis=1)[:, ::-1]
    scores = np.empty_like(pooled_draws)
    np.put_along_axis(scores, order, _tabulate_normal_scores(size)[first_rank + last_rank], axis=1)
    return scores.reshape(x.shape)


@lru_cache(maxsize=2)
def _tabulate_normal_scores(size: int) -> np.ndarray:
    """Return Blom's score of each rank 1, 1.5, ..., `size`. SciPy's `ndtri` takes longer to import than this to run."""
    probabilities = (np.arange(size) / 2 + 1 - 3 / 8) / (size + 1 / 4)
    lower_half = np.fromiter(map(NormalDist().inv_cdf, probabilities.tolist()), float)
    return np.concatenate([lower_half, -lower_half[-2::-1]])


def _compute_rhat(x: np.ndarray) -> np.ndarray:
    draw_count = x.shape[2]
    between_variance, within_variance = x.mean(axis=2).var(axis=1, ddof=1), x.var(axis=2, ddof=1).mean(axis=1)
    return np.where(
        between_variance + within_variance > MIN_SCORE_VARIANCE,
        np.sqrt(between_variance / within_variance + (draw_count - 1) / draw_count),
        np.nan,
    )


def _round_up_fft_length(length: int) -> int:
    """Return a length at most 25% above `length` with no prime factor above 5. `scipy.fft` is slow to import."""
    return min(factor << ((length - 1) // factor).bit_length() for factor in (1, 3, 5, 15))


def _compute_ess(x: np.ndarray) -> np.ndarray:
    """Estimate the ESS by Geyer's initial monotone sequence on the autocorrelations pooled over chains."""
    node_count, chain_count, draw_count = x.shape
    means = x.mean(axis=2)
    fft_length = _round_up_fft_length(2 * draw_count)
    spectrum = np.fft.rfft(x - means[:, :, None], fft_length)
    autocovariance = (
        np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), fft_length)[:, :draw_count] / draw_count
    )
    within_variance = autocovariance[:, :1] * draw_count / (draw_count - 1)
    total_variance = autocovariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    autocorrelation = 1 - (within_variance - autocovariance) / total_variance
    autocorrelation[:, 0] = 1
    pair_count = max(1, (draw_count - 1) // 2)
    even_lags = autocorrelation[:, : 2 * pair_count : 2]
    pair_sums = even_lags + autocorrelation[:, 1 : 2 * pair_count : 2]
    is_initial_positive = np.logical_and.accumulate(pair_sums > 0, axis=1)
    is_initial_positive[:, -1] = False
    monotone_sum = np.where(is_initial_positive, np.minimum.accumulate(pair_sums, axis=1), 0).sum(axis=1)
    next_even_lag = even_lags[np.arange(node_count), is_initial_positive.sum(axis=1)]
    autocorrelation_time = np.maximum(
        2 * monotone_sum - 1 + np.maximum(next_even_lag, 0), 1 / np.log10(chain_count * draw_count)
    )
    return np.where(total_variance[:, 0] > 0, chain_count * draw_count / autocorrelation_time, np.nan)
