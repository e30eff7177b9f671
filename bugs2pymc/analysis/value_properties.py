"""Integer-valued expressions: proofs of integrality, and enumeration of their values."""

from functools import cached_property

import numpy as np

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.analysis.support import compute_constant_bounds, get_constant_value
from bugs2pymc.ir.editing import find_definitions
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    Ref,
    Take,
    collect_accesses,
    make_scalar,
    map_children,
)
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import evaluate_expr

# Above the rounding error of arithmetic on indices and counts, and far below any intended fraction.
INTEGER_TOLERANCE = 1e-9
# Heuristic: bounds the time to evaluate an index once for each value in a support.
MAX_ENUMERATED_SUPPORT_SIZE = 100


def is_integer(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.abs(values - np.rint(values)) < INTEGER_TOLERANCE


def get_constant_args(distribution: DistributionCall) -> list[np.ndarray]:
    """Return the value of each constant argument of `distribution`, and NaN for each random one."""
    return list(map(get_constant_value, distribution.args))


class IntegerPredicate:
    """Whether every value of an expression is an integer. False means only that this could not be proved."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(self, expr: Expr) -> bool:
        return self._is_integer_valued(expr, self._integer_statements)

    @cached_property
    def _integer_statements(self) -> set[Statement]:
        statements: set[Statement] = {
            statement for statement in self.graph.get_stochastic(*Role) if statement.distribution.family.is_discrete
        }
        for component in schedule_statements(self.graph):
            # The greatest fixed point: a recurrence is integer-valued unless one of its steps is not.
            candidates = {statement for statement in component.statements if isinstance(statement, Deterministic)}
            statements |= candidates
            while rejected := {
                statement for statement in candidates if not self._is_integer_valued(statement.value, statements)
            }:
                candidates -= rejected
                statements -= rejected
        return statements

    def _is_integer_valued(self, expr: Expr, integer_statements: set[Statement]) -> bool:
        match expr:
            case Const(value):
                return bool(is_integer(value).all())
            case Take(arg):
                return self._is_integer_valued(arg, integer_statements)
            case Call(function, args) if function.integrality == "if_args":
                value_args = args[1:] if function.name == "ifelse" else args
                return all(self._is_integer_valued(arg, integer_statements) for arg in value_args)
            case Call(function):
                return function.integrality == "always"
            case Ref() | FlatAccess():
                flat_indices = expr.get_candidate_indices().ravel()
                known_values = self.graph.arrays[expr.name].known_values.ravel()[flat_indices]
                return bool(is_integer(known_values[~np.isnan(known_values)]).all()) and all(
                    statement in integer_statements
                    for statement, _, _ in find_definitions(self.graph, expr.name, flat_indices)
                )
        return False


def enumerate_index_values(expr: Expr, graph: Graph) -> list[np.ndarray] | None:
    """Return all values, by row, of an index that depends on one node with a small constant support; otherwise None."""
    accesses = collect_accesses(expr)
    if (
        len(accesses) != 1
        or accesses[0].shape
        or accesses[0].name not in graph.definitions
        or not graph.compute_unknown_mask(accesses[0]).all()
    ):
        return None
    (access,) = accesses
    definition_map = graph.definitions[access.name]
    statement_indices = np.unique(definition_map.statement_index[access.flat_indices])
    statement = graph.statements[statement_indices[0]]
    if len(statement_indices) > 1 or statement_indices[0] == UNDEFINED_INDEX or not isinstance(statement, Stochastic):
        return None
    if not statement.distribution.family.is_discrete or statement.target.shape or statement.distribution.is_bounded:
        return None
    lower, upper = compute_constant_bounds(statement)
    has_constant_support = np.isfinite([lower, upper]).all() and np.ptp(lower) == 0 and np.ptp(upper) == 0
    if not (has_constant_support and upper.max() - lower.min() < MAX_ENUMERATED_SUPPORT_SIZE):
        return None

    def substitute_value(subexpr: Expr, value: float) -> Expr:
        return (
            make_scalar(value)
            if subexpr is access
            else map_children(subexpr, lambda child: substitute_value(child, value))
        )

    return [evaluate_expr(substitute_value(expr, value))[0] for value in np.arange(lower.min(), upper.max() + 1)]
