"""Oversized input is rejected before memory is allocated, and long generated models sample correctly."""

import subprocess
import sys

import numpy as np
import pytest
from pytest import approx

import bugs2pymc

MEMORY_LIMITED_MAIN = (
    "import resource as r; r.setrlimit(r.RLIMIT_AS, (4 << 30,) * 2); from bugs2pymc.cli import main; main()"
)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("for (i in 1:1e12) { x[i] ~ dnorm(0, 1) }", "too-large"),
        ("for (i in 1:1e6) { for (j in 1:1e6) { x[i, j] ~ dnorm(0, 1) } }", "too-large"),
        ("x[1e10] <- 1", "too-large"),
        ("x <- sum(1:1e10)", "too-large"),
        ("x <- " + "(" * 100_000, "too-deep"),
    ],
    ids=["loop", "nested loops", "index", "range", "brackets"],
)
def test_oversized_models_are_rejected_within_four_gigabytes(body, code, tmp_path):
    (tmp_path / "m.bug").write_text(f"model {{\n{body}\n}}")
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_MAIN, "run", tmp_path / "m.bug"], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr.startswith(f"error[{code}]")
    assert "m.bug:2:" in process.stderr


def assert_posterior_moments(fit, node, mean, variance):
    row = fit.summary().loc[node]
    assert fit.trustworthy
    assert row["mean"] == approx(mean, abs=4.5 * row["mcse"])
    assert row["sd"] == approx(np.sqrt(variance), rel=0.1)


def test_model_with_two_thousand_scalar_statements_converges():
    y = np.random.default_rng(1).normal(1, 2, 1000)
    statements = "\n".join(f"t{i} ~ dnorm(mu, 1 / 3)  y[{i}] ~ dnorm(t{i}, 1)" for i in range(1, 1001))
    fit = bugs2pymc.sample(f"model {{ mu ~ dflat()\n{statements} }}", {"y": y}, monitor="mu, t7", seed=1)
    assert_posterior_moments(fit, "mu", y.mean(), 4 / 1000)
    assert_posterior_moments(fit, "t7", (y.mean() + 3 * y[6]) / 4, 3 / 4 + 4 / 1000 / 16)


def test_sum_of_two_thousand_terms_with_precise_observation_converges():
    sum_expression = " + ".join(f"b[{j}]" for j in range(1, 2001))
    model = f"model {{ for (j in 1:2000) {{ b[j] ~ dnorm(0, 1) }}  m <- {sum_expression}  y ~ dnorm(m, 1000) }}"
    fit = bugs2pymc.sample(model, {"y": 3}, monitor="m, b[5]", seed=1)
    assert_posterior_moments(fit, "m", 3, 1 / 1000)
    assert_posterior_moments(fit, "b[5]", 3 / 2000, 1)
