"""The schedule on which an unfinished run is handed to a checkpoint writer."""

import time
from collections.abc import Callable

from bugs2pymc.sampling.run import Run

CHECKPOINT_INTERVAL_SECONDS = 120.0  # heuristic: the work that a kill may lose against disk traffic
MAX_CHECKPOINT_TIME_FRACTION = 0.1  # heuristic: a large fit gets fewer checkpoints, which bounds their overhead
CHECKPOINT_MESSAGE = "this is a checkpoint of an unfinished run; continue it with `bugs2pymc extend` or fit.extend()"


class CheckpointSchedule:
    def __init__(self, write_run: Callable[[Run], None]) -> None:
        self._write_run = write_run
        self._due_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def write_if_due(self, build_run: Callable[[], Run | None]) -> None:
        """Write the result of `build_run` if a checkpoint is due. It returns None while there are no new draws."""
        start_time = time.monotonic()
        if start_time >= self._due_time and (run := build_run()) is not None:
            self._write_run(run)
            write_seconds = time.monotonic() - start_time
            self._due_time = start_time + max(CHECKPOINT_INTERVAL_SECONDS, write_seconds / MAX_CHECKPOINT_TIME_FRACTION)
