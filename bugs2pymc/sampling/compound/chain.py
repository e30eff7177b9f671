"""One chain of compound steps, which runs in its own thread without the GIL."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.sampling.compound import warmup
from bugs2pymc.sampling.compound.bound_steps import BoundStage
from bugs2pymc.sampling.compound.driver import STAGE_DTYPE, STATS_DTYPE, STEP_DTYPE, run_iterations
from bugs2pymc.sampling.compound.jit import CompiledCall
from bugs2pymc.sampling.compound.transport import build_transport_kernel
from bugs2pymc.sampling.compound.window_exchange import WindowExchange
from bugs2pymc.sampling.steps.interface import Kernel, PoolingKernel
from bugs2pymc.sampling.steps.primitives import STATE_DTYPE

if TYPE_CHECKING:
    from bugs2pymc.native import Density

# Heuristic: this first part of warm-up has large energy errors, so leapfrog steps are not split.
TRANSIENT_WARMUP_FRACTION = 0.25
MAX_SWEEP_COUNT = 4  # per iteration; heuristic: further sweeps given the same differentiable nodes gain little
# Heuristic: after its cut values change, a stage needs burn-in, then several autocorrelation times to decorrelate.
STAGE_BURN_IN_ITERATIONS, STAGE_AUTOCORRELATION_MULTIPLE = 20, 10
# Heuristic: the estimation run spans ten times the longest accepted autocorrelation time, in iterations.
AUTOCORRELATION_DRAW_COUNT, MAX_AUTOCORRELATION_TIME = 2000, 200
WARMUP_DRAW_COUNT = np.iinfo(np.int64).min  # the initial draw count, which stays negative throughout warm-up


class CompoundChain:
    """A compound chain whose draws depend only on `seed` and on the seeds of the chains that share its `exchange`.

    They do not depend on the sequence of `request` calls.
    """

    def __init__(
        self,
        density: Density,
        stages: Sequence[BoundStage],
        start: np.ndarray,
        seed: int,
        tune: int,
        target_accept: float = 0.8,
        thin: int = 1,
        exchange: WindowExchange | None = None,
    ) -> None:
        self._exchange = exchange or WindowExchange()
        self._chain_index = self._exchange.add_chain()
        self._bound_stages, self._tune, self._thin = stages, tune, thin
        self._workspace, self._bit_generator = density.create_workspace(), np.random.PCG64(seed)
        self._position, self._log_density, self._gradient = np.array(start, float), np.zeros(1), np.zeros(density.size)
        self._states = np.zeros(1, STATE_DTYPE)
        self._state = state = self._states[0]
        state["logp_grad"], state["workspace"] = self._workspace.logp_grad, self._workspace.user_data
        state["log_density_buffer"], state["gradient_buffer"] = (
            self._log_density.ctypes.data,
            self._gradient.ctypes.data,
        )
        state["uniform"] = ctypes.cast(self._bit_generator.ctypes.next_double, ctypes.c_void_p).value
        state["generator"] = self._bit_generator.ctypes.state_address
        state["draw_count"] = WARMUP_DRAW_COUNT
        self._build_tables(target_accept)

        self._batches: list[tuple[int, np.ndarray, np.ndarray]] = []  # (first draw index, positions, stats)
        self._is_warmed_up = False
        self._failure: Exception | None = None
        self._lock, self._idle_event = threading.Lock(), threading.Event()
        self._idle_event.set()

    def _build_tables(self, target_accept: float) -> None:
        """Build the kernels, and the tables that `run_iterations` reads."""
        self._kernels: list[Kernel] = []
        self._calls: list[CompiledCall] = []
        self._stages = np.zeros(len(self._bound_stages), STAGE_DTYPE)
        self._stages["repeat_count"] = self._stages["sweep_count"] = self._stages["autocorrelation_time"] = 1
        self._steps = np.zeros(sum(len(stage.steps) for stage in self._bound_stages), STEP_DTYPE)
        self._unit_costs = np.zeros((len(self._steps), 2))  # of each step's runs and evaluations
        for stage_index, stage in enumerate(self._bound_stages):
            record = self._stages[stage_index]
            record["step_start"], record["step_stop"] = len(self._kernels), len(self._kernels) + len(stage.steps)
            record["default_start"] = len(self._kernels) + sum(not step.method.is_default for step in stage.steps)
            record["repeat_count"] = max((step.assignment.iterations_per_draw for step in stage.steps), default=1)
            for step in sorted(stage.steps, key=lambda step: step.method.is_default):
                kernel = step.method.build_kernel(step.assignment, replace(step.model, target_accept=target_accept))
                kernel.initialize_at_position(self._position)
                entry_points = (step.log_density_entry, step.outputs_entry)
                self._steps[len(self._kernels)] = (*self._compile_kernel(kernel), *entry_points, 0, 0)
                self._unit_costs[len(self._kernels)] = step.run_cost, step.evaluation_cost
                self._kernels.append(kernel)
            if len(stage.copy_indices):
                kernel = build_transport_kernel(stage, self._stages[stage_index : stage_index + 1], self._steps)
                record["cut_kernel"], record["cut_argument"] = self._compile_kernel(kernel)
                record["sources_entry"] = stage.sources_entry

    def _compile_kernel(self, kernel: Kernel) -> tuple[int, int]:
        """Return the addresses of the compiled `kernel` and of its argument."""
        self._calls.append(call := CompiledCall(kernel.function, self._states, self._position, *kernel.arrays))
        return call.address, call.argument_address

    @property
    def draw_count(self) -> int:
        return max(int(self._state["draw_count"]), 0)

    @property
    def warmup_iteration_count(self) -> int:
        return self._tune if self._is_warmed_up else min(int(self._state["draw_count"]) - WARMUP_DRAW_COUNT, self._tune)

    @property
    def gradient_count(self) -> float:
        return float(self._compute_step_costs().sum())

    def _compute_step_costs(self) -> np.ndarray:
        run_costs, evaluation_costs = self._unit_costs.T
        return self._steps["run_count"] * run_costs + self._steps["evaluation_count"] * evaluation_costs

    def request(self, count: int) -> None:
        """Sample until the chain has `count` draws in total. A lower `count` than before pauses the chain."""
        with self._lock:
            self._state["requested_count"] = count
            if self._idle_event.is_set() and count > self.draw_count and not self._state["should_stop"]:
                self._idle_event.clear()
                threading.Thread(target=self._run_worker, daemon=True).start()

    def wait(self, timeout: float | None = None) -> bool:
        is_idle = self._idle_event.wait(timeout)
        if self._failure is not None:
            raise self._failure
        return is_idle

    def take(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return positions and statistics of draws `start:stop`. Draws before `start` may be discarded."""
        with self._lock:
            while len(self._batches) > 1 and self._batches[1][0] <= start:
                del self._batches[0]
        batches = [(0, np.empty((0, len(self._position))), np.empty(0, STATS_DTYPE)), *self._batches]
        batch_stops = [batch_start for batch_start, _, _ in batches[1:]] + [self.draw_count]
        batch_slices = [
            (positions[rows], stats[rows])
            for (batch_start, positions, stats), batch_stop in zip(batches, batch_stops, strict=True)
            for rows in [slice(max(start - batch_start, 0), max(min(stop, batch_stop) - batch_start, 0))]
        ]
        positions, stats = (np.concatenate(arrays) for arrays in zip(*batch_slices, strict=True))
        return positions, {name: stats[name].copy() for name in STATS_DTYPE.names or ()}

    def close(self) -> None:
        self._state["should_stop"] = True
        self._exchange.abort_exchanges()
        self._idle_event.wait()

    def _run_worker(self) -> None:
        state = self._state
        try:
            if not self._is_warmed_up:
                for stage_index in range(len(self._stages)):
                    self._warm_up_stage(stage_index)
                self._is_warmed_up, state["draw_count"] = True, 0
            while True:
                with self._lock:
                    if (remaining_count := int(state["requested_count"]) - self.draw_count) <= 0:
                        self._idle_event.set()
                        return
                self._batches.append(
                    (
                        self.draw_count,
                        np.empty((remaining_count, len(self._position))),
                        np.empty(remaining_count, STATS_DTYPE),
                    )
                )
                self._run_iterations(slice(None), self._thin, *self._batches[-1][1:])
        except (_ChainClosedError, threading.BrokenBarrierError):
            self._idle_event.set()
        except Exception as failure:  # re-raised by `wait`
            self._failure, state["should_stop"] = failure, True
            self._exchange.abort_exchanges()
            self._idle_event.set()

    def _run_iterations(
        self,
        stage_slice: slice,
        thin: int,
        positions: np.ndarray,
        stats: np.ndarray,
        gradients: np.ndarray | None = None,
    ) -> None:
        tables = (self._stages[stage_slice], self._steps, self._gradient)
        results = (positions, positions[:0] if gradients is None else gradients, stats)
        CompiledCall(run_iterations, self._states, self._position, *tables, np.array([thin]), *results)()
        if self._state["should_stop"]:
            raise _ChainClosedError
        if self._stages["has_zero_density"].any():
            raise self._build_zero_density_error()

    def _build_zero_density_error(self) -> BugsError:
        if self._stages[0]["has_zero_density"]:
            return make_error("no-start", "the chain's starting point has probability 0")
        return make_error(
            "unsupported-cut",
            "the nodes after this cut() have probability 0 at a sampled value of its argument",
            self._bound_stages[int(self._stages["has_zero_density"].argmax())].span,
            note="nothing after a cut can rule out a value of its argument",
            help="bound the argument so that the later nodes are always possible",
        )

    def _sample_window(self, stage_index: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        positions, gradients = np.empty((2, length, len(self._position)))
        self._run_iterations(
            slice(stage_index, stage_index + 1), 1, positions, np.empty(length, STATS_DTYPE), gradients
        )
        return positions, gradients

    def _warm_up_stage(self, stage_index: int) -> None:
        """Adapt the stage `stage_index`, with the earlier stages held fixed."""
        state, stage = self._state, self._stages[stage_index]
        kernels = self._kernels[stage["step_start"] : stage["step_stop"]]
        state["is_adapting"] = True
        lengths = warmup.compute_window_lengths(self._tune)
        for window_number, length in enumerate(lengths, 1):
            state["is_transient"] = sum(lengths[:window_number]) <= TRANSIENT_WARMUP_FRACTION * self._tune
            previous_costs = self._compute_step_costs()
            positions, gradients = self._sample_window(stage_index, length)
            if window_number < len(lengths) and length >= warmup.FIRST_WINDOW_LENGTH // 2:
                retained_slice = slice(length // 2 if window_number == 1 else 0, None)
                for kernel in kernels:
                    kernel.adapt_to_window(positions[retained_slice], gradients[retained_slice])
                    if isinstance(kernel, PoolingKernel):
                        windows = self._exchange.exchange_window(self._chain_index, positions[retained_slice])
                        kernel.adapt_to_pooled_windows(windows)
        state["is_adapting"] = state["is_transient"] = False
        for kernel in kernels:
            kernel.finish_warmup()
        window_costs = self._compute_step_costs() - previous_costs
        sweep_cost, default_cost = (costs.sum() for costs in np.split(window_costs, [stage["default_start"]]))
        if sweep_cost:  # repeat sweeps that are cheap relative to a NUTS trajectory
            stage["sweep_count"] = np.clip(default_cost // sweep_cost, 1, MAX_SWEEP_COUNT)
        if stage_index and kernels:
            self._choose_repeat_count(stage_index)

    def _choose_repeat_count(self, stage_index: int) -> None:
        stage = self._stages[stage_index]
        autocorrelation_time = warmup.estimate_autocorrelation_time(
            self._sample_window(stage_index, AUTOCORRELATION_DRAW_COUNT)[0]
        )
        if autocorrelation_time > MAX_AUTOCORRELATION_TIME:
            raise make_error(
                "unsupported-cut",
                "the nodes after this cut() mix too slowly to be resampled for each value of its argument",
                self._bound_stages[stage_index].span,
                note=(
                    f"the autocorrelation time is {autocorrelation_time} iterations; "
                    f"the limit is {MAX_AUTOCORRELATION_TIME}"
                ),
            )
        stage["autocorrelation_time"] = autocorrelation_time
        stage["repeat_count"] = STAGE_BURN_IN_ITERATIONS + STAGE_AUTOCORRELATION_MULTIPLE * autocorrelation_time


class _ChainClosedError(Exception):
    """The chain was closed while it ran."""
