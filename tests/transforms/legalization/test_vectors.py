import numpy as np
import pytest
from pytest import approx
from scipy import stats

from bugs2pymc.transforms.legalization.dirichlet import drop_dirichlet_zeros
from bugs2pymc.transforms.legalization.vectors import split_count_vectors, split_normal_vectors
from tests.transforms.integrals import (
    NA,
    build_graph,
    build_values,
    compute_evidence,
    compute_log_density,
    list_latent_elements,
)

PRECISION = np.linalg.inv([[1, 0.5], [0.5, 1]])


def test_partly_observed_normal_integrates_to_marginal_density():
    body = "for (i in 1:2) { y[i, 1:2] ~ dmnorm(m[], P[,]) }"
    new_graph = split_normal_vectors(build_graph(body, "winbugs", y=[[1, NA], [NA, 0.5]], m=[0, 0], P=PRECISION)).graph
    assert list_latent_elements(new_graph) == ["y[1,2]", "y[2,1]"]
    assert compute_evidence(new_graph) == approx(stats.norm.pdf([1, 0.5]).prod(), rel=1e-5)


def test_censored_normal_integrates_to_orthant_probability():
    new_graph = split_normal_vectors(
        build_graph("y[1:2] ~ dmnorm(m[], P[,]) I(m[], )", "winbugs", m=[0, 0], P=PRECISION)
    ).graph
    assert compute_evidence(new_graph) == approx(1 / 3, rel=1e-4)


@pytest.mark.parametrize(("trials", "weights"), [(1, [2, 3, 5]), (4, [2, 3, 5]), (4, [2, 8, 0])])
def test_multinomial_split_preserves_evidence_and_values(trials, weights):
    rewrite = split_count_vectors(build_graph("n[1:3] ~ dmulti(w[], N); y ~ dbin(0.5, n[1])", w=weights, N=trials, y=1))
    assert compute_evidence(rewrite.graph, integer_count=6) == approx(stats.binom(trials, 0.1).pmf(1))
    values = build_values(rewrite.graph, n=[1, trials - 1, 0])
    rewrite.forward_map(values)
    rewrite.recover(values, np.random.default_rng(0))
    assert values["n"][0] == approx([1, trials - 1, 0])


def test_multinomial_with_random_total_preserves_evidence():
    graph = build_graph("N ~ dpois(2); n[1:2] ~ dmulti(w[], N); y ~ dbin(0.5, n[2])", w=[1, 3], y=1)
    assert compute_evidence(split_count_vectors(graph).graph) == approx(stats.poisson(0.75).pmf(1))


def test_latent_dsample_preserves_evidence():
    graph = build_graph("s[1:3] ~ dsample(w[], 2); y ~ dbern(s[1])", w=[1, 2, 3], y=1)
    assert compute_evidence(split_count_vectors(graph).graph, integer_count=2) == approx((2 + 3) / (2 + 3 + 6))


def test_dirichlet_zeros_are_dropped_per_row():
    body = "for (i in 1:4) { p[i, 1:3] ~ ddirch(a[i, ]); y[i] ~ dcat(p[i, ]) }"
    alpha = np.array([[2, 0, 3], [0, 1, 4], [0, 5, 0], [1, 2, 3]])
    p = np.array([[0.3, 0, 0.7], [0, 0.4, 0.6], [0, 1, 0], [0.2, 0.3, 0.5]])
    rewrite = drop_dirichlet_zeros(build_graph(body, a=alpha, y=[1, 2, 2, 3]))
    values = build_values(rewrite.graph, p=np.where((p > 0) & (p < 1), p, NA))
    rewrite.recover(values, np.random.default_rng(0))
    assert values["p"][0] == approx(p.ravel()) and len(list_latent_elements(rewrite.graph)) == 7
    log_prior = sum(stats.dirichlet.logpdf(p[i][p[i] > 0], alpha[i][p[i] > 0]) for i in (0, 1, 3))
    assert compute_log_density(rewrite.graph, values) == approx(log_prior + np.log(0.3 * 0.4 * 0.5))
