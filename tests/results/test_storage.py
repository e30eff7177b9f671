import errno
import os
from pathlib import Path

import arviz_base
import h5py
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import bugs2pymc
from bugs2pymc import BugsError, TrustWarning
from bugs2pymc.files import check_writable
from tests.results.exact_fits import build_exact_fit, build_normal_mean_fit, create_rng

EDGE_CASE_MODEL = """model { # <ü> "quoted"
  chain ~ dnorm(0, 1)
  p_dim_0 <- 2 * chain
  for (i in 1:3) { for (j in 1:2) { p[i, j] <- 10 * i + j + chain } }
  for (i in 1:300) { z[i] ~ dbern(0.5)
    y[i] ~ dnorm(chain + z[i], 1) }
  gap[1] <- 7
  gap[3] <- chain }"""


def build_edge_case_fit(**options):
    monitor = ["chain", "p_dim_0", "p[3,1]", "p[1,2]", "z[2:3]", "gap", "y[1]", "deviance"]
    latent = {"chain": create_rng().normal(size=400), "z": create_rng().integers(2, size=(400, 300))}
    return build_exact_fit(EDGE_CASE_MODEL, {"y": np.linspace(0, 1, 300)}, monitor, total=400, **latent, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def test_saved_posterior_uses_bugs_names_and_indices(path):
    fit = build_edge_case_fit()
    fit.save(path)
    with xr.open_datatree(path) as tree:
        posterior = tree["posterior"].to_dataset().load()
        assert tree["sample_stats"]["diverging"].dtype == bool
    xr.testing.assert_identical(
        posterior, fit.idata["posterior"].to_dataset().sel(z_dim_0=[2, 3])
    )  # PyMC needs all of z
    chain, p = fit.draws("chain"), posterior["p"]
    assert_array_equal(posterior["chain_"], chain)
    assert [p[dim].values.tolist() for dim in p.dims[2:]] == [[1, 3], [1, 2]]
    assert_array_equal(p.values[:, :, 1, 0], 31 + chain)
    assert np.isnan(p.values[:, :, 0, 0]).all()
    assert_array_equal(posterior["gap"][0, 0], [7, np.nan, chain[0, 0]])
    assert "posterior" in arviz_base.convert_to_datatree(str(path))


def test_a_loaded_fit_equals_the_saved_one(path):
    fit = build_edge_case_fit(problems=("stuck",))
    fit.save(path)
    with pytest.warns(TrustWarning, match="stuck"):
        loaded_fit = bugs2pymc.load(path)
    assert loaded_fit.summary().equals(fit.summary())
    assert_array_equal(loaded_fit.draws("z"), fit.draws("z"))
    assert_array_equal(loaded_fit.log_likelihood(), fit.log_likelihood())
    assert (loaded_fit.settings, loaded_fit.plan, loaded_fit.versions) == (fit.settings, fit.plan, fit.versions)
    assert loaded_fit.model.program.source == fit.model.program.source


def test_integer_latents_are_downcast_and_not_duplicated(path):
    build_edge_case_fit().save(path)
    with h5py.File(path) as file:
        sizes = sorted(array.nbytes for name, array in file["bugs2pymc"].items() if name.startswith("a"))
    assert sizes[-2:] == [8 * 300, 400 * 298]


def test_format_1_fixture_loads():
    fit = bugs2pymc.load(Path(__file__).with_name("format-1.nc"))
    assert (fit.shape, fit.seed, fit.trustworthy) == ((4, 25), 1, True)
    assert list(fit.summary().index) == ["m", "y[2]", "y[3]"]
    assert fit.draws("m").mean() == pytest.approx(-0.192782850)
    assert fit.draws("sum(z[])").sum() == 187
    assert fit.model.inits[0]["m"] == 0.5


def test_format_2_fixture_loads():
    fit = bugs2pymc.load(Path(__file__).with_name("format-2.nc"))
    assert (fit.shape, fit.seed, fit.trustworthy) == ((2, 100), 1, True)
    assert fit.summary()["mean"].to_dict() == pytest.approx(
        {"rate[1]": 2.476069, "rate[2]": 4.932661, "total": 7.408731}
    )
    assert list(fit.idata["posterior"]["group"]) == ["a", "b"]
    assert list(fit.draws("y")[0, 0]) == [3, 8]


@pytest.mark.parametrize(
    "corrupt_contents",
    [lambda contents: b"", lambda contents: b"model {}", lambda contents: contents[: len(contents) // 2]],
)
def test_corrupt_file_raises_bugs_error(path, corrupt_contents):
    build_normal_mean_fit().save(path)
    path.write_bytes(corrupt_contents(path.read_bytes()))
    with pytest.raises(BugsError, match="damaged"):
        bugs2pymc.load(path)


def test_missing_foreign_and_newer_files_have_distinct_errors(path):
    with pytest.raises(BugsError, match="no such file"):
        bugs2pymc.load(path)
    build_normal_mean_fit().idata.to_netcdf(path)
    with pytest.raises(BugsError, match="not a fit saved by bugs2pymc"):
        bugs2pymc.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["bugs2pymc_format"] = 3
    with pytest.raises(BugsError, match="format 3"):
        bugs2pymc.load(path)


def test_full_disk_preserves_the_existing_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_text("older")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(BugsError, match="No space left"):
        build_normal_mean_fit().save(path)
    assert path.read_text() == "older"
    assert list(path.parent.iterdir()) == [path]


def test_writability_check_creates_no_files(tmp_path, path):
    check_writable(path)
    for invalid_path in (tmp_path, tmp_path / "absent" / "fit.nc"):
        with pytest.raises(BugsError, match="cannot write"):
            check_writable(invalid_path)
    assert not list(tmp_path.iterdir())
