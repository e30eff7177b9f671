import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bugs2pymc import BugsError, TrustWarning
from tests.results.exact_fits import (
    DEATHS,
    OPERATIONS,
    TOTAL_DRAWS,
    Y,
    build_exact_fit,
    build_hospitals_fit,
    build_normal_mean_fit,
    create_rng,
)


def test_replicates_follow_the_posterior_predictive():
    y = build_normal_mean_fit().posterior_predictive()["y"]
    assert y.dims == ("chain", "draw", "y_dim_0")
    assert_allclose(y.mean(("chain", "draw")), 0.6, atol=0.04)
    assert_allclose(np.cov(y.values.reshape(-1, 4).T), np.eye(4) + 0.2, atol=0.06)


def test_prior_predictive_series_conditions_on_replicates():
    text = "model { d ~ dnorm(0, 1)\n for (t in 2:4) { y[t] ~ dnorm(y[t - 1] + d, 1) } }"
    prior = build_exact_fit(text, {"y": Y}, d=np.zeros(TOTAL_DRAWS)).prior_predictive(TOTAL_DRAWS)
    assert prior["y"].coords["y_dim_0"].values.tolist() == [2, 3, 4]
    assert_allclose(prior["y"].var(("chain", "draw")), [2, 6, 12], rtol=0.06)
    assert_allclose(prior["y"].mean(("chain", "draw")), Y[0], atol=0.12)


def test_transformed_data_have_prior_replicates():
    text = "data { z <- log(y) }\n model { m ~ dnorm(0, 1)\n z ~ dnorm(m, 1) }"
    assert build_exact_fit(text, {"y": 3}, m=np.zeros(TOTAL_DRAWS)).prior_predictive(TOTAL_DRAWS)[
        "z"
    ].var() == pytest.approx(2, rel=0.05)


def test_censored_values_have_replicates_but_no_residuals():
    text = "model { t ~ dexp(2)\n late ~ dinterval(t, 3) }"
    fit = build_exact_fit(text, {"late": 1}, t=np.full(TOTAL_DRAWS, 4))
    assert fit.posterior_predictive()["t"].mean() == pytest.approx(0.5, rel=0.04)
    with pytest.raises(BugsError, match="no observation has a known value"):
        fit.residuals()


def test_prior_predictive_rejects_improper_prior():
    fit = build_exact_fit("model { m ~ dflat()\n y ~ dnorm(m, 1) }", {"y": 1}, m=np.zeros(TOTAL_DRAWS))
    with pytest.raises(BugsError, match="m has the improper"):
        fit.prior_predictive()


def test_p_values_against_closed_forms():
    fit = build_normal_mean_fit()
    expected = stats.norm.sf(Y.mean(), 0.6, np.sqrt(1 / 4 + 1 / 5))
    assert fit.p_value("mean(y[])") == fit.p_value(np.mean) == pytest.approx(expected, abs=0.02)
    squares = np.square(Y - fit.draws("m")[..., None]).sum(axis=-1)
    assert fit.p_value("sum(pow(y[] - m, 2))") == pytest.approx(stats.chi2.sf(squares, 4).mean(), abs=0.02)


def test_a_discrete_statistic_counts_its_ties():
    expected = stats.betabinom.sf(7, 119, 209, 2607)
    assert build_hospitals_fit().p_value("y[3]") == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("statistic", ["m", "y[] - m", "y[1] * NA", lambda y: y])
def test_invalid_statistics_raise(statistic):
    with pytest.raises(BugsError):
        build_normal_mean_fit(total=400).p_value(statistic)


def test_residuals_of_the_hospitals():
    table = build_hospitals_fit().residuals()
    assert_allclose(table.loc[["y[5]", "y[2]", "y[8]"], "50%"], [-2.0075, 2.2061, 3.9219], atol=0.02)
    assert_allclose(table.loc["y[8]", ["2.5%", "97.5%"]], [3.1688, 4.7258], atol=0.04)


def test_residuals_use_truncated_moments():
    fit = build_exact_fit("model { x ~ dnorm(0, 1) T(0.5, )\n k ~ dpois(2) T(1, ) }", {"x": 1, "k": 4}, total=40)
    mean = 2 / (1 - np.exp(-2))
    truncated_normal = stats.truncnorm(0.5, np.inf)
    expected = [(4 - mean) / np.sqrt(mean * (3 - mean)), (1 - truncated_normal.mean()) / truncated_normal.std()]
    assert_allclose(fit.residuals()["mean"], expected, rtol=2e-3)


def test_cross_validated_p_values_of_a_normal_mean():
    expected = stats.norm.sf(Y, (Y.sum() - Y) / 4, np.sqrt(1.25))
    assert_allclose(build_normal_mean_fit().mid_p(refits=0)["p"], expected, atol=0.012)


def compute_exact_mid_p():
    leave_one_out_predictive = stats.betabinom(OPERATIONS, 1 + 208 - DEATHS, 1 + 2606 - (OPERATIONS - DEATHS))
    return leave_one_out_predictive.sf(DEATHS) + leave_one_out_predictive.pmf(DEATHS) / 2


def test_mid_p_of_hospital_h():
    p_values = build_hospitals_fit().mid_p()["p"]
    assert p_values["y[8]"] == pytest.approx(1.0765e-4, rel=0.15)
    assert_allclose(p_values, compute_exact_mid_p(), rtol=0.15)


def test_mid_p_refits_when_importance_sampling_fails():
    y = np.array([0.2, -0.1, 0.3, 5])
    precision = np.array([1, 1, 1, 100])
    text = "model { m ~ dnorm(0, 1)\n for (i in 1:4) { y[i] ~ dnorm(m, w[i]) } }"
    fit = build_exact_fit(
        text, {"y": y / 5, "w": precision}, m=create_rng().normal(y @ precision / 5 / 104, 104**-0.5, TOTAL_DRAWS)
    )
    with pytest.warns(TrustWarning, match=r"unreliable for y\[4\]"):
        fit.mid_p(refits=0)
    table = fit.mid_p()
    assert table["refitted"].tolist() == [False, False, False, True]
    assert table.loc["y[4]", "p"] == pytest.approx(stats.norm.sf(1, 0.02, np.sqrt(0.26)), abs=0.008)
