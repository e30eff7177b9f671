from itertools import product
from math import comb, log

import numpy as np
import pytest
from scipy import special, stats

import bugs2pymc
from bugs2pymc import BugsError, TrustWarning
from bugs2pymc.results.bridge import estimate_log_normalizer
from bugs2pymc.results.evidence import BayesFactor
from tests.results.exact_fits import TOTAL_DRAWS, Y, build_exact_fit, build_normal_mean_fit, create_rng

HUS = np.array([1, 5, 3, 2, 2, 1, 0, 0, 2, 1, 1, 7, 11, 4, 7, 10, 16, 16, 9, 15])


def compute_poisson_log_evidence(counts):
    """Return the log evidence of Poisson `counts` with a common rate and a Gamma(1, 1) prior."""
    total = counts.sum()
    return special.gammaln(1 + total) - (1 + total) * log(1 + len(counts)) - special.gammaln(1 + counts).sum()


def test_bridge_sampling_is_unbiased_with_calibrated_error():
    shapes, generator = np.array([0.7, 2, 5, 1.0]), create_rng()
    z_scores = []
    for _ in range(40):
        draws = np.log(generator.gamma(shapes, size=(4, 300, 4)))
        value, error = estimate_log_normalizer(
            lambda x: (shapes * x - np.exp(x)).sum(axis=1), draws, np.zeros(4, bool), generator
        )
        z_scores.append((value - special.gammaln(shapes).sum()) / error)
    assert abs(np.mean(z_scores)) < 0.55
    assert 0.6 < np.std(z_scores) < 1.4


def test_bridge_sampling_sums_over_discrete_coordinates():
    counts = create_rng().poisson(3, (4, 1000))
    draws = np.stack([counts, np.random.default_rng(1).normal(counts / 2)], axis=-1)

    def compute_log_density(x):
        return 5 + stats.poisson.logpmf(x[:, 0], 3) + stats.norm.logpdf(x[:, 1], x[:, 0] / 2)

    value, error = estimate_log_normalizer(compute_log_density, draws, np.array([True, False]), create_rng())
    assert abs(value - 5) < 4 * error < 0.06


def test_binomial_bayes_factor_matches_closed_form(tmp_path):
    uniform_prior_fit = bugs2pymc.sample("model { theta ~ dunif(0, 1)\n k ~ dbin(theta, 12) }", {"k": 9}, seed=1)
    point_null_fit = bugs2pymc.sample("model { k ~ dbin(0.5, 12) }", {"k": 9}, seed=1)
    assert uniform_prior_fit.log_evidence().value == pytest.approx(log(1 / 13), abs=0.005)
    assert point_null_fit.log_evidence().value == pytest.approx(log(comb(12, 9) / 4096))
    uniform_prior_fit.save(tmp_path / "able.nc")
    factor = bugs2pymc.bayes_factor(point_null_fit, bugs2pymc.load(tmp_path / "able.nc"))
    assert factor.value == pytest.approx(0.698, abs=0.005)
    assert factor.probabilities[0] == pytest.approx(0.411, abs=0.002)
    assert factor.reading == "not worth more than a bare mention"


def test_change_point_evidence_matches_closed_form():
    text = """model { for (k in 1:2) { rate[k] ~ dgamma(1, 1) }
      for (t in 1:20) { y[t] ~ dpois(rate[1 + step(t - last - 1)]) } %s }"""
    change_point_fit, constant_rate_fit = (
        bugs2pymc.sample(text % "", {"y": HUS, "last": last}, seed=1) for last in (11, 20)
    )
    factor = bugs2pymc.bayes_factor(change_point_fit, constant_rate_fit)
    assert factor.two_log == pytest.approx(63.093, abs=0.03)
    assert factor.reading == "very strong"

    evidence = bugs2pymc.sample(text % "last ~ dcat(rep(1, 20))", {"y": HUS}, seed=1).log_evidence()
    expected = special.logsumexp(
        [compute_poisson_log_evidence(HUS[:t]) + compute_poisson_log_evidence(HUS[t:]) for t in range(1, 21)], b=1 / 20
    )
    assert abs(evidence.value - expected) < 4 * evidence.error + 1e-6 < 0.05


def test_transforms_preserve_normalizing_constants():
    text = """model { s ~ dnorm(0, 1) T(0, )
      for (i in 1:4) { u[i] ~ dnorm(0, 1 / s^2)
        y[i] ~ dnorm(u[i], 1) }
      p[1:3] ~ ddirch(c(1, 2, 3))
      counts ~ dmulti(p, 9) }"""
    evidence = bugs2pymc.sample(text, {"y": Y, "counts": [4, 0, 5]}, seed=1).log_evidence()
    random_effects_evidence = stats.halfnorm.expect(lambda s: stats.norm.pdf(Y, 0, np.hypot(1, s)).prod())
    expected = log(random_effects_evidence) + stats.dirichlet_multinomial.logpmf([4, 0, 5], [1, 2, 3], 9)
    assert abs(evidence.value - expected) < 4 * evidence.error + 1e-6 < 0.1


def test_a_censored_value_enters_the_evidence_by_its_probability():
    text = """model { rate ~ dgamma(2, 3)
      for (i in 1:3) { t[i] ~ dexp(rate)
        late[i] ~ dinterval(t[i], 4) } }"""
    fit = bugs2pymc.sample(text, {"t": [1, 2, np.nan], "late": [0, 0, 1]}, seed=1)
    assert fit.log_evidence().value == pytest.approx(log(3**2 * special.gamma(4) / 10**4), abs=0.005)


def compute_mixture_log_evidence(y, prior_means, compute_log_prior):
    """Sum over all assignments of `y` to components with unit variance, whose means have prior variance 100."""
    log_terms = []
    for labels in map(np.array, product(range(len(prior_means)), repeat=len(y))):
        covariance = np.eye(len(y)) + 100 * (labels[:, None] == labels)
        counts = np.bincount(labels, minlength=len(prior_means))
        log_terms.append(
            compute_log_prior(counts) + stats.multivariate_normal.logpdf(y, np.take(prior_means, labels), covariance)
        )
    return special.logsumexp(log_terms)


def compute_flat_dirichlet_log_prior(counts):
    return (
        special.gammaln(len(counts)) + special.gammaln(1 + counts).sum() - special.gammaln(len(counts) + counts.sum())
    )


VECTOR_MIXTURE = """model { w ~ ddirch(ones)\n for (k in 1:length(ones)) { mu[k] ~ dnorm(center[k], 0.01) }
  for (i in 1:6) { z[i] ~ dcat(w)\n y[i] ~ dnorm(mu[z[i]], 1) } }"""
SCALAR_MIXTURE = """model { w ~ dbeta(1, 1)\n a ~ dnorm(center[1], 0.01)\n b ~ dnorm(center[2], 0.01)
  for (i in 1:6) { z[i] ~ dbern(w)\n y[i] ~ dnorm(ifelse(z[i], a, b), 1) } }"""


@pytest.mark.filterwarnings("ignore:These results cannot be trusted")
@pytest.mark.parametrize(
    ("text", "y", "center"),
    [
        (VECTOR_MIXTURE, [-12, -11, 0, 1, 12, 13], [0, 0, 0]),
        (VECTOR_MIXTURE, [-12, -11, 0, 1, 112, 113], [0, 0, 110]),
        (SCALAR_MIXTURE, [-12, -11, -10, -11, 12, 13], [0, 0]),
        (SCALAR_MIXTURE, [-1, 0, 1, 2, 3, 4], [0, 0]),
    ],
    ids=["separated", "two of three exchangeable", "scalars", "overlapping"],
)
def test_mixture_evidence_counts_every_label_permutation(text, y, center):
    data = {"y": y, "center": center} | ({"ones": np.ones(len(center))} if text == VECTOR_MIXTURE else {})
    expected = compute_mixture_log_evidence(y, center, compute_flat_dirichlet_log_prior)
    assert bugs2pymc.sample(text, data, seed=1, draws=1000).log_evidence().value == pytest.approx(expected, abs=0.1)


def test_the_harmonic_mean_is_marked_unstable():
    fit = build_normal_mean_fit()
    with pytest.warns(TrustWarning, match="unstable"):
        evidence = fit.log_evidence("harmonic")
    assert evidence.value == pytest.approx(stats.multivariate_normal.logpdf(Y, cov=np.eye(4) + 1), abs=0.4)
    assert not evidence.stable


@pytest.mark.parametrize(
    ("prior", "message_pattern"),
    [
        ("m ~ dflat()", "m has the improper prior dflat"),
        ("m ~ dnorm(a, 1) I(0, )\n a ~ dnorm(0, 1)", "prior of m does not sum to 1"),
        ("m <- cut(a)\n a ~ dnorm(0, 1)", "cut"),
    ],
)
def test_undefined_marginal_likelihood_raises(prior, message_pattern):
    draws = create_rng().random(TOTAL_DRAWS)
    fit = build_exact_fit(f"model {{ {prior}\n y ~ dnorm(m, 1) }}", {"y": 1}, dialect="winbugs", m=draws, a=draws)
    with pytest.raises(BugsError, match=message_pattern):
        fit.log_evidence()


def test_bayes_factor_interpretation_and_probabilities():
    factor = BayesFactor(("a", "b"), log(1 / 30), 0.01, prior=0.75)
    assert (factor.favoured_model, factor.reading) == ("b", "strong")
    assert factor.probabilities == pytest.approx((1 / 11, 10 / 11))
    assert BayesFactor(("a", "b"), 5000, 0.1).probabilities == (1, 0)
