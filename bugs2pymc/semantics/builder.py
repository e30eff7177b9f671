"""Lowering of one `model` or `data` block to IR arrays and statements, with constants folded to a fixpoint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from bugs2pymc import limits
from bugs2pymc.analysis import graph_algorithms
from bugs2pymc.errors import BugsError, Diagnostic, make_error
from bugs2pymc.ir.expressions import Const
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, compute_known_row_mask, evaluate_expr, fold_constants
from bugs2pymc.semantics import desugaring
from bugs2pymc.semantics.loops import LoopExpander, LoopNest, iterate_relations
from bugs2pymc.semantics.lowering import infer_value_shape, lower_fragment
from bugs2pymc.semantics.resolver import Resolver, make_size_limit_error
from bugs2pymc.semantics.symbol_table import (
    SymbolTable,
    UnresolvedShapeError,
    collect_used_names,
    describe_shape,
    locate_first_error,
)
from bugs2pymc.semantics.targets import (
    RelationFragment,
    allocate_array,
    check_defined_once,
    map_uniform_fragments,
    resolve_target_indices,
)
from bugs2pymc.syntax import tree

# Heuristic: about one screen of diagnostics.
MAX_REPORTED_ERRORS = 8


class GraphBuilder:
    """Lowers arrays in topological order. Mutually dependent arrays are lowered together, iterating to a fixpoint."""

    def __init__(
        self, syntax_nodes: tuple[tree.Statement, ...], declarations: tuple[tree.Ref, ...], symbols: SymbolTable
    ):
        self.symbols = symbols
        self.relations = desugaring.desugar_relations(list(iterate_relations(syntax_nodes)))
        self.declarations = {declaration.name: declaration for declaration in declarations if declaration.indices}
        self.loop_expander = LoopExpander(symbols)
        self.relation_indices_by_array: dict[str, list[int]] = {}
        for relation_index, (relation, _) in enumerate(self.relations):
            self.relation_indices_by_array.setdefault(relation.target.name, []).append(relation_index)
            symbols.definitions.setdefault(relation.target.name, []).append(relation)
        self.fragments: dict[int, list[RelationFragment]] = {}
        self.statements: dict[int, list[Deterministic | Stochastic]] = {}
        self.constants: list[Deterministic] = []
        self.folded_relations: set[int] = set()
        self.partly_folded_relations: set[int] = set()
        self.allocated_arrays: set[str] = set()
        self.errors: dict[int, BugsError | UnresolvedShapeError] = {}
        self.progress_count = 0

    def build_graph(self) -> Graph:
        parents = {name: self.find_parent_names(name) for name in self.relation_indices_by_array}
        failed_arrays: set[str] = set()
        diagnostics: list[Diagnostic] = []
        for component in graph_algorithms.find_strong_components(parents):
            parent_names = {parent for name in component for parent in parents[name]}
            # Skip the dependents of a failed array, to avoid cascading errors.
            errors = (
                []
                if parent_names & failed_arrays
                else self.lower_component(component, is_recursive=bool(parent_names & set(component)))
            )
            if errors or parent_names & failed_arrays:
                failed_arrays.update(
                    name for name in component if name not in self.allocated_arrays or parent_names & failed_arrays
                )
                diagnostics += [diagnostic for exception in errors for diagnostic in exception.diagnostics]
        if diagnostics:
            raise merge_diagnostics(diagnostics)
        statements = tuple(
            statement for relation_index in sorted(self.statements) for statement in self.statements[relation_index]
        )
        return Graph(dict(self.symbols.arrays), statements, tuple(self.constants))

    def find_parent_names(self, name: str) -> list[str]:
        used_names = list(collect_used_names(self.declarations.get(name)))[1:]
        for relation_index in self.relation_indices_by_array[name]:
            relation, loop_nest = self.relations[relation_index]
            counters: set[str] = set()
            for node in (*loop_nest, relation):
                used_names += [used_name for used_name in collect_used_names(node) if used_name not in counters]
                if isinstance(node, tree.Loop):
                    counters.add(node.counter)
        return [used_name for used_name in dict.fromkeys(used_names) if used_name in self.relation_indices_by_array]

    def lower_component(self, component: list[str], is_recursive: bool) -> list[BugsError]:
        relation_indices = sorted(
            relation_index for name in component for relation_index in self.relation_indices_by_array[name]
        )
        assume_scalars = False
        while True:
            self.errors, previous_progress_count = {}, self.progress_count
            for name in component:
                if name not in self.allocated_arrays:
                    self.infer_array_shape(name, assume_scalars)
            for relation_index in relation_indices:
                if (
                    relation_index not in self.folded_relations
                    and self.relations[relation_index][0].target.name in self.allocated_arrays
                ):
                    with self.capture_errors(relation_index):
                        self.lower_and_fold(relation_index)
            if not is_recursive or (
                self.progress_count == previous_progress_count
                and (assume_scalars or self.allocated_arrays >= set(component))
            ):
                break
            # Arrays whose shapes depend on each other form a cycle. Assume scalars, so that it is reported by element.
            assume_scalars = self.progress_count == previous_progress_count
        errors = [exception for exception in self.errors.values() if isinstance(exception, BugsError)]
        if self.errors and not errors:
            relation_index, exception = next(iter(self.errors.items()))
            span = self.relations[relation_index][0].span
            return [
                make_error(
                    "unknown-size",
                    f"the size of {exception.args[0]} depends on itself",
                    span,
                    help="declare it with var",
                )
            ]
        return errors

    @contextmanager
    def capture_errors(self, relation_index: int) -> Iterator[None]:
        try:
            yield
        except (BugsError, UnresolvedShapeError) as exception:
            self.errors[relation_index] = exception

    def infer_array_shape(self, name: str, assume_scalars: bool) -> None:
        """Resolve the left sides of the relations that define `name`, and allocate the array."""
        relation_indices = self.relation_indices_by_array[name]
        with self.capture_errors(relation_indices[0]):
            self.apply_declaration(name)
        if relation_indices[0] in self.errors:
            return
        infer_shape = (lambda fragment: ()) if assume_scalars else partial(infer_value_shape, symbols=self.symbols)
        for relation_index in relation_indices:
            if relation_index not in self.fragments:
                with self.capture_errors(relation_index):
                    self.fragments[relation_index] = self.resolve_targets(*self.relations[relation_index], infer_shape)
                    self.progress_count += 1
        if not all(relation_index in self.fragments for relation_index in relation_indices):
            return
        fragments = [fragment for relation_index in relation_indices for fragment in self.fragments[relation_index]]
        with self.capture_errors(relation_indices[0]):
            if not fragments:
                self.symbols.definitions.pop(name, None)
            else:
                existing_array = self.symbols.arrays.get(name)
                array = (
                    Array(name, existing_array.known_values.copy())
                    if existing_array
                    else allocate_array(name, fragments)
                )
                check_defined_once(array, fragments, ~np.isnan(array.known_values.ravel()), self.symbols)
                self.symbols.arrays[name] = array
            self.allocated_arrays.add(name)
            self.progress_count += 1

    def resolve_targets(
        self, relation: tree.Relation, loop_nest: LoopNest, infer_shape: Callable[[RelationFragment], tuple[int, ...]]
    ) -> list[RelationFragment]:
        iterations = self.loop_expander.expand_nest(loop_nest)
        if not iterations.row_count:
            return []
        return map_uniform_fragments(
            RelationFragment(relation, iterations),
            lambda fragment: resolve_target_indices(fragment, self.symbols, infer_shape),
        )

    def apply_declaration(self, name: str) -> None:
        if (declaration := self.declarations.get(name)) is None:
            return
        resolver = Resolver(self.symbols, IterationSpace())
        shape = tuple(
            int(resolver.resolve_integer(node, "a declared size")[0]) if node else 0 for node in declaration.indices
        )
        if min(shape) < 1:
            raise make_error("wrong-shape", f"each declared size of {name} must be at least 1", declaration.span)
        if prod(shape) > limits.MAX_ARRAY_ELEMENTS:
            raise make_size_limit_error(name, declaration.span)
        known_values = self.symbols.arrays[name].known_values if name in self.symbols.arrays else np.full(shape, np.nan)
        if known_values.squeeze().shape != tuple(size for size in shape if size != 1):
            message = (
                f"{name} is declared as {describe_shape(shape)}, but the data give {describe_shape(known_values.shape)}"
            )
            raise make_error("wrong-shape", message, declaration.span)
        self.symbols.arrays[name] = Array(name, known_values.reshape(shape))

    def lower_and_fold(self, relation_index: int) -> None:
        lower = partial(lower_fragment, symbols=self.symbols)
        statements = [
            statement
            for fragment in self.fragments[relation_index]
            for lowered_statements in map_uniform_fragments(fragment, lower)
            for statement in lowered_statements
        ]
        constants: list[Deterministic] = []
        self.statements[relation_index] = []
        previous_progress_count = self.progress_count
        for statement in statements:
            constant_part, remainder = (
                self.fold_rows(statement) if isinstance(statement, Deterministic) else (None, statement)
            )
            constants += [constant_part] if constant_part else []
            self.statements[relation_index] += [remainder] if remainder else []
        if relation_index in self.partly_folded_relations:
            # A constant recurrence accesses its own results, so its source expression cannot replace them.
            constants = [replace(statement, value=Const(evaluate_expr(statement.value)[0])) for statement in constants]
        if self.statements[relation_index] and self.progress_count > previous_progress_count:
            self.partly_folded_relations.add(relation_index)
        if not self.statements[relation_index]:
            self.folded_relations.add(relation_index)
        relation = self.relations[relation_index][0]
        self.constants = [
            statement for statement in self.constants if statement.syntax_node is not relation
        ] + constants

    def fold_rows(self, statement: Deterministic) -> tuple[Deterministic | None, Deterministic | None]:
        """Fold the rows that depend only on known elements. Return the folded rows and the remaining rows."""
        graph = self.symbols.graph
        known_mask = compute_known_row_mask(statement.value, statement.iterations.row_count, graph)
        if not known_mask.any():
            return None, statement
        constant_part = statement if known_mask.all() else statement.select_rows(np.flatnonzero(known_mask))
        constant_part = constant_part.map_inputs(lambda expr: fold_constants(expr, graph))
        value = evaluate_expr(constant_part.value, ValueStore(graph))[0]
        if not isinstance(constant_part.value, Const):
            constant_part = replace(constant_part, value=Const(value))
        known_values = graph.arrays[statement.target.name].known_values.reshape(-1)
        if np.isnan(value).any():
            raise _make_nan_error(constant_part, value, graph.arrays)
        self.progress_count += bool(np.isnan(known_values[constant_part.target.flat_indices]).any())
        known_values[constant_part.target.flat_indices] = value
        return constant_part, None if known_mask.all() else statement.select_rows(np.flatnonzero(~known_mask))


def _make_nan_error(statement: Deterministic, value: np.ndarray, arrays: Mapping[str, Array]) -> BugsError:
    error_index, iteration_text = locate_first_error(
        np.isnan(np.broadcast_to(value, statement.target.flat_indices.shape)), statement.iterations
    )
    return make_error(
        "invalid-value",
        f"{arrays[statement.target.name].format_element(statement.target.flat_indices[error_index])} "
        f"is not a number{iteration_text}",
        statement.syntax_node.span if statement.syntax_node else None,
        help="look for the log or root of a negative number, 0 / 0, or a matrix that is not positive definite",
    )


def merge_diagnostics(diagnostics: list[Diagnostic]) -> BugsError:
    """Return one error with the first `MAX_REPORTED_ERRORS` unique `diagnostics`, in source order."""
    unique_diagnostics = {(diagnostic.code, diagnostic.message): diagnostic for diagnostic in reversed(diagnostics)}
    return BugsError(
        *sorted(unique_diagnostics.values(), key=lambda diagnostic: diagnostic.span.start if diagnostic.span else 0)[
            :MAX_REPORTED_ERRORS
        ]
    )
