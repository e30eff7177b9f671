"""Fits built from exact posterior draws, to test posterior analysis independently of the sampler."""

import numpy as np

from bugs2pymc import Fit, semantics
from bugs2pymc.analysis.evaluation_plan import compute_deviance, compute_variables
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.graph import Role
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.sampling.run import ElementDraws, Run, Settings
from bugs2pymc.semantics.monitors import select_monitors

CHAIN_COUNT, DRAWS_PER_CHAIN = 4, 2500
TOTAL_DRAWS = CHAIN_COUNT * DRAWS_PER_CHAIN

NORMAL_MEAN_MODEL = "model { m ~ dnorm(0, 1)\n for (i in 1:4) { y[i] ~ dnorm(m, 1) } }"
Y = np.array([0.3, -0.4, 1.9, 1.2])
HOSPITALS_MODEL = "model { theta ~ dunif(0, 1)\n for (h in 1:12) { y[h] ~ dbin(theta, n[h]) } }"
OPERATIONS = np.array([47, 148, 119, 810, 211, 196, 148, 215, 207, 97, 256, 360])
DEATHS = np.array([0, 18, 8, 46, 8, 13, 9, 31, 14, 8, 29, 24])


def create_rng():
    return np.random.default_rng(20)


def build_exact_fit(text, data=None, monitor=(), problems=(), dialect="jags", total=TOTAL_DRAWS, **latent_draws):
    """Build a fit with `total` draws. `latent_draws` has an array (total, unknown elements) per latent array."""
    model = semantics.load_model(text, data, dialect=dialect)
    graph = model.graph
    targets = collect_accessed_indices(statement.target for statement in graph.get_stochastic(Role.LATENT))
    latent_indices = {name: np.sort(flat_indices) for name, flat_indices in targets.items()}
    values = ValueStore(graph, total)
    for name in latent_indices:
        values[name][:, latent_indices[name]] = np.reshape(latent_draws[name], (total, -1))
    monitored_indices = select_monitors(graph, monitor)
    compute_variables(graph, values, list(monitored_indices), np.random.default_rng(21))

    def select_draws(name, flat_indices):
        pooled_draws = compute_deviance(graph, values) if name not in graph.arrays else values[name][:, flat_indices]
        return ElementDraws(flat_indices, pooled_draws.reshape(CHAIN_COUNT, total // CHAIN_COUNT, -1))

    monitored, latent = (
        {name: select_draws(name, flat_indices) for name, flat_indices in indices_by_name.items()}
        for indices_by_name in (monitored_indices, latent_indices)
    )
    stats = {"diverging": np.zeros((CHAIN_COUNT, total // CHAIN_COUNT), bool)}
    return Fit(model, Settings(seed=1, monitor=tuple(monitor)), Run(monitored, latent, stats, ("exact",), problems))


def build_normal_mean_fit(y=Y, **options):
    draws = create_rng().normal(y.sum() / 5, 5**-0.5, options.get("total", TOTAL_DRAWS))
    return build_exact_fit(options.pop("text", NORMAL_MEAN_MODEL), {"y": y}, m=draws, **options)


def build_hospitals_fit():
    return build_exact_fit(
        HOSPITALS_MODEL, {"y": DEATHS, "n": OPERATIONS}, theta=create_rng().beta(209, 2607, TOTAL_DRAWS)
    )
