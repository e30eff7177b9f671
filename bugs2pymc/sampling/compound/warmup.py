"""The schedule of warm-up, and the estimate of a stage's autocorrelation time."""

import numpy as np

FIRST_WINDOW_LENGTH = 20  # iterations; heuristic: an early first update against a noisy one


def compute_window_lengths(tune: int) -> list[int]:
    """Split `tune` iterations into growing adaptation windows. The last tunes step sizes for the final metric."""
    final_length = -(-tune // 6)
    lengths: list[int] = []
    remaining_count, length = tune - final_length, FIRST_WINDOW_LENGTH
    while remaining_count > 0:
        lengths.append(remaining_count if remaining_count < 2.5 * length else length)
        remaining_count -= lengths[-1]
        length += length // 2 if len(lengths) > 2 else 0
    return [*lengths, final_length]


def estimate_autocorrelation_time(draws: np.ndarray) -> int:
    """Return the maximum over coordinates of the first lag at which the autocorrelation is below 1/e."""
    draws = draws[:, np.ptp(draws, axis=0) > 0]
    spectrum = np.abs(np.fft.rfft(draws - draws.mean(axis=0), 2 * len(draws), axis=0)) ** 2
    autocovariance = np.fft.irfft(spectrum, axis=0)[: len(draws)]
    return int((autocovariance < autocovariance[0] / np.e).argmax(axis=0).max(initial=1))
