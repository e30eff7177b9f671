"""Compute the index arrays of a ragged loop once, before the model, if several statements use them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from bugs2pymc.codegen.function_body import NameAllocator
from bugs2pymc.codegen.source_tree import CodeLine, Line, Suite
from bugs2pymc.library.code import Code, make_name
from bugs2pymc.translation.loops import get_ragged_counters


def hoist_ragged_indices(function: Suite, allocator: NameAllocator) -> Suite:
    """Add a variable for each repeated loop nest to `function`, which ends with `with pm.Model()` and `return`."""
    *prologue, model, result = function.body
    use_counts = Counter(line.code for line in _iterate_code_lines([model]) if get_ragged_counters(line.code))
    variables: dict[Code, str] = {}
    for code in (code for code, use_count in use_counts.items() if use_count > 1):
        name_hint = f"{'_'.join(get_ragged_counters(code))}_indices"
        number = sum(variable.startswith(name_hint) for variable in variables.values()) + 1
        variables[code] = allocator.allocate_name(f"{name_hint}_{number}" if number > 1 else name_hint)
    if not variables:
        return function
    definitions = [CodeLine((variable,), code) for code, variable in variables.items()]
    body = [*prologue, *definitions, *_substitute_variables([model], variables), result]
    return replace(function, body=body)


def _iterate_code_lines(lines: Sequence[Line]) -> Iterator[CodeLine]:
    for line in lines:
        if isinstance(line, CodeLine):
            yield line
        elif isinstance(line, Suite):
            yield from _iterate_code_lines(line.body)


def _substitute_variables(lines: Sequence[Line], variables: Mapping[Code, str]) -> Iterator[Line]:
    for line in lines:
        if isinstance(line, CodeLine) and line.code in variables:
            yield replace(line, code=make_name(variables[line.code]))
        elif isinstance(line, Suite):
            yield replace(line, body=list(_substitute_variables(line.body, variables)))
        else:
            yield line
