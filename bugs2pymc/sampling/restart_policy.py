"""When to discard the draws, and how to sample in the next attempt."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bugs2pymc.diagnostics.coverage import MISSED_MASS_THRESHOLD, Coverage, assess_coverage, have_equal_modes
from bugs2pymc.diagnostics.improper import describe_improper_posterior
from bugs2pymc.sampling import chain_diagnostics
from bugs2pymc.sampling.chains import WARMUP_SCHEDULE, SamplingStrategy
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.convergence_report import ConvergenceReport
from bugs2pymc.sampling.draws import Draws
from bugs2pymc.sampling.global_moves import MAX_SLICED_COORDINATES, build_global_moves
from bugs2pymc.sampling.independence import fit_independence_proposal
from bugs2pymc.sampling.run import Settings
from bugs2pymc.sampling.tuning import update_parameters

# Heuristic: chains whose ESS is still below the threshold after this many draws are not expected to converge.
NUTS_STALL_DRAW_COUNT, COMPOUND_STALL_DRAW_COUNT = 2000, 50_000
STALL_ESS_THRESHOLD = 30
# Heuristic: NUTS gives a small model an effective draw every few iterations, unless its scale varies or it has modes.
SLOW_MIXING_ESS_PER_DRAW, SLOW_MIXING_DRAW_COUNT = 0.02, 1000
MIN_INDEPENDENCE_ESS_PER_DRAW = 0.05  # heuristic: a tenth of the usual value shows a region that the proposal misses
INDEPENDENCE_DESCRIPTION = "NUTS was replaced by independence Metropolis steps, from a t mixture fitted to the density"
# Heuristic: a smaller step size removes a few divergences, but not the many at a sharp drop in the density.
SEVERE_DIVERGENT_FRACTION = 0.02
REPARAMETERIZATION_DRAW_COUNT = 24  # over all chains; heuristic: the accuracy of an update against its cost
MAX_COVERAGE_RESTARTS = 4  # heuristic: each one adds every mode that was found
# The coverage search gets this fraction of the gradients that sampling took, or else about 50 ms of work: a gradient
# costs about 10 ns a row. Once there is reason to expect other modes, it gets more.
SEARCH_COST_FRACTION, MIN_SEARCH_ROW_EVALUATIONS, EVALUATION_OVERHEAD_ROWS = 0.05, 5_000_000, 150
THOROUGH_SEARCH_FACTOR = 5
INDEPENDENCE_SEARCH_FACTOR = 2  # NUTS would have taken at least this many times as many evaluations
MIN_SEARCH_EVALUATIONS = 1500  # for any model: enough to scan 15 top-level parameters
MAX_POSITION_MAGNITUDE = 1e50  # only an improper posterior leads a chain beyond it, where squares soon overflow


@dataclass(frozen=True, eq=False)
class Restart:
    compiled_model: CompiledModel
    positions: np.ndarray  # (chain, size)
    description: str
    has_smaller_step_size: bool = False


def subsample_positions(positions: np.ndarray, sample_count: int) -> np.ndarray:
    """Return at most `sample_count` evenly spaced rows of `positions` (chain, draw, size)."""
    flat_positions = positions.reshape(-1, positions.shape[2])
    return flat_positions[np.unique(np.linspace(0, len(flat_positions) - 1, sample_count).astype(int))]


class RestartPolicy:
    """Escalates from NUTS to global moves or a smaller step size, as the evidence from each batch of draws suggests.

    `strategy` is how to sample next. `problems` holds the faults that no restart remedies.
    """

    def __init__(self, settings: Settings, has_labels: bool) -> None:
        self.settings, self.has_labels = settings, has_labels
        self.strategy = SamplingStrategy()
        self.problems: list[str] = []
        self.initial_positions: np.ndarray  # of the first attempt
        self.restart_count = self._warmup_level = self._coverage_restart_count = 0
        self.is_improper, self._propriety_check_count = False, 0

    def reset_strategy(self) -> None:
        """Start the escalation anew, for another plan."""
        self.strategy, self.problems = SamplingStrategy(), []
        self._warmup_level = self._coverage_restart_count = 0
        self.restart_count += 1

    def prepare_attempt(self, compiled_model: CompiledModel, positions: np.ndarray) -> None:
        """Choose how to sample a newly compiled model, whose coordinates no earlier proposal has, from `positions`."""
        self.initial_positions = positions
        rng = np.random.default_rng([self.settings.seed, self.restart_count])
        proposal = fit_independence_proposal(compiled_model, self.settings, positions, rng)
        self.strategy = replace(self.strategy, global_moves=None, independence_proposal=proposal)

    @property
    def descriptions(self) -> list[str]:
        return [INDEPENDENCE_DESCRIPTION] if self.strategy.independence_proposal else []

    def is_stalled(self, compiled_model: CompiledModel, report: ConvergenceReport, draw_count: int) -> bool:
        if self.is_improper:
            return True
        draw_limit = NUTS_STALL_DRAW_COUNT if self._uses_nuts_alone(compiled_model) else COMPOUND_STALL_DRAW_COUNT
        return draw_count >= draw_limit and report.min_ess < STALL_ESS_THRESHOLD and not report.rhat_converged

    def choose_restart(
        self, compiled_model: CompiledModel, draws: Draws, report: ConvergenceReport, draw_count: int, is_finished: bool
    ) -> Restart | None:
        """Return how to start again, or None to keep `draws`, which are thinned from `draw_count` a chain."""
        if self._detect_improper_posterior(compiled_model, draws):
            return None
        valid_positions = self._select_valid_chains(compiled_model, draws, report)
        if self.strategy.independence_proposal and (
            len(valid_positions) < self.settings.chains
            or report.min_ess < MIN_INDEPENDENCE_ESS_PER_DRAW * draw_count * self.settings.chains
        ):
            self.strategy, self.restart_count = SamplingStrategy(), self.restart_count + 1
            description = "independence Metropolis steps mixed slowly, so sampling restarted with NUTS"
            return Restart(compiled_model, self._select_last_positions(draws.positions), description)
        if not len(valid_positions):
            return self._switch_to_global_moves(compiled_model, draws.positions, report, "every chain stalled")
        is_stalled = self.is_stalled(compiled_model, report, draw_count)
        # A stall gets one longer warm-up: if that did not resolve it, a smaller step size will not.
        can_retry = self._warmup_level < (1 if is_stalled else len(WARMUP_SCHEDULE) - 1)
        can_retry &= self.strategy.global_moves is None
        has_invalid_chain = len(valid_positions) < self.settings.chains
        reason = ""
        if has_invalid_chain:
            reason = "a chain stalled or stayed in a region of negligible mass"
        elif report.has_excess_divergences:
            reason = f"{report.divergence_count} transitions diverged"
        elif is_stalled or self._is_slow(compiled_model, report, draw_count):
            reason = "the chains mixed slowly"
        needs_small_change = has_invalid_chain or (
            report.has_excess_divergences
            and report.divergence_count < SEVERE_DIVERGENT_FRACTION * report.total_draw_count
        )
        restart = None
        if reason and not (can_retry and needs_small_change):
            restart = self._switch_to_global_moves(compiled_model, valid_positions, report, reason)
        if restart is None and can_retry and (has_invalid_chain or is_stalled or report.has_excess_divergences):
            restart = self._reduce_step_size(compiled_model, valid_positions, reason)
        if restart is None and (is_finished or is_stalled):
            restart = self._restore_coverage(compiled_model, valid_positions, report)
        self.restart_count += restart is not None
        return restart

    def _detect_improper_posterior(self, compiled_model: CompiledModel, draws: Draws) -> bool:
        """Look for evidence in the first batch of each attempt, and return whether any has been found."""
        if not self.is_improper and self._propriety_check_count <= self.restart_count:
            self._propriety_check_count = self.restart_count + 1
            message = describe_improper_posterior(
                compiled_model.plan.source_graph,
                compiled_model.density,
                compiled_model.generated_model.free_variables,
                compiled_model.cut_mask,
                draws.positions.reshape(-1, compiled_model.density.size),
                self.initial_positions,
                partial(compiled_model.recover_source_values, rng=np.random.default_rng(self.settings.seed)),
            )
            self.is_improper = bool(message)
            self.problems += [message] * self.is_improper
        return self.is_improper

    def _uses_nuts_alone(self, compiled_model: CompiledModel) -> bool:
        return compiled_model.plan.steps is None and self.strategy.global_moves is None

    def _is_slow(self, compiled_model: CompiledModel, report: ConvergenceReport, draw_count: int) -> bool:
        is_inefficient = report.min_ess < SLOW_MIXING_ESS_PER_DRAW * draw_count * self.settings.chains
        return is_inefficient and draw_count >= SLOW_MIXING_DRAW_COUNT and self._uses_nuts_alone(compiled_model)

    def _select_valid_chains(
        self, compiled_model: CompiledModel, draws: Draws, report: ConvergenceReport
    ) -> np.ndarray:
        """Return the positions of the chains that move, in a region with mass."""
        positions, lp = draws.positions, draws.get_group("stats")["lp"]
        stalled_mask = chain_diagnostics.find_stalled_chains(compiled_model, positions)
        for chain in np.flatnonzero(stalled_mask):
            message = chain_diagnostics.diagnose_unbounded_density(
                compiled_model, positions[chain], lp[chain], self.initial_positions
            )
            self.problems += [message] * bool(message and not self.problems)
        positions, lp = positions[~stalled_mask], lp[~stalled_mask]
        if report.rhat_converged or not len(positions):
            return positions
        return positions[chain_diagnostics.find_high_mass_chains(compiled_model, positions, lp)]

    def _select_last_positions(self, positions: np.ndarray) -> np.ndarray:
        """Return a recent position for each chain, reusing the chains of `positions` in turn."""
        repeats, chains = np.divmod(np.arange(self.settings.chains), len(positions))
        return positions[chains, -1 - repeats % positions.shape[1]]

    def _reduce_step_size(self, compiled_model: CompiledModel, positions: np.ndarray, reason: str) -> Restart:
        self._warmup_level += 1
        self.strategy = SamplingStrategy(WARMUP_SCHEDULE[self._warmup_level])
        tuning_positions = subsample_positions(positions, REPARAMETERIZATION_DRAW_COUNT)
        return Restart(
            *update_parameters(compiled_model, tuning_positions, self._select_last_positions(positions)),
            f"{reason}, so sampling restarted with a smaller step size and a longer warm-up",
            has_smaller_step_size=True,
        )

    def _can_search(self, compiled_model: CompiledModel, positions: np.ndarray) -> bool:
        """Return whether there is a joint density to search, and no named method or known fault rules it out."""
        has_cut = compiled_model.cut_mask.any()
        is_bounded = bool(abs(positions).max() < MAX_POSITION_MAGNITUDE)
        has_continuous = not compiled_model.density.discrete_mask.all()
        return self.settings.method == "auto" and has_continuous and is_bounded and not (has_cut or self.problems)

    def _assess_coverage(
        self, compiled_model: CompiledModel, positions: np.ndarray, report: ConvergenceReport, is_thorough: bool
    ) -> Coverage:
        evaluation_cost = EVALUATION_OVERHEAD_ROWS + compiled_model.row_count + compiled_model.density.size
        cost_fraction = SEARCH_COST_FRACTION * (
            INDEPENDENCE_SEARCH_FACTOR if self.strategy.independence_proposal else 1
        )
        budget = max(
            cost_fraction * report.draws.get_group("stats")["n_steps"].sum(),
            MIN_SEARCH_ROW_EVALUATIONS / evaluation_cost * (THOROUGH_SEARCH_FACTOR if is_thorough else 1),
            MIN_SEARCH_EVALUATIONS,
        )
        rng = np.random.default_rng([self.settings.seed, self.restart_count, is_thorough])
        return assess_coverage(compiled_model.density, positions, int(budget), self.has_labels, rng)

    def _switch_to_global_moves(
        self, compiled_model: CompiledModel, positions: np.ndarray, report: ConvergenceReport, reason: str
    ) -> Restart | None:
        """Replace a failed sampler, if the model is small enough for global moves to update every coordinate."""
        if (
            self.strategy.global_moves is not None
            or compiled_model.density.size > MAX_SLICED_COORDINATES
            or not self._can_search(compiled_model, positions)
            or (report.find_label_switching() and have_equal_modes(compiled_model.density, positions[:, -1]))
        ):
            return None
        coverage = self._assess_coverage(compiled_model, positions, report, is_thorough=True)
        return self._start_global_moves(compiled_model, positions, coverage, reason)

    def _start_global_moves(
        self, compiled_model: CompiledModel, positions: np.ndarray, coverage: Coverage, reason: str
    ) -> Restart:
        rng = np.random.default_rng([self.settings.seed, self.restart_count])
        moves = build_global_moves(compiled_model.density, positions.reshape(-1, positions.shape[2]), coverage, rng)
        self.strategy = SamplingStrategy(global_moves=moves)
        starts = self._select_last_positions(positions)
        if coverage.missed_fraction:  # so that R-hat shows it if the jumps fail
            starts[1::2] = coverage.missed_positions[0]
        return Restart(
            compiled_model, starts, f"{reason}, so sampling restarted with slice steps and jumps between modes"
        )

    def _restore_coverage(
        self, compiled_model: CompiledModel, positions: np.ndarray, report: ConvergenceReport
    ) -> Restart | None:
        """Search beyond the draws, and restart if they miss mass."""
        if not self._can_search(compiled_model, positions):
            return None
        is_thorough = self.restart_count > 0
        coverage = self._assess_coverage(compiled_model, positions, report, is_thorough)
        if not coverage.missed_fraction:
            return None
        reason = "a search found posterior mass beyond the draws"
        if self._coverage_restart_count == MAX_COVERAGE_RESTARTS:
            self.problems.append(f"{reason}, and the chains could not reach it")
            return None
        self._coverage_restart_count += 1
        if coverage.missed_fraction > 1 - MISSED_MASS_THRESHOLD and self._coverage_restart_count == 1:
            self.strategy = SamplingStrategy()
            starts = np.repeat(coverage.missed_positions[:1], self.settings.chains, axis=0)
            return Restart(
                *update_parameters(compiled_model, starts[:1], starts), f"{reason}, so sampling restarted there"
            )
        if not is_thorough:
            thorough_coverage = self._assess_coverage(compiled_model, positions, report, is_thorough=True)
            coverage = thorough_coverage if thorough_coverage.missed_fraction else coverage
        return self._start_global_moves(compiled_model, positions, coverage, reason)
