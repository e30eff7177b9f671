"""Marginalize beta, gamma and Dirichlet effects whose only children are conjugate counts; recover them afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

import numpy as np

from bugs2pymc.analysis.reachability import Reachability, find_descendants, is_deterministic
from bugs2pymc.ir.editing import (
    broadcast_rows,
    build_potential,
    filter_rows,
    find_definitions,
    format_target_names,
    get_density_statements,
    is_fixed_access,
    rebind_counters,
)
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogMass,
    Ref,
    make_scalar,
    select_expr_rows,
)
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr, fold_node
from bugs2pymc.library import Function
from bugs2pymc.library.formulas import make_call_emitter, make_numpy_caller
from bugs2pymc.transforms.bounds import count_prior_occurrences
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.transforms.simplification.dead_code import build_live_graph

STATEMENT_DESCRIPTION = "marginalized by conjugacy with its counts"
# Heuristic: exposures are summed through a padded table, whose cost outweighs the gain if group sizes are very uneven.
MAX_PADDING_RATIO = 8
# Heuristic: log(x) has a tail of scale 1 / shape beside an edge of scale 1, which no single step size suits.
MIN_SAMPLED_POSTERIOR_SHAPE = 0.5


@cache
def _build_runtime_function(name: str, signature: str) -> Function:
    return Function(
        name=name,
        signature=signature,
        numpy_function=make_numpy_caller(name),
        emitter=make_call_emitter(name),
        is_internal=True,
    )


EXPOSURE_FACTOR = _build_runtime_function("log_exposure_factor", "(),()->()")


@dataclass(frozen=True, eq=False)
class ConjugateChild:
    """Observed rows whose first parameter is `exposure` times the effect in `parent_rows`."""

    statement: Stochastic
    parent_rows: np.ndarray
    exposure: Expr
    counts: np.ndarray
    has_exposure: bool


def marginalize_conjugates_with_discrete_parents(graph: Graph) -> Rewrite | None:
    """Marginalize effects whose prior, but not whose likelihood, depends on a discrete latent node.

    This precedes discrete marginalization, which would hide their conjugate prior. If sampled, the effects would also
    slow the mixing of the discrete node.
    """
    discrete_targets = [
        statement.target for statement in graph.get_stochastic(Role.LATENT) if statement.distribution.family.is_discrete
    ]
    if not discrete_targets:
        return None
    discrete_dependent_rows = find_descendants(graph, discrete_targets, is_deterministic).row_masks

    def has_independent_likelihood(statement: Stochastic) -> bool:
        dependent_rows = find_descendants(graph, [statement.target], is_deterministic).row_masks
        return not any(
            (dependent_rows[reader] & discrete_dependent_rows[reader]).any() for reader in get_density_statements(graph)
        )

    statements = [
        statement
        for statement in graph.get_stochastic(Role.LATENT)
        if discrete_dependent_rows[statement].any() and _is_profitable(statement)
    ]
    return marginalize_conjugates(graph, list(filter(has_independent_likelihood, statements)))


def marginalize_conjugates(graph: Graph, candidates: list[Stochastic] | None = None) -> Rewrite | None:
    """Marginalize conjugate effects, removing the funnel with their hyperparameters and the tail of a small shape."""
    recoveries: list[StatementProgram] = []
    for statement in graph.get_stochastic(Role.LATENT) if candidates is None else candidates:
        if (
            statement in graph.statements
            and _is_profitable(statement)
            and (step := _marginalize_statement(statement, graph))
        ):
            recoveries.insert(0, StatementProgram(step[0], (step[1],)))
            graph = build_live_graph(step[0])
    if not recoveries:
        return None
    description = (
        f"{format_target_names(recovery.statements[0] for recovery in recoveries)}: "
        "conjugate effects marginalized, and drawn after sampling"
    )
    # The recoveries run sequentially, so their steps concatenate into one plan.
    steps = tuple(step for recovery in recoveries for step in recovery.steps)
    return Rewrite(graph, (description,), StatementProgram(graph, steps))


def _is_profitable(statement: Stochastic) -> bool:
    distribution = statement.distribution
    if distribution.family.conjugacy is None:
        return False
    shapes = distribution.args[: distribution.family.conjugacy.shape_param_count]
    has_small_shape = any(isinstance(shape, Const) and (shape.value < 1).any() for shape in shapes)
    has_hyperparameters = not all(isinstance(arg, Const) for arg in distribution.args)
    return has_small_shape or (has_hyperparameters and statement.iterations.row_count > 1)


def _marginalize_statement(statement: Stochastic, graph: Graph) -> tuple[Graph, Stochastic] | None:
    """Return the graph without `statement` and the statement's conditional posterior, or None if not applicable."""
    dependents = find_descendants(graph, [statement.target], is_deterministic)
    replacements: dict[Statement, list[Statement]] = {}
    children = []
    for reader in get_density_statements(graph):
        for subset in filter_rows(reader, dependents.row_masks[reader]):
            if (child := _match_conjugate_child(subset, statement, graph, dependents)) is None:
                return None
            children.append(child)
            replacements[reader] = [
                *filter_rows(reader, ~dependents.row_masks[reader]),
                build_potential(child.statement, _compute_residual_log_density(child), "counts", STATEMENT_DESCRIPTION),
            ]
    distribution, arrays, effect_count = statement.distribution, list[Array](), statement.iterations.row_count
    conjugacy = distribution.family.conjugacy
    assert conjugacy is not None
    totals = np.zeros((effect_count, conjugacy.shape_param_count * int(np.prod(statement.target.shape))))
    for child in children:
        np.add.at(totals, child.parent_rows, child.counts)
    replacements[statement] = []
    sufficient_statistics: list[Expr] = (
        [Const(totals)] if statement.target.shape else [Const(column.copy()) for column in totals.T]
    )
    if conjugacy.has_exposure:
        if any(
            effect_count * np.bincount(child.parent_rows).max()
            > MAX_PADDING_RATIO * (len(child.parent_rows) + effect_count)
            for child in children
        ):
            return None
        exposures = [
            _build_total_exposure(child, statement, graph, arrays, replacements[statement]) for child in children
        ]
        sufficient_statistics.append(reduce(partial(build_call, "+"), exposures or [make_scalar(0)]))
    marginal = build_log_moment(distribution, sufficient_statistics)
    posterior = replace(
        distribution,
        args=tuple(build_call("+", *pair) for pair in zip(distribution.args, sufficient_statistics, strict=True)),
    )
    if effect_count == 1 and not any(
        isinstance(shape, Const) and (shape.value < MIN_SAMPLED_POSTERIOR_SHAPE).any()
        for shape in posterior.args[: conjugacy.shape_param_count]
    ):
        return None
    if distribution.is_bounded:
        marginal = build_call("+", marginal, fold_node(LogMass(posterior)))
        if distribution.is_normalized:
            marginal = build_call("-", marginal, fold_node(LogMass(distribution)))
    replacements[statement].append(build_potential(statement, marginal, "marginal", STATEMENT_DESCRIPTION))
    return graph.replace_statements(replacements, *arrays), replace(statement, distribution=posterior)


def build_log_moment(prior: DistributionCall, statistics: Sequence[Expr]) -> Expr:
    """Return the log of the expectation, under the untruncated `prior`, of a likelihood with these `statistics`."""
    assert prior.family.conjugacy is not None
    param_signature = prior.family.signature.partition("->")[0]
    moment = _build_runtime_function(prior.family.conjugacy.log_moment, f"{param_signature},{param_signature}->()")
    return fold_node(Call(moment, (*prior.args, *statistics)))


def _match_conjugate_child(
    statement: Statement, effects: Stochastic, graph: Graph, dependents: Reachability
) -> ConjugateChild | None:
    if (
        not isinstance(statement, Stochastic)
        or statement.role is not Role.OBSERVED
        or statement.distribution.is_bounded
    ):
        return None
    family, conjugacy = statement.distribution.family, effects.distribution.family.conjugacy
    if not (conjugacy and family.is_discrete and family.is_conjugate_to(effects.distribution.family)):
        return None
    first_arg, *other_args = statement.distribution.args
    if not all(isinstance(arg, Const) for arg in other_args):
        return None
    factors = _factorize_product(first_arg, statement.iterations.row_count, graph, dependents)
    dependent_factors = [factor for factor in factors if dependents.intersects(factor)]
    independent_factors = [
        rebind_counters(factor, statement.iterations) for factor in factors if factor not in dependent_factors
    ]
    access = dependent_factors[0]
    if (
        len(dependent_factors) > 1
        or (independent_factors and not conjugacy.has_exposure)
        or not (isinstance(access, Ref | FlatAccess) and is_fixed_access(access))
    ):
        return None
    flat_indices = broadcast_rows(access.get_candidate_indices(), statement.iterations.row_count)
    parent_rows = graph.definitions[access.name].row_index[flat_indices[:, 0]] % effects.iterations.row_count
    if access.name != effects.target.name or not np.array_equal(
        effects.target.get_candidate_indices()[parent_rows], flat_indices
    ):
        return None
    counts = evaluate_expr(statement.target, ValueStore(graph))[0].reshape(statement.iterations.row_count, -1)
    if family.is_categorical:
        counts = counts == np.arange(1, flat_indices.shape[1] + 1)
    elif conjugacy.shape_param_count == 2:  # successes and failures
        counts = np.hstack([counts, (evaluate_expr(other_args[0]).T if other_args else 1) - counts])
    exposure = reduce(partial(build_call, "*"), independent_factors or [make_scalar(1)])
    return ConjugateChild(statement, parent_rows, exposure, counts, conjugacy.has_exposure)


def _factorize_product(
    expr: Expr,
    row_count: int,
    graph: Graph,
    dependents: Reachability,
    visited: tuple[Statement, ...] = (),
) -> list[Expr]:
    """Return the factors of `expr`, expanding only the subexpressions that read `dependents`."""
    if expr.shape or not dependents.intersects(expr):
        return [expr]
    if isinstance(expr, Call) and expr.function.name == "*":
        return [
            factor for arg in expr.args for factor in _factorize_product(arg, row_count, graph, dependents, visited)
        ]
    if isinstance(expr, Call) and expr.function.name == "/":
        return [
            *_factorize_product(expr.args[0], row_count, graph, dependents, visited),
            build_call("/", make_scalar(1), expr.args[1]),
        ]
    if isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr):
        for statement, member_indices, defining_rows in find_definitions(
            graph, expr.name, broadcast_rows(expr.flat_indices, row_count)
        ):
            if (
                len(member_indices) == row_count
                and isinstance(statement, Deterministic)
                and not statement.target.shape
                and statement not in visited
            ):
                return _factorize_product(
                    select_expr_rows(statement.value, defining_rows),
                    row_count,
                    graph,
                    dependents,
                    (*visited, statement),
                )
    return [expr]


def _compute_residual_log_density(child: ConjugateChild) -> Expr:
    """Return the part of the log density of `child` that does not depend on the effect."""
    counts = Const(child.counts.astype(float))
    if child.has_exposure:
        return fold_node(Call(EXPOSURE_FACTOR, (Const(counts.value[:, 0]), child.exposure)))
    log_multinomial_coefficient = build_call(
        "-", build_call("logfact", build_call("sum", counts)), build_call("sum", build_call("logfact", counts))
    )
    return Const(evaluate_expr(log_multinomial_coefficient)[0])


def _build_total_exposure(
    child: ConjugateChild, effects: Stochastic, graph: Graph, arrays: list[Array], statements: list[Statement]
) -> Expr:
    """Return each effect's exposure summed over its children. Appends any helpers to `arrays` and `statements`."""
    effect_count, child_count = effects.iterations.row_count, len(child.parent_rows)
    if isinstance(child.exposure, Const):
        return Const(np.bincount(child.parent_rows, broadcast_rows(child.exposure.value, child_count), effect_count))
    column_indices = count_prior_occurrences(child.parent_rows)
    index_table = np.full(
        (effect_count, column_indices.max() + 1), child_count
    )  # short rows are padded with the index of a zero element
    index_table[child.parent_rows, column_indices] = np.arange(child_count)
    name = graph.make_unique_name(f"{effects.target.name}_exposure{len(arrays) + 1}")
    arrays.append(Array(name, np.append(np.full(child_count, np.nan), [0.0] * int(index_table.size > child_count))))
    target, child_statement = FlatAccess(name, np.arange(child_count)), child.statement
    statements.append(
        Deterministic(
            target=target,
            value=child.exposure,
            iterations=child_statement.iterations,
            syntax_node=child_statement.syntax_node,
            note=STATEMENT_DESCRIPTION,
        )
    )
    return build_call("sum", FlatAccess(name, index_table))
