"""State augmentation of history-dependent chains, compared with enumeration of the original model."""

import numpy as np
import pytest

from bugs2pymc.transforms.marginalization.discrete import elimination_order, marginalize_discrete
from bugs2pymc.transforms.marginalization.discrete.state_augmentation import augment_state
from tests.transforms.marginalization.test_discrete_marginalization import (
    NA,
    assert_matches_enumeration,
    build_graph,
    get_discrete_names,
)

CHAIN_MODEL = """phi ~ dunif(0, 1); g ~ dunif(0, 1)
    for (i in 1:n) {
      z[i, 1] ~ dbern(g); r[i, 1] <- 1
      for (t in 2:T) { q[i, t - 1] <- 1 - z[i, t - 1]; r[i, t] <- %s; z[i, t] ~ dbern(phi * z[i, t - 1] + g * r[i, t]) }
      for (t in 1:T) { y[i, t] ~ dbern(0.4 * z[i, t]) }
    }"""
NOT_YET_ENTERED_FORMULAS = [
    "prod(q[i, 1:(t - 1)])",
    "prod(1 - z[i, 1:(t - 1)])",
    "1 - max(z[i, 1:(t - 1)])",
    "equals(sum(z[i, 1:(t - 1)]), 0)",
    "r[i, t - 1] * (1 - z[i, t - 1])",
    "ifelse(z[i, t - 1] == 1, 0, r[i, t - 1])",
]


@pytest.mark.parametrize("formula", NOT_YET_ENTERED_FORMULAS)
def test_equals_enumeration(formula, monkeypatch):
    monkeypatch.setattr(elimination_order, "MAX_EXCESS_COST", 1000)  # too low for a joint table over all steps
    y, z = np.zeros((1, 11)), np.full((1, 11), NA)
    z[0, 9] = 0
    assert_matches_enumeration(
        build_graph(CHAIN_MODEL % formula, n=1, T=11, y=y, z=z), {"phi": 0.7, "g": 0.3}, {"z": (0, 1)}
    )


def test_long_histories_are_marginalized_and_notes_omit_auxiliary_nodes():
    y = np.eye(25)[::2]
    rewrite = marginalize_discrete(build_graph(CHAIN_MODEL % NOT_YET_ENTERED_FORMULAS[0], n=13, T=25, y=y))
    assert not get_discrete_names(rewrite.graph)
    assert rewrite.descriptions == ("z: marginalized (325 nodes), and drawn after sampling",)


@pytest.mark.parametrize("formula", ["r[i, t - 1] * (1 - z[i, t - 1]) / 2", "r[i, t - 1] * step(g - z[i, t - 1])"])
def test_non_binary_and_continuous_recurrences_are_not_augmented(formula):
    assert not augment_state(build_graph(CHAIN_MODEL % formula, n=1, T=6, y=np.zeros((1, 6))))[1]
