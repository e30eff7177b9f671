"""A curve with its pointwise posterior band against a covariate."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bugs2pymc import semantics
from bugs2pymc.errors import make_error
from bugs2pymc.ir.expressions import FlatAccess
from bugs2pymc.results.figures import BLUE, ORANGE, create_axes
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.predictive import thin_for_plot
from bugs2pymc.results.recompute import evaluate_broadcast, recompute_variables
from bugs2pymc.results.scaling import compute_scale, format_scaled_label
from bugs2pymc.results.summary import check_probability, compute_sorted_quantile
from bugs2pymc.results.variable_draws import split_node_list

# Heuristic: more than a plot's width can resolve.
MAX_CURVE_POINTS, MAX_DATA_POINTS = 400, 5000

type Coordinates = str | Sequence[float] | np.ndarray  # a BUGS expression of the data, or the values


def plot_band(
    fit: Posterior,
    selection: Any,
    x: Coordinates | None = None,
    points: str | tuple[Coordinates, Coordinates] | None = None,
    prob: float = 0.95,
) -> Figure:
    """Plot the median and `prob` interval of each vector in `selection` against `x`, and the (x, y) data `points`."""
    check_probability(prob)
    curves = selection if isinstance(selection, Mapping) else {text: text for text in split_node_list(selection or ())}
    if not curves:
        raise make_error("bad-option", "a band plot needs a vector node or expression, such as mu")
    figure, axes = create_axes()
    bands = {label: _compute_band(fit, text, x, prob) for label, text in curves.items()}
    scale = compute_scale(np.hstack([quantiles for _, quantiles in bands.values()]))
    for curve_index, (label, (x_values, quantiles)) in enumerate(bands.items()):
        lower, median, upper = quantiles / scale
        color = f"C{curve_index}" if len(curves) > 1 else BLUE
        axes.plot(x_values, median, color=color, label=label if len(curves) > 1 else "median")
        band_label = None if curve_index else f"{100 * prob:g}% interval"
        axes.fill_between(x_values, lower, upper, color=color, alpha=0.2, linewidth=0, label=band_label)
    x_label = x if isinstance(x, str) else "index" if x is None else ""
    if points is not None:
        pair: Sequence[Coordinates] = split_node_list(points) if isinstance(points, str) else points
        values = [_evaluate_coordinates(fit, coordinates) for coordinates in pair]
        if len(values) != 2 or len(values[0]) != len(values[1]):
            raise make_error("bad-option", "points must be two vectors of one length, such as 'dose, deaths / n'")
        stride = ceil(len(values[0]) / MAX_DATA_POINTS)
        size, alpha = (22, 1.0) if len(values[0]) <= MAX_CURVE_POINTS else (4, 0.3)
        point_label = pair[1] if isinstance(pair[1], str) else "data"
        color = ORANGE if len(curves) == 1 else "black"
        axes.scatter(
            values[0][::stride], values[1][::stride] / scale, size, color=color, alpha=alpha, lw=0, label=point_label
        )
        x_label = pair[0] if isinstance(pair[0], str) else x_label
    axes.set(xlabel=x_label, ylabel=format_scaled_label(next(iter(curves)) if len(curves) == 1 else "", scale))
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _evaluate_coordinates(fit: Posterior, coordinates: Coordinates) -> np.ndarray:
    if not isinstance(coordinates, str):
        return np.ravel(np.asarray(coordinates, float))
    graph, name = semantics.add_derived_node(fit.model, coordinates)
    if np.isnan(values := graph.arrays[name].known_values.ravel()).all():
        raise make_error("bad-option", f"{coordinates} must follow from the data alone to be a coordinate")
    return values


def _compute_band(fit: Posterior, text: str, x: Coordinates | None, prob: float) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted values of `x`, and the lower limit, median and upper limit of `text`, which may be infinite."""
    x_values, draws = _compute_curve(fit, text, x)
    sorted_draws = np.sort(draws.T)
    with np.errstate(invalid="ignore"):
        quantiles = [compute_sorted_quantile(sorted_draws, p) for p in ((1 - prob) / 2, 0.5, (1 + prob) / 2)]
    return x_values, np.array(quantiles)


def _compute_curve(fit: Posterior, text: str, x: Coordinates | None) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted values of `x`, and the (draw, point) draws of `text` at them. Only these elements are computed."""
    graph, name = semantics.add_derived_node(fit.model, text)
    shape = graph.arrays[name].shape
    if len(shape) != 1:
        raise make_error("bad-option", f"a band plot needs a vector, and {text} has {len(shape)} dimensions")
    x_values = np.arange(1.0, shape[0] + 1) if x is None else _evaluate_coordinates(fit, x)
    if len(x_values) != shape[0]:
        raise make_error("bad-option", f"{text} has {shape[0]} elements, but x has {len(x_values)}")
    order = np.argsort(x_values, kind="stable")[: np.count_nonzero(~np.isnan(x_values))]
    order = order[np.linspace(0, len(order) - 1, min(len(order), MAX_CURVE_POINTS)).round().astype(int)]
    access = FlatAccess(name, order[None])
    fit = thin_for_plot(fit, shape[0])
    chunks = [evaluate_broadcast(access, values)[:, 0] for values in recompute_variables(fit, [access], graph)]
    return x_values[order], np.concatenate(chunks)
