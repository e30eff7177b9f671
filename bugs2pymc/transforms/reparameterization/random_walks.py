"""Reparameterize a short random walk, of any order, in the singular vectors of its innovations.

The innovations of `x` are `A x + b`, with a constant matrix `A` and independent normal priors of precision `tau`. For
`A = U S V'`, the coordinates `u = V' x + S⁻¹ U' b` are independent normals too, of precision `tau S²`. Unlike the
innovations, they stay almost independent given data on `x`, so partial non-centering removes the funnel for each.
"""

from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.affine import AffineForms, build_affine_forms, build_elementwise_term
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.editing import (
    build_distribution_call,
    build_potential,
    count_rows,
    filter_rows,
    group_indices_by_key,
    rebind_counters,
)
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.lazy_imports import csgraph
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram, build_recomputation

MIN_MEAN_SERIES_LENGTH = 6  # in elements; heuristic: shorter series and shallow hierarchies mix well as they are
MAX_WALK_LENGTH = 100  # in elements; heuristic: the basis is dense, so a sparse factor is cheaper for a longer walk
MAX_INITIAL_FRACTION = 0.4  # heuristic: the elements with another prior, such as the first ones, are not non-centered
MIN_SINGULAR_VALUE_RATIO = 1e-7  # keeps 9 digits of the smallest; an explosive recurrence falls below it


@dataclass(frozen=True, eq=False)
class _Walk:
    """`weights` holds the precision over `tau` of each row of `statements`, or 0 if the row is no innovation."""

    statements: list[Stochastic]
    tau: Expr
    weights: np.ndarray


def rotate_random_walks(graph: Graph) -> Rewrite | None:
    recurrent_names = dict.fromkeys(
        statement.target.name
        for component in schedule_statements(graph)
        if component.levels is not None and max(map(np.max, component.levels)) >= MIN_MEAN_SERIES_LENGTH - 2
        for statement in component.statements
        if isinstance(statement, Stochastic) and statement.role is Role.LATENT and _is_normal(statement)
    )
    source_graph, definitions, forward_statements = graph, [], []
    for name in recurrent_names:
        if (walk := _match_walk(graph, name)) and (result := _rotate_walk(graph, walk)):
            graph, definition, forward_statement = result
            definitions.append(definition)
            forward_statements.append(forward_statement)
    if not definitions:
        return None
    names = format_name_list(definition.target.name for definition in definitions)
    return Rewrite(
        graph,
        (f"sampled in the eigenvectors of their random-walk prior: {names}",),
        build_recomputation(graph, definitions),
        StatementProgram(replace(source_graph, arrays=graph.arrays), tuple(forward_statements)),
        has_dense_basis=True,
    )


def _is_normal(statement: Stochastic) -> bool:
    family = statement.distribution.family
    return family.is_normal and family.has_precision and not family.is_log_scale


def _is_unconstrained_scalar(statement: Stochastic) -> bool:
    distribution, support = statement.distribution, statement.distribution.family.support
    is_restricted = distribution.is_bounded or distribution.family.is_discrete or statement.target.shape
    return not is_restricted and (support.lower, support.upper) == (-np.inf, np.inf)


def _match_walk(graph: Graph, name: str) -> _Walk | None:
    """Return the latent rows of the array `name`, if most are normal with multiples of one random precision."""
    statements = [statement for statement in graph.get_stochastic(Role.LATENT) if statement.target.name == name]
    row_counts = [statement.iterations.row_count for statement in statements]
    if sum(row_counts) > MAX_WALK_LENGTH or not all(map(_is_unconstrained_scalar, statements)):
        return None
    precisions = [s.distribution.args[1] if _is_normal(s) else make_scalar(0) for s in statements]
    tau = precisions[np.argmax(row_counts)]
    weights = np.repeat([float(precision is tau) for precision in precisions], row_counts)
    forms = build_affine_forms(graph, len(weights), map(build_elementwise_term, precisions, _number_rows(statements)))
    is_multiple = ((forms.term_counts == 1) & (forms.offsets == 0))[forms.form_indices] & (forms.weights > 0)
    if forms.graph is graph and is_multiple.any():
        terms = np.flatnonzero(is_multiple & (forms.element_ids == np.bincount(forms.element_ids).argmax()))
        if len(terms):
            tau = FlatAccess(forms.array_names[forms.array_indices[terms[0]]], forms.flat_indices[terms[:1]])
            weights = np.bincount(forms.form_indices[terms], forms.weights[terms], len(weights))
    if isinstance(tau, Const) or count_rows(tau) > 1 or (weights == 0).mean() > MAX_INITIAL_FRACTION:
        return None
    return _Walk(statements, rebind_counters(tau, IterationSpace()), weights)


def _number_rows(statements: list[Stochastic]) -> list[np.ndarray]:
    """Return consecutive indices for the rows of each of `statements`."""
    stops = np.cumsum([statement.iterations.row_count for statement in statements])
    return np.split(np.arange(stops[-1]), stops[:-1])


def _build_residuals(graph: Graph, walk: _Walk) -> AffineForms:
    """Return each row's deviation from its mean, in units of `tau`; 0 for a row that is no innovation."""
    terms = [
        build_elementwise_term(expr, rows, sign * np.sqrt(walk.weights[rows]))
        for statement, rows in zip(walk.statements, _number_rows(walk.statements), strict=True)
        if walk.weights[rows].any()
        for expr, sign in ((statement.target, 1), (statement.distribution.args[0], -1))
    ]
    return build_affine_forms(graph, len(walk.weights), terms)


def _rotate_walk(graph: Graph, walk: _Walk) -> tuple[Graph, Deterministic, Deterministic] | None:
    """Return the new graph, its definition of the walk and the inverse of that; None unless the walk is linear."""
    name, is_innovation = walk.statements[0].target.name, walk.weights > 0
    elements = FlatAccess(name, np.concatenate([statement.target.flat_indices for statement in walk.statements])[None])
    forms = _build_residuals(graph, walk)
    if forms.graph is not graph:
        return None
    # The residuals are `matrix @ elements + forms.offsets`, plus a matrix product for each of the other arrays.
    matrix, other_terms = np.zeros((len(walk.weights),) * 2), []
    is_element = np.isin(forms.flat_indices, elements.flat_indices)
    is_element &= forms.array_indices == forms.array_names.index(name)
    for array_index, terms in group_indices_by_key(np.where(is_element, -1, forms.array_indices)):
        flat_indices = elements.flat_indices[0] if array_index < 0 else np.unique(forms.flat_indices[terms])
        coefficients = np.zeros((len(matrix), len(flat_indices)))
        columns = (forms.flat_indices[terms, None] == flat_indices).argmax(axis=1)
        coefficients[forms.form_indices[terms], columns] = forms.weights[terms]
        if array_index < 0:
            matrix = coefficients
        else:
            other_terms.append((coefficients, FlatAccess(forms.array_names[array_index], flat_indices[None])))
    labels = csgraph.connected_components(matrix != 0, directed=False)[1]
    if len(labels) < MIN_MEAN_SERIES_LENGTH * (labels.max() + 1):
        return None
    if find_ancestors(graph, [walk.tau, *(access for _, access in other_terms)]).intersects(elements):
        return None
    singular_values, basis = _compute_basis(matrix, labels, int(is_innovation.sum()))
    if not singular_values[-1] > MIN_SINGULAR_VALUE_RATIO * singular_values[0]:
        return None
    pseudoinverse = np.linalg.pinv(matrix[is_innovation])
    shift: Expr = Const(np.matvec(pseudoinverse, forms.offsets[None, is_innovation]))
    for coefficients, access in other_terms:
        shift = build_call("+", shift, _multiply_matrix(pseudoinverse @ coefficients[is_innovation], access))

    array = Array(graph.make_unique_name(f"{name}.eigen"), np.full(len(basis), np.nan))
    coordinates = FlatAccess(array.name, np.arange(array.size)[None])
    template = walk.statements[-1]
    definition = Deterministic(
        iterations=IterationSpace(),
        syntax_node=template.syntax_node,
        target=elements,
        value=build_call("-", _multiply_matrix(basis.T, coordinates), shift),
    )
    forward_statement = Deterministic(
        iterations=IterationSpace(),
        target=coordinates,
        value=_multiply_matrix(basis, build_call("+", elements, shift)),
    )
    replacements = _replace_priors(walk, array.name, singular_values)
    replacements[template].append(definition)
    return graph.replace_statements(replacements, array), definition, forward_statement


def _compute_basis(matrix: np.ndarray, labels: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `rank` largest singular values, and all right singular vectors as rows, each within one series.

    Series with equal priors have equal singular values, so a single decomposition would mix them arbitrarily.
    """
    singular_values, basis = np.zeros(len(matrix)), np.zeros(matrix.shape)
    for _, indices in group_indices_by_key(labels):
        _, singular_values[indices], basis[np.ix_(indices, indices)] = np.linalg.svd(matrix[np.ix_(indices, indices)])
    order = np.argsort(-singular_values, kind="stable")
    return singular_values[order[:rank]], basis[order]


def _multiply_matrix(matrix: np.ndarray, vector: Expr) -> Expr:
    return build_call("matvec", Const(matrix[None]), vector)


def _replace_priors(walk: _Walk, name: str, singular_values: np.ndarray) -> dict[Statement, list[Statement]]:
    """Return the densities of the coordinates in the array `name`. Those beyond `singular_values` are flat."""
    replacements: dict[Statement, list[Statement]] = {
        statement: [
            build_potential(initial, initial.log_density, "prior", "the density of the initial values")
            for initial in filter_rows(statement, walk.weights[rows] == 0)
        ]
        for statement, rows in zip(walk.statements, _number_rows(walk.statements), strict=True)
    }
    template, precision = walk.statements[-1], build_call("*", walk.tau, Const(singular_values**2))
    priors = build_distribution_call("dnorm", make_scalar(0), precision), build_distribution_call("dflat")
    for prior, indices in zip(priors, np.split(np.arange(len(walk.weights)), [len(singular_values)]), strict=True):
        if len(indices):
            replacements[template].append(
                replace(
                    template,
                    iterations=IterationSpace(len(indices)),
                    target=FlatAccess(name, indices),
                    distribution=prior,
                    split_source=None,
                    note="in the eigenvectors of its precision",
                )
            )
    log_constant = np.log(walk.weights[walk.weights > 0]).sum() / 2 - np.log(singular_values).sum()
    replacements[template].append(
        build_potential(
            replace(template, iterations=IterationSpace()), make_scalar(log_constant), "constant", "its normalization"
        )
    )
    return replacements
