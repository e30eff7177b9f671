import numpy as np
import pytest
from arviz_stats.base import array_stats

from bugs2pymc.diagnostics.estimators import compute_diagnostics


def simulate_ar1_chains(correlation, draw_count, seed):
    x = np.random.default_rng(seed).normal(size=(4, draw_count))
    for t in range(1, draw_count):
        x[:, t] += correlation * x[:, t - 1]
    return x


@pytest.mark.parametrize(
    "x",
    [
        simulate_ar1_chains(0, 501, 1),
        simulate_ar1_chains(0.9, 1000, 2),
        simulate_ar1_chains(-0.4, 400, 3),
        np.exp(3 * simulate_ar1_chains(0.5, 300, 4)),
        simulate_ar1_chains(0.3, 300, 5) + np.arange(4)[:, None],
        np.round(simulate_ar1_chains(0.6, 600, 6)),
    ],
    ids=["independent", "autocorrelated", "antithetic", "skewed", "shifted", "ties"],
)
def test_diagnostics_match_arviz(x):
    diagnostics = compute_diagnostics(x[:, :, None])
    axes = {"chain_axis": 0, "draw_axis": 1}
    assert diagnostics.bulk_ess[0] == pytest.approx(array_stats.ess(x, method="bulk", **axes), rel=1e-6)
    assert diagnostics.tail_ess[0] == pytest.approx(
        array_stats.ess(x, method="tail", prob=(0.05, 0.95), **axes), rel=1e-6
    )
    assert diagnostics.rhat[0] == pytest.approx(array_stats.rhat(x, method="rank", **axes), rel=1e-9)
    assert diagnostics.mcse[0] == pytest.approx(array_stats.mcse(x, method="mean", **axes), rel=1e-6)


def test_constant_and_nan_nodes_have_nan_diagnostics():
    diagnostics = compute_diagnostics(np.broadcast_to([2.0, np.nan], (4, 50, 2)))
    assert np.isnan([diagnostics.bulk_ess, diagnostics.tail_ess, diagnostics.rhat]).all()
    assert diagnostics.mcse[0] == 0


def test_distinct_constant_chains_have_large_rhat():
    assert compute_diagnostics(np.broadcast_to(np.arange(4.0)[:, None, None], (4, 50, 1))).rhat > 10
