"""BUGS models through planning, compiling and sampling, against enumeration, quadrature and closed forms."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats

import bugs2pymc
from bugs2pymc import semantics
from bugs2pymc.errors import BugsError
from bugs2pymc.sampling import cut
from bugs2pymc.sampling.compound.plan import plan_steps
from bugs2pymc.sampling.steps.enumeration import Enumeration
from bugs2pymc.sampling.steps.multi_site import MultiSiteMoves
from bugs2pymc.sampling.steps.nuts import Nuts
from bugs2pymc.sampling.steps.slice_sampling import SliceSampling
from bugs2pymc.transforms import pipeline
from tests.sampling.compound.checks import assert_mean, sample_model


def plan_model_steps(model, data=None, **options):
    """Plan steps without marginalization, so that small models exercise each step kind."""
    return plan_steps(pipeline.legalize(semantics.load_model(model, data).graph)[-1].graph, **options)


def summarize_batches(step_plan):
    """Return the method and the node count of each step that claims nodes, and whether it reads local terms."""
    return [
        (type(step.method), len(step.assignment.nodes), bool(step.output_arrays))
        for step in step_plan.steps
        if len(step.assignment.nodes) and not step.method.is_default
    ]


@pytest.mark.parametrize(
    ("mean", "slice_node"),
    [
        ("a + b * x[i]", None),
        ("a + b * step(x[i] - 2)", None),
        ("ifelse(x[i] > 2, a, b) + dpois(2, exp(a))", None),
        ("a * step(x[i] - b)", "b"),
        ("ifelse(a > 0, b, x[i])", "a"),
        ("b * x[1 + step(a)]", "a"),
        ("b + interp.lin(a, x[], x[])", None),
        ("b + interp.lin(a, grid[], grid[])", "a"),
    ],
)
def test_only_discontinuous_nodes_get_slice_steps(mean, slice_node):
    model = f"model {{ a ~ dnorm(0, 1)  b ~ dnorm(0, 1)  for (i in 1:3) {{ y[i] ~ dnorm({mean}, 1) }} }}"
    steps = plan_model_steps(model, {"x": [1, 2, 3], "y": [0, 1, 2], "grid": np.arange(100)})
    assert (
        steps is None
        if slice_node is None
        else steps.descriptions[0].endswith(f"not differentiable in them: {slice_node}")
    )


def test_discontinuity_in_one_element_leaves_other_elements_to_nuts():
    model = "model { for (j in 1:3) { b[j] ~ dnorm(0, 1) }  m <- 2 * b  y ~ dnorm(m[1] + m[3] * step(m[2]), 1) }"
    steps = plan_model_steps(model, {"y": 1})
    nodes = {type(step.method): (step.assignment.nodes - steps.context.offsets["b"]).tolist() for step in steps.steps}
    assert nodes[SliceSampling] == [1]
    assert nodes[Nuts] == [0, 2]


def test_independent_indicators_update_simultaneously_and_coupled_ones_sequentially():
    priors = "for (j in 1:30) { z[j] ~ dbern(0.5) }"
    independent_plan = plan_model_steps(
        f"model {{ {priors}  m <- 2 * z  for (j in 1:30) {{ y[j] ~ dnorm(m[j], 1) }} }}", {"y": np.ones(30)}
    )
    assert summarize_batches(independent_plan) == [(Enumeration, 30, True)]
    assert len(independent_plan.exports) == 2  # the terms of z and of y
    coupled_plan = plan_model_steps(f"model {{ {priors}  y ~ dnorm(sum(z), 1) }}", {"y": 3})
    assert summarize_batches(coupled_plan) == [(Enumeration, 30, False)]
    assert coupled_plan.exports == ()


def test_a_count_that_bounds_a_continuous_node_is_not_updated_from_local_terms():
    model = "model { for (j in 1:30) { n[j] ~ dpois(3)  u[j] ~ dunif(0, 1 + n[j])  y[j] ~ dnorm(u[j], 1) } }"
    assert summarize_batches(plan_model_steps(model, {"y": np.ones(30)})) == [(SliceSampling, 30, False)]


def test_planning_imports_no_numba():
    model = "model { a ~ dnorm(0, 1)  y ~ dnorm(step(a), 1) }"
    script = f"import sys, bugs2pymc; print(bugs2pymc.check({model!r}, dict(y=1)), 'numba' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "slice steps" in output
    assert output.endswith("False\n")


def test_local_updates_of_markov_chain_match_forward_backward():
    model = """model {
        z[1] ~ dcat(start[])
        for (t in 2:40) { z[t] ~ dcat(move[z[t - 1], ]) }
        for (t in 1:40) { y[t] ~ dnorm(z[t], 1) }
    }"""
    transition_matrix = np.array([[0.6, 0.4, 0], [0.2, 0.5, 0.3], [0.3, 0, 0.7]])
    data = {"start": np.ones(3) / 3, "move": transition_matrix, "y": np.random.default_rng(0).normal(2, 1, 40)}
    local_methods = {type(step.method) for step in plan_model_steps(model, data).steps if step.output_arrays}
    assert local_methods == {Enumeration, MultiSiteMoves}
    emission_density = stats.norm.pdf(data["y"][:, None], [1, 2, 3])
    forward_messages, backward_messages = emission_density.copy(), np.ones((40, 3))
    for t in range(1, 40):
        forward_messages[t] *= forward_messages[t - 1] @ transition_matrix
        backward_messages[-t - 1] = transition_matrix @ (emission_density[-t] * backward_messages[-t])
    expected = forward_messages * backward_messages / (forward_messages * backward_messages).sum(axis=1, keepdims=True)
    assert_mean(sample_model(model, data, method="gibbs").draws("z"), expected @ [1, 2, 3])


def test_local_slice_updates_of_bounded_nodes_match_quadrature():
    model = """model { for (i in 1:24) {
        u[i] ~ dbeta(2, 3)  v[i] ~ dgamma(2, 1)  y[i] ~ dnorm(round(4 * u[i]), 1)  w[i] ~ dnorm(trunc(v[i]), 1)
    } }"""
    data = {"y": np.linspace(0, 4, 24), "w": np.linspace(0, 4, 24)}
    assert summarize_batches(plan_model_steps(model, data)) == [(SliceSampling, 48, True)]
    fit = sample_model(model, data)
    unit_grid = (np.arange(40_000) + 0.5) / 40_000
    for name, grid, prior, mean in (
        ("u", unit_grid, stats.beta(2, 3), np.floor(4 * unit_grid + 0.5)),
        ("v", 20 * unit_grid, stats.gamma(2), np.floor(20 * unit_grid)),
    ):
        weights = prior.pdf(grid) * stats.norm.pdf(data["y"][:, None], mean)
        assert_mean(fit.draws(name), weights @ grid / weights.sum(axis=1))


def test_selection_indicators_match_enumeration():
    model = """model {
        for (j in 1:4) { g[j] ~ dbern(0.3)  b[j] ~ dnorm(0, 1)  beta[j] <- g[j] * b[j] }
        for (i in 1:30) { y[i] ~ dnorm(inprod(X[i, ], beta[]), 1) }
        for (j in 1:20) { spare[j] ~ dbern(0.5) }
        total ~ dnorm(sum(spare[]) + 1.0E-9 * sum(g[]), 1)
    }"""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(30, 4))
    y = X @ [0.5, 0.35, 0, 0] + rng.normal(size=30)
    configurations = np.array(list(itertools.product([0, 1], repeat=4)))
    log_evidence = [stats.multivariate_normal(cov=np.eye(30) + X * g @ X.T).logpdf(y) for g in configurations]
    weights = special.softmax(log_evidence + configurations.sum(axis=1) * special.logit(0.3))
    fit = sample_model(model, {"X": X, "y": y, "total": 10}, monitor="g")
    assert any("Gibbs steps: g" in description for description in fit.plan)
    assert_mean(fit.draws("g"), weights @ configurations)


def test_metropolis_correction_enforces_global_constraint():
    model = "model { for (i in 1:250) { z[i] ~ dbern(0.3) }  above ~ dinterval(sum(z[]), 80)  total <- sum(z[]) }"
    assert (Enumeration, 250, True) in summarize_batches(plan_model_steps(model, {"above": 1}))
    fit = sample_model(model, {"above": 1}, method="gibbs", monitor="total", ess=1000, inits={"z": np.ones(250)})
    assert_mean(fit.draws("total"), stats.binom(250, 0.3).expect(lb=81, conditional=True))


def test_indicators_with_fixed_total_match_enumeration():
    model = "model { for (i in 1:5) { z[i] ~ dbern(p[i]) }  one ~ dbern(equals(sum(z[]), 2)) }"
    p = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    configurations = np.array([z for z in itertools.product([0, 1], repeat=5) if sum(z) == 2])
    fit = sample_model(model, {"p": p, "one": 1}, method="gibbs")
    assert_mean(fit.draws("z"), special.softmax(configurations @ special.logit(p)) @ configurations)


def test_sparse_table_with_fixed_margins_matches_enumeration():
    model = """model { for (i in 1:3) {
        for (j in 1:3) { x[i, j] ~ dpois(rate[i, j]) }
        rows[i] ~ dsum(x[i, 1], x[i, 2], x[i, 3])  columns[i] ~ dsum(x[1, i], x[2, i], x[3, i])
    } }"""
    rate = np.array([[1, 2, 3], [3, 1, 2], [1, 1, 4]])
    tables = np.array([np.eye(3)[list(order)] for order in itertools.permutations(range(3))])
    weights = special.softmax((tables * np.log(rate)).sum(axis=(1, 2)))
    fit = sample_model(model, {"rate": rate, "rows": np.ones(3), "columns": np.ones(3)}, method="gibbs", ess=1000)
    assert_mean(fit.draws("x"), np.tensordot(weights, tables, 1))


# cut()


def test_consecutive_cuts_block_feedback():
    model = """model {
        a ~ dnorm(0, 1)  x ~ dnorm(a, 3)
        b ~ dnorm(0, 0.01)  y ~ dnorm(cut(a) + b, 10000)
        for (i in 1:2) { c[i] ~ dnorm(0, 1)  z[i] ~ dnorm(cut(i * b) + c[i], 1) }
    }"""
    fit = sample_model(model, {"x": 2, "y": 10, "z": [0, 1]}, ess=2000)
    a, b, c = (fit.draws(name) for name in "abc")
    assert_mean(a, 1.5)
    assert_mean((a - 1.5) ** 2, 0.25)
    # Given a, b has an sd of 0.01 while a has one of 0.5: each draw must have travelled to its own conditional.
    assert_mean((b - (10 - a) * 10000 / 10000.01) ** 2 * 10000.01, 1)
    assert_mean((c - ([0, 1] - b[..., None] * [1, 2]) / 2) ** 2, 0.5)


def test_cut_of_discrete_node_is_compatible_with_marginalization():
    model = """model {
        k ~ dbern(0.5)  x ~ dnorm(k, 1)
        k.cut <- cut(k)
        z ~ dbern(0.3)  y ~ dnorm(level[k.cut + 1] + 2 * z, 1)
    }"""
    fit = sample_model(model, {"x": 1, "y": 3, "level": [0, 3]}, monitor="k,z")
    k = special.expit(0.5)
    z = special.expit(special.logit(0.3) + stats.norm.logpdf(3, [2, 5]) - stats.norm.logpdf(3, [0, 3]))
    assert_mean(fit.draws("k"), k)
    assert_mean(fit.draws("z"), z @ [1 - k, k])


def test_cut_without_downstream_evidence_is_identity():
    graph = semantics.load_model("model { a ~ dnorm(0, 1)  x ~ dnorm(a, 1)  new ~ dnorm(cut(a), 1) }", {"x": 1}).graph
    assert not cut.has_cut(graph)


def test_cut_bypassed_by_another_path_is_rejected():
    model = "model {\n a ~ dnorm(0, 1)  tau ~ dgamma(1, 1)  x ~ dnorm(a, tau)\n y ~ dnorm(cut(a), tau) }"
    with pytest.raises(BugsError, match=r"(?s)does not split the model into stages.*:3:"):
        bugs2pymc.check(model, {"x": 1, "y": 2})


def test_data_that_constrain_cut_value_are_rejected():
    model = "model { a ~ dunif(0, 5)  y ~ dunif(0, cut(a)) }"
    with pytest.raises(BugsError, match="nothing after a cut can rule out"):
        bugs2pymc.sample(model, {"y": 2}, seed=1)


def test_slice_steps_with_random_bounds_match_quadrature():
    model = """model {
      low ~ dunif(0, 3)  high ~ dunif(low, 4)
      for (i in 1:2) { t[i] ~ dunif(low, high)  y[i] ~ dnorm(t[i] + step(t[i] - 2), 4) }
    }"""
    fit = sample_model(model, {"y": [1.2, 3.1]}, monitor="low, high")
    grid = np.arange(1601) / 400
    midpoints = grid[1:] - 1 / 800
    cumulative_masses = [np.r_[0, stats.norm(midpoints + (midpoints > 2), 0.5).pdf(y).cumsum()] for y in (1.2, 3.1)]
    lower_index, upper_index = np.triu_indices(len(grid), 1)
    weights = np.prod(
        [(mass[upper_index] - mass[lower_index]) / (upper_index - lower_index) for mass in cumulative_masses], axis=0
    )
    weights *= (grid[lower_index] < 3) / (4 - grid[lower_index])
    for name, index in (("low", lower_index), ("high", upper_index)):
        assert_mean(fit.draws(name).reshape(4, -1), np.average(grid[index], weights=weights))
