"""Prior and posterior predictive replicates, and Bayesian p-values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

import numpy as np

from bugs2pymc import semantics, syntax
from bugs2pymc.analysis.evaluation_plan import DEVIANCE, MAX_CHUNK_ELEMENTS, EvaluationPlan
from bugs2pymc.analysis.reachability import find_descendants
from bugs2pymc.errors import BugsError, Source, format_name_list, make_error
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import DistributionCall, Expr, FlatAccess
from bugs2pymc.ir.graph import Array, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, draw_values
from bugs2pymc.results.observations import Observations, get_source_distribution_name
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import (
    check_memory_limit,
    compute_variable_draws,
    concatenate_chunks,
    evaluate_broadcast,
    recompute_variables,
)
from bugs2pymc.results.variable_draws import VariableDraws, split_node_list
from bugs2pymc.sampling.run import ElementDraws, Run
from bugs2pymc.semantics.symbol_table import collect_used_names

type Statistic = str | Callable[[np.ndarray], float]

TIE_RELATIVE_TOLERANCE = 1e-12  # sums in a different order differ by rounding error, and must still tie
# Heuristic: a smooth histogram of the small part of a vague prior that lies near the posterior.
MIN_PRIOR_DRAW_COUNT, MAX_PRIOR_DRAW_COUNT = 1000, 200_000
# Heuristic: about a second of evaluation, but enough draws to show a 95% interval.
MAX_PLOT_VALUES, MIN_PLOT_DRAW_COUNT = 20_000_000, 400


class DerivedPosterior(Posterior):
    """A variant of the model of `fit`, with draws of its `latent` nodes only. Other nodes are computed on request."""

    def __init__(
        self, fit: Posterior, model: semantics.Model, latent: Mapping[str, ElementDraws], shape: tuple[int, int]
    ) -> None:
        super().__init__(model, fit.settings, Run({}, latent, {}, (), ()))
        self._shape = shape

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape


def thin_posterior(fit: Posterior, thin: int) -> Posterior:
    monitored, latent = (
        {name: replace(draws, values=draws.values[:, ::thin]) for name, draws in group.items()}
        for group in (fit.run.monitored, fit.run.latent)
    )
    return Posterior(fit.model, fit.settings, replace(fit.run, monitored=monitored, latent=latent))


def thin_for_plot(fit: Posterior, element_count: int) -> Posterior:
    """Return `fit` with few enough draws that `element_count` elements are quick to compute for each."""
    max_draw_count = max(MIN_PLOT_DRAW_COUNT, MAX_PLOT_VALUES // max(element_count, 1))
    return thin_posterior(fit, ceil(prod(fit.shape) / max_draw_count))


@dataclass(frozen=True, eq=False)
class PredictiveCheck:
    """A statistic of the observed and of the replicated data, for each (chain, draw)."""

    name: str
    observed: np.ndarray
    replicated: np.ndarray

    @property
    def p_value(self) -> float:
        """P(replicated >= observed), counting values within TIE_RELATIVE_TOLERANCE as equal."""
        is_tie = np.isclose(self.replicated, self.observed, rtol=TIE_RELATIVE_TOLERANCE, atol=0)
        return float(np.mean((self.replicated >= self.observed) | is_tie))


def find_replicable_statements(graph: Graph) -> list[Stochastic]:
    statements = [term.statement for term in Observations(graph).terms if term.is_replicable]
    if not statements:
        raise make_error("no-data", "no observation has a distribution to draw replicates from")
    return statements


def _collect_target_indices(statements: Sequence[Stochastic]) -> dict[str, np.ndarray]:
    return {
        name: np.unique(flat_indices)
        for name, flat_indices in collect_accessed_indices(statement.target for statement in statements).items()
    }


def _mask_target_values(graph: Graph, statements: Sequence[Stochastic]) -> Iterator[Array]:
    """Yield copies of the target arrays of `statements`, with the known values of their targets set to NaN."""
    for name, flat_indices in _collect_target_indices(statements).items():
        known_values = graph.arrays[name].known_values.copy()
        known_values.flat[flat_indices] = np.nan
        yield Array(name, known_values)


def _iterate_replicated_chunks(
    fit: Posterior,
    statements: Sequence[Stochastic],
    extra_exprs: Sequence[Expr] = (),
    draw_indices: np.ndarray | None = None,
) -> Iterator[tuple[ValueStore, ValueStore]]:
    """Yield each chunk of draws with a copy in which replicates replace the targets of `statements`."""
    graph, rng, targets = fit.model.graph, fit.create_rng("replicates"), _collect_target_indices(statements)
    exprs = [*extra_exprs, *(statement.log_density for statement in statements)]
    for values in recompute_variables(
        fit, exprs, draw_indices=draw_indices, output_size=2 * sum(graph.arrays[name].size for name in targets)
    ):
        replicates = ValueStore(graph, values.draw_count)
        replicates.arrays = {name: array.copy() if name in targets else array for name, array in values.arrays.items()}
        for statement in statements:
            replicates.store_value(
                statement.target, draw_values(statement.distribution, statement.iterations.row_count, values, rng)
            )
        yield values, replicates


def sample_posterior_predictive(fit: Posterior) -> list[VariableDraws]:
    graph = fit.model.graph
    statements = find_replicable_statements(graph)
    targets = _collect_target_indices(statements)
    check_memory_limit(fit, sum(map(len, targets.values())))
    chunks = [
        {name: replicates[name][:, flat_indices] for name, flat_indices in targets.items()}
        for _, replicates in _iterate_replicated_chunks(fit, statements)
    ]
    return [
        VariableDraws(
            name, graph.arrays[name].shape, flat_indices, concatenate_chunks(fit, [chunk[name] for chunk in chunks])
        )
        for name, flat_indices in targets.items()
    ]


def sample_replicated_datasets(fit: Posterior, replicate_count: int) -> dict[str, np.ndarray]:
    """Return a matrix per observed array: the data (censored values imputed), then `replicate_count` replicates."""
    statements = find_replicable_statements(fit.model.graph)
    chunk_pairs = list(
        _iterate_replicated_chunks(
            fit, statements, draw_indices=np.linspace(0, prod(fit.shape) - 1, replicate_count).astype(int)
        )
    )
    return {
        name: np.vstack(
            [
                chunk_pairs[0][0].get_readonly(name)[:1, flat_indices],
                *(replicates[name][:, flat_indices] for _, replicates in chunk_pairs),
            ]
        )
        for name, flat_indices in _collect_target_indices(statements).items()
    }


def sample_prior_predictive(fit: Posterior, draw_count: int) -> list[VariableDraws]:
    """Reanalyse the model with its observations missing, so that a time series conditions on its own replicates."""
    model = fit.model
    observed_names = {statement.target.name for statement in model.graph.get_stochastic(Role.OBSERVED)}
    observed_names |= {term.statement.target.name for term in Observations(model.graph).terms}
    stochastic_statements = model.graph.get_stochastic(Role.OBSERVED, Role.LATENT)
    data = {name: value.copy() for name, value in model.data.items()}
    for statement in stochastic_statements:
        if statement.target.name in data:
            data[statement.target.name].flat[statement.target.flat_indices.ravel()] = np.nan
        if not statement.distribution.family.is_proper:
            raise _build_no_prior_error(
                statement, f"has the improper distribution {get_source_distribution_name(statement)}"
            )
        if not statement.distribution.family.is_drawable:
            distribution_name = get_source_distribution_name(statement)
            raise _build_no_prior_error(
                statement, f"has the distribution {distribution_name}, which has no random number generator"
            )
    try:
        graph = semantics.load_model(model.program.source, data, None, model.dialect).graph
    except BugsError as exception:
        message = "the prior cannot be drawn from, as the model needs its observed values to be defined"
        raise BugsError(*make_error("no-prior", message).diagnostics, *exception.diagnostics) from None

    replacements: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT):
        distribution = statement.distribution
        if distribution.is_bounded and not distribution.is_normalized:
            if statement.target.name not in observed_names:
                raise _build_no_prior_error(
                    statement, "is constrained by bounds that change the distribution of its parents"
                )
            distribution = DistributionCall(distribution.family, distribution.args)
        replacements[statement] = [replace(statement, distribution=distribution, role=Role.GENERATED)]
    # The remaining observed nodes get their values from the model text, for example transformed data.
    graph = graph.replace_statements(replacements, *_mask_target_values(graph, graph.get_stochastic(Role.OBSERVED)))
    requested_indices = _collect_target_indices(graph.get_stochastic(Role.GENERATED))
    requested_indices |= {
        name: np.arange(graph.arrays[name].size) for name in sorted(observed_names - requested_indices.keys())
    }
    evaluation_plan, rng = EvaluationPlan(graph, requested_indices), fit.create_rng("prior")
    prior_draws = {
        name: np.empty((1, draw_count, len(flat_indices))) for name, flat_indices in requested_indices.items()
    }
    for start in range(0, draw_count, evaluation_plan.chunk_draw_count):
        values = ValueStore(graph, min(evaluation_plan.chunk_draw_count, draw_count - start))
        evaluation_plan.evaluate_steps(values, rng)
        for name, flat_indices in requested_indices.items():
            prior_draws[name][0, start : start + values.draw_count] = values[name][:, flat_indices]
    return [
        VariableDraws(name, graph.arrays[name].shape, flat_indices, prior_draws[name])
        for name, flat_indices in requested_indices.items()
    ]


def sample_prior(fit: Posterior, selection: str | Sequence[str] | Mapping[str, str]) -> list[VariableDraws]:
    """Return prior draws of those items of `selection` whose ancestors can all be drawn forward."""
    graph = fit.model.graph
    latent_statements = graph.get_stochastic(Role.LATENT)
    undrawable_targets = [statement.target for statement in latent_statements if not _is_drawable_prior(statement)]
    descendant_masks = find_descendants(graph, undrawable_targets).element_masks
    excluded_names = {name for name, mask in descendant_masks.items() if mask.any()}
    excluded_names |= {DEVIANCE} if excluded_names else set()

    def is_drawable(text: str) -> bool:
        return excluded_names.isdisjoint(collect_used_names(syntax.parse_expression(Source("<expression>", text))))

    if isinstance(selection, Mapping):
        selection = {label: text for label, text in selection.items() if is_drawable(text)}
    else:
        selection = list(filter(is_drawable, split_node_list(selection)))
    if not selection:
        return []
    graph = graph.replace_statements({item: [replace(item, role=Role.GENERATED)] for item in latent_statements})

    def draw_variables(draw_count: int) -> list[VariableDraws]:
        return compute_variable_draws(
            DerivedPosterior(fit, replace(fit.model, graph=graph), {}, (1, draw_count)), selection
        )

    element_count = sum(len(variable.flat_indices) for variable in draw_variables(1))
    return draw_variables(int(np.clip(MAX_CHUNK_ELEMENTS // element_count, MIN_PRIOR_DRAW_COUNT, MAX_PRIOR_DRAW_COUNT)))


def _is_drawable_prior(statement: Stochastic) -> bool:
    distribution = statement.distribution
    is_constraint = distribution.is_bounded and not distribution.is_normalized
    return distribution.family.is_proper and distribution.family.is_drawable and not is_constraint


def _build_no_prior_error(statement: Stochastic, cause: str) -> BugsError:
    span = statement.syntax_node.span if statement.syntax_node else None
    return make_error("no-prior", f"the prior cannot be drawn from: {statement.target.name} {cause}", span)


def run_predictive_check(fit: Posterior, statistic: Statistic, array_name: str | None = None) -> PredictiveCheck:
    statements = find_replicable_statements(fit.model.graph)
    names = list(dict.fromkeys(statement.target.name for statement in statements))
    if isinstance(statistic, str):
        referenced_names = set(collect_used_names(syntax.parse_expression(Source("<expression>", statistic))))
    else:
        referenced_names = {array_name} if array_name else set(names)
        if len(referenced_names) > 1:
            raise make_error(
                "bad-statistic", f"say with node= which array the statistic is of: {format_name_list(names)}"
            )
    statements = [statement for statement in statements if statement.target.name in referenced_names]
    if not statements:
        raise make_error("bad-statistic", f"the statistic must be of an observed array: {format_name_list(names)}")
    exprs, evaluate_statistic = (
        _build_expression_evaluator(fit, statistic, statements)
        if isinstance(statistic, str)
        else _build_function_evaluator(fit, statistic, statements)
    )
    chunks = [
        np.column_stack([evaluate_statistic(values), evaluate_statistic(replicates)])
        for values, replicates in _iterate_replicated_chunks(fit, statements, exprs)
    ]
    statistic_pairs = concatenate_chunks(fit, chunks)
    name = statistic if isinstance(statistic, str) else getattr(statistic, "__name__", "statistic")
    if np.isnan(statistic_pairs).any():
        raise make_error("bad-statistic", f"{name} is not a number in some of the draws")
    return PredictiveCheck(name, statistic_pairs[..., 0], statistic_pairs[..., 1])


type _StatisticEvaluator = tuple[Sequence[Expr], Callable[[ValueStore], np.ndarray]]


def _build_expression_evaluator(fit: Posterior, text: str, statements: Sequence[Stochastic]) -> _StatisticEvaluator:
    graph = fit.model.graph
    # Mask the observations, so that constant folding preserves the expression's accesses to them.
    names = {statement.target.name for statement in statements}
    observed_statements = [
        statement for statement in graph.get_stochastic(Role.OBSERVED) if statement.target.name in names
    ]
    replacements: dict[Statement, list[Statement]] = {
        statement: [replace(statement, role=Role.LATENT)] for statement in observed_statements
    }
    masked_graph = graph.replace_statements(replacements, *_mask_target_values(graph, observed_statements))
    derived_graph, name = semantics.add_derived_node(replace(fit.model, graph=masked_graph), text)
    definition = derived_graph.statements[-1]
    if derived_graph.arrays[name].size != 1 or definition in masked_graph.statements:
        raise make_error("bad-statistic", f"{text} must be a single number that depends on the observations")
    (value,) = definition.inputs
    return [value], lambda values: evaluate_broadcast(value, values).reshape(-1)


def _build_function_evaluator(
    fit: Posterior, function: Callable[[np.ndarray], float], statements: Sequence[Stochastic]
) -> _StatisticEvaluator:
    ((name, flat_indices),) = _collect_target_indices(statements).items()
    array = fit.model.graph.arrays[name]
    access = FlatAccess(
        name, (flat_indices.reshape(array.shape) if len(flat_indices) == array.size else flat_indices)[None]
    )

    def evaluate_statistic(values: ValueStore) -> np.ndarray:
        datasets = evaluate_broadcast(access, values)[:, 0]
        is_constant = name not in values.arrays
        statistics = np.array(
            [function(dataset.copy()) for dataset in datasets[: 1 if is_constant else None]], dtype=float
        )
        if statistics.size != len(statistics):
            raise make_error("bad-statistic", "the statistic must return a single number")
        return np.broadcast_to(statistics.reshape(-1), values.draw_count)

    return [access], evaluate_statistic
