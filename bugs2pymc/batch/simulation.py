"""`simulate`: forward sampling of data sets from a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bugs2pymc import semantics
from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.api import Data, make_settings
from bugs2pymc.batch.data_nodes import find_leaf_names, find_stochastic_names
from bugs2pymc.data.inputs import to_sequence
from bugs2pymc.errors import BugsError, make_error, suggest_name
from bugs2pymc.files import PathLike
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.limits import MAX_DRAW_BYTES
from bugs2pymc.syntax.tree import Dialect


class DataSet(dict[str, np.ndarray]):
    """A simulated data set. `truth` holds the values of the other nodes, on which the simulation was conditioned."""

    def __init__(self, data: Mapping[str, np.ndarray], truth: Mapping[str, np.ndarray]) -> None:
        super().__init__(data)
        self.truth = dict(truth)


def simulate(
    model: PathLike,
    data: Data = None,
    count: int = 1,
    *,
    truth: Mapping[str, Any] | None = None,
    nodes: str | Iterable[str] | None = None,
    seed: int | None = None,
    dialect: Dialect | None = None,
) -> list[DataSet]:
    """Simulate `count` data sets, each a copy of `data` with new values for `nodes`.

    `nodes` defaults to the stochastic nodes in `data` or, if there are none, to the stochastic leaf nodes.
    Parameters take their values from `truth`, or else are drawn from their priors for each data set.
    """
    if not (isinstance(count, int | np.integer) and count >= 1):
        raise make_error("bad-option", f"count must be an integer of at least 1, not {count!r}")
    rng = np.random.default_rng(make_settings(seed=seed).seed)
    truth = truth or {}
    input_model = semantics.load_model(model, [*to_sequence(data), truth], None, dialect)
    stochastic_nodes = find_stochastic_names(input_model.program)
    outcomes = _select_outcomes(input_model, stochastic_nodes, nodes, truth)
    masked_outcomes = {
        name: np.full_like(input_model.data[name], np.nan) for name in outcomes if name in input_model.data
    }
    masked_model = semantics.load_model(
        input_model.program.source, [input_model.data, masked_outcomes], None, input_model.dialect
    )
    graph = _mark_latent_as_generated(masked_model.graph, outcomes)
    evaluation_plan = EvaluationPlan(graph, outcomes)
    for step in evaluation_plan.steps:
        if isinstance(step, Stochastic):
            _check_can_simulate(step, outcomes)
    simulated_names = list(dict.fromkeys([*outcomes, *(step.target.name for step in evaluation_plan.steps)]))
    if 8 * count * sum(graph.arrays[name].size for name in simulated_names) > MAX_DRAW_BYTES:
        raise make_error(
            "too-large", f"{count:,} data sets would take more than {MAX_DRAW_BYTES / 1e9:g} GB, which is the limit"
        )

    values = ValueStore(graph, count)
    evaluation_plan.evaluate_steps(values, rng)
    for step in evaluation_plan.steps:
        if (
            isinstance(step, Stochastic)
            and not np.isfinite(values[step.target.name][:, step.target.flat_indices]).all()
        ):
            raise _make_simulation_error(step, "some of its simulated parameters are invalid")
    arrays = {name: values[name].reshape(count, *graph.arrays[name].shape) for name in simulated_names}
    for name in masked_outcomes:
        if not (missing_mask := np.isnan(input_model.data[name])).all():
            arrays[name][:, missing_mask.reshape(graph.arrays[name].shape)] = np.nan
    fixed_values = {name: input_model.data[name] for name in truth}
    shared_data = {name: value for name, value in input_model.data.items() if name not in truth}
    return [
        DataSet(
            {**shared_data, **{name: arrays[name][dataset_index] for name in outcomes}},
            {**fixed_values, **{name: arrays[name][dataset_index] for name in simulated_names if name not in outcomes}},
        )
        for dataset_index in range(count)
    ]


def _select_outcomes(
    model: semantics.Model, stochastic_nodes: list[str], nodes: str | Iterable[str] | None, truth: Mapping[str, Any]
) -> list[str]:
    outcome_names = (
        None if nodes is None else nodes.replace(",", " ").split() if isinstance(nodes, str) else list(nodes)
    )
    for name in (*(outcome_names or ()), *truth):
        if name not in stochastic_nodes:
            raise make_error(
                "unknown-node",
                f"{name} is not a stochastic node of the model",
                help=suggest_name(name, stochastic_nodes),
            )
    if outcome_names is None:
        leaf_names = find_leaf_names(model.program, stochastic_nodes)
        observed_names = [name for name in stochastic_nodes if name in model.data and name not in truth]
        if ambiguous_names := [name for name in observed_names if name not in leaf_names]:
            raise make_error(
                "ambiguous-nodes",
                f"{ambiguous_names[0]} is in the data, "
                "and other nodes depend on it: it may be an outcome or a fixed value",
                help="name the nodes to draw with nodes=, and give the values of parameters with truth=",
            )
        outcome_names = observed_names or [name for name in leaf_names if name not in truth]
    if not outcome_names or set(outcome_names) & set(truth):
        raise make_error("bad-option", "there must be nodes to draw, and they cannot be in truth as well")
    return outcome_names


def _mark_latent_as_generated(graph: Graph, outcomes: list[str]) -> Graph:
    """Return `graph` with every latent node forward-sampled, so that fixed values do not condition their parents."""
    for statement in graph.get_stochastic(Role.OBSERVED):
        if statement.target.name in outcomes:
            raise _make_simulation_error(statement, "the model source sets its value", help_text="")
    return graph.replace_statements(
        {statement: [replace(statement, role=Role.GENERATED)] for statement in graph.get_stochastic(Role.LATENT)}
    )


def _check_can_simulate(statement: Stochastic, outcomes: list[str]) -> None:
    if not statement.distribution.family.is_proper:
        raise _make_simulation_error(statement, f"{statement.distribution.family.name} is improper")
    if (
        statement.distribution.is_bounded
        and not statement.distribution.is_normalized
        and statement.target.name in outcomes
    ):
        raise _make_simulation_error(
            statement, "it is censored, and the model has no censoring mechanism", help_text=""
        )


def _make_simulation_error(
    statement: Stochastic, cause: str, help_text: str = "give the parameters' values with truth="
) -> BugsError:
    span = statement.syntax_node.span if statement.syntax_node else None
    return make_error("cannot-simulate", f"{statement.target.name} cannot be drawn: {cause}", span, help=help_text)
