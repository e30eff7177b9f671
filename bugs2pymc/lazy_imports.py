"""SciPy subpackages that are imported on first use, because importing them takes a fifth of a small model's run.

A module that names their classes in annotations needs `from __future__ import annotations`.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
import threading
from types import ModuleType
from typing import Any

# The ufuncs that most models need. `scipy.special` exports them unchanged from the extension module below.
COMMON_UFUNC_NAMES = frozenset({
    "betaln", "erf", "erfc", "erfcx", "expit", "gamma", "gammainc", "gammaincc", "gammaln", "log_expit", "log_ndtr",
    "logit", "ndtr", "psi", "xlog1py", "xlogy",
})  # fmt: skip
COMMON_UFUNC_MODULE = "scipy.special._special_ufuncs"

_EXTENSION_LOCK = threading.Lock()


def import_extension_module(name: str) -> ModuleType:
    """Import the extension module `name` without running the `__init__` of the package that contains it."""
    package = importlib.util.find_spec(name.rpartition(".")[0])
    with _EXTENSION_LOCK:
        if name not in sys.modules:
            spec = package and importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class _LazyModule:
    """A proxy for a module. Unlike `importlib.util.LazyLoader` before Python 3.12.3, it is thread-safe."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        is_common_ufunc = self._name == "scipy.special" and attribute in COMMON_UFUNC_NAMES
        module = (
            import_extension_module(COMMON_UFUNC_MODULE) if is_common_ufunc else importlib.import_module(self._name)
        )
        setattr(self, attribute, value := getattr(module, attribute))
        return value


csgraph: Any = _LazyModule("scipy.sparse.csgraph")
linalg: Any = _LazyModule("scipy.linalg")
sparse: Any = _LazyModule("scipy.sparse")
special: Any = _LazyModule("scipy.special")
