"""The check of where a density can be trusted."""

import numpy as np

from bugs2pymc.diagnostics.accuracy import find_accurate
from tests.diagnostics.test_coverage import NormalMixtureDensity


class AbsorbingDensity(NormalMixtureDensity):
    """Two huge terms that cancel have absorbed the others in the sum, but not in the gradient."""

    def logp_grad(self, positions):
        return np.zeros(len(positions)), super().logp_grad(positions)[1]


def test_density_that_disagrees_with_its_gradient_is_inaccurate_everywhere():
    positions, parameters = np.random.default_rng(1).normal(size=(5000, 4)), ([1], np.zeros((1, 4)), np.ones((1, 4)))
    assert find_accurate(NormalMixtureDensity(*parameters), positions, positions).all()
    assert not find_accurate(AbsorbingDensity(*parameters), positions, positions).any()
