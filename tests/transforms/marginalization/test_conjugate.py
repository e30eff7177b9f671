import numpy as np
import pytest
from pytest import approx
from scipy import integrate, stats

from bugs2pymc.transforms.marginalization.conjugate import marginalize_conjugates
from bugs2pymc.transforms.pipeline import optimize
from tests.transforms.integrals import build_graph, build_values, compute_log_density, list_latent_elements

BETA_BINOMIAL_MODEL = "a ~ dexp(1); for (j in 1:2) { p[j] ~ dbeta(a, 0.7) %s; r[j] ~ dbin(p[j], n[j]) }"


@pytest.mark.parametrize(
    ("bounds", "upper_bound", "is_normalized"), [("", 1, False), ("T(, 0.8)", 0.8, True), ("C(, 0.8)", 0.8, False)]
)
def test_beta_effects_are_marginalized_and_recovered(bounds, upper_bound, is_normalized):
    rewrite = marginalize_conjugates(build_graph(BETA_BINOMIAL_MODEL % bounds, "winbugs", r=[2, 5], n=[6, 5]))
    prior = stats.beta(1.5, 0.7)
    masses = [
        integrate.quad(lambda p, r=r, n=n: prior.pdf(p) * stats.binom.pmf(r, n, p), 0, upper_bound)[0]
        for r, n in ((2, 6), (5, 5))
    ]
    values = build_values(rewrite.graph, 5000, a=1.5)
    assert list_latent_elements(rewrite.graph) == ["a"]
    assert compute_log_density(rewrite.graph, values) == approx(
        -1.5 + np.log(masses).sum() - 2 * is_normalized * prior.logcdf(upper_bound)
    )
    rewrite.recover(values, np.random.default_rng(0))
    posterior = stats.beta(6.5, 0.7)
    assert stats.kstest(values["p"][:, 1], lambda p: posterior.cdf(p) / posterior.cdf(upper_bound)).pvalue > 0.001


@pytest.mark.parametrize("size", [1e3, 2e4, 1e12, 1e30])
def test_large_shapes_do_not_lose_precision(size):
    body = "a ~ dflat(); for (j in 1:2) { p[j] ~ dbeta(a, 3 * a); r[j] ~ dbin(p[j], 6) }"
    new_graph = marginalize_conjugates(build_graph(body, "winbugs", r=[2, 0])).graph
    log_numerators = [np.log(size + np.arange(r)).sum() + np.log(3 * size + np.arange(6 - r)).sum() for r in (2, 0)]
    expected = np.log(15) + sum(log_numerators) - 2 * np.log(4 * size + np.arange(6)).sum()
    assert compute_log_density(new_graph, build_values(new_graph, a=size)) == approx(expected, abs=1e-9)


def test_gamma_effects_are_marginalized_with_ragged_groups_and_random_exposures():
    body = """a ~ dexp(1); b ~ dnorm(0, 1); for (j in 1:3) { w[j] ~ dgamma(a, 2) }
        for (i in 1:5) { m[i] <- t[i] * w[g[i]] / exp(b * i); y[i] ~ dpois(m[i]) }
        extra ~ dpois(w[3])"""
    g, t, y = np.array([1, 2, 1, 1, 3]), np.array([1, 2, 0, 4, 5]), np.array([1, 0, 0, 3, 2])
    rewrite = marginalize_conjugates(build_graph(body, g=g, t=t, y=y, extra=4))
    exposure = np.append(t / np.exp(0.2 * np.arange(1, 6)), 1)
    g, y = np.append(g, 3), np.append(y, 4)

    def compute_joint_density(w, j):
        return stats.gamma.pdf(w, 1.5, scale=0.5) * stats.poisson.pmf(y[g == j], w * exposure[g == j]).prod()

    masses = [integrate.quad(compute_joint_density, 0, np.inf, args=j)[0] for j in (1, 2, 3)]
    values = build_values(rewrite.graph, 5000, a=1.5, b=0.2)
    assert compute_log_density(rewrite.graph, values) == approx(-1.5 + stats.norm.logpdf(0.2) + np.log(masses).sum())
    rewrite.recover(values, np.random.default_rng(0))
    assert stats.kstest(values["w"][:, 0], stats.gamma(5.5, scale=1 / (2 + exposure[g == 1].sum())).cdf).pvalue > 0.001


def test_dirichlet_effects_are_marginalized():
    body = """for (k in 1:3) { a[k] ~ dexp(1) }
        for (j in 1:2) { p[j, 1:3] ~ ddirch(a[]); y[j, 1:3] ~ dmulti(p[j, ], 4) }
        z ~ dcat(p[2, ])"""
    new_graph = marginalize_conjugates(build_graph(body, y=[[1, 3, 0], [2, 1, 1]], z=3)).graph
    counts_log_density = stats.dirichlet_multinomial([1, 2, 3], 4).logpmf([[1, 3, 0], [2, 1, 1]]).sum()
    assert compute_log_density(new_graph, build_values(new_graph, a=[1, 2, 3])) == approx(
        -6 + counts_log_density + np.log(4 / 10)
    )


@pytest.mark.parametrize("mean", ["w[j] * w[j]", "w[j] + 1", "w[j] * sum(w[])", "1 / w[j]", "w[j] * w[3 - j]"])
def test_nonconjugate_use_prevents_marginalization(mean):
    body = f"a ~ dexp(1); for (j in 1:2) {{ w[j] ~ dgamma(a, 2); y[j] ~ dpois({mean}) }}"
    assert marginalize_conjugates(build_graph(body, y=[1, 2])) is None


def test_effects_are_marginalized_before_their_discrete_parent():
    body = "m ~ dbern(0.3); a ~ dexp(1); for (j in 1:2) { p[j] ~ dbeta(a + 4 * m, 2); r[j] ~ dbin(p[j], 6) }"
    rewrites = optimize(build_graph(body, r=[2, 5]))
    graph = rewrites[-1].graph
    joint = np.array([0.7, 0.3]) * [stats.betabinom.pmf([2, 5], 6, a, 2).prod() for a in (1.5, 5.5)]
    values = build_values(graph, 5000, a=1.5)
    assert list_latent_elements(graph) == ["a"]
    assert compute_log_density(graph, values) == approx(-1.5 + np.log(joint.sum()))
    rng = np.random.default_rng(0)
    for rewrite in reversed(rewrites):
        rewrite.recover(values, rng)
    assert values["p"][:, 0].mean() == approx(joint / joint.sum() @ [3.5 / 9.5, 7.5 / 13.5], abs=0.01)
