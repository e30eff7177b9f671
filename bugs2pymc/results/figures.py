"""Figures that need no GUI back end, their common style, and grids of panels."""

import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from bugs2pymc.errors import make_error

BLUE, ORANGE, GREY = "#2a6fb0", "#d1600a", "#59636e"
STYLE: Any = {
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, "#2f9160", "#a4509f", "#c9a227", GREY]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # labels are user input, not mathtext
}
SINGLE_PANEL_INCHES = (6, 3.4)
PAGE_WIDTH_INCHES = 9.6


class PlotFigure(Figure):
    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        """A notebook displays a cell's value and then each open figure, so close this one when it is displayed."""
        if self.canvas.manager is not None and "inline" in matplotlib.get_backend():
            from matplotlib import pyplot as plt

            plt.close(self)
        return {}


def register_with_pyplot(figure: Figure) -> Figure:
    """Let `pyplot.show` and notebooks display `figure`. This loads the user's back end."""
    from matplotlib import pyplot as plt

    return plt.figure(FigureClass=lambda *_, **__: figure)  # type: ignore[arg-type]


def render_figure(figure: Figure, file_format: str = "png") -> bytes:
    if file_format not in figure.canvas.get_supported_filetypes():
        raise make_error("bad-option", f"a plot cannot be saved as {file_format!r}", help="use .png, .svg or .pdf")
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(buffer, format=file_format, dpi=120)
    return buffer.getvalue()


def create_axes(figure_size: tuple[float, float] = SINGLE_PANEL_INCHES) -> tuple[Figure, Axes]:
    figure = PlotFigure(figsize=figure_size)
    return figure, figure.add_subplot()


def set_subtitle(figure: Figure, title: str) -> None:
    if title:
        figure.suptitle(title, color=GREY, size=9)


def plot_panels[T](
    panels: Mapping[str, T], title: str, draw_panel: Callable[[Axes, T], None], xlabel: str = ""
) -> Figure:
    """Return a grid with a panel for each item of `panels`, and one legend."""
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    figure = PlotFigure(figsize=SINGLE_PANEL_INCHES if len(panels) == 1 else (PAGE_WIDTH_INCHES, 0.5 + 2.1 * row_count))
    legend: dict[str, Any] = {}
    for panel_number, (label, content) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number, title=label, xlabel=xlabel)
        draw_panel(axes, content)
        legend |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(len(legend), 6))
    set_subtitle(figure, title)
    return figure
