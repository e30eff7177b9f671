"""The statements of generated source as a tree, with comments, which `ast` lacks. Expressions are `Code`."""

import ast
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from bugs2pymc.library.code import Code, collect_names


@dataclass(frozen=True)
class CodeLine:
    """`targets = code`. It is eliminated if nothing reads `targets`, unless `has_side_effect` is set."""

    targets: tuple[str, ...]
    code: Code
    has_side_effect: bool = False
    trailing_comment: str = ""


@dataclass(frozen=True)
class Return:
    code: Code


@dataclass(frozen=True)
class Suite:
    """`def code:`, where `code` is a call, `if code:`, `for target in code:` or `with code as target:`, and a body.

    An `else:` follows its `if`, and has the same `code`.
    """

    keyword: Literal["def", "if", "else", "for", "with"]
    code: Code
    body: list["Line"] = field(default_factory=list)
    target: str = ""


@dataclass(frozen=True)
class Comment:
    text: str = ""  # empty for a blank line


@dataclass(frozen=True)
class Docstring:
    paragraphs: Sequence[str]  # one that starts with "- " is a list item


@dataclass(frozen=True)
class Template:
    """Handwritten statements, with a `{field}` for each expression of `fields`."""

    source: str
    fields: Mapping[str, Code] = field(default_factory=dict)


type Line = CodeLine | Return | Suite | Comment | Docstring | Template


def iterate_code(lines: Sequence[Line]) -> Iterator[Code]:
    """Yield the expressions of `lines` and of their nested lines."""
    for line in lines:
        match line:
            case CodeLine(code=code) | Return(code):
                yield code
            case Suite(code=code, body=body):
                yield code
                yield from iterate_code(body)
            case Template(fields=fields):
                yield from fields.values()


def find_read_names(lines: Sequence[Line]) -> set[str]:
    """Return the variables and modules that `lines` and their nested lines read."""
    names: set[str] = set()
    for line in lines:
        match line:
            case Suite(code=code, body=body):
                names |= code.names | find_read_names(body)
            case Template(source, fields):
                names |= collect_names(ast.parse(textwrap.dedent(source).format_map(dict.fromkeys(fields))))
                names.update(*(code.names for code in fields.values()))
            case CodeLine(code=code) | Return(code):
                names |= code.names
    return names


def eliminate_dead_lines(lines: Sequence[Line], live_names: set[str] | None = None) -> list[Line]:
    """Return `lines` without unread assignments. `live_names` is updated from those live after to those live before."""
    live_names = set() if live_names is None else live_names
    live_lines: list[Line] = []
    for line in reversed(lines):
        match line:
            case Suite(keyword, code, body):
                inner_names = set(live_names)
                if keyword == "for":  # account for loop-carried dependencies
                    eliminate_dead_lines(body, inner_names)
                live_lines.append(replace(line, body=eliminate_dead_lines(body, inner_names)))
                live_names |= inner_names | code.names
            case CodeLine(targets, code, has_side_effect):
                is_read = not live_names.isdisjoint(targets)
                if is_read or has_side_effect:
                    read_targets = tuple(target if target in live_names else "_" for target in targets)
                    live_lines.append(replace(line, targets=read_targets * is_read))
                    live_names.difference_update(targets)
                    live_names |= code.names
            case _:
                live_lines.append(line)
                live_names |= find_read_names([line])
    return live_lines[::-1]
