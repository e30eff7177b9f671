"""Simulation-based calibration of the whole sampler: `python benchmarks/calibration.py [REPEATS]`.

Parameters are drawn from the prior and data from the likelihood, in NumPy. If the sampler is correct, the rank of each
true value among the posterior draws is uniform.
"""

import sys
import warnings

import numpy as np
from scipy import stats

import bugs2pymc

type Simulation = tuple[dict[str, np.ndarray], dict[str, float]]  # data, and the true values


def simulate_funnel(rng: np.random.Generator) -> Simulation:
    log_sd, level = rng.normal(-1, 1.5), rng.normal(0, 3)
    effects = rng.normal(level, np.exp(log_sd), 6)
    return {"y": rng.normal(effects[:, None], 1, (6, 3))}, {"log.sd": log_sd, "level": level, "m[1]": effects[0]}


def simulate_occupancy(rng: np.random.Generator) -> Simulation:
    psi, p = rng.beta(2, 2, 2)
    z = rng.random(20) < psi
    return {"y": rng.binomial(3, p * z)}, {"psi": psi, "p": p, "total": z.sum()}


def simulate_censored(rng: np.random.Generator) -> Simulation:
    shape, rate = rng.gamma(6, 1 / 4), rng.gamma(3, 1 / 3)
    event_times = (rng.exponential(size=12) / rate) ** (1 / shape)
    data = {"t": np.where(event_times > 1, np.nan, event_times), "late": event_times > 1}
    return data, {"shape": shape, "rate": rate, "longest": event_times.max()}


def simulate_hidden_markov(rng: np.random.Generator) -> Simulation:
    stay, gap = rng.beta(6, 2), rng.gamma(8, 1 / 4)
    z = (rng.integers(2) + np.cumsum(np.r_[0, rng.random(24) > stay])) % 2
    return {"y": rng.normal(gap * z, 1)}, {"stay": stay, "gap": gap, "total": z.sum()}


# For each family name, its simulator and the body of its model.
MODELS = {
    "funnel": (
        simulate_funnel,
        """for (g in 1:6) { m[g] ~ dnorm(level, exp(-2 * log.sd)); for (k in 1:3) { y[g, k] ~ dnorm(m[g], 1) } }
        log.sd ~ dnorm(-1, 1 / 1.5^2); level ~ dnorm(0, 1 / 9)""",
    ),
    "occupancy": (
        simulate_occupancy,
        """for (i in 1:20) { z[i] ~ dbern(psi); y[i] ~ dbin(p * z[i], 3) }
        psi ~ dbeta(2, 2); p ~ dbeta(2, 2); total <- sum(z)""",
    ),
    "censored": (
        simulate_censored,
        """for (i in 1:12) { late[i] ~ dinterval(t[i], 1); t[i] ~ dweib(shape, rate) }
        shape ~ dgamma(6, 4); rate ~ dgamma(3, 3); longest <- max(t)""",
    ),
    "hidden_markov": (
        simulate_hidden_markov,
        """z[1] ~ dbern(0.5); for (t in 2:25) { z[t] ~ dbern(ifelse(z[t - 1], stay, 1 - stay)) }
        for (t in 1:25) { y[t] ~ dnorm(gap * z[t], 1) }
        stay ~ dbeta(6, 2); gap ~ dgamma(8, 4); total <- sum(z)""",
    ),
}


def main(replicate_count: int) -> None:
    warnings.simplefilter("ignore")
    print("| Family | Node | Uniformity p-value | Fits not trusted |\n| --- | --- | ---: | ---: |")
    for family, (simulate, body) in MODELS.items():
        rng = np.random.default_rng(1)
        ranks: dict[str, list[float]] = {}
        untrusted_count = 0
        for seed in range(replicate_count):
            data, true_values = simulate(rng)
            fit = bugs2pymc.sample(f"model {{ {body} }}", data, monitor=list(true_values), seed=seed, ess=400)
            untrusted_count += not fit.trustworthy
            for name, value in true_values.items():
                draws = fit.draws(name)
                ranks.setdefault(name, []).append(np.mean(draws < value) + rng.random() * np.mean(draws == value))
        for name, node_ranks in ranks.items():
            print(f"| {family} | `{name}` | {stats.kstest(node_ranks, 'uniform').pvalue:.2f} | {untrusted_count} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
