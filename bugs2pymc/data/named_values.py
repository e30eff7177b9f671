"""Reading of data or initial values for a model that is not BUGS text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bugs2pymc.data.entries import flatten_entries, merge_entry_sets
from bugs2pymc.data.formats import read_data
from bugs2pymc.errors import make_error
from bugs2pymc.syntax.tree import Dialect


def read_named_values(sources: Sequence[Any], names: set[str], dialect: Dialect | None) -> dict[str, np.ndarray]:
    """Return the arrays in `sources`. `names` are those that the model may use, for which bad values are errors."""
    entry_sets = [entry_set for source in sources for entry_set in read_data(source, names)]
    format_dialects = {entry_set.dialect for entry_set in entry_sets if entry_set.dialect}
    dialect = dialect or (format_dialects.pop() if len(format_dialects) == 1 else None)
    for entry in (entry for entry_set in entry_sets for entry in flatten_entries(entry_set.entries, names)):
        if dialect is None and entry.row_major_values is not None:
            message = f"JAGS fills {entry.name} by columns, and WinBUGS by rows"
            raise make_error("ambiguous-dialect", message, entry.span, help="choose with --dialect jags|winbugs")
    return merge_entry_sets(entry_sets, names, dialect or "jags").values
