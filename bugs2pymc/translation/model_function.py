"""Build the `build_model` function of a translation."""

from collections.abc import Collection, Sequence

from bugs2pymc.analysis.scheduling import StrongComponent
from bugs2pymc.codegen.source_tree import (
    CodeLine,
    Comment,
    Docstring,
    Line,
    Return,
    Suite,
    Template,
    eliminate_dead_lines,
)
from bugs2pymc.ir.graph import Role, Statement
from bugs2pymc.library.code import make_call, make_literal, make_name, make_not, parse_code
from bugs2pymc.semantics.loops import iterate_relations
from bugs2pymc.semantics.model import Model
from bugs2pymc.syntax import tree
from bugs2pymc.translation.idiom_printer import find_idiom_matches
from bugs2pymc.translation.ordering import PendingConstants, sort_components
from bugs2pymc.translation.statement_printer import StatementPrinter
from bugs2pymc.translation.unrolling import emit_component

PREDICT_DOCSTRING = Docstring(["With `predict=False`, omit the nodes that have no observed descendant."])
DATA_CONVERSION = "{name: np.asarray(value, dtype=float) for name, value in data.items()}"
DATA_CHECK_SOURCE = """
    if given := sorted(data.keys() & {names}):
        raise ValueError(f"translate again with the data, which give values for {{given}}")
"""


def build_model_function(
    printer: StatementPrinter,
    model: Model,
    deferred_statements: Collection[Statement],
    *,
    checks_data: bool,
    late_statements: Collection[Statement] = (),
) -> list[Line]:
    """Emit the graph of `printer`. With `checks_data`, the function rejects data that it would ignore.

    See `sort_components` for `late_statements`.
    """
    _emit_statements(printer, deferred_statements, late_statements)
    declarations = printer.emit_data_declarations()
    body = [
        *declarations,
        *[Comment()] * bool(declarations),
        *printer.body.lines,
        *map(Comment, printer.comments.footer_lines),
    ]
    coords = printer.dims.coords
    lines: list[Line] = [
        *[PREDICT_DOCSTRING] * bool(deferred_statements),
        CodeLine(("data",), parse_code(DATA_CONVERSION)),
        *(CodeLine((variable,), code) for variable, code in printer.sizes.assignments.items()),
        CodeLine(("coords",), make_literal(coords)),
        *(_build_data_check(printer, model) if checks_data else ()),
        Suite("with", make_call("pm.Model", **({"coords": make_name("coords")} if coords else {})), body, "model"),
        Return(make_name("model")),
    ]
    signature = make_call("build_model", make_name("data"), **({"predict": True} if deferred_statements else {}))
    return [*map(Comment, printer.comments.header_lines), *eliminate_dead_lines([Suite("def", signature, lines)])]


def _build_data_check(printer: StatementPrinter, model: Model) -> Sequence[Line]:
    # Use the syntax tree, since an unobserved `dround` or `dsum` is deterministic in the graph.
    all_relations = (relation for relation, _ in iterate_relations(model.program.model))
    stochastic_names = {relation.target.name for relation in all_relations if isinstance(relation, tree.Stochastic)}
    stochastic_names -= {statement.target.name for statement in model.graph.get_stochastic(Role.OBSERVED)}
    latent_names = sorted(stochastic_names - printer.optional_observations - set(printer.input_data))
    return [Template(DATA_CHECK_SOURCE, {"names": make_literal([*latent_names])})] if latent_names else []


def _emit_statements(
    printer: StatementPrinter, deferred_statements: Collection[Statement], late_statements: Collection[Statement]
) -> None:
    function_body, constants = printer.body, PendingConstants(printer.constants)
    matches = find_idiom_matches(printer.graph)

    def emit_components(components: list[StrongComponent]) -> None:
        for component in components:
            for statement in constants.pop_dependencies(component.statements):
                printer.emit_statement(statement)
            if component.statements[0] in matches:
                idiom, match = matches[component.statements[0]]
                idiom.emit_statements(match, printer)
            else:
                emit_component(printer, component)

    components = list(
        sort_components(
            printer.graph, deferred_statements, [match.statements for _, match in matches.values()], late_statements
        )
    )
    emit_components([component for component in components if component.statements[0] not in deferred_statements])
    if deferred_statements:
        function_body.add_comment()
        function_body.lines.append(Suite("if", make_not(make_name("predict")), [Return(make_name("model"))]))
        function_body.add_comment()
        printer.previous_statement = None
        emit_components([component for component in components if component.statements[0] in deferred_statements])
    for statement in constants.pop_remaining():
        printer.emit_statement(statement)
