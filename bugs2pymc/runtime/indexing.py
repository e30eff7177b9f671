"""Index arrays for the loops of a translation."""

import numpy as np


def index_ragged(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return the rows i and columns j, from 0, of a loop over first[i]:last[i]."""
    j = np.arange(1, np.max(last) + 1)
    return np.array(np.nonzero((j >= np.c_[first]) & (j <= np.c_[last])))
