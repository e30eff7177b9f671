"""Command scripts of JAGS, OpenBUGS and WinBUGS."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import special
from typer.testing import CliRunner

from bugs2pymc.cli.app import app, console_app

JAGS_HEADER = 'model in "model.bug"\ndata in data.R\ncompile, nchains(2)\ninitialize\n'
OPENBUGS_HEADER = "modelCheck('model.bug')\nmodelData('data.txt')\nmodelCompile(2)\nmodelGenInits()\n"
COUNTS = np.array([3, 5, 4])


def run_script(text, expected_status=0, seed_arguments=("--seed", "1")):
    Path("script").write_text(text)
    result = CliRunner().invoke(app, ["script", "script", *seed_arguments], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def read_coda(index_path, chain_path):
    rows = np.loadtxt(chain_path, ndmin=2)
    index = [line.split() for line in Path(index_path).read_text().splitlines()]
    return {name: rows[int(first) - 1 : int(last)] for name, first, last in index}


def read_table(path):
    return {name: float(value) for name, value in map(str.split, Path(path).read_text().splitlines())}


@pytest.mark.skipif(not shutil.which("jags"), reason="JAGS is not installed")
def test_output_files_match_those_of_jags(project_directory):
    script = """/* Monitors that start, stop and thin
       differently */
    load dic
    model in ../model.bug
    data in "../data.R"
    compile, nchains(2)
    initialize
    update 10
    monitor rate, thin(3)
    monitor set deviance
    monitor future, type(mean)
    monitor b[1:2,2], type(variance) thin(1)
    update 1001
    monitor b
    monitor y[2], thin(500)
    update 3000, by(100)
    coda *
    coda rate, stem(rate.)
    monitor clear rate
    coda *, stem("later")
    exit
    """
    Path("expected").mkdir()
    Path("actual").mkdir()
    Path("expected/script").write_text(script)
    subprocess.run(["jags", "script"], cwd="expected", check=True, capture_output=True)
    run_script("cd actual\nrun ../expected/script\n")
    expected_paths = sorted(Path("expected").glob("*.txt"))
    assert sorted(path.name for path in Path("actual").iterdir()) == [path.name for path in expected_paths]
    for expected_path in expected_paths:
        actual_path = Path("actual", expected_path.name)
        if "index" in expected_path.name:
            assert actual_path.read_text() == expected_path.read_text()
        elif "table" in expected_path.name:
            assert read_table(actual_path) == pytest.approx(read_table(expected_path), rel=0.25)
        else:
            index_path = re.sub(r"chain\d", "index", str(expected_path))
            expected = read_coda(index_path, expected_path)
            for name, rows in read_coda(index_path, actual_path).items():
                np.testing.assert_array_equal(rows[:, 0], expected[name][:, 0])
                assert rows[:, 1].mean() == pytest.approx(expected[name][:, 1].mean(), rel=0.05)


def test_draws_are_joint_and_successive_updates_are_new():
    run_script(JAGS_HEADER + "monitor rate\nmonitor b, thin(2)\nupdate 400\nupdate 400\ncoda *")
    draws = read_coda("CODAindex.txt", "CODAchain2.txt")
    np.testing.assert_allclose(draws["b[2,1]"], draws["rate"][::2] * [1, 3])
    assert not set(draws["rate"][1:400, 1]) & set(draws["rate"][401:, 1])
    assert draws["rate"][:, 1].mean() == pytest.approx(13 / 4, abs=0.2)


def test_runjags_script_on_standard_input():
    Path("sim.1").mkdir()
    Path("inits1.txt").write_text('"rate" <- 2\n".RNG.name" <- "base::Super-Duper"\n".RNG.seed" <- 4\n')
    script = """load glm\nset factory "bugs::Conjugate" off, type(sampler)
    model in <"model.bug">\ndata in "data.R"\ncompile, nchains(2)\nparameters in "inits1.txt", chain(1)\ninitialize
    adapt 1000\nupdate 4000\nmonitor deviance, type(mean) thin(1)\nmonitor pD, type(mean) thin(1)
    monitor rate, thin(1)\nupdate 4000\nparameters to "out2.Rdump", chain(2)
    coda deviance, stem("sim.1/deviance")\ncoda pD, stem("sim.1/pd")
    monitor clear deviance, type(mean)\nmonitor clear pD, type(mean)
    coda *, stem(sim.1/CODA)\nsamplers to sim.1/samplers.csv\nupdate 0\nmodel clear\nexit\n"""
    output = CliRunner().invoke(console_app, [], input=script, catch_exceptions=False).output
    assert output.split()[:4:3] == ["Welcome", "4.3.2"]
    assert output.endswith("\nUpdating 0\nDeleting model\n")
    # For rate ~ Gamma(13, 4): E[rate] = 13 / 4, E[log rate] = digamma(13) - log 4, and Cov(rate, log rate) = 1 / 4.
    deviance = -2 * (COUNTS * (special.digamma(13) - np.log(4)) - 13 / 4 - special.gammaln(COUNTS + 1))
    assert list(read_table("sim.1/deviancetable0.txt").values()) == pytest.approx(deviance, abs=0.08)
    assert read_table("sim.1/pdtable0.txt") == pytest.approx({f"y[{i}]": 1 / 4 for i in (1, 2, 3)}, abs=0.06)
    last_rate = float(read_coda("sim.1/CODAindex.txt", "sim.1/CODAchain2.txt")["rate"][-1, 1])
    assert f"`rate` <- {last_rate!r}\n" in Path("out2.Rdump").read_text()

    continuation = JAGS_HEADER + "parameters in out2.Rdump\nmonitor rate\nupdate 5\ncoda *, stem({})"
    for stem in "ab":
        run_script(continuation.format(stem), seed_arguments=())
    assert Path("achain1.txt").read_text() == Path("bchain1.txt").read_text()


def test_console_ends_an_error_with_the_line_that_runjags_waits_for():
    result = CliRunner().invoke(console_app, [], input="model in absent.bug\n", catch_exceptions=False)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "Deleting model")


def test_later_jags_data_replace_earlier_data():
    Path("new.R").write_text("y <- c(30, 50, 40)")
    run_script("data in data.R\ndata in new.R\nmodel in model.bug\ncompile\ndata to used.R")
    assert "`y` <- c(30,50,40)" in Path("used.R").read_text()


def test_winbugs_script_selects_draws_and_uses_its_own_layout():
    Path("inits.txt").write_text("list(rate = 1)")
    result = run_script(
        """display ('log')\ncheck('model.bug')\ndata('data')\ncompile(2)\ninits(2, '.\\inits.txt')\ngen.inits()
        thin.updater(10)\nupdate(100)  # burn-in\nset(rate); set (b[ , ])\ndic.set()\nupdate(1e+03)
        beg(601)\nthin.samples(2)\nstats(*)\nhistory(*)\ndic.stats()\ncoda(*, 'out')\nsave('log.odc')\nquit()"""
    )
    assert Path("outIndex.txt").read_text() == "b[1,2]\t1\t250\nb[2,1]\t251\t500\nb[2,2]\t501\t750\nrate\t751\t1000\n"
    rows = read_coda("outIndex.txt", "out2.txt")["rate"]
    np.testing.assert_array_equal(rows[:, 0], np.arange(601, 1101, 2))
    assert rows[:, 1].mean() == pytest.approx(13 / 4, abs=0.25)
    assert Path("log.txt").read_text() == result.stdout
    assert re.search(r"rate +3\.\d.*plugin", result.stdout, re.DOTALL)


def test_openbugs_stem_may_be_a_directory():
    Path("out").mkdir()
    run_script(OPENBUGS_HEADER + "samplesSet('rate')\nmodelUpdate(20, 2, 20)\nsamplesCoda('*', 'out//')")
    assert read_coda("out/CODAindex.txt", "out/CODAchain2.txt")["rate"].shape == (20, 2)


def test_failed_convergence_writes_the_draws_and_exits_with_status_3():
    Path("model.bug").write_text("model { a ~ dflat()\n b ~ dflat()\n N ~ dnorm(a + b, 1) }")
    result = run_script(JAGS_HEADER + "monitor a\nupdate 10\ncoda *", expected_status=3)
    assert "cannot be trusted" in result.stderr
    assert Path("CODAindex.txt").read_text() == "a 1 10\n"


def test_command_without_draws_does_not_lose_the_other_output():
    result = run_script(JAGS_HEADER + "monitor rat\nmonitor rate\nupdate 5\ncoda rat\ncoda *", expected_status=1)
    assert "script:5: cannot monitor rat" in result.stderr
    assert Path("CODAindex.txt").read_text() == "rate 1 5\n"


@pytest.mark.parametrize(
    ("header", "line", "expected_message"),
    [
        (JAGS_HEADER, "system rm data.R", "cannot run shell commands"),
        (JAGS_HEADER, "updat 10", "did you mean update?"),
        (JAGS_HEADER, "update -5", "must be an integer from 0"),
        (JAGS_HEADER, "monitor rate, thin(0)", "must be an integer from 1"),
        (JAGS_HEADER, "monitor rate, stem(a)", "write monitor clear NODE"),
        (JAGS_HEADER, "monitor rate, type(WAIC)", "the monitor types are"),
        (JAGS_HEADER, "monitor pD", "type(mean)"),
        (JAGS_HEADER, "load wiener", "the modules are"),
        (JAGS_HEADER, "parameters to out.R, chain(3)", "there is no chain 3"),
        (JAGS_HEADER, "data to data.R", "is an input"),
        (JAGS_HEADER, "coda *, stem(absent/out)", "cannot write"),
        (JAGS_HEADER, "parameters in absent.R", "there is no file"),
        (JAGS_HEADER, "run absent", "there is no file"),
        (JAGS_HEADER, "run script", "more than 100 scripts"),
        ("\n\n\n\n", "update 5", "has not been compiled"),
        (OPENBUGS_HEADER, "modelExternalize('a.bug')", "not supported"),
        (OPENBUGS_HEADER, "modelUpdate()", "wrong number of arguments"),
        (OPENBUGS_HEADER, "modelUpdate(10", "not a script command"),
        (OPENBUGS_HEADER, "sampleSet(rate)", "did you mean samplesSet?"),
    ],
)
def test_bad_command_is_reported_with_its_line(header, line, expected_message):
    message = run_script(header + line, expected_status=1).stderr
    assert expected_message in message
    assert "--> script:5:1" in message
