"""The front-end driver: from model, data and inits files to a checked graph, with dialect detection."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from textwrap import shorten
from typing import Any

import numpy as np

from bugs2pymc import syntax
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.analysis.value_properties import IntegerPredicate
from bugs2pymc.data import DialectInputs, read_inputs
from bugs2pymc.errors import BugsError, Diagnostic, Source, make_error
from bugs2pymc.ir.expressions import Call
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.semantics import checks, roles
from bugs2pymc.semantics.builder import GraphBuilder, merge_diagnostics
from bugs2pymc.semantics.categories import Labels, infer_axis_labels
from bugs2pymc.semantics.inits import check_inits
from bugs2pymc.semantics.signatures import add_parameter_help
from bugs2pymc.semantics.symbol_table import SymbolTable
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.nimble import is_nimble_source
from bugs2pymc.syntax.walk import find_referenced_names

# A data block may draw random values. A fixed seed reproduces them when a saved fit is loaded.
DATA_BLOCK_SEED = 0
# Heuristic: one option resolves all ambiguities, so a few examples suffice.
MAX_REPORTED_AMBIGUITIES = 3
MAX_QUOTED_CHARACTERS = 50  # heuristic: enough to recognize a statement or an array


@dataclass(frozen=True, eq=False)
class Model:
    program: tree.Program
    data: Mapping[str, np.ndarray]
    dialect: tree.Dialect
    graph: Graph
    inits: tuple[Mapping[str, np.ndarray], ...] = ()  # one per chain, in their arrays' shapes, NaN where absent
    notes: tuple[str, ...] = ()  # warnings about input that may be unintended
    monitors: tuple[str, ...] = ()  # the default nodes to monitor, from `#monitor#` comments
    seed: int | None = None  # the default seed, from `.RNG.seed` in the initial values
    categories: Mapping[str, Labels] = field(default_factory=dict)  # of the data that were categoricals

    @cached_property
    def axis_labels(self) -> dict[str, dict[int, Labels]]:
        """The category labels of the axes that categorical data index, by array name and 0-based axis."""
        return infer_axis_labels(self.program, self.categories)


def load_model(model: Any, data: Any = None, inits: Any = None, dialect: tree.Dialect | None = None) -> Model:
    """Read and analyze a model. If the dialect is unknown, a model that is valid in both but differs is an error."""
    try:
        inputs = read_inputs(model, data, inits, dialect)
    except BugsError as exception:
        raise BugsError(*map(add_parameter_help, exception.diagnostics)) from None
    valid_models: list[Model] = []
    errors: list[BugsError] = []
    ambiguities = list(inputs.ambiguities)
    candidates: tuple[tree.Dialect, ...] = (inputs.dialect,) if inputs.dialect else ("jags", "winbugs")
    for candidate in candidates:
        try:
            valid_models.append(analyze_program(inputs.resolve_dialect(candidate), candidate, ambiguities))
        except BugsError as exception:
            errors.append(exception)
        if all(ambiguity.is_minor for ambiguity in ambiguities):
            break
    if not valid_models:
        raise errors[0]
    ambiguities = list(dict.fromkeys(ambiguities))
    if len(valid_models) > 1:
        major_ambiguities = [ambiguity for ambiguity in ambiguities if not ambiguity.is_minor]
        raise BugsError(*map(_make_ambiguity_diagnostic, major_ambiguities[:MAX_REPORTED_AMBIGUITIES]))
    (analyzed_model,) = valid_models
    dialect_notes = () if dialect else _describe_inferred_dialect(analyzed_model.dialect, ambiguities)
    return replace(analyzed_model, notes=(*analyzed_model.notes, *dialect_notes))


def _describe_inferred_dialect(dialect: tree.Dialect, ambiguities: list[tree.Ambiguity]) -> Iterator[str]:
    """Yield a note on the first instance of each construct whose meaning the inferred `dialect` decided."""
    first_instances = {(ambiguity.jags, ambiguity.winbugs): ambiguity for ambiguity in reversed(ambiguities)}
    for ambiguity in list(reversed(first_instances.values()))[:MAX_REPORTED_AMBIGUITIES]:
        span = ambiguity.span
        yield (
            f"the dialect was inferred as {dialect}, which decides `{shorten(span.text, MAX_QUOTED_CHARACTERS)}` "
            f"({span.source.name}, line {span.line}). JAGS: {ambiguity.jags}. WinBUGS: {ambiguity.winbugs}. "
            "Choose with --dialect jags|winbugs (dialect= in Python)"
        )


def _make_ambiguity_diagnostic(ambiguity: tree.Ambiguity) -> Diagnostic:
    return Diagnostic(
        "ambiguous-dialect",
        "JAGS and WinBUGS read this differently, and nothing in the files says which is meant",
        ambiguity.span,
        note=f"JAGS reads {ambiguity.jags}; WinBUGS reads {ambiguity.winbugs}",
        help="choose with --dialect jags|winbugs (dialect= in Python)",
    )


def analyze_program(
    inputs: DialectInputs, dialect: tree.Dialect, ambiguities: list[tree.Ambiguity] | None = None
) -> Model:
    """Return the checked model. Dialect-dependent constructs are appended to `ambiguities`, even on failure."""
    program = inputs.program
    used_names = find_referenced_names(program)
    arrays = {
        name: Array(name, np.array(value, order="C")) for name, value in inputs.data.items() if name in used_names
    }
    constants: tuple[Deterministic, ...] = ()
    if program.data:
        data_graph = _build_checked_graph(program.data, program, SymbolTable(arrays, dialect, set(arrays)), ambiguities)
        arrays, constants = _run_data_block(data_graph), data_graph.constants
    graph = _build_checked_graph(program.model, program, SymbolTable(dict(arrays), dialect, set(arrays)), ambiguities)
    graph = replace(graph, constants=(*constants, *graph.constants))
    unused_names = [name for name in inputs.data if name not in used_names]
    _check_misspelled_data(unused_names, inputs, graph)
    _check_required_data(inputs, graph, set(arrays))
    notes = [*inputs.notes, *[f"the model does not use these data: {', '.join(unused_names)}"] * bool(unused_names)]
    # NIMBLE ignores such values, and documents often keep those of an earlier version of their model.
    is_lenient = inputs.has_embedded_inits or is_nimble_source(program.source)
    inits = tuple(
        check_inits(*chain_inits, graph, notes, is_lenient)
        for chain_inits in zip(inputs.inits, inputs.init_spans, strict=True)
    )
    return Model(
        program,
        inputs.data,
        dialect,
        graph,
        inits,
        tuple(dict.fromkeys(notes)),
        inputs.monitors,
        inputs.seed,
        inputs.categories,
    )


def _check_required_data(inputs: DialectInputs, graph: Graph, data_names: set[str]) -> None:
    """Reject a node that `#data#` lists and no source gives: its prior would be reported as the posterior."""
    for span in inputs.required_data:
        if span.text in graph.arrays and span.text not in data_names:
            message = f"#data# lists {span.text}, but the data do not give it"
            raise make_error("undefined-name", message, span, help="give it with --data or --set")


def _check_misspelled_data(unused_names: list[str], inputs: DialectInputs, graph: Graph) -> None:
    """Reject data such as `Y` for a node `y`: the node would be unobserved, and its prior reported as the posterior."""

    def normalize_name(name: str) -> str:
        return name.lower().replace("_", ".")

    unobserved_names = {statement.target.name for statement in graph.get_stochastic(Role.GENERATED)} - set(inputs.data)
    nodes_by_key = {(normalize_name(name), graph.arrays[name].size): name for name in unobserved_names}
    for name in unused_names:
        if node := nodes_by_key.get((normalize_name(name), inputs.data[name].size)):
            raise make_error(
                "misspelt-data",
                f"the model does not use the data {name}, and has no data for {node}",
                inputs.data_spans.get(name),
                note="names must match exactly, capitals too",
                help=f"rename {name} to {node}, or take it out of the data if {node} is to be predicted",
            )


def _build_checked_graph(
    statements: tuple[tree.Statement, ...],
    program: tree.Program,
    symbols: SymbolTable,
    ambiguities: list[tree.Ambiguity] | None,
) -> Graph:
    try:
        graph = GraphBuilder(statements, program.declarations, symbols).build_graph()
        if diagnostics := list(checks.check_definitions(graph)):
            raise merge_diagnostics(diagnostics)
        graph = roles.mark_generated(roles.resolve_order_constraints(roles.mark_observed(graph, symbols), symbols))
        if diagnostics := list(checks.check_graph(graph, symbols)):
            raise merge_diagnostics(diagnostics)
        for span, call in symbols.value_dependent_calls.items():
            if _is_dialect_independent(call, graph):
                symbols.ambiguities.pop(span, None)
        return graph
    finally:
        if ambiguities is not None:
            ambiguities += symbols.ambiguities.values()


def _is_dialect_independent(call: Call, graph: Graph) -> bool:
    """Return whether a call of `trunc` or `equals` with random arguments has the same value in both dialects."""
    if all(map(IntegerPredicate(graph), call.args)):
        return True
    if call.function.name == "trunc":
        return compute_value_range(call.args[0], graph)[0] >= 0
    # A continuous value is either exactly equal, or almost never within the larger tolerance.
    ancestor_rows = find_ancestors(graph, call.args, is_deterministic).row_masks
    return any(
        ancestor_rows[statement].any() and not statement.distribution.family.is_discrete
        for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED)
    )


def _run_data_block(graph: Graph) -> dict[str, Array]:
    for statement in graph.get_stochastic(Role.LATENT):
        span = statement.syntax_node.span if statement.syntax_node else None
        raise make_error("unsupported", f"{statement.target.name} cannot be drawn forward, as a data block needs", span)
    values = ValueStore(graph)
    compute_variables(graph, values, rng=np.random.default_rng(DATA_BLOCK_SEED))
    return {name: Array(name, values.get_readonly(name).reshape(array.shape)) for name, array in graph.arrays.items()}


def add_derived_node(model: Model, text: str, name: str = "derived") -> tuple[Graph, str]:
    """Return the graph extended by a deterministic node for the BUGS expression `text`, and that node's name."""
    graph = model.graph
    value = syntax.parse_expression(Source("<expression>", text))
    name = graph.make_unique_name(name)
    assignment = tree.Assignment(tree.Ref(name, (), value.span), None, value, value.span)
    symbols = SymbolTable(dict(graph.arrays), model.dialect, set(model.data))
    derived_graph = GraphBuilder((assignment,), (), symbols).build_graph()
    graph = replace(graph, arrays=derived_graph.arrays, statements=(*graph.statements, *derived_graph.statements))
    if not graph.is_opaque and (diagnostics := list(checks.check_graph(graph, symbols))):
        raise merge_diagnostics(diagnostics)
    return graph, name
