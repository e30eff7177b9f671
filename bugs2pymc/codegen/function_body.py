"""The body of a generated function: its lines and the allocation of its names."""

import builtins
import keyword
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from bugs2pymc.codegen.source_tree import CodeLine, Comment, Line, Suite
from bugs2pymc.library.code import Code, make_name

# Names that generated code uses, and single letters that linters flag as ambiguous (E741).
RESERVED_NAMES = frozenset(
    {
        *keyword.kwlist,
        "np",
        "pm",
        "pt",
        "az",
        "pytensor",
        "json",
        "Path",
        "warnings",
        "data",
        "model",
        "coords",
        "predict",
        "use_initvals",
        "reparameterize",
        "rng",
        "size",
    }
    | {"l", "O", "I"}
    | {word for word in dir(builtins) if word.islower()}
)


class NameAllocator:
    """Allocates unique names."""

    def __init__(self, used_names: Iterable[str] = ()) -> None:
        self.used_names = set(used_names)
        self.collision_counts: dict[str, int] = {}

    def allocate_name(self, name_hint: str) -> str:
        candidate = name_hint
        while candidate in self.used_names:
            collision_count = self.collision_counts[name_hint] = self.collision_counts.get(name_hint, 0) + 1
            candidate = (
                f"{name_hint}_"
                if collision_count == 1 and not name_hint.endswith("_")
                else f"{name_hint.rstrip('_')}_{collision_count}"
            )
        self.used_names.add(candidate)
        return candidate


def to_identifier(text: str) -> str:
    """Convert `text` to a Python identifier (`theta.pred` to `theta_pred`) that never ends in two underscores."""
    sanitized_name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return sanitized_name if sanitized_name[:1].isalpha() else f"x{sanitized_name}"


class FunctionBody:
    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self.name_allocator = NameAllocator({*RESERVED_NAMES, *reserved_names})
        self.lines: list[Line] = []
        self.common_subexpressions: dict[Code, Code] = {}

    def add_comment(self, text: str = "") -> None:
        self.lines.append(Comment(text))

    def add_side_effect(self, code: Code) -> None:
        self.lines.append(CodeLine((), code, has_side_effect=True))

    def add_assignment(
        self, target: str, code: Code, *, has_side_effect: bool = False, trailing_comment: str = ""
    ) -> Code:
        self.lines.append(CodeLine((target,), code, has_side_effect, trailing_comment))
        return make_name(target)

    def share_code(self, code: Code, name_hint: str) -> Code:
        """Return a variable that holds the value of `code`. Identical code is assigned only once."""
        if code.is_name:
            return code
        if code not in self.common_subexpressions:
            self.common_subexpressions[code] = self.add_assignment(self.name_allocator.allocate_name(name_hint), code)
        return self.common_subexpressions[code]

    def open_suite(self, suite: Suite) -> AbstractContextManager[None]:
        """Append `suite`, and add lines to its body within the context."""
        self.lines.append(suite)
        return self.collect_lines(suite.body)

    @contextmanager
    def collect_lines(self, nested_lines: list[Line]) -> Iterator[None]:
        """Within the context, add lines to `nested_lines`, which have their own scope."""
        lines, common_subexpressions = self.lines, self.common_subexpressions
        self.lines, self.common_subexpressions = nested_lines, dict(common_subexpressions)
        yield
        self.lines, self.common_subexpressions = lines, common_subexpressions
