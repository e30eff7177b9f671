"""The Excel reader, which converts each sheet to tab-delimited text with one line per row."""

import io
import warnings
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

from bugs2pymc.data.entries import EntrySet
from bugs2pymc.data.files import make_source, read_bytes
from bugs2pymc.data.tables import detect_table_format, read_table
from bugs2pymc.errors import Source, make_error


def read_excel(path: Path, model_names: Set[str]) -> list[EntrySet]:
    """Read the sheets whose header has any of `model_names`, or else the first non-empty sheet."""
    content = read_bytes(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            sheets = list(_convert_sheets(path, content))
    except Exception:  # a corrupt file can raise from the zip, XML or workbook layer
        help_text = "save it from the spreadsheet program as .xlsx or .csv"
        raise make_error("bad-data", f"cannot read {path} as an Excel (.xlsx) workbook", help=help_text) from None
    tables = [detect_table_format(sheet, model_names, "\t") for sheet in sheets if sheet.text.strip()]
    if not tables:
        raise make_error("bad-data", f"{path} is empty")
    return [
        read_table(table, model_names)
        for table in [table for table in tables if table.find_header(model_names)[0][0]] or tables[:1]
    ]


def _convert_sheets(path: Path, content: bytes) -> Iterator[Source]:
    from openpyxl import load_workbook

    value_workbook, formula_workbook = (
        load_workbook(io.BytesIO(content), read_only=True, data_only=data_only) for data_only in (True, False)
    )
    for value_sheet, formula_sheet in zip(value_workbook.worksheets, formula_workbook.worksheets, strict=True):
        if value_sheet.sheet_state == "visible":
            # Some programs store incorrect sheet dimensions.
            value_sheet.reset_dimensions()
            formula_sheet.reset_dimensions()
            rows = [list(map(_format_cell, *cells)) for cells in zip(value_sheet.rows, formula_sheet.rows, strict=True)]
            column_count = max(map(len, rows), default=0)
            lines = ("\t".join(row + [""] * (column_count - len(row))) for row in rows)
            yield make_source(f"{path}[{value_sheet.title}]", "\n".join(lines))


def _format_cell(value_cell: Any, formula_cell: Any) -> str:
    value = value_cell.value
    if value is None:
        # An unevaluated formula must not be read as a missing value.
        value = formula_cell.value if value_cell.data_type == "n" and formula_cell.value is not None else ""
    text = " ".join(str(value).replace('"', "'").split())
    # Append a fourth decimal digit, so that the point in 1.234 is not read as a thousands separator.
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." and text[-3:].isdigit() else text
