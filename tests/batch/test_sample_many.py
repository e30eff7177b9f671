import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from bugs2pymc.batch import executors
from bugs2pymc.batch.driver import sample_many
from bugs2pymc.cli.app import app
from bugs2pymc.errors import BugsError

MODEL = "model { mu ~ dnorm(0, 1)  for (i in 1:N) { y[i] ~ dnorm(mu, 1) } }"
DATASETS = [{"y": [value, value, value]} for value in np.arange(12.0)]


def run_batch(datasets=DATASETS, **options):
    return sample_many(MODEL, datasets, **{"data": {"N": 3}, "seed": 1} | options)


@pytest.fixture(scope="module")
def expected():
    return run_batch(workers=1)


def run_after_first_checkpoints(checkpoint_directory, action):
    """Call `action` in a thread after two fits complete. The returned list receives the completed count."""
    completed_counts = []

    def poll_checkpoints():
        deadline = time.monotonic() + 120
        while (
            completed_count := len(list(checkpoint_directory.glob("*.json"))) - 1
        ) < 2 and time.monotonic() < deadline:
            time.sleep(0.005)
        action()
        completed_counts.append(completed_count)

    threading.Thread(target=poll_checkpoints, daemon=True).start()
    return completed_counts


def test_each_data_set_matches_its_exact_posterior_mean(expected):
    assert expected["dataset"].tolist() == list(range(1, 13))
    assert set(expected["node"]) == {"mu"}
    assert set(expected["status"]) == {"ok"}
    assert (abs(expected["mean"] - 0.75 * np.arange(12)) < 4.5 * expected["mcse"]).all()


def test_results_are_independent_of_order_and_executor(expected):
    with ThreadPoolExecutor(2) as pool:
        table = run_batch({5: DATASETS[4], 2: DATASETS[1]}, executor=pool)
    pd.testing.assert_frame_equal(table, expected.iloc[[4, 1]].reset_index(drop=True), check_exact=True)


def test_process_pool_recovers_from_a_killed_worker(expected, tmp_path):
    existing_children = set(multiprocessing.active_children())
    completed_counts = run_after_first_checkpoints(
        tmp_path, lambda: (set(multiprocessing.active_children()) - existing_children).pop().terminate()
    )
    pd.testing.assert_frame_equal(run_batch(workers=2, resume=tmp_path), expected, check_exact=True)
    assert 0 < completed_counts[0] < len(DATASETS)


def test_dask_cluster_recovers_from_a_killed_worker(expected, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster:
        worker_process = cluster.workers[0].process.process._process
        completed_counts = run_after_first_checkpoints(tmp_path, worker_process.kill)
        table = run_batch(executor=cluster.scheduler_address, resume=tmp_path)
    pd.testing.assert_frame_equal(table, expected, check_exact=True)
    assert 0 < completed_counts[0] < len(DATASETS)


def test_invalid_data_set_is_reported_and_the_batch_continues(tmp_path):
    table = run_batch([DATASETS[0], {"y": [1, 2], "N": "many"}, tmp_path / "absent.R", DATASETS[1]], workers=1)
    assert table["status"].tolist() == ["ok", "error", "error", "ok"]
    assert "absent.R" in table["message"][2]
    assert table["mean"].isna().tolist() == [False, True, True, False]


def test_interrupted_batch_resumes_with_the_saved_seed(tmp_path, monkeypatch):
    original_run_job, job_names = executors.run_job, []

    def interrupt_third_job(job):
        job_names.append(job.name)
        if len(job_names) == 3:
            raise KeyboardInterrupt
        return original_run_job(job)

    monkeypatch.setattr(executors, "run_job", interrupt_third_job)
    with pytest.raises(KeyboardInterrupt):
        run_batch(DATASETS[:4], seed=None, workers=1, resume=tmp_path)
    changed_datasets = [DATASETS[9], *DATASETS[1:4]]
    resumed_table = run_batch(changed_datasets, seed=None, workers=1, resume=tmp_path)
    assert job_names == ["1", "2", "3", "1", "3", "4"]
    pd.testing.assert_frame_equal(
        resumed_table, run_batch(changed_datasets, seed=resumed_table.attrs["seed"], workers=1), check_exact=True
    )


def test_model_syntax_error_is_raised_once():
    with pytest.raises(BugsError):
        sample_many("model { mu ~ }", DATASETS, workers=1)


def test_batch_command_writes_one_table_and_reports_failures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.bug").write_text(MODEL)
    (tmp_path / "sets").mkdir()
    for name, text in {"a.R": "y <- c(4, 4, 4)", "b.R": "y <- c(1, 2"}.items():
        (tmp_path / "sets" / name).write_text(text)
    arguments = ["batch", "model.bug", "sets", "--set", "N=3", "--out", "all.csv", "--workers", "1"]
    result = CliRunner().invoke(app, arguments)
    table = pd.read_csv("all.csv")
    assert result.exit_code == 1
    assert "1 fitted, 0 untrustworthy, 1 failed" in result.stderr
    assert table["status"].tolist() == ["ok", "error"]
    assert table["mean"][0] == pytest.approx(3, abs=0.08)

    (tmp_path / "sets" / "b.R").write_text("y <- c(1, 2, 3)")
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert pd.read_csv("all.csv")["mean"][0] == table["mean"][0]
