"""Marginalization of discrete latent nodes by variable elimination, where its cost is bounded, and their recovery.

`scopes` finds the variables on which each row depends. `elimination_order` plans the rounds and enforces the cost
limits. `expand` and `factors` lower each dependent row, at each joint state, to `scalar_ir`, which folds constants and
numbers values. `eliminate` adds the sums, `emit` converts the scalar IR to statements, and `recover` samples the
marginalized nodes. `chains` uses the same tables for the forward algorithm.
"""

from bugs2pymc.transforms.marginalization.discrete.chains import marginalize_chains
from bugs2pymc.transforms.marginalization.discrete.transform import marginalize_discrete

__all__ = ["marginalize_chains", "marginalize_discrete"]
