"""Integration over units, against SciPy's quadrature and enumeration."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import integrate, special, stats

from bugs2pymc import semantics
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.ir.graph import Potential
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.patterns.units import find_unit_families
from bugs2pymc.sampling.compiled_table import CompiledTable
from bugs2pymc.sampling.planning import Planner
from bugs2pymc.transforms.marginalization.units.transform import marginalize_units

HETEROGENEITY_MODEL = """model {
  psi ~ dunif(0, 1); sigma ~ dunif(0, 20)
  for (i in 1:45) { z[i] ~ dbern(psi); e[i] ~ dnorm(-1, 1 / sigma^2); y[i] ~ dbin(z[i] * ilogit(e[i]), 4) }
}"""
HETEROGENEITY_DATA = {"y": [0] * 30 + [1] * 12 + [3] * 3}
TRAPS = np.array([[1.2, 1.0], [2.9, 1.4], [2.1, 2.8]])
SPATIAL_MODEL = """model {
  psi ~ dunif(0, 1); sigma ~ dunif(0, 3)
  for (k in 1:2) { for (i in 1:30) { s[k, i] ~ dunif(0, 4) } }
  for (i in 1:30) { z[i] ~ dbern(psi) }
  for (j in 1:3) { for (i in 1:30) {
    y[j, i] ~ dpois(2 * z[i] * exp(-((s[1, i] - X[j, 1])^2 + (s[2, i] - X[j, 2])^2) / sigma^2))
  } }
}"""
SPATIAL_DATA = {"X": TRAPS, "y": np.eye(3, 30)}


def build_values(graph, **draws):
    values = ValueStore(graph, len(draws["psi"]))
    for name, value in draws.items():
        values[name][:, 0] = value
    return values


def tune_rewrite(graph, **draws):
    rewrite = marginalize_units(graph, CompiledTable)
    pilot_draws = SimpleNamespace(values=build_values(rewrite.graph, **draws))
    arguments = rewrite.tuner.update_arguments(pilot_draws)[marginalize_units]
    return marginalize_units(graph, CompiledTable, **arguments), arguments["rules"]


def compute_integrated_density(graph, **draws):
    values = build_values(graph, **draws)
    compute_variables(graph, values)
    (potential,) = (statement for statement in graph.statements if isinstance(statement, Potential))
    return evaluate_expr(potential.value, values).sum(axis=1)


def integrate_effect(count, sigma, upper=np.inf):
    def compute_integrand(e):
        return stats.binom.pmf(count, 4, special.expit(e)) * stats.norm.pdf(e, -1, sigma)

    return integrate.quad(compute_integrand, -np.inf, upper)[0]


def test_tuner_refines_the_rule_for_a_wide_effect():
    graph = semantics.load_model(HETEROGENEITY_MODEL, HETEROGENEITY_DATA).graph
    rewrite, _ = tune_rewrite(graph, psi=[0.6, 0.7], sigma=[6.0, 9.0])
    expected = 30 * np.log(0.3 + 0.7 * integrate_effect(0, 9)) + 12 * np.log(0.7 * integrate_effect(1, 9))
    assert compute_integrated_density(rewrite.graph, psi=[0.7], sigma=[9.0]) == pytest.approx(expected, abs=0.005)


def test_tuner_finds_a_peak_between_the_nodes_of_two_coarse_grids():
    text = """model {
      psi ~ dunif(0, 1)
      for (i in 1:100) { z[i] ~ dbern(psi); s[i] ~ dunif(0, 100); y[i] ~ dbern(z[i] * exp(-(s[i] - 50)^2)) }
    }"""
    rewrite, _ = tune_rewrite(semantics.load_model(text, {"y": np.zeros(100)}).graph, psi=[0.4, 0.7])
    expected = 100 * np.log(1 - 0.6 * np.sqrt(np.pi) / 100)
    assert compute_integrated_density(rewrite.graph, psi=[0.6]) == pytest.approx(expected, abs=0.005)


def test_recovered_units_have_their_exact_conditional():
    rewrite = marginalize_units(semantics.load_model(HETEROGENEITY_MODEL, HETEROGENEITY_DATA).graph, CompiledTable)
    values = build_values(rewrite.graph, psi=[0.6] * 3000, sigma=[1.5] * 3000)
    rewrite.recover(values, np.random.default_rng(0))
    z, e, missed = values["z"], values["e"], 0.6 * integrate_effect(0, 1.5)
    assert (z[:, 30:42] == 1).all() and len(np.unique(e[:, :42])) == 42 * 3000
    assert stats.binomtest(int(z[:, :30].sum()), 30 * 3000, missed / (0.4 + missed)).pvalue > 0.001
    assert z[:, :30].sum(axis=1).var() == pytest.approx(30 * 0.4 * missed / (0.4 + missed) ** 2, rel=0.1)
    for count, draws in ((0, e[:, :30][z[:, :30] == 1]), (1, e[:, 30:42].ravel())):
        probability = integrate_effect(count, 1.5, -1.5) / integrate_effect(count, 1.5)
        assert stats.binomtest(int((draws < -1.5).sum()), len(draws), probability).pvalue > 0.001


def test_compressed_rule_is_accurate_at_other_draws():
    graph = semantics.load_model(SPATIAL_MODEL, SPATIAL_DATA).graph
    rewrite, (rule,) = tune_rewrite(graph, psi=[0.7, 0.9, 0.8], sigma=[0.3, 0.4, 0.35])
    assert len(rule.node_indices) <= 48

    def compute_miss_probability(x, y):
        return np.exp(-2 * np.exp(-((TRAPS - [x, y]) ** 2).sum(axis=1) / 0.43**2).sum()) / 16

    expected = 27 * np.log(0.25 + 0.75 * integrate.dblquad(compute_miss_probability, 0, 4, 0, 4, epsabs=1e-7)[0])
    assert compute_integrated_density(rewrite.graph, psi=[0.75], sigma=[0.43]) == pytest.approx(expected, abs=0.005)


def test_pixels_match_enumeration():
    text = """model {
      psi ~ dunif(0, 1); slope ~ dnorm(0, 1)
      for (g in 1:60) { weight[g] <- exp(slope * x[g]) }
      for (i in 1:20) {
        z[i] ~ dbern(psi); s[i] ~ dcat(weight[])
        for (j in 1:2) { y[i, j] ~ dbin(z[i] * exp(-abs(x[s[i]] - j)), 3) }
      }
    }"""
    x, y = np.linspace(0, 4, 60), np.array([[2, 0], [0, 1], [2, 0]] + [[0, 0]] * 17)
    rewrite = marginalize_units(semantics.load_model(text, {"x": x, "y": y}).graph, CompiledTable)
    prior = special.softmax(0.5 * x)
    present = 0.4 * prior * stats.binom.pmf(y[:, None], 3, np.exp(-abs(x[:, None] - [1, 2]))).prod(axis=2)
    joint = present + 0.6 * prior * ~y.any(axis=1, keepdims=True)
    expected = np.log(joint.sum(axis=1)).sum()
    assert compute_integrated_density(rewrite.graph, psi=[0.4], slope=[0.5]) == pytest.approx(expected, abs=1e-9)
    values = build_values(rewrite.graph, psi=[0.4] * 4000, slope=[0.5] * 4000)
    rewrite.recover(values, np.random.default_rng(0))
    means = joint @ np.arange(1, 61) / joint.sum(axis=1)
    assert (abs(values["s"].mean(axis=0) - means) < 4 * values["s"].std(axis=0) / 4000**0.5).all()
    assert values["z"][:, 3:].mean() == pytest.approx(present[3].sum() / joint[3].sum(), abs=0.007)


@pytest.mark.parametrize(
    ("predictor", "family_sizes"),
    [("e[i]", [40]), ("e[i] + b * x[i]", [30, 10]), ("e[i] + b * i", []), ("e[i] - mean(e[])", [])],
)
def test_families_hold_only_equal_and_independent_units(predictor, family_sizes):
    text = f"""model {{
      b ~ dnorm(0, 1)
      for (i in 1:40) {{ e[i] ~ dnorm(b, 1); logit(p[i]) <- {predictor}; y[i] ~ dbin(p[i], 3 + 0 * x[i]) }}
    }}"""
    graph = semantics.load_model(text, {"y": np.arange(40) % 3, "x": [0] * 30 + [1] * 10}).graph
    assert [family.unit_count for family in find_unit_families(graph)] == family_sizes


@pytest.mark.parametrize(("gate", "is_integrated"), [("z[i]", True), ("1", False)])
def test_planner_integrates_augmented_units_and_not_a_mixed_model(gate, is_integrated):
    text = HETEROGENEITY_MODEL.replace("1:45", "1:450").replace("z[i] *", f"{gate} *")
    graph = semantics.load_model(text, {"y": HETEROGENEITY_DATA["y"] * 10}).graph
    assert Planner(graph).candidates[0].is_default != is_integrated


def test_remaining_units_are_not_taken_for_variable_selection():
    text = HETEROGENEITY_MODEL.replace("1:45", "1:406").replace("dbern(psi)", "dbin(psi, 1)")
    plan = Planner(semantics.load_model(text, {"y": [0] * 400 + [1, 1, 2, 2, 3, 4]}).graph).build_plan()
    assert not plan.candidate.is_default and plan.steps is None
