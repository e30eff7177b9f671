"""The comparison of priors, and Metropolis with a given proposal."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import bugs2pymc
from bugs2pymc import BugsError
from bugs2pymc.cli.app import app

QUIZ_MODEL = "model { theta ~ dbeta(a, 1)\n y ~ dbin(theta, 12) }"
# The posterior of m is N(0, 1), and that of rate is exponential with rate 2.
NORMAL_MODEL = "model { m ~ dflat()\n y ~ dnorm(m, 1) }"
PAIR_MODEL = "model { m ~ dflat()\n y ~ dnorm(m, 1)\n rate ~ dexp(1)\n n ~ dpois(rate) }"


def test_priors_are_compared_with_conjugate_posteriors():
    priors = {"sceptical": "theta ~ dbeta(10, 10)", "optimistic": {"a": 20}}
    table = bugs2pymc.compare_priors(QUIZ_MODEL, {"a": 1, "y": 9}, priors, nodes="theta", seed=1)
    expected_means = {"as written": 10 / 14, "sceptical": 19 / 32, "optimistic": 29 / 33}
    assert table.loc["theta", "mean"].to_dict() == pytest.approx(expected_means, abs=0.012)


@pytest.mark.parametrize(
    ("prior", "expected_message"),
    [
        ("p ~ dbeta(1, 1)", "no ~ statement for p"),
        ({"A": 2}, "sets A"),
        ("theta ~ dbeta(1", r"\)"),
        ("theta <- 1", "theta"),
    ],
)
def test_invalid_prior_is_rejected(prior, expected_message):
    with pytest.raises(BugsError, match=expected_message):
        bugs2pymc.compare_priors(QUIZ_MODEL, {"a": 1, "y": 9}, [prior])


def test_priors_command_labels_each_row(tmp_path):
    (tmp_path / "model.bug").write_text(QUIZ_MODEL)
    arguments = ["priors", str(tmp_path / "model.bug"), "--set=y=9", "--set=a=1", "--prior=a=20", "--seed=1", "--json"]
    rows = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)["nodes"]
    expected_means = {"theta | as written": 10 / 14, "theta | a=20": 29 / 33}
    assert {label: row["mean"] for label, row in rows.items()} == pytest.approx(expected_means, abs=0.012)


@pytest.mark.parametrize(("proposal_sd", "thin"), [(0.7, 1), (5, 2)])
def test_acceptance_rate_matches_the_closed_form_for_a_normal_target(proposal_sd, thin):
    fit = bugs2pymc.sample(NORMAL_MODEL, {"y": 0}, proposal={"m": proposal_sd**2}, draws=2000, thin=thin, seed=1)
    assert fit.acceptance_rate == pytest.approx(2 / np.pi * np.arctan(2 / proposal_sd), abs=0.02)
    assert f"acceptance rate {fit.acceptance_rate:.2f}" in repr(fit)


@pytest.mark.filterwarnings("ignore::bugs2pymc.TrustWarning")
def test_covariance_from_a_first_run_is_a_proposal_on_the_natural_scale():
    data, inits = {"y": 0, "n": 0}, {"m": 30, "rate": 1}
    first_fit = bugs2pymc.sample(
        PAIR_MODEL, data, inits=inits, proposal={"m": 0.1, "rate": 1}, burn_in=0, draws=600, seed=1
    )
    assert (first_fit.draws("m")[:, 0] > 28).all()
    covariance = first_fit.to_frame().query("draw > 400").cov()
    fit = bugs2pymc.sample(PAIR_MODEL, data, proposal=2.4**2 / 2 * covariance, draws=4000, seed=1)
    assert fit.summary()[["mean", "sd"]].to_numpy() == pytest.approx(np.array([[0, 1], [0.5, 0.5]]), abs=0.1)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"proposal": {"m": 1}}, "no positive variance for rate"),
        ({"proposal": {"m": 1, "rate": 1, "y": 1}}, "y is not a latent"),
        ({"proposal": {"m": {"m": 1, "rate": 2}, "rate": {"m": 2, "rate": 1}}}, "positive definite"),
        ({"proposal": np.eye(2)}, "must map names"),
        ({"proposal": {"m": 1, "rate": 1}, "ess": 100}, "draws"),
        ({"proposal": {"m": 1, "rate": 1}, "method": "gibbs"}, "metropolis"),
    ],
)
def test_invalid_proposal_is_rejected(options, expected_message):
    with pytest.raises(BugsError, match=expected_message):
        bugs2pymc.sample(PAIR_MODEL, {"y": 0, "n": 0}, **options)
