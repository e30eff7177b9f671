"""Computes stick-breaking weights by one cumulative product.

A last weight of `1 - sum(w[1:(K - 1)])` rounds to a negative number when the remainder is small. That gives the labels
zero density, and so biases the concentration upwards.
"""

from dataclasses import replace

import numpy as np

from bugs2pymc.ir.expressions import Const, FlatAccess, Take, make_scalar
from bugs2pymc.ir.graph import Graph, Role, Statement
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.simplification.dead_code import build_live_graph


def simplify_stick_weights(graph: Graph) -> Rewrite | None:
    families = [statement.distribution.family for statement in graph.get_stochastic(Role.LATENT)]
    if not any(family.is_categorical for family in families):
        return None
    from bugs2pymc.patterns.mixtures import find_stick_breaking  # most runs need not load it

    replacements: dict[Statement, list[Statement]] = {}
    for prior in find_stick_breaking(graph):
        sticks, one = (
            FlatAccess(prior.sticks.target.name, prior.sticks.target.flat_indices[None]),
            Const(np.ones((1, 1))),
        )
        remainders = build_call("c", one, build_call("cumprod", build_call("-", make_scalar(1), sticks)))
        weights = build_call("*", build_call("c", sticks, one), remainders)
        for mixture in prior.mixtures:
            distribution = replace(mixture.labels.distribution, args=(Take(weights, np.arange(mixture.state_count)),))
            replacements[mixture.labels] = [replace(mixture.labels, distribution=distribution)]
    return Rewrite(build_live_graph(graph.replace_statements(replacements))) if replacements else None
