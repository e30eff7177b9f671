"""Runs a Python file, and takes the PyMC model that it defines."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pymc as pm

from bugs2pymc.errors import Source, Span, make_error


def run_model_file(
    source: Source, data: Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> tuple[pm.Model, tuple[str, ...]]:
    """Return the file's model and its `REPORTED` names. `data` replaces `load_data()`; `overrides` amends either."""
    with _run_user_code(source):
        namespace = runpy.run_path(source.name)  # not as `__main__`, so the file's own sampling is skipped
    build_model = namespace.get("build_model")
    takes_data = callable(build_model) and bool(inspect.signature(build_model).parameters)
    if (data is not None or overrides) and not takes_data:
        raise make_error("bad-option", f"{source.name} takes no data", help="define build_model(data) in it")
    with _run_user_code(source):
        if takes_data and data is None:
            data = namespace.get("load_data", dict)()
        if callable(build_model):
            candidates = [build_model({**(data or {}), **overrides}) if takes_data else build_model()]
        else:
            candidates = list(namespace.values())
    models = {id(value): value for value in candidates if isinstance(value, pm.Model)}
    if len(models) != 1:
        raise make_error(
            "no-model",
            f"{source.name} defines {len(models)} PyMC models, and exactly one is required",
            help="define build_model(data) that returns a pm.Model, or one pm.Model at the top level",
        )
    return models.popitem()[1], tuple(namespace.get("REPORTED", ()))


@contextmanager
def _run_user_code(source: Source) -> Iterator[None]:
    """Let the file import its sibling modules, as `python FILE` does, and report an exception at its line."""
    sys.path.insert(0, directory := str(Path(source.name).resolve().parent))
    try:
        yield
    except Exception as exception:
        frames = traceback.extract_tb(exception.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == source.name]
        if isinstance(exception, SyntaxError) and exception.filename == source.name:
            line_numbers.append(exception.lineno)
        span = _find_line_span(source, line_numbers[-1]) if line_numbers and line_numbers[-1] else None
        raise make_error("python-error", f"{type(exception).__name__}: {exception}", span) from exception
    finally:
        sys.path.remove(directory)


def _find_line_span(source: Source, line_number: int) -> Span:
    *earlier_lines, line = source.text.split("\n")[:line_number]
    end = sum(len(earlier_line) + 1 for earlier_line in earlier_lines) + len(line)
    return Span(source, end - len(line.lstrip()), end)
