"""Weighted totals of integer nodes that the density constrains, and the lattices of moves that preserve them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import gcd, lcm, prod

import numpy as np

from bugs2pymc.analysis.affine import AffineTerm, build_affine_forms, build_elementwise_term, is_linear
from bugs2pymc.analysis.dependencies import DependencyGraph, get_log_density_term
from bugs2pymc.ir.editing import count_rows, find_distinct_rows, get_density_statements, group_indices_by_key
from bugs2pymc.ir.expressions import Call, Expr, FlatAccess, LogDensity, Ref, collect_accesses, get_children
from bugs2pymc.ir.graph import Deterministic
from bugs2pymc.lazy_imports import csgraph, sparse
from bugs2pymc.library import ObservableFunction

MAX_LATTICE_NODE_COUNT = 400  # heuristic: computing a basis takes cubic time
MAX_COMPONENT_COUNT = 2000  # of connected equalities; heuristic: solving each takes a few milliseconds
MAX_FORM_COUNT = 20_000  # of one expression; heuristic: more rows are the predictors of a likelihood, not constraints
MAX_DENOMINATOR = 10_000  # of a weight: prices and doses have at most four decimals
MAX_SEARCH_NODE_COUNT = 20_000  # of branch and bound: about a second, and unlike a timeout it is reproducible
MAX_RELATIVE_GAP = 0.3  # heuristic: a solution need only be near, and proving it nearest takes far longer
INFEASIBLE_STATUS = 2  # of `scipy.optimize.milp`
MAX_BASIS_ENTRY = 2**26  # products of two entries stay exact in floating point


@dataclass(frozen=True, eq=False)
class LinearForms:
    """Each row of `weights` is a weighted total of two or more integer nodes, on which the density depends."""

    weights: sparse.csr_array
    # The rows that are compared for equality. The others are only bounded or informed.
    is_equality: np.ndarray
    totals: np.ndarray  # the value of each equality that has no other summands, and NaN for all other rows


@dataclass(frozen=True, eq=False)
class Lattice:
    basis: sparse.csr_array  # a row of increments of the nodes for each vector
    is_weighted: bool  # False for a single total with equal weights


def find_lattices(dependency_graph: DependencyGraph, integer_mask: np.ndarray) -> list[Lattice]:
    """Return a lattice for each connected set of equalities, and for each set of all forms that has other forms too."""
    forms = find_linear_forms(dependency_graph, integer_mask)
    form_sets = [
        *split_into_components(forms.weights, np.flatnonzero(forms.is_equality)),
        *(
            rows
            for rows in split_into_components(forms.weights, np.arange(len(forms.is_equality)))
            if not forms.is_equality[rows].all()
        ),
    ]
    lattices, bases = [], {}
    for rows in form_sets[:MAX_COMPONENT_COUNT]:
        weights = forms.weights[rows]
        nodes = np.unique(weights.indices)
        if len(nodes) > MAX_LATTICE_NODE_COUNT:
            continue
        matrix = weights[:, nodes].toarray()
        if (key := (matrix.shape, matrix.tobytes())) not in bases:
            bases[key] = sparse.csr_array(compute_lattice_basis(matrix))
        if (basis := bases[key]).nnz:
            node_basis = sparse.csr_array(
                (basis.data, nodes[basis.indices], basis.indptr), shape=(basis.shape[0], len(integer_mask))
            )
            lattices.append(Lattice(node_basis, bool(np.ptp(matrix, axis=1).any())))
    return lattices


def split_into_components(weights: sparse.csr_array, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the subsets of `rows` that are connected by shared nodes."""
    incidence = weights[rows] != 0
    bipartite_graph = sparse.block_array([[None, incidence], [incidence.T, None]])
    labels = csgraph.connected_components(bipartite_graph, directed=False)[1][: len(rows)]
    return (rows[indices] for _, indices in group_indices_by_key(labels))


def find_linear_forms(dependency_graph: DependencyGraph, integer_mask: np.ndarray) -> LinearForms:
    """Return the distinct linear operands of nonlinear operations, restricted to the nodes in `integer_mask`."""
    graph, array_offsets = dependency_graph.graph, dependency_graph.offsets
    is_dependent = dependency_graph.find_descendants(np.flatnonzero(integer_mask))

    def depends_on_integers(expr: Expr) -> bool:
        return any(
            access.name in array_offsets
            and is_dependent[array_offsets[access.name] + access.get_candidate_indices()].any()
            for access in collect_accesses(expr)
        )

    roots = [
        *(statement.value for statement in graph.statements if isinstance(statement, Deterministic)),
        *map(get_log_density_term, get_density_statements(graph)),
    ]
    terms: list[AffineTerm] = []
    is_equality: list[bool] = []
    for operands, is_fixed in (pair for root in roots for pair in _find_operands(root)):
        row_count = max(map(count_rows, operands))
        form_count = row_count * max(prod(operand.shape) for operand in operands)
        if form_count <= MAX_FORM_COUNT and any(map(depends_on_integers, operands)):
            form_indices = len(is_equality) + np.arange(form_count)
            terms += (
                build_elementwise_term(expr, form_indices, sign) for expr, sign in zip(operands, (1, -1), strict=False)
            )
            is_equality += [is_fixed] * form_count
    forms = build_affine_forms(graph, len(is_equality), terms)
    offsets = np.array([array_offsets.get(name, -1) for name in forms.array_names], np.intp)[forms.array_indices]
    nodes = np.where(offsets >= 0, offsets + forms.flat_indices, 0)
    is_kept = (offsets >= 0) & integer_mask[nodes] & np.isfinite(forms.weights)
    weights = sparse.csr_array(
        (forms.weights[is_kept], (forms.form_indices[is_kept], nodes[is_kept])), (len(is_equality), len(integer_mask))
    )
    is_fixed_form, magnitudes = np.array(is_equality, bool), abs(weights)
    term_counts = np.diff(weights.indptr)
    # Changing one summand of an unweighted total changes it by 1, so single-site moves suffice unless it is fixed.
    has_unequal_weights = ~np.isclose(magnitudes.max(axis=1).toarray() * term_counts, magnitudes.sum(axis=1))
    rows = np.flatnonzero((term_counts > 1) & (is_fixed_form | has_unequal_weights))
    row_hashes = weights[rows] @ np.random.default_rng(0).random(len(integer_mask))
    totals = np.where(is_fixed_form, -forms.offsets, np.nan)
    totals[forms.form_indices[~is_kept]] = np.nan
    rows = rows[find_distinct_rows([row_hashes, is_fixed_form[rows], totals[rows]], len(rows))[0]]
    return LinearForms(weights[rows], is_fixed_form[rows], totals[rows])


def _find_operands(expr: Expr) -> Iterator[tuple[tuple[Expr, ...], bool]]:
    """Yield each operand of a nonlinear operation in `expr`, or both sides of an equality, and which it is."""
    children = get_children(expr)
    if isinstance(expr, LogDensity) and expr.distribution.family.observable_function is ObservableFunction.SUM:
        yield (expr.distribution.args[0], expr.value), True
    elif isinstance(expr, Call) and expr.function.name in ("equals", "==") and expr.args[0].shape == expr.args[1].shape:
        yield expr.args, True
    elif not is_linear(expr) and not isinstance(expr, Ref | FlatAccess):
        yield from (((child,), False) for child in children if is_linear(child))
    for child in children:
        yield from _find_operands(child)


def solve_equalities(
    weights: sparse.csr_array, totals: np.ndarray, bounds: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray | None, bool]:
    """Return integers `x` near `target` with `weights @ x == totals`, or None, and whether the search was complete.

    `bounds` holds the lower and the upper bounds of `x`.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp

    if (bounds[0] > bounds[1]).any():
        return None, True
    if len(target) > MAX_LATTICE_NODE_COUNT:
        return None, False
    # The variables are the increases and the decreases. Larger counts vary more, so they cost less to change.
    target = np.clip(np.rint(target), np.ceil(bounds[0]), np.floor(bounds[1]))
    residuals = totals - weights @ target
    result = milp(
        np.tile((1 + abs(target)) ** -0.5, 2),
        integrality=1,
        bounds=Bounds(0, np.concatenate([bounds[1] - target, target - bounds[0]])),
        constraints=LinearConstraint(sparse.hstack([weights, -weights]), residuals, residuals),
        # With presolve, HiGHS writes debugging text to standard output.
        options={"presolve": False, "node_limit": MAX_SEARCH_NODE_COUNT, "mip_rel_gap": MAX_RELATIVE_GAP},
    )
    if result.x is None:
        return None, result.status == INFEASIBLE_STATUS
    increases, decreases = np.rint(result.x).reshape(2, -1)
    return target + increases - decreases, True


def compute_lattice_basis(matrix: np.ndarray) -> np.ndarray:
    """Return short rows that generate all integer `v` with `matrix @ v == 0`, or no rows if they are too long."""
    basis = np.eye(matrix.shape[1])
    for row in matrix:
        if not len(basis):
            break
        residuals = basis @ _scale_to_integers(row)
        # Euclid's algorithm, by unimodular row operations, leaves a single vector that changes this total.
        while len(changing_rows := np.flatnonzero(residuals)) > 1:
            pivot = changing_rows[np.argmin(abs(residuals[changing_rows]))]
            quotients = np.rint(residuals / residuals[pivot])
            quotients[pivot] = 0
            residuals -= quotients * residuals[pivot]
            basis -= quotients[:, None] * basis[pivot]
        if abs(basis).max() > MAX_BASIS_ENTRY:
            return basis[:0]
        if len(changing_rows):
            basis = _shorten_rows(basis[residuals == 0])
    return basis


def _scale_to_integers(row: np.ndarray) -> np.ndarray:
    """Return a multiple of `row` with integer entries, rounding each ratio to a fraction."""
    values, value_indices = np.unique(row / abs(row).max(), return_inverse=True)
    fractions = [Fraction(value).limit_denominator(MAX_DENOMINATOR**2) for value in values]
    multiplier = min(lcm(*(fraction.denominator for fraction in fractions)), MAX_BASIS_ENTRY)
    integers = [round(fraction * multiplier) for fraction in fractions]
    return np.array(integers, float)[value_indices] / gcd(*integers)


def _shorten_rows(basis: np.ndarray) -> np.ndarray:
    """Subtract multiples of the rows from each other for as long as any row gets shorter (pairwise reduction)."""
    while True:
        gram = basis @ basis.T
        np.fill_diagonal(quotients := np.rint(gram / gram.diagonal()), 0)  # a tie rounds to 0
        if not quotients.any():
            return basis
        for pivot in np.flatnonzero(quotients.any(axis=0)):
            pivot_quotients = np.rint(basis @ basis[pivot] / (basis[pivot] @ basis[pivot]))
            pivot_quotients[pivot] = 0
            basis -= pivot_quotients[:, None] * basis[pivot]
