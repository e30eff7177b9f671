"""Splitting of text into lists, rectangular tables and R assignments, under headings such as "Data" and "Inits"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from bugs2pymc.data.entries import EntrySet
from bugs2pymc.data.r_text import WHITESPACE_PATTERN, RDataParser, REnvironment
from bugs2pymc.data.rectangular import HEADER_REGEX, read_rectangular_table
from bugs2pymc.errors import BugsError, Source, Span
from bugs2pymc.syntax.lexer import NAME_PATTERN

type SectionRole = Literal["data", "inits"]

SECTION_START_PATTERN = rf"""
         ^[^\#\n]*?(?<![=(])(?<!=[ ])(?P<list>\b(?:list|structure|data\.frame)\s*\()
       | ^[ \t]*+(?P<rectangle>{NAME_PATTERN}[ \t]*\[[\s,0-9]*\])(?![ \t]*[,;])(?<![0-9]\])
       | ^[ \t]*+(?P<columns>{NAME_PATTERN}[ \t]*\[\s*,[\s,0-9]*\])(?![ \t]*[,;])"""
SECTION_START_REGEX = re.compile(SECTION_START_PATTERN, re.VERBOSE | re.MULTILINE)
CANDIDATE_REGEX = re.compile(
    rf"""^[ \t]*+(?P<assignment>["'`]?[\w.]++["'`]?\s*+(?P<operator><-|=(?!=))) | {SECTION_START_PATTERN}""",
    re.VERBOSE | re.MULTILINE,
)
# What distinguishes a list and a table from the prose "see the list (below)" and "y[] is the response".
LIST_BODY_REGEX = re.compile(
    rf"""[\w.]+(?:\(|\s+\((?={WHITESPACE_PATTERN}(?:list\s*\(|["'`]?[\w.]+["'`]?\s*(?:=|<-))))(?!s\))"""
)
TABLE_BODY_REGEX = re.compile(r"[^\n]*?\][ \t]*[-+.]*[0-9]|[^\n]*+\s*+(?:[-+.#0-9]|NA\b|END\b|[\w.]+\[|\Z)")
VECTOR_VALUE_REGEX = re.compile(r"\s*(c|list|structure|matrix|array)\s*\(")
INITS_HEADING_REGEX = re.compile(r"(?<![a-z])(?:init|start(?:ing)?\s+val|chain)", re.IGNORECASE)
DATA_HEADING_REGEX = re.compile(r"\bdata", re.IGNORECASE)
# A label that can mean nothing else: not "initial population size" or `N.init`.
INITS_LABEL_REGEX = re.compile(r"(?:.*[\W_])?(?:inits|initial[\s._]?values)[\W_0-9]*|init[0-9]*", re.IGNORECASE)
SEPARATORS_REGEX = re.compile(rf"(?:{WHITESPACE_PATTERN}[;,])*+{WHITESPACE_PATTERN}")
ASSIGNMENT_OPERATOR_REGEX = re.compile(r"^[^#\n]*?(?:[=~]|<-)", re.MULTILINE)
# R code that could change a variable, or decide whether an assignment runs. Other calls are skipped like prose.
R_CODE_REGEX = re.compile(
    r"^[ \t]*+(?:[{}]|(?:for|if|while|function|assign|load|source|attach|eval|local|fix|set)[ ]?\(.*[{)]|else\s*\{"
    r"|[^#\n]*?(?:[\])]|\$[\w.]+)[ \t]*<<?-|[0-9][^#\n]*?->|[^#\n]*?(?:<<-|\)[ ]?->|%<>%))",
    re.MULTILINE,
)
CLEAR_WORKSPACE_REGEX = re.compile(rf"{WHITESPACE_PATTERN}rm\(list ?= ?ls\(\)\)")
TRAILING_ARGUMENT_REGEX = re.compile(rf"{WHITESPACE_PATTERN},{WHITESPACE_PATTERN}(?!list\b)")
# Heuristic: "Data for the second trial (1998)" is a heading; a longer line is one only directly above its section.
MAX_HEADING_WORDS = 6


@dataclass(frozen=True, slots=True)
class Section:
    """One list, table or assignment. `role` comes from `heading` or an earlier heading, and is None without either."""

    entry_set: EntrySet
    span: Span
    role: SectionRole | None
    heading: str = ""
    variable_name: str = ""  # the target, if this is an assignment
    referenced_names: frozenset[str] = frozenset()  # the earlier variables that it reads

    @property
    def is_list(self) -> bool:
        return not self.variable_name or any(entry.members for entry in self.entry_set.entries)

    @property
    def is_inits_list(self) -> bool:
        """Whether this is a list that is unambiguously labelled as initial values."""
        return self.is_list and any(map(INITS_LABEL_REGEX.fullmatch, (self.heading, self.variable_name)))


def read_sections(source: Source, start: int, end: int, *, allow_prose: bool) -> list[Section]:
    """Read the sections in `start:end`. With `allow_prose`, text that only resembles one is skipped."""
    sections: list[Section] = []
    environment = REnvironment()
    if clear_statement := CLEAR_WORKSPACE_REGEX.match(source.text, start, end):
        start = clear_statement.end()
    while True:
        previous_section = sections[-1] if sections else None
        offset = _skip_separators(source.text, start)
        if offset >= end:
            break
        # Try the current offset first, so that a file of R assignments needs no regex search.
        parser = RDataParser(source, offset, environment)
        if allow_prose or not (parser.is_at_assignment() or parser.token_text == "list"):
            section_start = _find_next_section(parser, start, end, previous_section, allow_prose)
            heading_end = end if section_start is None else section_start
            if not allow_prose or _is_next_to_assignment(previous_section, source, section_start):
                _check_no_r_code(Span(source, offset, heading_end))
            if not allow_prose:
                _check_heading(parser, heading_end)
            if section_start is None:
                break
            parser = RDataParser(source, section_start, environment)
        new_sections, start = _read_section(parser, start, end, previous_section, allow_prose)
        sections += new_sections
    return _mark_intermediate_variables(sections)


def _read_section(
    parser: RDataParser, heading_start: int, end: int, previous_section: Section | None, allow_prose: bool
) -> tuple[list[Section], int]:
    """Read the section at `parser`. Return it, once for each chain that it holds, and its end offset."""
    source, span = parser.source, parser.token_span
    heading, role = _find_heading(source.text[heading_start : span.start])
    # Initial values often follow the data without a heading, so a "Data" heading applies to one list only.
    if not role and previous_section and (previous_section.role == "inits" or parser.token_text != "list"):
        role = previous_section.role
    variable_name = ""
    if parser.is_at_assignment():
        variable_name = parser.token_text.strip("\"'`")
        entry_sets, end = parser.parse_assignment(), parser.consumed_offset
    elif HEADER_REGEX.match(source.text, span.start):
        table, end = read_rectangular_table(source, span.start, end, allow_prose)
        entry_sets = [table]
    else:
        entry_sets, end = parser.parse_top_level_list(), parser.consumed_offset
    if TRAILING_ARGUMENT_REGEX.match(source.text, end):
        raise _make_misplaced_text_error(RDataParser(source, end))
    referenced_names = frozenset(parser.referenced_names)
    sections = [Section(entry_set, span, role, heading, variable_name, referenced_names) for entry_set in entry_sets]
    return [replace(section, role="inits") if section.is_inits_list else section for section in sections], end


def _mark_intermediate_variables(sections: list[Section]) -> list[Section]:
    """Remove the values of variables that are reassigned from themselves, or that only feed a list of the data.

    In R, `list(x = deaths / rate)` passes `x` alone, so `rate` must not become data for a node of that name.
    """
    marked_sections = []
    consumed_names: dict[bool, set[str]] = {False: set(), True: set()}  # by whether the list holds initial values
    superseded_names: set[str] = set()
    for section in reversed(sections):
        name, names = section.variable_name, consumed_names[section.role == "inits"]
        is_intermediate = name in names or name in superseded_names
        if section.is_list or name in names:
            names |= section.referenced_names
        superseded_names |= section.referenced_names & {name}
        entry_set = EntrySet((), "jags", intermediate_name=name) if is_intermediate else section.entry_set
        marked_sections.append(replace(section, entry_set=entry_set))
    return marked_sections[::-1]


def _skip_separators(text: str, start: int) -> int:
    match = SEPARATORS_REGEX.match(text, start)
    return match.end() if match else start


def _classify_line(line: str) -> SectionRole | None:
    inits_match, data_match = INITS_HEADING_REGEX.search(line), DATA_HEADING_REGEX.search(line)
    if inits_match and not (data_match and data_match.start() < inits_match.start()):
        return "inits"
    return "data" if data_match else None


def _find_heading(text: str) -> tuple[str, SectionRole | None]:
    """Return the last heading in `text` that mentions data or initial values, and the role that it names."""
    for distance, line in enumerate(reversed([line for line in text.splitlines() if re.search(r"\w", line)])):
        if (not distance or len(line.split()) <= MAX_HEADING_WORDS) and (role := _classify_line(line)):
            return " ".join(line.strip("#:<- \t").split()), role
    return "", None


def _find_next_section(
    parser: RDataParser, start: int, end: int, previous_section: Section | None, allow_prose: bool
) -> int | None:
    """Return the offset of the first section in `start:end`. `parser` is at the first token of that range."""
    text, first_offset = parser.source.text, parser.token_span.start
    has_heading, scanned_end = False, start
    for kind, offset, value_offset in _find_candidates(text, first_offset, end):
        if kind not in ("<-", "="):
            if not allow_prose or (LIST_BODY_REGEX if kind == "list" else TABLE_BODY_REGEX).match(text, offset, end):
                return offset
            continue
        if not allow_prose:
            if kind == "<-":
                return offset
            continue
        skipped_text, scanned_end = text[scanned_end:offset], offset
        has_heading = has_heading or bool(_find_heading(skipped_text)[1])
        vector_match = VECTOR_VALUE_REGEX.match(text, value_offset)
        follows_assignment = bool(previous_section and previous_section.variable_name)
        # In these positions the text is meant as a statement, so an error in it must be reported.
        if (vector_match or kind == "<-") and (has_heading or follows_assignment):
            return offset
        if vector_match and (vector_match[1] == "list" or kind == "<-"):
            return offset
        # Prose has `name = value` too, so that form needs a heading or a section on the line before it.
        is_under_heading = bool(_classify_line(skipped_text.strip().rpartition("\n")[2]))
        is_continuation = previous_section and offset == first_offset
        is_continuation = is_continuation and (follows_assignment or skipped_text.count("\n") < 2)
        if (kind == "<-" or vector_match or is_under_heading or is_continuation) and _is_entire_statement(
            parser, offset
        ):
            return offset
    return None


def _find_candidates(text: str, start: int, end: int) -> Iterator[tuple[str, int, int]]:
    """Yield each possible section's kind or assignment operator, its offset, and the end of the text that matched."""
    # `start` counts as the start of a line, since the previous section may have ended in mid-line.
    first_match = CANDIDATE_REGEX.match(text[start : text.find("\n", start, end) + 1 or end])
    if first_match:
        group_name = first_match.lastgroup or ""
        yield first_match["operator"] or group_name, start + first_match.start(group_name), start + first_match.end()
    for match in CANDIDATE_REGEX.finditer(text, start + (first_match.end() if first_match else 0), end):
        yield match["operator"] or match.lastgroup or "", match.start(match.lastgroup or 0), match.end()


def _is_entire_statement(context: RDataParser, offset: int) -> bool:
    """Return whether the text at `offset` is an assignment, and not prose such as "n = 20 patients"."""
    parser = RDataParser(context.source, offset, context.environment)
    try:
        parser.parse_argument()
    except BugsError:
        return False
    return parser.token_text in ("", ";") or parser.is_at_line_start()


def _is_next_to_assignment(previous_section: Section | None, source: Source, next_start: int | None) -> bool:
    follows_assignment = bool(previous_section and previous_section.variable_name)
    return follows_assignment or (next_start is not None and RDataParser(source, next_start).is_at_assignment())


def _check_no_r_code(skipped: Span) -> None:
    if match := R_CODE_REGEX.search(skipped.text):
        raise _make_misplaced_text_error(RDataParser(skipped.source, skipped.start + match.start()))


def _check_heading(parser: RDataParser, end: int) -> None:
    """Raise if the text between sections, which is otherwise skipped as a heading, looks like values or R code."""
    heading = parser.source.text[parser.token_span.start : end]
    if ASSIGNMENT_OPERATOR_REGEX.search(heading) or not re.search(r"[^\W\dNAeE]|^\W*$", heading.partition("\n")[0]):
        raise _make_misplaced_text_error(parser)


def _make_misplaced_text_error(parser: RDataParser) -> BugsError:
    help_text = "is there a ) too many before it, or a c( missing?"
    if parser.token_kind == "name":
        help_text = "data files are read, not run as R code: run it in R, and save the values with dump()"
    return parser.make_unexpected_token_error("`name <- values` or `list(...)`", help_text)
