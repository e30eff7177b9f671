"""The commands that are particular to OpenBUGS and WinBUGS."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.evaluation_plan import DEVIANCE
from bugs2pymc.files import write_atomically
from bugs2pymc.results.coda_files import CodaLayout, Series
from bugs2pymc.results.summary import tabulate_summary
from bugs2pymc.results.table import Table
from bugs2pymc.scripts.commands import MAX_INTEGER
from bugs2pymc.scripts.console import Console

DIC_KEY = ("dic", DEVIANCE)


@dataclass(frozen=True)
class DrawSelection:
    """The fields of the Sample Monitor dialog, which select the draws for `stats` and `coda`. Bounds are inclusive."""

    first_iteration: int = 1
    last_iteration: int = MAX_INTEGER
    first_chain: int = 1
    last_chain: int = MAX_INTEGER
    thin: int = 1

    def apply_to(self, series: Series) -> Series:
        is_selected = (series.iterations >= self.first_iteration) & (series.iterations <= self.last_iteration)
        draw_indices = np.flatnonzero(is_selected)[:: self.thin]
        values = series.variable.values[self.first_chain - 1 : self.last_chain, draw_indices]
        return Series(replace(series.variable, values=values), series.iterations[draw_indices])


class BugsConsole(Console):
    dialect = "winbugs"

    def __init__(self, print_line: Callable[[str], None], seed: int | None = None) -> None:
        def print_and_log(text: str) -> None:
            self.log_lines.append(text)
            print_line(text)

        super().__init__(print_and_log, seed)
        self.log_lines: list[str] = []
        self.selection, self.update_thin = DrawSelection(), 1

    def set_model(self, input_path: str) -> None:
        super().set_model(input_path)
        self.data_paths, self.selection = [], DrawSelection()

    def add_data(self, input_path: str) -> None:
        if input_path != self.model_path:  # the data in the model's own document are read with it
            super().add_data(input_path)

    def set_update_thinning(self, thin: int) -> None:
        self.update_thin = thin

    def update_model(self, iteration_count: int, thin: int | None = None) -> None:
        super().update_model(iteration_count, thin or self.update_thin)

    def select_draws(self, **bounds: int) -> None:
        self.selection = replace(self.selection, **bounds)

    def write_coda(self, node: str, stem: str, layout: CodaLayout) -> None:
        if all_series := self._select_series(node, "trace", self.selection):
            layout.write_files(stem, all_series)

    def print_statistics(self, node: str) -> None:
        self._print_summary(self._select_series(node, "trace", self.selection))

    def set_summary_monitor(self, node: str) -> None:
        self.set_monitor(node, kind="summary")

    def clear_summary_monitors(self, node: str) -> None:
        self.clear_monitors(node, "summary")

    def print_summary_statistics(self, node: str) -> None:
        self._print_summary(self._select_series(node, "summary", DrawSelection()))

    def set_dic_monitor(self) -> None:
        self._add_monitor(DIC_KEY, DEVIANCE)

    def clear_dic_monitor(self) -> None:
        self.clear_monitors(DEVIANCE, DIC_KEY[0])

    def print_dic(self) -> None:
        if DIC_KEY not in self.monitors or not len(self.monitors[DIC_KEY].iterations):
            return self._report_missing_draws("DIC")
        self.print_line(Table.from_frame(self._get_session().collect_fit(self.monitors[DIC_KEY]).dic()).to_text())

    def write_log(self, output_path: str) -> None:
        warning_lines = [f"warning: the results cannot be trusted: {problem}" for problem in self.problems]
        write_atomically(output_path, "".join(f"{line}\n" for line in [*self.log_lines, *warning_lines]))

    def skip_plot(self) -> None:
        self._emit_warning("a script draws no plots; use bugs2pymc run --report")

    def _select_series(self, node: str, kind: str, selection: DrawSelection) -> list[Series]:
        """Return the selected draws in BUGS's order: by name, without data and constants, `deviance` included."""
        arrays, selected_series = self._get_session().model.graph.arrays, []
        for series in sorted(self._collect_series(node, kind), key=lambda series: series.variable.name):
            variable = series.variable
            if variable.name in arrays:
                is_unknown = np.isnan(arrays[variable.name].known_values.ravel()[variable.flat_indices])
                variable = variable.select_elements(is_unknown)
            series = selection.apply_to(replace(series, variable=variable))
            selected_series += [series] * bool(series.variable.values.size)
        if not selected_series:
            self._report_missing_draws(node)
        return selected_series

    def _print_summary(self, all_series: list[Series]) -> None:
        # Monitors that were set at different iterations have different lengths, so each length has its own table.
        for draw_count in dict.fromkeys(len(series.iterations) for series in all_series):
            variables = [series.variable for series in all_series if len(series.iterations) == draw_count]
            self.print_line(tabulate_summary(variables).to_text())
