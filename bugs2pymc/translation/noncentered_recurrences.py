"""Non-center a short normal recurrence, such as the arms of a trial: it becomes a loop over standard normals."""

from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.codegen.recurrence import Recurrence
from bugs2pymc.ir.editing import build_distribution_call, format_target_names
from bugs2pymc.ir.expressions import Ref, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.continuous import DNORM
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.translation.idioms.noncentering import StandardNormals, build_effect_definition, find_plain_effects
from bugs2pymc.translation.stochastic_recurrences import match_stochastic_recurrence
from bugs2pymc.translation.unrolling import find_step_counter

# Heuristic: the loop is unrolled, and each step adds a few seconds to Numba's compilation of the gradient.
MAX_NONCENTERED_STEPS = 8


def noncenter_recurrences(graph: Graph) -> Rewrite | None:
    """A recurrence with fixed lags stays centered, to keep its PyMC form."""
    effects = [effect for effect in find_plain_effects(graph) if effect.distribution.family is DNORM]
    new_graph, forward_statements, noncentered_effects = graph, [], []
    for component in schedule_statements(graph):
        stochastics = [statement for statement in effects if statement in component.statements]
        if (
            component.levels is not None
            and stochastics
            and all(isinstance(statement, Deterministic) for statement in {*component.statements} - {*stochastics})
            and not match_stochastic_recurrence(component, graph)
            and (result := _noncenter_component(stochastics, new_graph))
        ):
            new_graph = result[0]
            forward_statements += result[1]
            noncentered_effects += stochastics
    if not noncentered_effects:
        return None
    forward_map = StatementProgram(replace(graph, arrays=new_graph.arrays), tuple(forward_statements))
    return Rewrite(new_graph, (f"{format_target_names(noncentered_effects)}: non-centered",), forward_map=forward_map)


def _noncenter_component(effects: list[Stochastic], graph: Graph) -> tuple[Graph, list[Deterministic]] | None:
    """Return the new graph and the statements that compute its standard normals, or None if it is not a short loop."""
    forward_statements: list[Deterministic] = []
    definition: Statement | None = None
    for effect in effects:
        if not isinstance(target := effect.target, Ref):
            return None
        standardized = replace(target, name=graph.make_unique_name(f"{target.name}_z"))
        definition = replace(build_effect_definition(effect, standardized, graph), note="non-centered")
        normals = StandardNormals(
            iterations=effect.iterations,
            syntax_node=effect.syntax_node,
            target=standardized,
            distribution=build_distribution_call("dnorm", make_scalar(0), make_scalar(1)),
            role=effect.role,
            effect_name=target.name,
        )
        array = Array(standardized.name, np.full(target.extents, np.nan))
        graph = graph.replace_statements({effect: [normals, definition]}, array)
        mean, precision = effect.distribution.args
        residual = build_call("*", build_call("-", target, mean), build_call("sqrt", precision))
        forward_statements.append(replace(definition, target=standardized, value=residual))
    component = next(component for component in schedule_statements(graph) if definition in component.statements)
    counter = find_step_counter(Recurrence(component, graph), MAX_NONCENTERED_STEPS)
    return (graph, forward_statements) if counter else None
