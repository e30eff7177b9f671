"""Compare random programs with JAGS: `python -m benchmarks.against_jags [COUNT] [FIRST_SEED]`. Requires R with rjags.

JAGS runs each program for one iteration. Its values of the unobserved stochastic nodes are assigned to the graph, which
must then reproduce its value of every other node, and its deviance.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from random import Random

import numpy as np

from bugs2pymc import semantics
from bugs2pymc.analysis.evaluation_plan import compute_deviance, compute_variables
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.ir.interpreter import ValueStore
from tests.random_programs.generator import Program, generate_program

# The two implementations differ only by float64 rounding, which stays well below these tolerances.
RELATIVE_TOLERANCE = 1e-9
NODE_ABSOLUTE_TOLERANCE = 1e-12
DEVIANCE_ABSOLUTE_TOLERANCE = 1e-9
# Heuristic: far longer than one iteration of a small program takes.
JAGS_TIMEOUT_SECONDS = 60

RJAGS_SCRIPT = r"""
library(rjags); load.module("dic")
source("values.R")
tryCatch({
  model <- jags.model("model.bug", data, c(inits, .RNG.name = "base::Wichmann-Hill", .RNG.seed = 1), n.adapt = 0)
  draws <- jags.samples(model, c(variable.names(model), "deviance"), 1)
  writeLines(sapply(names(draws), function(x) paste(c(x, sprintf("%.17g", draws[[x]])), collapse = " ")), "draws.txt")
}, error = function(condition) writeLines(conditionMessage(condition), "error.txt"))
"""


def format_r_list(arrays: Mapping[str, np.ndarray]) -> str:
    def format_array(array: np.ndarray) -> str:
        numbers = ", ".join(map(repr, array.ravel("F").tolist())).replace("nan", "NA")
        return f"array(as.numeric(c({numbers})), c({', '.join(map(str, array.shape))}))"

    return f"list({', '.join(f'`{name}` = {format_array(array)}' for name, array in arrays.items())})"


def build_initial_values(program: Program, graph: Graph) -> dict[str, np.ndarray]:
    inits: dict[str, np.ndarray] = {}
    for name, *multi_index in set(program.interpreter.stochastic_nodes) - program.observed:
        if (
            program.interpreter.get_distribution((name, *multi_index))[0] != "dinterval"
        ):  #  # deterministic where unobserved
            array = inits.setdefault(name, np.full(graph.arrays[name].shape, np.nan))
            array[tuple(np.subtract(multi_index, 1))] = program.interpreter.state[name, *multi_index]
    return inits


def compare_with_jags(program: Program, directory: Path) -> str:
    graph = semantics.load_model(program.text, program.data, dialect="jags").graph
    (directory / "model.bug").write_text(program.text)
    (directory / "run.R").write_text(RJAGS_SCRIPT)
    inits = build_initial_values(program, graph)
    (directory / "values.R").write_text(f"data <- {format_r_list(program.data)}\ninits <- {format_r_list(inits)}\n")
    subprocess.run(["Rscript", "run.R"], cwd=directory, check=True, capture_output=True, timeout=JAGS_TIMEOUT_SECONDS)
    if (directory / "error.txt").exists():
        return "JAGS error: " + (directory / "error.txt").read_text().strip().splitlines()[-1]
    lines = map(str.split, (directory / "draws.txt").read_text().replace("NA", "nan").splitlines())
    jags_values = {name: np.array(numbers, float) for name, *numbers in lines}
    jags_deviance = jags_values.pop("deviance", 0)  # absent if nothing is observed
    jags_values = {
        name: flat_values.reshape(graph.arrays[name].shape, order="F").ravel()
        for name, flat_values in jags_values.items()
    }
    values = ValueStore(graph)
    for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED):
        values.store_value(statement.target, jags_values[statement.target.name][statement.target.flat_indices])
    compute_variables(graph, values)
    if not all(
        np.allclose(values[name], flat_values, RELATIVE_TOLERANCE, NODE_ABSOLUTE_TOLERANCE, equal_nan=True)
        for name, flat_values in jags_values.items()
    ):
        return "the nodes differ"
    is_equal = np.allclose(
        compute_deviance(graph, values), jags_deviance, RELATIVE_TOLERANCE, DEVIANCE_ABSOLUTE_TOLERANCE
    )
    return "equal" if is_equal else "the deviance differs"


def main(count: int = 300, first_seed: int = 0) -> None:
    outcomes: Counter[str] = Counter()
    for seed in range(first_seed, first_seed + count):
        with tempfile.TemporaryDirectory() as directory:
            outcome = compare_with_jags(generate_program(Random(seed)), Path(directory))
        outcomes[outcome.partition(":")[0]] += 1
        if outcome != "equal":
            print(f"seed {seed}: {outcome}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
