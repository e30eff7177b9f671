"""A finished translation: its formatted source and its data file."""

from __future__ import annotations

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ruff import find_ruff_bin

from bugs2pymc.files import PathLike, write_atomically
from bugs2pymc.translation.document import DATA_SUFFIX


@dataclass(frozen=True, eq=False)
class Translation:
    """PyMC source and its `data`, which `load_data()` reads from `data_file` (default: named after the source file)."""

    source: str
    data: dict[str, np.ndarray] | None  # None if the model was translated without data
    data_file: str | None = None

    def write_files(self, path: PathLike) -> None:
        """Write the source to `path`, and the data file to the same directory."""
        path = Path(path)
        if self.data is not None:
            lines = (f"  {json.dumps(key)}: {json.dumps(_to_json_value(values))}" for key, values in self.data.items())
            data_path = path.with_name(self.data_file) if self.data_file else path.with_suffix(DATA_SUFFIX)
            write_atomically(data_path, "{\n" + ",\n".join(lines) + "\n}\n")
        write_atomically(path, self.source)


def format_source(source: str) -> str:
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", "-"]
    return subprocess.run(command, input=source, capture_output=True, check=True, encoding="utf-8").stdout


def _to_json_value(values: np.ndarray) -> Any:
    """Convert `values` to nested lists, with integer values as `int` and NaN as None."""
    json_values = values.astype(object)
    is_integer = (np.abs(values) < 2**53) & (values == np.rint(values))
    json_values[is_integer] = values[is_integer].astype(np.int64)
    json_values[np.isnan(values)] = None
    return json_values.tolist()
