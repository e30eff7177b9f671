"""Factor tables for the log densities that depend on marginalized variables, with work shared between entries."""

from functools import partial

import numpy as np

from bugs2pymc.analysis.support import compute_support
from bugs2pymc.ir.editing import build_distribution_call
from bugs2pymc.ir.expressions import DistributionCall, Expr, LogDensity, get_children, make_scalar
from bugs2pymc.ir.graph import Potential, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.lazy_imports import special
from bugs2pymc.library.discrete import DBIN, DPOIS
from bugs2pymc.transforms.marginalization.discrete.expand import Expander, make_operation_builder
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import LOG_ZERO, ZERO, ScalarIR, select_broadcast_rows
from bugs2pymc.transforms.marginalization.discrete.scopes import DependentRows
from bugs2pymc.transforms.marginalization.discrete.tables import (
    NO_VARIABLE,
    Domains,
    FactorTables,
    TableLayout,
    sort_unique,
)

# Heuristics that trade additional statements against repeated work per table entry.
MAX_DIRECT_CATEGORIES = 4  # up to this many, each entry normalizes its own weights
MAX_DIRECT_COUNT_STATES = 6  # up to this many, each state of a count evaluates its own density
MIN_ENTRIES_PER_PRECISION = 4  # from this many, normal densities share their normalizing constant

MAX_PROPAGATION_SWEEPS = 64  # heuristic bound on run time; stopping early only leaves infeasible states in the tables


def build_log_density(family_name: str, value: Expr, *args: Expr) -> LogDensity:
    return LogDensity(build_distribution_call(family_name, *args), value)


def build_probability_check(p: Expr) -> Expr:
    """Return an expression that is 0 if `p` is in [0, 1], and minus infinity otherwise."""
    return build_log_density("dbin", make_scalar(0), p, make_scalar(0))


class Factors:
    """The dependent part of the log density, as a sum of three kinds of term.

    These are `tables`, `state_independent_nodes`, and for some counts one of `slopes` times the state.
    """

    def __init__(self, expander: Expander, dependents: list[DependentRows], linearizes_counts: bool = True) -> None:
        self._expander, self._linearizes_counts = expander, linearizes_counts
        self.scalar_ir = expander.scalar_ir
        self.state_independent_nodes = [np.zeros(0, np.intp)]
        self.slope_variables = [np.zeros(0, np.intp)]  # the variable of each of `slopes`
        self.slopes = [np.zeros(0, np.intp)]
        self.tables = [self._build_tables(dependent) for dependent in dependents]

    def sum_slopes(self) -> np.ndarray:
        """Return the total slope of each variable."""
        self.scalar_ir.label = "slope"
        variable_count = len(self._expander.domains.sizes)
        return self.scalar_ir.sum_groups(
            np.concatenate(self.slope_variables), np.concatenate(self.slopes), variable_count
        )

    def _build_tables(self, dependent: DependentRows) -> FactorTables:
        statement = dependent.statement
        assert isinstance(statement, Stochastic | Potential)
        name, value = (
            (statement.name, statement.value)
            if isinstance(statement, Potential)
            else (statement.target.name, statement.log_density)
        )
        layout = self._expander.begin_statement(dependent, f"{name}.logp")
        if not isinstance(value, LogDensity):
            nodes = self._expander.expand_expression(value, layout.entries)
        elif (
            value.distribution.family.is_categorical
            and not value.distribution.is_bounded
            and value.distribution.args[0].shape[0] > MAX_DIRECT_CATEGORIES
        ):
            nodes = self._lower_categorical_density(value, layout)
        else:
            nodes = self._lower_density(value, layout)
        return FactorTables(layout, np.broadcast_to(nodes, len(layout.entries)))

    def _lower_density(self, density: LogDensity, layout: TableLayout) -> np.ndarray:
        scalar_ir, distribution = self.scalar_ir, density.distribution
        args = [self._expander.expand_expression(child, layout.entries) for child in get_children(density)]
        nodes = np.full(len(layout.entries), -1)
        nodes[
            np.broadcast_to(
                _find_zero_density(distribution, [scalar_ir.constant_values[arg] for arg in args]), len(nodes)
            )
        ] = LOG_ZERO
        has_constant_bounds = not distribution.family.out_dims and all(
            scalar_ir.is_constant(arg).all() for arg in args[len(distribution.args) :]
        )
        if has_constant_bounds and not distribution.is_normalized:
            distribution = DistributionCall(distribution.family, distribution.args)
            density, args = LogDensity(distribution, density.value), [*args[: len(distribution.args)], args[-1]]
        if (distribution.family is DBIN and not distribution.is_bounded) or (
            distribution.family is DPOIS and has_constant_bounds
        ):
            self._linearize_count_density(density, layout, np.broadcast_arrays(*args, nodes)[:-1], nodes)
        pending_indices = np.flatnonzero(nodes < 0)
        if len(pending_indices):
            args = [select_broadcast_rows(arg, pending_indices) for arg in args]
            normal_nodes = _lower_normal_density(distribution, args, scalar_ir)
            nodes[pending_indices] = (
                scalar_ir.add_operation(make_operation_builder(density), args) if normal_nodes is None else normal_nodes
            )
        return nodes

    def _lower_categorical_density(self, density: LogDensity, layout: TableLayout) -> np.ndarray:
        """Lower a `dcat` density, normalizing each distinct weight vector once."""
        scalar_ir, entries = self.scalar_ir, layout.entries
        weights, weight_rows = self._expander.expand_distinct_vectors(density.distribution.args[0], entries)
        value = np.broadcast_to(self._expander.expand_expression(density.value, entries), len(entries))
        if not scalar_ir.is_constant(value).all():
            return self._lower_density(density, layout)
        category = scalar_ir.constant_values[value]
        in_support = np.isin(category, np.arange(1, weights.shape[1] + 1))
        weight = np.where(in_support, weights[weight_rows, np.where(in_support, category - 1, 0).astype(np.intp)], ZERO)
        total = scalar_ir.add_operation(partial(build_call, "sum"), [weights])
        validity = scalar_ir.add_operation(
            lambda w, total: build_probability_check(build_call("/", build_call("min", w), total)), [weights, total]
        )
        nodes, is_nonzero = np.full(len(entries), LOG_ZERO), weight != ZERO
        nodes[is_nonzero] = scalar_ir.add_operation(
            lambda weight, total, validity: build_call(
                "+", build_log_density("dbern", make_scalar(1), build_call("/", weight, total)), validity
            ),
            [weight[is_nonzero], total[weight_rows[is_nonzero]], validity[weight_rows[is_nonzero]]],
        )
        return nodes

    def _linearize_count_density(
        self, density: LogDensity, layout: TableLayout, args: tuple[np.ndarray, ...], output_nodes: np.ndarray
    ) -> None:
        """Fill `output_nodes` for the rows of `y ~ dbin(p, N)` or `N ~ dpois(lambda)` whose only variable is N.

        Such a log density is its value at the first state, plus a slope times the state, plus a constant per state.
        """
        scalar_ir, entries = self.scalar_ir, layout.entries
        if not entries.scope.shape[1] or not self._linearizes_counts:
            return
        is_binomial = density.distribution.family is DBIN
        first_entries = layout.offsets[entries.row_indices]
        count = scalar_ir.constant_values[args[1 if is_binomial else -1]]
        successes = scalar_ir.constant_values[args[2]] if is_binomial else np.zeros(len(entries))
        is_linear = (
            (entries.scope[:, 1:] == NO_VARIABLE).all(axis=1)
            & (layout.sizes[entries.row_indices] > MAX_DIRECT_COUNT_STATES)
            & np.all([arg == arg[first_entries] for arg in (args[:1] if is_binomial else args[:-1])], axis=0)
            & (scalar_ir.batch_indices[args[0]] >= 0)
            & (count == count[first_entries] + entries.states[:, 0])
            & (successes == successes[first_entries])
            & (output_nodes != LOG_ZERO)
        )
        row_mask = np.logical_and.reduceat(is_linear, layout.offsets)
        starts, entry_mask = layout.offsets[row_mask], row_mask[entries.row_indices]
        constants = (
            special.gammaln(count + 1) - special.gammaln(count - successes + 1)
            if is_binomial
            else -special.gammaln(count + 1)
        )
        output_nodes[entry_mask] = scalar_ir.intern_constants(
            constants[entry_mask] - constants[first_entries[entry_mask]]
        )
        self.state_independent_nodes.append(
            scalar_ir.add_operation(make_operation_builder(density), [arg[starts] for arg in args])
        )
        self.slope_variables.append(layout.scope[row_mask, 0])
        self.slopes.append(
            scalar_ir.add_operation(_build_binomial_slope if is_binomial else _build_poisson_slope, [args[0][starts]])
        )


def _build_binomial_slope(p: Expr) -> Expr:
    return build_log_density("dbern", make_scalar(0), p)


def _build_poisson_slope(rate: Expr) -> Expr:
    return build_call("log", build_call("pmax", rate, make_scalar(0)))


def _lower_normal_density(
    distribution: DistributionCall, args: list[np.ndarray], scalar_ir: ScalarIR
) -> np.ndarray | None:
    """Lower a normal or log-normal density with one logarithm per distinct precision. Return None if inapplicable."""
    location_scale = distribution.family.location_scale
    if not (location_scale and location_scale.is_normal) or distribution.family.out_dims or distribution.is_bounded:
        return None
    is_lognormal = location_scale.is_log_scale
    mean, precision, value = args
    if MIN_ENTRIES_PER_PRECISION * len(sort_unique(precision)) > max(map(len, args)):
        return None
    if is_lognormal and not (scalar_ir.constant_values[value] > 0).all():
        return None
    if is_lognormal:
        value = scalar_ir.intern_constants(np.log(scalar_ir.constant_values[value]))
    log_normalizer = scalar_ir.add_operation(
        lambda precision: build_log_density("dnorm", make_scalar(0), make_scalar(0), precision), [precision]
    )

    def build_density(mean: Expr, precision: Expr, value: Expr, log_normalizer: Expr) -> Expr:
        square = build_call("^", build_call("-", value, mean), make_scalar(2))
        density = build_call("-", log_normalizer, build_call("*", build_call("*", make_scalar(0.5), precision), square))
        return build_call("-", density, value) if is_lognormal else density

    return scalar_ir.add_operation(build_density, [mean, precision, value, log_normalizer])


def _find_zero_density(distribution: DistributionCall, operand_values: list[np.ndarray]) -> np.ndarray:
    """Return where the density is certainly zero. `operand_values` are arguments, bounds and value; NaN if unknown."""
    args, value = operand_values[: len(distribution.args)], operand_values[-1]
    family = distribution.family
    if family.out_dims:
        return ((args[0] == 0) & (value > 0)).any(axis=1) if family.is_zero_at_zero else np.zeros(1, bool)
    lower, upper = compute_support(distribution, operand_values[:-1])
    outside_support = (value < lower) | (value > upper)
    if family.is_categorical:
        return outside_support | ((args[0] == 0) & (value[:, None] == np.arange(1, args[0].shape[1] + 1))).any(axis=1)
    return outside_support | ((args[0] == 0) & (value > 0)) if family.is_zero_at_zero else outside_support


def find_feasible_states(factors: list[FactorTables], domains: Domains) -> np.ndarray:
    """Return the mask of domain values with a feasible entry in every table of their variable (arc consistency)."""
    is_feasible = np.ones(len(domains.values), bool)
    constraining_tables = [
        tables for tables in factors if tables.layout.scope.size and (tables.nodes == LOG_ZERO).any()
    ]
    constraints = []
    for tables in constraining_tables:
        layout, entries = tables.layout, tables.layout.entries
        slots = (np.cumsum(layout.extents) - layout.extents.ravel()).reshape(layout.extents.shape)[
            entries.row_indices
        ] + entries.states
        states = domains.offsets[entries.scope] + entries.states
        state_of_slot = np.empty(layout.extents.sum(), np.intp)
        state_of_slot[slots] = states
        is_possible = tables.nodes != LOG_ZERO
        constraints.append((slots[is_possible], states[is_possible], state_of_slot))
    for _ in range(MAX_PROPAGATION_SWEEPS):
        previous_count = is_feasible.sum()
        for slots, states, state_of_slot in constraints:
            is_supported = np.zeros(len(state_of_slot), bool)
            is_supported[slots[is_feasible[states].all(axis=1)]] = True
            is_feasible[state_of_slot[~is_supported]] = False
            is_feasible[NO_VARIABLE] = True
        if is_feasible.sum() == previous_count:
            break
    return is_feasible
