"""NIMBLE's parameterizations and function names, each with its BUGS equivalent."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Signature:
    """`parameter_names` are in NIMBLE's positional order. A call gives exactly the names that one of `forms` uses."""

    parameter_names: tuple[str, ...]
    forms: tuple[str, ...]


def _make_signature(parameter_names: str, *forms: str) -> Signature:
    return Signature(tuple(parameter_names.split()), forms)


# As in NIMBLE's distributions_inputList.R. `reciprocal`, `inverse` and `free.mean` define the node from another.
DISTRIBUTIONS = {
    "dbern": _make_signature("prob", "dbern(prob)"),
    "dbin": _make_signature("prob size", "dbin(prob, size)"),
    "dcat": _make_signature("prob", "dcat(prob)"),
    "dconstraint": _make_signature("cond", "dbern(cond)"),
    "dinterval": _make_signature("t c", "dinterval(t, c)"),
    "dnegbin": _make_signature("prob size", "dnegbin(prob, size)"),
    "dpois": _make_signature("lambda", "dpois(lambda)"),
    "dbeta": _make_signature(
        "shape1 shape2 mean sd",
        "dbeta(shape1, shape2)",
        "dbeta(mean * (mean * (1 - mean) / sd^2 - 1), (1 - mean) * (mean * (1 - mean) / sd^2 - 1))",
    ),
    "dchisq": _make_signature("df", "dchisqr(df)"),
    "ddexp": _make_signature(
        "location rate scale var",
        "ddexp(location, rate)",
        "ddexp(location, 1 / scale)",
        "ddexp(location, sqrt(2 / var))",
    ),
    "dexp": _make_signature("rate scale", "dexp(rate)", "dexp(1 / scale)"),
    "dflat": _make_signature("", "dflat()"),
    "dhalfflat": _make_signature("", "dhalfflat()"),
    "dgamma": _make_signature(
        "shape rate scale mean sd",
        "dgamma(shape, rate)",
        "dgamma(shape, 1 / scale)",
        "dgamma((mean / sd)^2, mean / sd^2)",
    ),
    "dinvgamma": _make_signature(
        "shape scale rate", "reciprocal(dgamma(shape, scale))", "reciprocal(dgamma(shape, 1 / rate))"
    ),
    "dlnorm": _make_signature(
        "meanlog taulog sdlog varlog",
        "dlnorm(meanlog, taulog)",
        "dlnorm(meanlog, 1 / sdlog^2)",
        "dlnorm(meanlog, 1 / varlog)",
    ),
    "dlogis": _make_signature("location rate scale", "dlogis(location, rate)", "dlogis(location, 1 / scale)"),
    "dnorm": _make_signature("mean tau sd var", "dnorm(mean, tau)", "dnorm(mean, 1 / sd^2)", "dnorm(mean, 1 / var)"),
    "dt": _make_signature(
        "mu tau df sigma sigma2", "dt(mu, tau, df)", "dt(mu, 1 / sigma^2, df)", "dt(mu, 1 / sigma2, df)"
    ),
    "dunif": _make_signature("min max mean sd", "dunif(min, max)", "dunif(mean - sqrt(3) * sd, mean + sqrt(3) * sd)"),
    "dweib": _make_signature(
        "shape lambda scale rate", "dweib(shape, lambda)", "dweib(shape, scale^-shape)", "dweib(shape, rate^shape)"
    ),
    "dcar_normal": _make_signature(
        "adj weights num tau c zero_mean",
        "free.mean(car.connected(adj, weights, num, tau))",
        "free.mean(car.connected(adj, adj / adj, num, tau))",
    ),
    "dcar_proper": _make_signature(
        "mu C adj num M tau gamma",
        "car.proper(mu, C, adj, num, M, tau, gamma)",
        "car.proper(mu, 1 / rep(num, num), adj, num, 1 / num, tau, gamma)",
    ),
    "ddirch": _make_signature("alpha", "ddirch(alpha)"),
    "dmnorm": _make_signature("mean prec cov cholesky prec_param", "dmnorm(mean, prec)", "dmnorm.vcov(mean, cov)"),
    "dmulti": _make_signature("prob size", "dmulti(prob, size)"),
    "dmvt": _make_signature("mu prec df scale cholesky prec_param", "dmt(mu, prec, df)", "dmt(mu, inverse(scale), df)"),
    "dwish": _make_signature("R df S cholesky scale_param", "dwish(R, df)", "dwish(inverse(S), df)"),
    "dinvwish": _make_signature(
        "S df R cholesky scale_param", "inverse(dwish(S, df))", "inverse(dwish(inverse(R), df))"
    ),
}
DISTRIBUTION_ALIASES = {
    "dbinom": "dbin", "dnbinom": "dnegbin", "dchisqr": "dchisq", "dlaplace": "ddexp", "dweibull": "dweib",
    "car.normal": "dcar_normal", "car.proper": "dcar_proper", "ddirich": "ddirch", "dmultinom": "dmulti",
    "dwishart": "dwish", "dinvwishart": "dinvwish",
}  # fmt: skip
# The flag that accompanies `cholesky`, and the parameter of which it is the factor when the flag is 0 and 1.
CHOLESKY_FLAGS = {
    "dmnorm": ("prec_param", "cov", "prec"),
    "dmvt": ("prec_param", "scale", "prec"),
    "dwish": ("scale_param", "R", "S"),
    "dinvwish": ("scale_param", "R", "S"),
}
# The parameters that a form squares, which would hide a negative value.
STANDARD_DEVIATION_NAMES = ("sd", "sdlog", "sigma")

FLOOR_FORM = "trunc(x) - (x < trunc(x))"
REMAINDER_FORM = f"a - b * ({FLOOR_FORM.replace('x', 'a / b')})"
FUNCTIONS = {
    "expit": _make_signature("x", "ilogit(x)"),
    "iprobit": _make_signature("x", "phi(x)"),
    "lgamma": _make_signature("x", "loggam(x)"),
    "lfactorial": _make_signature("x", "logfact(x)"),
    "factorial": _make_signature("x", "exp(logfact(x))"),
    "log1p": _make_signature("x", "log(1 + x)"),
    "cube": _make_signature("x", "x^3"),
    "pow_int": _make_signature("a b", "a^b"),
    "floor": _make_signature("x", FLOOR_FORM),
    "ceiling": _make_signature("x", "trunc(x) + (x > trunc(x))"),
    "var": _make_signature("x", "sd(x)^2"),
    "pmin": _make_signature("a b", "ifelse(a < b, a, b)"),
    "pmax": _make_signature("a b", "ifelse(a > b, a, b)"),
    "nimStep": _make_signature("x", "step(x)"),
    "nimEquals": _make_signature("x1 x2", "equals(x1, x2)"),
    "rep": _make_signature("x times", "rep(x, times)"),
}
# In an expression, NIMBLE's density, cdf and quantile functions take R's parameters: `pnorm(x, mean, sd)`.
R_DISTRIBUTION_FAMILIES = {
    "norm": ("mean sd", "norm(x, mean, 1 / sd^2)", "norm(x, 0, 1)", "norm(x, mean, 1)", "norm(x, 0, 1 / sd^2)"),
    "lnorm": ("meanlog sdlog", "lnorm(x, meanlog, 1 / sdlog^2)"),
    "logis": ("location scale", "logis(x, location, 1 / scale)", "logis(x, 0, 1)"),
    "binom": ("size prob", "bin(x, prob, size)"),
    "nbinom": ("size prob", "negbin(x, prob, size)"),
    "pois": ("lambda", "pois(x, lambda)"),
    "exp": ("rate", "exp(x, rate)"),
    "gamma": ("shape rate scale", "gamma(x, shape, rate)", "gamma(x, shape, 1 / scale)"),
    "beta": ("shape1 shape2", "beta(x, shape1, shape2)"),
    "unif": ("min max", "unif(x, min, max)"),
    "chisq": ("df", "chisqr(x, df)"),
    "weibull": ("shape scale", "weib(x, shape, scale^-shape)"),
    "t": ("df", "t(x, 0, 1, df)"),
}
FUNCTIONS |= {
    prefix + family: _make_signature(
        f"{point_name} {parameter_names}", *(prefix + form.replace("(x", f"({point_name}") for form in forms)
    )
    for family, (parameter_names, *forms) in R_DISTRIBUTION_FAMILIES.items()
    for prefix, point_name in (("d", "x"), ("p", "q"), ("q", "p"))
}
DENSITY_FUNCTION_NAMES = frozenset(f"d{family}" for family in R_DISTRIBUTION_FAMILIES)
# NIMBLE's own names that have no BUGS equivalent. The last three take other parameters than BUGS gives them.
UNSUPPORTED_NAMES = frozenset(
    """dlkj_corr_cholesky dCRP stick_breaking dsqrtinvgamma dmnormAD chol solve forwardsolve backsolve eigen svd
    nimEigen nimSvd besselK nimIntegrate nimOptim matrix nimMatrix array nimArray numeric nimNumeric seq
    carMinBound carMaxBound carBounds ddexp pdexp qdexp""".split()  # noqa: SIM905
)
