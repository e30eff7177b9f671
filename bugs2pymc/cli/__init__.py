"""The `bugs2pymc` and `bugs2pymc-jags` commands."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Allocations between collections (Python's default is at most 2,000). Heuristic: import time against peak memory.
GC_ALLOCATION_THRESHOLD = 200_000


def main() -> None:
    with _configure_process():
        from bugs2pymc.cli.app import build_app

        build_app(sys.argv[1:])(prog_name="bugs2pymc")


def run_jags_console() -> None:
    with _configure_process():
        from bugs2pymc.cli.app import console_app

        console_app(prog_name="bugs2pymc-jags")


@contextmanager
def _configure_process() -> Iterator[None]:
    # Imports allocate many objects and almost no garbage, so collection during import and at exit only adds latency.
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    os.environ["MPLBACKEND"] = "agg"  # plots are written to files, so no display is needed
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
    finally:
        gc.freeze()
