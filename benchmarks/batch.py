"""Time a simulation study: many data sets of a small model, here and in a loop in rjags.

    python benchmarks/batch.py [--count 200] [--workers N] [--dask]

Each run starts in a new process with an empty cache, uses four chains per data set, and is timed in wall-clock seconds.
bugs2pymc stops at an ESS of 1000; JAGS draws 1000 + 2500 per chain. The minimum ESS is printed with each time.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import bugs2pymc

MODEL = """model {
  for (i in 1:N) { y[i] ~ dbern(ilogit(a + b * x[i] + u[group[i]])) }
  for (j in 1:J) { u[j] ~ dnorm(0, pow(sigma, -2)) }
  a ~ dnorm(0, 0.25)
  b ~ dnorm(0, 0.25)
  sigma ~ dunif(0, 3)
}"""
DESIGN = {"N": 100, "J": 10, "x": np.tile(np.linspace(-2, 2, 10), 10), "group": np.repeat(np.arange(1, 11), 10)}
TRUE_PARAMETERS = {"a": -0.5, "b": 1, "sigma": 0.8}

RJAGS_LOOP = """
suppressMessages(library(rjags)); load.module("glm", quiet = TRUE)
rows <- lapply(list.files("sets", full.names = TRUE), function(file) {
  sys.source(file, data <- new.env())
  model <- jags.model("model.bug", as.list(data), n.chains = 4, quiet = TRUE)
  draws <- coda.samples(model, c("a", "b", "sigma"), 2500, progress.bar = "none")
  data.frame(dataset = file, node = varnames(draws), mean = colMeans(as.matrix(draws)), ess = effectiveSize(draws))
})
write.csv(do.call(rbind, rows), "rjags.csv")
"""


def write_study(directory: Path, dataset_count: int) -> None:
    (directory / "model.bug").write_text(MODEL)
    (directory / "loop.R").write_text(RJAGS_LOOP)
    (directory / "sets").mkdir()
    for dataset_index, data in enumerate(
        bugs2pymc.simulate(MODEL, DESIGN, dataset_count, truth=TRUE_PARAMETERS, seed=1)
    ):
        lines = (f"{name} <- c({', '.join(map(str, np.ravel(value)))})\n" for name, value in data.items())
        (directory / "sets" / f"{dataset_index:04}.R").write_text("".join(lines))


def measure_run(label: str, command: list[str], directory: Path) -> dict[str, object]:
    start_time = time.perf_counter()
    environment = os.environ | {"BUGS2PYMC_CACHE": str(directory / f"{label}-cache")}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode not in (0, 3):
        sys.exit(f"{label} failed:\n{process.stderr}")
    table = pd.read_csv(directory / f"{label}.csv")
    min_ess = table.groupby("dataset")["ess"].min()
    return {
        "run": label,
        "seconds": round(seconds, 1),
        "median minimum ESS": round(min_ess.median()),
        "worst ESS": round(min_ess.min()),
        "untrustworthy": table.loc[table["status"] != "ok", "dataset"].nunique() if "status" in table else "-",
        "mean b": round(table.loc[table["node"] == "b", "mean"].mean(), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--dask", action="store_true", help="also time a local Dask cluster, without its start-up")
    options = parser.parse_args()
    batch_command = [
        sys.executable,
        "-m",
        "bugs2pymc",
        "batch",
        "model.bug",
        "sets",
        "--monitor",
        "a,b,sigma",
        "--seed",
        "1",
    ]
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_study(directory, options.count)
        rows = [
            measure_run(
                "processes", [*batch_command, "--workers", str(options.workers), "--out", "processes.csv"], directory
            )
        ]
        if options.dask:
            from distributed import LocalCluster

            cold_cache_environment = {"BUGS2PYMC_CACHE": str(directory / "dask-cache")}
            with LocalCluster(
                n_workers=options.workers, threads_per_worker=1, host="127.0.0.1", env=cold_cache_environment
            ) as cluster:
                rows.append(
                    measure_run(
                        "dask",
                        [*batch_command, "--scheduler", cluster.scheduler_address, "--out", "dask.csv"],
                        directory,
                    )
                )
        if shutil.which("Rscript"):
            rows.append(measure_run("rjags", ["Rscript", "loop.R"], directory))
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
