"""Summaries, plots and the report of draws that are infinite, or near the limits of float64."""

import numpy as np
import pytest

from bugs2pymc import TrustWarning
from bugs2pymc.results.figures import render_figure
from bugs2pymc.results.plots import create_plot
from tests.results.exact_fits import build_exact_fit, create_rng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DRAW_COUNT = 200


def build_vague_fit(statements, monitor):
    rng = create_rng()
    text = f"model {{ a ~ dnorm(0, 1.0E-6)\n x ~ dpois(1)\n {statements} }}"
    draws = {"a": rng.normal(0, 1000, DRAW_COUNT), "x": rng.poisson(1, DRAW_COUNT)}
    return build_exact_fit(text, monitor=monitor, total=DRAW_COUNT, **draws)


def test_the_report_shows_infinite_and_extreme_draws(tmp_path):
    expressions = ["exp(a)", "1 / x", "exp(min(a, 709))", "1.0E308 * cos(a)", "1.0E20 + 1.0E5 * step(a)"]
    fit = build_vague_fit("\n".join(f"e[{k}] <- {text}" for k, text in enumerate(expressions, 1)), ["e"])
    fit.report(tmp_path / "report.html")
    assert "Not shown" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert fit.summary()["mean"].iloc[:2].tolist() == [np.inf, np.inf]


@pytest.mark.parametrize("scale", [1e-300, 1e308])
def test_summaries_scale_with_the_draws(scale):
    fit = build_vague_fit(f"unit <- cos(a)\n scaled <- {scale:.1E} * unit", ["unit", "scaled"])
    for table in (fit.summary(), fit.estimates(), fit.standard_errors(), fit.geweke(), fit.gelman_rubin().table):
        for name, column in table.items():
            is_invariant = name.startswith(("ess", "r_hat", "effective", "chain", "psrf", "upper_limit"))
            assert column["scaled"] / (1 if is_invariant else scale) == pytest.approx(column["unit"]), name
    assert create_plot(fit, "prior", "scaled").axes[0].get_title().startswith("scaled (in units of 1e")


def test_a_band_keeps_its_finite_quantiles():
    fit = build_vague_fit("for (i in 1:3) { e[i] <- i / x }", ["e"])
    figure = create_plot(fit, "band", "e")
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx([1, 2, 3])
    assert render_figure(figure).startswith(b"\x89PNG")


def test_criteria_report_a_deviance_whose_variance_overflows():
    draws = create_rng().normal(0, 1, DRAW_COUNT)
    text = "model { m ~ dnorm(0, 1)\n for (i in 1:2) { y[i] ~ dnorm(m, 1.0E200) } }"
    fit = build_exact_fit(text, {"y": [0, 1]}, total=DRAW_COUNT, m=draws)
    with pytest.warns(TrustWarning, match="no finite variance"):
        assert np.isnan(fit.dic().loc["variance", "pD"])
    with pytest.warns(TrustWarning, match="WAIC is unreliable"):
        assert fit.waic().p == np.inf
