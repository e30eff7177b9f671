"""Without its scores, a factor model has the multivariate normal density, and they are drawn from their conditional."""

import numpy as np
import pytest
from scipy import stats

from bugs2pymc import semantics
from bugs2pymc.analysis.dependencies import get_log_density_term
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.sampling.planning import Planner
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.marginalization.factor_scores import marginalize_scores

MODEL = """model {
  for (i in 1:n) {
    ability[i] ~ dnorm(0, 2)
    skill[i] ~ dnorm(slope * ability[i], 1)
    for (j in 1:3) { y[i, j] ~ dnorm(intercept + loading[j] * skill[i] + (j - 1) * ability[i], tau) }
  }
  for (j in 1:3) { loading[j] ~ dunif(-9, 9) }
  intercept ~ dflat(); slope ~ dflat(); tau ~ dunif(0, 18)
}"""
PARAMETERS = {"intercept": 0.4, "slope": -0.7, "tau": 1.6, "loading": np.array([1.0, 0.5, -2.0])}
LOADINGS = np.c_[np.arange(3), PARAMETERS["loading"]]
SCORE_COVARIANCE = np.array([[0.5, -0.35], [-0.35, 1.245]])
COVARIANCE = LOADINGS @ SCORE_COVARIANCE @ LOADINGS.T + np.eye(3) / 1.6


def build_values(y, draw_count, model=MODEL, **data):
    graph = semantics.load_model(model, {"n": len(y), "y": y, **data}).graph
    rewrite = marginalize_scores(pipeline.legalize(graph)[-1].graph)
    values = ValueStore(rewrite.graph, draw_count)
    for name, value in PARAMETERS.items():
        values[name][:] = value
    return rewrite, values


def compute_log_density(graph, values):
    compute_variables(graph, values)
    return sum(evaluate_expr(get_log_density_term(s), values).sum() for s in get_density_statements(graph))


@pytest.mark.parametrize("missing_count", [0, 2])
def test_density_is_multivariate_normal(missing_count):
    y = np.random.default_rng(0).normal(size=(40, 3))
    y[range(missing_count), range(missing_count)] = np.nan
    rewrite, values = build_values(y, 1)
    expected = sum(
        stats.multivariate_normal.logpdf(row[mask] - 0.4, cov=COVARIANCE[np.ix_(mask, mask)])
        for row, mask in zip(y, ~np.isnan(y), strict=True)
    )
    np.testing.assert_allclose(compute_log_density(rewrite.graph, values), expected - 4 * np.log(18))


def test_missing_indicator_with_a_child_keeps_its_density():
    complete_y = np.random.default_rng(0).normal(size=(40, 3))
    y = complete_y.copy()
    y[0, 0] = np.nan
    model = MODEL.replace("slope ~", "count ~ dpois(exp(y[1, 1])); slope ~")
    rewrite, values = build_values(y, 1, model, count=2)
    values["y"][:, 0] = complete_y[0, 0]
    expected = stats.multivariate_normal.logpdf(complete_y - 0.4, cov=COVARIANCE).sum()
    expected += stats.poisson.logpmf(2, np.exp(complete_y[0, 0])) - 4 * np.log(18)
    np.testing.assert_allclose(compute_log_density(rewrite.graph, values), expected)


def test_scores_are_drawn_from_their_conditional():
    y = np.random.default_rng(0).normal(size=(40, 3))
    rewrite, values = build_values(y, 20_000)
    rewrite.recover(values, np.random.default_rng(1))
    gain = SCORE_COVARIANCE @ LOADINGS.T @ np.linalg.inv(COVARIANCE)
    draws = np.array([values["ability"][:, 7], values["skill"][:, 7]])
    np.testing.assert_allclose(draws.mean(axis=1), gain @ (y[7] - 0.4), atol=0.01)
    np.testing.assert_allclose(np.cov(draws), SCORE_COVARIANCE - gain @ LOADINGS @ SCORE_COVARIANCE, atol=0.005)


@pytest.mark.parametrize(("coefficient", "is_factor_model"), [("loading[j]", True), ("j", False)])
def test_planner_integrates_scores_and_not_random_effects(coefficient, is_factor_model):
    text = MODEL.replace("loading[j] * ", f"{coefficient} * ").replace("slope * ", "slope + ")
    graph = semantics.load_model(text, {"n": 2000, "y": np.random.default_rng(0).normal(size=(2000, 3))}).graph
    transforms = [rewrite.transform for rewrite in Planner(graph).build_plan().rewrites]
    assert (marginalize_scores in transforms) == is_factor_model
