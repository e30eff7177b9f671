"""Rerolling preserves the log density, and recovery returns the original latent values."""

import numpy as np
import pytest

from bugs2pymc import semantics
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.graph import Role
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.transforms.simplification.reroll import reroll_statements

REPETITION_COUNT = 32
STATEMENT_TEMPLATES = {
    "scalars": "t{i} ~ dnorm(mu, {i})  y[{i}] ~ dnorm(t{i}, 2)",
    "elements": "t[{i}] ~ dnorm(mu * {i}, 1)  y[{i}] ~ dt(t[{i}], 2, 4)",
    "scalar data": "m{i} <- exp(mu) + y[{i}]  d{i} ~ dgamma(m{i}, m{i})",
    "bounds": "t{i} ~ dnorm(mu, 1) T(-{i}, {i} + 1)  y[{i}] ~ dnorm(t{i}, 1) T(, 9 + mu)",
    "random indices": "z{i} ~ dcat(c(1, {i}))  m[{i}] <- y[z{i}] * mu  d{i} ~ dnorm(m[{i}], 1)",
    "vectors": "v[{i}, 1:2] ~ dmnorm(c(mu, {i}), P)  y[{i}] ~ dnorm(inprod(v[{i}, ], P[1, ]), 1)",
    "neighbours": "t{i} ~ dnorm(mu, 1)  y[{i}] ~ dnorm(t{i} - t{next}, 1)",
    "two distributions": "t{i} ~ {distribution}(mu, 1)  y[{i}] ~ dnorm(t{i}, 1)",
}


def compute_log_density(graph, values):
    compute_variables(graph, values)
    return sum(evaluate_expr(statement.log_density, values).sum(axis=1) for statement in get_density_statements(graph))


@pytest.mark.parametrize("template", STATEMENT_TEMPLATES.values(), ids=STATEMENT_TEMPLATES)
def test_rerolling_preserves_density_and_latent_values(template):
    rng = np.random.default_rng(1)
    lines = (
        template.format(i=i, next=i % REPETITION_COUNT + 1, distribution=["dnorm", "dlogis"][i % 2])
        for i in range(1, REPETITION_COUNT + 1)
    )
    data = {"y": rng.random(REPETITION_COUNT), "P": [[2, 1], [1, 2]]} | {
        f"d{i}": i / 9 for i in range(1, REPETITION_COUNT + 1)
    }
    graph = semantics.load_model("model { mu ~ dnorm(0, 1)\n" + "\n".join(lines) + "}", data).graph
    rewrite = reroll_statements(graph)
    assert len(rewrite.graph.statements) <= 5

    old_values, new_values = ValueStore(graph, 3), ValueStore(rewrite.graph, 3)
    for statement in graph.get_stochastic(Role.LATENT):
        shape = (3, *statement.target.flat_indices.shape)
        value = rng.integers(1, 3, shape) if statement.distribution.family.is_discrete else rng.random(shape)
        old_values.store_value(statement.target, value)
        new_values.store_value(statement.target, value)
    rewrite.forward_map(new_values)
    for name in old_values.arrays.keys() - rewrite.graph.definitions.keys():
        del new_values.arrays[name]
    expected = compute_log_density(graph, old_values)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(compute_log_density(rewrite.graph, new_values), expected)
    rewrite.recover(new_values, rng)
    for statement in graph.get_stochastic(Role.LATENT):
        np.testing.assert_array_equal(
            evaluate_expr(statement.target, new_values), evaluate_expr(statement.target, old_values)
        )
