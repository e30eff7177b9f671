"""The part of a fitted model that generates its outcomes, rewritten so that it can run on new data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bugs2pymc import semantics
from bugs2pymc.data import DialectInputs
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Stochastic
from bugs2pymc.results.observations import Observations
from bugs2pymc.results.prediction.dimensions import Dimensions
from bugs2pymc.results.prediction.relations import NameDependencies, NestedRelation, build_program, flatten_program
from bugs2pymc.results.prediction.statistics import FITTED_SUFFIX, StatisticRewriter
from bugs2pymc.semantics.model import analyze_program
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names

EXTENT_SUFFIX = " (extent)"
TRICK_VALUES = {"dpois": 0, "dbern": 1}  # the constant data of the zeros trick and of the ones trick


class PredictiveProgram:
    """The relations that compute the outcomes of `model` and the arrays `requested_names`."""

    def __init__(self, model: semantics.Model, requested_names: Collection[str]) -> None:
        self.model, graph = model, model.graph
        observed_statements = [term.statement for term in Observations(graph).terms if term.is_replicable]
        outcome_names = {
            statement.target.name for statement in observed_statements if not _is_likelihood_trick(statement, graph)
        }
        relations = _restore_outcome_distributions(flatten_program(model.program), observed_statements, graph)
        # Without data, analysis would reject an improper prior. Its node has fitted draws, so any prior can stand in.
        self.improper_names = {
            statement.target.name
            for statement in graph.get_stochastic(Role.LATENT)
            if not statement.distribution.family.is_proper
        }
        relations = [_replace_flat_prior(item, graph) for item in relations]
        self.stochastic_names = {
            item.name for item in relations if isinstance(item.relation, tree.Stochastic) and not item.is_in_data_block
        }
        dependencies = NameDependencies(relations)
        random_names = self.stochastic_names | {
            name for name in graph.arrays if dependencies.find_ancestors(name) & self.stochastic_names
        }
        self._known_names = _find_known_names(graph)
        # A likelihood trick has no outcome to draw, but its statement still defines the rows.
        observed_names = {statement.target.name for statement in observed_statements}
        generative_relations = dependencies.select_relations(observed_names)
        self.dimensions = Dimensions(generative_relations, random_names)
        self.row_dimensions = self.dimensions.collect_dimensions(observed_names)
        rewriter = StatisticRewriter(
            generative_relations, self.dimensions, self.row_dimensions, graph, graph.arrays.keys() - self._known_names
        )
        relations = [rewriter.rewrite_relation(item) if item in generative_relations else item for item in relations]
        self.dependencies = NameDependencies(relations, model.program.declarations)
        self.observed_names, self.outcome_names = observed_names, outcome_names
        self.relations = self.dependencies.select_relations({*outcome_names, *requested_names})
        self.required_names = {*outcome_names, *requested_names}
        self.required_names |= self.dependencies.find_ancestors(*self.required_names)
        self.fitted_copies = {
            name: name.removesuffix(FITTED_SUFFIX)
            for name in sorted(self.required_names)
            if name.endswith(FITTED_SUFFIX)
        }

    def analyze_with_data(self, data: Mapping[str, np.ndarray]) -> semantics.Model:
        """Return the model for `data`. A fitted copy with unknown elements becomes a stochastic placeholder."""
        relations, copy_data = list(self.relations), {}
        for name, fitted_name in self.fitted_copies.items():
            if fitted_name in self._known_names:
                copy_data[name] = self.model.graph.arrays[fitted_name].known_values
            else:
                relations.append(_build_placeholder(name, self.model.graph.arrays[fitted_name].shape, relations[0]))
        return self._analyze_relations(relations, {**data, **copy_data})

    def compute_shapes(self, names: Collection[str], data: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
        """Return the shapes that the loops give to the arrays `names` under `data`. Other axes keep their extent."""
        probes: list[NestedRelation] = []
        for item in self.dependencies.select_relations(names):
            if item.name in names:
                target, span = item.relation.target, item.relation.span
                indices = tuple(index or tree.Number(1, span) for index in target.indices)
                # One scalar per row suffices: the last index of a range is its extent.
                indices = tuple(index.last if isinstance(index, tree.Range) else index for index in indices)
                probe_target = tree.Ref(f"{item.name}{EXTENT_SUFFIX}{len(probes)}", indices, target.span)
                probe = tree.Assignment(probe_target, None, tree.Number(0, span), span)
                probes.append(NestedRelation(probe, item.loops))
        if not probes:
            return {}
        extent_names = {name for item in probes for name in item.collect_extent_names()} - self.stochastic_names
        definitions = [
            item for item in self.dependencies.select_relations(extent_names) if item.name not in self.stochastic_names
        ]
        arrays = self._analyze_relations([*definitions, *probes], data).graph.arrays
        shapes = {}
        for name in names:
            fitted_shape = self.model.graph.arrays[name].shape
            probe_shapes = [array.shape for key, array in arrays.items() if key.startswith(name + EXTENT_SUFFIX)]
            counted_axes = self.dimensions.get_array_dimensions(name)
            shapes[name] = tuple(
                max((shape[axis] for shape in probe_shapes if axis < len(shape)), default=extent)
                if axis in counted_axes
                else extent
                for axis, extent in enumerate(fitted_shape)
            )
        return shapes

    def _analyze_relations(
        self, relations: Sequence[NestedRelation], data: Mapping[str, np.ndarray]
    ) -> semantics.Model:
        program = build_program(self.model.program, relations)
        used_data = {name: data[name] for name in find_referenced_names(program) if name in data}
        try:
            return analyze_program(DialectInputs(program, used_data, [], {}, []), self.model.dialect)
        except BugsError as exception:
            message = "the model cannot run on the new data, in which the outcomes are unknown"
            raise BugsError(*make_error("unmatched-data", message).diagnostics, *exception.diagnostics) from None


def _find_known_names(graph: Graph) -> set[str]:
    """Return the arrays in which no statement defines an unknown element."""
    return graph.arrays.keys() - {
        statement.target.name
        for statement in graph.statements
        if isinstance(statement, Deterministic)
        or (isinstance(statement, Stochastic) and statement.role is not Role.OBSERVED)
    }


def _is_likelihood_trick(statement: Stochastic, graph: Graph) -> bool:
    values = graph.arrays[statement.target.name].known_values.flat[statement.target.flat_indices]
    return bool((values == TRICK_VALUES.get(statement.distribution.family.name, np.nan)).all())


def _restore_outcome_distributions(
    relations: Sequence[NestedRelation], observed_statements: Sequence[Stochastic], graph: Graph
) -> list[NestedRelation]:
    """Remove what describes how the outcomes were recorded: censoring bounds, and formulas that compute their data."""
    observed_names = {statement.target.name for statement in observed_statements}
    formula_spans = {
        constant.syntax_node.span
        for constant in graph.constants
        if constant.syntax_node
        and constant.target.name in observed_names
        and (graph.definitions[constant.target.name].statement_index[constant.target.flat_indices] >= 0).any()
    }
    restored_relations = []
    for item in relations:
        relation = item.relation
        if item.name not in observed_names:
            restored_relations.append(item)
        elif not (item.is_in_data_block or relation.span in formula_spans):
            if isinstance(relation, tree.Stochastic) and relation.bounds and relation.bounds.kind != "T":
                relation = replace(relation, bounds=None)
            restored_relations.append(replace(item, relation=relation))
    return restored_relations


def _replace_flat_prior(item: NestedRelation, graph: Graph) -> NestedRelation:
    relation = item.relation
    if isinstance(relation, tree.Stochastic) and any(
        statement.syntax_node
        and statement.syntax_node.span == relation.span
        and not statement.distribution.family.is_proper
        and not statement.target.shape
        for statement in graph.get_stochastic(Role.LATENT)
    ):
        return replace(item, relation=_build_placeholder_relation(relation.target))
    return item


def _build_placeholder_relation(target: tree.Ref) -> tree.Stochastic:
    one = tree.Number(1, target.span)
    return tree.Stochastic(target, tree.Call("dnorm", (one, one), target.span), None, target.span)


def _build_placeholder(name: str, shape: tuple[int, ...], location: NestedRelation) -> NestedRelation:
    span = location.relation.span
    one = tree.Number(1, span)
    loops = tuple(
        tree.Loop(f"axis {axis}", tree.Range(one, tree.Number(extent, span), span), (), span)
        for axis, extent in enumerate(shape)
    )
    target = tree.Ref(name, tuple(tree.Ref(loop.counter, (), span) for loop in loops), span)
    return NestedRelation(_build_placeholder_relation(target), loops)
