"""The form that `main` samples, compared with enumeration and with the model as written."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from bugs2pymc import semantics
from bugs2pymc.patterns.latent_states import find_latent_states
from bugs2pymc.runtime.markov import sample_backward
from bugs2pymc.translation import translate_model
from tests.codegen.densities import PYTHON_MODE, build_pymc_model, evaluate_outputs
from tests.transforms.marginalization.test_discrete_marginalization import (
    build_graph,
    build_values,
    compute_log_density,
    list_latent_elements,
)

NA = np.nan
DRAW_COUNT = 20
# Each model has the states z, and one other unknown, a ~ dnorm(0, 1). The values are the text, the data and the states.
MODELS = {
    "occupancy": (
        "for (i in 1:3) { z[i] ~ dbern(ilogit(a)); for (j in 1:2) { y[i, j] ~ dbern(z[i] * phi(a + j - 2)) } }",
        {"y": [[0, 1], [0, NA], [0, 0]]},
        (0, 1),
    ),
    "long format": (
        """for (i in 1:2) { z[i] ~ dcat(w) }
        for (k in 1:4) { m[k] <- a * level[z[site[k]]]; y[k] ~ dpois(exp(m[k])); v[k] ~ dnorm(m[k], 1) }""",
        {"w": [1, 2, 3], "level": [0, 1, 3], "site": [2, 1, 2, 2], "y": [1, 0, 3, 2], "v": [0.1, 2, 1, 0.5]},
        (1, 2, 3),
    ),
    "change point": (
        "z ~ dcat(w); for (i in 1:4) { y[i] ~ dnorm(a * step(i - z), 1) }",
        {"w": [1, 1, 2, 1], "y": [0.1, -0.3, 1.2, 0.8]},
        (1, 2, 3, 4),
    ),
    "capture histories with known states": (
        """for (i in 1:3) { z[i, first[i]] <- 1; for (t in (first[i] + 1):4) {
        alive[i, t] <- ilogit(a) * z[i, t - 1]; z[i, t] ~ dbern(alive[i, t]); y[i, t] ~ dbern(0.4 * z[i, t]) } }""",
        {
            "first": [1, 2, 1],
            "y": [[NA, 0, 1, 0], [NA, NA, 0, 0], [NA, 1, 0, 0]],
            "z": [[NA, 1, 1, NA], [NA, NA, NA, NA], [NA, 1, NA, NA]],
        },
        (0, 1),
    ),
    "multistate histories": (
        """P[1, 1:2] <- c(1, exp(a))  P[2, 1:2] <- c(0, 1)  for (i in 1:2) { z[i, first[i]] <- 1
        for (t in (first[i] + 1):4) { z[i, t] ~ dcat(P[z[i, t - 1], ]); y[i, t] ~ dcat(E[z[i, t], ]) } }""",
        {
            "first": [1, 2],
            "E": [[0.6, 0.4], [0, 1]],
            "y": [[NA, 2, 2, 2], [NA, NA, 1, 2]],
            "z": [[NA, NA, NA, NA], [NA, NA, 1, NA]],
        },
        (1, 2),
    ),
    "one unit": (
        """for (i in 1:1) { z[i, 1] ~ dbern(0.5); for (t in 2:3) { z[i, t] ~ dbern(0.2 + 0.5 * z[i, t - 1])
        y[t] ~ dnorm(a * z[i, t], 1) } }""",
        {"y": [NA, 1, 3]},
        (0, 1),
    ),
    "partly observed chain": (
        "for (t in 2:5) { z[t] ~ dbern(ilogit(a * z[t - 1] - 2)) }",
        {"z": [1, NA, NA, 0, 1]},
        (0, 1),
    ),
    "shared rate": (
        """for (i in 1:2) { z[i] ~ dbern(0.4); m[i] <- exp(a * z[i]) }
        for (k in 1:3) { y[k] ~ dpois(m[site[k]]) }""",
        {"site": [2, 1, 2], "y": [1, 30, 3]},
        (0, 1),
    ),
    "time on the first axis": (
        """for (i in 1:2) { z[1, i] ~ dcat(P[1, ]); for (t in 2:3) { z[t, i] ~ dcat(P[z[t - 1, i], ])
        y[t, i] ~ dnorm(a * z[t, i] - z[t - 1, i], 1) } }""",
        {"P": [[0.7, 0.3], [0, 1]], "y": [[NA, NA], [0.3, -1], [-0.2, 0.4]]},
        (1, 2),
    ),
}

# These have a class in PyMC, which the key names.
MIXTURES = {
    "pm.NormalMixture": (
        "m <- c(-1, a, 2); for (i in 1:3) { z[i] ~ dcat(w); y[i] ~ dnorm(m[z[i]] + i / 4, w[z[i]]) }",
        {"w": [1, 2, 3], "y": [0.1, 2, 3.5]},
        (1, 2, 3),
    ),
    "pm.Mixture": (
        """for (j in 1:2) { for (i in 1:2) {
        z[i, j] ~ dbern(ilogit(a - 2 * i)); m[i, j] <- j + a * z[i, j]; y[i, j] ~ dpois(m[i, j]) } }""",
        {"y": [[0, 6], [3, 1]]},
        (0, 1),
    ),
    "pm.ZeroInflatedPoisson": (
        "for (i in 1:3) { z[i] ~ dbern(0.2); m[i] <- i * (1 - z[i]) * exp(a / 8); y[i] ~ dpois(m[i]) }",
        {"y": [0, 4, 0]},
        (0, 1),
    ),
    "pm.ZeroInflatedBinomial": (
        "for (i in 1:3) { z[i] ~ dbern(ilogit(a - i)); y[i] ~ dbin(z[i] * ilogit(-a), n[i]) }",
        {"y": [0, 2, 0], "n": [1, 4, 50]},
        (0, 1),
    ),
}
MODELS |= MIXTURES


def load_model_function(text, data, tuned):
    translation = translate_model(semantics.load_model(f"model {{ {text} }}", data, dialect="jags"), tuned=tuned)
    namespace = {"__name__": "translation"}
    exec(translation.source, namespace)
    assert "main" in namespace
    return lambda **keywords: namespace["build_model"](translation.data, **keywords)


@pytest.mark.parametrize(("text", "data", "states"), MODELS.values(), ids=MODELS)
def test_marginal_likelihood_and_recovery_match_enumeration(text, data, states):
    text, a = f"a ~ dnorm(0, 1); {text}", 0.6
    graph = build_graph(text, **data)
    flat_indices = [flat_index for _, flat_index in list_latent_elements(graph, ["z"])]
    paths = np.array(list(product(states, repeat=len(flat_indices))))

    def enumerate_paths(a):
        values = build_values(graph, {"a": a}, len(paths))
        values["z"][:, flat_indices] = paths
        return compute_log_density(graph, values)

    build_model = load_model_function(text, data, tuned=True)
    model = build_model(predict=False)
    assert not model.potentials
    assert len(model.observed_RVs) == 1
    density, gradient = evaluate_outputs(model, lambda model: [model.logp(), model.dlogp()], {"a": a})
    below, expected, above = (special.logsumexp(enumerate_paths(a + step)) for step in (-1e-5, 0, 1e-5))
    assert density == pytest.approx(expected)
    assert gradient == pytest.approx((above - below) / 2e-5, rel=1e-5)

    # With a large `a`, the conditional is far from the prior, so a few draws expose a wrong axis or offset.
    z = pm.draw(pm.do(build_model(), {"a": 4.0})["z"], DRAW_COUNT, random_seed=1, mode=PYTHON_MODE)
    counts = (z.reshape(DRAW_COUNT, 1, -1)[..., flat_indices] == paths).all(axis=2).sum(axis=0)
    assert counts.sum() == DRAW_COUNT
    assert stats.binom.sf(counts - 1, DRAW_COUNT, special.softmax(enumerate_paths(4.0))).min() > 1e-4


@pytest.mark.parametrize("pymc_class", MIXTURES)
def test_mixture_is_a_pymc_class_that_can_be_simulated(pymc_class):
    text, data, _ = MIXTURES[pymc_class]
    translation = translate_model(semantics.load_model(f"model {{ a ~ dunif(0, 1); {text} }}", data, dialect="jags"))
    assert f"{pymc_class}(" in translation.source
    model = load_model_function(f"a ~ dunif(0, 1); {text}", data, tuned=False)(reparameterize=True)
    assert pm.draw(model["y"], mode=PYTHON_MODE).shape == np.shape(data["y"])


def test_short_ragged_recurrence_is_noncentered_for_other_data():
    text = """s ~ dunif(0, 5); for (i in 1:N) { d[i, 1] <- 0; for (k in 2:n[i]) {
    d[i, k] ~ dnorm(1 + sum(d[i, 1:(k - 1)]) / (k - 1), pow(s, -2)); y[i, k] ~ dnorm(d[i, k], 1) } }"""
    model = semantics.load_model(f"model {{ {text} }}", {"N": 3, "n": [2, 3, 2], "y": np.ones((3, 3))})
    pymc_model = build_pymc_model(translate_model(model).source, {"N": 2, "n": [4, 2], "y": np.ones((2, 4))})
    assert not pymc_model.potentials
    s, z = 0.5, np.random.default_rng(0).normal(size=(2, 4))
    d = np.zeros((2, 4))
    for k in range(1, 4):
        d[:, k] = 1 + d[:, :k].mean(axis=1) + s * z[:, k]
    (density,) = evaluate_outputs(pymc_model, lambda model: [model.logp()], {"s": s, "d_z": z})
    likelihood = stats.norm.logpdf(1, [*d[0, 1:], d[1, 1]]).sum()
    assert density == pytest.approx(-np.log(5) + stats.norm.logpdf(z).sum() + likelihood)


def test_tuned_random_effects_have_no_potential():
    text = "s ~ dgamma(1, 1); for (j in 1:3) { u[j] ~ dnorm(0, s); y[j] ~ dnorm(u[j], 1) }"
    model = load_model_function(text, {"y": [0, 1, 2]}, tuned=True)()
    assert [var.name for var in model.free_RVs] == ["s", "u_z"]
    assert not model.potentials


def test_backward_sampling_draws_paths_jointly():
    log_joint, chain_count = np.random.default_rng(0).normal(size=(3, 2, 2)), 20_000
    log_joint[0] = log_joint[0, 0]
    paths = np.array(list(product((0, 1), repeat=3)))
    expected = special.softmax(log_joint[np.arange(3), np.roll(paths, 1, axis=1), paths].sum(axis=1))
    with pm.Model():
        states = sample_backward("noise", pt.as_tensor(np.repeat(log_joint[..., None], chain_count, axis=-1)))
    draws = pm.draw(states, random_seed=1, mode=PYTHON_MODE).T
    assert (draws[:, None] == paths).all(axis=2).mean(axis=0) == pytest.approx(expected, abs=0.015)


def test_keyword_selects_the_marginalized_chain():
    text, data, _ = MODELS["time on the first axis"]
    build_model = load_model_function(f"a ~ dnorm(0, 1); {text}", data, tuned=False)
    assert build_model().discrete_value_vars
    assert [var.name for var in build_model(predict=False, reparameterize=True).free_RVs] == ["a"]


def test_keyword_selects_the_noncentered_effects():
    text = "u[1] <- 0; for (j in 2:3) { u[j] ~ dt(m, exp(-2 * m), 4); y[j] ~ dnorm(u[j], 1) }; m ~ dnorm(0, 1)"
    build_model = load_model_function(text, {"y": [NA, 1, 2]}, tuned=False)
    assert {var.name for var in build_model().free_RVs} == {"m", "u_j"}
    m, z = 0.4, np.array([0.3, -1.1])
    (density,) = evaluate_outputs(build_model(reparameterize=True), lambda model: [model.logp()], {"m": m, "u_z": z})
    likelihood = stats.norm.logpdf([1, 2], m + np.exp(m) * z).sum()
    assert density == pytest.approx(stats.norm.logpdf(m) + stats.t.logpdf(z, 4).sum() + likelihood)


@pytest.mark.parametrize(
    "likelihood",
    [
        "for (i in 1:4) { y[i] ~ dnorm(sum(z), 1) }",
        "for (i in 3:4) { y[i] ~ dnorm(z[i] + z[i - 2], 1) }",
        "for (i in 1:4) { u[i] ~ dnorm(z[i], 1); y[i] ~ dnorm(u[i], 1) }",
        "s[1] <- z[1]; for (i in 2:4) { s[i] <- s[i - 1] + z[i]; y[i] ~ dnorm(s[i], 1) }",
        "for (i in 1:4) { w[i] ~ dbern(0.5); y[i] ~ dnorm(z[i] + w[i], 1) }",
    ],
)
def test_other_dependencies_are_neither_mixtures_nor_chains(likelihood):
    graph = build_graph(f"for (i in 1:4) {{ z[i] ~ dbern(0.5) }}; {likelihood}", y=[1, 0, 2, 1])
    assert not list(find_latent_states(graph))


def test_binomial_parents_are_marginalized_in_closed_form():
    text = """a ~ dnorm(0, 1); for (i in 1:2) { p[i] ~ dbeta(exp(a), 2); y[i] ~ dbin(p[i], 5)
    N[i] ~ dpois(exp(a)); v[i] ~ dbin(0.25, N[i]) }"""
    build_model, a = load_model_function(text, {"y": [0, 4], "v": [1, 3]}, tuned=False), 2.0
    model = build_model(predict=False, reparameterize=True)
    (density,) = evaluate_outputs(model, lambda model: [model.logp()], {"a": a})
    terms = stats.betabinom.logpmf([0, 4], 5, np.exp(a), 2) + stats.poisson.logpmf([1, 3], np.exp(a) / 4)
    assert density == pytest.approx(stats.norm.logpdf(a) + terms.sum())

    # The marginal likelihood times the conditionals is the joint density as written.
    point = {"a": a, "p": [0.3, 0.8], "N": [4, 3], "N_failures": [3, 0]}
    literal, variant = (
        evaluate_outputs(build_model(reparameterize=flag), lambda model: [model.logp()], point)
        for flag in (False, True)
    )
    assert variant[0] == pytest.approx(literal[0])


@pytest.mark.parametrize("weights", ["w", "w[]", "w[1:K]"])
def test_marginalized_mixture_accepts_another_component_count(weights):
    text = f"model {{ a ~ dnorm(0, 1); for (i in 1:2) {{ z[i] ~ dcat({weights}); y[i] ~ dnorm(a * z[i], 1) }} }}"
    y, w = np.array([0.3, 2.5]), np.array([0.2, 0.3, 0.5])
    namespace = {"__name__": "translation"}
    exec(translate_model(semantics.load_model(text, {"K": 2, "w": [0.5, 0.5], "y": y}), tuned=True).source, namespace)
    model = namespace["build_model"]({"K": 3, "w": w, "y": y}, predict=False)
    (density,) = evaluate_outputs(model, lambda model: [model.logp()], {"a": 0.6})
    likelihoods = stats.norm.pdf(y[:, None], 0.6 * np.arange(1, 4)) @ w
    assert density == pytest.approx(stats.norm.logpdf(0.6) + np.log(likelihoods).sum())


def test_docstring_names_hardcoded_state_count():
    text = "model { a ~ dnorm(0, 1); for (i in 1:2) { z[i] ~ dbin(0.4, n); y[i] ~ dnorm(a * z[i], 1) } }"
    source = translate_model(semantics.load_model(text, {"n": 3, "y": [0.3, 2.5]})).source
    assert "the numbers written out for z" in source
