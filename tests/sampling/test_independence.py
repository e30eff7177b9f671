"""Independence Metropolis steps against closed forms, and the cases in which NUTS samples instead."""

import numpy as np
import pytest
from scipy import special, stats

import bugs2pymc
from bugs2pymc.initialization.importance_fitting import fit_importance_mixture
from bugs2pymc.initialization.mixture import Mixture
from bugs2pymc.initialization.mode_search import find_mode
from bugs2pymc.sampling import independence
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.plan import build_plan
from bugs2pymc.sampling.restart_policy import INDEPENDENCE_DESCRIPTION
from bugs2pymc.semantics import load_model
from tests.sampling.compound.checks import assert_mean, sample_model

# The data are uninformative about the skewed a, and about b, whose mean is a curve in a.
CURVED_MODEL = """model {
    a ~ dgamma(2, 1); b ~ dnorm(log(a) + a / 4, 1); p ~ dunif(0, 1)
    y ~ dbin(p * (1 + 1e-12 * ilogit(b)), 20)
}"""
CURVED_DATA = {"y": 0}


@pytest.fixture(autouse=True)
def use_for_cheap_densities(monkeypatch):
    monkeypatch.setattr(independence, "MIN_GRADIENT_COST", 0)


def assert_curved_posterior(fit):
    assert_mean(fit.draws("b"), special.digamma(2) + 2 / 4)
    for name, distribution in (("a", stats.gamma(2)), ("p", stats.beta(1, 21))):
        for probability in (0.02, 0.5, 0.98):
            assert_mean(fit.draws(name) < distribution.ppf(probability), probability)


def test_curved_and_skewed_posterior_matches_closed_form():
    fit = sample_model(CURVED_MODEL, CURVED_DATA)
    assert INDEPENDENCE_DESCRIPTION in fit.plan
    assert_curved_posterior(fit)


def test_draws_depend_on_seed_and_not_on_run_length():
    short_fit, long_fit = (bugs2pymc.sample(CURVED_MODEL, CURVED_DATA, draws=count, seed=1) for count in (430, 600))
    assert INDEPENDENCE_DESCRIPTION in short_fit.plan
    assert np.array_equal(short_fit.draws("a"), long_fit.draws("a")[:, :430])


def test_poor_proposal_is_replaced_by_nuts(monkeypatch):
    def fit_narrow_mixture(density, mode, rng):
        return Mixture(mode.position[None], mode.covariance_factor[None] / 20, np.zeros(1)), 0.5

    monkeypatch.setattr(independence, "fit_importance_mixture", fit_narrow_mixture)
    fit = sample_model(CURVED_MODEL, CURVED_DATA, ess=1000)
    assert INDEPENDENCE_DESCRIPTION not in fit.plan
    assert any("restarted with NUTS" in description for description in fit.plan)
    assert_curved_posterior(fit)


def test_chains_in_separate_modes_use_nuts():
    model = "model { for (k in 1:2) { m[k] ~ dnorm(0, 0.1) }; y ~ dnorm(m[1] * m[2], 9); z ~ dnorm(m[1] + m[2], 9) }"
    with pytest.warns(bugs2pymc.TrustWarning, match="label switching"):
        fit = bugs2pymc.sample(model, {"y": -9, "z": 0}, inits=[{"m": [3, -3]}, {"m": [-3, 3]}], draws=200, seed=1)
    assert not any("independence" in description for description in fit.plan)


def test_thin_curved_ridge_gets_no_proposal():
    model = "model { a ~ dgamma(2, 1); b ~ dnorm(a * a / 4, 4); y ~ dbin(0.5 + 1e-12 * ilogit(b), 20) }"
    density = CompiledModel.from_plan(build_plan(load_model(model, {"y": 3}).graph)).density
    mode = find_mode(density, np.zeros(2), 10)
    with np.errstate(all="ignore"):
        assert not any(fit_importance_mixture(density, mode, np.random.default_rng(seed)) for seed in range(5))
