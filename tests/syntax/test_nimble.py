"""NIMBLE code has the meaning that NIMBLE gives it. Expected values come from SciPy and closed forms."""

import numpy as np
import pytest
from scipy import stats

import bugs2pymc
from bugs2pymc import library, semantics
from bugs2pymc.errors import BugsError, Source
from bugs2pymc.library import find_distribution
from bugs2pymc.library.domains import REAL_LINE
from bugs2pymc.semantics.monitors import select_monitors
from bugs2pymc.syntax import nimble_calls, parse_program
from bugs2pymc.syntax.nimble import REAL_LINE_DISTRIBUTIONS
from bugs2pymc.syntax.nimble_calls import DISTRIBUTIONS
from bugs2pymc.syntax.tree import Stochastic
from bugs2pymc.syntax.walk import walk_tree

PATH_MAP = {"adj": [2, 1, 3, 2], "num": [1, 2, 1]}
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])


def load_nimble(body, data=None, inits=None):
    return semantics.load_model(f"code <- nimbleCode({{\n{body}\n}})", data, inits)


def parse_nimble(body):
    return parse_program(Source("model.R", f"nimbleCode({{ {body} }})")).model


def parse_bugs(body):
    return parse_program(Source("model.bug", f"model {{ {body} }}")).model


def get_constant(model, name):
    return model.graph.arrays[name].known_values.squeeze()


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [
        ("dnorm(1, 4)", stats.norm(1, 0.5)),
        ("dnorm(sd = 3, 1)", stats.norm(1, 3)),
        ("dnorm(mean = 1, var = 9)", stats.norm(1, 3)),
        ("dlnorm(1, sd = 3)", stats.lognorm(3, scale=np.e)),
        ("dlnorm(1, varlog = 9)", stats.lognorm(3, scale=np.e)),
        ("dt(1, sigma = 3, df = 5)", stats.t(5, 1, 3)),
        ("dt(1, sigma2 = 9, df = 5)", stats.t(5, 1, 3)),
        ("dgamma(2, scale = 3)", stats.gamma(2, scale=3)),
        ("dgamma(mean = 6, sd = 2)", stats.gamma(9, scale=2 / 3)),
        ("dbeta(mean = 0.25, sd = sqrt(3 / 80))", stats.beta(1, 3)),
        ("dexp(scale = 3)", stats.expon(scale=3)),
        ("dlaplace(1, scale = 3)", stats.laplace(1, 3)),
        ("ddexp(1, var = 18)", stats.laplace(1, 3)),
        ("dlogis(1, scale = 3)", stats.logistic(1, 3)),
        ("dunif(mean = 1, sd = sqrt(3))", stats.uniform(-2, 6)),
        ("dweibull(2, scale = 3)", stats.weibull_min(2, scale=3)),
        ("dweib(2, rate = 4)", stats.weibull_min(2, scale=0.25)),
    ],
)
def test_parameterization_has_the_reference_density(distribution, reference):
    model = load_nimble(f"y ~ {distribution}\nvalue <- density(y, 0.4)")
    assert get_constant(model, "value") == pytest.approx(reference.pdf(0.4))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("pnorm(1, 0, 2)", stats.norm.cdf(0.5)),
        ("qnorm(0.9)", stats.norm.ppf(0.9)),
        ("dnorm(1, sd = 2, log = TRUE)", stats.norm.logpdf(1, 0, 2)),
        ("dbinom(2, 5, 0.3)", stats.binom.pmf(2, 5, 0.3)),
        ("pnbinom(2, 5, 0.3)", stats.nbinom.cdf(2, 5, 0.3)),
        ("pweibull(1, 2, 3)", stats.weibull_min.cdf(1, 2, scale=3)),
        ("plogis(1, 0, 2) + pt(1, 3)", stats.logistic.cdf(0.5) + stats.t.cdf(1, 3)),
        ("c(floor(-1.5), floor(2), ceiling(1.5), -7 %% 3, cube(2L))", [-2, 2, 2, 2, 8]),
        ("c(1 < 2 & 2 < 1, 1 < 2 | FALSE)", [0, 1]),
        ("pmax(v[1:2], 2.5)", [2.5, 3]),
        ("(v[1:2] %*% v[1:2])[1, 1] + var(v[1:2])", 12),
        ("(t(v[1:2]) %*% S[1:2, 1:2] %*% v[1:2])[1, 1]", 14),
        ("(S[1:2, 1:2] %*% v[1:2])[, 1]", [3.5, 3.5]),
        ("3 * diag(2)", [[3, 0], [0, 3]]),
    ],
)
def test_function_has_its_r_value(expression, expected):
    model = load_nimble(f"value <- {expression}", {"v": [1, 3], "S": COVARIANCE})
    np.testing.assert_allclose(get_constant(model, "value"), expected)


@pytest.mark.parametrize(
    ("nimble_text", "bugs_text"),
    [
        ("y ~ T(dnorm(0, sd = s), 0, )", "y ~ dnorm(0, 1 / s^2) T(0,)"),
        ("y ~ T(dexp(1), -Inf, b)", "y ~ dexp(1) T(, b)"),
        ("y ~ I(dexp(1), a, Inf)", "y ~ dexp(1) T(a,)"),
        ("y ~ dhalfflat()", "y ~ dflat() T(0,)"),
        ("y ~ dbinom(size = n, prob = p)", "y ~ dbin(p, n)"),
        ("for (i in 1:2) for (j in 1:2) y[i, j] <- 1", "for (i in 1:2) { for (j in 1:2) { y[i, j] <- 1 } }"),
        ("y[] ~ dmnorm(m[], cov = S[,])", "y[] ~ dmnorm.vcov(m[], S[,])"),
        ("y[] ~ dmnorm(m[], cholesky = U, prec_param = 0)", "y[] ~ dmnorm.vcov(m[], t(U) %*% U)"),
        ("W ~ dwish(S = V, df = 3)", "W ~ dwish(inverse(V), 3)"),
        ("W ~ dinvwish(V, 3)", "W.inverse ~ dwish(V, 3) W <- inverse(W.inverse)"),
        ("v ~ T(dinvgamma(2, 3), 0, 4)", "v.inverse ~ dgamma(2, 3) T(1 / 4,) v <- 1 / v.inverse"),
        ("M[1:2, k, 1:2] <- matrix(c(a, b, c, d), 2)", "M[1,k,1] <- a M[1,k,2] <- c M[2,k,1] <- b M[2,k,2] <- d"),
        ("M[1:1, 1:2] <- matrix(c(a, b), ncol = 2, byrow = TRUE)", "M[1, 1] <- a M[1, 2] <- b"),
    ],
)
def test_statement_parses_as_its_bugs_equivalent(nimble_text, bugs_text):
    assert parse_nimble(nimble_text) == parse_bugs(bugs_text)


@pytest.mark.parametrize(("flag", "expected_name"), [(1, "dnorm"), (0, "dexp")])
def test_conditional_defines_one_branch(flag, expected_name):
    model = load_nimble("if (flag) { y ~ dnorm(0, 1) } else if (flag == 0) y ~ dexp(1)", {"flag": flag})
    assert [statement.syntax_node.dist.name for statement in model.graph.statements] == [expected_name]


def test_default_monitors_omit_auxiliary_nodes():
    model = load_nimble("S[1:2, 1:2] ~ dinvwish(diag(2), 4)\ny[1:2] ~ dmnorm(m, cov = S)", {"y": [1, 2], "m": [0, 0]})
    assert list(select_monitors(model.graph)) == ["S"]


def test_every_form_names_a_library_entry():
    for name, signature in nimble_calls.DISTRIBUTIONS.items():
        for form in signature.forms:
            parsed_form = parse_bugs(f"y <- {form}")[0].value
            names = {node.name for node in walk_tree(parsed_form) if hasattr(node, "indices")}
            statements = parse_nimble(f"y ~ {name}({', '.join(f'{item} = {item}' for item in names)})")
            for call in (statement.dist for statement in statements if isinstance(statement, Stochastic)):
                assert len(library.find_distribution(call.name, len(call.args)).params) == len(call.args)


def test_constraint_and_car_prior_give_the_exact_posterior(tmp_path):
    text = """nimbleCode({
      s[1:3] ~ dcar_normal(adj[1:4], num = num[1:3], tau = 2)
      for (i in 1:3) y[i] ~ dnorm(s[i], sd = 1)
      a ~ dnorm(0, sd = 1)
      b ~ dnorm(0, sd = 1)
      is_ordered ~ dconstraint(a < b)
    })"""
    y = np.array([4.0, 5.0, 9.0])
    with pytest.warns(UserWarning, match=r"initial value for s\[1\] is ignored"):
        bugs2pymc.sample(
            text, PATH_MAP | {"y": y, "is_ordered": 1}, inits={"s": y}, monitor="s,b", seed=1, out=tmp_path / "fit.nc"
        )
    precision = np.eye(3) + 2 * np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]])
    means = bugs2pymc.load(tmp_path / "fit.nc").summary()["mean"]
    np.testing.assert_allclose(means, [*np.linalg.solve(precision, y), 1 / np.sqrt(np.pi)], atol=0.1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y ~ dnorm(0, 1, sd = 2)", r"dnorm cannot be defined by .*\(mean, tau\) or \(mean, sd\)"),
        ("y ~ dgamma(1, s = 2)", "cannot read the argument s of dgamma"),
        ("y ~ dHMM(init = 1)", "dHMM is not one of NIMBLE's own.*nimbleFunction"),
        ("y <- expcov(1, 2)", "no function called expcov.*nimbleFunction"),
        ("y ~ dCRP(1, 3)", "NIMBLE's dCRP is not supported"),
        ("y ~ dnorm(0, sd = s)\ns ~ dflat()", "s is a standard deviation"),
        ("y <- (S[1:2, 1:2] %*% S[1:2, 1:2])[1, 1]", "only a name can be indexed"),
        ("y[1:2, 1:3] <- matrix(c(1, 2, 3, 4), 2)", r"matrix\(\) is supported only"),
        ("s[1:3] ~ dcar_normal(adj[1:2], num = num[1:3], tau = 1, zero_mean = 1)", "this one has 2 components"),
        ("y <- " + "floor(" * 20 + "1" + ")" * 20, "more than 10,000 terms"),
    ],
)
def test_unsupported_code_is_refused_by_name(body, message):
    with pytest.raises(BugsError, match=f"(?s){message}"):
        load_nimble(body, {"adj": [2, 1], "num": [1, 1, 0]})


def test_named_argument_in_plain_bugs_lists_the_parameters():
    with pytest.raises(BugsError, match=r"write dgamma\(shape, rate\): Gamma with mean shape / rate"):
        semantics.load_model("model { y ~ dgamma(1, scale = 2) }")


def test_dgeom_counts_trials_from_one():
    model = semantics.load_model("model { y ~ dgeom(0.3) value <- density(y, 2) }")
    assert get_constant(model, "value") == pytest.approx(stats.geom.pmf(2, 0.3))


def test_real_line_distributions_agree_with_the_library():
    entries = {name: entry for name in DISTRIBUTIONS if (entry := find_distribution(name)) and not entry.out_dims}
    expected = {name for name, entry in entries.items() if entry.support == REAL_LINE and not entry.is_discrete}
    assert set(REAL_LINE_DISTRIBUTIONS) == expected
