"""Predictive draws: the fitted draws of the kept nodes, and forward simulation of all others."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from bugs2pymc import limits, syntax
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.data.entries import merge_entry_sets
from bugs2pymc.data.formats import read_data
from bugs2pymc.data.inputs import to_sequence
from bugs2pymc.errors import Source, format_name_list, make_error, suggest_name
from bugs2pymc.ir.expressions import FlatAccess
from bugs2pymc.ir.graph import Graph, Role, Statement, Stochastic
from bugs2pymc.results import summary
from bugs2pymc.results.groups import build_variable_group
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.prediction.matching import DataMatcher, build_conditioning_error, build_mismatch_error
from bugs2pymc.results.prediction.program import PredictiveProgram
from bugs2pymc.results.predictive import DerivedPosterior, thin_posterior
from bugs2pymc.results.recompute import compute_variable_draws
from bugs2pymc.results.table import Table
from bugs2pymc.results.variable_draws import VariableDraws, split_node_list
from bugs2pymc.sampling.run import ElementDraws, validate_options
from bugs2pymc.semantics import Model
from bugs2pymc.semantics.roles import split_statement
from bugs2pymc.syntax.walk import find_referenced_names

if TYPE_CHECKING:
    import xarray as xr

type NameList = str | Iterable[str]

MAX_PREDICTION_BYTES = limits.MAX_DRAW_BYTES // 2  # joining the chunks of draws briefly takes twice this


@dataclass(frozen=True, eq=False)
class Prediction:
    graph: Graph  # of the new data
    variables: list[VariableDraws]
    kept_names: list[str]  # the arrays whose fitted draws were used
    drawn_names: list[str]  # the arrays with newly drawn elements

    def to_dataset(self) -> xr.Dataset:
        dataset = build_variable_group(self.variables).to_dataset()
        return dataset.assign_attrs(kept=self.kept_names, drawn=self.drawn_names)

    def tabulate(self) -> Table:
        """Summarize the predictions, without the elements of an outcome that are data."""
        variables = [
            variable.select_elements(
                np.isnan(self.graph.arrays[variable.name].known_values.ravel()[variable.flat_indices])
            )
            if variable.name in self.drawn_names
            else variable
            for variable in self.variables
        ]
        return summary.tabulate_distributions(variables)


def predict_new_data(
    fit: Posterior,
    new_data: Any,
    nodes: NameList | Mapping[str, str] = (),
    keep: NameList = (),
    redraw: NameList = (),
    thin: int = 1,
) -> Prediction:
    fit.model.graph.require_statements()
    thin = validate_options(thin=thin).get("thin", 1)
    texts = list(nodes.values() if isinstance(nodes, Mapping) else split_node_list(nodes))
    requested_names = {
        name for text in texts for name in find_referenced_names(syntax.parse_expression(Source("<expression>", text)))
    }
    program = PredictiveProgram(fit.model, requested_names)
    if not (program.outcome_names or texts):
        raise make_error(
            "no-outcome",
            f"{format_name_list(sorted(program.observed_names))} is constant, as in the zeros or ones trick, so the "
            "model has no outcome to draw",
            help="name the nodes to predict",
        )
    keep, redraw = (_check_stochastic_names(split_node_list(names), program) for names in (keep, redraw))
    matcher = DataMatcher(program, _read_new_data(fit.model, new_data), keep, redraw)
    model = program.analyze_with_data(matcher.build_data())
    output_names = (program.outcome_names | requested_names) & model.graph.arrays.keys()
    output_bytes = 8 * prod(fit.shape) * sum(model.graph.arrays[name].size for name in output_names)
    fit = thin_posterior(fit, max(thin, ceil(output_bytes / MAX_PREDICTION_BYTES)))
    latent = _map_fitted_draws(fit, model.graph, matcher.kept_names)
    for name, fitted_name in program.fitted_copies.items():
        if name in model.graph.definitions:
            (variable,) = compute_variable_draws(fit, [fitted_name])
            latent[name] = ElementDraws(variable.flat_indices, variable.values)
    graph = _assign_roles(model.graph, latent)
    generated_names = {statement.target.name for statement in graph.get_stochastic(Role.GENERATED)}
    outcome_names = sorted(program.outcome_names & generated_names)
    if not (outcome_names or texts):
        raise build_mismatch_error(
            f"all elements of {format_name_list(sorted(program.outcome_names))} are data, so none is left to predict",
            "increase the length of the series, or give NA for the values to forecast",
        )
    drawn_names = _check_can_draw(
        graph, [*outcome_names, *(requested_names & graph.arrays.keys())], program.improper_names
    )
    selection = (
        {name: name for name in outcome_names} | dict(nodes)
        if isinstance(nodes, Mapping)
        else list(dict.fromkeys([*outcome_names, *texts]))
    )
    variables = compute_variable_draws(DerivedPosterior(fit, replace(model, graph=graph), latent, fit.shape), selection)
    return Prediction(graph, variables, sorted(latent.keys() - program.fitted_copies.keys()), drawn_names)


def _check_stochastic_names(names: tuple[str, ...], program: PredictiveProgram) -> tuple[str, ...]:
    for name in names:
        if name not in program.stochastic_names:
            help_text = suggest_name(name, program.stochastic_names)
            raise make_error("unknown-node", f"{name} is not a stochastic node of the model", help=help_text)
    return names


def _read_new_data(model: Model, new_data: Any) -> dict[str, np.ndarray]:
    model_names = find_referenced_names(model.program)
    entry_sets = [entry_set for source in to_sequence(new_data) for entry_set in read_data(source, model_names)]
    merged_arrays = merge_entry_sets(entry_sets, model_names, model.dialect)
    data = merged_arrays.values
    for name in merged_arrays.categories.keys() & model_names:
        data[name] = _recode_categorical(model, name, data[name], merged_arrays.categories[name])
    unused_names = [name for name in data if name not in model_names]
    omitted_names = {name.lower().replace("_", "."): name for name in model.data.keys() & model_names - data.keys()}
    for name in unused_names:
        # The fitted values would silently stand in for a misspelt name.
        if (intended_name := omitted_names.get(name.lower().replace("_", "."))) or len(unused_names) == len(data):
            help_text = f"rename it to {intended_name}" if intended_name else suggest_name(name, model.data)
            raise build_mismatch_error(f"the model does not use {name}", help_text)
    if unused_names:
        warnings.warn(f"the model does not use these data: {', '.join(unused_names)}", stacklevel=4)
    return {name: value for name, value in data.items() if name in model_names}


def _recode_categorical(model: Model, name: str, codes: np.ndarray, labels: tuple[str, ...]) -> np.ndarray:
    """Return the fitted code of each label. Labels that are new and in use get the next codes, in order."""
    if name not in model.categories:
        raise build_mismatch_error(f"{name} has category labels, but the fit has none", "give its fitted integer codes")
    fitted_codes = {label: code for code, label in enumerate(model.categories[name], 1)}
    is_present = ~np.isnan(codes)
    used_codes, inverse_indices = np.unique(codes[is_present].astype(int), return_inverse=True)
    new_codes = [fitted_codes.setdefault(labels[code - 1], len(fitted_codes) + 1) for code in used_codes]
    recoded_values = np.full(codes.shape, np.nan)
    recoded_values[is_present] = np.array(new_codes)[inverse_indices]
    return recoded_values


def _map_fitted_draws(fit: Posterior, graph: Graph, kept_names: Collection[str]) -> dict[str, ElementDraws]:
    """Return the fitted draws of the latent elements of `kept_names`, under their flat indices in `graph`."""
    latent = {}
    for name in sorted(fit.run.latent.keys() & graph.definitions.keys() & {*kept_names}):
        draws, fitted_shape, shape = fit.run.latent[name], fit.model.graph.arrays[name].shape, graph.arrays[name].shape
        indices = np.array(np.unravel_index(draws.flat_indices, fitted_shape or (1,)))
        columns = np.flatnonzero(((shape or (1,)) > indices.T).all(axis=1))
        flat_indices = np.ravel_multi_index(tuple(indices[:, columns]), shape or (1,))
        is_unknown = np.isnan(graph.arrays[name].known_values.ravel()[flat_indices])
        latent[name] = ElementDraws(flat_indices[is_unknown], draws.values[..., columns[is_unknown]])
        fitted_event_shapes, event_shapes = (_collect_event_shapes(item, name) for item in (fit.model.graph, graph))
        if event_shapes and not event_shapes & fitted_event_shapes:
            raise _build_resized_error(name)
    return latent


def _collect_event_shapes(graph: Graph, name: str) -> set[tuple[int, ...]]:
    return {statement.target.shape for statement in graph.get_stochastic(*Role) if statement.target.name == name}


def _build_resized_error(name: str) -> Exception:
    return build_mismatch_error(
        f"they change the size of the multivariate node {name}",
        "fit the model again with the new rows, and NA for what is to be predicted",
    )


def _assign_roles(graph: Graph, latent: Mapping[str, ElementDraws]) -> Graph:
    """Mark the unobserved rows that have draws in `latent` as latent, and the others as generated."""
    replacements: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED):
        name, is_unknown = statement.target.name, graph.compute_unknown_mask(statement.target)
        has_draws = np.isin(
            statement.target.get_candidate_indices(), latent[name].flat_indices if name in latent else []
        )
        is_kept = (has_draws | ~is_unknown).all(axis=1)
        if has_draws[~is_kept].any():
            raise _build_resized_error(name)
        if not is_unknown[~is_kept].all():
            raise build_conditioning_error(name, "the rest of the same multivariate node")
        replacements[statement] = [
            replace(substatement, role=Role.LATENT if label else Role.GENERATED)
            for label, substatement in split_statement(statement, is_kept.astype(int), graph)
        ]
    return graph.replace_statements(replacements)


def _check_can_draw(graph: Graph, names: Iterable[str], improper_names: Collection[str]) -> list[str]:
    """Return the stochastic arrays to draw for `names`. Raise `BugsError` unless forward simulation is exact."""
    accesses = [FlatAccess(name, np.arange(graph.arrays[name].size)[None]) for name in names]
    drawn_rows = find_ancestors(graph, accesses, _is_simulated).row_masks
    drawn_statements = [item for item in graph.get_stochastic(Role.GENERATED) if drawn_rows[item].any()]
    for statement in drawn_statements:
        if statement.target.name in improper_names or not statement.distribution.family.is_drawable:
            raise build_mismatch_error(
                f"{statement.target.name} needs new elements, but its prior cannot be drawn from"
            )
    for observation in graph.get_stochastic(Role.OBSERVED):
        informed_rows = find_ancestors(graph, observation.inputs, _is_simulated).row_masks
        for statement in drawn_statements:
            if (informed_rows[statement] & drawn_rows[statement]).any():
                raise build_conditioning_error(observation.target.name, statement.target.name)
    return sorted({statement.target.name for statement in drawn_statements})


def _is_simulated(statement: Statement) -> bool:
    return not isinstance(statement, Stochastic) or statement.role is Role.GENERATED
