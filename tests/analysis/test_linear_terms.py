"""The linear terms of an expression add up to its value."""

import numpy as np
import pytest

from bugs2pymc import semantics
from bugs2pymc.analysis.affine import build_elementwise_term
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.analysis.linear_terms import expand_linear_terms
from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.ir.expressions import FlatAccess
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr

DATA = {"y": [0.1, 0.5], "X": [[1.0, 0.0, 2.0], [-1.0, 3.0, 0.5]]}


def expand_mean(definition):
    text = f"""model {{
      for (j in 1:3) {{ b[j] ~ dnorm(0, 1); g[j] ~ dnorm(0, 1); gb[j] <- g[j] * b[j] }}
      for (i in 1:2) {{ y[i] ~ dnorm(mu[i], 1); for (j in 1:3) {{ G[i, j] <- exp(g[j] * X[i, j]) }} }}
      {definition}
    }}"""
    graph = semantics.load_model(text, DATA).graph
    dependents = find_descendants(graph, [FlatAccess("b", np.arange(3))], is_deterministic)
    root = build_elementwise_term(FlatAccess("mu", np.arange(2)), np.arange(2))
    return graph, expand_linear_terms(graph, [root], dependents)


@pytest.mark.parametrize(
    "definition",
    [
        "mu <- X %*% b",
        "mu <- G %*% gb",
        "mu <- b %*% t(G)",
        "for (i in 1:2) { mu[i] <- inprod(X[i, ], gb) + 2 * log(G[i, 1]) - 3 }",
        "for (i in 1:2) { mu[i] <- (b[i] - g[1] * (g[2] - X[i, 2] * g[3])) / G[i, 3] + mean(gb) }",
    ],
)
def test_terms_add_up_to_the_expression(definition):
    graph, terms = expand_mean(definition)
    values = ValueStore(graph)
    values["b"][:], values["g"][:] = np.random.default_rng(0).normal(size=(2, 3))
    compute_variables(graph, values)
    total = np.zeros(2)
    for term in terms:
        product = term.weights * (evaluate_expr(term.variable, values)[0] if term.variable else 1)
        for factor in term.factors:
            assert not find_descendants(graph, [FlatAccess("b", np.arange(3))]).intersects(factor.expr)
            table = evaluate_expr(factor.expr, values)[0]
            product = product * table.reshape(len(table), -1)[factor.row_indices % len(table), factor.entry_indices]
        np.add.at(total, term.form_indices, product)
    np.testing.assert_allclose(total, values["mu"][0])


@pytest.mark.parametrize("mean", ["b[i] * gb[3]", "g[i] / b[i]", "exp(b[i])"])
def test_nonlinear_expression_has_no_terms(mean):
    assert expand_mean(f"for (i in 1:2) {{ mu[i] <- {mean} }}")[1] is None
