"""Row deduplication preserves the log density."""

import numpy as np
import pytest
from scipy import special, stats

from bugs2pymc.ir.editing import find_distinct_rows
from bugs2pymc.ir.graph import Role
from bugs2pymc.transforms.simplification.deduplication import deduplicate_rows
from tests.transforms.marginalization.test_discrete_marginalization import (
    build_graph,
    build_values,
    compute_log_density,
)

RNG = np.random.default_rng(0)
GROUP, DOSE, Y = RNG.integers(1, 4, 400), RNG.integers(0, 2, 400), RNG.integers(0, 2, 400)
LINEAR_PREDICTOR = "for (g in 1:3) { a[g] ~ dflat() }; for (i in 1:400) { eta[i] <- a[group[i]] + dose[i] }\n"
A = np.array([-1, 0.2, 0.5])
ETA = A[GROUP - 1] + DOSE


def count_statement_rows(graph, name):
    return sum(
        statement.iterations.row_count
        for statement in graph.statements
        if getattr(statement, "target", statement).name == name
    )


def test_distinct_rows_are_ordered_by_first_occurrence():
    table = RNG.integers(-2, 2, (500, 3)) / 2
    first_rows, row_classes = find_distinct_rows([table[:, :2], np.ones(1), table[:, 2]], 500)
    assert np.array_equal(first_rows, np.sort(np.unique(table, axis=0, return_index=True)[1]))
    assert np.array_equal(table[first_rows[row_classes]], table)


def test_equal_observations_are_deduplicated_through_deterministics():
    text = LINEAR_PREDICTOR + "for (i in 1:400) { logit(p[i]) <- eta[i]; y[i] ~ dbern(p[i]) }"
    new_graph = deduplicate_rows(build_graph(text, group=GROUP, dose=DOSE, y=Y)).graph
    assert [count_statement_rows(new_graph, name) for name in ("eta", "p", "y")] == [6, 6, 12]
    assert compute_log_density(new_graph, build_values(new_graph, {"a": A}))[0] == pytest.approx(
        stats.bernoulli.logpmf(Y, special.expit(ETA)).sum()
    )


def test_distinct_observations_share_common_subexpressions():
    y = RNG.normal(size=400)
    new_graph = deduplicate_rows(
        build_graph(LINEAR_PREDICTOR + "for (i in 1:400) { y[i] ~ dnorm(eta[i], 1) }", group=GROUP, dose=DOSE, y=y)
    ).graph
    assert [count_statement_rows(new_graph, name) for name in ("eta", "y")] == [6, 400]
    assert compute_log_density(new_graph, build_values(new_graph, {"a": A}))[0] == pytest.approx(
        stats.norm.logpdf(y, ETA).sum()
    )


def test_rows_read_by_latent_statements_and_random_indices_are_kept():
    text = """for (i in 1:400) { doubled[i] <- 2 * eta[i]; u[i] ~ dnorm(eta[i], 1)
    y[i] ~ dnorm(u[i] + doubled[round(k)], 1) }
    k ~ dunif(1, 400)"""
    graph = build_graph(LINEAR_PREDICTOR + text, group=GROUP, dose=DOSE, y=Y)
    new_graph = deduplicate_rows(graph).graph
    assert new_graph.get_stochastic(Role.LATENT) == graph.get_stochastic(Role.LATENT)
    expected = stats.norm.logpdf(0.3, ETA).sum() + stats.norm.logpdf(Y, 0.3 + 2 * ETA[376]).sum() - np.log(399)
    assert compute_log_density(new_graph, build_values(new_graph, {"a": A, "u": 0.3, "k": 377}))[0] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("y", [[1] * 20, np.arange(100) // 1.2], ids=["few rows", "few repeats"])
def test_unprofitable_deduplication_is_skipped(y):
    assert deduplicate_rows(build_graph("for (i in 1:length(y)) { y[i] ~ dpois(m) }; m ~ dexp(1)", y=y)) is None
