"""Recomputation of any model quantity from the latent and monitored draws that a fit stores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, cast

import numpy as np

from bugs2pymc import limits, semantics, syntax
from bugs2pymc.analysis.evaluation_plan import (
    MAX_CHUNK_ELEMENTS,
    EvaluationPlan,
    collect_likelihood_terms,
    compute_deviance,
    is_deviance,
)
from bugs2pymc.analysis.reachability import find_descendants
from bugs2pymc.errors import BugsError, Source, make_error
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import Expr, FlatAccess, Ref, collect_accesses, walk_expressions
from bugs2pymc.ir.graph import Graph, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.variable_draws import NodeSelection, VariableDraws, build_variable_draws, split_node_list
from bugs2pymc.semantics import monitors
from bugs2pymc.syntax import tree


def recompute_variables(
    fit: Posterior,
    exprs: Sequence[Expr],
    graph: Graph | None = None,
    draw_indices: np.ndarray | None = None,
    output_size: int = 1,
) -> Iterator[ValueStore]:
    """Yield chunks of draws in which every element that `exprs` access is computed.

    `draw_indices` index the concatenated chains. `output_size` is the number of values that the caller allocates per
    draw, which limits the chunk size.
    """
    graph = graph or fit.model.graph
    draw_indices = np.arange(prod(fit.shape)) if draw_indices is None else draw_indices
    evaluation_plan = _plan_evaluation(
        graph,
        collect_accessed_indices(collect_accesses(*exprs)),
        {name: item.flat_indices for name, item in fit.run.monitored.items()},
    )
    accessed_names = {
        access.name
        for access in collect_accesses(*exprs, *(item for step in evaluation_plan.steps for item in step.inputs))
    }
    stored_draws = [
        (name, item.flat_indices, item.values)
        for saved_draws in (fit.run.latent, fit.run.monitored)
        for name, item in saved_draws.items()
        if name in accessed_names
    ]
    values_per_draw = sum(graph.arrays[name].size for name in accessed_names & graph.definitions.keys()) + output_size
    values_per_draw += max(
        (item.flat_indices.size for item in walk_expressions(*exprs) if isinstance(item, Ref | FlatAccess)), default=0
    )
    chunk_size = max(1, min(evaluation_plan.chunk_draw_count, MAX_CHUNK_ELEMENTS // max(1, values_per_draw)))
    rng = fit.create_rng("replay")
    for start in range(0, len(draw_indices), chunk_size):
        chain_indices, iteration_indices = np.divmod(draw_indices[start : start + chunk_size], fit.shape[1])
        values = ValueStore(graph, len(iteration_indices))
        for name, flat_indices, saved_draws in stored_draws:
            values[name][:, flat_indices] = saved_draws[chain_indices, iteration_indices]
        evaluation_plan.evaluate_steps(values, rng)
        yield values


def _plan_evaluation(
    graph: Graph, requested_indices: Mapping[str, np.ndarray], available_indices: Mapping[str, np.ndarray]
) -> EvaluationPlan:
    """Reuse `available_indices`, except descendants of resampled nodes: their stored draws would be inconsistent."""
    while True:
        evaluation_plan = EvaluationPlan(graph, requested_indices, available_indices)
        resampled_targets = [step.target for step in evaluation_plan.steps if isinstance(step, Stochastic)]
        stale_masks = find_descendants(graph, resampled_targets).element_masks if resampled_targets else {}
        valid_indices = {
            name: flat_indices[~stale_masks[name][flat_indices]] if name in stale_masks else flat_indices
            for name, flat_indices in available_indices.items()
        }
        if all(len(valid_indices[name]) == len(flat_indices) for name, flat_indices in available_indices.items()):
            return evaluation_plan
        available_indices = valid_indices


def check_memory_limit(fit: Posterior, element_count: int) -> None:
    if (required_bytes := 8 * element_count * prod(fit.shape)) > limits.MAX_DRAW_BYTES:
        raise make_error(
            "too-large",
            f"{prod(fit.shape):,} draws of {element_count:,} elements would take {required_bytes / 1e9:.1f} GB",
            help="ask for fewer elements at a time",
        )


def concatenate_chunks(fit: Posterior, chunks: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the results for successive chunks of draws into shape (chain, draw, ...)."""
    pooled_draws = np.concatenate(chunks)
    return pooled_draws.reshape(*fit.shape, *pooled_draws.shape[1:])


def evaluate_broadcast(expr: Expr, values: ValueStore, row_count: int = 1) -> np.ndarray:
    """Evaluate `expr` and broadcast it to (draws, row_count, *expr.shape)."""
    return np.broadcast_to(evaluate_expr(expr, values), (values.draw_count, row_count, *expr.shape))


def select_variable_draws(fit: Posterior, nodes: NodeSelection = None) -> list[VariableDraws]:
    """Return the draws of `nodes`, by default those of all monitored nodes."""
    if nodes is None:
        return [
            replace(variable, axis_labels=fit.model.axis_labels.get(variable.name, {}))
            for variable in build_variable_draws(fit.model.graph, fit.run.monitored)
        ]
    if isinstance(nodes, list) and nodes and isinstance(nodes[0], VariableDraws):
        return nodes
    return compute_variable_draws(fit, cast("Any", nodes))


def compute_variable_draws(fit: Posterior, selection: str | Mapping[str, str] | Sequence[str]) -> list[VariableDraws]:
    """Return joint draws of each name, element, range or expression in `selection`."""
    labelled_texts = (
        list(selection.items())
        if isinstance(selection, Mapping)
        else [("", text) for text in split_node_list(selection)]
    )
    if not labelled_texts:
        raise make_error("bad-option", "no node was named")
    model, resolved_items = fit.model, []
    for label, text in labelled_texts:
        is_reference = not label or (label == text and text in model.graph.arrays)
        if is_reference and (indices_by_name := _resolve_element_reference(model.graph, text)):
            ((name, flat_indices),) = indices_by_name.items()
        else:
            graph, name = semantics.add_derived_node(model, text)
            model, flat_indices, label = replace(model, graph=graph), np.arange(graph.arrays[name].size), label or text
        resolved_items.append((label or name, name, flat_indices))
    graph = model.graph
    check_memory_limit(fit, sum(len(flat_indices) for _, _, flat_indices in resolved_items))
    exprs = [
        None if is_deviance(name, graph) else FlatAccess(name, flat_indices[None])
        for _, name, flat_indices in resolved_items
    ]
    required_exprs: list[Expr] = [expr for expr in exprs if expr]
    required_exprs += [term for _, term in collect_likelihood_terms(graph)] if None in exprs else []
    chunks = [
        [evaluate_broadcast(expr, values)[:, 0] if expr else compute_deviance(graph, values)[:, None] for expr in exprs]
        for values in recompute_variables(fit, required_exprs, graph)
    ]
    return [
        VariableDraws(
            label,
            graph.arrays[name].shape if name in graph.arrays else (),
            flat_indices,
            concatenate_chunks(fit, variable_chunks),
            fit.model.axis_labels.get(name, {}),
        )
        for (label, name, flat_indices), variable_chunks in zip(resolved_items, zip(*chunks, strict=True), strict=True)
    ]


def _resolve_element_reference(graph: Graph, text: str) -> dict[str, np.ndarray] | None:
    """Return the flat indices that `text` refers to, or None if it is a compound expression or has a random index."""
    if text not in graph.arrays and not isinstance(syntax.parse_expression(Source("<expression>", text)), tree.Ref):
        return None
    try:
        return monitors.select_monitors(graph, [text])
    except BugsError:
        return None  # parsed as an expression, it either succeeds or gets a more precise error
