"""Kuo-Mallick selection among correlated predictors. `scale` multiplies the numbers of predictors and of rows."""

import numpy as np

MODEL = """
model {
  for (i in 1:n) { y[i] ~ dnorm(intercept + inprod(X[i, ], effect[]), precision) }
  for (j in 1:p) {
    included[j] ~ dbern(share)
    slope[j] ~ dnorm(0, 0.5)
    effect[j] <- included[j] * slope[j]
  }
  intercept ~ dnorm(0, 0.001)
  precision ~ dgamma(0.1, 0.1)
  share ~ dbeta(1, 1)
}
"""


def build_variable_selection(scale: int) -> tuple[str, dict]:
    rng, row_count, predictor_count = np.random.default_rng(1), 200 * scale, 40 * scale
    design = rng.normal(size=(row_count, predictor_count)) + 0.7 * rng.normal(size=(row_count, 1))
    effects = np.zeros(predictor_count)
    effects[::8] = rng.normal(0, 0.7, predictor_count // 8)
    y = 1 + design @ effects + rng.normal(size=row_count)
    return MODEL, {"n": row_count, "p": predictor_count, "X": design, "y": y}
