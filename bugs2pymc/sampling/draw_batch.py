"""Expands the draws of running chains as they arrive, so that a time limit finds little work outstanding."""

import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from bugs2pymc.analysis.cost import estimate_evaluation_cost
from bugs2pymc.diagnostics.estimators import MIN_DRAW_COUNT
from bugs2pymc.sampling.chains import ChainGroup
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.draws import DrawExpander, Draws

# Recovery costs some ten gradients a draw, so this many nanoseconds of gradients make a segment of about a second.
MAX_SEGMENT_COST = 1e8
GRACE_SECONDS = 0.5  # past the deadline, for the draws that the chains made just before it


class DrawBatch:
    """The draws of `chains` from index `start` on, thinned by `stride`.

    They are expanded in segments of a fixed length, each with its own seed, so timing does not affect the result.
    """

    def __init__(
        self,
        chains: ChainGroup,
        expander: DrawExpander,
        compiled_model: CompiledModel,
        start: int,
        stride: int,
        seed_key: list[int],
    ) -> None:
        self._chains, self._expander, self._compiled_model = chains, expander, compiled_model
        self._stride, self._seed_key = stride, seed_key
        segment_size = min(
            expander.compute_chunk_size(compiled_model),
            int(MAX_SEGMENT_COST // estimate_evaluation_cost(compiled_model.graph)),
        )
        self._segment_length = stride * max(segment_size // len(chains.chains), 1)
        self._next_start = start + -start % stride
        self._executor = ThreadPoolExecutor(os.cpu_count())
        self._segments: list[Future[Draws]] = []

    def submit_full_segments(self, stop: int) -> None:
        """Start expanding each segment that ends by draw `stop`."""
        stop -= (stop - self._next_start) % self._segment_length
        if stop > self._next_start:
            # One assignment, so that an interrupt cannot leave a segment to be submitted twice.
            self._segments, self._next_start = [*self._segments, *self._submit_segments(stop)], stop

    def _submit_segments(self, stop: int) -> list[Future[Draws]]:
        positions, stats = self._chains.take_draws(self._next_start, stop, self._stride)
        length = self._segment_length // self._stride
        return [
            self._executor.submit(
                self._expander,
                self._compiled_model,
                positions[:, offset : offset + length],
                {name: values[:, offset : offset + length] for name, values in stats.items()},
                [*self._seed_key, self._next_start + offset * self._stride],
            )
            for offset in range(0, positions.shape[1], length)
        ]

    def collect_draws(self, stop: int, deadline: float = math.inf) -> tuple[Draws, bool]:
        """Return the draws before `stop` that are expanded by `deadline`, and whether those are all of them."""
        self.submit_full_segments(stop)
        segments = [*self._segments, *(self._submit_segments(stop) if stop > self._next_start else [])]
        required_count = math.ceil(MIN_DRAW_COUNT * self._stride / self._segment_length)
        finished_draws = [segment.result() for segment in segments[:required_count]]
        deadline = max(deadline, time.monotonic() + GRACE_SECONDS)
        with suppress(TimeoutError):
            for segment in segments[required_count:]:
                finished_draws.append(segment.result(min(deadline - time.monotonic(), threading.TIMEOUT_MAX)))
        return Draws().concatenate(*finished_draws), len(finished_draws) == len(segments)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
