"""Defers the import of NumPy's development tools, which SciPy triggers and no command uses."""

import importlib.util
import sys

# SciPy's array API layer reads every attribute of NumPy, which imports these subpackages.
DEFERRED_NUMPY_SUBPACKAGES = ("f2py", "testing")


def defer_numpy_subpackages() -> None:
    """Make each of `DEFERRED_NUMPY_SUBPACKAGES` load on its first use. Call this before SciPy is imported."""
    import numpy

    for name in DEFERRED_NUMPY_SUBPACKAGES:
        module_name = f"numpy.{name}"
        if module_name not in sys.modules and (spec := importlib.util.find_spec(module_name)) and spec.loader:
            spec.loader = importlib.util.LazyLoader(spec.loader)
            module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(numpy, name, module)
