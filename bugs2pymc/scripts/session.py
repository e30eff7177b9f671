"""The stateful interface of BUGS programs (set monitors, update, read them back) on top of `Fit`.

Only iterations that a monitor records are sampled. The sampler's own warm-up replaces adaptation and burn-in.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from bugs2pymc import api, limits
from bugs2pymc.errors import make_error
from bugs2pymc.ir.graph import Role
from bugs2pymc.results import Fit, TrustWarning
from bugs2pymc.results.coda_files import Series
from bugs2pymc.results.variable_draws import VariableDraws, build_variable_draws
from bugs2pymc.sampling.run import ElementDraws, Run, validate_options
from bugs2pymc.semantics import Model
from bugs2pymc.semantics.monitors import select_monitors

# Per chain. Heuristic: enough for the convergence checks, however few iterations an update asks for.
MIN_BATCH_DRAW_COUNT = 500
# Heuristic: with this many effective draws per draw, further thinning reduces the Monte Carlo error by under 30%.
SUFFICIENT_RELATIVE_ESS = 0.5
# The longest warm-up that the sampler chooses by itself; see `WARMUP_SCHEDULE`.
MAX_AUTOMATIC_WARMUP_ITERATIONS = 1500


@dataclass(eq=False)
class Monitor:
    """Records the elements `flat_indices` of `name` at `first_iteration` and every `thin` iterations after it."""

    node: str
    name: str
    flat_indices: np.ndarray
    first_iteration: int
    thin: int
    iterations: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    recorded_draws: list[tuple[Run, np.ndarray]] = field(default_factory=list)  # each update's run, and draw indices

    def list_iterations(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start + (self.first_iteration - start) % self.thin, stop, self.thin)


class Session:
    """A compiled model, its iteration counter and its active monitors."""

    def __init__(self, model: Model, chain_count: int, seed: int | None = None, progress: bool | None = None) -> None:
        self.model = model
        self.settings = api.make_settings(model, chains=chain_count, seed=seed, progress=progress, max_time=math.inf)
        self.iteration = 0
        self.monitors: list[Monitor] = []
        self._rng = np.random.default_rng(self.settings.seed)
        self._burn_in = 0
        self._fit: Fit | None = None
        self._finished_problems: list[str] = []
        self._fit_key: tuple[tuple[str, ...], int] | None = None
        self._used_draw_count = 0
        self._last_run: Run | None = None
        self._state: dict[str, np.ndarray] | None = None

    @property
    def problems(self) -> list[str]:
        """Descriptions of the failed convergence checks of all draws so far."""
        return list(dict.fromkeys([*self._finished_problems, *(self._fit.problems if self._fit else ())]))

    def set_seed(self, seed: int | list[int]) -> None:
        self._rng, self._fit_key = np.random.default_rng(seed), None

    def restart_chains(self, model: Model) -> None:
        """Continue with `model`, which differs from the current one only in its initial values."""
        self.model, self._fit_key = model, None

    def generate_seed(self) -> int:
        return int(self._rng.integers(1, 2**31))

    def add_monitor(self, node: str, thin: int = 1) -> Monitor:
        """Start recording `node`, which is a name, an element or a range."""
        thin = validate_options(thin=thin)["thin"]
        ((name, flat_indices),) = select_monitors(self.model.graph, [node]).items()
        self.monitors.append(Monitor(node, name, flat_indices, self.iteration + 1, thin))
        return self.monitors[-1]

    def update(self, iteration_count: int, steps_per_iteration: int = 1) -> None:
        """Advance by `iteration_count` iterations, each of which counts as `steps_per_iteration` for thinning."""
        start, stop = self.iteration + 1, self.iteration + iteration_count + 1
        if any(8 * (iteration_count // monitor.thin) > limits.MAX_DRAW_BYTES for monitor in self.monitors):
            raise make_error("too-large", f"the draws of {iteration_count:,} iterations exceed the memory limit")
        iteration_lists = [monitor.list_iterations(start, stop) for monitor in self.monitors]
        iterations = np.unique(np.concatenate([np.zeros(0, int), *iteration_lists]))
        if len(iterations):
            nodes = tuple(sorted({monitor.node for monitor in self.monitors}))
            thin = steps_per_iteration * min(monitor.thin for monitor in self.monitors)
            run = self._take_draws(len(iterations), nodes, thin)
            for monitor, monitor_iterations in zip(self.monitors, iteration_lists, strict=True):
                monitor.iterations = np.concatenate([monitor.iterations, monitor_iterations])
                monitor.recorded_draws.append((run, np.searchsorted(iterations, monitor_iterations)))
        elif iteration_count:
            self._burn_in += iteration_count * steps_per_iteration
            self._last_run = self._state = None
        self.iteration += iteration_count

    def collect_series(self, monitor: Monitor) -> Series:
        """Return the draws that `monitor` has recorded, of which there must be at least one."""
        draws = _gather_variable([(run.monitored[monitor.name], indices) for run, indices in monitor.recorded_draws])
        (variable,) = build_variable_draws(self.model.graph, {monitor.name: draws})
        return Series(variable.select_elements(np.isin(draws.flat_indices, monitor.flat_indices)), monitor.iterations)

    def collect_fit(self, monitor: Monitor) -> Fit:
        """Return a fit of the draws that `monitor` has recorded, for analyses that need every latent node."""
        return self._wrap_run(_gather_draws(monitor.recorded_draws, [monitor.name]))

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the current value (chain, *array shape) of every array, with NaN for undefined elements."""
        if self._state is None:
            run = self._last_run or self._take_draws(1, *(self._fit_key or ((), 1)))
            last_draw = _gather_draws([(run, np.array([-1]))], list(run.monitored))
            variables = self._wrap_run(last_draw).get_variable_draws(list(self.model.graph.arrays))
            self._state = {variable.name: _fill_array(variable)[:, 0] for variable in variables}
        return self._state

    def get_parameters(self, chain_index: int) -> dict[str, np.ndarray]:
        """Return one chain's unobserved stochastic nodes, with NaN for other elements. They are valid as inits."""
        graph, state = self.model.graph, self.get_state()
        parameters: dict[str, np.ndarray] = {}
        for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED):
            name = statement.target.name
            indices = statement.target.get_candidate_indices()[graph.compute_unknown_mask(statement.target)]
            values = parameters.setdefault(name, np.full(graph.arrays[name].shape, np.nan))
            values.flat[indices] = state[name][chain_index].flat[indices]
        return parameters

    def get_data(self) -> dict[str, np.ndarray]:
        """Return the arrays that have known elements, with NaN for the other elements."""
        arrays = self.model.graph.arrays
        return {name: array.known_values for name, array in arrays.items() if not np.isnan(array.known_values).all()}

    def _wrap_run(self, run: Run) -> Fit:
        # A new seed, so that the predictions recomputed from different runs are independent.
        return Fit(self.model, replace(self.settings, seed=self.generate_seed()), run)

    def _take_draws(self, draw_count: int, nodes: tuple[str, ...], thin: int) -> Run:
        """Return the next `draw_count` draws. Other `nodes` or `thin` than before start new chains."""
        if self._fit is None or self._fit_key != (nodes, thin):
            self._finished_problems = self.problems
            self._fit = self._start_chains(max(draw_count, MIN_BATCH_DRAW_COUNT), nodes, thin)
            self._fit_key, self._used_draw_count = (nodes, thin), 0
        stop = self._used_draw_count + draw_count
        if stop > self._fit.shape[1]:
            with warnings.catch_warnings(action="ignore", category=TrustWarning):  # callers report `problems`
                self._fit.extend(max(stop - self._fit.shape[1], MIN_BATCH_DRAW_COUNT))
        _raise_if_interrupted(self._fit)
        run = _gather_draws([(self._fit.run, np.arange(self._used_draw_count, stop))], list(self._fit.run.monitored))
        self._used_draw_count, self._last_run, self._state = stop, run, None
        return run

    def _start_chains(self, draw_count: int, nodes: tuple[str, ...], max_thin: int) -> Fit:
        """Sample, with only as much of the requested thinning and burn-in as the diagnostics call for."""
        settings = replace(self.settings, monitor=nodes, draws=draw_count, seed=self.generate_seed())
        fit = _raise_if_interrupted(api.fit_model(self.model, settings))
        revised_settings = settings
        if fit.problems:
            burn_in = self._burn_in if self._burn_in > MAX_AUTOMATIC_WARMUP_ITERATIONS else None
            revised_settings = replace(settings, thin=max_thin, burn_in=burn_in)
        elif max_thin > 1:
            relative_ess = np.nanmin(fit.compute_summary_table().columns["ess"], initial=np.inf) / math.prod(fit.shape)
            if relative_ess < SUFFICIENT_RELATIVE_ESS:
                revised_settings = replace(settings, thin=min(max_thin, math.ceil(1 / relative_ess)))
        return fit if revised_settings == settings else api.fit_model(self.model, revised_settings)


def _fill_array(variable: VariableDraws) -> np.ndarray:
    """Return the draws as (chain, draw, *array shape), with NaN for the elements that `variable` omits."""
    values = np.full((*variable.values.shape[:2], math.prod(variable.shape)), np.nan)
    values[..., variable.flat_indices] = variable.values
    return values.reshape(*variable.values.shape[:2], *variable.shape)


def reduce_draws(variable: VariableDraws, kind: str) -> VariableDraws:
    """Return what a JAGS monitor of `kind` stores: all draws for `trace`, or each chain's `mean` or `variance`."""
    if kind == "trace":
        return variable
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the variance of one draw is NaN
        statistic = variable.values.mean(axis=1) if kind == "mean" else variable.values.var(axis=1, ddof=1)
    return replace(variable, values=statistic[:, None])


def to_jags_axes(draws: np.ndarray, kind: str) -> np.ndarray:
    """Reorder (chain, draw, *shape) to (*shape, draw, chain). A scalar has shape (1,); only traces keep `draw`."""
    values = np.moveaxis(np.atleast_3d(draws), (0, 1), (-1, -2))
    return values if kind == "trace" else values[..., 0, :]


def _raise_if_interrupted(fit: Fit) -> Fit:
    if fit.run.was_interrupted:  # the sampler has returned fewer draws than the update needs
        raise KeyboardInterrupt
    return fit


def _gather_draws(selections: Sequence[tuple[Run, np.ndarray]], monitored_names: Sequence[str]) -> Run:
    """Concatenate the draws at the given indices of several runs."""
    first_run = selections[0][0]
    monitored = {
        name: _gather_variable([(run.monitored[name], indices) for run, indices in selections])
        for name in monitored_names
    }
    latent = {
        name: _gather_variable([(run.latent[name], indices) for run, indices in selections])
        for name in first_run.latent
    }
    return replace(first_run, monitored=monitored, latent=latent, stats={})


def _gather_variable(selections: Sequence[tuple[ElementDraws, np.ndarray]]) -> ElementDraws:
    """Concatenate the draws at the given indices, for the elements that every selection has."""
    flat_indices = reduce(np.intersect1d, [draws.flat_indices for draws, _ in selections])
    chunks = [
        draws.values[:, draw_indices][..., np.searchsorted(draws.flat_indices, flat_indices)]
        for draws, draw_indices in selections
    ]
    return ElementDraws(flat_indices, np.concatenate(chunks, axis=1))
