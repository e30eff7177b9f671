"""The order and folding of the default output, and the export of draws."""

import io

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from bugs2pymc import semantics
from bugs2pymc.cli.app import app
from bugs2pymc.sampling.convergence_report import assess_convergence
from bugs2pymc.sampling.draws import Draws
from bugs2pymc.semantics.monitors import select_monitors
from tests.results.exact_fits import NORMAL_MEAN_MODEL, Y, build_exact_fit, build_normal_mean_fit, create_rng

TRIALS_MODEL = """model {
  for (i in 1:N) {
    base[i] ~ dnorm(0, 0.01)
    for (k in 1:2) { y[i, k] ~ dnorm(base[i] + site[s[i]] + d[k], 1) }
    residual[i] <- y[i, 1] - base[i]
  }
  for (j in 1:3) { site[j] ~ dnorm(0, tau) }
  gain <- d[2] - d[1]
  for (k in 1:2) { d[k] ~ dnorm(0, 0.01) }
  tau ~ dgamma(1, 1)
}"""
LEADING_LABELS = ["d[1]", "d[2]", "tau", "gain", "site[1]", "site[2]", "site[3]"]


def build_trials_fit(row_count, monitor=()):
    sizes = {"base": row_count, "site": 3, "d": 2, "tau": 1}
    draws = {name: create_rng().gamma(2, size=(200, size)) for name, size in sizes.items()}
    data = {"N": row_count, "y": np.ones((row_count, 2)), "s": np.arange(row_count) % 3 + 1}
    return build_exact_fit(TRIALS_MODEL, data, monitor, total=200, **draws)


def invoke_on_saved_fit(fit, directory, command, *options):
    fit.save(directory / "fit.nc")
    return CliRunner().invoke(app, [command, str(directory / "fit.nc"), *options], catch_exceptions=False).stdout


def test_parameters_and_results_precede_effects_and_rows():
    assert list(build_trials_fit(20).summary().index[:8]) == [*LEADING_LABELS, "base[1]"]


def test_rows_are_folded_in_text_but_not_in_csv(tmp_path):
    fit = build_trials_fit(20)
    for text in (repr(fit), fit._repr_html_(), invoke_on_saved_fit(fit, tmp_path, "summary")):
        assert "site[3]" in text
        assert "base[1]" not in text
        assert "base: 20 elements" in text
    assert "residual[20]" in invoke_on_saved_fit(fit, tmp_path, "summary", "--csv")
    assert "base[20]" in invoke_on_saved_fit(fit, tmp_path, "summary", "--nodes", "base, residual")


def test_short_tables_and_chosen_monitors_are_not_folded():
    assert "residual[5]" in repr(build_trials_fit(5))
    assert "residual[20]" in repr(build_trials_fit(20, ["base", "residual", "tau"]))


@pytest.mark.parametrize(
    ("mean", "expected_names"), [("mu[1]", {"mu"}), ("mu[1] + raw[2]", {"mu", "raw"}), ("raw[1]", {"mu", "raw"})]
)
def test_array_that_the_likelihood_reads_only_sorted_is_monitored_sorted(mean, expected_names):
    text = f"model {{ for (k in 1:2) {{ raw[k] ~ dnorm(0, 1) }}; mu[1:2] <- sort(raw); y ~ dnorm({mean}, 1) }}"
    assert select_monitors(semantics.load_model(text, {"y": 0}).graph).keys() == expected_names


def test_exported_draws_equal_the_fit(tmp_path):
    fit, nodes = build_normal_mean_fit(total=40), "m, -m, y[2:3] * m"
    frame = fit.to_frame(nodes)
    assert frame.loc[(2, 7), "-m"] == -fit.draws("m")[2, 7]
    fit.to_csv(tmp_path / "draws.csv", nodes)
    text = invoke_on_saved_fit(fit, tmp_path, "draws", "--nodes", nodes)
    assert text == (tmp_path / "draws.csv").read_text()
    table = pd.read_csv(io.StringIO(text))
    assert list(table.columns[:4]) == [".chain", ".iteration", "m", "'-m"]
    assert table.iloc[-1, :2].tolist() == [4, 10]
    np.testing.assert_allclose(table.iloc[:, 2:], frame, rtol=1e-13)


@pytest.mark.parametrize("has_autocorrelated_tail", [False, True])
def test_ess_warning_agrees_with_the_table_or_says_tail(has_autocorrelated_tail):
    draws = create_rng().normal(size=(4, 1000, 1))
    if has_autocorrelated_tail:
        draws[:, 100:150] += 10  # the top 5% of each chain are consecutive
    fit = build_exact_fit(NORMAL_MEAN_MODEL, {"y": Y}, total=4000, m=draws)
    table_ess = fit.summary().loc["m", "ess"]
    monitored = Draws({("monitored", "m"): draws, ("stats", "lp"): draws[..., 0]})
    report = assess_convergence(fit.model.graph, {"m": np.zeros(1, int)}, monitored)
    if has_autocorrelated_tail:
        assert report.describe_low_ess(table_ess - 1).startswith("the tail effective sample size of m")
    else:
        assert report.describe_low_ess(1e5).endswith(f"of m is below 100000 (down to {table_ess:.0f})")
