"""Empirical Bayes: the values of named hyperparameters that maximise the marginal likelihood."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import optimize, special

from bugs2pymc import semantics, syntax
from bugs2pymc.analysis.dependencies import get_log_density_term
from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.analysis.support import compute_row_support
from bugs2pymc.data.inputs import DialectInputs, read_inputs, to_sequence
from bugs2pymc.errors import Source, make_error, suggest_name
from bugs2pymc.ir.editing import (
    build_distribution_call,
    build_potential,
    collect_accessed_indices,
    filter_rows,
    get_density_statements,
)
from bugs2pymc.ir.expressions import Const, DistributionCall, FlatAccess, LogDensity, collect_accesses
from bugs2pymc.ir.graph import Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.results.interval_transform import IntervalTransform
from bugs2pymc.sampling.cut import has_cut
from bugs2pymc.sampling.run import Settings
from bugs2pymc.semantics.model import analyze_program
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.reparameterization.support_boundaries import convert_support_boundaries_to_bounds
from bugs2pymc.transforms.simplification.dead_code import build_live_graph

DEFAULT_INITIAL_VALUE = 0.5  # valid as a mean, a precision or a probability
MAX_ROUNDS = 50  # heuristic: bounds the run time of a search that does not converge
SEARCH_DRAW_COUNT, FINAL_DRAW_COUNT = (
    250,
    2500,
)  # per chain; heuristic: only the final round determines the Monte Carlo error
MIN_ESS_FRACTION = 0.2  # heuristic: importance weights with a lower relative ESS are too noisy to optimize
LOG_LIKELIHOOD_GAIN_THRESHOLD = 0.005  # heuristic: a likelihood ratio of 1.005 is statistically negligible
INFEASIBLE_PENALTY = 1e30  # finite, so that the optimizer's differences are not NaN

EXACT_METHOD = "exact: every other unknown node was marginalized"
MONTE_CARLO_METHOD = "Monte Carlo maximum likelihood: posterior draws of the other nodes were iteratively reweighted"


class Estimates(dict[str, Any]):
    """Estimates by name, usable as data. `log_likelihood` is None if only likelihood ratios were estimated."""

    def __init__(self, values: Mapping[str, np.ndarray], method: str, log_likelihood: float | None) -> None:
        super().__init__({name: value if value.ndim else float(value) for name, value in values.items()})
        self.method, self.log_likelihood = method, log_likelihood


def empirical_bayes(
    model: Any,
    data: Any = None,
    hyperparameters: str | Iterable[str] = (),
    *,
    seed: int = 0,
    dialect: tree.Dialect | None = None,
) -> Estimates:
    """Maximize the marginal likelihood over the nodes named in `hyperparameters`.

    Each is either a constant of the model, whose value in `data` (if any) initializes the search, or a node with a
    prior, of which only the support is used.
    """
    names = hyperparameters.replace(",", " ").split() if isinstance(hyperparameters, str) else list(hyperparameters)
    if not names:
        raise make_error("bad-argument", "name at least one hyperparameter")
    loaded_model = _load_model(model, data, names, dialect)
    graph = _build_hyperparameter_graph(loaded_model, names)
    # Include the bounds that the rest of the model implies, such as a > 0 for dbeta(a, b).
    space = _HyperparameterSpace.from_graph(
        pipeline.run_transforms(graph, [convert_support_boundaries_to_bounds])[-1].graph, names
    )
    start = space.to_unconstrained(loaded_model.data)

    rewrites = pipeline.optimize(graph)
    latent_names = {statement.target.name for statement in rewrites[-1].graph.get_stochastic(Role.LATENT)}
    if latent_names == set(names) and not any(rewrite.tuner for rewrite in rewrites):
        log_likelihood = _build_log_density(
            rewrites[-1].graph, get_density_statements(rewrites[-1].graph), space, {}, 1
        )
        optimum = _maximize_objective(
            lambda unconstrained_values: log_likelihood(unconstrained_values)[0], start, refine=True
        )
        return Estimates(space.to_constrained(optimum), EXACT_METHOD, float(log_likelihood(optimum)[0]))
    return Estimates(
        space.to_constrained(_maximize_monte_carlo_likelihood(loaded_model, graph, space, start, seed)),
        MONTE_CARLO_METHOD,
        None,
    )


def _load_model(model: Any, data: Any, names: list[str], dialect: tree.Dialect | None) -> semantics.Model:
    inputs = read_inputs(model, data, None, dialect).resolve_dialect(dialect or "jags")
    syntax_nodes = list(walk_tree(inputs.program))
    used_names = find_referenced_names(inputs.program)
    for name in names:
        if name not in used_names:
            raise make_error("unknown-node", f"the model has no node {name}", help=suggest_name(name, used_names))
    for node in syntax_nodes:
        if isinstance(node, tree.Assignment) and node.target.name in names:
            raise make_error(
                "bad-argument", f"{node.target.name} is computed: name the nodes that it depends on", node.span
            )
    stochastic_names = {node.target.name for node in syntax_nodes if isinstance(node, tree.Stochastic)}
    initial_values = {
        name: DEFAULT_INITIAL_VALUE for name in names if name not in stochastic_names and name not in inputs.data
    }
    return semantics.load_model(model, [*to_sequence(data), initial_values], None, dialect)


def _build_hyperparameter_graph(model: semantics.Model, names: list[str]) -> Graph:
    """Return the graph in which `names` are latent with flat priors, and protected from marginalization."""
    program = model.program
    stochastic_names = {node.target.name for node in walk_tree(program) if isinstance(node, tree.Stochastic)}
    priors: list[tree.Statement] = []
    for name in (name for name in names if name not in stochastic_names):
        counters = [f"i{axis}.{name}" for axis in range(model.data[name].ndim)]
        text = f"{name}[{','.join(counters)}] ~ dflat()" if counters else f"{name} ~ dflat()"
        for counter, extent in zip(counters, model.data[name].shape, strict=True):
            text = f"for ({counter} in 1:{extent}) {{ {text} }}"
        priors += syntax.parse_program(Source("<hyperparameters>", f"model {{ {text} }}")).model
    data = {name: np.full_like(value, np.nan) if name in names else value for name, value in model.data.items()}
    inputs = DialectInputs(replace(program, model=(*program.model, *priors)), data, [], {}, [])
    graph = build_live_graph(analyze_program(inputs, model.dialect).graph)
    if has_cut(graph):
        raise make_error("unsupported-cut", "a model with cut() has no marginal likelihood")

    replacements: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.LATENT):
        if statement.target.name in names:
            if statement.distribution.family.is_discrete or statement.target.shape:
                message = f"{statement.target.name} must consist of continuous scalar nodes, each with its own prior"
                raise make_error("bad-argument", message, statement.syntax_node.span if statement.syntax_node else None)
            replacements[statement] = [
                replace(statement, distribution=_build_flat_prior(statement, graph)),
                _build_retaining_potential(statement),
            ]
    if unidentified_names := set(names) - {
        statement.target.name for statement in replacements if isinstance(statement, Stochastic)
    }:
        raise make_error("bad-argument", f"the likelihood does not depend on {', '.join(sorted(unidentified_names))}")
    return graph.replace_statements(replacements)


def _build_retaining_potential(statement: Stochastic) -> Potential:
    return build_potential(statement, LogDensity(build_distribution_call("dflat"), statement.target), "kept", "")


def _build_flat_prior(statement: Stochastic, graph: Graph) -> DistributionCall:
    support_lower, support_upper = compute_row_support(statement, ValueStore(graph))
    lower, upper = (Const(bound) if np.isfinite(bound).all() else None for bound in (support_lower, support_upper))
    return build_distribution_call("dflat", lower=lower, upper=upper)


@dataclass(frozen=True, eq=False)
class _HyperparameterSpace:
    """The hyperparameters' elements as one vector, with a bijection to unconstrained space."""

    graph: Graph
    targets: list[FlatAccess]
    transform: IntervalTransform

    @staticmethod
    def from_graph(graph: Graph, names: list[str]) -> _HyperparameterSpace:
        statements = [
            statement
            for name in names
            for statement in graph.get_stochastic(Role.LATENT)
            if statement.target.name == name
        ]
        lower, upper = map(
            np.concatenate,
            zip(*(compute_row_support(statement, ValueStore(graph)) for statement in statements), strict=True),
        )
        return _HyperparameterSpace(
            graph,
            [FlatAccess(statement.target.name, statement.target.flat_indices) for statement in statements],
            IntervalTransform(lower, upper),
        )

    def to_constrained(self, unconstrained_values: np.ndarray) -> dict[str, np.ndarray]:
        flat_values = self.transform.to_constrained(unconstrained_values)
        arrays = {target.name: self.graph.arrays[target.name].known_values.copy() for target in self.targets}
        target_values = np.split(flat_values, np.cumsum([target.flat_indices.size for target in self.targets]))
        for target, element_values in zip(self.targets, target_values, strict=False):
            arrays[target.name].flat[target.flat_indices] = element_values
        return arrays

    def to_unconstrained(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the unconstrained form of the values in `data`; 0 for a value that is missing or on a bound."""
        data_values = [
            data[t.name].ravel()[t.flat_indices] if t.name in data else np.full(t.flat_indices.size, np.nan)
            for t in self.targets
        ]
        return np.nan_to_num(self.transform.to_unconstrained(np.concatenate(data_values)), posinf=0, neginf=0)


def _build_log_density(
    graph: Graph,
    statements: Iterable[Stochastic | Potential],
    space: _HyperparameterSpace,
    draws: Mapping[str, np.ndarray],
    draw_count: int,
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from unconstrained hyperparameters to the log density of `statements` for each draw."""
    terms = {get_log_density_term(statement): statement.iterations.row_count for statement in statements}
    evaluation_plan, values = (
        EvaluationPlan(graph, collect_accessed_indices(collect_accesses(*terms))),
        ValueStore(graph, draw_count),
    )
    values.arrays.update(draws)

    def compute_log_density(unconstrained_values: np.ndarray) -> np.ndarray:
        for name, value in space.to_constrained(unconstrained_values).items():
            values[name][:] = value.ravel()
        evaluation_plan.evaluate_steps(values)
        term_totals = (
            np.broadcast_to(evaluate_expr(term, values), (draw_count, row_count)).sum(axis=1)
            for term, row_count in terms.items()
        )
        return np.nan_to_num(
            sum(term_totals), nan=-INFEASIBLE_PENALTY, neginf=-INFEASIBLE_PENALTY, posinf=-INFEASIBLE_PENALTY
        )

    return compute_log_density


def _maximize_objective(
    objective: Callable[[np.ndarray], float], start: np.ndarray, refine: bool = False
) -> np.ndarray:
    if objective(start) <= -INFEASIBLE_PENALTY:
        message = "the initial hyperparameter values have likelihood 0"
        raise make_error("no-start", message, help="give other initial values in the data")
    optimum = optimize.minimize(
        lambda unconstrained_values: -objective(unconstrained_values), start, method="BFGS", jac="3-point", tol=1e-4
    ).x
    if refine:  # Nelder-Mead is derivative-free, so it continues where BFGS stopped at a support boundary
        options = {"xatol": 1e-7, "fatol": 1e-11, "adaptive": True}
        optimum = optimize.minimize(
            lambda unconstrained_values: -objective(unconstrained_values),
            optimum,
            method="Nelder-Mead",
            options=options,
        ).x
    return optimum


def _maximize_monte_carlo_likelihood(
    model: semantics.Model, graph: Graph, space: _HyperparameterSpace, unconstrained_values: np.ndarray, seed: int
) -> np.ndarray:
    """Alternate between sampling at the current estimate and updating it by importance reweighting."""
    from bugs2pymc.sampling.sampler import Sampler

    affected_rows = find_descendants(graph, space.targets, is_deterministic).row_masks
    statements = [
        sub_statement
        for statement in get_density_statements(graph)
        for sub_statement in filter_rows(statement, affected_rows[statement])
    ]
    latent_names = [statement.target.name for statement in graph.get_stochastic(Role.LATENT)]
    monitor = tuple(name for name in latent_names if name not in space.to_constrained(unconstrained_values))[:1]
    is_final_round = False
    for round_index in range(MAX_ROUNDS):
        conditioned_model = semantics.load_model(
            model.program.source, [model.data, space.to_constrained(unconstrained_values)], None, model.dialect
        )
        sampler = Sampler(
            conditioned_model,
            Settings(
                seed=seed + round_index,
                monitor=monitor,
                draws=FINAL_DRAW_COUNT if is_final_round else SEARCH_DRAW_COUNT,
            ),
        )
        run = sampler.sample_posterior()
        sampler.close()
        values = ValueStore(graph, run.stats["lp"].size)
        for name, element_draws in run.latent.items():
            values[name][:, element_draws.flat_indices] = element_draws.values.reshape(values.draw_count, -1)
        unconstrained_values, gain, is_reliable = _update_estimate(
            _build_log_density(graph, statements, space, values.arrays, values.draw_count), unconstrained_values
        )
        # The gain also vanishes when the maximum lies on a boundary.
        has_converged = is_reliable or gain < LOG_LIKELIHOOD_GAIN_THRESHOLD
        if is_final_round and has_converged:
            return unconstrained_values
        is_final_round = has_converged
    raise make_error(
        "no-convergence",
        f"the estimates did not converge in {MAX_ROUNDS} rounds",
        note=f"the last estimates were {space.to_constrained(unconstrained_values)}",
        help="give values nearer the maximum in the data",
    )


def _update_estimate(
    log_density: Callable[[np.ndarray], np.ndarray], unconstrained_values: np.ndarray
) -> tuple[np.ndarray, float, bool]:
    """Return the next estimate, its log-likelihood gain, and whether the importance ESS suffices to accept it."""
    base_log_density = log_density(unconstrained_values)

    def reweight_draws(candidate: np.ndarray) -> tuple[float, float]:
        log_ratios = log_density(candidate) - base_log_density
        gain = special.logsumexp(log_ratios) - np.log(len(log_ratios))
        return gain, 1 / np.mean(np.exp(2 * (log_ratios - gain)))

    def compute_penalized_gain(candidate: np.ndarray) -> float:
        gain, ess_fraction = reweight_draws(candidate)
        return gain - 10 * min(0.0, np.log(ess_fraction / MIN_ESS_FRACTION)) ** 2

    # Far from the maximum, an EM step goes much further than reweighting can.
    em_estimate = _maximize_objective(lambda candidate: float(log_density(candidate).mean()), unconstrained_values)
    if reweight_draws(em_estimate)[1] < MIN_ESS_FRACTION:
        return em_estimate, float((log_density(em_estimate) - base_log_density).mean()), False
    optimum = _maximize_objective(compute_penalized_gain, em_estimate)
    gain, ess_fraction = reweight_draws(optimum)
    return optimum, gain, ess_fraction > 2 * MIN_ESS_FRACTION
