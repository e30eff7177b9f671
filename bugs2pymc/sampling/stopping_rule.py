"""How many draws to make. Draw counts are per chain unless stated otherwise."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from bugs2pymc import limits
from bugs2pymc.diagnostics.estimators import MIN_DRAW_COUNT
from bugs2pymc.sampling.convergence_report import ConvergenceReport
from bugs2pymc.sampling.draws import Draws

# Heuristic: the first batch is long enough to diagnose, and short enough to discard at a restart.
MIN_FIRST_BATCH_DRAW_COUNT, MAX_FIRST_BATCH_DRAW_COUNT = 100, 500
# Heuristic margins on the projected draw count, which make a further convergence check less likely.
FIRST_BATCH_MARGIN, LATER_BATCH_MARGIN = 1.05, 1.04
# Heuristic factors by which a batch lengthens the run: surplus draws against the number of convergence checks.
MIN_GROWTH_FACTOR, RHAT_GROWTH_FACTOR, MAX_GROWTH_FACTOR = 1.08, 1.4, 4
# Heuristic: slowly mixing chains are thinned to this many retained draws per requested effective draw, to bound memory.
MAX_DRAWS_PER_ESS = 16
MIN_THINNING_ESS, THINNING_DRAW_COUNT_THRESHOLD = 2000, 2000  # heuristic: shorter runs use too little memory to thin
# Heuristic: a few discrete elements may be a model index, whose rare states only a longer run visits.
MODEL_INDEX_DRAW_COUNT, MAX_MODEL_INDEX_ELEMENTS = 2000, 30


@dataclass(frozen=True)
class StoppingRule:
    ess: float
    chain_count: int
    discrete_element_count: int  # among the unknowns; 0 if no Markov chain is needed

    @property
    def first_batch_size(self) -> int:
        projected_count = ceil(FIRST_BATCH_MARGIN * self.ess / self.chain_count)
        return max(min(projected_count, MAX_FIRST_BATCH_DRAW_COUNT), MIN_FIRST_BATCH_DRAW_COUNT)

    @property
    def _min_draw_count(self) -> int:
        """A short run that misses a model index's rare states looks converged."""
        may_have_model_index = 0 < self.discrete_element_count <= MAX_MODEL_INDEX_ELEMENTS
        return min(ceil(2 * self.ess), MODEL_INDEX_DRAW_COUNT) if may_have_model_index else 0

    def is_met(self, report: ConvergenceReport, draw_count: int) -> bool:
        return report.min_ess >= self.ess and report.rhat_converged and draw_count >= self._min_draw_count

    def project_growth_factor(self, report: ConvergenceReport) -> float:
        """Return the factor by which the draws of `report` are expected to grow until the rule is met."""
        if report.min_ess >= self.ess:
            return RHAT_GROWTH_FACTOR
        return max(LATER_BATCH_MARGIN * self.ess / max(report.min_ess, 1), MIN_GROWTH_FACTOR)

    def choose_draw_count(self, report: ConvergenceReport, draw_count: int, previous_count: int) -> int:
        """Return the draw count at the next check. `report` also covers `previous_count` draws of a saved fit."""
        total_count = (previous_count + draw_count) * np.fmin(self.project_growth_factor(report), MAX_GROWTH_FACTOR)
        return max(ceil(total_count) - previous_count, self._min_draw_count)

    def needs_thinning(self, draws: Draws, retained_count: int) -> bool:
        """Return whether `draws` must be thinned before they grow to `retained_count`."""
        if retained_count * draws.nbytes > limits.MAX_DRAW_BYTES * draws.draw_count:
            return True
        max_total_count = MAX_DRAWS_PER_ESS * max(self.ess, MIN_THINNING_ESS)
        return retained_count * self.chain_count > max_total_count and draws.draw_count > THINNING_DRAW_COUNT_THRESHOLD

    def can_thin(self, draws: Draws) -> bool:
        return draws.draw_count >= 2 * MIN_DRAW_COUNT and draws.draw_count * self.chain_count >= self.ess / 2
