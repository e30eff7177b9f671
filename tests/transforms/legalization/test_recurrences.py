import numpy as np
import pytest
from pytest import approx
from scipy import stats

from bugs2pymc.transforms.legalization import recurrences
from bugs2pymc.transforms.pipeline import legalize
from tests.transforms.integrals import (
    NA,
    build_graph,
    build_values,
    compute_evidence,
    compute_log_density,
    has_stochastic_cycle,
    has_support_boundary,
    list_latent_elements,
)


def legalize_and_check_acyclic(graph):
    new_graph = legalize(graph)[-1].graph
    assert not has_stochastic_cycle(new_graph)
    return new_graph


def test_autoregression_with_forecast_preserves_density():
    body = """x[1] ~ dnorm(0, 1); for (t in 2:6) { m[t] <- 0.5 * x[t - 1]; x[t] ~ dnorm(m[t], 4) }
        for (t in 1:6) { y[t] ~ dnorm(x[t], 1) }"""
    x = np.linspace(-1, 1, 6)
    new_graph = legalize_and_check_acyclic(build_graph(body, y=[0, 0, 0, NA, NA, NA]))
    expected = stats.norm.logpdf(x[[0, 0, 1, 2]]).sum() + stats.norm.logpdf(x[1:], 0.5 * x[:-1], 0.5).sum()
    assert compute_log_density(new_graph, build_values(new_graph, x=x)) == approx(expected)


def test_discrete_recurrence_preserves_support():
    new_graph = legalize_and_check_acyclic(
        build_graph("n[1] ~ dpois(4); for (t in 2:3) { n[t] ~ dbin(0.5, n[t - 1]) }\n y ~ dbin(0.5, n[3])", y=1)
    )
    assert compute_evidence(new_graph, integer_count=25) == approx(stats.poisson(0.5).pmf(1))


def test_vector_recurrence_preserves_density():
    body = """for (t in 2:3) { x[t, 1:2] ~ dmnorm(x[t - 1, ], P); p[t, 1:2] ~ ddirch(5 * p[t - 1, ]) }
        y ~ dnorm(x[3, 1], p[3, 1])"""
    x, p = np.array([[0, 0], [1, 2], [0, 1]]), np.array([[0.5, 0.5], [0.2, 0.8], [0.25, 0.75]])
    first_row_mask = np.array([[1, 1], [NA, NA], [NA, NA]])
    new_graph = legalize_and_check_acyclic(
        build_graph(body, x=x * first_row_mask, p=p * first_row_mask, P=np.eye(2), y=1)
    )
    transition_log_density = stats.norm.logpdf(np.diff(x, axis=0)).sum() + sum(
        stats.dirichlet.logpdf(p[t + 1], 5 * p[t]) for t in (0, 1)
    )
    assert compute_log_density(new_graph, build_values(new_graph, x=x, p=p)) == approx(
        transition_log_density + stats.norm.logpdf(1, 0, 2)
    )


@pytest.mark.parametrize("max_unrolled_steps", [0, 24], ids=["gaps", "unrolled"])
@pytest.mark.parametrize(
    "distribution", ["dexp(1) T(x[t - 1], )", "dunif(x[t - 1], x[t - 1] + 2)", "dnorm(0, 1) T(, x[t - 1])"]
)
def test_recurrent_bounds_leave_no_support_boundary(distribution, max_unrolled_steps, monkeypatch):
    monkeypatch.setattr(recurrences, "MAX_UNROLLED_STEPS", max_unrolled_steps)
    graph = build_graph(f"x[1] <- 0.5; for (t in 2:3) {{ x[t] ~ {distribution} }}\n y ~ dbern(0.5 + 0 * x[3])", y=1)
    rewrite = recurrences.legalize_recurrences(graph)
    assert not has_stochastic_cycle(rewrite.graph) and not has_support_boundary(rewrite.graph)
    assert compute_evidence(rewrite.graph) == approx(0.5, rel=1e-4)
    x = [0.5, 0, -1] if "dnorm" in distribution else [0.5, 1, 2.5]
    values = build_values(rewrite.graph, x=x)
    rewrite.forward_map(values)
    if "x[2]" not in list_latent_elements(rewrite.graph):
        values["x"][:, 1:] = np.nan
    rewrite.recover(values, np.random.default_rng(0))
    assert values["x"][0] == approx(x)
