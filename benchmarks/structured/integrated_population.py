"""An integrated population model with three stages and immigration. `scale` multiplies the number of years."""

import numpy as np

MODEL = """
model {
  juvenile.survival ~ dunif(0, 1)
  mean.survival ~ dunif(0, 1)
  fecundity ~ dunif(0, 5)
  immigration ~ dunif(0, 2000)
  sigma ~ dunif(0, 2)
  for (stage in 1:3) { N[stage, 1] ~ dcat(initial[]) }
  for (t in 1:(T - 1)) {
    eps[t] ~ dnorm(0, pow(sigma, -2))
    logit(survival[t]) <- logit(mean.survival) + eps[t]
    N[1, t + 1] ~ dpois(fecundity * juvenile.survival * total[t])
    N[2, t + 1] ~ dbin(survival[t], total[t])
    N[3, t + 1] ~ dpois(immigration)
    fledged[t] ~ dpois(fecundity * broods)
    juveniles.alive[t] ~ dbin(juvenile.survival, marked)
    adults.alive[t] ~ dbin(survival[t], marked)
  }
  for (t in 1:T) {
    total[t] <- sum(N[, t])
    count[t] ~ dpois(total[t])
  }
}
"""


def build_integrated_population(scale: int, population_size: int = 100, survival: float = 0.5) -> tuple[str, dict]:
    rng, year_count, marked_count, brood_count = np.random.default_rng(0), 25 * scale, 40, 20
    fecundity, juvenile_survival = 2.0, 0.3 * (1 - survival)  # recruits replace 60% of the deaths
    survivals = 1 / (1 + (1 / survival - 1) * np.exp(rng.normal(0, 0.3, year_count - 1)))
    totals = [population_size]
    for probability in survivals:
        arrivals = rng.poisson(fecundity * juvenile_survival * totals[-1] + 0.4 * (1 - survival) * population_size)
        totals.append(arrivals + rng.binomial(totals[-1], probability))
    return MODEL, {
        "T": year_count,
        "initial": np.ones(2 * population_size),
        "broods": brood_count,
        "marked": marked_count,
        "count": rng.poisson(totals),
        "fledged": rng.poisson(fecundity * brood_count, year_count - 1),
        "juveniles.alive": rng.binomial(marked_count, juvenile_survival, year_count - 1),
        "adults.alive": rng.binomial(marked_count, survivals),
    }
