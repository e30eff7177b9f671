"""Location of the models in plain text: among prose, data and initial values, or runjags's blocks."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from bugs2pymc.errors import BugsError, Source, Span
from bugs2pymc.syntax import parse_program
from bugs2pymc.syntax.lexer import COMMENT_PATTERN, NAME_PATTERN

# A comment here stops at the next `/*`, so that unclosed ones in prose do not each scan the rest of the file.
WHITESPACE_PATTERN = r"(?:\s|\#[^\n]*|/\*(?:(?!/\*|\*/)[\s\S])*+\*/)*+"
WHITESPACE_REGEX = re.compile(WHITESPACE_PATTERN)
DECLARATION_PATTERN = rf"var\b{WHITESPACE_PATTERN}{NAME_PATTERN}{WHITESPACE_PATTERN}(?:[\[,;]|model\b|data\b|\Z)"
DECLARATION_REGEX = re.compile(rf"{COMMENT_PATTERN}|^[ \t]*+({DECLARATION_PATTERN})", re.MULTILINE)
MODEL_HEADER_PATTERN = (
    rf"(?P<keyword>(?i:model)[\w.]*+){WHITESPACE_PATTERN}(?:(?!(?i:model|data\b))(?P<name>{NAME_PATTERN}|[0-9]+))?"
    rf"{WHITESPACE_PATTERN};?{WHITESPACE_PATTERN}"
)
MODEL_START_REGEX = re.compile(
    rf"{WHITESPACE_PATTERN}(?:(?:{MODEL_HEADER_PATTERN}|data{WHITESPACE_PATTERN})\{{|{DECLARATION_PATTERN})"
)
# In prose, `/*` opens a comment only at the start of a line.
BLOCK_START_REGEX = re.compile(
    rf"""\#[^\n]* | ^[ \t]*+/\*[\s\S]*?(?:\*/|\Z)
       | ^[ \t]*+(?P<model>{MODEL_HEADER_PATTERN})\{{
       | (?:(?<=[\s:;}}])|\A)(?P<block>model|data|inits|monitors?){WHITESPACE_PATTERN}\{{""",
    re.VERBOSE | re.MULTILINE,
)
BRACE_REGEX = re.compile(rf"{COMMENT_PATTERN}|([{{}}])|^[ \t]*+(model\s*\{{)", re.MULTILINE)
RELATION_REGEX = re.compile(r"~\s*[\w.]+\s*\(|<\s?-")
STATEMENT_START_REGEX = re.compile(rf"for\s*\(|(?:\w+\()?{NAME_PATTERN}[ \t]*+(?:\[[^\n]*\])?\)?\s*+(?:~|<-|=)")
EXTRA_BRACE_REGEX = re.compile(rf"{WHITESPACE_PATTERN}\}}")
# Only JAGS can run a data block with these. A block of R values has none of them.
TRANSFORMATION_REGEX = re.compile(r"\#\s*modeldata\s*\#|^[^#\n]*?(?:\bfor\s*\(|~|\]\s*<-)", re.MULTILINE)
R_VALUES_REGEX = re.compile(rf"""{WHITESPACE_PATTERN}(?:list\s*\(|["'`])|[^}}]*?\bstructure\s*\(""")


@dataclass(frozen=True, slots=True)
class Block:
    """`keyword { body }`, where `span` includes the keyword and `body` excludes the braces."""

    keyword: str
    span: Span
    body: Span
    name: str = ""


@dataclass(frozen=True, slots=True)
class ModelLocation:
    """A model in `span`. `before` and `after` are the text and the runjags blocks up to its neighbours."""

    span: Span
    name: str = ""
    before: tuple[Span | Block, ...] = ()
    after: tuple[Span | Block, ...] = ()


def extract_spans(spans: Iterable[Span]) -> Source:
    """Return the text of `spans`, which are in order, padded to preserve its line and column numbers."""
    parts, offset = [], 0
    for span in spans:
        gap = span.source.text[offset : span.start]
        parts += ["\n" * gap.count("\n"), " " * len(gap.rpartition("\n")[2]), span.text]
        offset = span.end
    return Source(span.source.name, "".join(parts))


def find_plain_models(source: Source) -> list[ModelLocation]:
    """Return the models of `source` in order, or none if it has no model header outside comments."""
    blocks = _merge_model_parts(source, list(_find_blocks(source)))
    regions: list[list[Span | Block]] = [[]]
    models, offset = [], 0
    for block in blocks:
        regions[-1].append(Span(source, offset, block.span.start))
        if block.keyword == "model":
            models.append(block)
            regions.append([])
        else:
            regions[-1].append(block)
        offset = block.span.end
    regions[-1].append(Span(source, offset, len(source.text)))
    return [
        ModelLocation(model.span, model.name, tuple(before), tuple(after))
        for model, before, after in zip(models, regions, regions[1:], strict=False)
    ]


def count_unclosed_braces(text: str) -> int:
    code = re.sub(COMMENT_PATTERN, "", text)
    return code.count("{") - code.count("}")


def _skip_whitespace(text: str, start: int) -> int:
    match = WHITESPACE_REGEX.match(text, start)
    return match.end() if match else start


def _find_blocks(source: Source) -> Iterator[Block]:
    text, first_offset = source.text, _skip_whitespace(source.text, 0)
    offset = 0
    if text.startswith("{", first_offset):
        offset = _find_block_end(text, first_offset + 1)
        yield Block("model", Span(source, first_offset, offset), Span(source, first_offset + 1, offset - 1))
    previous_end = offset
    while match := BLOCK_START_REGEX.search(text, offset):
        offset = match.end()
        if group_name := "model" if match["model"] else "block" if match["block"] else None:
            start, end = match.start(group_name), _find_block_end(text, offset)
            keyword, body = match["block"] or "model", Span(source, offset, end - text.endswith("}", offset, end))
            starts_line = not text[previous_end:start].rpartition("\n")[2].strip()
            name = match["name"] or match["keyword"] or ""
            # Prose has braces too, as in "the model {A, B}" and "the data {1, 2}".
            is_code = RELATION_REGEX.search(text, offset, end) or (starts_line and "\n" in body.text)
            if is_code or start == first_offset or (starts_line and re.search(r"=|\A\s*\w+\s*\Z", body.text)):
                yield Block(
                    keyword, Span(source, start, end), body, "" if name.lower() == "model" or name.isdigit() else name
                )
            previous_end = offset = end


def _find_block_end(text: str, body_start: int) -> int:
    """Return the offset after the closing brace. If there is none, return the start of the next model or the end."""
    depth = 1
    for match in BRACE_REGEX.finditer(text, body_start):
        if match[2]:
            return match.start()
        depth += {"{": 1, "}": -1, None: 0}[match[1]]
        if depth == 0:
            return match.end()
    return len(text)


def _merge_model_parts(source: Source, blocks: list[Block]) -> list[Block]:
    """Extend each model over its declarations, its JAGS data block, and adjacent text for the parser to report."""
    text = source.text
    merged_blocks: list[Block] = []
    for index, block in enumerate(blocks):
        if block.keyword == "model":
            start = block.span.start
            previous_block = merged_blocks[-1] if merged_blocks else None
            if (
                previous_block
                and previous_block.keyword == "data"
                and _skip_whitespace(text, previous_block.span.end) == start
                and not R_VALUES_REGEX.match(previous_block.body.text)
            ):
                start = merged_blocks.pop().span.start
            start = _extend_start(Span(source, merged_blocks[-1].span.end if merged_blocks else 0, start))
            gap_end = blocks[index + 1].span.start if index + 1 < len(blocks) else len(text)
            end = _extend_end(Span(source, block.span.end, gap_end))
            block = Block("model", Span(source, start, end), block.body, block.name)
        merged_blocks.append(block)
    return merged_blocks


def _extend_start(gap: Span) -> int:
    """Return the start of the model that follows `gap`. It includes a file's leading comments."""
    text = gap.source.text
    first_offset = _skip_whitespace(text, gap.start)
    if not gap.start and (first_offset >= gap.end or _is_stray_statement(text, 0, first_offset)):
        return 0
    start = next(
        (match.start(1) for match in DECLARATION_REGEX.finditer(text, gap.start, gap.end) if match[1]), gap.end
    )
    return 0 if not gap.start and start == first_offset else start


def _extend_end(gap: Span) -> int:
    """Return the end of the model that precedes `gap`. It includes statements that an extra `}` has cut off."""
    text, end = gap.source.text, gap.start
    while extra_brace := EXTRA_BRACE_REGEX.match(text, end, gap.end):
        end = extra_brace.end()
    first_offset = _skip_whitespace(text, end)
    if first_offset >= len(text):
        return gap.end
    if first_offset < gap.end and STATEMENT_START_REGEX.match(text, first_offset):
        last_offset = _find_block_end(text[first_offset : gap.end], 0) + first_offset
        if text[last_offset - 1] == "}" or _is_stray_statement(text, end, first_offset):
            return last_offset
    return end


def _is_stray_statement(text: str, gap_start: int, start: int) -> bool:
    """Return whether the line at `start` is a BUGS statement, as opposed to prose or an assignment of data."""
    line_end = text.find("\n", start)
    line = text[start : line_end if line_end >= 0 else None]
    if re.match(r"for\s*\(\s*[\w.]+\s+in\b", line):
        return True
    is_labelled_data = re.search(r"data|init", text[gap_start:start], re.IGNORECASE) and "~" not in line
    if RELATION_REGEX.search(line) and not is_labelled_data and not re.search(r"<-\s*(?:list|c)\s*\(|^list", line):
        with suppress(BugsError):
            return bool(parse_program(Source("", f"model {{ {line}\n}}")))
    return False
