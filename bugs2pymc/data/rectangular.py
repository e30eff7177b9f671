"""WinBUGS's rectangular format: a header such as `x[] Y[,1] Y[,2]`, rows of numbers, then `END`."""

import re

import numpy as np

from bugs2pymc.data.entries import COLUMN_HEADER_REGEX, EntrySet, make_column_entry
from bugs2pymc.data.r_text import WHITESPACE_PATTERN
from bugs2pymc.errors import MAX_QUOTED_CHARACTERS, BugsError, Source, Span, make_error
from bugs2pymc.syntax.lexer import NAME_PATTERN, NUMBER_PATTERN

HEADER_REGEX = re.compile(rf"{WHITESPACE_PATTERN}({NAME_PATTERN}[ \t]*\[[^\]\[]*\])")
# The rows end at END or, since it is often omitted, at the end of the file or at a document's next paragraph.
END_REGEX = re.compile(r"\#[^\n]*|\b(END)\b", re.IGNORECASE)
COMMENT_REGEX = re.compile(r"\#[^\n]*")
TOKEN_REGEX = re.compile(r"\#[^\n]*|([^\s#]+)")
VALUE_REGEX = re.compile(rf"[-+]?{NUMBER_PATTERN}|NA")
PARAGRAPH_REGEX = re.compile(r"\n[ \t]*+\n[ \t]*+(?!NA\b|(?i:END)\b)([^\W\d][^\n]*)")
SECTION_AFTER_TABLE_REGEX = re.compile(rf"^[ \t]*+{NAME_PATTERN}[ \t]*\[[\s,0-9]*\]|\blist\s*\(", re.MULTILINE)
ROW_REGEX = re.compile(r"^[ \t]*+(?:END|(?:[-+.]*[0-9][-+.0-9eE]*+[ \t]*+|NA\b[ \t]*+)++)[ \t]*$", re.MULTILINE)
NON_NUMERIC_REGEX = re.compile(r"[^-+0-9.eE\sNA]")


def read_rectangular_table(source: Source, start: int, max_end: int, allow_prose: bool) -> tuple[EntrySet, int]:
    """Read the table at offset `start`, which ends by `max_end`. Return its entries and its end offset."""
    headers = []
    while match := HEADER_REGEX.match(source.text, start):
        span, start = Span(source, *match.span(1)), match.end()
        if not COLUMN_HEADER_REGEX.fullmatch(span.text):
            help_text = "leave the first index empty and give the others as numbers: x[], Y[,1] or A[,1,2]"
            raise make_error("bad-data", f"cannot read the heading {span.text}", span, help=help_text)
        headers.append(span)
    if allow_prose:
        max_end = _find_prose_start(source.text, start, max_end, len(headers))
    end = next((match for match in END_REGEX.finditer(source.text, start, max_end) if match[1]), None)
    body = Span(source, start, end.start() if end else max_end)
    rows = _parse_rows(body, len(headers))
    entries = (make_column_entry(span.text, column.copy(), span) for span, column in zip(headers, rows.T, strict=True))
    return EntrySet(tuple(entries), "winbugs"), end.end() if end else body.end


def _find_prose_start(text: str, start: int, end: int, column_count: int) -> int:
    """Return the offset of the first paragraph of words in `start:end`, or `end` if it may be a damaged row instead."""
    if not (paragraph := PARAGRAPH_REGEX.search(text, start, end)):
        return end
    next_section = SECTION_AFTER_TABLE_REGEX.search(text, paragraph.start(1), end)
    has_later_row = ROW_REGEX.search(text, paragraph.start(1), next_section.start() if next_section else end)
    words = paragraph[1].split()
    is_damaged_row = len(words) == column_count and any(map(VALUE_REGEX.fullmatch, words))
    return end if has_later_row or is_damaged_row else paragraph.start(1)


def _parse_rows(body: Span, column_count: int) -> np.ndarray:
    text = COMMENT_REGEX.sub("", body.text)
    try:
        numbers = np.array(text.replace("NA", "nan").split(), dtype=float)
    except ValueError:
        raise _make_invalid_value_error(body) from None
    if NON_NUMERIC_REGEX.search(text):
        raise _make_invalid_value_error(body)
    if not numbers.size:
        raise make_error("bad-data", "this table has no rows", Span(body.source, body.start - 1, body.start))
    # WinBUGS ignores line breaks, so a row may span lines. Each row must still end at the end of a line.
    line_value_counts = np.fromiter(map(len, map(str.split, text.split("\n"))), int)
    cumulative_counts = np.cumsum(line_value_counts)
    row_ends_at_line_end = np.isin(
        np.arange(column_count, numbers.size + column_count, column_count), cumulative_counts
    )
    if not row_ends_at_line_end.all() and (line_value_counts % column_count).any():
        line_index = int(
            np.searchsorted(cumulative_counts, np.argmin(row_ends_at_line_end) * column_count, side="right")
        )
        lines = body.text.split("\n")
        start = body.start + sum(map(len, lines[:line_index])) + line_index
        raise make_error(
            "bad-data",
            f"the header names {column_count} columns, but this row has {line_value_counts[line_index]}",
            Span(body.source, start, start + len(lines[line_index])),
            help="write NA for a missing value",
        )
    return numbers.reshape(-1, column_count)


def _make_invalid_value_error(body: Span) -> BugsError:
    tokens = TOKEN_REGEX.finditer(body.source.text, body.start, body.end)
    token = next(token for token in tokens if token[1] and not VALUE_REGEX.fullmatch(token[1]))
    help_text = "write decimals with a point, and separate values with spaces" if "," in token[1] else ""
    return make_error(
        "bad-data",
        f"expected a number, NA or END, but found `{token[1][:MAX_QUOTED_CHARACTERS]}`",
        Span(body.source, *token.span()),
        help=help_text,
    )
