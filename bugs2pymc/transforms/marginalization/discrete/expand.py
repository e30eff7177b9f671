"""Lowering of expressions to scalar IR nodes, at every joint state of the variables on which they depend."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from bugs2pymc.errors import make_error
from bugs2pymc.ir.editing import find_distinct_rows
from bugs2pymc.ir.expressions import ArrayAccess, Call, Const, Expr, FlatAccess, Ref, Take, get_children, map_children
from bugs2pymc.ir.graph import Deterministic, Statement
from bugs2pymc.library.markov import MARKOV_LOG_LIKELIHOOD
from bugs2pymc.transforms.marginalization.discrete.elimination_order import MAX_TABLE_ENTRIES
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import (
    UNDEFINED,
    OperationBuilder,
    ScalarIR,
    select_broadcast_rows,
)
from bugs2pymc.transforms.marginalization.discrete.scopes import DependentRows
from bugs2pymc.transforms.marginalization.discrete.tables import (
    Domains,
    FactorTables,
    MarginalizationError,
    TableEntries,
    TableLayout,
    build_padded_scopes,
)
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables


def make_operation_builder(expr: Expr) -> OperationBuilder:
    """Return a function that builds the operation of `expr` with new children."""

    def build_operation(*args: Expr) -> Expr:
        return map_children(expr, dict(zip(get_children(expr), args, strict=True)).__getitem__)

    return build_operation


@dataclass(frozen=True, eq=False)
class _ExpandedArray:
    """The dependent elements of an array. Each element has an index into `tables`, a row and a column."""

    tables: list[FactorTables]
    table_indices: np.ndarray
    row_indices: np.ndarray
    column_indices: np.ndarray


class Expander:
    def __init__(
        self,
        scalar_ir: ScalarIR,
        variables: DiscreteVariables,
        is_marginalized: np.ndarray,
        domains: Domains,
        max_entry_count: int = MAX_TABLE_ENTRIES,
    ) -> None:
        self._max_entry_count = max_entry_count
        self.scalar_ir = scalar_ir
        self.domains = domains
        self._is_truncated = np.append(~variables.is_bounded, False)
        self._expanded_arrays: dict[str, _ExpandedArray] = {}
        for name, flat_indices, variable_indices in variables.iterate_selected(is_marginalized):
            layout = TableLayout(variable_indices[:, None], domains)
            values = domains.values[
                domains.offsets[variable_indices][layout.entries.row_indices] + layout.entries.states[:, 0]
            ]
            self._record_tables(
                name, flat_indices[:, None], FactorTables(layout, scalar_ir.intern_constants(values)[:, None])
            )

    def begin_statement(self, dependent: DependentRows, label: str) -> TableLayout:
        """Make `dependent` the current statement, and return the layout of its tables."""
        self._statement: Statement = dependent.statement
        self._scope = dependent.scope
        self.scalar_ir.label = label
        scope = build_padded_scopes(self.domains.drop_fixed_variables(dependent.scope))
        self._check_entry_count(self.domains.sizes[scope].prod(axis=1, dtype=float).sum())
        return TableLayout(scope, self.domains)

    def expand_deterministic(
        self, dependent: DependentRows, row_classes: tuple[np.ndarray, np.ndarray] | None = None
    ) -> None:
        """`row_classes` are the first row of each class and the class of each row. A class shares one table."""
        expanded = dependent.select_rows(row_classes[0]) if row_classes else dependent
        assert isinstance(dependent.statement, Deterministic) and isinstance(expanded.statement, Deterministic)
        target = dependent.statement.target
        layout = self.begin_statement(expanded, f"{target.name}.given")
        self._check_entry_count(len(layout.entries) * prod(target.shape))
        nodes = self.expand_expression(expanded.statement.value, layout.entries)
        nodes = np.broadcast_to(nodes.reshape(len(nodes), -1), (len(layout.entries), prod(target.shape)))
        tables = FactorTables(layout, nodes)
        if row_classes:
            tables = tables.share_rows(row_classes[1], build_padded_scopes(dependent.scope), self.domains)
        self._record_tables(target.name, target.get_candidate_indices(), tables)

    def expand_expression(self, expr: Expr, entries: TableEntries) -> np.ndarray:
        """Return the nodes of `expr` at each of `entries`, with shape `(entries | 1, *expr.shape)`."""
        match expr:
            case Const(value):
                self._check_entry_count(len(entries) * prod(expr.shape) * (len(value) > 1))
                return select_broadcast_rows(self.scalar_ir.intern_constants(value), entries.row_indices)
            case Ref() if expr.random_axes:
                return self._expand_random_access(expr, entries)
            case Ref() | FlatAccess():
                self._check_entry_count(len(entries) * prod(expr.shape) * (len(expr.flat_indices) > 1))
                return self._expand_access(expr, select_broadcast_rows(expr.flat_indices, entries.row_indices), entries)
            case Call(function) if function is MARKOV_LOG_LIKELIHOOD:
                raise MarginalizationError(self._scope.indices)  # it takes no batch of states
            case Take(arg, take_indices):
                value = self.expand_expression(arg, entries)
                return value.reshape(len(value), -1)[:, take_indices]
        args = [self.expand_expression(child, entries) for child in get_children(expr)]
        if isinstance(expr, Call) and expr.function.is_elementwise:
            rank = 1 + len(expr.shape)
            broadcast_args = np.broadcast_arrays(*(arg.reshape(arg.shape + (1,) * (rank - arg.ndim)) for arg in args))
            scalars = [arg.ravel() for arg in broadcast_args]
            builder = make_operation_builder(replace(expr, shape=()))
            return self.scalar_ir.add_elementwise(expr.function.name, builder, scalars).reshape(broadcast_args[0].shape)
        return self.scalar_ir.add_operation(make_operation_builder(expr), args, expr.shape)

    def expand_distinct_vectors(self, expr: Expr, entries: TableEntries) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct values of the vector `expr` and each entry's index into them, with no per-entry copy."""
        if isinstance(expr, Const):
            keys = [select_broadcast_rows(np.arange(len(expr.value)), entries.row_indices)]
        elif isinstance(expr, Ref | FlatAccess) and expr.name not in self._expanded_arrays:
            keys = [
                select_broadcast_rows(
                    find_distinct_rows([expr.flat_indices], len(expr.flat_indices))[1], entries.row_indices
                )
            ]
            keys += [
                self.expand_expression(index, entries) for index in get_children(expr) if not isinstance(index, Const)
            ]
        else:
            keys = [np.arange(len(entries))]
        first_indices, inverse_indices = find_distinct_rows(keys, len(entries))
        return np.broadcast_to(
            self.expand_expression(expr, entries.select_entries(first_indices)), (len(first_indices), *expr.shape)
        ), inverse_indices

    def _check_entry_count(self, entry_count: float) -> None:
        if entry_count > self._max_entry_count:
            raise MarginalizationError(self._scope.indices)

    def _record_tables(self, name: str, flat_indices: np.ndarray, tables: FactorTables) -> None:
        if name not in self._expanded_arrays:
            size = self.scalar_ir.graph.arrays[name].size
            self._expanded_arrays[name] = _ExpandedArray(
                [], np.full(size, -1), np.zeros(size, np.intp), np.zeros(size, np.intp)
            )
        array = self._expanded_arrays[name]
        array.table_indices[flat_indices] = len(array.tables)
        array.row_indices[flat_indices], array.column_indices[flat_indices] = np.indices(flat_indices.shape)
        array.tables.append(tables)

    def _expand_access(self, access: ArrayAccess, flat_indices: np.ndarray, entries: TableEntries) -> np.ndarray:
        array = self._expanded_arrays.get(access.name)
        if array and (array.table_indices[flat_indices] >= 0).any():
            self._check_entry_count(len(entries) * prod(access.shape))
            flat_indices = np.broadcast_to(flat_indices, (len(entries), *access.shape))
        nodes = self.scalar_ir.get_input_nodes(access.name)[flat_indices]
        if array:
            table_indices = array.table_indices[flat_indices]
            for table_index in np.flatnonzero(np.bincount(table_indices[table_indices >= 0])):
                tables, matches = array.tables[table_index], np.nonzero(table_indices == table_index)
                entry_indices = tables.layout.find_entry_indices(
                    array.row_indices[flat_indices[matches]], entries.select_entries(matches[0])
                )
                nodes[matches] = tables.nodes[entry_indices, array.column_indices[flat_indices[matches]]]
        return nodes

    def _expand_random_access(self, ref: Ref, entries: TableEntries) -> np.ndarray:
        """Expand an access with random indices. Where the states make the indices constant, it is a direct access."""
        self._check_entry_count(len(entries) * prod(ref.shape))
        indices = {
            axis: np.broadcast_to(self.expand_expression(ref.indices[axis], entries), len(entries))
            for axis in ref.random_axes
        }
        is_constant = np.all([self.scalar_ir.is_constant(index) for index in indices.values()], axis=0)
        offset, is_valid = np.zeros(len(entries), np.intp), is_constant.copy()
        for axis, index in indices.items():
            value = self.scalar_ir.constant_values[index]
            in_bounds = (value >= 1) & (value <= ref.extents[axis])
            offset += np.where(in_bounds, np.rint(value) - 1, 0).astype(np.intp) * ref.strides[axis]
            is_valid &= in_bounds
        nodes = self._expand_access(
            ref,
            select_broadcast_rows(ref.flat_indices, entries.row_indices) + offset.reshape(-1, *[1] * len(ref.shape)),
            entries,
        )
        invalid_indices = np.flatnonzero(
            is_constant & (~is_valid | (nodes == UNDEFINED).reshape(len(entries), -1).any(axis=1))
        )
        if len(invalid_indices):
            values = {axis: self.scalar_ir.constant_values[index[invalid_indices]] for axis, index in indices.items()}
            nodes[invalid_indices] = self._build_index_errors(
                ref, values, entries.select_entries(invalid_indices)
            ).reshape(-1, *[1] * len(ref.shape))
        if not is_constant.all():
            random_entries = entries.select_entries(np.flatnonzero(~is_constant))
            if (
                ref.name in self._expanded_arrays
                and (self._expanded_arrays[ref.name].table_indices[ref.get_candidate_indices()] >= 0).any()
            ):
                raise MarginalizationError(self._scope[np.unique(random_entries.row_indices)].indices)
            args = [
                indices[axis][~is_constant] if axis in indices else self.expand_expression(index, random_entries)
                for axis, index in enumerate(ref.indices)
            ]
            nodes[~is_constant] = self.scalar_ir.add_operation(make_operation_builder(ref), args, ref.shape)
        return nodes

    def _build_index_errors(self, ref: Ref, index_values: dict[int, np.ndarray], entries: TableEntries) -> np.ndarray:
        """Return error nodes for accesses to undefined elements, one per distinct combination of `index_values`."""
        truncated_variables = entries.scope[self._is_truncated[entries.scope]]
        if len(truncated_variables):
            # The end of a truncated support may have negligible probability, so this is not a model error.
            return np.array([self.scalar_ir.add_error(MarginalizationError(truncated_variables))])
        first_indices, inverse_indices = find_distinct_rows(list(index_values.values()), len(entries))
        nodes = []
        for entry in first_indices:
            row = entries.row_indices[entry : entry + 1]
            indices = [
                f"{index_values[axis][entry]:g}"
                if not isinstance(index, Const)
                else ("" if index.shape else f"{select_broadcast_rows(index.value, row)[0]:g}")
                for axis, index in enumerate(ref.indices)
            ]
            iteration_text = self._statement.iterations.format_counters(int(row[0]))
            index_error = make_error(
                "index-out-of-range",
                f"a random index can select {ref.name}[{','.join(indices)}], which is not defined",
                ref.span,
                label=f"for {iteration_text}" if iteration_text else "",
                note=f"{ref.name} has the size {' x '.join(map(str, ref.extents))}",
                help="define an element for every value that the index can take; indices count from 1",
            )
            nodes.append(self.scalar_ir.add_error(index_error))
        return np.array(nodes)[inverse_indices]
