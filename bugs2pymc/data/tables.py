"""The reader for delimited tables: a column is a vector, and columns headed `Y[,1]`, `Y[,2]` form a matrix."""

import csv
import io
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import islice, zip_longest

import numpy as np

from bugs2pymc.data.cells import NUMBER_LIKE_REGEX, InvalidCellError, detect_decimal_mark, parse_column
from bugs2pymc.data.entries import COLUMN_HEADER_REGEX, EntrySet, make_column_entry
from bugs2pymc.errors import MAX_QUOTED_CHARACTERS, BugsError, Diagnostic, Source, Span, make_error

# Ties go to the earliest. The comma is last, so that commas in a single-column table are decimal marks.
DELIMITERS = "\t;|,"
# Heuristic: title rows allowed above the header against the cost of scoring rows for each delimiter.
MAX_HEADER_SEARCH_ROWS = 50
COMMA_PLACEHOLDER = "\ue000"
SUMMARY_LABEL_REGEX = re.compile(r"\W*(grand |sub)?(totals?|sum|mean|average)\W*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class DelimitedTable:
    source: Source
    text: str  # `source.text`, with the commas of `Y[,1]` replaced by `COMMA_PLACEHOLDER`
    delimiter: str

    def make_csv_reader(self) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(self.text), delimiter=self.delimiter, skipinitialspace=True)

    def read_rows(self, max_rows: int | None = None) -> list[list[str]]:
        try:
            return list(islice(self.make_csv_reader(), max_rows))
        except csv.Error as exception:
            help_text = "is a quotation mark never closed?"
            raise make_error(
                "bad-data", f"cannot read {self.source.name} as a table: {exception}", help=help_text
            ) from None

    def get_span(self, row_index: int, column_index: int | None = None) -> Span:
        """Return the span of a row or a cell. A row can span several lines, so the preceding rows are parsed again."""
        stream = io.StringIO(self.text)
        rows = csv.reader(stream, delimiter=self.delimiter, skipinitialspace=True)
        next(islice(rows, row_index, row_index), None)
        start = stream.tell()
        cells, line = next(rows), self.text[start : stream.tell()].partition("\n")[0]
        if column_index is None:
            return Span(self.source, start, start + len(line))
        cell_start = cell_end = 0
        for cell in cells[: column_index + 1]:
            cell_start = max(line.find(cell, cell_end), 0)
            cell_end = cell_start + len(cell)
        return Span(self.source, start + cell_start, start + cell_end)

    def find_header(self, model_names: Set[str]) -> tuple[tuple[int, int], int]:
        """Return the score and row index of the likeliest header, which title rows may precede.

        A score is the number of cells in `model_names`, then the number of distinct cells if none is numeric.
        """
        scores = []
        for cells in self.read_rows(MAX_HEADER_SEARCH_ROWS):
            names = {name for name in map(_normalize_heading, cells) if name}
            is_non_numeric = not any(map(NUMBER_LIKE_REGEX.fullmatch, names))
            scores.append(
                (sum(name.partition("[")[0].strip() in model_names for name in names), len(names) * is_non_numeric)
            )
        return (max(scores), scores.index(max(scores))) if scores else ((0, 0), 0)


def _normalize_heading(cell: str) -> str:
    return cell.replace(COMMA_PLACEHOLDER, ",").strip()


def detect_table_format(source: Source, model_names: Set[str], delimiters: str = DELIMITERS) -> DelimitedTable:
    """Return `source` as a table, with the one of `delimiters` that gives the highest header score."""
    text = source.text
    if "[" in text:
        text = COLUMN_HEADER_REGEX.sub(lambda heading: heading[0].replace(",", COMMA_PLACEHOLDER), text)
    best_table = max(
        (DelimitedTable(source, text, delimiter) for delimiter in delimiters),
        key=lambda table: table.find_header(model_names)[0],
    )
    space_delimited_table = DelimitedTable(source, text, " ")
    return (
        space_delimited_table
        if len(delimiters) > 1
        and not best_table.find_header(model_names)[0][0]
        and space_delimited_table.find_header(model_names)[0][0]
        else best_table
    )


def read_table(table: DelimitedTable, model_names: Set[str]) -> EntrySet:
    score, header_index = table.find_header(model_names)
    if score == (0, 0):
        help_text = "put the names that the model uses above the columns; head a matrix's Y[,1], Y[,2], ..."
        raise make_error("bad-data", "this table has no header", Span(table.source, 0, 1), help=help_text)
    rows = table.read_rows()
    headings = [_normalize_heading(cell) for cell in rows[header_index]]
    row_indices = _find_data_rows(table, rows, header_index)
    columns = list(zip_longest(*map(rows.__getitem__, row_indices), fillvalue=""))
    if table.delimiter == " " and headings[-1] == "":
        headings.pop()
    if table.delimiter != "," and len(columns) == len(headings) + 1 and _is_row_number_column(columns[0]):
        headings.insert(0, "")  # R's write.table writes no heading for the row names
    _check_row_lengths(table, rows, row_indices, headings)

    decimal_marks = [detect_decimal_mark(cells) for cells in columns]
    table_mark = next(filter(None, decimal_marks), None)
    default_mark = "," if table.delimiter == ";" else "."
    heading_offset = max(len(headings) - len(rows[header_index]), 0)
    entries = []
    for column_index, (heading, cells) in enumerate(zip_longest(headings, columns[: len(headings)], fillvalue=())):
        if not heading or not cells:
            continue
        values: np.ndarray | Diagnostic
        try:
            values = parse_column(cells, decimal_marks[column_index] or table_mark, default_mark)
        except InvalidCellError as exception:
            span = table.get_span(row_indices[cells.index(exception.cell)], column_index)
            message = f"`{exception.cell.strip()[:MAX_QUOTED_CHARACTERS]}` in column {heading} {exception.problem}"
            values = Diagnostic("bad-data", message, span, help=exception.help_text)
        entries.append(
            make_column_entry(str(heading), values, table.get_span(header_index, column_index - heading_offset))
        )
    return EntrySet(tuple(entries))


def _is_row_number_column(cells: tuple[str, ...]) -> bool:
    return cells == tuple(map(str, range(1, len(cells) + 1)))


def _find_data_rows(table: DelimitedTable, rows: list[list[str]], header_index: int) -> list[int]:
    """Return the indices of the data rows, excluding empty rows, comments, repeated headers and footnotes."""
    row_texts = list(map(str.strip, map("".join, rows)))
    row_indices = [
        row_index
        for row_index in range(header_index + 1, len(rows))
        if row_texts[row_index] and row_texts[row_index] != row_texts[header_index]
    ]
    if "#" in table.text:
        row_indices = [
            row_index for row_index in row_indices if not re.match(r"#(\s|$|[^\s]*[a-z])", rows[row_index][0])
        ]
    column_count = sum(map(bool, map(str.strip, rows[header_index])))
    while row_indices and _is_footnote(rows, row_texts, row_indices[-1], column_count):
        row_indices.pop()
    if len(rows[header_index]) == 1:
        row_indices = _add_missing_value_rows(table, rows, header_index, row_indices)
    if not row_indices:
        raise make_error("bad-data", "this table has no rows", table.get_span(header_index))
    label = next((cell for cell in rows[row_indices[-1]] if cell.strip()), "")
    if SUMMARY_LABEL_REGEX.fullmatch(label):
        raise make_error(
            "bad-data", "this row looks like a summary, not data", table.get_span(row_indices[-1]), help="delete it"
        )
    return row_indices


def _is_footnote(rows: list[list[str]], row_texts: list[str], row_index: int, column_count: int) -> bool:
    """Return whether the row is one text cell, distinguished from data by its length, spaces or an empty row above."""
    is_prose = row_texts[row_index] == rows[row_index][0].strip() and re.search(r"[^\W\d]{3}", row_texts[row_index])
    if row_texts[row_index] == "END":
        return True
    return (
        bool(is_prose)
        and column_count > 1
        and (len(rows[row_index]) == 1 or " " in row_texts[row_index] or not row_texts[row_index - 1])
    )


def _add_missing_value_rows(
    table: DelimitedTable, rows: list[list[str]], header_index: int, row_indices: list[int]
) -> list[int]:
    """Add the `""` rows of a single-column table, which are missing values. An empty line is ambiguous, so raise."""
    interior_indices = range(row_indices[0], row_indices[-1]) if row_indices else ()
    if (blank_index := next((row_index for row_index in interior_indices if not rows[row_index]), None)) is not None:
        raise make_error(
            "bad-data",
            "this empty line may be a missing value or only a separator",
            table.get_span(blank_index),
            help="write NA there, or delete the line",
        )
    return sorted(
        {*row_indices, *(row_index for row_index in range(header_index + 1, len(rows)) if rows[row_index] == [""])}
    )


def _check_row_lengths(
    table: DelimitedTable, rows: list[list[str]], row_indices: list[int], headings: list[str]
) -> None:
    """Raise if a row has too few or too many cells: a missing or extra delimiter shifts values between columns."""
    column_count = max(column_index for column_index, heading in enumerate(headings) if heading) + 1
    row_lengths = np.fromiter(map(len, map(rows.__getitem__, row_indices)), int)
    for data_row_number in np.flatnonzero(row_lengths != len(headings)):
        cells = rows[row_indices[data_row_number]]
        if len(cells) < column_count or "".join(cells[len(headings) :]).strip():
            raise _make_row_length_error(table, row_indices[data_row_number], len(cells), column_count)


def _make_row_length_error(table: DelimitedTable, row_index: int, cell_count: int, column_count: int) -> BugsError:
    help_text = "keep the delimiter of an empty cell, or write NA in it"
    if cell_count > column_count:
        help_text = "name each column"
        if table.delimiter == ",":
            help_text = "with decimal commas, separate the cells with semicolons"
    return make_error(
        "bad-data",
        f"the header names {column_count} columns, but this row has {cell_count}",
        table.get_span(row_index),
        help=help_text,
    )
