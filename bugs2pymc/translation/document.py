"""Assemble the translated file: its docstring, `load_data`, `build_model` and a main block."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.codegen.module import render_module
from bugs2pymc.codegen.source_tree import Docstring, Line, Suite, Template, iterate_code
from bugs2pymc.ir.graph import Deterministic, Graph, Statement
from bugs2pymc.library.code import CallCode, make_call, make_name
from bugs2pymc.semantics.model import Model
from bugs2pymc.translation.idiom_printer import IdiomPrinter
from bugs2pymc.translation.main_function import MAIN_GUARD, build_main_sections
from bugs2pymc.translation.marginal_form import find_late_statements, find_marginalized_names
from bugs2pymc.translation.model_function import build_model_function
from bugs2pymc.translation.notes import describe_caveats, describe_optimized_form
from bugs2pymc.translation.placeholders import find_observable_statements, has_data_dependent_structure
from bugs2pymc.translation.shared_indices import hoist_ragged_indices
from bugs2pymc.translation.sizes import find_data_keys
from bugs2pymc.translation.statement_printer import INITVALS_KEYWORD
from bugs2pymc.translation.variants import KEYWORD, merge_variants, share_declarations

DATA_SUFFIX = ".data.json"

LOAD_DATA_SOURCE = '''
    def load_data():
        """Read the data file in the directory of this file."""
        path = {path}
        return json.loads(path.read_text(encoding="utf-8"))
'''


@dataclass(frozen=True, eq=False)
class Document:
    source: str
    data: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class PrintedForm:
    """A graph that is equivalent to a model's, with the facts that printing it needs."""

    graph: Graph
    deferred_statements: Collection[Statement]  # those that sampling can omit
    initial_values: Mapping[Statement, np.ndarray]


def build_document(
    model: Model,
    form: PrintedForm,
    *,
    variant: PrintedForm | None = None,
    paragraphs: Sequence[str],
    data_file: str | None,
    include_main: bool,
    is_optimized: bool,
    accepts_new_data: bool,
) -> Document:
    """Build the file for `form`. With a `variant`, a keyword of `build_model` selects it, and `main` samples it.

    `accepts_new_data` means that the model has no data and needs none, but may be given some later.
    """
    graph, deferred_statements = form.graph, form.deferred_statements
    printer = IdiomPrinter(graph, model.program, model.graph.arrays, form.initial_values)
    is_prior_only = all(
        statement in deferred_statements for statement in graph.statements if not isinstance(statement, Deterministic)
    )
    if accepts_new_data and is_prior_only and not has_data_dependent_structure(model.program):
        printer.observable_statements = find_observable_statements(graph)
    marginalized_names = find_marginalized_names((variant or form).graph)
    function = build_model_function(
        printer,
        model,
        () if is_prior_only else deferred_statements,
        checks_data=accepts_new_data,
        late_statements=find_late_statements(graph, marginalized_names),
    )
    sampled_printer = printer
    if variant:
        sampled_printer = IdiomPrinter(variant.graph, model.program, model.graph.arrays, variant.initial_values)
        share_declarations(printer, sampled_printer)
        variant_function = build_model_function(
            sampled_printer,
            model,
            variant.deferred_statements,
            checks_data=False,
            late_statements=find_late_statements(variant.graph, marginalized_names),
        )
        function = merge_variants(function, variant_function)
        printer.hardcoded_nodes += sampled_printer.hardcoded_state_counts
        printer.initval_labels += sampled_printer.initval_labels
        printer.body.name_allocator.used_names |= sampled_printer.body.name_allocator.used_names
    else:
        printer.hardcoded_nodes += printer.hardcoded_state_counts
    function = _finish_function(function, printer)
    data_keys = find_data_keys(iterate_code(function))
    used_data = {array: values for array, values in printer.input_data.items() if array in data_keys}
    tables = {key: table for key, table in printer.tables.items() if key in data_keys}
    derived_keys = [key for key, values in used_data.items() if not _is_user_data(key, values, model)] + list(tables)
    paragraphs = [
        *paragraphs,
        *(describe_optimized_form(printer, model, deferred_statements) if is_optimized else ()),
        *describe_caveats(printer, model, derived_keys, is_optimized),
    ]
    source_path = make_call("Path", make_name("__file__"))
    path = (
        source_path.call_method("with_name", data_file)
        if data_file
        else source_path.call_method("with_suffix", DATA_SUFFIX)
    )
    build_keywords = {KEYWORD: True} if variant else {}
    main_sections = (
        build_main_sections(sampled_printer, model, (variant or form).deferred_statements, build_keywords)
        if include_main
        else []
    )
    sections: list[list[Line]] = [[Template(LOAD_DATA_SOURCE, {"path": path})], function, *main_sections]
    source = render_module(sections, Docstring(paragraphs), [MAIN_GUARD] * bool(main_sections))
    return Document(source, used_data | tables)


def build_document_without_data(model: Model, graph: Graph, paragraphs: Sequence[str]) -> Document:
    """Build only `build_model`, for a model with placeholder data. The result's `data` holds any derived tables."""
    printer = IdiomPrinter(graph, model.program, model.graph.arrays, {})
    printer.observable_statements = find_observable_statements(graph)
    printer.placeholder_names = model.data
    function = build_model_function(printer, model, (), checks_data=True)
    data_keys = find_data_keys(iterate_code(function))
    required_keys = [key for key in model.data if key in data_keys]
    optional_notes = [
        f"These are observed if it has them too: {', '.join(sorted(printer.optional_observations))}."
    ] * bool(printer.optional_observations)
    paragraphs = [
        *paragraphs,
        " ".join([f"It was written without data. `data` must hold: {', '.join(required_keys)}.", *optional_notes]),
    ]
    source = render_module([function], Docstring(paragraphs))
    derived_data = {key: values for key, values in printer.input_data.items() if key not in model.data}
    return Document(source, derived_data | printer.tables)


def _finish_function(lines: Sequence[Line], printer: IdiomPrinter) -> list[Line]:
    """Apply the edits of `build_model` that concern both of its forms."""
    *comments, function = lines
    assert isinstance(function, Suite)
    assert isinstance(function.code, CallCode)
    if printer.initval_labels:
        function = replace(function, code=function.code.add_arguments(**{INITVALS_KEYWORD: True}))
    return [*comments, hoist_ragged_indices(function, printer.body.name_allocator)]


def _is_user_data(key: str, values: np.ndarray, model: Model) -> bool:
    return key in model.data and np.array_equal(model.data[key], values, equal_nan=True)
