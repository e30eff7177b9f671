"""Independence Metropolis chains, for a costly density of few dimensions that a t mixture fits well.

An effective draw takes about six evaluations of the density, against twenty or more for NUTS. The proposals do not
depend on the state, so they are evaluated in batches on all cores, and no kernel is compiled.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from bugs2pymc.initialization.importance_fitting import fit_importance_mixture
from bugs2pymc.initialization.mixture import Mixture
from bugs2pymc.initialization.mode_search import are_separate_modes, find_modes
from bugs2pymc.native import Density
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.run import Settings

MAX_SIZE = 30  # dimensions; heuristic: the draws that a fit needs grow with its square
# Nominal nanoseconds. At this cost, the evaluations that a default run saves take about as long as the fit.
MIN_GRADIENT_COST = 12_000
EFFECTIVE_PROPOSALS_PER_DRAW = 1.5  # heuristic: few draws then repeat, and fewer need to be stored and recovered
MAX_MODE_SEARCH_ROUNDS = 6  # heuristic: the searches start in the bulk of the posterior
BATCH_DRAW_COUNT = 50  # heuristic: the overhead of a batch against surplus draws. The first batch is the warm-up


@dataclass(frozen=True, eq=False)
class IndependenceProposal:
    mixture: Mixture
    steps_per_draw: int


def fit_independence_proposal(
    compiled_model: CompiledModel, settings: Settings, starts: np.ndarray, rng: np.random.Generator
) -> IndependenceProposal | None:
    """Return a proposal if it is expected to beat NUTS. There is none for several modes, which may be relabelings."""
    density, plan = compiled_model.density, compiled_model.plan
    uses_nuts = plan.steps is None and settings.method == "auto" and settings.burn_in is None
    if not (uses_nuts and 0 < density.size <= MAX_SIZE and density.program.gradient_cost >= MIN_GRADIENT_COST):
        return None
    if density.program.has_surrogate:  # its gradient is not that of the density
        return None
    modes = find_modes(density, starts, MAX_MODE_SEARCH_ROUNDS)
    best_mode = max(modes, key=lambda mode: mode.log_mass)
    if any(are_separate_modes(density, mode, best_mode) for mode in set(modes) - {best_mode}):
        return None
    if not (result := fit_importance_mixture(density, best_mode, rng)):
        return None
    mixture, efficiency = result
    modes = find_modes(density, [best_mode.position, *mixture.means], MAX_MODE_SEARCH_ROUNDS)
    if any(are_separate_modes(density, mode, modes[0]) for mode in set(modes) - {modes[0]}):
        return None
    return IndependenceProposal(mixture, round(EFFECTIVE_PROPOSALS_PER_DRAW / efficiency))


class IndependenceChain:
    """A chain that joins `group`. The work happens in `wait`, which advances all chains of the group in turn."""

    def __init__(
        self,
        density: Density,
        proposal: IndependenceProposal,
        start: np.ndarray,
        seed: int,
        thin: int,
        group: list[IndependenceChain],
    ) -> None:
        self._density, self._mixture, self._seed, self._group = density, proposal.mixture, seed, group
        self._steps_per_draw = proposal.steps_per_draw * thin
        # Each batch has a row for each draw: the position, then its log density.
        self._batches = [np.append(start, density.logp_grad(start)[0])[None]]
        self._requested_count = 0
        self.warmup_iteration_count = 0
        group.append(self)

    @property
    def draw_count(self) -> int:
        return max(len(self._batches) - 2, 0) * BATCH_DRAW_COUNT

    @property
    def gradient_count(self) -> float:
        return (len(self._batches) - 1) * BATCH_DRAW_COUNT * self._steps_per_draw

    def request(self, count: int) -> None:
        self._requested_count = count

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.draw_count < self._requested_count and time.monotonic() < deadline:
            pending_chains = (chain for chain in self._group if chain.draw_count < chain._requested_count)
            min(pending_chains, key=lambda chain: len(chain._batches))._append_batch()
        return self.draw_count >= self._requested_count

    def _append_batch(self) -> None:
        rng = np.random.default_rng([self._seed, len(self._batches)])
        step_count = BATCH_DRAW_COUNT * self._steps_per_draw
        positions = self._mixture.draw_positions(step_count, rng)
        states = np.vstack([self._batches[-1][-1], np.column_stack([positions, self._density.logp_grad(positions)[0]])])
        log_weights = (states[:, -1] - self._mixture.compute_log_density(states[:, :-1])).tolist()
        state_indices = [0]
        for index, slack in enumerate(rng.standard_exponential(step_count).tolist(), 1):
            is_accepted = log_weights[index] + slack > log_weights[state_indices[-1]]
            state_indices.append(index if is_accepted else state_indices[-1])
        self._batches.append(states[state_indices[self._steps_per_draw :: self._steps_per_draw]])

    def take(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        states = np.concatenate(self._batches)[1 + BATCH_DRAW_COUNT :][start:stop]
        flags = {name: np.zeros(len(states), bool) for name in ("diverging", "hit_wall")}
        return states[:, :-1], {"lp": states[:, -1], "n_steps": np.full(len(states), self._steps_per_draw), **flags}

    def close(self) -> None:
        pass
