import ctypes
from contextlib import closing

import numpy as np
import pytest

from bugs2pymc.errors import BugsError
from bugs2pymc.sampling.nuts import NutsChain
from tests.native.models import compile_body

NORMAL_BODY = 'pm.Normal("x", [1.0, -2.0], [0.01, 30.0])'
MODE = np.array([1.0, -2.0])


def run_chain(density, initial_point, *draw_counts, **settings):
    with closing(NutsChain(density, initial_point, seed=3, tune=300, **settings)) as chain:
        for draw_count in draw_counts:
            chain.request(draw_count)
            assert chain.wait(100)
            assert chain.draw_count == draw_count
        return chain.take(0, chain.draw_count)


@pytest.mark.parametrize("low_rank", [False, True])
def test_moments_are_correct_from_zero_gradient_initial_point(low_rank):
    density = compile_body(NORMAL_BODY)
    x, stats = run_chain(density, MODE, 4000, low_rank=low_rank)
    assert (x.mean(0) - MODE) / [0.01, 30] == pytest.approx([0, 0], abs=0.08)
    assert x.std(0) == pytest.approx([0.01, 30], rel=0.06)
    assert stats["lp"] == pytest.approx(density.logp_grad(x)[0])
    assert not stats["diverging"].any()


def test_draws_are_independent_of_request_sizes():
    density = compile_body(NORMAL_BODY)
    (x, stats), (y, incremental_stats) = run_chain(density, MODE, 600), run_chain(density, MODE, 0, 1, 7, 250, 600)
    assert np.array_equal(x, y)
    assert all(np.array_equal(stats[name], incremental_stats[name]) for name in stats)
    thinned_draws, thinned_stats = run_chain(density, MODE, 50, 200, thin=3)
    assert np.array_equal(thinned_draws, x[2::3])
    assert thinned_stats["n_steps"].sum() == stats["n_steps"].sum()


def test_support_boundary_divergences_are_distinguished_from_others():
    density = compile_body('x = pm.Normal("x")\npm.Potential("boundary", pt.switch(x > 0, 0, -np.inf))')
    x, stats = run_chain(density, np.ones(1), 6000)
    assert x.mean() == pytest.approx(np.sqrt(2 / np.pi), abs=0.06)
    assert stats["diverging"].any()
    assert np.array_equal(stats["hit_wall"], stats["diverging"])
    funnel = compile_body('pm.Normal("x", 0, pt.exp(pm.Normal("s", 0, 3)), shape=5)')
    _, stats = run_chain(funnel, np.ones(6), 3000, target_accept=0.5)
    assert (stats["diverging"] & ~stats["hit_wall"]).any()


@pytest.mark.parametrize("low_rank", [False, True])
def test_zero_gradient_direction_is_sampled(low_rank):
    density = compile_body('pm.Normal("y")\npm.Potential("box", pt.switch(abs(pm.Flat("x")) < 1, 0, -np.inf))')
    x, _ = run_chain(density, np.full(2, 0.5), 8000, low_rank=low_rank)
    assert x.std(0) == pytest.approx([1, 1 / np.sqrt(3)], rel=0.12)


def test_invalid_initial_point_range_or_closed_chain_raises():
    density = compile_body(NORMAL_BODY)
    with pytest.raises(BugsError, match="starting point"):
        NutsChain(density, np.array([np.inf, 0]), seed=1, tune=10)
    chain = NutsChain(density, MODE, seed=1, tune=10)
    chain.request(10**9)
    assert not chain.wait(0.01)
    with pytest.raises(ValueError, match="out of range"):
        chain.take(0, 10**9)
    chain.close()
    with pytest.raises(ValueError, match="closed"):
        chain.request(1)


def test_suspended_chain_continues_with_new_random_numbers():
    with closing(NutsChain(compile_body(NORMAL_BODY), MODE, seed=3, tune=300)) as chain:
        segments = []
        for start in (0, 2000, 4000):
            chain.request(start + 2010)
            assert chain.wait(100)
            segments.append((chain.take(start, start + 2000)[0] - MODE) / [0.01, 30])
            chain.suspend(start + 2000)
            assert chain.draw_count == start + 2000
    assert np.std(segments, axis=1) == pytest.approx(np.ones((3, 2)), rel=0.08)
    # Chains that reuse a seed couple, and their draws are then highly correlated.
    assert np.corrcoef(np.array(segments)[..., 0]) == pytest.approx(np.eye(3), abs=0.1)


def test_sampler_failure_is_raised_by_wait(monkeypatch):
    density = compile_body(NORMAL_BODY)
    workspace = density.create_workspace()
    fail_fatally = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(lambda *arguments: -1)
    workspace.logp_grad = ctypes.cast(fail_fatally, ctypes.c_void_p).value
    density.logp_grad(MODE)  # creates this thread's workspace before the patch
    monkeypatch.setattr(density, "create_workspace", lambda: workspace)
    with closing(NutsChain(density, MODE, seed=1, tune=10)) as chain:
        chain.request(10)
        with pytest.raises(RuntimeError):
            chain.wait(20)
