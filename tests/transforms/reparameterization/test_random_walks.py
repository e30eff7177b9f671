"""The rotation of a random walk has a Jacobian of 1, so it keeps the density at every point."""

import numpy as np
import pytest

from bugs2pymc.transforms.reparameterization.random_walks import rotate_random_walks
from tests.transforms.integrals import build_graph, build_values, compute_log_density, has_stochastic_cycle

LINEAR_WALKS = {
    "first order": "x[1] ~ dt(m, 1, 4); for (t in 2:8) { x[t] ~ dnorm(x[t - 1], 1 / (tau + m^2)) }",
    "second order": """x[1] ~ dnorm(0, tau / 1e6); x[2] ~ dflat()
        for (t in 3:8) { c[t] <- 2 * x[t - 1] - x[t - 2]; p[t] <- tau * t; x[t] ~ dnorm(c[t], p[t]) }""",
    "drift": "x[1] <- m; for (t in 2:8) { x[t] ~ dnorm(0.9 * x[t - 1] + 2 + m * t, tau) }",
    "backwards": "x[8] ~ dnorm(0, 1); for (t in 1:7) { x[t] ~ dnorm(x[t + 1], tau) }",
}
OTHER_WALKS = {
    "random coefficient": "x[1] ~ dnorm(0, 1); for (t in 2:8) { x[t] ~ dnorm(m * x[t - 1], tau) }",
    "nonlinear": "x[1] ~ dnorm(0, 1); for (t in 2:8) { c[t] <- sin(x[t - 1]); x[t] ~ dnorm(x[t - 1] + c[t], tau) }",
    "precision from the walk": "x[1] ~ dnorm(0, 1); p <- exp(x[1]); for (t in 2:8) { x[t] ~ dnorm(x[t - 1], p) }",
    "truncated": "x[1] ~ dnorm(0, 1); for (t in 2:8) { x[t] ~ dnorm(x[t - 1], tau) T(0, ) }",
    "hierarchy": "x[1] ~ dnorm(0, 1); for (t in 2:8) { x[t] ~ dnorm(x[1], tau) }",
    "explosive": "x[1] <- 0; for (t in 2:8) { x[t] ~ dnorm(50 * x[t - 1], tau) }",
}


def build_walk_graph(walk):
    body = f"{walk}\n for (t in 1:8) {{ y[t] ~ dpois(exp(x[t] + m / tau)) }}; m ~ dnorm(0, 1); tau ~ dgamma(2, 1)"
    return build_graph(body, y=[1, 0, 2, 3, 1, 4, 2, 5])


@pytest.mark.parametrize("walk", LINEAR_WALKS.values(), ids=LINEAR_WALKS)
def test_rotation_keeps_the_density_and_is_inverted_by_the_recovery(walk):
    graph = build_walk_graph(walk)
    rewrite = rotate_random_walks(graph)
    assert not has_stochastic_cycle(rewrite.graph)
    nodes = {"m": 0.3, "tau": 1.7}
    values = build_values(graph, x=np.random.default_rng(0).normal(size=8), **nodes)
    expected_log_density, expected_walk = compute_log_density(graph, values), values["x"].copy()
    values.graph = rewrite.graph
    rewrite.forward_map(values)
    rotated_values = build_values(rewrite.graph, **nodes, **{"x.eigen": values["x.eigen"]})
    assert compute_log_density(rewrite.graph, rotated_values) == pytest.approx(expected_log_density, rel=1e-10)
    assert rotated_values["x"] == pytest.approx(expected_walk)


@pytest.mark.parametrize("walk", OTHER_WALKS.values(), ids=OTHER_WALKS)
def test_other_recurrences_are_unchanged(walk):
    assert rotate_random_walks(build_walk_graph(walk)) is None
