"""The self-contained HTML report of a fit."""

from __future__ import annotations

import base64
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bugs2pymc import semantics, translation
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.graph import Role
from bugs2pymc.results import criteria, dic, markup, plots
from bugs2pymc.results.figures import render_figure
from bugs2pymc.results.overview import build_overview, group_rows_by_array
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import select_variable_draws
from bugs2pymc.results.table import Table
from bugs2pymc.results.trust import TrustWarning

# Heuristic limits that trade completeness against page length and file size.
MAX_EXPANDED_ROWS = 25  # the table of a longer array is collapsed
MAX_TABLE_ROWS = 1000  # per table
MAX_CATERPILLAR_PLOTS = 4


@dataclass
class Section:
    """The `content` of a report section, or None if it failed. `notes` has its error and warning messages."""

    content: Any = None
    notes: list[str] = field(default_factory=list)


def _build_section(build_content: Callable[[], Any]) -> Section:
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", TrustWarning)
        try:
            section = Section(build_content())
        except BugsError as exception:
            section = Section(notes=[f"Not shown: {exception.diagnostics[0].message}."])
    section.notes += dict.fromkeys(
        str(warning.message) for warning in caught_warnings if warning.category is TrustWarning
    )
    return section


def render_report(fit: Posterior, table: Table) -> str:
    """Return the HTML page. `table` is the summary of all monitored nodes."""

    def build_figure_section(kind: str, nodes: Any = None) -> Section:
        return _build_section(lambda: base64.b64encode(render_figure(plots.create_plot(fit, kind, nodes))).decode())

    folded_names = build_overview(fit, table).folded_tables.keys()
    rows_by_array = group_rows_by_array(table)
    collapsed_rows = {
        name: rows for name, rows in rows_by_array.items() if len(rows) > MAX_EXPANDED_ROWS or name in folded_names
    }
    expanded_rows = [row for name, rows in rows_by_array.items() if name not in collapsed_rows for row in rows]
    diagnosed_rows = np.flatnonzero(~np.isnan(table.columns["r_hat"]))
    worst_rows = diagnosed_rows[np.argsort(-table.columns["r_hat"][diagnosed_rows], kind="stable")][: plots.MAX_PANELS]
    # If convergence failed, plot the elements with the largest R-hat.
    plotted_labels = [table.labels[row] for row in worst_rows] if fit.problems and len(worst_rows) else None
    vectors = [variable for variable in select_variable_draws(fit) if len(variable.select_varying().flat_indices) > 2][
        :MAX_CATERPILLAR_PLOTS
    ]
    is_pymc = fit.model.graph.is_opaque
    has_data = bool(fit.model.graph.get_stochastic(Role.OBSERVED))

    return markup.render_template(
        "report.html",
        fit=fit,
        description=() if is_pymc else semantics.describe_model(fit.model),
        source=fit.model.program.source.text.strip("\n"),
        worst_diagnostics=_format_worst_diagnostics(fit, table, diagnosed_rows),
        summary=table.select_rows(np.array(expanded_rows[:MAX_TABLE_ROWS], int)).format_cells(),
        omitted_row_count=max(0, len(expanded_rows) - MAX_TABLE_ROWS),
        collapsed_tables={
            name: (len(rows), table.select_rows(np.array(rows[:MAX_TABLE_ROWS])).format_cells())
            for name, rows in collapsed_rows.items()
        },
        graph=build_figure_section("graph"),
        densities=build_figure_section("density", plotted_labels),
        caterpillars={variable.name: build_figure_section("caterpillar", [variable]) for variable in vectors},
        traces=build_figure_section("trace", plotted_labels),
        autocorrelations=build_figure_section("autocorrelation", plotted_labels),
        has_data=has_data,
        dic=_build_section(lambda: Table.from_frame(dic.compute_dic(fit)).format_cells()) if has_data else None,
        predictive_accuracy=_build_section(lambda: _tabulate_predictive_accuracy(fit).format_cells())
        if has_data
        else None,
        replicates=build_figure_section("predictive") if has_data else None,
        residuals=build_figure_section("residuals") if has_data else None,
        pymc=None if is_pymc else _build_section(lambda: translation.translate_model(fit.model).source),
    )


def _format_worst_diagnostics(fit: Posterior, table: Table, diagnosed_rows: np.ndarray) -> dict[str, str]:
    diagnostics = {}
    if len(diagnosed_rows):
        r_hat, ess = table.columns["r_hat"], table.columns["ess"]
        max_rhat_row, min_ess_row = (
            diagnosed_rows[r_hat[diagnosed_rows].argmax()],
            diagnosed_rows[ess[diagnosed_rows].argmin()],
        )
        diagnostics["Largest R-hat"] = f"{r_hat[max_rhat_row]:.3f} ({table.labels[max_rhat_row]})"
        diagnostics["Least effective sample size"] = f"{ess[min_ess_row]:,.0f} ({table.labels[min_ess_row]})"
    if "diverging" in fit.run.stats:
        diagnostics["Divergent transitions"] = f"{int(fit.run.stats['diverging'].sum()):,}"
    return diagnostics


def _tabulate_predictive_accuracy(fit: Posterior) -> Table:
    """Return LOO and WAIC. LOO makes no refits, which could take many times as long as the run."""
    results = {"LOO": criteria.compute_loo(fit, group=None, max_refits=0), "WAIC": criteria.compute_waic(fit)}
    return Table.from_frame(criteria.tabulate_elpd(results))
