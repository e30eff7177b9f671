"""Tells a PyMC model from a BUGS model, without importing PyMC or running any code."""

import os
import re
import sys
from pathlib import Path

from bugs2pymc.data.files import read_source

PYMC_IMPORT_REGEX = re.compile(r"^\s*(?:import|from)\s+pymc\b", re.MULTILINE)


def is_pymc_input(model: object) -> bool:
    """Return whether `model` is a `pm.Model`, or a `.py` file that imports PyMC. Another `.py` file may hold BUGS."""
    if isinstance(model, str | os.PathLike):
        is_python_file = os.fspath(model).endswith(".py") and os.path.isfile(model)
        return is_python_file and bool(PYMC_IMPORT_REGEX.search(read_source(Path(model)).text))
    return "pymc" in sys.modules and isinstance(model, sys.modules["pymc"].Model)
