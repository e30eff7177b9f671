"""Each model's propriety is known in closed form, from the limit of its marginal likelihood."""

import pytest

import bugs2pymc

Y = [3.1, -2.8, 6.4, 0.9, -4.2, 2.6, 7.3, -0.5]
RANDOM_EFFECTS = "for (j in 1:8) { y[j] ~ dnorm(theta[j], 1); theta[j] ~ dnorm(mu, 1 / s^2) }; mu ~ dflat(); "
LOGISTIC_REGRESSION = "a ~ dflat(); b ~ dflat(); for (i in 1:4) { y[i] ~ dbern(ilogit(a + b * i)) }"


def sample_model(body, y):
    return bugs2pymc.sample(f"model {{ {body} }}", {"y": y}, seed=1, draws=200)


@pytest.mark.parametrize(
    ("body", "y", "name"),
    [(RANDOM_EFFECTS + "log.s ~ dflat(); s <- exp(log.s)", Y, "log.s"), (LOGISTIC_REGRESSION, [0, 0, 1, 1], "a")],
    ids=["flat-log-sd", "separation"],
)
def test_improper_posterior_names_its_flat_prior(body, y, name):
    with pytest.warns(bugs2pymc.TrustWarning):
        fit = sample_model(body, y)
    assert f"may be improper: {name} has a flat prior" in fit.problems[0]


@pytest.mark.parametrize(
    ("body", "y"),
    [
        (RANDOM_EFFECTS + "s ~ dflat() T(0, )", Y),
        ("mu ~ dflat(); for (j in 1:8) { z[j] ~ dbern(0.1); y[j] ~ dnorm(mu, 0.1 / (1 + 1.0E6 * z[j])) }", Y),
    ],
    ids=["flat-sd", "finite-plateau"],
)
def test_proper_posterior_with_a_flat_prior_is_trustworthy(body, y):
    assert sample_model(body, y).problems == ()
