"""Split `x ~ distribution` into a flat declaration of `x` and a potential for its density."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import (
    build_constant,
    build_distribution_call,
    build_potential,
    enumerate_entries,
    find_definitions,
    is_fixed_access,
    select_entries,
)
from bugs2pymc.ir.expressions import Const, DistributionCall, Expr, FlatAccess, LogDensity, Ref, make_scalar
from bugs2pymc.ir.graph import Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.transforms.bounds import Side, add_bound
from bugs2pymc.transforms.rewrite import Rewrite


def has_unconstrained_elements(distribution: DistributionCall) -> bool:
    return not distribution.family.out_dims or distribution.family.has_unconstrained_elements


def split_density(
    statement: Stochastic,
    graph: Graph,
    description: str,
    is_excluded_bound: Callable[[Expr], bool] = lambda bound: False,
) -> list[Statement]:
    """Return flat declarations of the unknown elements of `statement`, and a potential for its density.

    The declarations keep the support and the bounds, except those for which `is_excluded_bound` is true.
    """
    if not statement.target.shape:
        declarations = _declare_flat_scalars(statement, is_excluded_bound)
    elif has_unconstrained_elements(statement.distribution) or statement.distribution.family.is_discrete:
        declarations = declare_flat_elements(statement, graph.compute_unknown_mask(statement.target), is_excluded_bound)
    else:
        return _split_with_placeholder_prior(statement, description)
    statements: list[Statement] = list(declarations)
    if not statement.distribution.family.is_flat or any(map(is_excluded_bound, statement.inputs)):
        statements.append(build_potential(statement, statement.log_density, "density", description))
    return mark_split_statements(statements, statement, description)


def mark_split_statements(statements: list[Statement], source: Stochastic, description: str) -> list[Statement]:
    """Return `statements`, marked as together equivalent to `source`."""
    return [replace(statement, note=description, split_source=source) for statement in statements]


def merge_density(graph: Graph) -> Rewrite | None:
    """Invert `split_density`, unless a later transform has changed the declarations."""
    replacements: dict[Statement, list[Statement]] = {}
    for potential in graph.statements:
        if not (
            isinstance(potential, Potential) and potential.split_source and isinstance(potential.value, LogDensity)
        ):
            continue
        target = potential.value.value
        if not (isinstance(target, Ref | FlatAccess) and is_fixed_access(target)):
            continue
        element_counts = {
            statement: len(rows)
            for statement, _, rows in find_definitions(graph, target.name, target.flat_indices.ravel())
        }
        is_unmodified = all(
            statement.split_source is potential.split_source
            and statement not in replacements
            and element_count == statement.target.flat_indices.size
            for statement, element_count in element_counts.items()
        )
        if is_unmodified and any(
            isinstance(statement, Stochastic) and statement.distribution.family.is_flat for statement in element_counts
        ):
            replacements |= {statement: [] for statement in element_counts}
            merged_statement = Stochastic(
                target=target,
                distribution=potential.value.distribution,
                role=Role.LATENT,
                iterations=potential.iterations,
            )
            replacements[potential] = [replace(merged_statement, syntax_node=potential.syntax_node)]
    return Rewrite(graph.replace_statements(replacements)) if replacements else None


def _build_flat_distribution(distribution: DistributionCall) -> DistributionCall:
    return build_distribution_call("dflat.whole" if distribution.family.is_discrete else "dflat")


def _declare_flat_scalars(statement: Stochastic, is_excluded_bound: Callable[[Expr], bool]) -> list[Stochastic]:
    """Declare scalar flat nodes. Non-constant bounds apply to all rows first; constant bounds then split the rows."""
    declaration = replace(statement, distribution=_build_flat_distribution(statement.distribution))
    for side in Side:
        for bound in (side.get_bound(statement.distribution), side.get_support_argument(statement.distribution)):
            if bound is not None and not isinstance(bound, Const) and not is_excluded_bound(bound):
                (declaration,) = add_bound(declaration, side, bound)
    return apply_constant_bounds(declaration, *compute_constant_bounds(statement))


def apply_constant_bounds(statement: Stochastic, lower: np.ndarray, upper: np.ndarray) -> list[Stochastic]:
    """Apply `lower` and `upper` to `statement`, splitting its rows by which bounds are finite."""
    statements = []
    finiteness_codes = np.isfinite(lower) + 2 * np.isfinite(upper)
    for finiteness_code in np.unique(finiteness_codes):
        rows = np.flatnonzero(finiteness_codes == finiteness_code)
        subset = statement if len(rows) == statement.iterations.row_count else statement.select_rows(rows)
        for side, bound in ((Side.LOWER, lower), (Side.UPPER, upper)):
            (subset,) = add_bound(subset, side, build_constant(bound[rows]))
        statements.append(subset)
    return statements


def declare_flat_elements(
    statement: Stochastic, element_mask: np.ndarray, is_excluded_bound: Callable[[Expr], bool]
) -> list[Stochastic]:
    """Declare scalar flat nodes for the elements of a vector statement in `element_mask`, shaped (rows, entries)."""
    rows, entries = (
        indices[element_mask.ravel()]
        for indices in enumerate_entries(statement.iterations.row_count, statement.target.shape)
    )
    distribution = _build_flat_distribution(statement.distribution)
    if statement.distribution.family.is_discrete:
        distribution = replace(distribution, lower=make_scalar(0), is_normalized=False)
    target = FlatAccess(statement.target.name, statement.target.get_candidate_indices()[rows, entries])
    statements = [
        replace(
            statement,
            target=target,
            distribution=distribution,
            iterations=replace(statement.iterations.select_rows(rows), counters={}, loops=()),
        )
    ]
    for side in Side:
        bound = side.get_bound(statement.distribution)
        if bound is not None and not is_excluded_bound(bound):
            sort_order = np.argsort(target.flat_indices)
            previous_statements, statements = statements, []
            for declaration in previous_statements:
                element_indices = sort_order[
                    np.searchsorted(target.flat_indices, declaration.target.flat_indices, sorter=sort_order)
                ]
                for member_indices, scalar_bound in select_entries(
                    bound, rows[element_indices], entries[element_indices]
                ):
                    statements += add_bound(declaration.select_rows(member_indices), side, scalar_bound)
    return statements if len(rows) else []


def _split_with_placeholder_prior(statement: Stochastic, description: str) -> list[Statement]:
    """Declare a node that has no flat form with constant parameters; the potential subtracts that density."""

    def build_placeholder_argument(arg: Expr) -> Expr:
        if isinstance(arg, Const):
            return arg
        if not arg.shape:
            return make_scalar(statement.target.shape[0] + 1)  # valid as a precision and as degrees of freedom
        return Const((np.eye(arg.shape[0]) if len(arg.shape) == 2 else np.ones(arg.shape))[None])

    placeholder_prior = DistributionCall(
        statement.distribution.family, tuple(map(build_placeholder_argument, statement.distribution.args))
    )
    correction = build_call("-", statement.log_density, LogDensity(placeholder_prior, statement.target))
    return [
        replace(statement, distribution=placeholder_prior, note=description),
        build_potential(statement, correction, "density", description),
    ]
