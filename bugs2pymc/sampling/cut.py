"""`cut(x)`: the value of x, with no feedback to x. No joint density expresses this, so the model is sampled in stages.

Each cut value becomes a separate latent node with a flat prior, its copy, which splits the density into independent
factors. Transforms treat the copy as any other latent node, so they stay exact. No step method updates it: the compound
chain assigns it the argument's value, then samples the later stage until that is independent of the previous value.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from bugs2pymc.analysis.dependencies import DependencyGraph
from bugs2pymc.errors import BugsError, format_name_list, make_error
from bugs2pymc.ir.editing import build_distribution_call, count_rows
from bugs2pymc.ir.expressions import (
    Call,
    Expr,
    FlatAccess,
    LogDensity,
    collect_accesses,
    map_children,
    walk_expressions,
)
from bugs2pymc.ir.graph import (
    UNDEFINED_INDEX,
    Array,
    Deterministic,
    Graph,
    IterationSpace,
    Potential,
    Role,
    Statement,
    Stochastic,
)
from bugs2pymc.sampling.compound.stages import find_copy_statements, find_stages, get_source_name
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.transforms.simplification.dead_code import build_live_graph, eliminate_dead_code


def _is_cut(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.function.name == "cut"


def _find_cut_statements(graph: Graph) -> list[Statement]:
    return [statement for statement in graph.statements if any(map(_is_cut, walk_expressions(*statement.inputs)))]


def has_cut(graph: Graph) -> bool:
    """Return whether any evidence depends on a cut. Otherwise `cut` is the identity and a joint density exists."""
    return bool(_find_cut_statements(graph) and _find_cut_statements(build_live_graph(graph)))


def transform_in_stages(graph: Graph, transform: Callable[[Graph], list[Rewrite]]) -> list[Rewrite]:
    """Return `transform(graph)`, after splitting `graph` at its cuts if it has any."""
    if not has_cut(graph):
        return transform(graph)
    pruning_rewrite = eliminate_dead_code(graph) or Rewrite(graph)
    split_rewrite = _split_at_cuts(pruning_rewrite.graph)
    find_stages(DependencyGraph(split_rewrite.graph))
    # A transform that removes or bounds a copy, or couples two stages, is exact but makes the copy unassignable.
    for candidate_transform in (transform, pipeline.legalize):
        rewrites = candidate_transform(split_rewrite.graph)
        if _preserves_stages(split_rewrite.graph, rewrites[-1].graph):
            return [pruning_rewrite, split_rewrite, *rewrites]
    source_statement = _find_cut_statements(pruning_rewrite.graph)[0].syntax_node
    raise make_error(
        "unsupported-cut",
        "the value of this cut() is fixed or bounded by a constraint after it",
        source_statement.span if source_statement else None,
        note="nothing after a cut can rule out a value of its argument",
    )


def _split_at_cuts(graph: Graph) -> Rewrite:
    arrays: list[Array] = []
    copies: list[Deterministic] = []
    replacements: dict[Statement, list[Statement]] = {}
    argument_names: list[str] = []

    def replace_cuts(expr: Expr, statement: Statement) -> Expr:
        expr = map_children(expr, lambda child: replace_cuts(child, statement))
        if not (isinstance(expr, Call) and _is_cut(expr)):
            return expr
        (argument,) = expr.args
        argument_names.extend(access.name for access in collect_accesses(argument) if access.name in graph.arrays)
        iteration_space = statement.iterations if count_rows(argument) > 1 else IterationSpace()
        flat_indices = np.arange(iteration_space.row_count * prod(argument.shape))
        name, shaped_indices = (
            f"_cut{len(copies) + 1}",  # no BUGS name starts with an underscore
            flat_indices.reshape(iteration_space.row_count, *argument.shape),
        )
        copy, source, flat_distribution = (
            FlatAccess(name, flat_indices),
            FlatAccess(f"{name}_source", flat_indices),
            build_distribution_call("dflat"),
        )
        copy_space = IterationSpace(len(flat_indices))
        unknown_values = np.full(len(flat_indices), np.nan)
        arrays.extend([Array(name, unknown_values, cut_source=source.name), Array(source.name, unknown_values.copy())])
        copies.append(
            Deterministic(target=copy, value=source, iterations=copy_space, syntax_node=statement.syntax_node)
        )
        replacements.setdefault(statement, []).extend(
            [
                Deterministic(
                    target=replace(source, flat_indices=shaped_indices),
                    value=argument,
                    iterations=iteration_space,
                    syntax_node=statement.syntax_node,
                ),
                Stochastic(
                    target=copy,
                    distribution=flat_distribution,
                    role=Role.LATENT,
                    note="set to the argument of cut()",
                    iterations=copy_space,
                    syntax_node=statement.syntax_node,
                ),
                # This potential is zero. It marks the source as evidence, so that no transform eliminates it.
                Potential(
                    name=f"{name}_kept",
                    value=LogDensity(flat_distribution, source),
                    iterations=copy_space,
                    syntax_node=statement.syntax_node,
                ),
            ]
        )
        return replace(copy, flat_indices=shaped_indices)

    for statement in _find_cut_statements(graph):
        rewritten_statement = statement.map_inputs(lambda expr, statement=statement: replace_cuts(expr, statement))  # type: ignore[misc]
        replacements[statement].append(rewritten_statement)
    split_graph = graph.replace_statements(replacements, *arrays)
    # In this graph the copies are deterministic again, so that initial values propagate to them.
    copies_by_name = {copy.target.name: copy for copy in copies}
    joined_graph = split_graph.replace_statements(
        {statement: [copies_by_name[statement.target.name]] for statement in find_copy_statements(split_graph)}
    )
    description = f"sampled in stages: nothing after cut() informs {format_name_list(argument_names)}"
    return Rewrite(
        split_graph,
        (description,),
        forward_map=StatementProgram(joined_graph, (), tuple(copy.target for copy in copies)),
    )


def _preserves_stages(split_graph: Graph, transformed_graph: Graph) -> bool:
    copies = find_copy_statements(transformed_graph)
    if any(statement.distribution.is_bounded or not statement.distribution.family.is_flat for statement in copies):
        return False
    if sum(statement.iterations.row_count for statement in copies) != sum(
        statement.iterations.row_count for statement in find_copy_statements(split_graph)
    ):
        return False
    for statement in copies:
        definition_map = transformed_graph.definitions.get(get_source_name(statement, transformed_graph))
        if definition_map is None or (definition_map.statement_index == UNDEFINED_INDEX).any():
            return False
    try:
        find_stages(DependencyGraph(transformed_graph))
    except BugsError:
        return False
    return True
