"""Switches to another candidate when counted operations show that the current estimate was wrong.

Every cost is in nominal nanoseconds. None is measured by a clock, so the seed still determines the draws.
"""

import math
from collections import Counter
from collections.abc import Sequence

from bugs2pymc.sampling.plan import Candidate

# Heuristic: an estimate can be wrong by this factor, so a smaller predicted gain does not justify a switch.
SWITCH_MARGIN = 2.5
SETUP_COST = 6e9  # of compiling another plan and its kernels
WARMUP_EFFECTIVE_DRAWS = 1000  # a warm-up costs about as much as these
MAX_ATTEMPTS = 2  # for each candidate: the second is for one that proves to be the best after all
ABANDONED_COST_FACTOR = 2  # heuristic: the cost left when a first batch exceeds its budget, as a multiple of that
SMALLER_STEP_COST_FACTOR = 2  # heuristic: of a run with a smaller step size and a longer warm-up


class PlanAbandonedError(Exception):
    """Sampling must start again with the selector's new candidate. The message says why."""


class CandidateSelector:
    """`current` is the candidate in use. `ess` is the effective sample size that the run must reach.

    Each review raises `PlanAbandonedError` if it changes `current`.
    """

    def __init__(self, candidates: Sequence[Candidate], ess: float) -> None:
        self.current, self.ess = candidates[0], ess
        self._unit_costs = {candidate: candidate.estimated_cost for candidate in candidates}  # for an effective draw
        self._attempt_counts = Counter([self.current])

    def _find_alternative(self) -> Candidate | None:
        alternatives = [
            candidate
            for candidate, cost in self._unit_costs.items()
            if candidate is not self.current and self._attempt_counts[candidate] < MAX_ATTEMPTS and cost < math.inf
        ]
        return min(alternatives, key=self._unit_costs.__getitem__, default=None)

    @property
    def budget(self) -> float:
        """The remaining cost of the current candidate above which another one is expected to finish sooner."""
        if (alternative := self._find_alternative()) is None:
            return math.inf
        return SWITCH_MARGIN * (SETUP_COST + self._unit_costs[alternative] * (self.ess + WARMUP_EFFECTIVE_DRAWS))

    def enforce_budget(self, spent_cost: float) -> None:
        """Review a first batch. Called until it ends, this gives the same outcome whenever the calls come."""
        if spent_cost > (budget := self.budget):
            self._switch_if_cheaper(budget, ABANDONED_COST_FACTOR * budget, "was too slow")

    def review_progress(self, spent_cost: float, projected_cost: float) -> None:
        self._switch_if_cheaper(spent_cost, projected_cost - spent_cost, "was too slow")

    def review_restart(self, projected_cost: float) -> None:
        """Review a restart with a smaller step size, of a run that was to cost `projected_cost`."""
        self._switch_if_cheaper(0, SMALLER_STEP_COST_FACTOR * projected_cost, "mixed poorly")

    def review_failure(self) -> None:
        self._switch_if_cheaper(0, math.inf, "did not converge")

    def _switch_if_cheaper(self, spent_cost: float, remaining_cost: float, reason: str) -> None:
        if (alternative := self._find_alternative()) is not None and remaining_cost > self.budget:
            self._unit_costs[self.current] = (spent_cost + remaining_cost) / (self.ess + WARMUP_EFFECTIVE_DRAWS)
            self._attempt_counts[alternative] += 1
            abandoned, self.current = self.current, alternative
            raise PlanAbandonedError(
                f"{abandoned.description} {reason}, so sampling restarted with {alternative.description}"
            )
