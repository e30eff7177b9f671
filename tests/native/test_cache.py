import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bugs2pymc.native import cache, compile_density, compiler
from tests.native.models import build_source, compile_body

BODY = 'pm.Potential("p", -((pm.Flat("x", shape=3)[d["k"]] - d["y"]) ** 2))'
DATA = {"k": np.array([0, 2, 2, 1]), "y": np.array([1.0, 2, 3, 4])}
POSITION = np.array([1.0, 4, 2])


@pytest.fixture
def compilations(monkeypatch):
    calls, compile_program = [], compiler.compile_program
    monkeypatch.setattr(compiler, "compile_program", lambda *args: calls.append(1) or compile_program(*args))
    return calls


def test_new_data_shapes_recompile_but_new_values_do_not(compilations):
    density = compile_body(BODY, DATA)
    cache.clear_memory_cache()
    updated_density = density.with_data({"k": np.array([1, 1, 0, 0])})
    assert (density.logp_grad(POSITION)[0], updated_density.logp_grad(POSITION)[0], len(compilations)) == (-1, -26, 1)
    assert density.with_data({"k": np.array([1]), "y": np.array([0.0])}).logp_grad(POSITION)[0] == -16
    assert len(compilations) == 2


@pytest.mark.parametrize("length", ['int(data["n"])', 'd["n"]'])
@pytest.mark.parametrize("structure", [(), ("n",)])
def test_changed_specialized_data_invalidates_entry(length, structure):
    source = build_source(f'pm.Potential("p", pm.Flat("x") * pt.arange({length}))')
    if "data" in length:
        source = source.replace("for name in data}", "for name in ()}")
    for n, expected in [(3, 3), (5, 10), (3, 3)]:
        assert compile_density(source, {"n": np.array(n)}, structure).logp_grad(np.ones(1))[0] == expected


@pytest.mark.parametrize("corrupt_bytes", [lambda b: b"", lambda b: b[:-9], lambda b: b[:900] + bytes(64) + b[964:]])
def test_corrupt_entry_is_rebuilt(cache_directory, compilations, corrupt_bytes):
    compile_body(BODY, DATA)
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(corrupt_bytes(entry.read_bytes()))
    for _ in range(2):
        cache.clear_memory_cache()
        assert compile_body(BODY, DATA).logp_grad(POSITION)[0] == -1
    assert len(compilations) == 2


def test_unwritable_cache_directory_is_ignored(cache_directory):
    cache_directory.write_text("a regular file, not a directory")
    assert compile_body(BODY, DATA).logp_grad(POSITION)[0] == -1


def test_disk_limit_evicts_oldest_entry(cache_directory, monkeypatch):
    compile_body(BODY, DATA)
    (first_entry,) = cache_directory.iterdir()
    monkeypatch.setattr(cache, "MAX_DISK_BYTES", first_entry.stat().st_size * 1.5)
    compile_body(BODY + " # changed", DATA)
    (remaining_entry,) = cache_directory.iterdir()
    assert remaining_entry != first_entry


def test_cache_hit_imports_neither_pymc_nor_pytensor():
    compile_body(BODY, DATA)
    script = f"""
import sys
from numpy import array
from bugs2pymc.native import compile_density
from bugs2pymc.sampling.nuts import NutsChain
density = compile_density({build_source(BODY)!r}, {DATA!r})
chain = NutsChain(density, {POSITION!r}, seed=1, tune=50)
chain.request(10**6)
chain.wait(0.01)
print(density.logp_grad({POSITION!r})[0], sorted({{"pymc", "pytensor", "arviz", "pandas", "numba"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (result.stdout, result.stderr, result.returncode) == ("-1.0 []\n", "", 0)


def test_threads_do_not_share_a_workspace():
    positions = np.random.default_rng(0).normal(size=(4, 20_000, 3))
    with ThreadPoolExecutor(4) as pool:
        density, *_ = pool.map(lambda _: compile_body(BODY, DATA), range(2))
        actual_logps = [logp for logp, _ in pool.map(density.logp_grad, positions)]
    np.testing.assert_allclose(actual_logps, -((positions[..., DATA["k"]] - DATA["y"]) ** 2).sum(-1))
