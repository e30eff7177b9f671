"""A cached run of a small model spends most of its time on imports, so it must import only what it uses."""

import os
import subprocess
import sys
from importlib.metadata import packages_distributions

import scipy

from bugs2pymc import lazy_imports

MODEL = """model {
  for (i in 1:4) { y[i] ~ dbin(p[i], 5)
    logit(p[i]) <- alpha + beta * x[i] }
  alpha ~ dnorm(0, 0.25)
  beta ~ dnorm(0, 0.25)
}
"""
DATA = "x <- c(-1, -0.5, 0.5, 1)\ny <- c(0, 2, 3, 5)\n"
# The installed packages that a cached run may import. Typer imports the second row.
ALLOWED_PACKAGES = {
    "arro3", "charset_normalizer", "h5py", "llvmlite", "numpy", "nutpie", "platformdirs", "scipy", "threadpoolctl",
    "annotated_doc", "colorama", "shellingham", "typer", "typing_extensions",
}  # fmt: skip
SLOW_MODULES = {
    "nutpie", "numpy.f2py.f2py2e", "numpy.testing.overrides",
    "bugs2pymc.batch", "bugs2pymc.results.criteria", "bugs2pymc.results.prediction", "bugs2pymc.scripts",
    "bugs2pymc.translation", "bugs2pymc.native.emit", "bugs2pymc.native.vecmath",
    *(f"scipy.{name}" for name in scipy.submodules),  # take these from `bugs2pymc.lazy_imports`
}  # fmt: skip
COMMAND_SCRIPT = """
import atexit, sys
preloaded_modules = set(sys.modules)
from bugs2pymc.cli import main
atexit.register(lambda: print(*sys.modules.keys() - preloaded_modules))
main()
"""
DEFERRED_IMPORT_SCRIPT = """
from bugs2pymc.cli.deferred_imports import defer_numpy_subpackages
defer_numpy_subpackages()
import numpy, scipy.special
from numpy.testing import assert_equal
print(assert_equal is numpy.testing.assert_equal, callable(numpy.f2py.get_include))
"""


def test_cached_run_imports_no_slow_module(tmp_path):
    (tmp_path / "model.bug").write_text(MODEL)
    (tmp_path / "data.R").write_text(DATA)

    def collect_imported_modules():
        arguments = ["run", tmp_path / "model.bug", "--data", tmp_path / "data.R", "--seed", "1"]
        arguments += ["--out", tmp_path / "fit.nc"]
        environment = os.environ | {"BUGS2PYMC_CACHE": str(tmp_path / "cache")}
        output = subprocess.check_output([sys.executable, "-c", COMMAND_SCRIPT, *arguments], env=environment, text=True)
        return set(output.splitlines()[-1].split())

    assert "pymc" in collect_imported_modules()
    modules = collect_imported_modules()
    assert sorted(modules & SLOW_MODULES) == []
    assert sorted(modules & packages_distributions().keys() - ALLOWED_PACKAGES - {"bugs2pymc"}) == []


def test_common_ufuncs_are_those_of_the_public_package():
    for name in lazy_imports.COMMON_UFUNC_NAMES:
        assert getattr(lazy_imports.special, name) is getattr(scipy.special, name)


def test_deferred_numpy_subpackages_load_on_first_use():
    output = subprocess.check_output([sys.executable, "-c", DEFERRED_IMPORT_SCRIPT], text=True)
    assert output.split() == ["True", "True"]
