import numpy as np
import pytest
from pytest import approx
from scipy import integrate, stats

from bugs2pymc.ir.graph import Role
from bugs2pymc.transforms.reparameterization.support_boundaries import convert_support_boundaries_to_bounds
from tests.transforms.integrals import build_graph, compute_evidence, has_support_boundary

NORMAL_PDF = stats.norm.pdf


def compute_integral(function, lower, upper=np.inf):
    return integrate.quad(function, lower, upper)[0]


@pytest.mark.parametrize(
    ("body", "data", "expected"),
    [
        (
            "t ~ dexp(1); for (i in 1:2) { y[i] ~ dunif(0, t) }",
            {"y": [2, 1]},
            compute_integral(lambda t: np.exp(-t) / t**2, 2),
        ),
        ("c ~ dunif(0, 5); for (i in 1:2) { y[i] ~ dpar(1, c) }", {"y": [2, 3]}, 8 / 3 / 5 / 36),
        ("r ~ dnorm(0, 1); y ~ dpois(r)", {"y": 1}, compute_integral(lambda r: NORMAL_PDF(r) * r * np.exp(-r), 0)),
        ("p ~ dunif(0, 3); y ~ dbern(p)", {"y": 1}, 1 / 6),
        ("q ~ dunif(0, 3); p <- 1 - 2 * q; y ~ dbern(p)", {"y": 1}, 1 / 12),
        ("p ~ dnorm(0, 1) T(0,); y ~ dbern(p)", {"y": 1}, 2 * (NORMAL_PDF(0) - NORMAL_PDF(1))),
        ("k ~ dunif(0, 3); y ~ dexp(1) T(k,)", {"y": 1}, (1 - np.exp(-1)) / 3),
        ("a ~ dnorm(0, 1); b ~ dnorm(1, 1); y ~ dbern(step(a - b))", {"y": 1}, stats.norm.sf(0.5**0.5)),
        ("a ~ dnorm(0, 1); b ~ dnorm(a + 1, 1); c <- a > b; y ~ dbern(c)", {"y": 0}, stats.norm.cdf(1)),
        ("a ~ dnorm(0, 1); y ~ dbern(step(a) * step(1 - a))", {"y": 1}, stats.norm.cdf(1) - 0.5),
        ("n ~ dpois(8); y ~ dbin(0.5, n)", {"y": 3}, stats.poisson(4).pmf(3)),
        ("n ~ dpois(3); y ~ dbern(step(2 - n))", {"y": 0}, stats.poisson(3).sf(2)),
    ],
)
def test_support_boundary_becomes_bound_and_preserves_evidence(body, data, expected):
    new_graph = convert_support_boundaries_to_bounds(build_graph(body, **data)).graph
    assert compute_evidence(new_graph) == approx(expected, rel=1e-4)
    assert not has_support_boundary(new_graph)


def test_indicator_constraint_is_fully_eliminated():
    new_graph = convert_support_boundaries_to_bounds(
        build_graph("a ~ dnorm(0, 1); b ~ dnorm(1, 1); c <- step(a - b); y ~ dbern(c)", y=1)
    ).graph
    assert new_graph.statements == tuple(new_graph.get_stochastic(Role.LATENT))


def test_indicator_times_probability_keeps_probability_factor():
    new_graph = convert_support_boundaries_to_bounds(
        build_graph("a ~ dnorm(0, 1); p ~ dbeta(1, 3); y ~ dbern(step(a) * p)", y=1)
    ).graph
    assert compute_evidence(new_graph) == approx(1 / 8, rel=1e-4)


def test_model_without_support_boundaries_is_unchanged():
    body = "t ~ dgamma(1, 1); p ~ dbeta(1, 1); x ~ dnorm(0, 2 * t); y ~ dbern(1 - p); z ~ dpois(t + exp(x))"
    assert convert_support_boundaries_to_bounds(build_graph(body, y=1, z=2)) is None
