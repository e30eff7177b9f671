"""The compound sampler, for what NUTS alone cannot sample: discrete nodes, discontinuous densities and `cut()`.

Planning imports no Numba; `chain` does.
"""
