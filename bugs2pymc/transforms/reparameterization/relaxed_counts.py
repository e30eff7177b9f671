"""Dequantization: each latent count becomes the nearest integer to a real node, which NUTS can update.

The real node is flat, so every count keeps its exact probability. `native/relaxation.py` supplies the gradient.
"""

from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.reachability import find_ancestors, find_descendants, is_deterministic
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import build_distribution_call, build_potential, format_target_names
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    Ref,
    make_scalar,
    map_children,
    walk_expressions,
)
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_node
from bugs2pymc.library.relaxation import DEQUANTIZE, KEEP_POSITIVE, RELAXED_DENSITIES, RELAXED_ROUND, SELECT_EXACT
from bugs2pymc.transforms.density_splitting import apply_constant_bounds
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram, build_recomputation

MIN_RELAXED_VALUE_COUNT = 12  # heuristic: a node with fewer values is cheap to marginalize, and coarse to relax
RELAXATION_NOTE = "a count as a rounded real number"


def find_relaxable_counts(graph: Graph) -> list[Stochastic]:
    """Return the statements of latent counts that have a smooth surrogate and index no array."""
    statements = [statement for statement in graph.get_stochastic(Role.LATENT) if _has_surrogate(statement)]
    if not statements:
        return []
    expressions = walk_expressions(*(expr for statement in graph.statements for expr in statement.inputs))
    indices = [expr.indices[axis] for expr in expressions if isinstance(expr, Ref) for axis in expr.random_axes]
    index_ancestors = find_ancestors(graph, indices, is_deterministic)
    return [statement for statement in statements if not index_ancestors.intersects(statement.target)]


def _has_surrogate(statement: Stochastic) -> bool:
    distribution = statement.distribution
    if distribution.family.is_categorical:
        if distribution.is_bounded or not isinstance(distribution.args[0], Const):
            return False
    elif distribution.family not in RELAXED_DENSITIES:
        return False
    if distribution.is_normalized and _has_random_bounds(distribution):
        return False
    lower, upper = _compute_integer_bounds(statement)
    return bool((upper - lower).max() >= MIN_RELAXED_VALUE_COUNT and (lower <= upper).all())


def _has_random_bounds(distribution: DistributionCall) -> bool:
    return not all(isinstance(bound, Const | None) for bound in (distribution.lower, distribution.upper))


def _compute_integer_bounds(statement: Stochastic) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = compute_constant_bounds(statement)
    return np.ceil(lower), np.floor(upper)


def relax_counts(graph: Graph) -> Rewrite | None:
    if not (counts := find_relaxable_counts(graph)):
        return None
    replacements: dict[Statement, list[Statement]] = {}
    forward_statements, count_definitions = [], []
    for statement in counts:
        graph, real_target = _add_array(graph, statement, "relaxed")
        graph, count_target = _add_array(graph, statement, "rounded")
        lower, upper = _compute_integer_bounds(statement)
        declaration = replace(
            statement,
            target=real_target,
            distribution=build_distribution_call("dflat"),
            note=RELAXATION_NOTE,
            split_source=statement,
        )
        count_definitions.append(_define(statement, statement.target, Call(KEEP_POSITIVE, (count_target,))))
        forward_statements.append(_define(statement, real_target, statement.target))
        replacements[statement] = [
            *apply_constant_bounds(declaration, lower - 0.5, upper + 0.5),
            _define(statement, count_target, Call(DEQUANTIZE, (real_target,))),
            count_definitions[-1],
            build_potential(statement, _build_count_density(statement, count_target), "density", RELAXATION_NOTE),
        ]
    descendants = find_descendants(graph, [statement.target for statement in counts], is_deterministic)
    for statement in graph.get_stochastic(Role.OBSERVED):
        if statement.distribution.family.has_trial_count and descendants.intersects(statement.distribution.args[1]):
            potential = build_potential(statement, statement.log_density, "density", RELAXATION_NOTE)
            replacements[statement] = [replace(potential, split_source=statement)]

    def relax_expression(expr: Expr) -> Expr:
        if isinstance(expr, Const):
            return expr
        expr = map_children(expr, relax_expression)
        if isinstance(expr, Call) and expr.function.name == "round":
            return replace(expr, function=RELAXED_ROUND)
        if isinstance(expr, LogDensity) and not expr.distribution.is_bounded and descendants.intersects(expr):
            function = RELAXED_DENSITIES.get(expr.distribution.family)
            return Call(function, (expr.value, *expr.distribution.args)) if function else expr
        return expr

    relaxed_graph = graph.replace_statements(replacements)
    relaxed_graph = replace(
        relaxed_graph,
        statements=tuple(
            statement if statement in count_definitions else statement.map_inputs(relax_expression)
            for statement in relaxed_graph.statements
        ),
    )
    return Rewrite(
        relaxed_graph,
        (f"{format_target_names(counts)}: dequantized, so that NUTS moves the counts jointly with the parameters",),
        build_recomputation(relaxed_graph, count_definitions),
        StatementProgram(graph, tuple(forward_statements)),
    )


def _add_array(graph: Graph, statement: Stochastic, suffix: str) -> tuple[Graph, FlatAccess]:
    """Return `graph` with a new array that has an element for each row of `statement`, and the access to it."""
    row_count, name = statement.iterations.row_count, graph.make_unique_name(f"{statement.target.name}_{suffix}")
    return graph.replace_statements({}, Array(name, np.full(row_count, np.nan))), FlatAccess(name, np.arange(row_count))


def _define(statement: Stochastic, target: Ref | FlatAccess, value: Expr) -> Deterministic:
    return Deterministic(target=target, value=value, iterations=statement.iterations, syntax_node=statement.syntax_node)


def _build_count_density(statement: Stochastic, count: Expr) -> Expr:
    """Return the log density of `count`, without a test of constant bounds: the real node's own bounds enforce them."""
    distribution = statement.distribution
    if distribution.family.is_categorical:
        (weights,) = distribution.args
        assert isinstance(weights, Const)
        return Call(SELECT_EXACT, (LogDensity(distribution, count), _fit_quadratic(weights.value, count)))
    density = Call(RELAXED_DENSITIES[distribution.family], (count, *distribution.args))
    if distribution.is_bounded and distribution.is_normalized:
        return build_call("-", density, fold_node(LogMass(distribution)))
    if _has_random_bounds(distribution):  # such as those that an observed binomial implies for its size
        mask = LogDensity(build_distribution_call("dflat", lower=distribution.lower, upper=distribution.upper), count)
        return build_call("+", density, Call(SELECT_EXACT, (mask, make_scalar(0))))
    return density


def _fit_quadratic(weights: np.ndarray, count: Expr) -> Expr:
    """Return a quadratic in `count` that is fitted to the log probabilities in each row of `weights`."""
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    design = np.vander(np.arange(1.0, weights.shape[1] + 1), 3)
    coefficients = np.array(
        [
            np.linalg.lstsq(design * np.sqrt(row)[:, None], np.sqrt(row) * np.log(np.where(row > 0, row, 1)))[0]
            for row in probabilities
        ]
    )
    polynomial: Expr = make_scalar(0)
    for column in coefficients.T:
        polynomial = build_call("+", build_call("*", polynomial, count), Const(column))
    return polynomial
