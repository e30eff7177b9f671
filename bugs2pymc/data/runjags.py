"""The runjags extensions of a model file: `#monitor#` and `#data#` comments, and blocks beside the model."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bugs2pymc.data.model_search import TRANSFORMATION_REGEX, Block
from bugs2pymc.data.sections import Section, SectionRole, read_sections
from bugs2pymc.errors import BugsError, Span, make_error

# A comma inside brackets separates indices, as in `p[1,2]`.
ITEM_PATTERN = r"(?:[^\s,;&#\[\]]|\[[^\[\]\n]*+\])++"
ITEM_REGEX = re.compile(rf"\#[^\n]*|({ITEM_PATTERN})")
ARRAY_ORDER_REGEX = re.compile(r"\#\s*(R|BUGS)data\s*\#", re.IGNORECASE)
# runjags accepts these as monitors. They request criteria, which a fit computes on demand.
CRITERION_MONITORS = frozenset({"dic", "ped", "pd", "popt", "full.pd"})


def find_tagged_names(tag: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Yield the names that follow `#tag#` in the comments of `spans`."""
    regex = re.compile(rf"\# *{tag} *\#((?:[ \t,;&]*+{ITEM_PATTERN})*+)", re.IGNORECASE)
    for span in spans:
        for match in regex.finditer(span.source.text, span.start, span.end):
            # runjags rejects names that only a space separates, so this is prose: "# data # from the survey".
            if not re.search(r"\w[ \t]+\w", match[1]) or " " not in match[0][: match.start(1) - match.start()]:
                yield from split_names(Span(span.source, *match.span(1)))


def split_names(span: Span) -> Iterator[Span]:
    matches = ITEM_REGEX.finditer(span.source.text, span.start, span.end)
    return (Span(span.source, *match.span()) for match in matches if match[1])


def read_block(block: Block) -> list[Section] | None:
    """Read a `data` or `inits` block. Return None for a data block that transforms data, which is part of the model."""
    body = block.body
    role: SectionRole = "inits" if block.keyword == "inits" else "data"
    if role == "data" and TRANSFORMATION_REGEX.search(body.text):
        return None
    if not block.span.text.endswith("}"):
        raise make_error("unclosed", "this { is never closed", Span(body.source, body.start - 1, body.start))
    try:
        sections = read_sections(body.source, body.start, body.end, allow_prose=False)
    except BugsError as exception:
        if role == "data" and exception.diagnostics[0].code == "undefined-variable":
            return None
        raise
    _check_array_order(body, sections)
    return [replace(section, role=role, heading=block.keyword) for section in sections]


def _check_array_order(body: Span, sections: list[Section]) -> None:
    """Reject `#Rdata#` or `#BUGSdata#` where the tag contradicts the order that the arrays' notation gives."""
    if tag := ARRAY_ORDER_REGEX.search(body.source.text, body.start, body.end):
        tag_dialect = "jags" if tag[1].upper() == "R" else "winbugs"
        for section in sections:
            has_matrix = any(getattr(entry.values, "ndim", 0) > 1 for entry in section.entry_set.entries)
            if has_matrix and section.entry_set.dialect != tag_dialect:
                raise make_error(
                    "unsupported",
                    f"{tag[0]} cannot change the order of an array",
                    Span(body.source, *tag.span()),
                    help="write Y <- structure(...) to fill by columns, or list(Y = structure(.Data = ...)) by rows",
                )
