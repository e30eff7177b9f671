"""Sampling of models that are written in PyMC."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from scipy import special, stats
from typer.testing import CliRunner

import bugs2pymc
from bugs2pymc import BugsError, native
from bugs2pymc.cli.app import app

COUNTS = np.array([[3, 30], [5, 50], [4, 40]])
EXPECTED_RATES = (1 + COUNTS.sum(axis=0)) / 4
MODEL_FILE = """import pymc as pm

def build_model(data):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", data["shape"], 1), observed=data["y"])
    return model

def load_data():
    return {"y": [3, 5, 4], "shape": 1}

if __name__ == "__main__":
    raise SystemExit("main must not run")
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"site": ["north", "south"], "year": [2020, 2021, 2022]}) as model:
        rate = pm.Gamma("rate", 1, 1, dims="site")
        pm.Deterministic("λ::total", rate.sum())
        pm.Poisson("y", rate, observed=COUNTS, dims=("year", "site"))
        pm.Deterministic("excess", pm.Poisson("future", rate[0]) - rate[0])
    return model


@pytest.fixture(scope="module")
def fit(model):
    return bugs2pymc.sample(model, seed=1)


def test_posterior_matches_the_conjugate_one(fit):
    assert fit.trustworthy
    assert fit.summary()["ess"].min() >= 1000
    assert fit.draws("rate").mean(axis=(0, 1)) == pytest.approx(EXPECTED_RATES, rel=0.03)
    np.testing.assert_allclose(fit.draws("λ::total"), fit.draws("rate[1] + rate[2]"))


def test_uninformed_variables_are_drawn_given_each_draw(fit):
    assert "drawn after sampling: future, excess" in fit.plan
    np.testing.assert_allclose(fit.draws("excess"), fit.draws("future - rate[1]"))
    assert fit.draws("excess").var() == pytest.approx(EXPECTED_RATES[0], rel=0.15)


def test_idata_has_the_coordinates_that_pymc_needs(fit, model):
    posterior = fit.idata["posterior"]
    assert posterior["rate"].sel(site="south").mean() == pytest.approx(EXPECTED_RATES[1], rel=0.03)
    log_likelihood = pm.compute_log_likelihood(
        fit.idata.copy(), model=model, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )["log_likelihood"]["y"]
    np.testing.assert_allclose(log_likelihood, stats.poisson.logpmf(COUNTS, posterior["rate"].values[:, :, None]))


def test_saved_fit_has_every_result_but_cannot_continue(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    for loaded_fit in (bugs2pymc.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        assert loaded_fit.summary("rate, y[1,1] - future").equals(fit.summary("rate, y[1,1] - future"))
        assert loaded_fit.idata.equals(fit.idata)
        with pytest.raises(BugsError, match="cannot be extended"):
            loaded_fit.extend(10)


def test_extend_and_initial_values(model):
    fit = bugs2pymc.sample(model, inits={"rate": [3, np.nan]}, monitor="rate[2]", draws=300, seed=1).extend(100)
    assert fit.draws("future").shape == (4, 400)
    assert list(fit.summary().index) == ["rate[2]"]
    with pytest.raises(BugsError, match="did you mean rate"):
        bugs2pymc.sample(model, inits={"rat": 1})


@pytest.mark.parametrize(
    "operation",
    [
        *("dic()", "loo()", "waic()", "log_likelihood()", "log_evidence()", "predict({})", "prior_predictive()"),
        *("posterior_predictive()", "p_value('max(y)')", "residuals()", "mid_p()", "draws('deviance')"),
        *("plot('graph')", "plot('residuals')", "plot('predictive')"),
    ],
)
def test_operations_on_statements_are_refused(fit, operation):
    with pytest.raises(BugsError, match="needs a model in BUGS text"):
        eval(f"fit.{operation}")


def test_comparisons_are_refused(fit):
    for compare in (bugs2pymc.compare, bugs2pymc.bayes_factor):
        with pytest.raises(BugsError, match="needs a model in BUGS text"):
            compare(a=fit, b=fit)


def test_report_shows_the_draws(fit, tmp_path):
    plt.switch_backend("agg")
    fit.report(tmp_path / "report.html")
    assert "rate[2]" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_discrete_variables_match_enumeration():
    with pm.Model() as model:
        indicator = pm.Bernoulli("indicator", 0.3)
        category = pm.Categorical("category", [0.2, 0.3, 0.5])
        count = pm.Poisson("count", 2)
        offset = pm.Data("offsets", [0.0, 1.0, -2.0])[category]
        pm.Normal("y", pm.Normal("noise") + 2 * indicator + offset + count, 1, observed=5)
    grid = np.meshgrid([0, 1], [0, 1, 2], np.arange(30), indexing="ij")
    log_weights = stats.norm.logpdf(5, 2 * grid[0] + np.array([0, 1, -2])[grid[1]] + grid[2], np.sqrt(2))
    log_weights += np.log(np.array([0.7, 0.3])[grid[0]] * np.array([0.2, 0.3, 0.5])[grid[1]])
    weights = special.softmax(log_weights + stats.poisson.logpmf(grid[2], 2))
    summary = bugs2pymc.sample(model, seed=1).summary("indicator, category, count")
    assert (abs(summary["mean"] - [(weights * values).sum() for values in grid]) < 4 * summary["mcse"]).all()


def test_counts_with_a_fixed_total_are_reported_as_blocked():
    with pm.Model() as model:
        pm.Normal("y", pm.Multinomial("counts", 10, [0.5, 0.5]), 2, observed=[8, 2])
    with pytest.warns(bugs2pymc.TrustWarning, match="elements of counts never changed"):
        bugs2pymc.sample(model, seed=1, draws=50)


def test_constraining_transform_is_sampled_and_not_drawn_from_the_prior():
    with pm.Model() as model:
        pm.Normal("x", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
    means = bugs2pymc.sample(model, seed=1).draws("x").mean(axis=(0, 1))
    assert means == pytest.approx(np.array([-1, 1]) / np.sqrt(np.pi), abs=0.1)


def test_component_distribution_may_depend_on_a_free_variable():
    with pm.Model() as model:
        scale = pm.LogNormal("scale")
        pm.GaussianRandomWalk("walk", sigma=scale, init_dist=pm.Normal.dist(), observed=[0.5, 1.5, -0.5])
    expected = stats.norm.logpdf([1, 0.5, 1, -2], scale=[1, 1, np.e, np.e]).sum()
    assert native.compile_pymc_model(model).logp_grad(np.ones(1))[0] == pytest.approx(expected)


def run_file(text, *arguments):
    Path("model.py").write_text(text)
    return CliRunner().invoke(app, ["run", "model.py", "--seed", "1", "--json", *arguments], catch_exceptions=False)


def test_run_takes_a_python_file_and_other_data():
    Path("data.R").write_text("y <- c(10, 20)\nshape <- 3")
    for arguments, expected_mean in [(["--set", "shape=5"], 17 / 4), (["--data", "data.R"], 11)]:
        nodes = json.loads(run_file(MODEL_FILE, *arguments).stdout)["nodes"]
        assert nodes["rate"]["mean"] == pytest.approx(expected_mean, rel=0.03)


def test_run_takes_a_translation():
    Path("model.bug").write_text("model { p ~ dbeta(1, 1)\n y ~ dbin(p, 10)\n future ~ dbin(p, 3) }")
    CliRunner().invoke(app, ["translate", "model.bug", "--set", "y=4", "--out", "model.py"])
    nodes = json.loads(run_file(Path("model.py").read_text()).stdout)["nodes"]
    assert [nodes[name]["mean"] for name in ("p", "future")] == pytest.approx([5 / 12, 15 / 12], rel=0.08)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (MODEL_FILE.replace('data["y"]', 'data["z"]'), "model.py:5:9"),
        ("import pymc\nx = (", "model.py:2:1"),
        ("import pymc", "defines 0 PyMC models"),
    ],
)
def test_bad_python_file_is_reported_without_a_traceback(text, expected_message):
    result = run_file(text)
    assert result.exit_code == 1
    assert expected_message in result.stderr


def test_sampling_leaves_the_c_compiler_setting_of_pytensor(tmp_path):
    code = "import bugs2pymc; bugs2pymc.sample('model { m ~ dnorm(0, 1)  y ~ dt(m, 1, 4) }', {'y': 1}, draws=200)"
    environment = {**os.environ, "BUGS2PYMC_CACHE": str(tmp_path), "PYTENSOR_FLAGS": ""}
    code += "; import pytensor.configdefaults as c; assert c.config.cxx == c._get_cxx_default()"
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
