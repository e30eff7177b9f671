from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bugs2pymc.errors import BugsError

InteractiveShell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell

MODEL = "model { mu ~ dnorm(0, 1)  for (i in 1:n.obs) { y[i] ~ dnorm(mu, 1) } }"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell()
    shell.run_line_magic("load_ext", "bugs2pymc")
    shell.user_ns.update(n_obs=3, y=np.full(3, 4.0), i=7)
    return shell


def test_magic_reads_data_from_and_stores_the_fit_in_the_namespace(shell, capsys):
    fit = shell.run_cell_magic("bugs", "result --seed 1 --draws 500", MODEL)
    assert shell.user_ns["result"] is fit
    assert fit.shape == (4, 500)
    assert fit.draws("mu").mean() == pytest.approx(3, abs=0.06)
    assert "data from the notebook: n.obs, y" in capsys.readouterr().out


def test_variable_named_like_a_parameter_requires_the_data_option(shell):
    shell.user_ns["mu"] = 4.0
    with pytest.raises(BugsError, match=r"--data n\.obs,y estimates mu"):
        shell.run_cell_magic("bugs", "", MODEL)
    assert shell.run_cell_magic("bugs", "--seed 1 --data n.obs,y", MODEL).draws("mu").std() > 0.4


def test_data_option_accepts_a_data_frame_and_a_file(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sizes.R").write_text("n.obs <- 3")
    shell.user_ns["frame"] = pd.DataFrame({"y": [8.0, 8, 8]})
    fit = shell.run_cell_magic("bugs", "--seed 1 --data frame --data sizes.R", MODEL)
    assert fit.draws("mu").mean() == pytest.approx(6, abs=0.08)


def test_translation_is_printed_and_stored(shell, capsys):
    assert shell.run_cell_magic("bugs", "source --translate", MODEL) is None
    assert "def build_model" in shell.user_ns["source"]
    assert shell.user_ns["source"] in capsys.readouterr().out


def test_error_shows_the_source_line_without_a_traceback(shell, capsys):
    assert not shell.run_cell("%%bugs\nmodel {\n  y[1] ~ dnrom(0, 1)\n}").success
    stdout = capsys.readouterr().out
    assert "y[1] ~ dnrom(0, 1)" in stdout
    assert ".py" not in stdout


def test_tutorial_notebook_runs():
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "tutorial.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=600)
    cell_outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("<table" in data.get("text/html", "") and "r_hat" in data["text/html"] for data in cell_outputs)
    assert any("image/png" in data for data in cell_outputs)
