"""Merge two forms of `build_model` into one function, in which a keyword selects the lines that differ."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain

from bugs2pymc.codegen.source_tree import CodeLine, Comment, Docstring, Line, Return, Suite
from bugs2pymc.library.code import CallCode, make_name, make_not
from bugs2pymc.translation.statement_printer import StatementPrinter

KEYWORD = "reparameterize"
KEYWORD_NOTE = f"With `{KEYWORD}=True`, build an equivalent form that NUTS samples better."


def share_declarations(literal: StatementPrinter, variant: StatementPrinter) -> None:
    """Make `variant`, which has printed nothing, extend the dimensions, data tensors and tables of `literal`."""
    variant.dims, variant.tables, variant.table_names = literal.dims, literal.tables, literal.table_names
    variant.data_tensors, variant.missing_masks = dict(literal.data_tensors), dict(literal.missing_masks)
    variant.has_discrete_recurrence = literal.has_discrete_recurrence  # so that the forms share their lines
    variables = [*(tensor.code for tensor in literal.data_tensors.values()), *literal.missing_masks.values()]
    variant.body.name_allocator.used_names.update(variable.text for variable in variables)


def merge_variants(literal_lines: Sequence[Line], variant_lines: Sequence[Line]) -> list[Line]:
    """Return one function that runs either argument's lines. See `share_declarations`."""
    literal, variant = literal_lines[-1], variant_lines[-1]
    assert isinstance(literal, Suite)
    assert isinstance(variant, Suite)
    (*literal_prologue, literal_model, result), (*variant_prologue, variant_model, _) = literal.body, variant.body
    assert isinstance(literal_model, Suite)
    assert isinstance(variant_model, Suite)
    (literal_data, literal_body), (variant_data, variant_body) = map(_split_data, (literal_model, variant_model))
    docstrings = [line for line in (*literal_prologue, *variant_prologue) if isinstance(line, Docstring)]
    paragraphs = dict.fromkeys(paragraph for docstring in docstrings for paragraph in docstring.paragraphs)
    # The variant was printed last, so its `coords` include those of the literal form. They may read any size.
    prologue = _unite_assignments(variant_prologue, literal_prologue)
    prologue.sort(key=lambda line: line.targets == ("coords",))
    checks = [line for line in literal_prologue if not isinstance(line, CodeLine | Docstring)]
    body = [*_unite_assignments(literal_data, variant_data), *_merge_lines(literal_body, variant_body)]
    signatures = [function.code for function in (literal, variant) if isinstance(function.code, CallCode)]
    signature = max(signatures, key=lambda code: len(code.keywords)).add_arguments(**{KEYWORD: False})
    lines = [Docstring([*paragraphs, KEYWORD_NOTE]), *prologue, *checks, replace(variant_model, body=body), result]
    return [*literal_lines[:-1], Suite("def", signature, lines)]


def _split_data(model: Suite) -> tuple[list[Line], list[Line]]:
    """Return the leading `pm.Data` lines of `model`, and the other lines."""
    count = next(
        index
        for index, line in enumerate([*model.body, Comment()])
        if not (isinstance(line, CodeLine) and line.code.contains_call("pm.Data"))
    )
    return model.body[:count], model.body[count:]


def _unite_assignments(preferred_lines: Sequence[Line], other_lines: Sequence[Line]) -> list[CodeLine]:
    """Return one assignment for each variable. The two lists must not disagree on a value that a reader needs."""
    assignments: dict[tuple[str, ...], CodeLine] = {}
    for line in (*preferred_lines, *other_lines):
        if isinstance(line, CodeLine):
            assignments.setdefault(line.targets, line)
    return list(assignments.values())


def _get_key(line: Line) -> object:
    """Return a hashable value that is equal for interchangeable lines."""
    match line:
        case CodeLine(targets, code, has_side_effect):
            return code if has_side_effect else (targets, code)  # only one form may read a declared variable
        case Suite(keyword, code, body, target):
            return keyword, code, target, tuple(map(_get_key, body))
        case Comment() | Return():
            return line
    return repr(line)


def _merge_lines(literal: list[Line], variant: list[Line]) -> list[Line]:
    literal_groups, variant_groups = _group_lines(literal), _group_lines(variant)
    literal_keys, variant_keys = (
        [_get_key(group[-1]) for group in groups] for groups in (literal_groups, variant_groups)
    )
    lines: list[Line] = []
    for tag, i, j, k, m in SequenceMatcher(None, literal_keys, variant_keys, autojunk=False).get_opcodes():
        if tag == "equal":
            for literal_group, variant_group in zip(literal_groups[i:j], variant_groups[k:m], strict=True):
                has_targets = isinstance(variant_group[-1], CodeLine) and variant_group[-1].targets
                lines += [*literal_group[:-1], (variant_group if has_targets else literal_group)[-1]]
        elif k == m and all(
            _is_early_return(group[-1]) and _get_key(group[-1]) in variant_keys[:k] for group in literal_groups[i:j]
        ):
            lines += chain(*literal_groups[i:j])  # the variant has passed the same condition
        else:
            lines += _build_branches([*chain(*literal_groups[i:j])], [*chain(*variant_groups[k:m])])
    return lines


def _is_early_return(line: Line) -> bool:
    return isinstance(line, Suite) and line.keyword == "if" and isinstance(line.body[0], Return)


def _group_lines(lines: list[Line]) -> list[list[Line]]:
    """Return each line with the comments before it."""
    groups: list[list[Line]] = [[]]
    for line in lines:
        groups[-1].append(line)
        if not isinstance(line, Comment):
            groups.append([])
    return [group for group in groups if group]


def _build_branches(literal: list[Line], variant: list[Line]) -> list[Line]:
    literal, variant = (lines[lines[:1] == [Comment()] :] for lines in (literal, variant))
    if [line for line in literal if isinstance(line, Comment)] == [
        line for line in variant if isinstance(line, Comment)
    ]:
        literal = [line for line in literal if not isinstance(line, Comment)]  # the first branch has these comments
    flag = make_name(KEYWORD)
    if not variant:
        return [Comment(), Suite("if", make_not(flag), literal)]
    return [Comment(), Suite("if", flag, variant), *[Suite("else", flag, literal)] * bool(literal)]
