"""Integer nodes under linear constraints against enumeration, and the report of nodes that never move."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import bugs2pymc
from bugs2pymc import semantics
from bugs2pymc.analysis.linear_constraints import compute_lattice_basis
from bugs2pymc.initialization.initial_point import find_initial_point
from tests.sampling.compound.checks import assert_mean, sample_model

COUNTS = "for (j in 1:3) { n[j] ~ dpois(rate[j]) }"


@pytest.mark.parametrize("seed", range(8))
def test_lattice_basis_generates_every_small_solution(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(1, 12, (1 + seed % 2, 4)) * rng.choice([-1, 1], 4)
    basis = compute_lattice_basis(matrix / 4)
    vectors = np.indices((17,) * 4).reshape(4, -1).T - 8
    solutions = vectors[~(vectors @ matrix.T).any(axis=1)]
    assert basis.shape == (4 - np.linalg.matrix_rank(matrix), 4)
    assert not (matrix @ basis.T).any()
    assert np.array_equal(np.rint(solutions @ np.linalg.pinv(basis)) @ basis, solutions)


@pytest.mark.parametrize(
    ("constraint", "compute_likelihood"),
    [
        ("t <- 7 * n[1] + 11 * n[2] + 23 * n[3]  y ~ dsum(t)", lambda n: n @ [7, 11, 23] == 1201),
        (
            "one ~ dbern(equals(7.5 * n[1] + 31 * n[2], y) * equals(n[1], 3 * n[3] + 1))",
            lambda n: (n @ [7.5, 31, 0] == 1201) & (n @ [1, 0, -3] == 1),
        ),
        ("y ~ dnorm(7 * n[1] + 11 * n[2] + 23 * n[3], 100)", lambda n: stats.norm.pdf(1201, n @ [7, 11, 23], 0.1)),
    ],
    ids=["observed-sum", "two-equalities", "precise-measurement"],
)
def test_counts_under_weighted_totals_match_enumeration(constraint, compute_likelihood):
    rate = np.array([45, 30, 20])
    data = {"rate": rate, "y": 1201} | ({"one": 1} if "one" in constraint else {})
    fit = sample_model(f"model {{ {COUNTS}  {constraint} }}", data, monitor="n", method="gibbs", ess=1000)
    counts = np.indices((170, 80, 60)).reshape(3, -1).T
    counts = counts[compute_likelihood(counts) > 0]
    weights = stats.poisson.pmf(counts, rate).prod(axis=1) * compute_likelihood(counts)
    assert_mean(fit.draws("n"), np.average(counts, 0, weights), absolute_tolerance=0.01)


def test_many_separate_totals_get_initial_values():
    model = """model { for (i in 1:40) {
        a[i] ~ dpois(90)  b[i] ~ dpois(60)  t[i] <- 13 * a[i] + 29 * b[i]  y[i] ~ dsum(t[i])
    } }"""
    totals = 2900 + np.arange(40)
    point = find_initial_point(semantics.load_model(model, {"y": totals}).graph)
    assert np.array_equal(13 * point["a"][0] + 29 * point["b"][0], totals)


def test_subsets_with_a_weighted_total_match_enumeration():
    model = "model { for (j in 1:8) { z[j] ~ dbern(p[j]) }  one ~ dbern(equals(inprod(w[], z[]), 40)) }"
    p, w = np.linspace(0.2, 0.8, 8), np.array([3, 5, 7, 11, 13, 17, 19, 23])
    subsets = np.array([z for z in itertools.product([0, 1], repeat=8) if z @ w == 40])
    fit = sample_model(model, {"p": p, "w": w, "one": 1}, method="gibbs", ess=400)
    assert_mean(fit.draws("z"), special.softmax(subsets @ special.logit(p)) @ subsets)


def test_nodes_that_a_nonlinear_constraint_blocks_are_reported():
    model = "model { a ~ dpois(50)  b ~ dpois(50)  one ~ dbern(equals(a * a * b, 128000)) }"  # or a = 40, b = 80
    with pytest.warns(bugs2pymc.TrustWarning, match="a, b never changed"):
        fit = bugs2pymc.sample(model, {"one": 1}, inits={"a": 80, "b": 20}, method="gibbs", seed=1)
    assert not fit.trustworthy


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        ("z ~ dbern(0.5)  y ~ dnorm(50 * z, 1)", {"y": 50}, 1),
        ("z ~ dbern(0.5)  w ~ dbern(0.5)  p ~ dunif(0, 1)  y ~ dbern(z * w * p)", {"y": 1}, 1),
        ("z[1] ~ dbern(0.5)  for (t in 2:4) { z[t] ~ dbern(0.8 * z[t - 1]) }  y ~ dbern(z[4] / 2)", {"y": 1}, 1),
        ("z ~ dpois(5)  y ~ dbin(1, z)", {"y": 4}, 4),
        ("z ~ dpois(5)  w ~ dpois(5)  t <- 150 * z + 251 * w  y ~ dsum(t)", {"y": 1454}, 3),
    ],
    ids=["concentrated", "joint-detection", "propagated", "certain-detection", "unique-solution"],
)
def test_constant_nodes_with_a_reason_raise_no_alarm(model, data, expected):
    fit = sample_model(f"model {{ {model} }}", data, method="gibbs", ess=100)
    assert (fit.draws("z") == expected).all()
