"""Tests each kind of operation against PyMC's log density and against finite differences."""

import numpy as np
import pytest

from tests.native.models import build_source, compile_body, compile_pymc_logp, estimate_gradient

rng = np.random.default_rng(0)
DATA = {
    "g": rng.integers(0, 5, 203),
    "h": rng.integers(0, 3, 203),
    "t": rng.normal(size=203),
    "y": rng.integers(0, 2, 203).astype(float),
    "X": rng.normal(size=(203, 3)),
}
RANDOM_EFFECTS_BODY = """
a = pm.Normal("a", 0, tau=pm.Gamma("tau", 2, 3), shape=5)
eta = a[d["g"]] + pm.Normal("b") * d["t"]
"""
MODELS = {
    "logit": RANDOM_EFFECTS_BODY + 'pm.Bernoulli("o", p=pt.sigmoid(eta), observed=d["y"])',
    "gathered logit": RANDOM_EFFECTS_BODY
    + 'pm.Binomial("o", 3, d["y"] * pt.sigmoid(eta)[d["h"]], observed=d["y"] * d["h"])',
    "probit": RANDOM_EFFECTS_BODY + 'pm.Bernoulli("o", p=0.5 * pt.erfc(-eta / np.sqrt(2)), observed=d["y"])',
    "erf probit": RANDOM_EFFECTS_BODY + 'pm.Bernoulli("o", p=0.5 * (1 + pt.erf(eta / np.sqrt(2))), observed=d["y"])',
    "cloglog": RANDOM_EFFECTS_BODY + 'pm.Bernoulli("o", p=1 - pt.exp(-pt.exp(eta / 3)), observed=d["y"])',
    "counts": RANDOM_EFFECTS_BODY
    + """
pm.Poisson("o", pt.exp(eta) * (1 + d["y"]), observed=d["g"])
pm.NegativeBinomial("n", mu=pt.exp(eta), alpha=pm.Exponential("r", 1), observed=d["g"])
""",
    "weibull": RANDOM_EFFECTS_BODY
    + """
r = pm.Uniform("r", 0.5, 3)
pm.Weibull("o", r, pt.exp(eta) ** (-1 / r), observed=abs(d["t"]))
""",
    "regression": 'pm.StudentT("o", pm.Gamma("k", 2, 1), d["X"] @ pm.Normal("b", shape=3), observed=d["t"])',
    "categories": RANDOM_EFFECTS_BODY
    + """
q = pt.sigmoid(pt.sort(pm.Normal("cut", shape=2)) - eta[:, None])
p = pt.concatenate([q[:, :1], q[:, 1:] - q[:, :-1], 1 - q[:, 1:]], axis=1)
pm.Categorical("o", p, observed=d["h"])
pm.Multinomial("m", 5, pm.Dirichlet("w", np.ones(3), shape=(2, 3)), observed=[[1, 2, 2], [0, 5, 0]])
""",
    "mixture": """
mu = pm.Normal("mu", shape=3)
table = pt.log(pm.Dirichlet("w", np.ones(3))) + pm.logp(pm.Normal.dist(mu, 1), d["t"][:, None])
pm.Potential("o", pt.logsumexp(table, axis=1) + pt.logaddexp(table[:, 0], table[:, 2]))
""",
    "wishart": """
W = pm.Wishart("W", nu=4, V=np.eye(3))
pm.MvNormal("x", np.zeros(3), tau=W, shape=(5, 3))
pm.MvStudentT("s", nu=3, mu=np.zeros(3), scale=W, observed=d["X"])
""",
    "kriging": """
K = pt.exp(-abs(d["t"][:20, None] - d["t"][:20]) * pm.Gamma("phi", 2, 1)) + 0.1 * np.eye(20)
x = pm.MvNormal("x", np.zeros(20), cov=K)
pm.Potential("o", pt.linalg.slogdet(K)[1] + (pt.linalg.inv(K) @ x)[0] + (K @ K).mean())
""",
    "solves": """
A = pm.Normal("A", shape=(2, 3, 3)) + np.eye(3)[::-1] * 3
S, b = A @ A.mT, pm.Normal("b", shape=(3, 2))
U = pt.linalg.cholesky(S, lower=False)
parts = [
    pt.linalg.solve(A, b), pt.linalg.solve(S, b, assume_a="pos"), pt.linalg.det(A), pt.linalg.cho_solve((U, False), b),
    pt.linalg.solve_triangular(U, b), pt.linalg.solve_triangular(A, b[:, 0], lower=True, unit_diagonal=True, b_ndim=1),
]
pm.Potential("o", sum(pt.sin(part).sum() for part in parts))
""",
    "bounds": """
low = pm.Normal("low")
pm.TruncatedNormal("x", 0, 2, lower=low, upper=low + 3, shape=2)
pm.Truncated("k", pm.Gamma.dist(pm.Exponential("a", 1), 1), lower=1)
pm.Censored("o", pm.Beta.dist(model["a"], pm.Pareto("b", 2, 1)), 0.2, 0.7, observed=[0.2, 0.5, 0.7])
""",
    "indexing": """
x = pm.Normal("x", shape=(5, 4, 3))
g, h = d["g"], d["h"]
parts = [
    x[g, :, h], x[:, h, h], x[g[:6, None], h[:2]], x[::-1, 1::2], x.transpose(2, 0, 1).reshape((6, -1))[g], x[g[0], -1],
    x[1:, [0, 0, 3]][h], pt.diagonal(x, 0, 0, 1), pt.tile(x[0], (2, 3)), pt.repeat(x[0, 0], [1, 0, 2]), x[g - 5, 0, 0],
    x[:, 0].set(2.0), x[1:3].inc(x[0]), x[g, h, 0].inc(d["t"] * x[0, 0, 0]), x[g[:1]].set(x[1]), x[np.arange(5) > 2],
    pt.stack([x[0], x[2] ** 2, pt.ones((4, 3))], axis=1), x[:0], pt.tril(x[0]),
]
pm.Potential("o", sum(pt.sin(part.ravel() + pt.arange(part.size)).sum() for part in parts))
""",
    "reductions": """
x = pm.Normal("x", shape=(3, 11, 2))
parts = [f(x, axis=k) for f in (pt.sum, pt.prod, pt.max, pt.min, pt.logsumexp) for k in (0, 1, (0, 1), (0, 2), None)]
parts += [f(x, axis=k) for f in (pt.cumsum, pt.cumprod, pt.sort, pt.argsort, pt.argmax) for k in (0, 1)]
parts += [pt.all(x > -1, axis=0), pt.any(x > 1, axis=1), pt.special.softmax(x, axis=2), pt.sort(x.ravel())]
parts += [pt.searchsorted(np.linspace(-1, 1, 5), x.ravel())]
parts += [pt.searchsorted(np.linspace(-2, 2, n), pt.round(x), side) for n in (17, 32, 45) for side in ("left", "right")]
pm.Potential("o", sum(pt.sin(part.ravel() + pt.arange(part.size)).sum() for part in parts))
""",
    "functions": """
x, u, s = pm.Normal("x", shape=9), pm.Beta("u", 2, 2, shape=9), pm.LogNormal("s")
parts = [f(x) for f in (pt.cos, pt.tan, pt.arctan, pt.sinh, pt.cosh, pt.tanh, pt.arcsinh, pt.erf, pt.erfc, pt.erfcx)]
parts += [f(x) for f in (pt.expm1, pt.softplus, pt.gammaln, pt.gamma, pt.floor, pt.ceil, pt.round, pt.sign, pt.exp2)]
parts += [f(u) for f in (pt.arcsin, pt.arccos, pt.arctanh, pt.erfinv, pt.erfcinv, pt.log1p, pt.log2, pt.psi, pt.sqrt)]
parts += [x**3, u**-2, u**1.5, u**x, x ** d["h"][:9], x % u, x // u, pt.clip(x, -u, u)]
parts += [pt.arctan2(x, u), pt.log1mexp(-u)]
parts += [pt.gammainc(s, u), pt.gammaincc(s, u), pt.betainc(s, 2 * s, u), pt.gammaincinv(s, u), pt.betaincinv(s, s, u)]
pm.Potential("o", sum(pt.arctan(part).sum() for part in parts))
""",
    "recurrences": """
r, e = pm.Normal("r"), pm.Normal("e", shape=(200, 2))
for count in (4, 200):
    first, second = pytensor.scan(
        lambda shock, k, older, last, r: (pt.tanh((r * last + older[::-1]) / 3) + shock, last[k] * shock[0]),
        sequences=[e[:count], d["h"][:count] % 2],
        outputs_info=[{"initial": e[:2] * r, "taps": [-2, -1]}, None],
        non_sequences=[r],
        return_updates=False,
    )
    pm.Potential(f"o{count}", pt.sin(first).sum() + pt.cos(second).sum())
""",
    "discrete": """
z = pm.Categorical("z", [0.2, 0.3, 0.5], shape=203)
pm.Normal("o", pm.Normal("mu", shape=3)[z] * pm.Poisson("n", 3), observed=d["t"])
""",
    "no rule": """
A = pm.Normal("A", shape=(3, 3))
pm.Potential("o", pt.linalg.eigh(A @ A.T)[0][-1] + pt.polygamma(2, pt.exp(A[0])).sum() / 100)
""",
}


@pytest.mark.parametrize("name", MODELS)
def test_logp_matches_pymc_and_gradient_matches_finite_differences(name):
    density = compile_body(MODELS[name], DATA)
    assert bool(density.program.interpreted) == (name == "no rule")
    rng = np.random.default_rng(1)
    x = np.where(density.discrete_mask, rng.integers(0, 3, density.size), rng.normal(0, 0.6, density.size))
    logp, gradient = density.logp_grad(x)
    assert np.isfinite(logp)
    assert logp == pytest.approx(compile_pymc_logp(build_source(MODELS[name]), DATA)(x), rel=1e-11)
    assert gradient == pytest.approx(estimate_gradient(density, x), rel=1e-5, abs=1e-5)
    values = {name: value[0] for name, value in density.expand(x).items()}
    assert density.position(values) == pytest.approx(x)


def test_long_recurrences_work_on_data_and_in_support_bounds():
    body = """
    def decay(shocks, rate):
        return pytensor.scan(lambda e, last, r: r * last + e, shocks, [pt.zeros(())], rate, return_updates=False)
    r = pm.Normal("r")
    low = decay(d["t"], r)[-1] + decay(d["y"], pt.constant(0.5))[-1]
    pm.Uniform("x", low, low + 1)
    """
    density = compile_body(body, DATA)
    low = np.polyval(DATA["t"], 0.9) + np.polyval(DATA["y"], 0.5)
    assert density.expand(np.array([0.9, 0]))["x"] == pytest.approx(low + 0.5)
    assert density.position({"r": 0.9, "x": low + 0.5}) == pytest.approx([0.9, 0], abs=1e-9)
