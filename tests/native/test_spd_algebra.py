"""Tests that multivariate normals, however they are written, have SciPy's density and take few matrix routines."""

import numpy as np
import pytest
from scipy import stats

from bugs2pymc.native import cache, emit
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.plan import build_plan
from bugs2pymc.semantics import load_model
from tests.native.models import compile_body, estimate_gradient

ROW_COUNT = 14
GROUPS = np.arange(ROW_COUNT) ** 2 % 3 + 1
COVARIANCE = "for (i in 1:n) { for (j in 1:n) { S[i, j] <- a * exp(-b * D[i, j]) + equals(i, j) } }\n"
ROWS = "for (r in 1:R) { y[r, 1:n] ~ %s }\n"


def build_covariance(a, b, distances):
    return a * np.exp(-b * distances) + np.eye(len(distances))


# The statements, the covariance of row r, and the number of matrices that a gradient factorizes.
CASES = {
    "inverse": (
        COVARIANCE + "P <- inverse(S)" + ROWS % "dmnorm(mu, P)",
        lambda a, b, d, r: build_covariance(a, b, d),
        1,
    ),
    "covariance": (COVARIANCE + ROWS % "dmnorm.vcov(mu, S)", lambda a, b, d, r: build_covariance(a, b, d), 1),
    "precision": (COVARIANCE + ROWS % "dmnorm(mu, S)", lambda a, b, d, r: np.linalg.inv(build_covariance(a, b, d)), 1),
    "scaled in loops": (
        COVARIANCE
        + "P[1:n, 1:n] <- inverse(S[, ])\n for (i in 1:n) { for (j in 1:n) { Q[i, j] <- b * P[j, i] / a } }"
        + ROWS % "dmnorm(mu[], Q[, ])",
        lambda a, b, d, r: build_covariance(a, b, d) * a / b,
        1,
    ),
    "scaled by row": (
        COVARIANCE + "P <- inverse(S)" + ROWS % "dmnorm(mu, P * (r + a))",
        lambda a, b, d, r: build_covariance(a, b, d) / (r + a),
        1,
    ),
    "scaled constant": (
        "for (i in 1:n) { for (j in 1:n) { P[i, j] <- -exp(-D[i, j]) / (-a - b) } }" + ROWS % "dmnorm(mu, P)",
        lambda a, b, d, r: np.linalg.inv(np.exp(-d)) * (a + b),
        0,
    ),
    "by group": (
        """for (k in 1:3) {
            for (i in 1:n) { for (j in 1:n) { S[k, i, j] <- a * exp(-b * k * D[i, j]) + equals(i, j) } }
            P[k, 1:n, 1:n] <- inverse(S[k, , ])
        }"""
        + ROWS % "dmnorm(mu, P[g[r], , ])",
        lambda a, b, d, r: build_covariance(a, b * GROUPS[r - 1], d),
        3,
    ),
}


@pytest.fixture
def routines(monkeypatch):
    """The matrix routines of the density that is compiled next."""
    nodes, emit_routine = [], emit.ProcedureEmitter._emit_routine

    def record_routine(emitter, node):
        nodes.extend([node] * (emitter.name == "density"))
        emit_routine(emitter, node)

    monkeypatch.setattr(emit.ProcedureEmitter, "_emit_routine", record_routine)
    monkeypatch.setattr(cache, "load_program", lambda key: None)
    return nodes


@pytest.mark.parametrize(
    ("name", "size", "row_count"),
    [
        *((name, 17, 1) for name in ("inverse", "precision", "scaled in loops", "scaled constant")),
        *((name, 17, ROW_COUNT) for name in ("covariance", "scaled by row")),
        *((name, 3, ROW_COUNT) for name in ("inverse", "by group")),
    ],
)
def test_normal_density_factorizes_each_matrix_once(name, size, row_count, routines):
    statements, get_covariance, factorization_count = CASES[name]
    rng = np.random.default_rng(0)
    sites, y = rng.random(size), rng.normal(size=(row_count, size))
    distances = abs(sites[:, None] - sites)
    text = "model { a ~ dlnorm(0, 1)\n b ~ dlnorm(0, 1)\n c ~ dnorm(0, 1)\n for (i in 1:n) { mu[i] <- c * i }\n"
    data = {"n": size, "R": row_count, "D": distances, "y": y} | ({"g": GROUPS} if "g[r]" in statements else {})
    density = CompiledModel.from_plan(build_plan(load_model(text + statements + "}", data).graph)).density
    a, b, c = 1.3, 2.1, 0.1
    x = density.position({"a": a, "b": b, "c": c})
    expected = stats.norm.logpdf(x).sum() + sum(
        stats.multivariate_normal.logpdf(row, c * np.arange(1, size + 1), get_covariance(a, b, distances, r))
        for r, row in enumerate(y, 1)
    )
    log_density, gradient = density.logp_grad(x)
    assert log_density == pytest.approx(expected, rel=1e-10)
    assert gradient == pytest.approx(estimate_gradient(density, x), rel=1e-6)
    assert sum(node.attr[0] for node in routines if node.op == "cholesky") <= factorization_count
    if row_count == 1:
        assert not any(node.op == "matmul" for node in routines)


@pytest.mark.parametrize(("covariance", "size"), [("K", 17), ("invert(K)", 2), ("invert(r * np.eye(n))", 2)])
def test_indefinite_matrix_has_zero_density(covariance, size):
    body = f"""
    from bugs2pymc.runtime.functions import invert_spd_matrix as invert
    n, r = {size}, pm.Normal("r")
    K = 1 + r * np.eye(n)
    pm.MvNormal("o", np.zeros(n), cov={covariance}, observed=np.ones(n))
    """
    log_densities = compile_body(body).logp_grad(np.array([[0.5], [-0.5]]))[0]
    assert np.isfinite(log_densities[0])
    assert log_densities[1] == -np.inf
