"""End-to-end sampler tests on difficult posteriors, and on runs that must be reported as unreliable."""

import numpy as np
import pytest
from scipy import stats

from bugs2pymc import semantics
from bugs2pymc.diagnostics.estimators import compute_diagnostics
from bugs2pymc.errors import BugsError
from bugs2pymc.initialization.mode_search import estimate_elbo, find_mode, fit_laplace_approximation
from bugs2pymc.sampling import Sampler, chains, restart_policy
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.plan import build_plan
from bugs2pymc.sampling.run import Settings

NORMAL_MEAN_MODEL = "mu ~ dnorm(0, 0.01); for (i in 1:3) { y[i] ~ dnorm(mu, 1) }; new ~ dnorm(mu, 1)"
BIMODAL_MODEL = "x ~ dnorm(0, 0.1); y ~ dnorm(x * x, 100)"


def build_sampler(body, data=None, inits=None, monitor=(), seed=1, **options):
    model = semantics.load_model(f"model {{ {body} }}", data, inits)
    return Sampler(model, Settings(seed=seed, monitor=monitor, **options))


def assert_matches_cdf(draws, cdf):
    """Assert that `draws` match `cdf` at five quantiles, within four Monte Carlo standard errors."""
    for p in (0.025, 0.25, 0.5, 0.75, 0.975):
        ess = compute_diagnostics((draws <= np.quantile(draws, p)).astype(float)).bulk_ess[0]
        assert cdf(np.quantile(draws, p)) == pytest.approx(p, abs=4 * np.sqrt(p * (1 - p) / ess))


def test_posterior_with_variance_near_zero_matches_quadrature():
    y = np.random.default_rng(3).normal(50, 4, (6, 4)) + np.array([3, -2, 0, 2.5, -3, 1])[:, None]
    body = """for (g in 1:6) { m[g] ~ dnorm(level, tau); for (k in 1:4) { y[g, k] ~ dnorm(m[g], 1 / 16) } }
        level ~ dnorm(0, 1.0E-10); tau ~ dgamma(0.001, 0.001); log.tau <- log(tau)"""
    run = build_sampler(body, {"y": y}, monitor=("log.tau",), ess=3000).sample_posterior()
    grid = np.linspace(-12, 12, 4001)
    variance = np.exp(-grid) + 4
    density = np.exp(0.001 * (grid - np.exp(grid)) - 2.5 * np.log(variance) - 3 * y.mean(axis=1).var() / variance)
    assert not run.problems
    assert_matches_cdf(
        run.monitored["log.tau"].values, lambda x: np.interp(x, grid, np.cumsum(density) / density.sum())
    )


def test_ill_conditioned_posterior_matches_closed_form():
    rng = np.random.default_rng(4)
    x = 2000 + np.arange(20.0)
    y = 3e8 + 40 * x + rng.normal(0, 0.5, 20)
    body = "for (i in 1:20) { y[i] ~ dnorm(a + b * x[i], tau) }; a ~ dflat(); b ~ dflat(); tau ~ dgamma(1.0E-6, 1.0E-6)"
    run = build_sampler(body, {"x": x, "y": y}, monitor=("b",)).sample_posterior()
    regression = stats.linregress(x, y - 3e8)
    assert not run.problems
    assert_matches_cdf(run.monitored["b"].values, stats.t(18, regression.slope, regression.stderr).cdf)


def test_sampler_stops_at_target_ess_and_extends():
    active_sampler = build_sampler(NORMAL_MEAN_MODEL, {"y": [1, 2, 3]}, ess=1500)
    first_draws = active_sampler.sample_posterior().monitored["mu"].values
    diagnostics = compute_diagnostics(first_draws)
    assert 1500 <= min(diagnostics.bulk_ess, diagnostics.tail_ess) < 3000
    assert diagnostics.rhat <= 1.01
    extended_draws = active_sampler.extend_run(draws=70).monitored["mu"].values
    assert extended_draws.shape[1] == first_draws.shape[1] + 70
    np.testing.assert_array_equal(extended_draws[:, :-70], first_draws)
    assert compute_diagnostics(active_sampler.extend_run(ess=4000).monitored["mu"].values).bulk_ess >= 4000


def test_draws_depend_on_seed_and_not_on_cpu_count(monkeypatch):
    first_draws = build_sampler(NORMAL_MEAN_MODEL, {"y": [1, 2, 3]}).sample_posterior().monitored["new"].values
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    np.testing.assert_array_equal(
        build_sampler(NORMAL_MEAN_MODEL, {"y": [1, 2, 3]}).sample_posterior().monitored["new"].values, first_draws
    )
    assert (
        build_sampler(NORMAL_MEAN_MODEL, {"y": [1, 2, 3]}, seed=2).sample_posterior().monitored["new"].values[0, 0]
        != first_draws[0, 0]
    )


@pytest.mark.parametrize("inits", [None, {"x": -1}])
@pytest.mark.parametrize("prior_mean", [0, 1, 5])
def test_separate_modes_get_their_exact_weights(prior_mean, inits):
    body = f"x ~ dnorm({prior_mean}, 0.1); y ~ dnorm(x * x, 100)"
    run = build_sampler(body, {"y": 9}, inits, ess=4000).sample_posterior()
    expected = 1 / (1 + np.exp(0.1 * prior_mean * 6))  # the prior odds of the narrow modes at -3 and 3
    assert not run.problems
    assert (run.monitored["x"].values < 0).mean() == pytest.approx(expected, abs=4 * np.sqrt(expected / 4000))


def test_initial_values_in_negligible_mode_are_replaced():
    run = build_sampler(BIMODAL_MODEL + "; z ~ dnorm(x, 2)", {"y": 9, "z": 3}, inits={"x": -3}).sample_posterior()
    assert (run.monitored["x"].values > 0).all()
    assert any("negligible mass" in note for note in run.plan)


def test_label_switching_is_reported():
    y = np.random.default_rng(5).normal(np.repeat([-5, 5], 15))
    body = (
        "for (i in 1:30) { z[i] ~ dbern(0.5); y[i] ~ dnorm(m[z[i] + 1], 1) }; for (k in 1:2) { m[k] ~ dnorm(0, 0.01) }"
    )
    assert "label switching" in build_sampler(body, {"y": y}, monitor=("m",)).sample_posterior().problems[0]


@pytest.mark.parametrize(
    ("body", "data"),
    [("a ~ dflat(); b ~ dflat(); y ~ dnorm(a + b, 1)", {"y": 1}), ("a ~ dflat(); y ~ dbin(ilogit(a), 5)", {"y": 5})],
    ids=["ridge", "separation"],
)
def test_improper_posterior_is_reported(body, data):
    assert "improper" in " ".join(build_sampler(body, data, monitor=("a",)).sample_posterior().problems)


def test_timeout_retains_draws():
    build_sampler(NORMAL_MEAN_MODEL, {"y": [1, 2, 3]}, draws=10).sample_posterior()  # compiles, outside the limit
    run = build_sampler(NORMAL_MEAN_MODEL, {"y": [1, 2, 3]}, ess=1e9, max_time=2).sample_posterior()
    assert "time limit" in run.problems[0]
    assert run.monitored["mu"].values.size > 100


def test_interrupt_retains_draws(monkeypatch):
    original_generate_draws = chains.ChainGroup.generate_draws

    def generate_with_interrupt(self, draw_count, on_poll):
        original_generate_draws(self, draw_count, on_poll)
        raise KeyboardInterrupt

    monkeypatch.setattr(chains.ChainGroup, "generate_draws", generate_with_interrupt)
    run = build_sampler(NORMAL_MEAN_MODEL, {"y": [1, 2, 3]}).sample_posterior()
    assert run.problems[0] == "sampling was interrupted"
    assert run.monitored["mu"].values.shape[1] >= 100


def test_nan_draws_are_reported():
    assert "not numbers" in build_sampler("x ~ dnorm(0, 1); r <- sqrt(x)").sample_posterior().problems[0]


def test_draw_count_over_memory_limit_is_rejected_before_sampling():
    with pytest.raises(BugsError, match="GB"):
        build_sampler("x ~ dnorm(0, 1)", draws=10**9).sample_posterior()


def test_rounding_noise_is_not_selected_as_mode():
    body = "v ~ dunif(0, 3); for (j in 1:12) { w[j] ~ dgamma(1 / v, 1 / v); y[j] ~ dweib(2, w[j]) }"
    model = semantics.load_model(f"model {{ {body} }}", {"y": np.linspace(0.5, 1.5, 12)})
    density = CompiledModel.from_plan(build_plan(model.graph)).density
    with np.errstate(all="ignore"):
        log_masses = [
            estimate_elbo(density, fit_laplace_approximation(density, np.r_[-v, np.zeros(12)])).log_mass
            for v in np.arange(35.0, 60)
        ]
    assert max(log_masses) < find_mode(density, np.zeros(13), 16).log_mass


def test_preconditioner_shortens_trajectories_for_correlated_coefficients():
    rng = np.random.default_rng(6)
    group, y = np.repeat(np.arange(1, 251), 4), rng.normal(size=1000)
    body = """a ~ dnorm(0, 1); for (g in 1:250) { u[g] ~ dnorm(0, 0.01) }
        for (i in 1:1000) { y[i] ~ dnorm(a + u[g.of[i]], 1) }"""
    run = build_sampler(body, {"g.of": group, "y": y}, monitor=("a",)).sample_posterior()
    precision = 1 + 250 / 100.25
    assert_matches_cdf(run.monitored["a"].values, stats.norm(250 * y.mean() / 100.25 / precision, precision**-0.5).cdf)
    assert run.stats["n_steps"].mean() < 40  # a diagonal metric needs hundreds


def test_unbounded_density_is_reported():
    body = "s ~ dunif(0, 50); for (t in 1:6) { n[t] ~ dpois(20 + s); y[t] ~ dnorm(n[t], 1 / s^2) }; all ~ dpois(sum(n))"
    run = build_sampler(body, {"y": [20, 21, 19, 20, 22, 20], "all": 120}, monitor=("s",)).sample_posterior()
    assert "improper" in run.problems[0]
    assert "range of s," in run.problems[0]


def test_interrupt_during_restart_retains_previous_draws(monkeypatch):
    original_generate_draws = chains.ChainGroup.generate_draws
    active_sampler = build_sampler(BIMODAL_MODEL, {"y": 9})

    def generate_with_interrupt(self, draw_count, on_poll):
        if active_sampler.restart_policy.restart_count:
            raise KeyboardInterrupt
        original_generate_draws(self, draw_count, on_poll)

    monkeypatch.setattr(chains.ChainGroup, "generate_draws", generate_with_interrupt)
    run = active_sampler.sample_posterior()
    assert run.problems[0] == "sampling was interrupted"
    assert run.monitored["x"].values.shape[1] >= restart_policy.SLOW_MIXING_DRAW_COUNT


@pytest.mark.parametrize("stride", [1, -1])
def test_interpolation_is_independent_of_knot_order(stride):
    xs, ys = np.linspace(-3, 3, 41), np.random.default_rng(7).normal(size=41)
    body = "model { a ~ dflat(); y ~ dnorm(interp.lin(a, xs, ys), 1) }"
    model = semantics.load_model(body, {"xs": xs[::stride], "ys": ys[::stride], "y": 0})
    a = np.r_[xs, np.linspace(-4, 4, 50)]
    log_densities = CompiledModel.from_plan(build_plan(model.graph)).density.logp_grad(a[:, None])[0]
    np.testing.assert_allclose(log_densities, stats.norm.logpdf(np.interp(a, xs, ys)))


def test_underflow_far_from_the_draws_is_not_a_mode():
    body = """for (i in 1:6) { r[i] ~ dbin(p[i], 10); p[i] ~ dbeta(m * size, (1 - m) * size) T(, 0.9999) }
        m ~ dunif(0, 1); u ~ dunif(0, 1); size <- u / (1 - u)"""
    run = build_sampler(body, {"r": [10, 10, 10, 9, 7, 10]}, monitor=("m",)).sample_posterior()
    assert not run.problems
    assert not any("restarted there" in description for description in run.plan)
