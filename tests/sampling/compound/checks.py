"""Sampling and assertion helpers for tests of compound steps."""

import numpy as np

import bugs2pymc


def sample_model(model, data, **options):
    fit = bugs2pymc.sample(model, data, seed=1, **{"ess": 4000, "max_time": 300} | options)
    assert fit.trustworthy
    return fit


def assert_mean(draws, expected, absolute_tolerance=0):
    """Assert agreement within 4.5 batch-means standard errors, for each element of (chain, draw, ...) `draws`."""
    draws = draws[:, : draws.shape[1] // 20 * 20]
    batch_means = draws.reshape(80, -1, *draws.shape[2:]).mean(axis=1)
    tolerance = 4.5 * batch_means.std(axis=0, ddof=1) / np.sqrt(80) + absolute_tolerance
    assert (abs(batch_means.mean(axis=0) - expected) <= tolerance).all()
