"""The stage after `cut()` is drawn from its conditional distribution, however far that moves between draws."""

import numpy as np
import pytest
from scipy import stats

from tests.sampling.compound.checks import assert_mean, sample_model

CUT_NORMAL = "a ~ dnorm(0, 1.0E-6)  x ~ dnorm(a, 1)"


def assert_distribution(draws, distribution):
    """Assert that nearly independent `draws` follow `distribution`, with no outlier from a lagging stage."""
    assert stats.kstest(draws.ravel(), distribution.cdf).pvalue > 1e-3
    assert distribution.ppf(1e-7) < draws.min() <= draws.max() < distribution.isf(1e-7)


@pytest.mark.parametrize(
    ("first_stage", "offset"),
    [
        (CUT_NORMAL, "30 * cut(a)"),
        (CUT_NORMAL, "pow(cut(a), 2)"),
        (CUT_NORMAL, "8 * step(cut(a))"),
        ("a ~ dbin(0.5, 3)  x ~ dnorm(a, 0.1)", "9 * cut(a)"),
    ],
    ids=["linear", "curved", "discontinuous", "integer"],
)
def test_narrow_stage_follows_the_cut_value(first_stage, offset):
    model = f"model {{ {first_stage}  b ~ dflat()  log(m) <- b + {offset}  count ~ dpois(m) }}"
    fit = sample_model(model, {"x": 0, "count": 2000}, monitor="m", ess=1000)
    assert_distribution(fit.draws("m"), stats.gamma(2000))


def test_stage_with_unknown_scale_follows_the_cut_value():
    model = f"""model {{ {CUT_NORMAL}  b ~ dflat()  log.sd ~ dflat()  m <- b + cut(a)
        for (i in 1:10) {{ y[i] ~ dnorm(m, exp(-2 * log.sd)) }} }}"""
    y = 1e-4 * np.random.default_rng(0).normal(size=10)
    fit = sample_model(model, {"x": 0, "y": y}, monitor="m", ess=1000)
    assert_distribution(fit.draws("m"), stats.t(9, y.mean(), stats.sem(y)))


def test_counts_follow_cut_bounds_that_exclude_their_current_values():
    model = """model { for (i in 1:3) {
        n[i] ~ dpois(40)  x[i] ~ dnorm(n[i], 0.01)  k[i] ~ dbin(0.9, cut(n[i]))  y[i] ~ dnorm(k[i], 1.0E-8)
    } }"""
    fit = sample_model(model, {"x": [40] * 3, "y": [0] * 3}, monitor="n, k", method="gibbs", ess=1000)
    n, k = fit.draws("n"), fit.draws("k")
    assert_mean(k - 0.9 * n, 0)
    assert_mean((k - 0.9 * n) ** 2 / (0.09 * n), 1)
