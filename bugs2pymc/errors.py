"""Source locations, diagnostics for invalid input, and their formatting."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

# In characters. An excerpt is at most twice this long. Heuristic: context shown against line wrapping in a terminal.
EXCERPT_WIDTH = 100
# Input text quoted in a message is truncated to this length. Heuristic: recognizable text against a one-line message.
MAX_QUOTED_CHARACTERS = 40


@dataclass(frozen=True, slots=True)
class Source:
    """The name and text of one input file, with Unix line endings."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Span:
    """The character range `start:end` of `source`."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def extend_to(self, end_span: "Span") -> "Span":
        return Span(self.source, self.start, end_span.end)


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One input error. `label` annotates `span` with the offending value, and `help` suggests a fix."""

    code: str
    message: str
    span: Span | None = None
    label: str = ""
    note: str = ""
    help: str = ""

    def format_message(self) -> str:
        lines = [f"error[{self.code}]: {self.message}"]
        if self.span:
            lines += _format_excerpt(self.span, self.label)
        lines += [f"{kind}: {text}" for kind, text in (("note", self.note), ("help", self.help)) if text]
        return "\n".join(lines)


def _format_excerpt(span: Span, label: str) -> list[str]:
    column_index = span.column - 1
    line_text = span.source.text[span.start - column_index :].partition("\n")[0].replace("\t", " ")
    # A line of a data file can be megabytes long, so show only the part around `span`.
    excerpt_start = 0 if column_index < EXCERPT_WIDTH else column_index - EXCERPT_WIDTH // 2
    excerpt = line_text[excerpt_start : excerpt_start + 2 * EXCERPT_WIDTH].rstrip()
    carets = "^" * max(1, min(span.end - span.start, len(excerpt) - (column_index - excerpt_start)))
    margin = " " * len(str(span.line))
    return [
        f"{margin}--> {span.source.name}:{span.line}:{span.column}",
        f"{margin} |",
        f"{span.line} | {excerpt}",
        f"{margin} | {' ' * (column_index - excerpt_start)}{carets} {label}".rstrip(),
    ]


class BugsError(Exception):
    """Invalid input: one or more independent errors in a model, its data or its initial values."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def format_message(self) -> str:
        return "\n\n".join(diagnostic.format_message() for diagnostic in self.diagnostics)

    def __str__(self) -> str:
        return self.format_message()

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython displays instead of a traceback."""
        return self.format_message().splitlines()


def make_error(
    code: str, message: str, span: Span | None = None, *, label: str = "", note: str = "", help: str = ""
) -> BugsError:
    return BugsError(Diagnostic(code, message, span, label, note, help))


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return help text that suggests the closest match to `name` in `known_names`, or "" if none is close."""
    names_by_lowercase = {candidate.lower(): candidate for candidate in sorted(known_names) if candidate != name}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=1)
    return f"did you mean {names_by_lowercase[matches[0]]}?" if matches else ""


# Heuristic: keeps a list of names to about one line.
MAX_LISTED_NAMES = 12


def format_name_list(names: Iterable[str]) -> str:
    """Return the unique `names`, separated by commas and truncated to `MAX_LISTED_NAMES`."""
    unique_names = list(dict.fromkeys(names))
    omitted_count = len(unique_names) - MAX_LISTED_NAMES
    return ", ".join(unique_names[:MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)
