"""Scaling of time and memory with data size, and the overhead for a small model: `python benchmarks/scale.py`."""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from timing import CLI_COMMAND, measure_command, measure_import_baseline
from workloads import WORKLOADS

import bugs2pymc
from bugs2pymc import semantics
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.plan import build_plan

INPUT_ARGUMENTS = ["model.bug", "--data", "data.R"]


def measure_gradient_seconds(directory: Path) -> float:
    density = CompiledModel.from_plan(
        build_plan(semantics.load_model(directory / "model.bug", directory / "data.R").graph)
    ).density
    points = np.random.default_rng(0).normal(0, 0.1, (100, density.size))
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        density.logp_grad(points)
        durations.append((time.perf_counter() - start_time) / len(points))
    return min(durations)


def benchmark_large_data() -> None:
    print("| Rows | `check` | Its memory | Source | Gradient | `run` | Its memory |\n" + "| ---: " * 7 + "|")
    workload = WORKLOADS["logistic mixed"]
    directories = {row_count: tempfile.TemporaryDirectory() for row_count in (10_000, 100_000, 1_000_000)}
    measurements = {}
    for row_count, temporary_directory in directories.items():
        directory = Path(temporary_directory.name)
        workload.write_files(directory, row_count)
        measure_command([*CLI_COMMAND, "translate", *INPUT_ARGUMENTS, "--out", "model.py"], directory)
        run_command = [
            *CLI_COMMAND,
            "run",
            *INPUT_ARGUMENTS,
            "--seed",
            "1",
            "--monitor",
            workload.monitor,
            "--out",
            "fit.nc",
        ]
        measurements[row_count] = (
            *measure_command([*CLI_COMMAND, "check", *INPUT_ARGUMENTS], directory),
            *measure_command(run_command, directory),
        )
    for row_count, (check_seconds, check_memory, run_seconds, run_memory) in measurements.items():
        directory = Path(directories[row_count].name)
        print(
            f"| {row_count:,} | {check_seconds:.1f} s | {check_memory:.2f} "
            f"GB | {len((directory / 'model.py').read_text()):,} bytes "
            f"| {1e6 * measure_gradient_seconds(directory):,.0f} µs | {run_seconds:.1f} s | {run_memory:.2f} GB |"
        )


def benchmark_small_model(baseline_seconds: float) -> None:
    workload = WORKLOADS["straight line"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload.write_files(Path(temporary_directory))
        commands = {
            "--help": ["--help"],
            "check": ["check", *INPUT_ARGUMENTS],
            "translate": ["translate", *INPUT_ARGUMENTS],
        }
        commands |= {"run, first": ["run", *INPUT_ARGUMENTS], "run, again": ["run", *INPUT_ARGUMENTS]}
        for name, arguments in commands.items():
            seconds = measure_command([*CLI_COMMAND, *arguments], Path(temporary_directory))[0]
            print(f"{name}: {seconds:.2f} s, {seconds / baseline_seconds:.2f} of the floor")
    durations = []
    for seed in range(8):
        data, _ = workload.simulate(np.random.default_rng(seed), workload.size)
        start_time = time.perf_counter()
        bugs2pymc.sample(workload.model, data, seed=seed)
        durations.append(time.perf_counter() - start_time)
    print(
        f"refit to new data in one process: {median(durations[1:]):.3f} s, "
        f"{median(durations[1:]) / baseline_seconds:.3f} of the floor"
    )


def benchmark_many_nodes() -> None:
    model = "model { for (i in 1:10000) { theta[i] ~ dnorm(mu, 1) }\n mu ~ dnorm(0, 1)\n y ~ dnorm(mu, 1) }"
    start_time = time.perf_counter()
    fit = bugs2pymc.sample(model, {"y": 1}, monitor="theta", draws=1000, seed=1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "fit.nc")
        steps = {
            "sample": int,
            "summary": fit.summary,
            "save": lambda: fit.save(path),
            "load": lambda: bugs2pymc.load(path),
        }
        for name, step in steps.items():
            step()
            print(f"10,000 nodes of 4,000 draws, {name}: {time.perf_counter() - start_time:.1f} s")
            start_time = time.perf_counter()


if __name__ == "__main__":
    import_seconds = measure_import_baseline()
    print(f"floor (importing PyMC and ArviZ): {import_seconds:.2f} s")
    benchmark_large_data()
    benchmark_small_model(import_seconds)
    benchmark_many_nodes()
