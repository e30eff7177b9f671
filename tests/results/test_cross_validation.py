"""Cross-validation of latent-variable models, against exact refits: the posterior without each unit, on a grid."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bugs2pymc
from bugs2pymc import BugsError, TrustWarning
from bugs2pymc.results.pointwise.importance import smooth_weights
from tests.results.exact_fits import build_exact_fit, create_rng

pytestmark = pytest.mark.filterwarnings("error")

UNIT_GRID = np.linspace(0, 1, 121)[1::2]  # midpoints
FIRST_GRID, SECOND_GRID = (axis.ravel() for axis in np.meshgrid(UNIT_GRID, UNIT_GRID))
OCCUPANCY_MODEL = """model { psi ~ dunif(0, 1)\n p ~ dunif(0, 1)
  for (i in 1:30) { z[i] ~ dbern(psi)\n for (j in 1:3) { y[i, j] ~ dbern(z[i] * p) } } }"""
DETECTIONS = create_rng().binomial(1, 0.5 * (np.arange(30) < 18)[:, None], (30, 3))


def compute_exact_elpd(log_likelihoods):
    """Return log p(unit | other units), from `log_likelihoods` (unit, grid point) under a prior uniform on the grid."""
    joint = log_likelihoods.sum(axis=0)
    return special.logsumexp(joint) - special.logsumexp(joint - log_likelihoods, axis=1)


def compute_site_likelihood(detections):
    count = detections.sum()
    occupied_likelihood = SECOND_GRID**count * (1 - SECOND_GRID) ** (len(detections) - count)
    return np.log(FIRST_GRID * occupied_likelihood + (1 - FIRST_GRID) * (count == 0))


@pytest.fixture(scope="module")
def occupancy_fit():
    return bugs2pymc.sample(OCCUPANCY_MODEL, {"y": DETECTIONS}, seed=1, ess=3000)


def test_mixture_indicators_are_summed_out():
    text = """model { w ~ dunif(0, 1)\n m ~ dunif(2, 5)
      for (i in 1:20) { z[i] ~ dbern(w)\n y[i] ~ dnorm(m * z[i], 1) } }"""
    y = create_rng().normal(np.repeat([0, 3.5], [12, 8]))
    fit = bugs2pymc.sample(text, {"y": y}, seed=1, ess=3000)
    w, m = FIRST_GRID, 2 + 3 * SECOND_GRID
    log_likelihoods = np.log(w * stats.norm.pdf(y[:, None], m) + (1 - w) * stats.norm.pdf(y[:, None]))
    assert_allclose(fit.loo().elpd_i, compute_exact_elpd(log_likelihoods), atol=0.04)
    assert fit.waic().elpd == pytest.approx(compute_exact_elpd(log_likelihoods).sum(), abs=0.15)
    weights = special.softmax(log_likelihoods.sum(axis=0) - log_likelihoods, axis=1)
    tails = w * stats.norm.sf(y[:, None], m) + (1 - w) * stats.norm.sf(y[:, None])
    assert_allclose(fit.mid_p()["p"], (weights * tails).sum(axis=1), atol=0.01)


def test_occupancy_by_site_and_by_visit(occupancy_fit):
    sites = np.array(list(map(compute_site_likelihood, DETECTIONS)))
    by_site = occupancy_fit.loo(group="i")
    assert by_site.elpd_i["observation"].values[:2].tolist() == ["i=1", "i=2"]
    assert_allclose(by_site.elpd_i, compute_exact_elpd(sites), atol=0.03)
    joint = sites.sum(axis=0)
    expected = [
        special.logsumexp(joint) - special.logsumexp(joint - sites[i] + compute_site_likelihood(np.delete(row, j)))
        for i, row in enumerate(DETECTIONS)
        for j in range(3)
    ]
    assert_allclose(occupancy_fit.loo().elpd_i, expected, atol=0.03)


def test_two_forms_of_a_model_get_one_value(occupancy_fit):
    text = """model { psi ~ dunif(0, 1)\n p ~ dunif(0, 1)\n for (k in 1:30) { z[k] ~ dbern(psi) }
      for (n in 1:90) { q[n] <- z[i[n]] * p\n seen[n] ~ dbern(q[n]) } }"""
    long_fit = bugs2pymc.sample(text, {"seen": DETECTIONS.ravel(), "i": np.repeat(np.arange(30) + 1, 3)}, seed=2)
    for criterion, group in itertools.product(["loo", "waic"], [None, "i"]):
        table = bugs2pymc.compare(wide=occupancy_fit, long=long_fit, criterion=criterion, group=group)
        assert table["elpd_diff"].abs().max() < 0.25


def test_invalid_groups_raise(occupancy_fit):
    with pytest.raises(BugsError, match=r"(?s)group='site' is neither.*counters are i, j"):
        occupancy_fit.loo(group="site")
    with pytest.raises(BugsError, match="refits must be an integer"):
        occupancy_fit.loo(refits=-1)
    transposed_fit = build_exact_fit(
        "model { for (j in 1:30) { for (i in 1:3) { y[j, i] ~ dbern(0.3) } } }", {"y": DETECTIONS}, total=400
    )
    with pytest.raises(BugsError, match="groups the observations differently"):
        bugs2pymc.compare(occupancy_fit, transposed_fit, group="i")


def test_dic_comparison_names_a_penalty_that_exists(occupancy_fit):
    fixed_fit = build_exact_fit(
        "model { for (i in 1:30) { for (j in 1:3) { y[i, j] ~ dbern(0.3) } } }", {"y": DETECTIONS}, total=400
    )
    table = bugs2pymc.compare(occupancy=occupancy_fit, fixed=fixed_fit, criterion="dic")
    deviance = occupancy_fit.draws("deviance")
    assert table["penalty"].tolist() == ["variance", "variance"]
    assert table.loc["occupancy", "DIC"] == pytest.approx(deviance.mean() + deviance.var(axis=1, ddof=1).mean() / 2)


def test_effect_for_each_row_is_integrated_out():
    text = """model { rate ~ dunif(0, 1)\n size ~ dunif(0, 4)
      for (i in 1:25) { mu[i] ~ dgamma(size, rate)\n y[i] ~ dpois(mu[i]) } }"""
    y = create_rng().negative_binomial(1.5, 0.25, 25)
    distribution = stats.nbinom(4 * SECOND_GRID, FIRST_GRID / (1 + FIRST_GRID))
    log_likelihoods = distribution.logpmf(y[:, None])
    rng = create_rng()
    cells = rng.choice(len(FIRST_GRID), 2000, p=special.softmax(log_likelihoods.sum(axis=0)))
    rate, size = FIRST_GRID[cells, None], 4 * SECOND_GRID[cells, None]
    fit = build_exact_fit(text, {"y": y}, total=2000, rate=rate, size=size, mu=rng.gamma(size + y, 1 / (1 + rate)))
    assert_allclose(fit.loo().elpd_i, compute_exact_elpd(log_likelihoods), atol=0.06)
    weights = special.softmax(log_likelihoods.sum(axis=0) - log_likelihoods, axis=1)
    tails = distribution.sf(y[:, None]) + np.exp(log_likelihoods) / 2
    assert_allclose(fit.mid_p()["p"], (weights * tails).sum(axis=1), atol=0.012)


def build_single_parameter_fit(text, data, **latent_sizes):
    """Return a fit in which `s` spans (0.01, 0.99) and the latent nodes to integrate out are all 1."""
    latent_draws = {name: np.ones((40, size)) for name, size in latent_sizes.items()}
    return build_exact_fit(text, data, total=40, s=np.linspace(0.01, 0.99, 40), **latent_draws)


def assert_log_likelihood(fit, compute_expected, group=None, atol=1e-6):
    expected = [compute_expected(s) for s in fit.draws("s").ravel()]
    assert_allclose(fit.log_likelihood(group).values.reshape(40, -1), expected, atol=atol)


def test_correlated_group_effects_are_integrated_out():
    text = """model { s ~ dunif(0, 1)
      for (i in 1:2) { b[i, 1:2] ~ dmnorm(zero, omega / s^2)
        for (j in 1:3) { y[i, j] ~ dnorm(b[i, 1] + b[i, 2] * j, 4) } } }"""
    y, omega, design = np.array([[1, 3, 2], [-40, 0, 30]]), np.array([[2, 1], [1, 3]]), np.vander([1, 2, 3], 2, True)
    fit = build_single_parameter_fit(text, {"y": y, "omega": omega, "zero": [0, 0]}, b=4)
    covariance = design @ np.linalg.inv(omega) @ design.T
    assert_log_likelihood(
        fit, lambda s: stats.multivariate_normal.logpdf(y, cov=s**2 * covariance + np.eye(3) / 4), "i", atol=1e-4
    )


def test_indicator_and_effect_of_one_row_are_both_integrated_out():
    text = """model { s ~ dunif(0, 1)
      for (i in 1:3) { z[i] ~ dbern(s)\n p[i] ~ dbeta(2, 3)\n y[i] ~ dbin(z[i] * p[i], 9) } }"""
    y = np.array([0, 2, 9])
    fit = build_single_parameter_fit(text, {"y": y}, z=3, p=3)
    assert_log_likelihood(fit, lambda s: np.log(s * stats.betabinom.pmf(y, 9, 2, 3) + (1 - s) * (y == 0)), atol=0.005)


def test_unbounded_counts_are_summed_out():
    text = "model { s ~ dunif(0, 1)\n for (i in 1:2) { n[i] ~ dpois(30)\n y[i] ~ dbin(s, n[i]) } }"
    fit = build_single_parameter_fit(text, {"y": [0, 1]}, n=2)
    assert_log_likelihood(fit, lambda s: stats.poisson.logpmf([0, 1], 30 * s), atol=1e-3)


def test_missing_elements_of_a_vector_are_integrated_out():
    text = "model { s ~ dunif(0, 1)\n for (i in 1:2) { y[i, 1:2] ~ dmnorm(zero, omega / s^2) } }"
    data = {"y": [[0.5, np.nan], [np.nan, 1]], "zero": [0, 0], "omega": np.linalg.inv([[1, 1], [1, 4]])}
    latent_draws = np.tile([0.5, 0, 0, 1], (40, 1))
    fit = build_exact_fit(text, data, total=40, s=np.linspace(0.1, 1, 40), y=latent_draws)
    assert_log_likelihood(fit, lambda s: stats.norm.logpdf([0.5, 1], 0, [s, 2 * s]))


def test_markov_chains_of_unequal_length_match_enumeration():
    text = """model { s ~ dunif(0, 1)
      for (i in 1:2) { z[i, 1] ~ dbern(s)\n for (t in 2:last[i]) { z[i, t] ~ dbern(s * z[i, t - 1]) }
        for (t in 1:last[i]) { y[i, t] ~ dbern(0.6 * z[i, t]) } } }"""
    histories = [[0, 0, 1, 0, 0], [1, 0, 0, 0]]
    fit = build_single_parameter_fit(text, {"y": [histories[0], [*histories[1], np.nan]], "last": [5, 4]}, z=9)

    def compute_log_probability(s, history, omitted_time=None):
        z = np.array(list(itertools.product([0, 1], repeat=len(history))))
        prior = stats.bernoulli.pmf(z, s * np.column_stack([np.ones(len(z)), z[:, :-1]])).prod(axis=1)
        emissions = stats.bernoulli.pmf(history, 0.6 * z)[:, np.arange(len(history)) != omitted_time]
        return np.log(prior @ emissions.prod(axis=1))

    assert_log_likelihood(fit, lambda s: [compute_log_probability(s, history) for history in histories], "i")
    assert_log_likelihood(
        fit,
        lambda s: [
            compute_log_probability(s, history) - compute_log_probability(s, history, time)
            for history in histories
            for time in range(len(history))
        ],
    )


def test_discrete_nodes_that_cannot_be_summed_out_are_reported():
    text = """model { s ~ dunif(0, 1)\n for (k in 1:12) { z[k] ~ dbern(s) }
      y ~ dnorm(sum(z), 1)\n x ~ dnorm(s, 1)\n w ~ dnorm(s, 1) }"""
    z = create_rng().integers(2, size=(400, 12))
    fit = build_exact_fit(text, {"y": 6, "x": 0, "w": 1}, total=400, s=z.mean(axis=1) / 2 + 0.2, z=z)
    with pytest.warns(TrustWarning, match="unreliable for y: importance sampling failed for 1 in all, and refits=0"):
        assert fit.loo(refits=0).unreliable.values.tolist() == [False, False, True]


def test_only_the_observation_that_bounds_a_parameter_is_refitted():
    text = "model { top ~ dpar(1, 1)\n for (i in 1:5) { y[i] ~ dunif(0, top) } }"
    fit = build_exact_fit(text, {"y": [1, 2, 4, 3, 6]}, top=stats.pareto.rvs(6, scale=6, size=10_000, random_state=1))
    result = fit.loo()
    assert result.refitted.values.tolist() == [False] * 4 + [True]
    assert_allclose(result.elpd_i[:4], np.log(5 / 6 / 6), atol=0.02)
    assert result.elpd_i[4] == pytest.approx(np.log(5 / 6 * 4**5 / 6**6), abs=0.25)
    with pytest.warns(TrustWarning, match=r"y\[5\]: they bound a parameter"):
        assert fit.waic().warning


def test_an_influential_censored_group_is_refitted():
    text = """model { rate ~ dgamma(1, 1)
      for (i in 1:2) { for (j in 1:4) { t[i, j] ~ dexp(rate)\n late[i, j] ~ dinterval(t[i, j], 9) } } }"""
    data = {"t": [[0.2, 0.4, 0.3, 0.1], [5, 7, np.nan, np.nan]], "late": [[0] * 4, [0, 0, 1, 1]]}
    fit = build_exact_fit(text, data, rate=create_rng().gamma(7, 1 / 32, 10_000), t=np.full((10_000, 2), 10))

    def compute_log_evidence(event_count, exposure):
        return special.gammaln(1 + event_count) - (1 + event_count) * np.log(1 + exposure)

    result = fit.loo(group="i")
    assert result.refitted[1]
    assert result.elpd_i[1] == pytest.approx(compute_log_evidence(6, 31) - compute_log_evidence(4, 1), abs=0.3)


def test_a_refit_integrates_the_held_out_effect():
    text = """model { m ~ dnorm(0, 0.25)\n for (i in 1:3) { u[i] ~ dnorm(m, w[i])\n y[i] ~ dnorm(u[i], w[i]) } }"""
    y, w = np.array([0.5, -0.5, 1]), np.array([0.2, 0.2, 200])
    fit = bugs2pymc.sample(text, {"y": y, "w": w}, seed=1)
    expected = stats.norm(0, np.sqrt(1 / (0.25 + 0.2) + 0.01))
    result = fit.loo()
    assert result.refitted.values.tolist() == [False, False, True]
    assert result.elpd_i[2] == pytest.approx(expected.logpdf(1), abs=0.2)
    assert fit.mid_p().loc["y[3]", "p"] == pytest.approx(expected.sf(1), abs=0.02)


def test_weights_without_a_pareto_tail_are_judged_by_their_effective_size():
    rng = create_rng()
    tied_tail = np.concatenate([np.full(1, -1.5), np.full(400, -1.0), rng.random(599)])
    dominant_draw = np.concatenate([[-30], tied_tail[1:]])
    impossible_draw = np.concatenate([[-np.inf], tied_tail[1:]])
    rounding_error = 1e-15 * rng.standard_cauchy(1000)
    nearly_uniform = np.clip(1e-3 * rng.standard_cauchy(1000), -0.3, 0.3)
    log_weights, pareto_k = smooth_weights(
        np.stack([np.zeros(1000), rounding_error, tied_tail, dominant_draw, impossible_draw, nearly_uniform]), 1
    )
    assert pareto_k.tolist() == [0, 0, 0, np.inf, np.inf, 0]
    assert_allclose(log_weights[2], special.log_softmax(-tied_tail))
