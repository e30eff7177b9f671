"""Time and memory of each class in `structured/`, at its usual size and ten times that.

`python benchmarks/structured_scaling.py [CLASS...]` runs with default options, after a run that compiles the kernels.
"""

import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from timing import CLI_COMMAND, measure_command
from workloads import Data, format_r_dump

type Builder = Callable[[int], tuple[str, Data]]


def find_builders() -> dict[str, Builder]:
    paths = sorted(Path(__file__).with_name("structured").glob("*.py"))
    return {path.stem: runpy.run_path(str(path))[f"build_{path.stem}"] for path in paths}


def measure_run(build_model: Builder, scale: int) -> tuple[float, float]:
    model, data = build_model(scale)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "model.bug").write_text(model)
        (directory / "data.R").write_text(format_r_dump(data))
        return measure_command([*CLI_COMMAND, "run", "model.bug", "--data", "data.R", "--seed", "1"], directory)


if __name__ == "__main__":
    print("| Class | Usual size | Ten times | Time ratio | Memory ratio |\n| --- " + "| ---: " * 4 + "|")
    for class_name, builder in find_builders().items():
        if class_name in sys.argv[1:] or not sys.argv[1:]:
            _, (seconds, memory), (large_seconds, large_memory) = (measure_run(builder, scale) for scale in (1, 1, 10))
            print(
                f"| {class_name.replace('_', ' ')} | {seconds:.1f} s | {large_seconds:.1f} s "
                f"| {large_seconds / seconds:.1f} | {large_memory / memory:.1f} |",
                flush=True,
            )
