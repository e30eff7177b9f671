"""Recognize a recurrence with one stochastic statement, whose steps read earlier results at fixed lags."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.codegen.axis_layout import AxisLayout
from bugs2pymc.ir.editing import broadcast_rows, find_definitions, is_fixed_access
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LoopCounter,
    Ref,
    collect_accesses,
    get_children,
    make_scalar,
    map_children,
    select_expr_rows,
    walk_expressions,
)
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.code import make_name
from bugs2pymc.syntax import tree
from bugs2pymc.transforms.legalization.recurrences import build_dependency_predicate
from bugs2pymc.translation.inputs import walk_unfolded
from bugs2pymc.translation.row_merging import is_symbolic

# A heuristic: covers a monthly seasonal term, and bounds the search for the lag of an access.
MAX_LAG = 12
# A heuristic bound on the deterministic statements that are substituted into one step, which limits its length.
MAX_INLINED_ACCESSES = 40
# The transform that PyMC would apply to a variable with each of these supports.
SUPPORT_TRANSFORMS: dict[tuple[float | str, float | str], str | None] = {
    (-np.inf, np.inf): None,
    (0, np.inf): "log",
    (0, 1): "logodds",
}

type Definition = Deterministic | Stochastic


@dataclass(frozen=True, eq=False)
class StochasticRecurrence:
    """`distribution` and `updates` read the component only through `lagged_accesses`."""

    component: StrongComponent
    statement: Stochastic
    layout: AxisLayout  # its first axis is the step
    distribution: DistributionCall
    lagged_accesses: Mapping[Expr, tuple[Definition, int]]  # the statement that each reads, and how many steps earlier
    updates: Mapping[Deterministic, Expr]  # the value of each deterministic statement that a later step reads

    @property
    def step_rows(self) -> np.ndarray:
        """The row indices of the statement, with one row per step."""
        return self.layout.reshape_rows(np.arange(self.statement.iterations.row_count)).reshape(
            self.layout.extents[0], -1
        )

    def reads_state(self, expr: Expr) -> bool:
        return any(node in self.lagged_accesses for node in walk_expressions(expr))

    def varies_by_step(self, expr: Expr) -> bool:
        return any(
            isinstance(node, Const)
            and isinstance(node.source_expr, LoopCounter)
            and node.source_expr.name == self.layout.counters[0]
            for node in walk_unfolded(expr)
        )

    def find_deepest_access(self, statement: Definition) -> tuple[Expr, int] | None:
        """Return the access to `statement` with the largest lag, and that lag; None if no later step reads it."""
        accesses = [
            (access, lag) for access, (source, lag) in self.lagged_accesses.items() if source is statement and lag
        ]
        return max(accesses, key=lambda pair: pair[1], default=None)


class _NoMatchError(Exception):
    """An access is neither a fixed lag nor a deterministic node that can be substituted."""


def match_stochastic_recurrence(component: StrongComponent, graph: Graph) -> StochasticRecurrence | None:
    stochastics = [statement for statement in component.statements if isinstance(statement, Stochastic)]
    if component.levels is None or len(stochastics) != 1 or not has_scan_form(statement := stochastics[0]):
        return None
    if statement.role is Role.LATENT and any(
        other.syntax_node is statement.syntax_node for other in graph.get_stochastic(Role.OBSERVED)
    ):
        return None  # its rows depend on which values are missing
    layout = AxisLayout.from_statement(statement)
    if not layout.counters or any(
        (np.diff(np.unique(column)) != 1).any() for column in statement.iterations.counters.values()
    ):
        return None
    for step_axis in layout.axis_order:
        axis_order = (step_axis, *(axis for axis in layout.axis_order if axis != step_axis))
        with suppress(_NoMatchError):
            return _StepBuilder(component, statement, replace(layout, axis_order=axis_order), graph).build_recurrence()
    return None


def has_scan_form(statement: Stochastic) -> bool:
    """Return whether a `scan` can draw from the distribution, and a fixed transform covers its support."""
    family = statement.distribution.family
    return (
        (not statement.target.shape or family.has_unconstrained_elements)
        and not statement.distribution.is_bounded
        and family.is_proper
        and (family.is_discrete or (family.support.lower, family.support.upper) in SUPPORT_TRANSFORMS)
        and family.emit_declaration([make_name(param.name) for param in family.params]).is_pymc_call
    )


class _StepBuilder:
    def __init__(self, component: StrongComponent, statement: Stochastic, layout: AxisLayout, graph: Graph) -> None:
        self.component, self.statement, self.layout, self.graph = component, statement, layout, graph
        self.reads_component = build_dependency_predicate(component, graph)
        self.lagged_accesses: dict[Expr, tuple[Definition, int]] = {}
        self.inlined_count = 0

    def build_recurrence(self) -> StochasticRecurrence:
        distribution = self.statement.distribution.map_operands(self.inline_deterministics)
        updates: dict[Deterministic, Expr] = {}
        while pending := [
            source
            for source, _ in self.lagged_accesses.values()
            if isinstance(source, Deterministic) and source not in updates
        ]:
            updates[pending[0]] = self.inline_deterministics(self.rename_counters(pending[0].value))
        recurrence = StochasticRecurrence(
            self.component, self.statement, self.layout, distribution, self.lagged_accesses, updates
        )
        exprs = (*distribution.args, *updates.values())
        for access in collect_accesses(*exprs):
            if access in self.lagged_accesses:
                source, lag = self.lagged_accesses[access]
                deepest_access, max_lag = recurrence.find_deepest_access(source) or (access, 0)
                if (
                    self.arrange_indices(access)[:lag] != self.arrange_indices(deepest_access)[max_lag - lag : max_lag]
                ).any():
                    raise _NoMatchError
            elif recurrence.reads_state(access) and any(
                recurrence.varies_by_step(index) for index in get_children(access) if not recurrence.reads_state(index)
            ):
                raise _NoMatchError
        if not is_symbolic(self.statement.iterations, *exprs):
            raise _NoMatchError
        return recurrence

    def arrange_indices(self, access: Expr) -> np.ndarray:
        assert isinstance(access, Ref | FlatAccess)
        return self.layout.reshape_rows(broadcast_rows(access.flat_indices, self.statement.iterations.row_count))

    def inline_deterministics(self, expr: Expr) -> Expr:
        if not self.reads_component(expr):
            return expr
        if not isinstance(expr, Ref | FlatAccess) or not self.has_component_array(expr.name):
            return map_children(expr, self.inline_deterministics)
        if not is_fixed_access(expr):
            raise _NoMatchError
        flat_indices = broadcast_rows(expr.flat_indices, self.statement.iterations.row_count)
        for source, member_indices, rows in find_definitions(self.graph, expr.name, flat_indices.ravel()):
            if source not in self.component.statements or source.target.shape != expr.shape:
                continue
            if isinstance(source, Deterministic) and len(member_indices) == flat_indices.size:
                rows = rows.reshape(len(flat_indices), -1)[:, 0]
                if not np.array_equal(
                    broadcast_rows(source.target.flat_indices, source.iterations.row_count)[rows], flat_indices
                ):
                    raise _NoMatchError
                self.inlined_count += 1
                if self.inlined_count > MAX_INLINED_ACCESSES:
                    raise _NoMatchError
                return self.inline_deterministics(self.rename_counters(select_expr_rows(source.value, rows)))
            if (lag := self.find_lag(expr, source)) is not None:
                self.lagged_accesses[expr] = source, lag
                return expr
        raise _NoMatchError

    def has_component_array(self, name: str) -> bool:
        return any(
            not isinstance(statement, Potential) and statement.target.name == name
            for statement in self.component.statements
        )

    def find_lag(self, access: Ref | FlatAccess, source: Definition) -> int | None:
        if source.iterations.grid_shape != self.statement.iterations.grid_shape:
            return None
        read_indices, written_indices = self.arrange_indices(access), self.arrange_indices(source.target)
        for lag in range(min(MAX_LAG + 1, len(read_indices))):
            if np.array_equal(read_indices[lag:], written_indices[: len(read_indices) - lag]):
                is_initialized = not lag or not self.reads_component(
                    FlatAccess(access.name, read_indices[:lag].ravel())
                )
                return lag if is_initialized else None
        return None

    def rename_counters(self, expr: Expr) -> Expr:
        """Express the loop counters of another statement as offsets from those of the stochastic statement."""
        match expr:
            case Const(value, LoopCounter()):
                for name, column in self.statement.iterations.counters.items():
                    if np.ptp(offsets := value - column) == 0:
                        counter = Const(column.astype(float), LoopCounter(name))
                        return build_call("+", counter, make_scalar(offsets[0])) if offsets[0] else counter
                raise _NoMatchError
            case Const(value, formula) if not isinstance(formula, LoopCounter):
                return expr if formula is None else Const(value, self.rename_counters(formula))
        return map_children(expr, self.rename_counters)


def peel_first_steps(graph: Graph) -> Graph:
    """Split off the first iteration of a stochastic statement if only that keeps its recurrence from matching.

    For example, `x[t] ~ dnorm(mu[t], tau)` from t = 1, where `mu[1]` has a formula of its own.
    """
    for component in schedule_statements(graph):
        stochastics = [statement for statement in component.statements if isinstance(statement, Stochastic)]
        if component.levels is None or len(stochastics) != 1 or match_stochastic_recurrence(component, graph):
            continue
        for loop in stochastics[0].iterations.loops:
            if not (parts := _peel_loop(stochastics[0], loop)):
                continue
            peeled_graph = graph.replace_statements({stochastics[0]: [*parts]})
            recurrences = [
                other
                for other in schedule_statements(peeled_graph)
                if other.levels is not None and any(part in other.statements for part in parts)
            ]
            if len(recurrences) == 1 and match_stochastic_recurrence(recurrences[0], peeled_graph):
                return peel_first_steps(peeled_graph)
    return graph


def _peel_loop(statement: Stochastic, loop: tree.Loop) -> tuple[Stochastic, Stochastic] | None:
    """Return the first and the other iterations of `loop`, each with its own loop bounds."""
    iterable, column = loop.iterable, statement.iterations.counters[loop.counter]
    if not (isinstance(iterable, tree.Range) and isinstance(iterable.first, tree.Number) and np.ptp(column)):
        return None

    def select_iterations(mask: np.ndarray, loop_range: tree.Range) -> Stochastic:
        part = statement.select_rows(np.flatnonzero(mask))
        loops = tuple(
            replace(other, iterable=loop_range) if other is loop else other for other in part.iterations.loops
        )
        return replace(part, iterations=replace(part.iterations, loops=loops))

    is_first = column == column.min()
    return (
        select_iterations(is_first, replace(iterable, last=iterable.first)),
        select_iterations(~is_first, replace(iterable, first=replace(iterable.first, value=iterable.first.value + 1))),
    )
