"""Joint moves of an interval and its nodes keep the posterior, which importance sampling from the prior gives."""

import numpy as np
from scipy import stats

from bugs2pymc.sampling.plan import build_plan
from bugs2pymc.sampling.steps.interval_moves import IntervalMoves
from bugs2pymc.semantics import load_model
from tests.sampling.compound.checks import assert_mean, sample_model

MODEL = """model {
    start ~ dnorm(0, 1)
    end ~ dnorm(0, 1) T(start, )
    for (i in 1:6) {
        date[i] ~ dunif(start, end)
        y[i] ~ dnorm(round(4 * date[i]) / 4, 1)
    }
    log.length <- log(end - start)
}"""
DATA = {"y": [0.9, 1.2, 0.4, 1.0, 0.7, 1.1]}


def test_posterior_of_a_narrow_interval_matches_importance_sampling():
    rng = np.random.default_rng(0)
    start = rng.standard_normal(400_000)
    end = stats.norm.isf(rng.random(len(start)) * stats.norm.sf(start))
    dates = start + (end - start) * rng.random((6, len(start)))
    weights = np.exp(-0.5 * ((np.round(4 * dates).T / 4 - DATA["y"]) ** 2).sum(axis=1))
    steps = build_plan(load_model(MODEL, DATA, dialect="jags").graph).steps
    assert any(isinstance(step.method, IntervalMoves) for step in steps.steps)
    fit = sample_model(MODEL, DATA, dialect="jags", monitor=["start", "log.length"], ess=2000)
    assert_mean(fit.draws("start"), np.average(start, weights=weights))
    assert_mean(fit.draws("log.length"), np.average(np.log(end - start), weights=weights))
