"""Metropolis moves of integer nodes that keep their weighted totals, such as `15 * child + 25 * adult`, unchanged.

A move is a random integer combination of a lattice basis. Every combination has a positive probability, so the moves
connect all solutions, even where bounds block each basis vector alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from bugs2pymc.analysis.linear_constraints import find_lattices
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, draw_index, draw_uniform, evaluate_log_density, jittable

# Heuristic: few vectors and unit multiples are accepted most often; more are needed to get past a bound.
ADDED_VECTOR_PROBABILITY = 0.45
MIN_PROPOSAL_COUNT, PROPOSALS_PER_VECTOR = 4, 2  # in each sweep; heuristic: the proposals are cheap but often rejected


class LatticeMoves(StepMethod):
    description = "also updated jointly, by moves that keep their weighted totals"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        integer_mask = context.integer_mask & context.stage_mask
        if integer_mask.sum() < 2:
            return
        # Multi-site moves already cover a single unweighted total.
        lattices = [lattice for lattice in find_lattices(context.dependency_graph, integer_mask) if lattice.is_weighted]
        if lattices:
            basis = sparse.vstack([lattice.basis for lattice in lattices], format="csr")
            starts = np.cumsum([0, *(lattice.basis.shape[0] for lattice in lattices)])
            yield Assignment(shared_nodes=np.unique(basis.indices), details=(basis, starts))

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        basis, lattice_starts = assignment.details
        return _LatticeKernel(basis, lattice_starts, model)


class _LatticeKernel(Kernel):
    def __init__(self, basis: sparse.csr_array, lattice_starts: np.ndarray, model: KernelContext) -> None:
        self._starts, self._indices = basis.indptr.astype(np.intp), model.position_indices[basis.indices]
        self._weights, self._max_multiples = basis.data.astype(float), np.full(basis.shape[0], 4.0)
        vectors = (self._starts, self._indices, self._weights, self._max_multiples)
        super().__init__(_move_on_lattices, lattice_starts, *vectors, model.domains, np.zeros(len(model.domains)))

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        multiple_sd = positions.std(axis=0)[self._indices] / abs(self._weights)
        self._max_multiples[:] = 3 + 3 * np.minimum.reduceat(multiple_sd, self._starts[:-1])


@jittable
def _move_on_lattices(
    state: Record,
    x: np.ndarray,
    lattice_starts: np.ndarray,
    vector_starts: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    max_multiples: np.ndarray,
    domains: np.ndarray,
    saved: np.ndarray,
) -> None:
    log_density = evaluate_log_density(state, x)
    for lattice in range(len(lattice_starts) - 1):
        first_vector, vector_count = lattice_starts[lattice], lattice_starts[lattice + 1] - lattice_starts[lattice]
        lattice_indices = indices[vector_starts[first_vector] : vector_starts[first_vector + vector_count]]
        for _ in range(0 if state.should_stop else max(PROPOSALS_PER_VECTOR * vector_count, MIN_PROPOSAL_COUNT)):
            for index in lattice_indices:
                saved[index] = x[index]
            while True:
                vector = first_vector + draw_index(state, vector_count)
                multiple = np.floor(max_multiples[vector] ** draw_uniform(state)) if draw_index(state, 2) else 1.0
                multiple *= 2 * draw_index(state, 2) - 1
                for k in range(vector_starts[vector], vector_starts[vector + 1]):
                    x[indices[k]] += multiple * weights[k]
                if draw_uniform(state) > ADDED_VECTOR_PROBABILITY:
                    break
            is_in_support = True
            for index in lattice_indices:
                is_in_support &= domains[index].lower <= x[index] <= domains[index].upper
            proposed_log_density = evaluate_log_density(state, x) if is_in_support else -math.inf
            if proposed_log_density > log_density + math.log(draw_uniform(state)):
                log_density = proposed_log_density
            else:
                for index in lattice_indices:
                    x[index] = saved[index]
