"""A fit as ArviZ's groups. Those that the run does not store are computed at their first use."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial
from math import prod

import numpy as np
import xarray as xr

from bugs2pymc import limits
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.expressions import Const
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.results import predictive
from bugs2pymc.results.groups import SAMPLE_DIMS, build_stats_group, build_variable_group
from bugs2pymc.results.lazy_arrays import make_lazy_variable
from bugs2pymc.results.observations import Observations, format_row_labels
from bugs2pymc.results.pointwise.likelihood import PointwiseLikelihood
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.pymc_variables import add_pymc_variables
from bugs2pymc.results.recompute import (
    concatenate_chunks,
    evaluate_broadcast,
    recompute_variables,
    select_variable_draws,
)
from bugs2pymc.results.variable_draws import VariableDraws, format_element_labels

PRIOR_DRAW_COUNT = 1000  # the default of `Fit.prior_predictive`

# The ascending flat indices of an array's elements; or, for one value per vector, the vectors' labels.
type Layout = np.ndarray | list[str]
type DrawsByName = Mapping[str, np.ndarray]  # each (chain, draw, element)


def _build_template(graph: Graph, layouts: Mapping[str, Layout]) -> xr.Dataset:
    """Return the dimensions and coordinates of `layouts`. ArviZ cannot skip NaN, so an array with gaps is flattened."""
    variables, flattened_labels = [], []
    for name, layout in layouts.items():
        values, labels = np.empty((1, 1, len(layout))), layout
        if not isinstance(layout, list):
            variable = VariableDraws(name, graph.arrays[name].shape, layout, values)
            is_dense = prod(map(len, variable.compute_subarray_indices()[0])) == len(layout)
            labels = [] if is_dense else format_element_labels(name, variable.shape, layout)
        variables.append(VariableDraws(name, (len(layout),), np.arange(len(layout)), values) if labels else variable)
        flattened_labels.append(labels)
    group = build_variable_group(variables)
    for (dims, _), labels in zip(group.variables.values(), flattened_labels, strict=True):
        if labels:
            group.coords[dims[-1]] = np.array(labels)
    return group.to_dataset()


def _build_lazy_group(
    graph: Graph,
    layouts: Mapping[str, Layout],
    shape: tuple[int, int],
    compute_draws: Callable[[], DrawsByName],
    integer_names: Container[str] = (),
) -> xr.Dataset:
    """Return a group with `shape` (chains, draws), or an empty one if it would exceed the memory limit."""
    if not layouts or 8 * prod(shape) * sum(map(len, layouts.values())) > limits.MAX_DRAW_BYTES:
        return xr.Dataset()
    template, compute_draws = _build_template(graph, layouts), cache(compute_draws)

    def get_draws(name: str) -> np.ndarray:
        return compute_draws()[name]

    variables = {
        key: make_lazy_variable(
            tuple(map(str, item.dims)),
            (*shape, *item.shape[2:]),
            int if name in integer_names else float,
            partial(get_draws, name),
        )
        for name, (key, item) in zip(layouts, template.items(), strict=True)
    }
    coords = {name: coord for name, coord in template.coords.items() if name not in SAMPLE_DIMS}
    return xr.Dataset(variables, {**dict(zip(SAMPLE_DIMS, map(np.arange, shape), strict=True)), **coords})


def _group_by_name(statements: Sequence[Stochastic]) -> dict[str, list[Stochastic]]:
    names = dict.fromkeys(statement.target.name for statement in statements)
    return {name: [statement for statement in statements if statement.target.name == name] for name in names}


def _get_row_order(statements: Sequence[Stochastic]) -> np.ndarray:
    return np.argsort(np.concatenate([statement.target.get_candidate_indices()[:, 0] for statement in statements]))


def _lay_out_elements(statements: Sequence[Stochastic]) -> dict[str, np.ndarray]:
    return {
        name: np.sort(np.concatenate([statement.target.flat_indices for statement in members], axis=None))
        for name, members in _group_by_name(statements).items()
    }


def _lay_out_rows(graph: Graph, statements: Sequence[Stochastic]) -> dict[str, Layout]:
    """Return the layouts of one value for each row of `statements`, such as its log density."""
    layouts: dict[str, Layout] = {**_lay_out_elements(statements)}
    for name, members in _group_by_name(statements).items():
        if any(statement.target.shape for statement in members):
            labels = [label for statement in members for label in format_row_labels(statement, graph)]
            layouts[name] = [labels[index] for index in _get_row_order(members)]
    return layouts


def _compute_log_likelihood(fit: Posterior, layouts: Mapping[str, Layout]) -> DrawsByName:
    split_indices = np.cumsum([len(layout) for layout in layouts.values()])[:-1]
    return dict(zip(layouts, np.split(PointwiseLikelihood(fit).compute_matrix(), split_indices, axis=-1), strict=True))


def _compute_log_prior(fit: Posterior, statements: Sequence[Stochastic]) -> DrawsByName:
    def compute_array(members: list[Stochastic]) -> np.ndarray:
        chunks = [
            np.hstack([evaluate_broadcast(item.log_density, values, item.iterations.row_count) for item in members])
            for values in recompute_variables(fit, [item.log_density for item in members])
        ]
        return concatenate_chunks(fit, chunks)[..., _get_row_order(members)]

    return {name: compute_array(members) for name, members in _group_by_name(statements).items()}


def _select_elements(variables: Sequence[VariableDraws], layouts: Mapping[str, np.ndarray]) -> DrawsByName:
    return {
        variable.name: variable.select_elements(np.isin(variable.flat_indices, layouts[variable.name])).values
        for variable in variables
        if variable.name in layouts
    }


def _build_observed_group(
    graph: Graph, layouts: Mapping[str, np.ndarray], integer_names: Container[str] = ()
) -> xr.Dataset:
    template = _build_template(graph, layouts).isel(dict.fromkeys(SAMPLE_DIMS, 0), drop=True, missing_dims="ignore")
    values = (
        graph.arrays[name].known_values.ravel()[flat_indices].astype(int if name in integer_names else float)
        for name, flat_indices in layouts.items()
    )
    return template.copy(
        data={key: array.reshape(item.shape) for (key, item), array in zip(template.items(), values, strict=True)}
    )


def _build_prior_groups(fit: Posterior, observed_layouts: Mapping[str, np.ndarray]) -> dict[str, xr.Dataset]:
    graph = fit.model.graph
    try:
        drawn_names = {variable.name for variable in predictive.sample_prior_predictive(fit, 1)}
    except BugsError:  # an improper prior, for example
        return {}
    sample_prior = cache(partial(predictive.sample_prior_predictive, fit, PRIOR_DRAW_COUNT))

    def build_group(layouts: Mapping[str, np.ndarray]) -> xr.Dataset:
        layouts = {name: layout for name, layout in layouts.items() if name in drawn_names}
        return _build_lazy_group(
            graph, layouts, (1, PRIOR_DRAW_COUNT), lambda: _select_elements(sample_prior(), layouts)
        )

    latent_statements = [item for item in graph.get_stochastic(Role.LATENT) if item.target.name not in observed_layouts]
    return {
        "prior": build_group(_lay_out_elements(latent_statements)),
        "prior_predictive": build_group(observed_layouts),
    }


def _build_data_groups(fit: Posterior) -> dict[str, xr.Dataset]:
    graph = fit.model.graph
    try:
        terms = Observations(graph).terms
    except BugsError:  # no observation has a likelihood
        return {"observed_data": _build_observed_group(graph, _lay_out_elements(graph.get_stochastic(Role.OBSERVED)))}
    statements = [term.statement for term in terms]
    element_layouts, row_layouts = _lay_out_elements(statements), _lay_out_rows(graph, statements)
    replicated_layouts = _lay_out_elements([term.statement for term in terms if term.is_replicable])
    indicators = [item for item in graph.get_stochastic(Role.OBSERVED) if item.target.name not in element_layouts]
    # ArviZ chooses between plots for counts and for continuous data by the dtype.
    integer_names = element_layouts.keys() - {
        item.target.name for item in statements if item.role is Role.LATENT or not item.distribution.family.is_discrete
    }
    # Power scaling applies to top-level priors, not to the hierarchy below them (Kallioinen et al., 2024).
    priors = [
        statement
        for statement in graph.get_stochastic(Role.LATENT)
        if statement.target.name not in element_layouts
        and all(isinstance(arg, Const) for arg in statement.distribution.args)
    ]
    return {
        "observed_data": _build_observed_group(graph, element_layouts, integer_names),
        "constant_data": _build_observed_group(graph, _lay_out_elements(indicators)),
        "log_likelihood": _build_lazy_group(
            graph, row_layouts, fit.shape, partial(_compute_log_likelihood, fit, row_layouts)
        ),
        "log_prior": _build_lazy_group(
            graph, _lay_out_rows(graph, priors), fit.shape, partial(_compute_log_prior, fit, priors)
        ),
        "posterior_predictive": _build_lazy_group(
            graph,
            replicated_layouts,
            fit.shape,
            lambda: _select_elements(predictive.sample_posterior_predictive(fit), replicated_layouts),
            integer_names,
        ),
        **_build_prior_groups(fit, element_layouts),
    }


def build_inference_data(fit: Posterior) -> xr.DataTree:
    fit = Posterior(fit.model, fit.settings, fit.run)  # a lazy group must not see the draws of a later `extend`
    monitored_group = build_variable_group(select_variable_draws(fit), fit.model.graph).to_dataset()
    groups = {
        "posterior": add_pymc_variables(monitored_group, fit),
        "sample_stats": build_stats_group(fit.run.stats).to_dataset(),
        **_build_data_groups(fit),
    }
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group})
