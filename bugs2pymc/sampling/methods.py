"""Alternatives to the default method that courses teach: random-walk Metropolis, Gibbs sampling and ADVI."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bugs2pymc.errors import make_error
from bugs2pymc.initialization.mode_search import find_mode
from bugs2pymc.ir.graph import Graph
from bugs2pymc.sampling import cut
from bugs2pymc.sampling.compound.plan import StepPlan, plan_steps
from bugs2pymc.sampling.compound.stages import find_copy_statements
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.simplification.dead_code import eliminate_dead_code

if TYPE_CHECKING:
    from bugs2pymc.native import Density

STEPWISE_METHODS = ("metropolis", "gibbs")
ADVI_WARNING = (
    "ADVI gives an approximation, not the posterior: it ignores correlation and skew, "
    "so its intervals tend to be too narrow; ESS and R-hat say nothing about it"
)
_DEFAULT_METHOD_HELP = "omit the method: the default one can sample this model"
MAX_MODE_SEARCH_ROUNDS = 12  # heuristic: ADVI only needs an approximate mode
LEARNING_RATE = 0.03  # in standard deviations at the mode; heuristic: convergence speed against noise
BURN_IN_ITERATIONS, AVERAGING_ITERATIONS = (
    500,
    2000,
)  # heuristic: averaging the later iterates removes most of the gradient noise


def plan_stepwise_method(graph: Graph, method: str) -> tuple[list[Rewrite], StepPlan | None]:
    """Return rewrites and steps for "metropolis" or "gibbs". Nodes are not transformed, so traces show the method."""
    from bugs2pymc.sampling.steps.conjugate import ConjugateGibbs  # the default method seldom needs it

    rewrites = cut.transform_in_stages(graph, _prune_and_legalize)
    first_methods = [ConjugateGibbs()] if method == "gibbs" else []
    return rewrites, plan_steps(rewrites[-1].graph, method=method, first_methods=first_methods)


def _prune_and_legalize(graph: Graph) -> list[Rewrite]:
    pruning_rewrite = eliminate_dead_code(graph) or Rewrite(graph)
    return [pruning_rewrite, *pipeline.legalize(pruning_rewrite.graph)]


def check_advi_support(graph: Graph) -> None:
    """Raise a `BugsError` unless the optimized `graph` has a differentiable joint density."""
    if find_copy_statements(graph):
        raise make_error(
            "bad-method", "ADVI needs a joint density, and a model with cut() has none", help=_DEFAULT_METHOD_HELP
        )
    if (step_plan := plan_steps(graph)) and step_plan.context.gradient_free_mask.any():
        names = step_plan.context.format_names(np.flatnonzero(step_plan.context.gradient_free_mask))
        message = f"ADVI needs a differentiable density, and this one is discrete or discontinuous in {names}"
        raise make_error("bad-method", message, help=_DEFAULT_METHOD_HELP)


class MeanFieldApproximation:
    """PyMC's mean-field ADVI, fitted to the compiled density and initialized at the mode found from `start`."""

    def __init__(self, density: Density, start: np.ndarray, seed: int) -> None:
        self.density = density
        mode = find_mode(density, start, MAX_MODE_SEARCH_ROUNDS)
        # The mean-field fit of a normal has its conditional standard deviations, so standardize by those.
        scale = (
            (np.linalg.inv(mode.covariance_factor) ** 2).sum(axis=0) ** -0.5
            if mode.covariance_factor.ndim == 2
            else mode.covariance_factor
        )
        mean, sd = _fit_standardized_advi(density, mode.position, scale, seed)
        self.mean, self.sd = mode.position + scale * mean, scale * sd

    def create_chain(self, seed: int) -> VariationalChain:
        return VariationalChain(self, seed)


def _fit_standardized_advi(
    density: Density, center: np.ndarray, scale: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt
    from pytensor.graph.op import Op

    class LogDensity(Op):
        itypes, otypes = [pt.dvector], [pt.dscalar, pt.dvector]

        def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
            log_density, gradient = density.logp_grad(center + scale * inputs[0])
            # Outside the support the gradient is not finite; use 0.
            outputs[0][0], outputs[1][0] = np.asarray(log_density), np.nan_to_num(gradient * scale, posinf=0, neginf=0)

        def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
            return [cotangents[0] * outputs[1]]

    # The density is machine code already, so compiling the few array operations around it would only cost time.
    with pytensor.config.change_flags(mode="FAST_COMPILE", floatX="float64"), pm.Model():
        z = pm.Flat("z", shape=len(center))
        pm.Potential("density", LogDensity()(z)[0])
        advi = pm.ADVI(random_seed=seed, start_sigma={"z": np.ones(len(center))})
        # Without the score, PyMC does not advance its generator between steps.
        step = advi.objective.step_function(obj_optimizer=pm.adam(learning_rate=LEARNING_RATE), score=True)
        parameter_sums = np.zeros((2, len(center)))
        for iteration in range(BURN_IN_ITERATIONS + AVERAGING_ITERATIONS):
            step()
            if iteration >= BURN_IN_ITERATIONS:
                parameter_sums += [parameter.get_value() for parameter in advi.approx.params]
    mean, rho = parameter_sums / AVERAGING_ITERATIONS
    return mean, np.logaddexp(0, rho)


class VariationalChain:
    """Independent draws from the approximation, behind the `Chain` interface."""

    warmup_iteration_count = gradient_count = 0

    def __init__(self, approximation: MeanFieldApproximation, seed: int) -> None:
        self._approximation, self._rng = approximation, np.random.default_rng(seed)
        self._positions = np.empty((0, len(approximation.mean)))

    @property
    def draw_count(self) -> int:
        return len(self._positions)

    def request(self, count: int) -> None:
        noise = self._rng.standard_normal((max(count - self.draw_count, 0), len(self._approximation.mean)))
        self._positions = np.concatenate([self._positions, self._approximation.mean + self._approximation.sd * noise])

    def wait(self, timeout: float) -> bool:
        return True

    def take(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        positions = self._positions[start:stop]
        lp = self._approximation.density.logp_grad(positions)[0]
        if not np.isfinite(lp).all():
            message = "ADVI's normal approximation produced draws outside the support of this model"
            raise make_error("bad-method", message, help=_DEFAULT_METHOD_HELP)
        return positions, {"lp": lp}

    def close(self) -> None:
        pass
