"""Reference implementations of each distribution, from SciPy or from its definition."""

from itertools import combinations

import numpy as np
from scipy import integrate, linalg, special, stats


def build_finite_distribution(values, weights):
    values, index = np.unique(values, return_inverse=True)
    return stats.rv_discrete(values=(values, np.bincount(index, weights) / np.sum(weights)))


def build_categorical(weights):
    return build_finite_distribution(np.arange(1, len(weights) + 1), weights)


def build_hypergeometric(n1, n2, m, psi):
    x = np.arange(max(0, m - n2), min(n1, m) + 1)
    return build_finite_distribution(x, special.comb(n1, x) * special.comb(n2, m - x) * psi**x)


class NormalMixture:
    def __init__(self, mu, tau, weights):
        self.components, self.p = stats.norm(mu, tau**-0.5), weights / weights.sum()

    def logpdf(self, x):
        return np.log(self.components.pdf(x[:, None]) @ self.p)

    def cdf(self, x):
        return self.components.cdf(x[:, None]) @ self.p

    def mean(self):
        return self.components.mean() @ self.p

    def var(self):
        return (self.components.var() + self.components.mean() ** 2) @ self.p - self.mean() ** 2


SCALAR_ORACLES = {
    "dnorm-2": lambda mu, tau: stats.norm(mu, tau**-0.5),
    "dlnorm-2": lambda mu, tau: stats.lognorm(tau**-0.5, scale=np.exp(mu)),
    "dt-3": lambda mu, tau, k: stats.t(k, mu, tau**-0.5),
    "ddexp-2": lambda mu, tau: stats.laplace(mu, 1 / tau),
    "dlogis-2": lambda mu, tau: stats.logistic(mu, 1 / tau),
    "dunif-2": lambda a, b: stats.uniform(a, b - a),
    "dbeta-2": stats.beta,
    "dgamma-2": lambda r, rate: stats.gamma(r, scale=1 / rate),
    "dexp-1": lambda rate: stats.expon(scale=1 / rate),
    "dchisqr-1": stats.chi2,
    "dweib-2": lambda v, rate: stats.weibull_min(v, scale=rate ** (-1 / v)),
    "dpar-2": lambda a, c: stats.pareto(a, scale=c),
    "dgen.gamma-3": lambda r, rate, b: stats.gengamma(r, b, scale=1 / rate),
    "df-2": stats.f,
    "df-4": lambda n, m, mu, tau: stats.f(n, m, mu, tau**-0.5),
    "dscaled.gamma-2": lambda s, k: stats.f(k, 1, scale=s**-2),
    "dnchisqr-2": stats.ncx2,
    "dnt-3": lambda mu, tau, k: stats.nct(k, mu * tau**0.5, scale=tau**-0.5),
    "dgev-3": lambda mu, s, e: stats.genextreme(-e, mu, s),
    "dgpar-3": lambda mu, s, e: stats.genpareto(e, mu, s),
    "dweib3-3": lambda v, rate, x0: stats.weibull_min(v, x0, rate ** (-1 / v)),
    "dtriang-3": lambda a, b, c: stats.triang((b - a) / (c - a), a, c - a),
    "dtrap-4": lambda a, b, c, d: stats.trapezoid((b - a) / (d - a), (c - a) / (d - a), a, d - a),
    "dnormmix-3": NormalMixture,
    "dbern-1": stats.bernoulli,
    "dbin-2": lambda p, n: stats.binom(n, p),
    "dpois-1": stats.poisson,
    "dnegbin-2": lambda p, r: stats.nbinom(r, p),
    "dcat-1": build_categorical,
    "dbetabin-3": lambda a, b, n: stats.betabinom(n, a, b),
    "dhyper-4-jags": build_hypergeometric,
    "dhyper-4-winbugs": lambda n, m, total, psi: build_hypergeometric(n, total - n, m, psi),
    "dgeom0-1": lambda p: stats.geom(p, loc=-1),
    "dgeom1-1": stats.geom,
    "dzipf-1": stats.zipf,
    "dordered.logit-2": lambda mu, cuts: build_categorical(np.diff([0, *special.expit(cuts - mu), 1])),
    "dordered.probit-2": lambda mu, cuts: build_categorical(np.diff([0, *special.ndtr(cuts - mu), 1])),
    "dmstate-3": lambda s, t, q: build_categorical(linalg.expm(t * q)[int(s) - 1]),
    "dpick-3": lambda p, a, b: build_finite_distribution([a, b], [p, 1 - p]),
    "dpois.conv-1": lambda mu: stats.poisson(mu.sum()),
}


def compute_subset_logp(x, weights, k):
    total = sum(np.prod(selected_weights) for selected_weights in combinations(weights, int(k)))
    return np.log(np.prod(weights**x) / total)


def compute_scaled_wishart_logp(x, scale, k):
    """Marginalize each gamma variable separately: the Wishart density has one factor for each."""
    p, base = len(scale), 1 / (2 * k * np.diag(x))

    def compute_joint_logp(g):
        return stats.wishart.logpdf(x, k + p - 1, np.diag(1 / (2 * k * g)))

    def compute_log_factor(j):
        t = np.linspace(-14, 5, 77) + np.log((k + p) / (k * x[j, j] + scale[j] ** -2) / 2)
        conditional_logp = np.array(
            [compute_joint_logp(np.where(np.arange(p) == j, g, base)) for g in np.exp(t)]
        ) - compute_joint_logp(base)
        return np.log(
            integrate.trapezoid(
                np.exp(conditional_logp + t + stats.gamma.logpdf(np.exp(t), 0.5, scale=scale[j] ** 2)), t
            )
        )

    return compute_joint_logp(base) + sum(map(compute_log_factor, range(p)))


def compute_distances(x, y):
    return np.hypot(x[:, None] - x, y[:, None] - y)


def compute_disc_correlation(d, a):
    r = np.minimum(d / a, 1)
    return 2 / np.pi * (np.arccos(r) - r * np.sqrt(1 - r**2))


normal_logpdf = stats.multivariate_normal.logpdf
MULTIVARIATE_ORACLES = {
    "dmnorm": lambda x, mu, p: normal_logpdf(x, mu, linalg.inv(p)),
    "dmnorm.vcov": normal_logpdf,
    "dmt": lambda x, mu, p, k: stats.multivariate_t.logpdf(x, mu, linalg.inv(p), k),
    "dwish": lambda x, r, k: stats.wishart.logpdf(x, k, linalg.inv(r)),
    "dscaled.wishart": compute_scaled_wishart_logp,
    "ddirch": stats.dirichlet.logpdf,
    "dmulti": lambda x, w, n: stats.multinomial.logpmf(x, n, w / w.sum()),
    "dsample": compute_subset_logp,
    "spatial.exp": lambda v, mu, x, y, tau, phi, kappa: normal_logpdf(
        v, mu, np.exp(-((phi * compute_distances(x, y)) ** kappa)) / tau
    ),
    "spatial.disc": lambda v, mu, x, y, tau, a: normal_logpdf(
        v, mu, compute_disc_correlation(compute_distances(x, y), a) / tau
    ),
}
