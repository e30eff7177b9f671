"""Integrate out normal scores under a normal likelihood, where each unit has a few: factor and latent-trait models.

Given the other nodes, the scores of a unit are normal with precision `Q` and mean `m = Q^-1 b`. The integral of the
density is then its value at `m`, times `det(Q / 2 pi)^(-1/2)`. So every statement stays, and only the scores change.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from math import prod

import numpy as np

from bugs2pymc.ir.editing import (
    build_constant,
    build_distribution_call,
    build_potential,
    find_distinct_rows,
    format_target_names,
)
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, Take, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.lazy_imports import csgraph, sparse
from bugs2pymc.patterns.gaussian_blocks import GaussianBlock, find_gaussian_block
from bugs2pymc.patterns.quadratic_form import (
    UNIT_INDEX,
    Entries,
    QuadraticForm,
    build_quadratic_form,
    number_variables,
)
from bugs2pymc.transforms.density_splitting import split_density
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram

MAX_SCORE_COUNT = 12  # for each unit; heuristic: the cost of a unit's factorization, if the units differ
# Heuristic: a smaller array, such as the intercepts, is shared by the units and would join them into one.
MIN_RELATIVE_ARRAY_SIZE = 1 / MAX_SCORE_COUNT
MAX_TABLE_SIZE = 20_000_000  # of the dense weights of `Q` or of `b`: 160 MB
NOTE = "the conditional mean of scores that are integrated out"
CHILD_NOTE = "a child of scores that are integrated out"


def find_score_block(graph: Graph) -> GaussianBlock | None:
    """Return the block of the large normal arrays, if it is exactly normal given other nodes that are continuous."""
    if any(statement.distribution.family.is_discrete for statement in graph.get_stochastic(Role.LATENT)):
        return None
    block = find_gaussian_block(graph, MIN_RELATIVE_ARRAY_SIZE)
    if block is None or block.other_terms:
        return None
    return block if all(statement.distribution.family.is_normal for statement in block.statements) else None


def marginalize_scores(graph: Graph) -> Rewrite | None:
    if (block := find_score_block(graph)) is None:
        return None
    variable_indices = number_variables(block)[0]
    if (form := build_quadratic_form(block, variable_indices)) is None or (units := _find_units(form)) is None:
        return None
    (unit_count, score_count), slots = units.shape, np.argsort(units.ravel())  # a slot is a flat index of `units`
    entries = replace(form.entries, weights=form.compute_weights(np.zeros(0), np.zeros(0)))
    linear, lower = (entries.select_subset((entries.rows == form.size) == is_linear) for is_linear in (True, False))
    builder = _StatementBuilder(graph, f"{block.statements[0].target.name}.", form)
    linear_table = builder.build_table(linear, slots[linear.columns], units.shape)
    rows, columns = np.sort([slots[lower.rows], slots[lower.columns]], axis=0)[::-1] % score_count
    triangle_indices = np.zeros((score_count, score_count), np.intp)
    triangle_size = score_count * (score_count + 1) // 2
    triangle_indices[np.tril_indices(score_count)] = np.arange(triangle_size)
    triangle_indices = np.maximum(triangle_indices, triangle_indices.T)
    targets = slots[lower.rows] // score_count * triangle_size + triangle_indices[rows, columns]
    precision_table = builder.build_table(lower, targets, (unit_count, triangle_size))
    if linear_table is None or precision_table is None:
        return None

    # Units with the same design and the same missing observations share their precision.
    weights, coefficients = precision_table
    first_units, classes = find_distinct_rows([weights], unit_count)
    triangle = build_call("matvec", Const(weights[first_units]), coefficients)
    precision = builder.define_array("precision", Take(triangle, triangle_indices), len(first_units))
    covariances = builder.define_array("covariance", build_call("inverse", precision), len(first_units))
    covariance = FlatAccess(covariances.name, covariances.flat_indices[classes if len(first_units) > 1 else slice(1)])
    information = build_call("matvec", build_constant(-linear_table[0]), linear_table[1])
    mean = builder.define_array("mean", build_call("matvec", covariance, information), unit_count)
    log_determinant = build_call("-", build_call("logdet", precision), make_scalar(score_count * np.log(2 * np.pi)))
    volume = Potential(
        name=f"{block.statements[0].target.name}_volume",
        value=build_call("*", Const(-np.bincount(classes) / 2), log_determinant),
        iterations=IterationSpace(len(first_units)),
    )
    draw = Stochastic(
        target=builder.declare_array("draw", units.shape),
        distribution=build_distribution_call("dmnorm.vcov", mean, covariance),
        role=Role.GENERATED,
        iterations=IterationSpace(unit_count),
    )

    def copy_scores(statement: Stochastic, name: str) -> Deterministic:
        target = statement.target
        value = FlatAccess(name, slots[variable_indices[target.name][target.flat_indices]])
        return Deterministic(
            target=target, value=value, iterations=statement.iterations, syntax_node=statement.syntax_node, note=NOTE
        )

    replacements: dict[Statement, list[Statement]] = {
        statement: [copy_scores(statement, mean.name), build_potential(statement, statement.log_density, "prior", NOTE)]
        for statement in block.statements
    }
    # The mean reads each latent child of the scores, such as a missing covariate, so its prior would close a cycle.
    for statement in graph.get_stochastic(Role.LATENT):
        if statement not in replacements and any(map(block.dependents.intersects, statement.inputs)):
            replacements[statement] = split_density(statement, graph, CHILD_NOTE)
    graph = graph.replace_statements(replacements, *builder.arrays)
    graph = replace(graph, statements=(*graph.statements, *builder.statements, volume))
    copies = (copy_scores(statement, draw.target.name) for statement in block.statements)
    recovery = StatementProgram(graph, (draw, *copies), temporary_names=frozenset(a.name for a in builder.arrays))
    description = f"{format_target_names(block.statements)}: normal scores integrated out, and drawn after sampling"
    return Rewrite(graph, (description,), recovery)


def _find_units(form: QuadraticForm) -> np.ndarray | None:
    """Return the variables of each conditionally independent unit, if all have the same small number."""
    entries = form.entries.select_subset(form.entries.rows < form.size)
    pattern = sparse.coo_array((np.ones(len(entries.rows)), (entries.rows, entries.columns)), (form.size, form.size))
    unit_count, labels = csgraph.connected_components(pattern, directed=False)
    sizes = np.bincount(labels)
    if sizes[0] > MAX_SCORE_COUNT or (sizes != sizes[0]).any():
        return None
    return np.argsort(labels, stable=True).reshape(unit_count, -1)


class _StatementBuilder:
    """Collects new arrays and their definitions, beginning with one that holds the factors of `form`."""

    def __init__(self, graph: Graph, prefix: str, form: QuadraticForm) -> None:
        self._graph, self._prefix = graph, prefix
        self.arrays: list[Array] = []
        self.statements: list[Deterministic] = []
        self._factor_name = self.declare_array("factors", (form.factor_count,)).name
        self.arrays[0].known_values[UNIT_INDEX], start = 1, UNIT_INDEX + 1
        for value, iterations in form.outputs:
            shape = (iterations.row_count, *value.shape)
            target = FlatAccess(self._factor_name, start + np.arange(prod(shape)).reshape(shape))
            self.statements.append(Deterministic(target=target, value=value, iterations=iterations))
            start += prod(shape)

    def declare_array(self, suffix: str, shape: tuple[int, ...]) -> FlatAccess:
        self.arrays.append(Array(self._graph.make_unique_name(self._prefix + suffix), np.full(shape, np.nan)))
        return FlatAccess(self.arrays[-1].name, np.arange(prod(shape)).reshape(shape))

    def define_array(self, suffix: str, value: Expr, row_count: int) -> FlatAccess:
        target = self.declare_array(suffix, (row_count, *value.shape))
        self.statements.append(Deterministic(target=target, value=value, iterations=IterationSpace(row_count)))
        return target

    def build_table(
        self, entries: Entries, targets: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, Expr] | None:
        """Return weights and a vector of coefficients whose product, of `shape`, sums `entries` at flat `targets`."""
        first_entries, classes = find_distinct_rows([entries.products], len(targets))
        if not 0 < prod(shape) * len(first_entries) <= MAX_TABLE_SIZE:
            return None
        weights = np.zeros((prod(shape), len(first_entries)))
        np.add.at(weights, (targets, classes), entries.weights)
        products = entries.products[first_entries]
        products = products[:, -max((products != UNIT_INDEX).sum(axis=1).max(), 1) :]  # sorted, so the 1s come first
        factors: list[Expr] = [FlatAccess(self._factor_name, column[None]) for column in products.T]
        return weights.reshape(*shape, -1), reduce(lambda left, right: build_call("*", left, right), factors)
