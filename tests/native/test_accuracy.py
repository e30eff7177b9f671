"""Tests the vector functions against SciPy, and the rewrites at values where the naive formulas are unstable."""

import numpy as np
import pytest
from scipy import special

from bugs2pymc.errors import BugsError
from tests.native.models import compile_body

rng = np.random.default_rng(0)
MAGNITUDES = np.concatenate([10 ** rng.uniform(-20, 3, 2000), rng.uniform(0, 12, 2000), [1e-300, 1e-310, 1e100, 1e300]])
POINTS = np.concatenate([MAGNITUDES, -MAGNITUDES, [0, 1, 2, -1, -2, 709.7, 709.8, np.inf, -np.inf, np.nan]])
FUNCTIONS = {  # the expression, its reference, and the absolute error allowed near its roots
    "pt.exp(x)": (np.exp, 1e-307),
    "pt.expm1(x)": (np.expm1, 0),
    "pt.log(x)": (np.log, 0),
    "pt.log1p(x)": (np.log1p, 0),
    "pt.sigmoid(x)": (special.expit, 1e-307),
    "pt.log(pt.sigmoid(x))": (special.log_expit, 1e-307),
    "pt.log(1 - 1 / (1 + pt.exp(-x)))": (lambda x: special.log_expit(-x), 1e-307),
    "pt.log(pt.exp(x) / (1 + pt.exp(x)))": (special.log_expit, 1e-307),
    "pt.erfcx(abs(x))": (lambda x: special.erfcx(abs(x)), 1e-150),
    "pt.log(0.5 * pt.erfc(abs(x) / np.sqrt(2)))": (lambda x: special.log_ndtr(-abs(x)), 0),
    "pt.log(1 - 0.5 * pt.erfc(-x / np.sqrt(2)))": (lambda x: special.log_ndtr(-x), 2e-16),
    "pt.log(1 - pt.exp(-abs(x)))": (lambda x: np.log(-np.expm1(-abs(x))), 2e-16),
    "pt.gammaln(abs(x))": (lambda x: special.gammaln(abs(x)), 1e-14),
    "pt.psi(abs(x) + 1e-30)": (lambda x: special.digamma(abs(x) + 1e-30), 1e-15),
}


@pytest.mark.parametrize("shape", [(), (5,), (501,)])
def test_vector_functions_match_scipy_to_near_machine_precision(shape):
    lines = [f"pm.Deterministic({expression!r}.replace('/', '|'), {expression})" for expression in FUNCTIONS]
    names = [expression.replace("/", "|") for expression in FUNCTIONS]
    density = compile_body("\n".join([f"x = pm.Flat('x', shape={shape})", *lines]), outputs=names)
    x = np.resize(POINTS, (-(-len(POINTS) // density.size), density.size))
    values = density.expand(x)
    for name, (reference, absolute_tolerance) in zip(names, FUNCTIONS.values(), strict=True):
        with np.errstate(all="ignore"):
            expected = reference(x)
        comparison_mask = abs(x) != 1e-310 if "gammaln" in name else slice(None)  # SciPy overflows at 1e-310
        np.testing.assert_allclose(
            values[name][comparison_mask], expected[comparison_mask], rtol=3e-15, atol=absolute_tolerance, err_msg=name
        )


def test_inverse_link_gradients_are_accurate_in_far_tails():
    density = compile_body(
        """
        x = pm.Flat("x", shape=3)
        p = pt.concatenate([pt.sigmoid(x[:1]), 0.5 * pt.erfc(-x[1:2] / np.sqrt(2)), 1 - pt.exp(-pt.exp(x[2:]))])
        pm.Bernoulli("y", p=p[d["k"]], observed=d["zeros"])
        """,
        {"k": np.array([2, 0, 1]), "zeros": np.zeros(3)},
    )
    logp, gradient = density.logp_grad(np.array([900.0, 50.0, 7.0]))
    assert logp == pytest.approx(-900 + special.log_ndtr(-50) - np.exp(7), rel=1e-14)
    assert gradient == pytest.approx([-1, -np.sqrt(2 / np.pi) / special.erfcx(50 / np.sqrt(2)), -np.exp(7)])


def test_zero_probability_states_and_untaken_branches_do_not_affect_gradient():
    density = compile_body(
        """
        x = pm.Flat("x")
        pm.Potential("states", pt.logsumexp(pt.log(d["weights"] * x) + pt.sqrt(d["weights"] * x)))
        pm.Potential("branch", pt.switch(x > 0, x, pt.log(-x)))
        pm.Potential("nothing", d["weights"][0] * pt.log(x - x))
        pm.Potential("empty", pt.exp(pt.logsumexp(pt.log(d["weights"][:2] * x))))
        """,
        {"weights": np.array([0.0, 0.0, 1.0])},
    )
    logp, gradient = density.logp_grad(np.array([4.0]))
    assert (logp, gradient[0]) == pytest.approx((np.log(4) + 2 + 4, 1 / 4 + 1 / 4 + 1))


def test_integer_arithmetic_is_exact():
    body = 'k = pm.Poisson("k", 3, shape=2)\npm.Deterministic("q", pt.concatenate([pt.floor(k / d["n"]), 3.0**k]))'
    density = compile_body(body, {"n": np.array(49.0)}, ["q"])
    assert density.expand(np.array([49.0, 5.0]))["q"].tolist() == [[1, 0, 3.0**49, 243]]


@pytest.mark.parametrize("k", [-1, 3, 1e9, -1e30, np.nan])
def test_out_of_bounds_index_gives_zero_density(k):
    body = 'k = pm.Flat("k", shape=2)\npm.Potential("p", pm.Deterministic("q", d["a"][k.astype("int64")]))'
    density = compile_body(body, {"a": np.array([1.0, 2, 4])}, ["q"])
    assert density.logp_grad(np.array([2.0, 0]))[0] == 5
    assert density.logp_grad(np.array([2.0, k]))[0] == -np.inf
    np.testing.assert_array_equal(density.expand(np.array([2.0, k]))["q"], [[4, np.nan]])


@pytest.mark.parametrize(
    "body",
    [
        'pm.Normal("y", 0, tau=x, observed=1.0)',
        'pm.MvNormal("y", np.zeros(2), cov=x * np.eye(2), observed=np.ones(2))',
        'pm.MvNormal("y", np.zeros(20), tau=x * np.eye(20), observed=np.ones(20))',
        'pm.Potential("y", pt.sqrt(x))',
    ],
)
def test_invalid_parameters_give_zero_density(body):
    logp, _ = compile_body('x = pm.Flat("x")\n' + body).logp_grad(np.array([[1.0], [-1.0], [2.0]]))
    assert np.isfinite(logp[[0, 2]]).all()
    assert logp[1] == -np.inf


def test_deep_expression_chains_compile():
    density = compile_body(
        """
        x = pm.Flat("x", shape=3)
        product, doubled = pt.exp(x[0]), x
        for k in range(400):
            product = product * pt.exp(x[0] / 400)
        for k in range(40):
            moved = doubled[d["k"]]
            doubled = (moved + moved) * 0.5
        pm.Potential("p", pt.log(product) + doubled.sum())
        """,
        {"k": np.array([1, 2, 0])},
    )
    logp, gradient = density.logp_grad(np.array([1.0, 2, 3]))
    assert [logp, *gradient] == pytest.approx([8, 3, 1, 1])


def test_position_dependent_array_length_raises():
    with pytest.raises(BugsError, match="length depends on an unknown"):
        compile_body('pm.Potential("p", pt.arange(pm.Poisson("n", 3)).sum())')


def test_duplicated_odds_expression_keeps_probability_at_most_one():
    body = """
    b = pm.Flat("b")
    pm.Bernoulli("y", pt.exp(b * d["x"]) / (1 + pt.exp(b * d["same"])), observed=np.ones(20))
    """
    x, b = np.linspace(0.1, 2, 20), np.arange(1.0, 900)[:, None]
    logp, _ = compile_body(body, {"x": x, "same": x.copy()}).logp_grad(b)
    np.testing.assert_allclose(logp, special.log_expit(b * x).sum(axis=1), atol=1e-11)
