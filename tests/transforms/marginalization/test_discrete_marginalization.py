"""Discrete marginalization, compared with brute-force enumeration of the original model."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

from bugs2pymc import semantics
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.graph import Deterministic, Potential, Role
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.marginalization.discrete import marginalize_discrete
from bugs2pymc.transforms.marginalization.discrete.thinning import marginalize_thinned_poisson
from bugs2pymc.transforms.simplification.dead_code import build_live_graph
from bugs2pymc.transforms.simplification.deduplication import deduplicate_rows

NA = np.nan
DRAW_COUNT = 20_000


def build_graph(text, **data):
    return build_live_graph(semantics.load_model(f"model {{\n{text}\n}}", data or None, dialect="jags").graph)


def build_values(graph, point, draw_count=1):
    values = ValueStore(graph, draw_count)
    for name, value in point.items():
        is_unknown = np.isnan(graph.arrays[name].known_values.ravel())
        values[name][:, is_unknown] = np.broadcast_to(np.ravel(value), is_unknown.shape)[is_unknown]
    return values


def compute_log_density(graph, values):
    compute_variables(graph, values)
    total = np.zeros(values.draw_count)
    for statement in graph.statements:
        if not isinstance(statement, Deterministic):
            terms = evaluate_expr(
                statement.value if isinstance(statement, Potential) else statement.log_density, values
            )
            total += np.broadcast_to(terms, (values.draw_count, statement.iterations.row_count)).sum(axis=1)
    return total


def list_latent_elements(graph, names):
    statements = [statement for statement in graph.get_stochastic(Role.LATENT) if statement.target.name in names]
    return [
        (statement.target.name, flat_index) for statement in statements for flat_index in statement.target.flat_indices
    ]


def get_discrete_names(graph):
    return {
        statement.target.name
        for statement in graph.get_stochastic(Role.LATENT)
        if statement.distribution.family.is_discrete
    }


def recover_values(rewrites, values):
    rng = np.random.default_rng(1)
    for rewrite in reversed(rewrites):
        rewrite.recover(values, rng)


def assert_matches_enumeration(graph, point, ranges, transform=marginalize_discrete):
    """Assert that the marginal density and the recovered joint frequencies match enumeration over `ranges`."""
    elements = list_latent_elements(graph, ranges)
    states = np.array(list(product(*(ranges[name] for name, _ in elements))), dtype=float)
    values = build_values(graph, point, len(states))
    for (name, flat_index), column in zip(elements, states.T, strict=True):
        values[name][:, flat_index] = column
    joint_log_density = compute_log_density(graph, values)

    rewrites = pipeline.run_transforms(graph, [marginalize_thinned_poisson, transform])
    rewrite = rewrites[-1]
    assert not get_discrete_names(rewrite.graph) & set(ranges)
    assert compute_log_density(rewrite.graph, build_values(rewrite.graph, point))[0] == pytest.approx(
        special.logsumexp(joint_log_density), abs=1e-8
    )
    if deduplication := deduplicate_rows(rewrite.graph):
        assert compute_log_density(deduplication.graph, build_values(deduplication.graph, point))[0] == pytest.approx(
            special.logsumexp(joint_log_density)
        )

    recovered_values = build_values(rewrite.graph, point, DRAW_COUNT)
    recover_values(rewrites, recovered_values)
    sampled_states = np.column_stack([recovered_values[name][:, flat_index] for name, flat_index in elements])
    state_indices = np.unique(np.vstack([states, sampled_states]), axis=0, return_inverse=True)[1].ravel()
    assert state_indices.max() < len(states)
    counts = np.bincount(state_indices[len(states) :], minlength=len(states))[state_indices[: len(states)]]
    expected = DRAW_COUNT * special.softmax(joint_log_density)
    assert not counts[expected == 0].any()
    is_frequent = expected > 10
    counts, expected = (
        np.append(frequencies[is_frequent], frequencies[~is_frequent].sum()) for frequencies in (counts, expected)
    )
    assert stats.chi2.sf(((counts - expected) ** 2 / (expected + 1e-3)).sum(), len(counts)) > 1e-4
    return rewrite


CASES = {
    "mixture": (
        """for (i in 1:5) { z[i] ~ dcat(w); y[i] ~ dnorm(mu[z[i]], tau[z[i]]); t[i] ~ dlnorm(mu[z[i]], tau[z[i]]) }
        for (k in 1:3) { mu[k] ~ dnorm(0, 1); tau[k] ~ dgamma(2, 1) }
        w ~ ddirch(c(1, 2, 3))""",
        {"y": [0.1, -1, 2, 0.1, 0.7], "t": [1, 0.4, 3, 1, 2]},
        {"mu": [-1, 0, 1], "tau": [1, 2, 0.5], "w": [0.2, 0.5, 0.3]},
        {"z": (1, 2, 3)},
    ),
    "occupancy through a nested index": (
        """for (s in 1:5) { z[s] ~ dbern(psi) }
        for (i in 1:8) { logit(p[i]) <- a * x[i]; y[i] ~ dbern(z[site[i]] * p[i]) }
        psi ~ dunif(0, 1); a ~ dnorm(0, 1)""",
        {"site": [1, 1, 2, 3, 3, 3, 4, 5], "y": [0, 1, 0, 0, 0, 0, 0, 0], "x": [1, 2, 1, 0, 2, 2, 1, 3]},
        {"psi": 0.6, "a": -0.4},
        {"z": (0, 1)},
    ),
    "survival with ragged starts and known states": (
        """for (i in 1:3) {
          z[i, f[i]] <- 1
          for (t in (f[i] + 1):5) { z[i, t] ~ dbern(phi * z[i, t - 1]); y[i, t] ~ dbern(p * z[i, t]) }
        }
        phi ~ dunif(0, 1); p ~ dunif(0, 1)""",
        {
            "f": [1, 2, 1],
            "y": [[NA, 0, 1, 0, 0], [NA, NA, 0, 0, 0], [NA, 0, 0, 0, 0]],
            "z": [[NA] * 5, [NA] * 5, [NA, NA, 1, NA, NA]],
        },
        {"phi": 0.7, "p": 0.3},
        {"z": (0, 1)},
    ),
    "states with exact zeros": (
        """for (t in 1:5) {
          T[1, t, 1] <- s * 0.7; T[1, t, 2] <- s * 0.3; T[1, t, 3] <- 1 - s
          T[2, t, 1] <- 0; T[2, t, 2] <- s; T[2, t, 3] <- 1 - s
          T[3, t, 1] <- 0; T[3, t, 2] <- 0; T[3, t, 3] <- 1
          z[t + 1] ~ dcat(T[z[t], t, ]); y[t] ~ dbern(ifelse(z[t + 1] == 3, 0, p[min(z[t + 1], 2)]))
        }
        z[1] <- 1; s ~ dunif(0, 1); p[1] ~ dunif(0, 1); p[2] ~ dunif(0, 1)""",
        {"y": [0, 1, 0, 0, 0]},
        {"s": 0.8, "p": [0.2, 0.5]},
        {"z": (1, 2, 3)},
    ),
    "long chain under a model index": (
        """m ~ dcat(c(1, 2)); z[1] ~ dbern(0.5)
        for (t in 2:11) { z[t] ~ dbern(ifelse(z[t - 1], stay[m], 0.2)) }
        for (t in 1:11) { y[t] ~ dpois(1 + rate * z[t]) }
        rate ~ dexp(1); stay[1] ~ dunif(0, 1); stay[2] <- 0.9""",
        {"y": [0, 5, 4, 2, 0, 1, 6, 3, 0, 0, 7]},
        {"rate": 3, "stay": [0.4, NA]},
        {"z": (0, 1), "m": (1, 2)},
    ),
    "change point": (
        """k ~ dcat(q); a ~ dexp(1); b ~ dexp(1)
        for (i in 1:60) { q[i] <- i; mu[i] <- a + step(i - k - 0.1) * (b - a); y[i] ~ dpois(mu[i]) }""",
        {"y": np.arange(60) % 4 + (np.arange(60) > 30)},
        {"a": 1.5, "b": 2.4},
        {"k": range(1, 61)},
    ),
    "many categories": (
        """for (k in 1:2) { for (j in 1:6) { g[k, j] ~ dgamma(1, 1) } }
        for (i in 1:3) { c[i] ~ dbern(0.4); z[i] ~ dcat(g[c[i] + 1, ]); y[i] ~ dnorm(z[i], 1) }""",
        {"y": [1, 4, 6], "z": [NA, 3, NA]},
        {"g": np.arange(1, 13) % 5 + 0.5},
        {"z": range(1, 7), "c": (0, 1)},
    ),
    "no continuous unknown": (
        """a ~ dbern(0.3); b ~ dbin(0.2 + a / 2, 2); c ~ dcat(P[a + 1, ]); either <- max(b, c)
        y ~ dbin(either / 4, 5); v ~ dbern((b + c) / 6)""",
        {"P": [[1, 2, 0], [3, 1, 1]], "y": 2, "v": 1},
        {},
        {"a": (0, 1), "b": (0, 1, 2), "c": (1, 2, 3)},
    ),
    "pseudo-priors and vectors": (
        """m ~ dcat(c(1, 1)); s ~ dgamma(m, 2); u[1:2] ~ dmnorm(centre[m, ], R); w[1:2] ~ ddirch(centre[m, ])
        v[1:2] <- u * m; y[1:2] ~ dmnorm(v, R * s); n[1:2] ~ dmulti(w, 3)""",
        {"centre": [[1, 2], [3, 1]], "R": [[2, 0.5], [0.5, 1]], "y": [1, 2], "n": [1, 2]},
        {"s": 0.3, "u": [1.2, 1.4], "w": [0.6, 0.4]},
        {"m": (1, 2)},
    ),
    "missing covariate": (
        """for (i in 1:4) { x[i] ~ dbern(q); w[i] ~ dnorm(x[i], 1)T(-3, ); y[i] ~ dnorm(w[i] + b * x[i], 1) }
        q ~ dunif(0, 1); b ~ dnorm(0, 1)""",
        {"x": [1, NA, NA, 0], "w": [0.2, 0.4, NA, NA], "y": [1, 2, 0, 1]},
        {"q": 0.4, "b": 0.8, "w": 0.3},
        {"x": (0, 1)},
    ),
    "deterministic recursion": (
        """fresh[1] <- 1
        for (t in 1:6) { z[t] ~ dbern(g * fresh[t] + 0.1); fresh[t + 1] <- fresh[t] * (1 - z[t]) }
        for (t in 1:6) { y[t] ~ dnorm(z[t], 1) }
        g ~ dunif(0, 0.9)""",
        {"y": [0, 0.4, 1, 0, 2, 1]},
        {"g": 0.5},
        {"z": (0, 1)},
    ),
    "index that stays random": (
        """z ~ dbern(0.5); u ~ dunif(1, 3); y ~ dnorm(level[z + 1, round(u)], 1)""",
        {"level": [[1, 2, 3], [0, 5, 4]], "y": 3.2},
        {"u": 2.7},
        {"z": (0, 1)},
    ),
    "repeated counts": (
        """for (i in 1:2) { N[i] ~ dpois(lambda * i); for (j in 1:3) { y[i, j] ~ dbin(p[j], N[i]) } }
        lambda ~ dexp(1); for (j in 1:3) { p[j] ~ dunif(0, 1) }""",
        {"y": [[0, 0, 0], [3, 1, 2]]},
        {"lambda": 2, "p": [0.3, 0.2, 0.4]},
        {"N": range(40)},
    ),
    "certain detection": (
        """N ~ dpois(lambda); y[1] ~ dbin(p, N); y[2] ~ dbin(min(1, 4 * p), N); lambda ~ dexp(1); p ~ dunif(0, 1)""",
        {"y": [1, 3]},
        {"lambda": 2, "p": 0.4},
        {"N": range(40)},
    ),
    "zero-inflated counts": (
        """z ~ dbern(0.7); N ~ dpois(z * lambda); M ~ dnegbin(0.7, lambda)T(1, )
        for (j in 1:2) { y[j] ~ dbin(p, N); v[j] ~ dbin(p, M) }
        lambda ~ dexp(1); p ~ dunif(0, 1)""",
        {"y": [0, 0], "v": [0, 0]},
        {"lambda": 2, "p": 0.3},
        {"N": range(30), "M": range(30), "z": (0, 1)},
    ),
    "thinned counts": (
        """z ~ dbern(0.5); for (i in 1:2) { N[i] ~ dpois(lambda * (i + z)); y[i] ~ dbin(p, N[3 - i]) }
        lambda ~ dexp(1); p ~ dunif(0, 1)""",
        {"y": [4, 1]},
        {"lambda": 1.5, "p": 0.6},
        {"N": range(40), "z": (0, 1)},
    ),
    "counts with bounds": (
        """N ~ dpois(lambda)T(2, 30); M ~ dpois(lambda)T(1, ); lambda ~ dexp(1); p ~ dunif(0, 1)
        y[1] ~ dbin(p, N); y[2] ~ dbin(p, M)""",
        {"y": [1, 0]},
        {"lambda": 3, "p": 0.3},
        {"N": range(31), "M": range(40)},
    ),
    "observed sum": (
        """for (k in 1:3) { n[k] ~ dpois(k * r) }; total ~ dsum(n[1], n[2], n[3]); r ~ dexp(1)""",
        {"total": 9},
        {"r": 1.1},
        {"n": range(10)},
    ),
    "unreachable index": (
        """z ~ dcat(c(0, 1, 2)); j <- z - 1; y ~ dnorm(mu[j], 1); mu[1] ~ dnorm(0, 1); mu[2] ~ dnorm(0, 1)""",
        {"y": 1},
        {"mu": [0, 1]},
        {"z": (1, 2, 3)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_enumeration(name):
    text, data, point, ranges = CASES[name]
    assert_matches_enumeration(build_graph(text, **data), point, ranges)


@pytest.mark.parametrize("seed", range(12))
def test_random_network_equals_enumeration(seed):
    rng = np.random.default_rng(seed)
    node_count = 10
    first_parents, second_parents = (
        [rng.integers(max(1, i - 4), i) if i > 1 else 1 for i in range(1, node_count + 1)] for _ in range(2)
    )
    table = rng.random((node_count, 2, 2, 2)) + 0.1
    table[..., 0] *= rng.random((node_count, 2, 2)) > 0.3
    graph = build_graph(
        """z[1] ~ dcat(c(1, a)); a ~ dexp(1)
        for (i in 2:n) { z[i] ~ dcat(w[i, z[first[i]], z[second[i]], ] * c(a, 1)) }
        for (i in 1:n) { y[i] ~ dnorm(a * z[i] - z[other[i]], 1) }""",
        n=node_count,
        first=first_parents,
        second=second_parents,
        other=np.maximum(1, np.arange(1, node_count + 1) - rng.integers(0, 3, node_count)),
        w=table,
        z=np.where(rng.random(node_count) < 0.15, 2, NA),
        y=rng.normal(size=node_count),
    )
    assert_matches_enumeration(graph, {"a": 0.8}, {"z": (1, 2)})


def test_long_chain_matches_forward_algorithm_with_few_statements():
    y = np.random.default_rng(0).normal(size=3000)
    P, mu = np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.3, 0.3, 0.4]]), np.array([-1, 0, 1.0])
    graph = build_graph(
        """z[1] ~ dcat(P[1, ]); for (t in 2:3000) { z[t] ~ dcat(P[z[t - 1], ]) }
        for (t in 1:3000) { y[t] ~ dnorm(mu[z[t]], 1) }
        for (k in 1:3) { mu[k] ~ dflat() }""",
        y=y,
        P=P,
    )
    filtered_probabilities, expected = np.array([1.0, 0, 0]), 0
    for likelihood in stats.norm.pdf(y[:, None], mu):
        filtered_probabilities = filtered_probabilities @ P * likelihood
        expected += np.log(filtered_probabilities.sum())
        filtered_probabilities /= filtered_probabilities.sum()
    marginal_graph = marginalize_discrete(graph).graph
    assert compute_log_density(marginal_graph, build_values(marginal_graph, {"mu": mu}))[0] == pytest.approx(
        expected, abs=1e-7
    )
    assert len(marginal_graph.statements) < 100


def test_duplicate_rows_are_marginalized_once_and_recovered_independently():
    graph = build_graph("for (i in 1:500) { z[i] ~ dbern(q); y[i] ~ dbin(z[i] / 2, 1) }; q ~ dunif(0, 1)", y=[0] * 500)
    rewrite = marginalize_discrete(graph)
    assert max(statement.iterations.row_count for statement in rewrite.graph.statements) <= 2
    values = build_values(rewrite.graph, {"q": 0.5}, 2000)
    rewrite.recover(values, np.random.default_rng(0))
    totals = values["z"].sum(axis=1)
    assert totals.mean() == pytest.approx(500 / 3, abs=1)
    assert totals.var() == pytest.approx(500 * 2 / 9, rel=0.15)


def test_recovery_conditions_on_the_parameters_of_each_draw():
    rewrite = marginalize_discrete(build_graph("z ~ dbern(0.5); y ~ dnorm(z * b, 1); b ~ dnorm(0, 1)", y=20))
    values = ValueStore(rewrite.graph, 300_000)
    values["b"][:, 0] = np.where(np.arange(values.draw_count) % 3, 20, -20)
    rewrite.recover(values, np.random.default_rng(0))
    assert np.array_equal(values["z"], values["b"] > 0)


def test_only_uncoupled_indicators_are_marginalized():
    rng = np.random.default_rng(0)
    X, y, g = rng.normal(size=(40, 14)), rng.normal(size=40), rng.integers(0, 2, 14)
    graph = build_graph(
        """for (j in 1:14) { g[j] ~ dbern(0.5) }
        for (i in 1:40) { wild[i] ~ dbern(0.1); y[i] ~ dnorm(inprod(X[i, ], g), 1 / (1 + 8 * wild[i])) }""",
        X=X,
        y=y,
    )
    marginal_graph = marginalize_discrete(graph).graph
    assert get_discrete_names(marginal_graph) == {"g"}
    mixture = 0.9 * stats.norm.pdf(y, X @ g) + 0.1 * stats.norm.pdf(y, X @ g, 3)
    assert compute_log_density(marginal_graph, build_values(marginal_graph, {"g": g}))[0] == pytest.approx(
        14 * np.log(0.5) + np.log(mixture).sum()
    )


@pytest.mark.parametrize(
    "text",
    [
        "for (i in 1:50) { z[i] ~ dbern(0.5) }; y ~ dnorm(sum(z), 1)",
        "z ~ dbern(0.5); u ~ dunif(0, 1 + z); y ~ dnorm(u, 1)",
        "z ~ dpois(0.1); level <- c(1, 2, 3); y ~ dnorm(level[z + 1], 1)",
        "z ~ dbern(0.5); y ~ dbin(0.5, z / 2 * 0)",
        "y ~ dnorm(m, 1); m ~ dnorm(0, 1)",
    ],
    ids=["coupled", "support boundary", "index within a truncated support", "impossible data", "nothing discrete"],
)
def test_unsupported_models_are_not_rewritten(text):
    assert marginalize_discrete(build_graph(text, y=1)) is None


def test_long_change_point_is_marginalized_only_with_shared_subexpressions():
    text = "k ~ dcat(q); b ~ dnorm(0, 1); for (i in 1:600) { q[i] <- 1; y[i] ~ dnorm(b * %s, 1) }"
    y = np.random.default_rng(0).normal(size=600)
    assert (
        sum(
            statement.iterations.row_count
            for statement in marginalize_discrete(build_graph(text % "step(i - k)", y=y)).graph.statements
        )
        < 5000
    )
    assert marginalize_discrete(build_graph(text % "(i - k)", y=y)) is None


def test_possible_index_out_of_range_is_an_error():
    graph = build_graph("a ~ dbern(0.5); b ~ dbern(0.5); j <- 1 + a + b; y ~ dnorm(mu[j], 1)", y=1, mu=[0, 1])
    with pytest.raises(BugsError, match=r"can select mu\[3\]"):
        marginalize_discrete(graph)


REPEATED_COUNTS_MODEL = (
    "for (i in 1:n) { N[i] ~ dpois(lambda); for (j in 1:2) { y[i, j] ~ dbin(p, N[i]) } }; lambda ~ dflat(); p ~ dflat()"
)


def refine_until_stable(graph, point, transform=marginalize_discrete):
    """Return the sequence of rewrites until the tuner accepts one."""
    rewrites = [transform(graph)]
    while arguments := rewrites[-1].tuner.update_arguments(
        SimpleNamespace(values=build_values(rewrites[-1].graph, point, 100))
    ):
        rewrites.append(transform(graph, **arguments[transform]))
        assert len(rewrites) < 6
    return rewrites


@pytest.mark.parametrize(
    ("y", "point", "should_grow"),
    [
        ([[2, 3], [1, 0]], {"lambda": 400, "p": 0.005}, True),
        ([[900, 910], [880, 905]], {"lambda": 1000, "p": 0.9}, False),
    ],
)
def test_truncated_supports_adapt_to_posterior_mass(y, point, should_grow):
    graph = build_graph(REPEATED_COUNTS_MODEL, n=2, y=y)
    rewrites = refine_until_stable(graph, point)
    initial_size, final_size = (len(rewrite.tuner.domains.values) for rewrite in (rewrites[0], rewrites[-1]))
    assert final_size > 2 * initial_size if should_grow else final_size < initial_size / 2
    N = np.arange(5000)[:, None]
    joint = stats.poisson.logpmf(N, point["lambda"]) + stats.binom.logpmf(y, N[..., None], point["p"]).sum(axis=2)
    marginal_graph = rewrites[-1].graph
    assert compute_log_density(marginal_graph, build_values(marginal_graph, point))[0] == pytest.approx(
        special.logsumexp(joint, axis=0).sum(), abs=1e-5
    )


@pytest.mark.parametrize("rates", [[0, 100], [2, 150], [1, 3000]])
def test_truncated_supports_reach_a_prior_mode_far_beyond_their_edge(rates):
    """The supports are checked at a detection probability at which the larger class has no posterior mass."""
    y, p = np.array([[0, 0], [1, 0], [2, 1]]), 1 / rates[1]
    graph = build_graph(
        """for (i in 1:3) { z[i] ~ dbern(w); N[i] ~ dpois(rate[z[i] + 1]); for (j in 1:2) { y[i, j] ~ dbin(p, N[i]) } }
        w ~ dflat(); p ~ dflat()""",
        y=y,
        rate=rates,
    )
    point = {"w": 0.3, "p": p}
    marginal_graph = refine_until_stable(graph, {"w": 0.01, "p": 0.3})[-1].graph
    N = np.arange(5000)[:, None]
    likelihood = stats.binom.pmf(y, N[..., None], p).prod(axis=2)
    assert compute_log_density(marginal_graph, build_values(marginal_graph, point))[0] == pytest.approx(
        np.log(stats.poisson.pmf(N, rates) @ [0.7, 0.3] @ likelihood).sum(), abs=1e-5
    )


def test_truncated_support_without_feasible_state_is_expanded():
    graph = build_graph("N ~ dpois(lambda); above ~ dinterval(N, 100); lambda ~ dflat()", above=1)
    marginal_graph = refine_until_stable(graph, {"lambda": 90})[-1].graph
    assert compute_log_density(marginal_graph, build_values(marginal_graph, {"lambda": 90}))[0] == pytest.approx(
        stats.poisson.logsf(100, 90), abs=1e-5
    )


def test_count_marginalization_stays_small_after_earlier_transforms():
    """Earlier transforms give each count a lower bound from its observations."""
    single_count_graph = build_graph("N ~ dpois(lambda); y ~ dbin(0.25, N); lambda ~ dflat()", y=3)
    rewrites = pipeline.optimize(single_count_graph)
    assert not any(rewrite.tuner for rewrite in rewrites)
    values = build_values(rewrites[-1].graph, {"lambda": 8})
    assert compute_log_density(rewrites[-1].graph, values)[0] == pytest.approx(stats.poisson.logpmf(3, 2))
    repeated_counts_graph = pipeline.optimize(build_graph(REPEATED_COUNTS_MODEL, n=2, y=[[2, 3], [1, 0]]))[-1].graph
    assert max(statement.iterations.row_count for statement in repeated_counts_graph.statements) <= 4


def test_notes_name_the_nodes():
    (note,) = marginalize_discrete(build_graph(REPEATED_COUNTS_MODEL, n=2, y=[[2, 3], [1, 0]])).descriptions
    assert note.startswith("N: marginalized up to")
