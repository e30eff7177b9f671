"""The BUGS lexer."""

import re
from typing import NamedTuple

from bugs2pymc.errors import Source, Span, make_error

NAME_PATTERN = r"[A-Za-z][A-Za-z0-9._]*"
NUMBER_PATTERN = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
COMMENT_PATTERN = r"\#[^\n]*|/\*[\s\S]*?(?:\*/|\Z)"

# `%_%` is whitespace here. It lets R parse `dnorm(0, 1) %_% T(0,)` in a model written as an R function.
TOKEN_REGEX = re.compile(
    rf"""(?P<space>\s+|%_%)
       | (?P<comment>{COMMENT_PATTERN})
       | (?P<name>{NAME_PATTERN})
       | (?P<number>{NUMBER_PATTERN})
       | (?P<symbol><-|<=|>=|==|!=|&&|\|\||\*\*|%[*/a-z]*%|.)""",
    re.VERBOSE,
)


class Token(NamedTuple):
    """`kind` is "name", "number", "end", or the symbol itself."""

    kind: str
    text: str
    start: int
    end: int


def tokenize_source(source: Source) -> tuple[list[Token], list[Span]]:
    """Return the tokens and comment spans. An invalid character is a token, for the parser to report in context."""
    tokens, comments = [], []
    for match in TOKEN_REGEX.finditer(source.text):
        group_name, text = match.lastgroup or "", match.group()
        if text.startswith("/*") and not text[2:].endswith("*/"):
            opening_span = Span(source, match.start(), match.start() + 2)
            raise make_error("unclosed", "this comment is never closed", opening_span, help="end it with */")
        if group_name == "comment":
            comments.append(Span(source, *match.span()))
        elif group_name != "space":
            kind = group_name if group_name != "symbol" else "^" if text == "**" else text
            tokens.append(Token(kind, text, *match.span()))
    end_offset = tokens[-1].end if tokens else 0
    return [*tokens, Token("end", "", end_offset, end_offset)], comments
