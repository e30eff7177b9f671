"""The BUGS elements behind the variables of a plain translation, so that draws can be passed to its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bugs2pymc.ir.expressions import FlatAccess, collect_accesses
from bugs2pymc.semantics.model import Model
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.translation.idiom_printer import IdiomPrinter
from bugs2pymc.translation.idioms.irregular_recurrence import count_irregular_recurrences
from bugs2pymc.translation.idioms.noncentering import find_plain_effects
from bugs2pymc.translation.model_function import build_model_function
from bugs2pymc.translation.ordering import find_predictive_statements
from bugs2pymc.translation.plain_form import build_plain_form


@dataclass(frozen=True, eq=False)
class VariableMap:
    """Each access has one row, in the shape of the variable. The forward maps of `rewrites` compute new arrays."""

    free_variables: Mapping[str, FlatAccess]
    deterministics: Mapping[str, FlatAccess]  # only those that another statement reads
    rewrites: Sequence[Rewrite]


def build_variable_map(model: Model) -> VariableMap:
    rewrites, graph = build_plain_form(model.graph)
    printer = IdiomPrinter(graph, model.program, model.graph.arrays, {})
    build_model_function(printer, model, find_predictive_statements(graph), checks_data=False)
    read_names = {access.name for statement in graph.statements for access in collect_accesses(*statement.inputs)}
    deterministics = {
        label: FlatAccess(name, np.arange(array.size).reshape(1, *array.shape))
        for name, array in model.graph.arrays.items()
        if name in read_names
        and (label := printer.names.pymc_names[name]) in printer.declared_labels
        and label not in printer.free_variables
    }
    # The written file may then hold only the non-centered form, in which PyMC keeps these arrays at their draws.
    effects = find_plain_effects(model.graph) if count_irregular_recurrences(graph) else []
    effect_labels = {printer.names.pymc_names[effect.target.name] for effect in effects}
    effect_arrays = {label: access for label, access in deterministics.items() if label in effect_labels}
    return VariableMap(printer.free_variables | effect_arrays, deterministics, rewrites)
