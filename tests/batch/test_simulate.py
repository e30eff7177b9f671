import numpy as np
import pytest

from bugs2pymc.batch.simulation import simulate
from bugs2pymc.errors import BugsError

MODEL = """model {
    mu ~ dnorm(3, 0.25)  tau ~ dgamma(4, 1)
    for (i in 1:N) { y[i] ~ dnorm(mu + x[i], tau) }
}"""
DATA = {"N": 3, "x": [0, 10, 20]}


def test_truth_values_are_fixed_and_excluded_from_the_data():
    datasets = simulate(MODEL, DATA, 4000, truth={"mu": 1, "tau": 4}, seed=1)
    y = np.array([data["y"] for data in datasets])
    assert set(datasets[0]) == {"N", "x", "y"}
    assert datasets[0].truth == {"mu": 1, "tau": 4}
    assert y.mean(axis=0) == pytest.approx([1, 11, 21], abs=0.03)
    assert y.std(axis=0) == pytest.approx(0.5, abs=0.02)


def test_unspecified_parameters_are_drawn_from_their_priors():
    datasets = simulate(MODEL, DATA, 4000, seed=1)
    mu, tau = (np.array([data.truth[name] for data in datasets]) for name in ("mu", "tau"))
    residuals = (np.array([data["y"][0] for data in datasets]) - mu) * np.sqrt(tau)
    assert [mu.mean(), mu.std(), tau.mean()] == pytest.approx([3, 2, 4], abs=0.12)
    assert [residuals.mean(), residuals.std()] == pytest.approx([0, 1], abs=0.06)


def test_observed_values_are_replaced_and_missing_values_are_preserved():
    first_draw, repeated_draw = (simulate(MODEL, DATA | {"y": [1, np.nan, 3]}, seed=5)[0]["y"] for _ in range(2))
    assert np.array_equal(first_draw, repeated_draw, equal_nan=True)
    assert np.isnan(first_draw).tolist() == [False, True, False]
    assert first_draw[2] > 10


def test_autoregression_conditions_on_simulated_values():
    model = "model { y[1] ~ dnorm(0, 1)  for (t in 2:9) { y[t] ~ dnorm(y[t - 1], 1) } }"
    final_values = [data["y"][-1] for data in simulate(model, {"y": np.zeros(9)}, 4000, seed=1)]
    assert np.std(final_values) == pytest.approx(3, abs=0.12)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (MODEL, DATA | {"mu": 1}, {}, "may be an outcome or a fixed value"),
        (MODEL, DATA, {"truth": {"mue": 1}}, "did you mean mu"),
        (MODEL, DATA, {"truth": {"y": [1, 2, 3]}}, "must be nodes to draw"),
        (MODEL, DATA, {"count": 0}, "count must be"),
        ("model { mu ~ dflat()  y ~ dnorm(mu, 1) }", {"y": 1}, {}, "improper"),
        ("model { m ~ dnorm(0, 1)  y ~ dpois(m) }", {"y": 1}, {"count": 50}, "y cannot be drawn"),
    ],
)
def test_invalid_simulation_requests_are_rejected(model, data, options, message):
    with pytest.raises(BugsError, match=message):
        simulate(model, data, seed=1, **options)


def test_improper_prior_is_accepted_with_a_truth_value():
    model = "model { mu ~ dflat()  y ~ dnorm(mu, 100) }"
    assert simulate(model, {"y": 1}, truth={"mu": 50}, seed=1)[0]["y"] == pytest.approx(50, abs=0.5)
    assert simulate(model, truth={"mu": 50}, seed=1)[0]["y"] == pytest.approx(50, abs=0.5)
