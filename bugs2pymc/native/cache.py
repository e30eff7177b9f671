"""Cache of compiled programs: the most recent in memory, and on disk for later runs."""

import hashlib
import os
import tempfile
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import platformdirs

from bugs2pymc.native import jit
from bugs2pymc.native.llvm import Module
from bugs2pymc.native.program import EntryPoint, Program, compute_fingerprint

# Heuristics: both limits trade storage for recompilation time.
MAX_DISK_BYTES = 256_000_000
MAX_MEMORY_ENTRY_COUNT = 32
KEYED_LIBRARIES = ("llvmlite", "numpy", "pymc", "pytensor", "scipy")
ENTRY_SUFFIX = ".program"
CHECKSUM_BYTES = 32  # the length of a SHA-256 digest

_memory_cache: OrderedDict[str, Program] = OrderedDict()


def get_directory() -> Path:
    return Path(os.environ.get("BUGS2PYMC_CACHE") or platformdirs.user_cache_dir("bugs2pymc"))


@cache
def _hash_environment() -> str:
    """Hash the inputs to compilation other than the model: host CPU, library versions and compiler source."""
    digest = hashlib.sha256(repr((jit.get_host_target(), [version(name) for name in KEYED_LIBRARIES])).encode())
    package_directory = Path(__file__).parent.parent
    for path in sorted([*package_directory.glob("native/**/*.py"), *package_directory.glob("runtime/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def compute_key(
    source: str,
    data: Mapping[str, np.ndarray],
    structure: Collection[str],
    outputs: Sequence[str],
    entry_points: Sequence[EntryPoint],
) -> str:
    """Return the cache key. It includes finiteness, because code for finite data omits infinity guards."""
    array_signatures = [
        (
            name,
            array.shape,
            array.dtype.str,
            compute_fingerprint(array) if name in structure else bool(np.isfinite(array).all()),
        )
        for name, array in sorted(data.items())
    ]
    key_fields = (_hash_environment(), source, array_signatures, tuple(outputs), tuple(entry_points))
    return hashlib.sha256(repr(key_fields).encode()).hexdigest()


def _compute_checksum(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()


def _read_entry(key: str) -> bytes | None:
    path = get_directory() / (key + ENTRY_SUFFIX)
    try:
        entry_bytes = path.read_bytes()
    except OSError:
        return None
    if entry_bytes[:CHECKSUM_BYTES] != _compute_checksum(key, content := entry_bytes[CHECKSUM_BYTES:]):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction is by modification time, least recently used first
    return content


def _write_entry(key: str, content: bytes) -> None:
    """Write errors are ignored: they only cost a recompilation."""
    directory = get_directory()
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, suffix=ENTRY_SUFFIX, delete=False) as file:
            file.write(_compute_checksum(key, content) + content)
        os.replace(file.name, directory / (key + ENTRY_SUFFIX))
        _evict_disk_entries(directory)


def load_program(key: str) -> Program | None:
    if key not in _memory_cache and (content := _read_entry(key)):
        _store_in_memory(key, Program.from_bytes(content))
    return _memory_cache.get(key)


def store_program(key: str, program: Program) -> None:
    _store_in_memory(key, program)
    if not program.interpreted:
        _write_entry(key, program.to_bytes())


def load_or_compile_library(module: Module) -> jit.Library:
    """Return the machine code of `module`, which is not a model's, from the disk cache if it is there."""
    key = hashlib.sha256((_hash_environment() + module.to_text()).encode()).hexdigest()
    if (code := _read_entry(key)) is None:
        _write_entry(key, code := jit.compile_module(module))
    return jit.Library(code)


def clear_memory_cache() -> None:
    """Clear the in-memory cache; disk entries remain."""
    _memory_cache.clear()


def _store_in_memory(key: str, program: Program) -> None:
    _memory_cache[key] = program
    while len(_memory_cache) > MAX_MEMORY_ENTRY_COUNT:
        _memory_cache.popitem(last=False)


def _evict_disk_entries(directory: Path) -> None:
    entries = []
    for path in directory.glob(f"*{ENTRY_SUFFIX}"):
        with suppress(OSError):  # another process may be evicting concurrently
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        if total_bytes + size <= MAX_DISK_BYTES:
            total_bytes += size
        else:
            with suppress(OSError):
                path.unlink()
