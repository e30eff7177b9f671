"""Undo the splitting of a statement by role or by constant folding, since the split depends on the data."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LoopCounter,
    Ref,
    map_children,
)
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr, fold_node
from bugs2pymc.translation.inputs import collect_array_names, walk_unfolded
from bugs2pymc.translation.ordering import find_predictive_statements


def merge_iterations(statements: Sequence[Statement]) -> IterationSpace:
    """Return the rows of `statements`, which come from one source statement, in loop order."""
    spaces = [statement.iterations for statement in statements]
    counters = {name: np.concatenate([space.counters[name] for space in spaces]) for name in spaces[0].counters}
    merged_space = IterationSpace(sum(space.row_count for space in spaces), counters, spaces[0].loops)
    return merged_space.select_rows(np.lexsort(list(counters.values())[::-1])) if counters else merged_space


def is_symbolic(iteration_space: IterationSpace, *exprs: Expr) -> bool:
    """Return whether `exprs` contain no per-row table, so that their formulas are valid for any other row."""
    for node in walk_unfolded(*exprs):
        match node:
            case FlatAccess():
                return False
            case Const(value, None) if len(value) > 1:
                return False
            case Const(value, LoopCounter(name)):
                if name not in iteration_space.counters or (iteration_space.counters[name] != value).any():
                    return False
    return True


def expand_rows(expr: Expr, iteration_space: IterationSpace, graph: Graph) -> Expr:
    """Return the formula `expr`, which must be symbolic, for the rows of `iteration_space`."""
    if isinstance(expr, Const):
        if isinstance(formula := expr.source_expr, LoopCounter):
            return replace(expr, value=iteration_space.counters[formula.name].astype(float))
        return expr if formula is None else expand_rows(formula, iteration_space, graph)
    return fold_node(map_children(expr, lambda child: expand_rows(child, iteration_space, graph)), graph)


def expand_statement[S: (Deterministic, Stochastic)](
    statement: S, others: Sequence[Statement], graph: Graph
) -> S | None:
    """Return `statement` extended to the rows of `others`, or None if it has no formula for them."""
    if not all(
        other.iterations.counters.keys() == statement.iterations.counters.keys()
        and (isinstance(other, Potential) or other.target.shape == statement.target.shape)
        for other in others
    ) or not is_symbolic(statement.iterations, statement.target, *statement.inputs):
        return None
    iteration_space = merge_iterations([statement, *others])
    expand = partial(expand_rows, iteration_space=iteration_space, graph=graph)
    try:
        target = map_children(statement.target, expand)
        assert isinstance(target, Ref)
        return replace(statement.map_inputs(expand), iterations=iteration_space, target=target)
    except IndexError:
        return None


def merge_folded_rows(graph: Graph) -> Graph:
    """Merge the constant rows of each deterministic statement into its other rows, unless a constant reads them."""
    parts: defaultdict[int, list[Deterministic]] = defaultdict(list)
    for statement in (*graph.statements, *graph.constants):
        if isinstance(statement, Deterministic) and statement.syntax_node:
            parts[id(statement.syntax_node)].append(statement)
    constants = set(graph.constants)
    merges: dict[Deterministic, tuple[Deterministic, list[Deterministic]]] = {}
    for statement, *others in parts.values():
        if others and statement not in constants and constants.issuperset(others):
            merged = expand_statement(statement, others, graph)
            if merged and _reproduces_constants(merged, graph):
                merges[statement] = merged, others
    while True:
        folded_parts = {part for _, others in merges.values() for part in others}
        constant_names = _find_constant_operands(graph, constants - folded_parts)
        if not (blocked := [statement for statement in merges if statement.target.name in constant_names]):
            break
        for statement in blocked:
            del merges[statement]
    if not merges:
        return graph
    known_values = {part.target.name: graph.arrays[part.target.name].known_values.copy() for part in folded_parts}
    for part in folded_parts:
        known_values[part.target.name].reshape(-1)[part.target.flat_indices] = np.nan

    def unfold_reads(expr: Expr) -> Expr:
        if isinstance(expr, Const) and collect_array_names(expr) & known_values.keys():
            assert expr.source_expr is not None
            assert not isinstance(expr.source_expr, LoopCounter)
            expr = expr.source_expr
        return map_children(expr, unfold_reads)

    merged_graph = Graph(
        {**graph.arrays, **{name: Array(name, values) for name, values in known_values.items()}},
        tuple(
            (merges[statement][0] if statement in merges else statement).map_inputs(unfold_reads)
            for statement in graph.statements
        ),
        tuple(statement for statement in graph.constants if statement not in folded_parts),
    )
    try:
        schedule_statements(merged_graph)
    except BugsError:  # a folded factor of 0 can hide a cycle
        return graph
    return merged_graph


def _reproduces_constants(statement: Deterministic, graph: Graph) -> bool:
    values = ValueStore(graph)
    expected, actual = np.broadcast_arrays(
        evaluate_expr(statement.target, values), evaluate_expr(statement.value, values)
    )
    return bool((np.isnan(expected) | np.isclose(expected, actual, atol=0)).all())


def _find_constant_operands(graph: Graph, constants: Iterable[Deterministic]) -> set[str]:
    """Return the arrays that must stay constant: those that `constants`, an index or an observed target read."""
    exprs = [statement.value for statement in constants]
    for statement in (*graph.statements, *graph.constants):
        targets = () if isinstance(statement, Potential) else (statement.target,)
        nodes = walk_unfolded(*statement.inputs, *targets)
        exprs += [
            index for node in nodes if isinstance(node, Ref) for index in node.indices if isinstance(index, Const)
        ]
    return collect_array_names(*exprs, *(statement.target for statement in graph.get_stochastic(Role.OBSERVED)))


def merge_generated_rows(graph: Graph) -> Graph:
    """Merge the generated rows of a statement into its latent rows, if the density reads them or they are recurrent."""
    recurrent_statements = {
        statement
        for component in schedule_statements(graph)
        if component.levels is not None
        for statement in component.statements
    }
    predictive_statements = find_predictive_statements(graph) - recurrent_statements
    latent_statements = {id(statement.syntax_node): statement for statement in graph.get_stochastic(Role.LATENT)}
    changes: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.GENERATED):
        latent_statement = latent_statements.get(id(statement.syntax_node)) if statement.syntax_node else None
        if (
            latent_statement is not None
            and latent_statement not in changes
            and (statement not in predictive_statements or latent_statement in recurrent_statements)
            and _has_same_bounds(latent_statement.distribution, statement.distribution)
            and (merged := expand_statement(latent_statement, [statement], graph))
        ):
            changes |= {latent_statement: [merged], statement: []}
    return graph.replace_statements(changes) if changes else graph


def merge_all_rows(graph: Graph, name: str) -> Graph:
    """Merge the observed and generated rows of each statement of the array `name` into its latent rows.

    The observed values stay known.
    """
    changes: dict[Statement, list[Statement]] = {}
    for latent in graph.get_stochastic(Role.LATENT):
        others = [
            other
            for other in graph.get_stochastic(Role.OBSERVED, Role.GENERATED)
            if latent.target.name == name
            and latent.syntax_node is other.syntax_node is not None
            and other not in changes
            and _has_same_bounds(latent.distribution, other.distribution)
        ]
        if others and (merged := expand_statement(latent, others, graph)):
            changes |= {latent: [merged], **{other: [] for other in others}}
    return graph.replace_statements(changes) if changes else graph


def _has_same_bounds(first: DistributionCall, second: DistributionCall) -> bool:
    return (
        first.family is second.family
        and first.is_normalized == second.is_normalized
        and (first.lower is None, first.upper is None) == (second.lower is None, second.upper is None)
    )
