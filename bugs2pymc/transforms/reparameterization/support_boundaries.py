"""Convert support boundaries, beyond which the joint density is zero, to explicit bounds on latent nodes."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.affine import build_affine_forms, build_elementwise_term, is_linear
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.editing import count_rows, filter_rows, find_definitions, is_fixed_access
from bugs2pymc.ir.expressions import Call, Const, Expr, FlatAccess, Ref, collect_accesses, select_expr_rows
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr
from bugs2pymc.transforms.bounds import Side
from bugs2pymc.transforms.legalization.pivots import (
    Inequalities,
    apply_element_constraints,
    convert_to_bound_constraints,
)
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.simplification.dead_code import build_live_graph

STATEMENT_DESCRIPTION = "within the bounds that its descendants imply"
# The sign of `left - right` where the comparison is true, and whether the inequality is strict.
COMPARISONS = {"step": (1, False), ">=": (1, False), ">": (1, True), "<=": (-1, False), "<": (-1, True)}


def convert_support_boundaries_to_bounds(graph: Graph) -> Rewrite | None:
    """Add the bounds that the rest of the model implies. They are not normalized, so the density is unchanged."""
    inequalities = Inequalities()
    for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT):
        _add_domain_inequalities(statement, graph, inequalities)
    domain_form_count = len(inequalities.is_strict)
    indicator_conditions = {}
    for statement in graph.get_stochastic(Role.OBSERVED):
        if not statement.target.shape:
            observed_values = evaluate_expr(statement.target, ValueStore(graph))[0]
            _add_support_inequalities(statement, observed_values, graph, inequalities)
            if statement.distribution.family.is_bernoulli and not statement.distribution.is_bounded:
                rows = np.arange(statement.iterations.row_count)
                indicator_conditions[statement] = list(
                    add_indicator_inequalities(
                        statement.distribution.args[0], rows, observed_values == 1, graph, inequalities
                    )
                )
    if not inequalities.terms:
        return None
    forms = build_affine_forms(graph, len(inequalities.is_strict), inequalities.terms)
    constraints, is_absorbed = convert_to_bound_constraints(
        forms, inequalities.is_strict, np.arange(len(inequalities.is_strict)) < domain_form_count
    )
    if not constraints:
        return None
    replacements: dict[Statement, list[Statement]] = {}
    for statement, conditions in indicator_conditions.items():
        is_remaining = np.zeros(statement.iterations.row_count, bool)
        for rows, form_indices in conditions:
            is_remaining[rows] |= True if form_indices is None else ~is_absorbed[form_indices]
        replacements[statement] = [*filter_rows(statement, is_remaining)]
    names = format_name_list(constraint.name for constraint in constraints)
    bounded_graph = apply_element_constraints(
        forms.graph.replace_statements(replacements),
        [replace(constraint, is_implied=True) for constraint in constraints],
        STATEMENT_DESCRIPTION,
    )
    if all(statements == [statement] for statement, statements in replacements.items()):
        bounded_graph = _mark_redundant_bounds(bounded_graph, graph)
    return Rewrite(build_live_graph(bounded_graph), (f"{names}: bounded as the model implies",))


def _mark_redundant_bounds(graph: Graph, source_graph: Graph) -> Graph:
    """Mark the implied bounds of the arrays that have no bounds in `source_graph`."""
    bounded_names = {s.target.name for s in source_graph.get_stochastic(Role.LATENT) if s.distribution.is_bounded}
    return graph.replace_statements(
        {
            statement: [replace(statement, has_redundant_bounds=True)]
            for statement in graph.get_stochastic(Role.LATENT)
            if statement.has_implied_bounds and statement.target.name not in bounded_names
        }
    )


def _is_single_access_linear(expr: Expr) -> bool:
    return is_linear(expr) and [access.shape for access in collect_accesses(expr)] == [()]


def _may_be_bounded(expr: Expr, graph: Graph, is_supported: Callable[[Expr], bool] = is_linear) -> bool:
    """Return whether `expr` may yield a bound: a cheap filter that skips the affine analysis for most models."""
    if expr.shape or isinstance(expr, Const) or not is_supported(expr):
        return False
    if not isinstance(expr, Ref | FlatAccess):
        return True
    if expr.name not in graph.definitions:
        return False
    statement_indices = graph.definitions[expr.name].statement_index[expr.flat_indices]
    statements = (
        graph.statements[statement_index]
        for statement_index in np.flatnonzero(np.bincount(statement_indices[statement_indices != UNDEFINED_INDEX]))
    )
    return any(not isinstance(statement, Deterministic) or is_supported(statement.value) for statement in statements)


def _add_bound_inequality(expr: Expr, side: Side, bound: np.ndarray, inequalities: Inequalities) -> None:
    """Add to `inequalities` that each row of `expr` is bounded by `bound` on `side`."""
    form_count = count_rows(expr)
    if form_count == 1:
        bound = (bound.max if side is Side.LOWER else bound.min)(keepdims=True)
    form_indices = inequalities.allocate_forms(form_count)
    inequalities.terms += [
        build_elementwise_term(expr, form_indices, -side.value),
        build_elementwise_term(Const(bound), form_indices, side.value),
    ]


def _add_domain_inequalities(statement: Stochastic, graph: Graph, inequalities: Inequalities) -> None:
    for param, arg in zip(statement.distribution.family.params, statement.distribution.args, strict=True):
        if param.domain.bounds != (None, None) and _may_be_bounded(arg, graph, _is_single_access_linear):
            for side, bound in zip(Side, param.domain.bounds, strict=True):
                if bound is not None:
                    _add_bound_inequality(arg, side, np.array([bound], float), inequalities)


def _add_support_inequalities(
    statement: Stochastic, observed_values: np.ndarray, graph: Graph, inequalities: Inequalities
) -> None:
    for side in Side:
        for bound in (side.get_bound(statement.distribution), side.get_support_argument(statement.distribution)):
            if bound is not None and _may_be_bounded(bound, graph):
                _add_bound_inequality(bound, Side(-side.value), observed_values, inequalities)


def add_indicator_inequalities(
    expr: Expr,
    rows: np.ndarray,
    is_true: np.ndarray,
    graph: Graph,
    inequalities: Inequalities,
    visited: tuple[Statement, ...] = (),
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Add the inequalities of `1 ~ dbern(step(e))` and similar indicator constraints.

    Yield (rows, form indices) pairs. The indices are None for rows that inequalities cannot fully express.
    """
    name = expr.function.name if isinstance(expr, Call) else ""
    if isinstance(expr, Call) and name in COMPARISONS:
        sign, is_strict = COMPARISONS[name]
        form_indices = inequalities.allocate_forms(len(rows), is_strict == is_true)
        difference = expr.args[0] if name == "step" else build_call("-", *expr.args)
        inequalities.terms.append(
            build_elementwise_term(difference, form_indices, np.where(is_true, sign, -sign).astype(float))
        )
        yield rows, form_indices
    elif isinstance(expr, Call) and name in ("*", "&&") and is_true.all():
        for arg in expr.args:
            yield from add_indicator_inequalities(arg, rows, is_true, graph, inequalities, visited)
    elif isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr):
        is_remaining = np.ones(len(rows), bool)
        for statement, member_indices, defining_rows in find_definitions(
            graph, expr.name, np.broadcast_to(expr.flat_indices, rows.shape)
        ):
            value = statement.value if isinstance(statement, Deterministic) and not statement.target.shape else None
            if (
                isinstance(value, Call)
                and value.function.name in (*COMPARISONS, "*", "&&")
                and statement not in visited
            ):
                is_remaining[member_indices] = False
                yield from add_indicator_inequalities(
                    select_expr_rows(value, defining_rows),
                    rows[member_indices],
                    is_true[member_indices],
                    graph,
                    inequalities,
                    (*visited, statement),
                )
        yield rows[is_remaining], None
    else:
        yield rows, None
