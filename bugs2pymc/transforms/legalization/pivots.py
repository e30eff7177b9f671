"""Select the latent node for which a linear constraint is solved, and convert inequalities to bounds on it."""

from dataclasses import dataclass, field

import numpy as np

from bugs2pymc.analysis.affine import AffineForms, AffineTerm
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import build_constant, find_definitions, group_indices_by_key
from bugs2pymc.ir.expressions import Const, Expr, make_scalar
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.transforms.bounds import BoundConstraint, Side, apply_bound_constraints
from bugs2pymc.transforms.density_splitting import has_unconstrained_elements, split_density

# Heuristic, per element: each random bound removes a support boundary, but adds a nested max or min to the graph.
MAX_RANDOM_BOUND_COUNT = 8
# Heuristic: far above the rounding error of a computed bound, and far below the spacing of the integers.
INTEGER_TOLERANCE = 1e-9


@dataclass
class Inequalities:
    """Affine forms that must be non-negative, collected for `build_affine_forms`."""

    terms: list[AffineTerm] = field(default_factory=list)
    is_strict: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    def allocate_forms(self, form_count: int, is_strict: bool | np.ndarray = False) -> np.ndarray:
        """Allocate `form_count` forms and return their indices."""
        self.is_strict = np.append(self.is_strict, np.broadcast_to(is_strict, form_count))
        return np.arange(len(self.is_strict) - form_count, len(self.is_strict))


@dataclass(frozen=True, eq=False)
class TermProperties:
    """The properties of each term of an `AffineForms`."""

    is_latent: np.ndarray  # and can be bounded or eliminated individually
    is_discrete: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    rank: np.ndarray  # distinct for distinct elements, and greater than the rank of every ancestor
    defining_rows: dict[Statement, np.ndarray]  # for each statement, the rows that define terms


def analyze_terms(forms: AffineForms) -> TermProperties:
    graph, term_count = forms.graph, len(forms.flat_indices)
    is_latent, is_discrete = np.zeros((2, term_count), bool)
    properties = TermProperties(
        is_latent, is_discrete, np.full(term_count, -np.inf), np.full(term_count, np.inf), np.zeros(term_count), {}
    )
    schedule_entries = {
        statement: (component_index, None if component.levels is None else component.levels[member_index])
        for component_index, component in enumerate(schedule_statements(graph))
        for member_index, statement in enumerate(component.statements)
    }
    sort_keys = np.zeros((3, term_count), int)
    sort_keys[0] = forms.element_ids
    for array_index, indices in group_indices_by_key(forms.array_indices):
        for statement, member_indices, rows in find_definitions(
            graph, forms.array_names[array_index], forms.flat_indices[indices]
        ):
            term_indices, (component_index, level) = indices[member_indices], schedule_entries[statement]
            sort_keys[1, term_indices], sort_keys[2, term_indices] = (
                0 if level is None else level[rows],
                component_index,
            )
            properties.defining_rows[statement] = np.unique(rows)
            if isinstance(statement, Stochastic) and statement.role is Role.LATENT:
                properties.is_latent[term_indices] = has_unconstrained_elements(statement.distribution)
                properties.is_discrete[term_indices] = statement.distribution.family.is_discrete
                if not statement.target.shape:
                    properties.lower[term_indices], properties.upper[term_indices] = (
                        bound[rows] for bound in compute_constant_bounds(statement)
                    )
    rank_order = np.lexsort(sort_keys)
    properties.rank[rank_order] = np.cumsum(np.diff(forms.element_ids[rank_order], prepend=-1) != 0)
    return properties


def select_best_terms(forms: AffineForms, *scores: np.ndarray) -> np.ndarray:
    """Return the term of each non-empty form that maximizes `scores` in lexicographic order."""
    order = np.lexsort((*reversed(scores), forms.form_indices))
    return order[np.cumsum(forms.term_counts)[forms.term_counts > 0] - 1]


def find_independent_terms(forms: AffineForms, properties: TermProperties) -> np.ndarray:
    """Return a mask of the terms that are not ancestors of any term in `forms`."""
    inputs = [
        expr for statement, rows in properties.defining_rows.items() for expr in statement.select_rows(rows).inputs
    ]
    ancestor_elements = find_ancestors(forms.graph, inputs).element_masks
    is_independent = np.ones(len(forms.flat_indices), bool)
    for array_index, indices in group_indices_by_key(forms.array_indices):
        if forms.array_names[array_index] in ancestor_elements:
            is_independent[indices] = ~ancestor_elements[forms.array_names[array_index]][forms.flat_indices[indices]]
    return is_independent


def scalarize_vectors(graph: Graph, elements: list[tuple[str, np.ndarray]], description: str) -> Graph:
    """Return `graph` with the vector statements that define `elements` split into scalar declarations."""
    vector_statements = {
        statement
        for name, flat_indices in elements
        for statement, _, _ in find_definitions(graph, name, flat_indices)
        if statement.target.shape
    }
    replacements: dict[Statement, list[Statement]] = {
        statement: split_density(statement, graph, description)
        for statement in vector_statements
        if not isinstance(statement, Deterministic)
    }
    return graph.replace_statements(replacements) if replacements else graph


def convert_to_bound_constraints(
    forms: AffineForms, is_strict: np.ndarray, requires_single_term: np.ndarray | None = None
) -> tuple[list[BoundConstraint], np.ndarray]:
    """Return constraints equivalent to `form >= 0` (`> 0` where `is_strict`), and a mask of the forms they cover.

    Each form bounds its last term in topological order, so no cycle can arise. Forms in `requires_single_term` are
    converted only if they have one term. Constant bounds that the distributions already imply are omitted.
    """
    properties = analyze_terms(forms)
    # Terms with no descendant among the terms may be in any order: those in the fewest forms come last.
    is_free = properties.is_latent & find_independent_terms(forms, properties)
    pivots = select_best_terms(
        forms, is_free, -np.bincount(forms.element_ids)[forms.element_ids] * is_free, properties.rank
    )
    pivots = pivots[properties.is_latent[pivots]]
    term_counts = forms.term_counts[forms.form_indices[pivots]]
    is_rejected = (
        np.bincount(forms.element_ids[pivots], term_counts > 1)[forms.element_ids[pivots]] > MAX_RANDOM_BOUND_COUNT
    )
    if requires_single_term is not None:
        is_rejected |= requires_single_term[forms.form_indices[pivots]]
    # A discrete node does not benefit from a bound that depends on two or more other terms.
    pivots = pivots[(term_counts == 1) | ~(is_rejected | (properties.is_discrete[pivots] & (term_counts > 2)))]
    constraints = []
    pivot_codes = (
        4 * (forms.weights[pivots] > 0)
        + 2 * properties.is_discrete[pivots]
        + (is_strict[forms.form_indices[pivots]] & properties.is_discrete[pivots])
    )
    for pivot_code, indices in group_indices_by_key(pivot_codes):
        side = Side.LOWER if pivot_code & 4 else Side.UPPER
        for selected_pivots, bound in forms.solve_for_pivots(pivots[indices]):
            if pivot_code & 2:
                bound = _round_bound(bound, side, is_strict=bool(pivot_code & 1))
            if isinstance(bound, Const):
                implied_bounds = (properties.lower if side is Side.LOWER else properties.upper)[selected_pivots]
                if (side.value * bound.value >= side.value * implied_bounds).all():
                    continue
            constraints.append(
                BoundConstraint(
                    forms.array_names[forms.array_indices[selected_pivots[0]]],
                    forms.flat_indices[selected_pivots],
                    side,
                    bound,
                )
            )
    is_absorbed = np.zeros(len(forms.offsets), bool)
    is_absorbed[forms.form_indices[pivots]] = True
    return constraints, is_absorbed


def _round_bound(bound: Expr, side: Side, is_strict: bool) -> Expr:
    """Round `bound` inwards to the nearest feasible integer."""
    signed_tolerance = side.value * (-INTEGER_TOLERANCE if is_strict else INTEGER_TOLERANCE)
    if isinstance(bound, Const):
        return build_constant((np.floor if side is Side.UPPER else np.ceil)(bound.value + signed_tolerance) + 0.0)
    return build_call("round", build_call("+", bound, make_scalar(signed_tolerance - side.value / 2)))


def apply_element_constraints(graph: Graph, constraints: list[BoundConstraint], description: str) -> Graph:
    """Apply `constraints` like `apply_bound_constraints`, but also to elements of vectors."""
    scalarized_graph = scalarize_vectors(
        graph, [(constraint.name, constraint.flat_indices) for constraint in constraints], "split into scalar elements"
    )
    return apply_bound_constraints(scalarized_graph, constraints, description)
