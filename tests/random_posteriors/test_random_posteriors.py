"""Default runs of random models with second modes, plateaus, cliffs and discrete structure are right."""

import pytest

from tests.random_posteriors.exact import classify_fit
from tests.random_posteriors.families import FAMILIES, generate_problem, get_family

NARROW_SKEWED_MODE_SEED = 10680
SEEDS = [*range(3 * len(FAMILIES)), NARROW_SKEWED_MODE_SEED]


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{get_family(seed).__name__}-{seed}")
def test_default_run_matches_the_exact_posterior(seed):
    assert classify_fit(generate_problem(seed), seed) == ("right", "")
