"""Location of the models in R scripts and in the code chunks of R Markdown, Quarto and Sweave documents."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from bugs2pymc.data.model_search import MODEL_START_REGEX, count_unclosed_braces, extract_spans
from bugs2pymc.errors import Source, Span, make_error

CHUNK_REGEX = re.compile(
    r"^[ \t>]*+(?:(?P<fence>`{3,}+)(?P<info>[^`\n]*)|(?P<sweave><<[^\n]*>>=|@)[ \t]*)$", re.MULTILINE
)
R_CHUNK_INFO_REGEX = re.compile(r"\s*\{?\s*\.?[rR]\b")
# A quote after a letter is an apostrophe in prose. R has none there, except in a raw string.
CANDIDATE_REGEX = re.compile(
    r"""\#[^\n]* | `[^`\n]*+`
      | \b[rR](?P<quote>["'])(?P<dashes>-*+)\((?P<raw>[\s\S]*?)(?:\)(?P=dashes)(?P=quote)|\Z)
      | (?<![\w.])(?:"(?P<double>(?:[^"\\]|\\[\s\S])*+)"|'(?P<single>(?:[^'\\]|\\[\s\S])*+)')
      | (?P<nimble>\b(?:nimbleCode|quote)\s*\(\s*(?:code\s*=\s*)?\{)
      | function\s*\([^()]*+\)\s*(?P<body>\{)""",
    re.VERBOSE,
)
BODY_TOKEN_REGEX = re.compile(r"""\#[^\n]*|([{}])|(["']|\b(?:function|nimbleCode|quote|return|list)\s*\()""")
# A relation, as opposed to an R formula such as `lm(y ~ log(x))`.
DISTRIBUTION_REGEX = re.compile(
    r"^[^#\n]*?~\s*(?:d[\w.]+|[TI])\s*\(|^[ \t]*+[\w.]++(?:\[[^\n~]*\])?[ \t]*+~\s*[\w.]+\s*\(", re.MULTILINE
)
STAN_REGEX = re.compile(r"\bparameters\s*\{")
ESCAPE_REGEX = re.compile(r"\\([\s\S])")
ESCAPED_CHARACTERS = {"n": "\n", "t": "  ", "r": ""}
VARIABLE_NAME_REGEX = re.compile(r"([\w.]+)\s*(?:<-|=)\s*(?:(?:nimble::|(?:paste0?|c|textConnection)\s*\()\s*)*\Z")
FILE_NAME_BEFORE_REGEX = re.compile(r"""(?:sink\s*\(|file\s*=)\s*["']([^"'\n]+)["']\s*[,)]\s*(?:cat\s*\(\s*)?\Z""")
FILE_NAME_AFTER_REGEX = re.compile(r"""[^()"']*?,\s*(?:(?:file|con)\s*=\s*)?["']([^"'\n]+)["']""")
NEXT_ARGUMENT_REGEX = re.compile(r"""["']\s*,(?!\s*[\w.]+\s*=)""")
CALL_END_REGEX = re.compile(r"\s*\)")
# How far from a model its name is searched. Heuristic: a few lines, and constant work for each model.
NAME_SEARCH_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class ScriptModel:
    """A model in `span`, named after its variable or the file to which the script writes it."""

    span: Span
    name: str
    is_string: bool = False
    has_escapes: bool = False

    def extract_source(self) -> Source:
        text, end = self.span.source.text, self.span.end
        if self.is_string and NEXT_ARGUMENT_REGEX.match(text, end) and count_unclosed_braces(self.span.text) > 0:
            raise make_error(
                "unsupported",
                "this string ends inside the model, so either a } is missing or R code assembles the model from parts",
                Span(self.span.source, end, end + 1),
                help="to get the assembled text, run the script in R and save the string with writeLines()",
            )
        source = extract_spans([self.span])
        return _unescape_string(source) if self.has_escapes else source


def find_script_models(source: Source) -> list[ScriptModel]:
    """Return the models that `source` holds as strings, function bodies or `nimbleCode()`. Other code is ignored."""
    chunks = list(find_r_chunks(source)) or [Span(source, 0, len(source.text))]
    models_by_text: dict[tuple[str, ...], ScriptModel] = {}
    for chunk in chunks:
        for model in _find_chunk_models(chunk):
            # A tutorial often displays a model in one chunk and runs it in another.
            models_by_text.setdefault(tuple(model.span.text.split()), model)
    return list(models_by_text.values())


def _unescape_string(source: Source) -> Source:
    return Source(source.name, ESCAPE_REGEX.sub(lambda match: ESCAPED_CHARACTERS.get(match[1], match[1]), source.text))


def find_r_chunks(source: Source) -> Iterator[Span]:
    opening_match = None
    for match in CHUNK_REGEX.finditer(source.text):
        if opening_match:
            if (match["sweave"] == "@") if opening_match["sweave"] else (match["fence"] and not match["info"].strip()):
                yield Span(source, opening_match.end(), match.start())
                opening_match = None
        elif R_CHUNK_INFO_REGEX.match(match["info"]) if match["fence"] else match["sweave"] != "@":
            opening_match = match
    if opening_match:
        yield Span(source, opening_match.end(), len(source.text))


def _find_chunk_models(chunk: Span) -> Iterator[ScriptModel]:
    source, text, offset = chunk.source, chunk.source.text, chunk.start
    while match := CANDIDATE_REGEX.search(text, offset, chunk.end):
        offset = match.end()
        if string_group := next((name for name in ("raw", "double", "single") if match[name]), None):
            span, has_escapes = Span(source, *match.span(string_group)), string_group != "raw"
            content = _unescape_string(Source("", span.text)).text if has_escapes else span.text
            if MODEL_START_REGEX.match(content) and "model" in content.lower() and not STAN_REGEX.search(content):
                yield ScriptModel(span, _find_name(text, match.start(), offset), True, has_escapes)
        elif match["nimble"] or match["body"]:
            end = _find_body_end(text, offset, chunk.end, is_model=match[0].startswith("nimbleCode"))
            if DISTRIBUTION_REGEX.search(text[offset:end]) or match[0].startswith("nimbleCode"):
                # The parser selects NIMBLE's grammar by the enclosing call, so that stays in the model's text.
                call_end = CALL_END_REGEX.match(text, end) if match["nimble"] else None
                span = Span(source, match.start(match.lastgroup or 0), call_end.end() if call_end else end)
                yield ScriptModel(span, _find_name(text, match.start(), end))
                offset = end


def _find_body_end(text: str, start: int, end: int, is_model: bool) -> int:
    """Return the end offset of the body at `start`. Unless `is_model`, return `start` if it has R-only code."""
    depth = 1
    for match in BODY_TOKEN_REGEX.finditer(text, start, end):
        if match[2] and not is_model:
            return start
        depth += {"{": 1, "}": -1, None: 0}[match[1]]
        if depth == 0:
            return match.end()
    return end


def _find_name(text: str, start: int, end: int) -> str:
    prefix = text[max(start - NAME_SEARCH_CHARACTERS, 0) : start]
    match = (
        FILE_NAME_BEFORE_REGEX.search(prefix)
        or VARIABLE_NAME_REGEX.search(prefix)
        or FILE_NAME_AFTER_REGEX.match(text, end, end + NAME_SEARCH_CHARACTERS)
    )
    return match[1] if match else ""
