"""The CODA file format: an index file, and one file of draws per chain."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bugs2pymc.files import PathLike, write_atomically
from bugs2pymc.results.variable_draws import VariableDraws


@dataclass(frozen=True, eq=False)
class Series:
    """The draws of one variable, and the iteration number of each draw."""

    variable: VariableDraws
    iterations: np.ndarray


@dataclass(frozen=True)
class CodaLayout:
    """One program's conventions. A file name is the stem plus a suffix; `{}` stands for the chain number."""

    index_suffix: str
    chain_suffix: str
    separator: str
    is_column_major: bool

    def write_files(self, stem: PathLike, all_series: Sequence[Series]) -> list[Path]:
        """Write the files, the index last, and return their paths, the index first."""
        variables = [series.variable.drop_undefined() for series in all_series]
        variables = [sort_column_major(variable) if self.is_column_major else variable for variable in variables]
        line_formats = [
            "".join(f"{iteration}{self.separator}{{!r}}\n" for iteration in series.iterations.tolist())
            for series in all_series
        ]
        paths = [Path(f"{stem}{self.index_suffix}")]
        for chain in range(len(variables[0].values)):
            text = "".join(
                line_format.format(*element_draws.tolist())
                for variable, line_format in zip(variables, line_formats, strict=True)
                for element_draws in variable.values[chain].T.astype(float)
            )
            paths.append(Path(f"{stem}{self.chain_suffix.format(chain + 1)}"))
            write_atomically(paths[-1], text.replace("inf", "Inf").replace("nan", "NA"))
        index_lines, line_count = [], 0
        for variable in variables:
            for label in variable.labels:
                name = re.sub("[#\"']", "_", "".join(label.split()))  # R's read.table would misread these
                first_line, line_count = line_count + 1, line_count + variable.values.shape[1]
                index_lines.append(self.separator.join([name, str(first_line), str(line_count)]) + "\n")
        write_atomically(paths[0], "".join(index_lines))
        return paths


JAGS_LAYOUT = CodaLayout("index.txt", "chain{}.txt", " ", is_column_major=True)
OPENBUGS_LAYOUT = CodaLayout("CODAindex.txt", "CODAchain{}.txt", "\t", is_column_major=False)
WINBUGS_LAYOUT = CodaLayout("Index.txt", "{}.txt", "\t", is_column_major=False)


def sort_column_major(variable: VariableDraws) -> VariableDraws:
    if len(variable.shape) < 2:
        return variable
    order = np.lexsort(np.unravel_index(variable.flat_indices, variable.shape))
    return VariableDraws(variable.name, variable.shape, variable.flat_indices[order], variable.values[..., order])
