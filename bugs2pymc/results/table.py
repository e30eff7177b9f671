"""A numeric table with labelled rows, convertible to text, CSV, JSON or a DataFrame.

The `run` command prints with it, because importing pandas or rendering 10,000 rows with rich is slower than most fits.
"""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

CRITERION_COLUMNS = ("deviance", "pD", "DIC", "WAIC", "LOOIC", "elpd", "elpd_diff", "-2 elpd")
DECIMAL_PLACES = {"ess": 0, "r_hat": 3, "psrf": 3, "upper_limit": 3, "weight": 3, **dict.fromkeys(CRITERION_COLUMNS, 2)}
SIGNIFICANT_DIGITS = {"mcse": 2}
MAX_SIGNIFICANT_DIGITS = 14  # near float64 precision: an sd that needs more digits is rounding error
MAX_FIXED_POINT_MAGNITUDE = 1e9  # heuristic that limits column width; larger values use the `g` format


@dataclass(frozen=True, eq=False)
class Table:
    index_name: str  # header of the label column
    labels: Sequence[str]
    columns: dict[str, np.ndarray]
    # Displayed beside the row labels, and exported after `columns`, so that those keep their positions.
    text_columns: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Table:
        columns = {
            str(name): column.to_numpy(dtype=float) for name, column in frame.select_dtypes(exclude="str").items()
        }
        text_columns = {str(name): column.to_numpy() for name, column in frame.select_dtypes("str").items()}
        return cls(str(frame.index.name or ""), [str(label) for label in frame.index], columns, text_columns)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.columns | self.text_columns, index=pd.Index(self.labels, name=self.index_name))

    def select_rows(self, rows: np.ndarray) -> Table:
        columns, text_columns = (
            {name: column[rows] for name, column in items.items()} for items in (self.columns, self.text_columns)
        )
        return Table(self.index_name, [self.labels[row] for row in rows], columns, text_columns)

    def append_row(self, label: str, **values: float) -> Table:
        columns = {name: np.append(column, values.get(name, np.nan)) for name, column in self.columns.items()}
        text_columns = {name: np.append(column, "") for name, column in self.text_columns.items()}
        return Table(self.index_name, [*self.labels, label], columns, text_columns)

    def format_cells(self) -> list[Sequence[str]]:
        """Return the header and the rows as strings, rounded for display."""
        digits = self._choose_significant_digits()
        columns = [
            [_format_number(name, value, row_digits) for value, row_digits in zip(column.tolist(), digits, strict=True)]
            for name, column in self.columns.items()
        ]
        return [
            (self.index_name, *self.text_columns, *self.columns),
            *zip(self.labels, *self.text_columns.values(), *columns, strict=True),
        ]

    def to_text(self) -> str:
        rows = self.format_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        alignments = "<" * (1 + len(self.text_columns)) + ">" * len(self.columns)
        row_format = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True))
        return "\n".join(row_format.format(*row).rstrip() for row in rows)

    def to_records(self) -> dict[str, dict[str, float | str | None]]:
        """Return JSON-compatible records by label. NaN and infinity become None."""
        names = [*self.columns, *self.text_columns]
        return {
            label: {
                name: value if isinstance(value, str) or math.isfinite(value) else None
                for name, value in zip(names, row, strict=True)
            }
            for label, *row in self._list_rows()
        }

    def to_csv(self) -> str:
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        for row in [(self.index_name, *self.columns, *self.text_columns), *self._list_rows()]:
            writer.writerow(
                escape_csv_formula(value) if isinstance(value, str) else "" if math.isnan(value) else value
                for value in row
            )
        return buffer.getvalue()

    def _list_rows(self) -> list[Any]:
        columns = (*self.columns.values(), *self.text_columns.values())
        return list(zip(self.labels, *(column.tolist() for column in columns), strict=True))

    def _choose_significant_digits(self) -> list[int]:
        """Return each row's significant digits: four, or more where the mean is large relative to the sd."""
        if not {"mean", "sd"} <= self.columns.keys():
            return [4] * len(self.labels)
        with np.errstate(all="ignore"):
            required_digits = np.log10(np.abs(self.columns["mean"]) / self.columns["sd"]) + 2.3
        return (
            np.where(required_digits < MAX_SIGNIFICANT_DIGITS, np.maximum(4, np.nan_to_num(required_digits)), 7)
            .astype(int)
            .tolist()
        )


def _format_number(column: str, value: float, digits: int) -> str:
    if math.isnan(value):
        return "-"
    if column in DECIMAL_PLACES:
        return f"{value:.{DECIMAL_PLACES[column]}f}"
    digits = SIGNIFICANT_DIGITS.get(column, digits)
    if abs(value) < MAX_FIXED_POINT_MAGNITUDE and (value.is_integer() or abs(value) >= 10 ** (digits - 1)):
        return f"{value:.0f}"
    return f"{value:#.{digits}g}".rstrip(".")


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with a quote if a spreadsheet would evaluate it as a formula (CSV injection)."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
