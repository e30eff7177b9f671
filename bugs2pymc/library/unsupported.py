"""Unsupported BUGS names with the reason for each, and the BUGS equivalents of names from other languages."""


def _map_names(message: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), message)


UNSUPPORTED_NAMES = {
    **_map_names("differential equations are not supported", "ode ode.solution ode.block"),
    **_map_names("numerical integration inside a model is not supported", "integral"),
    **_map_names("solving equations inside a model is not supported", "solution"),
    **_map_names(
        "it redraws a node's parents from their priors; write a copy of those nodes without data",
        "replicate.prior prior.p.value",
    ),
    **_map_names(
        "it belongs to the OpenBUGS reliability add-on, which is not supported",
        "dbs dburrX dburrXII dexp.power dexp.weib dgen.exp dext.exp dext.weib dflex.weib dgp.weib dgpz dgumbel "
        "dinv.gauss dinv.weib dlin.fr dlogistic.exp dlog.logis dlog.weib dweib.modified",
    ),
    **_map_names(
        "OpenBUGS does not document it, so its meaning is not certain",
        "dstable dpolygene dcat2 dHalfT dHazard dweibPH dflex.wish dlike.emp dprior.emp founder mendelian recessive "
        "rand.walk stoch.trend re.normal",
    ),
}

# The BUGS equivalent of a name from R, Stan, NIMBLE or NumPy. Where the parameters differ, it shows how.
FOREIGN_ALIASES = {
    **_map_names("ilogit(x)", "invlogit inv.logit inv_logit expit sigmoid antilogit"),
    **_map_names("ilogit(x) for the function, and dlogis(mu, 1 / scale) for the distribution", "logistic"),
    **_map_names("phi(x)", "iprobit invprobit Phi"),
    **_map_names("loggam(x)", "lgamma gammaln"),
    **_map_names("logfact(x)", "lfactorial"),
    **_map_names("inverse(M), for a symmetric positive definite M", "solve inv"),
    **_map_names("mexp(M)", "expm"),
    **_map_names("log(x)", "ln"),
    **_map_names("pow(x, y)", "power"),
    **_map_names("inprod(u, v) for vectors, and A %*% B for matrices", "dot dot_product"),
    **_map_names("t(A) %*% B", "crossprod"),
    **_map_names("t(M)", "transpose"),
    **_map_names("ifelse(a > b, a, b)", "pmax"),
    **_map_names("ifelse(a < b, a, b)", "pmin"),
    **_map_names("trunc(x) - (x < trunc(x))", "floor"),
    **_map_names("trunc(x) + (x > trunc(x))", "ceiling ceil"),
    **_map_names("1 / x, with x ~ dgamma(shape, scale)", "dinvgamma dinv.gamma inv_gamma"),
    **_map_names("dnorm(mean, 1 / sd^2)", "dnormal normal dgauss"),
    **_map_names("dnorm(0, 1 / sd^2) T(0,)", "dhalfnorm dhnorm"),
    **_map_names("dunif(lower, upper)", "duniform uniform"),
    **_map_names("dbern(p)", "dbernoulli bernoulli"),
    **_map_names("dbin(p, n), with the probability first", "dbinomial binomial"),
    **_map_names("dpois(mean)", "dpoisson poisson"),
    **_map_names("dmnorm.vcov(mean, covariance), or dmnorm(mean, precision)", "dmvnorm dmvn multi_normal"),
    **_map_names("dmt(mu, inverse(scale), df)", "dmvt"),
    **_map_names("ddirch(alpha)", "ddirichlet dirichlet"),
    **_map_names("dwish(inverse(scale), df)", "dwishart wishart"),
    **_map_names("ddexp(mu, 1 / scale)", "dlaplace"),
    **_map_names("dt(mu, 1 / scale^2, 1)", "dcauchy cauchy"),
    **_map_names("dt(mu, 1 / scale^2, df)", "dstudent student_t"),
    **_map_names("dlnorm(meanlog, 1 / sdlog^2)", "dlognorm lognormal"),
    **_map_names("dpar(shape, minimum)", "dpareto"),
    **_map_names("car.normal(adj, weights, num, tau), which sums to 0 and so needs an intercept", "dcar_normal"),
    **_map_names("car.proper(mu, C, adj, num, M, tau, gamma)", "dcar_proper"),
}
