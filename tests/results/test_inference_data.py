"""ArviZ's analyses on `fit.idata`."""

import pickle

import arviz_stats
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from bugs2pymc import limits
from bugs2pymc.results import inference_data
from tests.results.exact_fits import TOTAL_DRAWS, Y, build_exact_fit, build_normal_mean_fit, create_rng


def build_fit_with_missing_values():
    text = "model { m ~ dnorm(0, 1)\n for (i in 1:3) { for (j in 1:2) { y[i, j] ~ dnorm(m, 1) } } }"
    y = [[Y[0], np.nan], [Y[1], Y[2]], [np.nan, Y[3]]]
    return build_exact_fit(text, {"y": y}, m=create_rng().normal(0.6, 5**-0.5, TOTAL_DRAWS))


def test_arviz_compares_fits_with_missing_observations():
    idata = build_fit_with_missing_values().idata
    assert idata["log_likelihood"]["y_dim_0"].values.tolist() == ["y[1,1]", "y[2,1]", "y[2,2]", "y[3,2]"]
    assert_allclose(idata["observed_data"]["y"], Y)
    expected = stats.norm(np.array(Y.sum() - Y) / 4, np.sqrt(1.25))
    assert_allclose(arviz_stats.loo(idata, pointwise=True).elpd_i, expected.logpdf(Y), atol=0.06)
    assert_allclose(arviz_stats.loo_pit(idata)["y"], expected.cdf(Y), atol=0.05)
    table = arviz_stats.compare({"first": idata, "second": idata.copy()}, round_to="none")
    assert_allclose(table["elpd"], expected.logpdf(Y).sum(), atol=0.1)


def test_prior_groups_support_sensitivity_analysis():
    fit = build_normal_mean_fit()
    assert_allclose(fit.idata["log_prior"]["m"], stats.norm.logpdf(fit.draws("m")))
    assert fit.idata["prior"]["m"].var() == pytest.approx(1, abs=0.15)
    assert fit.idata["prior_predictive"]["y"].var() == pytest.approx(2, abs=0.3)
    table = arviz_stats.psense_summary(fit.idata, var_names=["m"])
    assert 0 < table.loc["m", "prior"] < table.loc["m", "likelihood"]


def test_a_vague_prior_of_a_count_has_draws():
    text = "model { m ~ dnorm(60, 1)\n n ~ dpois(exp(m))\n y ~ dbin(0.25, n) }"
    idata = build_exact_fit(text, {"y": 1}, total=40, m=np.zeros(40), n=np.ones(40)).idata
    assert_allclose(idata["prior_predictive"]["y"], idata["prior"]["n"] / 4)


def test_vectors_have_one_log_likelihood_and_improper_priors_no_draws():
    text = "model { m ~ dflat()\n p[1] <- ilogit(m)\n p[2] <- 1 - p[1]\n for (i in 1:2) { y[i, ] ~ dmulti(p, 5) } }"
    m = create_rng().normal(size=40)
    idata = build_exact_fit(text, {"y": [[1, 4], [3, 2]]}, total=40, m=m).idata
    assert idata["posterior_predictive"]["y"].shape == (4, 10, 2, 2)
    assert idata["posterior_predictive"]["y"].dtype == idata["observed_data"]["y"].dtype == int
    expected = stats.binom.logpmf([1, 3], 5, 1 / (1 + np.exp(-m[:, None])))
    assert_allclose(idata["log_likelihood"]["y"].values.reshape(40, 2), expected)
    assert "prior" not in idata


def test_censoring_indicators_are_not_observations():
    text = "model { r ~ dexp(1)\n for (i in 1:2) { t[i] ~ dexp(r)\n late[i] ~ dinterval(t[i], 3) } }"
    idata = build_exact_fit(
        text, {"t": [1, np.nan], "late": [0, 1]}, total=40, r=np.full(40, 2), t=np.full(40, 4)
    ).idata
    assert (list(idata["observed_data"].data_vars), list(idata["constant_data"].data_vars)) == (["t"], ["late"])
    assert_allclose(idata["log_likelihood"]["t"][0, 0], [np.log(2) - 2, -6])


def test_large_groups_are_computed_at_first_use_and_only_once(monkeypatch, tmp_path):
    calls, likelihood_class = [], inference_data.PointwiseLikelihood
    monkeypatch.setattr(inference_data, "PointwiseLikelihood", lambda fit: calls.append(fit) or likelihood_class(fit))
    idata = build_normal_mean_fit(total=40).idata
    assert "log_likelihood" in repr(idata.copy(deep=True))
    assert not calls
    copy = pickle.loads(pickle.dumps(idata))
    idata.to_netcdf(tmp_path / "idata.nc")
    xr.testing.assert_identical(copy, xr.load_datatree(tmp_path / "idata.nc"))
    assert len(calls) == 1

    monkeypatch.setattr(limits, "MAX_DRAW_BYTES", 1000)
    assert "log_likelihood" not in build_normal_mean_fit(total=40).idata
