"""The default display of a summary, in which arrays with elements for each data row take one line each."""

from dataclasses import dataclass

import numpy as np

from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.table import Table
from bugs2pymc.semantics.prominence import Prominence, rank_arrays

MAX_UNFOLDED_ROWS = 30  # heuristic: a summary of about one screen is shown whole


@dataclass(frozen=True, eq=False)
class Overview:
    table: Table
    folded_tables: dict[str, Table]  # by array name

    def describe_folded_arrays(self) -> list[str]:
        descriptions = []
        for name, table in self.folded_tables.items():
            mean, ess, r_hat = (table.columns[column] for column in ("mean", "ess", "r_hat"))
            text = f"{name}: {len(mean):,} elements, means {np.fmin.reduce(mean):.4g} to {np.fmax.reduce(mean):.4g}"
            if not np.isnan(ess).all():
                text += f", ess >= {np.fmin.reduce(ess):.0f}, r_hat <= {np.fmax.reduce(r_hat):.3f}"
            descriptions.append(text)
        return descriptions

    def format_folded_arrays(self, instruction: str) -> list[str]:
        """Return the lines that follow the table. `instruction` says how to see the folded rows."""
        lines = [f"  {description}" for description in self.describe_folded_arrays()]
        return [f"Arrays over the rows of the data ({instruction}):", *lines] if lines else []


def build_overview(fit: Posterior, summary_table: Table) -> Overview:
    """Split the summary of the monitored nodes. Nodes that the user chose to monitor are never folded."""
    if fit.settings.monitor or len(summary_table.labels) <= MAX_UNFOLDED_ROWS:
        return Overview(summary_table, {})
    ranks = rank_arrays(fit.model.graph)
    rows_by_array = group_rows_by_array(summary_table)
    folded_rows = {name: rows for name, rows in rows_by_array.items() if ranks.get(name) is Prominence.ROW}
    shown_rows = [row for name, rows in rows_by_array.items() if name not in folded_rows for row in rows]
    if not shown_rows:
        return Overview(summary_table, {})
    return Overview(
        summary_table.select_rows(np.array(shown_rows)),
        {name: summary_table.select_rows(np.array(rows)) for name, rows in folded_rows.items()},
    )


def group_rows_by_array(table: Table) -> dict[str, list[int]]:
    rows_by_array: dict[str, list[int]] = {}
    for row, label in enumerate(table.labels):
        rows_by_array.setdefault(label.partition("[")[0], []).append(row)
    return rows_by_array
