"""The runtime library as source text, to copy into generated files or to execute on NumPy arrays."""

import ast
import re
from collections.abc import Callable, Iterable
from functools import cache, reduce
from importlib.resources import files
from typing import Any

import numpy as np

from bugs2pymc.library.code import Code, Printable, make_call, make_runtime_name
from bugs2pymc.library.numpy_tensor import NUMPY_TENSOR

# The formatter leaves two blank lines around each top-level definition. Splitting there is much faster than parsing.
_DEFINITION_PATTERN = re.compile(r"^(?:@\w+\n)*(?:def|class) (\w+).*?(?=\n\n\n|\n\Z)", re.MULTILINE | re.DOTALL)
_HEADER_PATTERN = re.compile(r"^( *)(def \w+\(.*?\) -> [^\n]*:)$", re.MULTILINE | re.DOTALL)
_COMMENT_PATTERN = re.compile(r'""".*?"""|#[^\n]*', re.DOTALL)
_IDENTIFIER_PATTERN = re.compile(r"(?<![\w.\"])[A-Za-z_]\w*")


@cache
def _load_definitions() -> dict[str, str]:
    paths = sorted((path for path in (files("bugs2pymc") / "runtime").iterdir() if path.name.endswith(".py")), key=str)
    return {match[1]: match[0] for path in paths for match in _DEFINITION_PATTERN.finditer(path.read_text("utf-8"))}


def get_runtime_names() -> frozenset[str]:
    """Return every name that the runtime library may define in a generated file."""
    return frozenset(_load_definitions())


def is_defined(name: str) -> bool:
    return name in _load_definitions()


def set_definition(name: str, source: str | None) -> None:
    """Add a user definition to the runtime library, or remove it if `source` is None."""
    _load_definitions().pop(name, None)
    if source is not None:
        _load_definitions()[name] = source
    compile_numpy_function.cache_clear()


def build_runtime_source(dependencies: Iterable[str]) -> str:
    """Return the source of `dependencies` and their callees in topological order. It needs only `np`, `pt`, `pm`."""
    return "\n\n".join(f"{source}\n" for source, _ in _collect_definitions(dependencies))


def find_runtime_references(dependencies: Iterable[str]) -> set[str]:
    """Return the identifiers, including module names, in the source of `dependencies` and their callees."""
    return {identifier for _, identifiers in _collect_definitions(dependencies) for identifier in identifiers}


def _collect_definitions(dependencies: Iterable[str]) -> Iterable[tuple[str, list[str]]]:
    definitions: dict[str, tuple[str, list[str]]] = {}

    def visit_definition(name: str) -> None:
        source = _HEADER_PATTERN.sub(_strip_annotations, _load_definitions()[name])
        identifiers = _IDENTIFIER_PATTERN.findall(_COMMENT_PATTERN.sub("", source))
        for identifier in identifiers:
            if identifier != name and identifier not in definitions and is_defined(identifier):
                visit_definition(identifier)
        definitions[name] = source, identifiers

    for name in sorted(dependencies):
        visit_definition(name)
    return definitions.values()


def _strip_annotations(header: re.Match[str]) -> str:
    """Remove the annotations from `header`: they would need extra imports in every generated file."""
    [function] = ast.parse(f"{header[2]} ...").body
    assert isinstance(function, ast.FunctionDef)
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"{header[1]}def {function.name}({ast.unparse(function.args)}):".replace("'", '"')


@cache
def compile_numpy_function(name: str) -> Callable[..., Any]:
    """Compile the runtime function `name`, with `pt` bound to its NumPy implementation."""
    namespace: dict[str, Any] = {"np": np, "pt": NUMPY_TENSOR}
    exec(compile(build_runtime_source([name]), f"<runtime: {name}>", "exec"), namespace)
    return namespace[name]


def make_numpy_caller(name: str) -> Callable[..., Any]:
    """Return a wrapper that defers `compile_numpy_function(name)` until its first call."""
    return lambda *args: compile_numpy_function(name)(*args)


def make_call_emitter(name: str) -> Callable[..., Code]:
    def emit_call(*args: Printable) -> Code:
        return make_call(make_runtime_name(name), *args)

    return emit_call


def make_dispatcher(name: str) -> Callable[..., Any]:
    """Return a function that emits a call to `name` if any argument is `Code`, and evaluates it otherwise."""
    return lambda *args: (make_call_emitter if any(isinstance(arg, Code) for arg in args) else make_numpy_caller)(name)(
        *args
    )


def call_without_warnings(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` on `args` as float64 arrays, with NumPy's floating-point warnings suppressed."""
    with np.errstate(all="ignore"):
        return function(*(np.asarray(arg, dtype=float) for arg in args))


def combine_conditions(conditions: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(np.logical_and, conditions, np.asarray(True))
