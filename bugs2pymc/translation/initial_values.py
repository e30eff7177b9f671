"""Find a small set of variables that need an `initval`, since PyMC cannot copy or modify a model that has one."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from bugs2pymc.analysis.dependencies import get_log_density_term
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.analysis.support import compute_row_support
from bugs2pymc.codegen.sampled_model import is_literal
from bugs2pymc.ir.expressions import Const, DistributionCall, Expr, LogMass
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.library.code import Code, make_literal, make_name
from bugs2pymc.translation.idioms.truncation import is_truncation_exact
from bugs2pymc.translation.inputs import list_fill_values, partition_known_values

# Each attempt evaluates the entire density. A heuristic that trades translation time against redundant initvals.
MAX_REMOVAL_ATTEMPTS = 40
# A heuristic, in the units of the variable: a value this close to a region of zero density is on its boundary.
BOUNDARY_MARGIN = 0.01
# PyMC's tail probabilities underflow below exp(-745). This leaves a margin for the jitter of the initial point.
MIN_INITIAL_LOG_MASS = -100
# Rates, and their logarithms, that suit times from tens to millions of units.
RATE_CANDIDATES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
LOG_RATE_CANDIDATES = (-3.0, -6.0, -9.0, -12.0, 3.0, 6.0, 9.0, 12.0)
MAX_TAIL_SEARCH_ROUNDS = 3  # a heuristic: each sets one variable, and a survival model has an intercept and a shape


def find_required_initial_values(
    graph: Graph, deferred_statements: Collection[Statement], find_feasible_point: Callable[[], ValueStore]
) -> dict[Statement, np.ndarray]:
    """Return a flat array of initial values for each statement whose PyMC default gives a non-finite log density."""
    initial_values = _find_feasible_values(graph, deferred_statements, find_feasible_point)
    for _ in range(MAX_TAIL_SEARCH_ROUNDS):
        values = _compute_initial_point(graph, initial_values, deferred_statements)
        if values is None or not _has_far_tail(graph, values):
            break
        initial_values = max(
            _generate_rescaled_values(graph, initial_values),
            key=lambda candidate: _compute_log_density(graph, candidate, deferred_statements),
        )
    return initial_values


def _has_far_tail(graph: Graph, values: ValueStore) -> bool:
    """Return whether the mass between the bounds of a censored or truncated statement may underflow in PyMC."""
    distributions = [
        statement.distribution
        for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT)
        if statement.distribution.is_normalized
    ]
    distributions += [
        statement.value.distribution
        for statement in graph.statements
        if isinstance(statement, Potential) and isinstance(statement.value, LogMass)
    ]
    return any(
        (evaluate_expr(LogMass(distribution), values) < MIN_INITIAL_LOG_MASS).any()
        for distribution in distributions
        if distribution.is_bounded
        and distribution.family.has_cdf
        and not (distribution.family.pymc_form.has_logccdf and len(distribution.operands) == len(distribution.args) + 1)
    )


def _generate_rescaled_values(
    graph: Graph, initial_values: dict[Statement, np.ndarray]
) -> Iterator[dict[Statement, np.ndarray]]:
    """Yield `initial_values`, and its variants that set one continuous variable to a rate or a log rate."""
    yield initial_values
    for statement in graph.get_stochastic(Role.LATENT)[:MAX_REMOVAL_ATTEMPTS]:
        family = statement.distribution.family
        if not family.is_discrete and not statement.target.shape:
            for value in LOG_RATE_CANDIDATES if family.support.lower == -np.inf else RATE_CANDIDATES:
                yield initial_values | {statement: np.full(graph.arrays[statement.target.name].size, value)}


def _find_feasible_values(
    graph: Graph, deferred_statements: Collection[Statement], find_feasible_point: Callable[[], ValueStore]
) -> dict[Statement, np.ndarray]:
    if _has_finite_density(graph, {}, deferred_statements):
        return {}
    values = find_feasible_point()
    unobserved_statements = [
        statement
        for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED)
        if statement not in deferred_statements
    ]
    initial_values: dict[Statement, np.ndarray] = {
        statement: values.get_readonly(statement.target.name)[0] for statement in unobserved_statements
    }
    for statement in sorted(unobserved_statements, key=lambda statement: statement.distribution.family.is_discrete)[
        :MAX_REMOVAL_ATTEMPTS
    ]:
        reduced_values = {
            other_statement: initial_value
            for other_statement, initial_value in initial_values.items()
            if other_statement is not statement
        }
        if _has_finite_density(graph, reduced_values, deferred_statements):
            initial_values = reduced_values
    # A formula, unlike a table, also serves other data.
    input_data = partition_known_values(graph)[1]
    for statement in [statement for statement in unobserved_statements if statement in initial_values][
        :MAX_REMOVAL_ATTEMPTS
    ]:
        is_discrete = statement.distribution.family.is_discrete
        for fill_value, _ in list_fill_values(graph, input_data, is_discrete):
            candidates = [
                initial_values | {statement: np.full_like(initial_values[statement], fill_value + offset)}
                for offset in ((0,) if is_discrete else (0, -BOUNDARY_MARGIN, BOUNDARY_MARGIN))
            ]
            if all(_has_finite_density(graph, candidate, deferred_statements) for candidate in candidates):
                initial_values = candidates[0]
                break
    return initial_values


def _has_finite_density(
    graph: Graph, initial_values: dict[Statement, np.ndarray], deferred_statements: Collection[Statement]
) -> bool:
    return bool(np.isfinite(_compute_log_density(graph, initial_values, deferred_statements)))


def _compute_log_density(
    graph: Graph, initial_values: dict[Statement, np.ndarray], deferred_statements: Collection[Statement]
) -> float:
    """Return the log density at PyMC's initial point, or -inf if it is not finite."""
    if (values := _compute_initial_point(graph, initial_values, deferred_statements)) is None:
        return -np.inf
    terms = [
        evaluate_expr(get_log_density_term(statement), values)
        for statement in graph.statements
        if not isinstance(statement, Deterministic) and statement not in deferred_statements
    ]
    return float(sum(term.sum() for term in terms)) if all(np.isfinite(term).all() for term in terms) else -np.inf


def _compute_initial_point(
    graph: Graph, initial_values: dict[Statement, np.ndarray], deferred_statements: Collection[Statement]
) -> ValueStore | None:
    """Return PyMC's initial point, or None if a value is on the boundary of its support."""
    values = ValueStore(graph)
    for component in schedule_statements(graph):
        for statement, row_indices in component.iterate_steps():
            partial_statement = statement if component.levels is None else statement.select_rows(row_indices)
            if isinstance(partial_statement, Deterministic):
                values.store_value(partial_statement.target, evaluate_expr(partial_statement.value, values))
            elif isinstance(partial_statement, Stochastic) and partial_statement.role is not Role.OBSERVED:
                initial_value = (
                    initial_values[statement][partial_statement.target.flat_indices]
                    if statement in initial_values
                    else _estimate_support_point(partial_statement, values)
                )
                values.store_value(partial_statement.target, initial_value)
                if statement not in deferred_statements and _is_on_boundary(partial_statement, values):
                    return None
    return values


def _is_on_boundary(statement: Stochastic, values: ValueStore) -> bool:
    """Return whether a continuous value equals a bound, which PyMC's transform maps to infinity."""
    distribution = statement.distribution
    if distribution.family.is_discrete or (statement.target.shape and not distribution.is_bounded):
        return False
    initial_value = evaluate_expr(statement.target, values)
    return any((initial_value == bound).any() for bound in compute_row_support(statement, values))


@np.errstate(all="ignore")
def _estimate_support_point(statement: Stochastic, values: ValueStore) -> np.ndarray:
    """Approximate PyMC's support point in NumPy: usually the mean, or a point just inside the bounds."""
    distribution = statement.distribution
    args = [evaluate_expr(arg, values) for arg in distribution.args]
    placeholders = list(map(_build_placeholder, distribution.args))
    declaration = distribution.family.emit_declaration(
        placeholders,
        _build_bound_placeholder(distribution.lower),
        _build_bound_placeholder(distribution.upper),
        distribution.is_normalized,
    )
    if declaration.callee.text in ("pm.HalfNormal", "pm.HalfStudentT"):
        return args[1] ** -0.5
    if declaration.callee.text in ("pm.TruncatedNormal", "pm.Flat", "pm.HalfFlat", "from_density"):
        lower, upper = (bound[None] for bound in compute_row_support(statement, values))
        interior_point = np.where(np.isinf(upper), lower + 1, (lower + upper) / 2)
        point = np.where(np.isinf(lower), np.minimum(upper - 1, 0), interior_point)
        point = np.floor(point) if distribution.family.is_discrete else point
        if not is_truncation_exact(distribution) or declaration.is_pymc_call:
            return point
        point = np.where(np.isfinite(upper - lower), (upper - lower) / 2, point)  # sic: pm.Truncated subtracts
        return np.where(
            ((central_value := _compute_central_value(distribution, args)) >= lower) & (central_value <= upper),
            central_value,
            point,
        )
    return _compute_central_value(distribution, args)


def _compute_central_value(distribution: DistributionCall, args: list[np.ndarray]) -> np.ndarray:
    typical_value = distribution.family.compute_typical_value(*args)
    if distribution.family.pymc_form.starts_at_typical_value:
        return typical_value
    mean = distribution.family.mean(*args)
    return np.where(np.isfinite(mean), np.floor(mean) if distribution.family.is_discrete else mean, typical_value)


def _build_placeholder(expr: Expr) -> Code:
    """Return code for `expr` that suffices to determine which PyMC class is emitted."""
    return (
        make_literal(expr.value.item())
        if isinstance(expr, Const) and is_literal(expr) and not expr.shape
        else make_name("x")
    )


def _build_bound_placeholder(expr: Expr | None) -> Code | None:
    return None if expr is None else _build_placeholder(expr)
