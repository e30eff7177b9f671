"""The joint density of a unit's observations and latent nodes, on a grid of the latent nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import numpy as np

from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import build_constant, build_distribution_call, is_fixed_access, select_entries
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    make_scalar,
    walk_expressions,
)
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call
from bugs2pymc.patterns.units import UnitFamily
from bugs2pymc.transforms.marginalization.units.copies import UnitCopies, UnsupportedUnitError
from bugs2pymc.transforms.rewrite import StatementProgram

# Quadrature nodes on an axis at level 0. Heuristic: they are accurate enough to find the posterior's mode.
NORMAL_NODE_COUNT, UNIFORM_NODE_COUNT = 28, 12
REFINEMENT_RATIO = 1.5  # heuristic: the error falls exponentially, so each level is a reference for the one before
RASTER_FUNCTIONS = ("trunc", "floor")  # they look a coordinate up in a habitat mask
MAX_RASTER_SIDE = 100  # heuristic: cells; a larger raster exceeds the table limit
NORMAL_RANGE = 7.0  # in standard deviations; the mass beyond it is 3e-12
MAX_INDICATOR_COUNT = 3  # heuristic: each joint state of the indicators has statements of its own
MAX_TABLE_ENTRIES = 3_000_000  # heuristic: a gradient then takes some 20 ms


@dataclass(frozen=True, eq=False)
class Axis:
    """The values of one latent node, or its standard scores if it is normal, and their log weights."""

    values: np.ndarray
    log_weights: np.ndarray
    is_indicator: bool = False


@dataclass(frozen=True, eq=False)
class Rule:
    """The product of the axes at `level`, or the `node_indices` of that product with multiples of their weights."""

    level: int = 0
    node_indices: np.ndarray | None = None
    multipliers: np.ndarray | None = None
    compute_reference: Callable[[ValueStore], np.ndarray] | None = None  # the log integrals on the entire product


@dataclass(frozen=True, eq=False)
class Grid:
    """Tables in the graph of `program`, which computes `log_sums`.

    The states are the `node_count` nodes of the rule, for each joint value of the unit's indicators.
    """

    program: StatementProgram
    log_sums: FlatAccess  # (class, joint value of the indicators): `log_joint` summed over the nodes
    log_joint: FlatAccess  # (class, state), with the quadrature weights
    latent_values: FlatAccess  # (latent node, state)
    node_count: int

    @property
    def log_integrals(self) -> Expr:
        """The log probability of each class's observations."""
        return build_call("logsumexp", self.log_sums)


def build_axes(family: UnitFamily, level: int) -> list[Axis]:
    """Return an axis for each latent node of a unit. Each `level` refines the continuous ones."""
    expressions = walk_expressions(*(expr for statement in family.rows for expr in statement.inputs))
    has_raster = any(isinstance(expr, Call) and expr.function.name in RASTER_FUNCTIONS for expr in expressions)
    return [
        _build_axis(statement.select_rows(row), level, has_raster)
        for statement in family.get_stochastic(Role.LATENT)
        for row in family.rows[statement][0][:, None]
    ]


def _build_axis(statement: Stochastic, level: int, has_raster: bool) -> Axis:
    family, refinement = statement.distribution.family, REFINEMENT_RATIO**level
    lower, upper = (float(bound[0]) for bound in compute_constant_bounds(statement))
    if family.is_discrete and family.is_proper and family.has_integer_values and upper - lower < MAX_TABLE_ENTRIES:
        values = np.arange(np.ceil(lower), np.floor(upper) + 1)
        return Axis(values, np.zeros(len(values)), is_indicator=(lower, upper) == (0, 1))
    if family.is_normal and family.has_precision:  # the midpoint rule converges exponentially on the real line
        node_count = ceil(NORMAL_NODE_COUNT * refinement)
        spacing = 2 * NORMAL_RANGE / node_count
        scores = (np.arange(node_count) + 0.5) * spacing - NORMAL_RANGE
        return Axis(scores, np.log(spacing / np.sqrt(2 * np.pi)) - scores**2 / 2)
    if not (family.is_uniform and lower < upper and all(isinstance(arg, Const) for arg in statement.inputs)):
        raise UnsupportedUnitError
    edges, node_count = np.array([lower, upper]), ceil(UNIFORM_NODE_COUNT * refinement)
    if has_raster and upper - lower <= MAX_RASTER_SIDE:  # one Gauss-Legendre rule for each cell
        edges, node_count = np.union1d(edges, np.arange(np.ceil(lower), upper)), level + 1
    (nodes, weights), widths = np.polynomial.legendre.leggauss(node_count), np.diff(edges)[:, None]
    return Axis((edges[:-1, None] + widths * (nodes + 1) / 2).ravel(), np.log(widths * weights / 2).ravel())


def build_grid(graph: Graph, family: UnitFamily, rule: Rule) -> Grid:
    """Return the grid for each class of `family`. Its program's graph is `graph` with further statements."""
    axes, class_units = build_axes(family, rule.level), family.classify_units(graph)[0]
    shape = [1 if axis.is_indicator else len(axis.values) for axis in axes]
    row_count = len(class_units) + max(rows.shape[1] for rows in family.rows.values())
    if (
        sum(axis.is_indicator for axis in axes) > MAX_INDICATOR_COUNT
        or not 0 < prod(shape) * row_count <= MAX_TABLE_ENTRIES
    ):
        raise UnsupportedUnitError
    node_indices = np.indices(shape).reshape(len(axes), -1)
    if rule.node_indices is not None:
        node_indices = node_indices[:, rule.node_indices]
    node_count, class_count = node_indices.shape[1], len(class_units)
    # Each joint value of the indicators has statements of its own, in which they are constants.
    indicator_states = (
        np.indices([len(axis.values) if axis.is_indicator else 1 for axis in axes]).reshape(len(axes), -1).T
    )
    copies = UnitCopies(graph, family, node_count)
    log_joint = copies.add_array("unit.joint", (class_count, len(indicator_states), node_count))
    log_sums = copies.add_array("unit.sums", (class_count, len(indicator_states)))
    latent_values = copies.add_array("unit.values", (len(axes), len(indicator_states), node_count))
    for state_index, indicator_state in enumerate(indicator_states):
        if state_index:
            copies = UnitCopies(copies.build_graph(), family, node_count)
        log_prior: Expr = Const(np.zeros(node_count) if rule.multipliers is None else np.log(rule.multipliers))
        for axis_index, (target, prior) in enumerate(copies.iterate_latent_rows()):
            axis, indices = axes[axis_index], node_indices[axis_index] + indicator_state[axis_index]
            value = _place_nodes(axis, indices, prior)
            copies.define_elements(target, value)
            copies.define_elements(_select_elements(latent_values, (axis_index, state_index)), value)
            log_factor = build_call("+", Const(axis.log_weights[indices]), _build_log_prior(prior, target, value))
            log_prior = build_call("+", log_prior, log_factor)
        prior_row = copies.store_log_densities(log_prior, 1, "unit")
        prior_matrix = build_call("matmul", Const(np.ones((1, class_count, 1))), prior_row)
        copies.define_elements(
            _select_elements(log_joint, np.s_[None, :, state_index]),
            build_call("+", copies.build_log_likelihood(class_units), prior_matrix),
        )
        copies.define_elements(
            _select_elements(log_sums, np.s_[:, state_index]),
            copies.fold_expression(build_call("logsumexp", _select_elements(log_joint, np.s_[:, state_index]))),
        )
    log_joint, latent_values = (
        FlatAccess(table.name, table.flat_indices.reshape(len(table.flat_indices), -1))
        for table in (log_joint, latent_values)
    )
    return Grid(StatementProgram(copies.build_graph(), (), (log_sums,)), log_sums, log_joint, latent_values, node_count)


def _select_elements(table: FlatAccess, index: Any) -> FlatAccess:
    return FlatAccess(table.name, table.flat_indices[index])


def _place_nodes(axis: Axis, node_indices: np.ndarray, prior: DistributionCall) -> Expr:
    """Return the value of a latent node in each copy."""
    values = build_constant(axis.values[node_indices])
    if not prior.family.is_normal:
        return values
    mean, precision = prior.args
    return build_call("+", mean, build_call("/", values, build_call("sqrt", precision)))


def _build_log_prior(prior: DistributionCall, target: FlatAccess, value: Expr) -> Expr:
    """Return the log prior density of `target`, except for what the weights of its axis include."""
    if prior.family.is_normal:  # the standard scores have constant weights, which a tiny scale cannot round away
        if not prior.is_bounded:
            return make_scalar(0)
        log_mask = LogDensity(build_distribution_call("dflat", lower=prior.lower, upper=prior.upper), target)
        return build_call("-", log_mask, LogMass(prior)) if prior.is_normalized else log_mask
    if prior.family.is_categorical and not prior.is_bounded and is_fixed_access(weights := prior.args[0]):
        assert isinstance(value, Const)
        # The family's formula would read all weights for each value.
        ((_, weight),) = select_entries(weights, np.arange(len(value.value)), value.value.astype(np.intp) - 1)
        log_mask = LogDensity(build_distribution_call("dflat", lower=make_scalar(0)), build_call("min", weights))
        return build_call("+", build_call("log", build_call("/", weight, build_call("sum", weights))), log_mask)
    return LogDensity(prior, target)
