"""Parsed commands, and what the parsers of both script languages share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bugs2pymc.errors import BugsError, Source, Span, make_error

QUOTED_PATTERN = r""""[^"\n]*"|'[^'\n]*'"""
# An unclosed block comment extends to the end of the file, as in JAGS.
COMMENT_REGEX = re.compile(rf"({QUOTED_PATTERN})|#.*|(?<![\w.])/\*(?s:.*?)(?:\*/|\Z)")
MAX_INTEGER = 2**31 - 1  # all three programs read integer arguments as 32 bits


@dataclass(frozen=True)
class Command:
    """A call of the console method `method_name`. An empty name marks a command that has no effect here."""

    span: Span
    method_name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)


class WorkingDirectory:
    """The directory against which a script's file names resolve. The process's own directory never changes."""

    def __init__(self) -> None:
        self.path = Path()

    def resolve_name(self, name: str) -> str:
        """Return `name` as a path string. A trailing slash is kept, because a file stem may be a directory."""
        path = os.path.expanduser(unquote(name).replace("\\", "/"))
        return path if self.path == Path() else os.path.join(self.path, path)

    def change_to(self, name: str, span: Span) -> None:
        if not os.path.isdir(path := self.resolve_name(name)):
            raise make_error("no-file", f"there is no directory {path}", span)
        self.path = Path(path)


@contextmanager
def locate_errors(span: Span) -> Iterator[None]:
    """Attach `span` to the errors that have no location of their own."""
    try:
        yield
    except BugsError as exception:
        raise BugsError(*(replace(item, span=item.span or span) for item in exception.diagnostics)) from None


def iterate_lines(source: Source) -> Iterator[tuple[str, Span]]:
    """Yield the text and span of each non-blank line, with comments removed."""
    text = COMMENT_REGEX.sub(lambda match: match[1] or re.sub(".", " ", match[0]), source.text)
    for line in re.finditer(r"\S.*", text):
        yield line[0].rstrip(), Span(source, line.start(), line.start() + len(line[0].rstrip()))


def unquote(text: str) -> str:
    return text[1:-1] if re.fullmatch(QUOTED_PATTERN, text) else text


def parse_integer(text: str, name: str, minimum: int, span: Span) -> int:
    """Parse an integer argument. R writes 100000 as `1e+05` when it generates a script."""
    value = float(text) if re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", text, re.ASCII) else -1.0
    if not (minimum <= value <= MAX_INTEGER and value.is_integer()):
        raise make_error("bad-command", f"{name} must be an integer from {minimum} to {MAX_INTEGER:,}", span)
    return int(value)


def make_unsupported_error(reason: str, span: Span) -> BugsError:
    return make_error("unsupported", "this command is not supported", span, help=reason)
