"""Format detection and dispatch to the readers. To add a format, write a reader and register it here."""

import os
import re
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any

from bugs2pymc.data.documents import split_document
from bugs2pymc.data.entries import EntrySet
from bugs2pymc.data.excel import read_excel
from bugs2pymc.data.files import make_source, read_source
from bugs2pymc.data.json_text import read_json
from bugs2pymc.data.objects import make_object_entries
from bugs2pymc.data.r_binary import read_r_binary
from bugs2pymc.data.r_text import QUOTED_STRING_PATTERN, WHITESPACE_PATTERN
from bugs2pymc.data.sections import SECTION_START_REGEX, Section, SectionRole, read_sections
from bugs2pymc.data.tables import detect_table_format, read_table
from bugs2pymc.errors import Source, make_error
from bugs2pymc.syntax import parse_program

type FileReader = Callable[[Path, Set[str]], list[EntrySet]]

READERS_BY_SUFFIX: dict[str, FileReader] = {
    **dict.fromkeys(
        (".csv", ".tsv"), lambda path, names: [read_table(detect_table_format(read_source(path), names), names)]
    ),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_excel),
    **dict.fromkeys((".rdata", ".rda", ".rds"), lambda path, names: [read_r_binary(path)]),
    ".json": lambda path, names: [read_json(read_source(path))],
}
JSON_START_REGEX = re.compile(r'\s*(\{\s*["}]|\[\s*\{)')
R_TEXT_START_REGEX = re.compile(
    rf"{WHITESPACE_PATTERN}(?:\Z|(?:[\w.]+|{QUOTED_STRING_PATTERN}){WHITESPACE_PATTERN}(?:<-|=)|(?:list|structure|data\.frame)\s*\()"
)
R_STATEMENT_REGEX = re.compile(r"^[ \t]*+[A-Za-z][\w.]*+[ \t]*+<-", re.MULTILINE)


def read_data(data_source: Any, model_names: Set[str], role: SectionRole = "data") -> list[EntrySet]:
    """Read the values for `role` from `data_source`: a path, a string of data, a mapping or a data frame."""
    if hasattr(data_source, "items"):
        return [EntrySet(make_object_entries(data_source), overrides_earlier=not hasattr(data_source, "columns"))]
    if isinstance(data_source, str) and re.search(r"\n|<-|^\s*list\s*\(", data_source):
        return read_text(make_source("<data>", data_source), model_names, role)
    if not isinstance(data_source, str | os.PathLike):
        raise make_error(
            "bad-argument",
            f"data and initial values must be a mapping, a data frame or a path, not {type(data_source).__name__}",
            help='name the values, as in {"y": [1, 2, 3]}',
        )
    path = Path(data_source)
    reader = READERS_BY_SUFFIX.get(path.suffix.lower())
    return reader(path, model_names) if reader else read_text(read_source(path), model_names, role)


def read_text(source: Source, model_names: Set[str], role: SectionRole = "data") -> list[EntrySet]:
    """Read `source`, detecting its format from the content: `.txt` and `.dat` files can have any format."""
    if JSON_START_REGEX.match(source.text):
        return [read_json(source)]
    if "~" in source.text and (document := split_document(source)).model is not source:
        values = document.read_values(parse_program(document.model))
        if not (entry_sets := values.data if role == "data" else values.inits):
            noun = "data" if role == "data" else "initial values"
            help_text = "the statements of an R script are not run: save the values with dump() or saveRDS()"
            raise make_error("no-data", f"{source.name} holds a model, but no {noun}", help=help_text)
        return entry_sets
    if R_TEXT_START_REGEX.match(source.text) or any(
        regex.search(source.text) for regex in (R_STATEMENT_REGEX, SECTION_START_REGEX)
    ):
        sections = read_sections(source, 0, len(source.text), allow_prose=False)
        return [section.entry_set for section in _select_sections(sections, role)]
    return [read_table(detect_table_format(source, model_names), model_names)]


def _select_sections(sections: list[Section], role: SectionRole) -> list[Section]:
    """Return the sections for `role` if the file holds both data and lists of initial values, and otherwise all."""
    inits: list[Section] = []
    data: list[Section] = []
    init_names: set[str] = set()
    for section in sections:
        names = {entry.name for entry in section.entry_set.entries}
        is_inits = section.is_inits_list or (section.role == "inits" and bool(names) and names <= init_names)
        (inits if is_inits else data).append(section)
        init_names |= names if is_inits else set()
    return (data if role == "data" else inits) or sections
