"""The partition of latent variables into blocks that are independent given all other nodes.

A block's variables are ranked so that each factor depends on at most `width` consecutive ones. A window of that width
then slides over the block in steps, and the variable of rank r uses the table axis r % width. A Markov chain has width
2 and many steps; a block that is enumerated jointly has one step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from bugs2pymc.ir.editing import find_distinct_rows, group_indices_by_key
from bugs2pymc.results.pointwise.factors import FactorGraph
from bugs2pymc.results.pointwise.units import NO_UNIT

# Heuristic limits: beyond them, a block of a few hundred rows takes longer to integrate than to sample.
MAX_WINDOW_WIDTH = 10
MAX_WINDOW_STATES = 2000
MAX_CONTINUOUS_VARIABLES = 4
CONTINUOUS_STATE_COST = 4  # the states that a continuous variable counts as: about the order of a typical rule


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Blocks of similar size, which are evaluated together. Continuous variables use the axes after `state_counts`."""

    block_count: int
    state_counts: tuple[int, ...]
    continuous_count: int
    has_split_units: bool  # each block has one unit, whose factors are in several steps
    variables: np.ndarray
    variable_blocks: np.ndarray
    variable_axes: np.ndarray
    factors: np.ndarray  # ascending
    factor_blocks: np.ndarray
    factor_steps: np.ndarray

    def select_blocks(self, blocks: np.ndarray) -> "BlockLayout":
        """Return the layout of `blocks`, which are ascending, renumbered from 0."""
        has_variable, has_factor = np.isin(self.variable_blocks, blocks), np.isin(self.factor_blocks, blocks)
        return replace(
            self,
            block_count=len(blocks),
            variables=self.variables[has_variable],
            variable_blocks=np.searchsorted(blocks, self.variable_blocks[has_variable]),
            variable_axes=self.variable_axes[has_variable],
            factors=self.factors[has_factor],
            factor_blocks=np.searchsorted(blocks, self.factor_blocks[has_factor]),
            factor_steps=self.factor_steps[has_factor],
        )


def _reduce_by_key(ufunc: np.ufunc, keys: np.ndarray, values: np.ndarray, initial: np.ndarray) -> np.ndarray:
    ufunc.at(initial, keys, values)
    return initial


def _compute_spread(keys: np.ndarray, values: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum of the non-negative `values` by key, and their range; both are -1 for an absent key."""
    maximum = _reduce_by_key(np.maximum, keys, values, np.full(key_count, -1))
    return maximum, maximum - _reduce_by_key(np.minimum, keys, values, np.maximum(maximum, 0))


def _rank_variables(scopes: sparse.csr_array, blocks: np.ndarray, is_discrete: np.ndarray) -> np.ndarray:
    """Return each variable's rank in its block: discrete variables first, in an order of small bandwidth."""
    narrow_scopes = scopes[:, np.flatnonzero(scopes.sum(axis=0) <= MAX_WINDOW_WIDTH)]
    is_large = np.bincount(blocks)[blocks] > 2
    order_keys = np.argsort(reverse_cuthill_mckee((narrow_scopes @ narrow_scopes.T).tocsr(), symmetric_mode=True))
    order = np.lexsort((order_keys * is_large, ~is_discrete, blocks))
    return np.argsort(order) - np.searchsorted(blocks[order], blocks)


def partition_variables(
    graph: FactorGraph, variables: np.ndarray, scopes: sparse.csr_array, state_counts: np.ndarray
) -> Iterator[BlockLayout]:
    """Yield layouts of the blocks that can be integrated. `scopes` has the factors that depend on each variable."""
    adjacency = sparse.block_array([[None, scopes], [scopes.T, None]], format="csr")
    block_count, node_blocks = connected_components(adjacency, directed=False)
    blocks, is_discrete = node_blocks[: len(variables)], graph.is_discrete[variables]
    factors = np.unique(scopes.indices)
    factor_blocks, factor_units = node_blocks[len(variables) + factors], graph.factor_units[factors]

    def count_by_block(keys: np.ndarray) -> np.ndarray:
        return np.bincount(keys, minlength=block_count)

    ranks, continuous_counts = _rank_variables(scopes, blocks, is_discrete), count_by_block(blocks[~is_discrete])
    entry_variables, entry_factors = scopes.nonzero()
    max_ranks, rank_ranges = (
        column[factors] for column in _compute_spread(entry_factors, ranks[entry_variables], scopes.shape[1])
    )
    min_widths = np.maximum(count_by_block(blocks) * (continuous_counts > 0), 1)
    widths = _reduce_by_key(np.maximum, factor_blocks, rank_ranges + 1, min_widths)
    axes = np.minimum(ranks % widths[blocks], MAX_WINDOW_WIDTH - 1)
    steps = np.maximum(max_ranks + 1 - widths[factor_blocks], 0)
    axis_sizes = np.ones((block_count, MAX_WINDOW_WIDTH))
    np.maximum.at(axis_sizes, (blocks, axes), np.where(is_discrete, state_counts, CONTINUOUS_STATE_COST))

    is_observed = factor_units != NO_UNIT
    max_units, unit_ranges = _compute_spread(factor_blocks[is_observed], factor_units[is_observed], block_count)
    pairs, pair_indices = np.unique(
        factor_blocks[is_observed].astype(np.int64) * graph.units.count + factor_units[is_observed], return_inverse=True
    )
    is_split_pair = _compute_spread(pair_indices, steps[is_observed], len(pairs))[1] > 0
    has_split_units = count_by_block(pairs[is_split_pair] // graph.units.count) > 0
    # Quadrature gives the integral with the observations only. That without them must be 1: the block's own priors.
    is_foreign = ~is_observed & ~np.isin(factors, graph.variable_factors[variables])
    is_closed = (unit_ranges == 0) & (count_by_block(factor_blocks[is_foreign]) == 0)
    is_valid = (
        (max_units != NO_UNIT)
        & (widths <= MAX_WINDOW_WIDTH)
        & (axis_sizes.prod(axis=1) <= MAX_WINDOW_STATES)
        & ((continuous_counts == 0) | (is_closed & (continuous_counts <= MAX_CONTINUOUS_VARIABLES)))
        & (~has_split_units | (unit_ranges == 0))
    )

    valid_blocks = np.flatnonzero(is_valid)
    step_counts = count_by_block(blocks) - widths + 1
    size_classes = np.ceil(np.log2(np.column_stack([axis_sizes, step_counts])[valid_blocks]))
    keys = [size_classes, *(column[valid_blocks] for column in (widths, continuous_counts, has_split_units))]
    all_blocks = BlockLayout(block_count, (), 0, False, variables, blocks, axes, factors, factor_blocks, steps)
    for _, indices in group_indices_by_key(find_distinct_rows(keys, len(valid_blocks))[1]):
        members, first = valid_blocks[indices], valid_blocks[indices[0]]
        yield replace(
            all_blocks.select_blocks(members),
            state_counts=tuple(map(int, axis_sizes[members, : widths[first] - continuous_counts[first]].max(axis=0))),
            continuous_count=int(continuous_counts[first]),
            has_split_units=bool(has_split_units[first]),
        )
