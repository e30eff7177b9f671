import pytest
from pytest import approx
from scipy import stats

from bugs2pymc.errors import BugsError
from bugs2pymc.transforms.pipeline import legalize
from tests.transforms.integrals import build_graph, compute_evidence, has_stochastic_cycle, has_support_boundary


@pytest.mark.parametrize(
    ("body", "volume"),
    [
        ("a[1] ~ dnorm(0, 1) I(, a[2]); a[2] ~ dnorm(0, 1) I(a[1], a[3]); a[3] ~ dnorm(0, 1) I(a[2], )", 1 / 6),
        ("a[1] ~ dflat()T(-1, a[2]); a[2] ~ dflat()T(a[1], a[3]); a[3] ~ dflat()T(a[2], 2)", 27 / 6),
        ("a[1] <- 0; a[5] <- 2; for (k in 2:4) { a[k] ~ dunif(a[k - 1], a[k + 1]) }", 8 / 6),
        ("a ~ dunif(b, 1); b ~ dunif(c, a); c ~ dunif(0, b)", 1 / 6),
        ("a ~ dunif(0, c); b ~ dunif(0, c); m <- max(a, b); c ~ dunif(m, 1)", 1 / 3),
        ("a[1] ~ dunif(c, 1); a[2] ~ dunif(c, 1); c ~ dunif(0, min(a[]))", 1 / 3),
        ("top ~ dunif(1, 2); a ~ dunif(0, b); b ~ dunif(a, top)", 7 / 6),
        ("a ~ dbeta(1, 1) I(, b); b ~ dexp(1) I(a, )", 1 - 1 / 2.718281828459045),
        ("a ~ dnorm(0, 1) I(, b - 1); b ~ dnorm(0, 1) I(a + 1, )", stats.norm.sf(0.5**0.5)),
    ],
)
def test_ordered_region_has_exact_volume_and_no_support_boundary(body, volume):
    new_graph = legalize(build_graph(body, "winbugs"))[-1].graph
    assert not has_stochastic_cycle(new_graph)
    assert compute_evidence(new_graph, point_count=45) == approx(volume, rel=5e-3)
    assert not has_support_boundary(new_graph)


def test_uniform_node_outside_cycle_keeps_its_normalizing_constant():
    body = "a[1] <- 0; a[4] <- 2; a[6] <- 7; for (k in c(2, 3, 5)) { a[k] ~ dunif(a[k - 1], a[k + 1]) }"
    assert compute_evidence(legalize(build_graph(body))[-1].graph, point_count=31) == approx(2, rel=1e-3)


def test_bound_that_is_also_a_child_becomes_a_potential():
    new_graph = legalize(build_graph("b ~ dpois(2) I(a, ); a ~ dpois(b + 1) I(, b)", "winbugs"))[-1].graph
    expected = sum(stats.poisson(2).pmf(b) * stats.poisson(b + 1).cdf(b) for b in range(40))
    assert compute_evidence(new_graph) == approx(expected)


@pytest.mark.parametrize("body", ["a ~ dunif(0, b); b ~ dnorm(a, 1)", "a ~ dunif(b, 1); b ~ dunif(a, 1)"])
def test_cycle_that_is_not_an_order_constraint_raises(body):
    with pytest.raises(BugsError, match="directed-cycle"):
        legalize(build_graph(body, "winbugs"))
