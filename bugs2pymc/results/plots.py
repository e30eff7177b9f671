"""The plots of a fit, with BUGS labels and 95% intervals."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import fft

from bugs2pymc.errors import make_error, suggest_name
from bugs2pymc.ir.graph import Role
from bugs2pymc.results import coda, diagram, outliers, predictive, summary
from bugs2pymc.results.band_plot import plot_band
from bugs2pymc.results.figures import (
    BLUE,
    GREY,
    ORANGE,
    PAGE_WIDTH_INCHES,
    STYLE,
    PlotFigure,
    create_axes,
    plot_panels,
    set_subtitle,
)
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import select_variable_draws
from bugs2pymc.results.scaling import compute_scale, format_scaled_label
from bugs2pymc.results.variable_draws import MAX_BATCH_VALUES, NodeSelection, VariableDraws, collect_labels

# Heuristic limits that trade completeness against legibility.
MAX_PANELS, MAX_PAIRED_ELEMENTS, MAX_PLOT_ROWS = 12, 6, 50
MAX_BAR_CHART_RANGE = 200  # of integer draws
MAX_HORIZONTAL_LABELS = 12
MAX_SCATTER_POINTS = 2000
MAX_PRIOR_MARGIN_FACTOR = 1.5  # times the posterior's range, on each side: a vague prior must not hide the posterior

type DrawsByLabel = dict[str, np.ndarray]  # (chain, draw) by label


def create_plot(fit: Posterior, kind: str, selection: NodeSelection = None, **options: Any) -> Figure:
    """Return a figure that pyplot does not manage, so no GUI back end is loaded."""
    functions = NODE_PLOT_FUNCTIONS | FIT_PLOT_FUNCTIONS
    if kind not in functions:
        message = f"the kinds of plot are {', '.join(functions)}; not {kind!r}"
        raise make_error("bad-option", message, help=suggest_name(kind, functions))
    argument_count = 1 if kind in NODE_PLOT_FUNCTIONS else 2
    option_names = list(inspect.signature(functions[kind]).parameters)[argument_count:]
    for name in options.keys() - option_names:
        raise make_error("bad-option", f"a {kind} plot has no option {name}", help=suggest_name(name, option_names))
    with matplotlib.rc_context(STYLE):
        if kind in NODE_PLOT_FUNCTIONS:
            return functions[kind](select_variable_draws(fit, selection), **options)
        return functions[kind](fit, selection, **options)


def _split_elements(variables: Sequence[VariableDraws], plot_description: str, min_chains: int = 1) -> DrawsByLabel:
    varying_variables = coda.select_diagnosable_elements(variables, plot_description, min_chains)
    draws = (
        variable.values[..., index] for variable in varying_variables for index in range(len(variable.flat_indices))
    )
    return dict(zip((title for variable in varying_variables for title in variable.titles), draws, strict=True))


def _select_unscaled_elements(
    variables: Sequence[VariableDraws], plot_description: str, min_chains: int = 1, max_count: int = MAX_PANELS
) -> tuple[DrawsByLabel, str]:
    """Return at most `max_count` elements, and a title that reports any truncation.

    Arrays come in order, except that one too large to show whole comes last.
    """
    variables = sorted(variables, key=lambda variable: len(variable.flat_indices) >= max_count)
    series = _split_elements(variables, plot_description, min_chains)
    title = f"{max_count} of {len(series):,} elements" * (len(series) > max_count)
    return {label: draws.astype(float) for label, draws in list(series.items())[:max_count]}, title


def _select_panel_elements(
    variables: Sequence[VariableDraws], plot_description: str, min_chains: int = 1, max_count: int = MAX_PANELS
) -> tuple[DrawsByLabel, str]:
    series, title = _select_unscaled_elements(variables, plot_description, min_chains, max_count)
    return _rescale_each_series(series), title


def _rescale_each_series(series: DrawsByLabel) -> DrawsByLabel:
    """Divide each item of extreme magnitude by a power of ten, which its label then states."""
    scales = {label: compute_scale(draws) for label, draws in series.items()}
    return {format_scaled_label(label, scale): series[label] / scale for label, scale in scales.items()}


def plot_trace(variables: Sequence[VariableDraws]) -> Figure:
    def draw_panel(axes: Axes, draws: np.ndarray) -> None:
        axes.plot(np.arange(1, draws.shape[1] + 1), draws.T, linewidth=0.5, alpha=0.7)

    return plot_panels(*_select_panel_elements(variables, "a trace plot"), draw_panel, "draw")


def plot_autocorrelation(variables: Sequence[VariableDraws], lags: int = 40) -> Figure:
    def draw_panel(axes: Axes, draws: np.ndarray) -> None:
        draws = draws / compute_scale(draws, axis=1)[:, None]
        spectrum = fft.rfft(draws - draws.mean(axis=1, keepdims=True), 2 * draws.shape[1])
        autocovariances = fft.irfft(abs(spectrum) ** 2)[:, : min(lags + 1, draws.shape[1])]
        with np.errstate(invalid="ignore"):  # one chain may be constant
            axes.plot((autocovariances / autocovariances[:, :1]).T, linewidth=1)
        axes.axhline(0, color=GREY, linewidth=0.6)

    return plot_panels(*_select_unscaled_elements(variables, "an autocorrelation plot"), draw_panel, "lag")


def plot_pairs(variables: Sequence[VariableDraws]) -> Figure:
    """Plot each element's distribution on the diagonal, and a scatter plot of each pair below it."""
    series, title = _select_panel_elements(variables, "a pairs plot", max_count=MAX_PAIRED_ELEMENTS)
    if (count := len(series)) < 2:
        raise make_error("bad-option", "a pairs plot needs at least two elements that vary")
    labels, draws = list(series), np.array([item.ravel() for item in series.values()])
    points, correlations = draws[:, :: math.ceil(draws.shape[1] / MAX_SCATTER_POINTS)], np.corrcoef(draws)
    limits = [(inliers.min(), inliers.max()) for inliers in map(summary.drop_outliers, draws)]
    figure = PlotFigure(figsize=(min(PAGE_WIDTH_INCHES, 1.5 + 1.7 * count),) * 2)
    grid = figure.subplots(count, count, sharex="col")
    for (row, column), axes in np.ndenumerate(grid):
        if row == column:
            _draw_distribution(axes, np.sort(draws[row]))
            axes.set_yticks([])
            axes.spines["left"].set_visible(False)
        elif row > column:
            is_shown = np.all([np.clip(points[k], *limits[k]) == points[k] for k in (row, column)], axis=0)
            axes.scatter(points[column, is_shown], points[row, is_shown], s=4, alpha=0.3, linewidths=0)
            axes.tick_params(labelleft=column == 0)
        else:
            text = f"r = {correlations[row, column]:.2f}"
            axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=GREY)
            axes.set_axis_off()
        axes.locator_params(axis="x", nbins=3)
        axes.set(xlabel=labels[column] * (row == count - 1), ylabel=labels[row] * (column == 0 < row))
    set_subtitle(figure, title)
    return figure


def _subsample_by_median(series: DrawsByLabel, item_description: str) -> tuple[DrawsByLabel, str]:
    """Sort by median. Above MAX_PLOT_ROWS, keep both extremes and evenly spaced ranks between them."""
    labels, draws = list(series), list(series.values())
    batch_size = max(1, MAX_BATCH_VALUES // draws[0].size)
    with np.errstate(over="ignore", invalid="ignore"):  # the medians only set the order
        medians = [
            np.median(draws[start : start + batch_size], axis=(1, 2)) for start in range(0, len(draws), batch_size)
        ]
    sorted_labels = [labels[index] for index in np.argsort(np.concatenate(medians), kind="stable")]
    title = f"{MAX_PLOT_ROWS} of {len(sorted_labels):,} {item_description}, spread by rank" * (
        len(sorted_labels) > MAX_PLOT_ROWS
    )
    if title:
        tail_count = MAX_PLOT_ROWS // 10
        middle_ranks = np.linspace(
            tail_count, len(sorted_labels) - tail_count - 1, MAX_PLOT_ROWS - 2 * tail_count
        ).astype(int)
        sorted_labels = [
            *sorted_labels[:tail_count],
            *(sorted_labels[rank] for rank in middle_ranks),
            *sorted_labels[-tail_count:],
        ]
    return {label: series[label].astype(float) for label in sorted_labels}, title


def plot_caterpillar(variables: Sequence[VariableDraws], ordered: bool = False) -> Figure:
    """Plot medians with 50% and 95% intervals."""
    series, title = _split_elements(variables, "a caterpillar plot"), ""
    if ordered or len(series) > MAX_PLOT_ROWS:
        series, title = _subsample_by_median(series, "elements")
    scale = compute_scale(np.array(list(series.values())))
    figure, axes = create_axes((4.7, 1 + 0.18 * len(series)))
    quantiles = np.array([np.quantile(draws / scale, list(summary.QUANTILES.values())) for draws in series.values()]).T
    rows = np.arange(len(series))
    axes.hlines(rows, quantiles[0], quantiles[4], color=BLUE, linewidth=1)
    axes.hlines(rows, quantiles[1], quantiles[3], color=BLUE, linewidth=3)
    axes.plot(quantiles[2], rows, "o", color=BLUE, markerfacecolor="white", markersize=4.5)
    axes.set_yticks(rows, list(series))
    axes.set(ylim=(len(series) - 0.4, -0.6), xlabel=format_scaled_label("median, with 50% and 95% intervals", scale))
    set_subtitle(figure, title)
    return figure


def _is_bar_chart(draws: np.ndarray) -> bool:
    return summary.is_integer_valued(draws) and bool(np.ptp(draws) <= MAX_BAR_CHART_RANGE)


def _draw_distribution(axes: Axes, sorted_draws: np.ndarray, histogram: bool = False) -> None:
    """Draw a bar chart for integer draws; otherwise a density curve or a histogram."""
    if _is_bar_chart(sorted_draws):
        values, counts = np.unique(sorted_draws, return_counts=True)
        axes.bar(values, counts / len(sorted_draws), color=BLUE, alpha=0.6)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    elif not summary.can_bin_draws(inliers := summary.drop_outliers(sorted_draws)):
        axes.vlines(np.median(inliers), 0, len(inliers) / len(sorted_draws), color=BLUE)  # a point mass
    elif histogram or sorted_draws[len(sorted_draws) // 20] == sorted_draws[-1 - len(sorted_draws) // 20]:
        axes.hist(inliers, bins=40, density=True, color=BLUE, alpha=0.6)
    else:
        grid, densities = summary.estimate_density(sorted_draws)
        axes.fill_between(grid, densities, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(grid, densities, color=BLUE)
    axes.locator_params(axis="x", nbins=5)


def plot_density(variables: Sequence[VariableDraws], prob: float = 0.95, histogram: bool = False) -> Figure:
    def draw_panel(axes: Axes, draws: np.ndarray) -> None:
        sorted_draws = summary.sort_pooled_draws(draws[..., None])
        _draw_distribution(axes, sorted_draws[0], histogram)
        bar_offset = -0.045 * axes.get_ylim()[1]
        equal_tailed_interval = np.quantile(sorted_draws, [(1 - prob) / 2, (1 + prob) / 2])
        bar_style: dict[str, Any] = {"linewidth": 2.5, "marker": "|", "markersize": 5, "solid_capstyle": "butt"}
        axes.plot(
            equal_tailed_interval,
            [bar_offset, bar_offset],
            color=GREY,
            label=f"{100 * prob:g}% equal-tailed",
            **bar_style,
        )
        axes.plot(
            np.ravel(summary.compute_hpd_interval(sorted_draws, prob)),
            [2 * bar_offset] * 2,
            color=ORANGE,
            label=f"{100 * prob:g}% HPD",
            **bar_style,
        )
        axes.set_ylim(bottom=3 * bar_offset)

    return plot_panels(*_select_panel_elements(variables, "a density plot"), draw_panel)


def plot_histogram(variables: Sequence[VariableDraws], prob: float = 0.95) -> Figure:
    return plot_density(variables, prob, histogram=True)


def plot_prior(fit: Posterior, selection: NodeSelection) -> Figure:
    """Plot each element's posterior over its prior. An element whose prior cannot be drawn from has only the former."""
    series, title = _select_unscaled_elements(select_variable_draws(fit, selection), "a plot of the prior")
    element_names = [title.partition(" ")[0] for title in series]  # without their category labels
    prior_variables = predictive.sample_prior(fit, element_names if selection is None else cast("Any", selection))
    prior_series = {
        label: variable.values[..., index].ravel()
        for variable in prior_variables
        for index, label in enumerate(variable.titles)
    }

    def draw_panel(axes: Axes, label: str) -> None:
        scale = compute_scale(series[label])
        axes.set_title(format_scaled_label(label, scale))
        posterior_draws = np.sort(series[label].ravel()) / scale
        _draw_distribution(axes, posterior_draws)
        axes.plot([], color=BLUE, label="posterior")
        if label not in prior_series:
            axes.set_xlabel("the prior cannot be drawn from", color=GREY)
            return
        with np.errstate(over="ignore"):  # an infinite draw is outside the bins, as the finite one was
            prior_draws = prior_series[label] / scale
        left, right = summary.drop_outliers(posterior_draws)[[0, -1]]
        prior_range = np.nanquantile(prior_draws, [0.001, 0.999], method="nearest")
        margin = MAX_PRIOR_MARGIN_FACTOR * (right - left)
        left, right = np.clip(prior_range, [left - margin, right], [left, right + margin])
        is_discrete = _is_bar_chart(posterior_draws)
        if not (is_discrete or summary.can_bin_draws(np.array([left, right]))):
            return
        edges = np.arange(np.floor(left) - 0.5, np.ceil(right) + 1) if is_discrete else np.linspace(left, right, 41)
        densities = np.histogram(prior_draws, edges)[0] / len(prior_draws) / np.diff(edges)
        axes.plot(edges[1:] - np.diff(edges) / 2, densities, "o" if is_discrete else "-", color=ORANGE, label="prior")

    return plot_panels({label: label for label in series}, title, draw_panel)


def _choose_prefix_lengths(draws: np.ndarray, min_length: int) -> np.ndarray:
    return np.unique(np.linspace(min(min_length, draws.shape[1] // 2), draws.shape[1], 50).astype(int))


def plot_quantiles(variables: Sequence[VariableDraws]) -> Figure:
    """Plot each chain's cumulative median and 95% interval against the draw count."""

    def draw_panel(axes: Axes, draws: np.ndarray) -> None:
        lengths = _choose_prefix_lengths(draws, 10)
        quantile_values = np.array([np.quantile(draws[:, :length], [0.5, 0.025, 0.975], axis=1) for length in lengths])
        for chain in range(len(draws)):
            axes.plot(lengths, quantile_values[:, 0, chain], color=f"C{chain}", linewidth=1, label=f"chain {chain + 1}")
            axes.plot(lengths, quantile_values[:, 1:, chain], color=f"C{chain}", linewidth=1, linestyle="--")

    return plot_panels(*_select_panel_elements(variables, "a plot of cumulative quantiles"), draw_panel, "draws")


def plot_gelman_rubin(variables: Sequence[VariableDraws]) -> Figure:
    """Plot the scale reduction factor of the second half of the first n draws against n."""

    def draw_panel(axes: Axes, draws: np.ndarray) -> None:
        lengths = _choose_prefix_lengths(draws, 50)
        with np.errstate(all="ignore"):
            reductions = [coda.compute_scale_reduction(draws[:, length // 2 : length, None]) for length in lengths]
        axes.plot(lengths, [reduction["psrf"] for reduction in reductions], color=BLUE, label="Gelman-Rubin factor")
        axes.plot(
            lengths, [reduction["upper_limit"] for reduction in reductions], "--", color=ORANGE, label="97.5% limit"
        )
        axes.axhline(1, color=GREY, linewidth=0.6)

    return plot_panels(
        *_select_unscaled_elements(variables, "the Gelman-Rubin plot", min_chains=2), draw_panel, "last draw"
    )


def plot_residuals(fit: Posterior, _: NodeSelection) -> Figure:
    """Plot box plots whose boxes span the central 50% of the draws and whose whiskers span 95%."""
    element_count = sum(item.target.flat_indices.size for item in fit.model.graph.get_stochastic(Role.OBSERVED))
    variables = outliers.compute_residuals(predictive.thin_for_plot(fit, element_count))
    draws = (variable.values[..., index] for variable in variables for index in range(len(variable.flat_indices)))
    series, title = _subsample_by_median(dict(zip(collect_labels(variables), draws, strict=True)), "observations")
    figure, axes = create_axes((min(PAGE_WIDTH_INCHES, 4 + 0.25 * len(series)), 3.6))
    axes.axhline(0, color=GREY, linewidth=0.6)
    style: dict[str, Any] = {"boxprops": {"facecolor": "#aac6e2", "edgecolor": BLUE}, "medianprops": {"color": ORANGE}}
    scale = max(1.0, float(compute_scale(np.array(list(series.values())))))
    axes.axhspan(-2 / scale, 2 / scale, color="#eef1f4", zorder=0)
    boxes = [draws[np.isfinite(draws)] / scale for draws in series.values()]
    axes.boxplot(boxes, whis=(2.5, 97.5), showfliers=False, tick_labels=list(series), patch_artist=True, **style)
    axes.tick_params(axis="x", labelrotation=90 * (len(series) > MAX_HORIZONTAL_LABELS))
    axes.set(ylabel=format_scaled_label("Pearson residual", scale), title=title)
    return figure


def plot_predictive_check(
    fit: Posterior, _: NodeSelection, statistic: predictive.Statistic | None = None, node: str | None = None
) -> Figure:
    """Plot replicated against observed values of `statistic`, or of the data sets if `statistic` is None."""
    if statistic is None:
        return _plot_replicated_data(fit)
    check = predictive.run_predictive_check(fit, statistic, node)
    figure, axes = create_axes()
    axes.set_title(f"{check.name}: P(replicated ≥ observed) = {check.p_value:.3g}")
    is_finite = np.isfinite(check.observed) & np.isfinite(check.replicated)
    if not is_finite.any():
        raise make_error("nothing-varies", f"a predictive plot needs draws in which {check.name} is finite")
    statistics = np.array([check.observed[is_finite], check.replicated[is_finite]], float)
    observed, replicated = statistics / (scale := compute_scale(statistics))
    if np.ptp(observed):
        stride = math.ceil(observed.size / MAX_SCATTER_POINTS)
        axes.scatter(observed[::stride], replicated[::stride], s=5, alpha=0.4, linewidths=0)
        axes.axline((observed.mean(),) * 2, slope=1, color=ORANGE)
        axes.set(xlabel=format_scaled_label("observed", scale), ylabel=format_scaled_label("replicated", scale))
    else:
        _draw_distribution(axes, np.sort(replicated), histogram=True)
        axes.axvline(observed[0], color=ORANGE, linewidth=2, label="observed")
        axes.set_xlabel(format_scaled_label("", scale))
        axes.legend()
    return figure


def _plot_replicated_data(fit: Posterior) -> Figure:
    def draw_panel(axes: Axes, datasets: np.ndarray) -> None:
        for index, replicate in enumerate(datasets[1:]):
            if (is_defined := ~np.isnan(replicate)).any():
                axes.ecdf(
                    replicate[is_defined], color=BLUE, alpha=0.2, linewidth=0.8, label=None if index else "replicated"
                )
        axes.ecdf(datasets[0], color=ORANGE, linewidth=2, label="observed")
        axes.set_ylabel("cumulative probability")

    datasets_by_name = dict(list(predictive.sample_replicated_datasets(fit, 40).items())[:MAX_PANELS])
    return plot_panels(_rescale_each_series(datasets_by_name), "", draw_panel)


NODE_PLOT_FUNCTIONS: dict[str, Callable[..., Figure]] = {
    "trace": plot_trace,
    "density": plot_density,
    "histogram": plot_histogram,
    "autocorrelation": plot_autocorrelation,
    "quantiles": plot_quantiles,
    "gelman": plot_gelman_rubin,
    "caterpillar": plot_caterpillar,
    "pairs": plot_pairs,
}
# These take the fit and the node selection.
FIT_PLOT_FUNCTIONS: dict[str, Callable[..., Figure]] = {
    "band": plot_band,
    "prior": plot_prior,
    "residuals": plot_residuals,
    "predictive": plot_predictive_check,
    "graph": lambda fit, _: diagram.draw_graph(fit.model.graph),
}
