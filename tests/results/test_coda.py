"""Comparison with R's coda 0.19-4, which computed the expected values from `build_autoregressive_fit().to_coda()`."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from bugs2pymc import BugsError
from tests.results.exact_fits import build_exact_fit, build_normal_mean_fit

MODEL = "model { for (k in 1:3) { x[k] ~ dnorm(0, 1)\n y[k] ~ dnorm(x[k], 1) } }"


def build_autoregressive_fit():
    """Build a fit of white noise, an AR(1) series and a skewed AR(2) series. RandomState's stream is stable."""
    noise = np.random.RandomState(7).standard_normal((3, 4, 500))
    autocorrelated_draws = lfilter([1], [1, -0.95], noise[1]) + 0.3 * noise[0]
    skewed_draws = np.exp(lfilter([0.4], [1, -0.5, -0.3], noise[2]))
    return build_exact_fit(
        MODEL, {"y": [0, 0, 0]}, total=2000, x=np.stack([noise[0], autocorrelated_draws, skewed_draws], axis=-1)
    )


@pytest.mark.parametrize(
    ("second_half", "factors", "limits", "multivariate"),
    [
        (False, [1.001393898, 1.044035275, 1.007851839], [1.005315525, 1.124857641, 1.022498602], 1.044905236),
        (True, [1.003900511, 1.170540091, 1.013854610], [1.012841781, 1.474436102, 1.033940198], 1.189428613),
    ],
)
def test_gelman_rubin(second_half, factors, limits, multivariate):
    result = build_autoregressive_fit().gelman_rubin(second_half=second_half)
    assert_allclose(result.table.T, [factors, limits], rtol=1e-8)
    assert result.multivariate == pytest.approx(multivariate, rel=1e-8)


def test_geweke():
    expected = [
        [0.2922320294, -1.7573287154, -0.2536416485, -1.0712642738],
        [-2.9821471109, 2.0849340707, 1.3297669649, 1.5516286919],
        [-0.5143016819, 0.5931774998, 0.7961159908, -0.0365090577],
    ]
    assert_allclose(build_autoregressive_fit().geweke(), expected, rtol=1e-7)


def test_standard_errors():
    result = build_autoregressive_fit().standard_errors()
    assert_allclose(result["naive_se"], [0.02210716879, 0.06929107660, 0.01554728896], rtol=1e-8)
    assert_allclose(result["time_series_se"], [0.02209919281, 0.37579879023, 0.04748920096], rtol=1e-8)
    assert_allclose(result["effective_size"], [2000, 65.95965728, 215.26634507], rtol=1e-8)


def test_moments_and_hpd_interval():
    fit = build_autoregressive_fit()
    assert_allclose(fit.summary()["sd"], [0.9886626439, 3.0987911503, 0.6952958996], rtol=1e-8)
    expected = [[-2.0298657938, 1.782629260], [-6.1356717556, 5.958164482], [0.2231380927, 2.563969910]]
    assert_allclose(fit.intervals()[["hpd_lower", "hpd_upper"]], expected, rtol=1e-8)


def test_collinear_nodes_have_no_multivariate_factor_and_constants_are_skipped():
    result = build_normal_mean_fit().gelman_rubin(["m", "2 * m", "y[1]"])
    assert list(result.table.index) == ["m", "2 * m"]
    assert np.isnan(result.multivariate)


def test_diagnostics_reject_all_constant_nodes():
    with pytest.raises(BugsError, match="vary"):
        build_normal_mean_fit().geweke("y")


def build_matrix_fit():
    text = "model { for (i in 1:2) { for (j in 1:2) { a[i, j] ~ dnorm(10 * i + j, 100) } } }"
    return build_exact_fit(text, total=40)


def test_coda_files_use_column_major_order(tmp_path):
    fit = build_matrix_fit()
    index_path, *chain_paths = fit.to_coda(tmp_path / "CODA")
    assert index_path.read_text().splitlines() == ["a[1,1] 1 10", "a[2,1] 11 20", "a[1,2] 21 30", "a[2,2] 31 40"]
    assert_allclose(np.loadtxt(chain_paths[3])[10:20].T, [np.arange(1, 11), fit.draws("a[2, 1]")[3]], rtol=0)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_r_reads_the_files(tmp_path):
    fit = build_matrix_fit()
    fit.to_coda(tmp_path / "CODA")
    script = """if (!requireNamespace("coda")) quit(status = 9)
    cat(mean(coda::read.coda("CODAchain2.txt", "CODAindex.txt", quiet = TRUE)[, "a[1,2]"]))"""
    process = subprocess.run(["Rscript", "-e", script], cwd=tmp_path, capture_output=True, text=True)
    if process.returncode == 9:
        pytest.skip("needs coda")
    assert float(process.stdout) == pytest.approx(fit.draws("a[1, 2]")[1].mean())
