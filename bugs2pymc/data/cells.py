"""Parsing of table cells as numbers, with either decimal mark and optional thousands separators."""

import re
from collections.abc import Sequence

import numpy as np

from bugs2pymc.syntax.lexer import NUMBER_PATTERN

KEYWORD_VALUES = dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none", "."), np.nan) | {
    "true": 1.0,
    "false": 0.0,
    "inf": np.inf,
    "-inf": -np.inf,
}
SIGNED_NUMBER_REGEX = re.compile(rf"[-+]?{NUMBER_PATTERN}")
NUMBER_LIKE_REGEX = re.compile(r"[-+]?[.,]?[0-9][-+0-9.,' eE]*")
THOUSANDS_SEPARATOR_BY_MARK = {".": ",", ",": "."}
# In `1,234` and `1.234`, the separator can be a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER_REGEX = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
GROUPED_NUMBER_REGEX_BY_MARK = {
    decimal_mark: re.compile(rf"[-+]?[1-9][0-9]{{0,2}}(?:[{separator} '][0-9]{{3}})+(?:[{decimal_mark}][0-9]*)?")
    for decimal_mark, separator in THOUSANDS_SEPARATOR_BY_MARK.items()
}


class InvalidCellError(Exception):
    def __init__(self, cell: str, problem: str, help_text: str) -> None:
        self.cell, self.problem, self.help_text = cell, problem, help_text


def _parse_cell(cell: str, decimal_mark: str) -> float | None:
    if cell.lower() in KEYWORD_VALUES:
        return KEYWORD_VALUES[cell.lower()]
    if GROUPED_NUMBER_REGEX_BY_MARK[decimal_mark].fullmatch(cell):
        cell = re.sub(f"[{THOUSANDS_SEPARATOR_BY_MARK[decimal_mark]} ']", "", cell)
    normalized_cell = cell.replace(decimal_mark, ".")
    return (
        float(normalized_cell)
        if THOUSANDS_SEPARATOR_BY_MARK[decimal_mark] not in cell and SIGNED_NUMBER_REGEX.fullmatch(normalized_cell)
        else None
    )


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the decimal mark of the first cell that parses with exactly one mark, or None."""
    for cell in map(str.strip, dict.fromkeys(cells)):
        if NUMBER_LIKE_REGEX.fullmatch(cell):
            valid_marks = [
                decimal_mark
                for decimal_mark in THOUSANDS_SEPARATOR_BY_MARK
                if _parse_cell(cell, decimal_mark) is not None
            ]
            if len(valid_marks) == 1:
                return valid_marks[0]
    return None


def parse_column(cells: Sequence[str], decimal_mark: str | None, default_mark: str) -> np.ndarray:
    """Return `cells` as floats. If `decimal_mark` was not detected, use `default_mark`, which the delimiter implies."""
    if (decimal_mark or default_mark) == "." and "_" not in "".join(cells):
        try:
            return np.array(cells, dtype=float)
        except ValueError:
            pass
    values_by_cell = {}
    for raw_cell in dict.fromkeys(cells):
        cell = raw_cell.strip()
        if (
            decimal_mark is None
            and (ambiguous_match := AMBIGUOUS_NUMBER_REGEX.fullmatch(cell))
            and ambiguous_match[1] != default_mark
        ):
            help_text = f"save the table without thousands separators, and with {default_mark!r} as its decimal mark"
            raise InvalidCellError(
                raw_cell, f"may mean {cell.replace(',', '.')} or {cell.replace(ambiguous_match[1], '')}", help_text
            )
        values_by_cell[raw_cell] = _parse_cell(cell, decimal_mark or default_mark)
        if values_by_cell[raw_cell] is None:
            help_text = "code categories as 1, 2, 3, ..., and leave a missing value empty or write NA"
            if any(character.isdigit() for character in cell):
                help_text = "write plain numbers, with one decimal mark throughout and no units"
            raise InvalidCellError(raw_cell, "is not a number", help_text)
    return np.fromiter(map(values_by_cell.__getitem__, cells), float, len(cells))
