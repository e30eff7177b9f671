"""A flat variable between two bounds as a uniform one, with a potential that cancels the uniform density."""

from collections.abc import Iterator

import numpy as np

from bugs2pymc.ir.expressions import Const
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.library.code import make_call
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.statement_printer import StatementPrinter


class BoundedFlatIdiom(Idiom):
    def find_matches(self, graph: Graph) -> Iterator[Match]:
        for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED):
            distribution = statement.distribution
            if (
                distribution.family.is_flat
                and len(distribution.operands) == 2
                and all(
                    np.isfinite(bound.value).all() and not (distribution.family.is_discrete and (bound.value % 1).any())
                    if isinstance(bound, Const)
                    else not distribution.family.is_discrete
                    for bound in distribution.operands
                )
            ):
                yield Match((statement,))

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        printer.emit_comment(match.statements[0])
        statement, layout = printer.choose_layout(match.statements[0])
        assert isinstance(statement, Stochastic)
        with printer.use_layout(layout):
            _, lower_code, upper_code = printer.emit_arguments_and_bounds(statement.distribution, layout.axes)
            assert lower_code is not None
            assert upper_code is not None
            if not statement.distribution.family.is_discrete:
                declaration = make_call("pm.Uniform", lower=lower_code, upper=upper_code)
            elif (lower_code.value, upper_code.value) == (0, 1):
                declaration = make_call("pm.Bernoulli", p=0.5)  # for which PyMC has a Gibbs step
            else:
                declaration = make_call("pm.DiscreteUniform", lower=lower_code, upper=upper_code)
            label, variable = printer.declare_variable(statement, declaration)
            uniform = declaration.callee.call_method("dist", **declaration.keywords)
            printer.add_potential(
                f"{label}_flat", -make_call("pm.logp", uniform, variable), "cancels the uniform density"
            )
