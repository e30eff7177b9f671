"""Convert observed `dinterval` and `dround` nodes to bounds on the values that they censor.

The bounds come from `analysis.censoring`. Here they become affine inequalities, strict or not, on any expression.
"""

import numpy as np

from bugs2pymc.analysis.affine import AffineTerm, build_affine_forms, build_elementwise_term
from bugs2pymc.analysis.censoring import build_rounding_bounds, find_bounding_cut_points, get_observed_values
from bugs2pymc.errors import BugsError, format_name_list, make_error
from bugs2pymc.ir.editing import broadcast_rows, count_rows, filter_rows, find_definitions, get_span, is_fixed_access
from bugs2pymc.ir.expressions import Call, Const, Expr, Ref, Take, make_scalar
from bugs2pymc.ir.graph import Deterministic, Graph, IterationSpace, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr
from bugs2pymc.library import ObservableFunction
from bugs2pymc.transforms.legalization.pivots import (
    Inequalities,
    apply_element_constraints,
    convert_to_bound_constraints,
)
from bugs2pymc.transforms.rewrite import Rewrite

STATEMENT_DESCRIPTION = "censored: known only to lie within these bounds"
# Heuristic tolerances for `observed / unit` to count as an integer: they allow for the rounding error of the division.
GRID_RELATIVE_TOLERANCE = 1e-12
GRID_ABSOLUTE_TOLERANCE = 1e-6


def convert_censoring_to_bounds(graph: Graph) -> Rewrite | None:
    """Replace censoring rows by bounds. A row that cannot bound a latent node remains as an indicator density."""
    inequalities = Inequalities()
    conditions: dict[Stochastic, list[tuple[np.ndarray, np.ndarray]]] = {}  # (rows, form indices)
    for statement in graph.get_stochastic(Role.OBSERVED):
        if statement.distribution.family.is_censoring:
            observed_values = get_observed_values(statement, graph)
            _check_observed_rows(statement, graph)
            if statement.distribution.family.observable_function is ObservableFunction.INTERVAL:
                conditions[statement] = _add_interval_inequalities(statement, observed_values.astype(int), inequalities)
            elif isinstance(digits := statement.distribution.args[1], Const):
                conditions[statement] = _add_rounding_inequalities(statement, observed_values, digits, inequalities)
    if not conditions:
        return None
    ordering_forms = {
        statement: _add_ordering_inequalities(statement.distribution.args[1], inequalities)
        for statement in conditions
        if _may_be_unsorted(statement, graph)
    }
    forms = build_affine_forms(graph, len(inequalities.is_strict), inequalities.terms)
    constraints, is_absorbed = convert_to_bound_constraints(forms, inequalities.is_strict)
    is_absorbed |= (forms.term_counts == 0) & (forms.offsets >= 0) & ~(inequalities.is_strict & (forms.offsets == 0))
    replacements: dict[Statement, list[Statement]] = {}
    for statement, pairs in conditions.items():
        is_remaining = np.zeros(statement.iterations.row_count, bool)
        for rows, form_indices in pairs:
            is_remaining[rows] |= ~is_absorbed[form_indices]
        replacements[statement] = [*filter_rows(statement, is_remaining)]
        if statement in ordering_forms and not is_absorbed[ordering_forms[statement]].all() and not is_remaining.all():
            replacements[statement].append(_build_cut_order_potential(statement))
    if not constraints and all(new_statements == [statement] for statement, new_statements in replacements.items()):
        return None
    names = format_name_list(constraint.name for constraint in constraints)
    descriptions = (f"{names}: censored or rounded values, kept within their intervals",) * bool(constraints)
    return Rewrite(
        apply_element_constraints(forms.graph.replace_statements(replacements), constraints, STATEMENT_DESCRIPTION),
        descriptions,
    )


def _check_observed_rows(statement: Stochastic, graph: Graph) -> None:
    values = ValueStore(graph)
    is_known = np.ones(statement.iterations.row_count, bool)
    for arg in statement.distribution.args:
        if not (isinstance(arg, Const) or is_fixed_access(arg)):
            return
        value = evaluate_expr(arg, values)[0]
        is_known &= ~np.isnan(value).reshape(len(value), -1).any(axis=1)
    if (is_impossible := is_known & ~np.isfinite(evaluate_expr(statement.log_density, values)[0])).any():
        raise _build_contradiction_error(statement, int(np.argmax(is_impossible)), graph)


def _build_contradiction_error(statement: Stochastic, row: int, graph: Graph) -> BugsError:
    row_statement = statement.select_rows(np.array([row]))
    observed_value, value = (
        evaluate_expr(expr, ValueStore(graph)).item()
        for expr in (row_statement.target, row_statement.distribution.args[0])
    )
    element_name = graph.arrays[statement.target.name].format_element(statement.target.flat_indices[row])
    return make_error(
        "impossible-data",
        f"{element_name} is {observed_value:g}, "
        f"but {statement.distribution.family.name} of the observed value {value:g} is not",
        get_span(statement),
        label=statement.iterations.format_counters(row),
        help="a censored value must be NA in the data, and an observed one must lie in its own interval",
    )


def _add_interval_inequalities(
    statement: Stochastic, categories: np.ndarray, inequalities: Inequalities
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Add `cut_points[k] < x <= cut_points[k + 1]` (1-based) for category `k`; return (rows, form indices) pairs."""
    value, cut_points = statement.distribution.args
    pairs = []
    bounds = find_bounding_cut_points(categories, cut_points.shape[0])
    for sign, (cut_indices, is_bounded) in zip((1.0, -1.0), bounds, strict=True):
        rows = np.flatnonzero(is_bounded)
        form_indices, weight = inequalities.allocate_forms(len(rows), is_strict=sign > 0), np.full(len(rows), sign)
        inequalities.terms += [
            AffineTerm(value, form_indices, rows, 0 * rows, weight),
            AffineTerm(cut_points, form_indices, rows, cut_indices[rows], -weight),
        ]
        pairs.append((rows, form_indices))
    return pairs


def _add_rounding_inequalities(
    statement: Stochastic, observed_values: np.ndarray, digits: Const, inequalities: Inequalities
) -> list[tuple[np.ndarray, np.ndarray]]:
    rows, unit = (
        np.arange(statement.iterations.row_count),
        broadcast_rows(10.0**-digits.value, statement.iterations.row_count),
    )
    is_odd = np.rint(observed_values / unit) % 2 == 1  # round half to even
    pairs = []
    for sign, bound in zip((1.0, -1.0), build_rounding_bounds(observed_values, digits), strict=True):
        form_indices = inequalities.allocate_forms(len(rows), is_strict=is_odd)
        inequalities.terms += [
            build_elementwise_term(statement.distribution.args[0], form_indices, sign),
            build_elementwise_term(bound, form_indices, -sign),
        ]
        pairs.append((rows, form_indices))
    # A value off the rounding grid has no interval: its row remains, and is reported as impossible.
    on_grid = np.isclose(
        observed_values / unit, np.rint(observed_values / unit), GRID_RELATIVE_TOLERANCE, GRID_ABSOLUTE_TOLERANCE
    )
    off_grid_rows = np.flatnonzero(~on_grid)
    return [*pairs, (off_grid_rows, inequalities.allocate_forms(len(off_grid_rows), is_strict=True))]


def _may_be_unsorted(statement: Stochastic, graph: Graph) -> bool:
    cut_points = statement.distribution.args[1]
    if (
        statement.distribution.family.observable_function is not ObservableFunction.INTERVAL
        or isinstance(cut_points, Const)
        or cut_points.shape == (1,)
    ):
        return False
    sources: list[Expr | None] = [cut_points]
    if isinstance(cut_points, Ref) and (np.diff(cut_points.flat_indices) > 0).all():
        definitions = find_definitions(graph, cut_points.name, cut_points.get_candidate_indices().ravel())
        sources = [
            definition.value if isinstance(definition, Deterministic) else None for definition, _, _ in definitions
        ]
    return not all(isinstance(source, Call) and source.function.name == "sort" for source in sources)


def _compute_cut_point_gaps(cut_points: Expr) -> tuple[Expr, IterationSpace]:
    """Return the differences between successive `cut_points`, as a single row if all rows share them."""
    cut_point_count = cut_points.shape[0]
    gaps = build_call(
        "-", Take(cut_points, np.arange(1, cut_point_count)), Take(cut_points, np.arange(cut_point_count - 1))
    )
    return gaps, IterationSpace(count_rows(cut_points))


def _add_ordering_inequalities(cut_points: Expr, inequalities: Inequalities) -> np.ndarray:
    gaps, rows = _compute_cut_point_gaps(cut_points)
    form_indices = inequalities.allocate_forms(rows.row_count * gaps.shape[0], is_strict=True)
    inequalities.terms.append(build_elementwise_term(gaps, form_indices))
    return form_indices


def _build_cut_order_potential(statement: Stochastic) -> Potential:
    gaps, rows = _compute_cut_point_gaps(statement.distribution.args[1])
    value = build_call("log", build_call(">", build_call("min", gaps), make_scalar(0)))
    rows = statement.iterations if rows.row_count > 1 else rows
    return Potential(
        name=f"{statement.target.name}_cuts",
        value=value,
        iterations=rows,
        syntax_node=statement.syntax_node,
        note="cut points must increase",
    )
