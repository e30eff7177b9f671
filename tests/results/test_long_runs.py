"""Checkpoints, signals, continuation, and the resources that an idle fit holds."""

import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info
from typer.testing import CliRunner

import bugs2pymc
from bugs2pymc import BugsError, Fit, TrustWarning
from bugs2pymc.cli.app import app
from bugs2pymc.results.autosave import sample_until_terminated
from bugs2pymc.sampling import chains, checkpoints
from bugs2pymc.sampling.blas import limit_blas_threads

MODEL = "model { theta ~ dbeta(1, 1)\n y ~ dbin(theta, 12)\n new ~ dbin(theta, 12) }"
POSTERIOR_MEAN = 10 / 14
CHILD_PRELUDE = """
import bugs2pymc.cli, bugs2pymc.sampling.checkpoints as checkpoints
checkpoints.CHECKPOINT_INTERVAL_SECONDS = 0
"""
CLI_SCRIPT = "bugs2pymc.cli.main()"
API_SCRIPT = "bugs2pymc.sample('model.bug', {'y': 9}, draws=10**6, out='fit.nc')"
requires_posix = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "model.bug").write_text(MODEL)
    monkeypatch.chdir(tmp_path)


def sample_model(**options):
    return bugs2pymc.sample("model.bug", {"y": 9}, seed=1, **options)


def signal_after_first_checkpoint(script, options, signal_number):
    """Return the exit status of a child process that runs `script` and receives `signal_number` while sampling."""
    arguments = f"run model.bug --set y=9 --out fit.nc {options}".split()
    with subprocess.Popen([sys.executable, "-c", CHILD_PRELUDE + script, *arguments]) as process:
        try:
            while not Path("fit.nc").exists():
                assert process.poll() is None
                time.sleep(0.005)
            process.send_signal(signal_number)
            return process.wait(120)
        finally:
            process.kill()


@requires_posix
def test_killed_run_continues_from_its_checkpoint():
    assert signal_after_first_checkpoint(CLI_SCRIPT, "--draws 60000 --chains 2", signal.SIGKILL) == -signal.SIGKILL
    with pytest.warns(TrustWarning, match="checkpoint"):
        saved_draws = bugs2pymc.load("fit.nc").draws("theta")
    assert saved_draws.shape[1] < 60000
    assert CliRunner().invoke(app, ["extend", "fit.nc"], catch_exceptions=False).exit_code == 0
    draws = bugs2pymc.load("fit.nc").draws("theta")
    assert draws.shape == (2, 60000)
    np.testing.assert_array_equal(draws[:, : saved_draws.shape[1]], saved_draws)
    assert draws.mean() == pytest.approx(POSTERIOR_MEAN, abs=0.003)


@requires_posix
@pytest.mark.parametrize(("script", "expected_status"), [(CLI_SCRIPT, 3), (API_SCRIPT, -signal.SIGTERM)])
def test_sigterm_saves_the_draws(script, expected_status):
    assert signal_after_first_checkpoint(script, "--draws 1000000", signal.SIGTERM) == expected_status
    assert Fit.load("fit.nc").problems[0] == "sampling was interrupted"


def test_checkpoints_do_not_change_the_draws(monkeypatch):
    expected_draws = sample_model(draws=5000).draws("new")
    monkeypatch.setattr(checkpoints, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(chains, "POLL_SECONDS", 0.001)
    checkpoint_lengths = []
    monkeypatch.setattr(
        "bugs2pymc.results.storage.write_checkpoint", lambda _, fit: checkpoint_lengths.append(fit.shape)
    )
    np.testing.assert_array_equal(sample_model(draws=5000, out="fit.nc").draws("new"), expected_draws)
    assert checkpoint_lengths
    np.testing.assert_array_equal(Fit.load("fit.nc").draws("new"), expected_draws)


@pytest.mark.filterwarnings("ignore::bugs2pymc.TrustWarning")
def test_added_draws_keep_an_unmet_ess_target():
    fit = sample_model().extend(ess=1e8, max_time=0.05)
    fit.save("fit.nc")
    for extended_fit in (fit.extend(1), Fit.load("fit.nc").extend(1)):
        assert "is below 1e+08" in " ".join(extended_fit.problems)
    assert fit.extend(ess=1000).trustworthy


def test_extend_without_arguments_leaves_a_finished_fit_unchanged():
    for fit in (sample_model(), sample_model(draws=300).extend(10)):
        shape = fit.shape
        assert pickle.loads(pickle.dumps(fit)).extend().shape == shape


@pytest.mark.parametrize("options", [{"draws": 0}, {"draws": 1.5}, {"ess": -1}, {"draws": 5, "ess": 5}, {"draws": "5"}])
def test_invalid_extension_is_rejected(options):
    with pytest.raises(BugsError, match=r"draws|ess"):
        sample_model(draws=300).extend(**options)


def test_out_cannot_replace_an_input():
    with pytest.raises(BugsError, match="is an input"):
        sample_model(out="model.bug")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts resources in /proc")
def test_idle_fits_hold_no_file_descriptors():
    sample_model()
    descriptor_count = len(os.listdir("/proc/self/fd"))
    fits = [sample_model(), sample_model().extend(10)]
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count
    assert fits[1].shape[1] == fits[0].shape[1] + 10


def test_pickled_fit_is_equivalent():
    fit = sample_model()
    restored_fit = pickle.loads(pickle.dumps(fit))
    assert restored_fit.summary("theta, new, deviance").equals(fit.summary("theta, new, deviance"))
    assert restored_fit.extend(20).shape[1] == fit.shape[1] + 20


def test_overlapping_blas_limits_restore_the_thread_count():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    expected_counts, first_limit, second_limit = get_thread_counts(), limit_blas_threads(), limit_blas_threads()
    with ThreadPoolExecutor(1) as other_thread:
        first_limit.__enter__()
        other_thread.submit(second_limit.__enter__).result()
        first_limit.__exit__(None, None, None)
        assert get_thread_counts() <= {1}
        other_thread.submit(second_limit.__exit__, None, None, None).result()
        assert get_thread_counts() == expected_counts


def test_fit_is_kept_under_another_name_if_the_rename_fails(monkeypatch):
    def deny_access(*arguments):
        raise PermissionError(13, "Access is denied")

    sample_model()  # fills the compile cache, which also renames files
    monkeypatch.setattr(Path, "replace", deny_access)
    result = CliRunner().invoke(app, ["run", "model.bug", "--set", "y=9", "--out", "fit.nc"], catch_exceptions=False)
    (recovered_path,) = Path.cwd().glob("*.nc")
    assert result.exit_code == 1
    assert "Access is denied" in result.stderr
    assert str(recovered_path) in result.stderr
    assert Fit.load(recovered_path).draws("theta").mean() == pytest.approx(POSTERIOR_MEAN, abs=0.02)


@requires_posix
def test_sigterm_stops_the_run_even_if_its_interrupt_is_discarded(monkeypatch):
    generate_draws = chains.ChainGroup.generate_draws

    def generate_after_sigterm(self, draw_count, on_poll):
        generate_draws(self, 100, on_poll)
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        generate_draws(self, draw_count, on_poll)

    monkeypatch.setattr(chains.ChainGroup, "generate_draws", generate_after_sigterm)
    with pytest.warns(TrustWarning, match="interrupted"):
        fit = sample_until_terminated(lambda: sample_model(draws=10**6), lambda fit: None, forward_signal=False)
    assert fit.draws("theta").shape[1] < 10**6
