"""Loop rerolling: merge structurally identical statements, common in generated models, into rows of one statement."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from bugs2pymc.analysis.element_reads import find_parent_indices
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.expressions import ArrayAccess, Call, Const, Expr, FlatAccess, Ref, Take, get_children, map_children
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Potential, Role, Statement, Stochastic
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram

# Heuristic: a model with fewer statements compiles quickly without rerolling.
MIN_STATEMENT_COUNT = 60
# Heuristic: merging fewer statements saves too little compile time to justify the extra indexing.
MIN_GROUP_SIZE = 8

type Definition = Deterministic | Stochastic


def reroll_statements(graph: Graph) -> Rewrite | None:
    if len(graph.statements) < MIN_STATEMENT_COUNT:
        return None
    relocated_scalars: dict[str, FlatAccess] = {}  # scalar name -> its element in a new array
    arrays: list[Array] = []
    replacements: dict[Statement, list[Statement]] = {}

    def redirect_accesses(expr: Expr) -> Expr:
        return (
            relocated_scalars[expr.name]
            if isinstance(expr, Ref | FlatAccess) and expr.name in relocated_scalars
            else map_children(expr, redirect_accesses)
        )

    for level_statements in _group_by_depth(graph):
        groups_by_key: dict[Hashable, dict[Definition, Definition]] = defaultdict(dict)
        for statement in level_statements:
            redirected_statement = statement.map_inputs(redirect_accesses)
            groups_by_key[_compute_statement_key(redirected_statement, graph)][statement] = redirected_statement
        for group in (group for group in groups_by_key.values() if len(group) >= MIN_GROUP_SIZE):
            group_statements = list(group.values())
            if not graph.arrays[group_statements[0].target.name].shape:
                known_values = np.array(
                    [graph.arrays[statement.target.name].known_values for statement in group_statements]
                )
                arrays.append(Array(graph.make_unique_name(f"{group_statements[0].target.name}.etc"), known_values))
                relocated_scalars |= {
                    statement.target.name: FlatAccess(arrays[-1].name, np.array([k]))
                    for k, statement in enumerate(group_statements)
                }
            replacements.update({statement: [] for statement in group})
            replacements[next(iter(group))] = [_merge_statements(group_statements, relocated_scalars)]
    if not replacements:
        return None
    names = (statement.source_name for statement in replacements if not isinstance(statement, Potential))
    new_graph = graph.replace_statements(
        {
            statement: replacements.get(statement, [statement.map_inputs(redirect_accesses)])
            for statement in graph.statements
        },
        *arrays,
    )
    pairs = [
        (statement.target, relocated_scalars[statement.target.name])
        for statement in graph.get_stochastic(Role.LATENT)
        if statement.target.name in relocated_scalars
    ]
    recovery, forward_map = (
        StatementProgram(
            Graph(new_graph.arrays, ()),
            tuple(
                Deterministic(iterations=IterationSpace(), target=destination, value=origin)
                for destination, origin in copies
            ),
        )
        for copies in (pairs, [pair[::-1] for pair in pairs])
    )
    return Rewrite(
        new_graph,
        (f"statements with the same structure, vectorized: {format_name_list(names)}",),
        recovery,
        forward_map=forward_map,
    )


def _group_by_depth(graph: Graph) -> Iterator[list[Definition]]:
    """Group the single-row definitions by depth from the roots. Definitions of equal depth are independent."""
    depths: dict[Statement, int] = {}
    statements_by_depth: dict[int, list[Definition]] = defaultdict(list)
    for component in schedule_statements(graph):
        parents = (
            graph.statements[statement_index]
            for statement in component.statements
            for statement_index in find_parent_indices(statement, graph)
        )
        depth = 1 + max((depths.get(parent, 0) for parent in parents), default=0)
        for statement in component.statements:
            depths[statement] = depth
            if (
                component.levels is None
                and statement.iterations.row_count == 1
                and not isinstance(statement, Potential)
            ):
                statements_by_depth[depth].append(statement)
    return (statements_by_depth[depth] for depth in sorted(statements_by_depth))


def _compute_statement_key(statement: Definition, graph: Graph) -> Hashable:
    target_key = _compute_expression_key(statement.target) if graph.arrays[statement.target.name].shape else None
    input_keys = tuple(map(_compute_expression_key, statement.inputs))
    if isinstance(statement, Deterministic):
        return target_key, input_keys
    distribution = statement.distribution
    is_partly_known = statement.role is Role.LATENT and not graph.compute_unknown_mask(statement.target).all()
    return (
        target_key,
        input_keys,
        statement.role,
        id(distribution.family),
        distribution.lower is None,
        distribution.upper is None,
        distribution.is_normalized,
        is_partly_known and statement,
    )


def _compute_expression_key(expr: Expr) -> Hashable:
    """Return a structural key for `expr` that ignores constant values and accessed indices."""
    child_keys = tuple(map(_compute_expression_key, get_children(expr)))
    match expr:
        case Const():
            return expr.shape
        case Ref() | FlatAccess():
            return expr.name, expr.shape, child_keys if _has_random_index(expr) else None
        case Call(function):
            return id(function), child_keys
        case Take(_, indices):
            return expr.shape, indices.tobytes(), child_keys
    return expr  # densities are compared by identity, so they never merge


def _has_random_index(expr: Expr) -> bool:
    return isinstance(expr, Ref) and bool(expr.random_axes)


def _merge_statements(statements: Sequence[Definition], relocated_scalars: dict[str, FlatAccess]) -> Definition:
    template = statements[0].map_inputs(replace)  # copy each input, as one object may occur twice
    stacked_inputs = dict(
        zip(
            template.inputs,
            map(_stack_expressions, zip(*(statement.inputs for statement in statements), strict=True)),
            strict=True,
        )
    )
    target = _stack_expressions(
        [relocated_scalars.get(statement.target.name, statement.target) for statement in statements]
    )
    merged_statement = template.map_inputs(stacked_inputs.__getitem__)
    return replace(
        merged_statement,
        target=cast("ArrayAccess", target),
        iterations=IterationSpace(len(statements)),
        note="vectorized with other statements of the same structure",
    )


def _stack_expressions(exprs: Sequence[Expr]) -> Expr:
    """Return one expression whose rows are `exprs`."""
    template = exprs[0]
    if isinstance(template, Const):
        values = np.concatenate([cast("Const", expr).value for expr in exprs])
        return Const(template.value if (values == template.value).all() else values)
    if isinstance(template, Ref | FlatAccess) and not _has_random_index(template):
        flat_indices = np.concatenate([cast("ArrayAccess", expr).flat_indices for expr in exprs])
        return template if (flat_indices == template.flat_indices).all() else FlatAccess(template.name, flat_indices)
    stacked_children = map(_stack_expressions, zip(*map(get_children, exprs), strict=True))
    return map_children(template, lambda _: next(stacked_children))
