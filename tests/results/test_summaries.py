import csv
import io
import json

import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from bugs2pymc import BugsError
from bugs2pymc.results import recompute, variable_draws
from tests.results.exact_fits import TOTAL_DRAWS, Y, build_exact_fit, build_normal_mean_fit, create_rng

PREDICTION_MODEL = """model { m ~ dnorm(0, 1)
  for (i in 1:4) { y[i] ~ dnorm(m, 1) }
  effect ~ dnorm(m, 1)
  new ~ dnorm(effect, 100) }"""


def build_hospital_a_fit():
    return build_exact_fit(
        "model { theta ~ dunif(0, 1)\n y ~ dbin(theta, 47) }", {"y": 0}, theta=create_rng().beta(1, 48, TOTAL_DRAWS)
    )


def test_the_table_agrees_with_numpy_and_arviz():
    fit = build_hospital_a_fit()
    draws, row = fit.draws("theta"), fit.summary().loc["theta"]
    assert list(row.index) == ["mean", "sd", "mcse", "2.5%", "25%", "50%", "75%", "97.5%", "ess", "r_hat"]
    expected = [draws.mean(), draws.std(ddof=1), array_stats.mcse(draws)]
    expected += [*np.quantile(draws, [0.025, 0.25, 0.5, 0.75, 0.975]), array_stats.ess(draws), array_stats.rhat(draws)]
    assert_allclose(row, expected, rtol=1e-6)


def test_intervals_of_hospital_a():
    assert_allclose(
        build_hospital_a_fit().intervals().loc["theta"], [0.00053, 0.07397, 0, 0.0605], atol=1e-4, rtol=0.04
    )


def test_mode_estimate_in_interior_and_at_support_boundary():
    fit = build_exact_fit("model { theta ~ dgamma(21, 8.25)\n k ~ dpois(3.5) }")
    assert_allclose(fit.estimates("theta").iloc[0], [2.5455, 2.5052, 2.4242], atol=0.07)
    assert fit.estimates("k").loc["k", "mode"] == 3
    assert build_hospital_a_fit().estimates().loc["theta", "mode"] < 0.002


def test_probability_tables_and_conditions():
    fit = build_exact_fit("model { k ~ dbin(0.3, 3)\n x ~ dnorm(0, 1) }")
    assert_allclose(fit.probabilities("k").loc["k", [0, 1, 2, 3]], stats.binom.pmf(range(4), 3, 0.3), atol=0.015)
    assert fit.prob("k >= 2 && x > 0") == pytest.approx(0.108, abs=0.012)
    with pytest.raises(BugsError, match="too many"):
        fit.probabilities("x")
    with pytest.raises(BugsError, match="not true or false"):
        fit.prob("x")


def test_expressions_need_no_monitor():
    fit = build_normal_mean_fit(monitor=["y[1]"])
    m = fit.run.latent["m"].values
    assert_allclose(fit.draws("y[] - m"), Y - m)
    assert_allclose(fit.prob("y[2:3] > m"), (Y[1:3] > m).mean(axis=(0, 1)))
    assert_allclose(fit.draws("deviance"), -2 * stats.norm.logpdf(Y, m).sum(axis=-1))
    assert list(fit.summary({"odds": "exp(m)"}).index) == ["odds"]
    assert list(fit.summary("m, y[2:3], max(y[1], m)").index) == ["m", "y[2]", "y[3]", "max(y[1], m)"]
    assert fit.derive("y[3:4]")["y"].coords["y_dim_0"].values.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "message_pattern"), [("mm", "mm"), ("y[9]", "y.9"), ("m >", "error"), ("", "no node")]
)
def test_invalid_expressions_raise(text, message_pattern):
    with pytest.raises(BugsError, match=message_pattern):
        build_normal_mean_fit().summary(text)


def test_monitored_predictions_are_reused():
    fit = build_normal_mean_fit(text=PREDICTION_MODEL, monitor=["new"])
    assert_array_equal(fit.draws("2 * new"), 2 * fit.run.monitored["new"].values[..., 0])


def test_prediction_is_resampled_with_its_unmonitored_parent():
    fit = build_normal_mean_fit(text=PREDICTION_MODEL, monitor=["new"])
    difference = fit.draws("new - effect")
    assert difference.std() == pytest.approx(0.1, rel=0.03)
    assert_array_equal(difference, fit.draws("new - effect"))


def test_summary_is_independent_of_batch_and_chunk_size(monkeypatch):
    expected = build_normal_mean_fit().summary(["y[] * m", "m"])
    monkeypatch.setattr(variable_draws, "MAX_BATCH_VALUES", 3 * TOTAL_DRAWS)
    monkeypatch.setattr(recompute, "MAX_CHUNK_ELEMENTS", 7000)
    assert_allclose(build_normal_mean_fit().summary(["y[] * m", "m"]), expected)


def test_summary_of_constant_undefined_and_infinite_elements():
    text = "model { x[1] <- 0.1\n x[3] ~ dbern(0.5)\n x[4] <- 1 / x[3] }"
    fit = build_exact_fit(text, monitor=["x"])
    table = fit.summary()
    assert list(table.index) == ["x[1]", "x[3]", "x[4]"]
    assert fit.summary("x[2]")["mean"].isna().tolist() == [True]
    assert table.loc["x[1]", ["mean", "sd", "50%"]].tolist() == [0.1, 0, 0.1]
    assert table.loc["x[4]", ["2.5%", "97.5%"]].tolist() == [1, np.inf]
    assert json.loads(json.dumps(fit.compute_summary_table().to_records(), allow_nan=False))["x[4]"]["mean"] is None


def test_large_mean_gets_more_significant_digits():
    text = build_exact_fit("model { year ~ dnorm(1980.25, 100) }").compute_summary_table().to_text()
    assert "1980.25" in text
    assert "1980.05" in text


def test_csv_escapes_formula_prefixes_in_labels():
    labels = ["=cmd()", "+1", "@x", "-m", "a,b"]
    rows = list(
        csv.reader(io.StringIO(build_normal_mean_fit().compute_summary_table(dict.fromkeys(labels, "-m")).to_csv()))
    )
    assert [row[0] for row in rows[1:]] == ["'=cmd()", "'+1", "'@x", "'-m", "a,b"]
    assert float(rows[1][1]) < 0


def test_repr_escapes_problems_and_truncates_rows():
    fit = build_exact_fit(
        "model { for (i in 1:100) { x[i] ~ dnorm(0, 1) } }", monitor=["x"], problems=("<b>stuck</b>",), total=400
    )
    assert not fit.trustworthy
    assert "cannot be trusted" in repr(fit)
    assert "and 40 more rows" in repr(fit)
    assert "&lt;b&gt;stuck" in fit._repr_html_()
    assert "x[60]" in fit._repr_html_()
    assert "x[61]" not in fit._repr_html_()


def test_monitors_split_outside_brackets():
    assert variable_draws.split_node_list(["mu, p[2,1]", "q[1:2, 3],"]) == ("mu", "p[2,1]", "q[1:2, 3]")
