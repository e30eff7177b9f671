"""A random effect as its location plus its scale times a standard variable."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.codegen.axis_layout import CodeValue
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, make_scalar
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.code import make_call
from bugs2pymc.transforms.reparameterization.noncentering import find_random_effects
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.idioms.standard_deviation import match_standard_deviation
from bugs2pymc.translation.statement_printer import StatementPrinter


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomEffect(Stochastic):
    """An unbounded statement with a location and a precision, marked for non-centering."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StandardNormals(Stochastic):
    """The noise of a recurrence. It is declared in the entire shape of `effect_name`, so its loop can index it."""

    effect_name: str


def find_plain_effects(graph: Graph) -> list[Stochastic]:
    """Exclude missing values of a response, whose precision the observed values determine."""
    observed_names = {statement.target.name for statement in graph.get_stochastic(Role.OBSERVED)}
    return [
        effect
        for effect in find_random_effects(graph)
        if effect.iterations.row_count > 1
        and not effect.distribution.is_bounded
        and not effect.distribution.family.is_log_scale
        and effect.target.name not in observed_names
    ]


def build_effect_definition(effect: Stochastic, standardized: Expr, graph: Graph) -> Deterministic:
    location, precision, *_ = effect.distribution.args
    if sd := match_standard_deviation(effect.distribution, graph):
        value = build_call("*", sd, standardized)
    else:
        value = build_call("/", standardized, build_call("sqrt", precision))
    if not (isinstance(location, Const) and location.source_expr is None and not location.value.any()):
        value = build_call("+", location, value)
    return Deterministic(
        iterations=effect.iterations, syntax_node=effect.syntax_node, target=effect.target, value=value
    )


class NoncenteringIdiom(Idiom):
    def find_matches(self, graph: Graph) -> Iterator[Match]:
        return (Match((s,)) for s in graph.statements if isinstance(s, RandomEffect | StandardNormals))

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        if match.statements[0] in printer.initial_values:  # an initial value for the effect needs a free variable
            printer.emit_statement(match.statements[0])
            return
        if isinstance(match.statements[0], StandardNormals):
            _emit_standard_normals(match.statements[0], printer)
            return
        printer.emit_comment(match.statements[0])
        effect, layout = printer.choose_layout(match.statements[0])
        assert isinstance(effect, Stochastic)
        standard_args = (make_scalar(0), make_scalar(1), *effect.distribution.args[2:])
        standard_distribution = replace(effect.distribution, args=standard_args)
        standardized = FlatAccess(effect.target.name, np.zeros(1, int))  # only a key of `value_cache`
        definition = build_effect_definition(effect, standardized, printer.graph)
        with printer.use_layout(layout):
            label = printer.names.label_allocator.allocate_name(f"{printer.names.pymc_names[effect.target.name]}_z")
            declaration = printer.emit_declaration(standard_distribution, layout.axes)
            variable = printer.body.add_assignment(
                printer.body.name_allocator.allocate_name(to_identifier(label)),
                declaration.add_arguments(label, **printer.build_shape_keywords(effect)),
                has_side_effect=True,
            )
            printer.value_cache[standardized] = CodeValue(variable, layout.axes)
            printer.emit_deterministic(definition, printer.emit_expression(definition.value))


def _emit_standard_normals(statement: StandardNormals, printer: StatementPrinter) -> None:
    name, dims = statement.target.name, printer.build_dims_keyword(printer.get_array_axes(statement.effect_name))
    declaration = make_call("pm.Normal", printer.names.pymc_names[name], **dims)
    printer.body.add_comment()
    printer.body.add_comment(f"The standardized {statement.effect_name}")
    variable = printer.body.add_assignment(printer.names.python_names[name], declaration, has_side_effect=True)
    printer.arrays[name] = CodeValue(variable)
