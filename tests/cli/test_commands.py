import csv
import io
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import bugs2pymc
from bugs2pymc import BugsError, TrustWarning
from bugs2pymc.cli.app import app

MODEL = """model {
  for (k in 1:2) { theta[k] ~ dbeta(1, 1)
    y[k] ~ dbin(theta[k], n)
    for (j in 1:2) { p[k, j] <- j * theta[k] } }
}
"""
INPUT_ARGUMENTS = ["model.bug", "--data", "data.R"]


def invoke_cli(*arguments, expected_status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "model.bug").write_text(MODEL)
    (tmp_path / "data.R").write_text("y <- c(9, 3)\nn <- 12\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def saved_fit_paths(tmp_path_factory):
    """The paths of two saved fits: one with two unknown rates, and one with a fixed rate of 0.5."""
    directory = tmp_path_factory.mktemp("fits")
    for name, text in {"two": MODEL, "half": "model { for (k in 1:2) { y[k] ~ dbin(0.5, n) } }"}.items():
        bugs2pymc.sample(text, {"y": [9, 3], "n": 12}, seed=1).save(directory / f"{name}.nc")
    return directory / "two.nc", directory / "half.nc"


def test_run_prints_the_table_and_saves_the_fit():
    result = invoke_cli(
        "run", *INPUT_ARGUMENTS, "--monitor", "theta[1],p[2,1:2]", "--seed", 5, "--set", "n=20", "--out", "fit.nc"
    )
    headline, _, header, *rows = (line.split() for line in result.stdout.splitlines())
    assert headline[-2:] == ["seed", "5"]
    assert header == ["node", "mean", "sd", "mcse", "2.5%", "25%", "50%", "75%", "97.5%", "ess", "r_hat"]
    assert [row[0] for row in rows] == ["theta[1]", "p[2,1]", "p[2,2]"]
    assert float(rows[0][1]) == pytest.approx(10 / 22, abs=0.015)
    assert invoke_cli("summary", "fit.nc").stdout == result.stdout


def test_random_seed_is_recorded_and_reproduces_the_run():
    first_output, second_output = (json.loads(invoke_cli("run", *INPUT_ARGUMENTS, "--json").stdout) for _ in range(2))
    assert first_output["seed"] != second_output["seed"]
    assert (
        json.loads(invoke_cli("run", *INPUT_ARGUMENTS, "--json", "--seed", first_output["seed"]).stdout) == first_output
    )


def test_untrustworthy_results_are_written_with_status_3(working_directory):
    result = invoke_cli("run", *INPUT_ARGUMENTS, "--draws", 6, "--seed", 1, "--out", "fit.nc", expected_status=3)
    assert "cannot be trusted" in result.stderr
    assert "theta[1]" in result.stdout
    invoke_cli("summary", "fit.nc", expected_status=3)
    with pytest.warns(TrustWarning) as recorded_warnings:
        assert not bugs2pymc.sample("model.bug", "data.R", draws=6, seed=1).trustworthy
    assert recorded_warnings[0].filename == __file__


@pytest.mark.parametrize("command", ["run", "check", "translate"])
def test_invalid_input_exits_with_status_1_and_line_number(command, working_directory):
    (working_directory / "model.bug").write_text(MODEL.replace("dbin", "dbinn"))
    assert "model.bug:3" in invoke_cli(command, *INPUT_ARGUMENTS, expected_status=1).stderr
    assert "absent.bug" in invoke_cli(command, "absent.bug", expected_status=1).stderr


@pytest.mark.parametrize(
    "options",
    ["--ess 10 --draws 10", "--chains 0", "--ess nan", "--seed -1", "--method magic", "--json --csv", "--dialect stan"],
)
def test_invalid_usage_exits_with_status_2(options):
    invoke_cli("run", *INPUT_ARGUMENTS, *options.split(), expected_status=2)


@pytest.mark.parametrize(
    "options", [{"chains": 0}, {"draws": 2.5}, {"ess": -1}, {"ess": 9, "draws": 9}, {"method": "x"}]
)
def test_invalid_api_options_raise_bugs_error(options):
    with pytest.raises(BugsError, match=next(iter(options))):
        bugs2pymc.sample("model.bug", "data.R", **options)


@pytest.mark.parametrize("option", ["--out", "--report"])
@pytest.mark.parametrize("path", ["absent/fit.nc", ".", "data.R", "./model.bug"])
def test_invalid_output_path_is_rejected_before_sampling(option, path, working_directory, monkeypatch):
    monkeypatch.setattr("bugs2pymc.api.fit_model", lambda *_: pytest.fail("fit_model was called"))
    invoke_cli("run", *INPUT_ARGUMENTS, option, path, expected_status=1)
    assert (working_directory / "model.bug").read_text() == MODEL


def test_edited_translation_is_overwritten_only_with_force(working_directory):
    command = ["translate", *INPUT_ARGUMENTS, "--out", "model.py"]
    invoke_cli(*command)
    invoke_cli(*command)
    original_source = (working_directory / "model.py").read_text()
    assert (
        original_source
        == invoke_cli("translate", *INPUT_ARGUMENTS).stdout
        == bugs2pymc.translate("model.bug", "data.R")
    )
    (working_directory / "model.py").write_text(original_source + "# mine\n")
    assert "--force" in invoke_cli(*command, expected_status=1).stderr
    assert (working_directory / "model.py").read_text().endswith("# mine\n")
    invoke_cli(*command, "--force")
    assert (working_directory / "model.py").read_text() == original_source


def test_translation_data_file_never_overwrites_an_input(working_directory):
    invoke_cli("translate", *INPUT_ARGUMENTS, "--out", "model.py")
    (data,) = working_directory.glob("*.json")
    data.write_text('{"y": [1, 2], "n": 5}')
    assert (
        "input"
        in invoke_cli(
            "translate", "model.bug", "--data", data, "--out", "model.py", "--force", expected_status=1
        ).stderr
    )
    assert data.read_text() == '{"y": [1, 2], "n": 5}'


def test_translate_works_without_data():
    source = invoke_cli("translate", "model.bug").stdout
    assert source == bugs2pymc.translate("model.bug")
    assert "def build_model(data)" in source


def test_every_public_name_resolves():
    assert all(callable(getattr(bugs2pymc, name)) for name in bugs2pymc.__all__)


def test_check_describes_the_model_and_warns_of_unused_data():
    result = invoke_cli("check", *INPUT_ARGUMENTS, "--set", "spare=1")
    assert "theta (2)" in result.stdout
    assert "spare" in result.stderr


def test_terminal_escape_sequences_are_sanitized(working_directory):
    (working_directory / "model.bug").write_text("model { x <- z # \x1b]0;title\x07\n }")
    assert "\x1b" not in invoke_cli("check", "model.bug", expected_status=1).stderr


@pytest.mark.parametrize(
    "command", [["--help"], ["--version"], ["check", *INPUT_ARGUMENTS], ["translate", *INPUT_ARGUMENTS]]
)
def test_non_sampling_commands_import_no_slow_library(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bugs2pymc", *command], capture_output=True, text=True
    )
    imported_packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported_packages
    assert not imported_packages & {
        "pymc",
        "pytensor",
        "numba",
        "arviz",
        "arviz_stats",
        "xarray",
        "pandas",
        "matplotlib",
    }


def test_summary_prints_expressions_as_csv(saved_fit_paths):
    result = invoke_cli("summary", saved_fit_paths[0], "--nodes", "theta[1] > theta[2], -theta[2]", "--csv")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["node"] for row in rows] == ["theta[1] > theta[2]", "'-theta[2]"]
    assert float(rows[1]["mean"]) == pytest.approx(-4 / 14, abs=0.015)


@pytest.mark.parametrize(
    ("options", "key", "row", "column", "value", "tolerance"),
    [
        ("--show estimates", "nodes", "theta[1]", "mode", 0.75, 0.06),
        ("--show intervals", "nodes", "theta[1]", "lower", 0.462, 0.04),
        ("--show probabilities --nodes theta[1]>0.5", "nodes", "theta[1]>0.5", "1", 0.954, 0.03),
        ("--show gelman --nodes theta", "nodes", "multivariate", "psrf", 1, 0.02),
        ("--show geweke", "nodes", "theta[1]", "chain 2", 0, 4),
        ("--show errors", "nodes", "theta[1]", "time_series_se", 0.0025, 0.0015),
        ("--show dic", "penalties", "plugin", "pD", 1.7, 0.3),
        ("--show loo --group k", "criteria", "loo", "elpd", 2 * np.log(1 / 13), 0.01),
        ("--show waic", "criteria", "waic", "elpd", 2 * np.log(1 / 13), 0.01),
        ("--show residuals", "observations", "y[1]", "50%", 0.19, 0.15),
    ],
)
def test_summary_show_option_selects_the_table(saved_fit_paths, options, key, row, column, value, tolerance):
    table = json.loads(invoke_cli("summary", saved_fit_paths[0], "--json", *options.split()).stdout)[key]
    assert table[row][column] == pytest.approx(value, abs=tolerance)


def test_compare_reports_dic_ranks_and_bayes_factor(saved_fit_paths):
    ranks = json.loads(invoke_cli("compare", *saved_fit_paths, "--by", "dic", "--json").stdout)["models"]
    assert [ranks[str(path)]["rank"] for path in saved_fit_paths] == [1, 2]
    factor = json.loads(invoke_cli("compare", *saved_fit_paths, "--by", "bayes-factor", "--json").stdout)["models"][
        str(saved_fit_paths[0])
    ]
    assert factor["log_bayes_factor"] == pytest.approx(-2 * np.log(13 * 220 / 4096), abs=0.02)
    invoke_cli("compare", saved_fit_paths[0], expected_status=2)


def test_plot_report_and_coda_write_their_files(saved_fit_paths, working_directory):
    invoke_cli("plot", saved_fit_paths[0], "--kind", "trace", "--nodes", "theta", "--out", "trace.svg")
    assert "theta[2]" in (working_directory / "trace.svg").read_text()
    invoke_cli("plot", saved_fit_paths[0], "--out", "plot.txt", expected_status=1)
    invoke_cli("report", saved_fit_paths[0], "--out", saved_fit_paths[0], expected_status=1)
    invoke_cli("run", *INPUT_ARGUMENTS, "--seed", 1, "--monitor", "theta[1]", "--report", "report.html")
    assert "found no problem" in (working_directory / "report.html").read_text(encoding="utf-8")
    invoke_cli("coda", saved_fit_paths[0], "--nodes", "theta")
    assert (working_directory / "CODAindex.txt").read_text().startswith("theta[1] 1 ")


def test_loaded_fit_can_be_extended(saved_fit_paths):
    fit = bugs2pymc.load(saved_fit_paths[0])
    original_draws, draw_count = fit.draws("theta"), fit.idata["posterior"].sizes["draw"]
    assert fit.extend(200).idata["posterior"].sizes["draw"] == draw_count + 200
    assert np.array_equal(fit.draws("theta")[:, :draw_count], original_draws)
    assert fit.extend(ess=6000).summary()["ess"].min() >= 6000
    assert fit.log_evidence().value == pytest.approx(-2 * np.log(13), abs=0.01)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_sigint_saves_partial_draws(working_directory):
    """The child process reports its first draws, so that SIGINT arrives during sampling at any machine speed."""
    child_script = """
import signal, sys, bugs2pymc.cli, bugs2pymc.sampling.sampler as sampler
signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal: a background job inherits "ignore"
assess = sampler.assess_convergence
sampler.assess_convergence = lambda *arguments: (print("drawn", file=sys.stderr, flush=True), assess(*arguments))[1]
bugs2pymc.cli.main()"""
    command = [sys.executable, "-c", child_script, "run", *INPUT_ARGUMENTS, "--ess", "1e7", "--out", "fit.nc"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline() == "drawn\n"
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert "interrupted" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 3
    with pytest.warns(TrustWarning, match="interrupted"):
        assert bugs2pymc.load(working_directory / "fit.nc").draws("theta[1]").mean() == pytest.approx(10 / 14, abs=0.02)
