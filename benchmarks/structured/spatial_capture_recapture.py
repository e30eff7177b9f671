"""Spatial capture-recapture with Poisson encounters and sex-specific scales. `scale` multiplies the population."""

import numpy as np

MODEL = """
model {
  psi ~ dunif(0, 1)
  male.share ~ dunif(0, 1)
  rate ~ dunif(0, 5)
  for (k in 1:2) { sigma[k] ~ dunif(0, 3) }
  for (i in 1:M) {
    z[i] ~ dbern(psi)
    male[i] ~ dbern(male.share)
    for (axis in 1:2) { s[i, axis] ~ dunif(0, side) }
    for (j in 1:J) {
      d[i, j] <- sqrt(pow(s[i, 1] - X[j, 1], 2) + pow(s[i, 2] - X[j, 2], 2))
      y[i, j] ~ dpois(z[i] * rate * exp(-d[i, j] * d[i, j] / (2 * pow(sigma[male[i] + 1], 2))))
    }
  }
  N <- sum(z[])
}
"""


def build_spatial_capture_recapture(scale: int) -> tuple[str, dict]:
    rng, side, population_size, row_count = np.random.default_rng(0), 12.0, 80 * scale, 200 * scale
    traps = 2.5 + np.indices((8, 8)).reshape(2, -1).T + rng.uniform(-0.3, 0.3, (64, 2))
    centres, is_male = rng.uniform(0, side, (population_size, 2)), rng.random(population_size) < 0.4
    squared_distances = ((centres[:, None] - traps) ** 2).sum(axis=2)
    encounters = rng.poisson(1.2 * np.exp(-squared_distances / (2 * np.where(is_male, 0.8, 0.55)[:, None] ** 2)))
    is_detected = encounters.any(axis=1)
    y, male = np.zeros((row_count, len(traps))), np.full(row_count, np.nan)
    y[: is_detected.sum()], male[: is_detected.sum()] = encounters[is_detected], is_male[is_detected]
    return MODEL, {"M": row_count, "J": len(traps), "side": side, "X": traps, "y": y, "male": male}
