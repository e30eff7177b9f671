"""The scripts in `examples/` run and reproduce the values in the course slides."""

import runpy
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot as plt
from pytest import approx

matplotlib.use("agg")
REPOSITORY_ROOT = Path(__file__).resolve().parents[2]

# For each script: a function from its global variables to (actual, expected) pairs.
EXPECTED_RESULTS = {
    "1_estimation": lambda v: [
        (v["intervals"].loc["theta", "hpd_lower"], approx(0, abs=1e-4)),
        (v["intervals"].loc["theta", "hpd_upper"], approx(0.0605, abs=0.003)),
    ],
    "2_testing": lambda v: [
        (v["quiz_factor"].value, approx(0.698, abs=0.005)),
        (v["hus_factor"].two_log, approx(63.09, abs=0.03)),
        (v["years"].loc["year", 1980], approx(0.97, abs=0.02)),
    ],
    "3_several_parameters": lambda v: [
        (v["intervals"].loc["mu", ["lower", "upper"]].tolist(), approx([23.57, 28.85], abs=0.2)),
        (v["outright"], approx(0.9, abs=0.02)),
    ],
    "4_mcmc": lambda v: [
        (v["gelman"].multivariate, approx(1, abs=0.01)),
        (v["fit"].draws("shape").mean(), approx(0.31517, abs=0.002)),
    ],
    "5_model_checking": lambda v: [
        (v["mid_p"].loc["deaths[8]", "p"], approx(1.08e-4, rel=0.15)),
        (v["p_values"], approx({"least": 1, "lower tail": 0})),
    ],
    "6_generalised_linear": lambda v: [(v["table"].loc["LD50", "50%"], approx(-0.111, abs=0.007))],
    "7_hierarchical": lambda v: [(dict(v["prior"]), approx({"a": 8.253, "b": 99.64}, rel=0.002))],
}


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    plt.close("all")


@pytest.mark.parametrize("script", sorted((REPOSITORY_ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example_reproduces_expected_results(script, output_directory):
    actual, expected = zip(*EXPECTED_RESULTS[script.stem](runpy.run_path(str(script))), strict=True)
    assert actual == expected
    assert list(output_directory.glob("*.png"))
