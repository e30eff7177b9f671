"""Print a source tree as a module, with its imports and the runtime functions that it calls."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence

from bugs2pymc.codegen.source_tree import (
    CodeLine,
    Comment,
    Docstring,
    Line,
    Return,
    Suite,
    Template,
    find_read_names,
    iterate_code,
)
from bugs2pymc.library.formulas import build_runtime_source, find_runtime_references

INDENT = "    "
LINE_WIDTH = 88  # in characters: the line length of `ruff format`
# Import statements in isort order, by the name that each binds.
STANDARD_LIBRARY_IMPORTS = {"json": "import json", "warnings": "import warnings", "Path": "from pathlib import Path"}
THIRD_PARTY_IMPORTS = {
    "az": "import arviz as az",
    "np": "import numpy as np",
    "pm": "import pymc as pm",
    "pytensor": "import pytensor",
    "pt": "import pytensor.tensor as pt",
}
RUNTIME_HEADER = "# Helpers for what PyMC lacks."
# Directives that linters, formatters and type checkers recognize at the start of a comment, unless quoted.
_DIRECTIVE = re.compile(r"((?:^|#)\s*)(noqa\b|(?:type|fmt|ruff|flake8|isort|yapf|mypy|pyright)(?=\s*:))", re.IGNORECASE)


def render_module(
    sections: Sequence[Sequence[Line]], docstring: Docstring | None = None, footer: Sequence[Line] = ()
) -> str:
    """Return the module source. Runtime functions follow `sections`, so only `footer` can call them at import time."""
    lines = [line for section in (*sections, footer) for line in section]
    runtime_names = frozenset().union(*(code.dependencies for code in iterate_code(lines)))
    read_names = find_read_names(lines) | find_runtime_references(runtime_names)
    imports = [
        "\n".join(statement for name, statement in group.items() if name in read_names)
        for group in (STANDARD_LIBRARY_IMPORTS, THIRD_PARTY_IMPORTS)
    ]
    header = "\n\n".join(filter(None, [_render_section([docstring] if docstring else []), *imports]))
    runtime_sections = [RUNTIME_HEADER, build_runtime_source(runtime_names).strip()] if runtime_names else []
    texts = [header, *map(_render_section, sections), *runtime_sections, _render_section(footer)]
    return "\n\n\n".join(filter(None, texts)) + "\n"


def _render_section(lines: Sequence[Line]) -> str:
    return "\n".join(_render_lines(lines, ""))


def _render_lines(lines: Sequence[Line], indent: str) -> Iterator[str]:
    for line in lines:
        match line:
            case CodeLine(targets, code, _, trailing_comment):
                assignment = f"{', '.join(targets)} = " * bool(targets)
                yield f"{indent}{assignment}{code}" + f"  # {trailing_comment}" * bool(trailing_comment)
            case Return(code):
                values = code.node.elts if isinstance(code.node, ast.Tuple) and len(code.node.elts) > 1 else [code.node]
                yield f"{indent}return {', '.join(map(ast.unparse, values))}"
            case Suite(keyword, code, body, target):
                clause = f"{target} in {code}" if keyword == "for" else f"{code} as {target}" if target else code
                yield f"{indent}else:" if keyword == "else" else f"{indent}{keyword} {clause}:"
                yield from _render_lines(body, indent + INDENT)
                if all(isinstance(body_line, Comment) for body_line in body):
                    yield f"{indent}{INDENT}pass"
            case Comment(text):
                yield from _render_comment(text, indent)
            case Docstring(paragraphs):
                yield textwrap.indent(_render_docstring(paragraphs), indent)
            case Template(source, fields):
                yield textwrap.indent(textwrap.dedent(source).strip("\n").format_map(fields), indent)


def _sanitize_text(text: str) -> str:
    """Return `text` as one printable line, so that no character can end a comment and inject code."""
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _render_comment(text: str, indent: str) -> list[str]:
    text_lines = textwrap.wrap(
        _sanitize_text(text), LINE_WIDTH - len(f"{indent}# "), subsequent_indent="  ", break_on_hyphens=False
    )
    return [f"{indent}# " + _DIRECTIVE.sub(r"\1'\2'", text_line) for text_line in text_lines] or [""]


def _render_docstring(paragraphs: Sequence[str]) -> str:
    text = ""
    for paragraph in paragraphs:
        is_list_item = paragraph.startswith("- ")
        separator = "" if not text else "\n" if is_list_item else "\n\n"
        safe_paragraph = _sanitize_text(paragraph).replace("\\", "/").replace('"', "'")
        text += separator + textwrap.fill(safe_paragraph, LINE_WIDTH - 3, subsequent_indent="  " * is_list_item)
    return f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'
