"""Paragraphs for the docstring of a translation, on properties that its code does not show."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from bugs2pymc.errors import Span, format_name_list
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement
from bugs2pymc.semantics.loops import iterate_relations
from bugs2pymc.semantics.model import Model
from bugs2pymc.syntax.walk import find_referenced_names
from bugs2pymc.translation.inputs import collect_read_names
from bugs2pymc.translation.ordering import find_predictive_statements
from bugs2pymc.translation.statement_printer import INITVALS_KEYWORD, StatementPrinter

MERGED_STATEMENTS_NOTE = "These statements have no line of their own in the density. Other terms stand for them:"
MARGINALIZATION_NOTE = (
    "In a sum over discrete unknowns, x_given holds the values that x takes in their states, y_logp the log densities "
    "of y, and joint the totals of those. Each distinct value is worked out once, and index tables put them in place."
)
INITVAL_NOTE_TEMPLATE = (
    "PyMC's own initial point has zero density, so there is an initval for {names}. pm.do and "
    f"pm.compute_log_likelihood refuse a model that has one, so pass them build_model(data, {INITVALS_KEYWORD}=False)."
)


def describe_optimized_form(
    printer: StatementPrinter, model: Model, deferred_statements: Collection[Statement]
) -> Iterator[str]:
    if merged_statements := _find_merged_statements(printer, model, deferred_statements):
        yield MERGED_STATEMENTS_NOTE
        yield from (f"- {statement_text}" for statement_text in merged_statements)
    if any(array.is_state_table for array in printer.graph.arrays.values()):
        yield MARGINALIZATION_NOTE


def describe_caveats(
    printer: StatementPrinter, model: Model, tables: Sequence[str], is_optimized: bool
) -> Iterator[str]:
    """Yield caveats once `printer` has emitted the model. `tables` are the data keys that the user did not supply."""
    if printer.optional_observations:
        names = ", ".join(sorted(printer.optional_observations))
        yield f"It was written without data. These are observed if `data` has them: {names}."
    if printer.initval_labels:
        yield INITVAL_NOTE_TEMPLATE.format(names=format_name_list([*dict.fromkeys(printer.initval_labels)]))
    if is_optimized:
        yield "This form was worked out for these data. For other data, translate again."
    elif model.data and (data_dependence := _describe_data_dependence(printer, model, tables)):
        yield f"These data decided {data_dependence}. For other data, translate again."


def _find_merged_statements(
    printer: StatementPrinter, model: Model, deferred_statements: Collection[Statement]
) -> list[str]:
    """Return the source text of each statement whose density a transform has merged with others."""
    density_statements = [statement for statement in printer.graph.statements if statement not in deferred_statements]
    spans = {statement.syntax_node.span for statement in density_statements if statement.syntax_node}
    source_relations = (statement.syntax_node for statement in model.graph.get_stochastic(Role.OBSERVED, Role.LATENT))
    merged_relations = {
        relation.span: relation for relation in source_relations if relation and relation.span not in spans
    }
    return [
        printer.comments.format_statement(merged_relations[span])
        for span in sorted(merged_relations, key=lambda span: span.start)
    ]


def _describe_data_dependence(printer: StatementPrinter, model: Model, tables: Sequence[str]) -> str:
    """Describe the parts of the source that are specialized to the current data."""
    has_censoring = any(
        statement.distribution.family.is_censoring
        or (statement.distribution.is_bounded and not statement.distribution.is_normalized)
        for statement in model.graph.get_stochastic(*Role)
    )
    degenerate_loops, gap_names = _find_degenerate_loops(model), _find_uninformed_gaps(printer.graph)
    clauses = [
        f"the tables {format_name_list(tables)} in the data file" * bool(tables),
        f"the numbers written out for {format_name_list(printer.hardcoded_nodes)}" * bool(printer.hardcoded_nodes),
        f"the size of {format_name_list(printer.sizes.hardcoded_arrays)}" * bool(printer.sizes.hardcoded_arrays),
        f"that the loop over {format_name_list(degenerate_loops)} has at most one iteration" * bool(degenerate_loops),
        f"that no observed node depends on a missing value of {format_name_list(gap_names)}" * bool(gap_names),
        "on which side values are censored" * has_censoring,
    ]
    return "; ".join(filter(None, clauses))


def _find_uninformed_gaps(graph: Graph) -> list[str]:
    """Return the arrays that the density reads, and whose missing values are all drawn after sampling."""
    observed_relations = [statement.syntax_node for statement in graph.get_stochastic(Role.OBSERVED)]
    gaps = {s.target.name: s for s in graph.get_stochastic(Role.GENERATED) if s.syntax_node in observed_relations}
    definitions = [statement for statement in graph.statements if isinstance(statement, Deterministic)]
    read_names = collect_read_names(get_density_statements(graph), definitions)
    predictions = find_predictive_statements(graph)
    latent_names = {statement.target.name for statement in graph.get_stochastic(Role.LATENT)}
    return [name for name, statement in gaps.items() if name in read_names - latent_names and statement in predictions]


def _find_degenerate_loops(model: Model) -> list[str]:
    """Return the counters of data-dependent loops with at most one iteration, which have no axis in the source."""
    counter_bounds: defaultdict[tuple[Span, str], set[int]] = defaultdict(set)
    for statement in (*model.graph.constants, *model.graph.statements):
        for counter, column in statement.iterations.counters.items():
            if statement.syntax_node:
                counter_bounds[statement.syntax_node.span, counter] |= {column.min(), column.max()}
    return [
        loop.counter
        for relation, nest in iterate_relations(model.program.model)
        for loop in nest
        if find_referenced_names(loop.iterable) and len(counter_bounds[relation.span, loop.counter]) < 2
    ]
