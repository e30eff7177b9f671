"""Choose the graph, the docstring and the parts of a translation, and build its `pm.Model` on request."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bugs2pymc.data import read_inputs
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.initialization.initial_point import find_initial_point
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.sampling.cut import has_cut
from bugs2pymc.sampling.fitted_rewrites import fit_rewrites
from bugs2pymc.semantics import Model, load_model
from bugs2pymc.syntax.tree import Dialect, Program
from bugs2pymc.transforms.marginalization.discrete.truncation_tuner import TruncationTuner
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.translation.conjugate_form import marginalize_binomial_parents
from bugs2pymc.translation.document import PrintedForm, build_document, build_document_without_data
from bugs2pymc.translation.generated_quantities import add_generated_quantities
from bugs2pymc.translation.idioms.irregular_recurrence import count_irregular_recurrences
from bugs2pymc.translation.initial_values import find_required_initial_values
from bugs2pymc.translation.marginal_form import MarginalizedTerm
from bugs2pymc.translation.noncentered_recurrences import noncenter_recurrences
from bugs2pymc.translation.ordering import find_predictive_statements
from bugs2pymc.translation.output import Translation, format_source
from bugs2pymc.translation.placeholders import choose_min_sizes, generate_placeholder_data, has_data_dependent_structure
from bugs2pymc.translation.plain_form import build_plain_form
from bugs2pymc.translation.sampled_form import marginalize_states, noncenter_effects

if TYPE_CHECKING:
    import pymc as pm

CUT_NOTE = (
    "The model has cut(), which no joint density can express. Here it is the identity, so information flows back "
    "through it, and the posterior is not the one that BUGS gives. bugs2pymc run samples it in stages."
)
VARIANT_NOTE = "main() samples an equivalent form, since PyMC may sample the model as written slowly or wrongly:"


@dataclass(frozen=True, eq=False)
class _TranslationUnit:
    """A graph that defines every node of `model`, and the rewrites that produced it."""

    model: Model
    rewrites: Sequence[Rewrite]
    graph: Graph
    is_optimized: bool = False  # whether the rewrites are the sampler's

    @staticmethod
    def from_model(model: Model, tuned: bool) -> _TranslationUnit:
        if not tuned:
            return _TranslationUnit(model, *build_plain_form(model.graph))
        if has_cut(model.graph):
            message = "a model with cut() is sampled in stages, which a single PyMC model cannot express"
            raise make_error("unsupported", message, help="use bugs2pymc run")
        unit = _TranslationUnit.from_sampled_form(model, marginalizes_all=True)
        if not _has_discrete_latents(unit.graph):
            return unit
        rewrites = fit_rewrites(model)
        return _TranslationUnit(model, rewrites, add_generated_quantities(model.graph, rewrites), is_optimized=True)

    @staticmethod
    def from_sampled_form(model: Model, marginalizes_all: bool = False) -> _TranslationUnit:
        def marginalize(graph: Graph) -> Rewrite | None:
            return marginalize_states(graph, partial(_fit_count_limit, model), marginalizes_all)

        transforms = [noncenter_recurrences, noncenter_effects, marginalize_binomial_parents, marginalize]
        return _TranslationUnit(model, *build_plain_form(model.graph, transforms))

    def find_feasible_point(self) -> ValueStore:
        initial_values = self.model.inits[0] if self.model.inits else {}
        values = find_initial_point(self.model.graph, initial_values, np.random.default_rng(0))
        for rewrite in self.rewrites:
            values.graph = rewrite.graph
            rewrite.forward_map(values)
        return values

    def build_form(self, *, is_sampled: bool) -> PrintedForm:
        """Unless `is_sampled`, a user may also sample the deferred statements by MCMC, so they need initial values."""
        deferred_statements = find_predictive_statements(self.graph)
        if self.is_optimized and deferred_statements:  # also defer every statement that the density does not read
            deferred_statements = set(self.graph.statements) - set(self.rewrites[-1].graph.statements)
        placeholders = {statement for statement in self.graph.statements if isinstance(statement, MarginalizedTerm)}
        unchecked_statements = placeholders | deferred_statements if is_sampled else set()
        initial_values = find_required_initial_values(self.graph, unchecked_statements, self.find_feasible_point)
        return PrintedForm(self.graph, deferred_statements, initial_values)


def _fit_count_limit(model: Model) -> float:
    """Return the largest value of the truncated supports that a pilot run accepts, or infinity if there are none."""
    tuners = (rewrite.tuner for rewrite in fit_rewrites(model))
    return next((tuner.max_value for tuner in tuners if isinstance(tuner, TruncationTuner)), np.inf)


def _has_discrete_latents(graph: Graph) -> bool:
    return any(statement.distribution.family.is_discrete for statement in graph.get_stochastic(Role.LATENT))


def translate_model(model: Model, tuned: bool = False, data_file: str | None = None) -> Translation:
    """Translate `model` statement by statement, or with `tuned` only in a form that is optimized for sampling."""
    unit, variant = _TranslationUnit.from_model(model, tuned), None
    is_cut, is_sampled, paragraphs = has_cut(model.graph), tuned, []
    if is_cut:
        paragraphs += [CUT_NOTE, "The file has no main() for that reason."]
    elif not tuned:
        sampled_unit = _TranslationUnit.from_sampled_form(model)
        literal_names = {rewrite.transform_name for rewrite in unit.rewrites}
        if count_irregular_recurrences(sampled_unit.graph) < count_irregular_recurrences(unit.graph):
            unit, is_sampled = sampled_unit, True  # the two forms would have few lines in common
        elif rewrites := [rewrite for rewrite in sampled_unit.rewrites if rewrite.transform_name not in literal_names]:
            variant = sampled_unit.build_form(is_sampled=True)
            paragraphs += [
                VARIANT_NOTE,
                *_format_bullets(note for rewrite in rewrites for note in rewrite.descriptions),
            ]
    document = build_document(
        model,
        unit.build_form(is_sampled=is_sampled),
        variant=variant,
        paragraphs=[*_build_introduction(model, unit.rewrites), *paragraphs],
        data_file=data_file,
        include_main=not is_cut,
        is_optimized=unit.is_optimized,
        accepts_new_data=not tuned and not model.data,
    )
    return Translation(format_source(document.source), document.data, data_file)


def translate_without_data(model: Any, dialect: Dialect | None = None) -> Translation:
    """Translate a model file or text without data. Every shape must be expressible in terms of `data`.

    The model is translated for two placeholder data sets of different sizes, which must give the same source.
    """
    try:
        return translate_model(load_model(model, None, None, dialect))
    except BugsError as load_error:
        if any(diagnostic.code != "undefined-name" for diagnostic in load_error.diagnostics):
            raise
        missing_data_error = load_error
    inputs = read_inputs(model, None, None, dialect)
    program = inputs.resolve_dialect(inputs.dialect or "jags").program
    if not has_data_dependent_structure(program):
        first_source, second_source = (
            _translate_with_placeholders(model, program, dialect, min_size) for min_size in choose_min_sizes(program)
        )
        if first_source is not None and first_source == second_source:
            return Translation(format_source(first_source), None)
    help_text = "this model's form depends on its data: give them with --data"
    raise BugsError(*(replace(diagnostic, note=help_text) for diagnostic in missing_data_error.diagnostics[:1]))


def _translate_with_placeholders(model: Any, program: Program, dialect: Dialect | None, min_size: int) -> str | None:
    for data in generate_placeholder_data(program, min_size):
        with suppress(BugsError):
            loaded_model = load_model(model, data, None, dialect)
            rewrites, graph = build_plain_form(loaded_model.graph)
            paragraphs = [*_build_introduction(loaded_model, rewrites), *[CUT_NOTE] * has_cut(loaded_model.graph)]
            translated_document = build_document_without_data(loaded_model, graph, paragraphs)
            return None if translated_document.data else translated_document.source
    return None


def _build_introduction(model: Model, rewrites: Sequence[Rewrite]) -> list[str]:
    title = f"{Path(model.program.source.name).name.strip('<>')} in PyMC, written by bugs2pymc."
    notes = [note for rewrite in rewrites for note in rewrite.descriptions]
    return [title, "How it differs from the BUGS text:", *_format_bullets(notes)] if notes else [title]


def to_pymc(model: Model, tuned: bool = False) -> pm.Model:
    """Return the model that the translation's `build_model` builds, with support points in place of its `initval`s."""
    from bugs2pymc.translation.support_points import convert_initvals  # imports PyMC

    unit = _TranslationUnit.from_model(model, tuned)
    translated_document = build_document(
        model,
        unit.build_form(is_sampled=tuned),
        paragraphs=(),
        data_file=None,
        include_main=False,
        is_optimized=unit.is_optimized,
        accepts_new_data=not tuned and not model.data,
    )
    if has_cut(model.graph):
        warnings.warn(CUT_NOTE, stacklevel=3)
    namespace: dict[str, Any] = {"__name__": "bugs2pymc_model"}
    exec(compile(translated_document.source, "<translation>", "exec"), namespace)
    pymc_model = namespace["build_model"](translated_document.data)
    convert_initvals(pymc_model)
    return pymc_model


def _format_bullets(notes: Iterable[str]) -> list[str]:
    return [f"- {note}" for note in dict.fromkeys(notes)]
