"""After non-centering, the density is the original times the Jacobian, which is computed by finite differences."""

import numpy as np
import pytest

from bugs2pymc import semantics
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.graph import Array, Potential, Role
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.transforms.reparameterization.conditional_normals import factorize_multivariate_normals
from bugs2pymc.transforms.reparameterization.noncentering import noncenter_random_effects
from bugs2pymc.transforms.rewrite import Rewrite

EFFECT_PRIORS = {
    "normal": "for (j in 1:3) { u[j] ~ dnorm(m, tau) }",
    "t": "for (j in 1:3) { u[j] ~ dt(m, tau, 4) }",
    "lognormal": "for (j in 1:3) { u[j] ~ dlnorm(m, tau) }",
    "truncated": "for (j in 1:3) { u[j] ~ dnorm(m, tau) T(0, ) }",
    "two bounds": "for (j in 1:3) { u[j] ~ dnorm(m, tau) T(-0.5, 1) }",
    "autoregressive": "u[1] ~ dnorm(m, tau); for (j in 2:3) { u[j] ~ dnorm(0.5 * u[j - 1], tau) }",
    "nested": "u[1] ~ dnorm(m, tau); for (j in 2:3) { u[j] ~ dnorm(u[1], 2 * tau) }",
    "multivariate": "u[1:3] ~ dmnorm(c(m, 0, 1), tau * P)",
    "covariance": "u[1:3] ~ dmnorm.vcov(c(m, 0, 1), P / tau)",
}
DATA = {"y": [0.2, 1.1, -0.4], "P": [[2, 0.5, 0.2], [0.5, 1, -0.3], [0.2, -0.3, 3]]}


def compute_log_density(graph, values):
    compute_variables(graph, values)
    terms = (
        statement.value if isinstance(statement, Potential) else statement.log_density
        for statement in get_density_statements(graph)
    )
    return sum(evaluate_expr(term, values).sum(axis=1) for term in terms)


@pytest.mark.parametrize("effects", EFFECT_PRIORS.values(), ids=EFFECT_PRIORS)
def test_density_changes_by_the_jacobian(effects):
    text = f"model {{ {effects}; for (j in 1:3) {{ y[j] ~ dnorm(u[j], 2) }}; m ~ dnorm(0, 1); tau ~ dgamma(2, 1) }}"
    graph = semantics.load_model(text, DATA).graph
    factorization = factorize_multivariate_normals(graph)
    rewrite = noncenter_random_effects(factorization.graph if factorization else graph)
    rng = np.random.default_rng(1)
    tuning_array_names = [
        access.name
        for effect in rewrite.tuner.effects
        for access in (effect.pseudo_precision, effect.pseudo_information)
    ]
    new_graph = rewrite.graph.replace_statements(
        {}, *(Array(name, rng.gamma(2, 1, rewrite.graph.arrays[name].shape)) for name in tuning_array_names)
    )
    assert "u" not in {statement.target.name for statement in new_graph.get_stochastic(Role.LATENT)}

    step = 1e-6
    z = rng.normal(size=3) + np.vstack([np.zeros(3), step * np.eye(3)])
    values = ValueStore(new_graph, 4)
    values["m"][:], values["tau"][:] = 0.3, 1.7
    end_offsets = np.cumsum([effect.standardized.flat_indices.size for effect in rewrite.tuner.effects])
    for effect, effect_values in zip(rewrite.tuner.effects, np.split(z, end_offsets[:-1], axis=1), strict=True):
        values.store_value(effect.standardized, effect_values)
    rewrite.recover(values, rng)
    jacobian = np.linalg.slogdet((values["u"][1:] - values["u"][0]) / step)[1]
    assert compute_log_density(new_graph, values)[0] == pytest.approx(
        compute_log_density(graph, values)[0] + jacobian, abs=1e-4
    )

    for effect in rewrite.tuner.effects:
        values.store_value(effect.standardized, 0)
    rewrite.forward_map(values)
    np.testing.assert_allclose(
        np.hstack([evaluate_expr(effect.standardized, values) for effect in rewrite.tuner.effects]), z
    )


def test_constant_precision_is_not_noncentered():
    assert (
        noncenter_random_effects(
            semantics.load_model("model { m ~ dnorm(0, 1); u ~ dnorm(m, 4); y ~ dnorm(u, 1) }", {"y": 1}).graph
        )
        is None
    )


@pytest.mark.parametrize("name", ["normal", "t", "lognormal", "truncated", "two bounds", "nested", "multivariate"])
def test_density_keeps_its_limit_where_effects_round_to_their_location(name):
    effects = EFFECT_PRIORS[name]
    text = f"model {{ {effects}; for (j in 1:3) {{ y[j] ~ dnorm(u[j], 2) }}; m ~ dnorm(0, 1); tau ~ dflat() }}"
    graph = semantics.load_model(text, DATA).graph
    graph = noncenter_random_effects((factorize_multivariate_normals(graph) or Rewrite(graph)).graph).graph
    values = ValueStore(graph, 2)
    for statement in graph.get_stochastic(Role.LATENT):
        values[statement.target.name][:, statement.target.flat_indices.ravel()] = 0.7
    values["tau"][:, 0] = 1e16, 1e60
    moderate_log_density, extreme_log_density = compute_log_density(graph, values)
    assert extreme_log_density == pytest.approx(moderate_log_density, abs=1e-5)
