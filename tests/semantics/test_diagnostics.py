"""Snapshots of every semantic diagnostic. Set UPDATE_SNAPSHOTS=1 to rewrite the files, then review the diff."""

import os
from pathlib import Path

import pytest

from bugs2pymc import semantics
from bugs2pymc.errors import BugsError, Source

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
GROUPED_MODEL = "for (i in 1:3) {\n  y[i] ~ dnorm(a[g[i]], 1)\n}\nfor (j in FIRST:2) { a[j] ~ dnorm(0, 1) }"
CASES = {
    "undefined-name": ("sigma ~ dexp(1)\ny ~ dnorm(0, sigam)", {}),
    "no-built-in-pi": ("area <- pi * 4", {}),
    "several-at-once": ("a ~ dnrom(0, 1)\nb <- exp(w)\nc ~ dgamma(1)\nd <- a + b + c", {}),
    "unknown-function": ("a <- floor(1.5)\nb <- sqroot(2)", {}),
    "refused": ("a ~ dstable(1, 0, 0, 1)", {}),
    "arrow-for-tilde": ("a <- dunif(0, 1)", {}),
    "tilde-for-arrow": ("a ~ exp(1)", {}),
    "index-too-large": (GROUPED_MODEL.replace("FIRST", "1"), {"y": [1, 2, 3], "g": [1, 5, 4]}),
    "index-zero": (GROUPED_MODEL.replace("FIRST", "1"), {"y": [1, 2, 3], "g": [1, 0, 1]}),
    "index-missing": (GROUPED_MODEL.replace("FIRST", "1"), {"y": [1, 2, 3], "g": [1, None, 1]}),
    "index-fraction": (GROUPED_MODEL.replace("FIRST", "1"), {"y": [1, 2, 3], "g": [1, 1.5, 1]}),
    "index-count": ("a <- X[2]", {"X": [[1, 2], [3, 4]]}),
    "index-count-defined": ("a[1] <- 1\na[2, 1] <- 2", {}),
    "index-continuous": ("u ~ dunif(1, 2)\na <- v[u]", {"v": [1, 2]}),
    "index-below-one": ("for (i in 0:2) { a[i] <- i }", {}),
    "index-may-be-out-of-range": ("k ~ dcat(w)\na <- v[k]", {"w": [1, 1, 1], "v": [1, 2]}),
    "index-may-reach-a-gap": ("k ~ dbern(0.5)\nv[2] ~ dnorm(0, 1)\ny ~ dnorm(v[k + 1], 1)", {"y": 1}),
    "past-the-data": ("for (i in 1:4) { y[i] ~ dpois(1) }", {"y": [1, 2, 3]}),
    "undefined-element": (GROUPED_MODEL.replace("FIRST", "2"), {"y": [1, 2, 3], "g": [2, 1, 2]}),
    "empty-range": ("a <- sum(v[2:1])", {"v": [1, 2]}),
    "random-bound": ("n ~ dpois(3)\nfor (i in 1:n) { a[i] <- i }", {}),
    "defined-twice": ("a ~ dexp(1)\na ~ dunif(0, 1)", {}),
    "defined-in-a-loop": ("for (i in 1:3) {\n  total <- i\n}", {}),
    "formula-and-distribution": ("b ~ dexp(1)\na <- 2 * b\na ~ dnorm(0, 1)", {}),
    "data-for-formula": ("a <- 1", {"a": 2}),
    "cycle": ("a ~ dnorm(b, 1)\nb <- a + 1", {}),
    "cycle-of-truncations": ("a ~ dnorm(0, 1) T(, b)\nb ~ dnorm(0, 1) T(a, )", {}),
    "shapes-of-the-sides": ("a[1:2] <- 1", {}),
    "shapes-combined": ("a <- v + v[1:2]", {"v": [1, 2, 3]}),
    "shape-of-an-argument": ("a ~ dnorm(v, 1)", {"v": [1, 2, 3]}),
    "sizes-of-arguments": ("a ~ dmnorm(v, P)", {"v": [1, 2, 3], "P": [[1, 0], [0, 1]]}),
    "matrix-product": ("a <- P %*% v", {"v": [1, 2, 3], "P": [[1, 0], [0, 1]]}),
    "bad-parameter": ("for (i in 1:2) { a[i] ~ dnorm(0, w[i]) }", {"w": [1, -2]}),
    "reversed-limits": ("a ~ dunif(5, 1)", {}),
    "empty-truncation": ("a ~ dgamma(1, 1) T(, -1)", {}),
    "cannot-truncate": ("a ~ ddirch(v) T(0, )", {"v": [1, 2]}),
    "not-a-number": ("for (i in 1:2) { a[i] <- log(v[i]) }", {"v": [1, -1]}),
    "part-not-a-number": ("b ~ dexp(1)\na <- b * sqrt(v)", {"v": -1}),
    "log-of-zero": ("b ~ dnorm(0, 1)\nfor (i in 1:2) { y[i] ~ dnorm(b * log(x[i]), 1) }", {"x": [1, 0], "y": [1, 1]}),
    "log-of-zero-in-a-link": (
        "b ~ dnorm(0, 1)\nfor (i in 1:3) {\nlog(m[i]) <- b * log(x[i])\ny[i] ~ dpois(m[i]) }",
        {"x": [0, 2, 0], "y": [0, 1, 3]},
    ),
    "division-by-zero": ("a ~ dexp(1)\nm ~ dnorm(a + 1 / x, 1)\ny ~ dnorm(m, 1)", {"x": 0, "y": 1}),
    "fractional-count": ("m ~ dexp(1)\ny ~ dpois(m^2)", {"y": 1.5}),
    "above-the-support": ("p ~ dbeta(1, 1)\ny ~ dbin(p, 4)", {"y": 5}),
    "outside-the-truncation": ("m ~ dexp(1)\ny ~ dnorm(m, 1) T(0, )", {"y": -1}),
    "counts-do-not-add-up": ("p ~ ddirch(y)\ny ~ dmulti(p, 4)", {"y": [1, 2]}),
    "shares-do-not-add-up": ("a ~ dexp(1)\ny ~ ddirch(a * y)", {"y": [40, 60]}),
    "lag-before-the-start": ("for (t in 1:3) { y[t] ~ dnorm(y[t - 1], 1) }", {"y": [1, 2, 3]}),
    "random-vector-index": ("for (i in 1:2) { z[i] ~ dcat(v) }\nm <- v[z]", {"v": [1, 2]}),
    "partly-observed": ("y ~ ddirch(v)", {"y": [0.5, None], "v": [1, 1]}),
    "misspelt-data": ("m ~ dnorm(0, 1)\nfor (i in 1:2) { y.obs[i] ~ dnorm(m, 1) }", {"Y_obs": [1, 2]}),
    "improper": ("a ~ dflat()", {}),
    "ambiguous-bound": ("b ~ dexp(1)\na ~ dnorm(0, 1) I(b, )\ny ~ dnorm(a, 1)", {"y": 1}),
    "long-loop": ("for (i in 1:1e12) { a[i] <- 1 }", {}),
    "large-array": ("x[1e10] <- 1", {}),
    "large-range": ("x <- sum(1:1e10)", {}),
    "initial-value-shape": ("a ~ dexp(1)", {}, {"a": [1, 2]}),
    "initial-value-computed": ("a ~ dexp(1)\nb <- 2 * a", {}, {"b": 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_diagnostic_matches_snapshot(name):
    body, *inputs = CASES[name]
    with pytest.raises(BugsError) as exception_info:
        semantics.load_model(Source("model.bug", f"model {{\n{body}\n}}\n"), *inputs)
    path = SNAPSHOT_DIRECTORY / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(exception_info.value.format_message() + "\n")
    assert exception_info.value.format_message() + "\n" == path.read_text()


@pytest.mark.parametrize(
    "likelihood",
    ["y ~ dpois(exp(b + log(x)))", "y ~ dbern(ilogit(b * log(x)))", "z ~ dbern(0.5); y ~ dnorm(b + z * log(x), 1)"],
)
def test_log_of_zero_is_accepted_where_the_density_can_be_positive(likelihood):
    model = semantics.load_model(f"model {{ b ~ dnorm(0, 1); {likelihood} }}", {"x": 0, "y": 0})
    assert "y" in model.graph.definitions
