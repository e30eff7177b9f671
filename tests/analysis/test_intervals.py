import numpy as np
import pytest

from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.analysis.value_properties import IntegerPredicate
from bugs2pymc.ir.expressions import FlatAccess
from tests.transforms.integrals import build_graph

INDICATORS = "for (t in 1:4) { z[t] ~ dbern(0.5) }; x[1] <- z[1]; "


def access_array(graph, name):
    return FlatAccess(name, np.arange(graph.arrays[name].size))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("k ~ dcat(c(1, 1, 1)); x <- 2 - 3 * k", (-7, -1)),
        ("n ~ dbin(0.5, 7); x ~ dbin(0.5, n) T(2, )", (2, 7)),
        ("a ~ dnorm(0, 1); x <- exp(a) / (2 + abs(a))", (0, np.inf)),
        ("a ~ dnorm(0, 1); x <- ifelse(a > 0, 4, -ilogit(a))", (-1, 4)),
        (INDICATORS + "for (t in 2:4) { x[t] <- x[t - 1] * (1 - z[t]) }", (0, 1)),
        (INDICATORS + "for (t in 2:4) { x[t] <- x[t - 1] + z[t] }", (0, np.inf)),
        (INDICATORS + "for (t in 2:4) { x[t] <- x[t - 1] - z[t] }", (-np.inf, 1)),
        ("w ~ dunif(0, x); x ~ dunif(w, 3)", (0, 3)),
    ],
)
def test_value_range(model, expected):
    graph = build_graph(model)
    assert compute_value_range(access_array(graph, "x"), graph) == expected


def test_mutual_recurrence_with_a_fractional_step_is_not_integer_valued():
    graph = build_graph(INDICATORS + "y[1] <- 0; for (t in 2:4) { y[t] <- x[t - 1]; x[t] <- y[t] + z[t] * 0.5 }")
    is_integer_valued = IntegerPredicate(graph)
    assert [is_integer_valued(access_array(graph, name)) for name in "xyz"] == [False, False, True]
