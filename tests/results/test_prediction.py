"""Prediction for new data. The fits hold chosen draws, so each predictive distribution has a closed form."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from bugs2pymc import BugsError
from bugs2pymc.cli.app import app
from tests.results.exact_fits import build_exact_fit

DRAW_COUNT = 8000
EXACT = "1.0E12"  # a precision at which an outcome equals its mean


def build_fit(body, data, dialect="jags", **constant_draws):
    """Return a fit in which every draw of each latent array equals its value in `constant_draws`."""
    draws = {name: np.tile(np.ravel(value), (DRAW_COUNT, 1)) for name, value in constant_draws.items()}
    return build_exact_fit(f"model {{ {body} }}", data, total=DRAW_COUNT, dialect=dialect, **draws)


def assert_moments(draws, mean, sd):
    values = draws.values.reshape(DRAW_COUNT, *draws.shape[2:])
    assert values.shape[1:] == np.shape(mean)
    np.testing.assert_allclose(values.std(axis=0), np.broadcast_to(sd, np.shape(mean)), rtol=0.05, atol=1e-4)
    assert (abs(values.mean(axis=0) - mean) <= 4 * np.asarray(sd) / np.sqrt(DRAW_COUNT) + 1e-4).all()


def build_group_fit():
    body = f"""for (i in 1:N) {{ y[i] ~ dnorm(mu[i], {EXACT}); mu[i] <- a[g[i]] + b * x[i]; r[i] <- y[i] - mu[i] }}
        for (j in 1:J) {{ a[j] <- m + u[j] + 2 * z[j]; z[j] ~ dnorm(0, 1) }}; m ~ dflat(); b ~ dflat(); last <- r[4]"""
    data = {"N": 4, "J": 2, "g": [1, 1, 2, 2], "u": [0, 10], "x": [1, 2, 3, 4], "y": [5, 6, 7, 8]}
    return build_fit(body, data, m=100, b=3, z=[1, -1])


def test_fitted_groups_keep_their_draws_and_a_new_group_is_drawn():
    new_data = {"N": 3, "J": 3, "g": [2, 3, 3], "u": [0, 10, 20], "x": [1, 0, 1]}
    prediction = build_group_fit().predict(new_data, {"gap": "y[3] - y[2]"})
    assert_moments(prediction["y"], [111, 120, 123], [0, 2, 2])
    assert_moments(prediction["gap"], 3, 0)
    assert prediction.attrs == {"kept": ["b", "m", "z"], "drawn": ["y", "z"]}


def test_each_prediction_uses_its_own_posterior_draw():
    draws = np.arange(400.0)
    fit = build_exact_fit(f"model {{ b ~ dflat(); y ~ dnorm(b * x, {EXACT}) }}", {"x": 1, "y": 1}, total=400, b=draws)
    np.testing.assert_allclose(fit.predict({"x": 2}, thin=2)["y"].values.ravel(), 2 * draws[::2], atol=1e-4)


def test_large_prediction_is_thinned_to_the_memory_limit(monkeypatch):
    monkeypatch.setattr("bugs2pymc.results.prediction.draws.MAX_PREDICTION_BYTES", 8 * DRAW_COUNT)
    assert build_group_fit().predict({"x": [0, 0, 0, 1]})["y"].size == DRAW_COUNT


def test_categorical_is_matched_by_label():
    body = f"for (i in 1:N) {{ y[i] ~ dnorm(a[g[i]], {EXACT}) }}; for (j in 1:J) {{ a[j] ~ dnorm(0, 1) }}"
    data, new_groups = {"N": 2, "J": 2, "y": [0, 0]}, pd.Series(["south", "east"], dtype="category")
    fit = build_fit(body, {**data, "g": pd.Series(["north", "south"], dtype="category")}, a=[10, 20])
    assert_moments(fit.predict({"J": 3, "g": new_groups})["y"], [20, 0], [0, 1])
    with pytest.raises(BugsError, match="g has category labels"):
        build_fit(body, {**data, "g": [1, 2]}, a=[10, 20]).predict({"g": new_groups})


def test_omitted_names_keep_their_data_and_test_outcomes_are_ignored():
    prediction = build_group_fit().predict({"x": [0, 0, 0, 1], "y": [0, 0, 0, 0]}, "mu[4]")
    assert_moments(prediction["y"], [102, 102, 108, 111], 0)
    assert_moments(prediction["mu"], [111], 0)


@pytest.mark.parametrize(
    ("new_data", "expected_message"),
    [
        ({"N": 2, "x": [1, 2]}, "x has 2 values along index 1, but g has 4"),
        ({"g": [1] * 5, "x": [1] * 5}, "the loop over y has 4"),
        ({"N": 1, "x": 1, "g": 3}, r"a\["),
        ({"N": 5}, r"[gx]\["),
        ({"u": [5, 6]}, "u differs from its fitted values.* z"),
        ({"X": [1, 2, 3, 4], "N": 4}, "rename it to x"),
        ({"x": np.ones((4, 2))}, "x is a 4 x 2 matrix"),
        ({"x": [1, 2, np.nan, 4]}, r"x\[3\]"),
        ({"b": 0}, "b was estimated"),
        ({"N": 2, "J": 3, "u": [0, 10, 0], "g": [3, 3], "x": [0, 0], "y": [1, np.nan]}, "y carry information about z"),
    ],
)
def test_unmatched_data_are_rejected_by_name(new_data, expected_message):
    with pytest.raises(BugsError, match=expected_message):
        build_group_fit().predict(new_data)


def test_keep_and_redraw_resolve_changed_group_covariates():
    assert_moments(build_group_fit().predict({"u": [5, 6]}, keep="z")["y"], [110, 113, 113, 116], 0)
    assert_moments(build_group_fit().predict({"u": [5, 6]}, redraw="z")["y"], [108, 111, 115, 118], 2)


@pytest.mark.parametrize("row_count", [1, 3, 5])
def test_latent_node_of_each_row_is_drawn_anew(row_count):
    body = f"""for (i in 1:N) {{ z[i] ~ dbern(0.5); y[i] ~ dnorm(mu[z[i] + 1], {EXACT}) }}
        for (k in 1:2) {{ mu[k] ~ dnorm(0, 1) }}"""
    fit = build_fit(body, {"N": 3, "y": [0, 0, 10]}, z=[0, 0, 1], mu=[0, 10])
    assert_moments(fit.predict({"N": row_count})["y"], [5] * row_count, 5)


def test_independent_parameters_for_each_row_are_kept():
    fit = build_fit(
        "for (k in 1:2) { p[k] ~ dbeta(1, 1); y[k] ~ dbin(p[k], n[k]) }", {"y": [1, 9], "n": [9, 9]}, p=[0.1, 0.9]
    )
    assert_moments(fit.predict({"n": [100, 100]})["y"], [10, 90], 3)


def test_subjects_of_a_matrix_are_kept_unless_their_covariates_change():
    body = f"""for (i in 1:N) {{ a[i] ~ dnorm(m * w[i], 1)
        for (j in 1:T) {{ y[i, j] ~ dnorm(a[i] + x[j], {EXACT}) }} }}
        m ~ dflat()"""
    fit = build_fit(body, {"N": 2, "T": 2, "w": [1, 1], "x": [0, 1], "y": np.ones((2, 2))}, a=[10, 20], m=3)
    assert_moments(fit.predict({"T": 1, "x": [5]})["y"], [[15], [25]], 0)
    assert_moments(fit.predict({"N": 3, "w": [1, 1, 2]})["y"], [[10, 11], [20, 21], [6, 7]], [[0], [0], [1]])
    assert_moments(fit.predict({"w": [2, 1]})["y"], [[6, 7], [3, 4]], 1)


@pytest.mark.parametrize(
    "state",
    ["s[t] ~ dnorm(s[t - 1] + drift, 1)", "s[t] <- s[t - 1] + drift + e[t]; e[t] ~ dnorm(0, 1)"],
    ids=["centred", "innovations"],
)
def test_longer_state_space_series_is_forecast(state):
    body = f"s[1] <- 0; for (t in 2:T) {{ {state} }}; for (t in 1:T) {{ y[t] ~ dnorm(s[t], {EXACT}) }}; drift ~ dflat()"
    fit = build_fit(body, {"T": 3, "y": [0, 4, 7]}, s=[4, 7], e=[3, 2], drift=1)
    for new_data in ({"T": 5}, {"T": 5, "y": [0, 4, 7, np.nan, np.nan]}):
        assert_moments(fit.predict(new_data)["y"], [0, 4, 7, 8, 9], [0, 0, 0, 1, np.sqrt(2)])
    for new_data, message in [({"T": 5, "y": [0, 4, 7, 1, np.nan]}, "carry"), ({"y": [1, 2, np.nan]}, "y differs")]:
        with pytest.raises(BugsError, match=message):
            fit.predict(new_data)


def test_autoregression_is_forecast_from_fitted_or_given_history():
    body = "for (t in 2:T) { y[t] ~ dnorm(phi * y[t - 1] + (t - T), 1) }; phi ~ dflat()"
    fit = build_fit(body, {"T": 3, "y": [1, 2, 8]}, phi=0.5)
    assert_moments(fit.predict({"T": 5})["y"], [1, 2, 8, 3, 1.5], [0, 0, 0, 1, np.sqrt(1.25)])
    assert_moments(fit.predict({"y": [0, 20, np.nan]})["y"], [0, 20, 10], [0, 0, 1])
    with pytest.raises(BugsError, match="none is left to predict"):
        fit.predict({"T": 3})


@pytest.mark.parametrize(
    ("covariate", "definitions"),
    [
        ("x[i] - mean(x[])", ""),
        ("(x[i] - mean(x[1:N])) * sd(x) / 2", ""),
        ("x[i] - center", "total <- sum(x[]); center <- total / N"),
        ("w[i] - mean(w[]) + mean(y[]) - 7", "for (k in 1:N) { w[k] <- x[k] + 1 }"),
    ],
)
def test_statistics_of_the_data_keep_their_fitted_values(covariate, definitions):
    body = f"b ~ dflat(); for (i in 1:N) {{ m[i] <- b * ({covariate}); y[i] ~ dnorm(m[i], {EXACT}) }}; {definitions}"
    fit = build_fit(body, {"N": 3, "x": [0, 2, 4], "y": [6, 7, 8]}, b=10)
    assert_moments(fit.predict({"N": 2, "x": [3, 9]})["y"], [10, 70], 0)


def test_new_group_does_not_shift_centred_effects():
    body = f"""for (i in 1:length(y)) {{ y[i] ~ dnorm(a[g[i]] - mean(a[]), {EXACT}) }}
        for (j in 1:J) {{ a[j] ~ dnorm(0, 1) }}"""
    fit = build_fit(body, {"J": 2, "g": [1, 2, 2], "y": [0, 0, 0]}, a=[1, 5])
    assert_moments(fit.predict({"J": 3, "g": [1, 3]})["y"], [-2, -3], [0, 1])


def test_outcome_that_a_data_block_standardizes_is_predicted():
    text = f"""data {{ for (i in 1:N) {{ zx[i] <- x[i] - mean(x); zy[i] <- y[i] - mean(y) }} }}
        model {{ b ~ dflat(); for (i in 1:N) {{ zy[i] ~ dnorm(b * zx[i], {EXACT}) }} }}"""
    data = {"N": 3, "x": [0, 2, 4], "y": [1, 2, 3]}
    fit = build_exact_fit(text, data, total=DRAW_COUNT, b=np.full(DRAW_COUNT, 10))
    assert_moments(fit.predict({"N": 1, "x": 5})["zy"], [30], 0)


@pytest.mark.parametrize(
    ("observation", "dialect", "data"),
    [("I(limit[i], )", "winbugs", {}), ("; over[i] ~ dinterval(t[i], limit[i])", "jags", {"over": [0, 1]})],
)
def test_censored_outcome_is_predicted_without_censoring(observation, dialect, data):
    body = f"m ~ dflat(); for (i in 1:N) {{ t[i] ~ dnorm(m * x[i], 1) {observation} }}"
    fit = build_fit(
        body, {"N": 2, "x": [1, 1], "t": [-1, np.nan], "limit": [0 if data else -2, 5], **data}, dialect, m=2, t=6
    )
    assert_moments(fit.predict({"N": 3, "x": [0, 1, 2]})["t"], [0, 2, 4], 1)


def test_covariate_with_a_distribution_is_used_where_given():
    body = f"b ~ dflat(); for (i in 1:N) {{ x[i] ~ dnorm(5, 1); y[i] ~ dnorm(b * x[i], {EXACT}) }}"
    fit = build_fit(body, {"N": 2, "x": [1, np.nan], "y": [2, 0]}, b=2, x=0)
    assert_moments(fit.predict({"x": [3, np.nan]})["y"], [6, 10], [0, 2])
    assert_moments(fit.predict({"N": 2})["y"], [2, 0], 0)
    assert_moments(fit.predict({"N": 3})["y"], [10, 10, 10], 2)


def test_multivariate_latent_node_is_not_resized_or_moved():
    body = """for (i in 1:N) { y[i] ~ dnorm(f[i], 1); zero[i] <- 0
        for (j in 1:N) { K[i, j] <- exp(-abs(x[i] - x[j])) } }; f[1:N] ~ dmnorm.vcov(zero[], K[, ])"""
    fit = build_fit(body, {"N": 2, "x": [0, 1], "y": [1, 2]}, f=[1, 2])
    for new_data in ({"N": 3, "x": [0, 1, 2]}, {"x": [5, 6]}, {"N": 1, "x": [0]}):
        with pytest.raises(BugsError, match=r"do not match the fit.* f\b"):
            fit.predict(new_data)


def test_likelihood_trick_has_no_outcome():
    body = "b ~ dflat(); for (i in 1:N) { m[i] <- b * x[i]; zeros[i] ~ dpois(pow(y[i] - m[i], 2) + 1) }"
    fit = build_fit(body, {"N": 2, "x": [1, 2], "y": [1, 2], "zeros": [0, 0]}, b=2)
    with pytest.raises(BugsError, match="zeros or ones trick"):
        fit.predict({"N": 1, "x": 4})
    assert_moments(fit.predict({"N": 1, "x": 4}, "m")["m"], [8], 0)


def test_command_prints_the_predicted_rows(tmp_path):
    build_group_fit().save(tmp_path / "fit.nc")
    (tmp_path / "new.csv").write_text("g,x\n1,0\n2,1\n")
    arguments = ["predict", str(tmp_path / "fit.nc"), "--data", str(tmp_path / "new.csv"), "--set", "N=2", "--json"]
    output = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert {name: row["mean"] for name, row in output["nodes"].items()} == pytest.approx({"y[1]": 102, "y[2]": 111})
