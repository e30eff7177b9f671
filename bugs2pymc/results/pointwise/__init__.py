"""The likelihood of each cross-validation unit, with the unit's own latent nodes integrated out.

`units` assigns observations to units, and `factors` lists the terms of the joint density. `selection` chooses the
latent nodes to integrate, and `blocks` partitions them. `integration` evaluates the blocks by `enumeration` and
`quadrature`, and `likelihood` combines the results. `importance` reweights the draws; where that fails, `refits`
samples again.
"""
