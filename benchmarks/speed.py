"""Seconds to an effective sample size of 4000, compared with JAGS: `python benchmarks/speed.py [CHART.png]`.

If rjags is installed, JAGS runs one chain on each of two cores, with and without its glm module, and the lower time is
reported. That time is start-up and 1000 adaptive iterations, plus sampling extrapolated from a run of ten seconds.
"""

import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from timing import CLI_COMMAND, measure_command, measure_import_baseline
from workloads import WORKLOADS, Workload

TARGET_ESS = 4000
JAGS_CHAIN_SCRIPT = """
arguments <- commandArgs(TRUE)
suppressMessages(library(rjags))
if (arguments[2] == "glm") load.module("glm", quiet = TRUE)
read <- function(path) { values <- new.env(); sys.source(path, values); as.list(values) }
clock <- function() proc.time()[["elapsed"]]
inits <- c(read("inits.R"), .RNG.name = "base::Mersenne-Twister", .RNG.seed = as.integer(arguments[1]))
model <- jags.model("model.bug", read("data.R"), inits, n.adapt = 0, quiet = TRUE)
compiled <- clock()
update(model, 1000, progress.bar = "none")
ready <- clock()
iterations <- min(100000, ceiling(10 * 1000 / max(ready - compiled, 0.001)))
draws <- coda.samples(model, strsplit(arguments[3], ",")[[1]], iterations, progress.bar = "none")
seconds <- clock() - ready
cat("\\n", ready, min(effectiveSize(draws)) / seconds)
"""


def measure_jags_seconds(workload: Workload, directory: Path) -> float:
    if not shutil.which("Rscript"):
        return math.nan
    (directory / "chain.R").write_text(JAGS_CHAIN_SCRIPT)
    durations = []
    for module in ("plain", "glm"):
        commands = (["Rscript", "chain.R", seed, module, workload.monitor] for seed in "12")
        chains = [subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) for command in commands]
        warmup_seconds, ess_rates = np.array([chain.communicate()[0].split()[-2:] for chain in chains], dtype=float).T
        durations.append(warmup_seconds.max() + TARGET_ESS / ess_rates.sum())
    return min(durations)


def save_chart(timings: dict[str, tuple[float, float, float]], path: str) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    jags_seconds, cold_seconds, cached_seconds = np.array(list(timings.values())).T
    axes.hlines(
        list(timings),
        np.fmin(jags_seconds, cached_seconds),
        np.fmax(jags_seconds, cold_seconds),
        color="0.85",
        zorder=0,
    )
    for seconds, label, marker in (
        (jags_seconds, "JAGS", "s"),
        (cold_seconds, "bugs2pymc", "o"),
        (cached_seconds, "bugs2pymc, cached", "|"),
    ):
        axes.plot(seconds, list(timings), marker, label=label, markersize=8)
    axes.set(xscale="log", xlabel=f"seconds to an effective sample size of {TARGET_ESS}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    print(f"floor (importing PyMC and ArviZ): {measure_import_baseline():.2f} s")
    print("| Model | Size | JAGS | First run | Again | Speed-up |\n| --- " + "| ---: " * 5 + "|")
    timings = {}
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            workload.write_files(directory)
            run_command = [
                *CLI_COMMAND,
                "run",
                "model.bug",
                "--data",
                "data.R",
                "--ess",
                str(TARGET_ESS),
                "--monitor",
                workload.monitor,
            ]
            cold_seconds, cached_seconds = (
                measure_command([*run_command, "--seed", seed], directory)[0] for seed in "12"
            )
            jags_seconds = measure_jags_seconds(workload, directory)
        timings[name] = (jags_seconds, cold_seconds, cached_seconds)
        print(
            f"| {name} | {workload.size:,} | {jags_seconds:.1f} s | {cold_seconds:.1f} "
            f"s | {cached_seconds:.1f} s | {jags_seconds / cold_seconds:.2g} |"
        )
    if sys.argv[1:]:
        save_chart(timings, sys.argv[1])


if __name__ == "__main__":
    main()
