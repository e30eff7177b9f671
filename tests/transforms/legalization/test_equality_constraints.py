import itertools

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from bugs2pymc.errors import BugsError
from bugs2pymc.transforms.legalization.equality_constraints import eliminate_equality_constraints
from tests.transforms.integrals import (
    build_graph,
    build_values,
    compute_evidence,
    has_support_boundary,
    list_latent_elements,
)


@pytest.mark.parametrize(
    ("body", "data", "expected"),
    [
        ("a ~ dpois(2); b ~ dpois(3); y ~ dsum(a, b)", {"y": 4}, stats.poisson(5).pmf(4)),
        ("for (k in 1:3) { n[k] ~ dpois(k) }\n y ~ sum(n[])", {"y": 4}, stats.poisson(6).pmf(4)),
        ("a ~ dbin(0.3, 4); b ~ dbin(0.3, 5); y ~ dsum(a, b, 2)", {"y": 9}, stats.binom(9, 0.3).pmf(7)),
        ("a ~ dbern(0.3); b ~ dpois(1); y ~ dsum(2 * a, b)", {"y": 3}, stats.poisson(1).pmf([3, 1]) @ [0.7, 0.3]),
        ("a ~ dnorm(0, 1); b ~ dnorm(1, 1); y ~ dsum(a, b)", {"y": 2}, stats.norm(1, 2**0.5).pdf(2)),
        ("a ~ dnorm(0, 1); b ~ dnorm(0, 1); m <- 3 * a - b * 4; y ~ dsum(m)", {"y": 2}, stats.norm(0, 5).pdf(2)),
        ("b ~ dnorm(a, 1); a ~ dnorm(0, 1); y ~ dsum(a, b)", {"y": 2}, stats.norm(0, 5**0.5).pdf(2)),
        ("a ~ dgamma(2, 1); b ~ dgamma(3, 1); y ~ dsum(a, b)", {"y": 4}, stats.gamma(5).pdf(4)),
        ("a ~ dbern(0.3); b ~ dnorm(0, 1); y ~ dsum(exp(a), b)", {"y": 2}, stats.norm.pdf([1, 2 - np.e]) @ [0.7, 0.3]),
        ("for (k in 1:2) { a[k] ~ dpois(k); b[k] ~ dpois(1) }\n y[1:2] ~ dsum(a[], b[])",
         {"y": [1, 5]}, stats.poisson([2, 3]).pmf([1, 5]).prod()),
    ],
)  # fmt: skip
def test_elimination_preserves_density_of_total(body, data, expected):
    graph = build_graph(body, **data)
    new_graph = eliminate_equality_constraints(graph).graph
    assert len(list_latent_elements(new_graph)) == len(list_latent_elements(graph)) - np.size(data["y"])
    assert compute_evidence(new_graph) == approx(expected, rel=1e-5)


def test_total_bounds_remaining_term():
    assert not has_support_boundary(
        eliminate_equality_constraints(build_graph("a ~ dexp(1); b ~ dexp(2); y ~ dsum(a, b)", y=3)).graph
    )
    new_graph = eliminate_equality_constraints(
        build_graph("a ~ dbin(0.3, 4); b ~ dbin(0.3, 5); y ~ dsum(a, b)", y=7)
    ).graph
    assert not has_support_boundary(new_graph, integer_count=3)


def test_table_with_both_margins_has_one_free_cell():
    body = """for (i in 1:2) { for (j in 1:2) { n[i, j] ~ dpois(i + 2 * j) }
        across[i] ~ sum(n[i, ]); down[i] ~ sum(n[, i]) }"""
    rewrite = eliminate_equality_constraints(build_graph(body, across=[5, 4], down=[3, 6]))
    tables = [np.reshape(cells, (2, 2)) for cells in itertools.product(range(7), repeat=4)]
    feasible_tables = [table for table in tables if [*table.sum(1), *table.sum(0)] == [5, 4, 3, 6]]
    assert len(list_latent_elements(rewrite.graph)) == 1
    assert compute_evidence(rewrite.graph) == approx(
        stats.poisson([[3, 5], [4, 6]]).pmf(feasible_tables).prod(axis=(1, 2)).sum()
    )
    values = build_values(rewrite.graph, n=2)
    rewrite.recover(values, np.random.default_rng(0))
    assert any((values["n"].reshape(2, 2) == table).all() for table in feasible_tables)


def test_sum_without_linear_term_raises():
    with pytest.raises(BugsError, match="the observed sum y cannot be solved"):
        eliminate_equality_constraints(build_graph("a ~ dnorm(0, 1); b ~ dnorm(0, 1); y ~ dsum(exp(a), exp(b))", y=3))


def test_contradictory_sums_raise():
    with pytest.raises(BugsError, match="is not the sum of its terms"):
        eliminate_equality_constraints(
            build_graph("a ~ dpois(1); b ~ dpois(1); y ~ dsum(a, b); z ~ dsum(b, a)", y=3, z=4)
        )
