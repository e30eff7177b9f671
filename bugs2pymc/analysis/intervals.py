"""Interval analysis: conservative bounds on the values of an expression, wherever the density is nonzero."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.analysis.support import compute_support, get_constant_value, get_support_arguments
from bugs2pymc.ir.editing import find_definitions
from bugs2pymc.ir.expressions import ArrayAccess, Call, Const, DistributionCall, Expr, FlatAccess, Ref, Take
from bugs2pymc.ir.graph import Deterministic, Graph, Statement, Stochastic
from bugs2pymc.library import Function

type Interval = tuple[float, float]

UNBOUNDED_INTERVAL = (-np.inf, np.inf)
EMPTY_INTERVAL = (np.inf, -np.inf)

_INTERVAL_CACHE: WeakKeyDictionary[Graph, dict[bool, dict[Statement, Interval]]] = WeakKeyDictionary()


def compute_value_range(expr: Expr, graph: Graph, *, categorical_only: bool = False) -> Interval:
    """Return inclusive bounds on all rows and elements of `expr`.

    With `categorical_only`, use only the supports outside which PyMC's samplers never propose.
    """
    intervals_by_mode = _INTERVAL_CACHE.setdefault(graph, {})
    analysis = _IntervalAnalysis(graph, categorical_only, intervals_by_mode.get(categorical_only, {}))
    if categorical_only not in intervals_by_mode:
        for component in schedule_statements(graph):
            analysis.analyze_component(component)
        intervals_by_mode[categorical_only] = analysis.intervals
    lower, upper = analysis.bound_expression(expr)
    return (lower, upper) if lower <= upper else UNBOUNDED_INTERVAL


@dataclass(frozen=True)
class _IntervalAnalysis:
    graph: Graph
    categorical_only: bool
    intervals: dict[Statement, Interval]

    def analyze_component(self, component: StrongComponent) -> None:
        """Store the interval of each statement. A recurrence takes the least fixed point, with widening."""
        is_recurrence = component.levels is not None and not component.has_bound_cycle
        self.intervals.update(
            dict.fromkeys(component.statements, EMPTY_INTERVAL if is_recurrence else UNBOUNDED_INTERVAL)
        )
        has_changed = True
        while has_changed:
            has_changed = False
            for statement in component.statements:
                old_interval, interval = self.intervals[statement], self.bound_statement(statement)
                self.intervals[statement] = _widen_interval(old_interval, interval) if is_recurrence else interval
                has_changed |= is_recurrence and self.intervals[statement] != old_interval

    def bound_statement(self, statement: Statement) -> Interval:
        if isinstance(statement, Stochastic):
            return self.bound_support(statement.distribution)
        return self.bound_expression(statement.value) if isinstance(statement, Deterministic) else UNBOUNDED_INTERVAL

    def bound_expression(self, expr: Expr) -> Interval:
        match expr:
            case Const(value):
                return _bound_values(value)
            case Take(arg):
                return self.bound_expression(arg)
            case Ref() | FlatAccess():
                return self.bound_access(expr)
            case Call(function, args):
                return _bound_call(function, [self.bound_expression(arg) for arg in args])
        return UNBOUNDED_INTERVAL

    def bound_access(self, access: ArrayAccess) -> Interval:
        flat_indices = access.get_candidate_indices().ravel()
        known_values = self.graph.arrays[access.name].known_values.ravel()[flat_indices]
        definitions = find_definitions(self.graph, access.name, flat_indices)
        return _join_intervals(
            [_bound_values(known_values), *(self.intervals[statement] for statement, _, _ in definitions)]
        )

    def bound_support(self, distribution: DistributionCall) -> Interval:
        family = distribution.family
        if self.categorical_only:
            if not (family.is_categorical or family.is_bernoulli):
                return UNBOUNDED_INTERVAL
            distribution = DistributionCall(family, distribution.args)
        lower, upper = compute_support(distribution, list(map(get_constant_value, distribution.operands)))
        lower_arg, upper_arg = get_support_arguments(distribution)
        return (
            max(
                [lower.min(), *(self.bound_expression(bound)[0] for bound in (lower_arg, distribution.lower) if bound)]
            ),
            min(
                [upper.max(), *(self.bound_expression(bound)[1] for bound in (upper_arg, distribution.upper) if bound)]
            ),
        )


def _bound_values(values: np.ndarray) -> Interval:
    """Return the range of `values`, ignoring NaN."""
    return (
        float(np.fmin.reduce(values, axis=None, initial=np.inf, dtype=float)),
        float(np.fmax.reduce(values, axis=None, initial=-np.inf, dtype=float)),
    )


def _join_intervals(intervals: Iterable[Interval]) -> Interval:
    lower_bounds, upper_bounds = zip(*intervals, strict=True)
    return min(lower_bounds), max(upper_bounds)


def _widen_interval(old_interval: Interval, new_interval: Interval) -> Interval:
    """Join the intervals, moving a bound that has changed to 0, 1 or infinity, so that iteration terminates."""
    if old_interval == EMPTY_INTERVAL:
        return new_interval
    lower, upper = _join_intervals([old_interval, new_interval])
    if lower < old_interval[0]:
        lower = 0 if lower >= 0 else -np.inf
    if upper > old_interval[1]:
        upper = 1 if upper <= 1 else np.inf
    return lower, upper


def _bound_call(function: Function, intervals: list[Interval]) -> Interval:
    if function.value_range != UNBOUNDED_INTERVAL:
        return function.value_range
    if any(lower > upper for lower, upper in intervals):
        return EMPTY_INTERVAL
    match function.name, intervals:
        case "+", [(a, b), (c, d)]:
            return _replace_nan_bounds(float(a) + float(c), float(b) + float(d))
        case "-", [(a, b), (c, d)]:
            return _replace_nan_bounds(float(a) - float(d), float(b) - float(c))
        case "neg", [(a, b)]:
            return -b, -a
        case "*", [first, second]:
            return _bound_values(function.evaluate_numpy(np.array(first)[:, None], np.array(second)))
        case "prod", [(a, b)] if a >= 0 and b <= 1:
            return 0, 1
        case "ifelse", [_, *branches]:
            return _join_intervals(branches)
        case "min" | "max" | "pmin" | "pmax" | "sort" | "c", _:
            return _join_intervals(intervals)
    is_non_negative = function.is_sign_preserving and all(lower >= 0 for lower, _ in intervals)
    return (0, np.inf) if is_non_negative else UNBOUNDED_INTERVAL


def _replace_nan_bounds(lower: float, upper: float) -> Interval:
    return float(np.fmax(lower, -np.inf)), float(np.fmin(upper, np.inf))
