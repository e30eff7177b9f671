"""One test for each part that depends on the platform. They share a process, because imports are slow when emulated."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats
from typer.testing import CliRunner

import bugs2pymc
from bugs2pymc.cli.app import app

COURSE_MODELS_DIRECTORY = Path(__file__).parents[1] / "course_models"
MAX_STANDARD_ERRORS = 4.5
COIN_MODEL = "model {\n  # Münze, θ\n  y ~ dbin(theta, 12)\n  theta ~ dbeta(1, 1)\n}\n"


def assert_means(fit, expected_means):
    summary = fit.summary(list(expected_means))
    assert fit.trustworthy, fit.problems
    assert (abs(summary["mean"] - list(expected_means.values())) < MAX_STANDARD_ERRORS * summary["mcse"]).all(), summary


def test_course_model_is_sampled_saved_and_reported(tmp_path):
    directory, fit_path = COURSE_MODELS_DIRECTORY / "hus-change-point", tmp_path / "résultat θ.nc"
    arguments = ["run", directory / "model.bug", "--data", directory / "data.R", "--seed", 1, "--out", fit_path]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    fit = bugs2pymc.load(fit_path)
    assert_means(fit, {"lambda[1]": 1.649129, "lambda[2]": 10.55696})  # exact values, from figures.toml
    fit.report(tmp_path / "report.html")
    assert "lambda[2]" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_regression_with_a_stack_frame_over_one_page():
    """On Windows, this calls the stack probe."""
    rng, covariate_count, row_count = np.random.default_rng(1), 30, 200
    x, y = rng.normal(size=(row_count, covariate_count)), rng.integers(2, size=row_count)
    predictor = " + ".join(f"b{k} * x[i, {k + 1}]" for k in range(covariate_count))
    priors = "\n".join(f"b{k} ~ dnorm(0, 25)" for k in range(covariate_count))
    model = f"model {{ for (i in 1:{row_count}) {{ y[i] ~ dbern(ilogit({predictor})) }}\n{priors} }}"
    fit = bugs2pymc.sample(model, {"x": x, "y": y}, seed=1, ess=400)
    # The score has a posterior mean of 0, and its variance is the mean information.
    coefficients = np.stack([fit.draws(f"b{k}").ravel() for k in range(covariate_count)], axis=1)
    scores = (y - special.expit(coefficients @ x.T)) @ x - 25 * coefficients
    assert (abs(scores.mean(axis=0)) < MAX_STANDARD_ERRORS * scores.std(axis=0) / np.sqrt(400)).all()


def test_machine_code_calls_scipy_special_functions():
    model = "model { rate ~ dunif(0, 5)\n is_censored ~ dinterval(time, 2)\n time ~ dgamma(2.5, rate) }"
    rates = np.linspace(0, 5, 5001)[1:]
    expected_mean = np.average(rates, weights=stats.gamma.sf(2, 2.5, scale=1 / rates))
    assert_means(bugs2pymc.sample(model, {"is_censored": 1}, seed=1), {"rate": expected_mean})


def test_numba_step_kernel():
    model = "model { x ~ dunif(0, 4)\n y ~ dnorm(round(x), 1) }"
    fit = bugs2pymc.sample(model, {"y": 1}, seed=1)
    assert any("slice" in description for description in fit.plan)
    grid = (np.arange(4000) + 0.5) / 1000
    assert_means(fit, {"x": np.average(grid, weights=stats.norm.pdf(1, np.round(grid)))})


def test_translation_in_a_subprocess_is_utf_8(tmp_path):
    (tmp_path / "model.bug").write_text(COIN_MODEL, encoding="utf-8")
    command = [sys.executable, "-m", "bugs2pymc", "translate", tmp_path / "model.bug", "--set", "y=9"]
    source = subprocess.check_output(command).decode("utf-8")
    assert "Münze, θ" in source
    compile(source, "model.py", "exec")


def test_cached_code_runs_in_a_subprocess(tmp_path):
    (tmp_path / "model.bug").write_text(COIN_MODEL, encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "bugs2pymc",
        "run",
        tmp_path / "model.bug",
        "--set",
        "y=9",
        "--seed",
        "1",
        "--json",
    ]
    first_output, second_output = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first_output == second_output
    assert first_output["nodes"]["theta"]["mean"] == pytest.approx(10 / 14, abs=0.02)


def test_batch_runs_in_subprocesses():
    table = bugs2pymc.sample_many(COIN_MODEL, [{"y": 3}, {"y": 9}], seed=1, workers=2)
    assert table["mean"].tolist() == pytest.approx([4 / 14, 10 / 14], abs=0.02)


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows refuses to replace an open file")
def test_fit_is_kept_if_its_path_is_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.bug").write_text(COIN_MODEL, encoding="utf-8")
    with (tmp_path / "fit.nc").open("w"):
        result = CliRunner().invoke(app, ["run", "model.bug", "--set", "y=9", "--seed", "1", "--out", "fit.nc"])
    (rescued_path,) = set(tmp_path.glob("*.nc")) - {tmp_path / "fit.nc"}
    assert rescued_path.name in result.output
    assert_means(bugs2pymc.load(rescued_path), {"theta": 10 / 14})
