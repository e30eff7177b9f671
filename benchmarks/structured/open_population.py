"""Repeated counts of open populations, with survivors and recruits. `scale` multiplies the 5 years of 100 sites."""

import numpy as np

MODEL = """model {
  for (i in 1:sites) {
    N[i, 1] ~ dpois(initial)
    for (t in 2:years) {
      survivors[i, t] ~ dbin(survival, N[i, t - 1])
      recruits[i, t] ~ dpois(recruitment)
      N[i, t] <- survivors[i, t] + recruits[i, t]
    }
    for (t in 1:years) { for (j in 1:3) { y[i, t, j] ~ dbin(detection, N[i, t]) } }
  }
  initial ~ dgamma(1, 0.1)
  recruitment ~ dgamma(1, 0.1)
  survival ~ dbeta(1, 1)
  detection ~ dbeta(1, 1)
}"""


def build_open_population(scale: int) -> tuple[str, dict]:
    rng = np.random.default_rng(0)
    sizes = [rng.poisson(5, 100)]
    for _ in range(5 * scale - 1):
        sizes.append(rng.binomial(sizes[-1], 0.7) + rng.poisson(1.5, 100))
    y = rng.binomial(np.transpose(sizes)[..., None], 0.5, (100, len(sizes), 3))
    return MODEL, {"sites": 100, "years": len(sizes), "y": y}
