import numpy as np
import pytest
from pytest import approx
from scipy import integrate, stats

from bugs2pymc.errors import BugsError
from bugs2pymc.ir.graph import Role
from bugs2pymc.transforms.legalization.censoring import convert_censoring_to_bounds
from bugs2pymc.transforms.marginalization.censored_leaves import marginalize_censored_leaves
from bugs2pymc.transforms.pipeline import legalize, optimize
from tests.transforms.integrals import (
    NA,
    build_graph,
    build_values,
    compute_evidence,
    compute_log_density,
    has_support_boundary,
    list_latent_elements,
)

NORMAL_CDF = stats.norm.cdf
POISSON_CDF = stats.poisson(3).cdf


@pytest.mark.parametrize(
    ("body", "data", "expected"),
    [
        ("x ~ dnorm(0, 1); c ~ dinterval(x, 0.5)", {"c": 0}, NORMAL_CDF(0.5)),
        ("x ~ dnorm(0, 1); c ~ dinterval(x, k[])", {"c": 2, "k": [-1, 0, 2]}, NORMAL_CDF(2) - 0.5),
        ("x ~ dpois(3); c ~ dinterval(x, 2)", {"c": 1}, 1 - POISSON_CDF(2)),
        ("x ~ dpois(3); c ~ dinterval(x, 2)", {"c": 0}, POISSON_CDF(2)),
        ("x ~ dpois(3); c ~ dinterval(x, k[])", {"c": 1, "k": [1.5, 4.5]}, POISSON_CDF(4) - POISSON_CDF(1)),
        ("x ~ dnorm(0, 1); for (i in 1:4) { c[i] ~ dinterval(x, k[i]) }",
         {"c": [1, 0, 1, 0], "k": [0, 2, -1, 1]}, NORMAL_CDF(1) - 0.5),
        ("x ~ dnorm(0, 1) T(0,); c ~ dinterval(x, 1)", {"c": 0}, 2 * NORMAL_CDF(1) - 1),
        ("x ~ dnorm(0, 1); m <- 3 - 2 * x; c ~ dinterval(m, 1)", {"c": 1}, NORMAL_CDF(1)),
        ("x ~ dnorm(0, 1); y ~ dround(x, 1)", {"y": 0.3}, NORMAL_CDF(0.35) - NORMAL_CDF(0.25)),
        ("x ~ dpois(13); y ~ dround(x, -1)", {"y": 10}, stats.poisson(13).pmf(range(6, 15)).sum()),
        ("x ~ dpois(13); y ~ dround(x, -1)", {"y": 20}, stats.poisson(13).pmf(range(15, 26)).sum()),
        ("k ~ dnorm(1, 1); x ~ dnorm(0, 1); c ~ dinterval(x, k)", {"c": 0}, NORMAL_CDF(0.5**0.5)),
        ("k ~ dnorm(1, 1); x ~ dnorm(0, 1); c ~ dinterval(x, k)", {"c": 0, "x": 0}, NORMAL_CDF(1) * stats.norm.pdf(0)),
    ],
)  # fmt: skip
def test_interval_conversion_preserves_probability(body, data, expected):
    graph = build_graph(body, **data)
    bounded_graph = convert_censoring_to_bounds(graph).graph
    assert not any(
        statement.distribution.family.name in ("dinterval", "dround")
        for statement in bounded_graph.get_stochastic(Role.OBSERVED)
    )
    assert compute_evidence(bounded_graph) == approx(expected, rel=1e-5)
    assert compute_evidence(marginalize_censored_leaves(bounded_graph).graph) == approx(expected, rel=1e-5)


def test_random_cut_points_are_constrained_to_increase():
    graph = build_graph("for (j in 1:2) { k[j] ~ dnorm(0, 1) }\n x ~ dnorm(0, 1); c ~ dinterval(x, k[])", c=0)
    assert compute_evidence(convert_censoring_to_bounds(graph).graph, point_count=51) == approx(1 / 6, rel=2e-3)


def test_discrete_random_lower_bound_is_strict():
    graph = build_graph("k ~ dpois(3); x ~ dpois(3); c ~ dinterval(x, k)", c=1)
    tie_probability = (stats.poisson(3).pmf(range(40)) ** 2).sum()
    assert compute_evidence(convert_censoring_to_bounds(graph).graph) == approx((1 - tie_probability) / 2)


def test_nonlinear_interval_remains_an_indicator_density():
    graph = build_graph("x ~ dpois(3); c ~ dinterval((x - 3)^2, 1)", c=0)
    assert compute_evidence(legalize(graph)[-1].graph) == approx(POISSON_CDF(4) - POISSON_CDF(1))


def test_multivariate_normal_elements_are_bounded():
    precision = np.linalg.inv([[1, 0.5], [0.5, 1]])
    graph = build_graph(
        "x[1:2] ~ dmnorm(m, P); for (j in 1:2) { c[j] ~ dinterval(x[j], 0) }", m=[0, 0], P=precision, c=[1, 1]
    )
    bounded_graph = convert_censoring_to_bounds(graph).graph
    assert compute_evidence(bounded_graph) == approx(1 / 3, rel=1e-4)
    assert not has_support_boundary(bounded_graph)


SURVIVAL_MODEL = "rate ~ dgamma(2, 1); for (i in 1:3) { t[i] ~ dexp(rate); c[i] ~ dinterval(t[i], limit[i]) }"


def test_censored_times_are_marginalized_and_recovered():
    graph = build_graph(SURVIVAL_MODEL, t=[0.5, NA, NA], c=[0, 1, 0], limit=[2, 2, 1])
    assert list_latent_elements(legalize(graph)[-1].graph) == ["rate", "t[2]", "t[3]"]
    rewrites = optimize(graph)
    assert list_latent_elements(rewrites[-1].graph) == ["rate"]
    expected = stats.gamma(2).logpdf(1.5) + np.log(1.5) - 1.5 * 2.5 + np.log1p(-np.exp(-1.5))
    values = build_values(rewrites[-1].graph, 20_000, rate=1.5)
    assert compute_log_density(rewrites[-1].graph, values) == approx(expected)
    for rewrite in reversed(rewrites):
        rewrite.recover(values, np.random.default_rng(1))
    assert stats.kstest(values["t"][:, 1], stats.expon(2, 1 / 1.5).cdf).pvalue > 0.001
    assert stats.kstest(values["t"][:, 2], stats.truncexpon(1.5, scale=1 / 1.5).cdf).pvalue > 0.001


def test_bounded_node_with_observed_child_is_not_marginalized():
    graph = build_graph("for (i in 1:2) { x[i] ~ dnorm(0, 1) C(0,) }\n y ~ dnorm(x[1], 1)", "winbugs", y=1)
    new_graph = marginalize_censored_leaves(graph).graph
    assert list_latent_elements(new_graph) == ["x[1]"]
    integral = integrate.quad(lambda x: stats.norm.pdf(x) * stats.norm.pdf(1 - x), 0, np.inf)[0]
    assert compute_evidence(new_graph) == approx(integral / 2, rel=1e-5)


def test_observed_time_outside_its_interval_raises():
    with pytest.raises(BugsError, match=r"c\[1\] is 1, but"):
        convert_censoring_to_bounds(build_graph(SURVIVAL_MODEL, t=[0.5, NA, NA], c=[1, 1, 0], limit=[2, 2, 1]))
