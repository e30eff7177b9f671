"""One chain of nutpie's NUTS, which draws in the background and can be extended without losing any work."""

import ctypes
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from bugs2pymc.errors import make_error
from bugs2pymc.lazy_imports import import_extension_module
from bugs2pymc.native import Density, recorder
from bugs2pymc.sampling.impossible_counts import has_impossible_counts

CHUNK_DOUBLES = 1 << 21  # 16 MiB per chunk of draws; heuristic: unused memory against sampler pauses
POLL_SECONDS = 0.05  # the latency with which a failure inside nutpie is detected
RESULT_POLL_SECONDS = 0.001  # with a timeout of 0, nutpie's `wait` returns without polling the result
# Iterations on the exact density after adaptation on its surrogate. Heuristic: the two are close, so a few would do.
SURROGATE_BURN_IN = 30
NUTPIE_STAT_NAMES = {  # ArviZ name to nutpie name
    "lp": "logp",
    "diverging": "diverging",
    "n_steps": "n_steps",
    "tree_depth": "depth",
    "step_size": "step_size",
    "energy": "energy",
    "acceptance_rate": "mean_tree_accept",
}


class _DrawBuffer:
    """State shared with the sampler thread: the retained positions and the requested draw count."""

    def __init__(self, density: Density, tune: int, thin: int) -> None:
        self.workspace, self.size = density.create_workspace(), density.size
        # No step size removes the differences between a density and its surrogate, so they would defeat the adaptation.
        self.adaptation_workspace, adaptation_count = self.workspace, tune
        if density.program.has_surrogate:
            self.adaptation_workspace = density.with_reading(is_exact=False).create_workspace()
            tune += SURROGATE_BURN_IN
        self.condition = threading.Condition()
        self.chunks: list[np.ndarray] = []
        self.capacity = self.requested_count = 0
        self.state = recorder.Recorder(
            self.workspace.logp_grad,
            self.workspace.user_data,
            recorder.PauseCallback(self._pause_sampler),
            adaptation_user_data=self.adaptation_workspace.user_data,
            adaptation_count=adaptation_count,
            pause_iteration=tune,
            next_kept_iteration=tune + thin - 1,
            tune=tune,
            thin=thin,
        )

    def count_iterations(self, draw_count: int) -> int:
        return self.state.tune + draw_count * self.state.thin

    def _pause_sampler(self) -> None:
        state = self.state
        with self.condition:
            self.condition.notify_all()
            self.condition.wait_for(
                lambda: state.is_closed or state.started_count < self.count_iterations(self.requested_count)
            )
            if state.started_count >= self.count_iterations(self.capacity):
                row_count = min(max(self.requested_count - self.capacity, 1), 1 + CHUNK_DOUBLES // self.size)
                self.chunks.append(np.empty((row_count, self.size)))
                state.cursor = self.chunks[-1].ctypes.data
                self.capacity += row_count
            state.pause_iteration = self.count_iterations(min(self.requested_count, self.capacity))

    def request_draws(self, draw_count: int) -> None:
        with self.condition:
            self.requested_count = draw_count
            self.state.pause_iteration = self.count_iterations(min(draw_count, self.capacity))
            self.condition.notify_all()

    def get_positions(self, start: int, stop: int) -> np.ndarray:
        chunk_slices, chunk_start = [np.empty((0, self.size))], 0
        for chunk in list(self.chunks):
            chunk_slices.append(chunk[max(start - chunk_start, 0) : max(stop - chunk_start, 0)])
            chunk_start += len(chunk)
        return np.concatenate(chunk_slices)


def _stop_samplers(buffer: _DrawBuffer, samplers: list[Any]) -> None:
    with buffer.condition:
        buffer.state.is_closed = 1
        buffer.condition.notify_all()
    while samplers:
        sampler = samplers.pop()
        if not sampler.is_empty(ignore_error=True):
            sampler.abort()


class NutsChain:
    """A NUTS chain whose draws depend on `seed` and on calls of `suspend`, not on the sequence of `request` calls.

    From 128 dimensions on, nutpie's `low_rank` adaptation takes seconds, some twenty times as long as just below.
    """

    def __init__(
        self,
        density: Density,
        start: np.ndarray,
        seed: int,
        tune: int,
        target_accept: float = 0.8,
        low_rank: bool = True,
        max_depth: int = 10,
        thin: int = 1,
    ) -> None:
        self._start = np.array(start, dtype=float)
        logp, gradient = density.logp_grad(self._start)
        if not (np.isfinite(logp) and np.isfinite(gradient).all()):
            raise make_error("no-start", "the density or its gradient is not finite at a chain's starting point")
        tune = max(int(tune), 1)
        # nutpie also estimates scales from gradients, which are uninformative along a flat direction.
        has_flat_direction = ((gradient == 0) & (density.logp_grad(self._start * (1 + 1e-6) + 1e-6)[1] == 0)).any()
        self._low_rank = low_rank and not has_flat_direction
        self._options = {
            "num_chains": 1,
            "num_tune": tune,
            # nutpie reserves memory for tune + draws iterations, several positions each, and stops when its count
            # equals that sum. A sum that wraps round to zero reserves nothing and never stops.
            "num_draws": 2**64 - tune,
            "maxdepth": int(max_depth),
            "target_accept": float(target_accept),
        } | ({"use_grad_based_mass_matrix": False} if has_flat_direction else {})
        self._density, self._seed = density, int(seed)
        self._first_draw_index = 0  # of the current buffer; earlier draws were discarded by `suspend`
        self._reset_buffer(tune, int(thin))

    def _reset_buffer(self, tune: int, thin: int) -> None:
        self._buffer = _DrawBuffer(self._density, tune, thin)
        self._samplers: list[Any] = []
        self._stats: dict[str, np.ndarray] = {}
        self._finalizer = weakref.finalize(self, _stop_samplers, self._buffer, self._samplers)

    def _start_sampler(self) -> Any:
        nutpie, buffer, recorder_library, start = (
            import_extension_module("nutpie._lib"),  # the package imports ArviZ, pandas and xarray, which takes seconds
            self._buffer,
            recorder.load_library(),
            self._start,
        )
        state_address = ctypes.addressof(buffer.state)
        model = nutpie.PyMcModel(
            nutpie.LogpFunc(recorder_library.get_address("guarded_logp"), state_address, buffer),
            nutpie.ExpandFunc(buffer.size, 1, recorder_library.get_address("record"), state_address, buffer),
            nutpie.PyVariable.new_variables(["hit_wall"], ["float64"], [()], {}, {}),
            buffer.size,
            {},
            {},
            lambda seed: start.copy(),
            None,
        )
        settings = (nutpie.PyNutsSettings.LowRank if self._low_rank else nutpie.PyNutsSettings.Diag)(self._seed)
        settings.update(self._options)
        progress_type = nutpie.ProgressType.none()
        return nutpie.PySampler.from_pymc(settings, 1, model, progress_type, None, 1000, nutpie.PyStorage.arrow())

    def request(self, count: int) -> None:
        """Sample in the background until the chain has `count` retained draws in total."""
        if not self._finalizer.alive:
            raise ValueError("the chain is closed")
        self._buffer.request_draws(max(int(count) - self._first_draw_index, 0))
        if not self._samplers and (self._buffer.requested_count or not self._first_draw_index):
            self._samplers.append(self._start_sampler())

    @property
    def draw_count(self) -> int:
        state = self._buffer.state
        return self._first_draw_index + max(state.finished_count - state.tune, 0) // state.thin

    @property
    def warmup_iteration_count(self) -> int:
        """The number of completed warm-up iterations."""
        return min(self._buffer.state.finished_count, self._buffer.state.adaptation_count)

    @property
    def gradient_count(self) -> int:
        return self._buffer.state.gradient_count

    def wait(self, timeout: float | None = None) -> bool:
        """Wait at most `timeout` seconds for the requested draws, and return whether they are available."""
        deadline = time.monotonic() + (np.inf if timeout is None else timeout)

        def is_ready() -> bool:
            return self.draw_count >= self._first_draw_index + self._buffer.requested_count

        while not is_ready() and self._samplers:
            with self._buffer.condition:
                if self._buffer.condition.wait_for(is_ready, min(deadline - time.monotonic(), POLL_SECONDS)):
                    break
            with suppress(TimeoutError):
                self._samplers[0].wait(RESULT_POLL_SECONDS)  # raises the sampler's exception, if it failed
                raise RuntimeError("the sampler stopped before completing the requested draws")
            if time.monotonic() >= deadline:
                break
        return is_ready()

    def take(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return positions and statistics of draws `start:stop`. Divergences and steps include thinned iterations."""
        if not self._first_draw_index <= start <= stop <= self.draw_count:
            raise ValueError(
                f"draws {start}:{stop} are out of range: the chain has draws {self._first_draw_index}:{self.draw_count}"
            )
        start, stop = start - self._first_draw_index, stop - self._first_draw_index
        start_iteration, stop_iteration = self._buffer.count_iterations(start), self._buffer.count_iterations(stop)
        if not self._stats or len(self._stats["lp"]) < stop_iteration:
            self._read_stats()
        stats = {}
        for name, values in self._stats.items():
            groups = values[start_iteration:stop_iteration].reshape(-1, self._buffer.state.thin)
            stats[name] = (
                groups.any(1) if values.dtype == bool else groups.sum(1) if name == "n_steps" else groups[:, -1]
            )
        positions = self._buffer.get_positions(start, stop)
        if len(positions) and has_impossible_counts(self._density, positions[0]):  # it has found no possible counts
            stats["diverging"], stats["hit_wall"] = np.ones(len(positions), bool), np.zeros(len(positions), bool)
        return positions, stats

    def _read_stats(self) -> None:
        (expanded_table,), (stats_table,) = self._samplers[0].inspect().get_arrow_trace()
        stats = {
            arviz_name: np.array(stats_table.column(nutpie_name).to_numpy())
            for arviz_name, nutpie_name in NUTPIE_STAT_NAMES.items()
        }
        stats["hit_wall"] = stats["diverging"] & (expanded_table.column("hit_wall").to_numpy() != 0)
        self._stats = stats | {name: stats[name].astype(np.int64) for name in ("n_steps", "tree_depth")}

    def suspend(self, draw_count: int) -> None:
        """Free the sampler's threads, file descriptors and draws. Call `take` first.

        The next `request` continues after the first `draw_count` draws. It repeats the warm-up from the last of them,
        because nutpie cannot export its adaptation.
        """
        self.close()
        if buffered_count := draw_count - self._first_draw_index:
            self._start = self._buffer.get_positions(buffered_count - 1, buffered_count)[0]
        self._first_draw_index = draw_count
        self._seed = int(np.random.default_rng([self._seed, draw_count]).integers(2**31))
        self._reset_buffer(self._buffer.state.adaptation_count, self._buffer.state.thin)

    def close(self) -> None:
        """Stop sampling and free the sampler. Call `take` first."""
        self._finalizer()
