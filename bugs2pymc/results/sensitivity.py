"""Prior sensitivity: one table of the posterior under several priors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bugs2pymc import semantics
from bugs2pymc.data import parse_set_option, read_inputs
from bugs2pymc.errors import Source, format_name_list, make_error
from bugs2pymc.results.fit import Fit
from bugs2pymc.results.variable_draws import NodeSelection
from bugs2pymc.sampling.run import Settings
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree

# `~` statements that replace those of the same nodes, or new data values as a mapping or as `name=value`.
type Prior = str | Mapping[str, Any]
type Priors = Mapping[str, Prior] | Iterable[Prior]

ORIGINAL_LABEL = "as written"
COMPARED_COLUMNS = ("mean", "sd", "mcse", "2.5%", "50%", "97.5%")


def fit_with_priors(model: semantics.Model, priors: Priors, settings: Settings) -> dict[str, Fit]:
    """Return a fit of `model` and of each variant, by label. Every variant is checked before any is sampled."""
    if not isinstance(priors, Mapping):
        priors = {_format_label(prior): prior for prior in ([priors] if isinstance(priors, str) else priors)}
    if not priors:
        raise make_error("bad-option", "give at least one other prior, such as 'theta ~ dbeta(2, 2)'")
    models = {ORIGINAL_LABEL: model} | {str(label): _apply_prior(model, prior) for label, prior in priors.items()}
    return {label: Fit.from_model(variant, settings) for label, variant in models.items()}


def tabulate_posteriors(
    fits: Mapping[str, Fit], nodes: NodeSelection = None
) -> tuple[list[tuple[str, str]], dict[str, np.ndarray]]:
    """Return the (node, prior) label of each row, grouped by node, and the summary columns."""
    tables = {label: fit.compute_summary_table(nodes) for label, fit in fits.items()}
    rows_by_node: dict[str, list[tuple[str, int]]] = {}
    for label, table in tables.items():
        for row, node in enumerate(table.labels):
            rows_by_node.setdefault(node, []).append((label, row))
    rows = [row for node_rows in rows_by_node.values() for row in node_rows]
    columns = {name: np.array([tables[label].columns[name][row] for label, row in rows]) for name in COMPARED_COLUMNS}
    return [(tables[label].labels[row], label) for label, row in rows], columns


def _format_label(prior: Prior) -> str:
    return prior if isinstance(prior, str) else ", ".join(f"{name}={value}" for name, value in prior.items())


def _apply_prior(model: semantics.Model, prior: Prior) -> semantics.Model:
    source, new_data = model.program.source, []
    if isinstance(prior, str) and "~" in prior:
        source = _replace_statements(model, prior)
    else:
        new_data = [parse_set_option(prior) if isinstance(prior, str) else prior]
    variant = semantics.load_model(source, [model.data, *new_data], None, model.dialect)
    for name in sorted(variant.data.keys() - model.data.keys() - find_referenced_names(model.program)):
        raise make_error("bad-option", f"the prior sets {name}, which the model does not use")
    return replace(variant, inits=model.inits)


def _replace_statements(model: semantics.Model, text: str) -> Source:
    """Return the source of `model` with each `~` statement of `text` in place of the one with the same left side."""
    statements = read_inputs(Source("<prior>", f"model {{ {text}\n}}")).resolve_dialect(model.dialect).program.model
    originals = [node for node in walk_tree(model.program) if isinstance(node, tree.Stochastic)]
    replacements: dict[tuple[int, int], str] = {}
    for statement in statements:
        if not isinstance(statement, tree.Stochastic):
            raise make_error("bad-option", "a prior must consist of ~ statements, without loops", statement.span)
        matches = [original for original in originals if original.target == statement.target]
        if not matches:
            targets = format_name_list(original.target.span.text for original in originals)
            message = f"the model has no ~ statement for {statement.target.span.text}"
            raise make_error("bad-option", message, statement.target.span, help=f"write one of {targets}")
        replacements |= {(match.span.start, match.span.end): statement.span.text for match in matches}
    source_text = model.program.source.text
    for (start, end), replacement in sorted(replacements.items(), reverse=True):
        source_text = source_text[:start] + replacement + source_text[end:]
    return replace(model.program.source, text=source_text)
