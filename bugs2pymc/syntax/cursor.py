"""A cursor over the token stream, and the syntax errors that all grammar rules share."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from bugs2pymc import limits
from bugs2pymc.errors import MAX_QUOTED_CHARACTERS, BugsError, Source, Span, make_error
from bugs2pymc.syntax.lexer import Token, tokenize_source

CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}

# Help text for symbols from R and mathematics that are invalid in BUGS.
HELP_BY_SYMBOL = {
    "&": "write && for 'and'",
    "|": "write || for 'or'",
    "$": "BUGS has no lists or data frames: give each column a name of its own in the data",
    "%%": "write a - b * trunc(a / b) for the remainder of a / b",
    "%/%": "write trunc(a / b) for integer division",
    "%in%": "compare with each value in turn: x == 1 || x == 2",
    '"': "BUGS has no text values: code categories as 1, 2, 3, ...",
    "'": "BUGS has no text values; to transpose a matrix, write t(M)",
    "_": "a name starts with a letter",
    ".": "a name starts with a letter",
    "<-": "to compare with a negative number, leave a space: a < -1",
    "=": "write == to compare",
}


class TokenCursor:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.tokens, self.comments = tokenize_source(source)
        self.token_index = 0
        self.nesting_depth = 0

    @property
    def token(self) -> Token:
        return self.tokens[self.token_index]

    @property
    def previous_token(self) -> Token:
        return self.tokens[max(self.token_index - 1, 0)]

    def peek_token(self, offset: int = 1) -> Token:
        return self.tokens[min(self.token_index + offset, len(self.tokens) - 1)]

    def consume_token(self) -> Token:
        token = self.token
        self.token_index += token.kind != "end"
        return token

    def accept_token(self, text: str) -> bool:
        is_match = self.token.text == text
        self.token_index += is_match
        return is_match

    def expect_token(self, kind: str, expected: str, help: str = "") -> Token:
        if self.token.kind != kind:
            raise self.make_unexpected_token_error(expected, help)
        return self.consume_token()

    def expect_closing_bracket(self, opening_token: Token, expected: str = "") -> None:
        """Consume the bracket that matches `opening_token`. If the statement ends first, report the error there."""
        closing_bracket = CLOSING_BRACKETS[opening_token.kind]
        if self.accept_token(closing_bracket):
            return
        if self.token.kind in ("end", "{", "}", ";", "~", ")", "]") or self.is_at_statement():
            location = f"before {self.describe_token()} on line {self.get_span(self.token).line}"
            raise make_error(
                "unclosed",
                f"this {opening_token.kind} is never closed",
                self.get_span(opening_token),
                help=f"add {closing_bracket} {'at the end' if self.token.kind == 'end' else location}",
            )
        is_operand = self.token.kind in ("name", "number", "(")
        raise self.make_unexpected_token_error(
            expected or f"`{closing_bracket}`", "is a comma or an operator missing?" if is_operand else ""
        )

    def get_span(self, token: Token) -> Span:
        return Span(self.source, token.start, token.end)

    def get_span_from(self, first_token: Token) -> Span:
        return Span(self.source, first_token.start, self.previous_token.end)

    def is_at_line_start(self) -> bool:
        return self.source.text.find("\n", self.previous_token.end, self.token.start) >= 0

    def is_at_statement(self) -> bool:
        """Return whether the current token starts a line that looks like a statement."""
        if self.token.kind != "name" or not self.is_at_line_start():
            return False
        line_end = self.source.text.find("\n", self.token.start)
        code = self.source.text[self.token.start : line_end if line_end >= 0 else None].partition("#")[0]
        return self.token.text == "for" or "~" in code or "<-" in code

    @contextmanager
    def enter_nesting_level(self, level_count: int = 1) -> Iterator[None]:
        if self.nesting_depth >= limits.MAX_NESTING_DEPTH:
            raise make_error(
                "too-deep",
                f"brackets, operators and loops are nested more than {limits.MAX_NESTING_DEPTH} deep",
                self.get_span(self.token),
                help="assign the inner expressions to separate nodes",
            )
        self.nesting_depth += level_count
        try:
            yield
        finally:
            self.nesting_depth -= level_count

    def describe_token(self) -> str:
        text = self.token.text
        if self.token.kind == "end":
            return "the end of the text"
        if text.isascii() and text.isprintable():
            return f"`{text[:MAX_QUOTED_CHARACTERS]}`"
        return f"the character U+{ord(text[0]):04X} {unicodedata.name(text[0], '')}".rstrip()

    def make_unexpected_token_error(self, expected: str, help: str = "") -> BugsError:
        help_text = HELP_BY_SYMBOL.get(self.token.kind, help)
        if not self.token.text.isascii():
            help_text = "outside comments, use ASCII letters, digits and operators"
        return make_error(
            "syntax",
            f"expected {expected}, but found {self.describe_token()}",
            self.get_span(self.token),
            help=help_text,
        )
