"""Functions: reference values, and each entry's PyMC implementation against its NumPy implementation."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

from bugs2pymc import library
from bugs2pymc.library import find_distribution, find_function
from bugs2pymc.library.code import make_literal
from bugs2pymc.library.registry import FUNCTIONS
from tests.library.support import (
    SCALAR_DISTRIBUTIONS,
    draw_valid_params,
    evaluate_graph,
    execute_code,
    format_test_id,
    make_argument_names,
)

V = [3, 1, 2, 1]
S = np.array([[2.0, 0.5], [0.5, 1.0]])
Q = np.array([[-30.0, 30, 0], [0.1, -0.3, 0.2], [0, 0, 0]])


def evaluate_in_numpy_and_pymc(entry, *args):
    code = execute_code(entry.emitter(*make_argument_names(len(args))), *args)
    assert code.dtype == "float64"
    return entry.evaluate_numpy(*args), evaluate_graph([code])[0]


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("round", [[0.5, 2.5, -0.5, -1.5]], [1, 3, 0, -1]),
        ("trunc", [-1.7], -1),
        ("step", [[-1e-9, 0]], [0, 1]),
        ("equals", [0.1 + 0.2, 0.3], 1),
        ("==", [0.1 + 0.2, 0.3], 0),
        ("^", [[0, -2], [0, 3]], [1, -8]),
        ("&&", [[2, 0], -1], [1, 0]),
        ("ifelse", [[2, 0], 5, 7], [5, 7]),
        ("phi", [-20], stats.norm.cdf(-20)),
        ("probit", [[0, 0.975]], [-np.inf, stats.norm.ppf(0.975)]),
        ("cloglog", [0.3], np.log(-np.log(0.7))),
        ("icloglog", [-50], np.exp(-50)),
        ("logfact", [4], np.log(24)),
        ("gammap", [2, 1.5], stats.gamma.cdf(1.5, 2)),
        ("dround", [[0.125, 1250], [2, -2]], [0.12, 1200]),
        ("dinterval", [[1, 1.5, 9], [1, 2]], [0, 1, 2]),
        ("sd", [V], np.std(V, ddof=1)),
        ("rank", [V], [4, 1, 3, 2]),
        ("order", [V], [2, 4, 3, 1]),
        ("rank", [V, 2], 2),
        ("ranked", [V, 3], 2),
        ("interp.lin", [[-1, 0.5, 2, 9], [0, 1, 3], [5, 7, 3]], [5, 6, 5, 3]),
        ("interp.lin", [[0.5], [0, 3, 1], [5, 7, 3]], [np.nan]),
        ("c", [[[1], [2]], [3, 4]], [[1, 3, 4], [2, 3, 4]]),
        ("inverse", [S], linalg.inv(S)),
        ("logdet", [S], np.log(1.75)),
        ("eigen.vals", [S], linalg.eigvalsh(S)),
        ("mexp", [Q], linalg.expm(Q)),
        ("logsumexp", [[[-np.inf, -np.inf], [800, 800]]], [-np.inf, 800 + np.log(2)]),
        ("pnorm", [1, 0, 4], stats.norm.cdf(2)),
        ("pdexp", [1, 0, 2], stats.laplace.cdf(2)),
        ("pexp", [1, 2], stats.expon.cdf(2)),
        ("dbin", [2, 0.3, 5], stats.binom.pmf(2, 5, 0.3)),
        ("dev.pois", [2, 3], -2 * stats.poisson.logpmf(2, 3)),
        ("logdensity.mnorm.vcov", [[1, 2], [0, 0], S], stats.multivariate_normal.logpdf([1, 2], cov=S)),
    ],
)
def test_functions_match_reference_values(name, args, expected):
    assert_allclose(evaluate_in_numpy_and_pymc(find_function(name, len(args)), *args), [expected] * 2, rtol=1e-10)


@pytest.mark.parametrize(
    "entry", [e for e in FUNCTIONS.list_entries() if not e.name.endswith(".bound")], ids=format_test_id
)
def test_numpy_and_pymc_agree_over_batch_axes(entry):
    rng = np.random.default_rng(1)
    args = [rng.uniform(0.1, 0.9, (2, 1 + k % 2, *(3 for _ in dims))) for k, dims in enumerate(entry.arg_dims)]
    args = [a @ a.mT + np.eye(3) if len(dims) == 2 else a for a, dims in zip(args, entry.arg_dims, strict=True)]
    if entry.name in ("arccosh", "rank", "ranked"):
        args[-1] = np.ceil(3 * args[-1])
    if entry.name == "inverse.element":
        args[1:] = np.ceil(3 * args[1]), np.ceil(3 * args[2])
    if entry.name == "interp.lin":
        args[1].sort()
    numpy_value, pymc_value = evaluate_in_numpy_and_pymc(entry, *args)
    assert np.isfinite(numpy_value).all()
    assert_allclose(pymc_value, numpy_value, rtol=1e-10)
    assert_allclose(numpy_value[1, 0], entry.evaluate_numpy(*(arg[1, 0] for arg in args)))
    if entry.integrality != "never":
        integer_result = entry.evaluate_numpy(*(args if entry.integrality == "always" else list(map(np.ceil, args))))
        assert (integer_result == np.round(integer_result)).all()


SEARCHED_QUANTILE_NAMES = {"dbin", "dnchisqr"}  # one per search method, because these graphs are large


@pytest.mark.parametrize(
    "dist",
    [d for d in SCALAR_DISTRIBUTIONS if (d.formulas and d.formulas.quantile) or d.name in SEARCHED_QUANTILE_NAMES],
    ids=format_test_id,
)
def test_quantile_functions_agree(dist):
    params = draw_valid_params(dist, np.random.default_rng(2), 3)
    entry = find_function(f"q{dist.name[1:]}", 1 + dist.arity)
    assert_allclose(*evaluate_in_numpy_and_pymc(entry, [0.02, 0.55, 0.99], *params), rtol=1e-8)


def test_zero_times_log_zero_is_zero():
    multiply, (a, b) = find_function("*"), make_argument_names(2)
    assert multiply.evaluate_numpy(0, [np.inf, np.nan]).tolist() == [0, 0]
    assert evaluate_graph([execute_code(multiply.emitter(a, find_function("log").emitter(b)), [0, 2], [0, 1])])[
        0
    ].tolist() == [0, 0]


def test_indicators_add_as_numbers():
    step = find_function("step").emitter(make_literal(1.0))
    assert evaluate_graph([execute_code(find_function("+").emitter(step, step))]) == [2]


@pytest.mark.filterwarnings("error")
def test_invalid_arguments_give_nan_without_warnings():
    for name, args in (
        ("log", [-1]),
        ("loggam", [-0.5]),
        ("logdet", [-S]),
        ("dnorm", [0, 0, -1]),
        ("qbeta", [2, 1, 1]),
    ):
        assert np.isnan(find_function(name, len(args)).evaluate_numpy(*args))


def test_lookup_resolves_alias_arity_and_dialect():
    assert find_distribution("dbinom") is find_distribution("dbin") and find_distribution("dnothing") is None
    assert [find_distribution("df", arity).arity for arity in (2, 4, 3)] == [2, 4, 2]
    assert find_function("trunc", 1, "winbugs").evaluate_numpy(-1.7) == -2
    assert library.describe_dialect_difference("dhyper", 4) and library.describe_dialect_difference("phyper", 5)
    assert library.describe_dialect_difference("rank", 2) is None
    public_names = {*library.list_distribution_names(), *library.list_function_names()}
    assert not public_names & {"pmax", "dflat.whole", "+", *library.UNSUPPORTED_NAMES, *library.FOREIGN_ALIASES}
    suggested_names = {re.search(r"[\w.]+(?=\(|$)", suggestion)[0] for suggestion in library.FOREIGN_ALIASES.values()}
    assert suggested_names <= public_names | {"t"}
