"""Checks the error of a quadrature rule at posterior draws, and chooses a small rule that is accurate enough.

Over the posterior's range the integrands span few dimensions. So a few nodes of a fine grid, with new positive weights,
give the same integrals (Tchakaloff's theorem), and are still a probability distribution outside that range.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

import numpy as np

from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.lazy_imports import special
from bugs2pymc.library.numpy_tensor import NUMPY_TENSOR
from bugs2pymc.patterns.units import UnitFamily
from bugs2pymc.transforms.marginalization.units.copies import UnsupportedUnitError
from bugs2pymc.transforms.marginalization.units.grid import Grid, Rule, build_axes, build_grid
from bugs2pymc.transforms.marginalization.units.recovery import MAX_PROPOSALS_PER_UNIT, TableCompiler
from bugs2pymc.transforms.rewrite import copy_latent_draws

CHECK_DRAW_COUNT = 32  # heuristic: the accuracy of the check against its cost
# A constant error leaves the posterior unchanged, but a large one shows that a few draws cannot judge the grid.
CONSTANT_ERROR_WEIGHT = 0.05
MAX_LEVEL = 9  # 38 times the nodes of level 0 on each axis; a slower convergence shows a discontinuity
# Two coarse grids also agree if both miss a narrow peak, so a dense grid confirms them at a few draws. Heuristic: a
# peak between 61 nodes on each of two axes has about 1e-4 of the area.
MAX_DENSE_NODE_COUNT, DENSE_DRAW_COUNT = 5000, 3
# Heuristics. A rule is fitted on a wider range than the draws and to a smaller error, so that later draws accept it.
TRAINING_DRAW_COUNT, TRAINING_SPREAD_FACTOR, TRAINING_MARGIN = 200, 2.5, 3.0
MIN_TRAINING_SPREAD = 0.1  # on the log or logit scale; heuristic: a few draws may be close together by chance
COMPRESSED_NODE_COUNTS = (24, 32, 48, 64, 96)  # multiples of the vector width
MIN_COMPRESSION_RATIO = 3  # heuristic: a smaller gain does not repay the risk of a restart


@dataclass(frozen=True, eq=False)
class RuleChooser:
    """Chooses the rule of one family of `graph`, for an error in the log posterior density of at most `tolerance`."""

    graph: Graph
    family: UnitFamily
    compile_table: TableCompiler
    tolerance: float

    @cached_property
    def _class_sizes(self) -> np.ndarray:
        return self.family.count_class_members(self.graph)

    @cached_property
    def _dense_grid(self) -> Grid | None:
        """The finest grid within `MAX_DENSE_NODE_COUNT` nodes and the table limit."""
        for level in range(MAX_LEVEL, 0, -1):
            axes = build_axes(self.family, level)
            if prod(len(axis.values) for axis in axes if not axis.is_indicator) <= MAX_DENSE_NODE_COUNT:
                with suppress(UnsupportedUnitError):
                    return build_grid(self.graph, self.family, Rule(level))
        return None

    def choose_rule(self, rule: Rule, grid: Grid, values: ValueStore) -> Rule | None:
        """Return `rule` if its `grid` is accurate at `values`, else a better rule, or None if there is none."""
        values = copy_latent_draws(self.graph, values, slice(None, None, ceil(values.draw_count / CHECK_DRAW_COUNT)))
        log_integrals = _integrate_grid(grid, values)
        log_proposal_counts = (np.log(self._class_sizes) - log_integrals).max(axis=1)
        if np.median(log_proposal_counts) > np.log(MAX_PROPOSALS_PER_UNIT * self.family.unit_count):
            return None
        if rule.compute_reference and self._is_accurate(log_integrals - rule.compute_reference(values)):
            return rule
        try:
            level, fine_grid, reference = self._refine_grid(max(rule.level - 1, 0), values)
        except UnsupportedUnitError:
            return None
        return rule if self._is_accurate(log_integrals - reference) else self._compress_grid(fine_grid, level, values)

    def _is_accurate(self, log_errors: np.ndarray, margin: float = 1.0) -> bool:
        """Judge the errors of the log integrals, shaped (draw, class)."""
        errors = log_errors @ self._class_sizes
        error = errors.std() + (CONSTANT_ERROR_WEIGHT if len(errors) > 1 else 1) * abs(errors.mean())
        return bool(margin * error <= self.tolerance)

    def _refine_grid(self, first_level: int, values: ValueStore) -> tuple[int, Grid, np.ndarray]:
        """Return the first level that agrees with the one before and the dense grid, its grid and log integrals."""
        coarse = _integrate_grid(build_grid(self.graph, self.family, Rule(first_level)), values)
        for level in range(first_level + 1, MAX_LEVEL + 1):
            grid = build_grid(self.graph, self.family, Rule(level))
            fine = _integrate_grid(grid, values)
            if self._is_accurate(coarse - fine) and self._matches_dense_grid(grid, fine, values):
                return level, grid, fine
            coarse = fine
        raise UnsupportedUnitError

    def _matches_dense_grid(self, grid: Grid, log_integrals: np.ndarray, values: ValueStore) -> bool:
        if self._dense_grid is None or self._dense_grid.node_count <= grid.node_count:
            return True
        draw_slice = slice(None, None, ceil(values.draw_count / DENSE_DRAW_COUNT))
        reference = _integrate_grid(self._dense_grid, copy_latent_draws(self.graph, values, draw_slice))
        return self._is_accurate(log_integrals[draw_slice] - reference)

    @np.errstate(all="ignore")
    def _compress_grid(self, grid: Grid, level: int, values: ValueStore) -> Rule:
        """Return the smallest rule that matches `grid` around `values` and at them, or the rule of `grid` itself."""
        node_counts = [count for count in COMPRESSED_NODE_COUNTS if MIN_COMPRESSION_RATIO * count <= grid.node_count]
        if not node_counts:
            return Rule(level)
        from scipy.optimize import nnls

        compute_log_joint = self.compile_table(grid.program.graph, grid.log_joint)

        def compute_shares(draws: ValueStore) -> np.ndarray:
            """Return each node's share of each integral, so that multipliers of 1 give 1: (draw, class, node)."""
            shares = special.softmax(compute_log_joint(draws), axis=2)
            return shares.reshape(*shares.shape[:2], -1, grid.node_count).sum(axis=2)

        training_shares, test_shares = compute_shares(_spread_draws(self.graph, values)), compute_shares(values)
        training_shares = training_shares[np.isfinite(training_shares).all(axis=(1, 2))]
        design = (training_shares * self._class_sizes[:, None]).reshape(-1, grid.node_count)
        basis = np.linalg.svd(design, full_matrices=False)[2]
        for node_count in node_counts:
            try:
                multipliers = nnls(basis[:node_count], basis[:node_count].sum(axis=1))[0]
            except RuntimeError:  # no convergence
                continue
            all_shares = (training_shares, test_shares)
            if all(self._is_accurate(np.log(shares @ multipliers), TRAINING_MARGIN) for shares in all_shares):
                return Rule(
                    level,
                    np.flatnonzero(multipliers),
                    multipliers[multipliers > 0],
                    lambda draws: NUMPY_TENSOR.logsumexp(compute_log_joint(draws), axis=2),
                )
        return Rule(level)


def _integrate_grid(grid: Grid, values: ValueStore) -> np.ndarray:
    """Return the log probability of each class's observations, shaped (draw, class)."""
    chunks = (chunk for _, chunk in grid.program.run_chunks(values, None))
    return np.concatenate([evaluate_expr(grid.log_integrals, chunk) for chunk in chunks])


def _spread_draws(graph: Graph, values: ValueStore) -> ValueStore:
    """Return independent normal draws of the latent nodes on their unbounded scale, wider than those in `values`."""
    rng = np.random.default_rng(0)
    spread_values = copy_latent_draws(graph, values, np.arange(TRAINING_DRAW_COUNT) % values.draw_count)
    for statement in graph.get_stochastic(Role.LATENT):
        if statement.distribution.family.is_discrete or statement.target.name not in values.arrays:
            continue
        lower, upper = compute_constant_bounds(statement)
        draws, has_lower = values[statement.target.name][:, statement.target.flat_indices], np.isfinite(lower)
        is_interval = has_lower & np.isfinite(upper)
        with np.errstate(all="ignore"):
            x = np.where(has_lower, np.log(draws - lower) - np.where(is_interval, np.log(upper - draws), 0), draws)
            min_spread = MIN_TRAINING_SPREAD * (has_lower | (len(x) == 1))
            spread = TRAINING_SPREAD_FACTOR * np.maximum(x.std(axis=0), min_spread)
            x = x.mean(axis=0) + spread * rng.standard_normal((TRAINING_DRAW_COUNT, *spread.shape))
            offsets = np.where(is_interval, (upper - lower) * special.expit(x), np.exp(x))
            spread_values.store_value(statement.target, np.where(has_lower, lower + offsets, x))
    return spread_values
