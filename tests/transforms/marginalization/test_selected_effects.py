"""Marginalization of beta effects that a latent index selects, against quadrature."""

import numpy as np
import pytest
from scipy import stats

from bugs2pymc.transforms.marginalization.selected_effects import marginalize_selected_effects
from tests.transforms.integrals import build_graph, build_values, compute_log_density

HITS, LABELS = np.array([0, 4, 10]), np.array([0, 1, 1])


def build_model(probability, other_relation=""):
    body = f"""for (i in 1:3) {{
        z[i] ~ dbern(0.5)  skill[i, 1] ~ dbeta(2, 3)  skill[i, 2] ~ dbeta(a, 0.5)
        p[i] <- {probability}  hits[i] ~ dbin(p[i], 10)
    }}
    a ~ dexp(1)  {other_relation}"""
    return build_graph(body, hits=HITS, **({"y": 1} if other_relation else {}))


@pytest.mark.parametrize(
    ("probability", "lower", "upper"),
    [("skill[i, z[i] + 1]", 0, 1), ("min(0.8, max(skill[i, z[i] + 1], 0.1))", 0.1, 0.8)],
)
def test_density_and_recovery_match_quadrature(probability, lower, upper):
    rewrite = marginalize_selected_effects(build_model(probability))
    values = build_values(rewrite.graph, 20_000, z=LABELS, a=1.5)
    grids = stats.beta([[2], [1.5]], [[3], [0.5]]).ppf((np.arange(20_000) + 0.5) / 20_000)
    likelihoods = stats.binom(10, np.clip(grids[LABELS], lower, upper)).pmf(HITS[:, None])
    expected_log_density = np.log(0.5 * likelihoods.mean(axis=1)).sum() - 1.5
    assert compute_log_density(rewrite.graph, values) == pytest.approx(expected_log_density, abs=1e-3)
    rewrite.recover(values, np.random.default_rng(1))
    expected_means = np.tile([0.4, 0.75], (3, 1))
    expected_means[np.arange(3), LABELS] = np.average(grids[LABELS], axis=1, weights=likelihoods)
    assert values["skill"].mean(axis=0) == pytest.approx(expected_means.ravel(), abs=0.007)


@pytest.mark.parametrize(
    ("probability", "other_relation"),
    [
        ("skill[i, z[i] + 1]", "y ~ dbern(skill[1, 1])"),
        ("skill[1, z[i] + 1]", ""),
        ("0.9 * skill[i, z[i] + 1]", ""),
        ("min(a, skill[i, z[i] + 1])", ""),
        ("skill[i, 1 + step(skill[i, 1] - 0.5)]", ""),
    ],
)
def test_other_uses_of_the_effects_are_left(probability, other_relation):
    assert marginalize_selected_effects(build_model(probability, other_relation)) is None
