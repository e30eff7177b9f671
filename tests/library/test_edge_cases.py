"""Far tails, degenerate parameters and cases in which PyMC's own distributions are silently wrong."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from bugs2pymc.library import find_distribution
from bugs2pymc.library.code import make_literal
from tests.library.support import emit_variable, evaluate_graph, execute_code, make_argument_names

INF = np.inf
FAR_TAIL_CASES = [
    ("dnorm", (1, 4), 30, INF),
    ("dnorm", (1, 4), -41, -40),
    ("dgamma", (2.5, 1), 60, INF),
    ("dgamma", (2.5, 1), 900, 901),
    ("dgamma", (3000, 1), 6000, INF),
    ("dgamma", (3000, 1), 0, 1000),
    ("dweib", (2, 1), 30, INF),
    ("dexp", (2,), 1000, INF),
    ("dlnorm", (0, 400), 20, INF),
    ("dt", (0, 1, 2000), 80, INF),
    ("dbeta", (900, 700), 0, 0.05),
    ("dbeta", (900, 700), 0.97, 1),
    ("dlogis", (0, 1), 900, 902),
    ("ddexp", (0, 1), -INF, -900),
    ("dnchisqr", (3, 500), 4000, INF),
    ("dnt", (2, 1, 30), -INF, -6),
    ("dgev", (0, 1, 0), 800, INF),
    ("dpois", (3,), 300, INF),
    ("dpois", (2000,), 0, 100),
    ("dbin", (0.01, 1000), 500, INF),
    ("dnegbin", (0.6, 2.5), 2000, INF),
]


@pytest.mark.parametrize(("name", "params", "lower", "upper"), FAR_TAIL_CASES)
def test_mass_and_draws_are_accurate_in_far_tails(name, params, lower, upper):
    dist = find_distribution(name)
    if dist.is_discrete:
        expected = special.logsumexp(dist.log_density(np.arange(lower, min(upper, lower + 500) + 1), *params))
    else:
        max_logp = dist.log_density(np.array([bound for bound in (lower, upper) if np.isfinite(bound)]), *params).max()
        integral = integrate.quad(lambda x: np.exp(dist.log_density(x, *params) - max_logp), lower, upper, epsabs=0)[0]
        expected = max_logp + np.log(integral)
    low, high, *args = make_argument_names(2 + len(params))
    pymc_values = evaluate_graph([execute_code(dist.emit_log_mass(low, high, args), lower, upper, *params)])
    assert_allclose([dist.compute_log_mass(lower, upper, *params), *pymc_values], expected, rtol=1e-8)
    x = dist.draw_truncated(
        np.random.default_rng(1), np.full(3 if name == "dnt" else 100, float(lower)), upper, *params
    )
    assert ((x >= lower) & (x <= upper)).all()
    if not dist.is_discrete:
        assert stats.kstest(np.exp(dist.compute_log_mass(lower, x, *params) - expected), "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "params", "x", "expected"),
    [
        ("dnchisqr", (4, 1e6), 1.003e6, stats.ncx2.logpdf(1.003e6, 4, 1e6)),
        ("dnchisqr", (4, 0), 3, stats.chi2.logpdf(3, 4)),
        ("dnt", (25, 1, 3), 40, stats.nct.logpdf(40, 3, 25)),
        ("dnt", (0, 1, 0.3), 500, stats.t.logpdf(500, 0.3)),
        ("dhyper", (5e4, 8e4, 4e4, 1), 15300, stats.hypergeom.logpmf(15300, 130000, 50000, 40000)),
        ("dhyper", (300, 400, 250, 9), 190, stats.nchypergeom_fisher.logpmf(190, 700, 300, 250, 9)),
        ("dgev", (0, 1, 0), 1.5, stats.gumbel_r.logpdf(1.5)),
        ("dgpar", (0, 2, 0), 1.5, stats.expon.logpdf(1.5, scale=2)),
        ("dtriang", (0, 0, 2), 0.5, np.log(0.75)),
    ],
)
def test_series_are_accurate_for_extreme_parameters(name, params, x, expected):
    assert_allclose(find_distribution(name).log_density(x, *params), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("name", "params", "x", "expected"),
    [
        ("dpois", (0,), 0, 0),
        ("dpois", (0,), 1, -INF),
        ("dbin", (0, 5), 0, 0),
        ("dbin", (1, 5), 5, 0),
        ("dbin", (0.3, 0), 0, 0),
        ("dbern", (1.2,), 1, -INF),
        ("dnegbin", (0.3, 0), 0, 0),
        ("dnegbin", (0.3, 0), 1, -INF),
        ("dnegbin", (1, 2), 0, 0),
        ("dcat", ([0, 2, 6],), 2, np.log(0.25)),
        ("dcat", ([0, 2, 6],), 0, -INF),
        ("dcat", ([-1, -3],), 2, -INF),
        ("dcat", ([-1, 3],), 2, -INF),
        ("dmulti", ([0, 2, 6], 2), [0, 1, 1], np.log(2 * 0.25 * 0.75)),
        ("dmulti", ([1, 2], 0), [0, 0], 0),
        ("dmulti", ([-1, -2], 1), [0, 1], -INF),
        ("dpois.real", (2,), 1.5, 1.5 * np.log(2) - 2 - special.gammaln(2.5)),
        ("dbin.real", (0.5, 2.5), 1.5, np.log(2.5 * 0.5**2.5)),
        ("dwish", (np.eye(2), 2.5), np.eye(2), stats.wishart.logpdf(np.eye(2), 2.5, np.eye(2))),
        ("dloglik", (-3.5,), 0, -3.5),
        ("dinterval", (2, [1, 2, 3]), 1, 0),
        ("dinterval", (2.1, [1, 2, 3]), 1, -INF),
        ("dround", (1.26, 1), 1.3, 0),
        ("dround", (1.24, 1), 1.3, -INF),
        ("dsum", (0.1 + 0.2,), 0.3, 0),
        ("dsum", (4,), 3, -INF),
    ],
)
def test_degenerate_log_densities_in_numpy_and_pymc(name, params, x, expected):
    dist = find_distribution(name)
    value, *args = make_argument_names(1 + len(params))
    with pm.Model() as model:
        execute_code(emit_variable(dist, "x", args, observed=value), x, *params)
    assert_allclose([dist.log_density(x, *params), *evaluate_graph([model.logp()])], expected, atol=1e-12)


def test_fractional_bounds_on_counts_are_inclusive():
    assert_allclose(
        np.exp(find_distribution("dpois").compute_log_mass(0.5, 2.7, 3)), stats.poisson.pmf([1, 2], 3).sum()
    )


def test_integer_literals_do_not_overflow():
    with pm.Model() as model:
        execute_code(
            emit_variable(find_distribution("dbeta"), "x", [make_literal(100), make_literal(100)], observed=0.5)
        )
    assert_allclose(evaluate_graph([model.logp()]), stats.beta.logpdf(0.5, 100, 100), rtol=1e-4)


def test_vague_priors_stay_inside_their_support():
    rng, small_shape = np.random.default_rng(2), np.full(1000, 1e-3)
    for name in ("dgamma", "dbeta"):
        dist = find_distribution(name)
        for x in (
            dist.draw_values(rng, small_shape, small_shape),
            dist.compute_typical_value(small_shape, small_shape),
            dist.draw_truncated(rng, 0, 0.5, small_shape, small_shape),
        ):
            assert np.isfinite(dist.log_density(x, small_shape, small_shape)).all()


def test_flat_priors_are_flat_within_their_bounds():
    with pm.Model() as model:
        execute_code(
            emit_variable(
                find_distribution("dflat.whole"), "k", [], make_literal(2), make_literal(4), False, shape=(3,)
            )
        )
        execute_code(emit_variable(find_distribution("dflat"), "x", [], None, make_literal(4), True))
    assert [initial_value.tolist() for initial_value in model.initial_point().values()] == [[3, 3, 3], np.log(4 - 0)]
    k, x = evaluate_graph(model.logp(sum=False), dict(zip(model.value_vars, ([1, 2, 4], 0.7), strict=True)))
    assert k.tolist() == [-INF, 0, 0] and x == 0.7


@pytest.mark.parametrize(
    ("name", "params"), [("dweib", (2, 1)), ("dbin", (0.3, 12)), ("dordered.logit", (0, [-1, 1, 2]))]
)
def test_declared_variables_can_be_drawn(name, params):
    dist, args = find_distribution(name), [make_literal(param) for param in params]
    with pm.Model():
        codes = (
            emit_variable(dist, "x", args, shape=(200,)),
            emit_variable(dist, "y", args, make_literal(2), None, shape=(200,)),
        )
        x, y = pm.draw(execute_code(make_literal(codes)), random_seed=3)
    for draws, lower in ((x, -INF), (y, 2)):
        expected = dist.draw_truncated(np.random.default_rng(4), np.full(5000, lower), INF, *params)
        assert stats.ks_2samp(draws, expected, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize(("name", "params"), [("dt", (0, 1, 3)), ("ddexp", (0, 2)), ("dnorm", (0, 2))])
def test_log_mass_is_differentiable_at_the_location_parameter(name, params):
    dist, mu = find_distribution(name), pm.math.constant(0.0, dtype="float64").type()
    mass = execute_code(
        dist.emit_log_mass(make_literal(0.0), None, [make_argument_names(1)[0], *map(make_literal, params[1:])]),
        arg0=mu,
    )
    assert_allclose(pytensor.grad(mass, mu).eval({mu: 0.0}), 2 * np.exp(dist.log_density(0, *params)), rtol=1e-6)
