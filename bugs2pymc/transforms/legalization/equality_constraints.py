"""Eliminate linear equality constraints: solve each observed `dsum`, which has no density, for one of its terms."""

import numpy as np

from bugs2pymc.analysis.affine import AffineForms, build_affine_forms, build_elementwise_term
from bugs2pymc.analysis.value_properties import IntegerPredicate
from bugs2pymc.errors import BugsError, format_name_list, make_error
from bugs2pymc.ir.editing import (
    build_constant,
    build_potential,
    filter_rows,
    find_definitions,
    get_span,
    group_indices_by_key,
)
from bugs2pymc.ir.expressions import Expr, FlatAccess, select_expr_rows
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library import ObservableFunction
from bugs2pymc.transforms.bounds import BoundConstraint, Side
from bugs2pymc.transforms.legalization.pivots import (
    INTEGER_TOLERANCE,
    TermProperties,
    analyze_terms,
    apply_element_constraints,
    find_independent_terms,
    scalarize_vectors,
    select_best_terms,
)
from bugs2pymc.transforms.rewrite import Rewrite, build_recomputation

STATEMENT_DESCRIPTION = "fixed by an observed sum"


def eliminate_equality_constraints(graph: Graph) -> Rewrite | None:
    """Solve the observed sums by Gaussian elimination: sums that share terms are solved in successive passes."""
    original_graph, deterministics = graph, []
    while sum_statements := [
        statement
        for statement in graph.get_stochastic(Role.OBSERVED)
        if statement.distribution.family.observable_function is ObservableFunction.SUM
    ]:
        step = _eliminate_pivots(graph, sum_statements)
        if step is None:
            break
        graph = step[0]
        deterministics += step[1]
    if graph is original_graph:
        return None
    names = format_name_list(deterministic.target.name for deterministic in deterministics)
    return Rewrite(
        graph,
        (f"{names}: fixed by an observed sum and its other terms",) * bool(names),
        build_recomputation(graph, deterministics),
    )


def _eliminate_pivots(graph: Graph, sum_statements: list[Stochastic]) -> tuple[Graph, list[Deterministic]] | None:
    end_offsets = np.cumsum([statement.iterations.row_count for statement in sum_statements])
    form_indices = {
        statement: np.arange(end_offset - statement.iterations.row_count, end_offset)
        for statement, end_offset in zip(sum_statements, end_offsets, strict=True)
    }
    input_terms = (
        build_elementwise_term(expr, form_indices[sum_statement], sign)
        for sum_statement in sum_statements
        for expr, sign in ((sum_statement.distribution.args[0], 1), (sum_statement.target, -1))
    )
    forms = build_affine_forms(graph, end_offsets[-1], input_terms)
    properties = analyze_terms(forms)
    pivots = _select_pivots(forms, properties)
    is_resolved = forms.term_counts == 0
    if (is_contradictory := is_resolved & ~np.isclose(forms.offsets, 0)).any():
        raise _build_sum_error(
            "impossible-data", "is not the sum of its terms, which the data fix", is_contradictory, form_indices, graph
        )
    is_resolved[forms.form_indices[pivots]] = True
    if not is_resolved.any():
        # An integer-valued sum can remain, with an indicator density.
        if (
            is_unsolvable := np.bincount(forms.form_indices, properties.is_latent & ~properties.is_discrete) > 0
        ).any() or not _are_sums_integer(graph, sum_statements):
            reason = "cannot be solved for any of its terms: one must be a stochastic node that enters it linearly"
            raise _build_sum_error("unsupported", reason, is_unsolvable, form_indices, graph)
        return None
    graph = forms.graph.replace_statements(
        {statement: [*filter_rows(statement, ~is_resolved[form_indices[statement]])] for statement in sum_statements}
    )
    graph = apply_element_constraints(
        graph, _compute_implied_constraints(forms, properties, pivots), STATEMENT_DESCRIPTION
    )
    solutions = [
        (FlatAccess(forms.array_names[forms.array_indices[indices[0]]], forms.flat_indices[indices]), indices, value)
        for indices, value in forms.solve_for_pivots(pivots)
    ]
    graph = scalarize_vectors(
        graph, [(target.name, target.flat_indices) for target, _, _ in solutions], STATEMENT_DESCRIPTION
    )
    replacements: dict[Statement, list[Statement]] = {}
    keep_masks: dict[Statement, np.ndarray] = {}
    for target, indices, value in solutions:
        for statement, member_indices, rows in find_definitions(graph, target.name, target.flat_indices):
            assert isinstance(statement, Stochastic)
            keep_masks.setdefault(statement, np.ones(statement.iterations.row_count, bool))[rows] = False
            new_statements = _convert_to_deterministic(
                statement.select_rows(rows),
                select_expr_rows(value, member_indices),
                forms.weights[indices[member_indices]],
            )
            replacements.setdefault(statement, []).extend(new_statements)
    deterministics = [
        replacement
        for statements in replacements.values()
        for replacement in statements
        if isinstance(replacement, Deterministic)
    ]
    return graph.replace_statements(
        {
            statement: [*filter_rows(statement, keep_masks[statement]), *replacement]
            for statement, replacement in replacements.items()
        }
    ), deterministics


def _are_sums_integer(graph: Graph, sum_statements: list[Stochastic]) -> bool:
    is_integer = IntegerPredicate(graph)
    return all(is_integer(statement.distribution.args[0]) for statement in sum_statements)


def _convert_to_deterministic(statement: Stochastic, value: Expr, weights: np.ndarray) -> list[Statement]:
    density: Expr = statement.log_density
    if not statement.distribution.family.is_discrete and (abs(weights) != 1).any():
        density = build_call("-", density, build_constant(np.log(abs(weights))))
    deterministic = Deterministic(
        target=statement.target,
        value=value,
        iterations=statement.iterations,
        syntax_node=statement.syntax_node,
        note=STATEMENT_DESCRIPTION,
    )
    return [deterministic, build_potential(statement, density, "density", STATEMENT_DESCRIPTION)]


def _select_pivots(forms: AffineForms, properties: TermProperties) -> np.ndarray:
    """Return one pivot term for each form that can be solved in this pass."""
    is_integer = IntegerPredicate(forms.graph)
    is_eligible = properties.is_latent & ~properties.is_discrete
    if properties.is_discrete.any():
        # The solution for a discrete pivot must be an integer for all values of the other terms.
        is_non_integer = np.zeros(len(forms.offsets), bool)
        for array_index, indices in group_indices_by_key(forms.array_indices):
            for _, member_indices, _ in find_definitions(
                forms.graph, forms.array_names[array_index], forms.flat_indices[indices]
            ):
                is_non_integer[forms.form_indices[indices[member_indices]]] |= not is_integer(
                    FlatAccess(forms.array_names[array_index], forms.flat_indices[indices[member_indices]])
                )
        min_weights = np.full(len(forms.offsets), np.inf)
        np.minimum.at(min_weights, forms.form_indices, abs(forms.weights))
        is_non_integer[
            forms.form_indices[
                (forms.weights % min_weights[forms.form_indices] != 0)
                | (forms.offsets % min_weights != 0)[forms.form_indices]
            ]
        ] = True
        is_eligible |= (
            properties.is_latent
            & ~is_non_integer[forms.form_indices]
            & (abs(forms.weights) == min_weights[forms.form_indices])
        )
    is_last = np.zeros(len(is_eligible), bool)
    is_last[select_best_terms(forms, properties.rank)] = True
    is_eligible &= is_last | find_independent_terms(forms, properties)
    is_shared = np.bincount(forms.element_ids)[forms.element_ids] > 1
    # The term with the widest support is the least likely to have a solution outside it.
    infinite_bound_counts = np.isinf(properties.lower) * 1 + np.isinf(properties.upper)
    pivots = select_best_terms(
        forms, is_eligible, ~is_shared, infinite_bound_counts, properties.upper - properties.lower, properties.rank
    )
    pivots = pivots[is_eligible[pivots]]
    return pivots[:1] if is_shared[pivots].all() else pivots[~is_shared[pivots]]


def _compute_implied_constraints(
    forms: AffineForms, properties: TermProperties, pivots: np.ndarray
) -> list[BoundConstraint]:
    """Return the bounds on each non-pivot term that the total and the constant bounds of the other terms imply."""
    is_remaining = properties.is_latent & np.isin(forms.form_indices, forms.form_indices[pivots])
    is_remaining[pivots] = False
    constraints = []
    term_ranges = np.sort([forms.weights * properties.lower, forms.weights * properties.upper], axis=0)
    for extremes, direction in zip(term_ranges, (1, -1), strict=True):
        finite_extremes = np.where(np.isfinite(extremes), extremes, 0)
        others_finite = np.bincount(forms.form_indices, np.isinf(extremes))[forms.form_indices] == np.isinf(extremes)
        bound = (
            finite_extremes
            - np.bincount(forms.form_indices, finite_extremes)[forms.form_indices]
            - forms.offsets[forms.form_indices]
        ) / forms.weights
        for side, current_bounds in ((Side.LOWER, properties.lower), (Side.UPPER, properties.upper)):
            sign = side.value
            implied_bounds = (
                np.where(properties.is_discrete, sign * np.floor(sign * bound + INTEGER_TOLERANCE), bound) + 0.0
            )
            is_tighter = (
                is_remaining
                & others_finite
                & (np.sign(forms.weights) * direction == sign)
                & (sign * implied_bounds < sign * current_bounds)
            )
            for array_index, indices in group_indices_by_key(np.where(is_tighter, forms.array_indices, -1)):
                if array_index >= 0:
                    constraints.append(
                        BoundConstraint(
                            forms.array_names[array_index],
                            forms.flat_indices[indices],
                            side,
                            build_constant(implied_bounds[indices]),
                        )
                    )
    return constraints


def _build_sum_error(
    code: str, reason: str, form_mask: np.ndarray, form_indices: dict[Stochastic, np.ndarray], graph: Graph
) -> BugsError:
    form_index = np.argmax(form_mask)
    statement = next(
        statement for statement, statement_forms in form_indices.items() if form_index <= statement_forms[-1]
    )
    element_name = graph.arrays[statement.target.name].format_element(
        statement.target.flat_indices[form_index - form_indices[statement][0]]
    )
    return make_error(code, f"the observed sum {element_name} {reason}", get_span(statement))
