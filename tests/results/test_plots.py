"""The plots and the report."""

from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.patches import FancyArrowPatch, Rectangle

from bugs2pymc import BugsError
from bugs2pymc.results.figures import render_figure
from tests.results.exact_fits import (
    NORMAL_MEAN_MODEL,
    Y,
    build_exact_fit,
    build_hospitals_fit,
    build_normal_mean_fit,
    create_rng,
)

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def collect_texts(figure):
    return {text.get_text().strip() for text in figure.findobj(matplotlib.text.Text)}


@pytest.mark.parametrize(
    "kind", ["trace", "density", "histogram", "autocorrelation", "quantiles", "gelman", "caterpillar", "pairs", "prior"]
)
def test_plot_labels_are_literal_bugs_names(kind):
    figure = build_normal_mean_fit(total=400).plot(kind, {"draw": "y[1:2] * m", "$\\bad{$": "m", "chain": "m > 0"})
    assert {"draw[1]", "draw[2]", "$\\bad{$", "chain"} <= collect_texts(figure)
    assert render_figure(figure).startswith(b"\x89PNG")


def test_the_density_marks_both_intervals():
    fit = build_hospitals_fit()
    bars = [line.get_xdata() for line in fit.plot("density").axes[0].lines[-2:]]
    assert np.ravel(bars) == pytest.approx(fit.intervals().loc["theta"].to_numpy())


def test_residual_boxes_are_ordered_by_median():
    labels = [label.get_text() for label in build_hospitals_fit().plot("residuals").axes[0].get_xticklabels()]
    assert labels == [f"y[{h}]" for h in (5, 1, 4, 7, 12, 6, 9, 3, 10, 2, 11, 8)]


def test_the_predictive_check_marks_the_observed_value():
    (line,) = build_normal_mean_fit().plot("predictive", statistic="max(y[])").axes[0].lines
    assert line.get_xdata()[0] == Y.max()


def test_band_is_the_posterior_interval_at_each_sorted_covariate():
    axes = build_normal_mean_fit().plot("band", "m * y[]", x="y", points="y, 2 * y", prob=0.9).axes[0]
    x = np.sort(Y)
    np.testing.assert_allclose(axes.lines[0].get_xydata(), np.c_[x, x * Y.sum() / 5], atol=0.03)
    band, points = axes.collections
    vertices = band.get_paths()[0].vertices
    widths = [np.ptp(vertices[vertices[:, 0] == value, 1]) for value in x]
    assert widths == pytest.approx(2 * 1.645 * 5**-0.5 * abs(x), rel=0.03)
    np.testing.assert_allclose(points.get_offsets(), np.c_[Y, 2 * Y])


@pytest.mark.parametrize(
    ("nodes", "options", "expected_message"),
    [(None, {}, "needs a vector"), ("m", {}, "0 dimensions"), ("m * y", {"x": [1, 2]}, "x has 2"),
     ("m * y", {"x": "m * y"}, "data alone"), ("m * y", {"points": "y"}, "two vectors"),
     ("y", {"lags": 1}, "no option")],
)  # fmt: skip
def test_invalid_band_plot_is_rejected(nodes, options, expected_message):
    with pytest.raises(BugsError, match=expected_message):
        build_normal_mean_fit(total=40).plot("band", nodes, **options)


def test_prior_curve_is_the_prior_density_and_is_absent_if_improper():
    text = "model { m ~ dnorm(1, 4)\n f ~ dflat()\n y ~ dnorm(m + f, 1) }"
    draws = create_rng().normal(size=400)
    proper_axes, improper_axes = (
        build_exact_fit(text, {"y": 0}, total=400, m=draws, f=draws).plot("prior", "m, f > 0").axes
    )
    x, density = proper_axes.lines[-1].get_data()
    np.testing.assert_allclose(density, np.sqrt(2 / np.pi) * np.exp(-2 * (x - 1) ** 2), atol=0.02)
    assert "prior" not in improper_axes.get_legend_handles_labels()[1]


def test_pairs_plot_shows_joint_draws():
    grid = np.reshape(build_normal_mean_fit(total=400).plot("pairs", "m, -2 * m").axes, (2, 2))
    x, y = grid[1, 0].collections[0].get_offsets().T
    np.testing.assert_allclose(y, -2 * x)
    assert grid[0, 1].texts[0].get_text() == "r = -1.00"


def test_autocorrelation_matches_its_definition():
    fit = build_normal_mean_fit(total=400)
    centred = fit.draws("m")[0] - fit.draws("m")[0].mean()
    expected = np.correlate(centred, centred, "full")[99:105] / (centred @ centred)
    np.testing.assert_allclose(fit.plot("autocorrelation", lags=5).axes[0].lines[0].get_ydata(), expected)


def test_each_plate_encloses_only_its_own_vertices():
    text = """model { m ~ dnorm(0, 1)\n s <- exp(m)
      for (i in 1:2) { a[i] ~ dnorm(m, 1)
        for (j in 1:3) { b[i, j] ~ dnorm(a[i], s) } }
      for (k in 1:4) { c[k] ~ dnorm(m, 1) } }"""
    (axes,) = build_exact_fit(text, total=40).plot("graph").axes
    label_coordinates = {
        label.get_text()[0]: label.get_position() for label in axes.texts if " in " not in label.get_text()
    }
    plates = [patch.get_bbox() for patch in axes.patches if isinstance(patch, Rectangle)]
    enclosed_names = [
        "".join(sorted(name for name, point in label_coordinates.items() if box.contains(*point))) for box in plates
    ]
    assert sorted(enclosed_names) == ["ab", "b", "c"]
    assert sum(isinstance(patch, FancyArrowPatch) for patch in axes.patches) == 5


def test_unknown_plot_kind_suggests_closest_match():
    with pytest.raises(BugsError, match="did you mean trace"):
        build_normal_mean_fit(total=40).plot("traces")


class ReportParser(HTMLParser):
    def __init__(self, fit, output_directory):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        fit.report(output_directory / "report.html")
        self.feed((output_directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_html(tmp_path, monkeypatch):
    monkeypatch.delattr(plt, "new_figure_manager")  # this would load the GUI back end
    comment = "# </pre><script>alert(1)</script> {{ 7 * 7 }}\n"
    model = tmp_path / "a&lt;b.bug"
    model.write_text(NORMAL_MEAN_MODEL.replace("{", "{ " + comment, 1))
    page = ReportParser(build_normal_mean_fit(text=model, problems=("<img src=x> is stuck",), total=400), tmp_path)
    assert "script" not in page.tags
    assert len(page.links) == 6
    assert all(link.startswith("data:image/png;base64,") for link in page.links)
    for expected_text in (
        comment,
        model.name,
        "<img src=x> is stuck",
        "cannot be trusted",
        "plummer",
        "pm.Normal(",
        "seed 1",
    ):
        assert expected_text in page.text


def test_report_truncates_large_arrays(tmp_path):
    text = "model { for (i in 1:3000) { x[i] ~ dnorm(0, 1)\n y[i] ~ dnorm(x[i], 100) } }"
    fit = build_exact_fit(text, {"y": np.zeros(3000)}, ["x"], total=100, x=create_rng().normal(0, 0.1, (100, 3000)))
    page = ReportParser(fit, tmp_path)
    assert "x: the first 1000 of 3000 elements" in page.text
    assert page.tags.count("details") == 1
    assert (tmp_path / "report.html").stat().st_size < 2_000_000


def test_report_renders_for_deterministic_model(tmp_path):
    assert "Not shown" in ReportParser(build_exact_fit("model { x <- 2 }", total=40), tmp_path).text
