import pytest

from bugs2pymc.native import cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BUGS2PYMC_CACHE", str(tmp_path / "cache"))
    cache.clear_memory_cache()
    return tmp_path / "cache"
