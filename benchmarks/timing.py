"""Wall-clock time and peak memory of subprocesses. The benchmarks require a POSIX system."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

CLI_COMMAND = [sys.executable, "-m", "bugs2pymc"]


def measure_command(command: list[str], directory: Path) -> tuple[float, float]:
    """Return the seconds and peak gigabytes of `command`, run with its compilation cache inside `directory`."""
    start_time = time.perf_counter()
    environment = {**os.environ, "XDG_CACHE_HOME": str(directory / "cache")}
    process = subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - start_time, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def measure_import_baseline() -> float:
    return median(measure_command([sys.executable, "-c", "import pymc, arviz"], Path.cwd())[0] for _ in range(5))
