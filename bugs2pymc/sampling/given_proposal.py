"""The textbook Metropolis algorithm with the user's normal proposal, for teaching.

Nothing is transformed, tuned or restarted, so the chains show how good the proposal is.
"""

import time
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.diagnostics.estimators import MIN_DRAW_COUNT
from bugs2pymc.errors import BugsError, format_name_list, make_error
from bugs2pymc.initialization.initial_point import find_initial_point
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import collect_accesses
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.sampling import cut
from bugs2pymc.sampling.convergence_report import assess_convergence
from bugs2pymc.sampling.draws import DrawExpander, find_latent_indices
from bugs2pymc.sampling.run import Run, Settings
from bugs2pymc.semantics import Model
from bugs2pymc.semantics.monitors import select_monitors
from bugs2pymc.transforms.density_splitting import has_unconstrained_elements

# Variances by array or element name, or a covariance matrix as rows by name, such as a DataFrame.
type Proposal = Mapping[str, Any]

DEFAULT_DRAW_COUNT, DEFAULT_BURN_IN = 10_000, 1000  # per chain; the run length of the course's example
MAX_ELEMENTS = 1000  # the covariance is dense, and a random walk is useless long before this


class _NaturalScaleModel:
    """The source model's density as a function of its latent elements. It stands in for a `CompiledModel`."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.latent_indices = graph, find_latent_indices(graph)
        self.values_per_draw = sum(map(len, self.latent_indices.values()))
        self._log_densities = [statement.log_density for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT)]
        self._plan = EvaluationPlan(graph, collect_accessed_indices(collect_accesses(*self._log_densities)))

    def recover_source_values(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> ValueStore:
        values, start = ValueStore(self.graph, len(positions)), 0
        for name, flat_indices in self.latent_indices.items():
            values[name][:, flat_indices] = positions[:, start : start + len(flat_indices)]
            start += len(flat_indices)
        return values

    def compute_position(self, values: ValueStore) -> np.ndarray:
        return np.concatenate([values[name][0, flat_indices] for name, flat_indices in self.latent_indices.items()])

    def compute_log_density(self, positions: np.ndarray) -> np.ndarray:
        values = self.recover_source_values(positions)
        self._plan.evaluate_steps(values)
        return sum((evaluate_expr(expr, values).sum(axis=1) for expr in self._log_densities), np.zeros(len(positions)))


def sample_with_proposal(model: Model, settings: Settings, proposal: Proposal) -> Run:
    graph, rng = model.graph, np.random.default_rng(settings.seed)
    _check_model(graph)
    target, expander = _NaturalScaleModel(graph), DrawExpander(graph, select_monitors(graph, settings.monitor))
    factor = _factor_covariance(proposal, graph, target.latent_indices)
    draw_count = settings.draws or DEFAULT_DRAW_COUNT
    expander.check_memory_limit(draw_count, settings.chains)
    inits = model.inits or ({},)
    position = np.array(
        [target.compute_position(find_initial_point(graph, inits[k % len(inits)], rng)) for k in range(settings.chains)]
    )
    burn_in = DEFAULT_BURN_IN if settings.burn_in is None else settings.burn_in
    log_density, accepted_counts = target.compute_log_density(position), np.zeros(settings.chains)
    records, problems, deadline = [], [], time.monotonic() + settings.max_time
    try:
        for iteration in range(1 - burn_in, draw_count * settings.thin + 1):
            candidate = position + rng.standard_normal(position.shape) @ factor.T
            with np.errstate(invalid="ignore"):  # a NaN density rejects the candidate
                candidate_log_density = target.compute_log_density(candidate)
                is_accepted = candidate_log_density - log_density > -rng.standard_exponential(settings.chains)
            position = np.where(is_accepted[:, None], candidate, position)
            log_density = np.where(is_accepted, candidate_log_density, log_density)
            accepted_counts += is_accepted & (iteration > 0)
            if iteration > 0 and iteration % settings.thin == 0:
                records.append((position, log_density, accepted_counts / settings.thin))
                accepted_counts = np.zeros(settings.chains)
            if time.monotonic() > deadline:
                problems.append(f"sampling stopped at the time limit of {settings.max_time:g} s (--max-time)")
                break
    except KeyboardInterrupt:
        if len(records) < MIN_DRAW_COUNT:
            raise
        problems.append("sampling was interrupted")
    if not records:
        raise make_error("out-of-time", "the time limit ran out during the burn-in", help="allow more with --max-time")
    positions, lp, acceptance_rate = (np.stack(column, axis=1) for column in zip(*records, strict=True))
    draws = expander(cast("Any", target), positions, {"lp": lp, "acceptance_rate": acceptance_rate}, [settings.seed, 1])
    problems += assess_convergence(graph, expander.monitors, draws).list_problems(None)
    if not acceptance_rate.any(axis=1).all():
        problems.append("a chain accepted no proposal: use a smaller variance")
    names = format_name_list(target.latent_indices)
    return expander.build_run(draws, [f"sampled by Metropolis with the given normal proposal: {names}"], problems)


def _check_model(graph: Graph) -> None:
    if cut.has_cut(graph):
        raise _build_proposal_error("Metropolis needs a joint density, and a model with cut() has none")
    if not (statements := graph.get_stochastic(Role.LATENT)):
        raise _build_proposal_error("the data inform no node, so there is nothing to propose")
    for statement in statements:
        if statement.distribution.family.is_discrete or not has_unconstrained_elements(statement.distribution):
            raise _build_proposal_error(f"a normal proposal cannot move {statement.target.name} within its support")


def _factor_covariance(proposal: Proposal, graph: Graph, latent_indices: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the Cholesky factor of the covariance that `proposal` gives to the latent elements."""
    if (size := sum(map(len, latent_indices.values()))) > MAX_ELEMENTS:
        raise _build_proposal_error(f"the model has {size:,} latent elements; the limit is {MAX_ELEMENTS:,}")
    elements = [(name, graph.arrays[name].format_element(k)) for name, items in latent_indices.items() for k in items]
    help_text = f"give a variance for each of {format_name_list(latent_indices)}"

    def find_coordinates(key: object) -> list[int]:
        if not (coordinates := [k for k, names in enumerate(elements) if str(key).replace(" ", "") in names]):
            raise _build_proposal_error(f"{key} is not a latent stochastic node", help_text)
        return coordinates

    covariance = np.zeros((size, size))
    try:
        for key, row in proposal.items():
            for other_key, value in row.items() if hasattr(row, "items") else [(key, row)]:
                covariance[find_coordinates(key), find_coordinates(other_key)] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise _build_proposal_error("it must map names to variances, or to rows of a covariance", help_text) from None
    if omitted_labels := [elements[k][1] for k in np.flatnonzero(~(covariance.diagonal() > 0))]:
        raise _build_proposal_error(f"it has no positive variance for {format_name_list(omitted_labels)}", help_text)
    if (
        not (np.isfinite(covariance).all() and np.allclose(covariance, covariance.T, atol=0))
        or np.linalg.eigvalsh(covariance)[0] <= 0
    ):
        raise _build_proposal_error("its covariance is not symmetric and positive definite")
    return np.linalg.cholesky(covariance)


def _build_proposal_error(cause: str, help_text: str = "") -> BugsError:
    return make_error("bad-proposal", f"the proposal cannot be used: {cause}", help=help_text)
