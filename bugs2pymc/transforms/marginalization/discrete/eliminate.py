"""Variable elimination, vectorized over the variables of each round."""

from dataclasses import dataclass

import numpy as np

from bugs2pymc.ir.editing import find_distinct_rows
from bugs2pymc.ir.expressions import Const, Expr, make_scalar
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.transforms.marginalization.discrete.elimination_order import EliminationRound
from bugs2pymc.transforms.marginalization.discrete.factors import Factors
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import (
    LOG_ZERO,
    ZERO,
    ScalarIR,
    group_by_width,
    pad_segments,
)
from bugs2pymc.transforms.marginalization.discrete.tables import (
    NO_VARIABLE,
    Domains,
    FactorTables,
    TableLayout,
    build_padded_scopes,
    enumerate_segments,
)

MIN_BUCKET_WIDTH = 4  # smaller domains are padded into one bucket; heuristic that trades padding against statements
MIN_SLOPE = -1e100  # replaces a slope of minus infinity, whose product with state 0 would be NaN


@dataclass(frozen=True, eq=False)
class Bucket:
    """The log weights of the states of some variables of one round, for each joint state of their neighbours.

    Entry `e` of `layout` has the log weights `log_weights[weight_rows[e]] + slopes[weight_rows[e]] * state`.
    """

    variables: np.ndarray
    layout: TableLayout
    weight_rows: np.ndarray
    log_weights: np.ndarray
    slopes: np.ndarray


def eliminate_variables(
    scalar_ir: ScalarIR, factors: Factors, rounds: list[EliminationRound], domains: Domains
) -> tuple[np.ndarray, list[Bucket]]:
    """Return nodes whose sum is the log marginal density, and the buckets in elimination order."""
    slopes = factors.sum_slopes()
    tables = list(factors.tables)
    pending_masks = [np.ones(len(table.layout.scope), bool) for table in tables]
    buckets = []
    for current_round in rounds:
        scalar_ir.label = "joint"
        neighbours, sizes = build_padded_scopes(current_round.neighbours), domains.sizes[current_round.variables]
        joint_layout = TableLayout(np.column_stack([neighbours, current_round.variables]), domains)
        log_weights = _join_tables(scalar_ir, tables, pending_masks, joint_layout, len(domains.sizes))
        scalar_ir.raise_if_error(log_weights)
        scalar_ir.label = "marginal"
        for member_indices, width in group_by_width(np.maximum(sizes, min(sizes.max(), MIN_BUCKET_WIDTH))):
            variables, layout = (
                current_round.variables[member_indices],
                TableLayout(neighbours[member_indices], domains),
            )
            row_indices, local_indices = enumerate_segments(layout.sizes)
            widths = sizes[member_indices][row_indices]
            matrix = pad_segments(
                log_weights,
                joint_layout.offsets[member_indices][row_indices] + local_indices * widths,
                widths,
                width,
                LOG_ZERO,
            )
            slope = slopes[variables][row_indices]
            first_indices, weight_rows = find_distinct_rows([matrix, slope], len(matrix))
            buckets.append(Bucket(variables, layout, weight_rows, matrix[first_indices], slope[first_indices]))
            tables.append(FactorTables(layout, marginalize_bucket(scalar_ir, buckets[-1])[weight_rows]))
            pending_masks.append(np.ones(len(variables), bool))
    remaining_nodes = [
        table.nodes[table.layout.offsets[row_mask]] for table, row_mask in zip(tables, pending_masks, strict=True)
    ]
    term_nodes = np.concatenate([*factors.state_independent_nodes, *remaining_nodes])
    scalar_ir.raise_if_error(term_nodes)
    return term_nodes, buckets


def _join_tables(
    scalar_ir: ScalarIR,
    tables: list[FactorTables],
    pending_masks: list[np.ndarray],
    joint_layout: TableLayout,
    variable_count: int,
) -> np.ndarray:
    """Sum, for each entry, the pending tables that contain the last variable of its scope. Mark them as consumed."""
    bucket_of = np.full(variable_count, NO_VARIABLE)
    bucket_of[joint_layout.scope[:, -1]] = np.arange(len(joint_layout.scope))
    entries, nodes = [], []
    for table, is_pending in zip(tables, pending_masks, strict=True):
        buckets = bucket_of[table.layout.scope].max(axis=1, initial=NO_VARIABLE)
        rows = np.flatnonzero(is_pending & (buckets != NO_VARIABLE))
        is_pending[rows] = False
        segment_indices, local_indices = enumerate_segments(joint_layout.sizes[buckets[rows]])
        entries.append(joint_layout.offsets[buckets[rows]][segment_indices] + local_indices)
        nodes.append(
            table.nodes[
                table.layout.find_entry_indices(rows[segment_indices], joint_layout.entries.select_entries(entries[-1]))
            ]
        )
    return scalar_ir.sum_groups(np.concatenate(entries), np.concatenate(nodes), len(joint_layout.entries))


def marginalize_bucket(scalar_ir: ScalarIR, bucket: Bucket) -> np.ndarray:
    nodes = np.empty(len(bucket.log_weights), np.intp)
    has_no_slope = (bucket.slopes == ZERO) | (bucket.log_weights == LOG_ZERO).all(axis=1)
    unsloped_weights = bucket.log_weights[has_no_slope]
    group_indices = np.repeat(np.arange(len(unsloped_weights)), unsloped_weights.shape[1])
    nodes[has_no_slope] = scalar_ir.reduce_groups(
        "logsumexp", group_indices, unsloped_weights.ravel(), len(unsloped_weights), LOG_ZERO
    )
    nodes[~has_no_slope] = scalar_ir.add_operation(
        _build_sloped_marginal, [bucket.log_weights[~has_no_slope], bucket.slopes[~has_no_slope]]
    )
    return nodes


def add_slope(log_weights: Expr, slope: Expr) -> Expr:
    """Return `log_weights` plus `slope` times the state."""
    states = Const(np.arange(log_weights.shape[0], dtype=float)[None])
    return build_call("+", log_weights, build_call("*", clip_slope(slope), states))


def clip_slope(slope: Expr) -> Expr:
    return build_call("pmax", slope, make_scalar(MIN_SLOPE))


def _build_sloped_marginal(log_weights: Expr, slope: Expr) -> Expr:
    return build_call("logsumexp", add_slope(log_weights, slope))
