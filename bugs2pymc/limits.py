"""Size limits above which input is rejected, and the time limit of a run. `docs/limits.md` documents each one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

# Heuristic: a file is read entirely into memory, and decoding and parsing copy it.
MAX_FILE_BYTES = 500_000_000
# Keeps the recursive descent parsers, which use several frames per level, within Python's recursion limit.
MAX_NESTING_DEPTH = 100
# Heuristic: 400 MB as float64, of which analysis holds several copies.
MAX_ARRAY_ELEMENTS = 50_000_000
# Per file of R data statements, counting every intermediate value. Heuristic: two arrays of the maximum size.
MAX_COMPUTED_ELEMENTS = 100_000_000
# Per statement. Heuristic: each loop counter and index is materialized as an array of 160 MB at this length.
MAX_LOOP_ITERATIONS = 20_000_000
# Heuristic: stored draws against the memory left on a laptop for diagnostics and copies.
MAX_DRAW_BYTES = 2_000_000_000
DEFAULT_MAX_REFITS = 20  # for each cross-validation; heuristic: seconds for a small model, and bounded for any


class _RunLimit:
    def __init__(self, deadline: float) -> None:
        self.deadline, self.is_interrupted = deadline, False


_run_limit: ContextVar[_RunLimit | None] = ContextVar("run_limit", default=None)


@contextmanager
def enforce_deadline(deadline: float) -> Iterator[None]:
    """Make `check_deadline` raise once `time.monotonic()` passes `deadline`, or after `interrupt_run`."""
    token = _run_limit.set(_RunLimit(deadline))
    try:
        yield
    finally:
        _run_limit.reset(token)


def interrupt_run() -> NoReturn:
    """Raise `KeyboardInterrupt`. The next check raises it again if a finalizer or a C library discards this one."""
    if run_limit := _run_limit.get():
        run_limit.is_interrupted = True
    raise KeyboardInterrupt


def check_deadline() -> None:
    if run_limit := _run_limit.get():
        if run_limit.is_interrupted:
            raise KeyboardInterrupt
        if time.monotonic() >= run_limit.deadline:
            raise TimeoutError
