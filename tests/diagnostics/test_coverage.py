"""The search for mass beyond the draws, on densities whose masses are known."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from bugs2pymc.diagnostics.coverage import assess_coverage


class NormalMixtureDensity:
    def __init__(self, weights, means, scales):
        self.weights, self.means, self.scales = weights, np.array(means, float), np.array(scales, float)
        self.size = self.means.shape[1]
        self.discrete_mask, self.slices = np.zeros(self.size, bool), {"x": slice(0, self.size)}

    def expand(self, positions, names):
        return {"x": positions}

    def logp_grad(self, positions):
        deviations = (positions[:, None] - self.means) / self.scales
        terms = np.log(self.weights) + (stats.norm.logpdf(deviations) - np.log(self.scales)).sum(axis=2)
        return np.logaddexp.reduce(terms, axis=1), np.vecmat(softmax(terms, axis=1), -deviations / self.scales)


def compute_missed_fraction(weights, means, scales, has_labels=False):
    """Return the estimate for exact draws from the first component alone."""
    density, rng = NormalMixtureDensity(weights, means, scales), np.random.default_rng(1)
    draws = rng.normal(density.means[0], density.scales[0], (4, 1000, density.size))
    return assess_coverage(density, draws, 30_000, has_labels, rng).missed_fraction


@pytest.mark.parametrize("weight", [0.02, 0.3])
@pytest.mark.parametrize(
    ("mean", "scale"),
    [([-30, 20], [1, 2]), ([3000, 0], [500, 1]), ([0, 0], [1e-3, 1])],
    ids=["mode", "plateau", "spike"],
)
def test_missed_mass_is_estimated(weight, mean, scale):
    estimate = compute_missed_fraction([1 - weight, weight], [[0.5, 0], mean], [[1, 1], scale])
    assert weight / 2 < estimate < 2 * weight


@pytest.mark.parametrize("size", [1, 10, 100])
def test_complete_draws_miss_nothing(size):
    assert compute_missed_fraction([1], [np.arange(size)], [np.geomspace(0.01, 100, size)]) == 0


def test_mode_between_visited_modes_is_found():
    density = NormalMixtureDensity([0.45, 0.45, 0.1], [[-8], [11], [2]], np.full((3, 1), 0.1))
    rng = np.random.default_rng(1)
    draws = rng.normal(rng.choice([-8, 11], (4, 1000, 1)), 0.1)
    assert 0.05 < assess_coverage(density, draws, 30_000, False, rng).missed_fraction < 0.2


def test_complete_draws_of_two_modes_in_many_dimensions_miss_nothing():
    density = NormalMixtureDensity([0.5, 0.5], np.outer([0, 3], np.ones(30)), np.ones((2, 30)))
    rng = np.random.default_rng(1)
    draws = rng.normal(rng.choice([0, 3], (4, 1000, 1)), 1, (4, 1000, 30))
    assert assess_coverage(density, draws, 30_000, False, rng).missed_fraction == 0


def test_negligible_mode_is_ignored():
    assert compute_missed_fraction([1, 1e-4], [[5], [-5]], [[0.1], [0.1]]) == 0


def test_plateau_is_found_in_many_dimensions():
    means, scales = np.zeros((2, 200)), np.ones((2, 200))
    means[1, 0], scales[1, 0] = 1000, 300
    assert compute_missed_fraction([0.8, 0.2], means, scales) > 0.02


@pytest.mark.parametrize("has_labels", [False, True])
def test_relabeling_is_not_missed_mass_but_a_sign_symmetry_is(has_labels):
    assert compute_missed_fraction([0.5, 0.5], [[3, -8], [-8, 3]], np.ones((2, 2)), has_labels) == 0
    assert compute_missed_fraction([0.5, 0.5], [[3, -8], [-3, 8]], np.ones((2, 2)), has_labels) > 0.3


def test_sorted_elements_that_swap_are_not_missed_mass_in_many_dimensions():
    means, scales = np.zeros((2, 70)), np.ones((2, 70))
    means[:, :2], scales[:, :2] = [[10, 11], [11, 10]], [[0.2, 1], [1, 0.2]]
    density, rng = NormalMixtureDensity([0.5, 0.5], means, scales), np.random.default_rng(1)
    density.slices = {"cutpoints": slice(0, 2), "effects": slice(2, 70)}
    draws = rng.normal(means[0], scales[0], (4, 1000, 70))
    draws[..., :2].sort()
    assert assess_coverage(density, draws, 100_000, False, rng).missed_fraction == 0


def test_swapped_mode_is_a_relabeling_although_no_draw_comes_near_a_mode():
    means = np.zeros((2, 30))
    means[:, :2] = [[10, 20], [20, 10]]
    density, rng = NormalMixtureDensity([0.5, 0.5], means, np.ones((2, 30))), np.random.default_rng(1)
    density.slices = {"cutpoints": slice(0, 2), "effects": slice(2, 30)}
    density.means[:, 2:] = np.linspace(0, 3, 28)
    draws = rng.normal(density.means[0], 1, (4, 1000, 30))
    assert assess_coverage(density, draws, 10_000, False, rng).missed_fraction == 0
