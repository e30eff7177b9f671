"""Latent statements whose conditional distribution is normal, gamma, beta, Dirichlet or Wishart."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

import numpy as np

from bugs2pymc.analysis.affine import build_elementwise_term
from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.analysis.linear_terms import LinearTerm, expand_linear_terms, list_index_offsets
from bugs2pymc.analysis.node_rows import NO_ROW, number_rows
from bugs2pymc.analysis.reachability import Reachability, find_descendants, is_deterministic
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.analysis.value_properties import IntegerPredicate
from bugs2pymc.ir.editing import filter_rows, get_density_statements
from bugs2pymc.ir.expressions import Expr, FlatAccess, LogDensity, Ref, Take, make_scalar
from bugs2pymc.ir.graph import Graph, IterationSpace, Potential, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call

# The families of conditional distributions, by their names in the library's `conjugate_priors`.
NORMAL, GAMMA, BETA, DIRICHLET, WISHART = "dnorm", "dgamma", "dbeta", "ddirch", "dwish"


@dataclass(frozen=True, eq=False)
class NormalTerms:
    """Normal log densities of `residual`, a value minus its mean. `terms` give its entries as linear in the nodes."""

    statement: Stochastic
    residual: Expr
    precision: Expr
    terms: list[LinearTerm]


@dataclass(frozen=True, eq=False)
class ChildStatistics:
    """Each row adds `statistics` to the parameters of the node in its first entry of `terms`.

    The coefficient of the node multiplies a gamma's rate, and both shapes of a beta. A Dirichlet's child may instead
    add 1 at the one-based index `category`.
    """

    iterations: IterationSpace
    statistics: tuple[Expr, ...]
    terms: list[LinearTerm]
    entry_count: int
    category: Expr | None = None


@dataclass(frozen=True, eq=False)
class ConjugatePair:
    """The conditional distribution of each row of `statement`, between `lower` and `upper`."""

    statement: Stochastic
    family_name: str
    lower: Expr
    upper: Expr
    normal_terms: tuple[NormalTerms, ...] = ()  # the prior is one of them
    prior_params: tuple[Expr, ...] = ()
    children: tuple[ChildStatistics, ...] = ()


class _MismatchError(Exception):
    """The conditional distribution is not of the family that was tried."""


def find_conjugate_pair(graph: Graph, statement: Stochastic) -> ConjugatePair | None:
    """Return the conditional distribution of the latent `statement`, or None if some child is not conjugate to it."""
    priors = list(_list_prior_families(statement))
    if not priors or not graph.compute_unknown_mask(statement.target).all():
        return None
    dependents = find_descendants(graph, [statement.target], is_deterministic)
    bounds = _build_bounds(statement)
    for family_name, prior_params in priors:
        try:
            if family_name == NORMAL:
                return ConjugatePair(statement, NORMAL, *bounds, _match_normal(graph, [statement], dependents))
            if not dependents.row_masks[statement].any():
                children = tuple(
                    _match_child(graph, statement, family_name, reader, dependents)
                    for reader in _list_readers(graph, dependents, [])
                )
                return ConjugatePair(statement, family_name, *bounds, (), prior_params, children)
        except _MismatchError:
            continue
    return None


def _to_expr(value: Expr | float) -> Expr:
    return make_scalar(value) if isinstance(value, int | float) else value


def _call_function(name: str, *args: Expr | float) -> Expr:
    return build_call(name, *map(_to_expr, args))


def _list_prior_families(statement: Stochastic) -> Iterator[tuple[str, tuple[Expr, ...]]]:
    """Yield each family that contains the prior, with its parameters there."""
    family, args = statement.distribution.family, statement.distribution.args
    if family.is_discrete or (statement.target.shape and statement.distribution.is_bounded):
        return
    if family.is_normal:
        yield NORMAL, ()
    elif family.gamma_params:
        yield GAMMA, tuple(map(_to_expr, family.gamma_params(_call_function, *args)))
    elif family.name in (BETA, DIRICHLET, WISHART):
        yield family.name, args
    elif (family.is_flat or family.is_uniform) and not statement.target.shape:
        lower, upper = compute_constant_bounds(statement)
        yield NORMAL, ()
        if (lower >= 0).all():
            yield GAMMA, (make_scalar(1), make_scalar(0))
            if (upper <= 1).all():
                yield BETA, (make_scalar(1), make_scalar(1))


def _build_bounds(statement: Stochastic) -> tuple[Expr, Expr]:
    distribution = statement.distribution
    family = distribution.family
    args = {param.name: arg for param, arg in zip(family.params, distribution.args, strict=True)}
    lower, upper = (
        reduce(partial(build_call, selector), [_to_expr(args.get(limit, limit)), *filter(None, [bound])])  # type: ignore[arg-type]
        for selector, limit, bound in (
            ("pmax", family.support.lower, distribution.lower),
            ("pmin", family.support.upper, distribution.upper),
        )
    )
    return lower, upper


def _list_readers(graph: Graph, dependents: Reachability, excluded: list[Stochastic]) -> Iterator[Stochastic]:
    """Yield the dependent rows of the density's statements, whose normalizing constants must have a closed form."""
    for statement in get_density_statements(graph):
        for rows in filter_rows(statement, dependents.row_masks[statement]):
            reader = _to_stochastic(rows, dependents) if isinstance(rows, Potential) else rows
            if reader.distribution.is_bounded and reader.distribution.is_normalized:
                raise _MismatchError
            if statement not in excluded:
                yield reader


def _to_stochastic(potential: Potential, dependents: Reachability) -> Stochastic:
    """Return the relation whose density is `potential`, as in a recurrence, where the values are declared as flat."""
    density = potential.value
    if not (isinstance(density, LogDensity) and isinstance(target := density.value, Ref | FlatAccess)):
        raise _MismatchError
    distribution = density.distribution
    if dependents.intersects(target) and (distribution.is_bounded or not distribution.family.is_normal):
        raise _MismatchError
    return Stochastic(target=target, distribution=distribution, role=Role.LATENT, iterations=potential.iterations)


def _expand_entries(graph: Graph, statement: Stochastic, expr: Expr, dependents: Reachability) -> list[LinearTerm]:
    form_indices = np.arange(statement.iterations.row_count * prod(expr.shape))
    terms = expand_linear_terms(graph, [build_elementwise_term(expr, form_indices)], dependents, allows_selection=True)
    if terms is None:
        raise _MismatchError
    return terms


def _match_normal(graph: Graph, statements: list[Stochastic], dependents: Reachability) -> tuple[NormalTerms, ...]:
    priors = [statement for statement in statements if statement.distribution.family.is_normal]
    results = []
    for reader in (*priors, *_list_readers(graph, dependents, priors)):
        distribution = reader.distribution
        location_scale = distribution.family.location_scale
        if not (location_scale and location_scale.is_normal) or any(map(dependents.intersects, reader.inputs[1:])):
            raise _MismatchError
        mean, scale = distribution.args
        value = build_call("log", reader.target) if location_scale.is_log_scale else reader.target
        residual = build_call("-", value, mean)
        terms = [term for term in _expand_entries(graph, reader, residual, dependents) if term.variable]
        precision = scale if distribution.family.has_precision else build_call("inverse", scale)
        results.append(NormalTerms(reader, residual, precision, terms))
    if not any(density.terms for density in results):
        raise _MismatchError
    return tuple(results)


def _match_child(
    graph: Graph, statement: Stochastic, family_name: str, child: Stochastic, dependents: Reachability
) -> ChildStatistics:
    family, args = child.distribution.family, child.distribution.args
    dependent_indices = [index for index, operand in enumerate(child.inputs) if dependents.intersects(operand)]
    if len(dependent_indices) != 1 or dependent_indices[0] >= len(args):
        raise _MismatchError
    if family.conjugate_priors.get(family.params[dependent_indices[0]].name) != family_name:
        raise _MismatchError
    param = args[dependent_indices[0]]
    terms, entry_count = _expand_entries(graph, child, param, dependents), prod(param.shape)
    form_indices = np.sort(np.concatenate([np.empty(0, np.intp), *(term.form_indices for term in terms)]))
    # Each entry must be one node times a coefficient.
    if not np.array_equal(form_indices, np.arange(child.iterations.row_count * entry_count)) or not all(
        term.variable and (family_name == GAMMA or _has_indicator_coefficient(graph, term)) for term in terms
    ):
        raise _MismatchError
    if param.shape and not _reads_entire_rows(graph, statement, terms, entry_count):
        raise _MismatchError
    if family.is_categorical:
        return ChildStatistics(child.iterations, (), terms, entry_count, child.target)
    return ChildStatistics(child.iterations, _build_statistics(family_name, child), terms, entry_count)


def _build_statistics(family_name: str, child: Stochastic) -> tuple[Expr, ...]:
    family, args, value = child.distribution.family, child.distribution.args, child.target
    if family_name == GAMMA and family.gamma_statistics:
        return tuple(map(_to_expr, family.gamma_statistics(_call_function, value, *args)))
    if family_name == BETA and (family.has_trial_count or family.is_bernoulli):
        return value, _call_function("-", args[1] if family.has_trial_count else 1, value)
    if family_name == DIRICHLET and family.has_fixed_total:
        return (value,)
    if family_name == WISHART and family.is_normal:
        residual = build_call("-", value, args[0])
        return build_call("*", *(Take(residual, indices) for indices in np.indices(args[1].shape))), make_scalar(1)
    raise _MismatchError


def _has_indicator_coefficient(graph: Graph, term: LinearTerm) -> bool:
    """Return whether the coefficient is always 0 or 1, as in `dbern(z[i] * p)`."""
    ranges = [compute_value_range(factor.expr, graph) for factor in term.factors]
    return (
        bool((term.weights == 1).all())
        and all(lower >= 0 and upper <= 1 for lower, upper in ranges)
        and all(IntegerPredicate(graph)(factor.expr) for factor in term.factors)
    )


def _reads_entire_rows(graph: Graph, statement: Stochastic, terms: list[LinearTerm], entry_count: int) -> bool:
    """Return whether each child reads the elements of one row of `statement` in order, or of none, at any index."""
    node_rows, targets = (
        number_rows(graph, [statement])[statement.target.name],
        statement.target.get_candidate_indices(),
    )
    if targets.shape[1] != entry_count:
        return False
    for term in terms:
        assert isinstance(term.variable, FlatAccess)
        order = np.argsort(term.form_indices)
        if term.factors or len(order) % entry_count:
            return False
        forms, elements = (
            array[order].reshape(-1, entry_count) for array in (term.form_indices, term.variable.flat_indices)
        )
        if (forms != forms[:, :1] // entry_count * entry_count + np.arange(entry_count)).any():
            return False
        elements = np.unique(elements, axis=0)
        if (access := term.indexed_access) and isinstance(access.expr, Ref):
            if np.ptp(access.row_indices[order].reshape(-1, entry_count), axis=1).any():
                return False
            elements = (elements + list_index_offsets(access.expr)[:, None, None]).reshape(-1, entry_count)
        elements = elements[(node_rows[elements] != NO_ROW).any(axis=1)]
        if (targets[node_rows[elements[:, 0]]] != elements).any():
            return False
    return True
