"""The choice among candidate plans, and the switch when an estimate proves wrong."""

import numpy as np
import pytest
from scipy import stats

import bugs2pymc
from bugs2pymc import semantics
from bugs2pymc.sampling.plan import Candidate
from bugs2pymc.sampling.planning import Planner, planner, selection
from bugs2pymc.sampling.planning.selection import CandidateSelector, PlanAbandonedError
from bugs2pymc.transforms.reparameterization.noncentering import noncenter_random_effects

MODEL = "model { m ~ dnorm(0, 1); for (i in 1:3) { y[i] ~ dnorm(m, 1) } }"
DATA = {"y": [1, 2, 3]}


def register_candidate(monkeypatch, estimated_cost, default_slowdown=1.0):
    skipped_transforms = frozenset([noncenter_random_effects])
    candidate = Candidate("centered NUTS", estimated_cost, (), skipped_transforms, {}, default_slowdown)
    monkeypatch.setattr(planner, "PROPOSERS", [lambda context: [candidate]])


@pytest.mark.parametrize(
    ("estimated_cost", "default_slowdown", "expected_description"),
    [(1, 1, "the default plan"), (1, 1e6, "centered NUTS"), (1e20, 1e6, "the default plan")],
)
def test_cheapest_candidate_replaces_only_a_slow_default(
    monkeypatch, estimated_cost, default_slowdown, expected_description
):
    register_candidate(monkeypatch, estimated_cost, default_slowdown)
    plan = Planner(semantics.load_model(MODEL, DATA).graph).build_plan()
    assert plan.candidate.description == expected_description


def test_selector_returns_to_the_candidate_that_proved_cheaper():
    first, second = Candidate("first", 1e6), Candidate("second", 2e6)
    selector = CandidateSelector([first, second], ess=1000)
    selector.review_progress(1e9, 2e9)
    with pytest.raises(PlanAbandonedError, match="first was too slow, so sampling restarted with second"):
        selector.review_progress(1e9, 1e11)
    selector.review_progress(1e9, 2e11)  # within the margin of the first one's measured cost
    with pytest.raises(PlanAbandonedError, match="second did not converge"):
        selector.review_failure()
    selector.review_failure()  # a failed candidate is not tried again
    assert selector.current is first


def test_switch_in_warm_up_is_reproducible_and_gives_the_posterior(monkeypatch):
    register_candidate(monkeypatch, estimated_cost=1)
    monkeypatch.setattr(selection, "SETUP_COST", 0)
    fit, repeated_fit = (bugs2pymc.sample(MODEL, DATA, seed=1) for _ in range(2))
    assert "was too slow, so sampling restarted with" in " ".join(fit.plan)
    assert not fit.problems
    np.testing.assert_array_equal(fit.draws("m"), repeated_fit.draws("m"))
    assert stats.kstest(np.ravel(fit.draws("m"))[::5], stats.norm(1.5, 0.5).cdf).pvalue > 0.001
