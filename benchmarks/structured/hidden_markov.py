"""A hidden Markov model with 10 normal states and a free transition matrix. `scale` multiplies its 1,000 steps."""

import numpy as np

MODEL = """model {
  state[1] ~ dcat(initial[])
  for (t in 2:T) { state[t] ~ dcat(transition[state[t - 1], ]) }
  for (t in 1:T) { y[t] ~ dnorm(mean[state[t]], precision) }
  for (k in 1:K) {
    transition[k, 1:K] ~ ddirch(alpha[k, ])
    mean[k] ~ dnorm(2 * k, 4)
  }
  precision ~ dgamma(1, 1)
}"""


def build_hidden_markov(scale: int, state_count: int = 10) -> tuple[str, dict]:
    rng = np.random.default_rng(0)
    alpha = 1 + state_count * np.eye(state_count)
    transition, states = np.array([rng.dirichlet(row) for row in alpha]), [0]
    for _ in range(1000 * scale - 1):
        states.append(rng.choice(state_count, p=transition[states[-1]]))
    y = rng.normal(2 * (np.array(states) + 1), 0.6)
    return MODEL, {"T": len(y), "K": state_count, "y": y, "alpha": alpha, "initial": np.ones(state_count)}
