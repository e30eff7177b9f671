import numpy as np
import pytest

import bugs2pymc
from bugs2pymc.initialization.initial_point import find_initial_point
from tests.transforms.integrals import build_graph

X = np.linspace(1, 30, 12)
PRIORS = "a ~ dnorm(0, 1.0E-6); b ~ dnorm(0, 1.0E-6); c ~ dgamma(1, 0.01)"
CURVES = {
    "a + b * x[i]": lambda a, b, c: a + b * X,
    "a + b * x[i] + c * x[i] * x[i]": lambda a, b, c: a + b * X + c * X**2,
    "a * exp(b * x[i] / 100)": lambda a, b, c: a * np.exp(b * X / 100),
}
ROUNDING_STATEMENTS = [
    "y[i] ~ dunif(mu[i] - 0.5, mu[i] + 0.5)",
    "y[i] ~ dround(mu[i], 0)",
    "one[i] ~ dbern(step(mu[i] + 0.5 - y[i]) * step(y[i] + 0.5 - mu[i]))",
]


@pytest.mark.parametrize(("curve", "statement"), list(zip(CURVES, ROUNDING_STATEMENTS, strict=True)))
def test_search_finds_a_curve_through_rounded_readings(curve, statement):
    y = np.round(CURVES[curve](410.3, -2.73, 7.1))
    graph = build_graph(f"{PRIORS}; for (i in 1:12) {{ mu[i] <- {curve}; {statement} }}", x=X, y=y, one=np.ones(12))
    point = find_initial_point(graph)
    assert np.abs(CURVES[curve](*(point[name].item() for name in "abc")) - y).max() <= 0.5


def test_valid_initial_values_suffice_where_the_search_fails():
    model = "model { a ~ dnorm(0, 1.0E-6); one ~ dbern(equals(round(10 * a), 12345)) }"
    values = bugs2pymc.sample(model, {"one": 1}, inits={"a": 1234.5}, seed=1).draws("a")
    assert (values.min(), values.mean(), values.max()) == pytest.approx((1234.45, 1234.5, 1234.55), abs=0.005)
