"""The time limit covers initialization and the recovery of draws. A fake clock keeps these tests untimed."""

import threading
import time

import pytest

import bugs2pymc
from bugs2pymc.errors import BugsError
from bugs2pymc.sampling import draw_batch, sampler
from bugs2pymc.sampling.draws import DrawExpander

MODEL = "model { m ~ dnorm(0, 1); for (i in 1:3) { y[i] ~ dnorm(m, 1) } }"
DATA = {"y": [1, 2, 3]}


@pytest.fixture
def pass_deadline(monkeypatch):
    offsets, get_time = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: get_time() + offsets[-1])
    return lambda: offsets.append(10_000)


def test_time_limit_ends_initialization(monkeypatch, pass_deadline):
    initialize_chains, results = sampler.initialize_chains, []

    def initialize_late(*args):
        pass_deadline()
        results.append(initialize_chains(*args))

    monkeypatch.setattr(sampler, "initialize_chains", initialize_late)
    with pytest.raises(BugsError, match="time limit"):
        bugs2pymc.sample(MODEL, DATA, seed=1)
    assert not results


def test_time_limit_keeps_the_draws_that_are_recovered(monkeypatch, pass_deadline):
    expand_draws, release = DrawExpander.__call__, threading.Event()

    def expand_slowly(self, compiled_model, positions, stats, seed_key):
        if seed_key[-1] >= 50:
            release.wait()
        return expand_draws(self, compiled_model, positions, stats, seed_key)

    collect_draws = draw_batch.DrawBatch.collect_draws
    monkeypatch.setattr(draw_batch.DrawBatch, "collect_draws", lambda *args: pass_deadline() or collect_draws(*args))
    monkeypatch.setattr(DrawExpander, "compute_chunk_size", lambda self, compiled_model: 100)
    monkeypatch.setattr(DrawExpander, "__call__", expand_slowly)
    try:
        with pytest.warns(bugs2pymc.TrustWarning, match="time limit"):
            fit = bugs2pymc.sample(MODEL, DATA, seed=1, draws=200)
    finally:
        release.set()
    assert fit.draws("m").shape == (4, 50)
