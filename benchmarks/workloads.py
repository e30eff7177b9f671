"""Benchmark models, written for this project, with simulated data."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

type Data = dict[str, np.ndarray | float]


@dataclass(frozen=True)
class Workload:
    model: str
    monitor: str
    simulate: Callable[[np.random.Generator, int], tuple[Data, Data]]  # data, and initial values that JAGS needs
    size: int

    def write_files(self, directory: Path, size: int | None = None) -> None:
        """Write model.bug, data.R and inits.R to `directory`."""
        data, inits = self.simulate(np.random.default_rng(1), size or self.size)
        (directory / "model.bug").write_text(self.model)
        (directory / "data.R").write_text(format_r_dump(data))
        (directory / "inits.R").write_text(format_r_dump(inits))


def format_r_dump(data: Data) -> str:
    lines = []
    for name, value in data.items():
        array = np.asarray(value, dtype=float)
        vector_text = f"c({', '.join(f'{x:.6g}' if x % 1 else f'{x:.0f}' for x in array.ravel(order='F').tolist())})"
        array_text = (
            f"structure({vector_text}, dim = c({', '.join(map(str, array.shape))}))" if array.ndim > 1 else vector_text
        )
        lines.append(f"{name} <- {array_text.replace('nan', 'NA')}\n")
    return "".join(lines)


def _simulate_linear_regression(rng: np.random.Generator, n: int) -> tuple[Data, Data]:
    x = rng.normal(size=n)
    return {"n": n, "x": x, "y": 1 + 2 * x + rng.normal(size=n)}, {}


def _simulate_mixed_model(rng: np.random.Generator, n: int, binary: bool) -> tuple[Data, Data]:
    group_count = 100
    group, x = rng.integers(group_count, size=n), rng.normal(1, 1, size=n)
    mean = -0.5 + 0.8 * x + rng.normal(0, 0.7, group_count)[group]
    y = rng.random(n) < expit(mean) if binary else rng.normal(mean, 1.5)
    return {"n": n, "G": group_count, "group": group + 1, "x": x, "y": y}, {}


def _simulate_occupancy(rng: np.random.Generator, n: int) -> tuple[Data, Data]:
    cover, effort = rng.normal(size=n), rng.normal(size=(n, 4))
    present = rng.random(n) < expit(0.3 + cover)
    y = present[:, None] & (rng.random((n, 4)) < expit(-1 + 0.6 * effort))
    return {"n": n, "cover": cover, "effort": effort, "y": y}, {"z": np.ones(n)}


def _simulate_capture_recapture(rng: np.random.Generator, n: int) -> tuple[Data, Data]:
    year_count = 10
    alive = np.cumprod(np.c_[np.ones(n), rng.random((n, year_count - 1)) < 0.75], axis=1)
    y = alive * (rng.random((n, year_count)) < 0.35)
    return {"n": n, "T": year_count, "y": y}, {"z": np.c_[np.full(n, np.nan), np.ones((n, year_count - 1))]}


def _simulate_survival(rng: np.random.Generator, n: int) -> tuple[Data, Data]:
    arm, censoring_times = rng.integers(2, size=n), rng.uniform(0.5, 3, n)
    event_times = (rng.exponential(size=n) / np.exp(-1 - 0.5 * arm)) ** (1 / 1.4)
    is_censored = event_times > censoring_times
    data: Data = {
        "n": n,
        "arm": arm,
        "limit": censoring_times,
        "late": is_censored,
        "t": np.where(is_censored, np.nan, event_times),
    }
    return data, {"t": np.where(is_censored, censoring_times + 0.5, np.nan)}


MIXED_MODEL_TEMPLATE = """model {
  for (i in 1:n) { LIKELIHOOD }
  for (g in 1:G) { u[g] ~ dnorm(0, pow(sd.u, -2)) }
  a ~ dnorm(0, 0.001)
  b ~ dnorm(0, 0.001)
  sd.u ~ dunif(0, 10)
}"""

WORKLOADS = {
    "straight line": Workload(
        """model {
  for (i in 1:n) { y[i] ~ dnorm(a + b * x[i], tau) }
  a ~ dnorm(0, 0.001)
  b ~ dnorm(0, 0.001)
  tau ~ dgamma(0.01, 0.01)
}""",
        "a,b,tau",
        _simulate_linear_regression,
        30,
    ),
    "linear mixed": Workload(
        MIXED_MODEL_TEMPLATE.replace(
            "LIKELIHOOD }", "y[i] ~ dnorm(a + b * x[i] + u[group[i]], tau) }\n  tau ~ dgamma(0.01, 0.01)"
        ),
        "a,b,sd.u,tau",
        lambda rng, n: _simulate_mixed_model(rng, n, binary=False),
        5000,
    ),
    "logistic mixed": Workload(
        MIXED_MODEL_TEMPLATE.replace("LIKELIHOOD", "logit(p[i]) <- a + b * x[i] + u[group[i]]; y[i] ~ dbern(p[i])"),
        "a,b,sd.u",
        lambda rng, n: _simulate_mixed_model(rng, n, binary=True),
        10_000,
    ),
    "occupancy": Workload(
        """model {
  for (i in 1:n) {
    z[i] ~ dbern(ilogit(b[1] + b[2] * cover[i]))
    for (j in 1:4) { y[i, j] ~ dbern(z[i] * ilogit(b[3] + b[4] * effort[i, j])) }
  }
  for (k in 1:4) { b[k] ~ dnorm(0, 0.1) }
  occupied <- sum(z)
}""",
        "b,occupied",
        _simulate_occupancy,
        500,
    ),
    "capture-recapture": Workload(
        """model {
  for (i in 1:n) {
    z[i, 1] <- 1
    for (t in 2:T) {
      z[i, t] ~ dbern(phi[t - 1] * z[i, t - 1])
      y[i, t] ~ dbern(p * z[i, t])
    }
  }
  for (t in 1:(T - 1)) { phi[t] ~ dbeta(1, 1) }
  p ~ dbeta(1, 1)
}""",
        "phi,p",
        _simulate_capture_recapture,
        500,
    ),
    "censored Weibull": Workload(
        """model {
  for (i in 1:n) {
    late[i] ~ dinterval(t[i], limit[i])
    t[i] ~ dweib(shape, exp(a + b * arm[i]))
  }
  a ~ dnorm(0, 0.001)
  b ~ dnorm(0, 0.001)
  shape ~ dexp(0.1)
}""",
        "a,b,shape",
        _simulate_survival,
        1000,
    ),
}
