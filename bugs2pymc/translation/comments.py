"""Attach the comments of the BUGS source to their statements."""

from bisect import bisect_left
from collections.abc import Iterable

from bugs2pymc.errors import Span
from bugs2pymc.syntax import tree

# In characters. A heuristic that limits a quoted statement to about seven comment lines.
MAX_STATEMENT_LENGTH = 600
# A heuristic: `} # end of i` is a label, and a longer comment probably has content.
MAX_BRACE_LABEL_WORDS = 3


class CommentMap:
    """A comment belongs to the statement on the same line, otherwise to the next statement."""

    def __init__(self, program: tree.Program, statements: Iterable[tree.Relation]) -> None:
        text = program.source.text
        spans = sorted({statement.span for statement in statements}, key=lambda span: span.start)
        start_offsets = [span.start for span in spans]
        body_offset = min(
            (node.span.start for node in (*program.declarations, *program.data, *program.model)), default=0
        )
        brace_offset = text.rfind("{", 0, body_offset)
        self.header_lines: list[str] = []
        self.footer_lines: list[str] = []
        self.statement_comments: dict[Span, list[Span]] = {}
        for comment in program.comments:
            if _is_closing_brace_label(comment):
                continue
            index = bisect_left(start_offsets, comment.start)
            if index and "\n" not in text[spans[index - 1].end : comment.start]:
                index -= 1
            if comment.start < (brace_offset if brace_offset >= 0 else body_offset):
                self.header_lines += _extract_comment_lines(comment)
            elif index < len(spans):
                self.statement_comments.setdefault(spans[index], []).append(comment)
            else:
                self.footer_lines += _extract_comment_lines(comment)
        self.emitted_spans: set[Span] = set()

    def take_comments(self, statement: tree.Relation) -> list[str]:
        """Return the comment lines of `statement` on the first call, and an empty list afterwards."""
        if statement.span in self.emitted_spans:
            return []
        self.emitted_spans.add(statement.span)
        return [
            line
            for comment in self.statement_comments.get(statement.span, ())
            for line in _extract_comment_lines(comment)
        ]

    def format_statement(self, statement: tree.Relation) -> str:
        span = statement.span
        text = span.text
        for comment in reversed(self.statement_comments.get(span, ())):
            if span.start <= comment.start < span.end:
                text = text[: comment.start - span.start] + text[comment.end - span.start :]
        text = " ".join(text.split())
        return text if len(text) <= MAX_STATEMENT_LENGTH else f"{text[:MAX_STATEMENT_LENGTH]} ..."


def _is_closing_brace_label(comment: Span) -> bool:
    """Return whether `comment` labels a closing brace, as in `} # i`. The translation has no braces."""
    line_prefix = comment.source.text[comment.start - comment.column + 1 : comment.start]
    return set(line_prefix) - set(" \t") == {"}"} and len(comment.text.strip("# ").split()) <= MAX_BRACE_LABEL_WORDS


def _extract_comment_lines(comment: Span) -> list[str]:
    """Return the lines of `comment`, without comment delimiters and separator lines."""
    lines = comment.text.removeprefix("/*").removesuffix("*/").splitlines()
    return [line.strip("# \t") for line in lines if any(character.isalnum() for character in line)]
