import os
from pathlib import Path

import arviz_stats
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bugs2pymc
from bugs2pymc import BugsError, TrustWarning
from tests.results.exact_fits import (
    NORMAL_MEAN_MODEL,
    TOTAL_DRAWS,
    Y,
    build_exact_fit,
    build_normal_mean_fit,
    create_rng,
)

CORPUS_DIRECTORY = os.environ.get("BUGS2PYMC_CORPUS")
LIFETIME_DATA = {"t": [0.5, np.nan, 2.0, np.nan], "seen": [1, 0, 1, 2], "cuts": [0.2, 3.0]}
INTERVAL_CENSORED_MODEL = """model { rate ~ dgamma(20, 20)
  for (i in 1:4) { t[i] ~ dexp(rate)%s
    seen[i] ~ dinterval(t[i], cuts) } }"""


def build_lifetimes_fit(text=INTERVAL_CENSORED_MODEL % "", data=LIFETIME_DATA, **options):
    return build_exact_fit(
        text, data, rate=create_rng().gamma(23, 1 / 25, TOTAL_DRAWS), t=np.tile([0.1, 4.0], (TOTAL_DRAWS, 1)), **options
    )


def test_dic_of_a_normal_mean():
    """With posterior variance 1/5, each of the four observations has a leverage of 1/5."""
    table = build_normal_mean_fit().dic()
    assert (list(table.index), list(table.columns)) == (
        ["plummer", "plugin", "variance", "popt"],
        ["deviance", "pD", "DIC"],
    )
    assert_allclose(table["deviance"], -2 * stats.norm.logpdf(Y, 0.6).sum() + 0.8, atol=0.05)
    assert_allclose(table["pD"][:3], [0.8, 0.8, 0.8**2 + 2 * 0.6**2 / 5], atol=0.06)
    assert table.loc["popt", "pD"] == pytest.approx(4 * 2 / 4, abs=0.15)  # twice the variance without the observation
    assert_allclose(table["DIC"], table["deviance"] + table["pD"])


def test_plummers_penalty_of_a_vector():
    """The divergence between two multinomials is n times that between their probabilities."""
    p = create_rng().dirichlet([6, 4, 13], TOTAL_DRAWS)
    fit = build_exact_fit("model { p[1:3] ~ ddirch(a)\n y ~ dmulti(p, 20) }", {"a": [1, 1, 1], "y": [5, 3, 12]}, p=p)
    assert fit.dic().loc["plummer", "pD"] == pytest.approx(20 * stats.entropy(p, p[::-1], axis=1).mean(), abs=0.08)
    assert fit.log_likelihood()["observation"].values.tolist() == ["y[1:3]"]


def test_undefined_penalties_are_nan_and_warn():
    random_support_fit = build_exact_fit(
        "model { m ~ dpar(2, 1)\n y ~ dunif(0, m) }", {"y": 1}, m=1 + create_rng().pareto(3, TOTAL_DRAWS)
    )
    with pytest.warns(TrustWarning, match="values that y can take"):
        assert random_support_fit.dic()["pD"].isna().tolist() == [True, False, False, True]
    discrete_fit = build_exact_fit(
        "model { z ~ dbern(0.5)\n y ~ dnorm(z, 1) }", {"y": 0.5}, z=create_rng().integers(2, size=TOTAL_DRAWS)
    )
    with pytest.warns(TrustWarning, match="discrete z"):
        assert discrete_fit.dic()["pD"].isna().tolist() == [False, True, False, False]
    assert discrete_fit.loo().elpd == pytest.approx(stats.norm.logpdf(0.5))


@pytest.mark.skipif(not CORPUS_DIRECTORY, reason="the caterpillar data are in the corpus")
def test_dic_of_the_caterpillar_models():
    fits = {}
    for name, expected in {"full": (56.67, 10.91, 10.39), "restricted": (55.52, 5.37, 5.15)}.items():
        case_directory = Path(CORPUS_DIRECTORY, "course", f"caterpillar-{name}")
        fits[name] = bugs2pymc.sample(case_directory / "model.bug", case_directory / "data.R", seed=1, ess=8000)
        table = fits[name].dic()
        assert_allclose([table["deviance"].iloc[0], *table["pD"][:2]], expected, atol=0.25)
    assert_allclose(bugs2pymc.compare(fits, criterion="dic")["DIC"], [60.9, 67.58], atol=0.4)


@pytest.mark.filterwarnings("ignore:WAIC is unreliable")
def test_loo_and_waic_against_closed_forms():
    fit = build_normal_mean_fit()
    expected_elpd = stats.norm.logpdf(Y, (Y.sum() - Y) / 4, np.sqrt(1 + 1 / 4))
    assert_allclose(fit.loo().elpd_i, expected_elpd, atol=0.03)
    penalty = (Y - 0.6) ** 2 / 5 + 1 / 50
    assert_allclose(fit.waic().elpd_i, stats.norm.logpdf(Y, 0.6, np.sqrt(1.2)) - penalty, atol=0.03)
    assert "elpd_waic" in repr(fit.waic())

    actual, expected = fit.loo(), arviz_stats.loo(fit.idata)
    assert_allclose([actual.elpd, actual.se, actual.p], [expected.elpd, expected.se, expected.p], rtol=1e-3)


def test_an_outlier_makes_loo_warn():
    with pytest.warns(TrustWarning, match=r"unreliable for .*y\[4\]"):
        assert build_normal_mean_fit(np.array([-9, -9, -9, 27.0])).loo(refits=0).warning


@pytest.mark.parametrize("upper_bound", [np.inf, 5])
def test_censored_likelihood_is_the_interval_probability(upper_bound):
    fit = build_lifetimes_fit(INTERVAL_CENSORED_MODEL % ("" if upper_bound == np.inf else " T(, 5)"))
    lifetime_distribution = stats.expon(scale=1 / fit.draws("rate"))
    expected = np.stack(
        [
            lifetime_distribution.pdf(0.5),
            lifetime_distribution.cdf(0.2),
            lifetime_distribution.pdf(2),
            lifetime_distribution.cdf(upper_bound) - lifetime_distribution.cdf(3),
        ]
    ) / lifetime_distribution.cdf(upper_bound)
    log_likelihood = fit.log_likelihood()
    assert log_likelihood["observation"].values.tolist() == ["t[1]", "t[2]", "t[3]", "t[4]"]
    assert_allclose(log_likelihood.transpose("observation", ...), np.log(expected), rtol=1e-8, atol=1e-10)


def test_dinterval_and_censoring_bounds_give_equal_likelihoods():
    text = "model { rate ~ dgamma(20, 20)\n for (i in 1:4) { t[i] ~ dexp(rate) C(low[i], high[i]) } }"
    data = {"t": LIFETIME_DATA["t"], "low": [0, 0, 0, 3], "high": [9, 0.2, 9, 1e300]}
    assert_allclose(
        build_lifetimes_fit(text, data, dialect="winbugs").log_likelihood(), build_lifetimes_fit().log_likelihood()
    )


def test_censored_counts_exclude_the_lower_cut_point_and_rounding_is_censoring():
    text = """model { rate ~ dgamma(20, 20)
      k ~ dpois(rate)\n above ~ dinterval(k, 2)
      x ~ dexp(rate)\n near ~ dround(x, 1) }"""
    rate = create_rng().gamma(20, 1 / 20, TOTAL_DRAWS)
    fit = build_exact_fit(
        text, {"above": 1, "near": 0.7}, rate=rate, k=np.full(TOTAL_DRAWS, 3), x=np.full(TOTAL_DRAWS, 0.7)
    )
    expected = [stats.poisson.logsf(2, rate), np.log(np.exp(-0.65 * rate) - np.exp(-0.75 * rate))]
    assert_allclose(fit.log_likelihood().values.reshape(TOTAL_DRAWS, 2).T, expected)


def test_a_constraint_is_not_an_observation():
    text = NORMAL_MEAN_MODEL.replace("{ m", "{ one ~ dinterval(m, -9)\n m", 1)
    fit = build_exact_fit(text, {"y": Y, "one": 1}, m=create_rng().normal(0.6, 5**-0.5, TOTAL_DRAWS))
    with pytest.warns(TrustWarning, match="one counts as a constraint"):
        assert fit.loo().n_data_points == 4


@pytest.mark.filterwarnings("ignore:WAIC is unreliable")
@pytest.mark.parametrize("criterion", ["loo", "waic", "dic"])
def test_compare_ranks_with_standard_errors(criterion):
    fixed_mean_fit = build_exact_fit("model { for (i in 1:4) { y[i] ~ dnorm(-1, 1) } }", {"y": Y})
    table = bugs2pymc.compare(fixed=fixed_mean_fit, free=build_normal_mean_fit(), criterion=criterion)
    assert table["rank"].to_dict() == {"free": 1, "fixed": 2}
    assert table.loc["fixed", "elpd"] == pytest.approx(stats.norm.logpdf(Y, -1).sum())
    if criterion == "loo":
        elpd_differences = stats.norm.logpdf(Y, (Y.sum() - Y) / 4, np.sqrt(1.25)) - stats.norm.logpdf(Y, -1)
        assert_allclose(
            table.loc["fixed", ["elpd_diff", "dse"]].abs(),
            [elpd_differences.sum(), 2 * elpd_differences.std(ddof=1)],
            atol=0.05,
        )


def test_comparison_rejects_fits_of_different_data():
    perturbed_fit = build_normal_mean_fit(Y + np.array([0, 0, 1e-3, 0]))
    for method in (bugs2pymc.compare, bugs2pymc.bayes_factor):
        with pytest.raises(BugsError, match=r"different data: they differ at y\[3\]"):
            method(build_normal_mean_fit(), perturbed_fit)
    with pytest.raises(BugsError, match="no observations"):
        build_exact_fit("model { x ~ dnorm(0, 1) }").dic()
