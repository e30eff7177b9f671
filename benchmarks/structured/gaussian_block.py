"""A BYM model of disease counts on a square lattice. `scale` multiplies the number of areas, from 1,024."""

import numpy as np

MODEL = """
model {
  for (i in 1:N) {
    count[i] ~ dpois(expected[i] * exp(alpha + beta * x[i] + spatial[i] + noise[i]))
    noise[i] ~ dnorm(0, pow(sigma.noise, -2))
  }
  spatial[1:N] ~ car.normal(adj[], weights[], num[], tau.spatial)
  tau.spatial <- pow(sigma.spatial, -2)
  alpha ~ dflat()
  beta ~ dnorm(0, 0.01)
  sigma.noise ~ dunif(0, 2)
  sigma.spatial ~ dunif(0, 2)
}
"""


def build_lattice(side: int) -> dict:
    """Return the GeoBUGS adjacency data of a square lattice."""
    rows, columns = np.divmod(np.arange(side**2), side)
    is_neighbour = np.column_stack([rows > 0, columns > 0, columns < side - 1, rows < side - 1])
    neighbours = (np.arange(side**2)[:, None] + [-side, -1, 1, side])[is_neighbour]
    return {"N": side**2, "adj": neighbours + 1, "weights": np.ones(len(neighbours)), "num": is_neighbour.sum(axis=1)}


def build_gaussian_block(scale: int) -> tuple[str, dict]:
    rng, side = np.random.default_rng(0), round(32 * scale**0.5)
    # The cosine basis diagonalizes the precision of an intrinsic CAR on a lattice.
    frequencies = np.pi * np.arange(side) / side
    basis = np.cos(np.outer(np.arange(side) + 0.5, frequencies))
    basis /= np.linalg.norm(basis, axis=0)
    eigenvalues = np.add.outer(*[2 - 2 * np.cos(frequencies)] * 2)
    eigenvalues[0, 0] = np.inf
    field = (basis @ (0.5 * rng.standard_normal((side, side)) / np.sqrt(eigenvalues)) @ basis.T).ravel()
    x, expected = rng.standard_normal(side**2), rng.lognormal(2, 0.7, side**2)
    count = rng.poisson(expected * np.exp(0.2 * x + field + rng.normal(0, 0.15, side**2)))
    return MODEL, {**build_lattice(side), "x": x, "expected": expected, "count": count}
