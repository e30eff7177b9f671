"""Dequantized counts keep their exact probabilities. The expected values come from SciPy and enumeration."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

import bugs2pymc
from bugs2pymc import semantics
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.nuts import NutsChain
from bugs2pymc.sampling.planning import Planner, force_candidate, planner

CHAIN_MODEL = "model { a ~ dnegbin(0.4, 2) T(0, 30); b ~ dbin(0.9, a); y ~ dbin(0.7, a + b); w ~ dpois(b + 0.5) }"


def compile_relaxed_model(text, data):
    with force_candidate("dequantized"):
        return CompiledModel.from_plan(Planner(semantics.load_model(text, data).graph).build_plan())


def test_each_cell_has_the_probability_of_its_counts():
    compiled_model = compile_relaxed_model(CHAIN_MODEL, {"y": 0, "w": 1})
    density = compiled_model.density
    nodes, weights = np.polynomial.legendre.leggauss(12)
    offsets, cell_weights = np.array(list(product(nodes / 2, repeat=2))), np.outer(weights, weights).ravel() / 4
    for a, b in [(0, 0), (1, 0), (1, 1), (2, 3), (7, 7), (30, 12)]:
        x = offsets + np.array([a, b]) + 0.5  # the distances from the lower bounds
        positions = np.array([density.position({"a_relaxed": u - 0.5, "b_relaxed": v - 0.5}) for u, v in x])
        jacobians = x[:, 0] * (1 - x[:, 0] / 31) * x[:, 1]
        prior = stats.nbinom.pmf(a, 2, 0.4) / stats.nbinom.cdf(30, 2, 0.4) * stats.binom.pmf(b, a, 0.9)
        expected = prior * stats.binom.pmf(0, a + b, 0.7) * stats.poisson.pmf(1, b + 0.5)
        mass = cell_weights @ (np.exp(density.logp_grad(positions)[0]) / jacobians)
        assert mass == pytest.approx(expected, rel=1e-8, abs=1e-80)


def test_draws_at_impossible_counts_are_divergent():
    density = compile_relaxed_model("model { a ~ dpois(3) T(0, 20); y ~ dbin(0.5, a * a) }", {"y": 401}).density
    chain = NutsChain(density, np.zeros(1), seed=0, tune=50)
    chain.request(10)
    chain.wait()
    assert chain.take(0, 10)[1]["diverging"].all()
    chain.close()


def test_data_that_favor_impossible_counts_switch_to_the_default_plan(monkeypatch):
    text = "model { a ~ dpois(20) T(0, 40); b ~ dbin(0.5, a); k ~ dbin(0.9, a - b); y ~ dnorm(a - b, 100) }"
    rank_candidates = planner.Planner._rank_candidates
    monkeypatch.setattr(
        planner.Planner, "_rank_candidates", lambda self: sorted(rank_candidates(self), key=lambda c: c.is_default)
    )
    fit = bugs2pymc.sample(text, {"k": 15, "y": 10}, monitor=["a", "b"], seed=1)
    assert not fit.problems and "dequantized counts did not converge" in " ".join(fit.plan)
    assert (fit.draws("a") - fit.draws("b") == 15).all()


def test_draws_match_enumeration_near_zero_and_the_upper_bounds():
    text = """model {
      p ~ dbeta(8, 1)
      for (k in 1:2) { first[k] ~ dcat(weights[]) }
      total <- sum(first[])
      survivors ~ dbin(p, total)
      arrivals ~ dpois(0.02 * total)
      y[1] ~ dpois(total)
      y[2] ~ dpois(survivors + arrivals)
    }"""
    weights = np.arange(1.0, 15)
    with force_candidate("dequantized"):
        fit = bugs2pymc.sample(
            text, {"weights": weights, "y": [15, 14]}, monitor=["p", "first", "survivors", "arrivals"], seed=1, ess=3000
        )
    assert not fit.problems and any("total and its parts" in line for line in fit.plan)
    first, second, survivors, arrivals = np.ix_(np.arange(1, 15), np.arange(1, 15), np.arange(29), np.arange(9))
    total = first + second
    mass = first * second * stats.betabinom.pmf(survivors, total, 8, 1) * stats.poisson.pmf(arrivals, 0.02 * total)
    mass = mass * stats.poisson.pmf(15, total) * stats.poisson.pmf(14, survivors + arrivals)
    draws = {name: np.ravel(fit.draws(name)) for name in ("p", "first[1]", "first[2]", "survivors", "arrivals")}
    deaths = draws["first[1]"].astype(int) + draws["first[2]"] - draws["survivors"]
    assert deaths.min() == 0
    for sampled, exact in [
        (deaths == 0, total == survivors),
        (draws["arrivals"] == 0, arrivals == 0),
        (draws["first[1]"] == 14, first == 14),
        (draws["first[2]"], second),
        (draws["survivors"], survivors),
        (draws["p"], (8 + survivors) / (9 + total)),
    ]:
        assert sampled.mean() == pytest.approx((mass * exact).sum() / mass.sum(), abs=4 * sampled.std() / 3000**0.5)


def test_planner_relaxes_coupled_stages_and_not_an_index():
    text = """model {
      rate ~ dunif(0, 2); young[1] ~ dpois(200); old[1] ~ dpois(200)
      for (t in 2:20) { young[t] ~ dpois(rate * old[t - 1]); old[t] ~ dbin(0.5, young[t - 1] + old[t - 1]) }
      for (t in 1:20) { y[t] ~ dpois(young[t] + old[t]) }
    }"""
    assert "dequantized" in Planner(semantics.load_model(text, {"y": [400] * 20}).graph).candidates[0].description
    text = "model { k ~ dcat(weights[]); y ~ dnorm(weights[k], 1) }"
    assert len(Planner(semantics.load_model(text, {"weights": np.arange(1.0, 40), "y": 3}).graph).candidates) == 1
