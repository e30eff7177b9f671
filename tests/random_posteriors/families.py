"""Families of random small models whose posteriors are hard to sample and known exactly.

Every parameter but one is integrated in closed form or enumerated, so one-dimensional quadrature suffices.
"""

from itertools import product

import numpy as np
from scipy import stats
from scipy.special import betaln, expit, gammaln, log_expit, logsumexp

from tests.random_posteriors.exact import Marginal, Problem, integrate_marginal

# The BUGS expression in a, and the same function in NumPy.
MEAN_FUNCTIONS = {
    "a": lambda a: a,
    "a * a": lambda a: a * a,
    "abs(a)": np.abs,
    "pow(a, 3) - 9 * a": lambda a: a**3 - 9 * a,
    "5 * sin(a)": lambda a: 5 * np.sin(a),
    "10 * ilogit(a)": lambda a: 10 * expit(a),
    "max(a, 0)": lambda a: np.maximum(a, 0),
    "20 * a / (1 + a * a)": lambda a: 20 * a / (1 + a * a),
    "8 * exp(-pow(a - 2, 2))": lambda a: 8 * np.exp(-((a - 2) ** 2)),
    "round(a)": lambda a: np.floor(a + 0.5),
}


def choose_item(rng, items):
    return list(items)[rng.integers(len(items))]


def draw_log_uniform(rng, lower, upper):
    return float(np.exp(rng.uniform(np.log(lower), np.log(upper))))


def draw_prior(rng, scale):
    """Return the text of a prior of about this scale, its SciPy distribution and its data."""
    center = float(rng.normal(0, 0.3 * scale))
    text, distribution = choose_item(
        rng,
        [
            ("dnorm(center, pow(scale, -2))", stats.norm(center, scale)),
            ("dunif(center - 2 * scale, center + 2 * scale)", stats.uniform(center - 2 * scale, 4 * scale)),
            ("dt(center, pow(scale, -2), 4)", stats.t(4, center, scale)),
            ("dlogis(center, 1 / scale)", stats.logistic(center, scale)),
        ],
    )
    return text, distribution, {"center": center, "scale": scale}


def integrate_with_prior(prior, compute_log_likelihood):
    return integrate_marginal(lambda a: prior.logpdf(a) + compute_log_likelihood(a), *prior.ppf([1e-9, 1 - 1e-9]))


def compute_linear_evidence(y, design, noise_variance):
    """Return log p(y) for `y ~ N(design @ beta, noise_variance)` with standard normal `beta`, for stacked designs."""
    precision = np.eye(design.shape[-1]) + design.mT @ design / noise_variance
    projection = design.mT @ y / noise_variance
    explained = (projection * np.linalg.solve(precision, projection[..., None])[..., 0]).sum(axis=-1)
    return (explained - np.linalg.slogdet(precision)[1]) / 2


def make_nonlinear_mean(rng):
    """A mean that is not monotone or that saturates, under light or heavy tails."""
    expression = choose_item(rng, MEAN_FUNCTIONS)
    compute_mean = MEAN_FUNCTIONS[expression]
    text, prior, data = draw_prior(rng, draw_log_uniform(rng, 2, 8 if "sin" in expression else 300))
    noise, degrees = draw_log_uniform(rng, 0.1, 2), choose_item(rng, [1, 3, 100])
    truth = np.clip(rng.normal(0, 3), *prior.ppf([0.02, 0.98]))
    y = compute_mean(truth) + noise * rng.standard_t(degrees, 5)
    model = f"a ~ {text}\n for (i in 1:5) {{ y[i] ~ dt({expression}, pow(noise, -2), degrees) }}"
    marginal = integrate_with_prior(prior, lambda a: stats.t.logpdf(y[:, None], degrees, compute_mean(a), noise).sum(0))
    return model, data | {"y": y, "noise": noise, "degrees": degrees}, {"a": marginal}


def make_prior_conflict(rng):
    """Data far from the prior of their mean: either the mean or the unknown variance absorbs the conflict."""
    scale, row_count = draw_log_uniform(rng, 1, 100), 12
    y = scale * (rng.uniform(3, 14) * rng.choice([-1, 1]) + rng.normal(0, draw_log_uniform(rng, 0.03, 1), row_count))
    model = """a ~ dnorm(0, pow(scale, -2))
        tau ~ dgamma(0.001, 0.001)
        for (i in 1:12) { y[i] ~ dnorm(a, tau) }"""

    def compute_log_density(a):
        squares = ((y[:, None] - a) ** 2).sum(axis=0)
        return -((a / scale) ** 2) / 2 - (0.001 + row_count / 2) * np.log(0.001 + squares / 2)

    return model, {"y": y, "scale": scale}, {"a": integrate_marginal(compute_log_density, -20 * scale, 20 * scale)}


def make_curve_regression(rng):
    """A level and an amplitude, with an unknown phase, frequency or position of a peak."""
    expression, compute_curve = choose_item(
        rng,
        [
            ("cos(6.283185 * (x[i] - a / width))", lambda x, a: np.cos(6.283185 * (x - a))),
            ("sin(40 * x[i] * a / width)", lambda x, a: np.sin(40 * x * a)),
            ("exp(-200 * pow(x[i] - a / width, 2))", lambda x, a: np.exp(-200 * (x - a) ** 2)),
            ("max(x[i] - a / width, 0)", lambda x, a: np.maximum(x - a, 0)),
        ],
    )
    width, x = draw_log_uniform(rng, 1, 1000), rng.uniform(size=20)
    y = rng.normal() + draw_log_uniform(rng, 1, 6) * compute_curve(x, rng.uniform()) + rng.normal(size=20)
    model = f"""a ~ dunif(0, width)
        level ~ dnorm(0, 0.01)
        amplitude ~ dnorm(0, 0.01)
        for (i in 1:20) {{ y[i] ~ dnorm(level + amplitude * {expression}, 1) }}"""

    def compute_log_density(a):
        curve = compute_curve(x, a[:, None] / width)
        return compute_linear_evidence(y, 10 * np.stack([np.ones_like(curve), curve], axis=-1), 1.0)

    return model, {"x": x, "y": y, "width": width}, {"a": integrate_marginal(compute_log_density, 0, width)}


def make_product(rng):
    """Only the product of two parameters is observed: a curved ridge in each of two quadrants."""
    text, prior, data = draw_prior(rng, draw_log_uniform(rng, 1, 10))
    mean, noise, y = rng.normal(), draw_log_uniform(rng, 0.2, 2), rng.normal(0, 6)
    model = f"a ~ {text}\n b ~ dnorm(mean, 0.25)\n y ~ dnorm(a * b, pow(noise, -2))"
    marginal = integrate_with_prior(prior, lambda a: stats.norm.logpdf(y, a * mean, np.hypot(2 * a, noise)))
    return model, data | {"y": y, "mean": mean, "noise": noise}, {"a": marginal}


def make_occupancy(rng):
    """The likelihood is flat for large logits of occupancy, where a vague prior has most of its mass."""
    text, prior, data = draw_prior(rng, draw_log_uniform(rng, 2, 1000))
    y = rng.binomial(4, rng.uniform(0.2, 0.6) * (rng.uniform(size=40) < rng.uniform(0.4, 0.9)))
    model = f"""a ~ {text}
        p ~ dunif(0, 1)
        for (i in 1:40) {{
          z[i] ~ dbern(ilogit(a))
          y[i] ~ dbin(z[i] * p, 4)
        }}"""
    # Given the number of occupied sites without a detection, p has a beta integral.
    detected, missed = (y > 0).sum(), np.arange((y == 0).sum() + 1)[:, None]
    absent = missed[::-1]
    log_weights = betaln(1 + y.sum(), 1 + 4 * (detected + missed) - y.sum()) - gammaln(missed + 1) - gammaln(absent + 1)
    marginal = integrate_with_prior(
        prior, lambda a: logsumexp(log_weights + (detected + missed) * log_expit(a) + absent * log_expit(-a), axis=0)
    )
    return model, data | {"y": y}, {"a": marginal}


def make_sparse_trial(rng):
    """Few or no events in the treated arm: a steep edge beside a long plateau."""
    text, prior, data = draw_prior(rng, draw_log_uniform(rng, 3, 1000))
    control, treated = int(rng.integers(3, 15)), choose_item(rng, [0, 0, 1, 30])
    model = f"""a ~ {text}
        baseline ~ dnorm(0, 0.1)
        control ~ dbin(ilogit(baseline), 30)
        treated ~ dbin(ilogit(baseline + a), 30)"""
    baseline = np.linspace(-7, 3, 80)[:, None]
    log_weights = -0.05 * baseline**2 + control * log_expit(baseline) + (30 - control) * log_expit(-baseline)

    def compute_log_likelihood(a):
        return logsumexp(log_weights + treated * log_expit(baseline + a) + (30 - treated) * log_expit(-baseline - a), 0)

    data |= {"control": control, "treated": treated}
    return model, data, {"a": integrate_with_prior(prior, compute_log_likelihood)}


def make_variance_component(rng):
    """Group effects whose standard deviation has one of the usual priors."""
    scale = draw_log_uniform(rng, 1, 50)
    text, prior = choose_item(
        rng,
        [
            ("a ~ dunif(0, 4 * scale)", stats.uniform(0, 4 * scale)),
            ("a ~ dt(0, pow(scale, -2), 1) T(0, )", stats.halfcauchy(0, scale)),
            ("u ~ dnorm(0, pow(scale, -2))\n v ~ dnorm(0, 1)\n a <- abs(u / v)", stats.halfcauchy(0, scale)),
            ("u ~ dnorm(0, pow(scale, -2))\n v ~ dgamma(0.5, 0.5)\n a <- abs(u) / sqrt(v)", stats.halfcauchy(0, scale)),
            ("log(a) <- u\n u ~ dnorm(log(scale), 0.04)", stats.lognorm(5, scale=scale)),
        ],
    )
    y = rng.normal(0, np.hypot(1, draw_log_uniform(rng, 0.1, 10)), 6)
    model = f"{text}\n for (j in 1:6) {{\n effect[j] ~ dnorm(0, pow(a, -2))\n y[j] ~ dnorm(effect[j], 1) }}"
    marginal = integrate_marginal(
        lambda a: prior.logpdf(a) + stats.norm.logpdf(y[:, None], 0, np.hypot(1, a)).sum(0),
        0,
        min(prior.isf(1e-6), 1e4),
    )
    return model, {"y": y, "scale": scale}, {"a": marginal}


def make_variable_selection(rng):
    """Indicators that multiply the coefficients, or that select a spike or a slab as their prior."""
    count, slab, inclusion = choose_item(rng, [2, 3, 6]), draw_log_uniform(rng, 1, 40), rng.uniform(0.05, 0.5)
    spike = choose_item(rng, [0, draw_log_uniform(rng, 1e-3, 0.1)])
    x = rng.normal(size=(20, count)) + rng.uniform(0, 1) * rng.normal(size=(20, 1))
    y = x @ (rng.choice([0, 0.7, 2], count)) + rng.normal(size=20)
    coefficient = (
        "b[j] ~ dnorm(0, pow(spike + g[j] * (slab - spike), -2))"
        if spike
        else "b[j] <- g[j] * slope[j]\n slope[j] ~ dnorm(spike, pow(slab, -2))"
    )
    model = f"""for (j in 1:{count}) {{\n g[j] ~ dbern(inclusion)\n {coefficient} }}
        for (i in 1:20) {{ y[i] ~ dnorm(inprod(x[i, ], b[]), 1) }}"""
    states = np.array(list(product([0, 1], repeat=count)))
    log_weights = compute_linear_evidence(y, x * np.where(states, slab, spike)[:, None, :], 1.0)
    log_weights += stats.bernoulli.logpmf(states, inclusion).sum(axis=1)
    marginals = {
        f"g[{j + 1}]": Marginal.from_log_weights([0, 1], [logsumexp(log_weights[states[:, j] == g]) for g in (0, 1)])
        for j in range(count)
    }
    return model, {"x": x, "y": y, "slab": slab, "spike": spike, "inclusion": inclusion}, marginals


def make_thinned_count(rng):
    """A count from one of two Poisson classes, seen through a small and uncertain detection probability."""
    rates = np.array([draw_log_uniform(rng, 0.2, 10), draw_log_uniform(rng, 20, 200)])
    weight, shape = rng.uniform(0.1, 0.9), draw_log_uniform(rng, 1, 50)
    y = rng.binomial(rng.poisson(rng.choice(rates)), rng.beta(1, shape), 3)
    model = """class ~ dbern(weight)
        N ~ dpois(rates[class + 1])
        p ~ dbeta(1, shape)
        for (i in 1:3) { y[i] ~ dbin(p, N) }"""
    counts = np.arange(y.max(), 600)
    log_weights = logsumexp(stats.poisson.logpmf(counts[:, None], rates), b=[1 - weight, weight], axis=1)
    log_weights += (gammaln(counts + 1) - gammaln(counts - y[:, None] + 1)).sum(axis=0)
    log_weights += betaln(1 + y.sum(), shape + 3 * counts - y.sum())
    data = {"y": y, "rates": rates, "weight": weight, "shape": shape}
    return model, data, {"N": Marginal.from_log_weights(counts, log_weights)}


def make_weighted_total(rng):
    """Two counts whose weighted total is observed, so that neither can change alone."""
    rates, prices = np.exp(rng.uniform(2, 5.5, 2)), rng.integers(1, 12, 2)
    total = int(prices @ rng.poisson(rates))
    model = """for (k in 1:2) {
          n[k] ~ dpois(rates[k])
          amount[k] <- prices[k] * n[k]
        }
        total ~ dsum(amount[1], amount[2])"""
    first = np.arange(total // prices[0] + 1)
    log_weights = stats.poisson.logpmf(first, rates[0])
    log_weights += stats.poisson.logpmf((total - prices[0] * first) / prices[1], rates[1])
    return (
        model,
        {"rates": rates, "prices": prices, "total": total},
        {"n[1]": Marginal.from_log_weights(first, log_weights)},
    )


def make_change_point(rng):
    """One change point for counts that change twice, so that either change can be the one that it finds."""
    y = rng.poisson(np.where(abs(np.arange(30) - rng.uniform(12, 18)) < 6, draw_log_uniform(rng, 4, 30), 3))
    model = """k ~ dcat(weights[])
        for (j in 1:2) { rate[j] ~ dgamma(0.5, 0.01) }
        for (i in 1:30) { y[i] ~ dpois(rate[1 + step(i - k - 0.5)]) }"""
    k, before = np.arange(1, 30), np.cumsum(y)[:-1]
    log_weights = sum(
        gammaln(0.5 + events) - (0.5 + events) * np.log(0.01 + length)
        for events, length in ((before, k), (y.sum() - before, 30 - k))
    )
    return model, {"y": y, "weights": np.ones(29)}, {"k": Marginal.from_log_weights(k, log_weights)}


def make_broken_stick(rng):
    """A discrete knot, each position of which gives the level and the slopes a narrow mode of their own."""
    x = np.arange(30.0)
    y = rng.uniform(2, 20) * x + draw_log_uniform(rng, 0.1, 2) * abs(x - rng.uniform(8, 22)) + rng.normal(size=30)
    model = """k ~ dcat(weights[])
        level ~ dnorm(0, 1.0E-6)
        for (j in 1:2) { slope[j] ~ dnorm(0, 1.0E-6) }
        for (i in 1:30) { y[i] ~ dnorm(level + slope[1 + step(i - k - 0.5)] * (x[i] - x[k]), 1) }"""
    offsets, weights = x - x[:, None], (x > 2) * (x < 27) * 1.0
    designs = 1000 * np.stack([np.ones_like(offsets), offsets.clip(max=0), offsets.clip(min=0)], axis=-1)
    log_weights = np.where(weights, compute_linear_evidence(y, designs, 1.0), -np.inf)
    return model, {"x": x, "y": y, "weights": weights}, {"k": Marginal.from_log_weights(x + 1, log_weights)}


FAMILIES = [
    make_nonlinear_mean,
    make_prior_conflict,
    make_curve_regression,
    make_product,
    make_occupancy,
    make_sparse_trial,
    make_variance_component,
    make_variable_selection,
    make_thinned_count,
    make_weighted_total,
    make_change_point,
    make_broken_stick,
]


def get_family(seed):
    return FAMILIES[seed % len(FAMILIES)]


def generate_problem(seed):
    body, data, marginals = get_family(seed)(np.random.default_rng(seed))
    return Problem(f"model {{\n{body}\n}}", data, marginals)
