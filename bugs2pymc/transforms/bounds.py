"""Apply bounds to latent nodes while preserving the normalizing constants of their densities."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from bugs2pymc.analysis.support import get_support_arguments
from bugs2pymc.ir.editing import (
    broadcast_rows,
    build_potential,
    filter_rows,
    find_definitions,
    group_indices_by_key,
    rebind_counters,
)
from bugs2pymc.ir.expressions import Const, DistributionCall, Expr, LogMass, select_expr_rows
from bugs2pymc.ir.graph import Graph, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_node


class Side(Enum):
    LOWER = -1
    UPPER = 1

    def get_bound(self, distribution: DistributionCall) -> Expr | None:
        return distribution.lower if self is Side.LOWER else distribution.upper

    def replace_bound(self, distribution: DistributionCall, bound: Expr | None) -> DistributionCall:
        return replace(distribution, lower=bound) if self is Side.LOWER else replace(distribution, upper=bound)

    def tighten_bound(self, first: Expr, second: Expr) -> Expr:
        return build_call("pmax" if self is Side.LOWER else "pmin", first, second)

    def get_support_argument(self, distribution: DistributionCall) -> Expr | None:
        """Return the argument that bounds the support of `distribution` on this side, or None."""
        return get_support_arguments(distribution)[self is Side.UPPER]


@dataclass(frozen=True, eq=False)
class BoundConstraint:
    """Inclusive bounds on scalar latent elements: row `k` of `bound` applies to `flat_indices[k]`."""

    name: str
    flat_indices: np.ndarray
    side: Side
    bound: Expr
    is_implied: bool = False  # the density is already zero outside the bound

    def select_rows(self, rows: np.ndarray) -> "BoundConstraint":
        return replace(self, flat_indices=self.flat_indices[rows], bound=select_expr_rows(self.bound, rows))


def add_bound(statement: Stochastic, side: Side, bound: Expr) -> list[Stochastic]:
    """Add `bound` to a statement that is not truncated. Rows where `bound` is infinite are split off unchanged."""
    is_finite = np.ones(statement.iterations.row_count, bool)
    if isinstance(bound, Const):
        is_finite = broadcast_rows(np.isfinite(bound.value), statement.iterations.row_count)
    statements = filter_rows(statement, ~is_finite)
    for subset in filter_rows(statement, is_finite):
        new_bound = rebind_counters(
            bound if is_finite.all() else select_expr_rows(bound, np.flatnonzero(is_finite)), subset.iterations
        )
        old_bound = side.get_bound(subset.distribution)
        distribution = side.replace_bound(
            subset.distribution, new_bound if old_bound is None else side.tighten_bound(old_bound, new_bound)
        )
        statements.append(replace(subset, distribution=replace(distribution, is_normalized=False)))
    return statements


def apply_bound_constraints(graph: Graph, constraints: Iterable[BoundConstraint], description: str) -> Graph:
    """Return a graph whose density is unchanged where `constraints` hold, and zero elsewhere."""
    partitions: dict[Statement, list[tuple[np.ndarray, Stochastic]]] = {}  # with the original row indices
    normalizers: dict[Statement, list[Statement]] = {}
    for constraint in (
        split_constraint
        for input_constraint in constraints
        for split_constraint in _split_by_unique_element(input_constraint)
    ):
        for statement, member_indices, rows in find_definitions(graph, constraint.name, constraint.flat_indices):
            assert isinstance(statement, Stochastic)
            constraint_rows = np.full(statement.iterations.row_count, -1)
            constraint_rows[rows] = member_indices
            previous_partition = partitions.get(statement, [(np.arange(statement.iterations.row_count), statement)])
            partitions[statement] = []
            for original_rows, fragment in previous_partition:
                is_constrained = constraint_rows[original_rows] >= 0
                partitions[statement] += [
                    (original_rows[~is_constrained], remainder) for remainder in filter_rows(fragment, ~is_constrained)
                ]
                for subset in filter_rows(fragment, is_constrained):
                    if (
                        subset.distribution.is_bounded
                        and subset.distribution.is_normalized
                        and subset.distribution.family.is_proper
                    ):
                        normalizer = build_call("neg", fold_node(LogMass(subset.distribution)))
                        normalizers.setdefault(statement, []).append(
                            build_potential(subset, normalizer, "divisor", "the normalizing constant of T()")
                        )
                    (subset,) = add_bound(
                        subset,
                        constraint.side,
                        select_expr_rows(constraint.bound, constraint_rows[original_rows[is_constrained]]),
                    )
                    subset = replace(
                        subset, note=description, split_source=None, has_implied_bounds=constraint.is_implied
                    )
                    partitions[statement].append((original_rows[is_constrained], subset))
    return graph.replace_statements(
        {
            old_statement: [*(new_statement for _, new_statement in partition), *normalizers.get(old_statement, [])]
            for old_statement, partition in partitions.items()
        }
    )


def _split_by_unique_element(constraint: BoundConstraint) -> Iterator[BoundConstraint]:
    """Yield equivalent constraints in which constant bounds are finite and no element occurs twice."""
    if isinstance(constraint.bound, Const):
        slack = constraint.side.value * broadcast_rows(constraint.bound.value, len(constraint.flat_indices))
        order = np.lexsort((slack, constraint.flat_indices))
        tightest = order[count_prior_occurrences(constraint.flat_indices[order]) == 0]
        yield constraint.select_rows(tightest[np.isfinite(slack[tightest])])
    else:
        for _, rows in group_indices_by_key(count_prior_occurrences(constraint.flat_indices)):
            yield constraint.select_rows(rows)


def count_prior_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return, for each entry of `keys`, the number of earlier entries with the same key."""
    order = np.argsort(keys, kind="stable")
    occurrence_counts = np.empty(len(keys), int)
    occurrence_counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return occurrence_counts
