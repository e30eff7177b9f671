"""Copies of one unit's statements, each with latent nodes of its own: the nodes of a grid, or proposals."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from bugs2pymc.ir.editing import build_constant, find_distinct_rows
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogDensity,
    Ref,
    collect_accesses,
    map_children,
    select_expr_rows,
    walk_expressions,
)
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Array, Deterministic, Graph, IterationSpace, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_node
from bugs2pymc.patterns.units import UnitFamily

# Replaces a log density of -inf, which a matrix product with zeros would turn into NaN. Its exponential is still 0.
LOG_DENSITY_FLOOR = -1e6
COPY_NOTE = "for each value of a unit's latent nodes"


class UnsupportedUnitError(Exception):
    """The units cannot be integrated out, and stay in the model."""


class UnitCopies:
    """Extends `graph` by `copy_count` copies of the family's first unit. What becomes constant is folded.

    The caller defines the latent nodes in the order of `iterate_latent_rows`, and then builds the terms.
    """

    def __init__(self, graph: Graph, family: UnitFamily, copy_count: int) -> None:
        self.family, self.copy_count = family, copy_count
        self._source_graph, self._arrays = graph, dict(graph.arrays)
        self._folding_graph = Graph(self._arrays, ())
        self._statements: list[Deterministic | Stochastic] = []
        self._unit = {statement: statement.select_rows(rows[0]) for statement, rows in family.rows.items()}
        # For each array that the unit defines: the name of its copy, and the elements that the copy holds.
        self._copied_arrays: dict[str, tuple[str, np.ndarray]] = {}
        self._own_elements: dict[str, np.ndarray] = {}
        for statement in self._unit.values():
            if not (isinstance(statement, Stochastic) and statement.role is Role.OBSERVED):
                previous_elements = self._own_elements.get(statement.target.name, np.empty(0, np.intp))
                self._own_elements[statement.target.name] = np.union1d(previous_elements, statement.target.flat_indices)
        for name in self._own_elements:
            self._add_array_copy(name)

    def build_graph(self) -> Graph:
        statements = (*self._source_graph.statements, *self._statements)
        return replace(self._source_graph, arrays=dict(self._arrays), statements=statements)

    def iterate_latent_rows(self) -> Iterator[tuple[FlatAccess, DistributionCall]]:
        """Yield the copies of each latent node with their prior. Copy the deterministic statements in between."""
        for statement in self._unit.values():
            if isinstance(statement, Deterministic):
                rows = np.arange(statement.iterations.row_count)
                self.define_elements(self._copy_access(statement.target, rows), self._copy_rows(statement.value, rows))
            elif statement.role is Role.LATENT:
                for row in np.arange(statement.iterations.row_count)[:, None]:
                    yield self._copy_access(statement.target, row), self._copy_distribution(statement, row)

    def define_elements(self, target: FlatAccess, value: Expr) -> None:
        if isinstance(value, Const):
            self._arrays[target.name].known_values[target.flat_indices] = value.value
        else:
            iterations = self._build_iterations(len(target.flat_indices))
            self._statements.append(Deterministic(target=target, value=value, iterations=iterations, note=COPY_NOTE))

    def draw_elements(self, target: FlatAccess, distribution: DistributionCall) -> None:
        iterations = self._build_iterations(self.copy_count)
        self._statements.append(
            Stochastic(target=target, distribution=distribution, role=Role.GENERATED, iterations=iterations)
        )

    def add_array(self, label: str, shape: tuple[int, ...]) -> FlatAccess:
        """Add an array of unknown elements, and return an access to all of them in the given `shape`."""
        name = self._folding_graph.make_unique_name(label)
        self._arrays[name] = Array(name, np.full(prod(shape), np.nan), is_state_table=True)
        return FlatAccess(name, np.arange(prod(shape)).reshape(shape))

    def fold_expression(self, expr: Expr) -> Expr:
        return self._fold_operation(map_children(expr, self.fold_expression)) if not isinstance(expr, Const) else expr

    def build_log_likelihood(self, units: np.ndarray) -> Expr:
        """Return the log probability of the observations of each of `units` in each copy: one (unit, copy) matrix."""
        total: Expr = Const(np.zeros((1, len(units), self.copy_count)))
        for statement, keys in self.family.term_keys.items():
            values = self.family.get_observed_values(self._source_graph, statement)[units]
            unit_indices, ranks = np.divmod(np.arange(len(units) * len(keys)), len(keys))
            values = values.reshape(len(ranks), *statement.target.shape)
            # A term is a distribution with a value. Each is computed once, however many rows and units have it.
            first_indices, term_indices = find_distinct_rows([keys[ranks], values], len(ranks))
            counts = np.zeros((len(units), len(first_indices)))
            np.add.at(counts, (unit_indices, term_indices), 1)
            is_zero = ~values[first_indices].reshape(len(first_indices), -1).any(axis=1)
            # The zeros get their own statement, in which most of the formula simplifies away.
            for terms in filter(len, (np.flatnonzero(is_zero), np.flatnonzero(~is_zero))):
                terms = terms[np.argsort(ranks[first_indices[terms]], kind="stable")]
                observed_statement = self._unit[statement]
                assert isinstance(observed_statement, Stochastic)
                distribution = self._copy_distribution(observed_statement, ranks[first_indices[terms]])
                value = build_constant(np.repeat(values[first_indices[terms]], self.copy_count, axis=0))
                table = self.store_log_densities(LogDensity(distribution, value), len(terms), statement.target.name)
                total = build_call("+", total, build_call("matmul", Const(counts[None, :, terms]), table))
        return total

    def store_log_densities(self, log_density: Expr, term_count: int, label: str) -> Expr:
        """Return the rows of `log_density` as one finite (term, copy) matrix."""
        table = self.add_array(f"{label}.logp", (term_count * self.copy_count,))
        floor = Const(np.array([LOG_DENSITY_FLOOR]))
        self.define_elements(table, build_call("pmax", self.fold_expression(log_density), floor))
        return self._fold_operation(FlatAccess(table.name, table.flat_indices.reshape(1, term_count, -1)))

    def _build_iterations(self, row_count: int) -> IterationSpace:
        ranks, copies = np.divmod(np.arange(row_count), self.copy_count)
        return IterationSpace(row_count, {"rank": ranks + 1, "copy": copies + 1})

    def _add_array_copy(self, name: str) -> None:
        """Copy the unit's elements of an array, and those that an access reads together with them."""
        own_elements = elements = self._own_elements[name]
        for access in collect_accesses(*(expr for statement in self._unit.values() for expr in statement.inputs)):
            if access.name == name and np.isin(access.get_candidate_indices(), own_elements).any():
                if isinstance(access, Ref) and access.random_axes:
                    raise UnsupportedUnitError
                elements = np.union1d(elements, access.flat_indices)
        copy = self.add_array(f"{name}.unit", (len(elements), self.copy_count))
        self._copied_arrays[name] = copy.name, elements
        known_values = self._arrays[name].known_values.ravel()[elements]
        self._arrays[copy.name].known_values[copy.flat_indices] = known_values[:, None]
        if (is_shared := np.isnan(known_values) & ~np.isin(elements, own_elements)).any():
            self.define_elements(
                FlatAccess(copy.name, copy.flat_indices[is_shared].ravel()),
                FlatAccess(name, np.repeat(elements[is_shared], self.copy_count)),
            )

    def _copy_distribution(self, statement: Stochastic, rows: np.ndarray) -> DistributionCall:
        return statement.distribution.map_operands(lambda expr: self._copy_rows(expr, rows))

    def _copy_access(self, access: Ref | FlatAccess, rows: np.ndarray) -> FlatAccess:
        name, elements = self._copied_arrays[access.name]
        starts = np.searchsorted(elements, access.flat_indices[rows % len(access.flat_indices)]) * self.copy_count
        copies = np.arange(self.copy_count).reshape(-1, *[1] * len(access.shape))
        return FlatAccess(name, (starts[:, None] + copies).reshape(-1, *access.shape))

    def _copy_rows(self, expr: Expr, rows: np.ndarray) -> Expr:
        """Return `expr` in each copy of each of the unit's `rows`."""
        if (
            isinstance(expr, Ref | FlatAccess)
            and np.isin(expr.flat_indices, self._own_elements.get(expr.name, [])).any()
        ):
            return self._fold_operation(self._copy_access(expr, rows))
        if isinstance(expr, Const) and len(expr.value) > 1:
            return build_constant(np.repeat(expr.value[rows], self.copy_count, axis=0))
        if isinstance(expr, Const | FlatAccess):
            return select_expr_rows(expr, np.repeat(rows, self.copy_count))
        if isinstance(expr, Call) and not (expr.function.is_elementwise or expr.shape):
            first_indices, row_classes = find_distinct_rows(_list_row_tables(expr, rows), len(rows))
            if len(first_indices) < len(rows):  # such as a normalizing sum inside the loop over its own terms
                table = self.add_array("unit.shared", (len(first_indices), self.copy_count))
                self.define_elements(
                    FlatAccess(table.name, table.flat_indices.ravel()), self._copy_rows(expr, rows[first_indices])
                )
                return self._fold_operation(FlatAccess(table.name, table.flat_indices[row_classes].ravel()))
        return self._fold_operation(map_children(expr, lambda child: self._copy_rows(child, rows)))

    def _fold_operation(self, expr: Expr) -> Expr:
        """Fold the root of `expr`. A product with 0 is 0, so an absent individual costs nothing."""
        factors = expr.args if isinstance(expr, Call) and expr.function.name == "*" else ()
        if any(isinstance(factor, Const) and not factor.value.any() for factor in factors):
            return Const(np.zeros((1, *expr.shape)))
        if isinstance(expr, Ref):
            self._check_indices(expr)
        folded = fold_node(expr, self._folding_graph)
        return build_constant(folded.value) if isinstance(folded, Const) else folded

    def _check_indices(self, ref: Ref) -> None:
        for index, extent in zip(ref.indices, ref.extents, strict=True):
            if isinstance(index, Const) and not np.isin(index.value, np.arange(1, extent + 1)).all():
                raise UnsupportedUnitError
        if not ref.random_axes:
            unknown_elements = ref.flat_indices[np.isnan(self._arrays[ref.name].known_values.ravel()[ref.flat_indices])]
            definition_map = self._source_graph.definitions.get(ref.name)
            if len(unknown_elements) and (
                definition_map is None or (definition_map.statement_index[unknown_elements] == UNDEFINED_INDEX).any()
            ):
                raise UnsupportedUnitError


def _list_row_tables(expr: Expr, rows: np.ndarray) -> list[np.ndarray]:
    """Return `rows` of the constants and flat indices in `expr` that differ between rows."""
    leaves = (leaf for leaf in walk_expressions(expr) if isinstance(leaf, Const | FlatAccess))
    tables = (leaf.value if isinstance(leaf, Const) else leaf.flat_indices for leaf in leaves)
    return [table[rows] for table in tables if len(table) > 1]
