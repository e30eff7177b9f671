"""Detects draws at dequantized counts of probability 0, where `native/relaxation.py` substitutes the surrogate.

The surrogate's penalty keeps draws away from them, unless the data conflict with a constraint by more than it.
"""

import numpy as np

from bugs2pymc.native import Density

IMPOSSIBLE_COUNTS_MESSAGE = "some draws have latent counts of probability 0, so they are not from the posterior"


def has_impossible_counts(density: Density, positions: np.ndarray) -> bool:
    """Return whether the counts have probability 0 at `positions`, which is one position or a row for each."""
    return density.program.has_surrogate and bool(
        np.any(density.logp_grad(positions)[0] == density.with_reading(is_exact=False).logp_grad(positions)[0])
    )
