"""The sampling driver: initialize, assess convergence, extend, and restart with more conservative settings."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from math import inf

import numpy as np

from bugs2pymc import limits, native
from bugs2pymc.diagnostics.estimators import MIN_DRAW_COUNT
from bugs2pymc.errors import make_error
from bugs2pymc.sampling import chain_diagnostics
from bugs2pymc.sampling.blas import limit_blas_threads
from bugs2pymc.sampling.chain_initialization import initialize_chains
from bugs2pymc.sampling.chains import (
    PILOT_DRAW_COUNT,
    PILOT_WARMUP,
    ChainGroup,
    SamplingStrategy,
    needs_pilot,
)
from bugs2pymc.sampling.checkpoints import CHECKPOINT_MESSAGE, CheckpointSchedule
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.convergence_report import ConvergenceReport, assess_convergence
from bugs2pymc.sampling.draw_batch import DrawBatch
from bugs2pymc.sampling.draws import DrawExpander, Draws
from bugs2pymc.sampling.frozen_nodes import describe_frozen_nodes
from bugs2pymc.sampling.impossible_counts import IMPOSSIBLE_COUNTS_MESSAGE, has_impossible_counts
from bugs2pymc.sampling.methods import ADVI_WARNING
from bugs2pymc.sampling.planning import Planner
from bugs2pymc.sampling.planning.selection import CandidateSelector, PlanAbandonedError
from bugs2pymc.sampling.restart_policy import Restart, RestartPolicy, subsample_positions
from bugs2pymc.sampling.run import Run, Settings
from bugs2pymc.sampling.stopping_rule import StoppingRule
from bugs2pymc.sampling.tuning import propose_arguments, update_parameters
from bugs2pymc.semantics import Model
from bugs2pymc.semantics.monitors import select_monitors
from bugs2pymc.transforms.pipeline import merge_arguments
from bugs2pymc.transforms.tuning import TransformArguments

SUPPORT_CHECK_DRAW_COUNT = 400  # over all chains; heuristic: the accuracy of the check against its cost
MAX_SUPPORT_UPDATES = 12  # heuristic: each update recompiles the model, and an unbounded count would never stop
STALLED_CHAIN_MESSAGE = "a chain has stopped moving, so its draws are not from the posterior"


class Sampler:
    """Samples `model`. `previous_run` is a run of the same model, from a saved fit, that `extend_run` continues.

    `uses_default_plan` is for callers that need the marginalized density itself, and not only draws.
    """

    def __init__(
        self, model: Model, settings: Settings, previous_run: Run | None = None, *, uses_default_plan: bool = False
    ) -> None:
        self.model, self.settings, self.uses_default_plan = model, settings, uses_default_plan
        self.monitors = select_monitors(model.graph, settings.monitor)
        if previous_run is not None:
            self.monitors = {name: element_draws.flat_indices for name, element_draws in previous_run.monitored.items()}
        self.expander = self._create_expander()
        self.previous_draws = Draws.from_run(previous_run) if previous_run else Draws()
        self.rng = np.random.default_rng([settings.seed, self.previous_draws.draw_count])
        self.descriptions: list[str] = []
        self.restart_policy = RestartPolicy(settings, has_labels=bool(self.expander.integer_names))
        self.support_update_count = 0
        self.tuned_arguments: TransformArguments = {}
        self.chains: ChainGroup | None = None
        self.batch: DrawBatch | None = None  # the draws after `self.draws`
        self.pilot_cost = 0.0
        self.checkpoint_schedule: CheckpointSchedule | None = None
        self.compiled_model: CompiledModel
        self.state_before_restart: tuple[CompiledModel, Draws] | None = None
        self.draws, self.draw_count, self.stride = Draws(), 0, 1
        self._cached_report: tuple[Draws, ConvergenceReport] | None = None

    @property
    def density(self) -> native.Density:
        return self.compiled_model.density

    def get_positions(self) -> np.ndarray:
        """Return the retained draws in the density's unconstrained coordinates, with shape (chain, draw, size)."""
        return self.draws.positions

    def sample_posterior(self) -> Run:
        return self._run_sampling(self.settings.draws, self.settings.ess)

    def extend_run(self, draws: int | None = None, ess: float | None = None) -> Run:
        """Add `draws` to each chain, or draw until the effective sample size is `ess`."""
        return self._run_sampling(None if draws is None else self.draws.draw_count + draws, ess or self.settings.ess)

    def _show_progress(self) -> AbstractContextManager[Callable[..., None]]:
        if not self.settings.progress:
            return nullcontext(lambda **fields: None)
        from bugs2pymc.sampling.progress import show_task_progress  # imports rich

        return show_task_progress("compiling")

    @np.errstate(all="ignore")  # non-finite values are expected far in the tails, and are reported by node
    def _run_sampling(self, draws: int | None, ess: float) -> Run:
        if draws is not None:
            self.expander.check_memory_limit(draws, self.settings.chains)
        self.deadline, was_interrupted = time.monotonic() + self.settings.max_time, False
        self.has_fixed_length = draws is not None
        with self._show_progress() as self.update_progress:
            try:
                self.selector.ess = ess
                with limits.enforce_deadline(self.deadline):
                    stop_reason = self._sample_until_done(draws, ess)
            except (KeyboardInterrupt, TimeoutError) as interruption:
                limit_text = f"the time limit of {self.settings.max_time:g} s"
                was_interrupted = isinstance(interruption, KeyboardInterrupt)
                if not self._recover_partial_draws():
                    if was_interrupted:
                        raise
                    help_text = "allow more with --max-time"
                    raise make_error(
                        "out-of-time", f"{limit_text} ran out during the warm-up", help=help_text
                    ) from None
                stop_reason = (
                    "sampling was interrupted" if was_interrupted else f"sampling stopped at {limit_text} (--max-time)"
                )
            finally:
                self._close_batch()
                if self.chains is not None:
                    self.chains.suspend(self.draw_count)
        problems = [*filter(None, [stop_reason]), *self.restart_policy.problems]
        if self._find_stalled_chains().any():
            problems.append(STALLED_CHAIN_MESSAGE)
        else:
            problems += self._assess_convergence().list_problems(None if draws and self.settings.draws else ess)
        problems += filter(None, [self._describe_frozen_nodes()])
        problems += [IMPOSSIBLE_COUNTS_MESSAGE] * self._has_impossible_counts()
        problems += [ADVI_WARNING] * (self.settings.method == "advi")
        return replace(self._build_run(self.draws, problems), was_interrupted=was_interrupted)

    def _build_run(self, draws: Draws, problems: list[str]) -> Run:
        descriptions = [*self.compiled_model.plan.descriptions, *self.restart_policy.descriptions, *self.descriptions]
        return self.expander.build_run(self.previous_draws.concatenate(draws), descriptions, problems)

    def _build_checkpoint(self) -> Run | None:
        """Return the draws so far. No state changes, so the seed determines the final draws whenever this is called."""
        if self.chains is None or self.batch is None or self.chains.draw_count < MIN_DRAW_COUNT:
            return None
        new_draws, _ = self.batch.collect_draws(self.chains.draw_count, self.deadline)
        return self._build_run(self.draws.concatenate(new_draws), [CHECKPOINT_MESSAGE])

    def _recover_partial_draws(self) -> bool:
        """Collect the current draws or, during warm-up, restore the pre-restart draws. Return whether any exist."""
        if self.chains is not None and self.chains.draw_count >= MIN_DRAW_COUNT:
            self.chains.request_draws(0)
            self._collect_draws(self.chains.draw_count)
            return True
        self.close()
        if self.state_before_restart is not None:
            self.compiled_model, self.draws = self.state_before_restart
        return self.state_before_restart is not None

    def _close_batch(self) -> None:
        if self.batch is not None:
            self.batch.close()
            self.batch = None

    def close(self) -> None:
        self._close_batch()
        if self.chains is not None:
            self.chains.close()
            self.chains = None

    def _get_initial_values(self) -> Sequence[Mapping[str, np.ndarray]]:
        latent_draws = self.previous_draws.get_group("latent")
        if not latent_draws:
            return self.model.inits
        inits: list[dict[str, np.ndarray]] = [{} for _ in range(self.settings.chains)]
        for name, values in latent_draws.items():
            for chain_inits, last_draw in zip(inits, values[:, -1], strict=True):
                chain_inits[name] = np.full(self.model.graph.arrays[name].shape, np.nan)
                chain_inits[name].reshape(-1)[self.expander.latent_indices[name]] = last_draw
        return inits

    def _create_expander(self) -> DrawExpander:
        return DrawExpander(self.model.graph, self.monitors)

    def _compile_model(self, arguments: TransformArguments) -> CompiledModel:
        return CompiledModel.from_plan(self.planner.build_plan(self.selector.current, arguments))

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.model.graph, self.settings.method, self.uses_default_plan)

    @cached_property
    def selector(self) -> CandidateSelector:
        return CandidateSelector(self.planner.candidates, self.settings.ess)

    def _compile_and_start(self, arguments: TransformArguments, inits: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Compile the model with transform `arguments` that suit the initial positions, and start the chains."""
        while True:
            self.update_progress(description="compiling")
            compiled_model = self._compile_model(arguments)
            # A continued run stays at its last draws: a new search could relabel the components of a mixture.
            start_at_inits = self.settings.burn_in is not None or self.previous_draws.draw_count > 0
            self.update_progress(description="finding initial values")
            with limit_blas_threads():
                initialization = initialize_chains(
                    compiled_model, inits, self.settings.chains, self.rng, start_at_inits
                )
            if not (arguments := self._propose_arguments(initialization.compiled_model, initialization.positions)):
                break
        self.descriptions += [
            description for description in initialization.descriptions if description not in self.descriptions
        ]
        with limit_blas_threads():
            self.restart_policy.prepare_attempt(initialization.compiled_model, initialization.positions)
        self._start_chains(initialization.compiled_model, initialization.positions)

    def _propose_arguments(self, compiled_model: CompiledModel, positions: np.ndarray) -> TransformArguments:
        if not (arguments := propose_arguments(compiled_model, positions, self.rng)):
            return {}
        self.support_update_count += 1
        if self.support_update_count > MAX_SUPPORT_UPDATES:
            raise make_error(
                "unbounded-count", "a latent count keeps growing without bound", help="give it a tighter prior"
            )
        # Other transforms keep the supports that they were given earlier.
        self.tuned_arguments = merge_arguments(self.tuned_arguments, arguments)
        return self.tuned_arguments

    def _discard_draws(self) -> None:
        self.close()
        if self.draws.draw_count:
            self.state_before_restart = self.compiled_model, self.draws
        self.draws, self.draw_count, self.stride, self.pilot_cost = Draws(), 0, 1, 0.0

    def _start_chains(self, compiled_model: CompiledModel, positions: np.ndarray) -> None:
        self._discard_draws()
        self.compiled_model = compiled_model
        with limit_blas_threads():
            if needs_pilot(compiled_model, self.settings, self.restart_policy.strategy):
                compiled_model, positions = self._run_pilot(positions)
                self.compiled_model = compiled_model
            self.chains = ChainGroup(
                compiled_model,
                positions,
                self.settings,
                self.restart_policy.strategy,
                self.rng,
            )

    def _run_pilot(self, starts: np.ndarray) -> tuple[CompiledModel, np.ndarray]:
        """Return the model with its reparameterization updated by a pilot run, and each chain's pilot draws."""
        pilot_chains = ChainGroup(
            self.compiled_model,
            starts,
            replace(self.settings, burn_in=None, thin=1),
            SamplingStrategy(PILOT_WARMUP),
            self.rng,
        )
        try:
            self._wait_for_draws(pilot_chains, PILOT_DRAW_COUNT, PILOT_DRAW_COUNT, "pilot run")
            self.pilot_cost = pilot_chains.compute_cost() if self._can_switch_plans else 0.0
            draws = pilot_chains.take_draws(0, PILOT_DRAW_COUNT, 1)[0]
        finally:
            pilot_chains.close()
        flat_positions = draws.reshape(-1, draws.shape[2])
        compiled_model, mapped_positions = update_parameters(
            self.compiled_model, flat_positions[:: PILOT_DRAW_COUNT // 4], flat_positions
        )
        return compiled_model, mapped_positions.reshape(draws.shape)

    def _sample_until_done(self, draws: int | None, ess: float) -> str:
        """Sample until the stopping rule is met. Return the reason for stopping early, or ""."""
        while True:
            try:
                if self.chains is None:
                    self._compile_and_start({}, self._get_initial_values())
                with limit_blas_threads():
                    return self._sample_with_plan(draws, ess)
            except PlanAbandonedError as abandonment:
                self._discard_draws()
                self.restart_policy.reset_strategy()
                self.descriptions = [str(abandonment)]

    def _sample_with_plan(self, draws: int | None, ess: float) -> str:
        discrete_count = sum(len(self.expander.latent_indices[name]) for name in self.expander.integer_names)
        rule = StoppingRule(ess, self.settings.chains, discrete_count if self.density.size else 0)
        if draws:
            target_draw_count = self.draw_count + (draws - self.draws.draw_count) * self.stride
        else:
            target_draw_count = max(self.draw_count, rule.first_batch_size)
        status, projected_draw_count = "sampling", 0.0
        while True:
            self._generate_draws(target_draw_count, max(projected_draw_count, target_draw_count), status)
            report = self._assess_convergence()
            is_finished = bool(draws) or rule.is_met(report, self.draw_count)
            growth_factor = 1.0 if is_finished else rule.project_growth_factor(report)
            if self._restart_if_needed(report, is_finished, growth_factor):
                target_draw_count, status, projected_draw_count = draws or rule.first_batch_size, "sampling", 0.0
                continue
            if is_finished or self._is_stalled(report):
                return ""
            previous_count = self.previous_draws.draw_count
            target_draw_count = rule.choose_draw_count(report, self.draw_count, previous_count)
            projected_draw_count = (previous_count + self.draw_count) * growth_factor - previous_count
            status = f"sampling: ESS {min(report.min_ess, ess):.0f} of {ess:g}, R-hat {report.max_rhat:.3f}"
            while rule.needs_thinning(self.draws, target_draw_count // self.stride):
                if not rule.can_thin(self.draws):
                    return (
                        f"sampling stopped as the draws reached {limits.MAX_DRAW_BYTES / 1e9:g} GB, which is the limit"
                    )
                self.draws, self.stride = self.draws.thin_by_two(), 2 * self.stride

    def _generate_draws(self, draw_count: int, projected_draw_count: float, status: str) -> None:
        assert self.chains is not None
        seed_key = [self.settings.seed, self.previous_draws.draw_count, self.restart_policy.restart_count]
        self.batch = DrawBatch(self.chains, self.expander, self.compiled_model, self.draw_count, self.stride, seed_key)
        self._wait_for_draws(self.chains, draw_count, projected_draw_count, status)
        if not self._collect_draws(draw_count):
            raise TimeoutError

    def _wait_for_draws(self, chains: ChainGroup, draw_count: int, projected_draw_count: float, status: str) -> None:
        """Run `chains` to `draw_count` draws. The progress bar ends at `projected_draw_count`."""
        has_budget = self._can_switch_plans and not (self.has_fixed_length or self.draw_count)

        def enforce_budget() -> None:
            if has_budget:
                self.selector.enforce_budget(self.pilot_cost + chains.compute_cost())

        def poll_chains() -> None:
            completed, total = chains.count_iterations(projected_draw_count)
            description = status if chains.draw_count or self.batch is None else "warming up"
            self.update_progress(description=description, completed=completed, total=total)
            enforce_budget()
            if self.batch is not None:
                self.batch.submit_full_segments(min(chains.draw_count, draw_count))
            if self.checkpoint_schedule is not None:
                self.checkpoint_schedule.write_if_due(self._build_checkpoint)
            limits.check_deadline()

        chains.generate_draws(draw_count, poll_chains)
        enforce_budget()

    def _collect_draws(self, draw_count: int) -> bool:
        """Append the open batch up to `draw_count`. Return False if the deadline left some of its draws out."""
        if self.batch is None:
            return True
        new_draws, is_complete = self.batch.collect_draws(draw_count, self.deadline)
        self.draws, self.draw_count, batch, self.batch = self.draws.concatenate(new_draws), draw_count, self.batch, None
        batch.close()
        return is_complete

    def _assess_convergence(self) -> ConvergenceReport:
        if self._cached_report is None or self._cached_report[0] is not self.draws:
            self._cached_report = (
                self.draws,
                assess_convergence(self.model.graph, self.monitors, self.previous_draws.concatenate(self.draws)),
            )
        return self._cached_report[1]

    def _restart_if_needed(self, report: ConvergenceReport, is_finished: bool, growth_factor: float) -> bool:
        """Discard the draws and restart if the diagnostics suggest a remedy. Return whether sampling restarted."""
        if not self.density.size:
            return False
        self.update_progress(description="checking the draws")
        support_positions = subsample_positions(self.get_positions(), SUPPORT_CHECK_DRAW_COUNT)
        if arguments := self._propose_arguments(self.compiled_model, support_positions):
            self._compile_and_start(arguments, self._get_last_values())
            return True
        restart = self.restart_policy.choose_restart(
            self.compiled_model, self.draws, report, self.draw_count, is_finished
        )
        # A longer warm-up may find possible counts. Global moves would only sample the impossible ones well.
        if not (restart and restart.has_smaller_step_size) and self._has_impossible_counts():
            self.selector.review_failure()
        if self._can_switch_plans and not self.restart_policy.is_improper:
            self._review_plan(report, restart, is_finished, growth_factor)
        if restart is not None:
            self.descriptions.append(restart.description)
            self._start_chains(restart.compiled_model, restart.positions)
        return restart is not None

    @property
    def _can_switch_plans(self) -> bool:
        """No other candidate has the global moves that the evidence called for."""
        return self.selector.budget < inf and self.restart_policy.strategy.global_moves is None

    def _review_plan(
        self, report: ConvergenceReport, restart: Restart | None, is_finished: bool, growth_factor: float
    ) -> None:
        """Abandon the plan if it has failed, or if another candidate is expected to finish sooner."""
        assert self.chains is not None
        spent_cost = self.pilot_cost + self.chains.compute_cost()
        completed, total = self.chains.count_iterations(self.draw_count * growth_factor)
        projected_cost = spent_cost * total / completed
        if restart is not None:
            if restart.has_smaller_step_size:
                self.selector.review_restart(projected_cost)
        elif self._is_stalled(report) or (is_finished and self._has_unresolved_fault(report)):
            self.selector.review_failure()
        else:
            self.selector.review_progress(spent_cost, projected_cost)

    def _has_unresolved_fault(self, report: ConvergenceReport) -> bool:
        return report.has_excess_divergences or bool(self._describe_frozen_nodes())

    def _is_stalled(self, report: ConvergenceReport) -> bool:
        is_stalled = self.restart_policy.is_stalled(self.compiled_model, report, self.draw_count)
        return is_stalled or bool(self._find_stalled_chains().any())

    def _has_impossible_counts(self) -> bool:
        return self.density.program.has_surrogate and has_impossible_counts(
            self.density, subsample_positions(self.get_positions(), SUPPORT_CHECK_DRAW_COUNT)
        )

    def _describe_frozen_nodes(self) -> str:
        return describe_frozen_nodes(self.compiled_model, self.get_positions())

    def _find_stalled_chains(self) -> np.ndarray:
        return chain_diagnostics.find_stalled_chains(self.compiled_model, self.get_positions())

    def _get_last_values(self) -> list[dict[str, np.ndarray]]:
        values = self.compiled_model.recover_source_values(self.get_positions()[:, -1], self.rng)
        inits: list[dict[str, np.ndarray]] = [{} for _ in range(values.draw_count)]
        for name in self.expander.latent_indices:
            for chain_inits, flat_values in zip(inits, values[name], strict=True):
                chain_inits[name] = flat_values.reshape(self.model.graph.arrays[name].shape)
        return inits
