"""Draws of the latent nodes of units that were integrated out, given the other nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np

from bugs2pymc.ir.editing import build_distribution_call
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, make_scalar
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr
from bugs2pymc.patterns.units import UnitFamily, rank_within_labels
from bugs2pymc.transforms.marginalization.units.copies import UnitCopies
from bugs2pymc.transforms.marginalization.units.grid import Grid
from bugs2pymc.transforms.rewrite import MAX_CHUNK_VALUES, StatementProgram, copy_latent_draws

# Given deterministic elements of a graph, returns the function that computes them from its stochastic nodes.
type TableCompiler = Callable[[Graph, FlatAccess], Callable[[ValueStore], np.ndarray]]

# Heuristic: the surplus proposals of the last round against the number of rounds.
PROPOSALS_PER_UNIT_AND_ROUND, MIN_PROPOSALS_PER_ROUND = 0.25, 16
# A family is integrated only while a draw needs at most this many proposals for each unit. About 1.4 is usual.
MAX_PROPOSALS_PER_UNIT = 20
# Only a point far outside the posterior needs more rounds. Its units are drawn from the grid.
MAX_ROUND_COUNT = ceil(50 * MAX_PROPOSALS_PER_UNIT / PROPOSALS_PER_UNIT_AND_ROUND)


class UnitSampler:
    """Draws discrete nodes from the grid, which holds all their values, and continuous ones by rejection.

    A proposal from the prior goes to each class with the probability of that class's observations. These outcomes are
    mutually exclusive, so all units get independent and exact draws from one stream of proposals.
    """

    def __init__(self, graph: Graph, family: UnitFamily, grid: Grid, compile_table: TableCompiler) -> None:
        self._grid, self._compute_log_joint = grid, compile_table(grid.program.graph, grid.log_joint)
        class_units, unit_classes = family.classify_units(graph)
        self._class_members = [np.flatnonzero(unit_classes == index) for index in range(len(class_units))]
        latent_statements = family.get_stochastic(Role.LATENT)
        self._targets = [
            FlatAccess(statement.target.name, statement.target.flat_indices[rows])
            for statement in latent_statements
            for rows in family.rows[statement].T
        ]
        self._proposal_program = None
        if not all(statement.distribution.family.is_discrete for statement in latent_statements):
            proposal_count = max(MIN_PROPOSALS_PER_ROUND, ceil(PROPOSALS_PER_UNIT_AND_ROUND * family.unit_count))
            copies, proposals = UnitCopies(graph, family, proposal_count), []
            for target, prior in copies.iterate_latent_rows():
                copies.draw_elements(target, prior)
                proposals.append(target)
            uniforms = copies.add_array("unit.uniform", (proposal_count,))
            copies.draw_elements(uniforms, build_distribution_call("dunif", make_scalar(0), make_scalar(1)))
            self._outcomes = copies.add_array("unit.outcome", (1, 1, proposal_count))
            copies.define_elements(self._outcomes, _build_outcomes(copies.build_log_likelihood(class_units), uniforms))
            self._proposal_program = StatementProgram(copies.build_graph(), (), (*proposals, uniforms))
            self._compute_outcomes = compile_table(self._proposal_program.graph, self._outcomes)

    def draw_units(self, values: ValueStore, rng: np.random.Generator) -> None:
        draws = np.empty((len(self._targets), values.draw_count, len(self._targets[0].flat_indices)))
        pending_indices = np.arange(values.draw_count)
        if self._proposal_program:
            pending_indices = self._draw_by_rejection(self._proposal_program, values, draws, rng)
        self._draw_from_grid(values, pending_indices, draws, rng)
        for target, target_draws in zip(self._targets, draws, strict=True):
            values.store_value(target, target_draws)

    def _draw_by_rejection(
        self, program: StatementProgram, values: ValueStore, draws: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Fill `draws`, shaped (latent node, draw, unit). Return the indices of the draws that remain incomplete."""
        # The last outcome is rejection, which no unit waits for.
        class_sizes = np.array([*map(len, self._class_members), 0])
        class_starts, members = np.cumsum(class_sizes) - class_sizes, np.concatenate(self._class_members)
        accepted_counts = np.zeros((values.draw_count, len(class_sizes)), np.intp)
        pending_indices = np.arange(values.draw_count)
        for _ in range(MAX_ROUND_COUNT):
            for draw_indices, chunk in _run_chunks(program, self._outcomes, values, pending_indices, rng):
                outcomes = self._compute_outcomes(chunk)[:, 0, 0].astype(np.intp)
                is_needed = (accepted_counts[draw_indices] < class_sizes)[np.arange(len(outcomes))[:, None], outcomes]
                rows, columns = np.nonzero(is_needed)
                classes = outcomes[rows, columns]
                keys = draw_indices[rows] * len(class_sizes) + classes
                ranks = accepted_counts.ravel()[keys] + rank_within_labels(keys)
                np.add.at(accepted_counts.ravel(), keys, 1)
                is_kept = ranks < class_sizes[classes]
                rows, columns, units = (
                    rows[is_kept],
                    columns[is_kept],
                    members[(class_starts[classes] + ranks)[is_kept]],
                )
                for node_draws, proposal in zip(draws, program.required_accesses, strict=False):
                    node_draws[draw_indices[rows], units] = chunk[proposal.name][rows, proposal.flat_indices[columns]]
            if not len(pending_indices := np.flatnonzero((accepted_counts < class_sizes).any(axis=1))):
                break
        return pending_indices

    def _draw_from_grid(
        self, values: ValueStore, pending_indices: np.ndarray, draws: np.ndarray, rng: np.random.Generator
    ) -> None:
        grid = self._grid
        program = StatementProgram(grid.program.graph, (), (grid.latent_values,))
        for draw_indices, chunk in _run_chunks(program, grid.log_joint, values, pending_indices, rng):
            log_joint, latent_values = self._compute_log_joint(chunk), evaluate_expr(grid.latent_values, chunk)
            cumulative = np.exp(log_joint - log_joint.max(axis=2, keepdims=True)).cumsum(axis=2)
            rows, state_count = np.arange(chunk.draw_count)[:, None], cumulative.shape[2]
            for class_index, members in enumerate(self._class_members):
                # Offsetting each draw's cdf by its index lets one search serve all draws.
                cdf = cumulative[:, class_index] / cumulative[:, class_index, -1:] + rows
                indices = np.searchsorted(cdf.ravel(), rng.random((len(rows), len(members))) + rows, "right")
                states = np.clip(indices - rows * state_count, 0, state_count - 1)
                member_values = latent_values[rows % len(latent_values), :, states]
                draws[:, draw_indices[:, None], members] = np.moveaxis(member_values, 2, 0)


def _build_outcomes(log_likelihood: Expr, uniforms: FlatAccess) -> Expr:
    """Return the class of each proposal, or the number of classes if it is rejected, as a row vector."""
    class_count = log_likelihood.shape[0]
    cumulative = build_call("matmul", Const(np.tri(class_count)[None]), build_call("exp", log_likelihood))
    thresholds = FlatAccess(uniforms.name, np.tile(uniforms.flat_indices, (1, class_count, 1)))
    return build_call("matmul", Const(np.ones((1, 1, class_count))), build_call("<=", cumulative, thresholds))


def _run_chunks(
    program: StatementProgram, table: FlatAccess, values: ValueStore, draw_indices: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, ValueStore]]:
    """Run `program` on chunks of the draws at `draw_indices`, small enough for `table` to fit in the CPU cache."""
    chunk_size = max(1, MAX_CHUNK_VALUES // table.flat_indices.size)
    for start in range(0, len(draw_indices), chunk_size):
        chunk_indices = draw_indices[start : start + chunk_size]
        for draw_slice, chunk in program.run_chunks(copy_latent_draws(program.graph, values, chunk_indices), rng):
            yield chunk_indices[draw_slice], chunk


@dataclass(frozen=True, eq=False)
class UnitRecovery(StatementProgram):
    """A recovery that loops until enough proposals are accepted, which statements cannot express."""

    samplers: tuple[UnitSampler, ...] = ()

    def __call__(self, values: ValueStore, rng: np.random.Generator | None = None) -> None:
        if rng is not None:
            for sampler in self.samplers:
                sampler.draw_units(values, rng)
