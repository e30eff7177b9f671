"""A Dirichlet process mixture of normals, truncated at 20 components. `scale` multiplies the number of rows."""

import numpy as np

MODEL = """
model {
  for (i in 1:n) {
    label[i] ~ dcat(weight[])
    y[i] ~ dnorm(center[label[i]], precision[label[i]])
  }
  for (k in 1:K) {
    center[k] ~ dnorm(0, 0.05)
    precision[k] ~ dgamma(2, 2)
  }
  for (k in 1:(K - 1)) { stick[k] ~ dbeta(1, concentration) }
  stick[K] <- 1
  weight[1] <- stick[1]
  for (k in 2:K) { weight[k] <- stick[k] * prod(1 - stick[1:(k - 1)]) }
  concentration ~ dunif(0.3, 5)
}
"""


def build_stick_breaking(scale: int) -> tuple[str, dict]:
    rng, row_count = np.random.default_rng(1), 400 * scale
    y = rng.choice([-4, 0, 5], row_count, p=[0.3, 0.5, 0.2]) + rng.normal(size=row_count)
    return MODEL, {"n": row_count, "K": 20, "y": y}
