"""A block's precision matrix and linear term, as a sparse linear map of a few functions of the other nodes.

Rows with the same coefficient are summed here, so `tau * X'X` costs a kernel one multiplication for each entry.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from bugs2pymc.analysis.affine import build_elementwise_term
from bugs2pymc.analysis.dependencies import NO_INDEX
from bugs2pymc.analysis.linear_terms import Factor, LinearTerm, expand_linear_terms
from bugs2pymc.ir.editing import count_rows, find_distinct_rows, group_indices_by_key, is_fixed_access, rebind_counters
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, Ref, select_expr_rows, walk_expressions
from bugs2pymc.ir.graph import IterationSpace
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.patterns.gaussian_blocks import GaussianBlock
from bugs2pymc.patterns.normal_terms import get_field_structure

UNIT_INDEX = 0  # of the factor 1, which pads shorter products. The factors in the outputs follow it.
# Heuristic bounds on the seconds and the memory of planning: multiplications, and entries of the result.
MAX_PRODUCT_COUNT, MAX_ENTRY_COUNT = 1_000_000_000, 20_000_000


class FactorValues(NamedTuple):
    """Consecutive factors: the entries of `value` in each row of `iterations`."""

    value: Expr
    iterations: IterationSpace


class _FactorTable:
    """Numbers the distinct values of factors, in the order in which `outputs` hold them."""

    def __init__(self, terms: Sequence[LinearTerm]) -> None:
        self.outputs: list[FactorValues] = []
        self.size = UNIT_INDEX + 1
        self._indices: dict[Factor, np.ndarray] = {}
        self._degree = max([1, *(len(term.factors) for term in terms)])
        groups: dict[str | Expr, list[Factor]] = {}
        for factor in (factor for term in terms for factor in term.factors):
            is_access = isinstance(factor.expr, Ref | FlatAccess) and is_fixed_access(factor.expr)
            groups.setdefault(factor.expr.name if is_access else factor.expr, []).append(factor)  # type: ignore[union-attr]
        for key, factors in groups.items():
            output, indices = _gather_elements(key, factors) if isinstance(key, str) else _gather_rows(key, factors)
            self._indices.update({factor: self.size + i for factor, i in zip(factors, indices, strict=True)})
            self.outputs.append(output)
            self.size += output.iterations.row_count * prod(output.value.shape)

    def build_products(self, term: LinearTerm) -> np.ndarray:
        """Return a row of factor indices for each entry of `term`."""
        products = np.full((len(term.weights), self._degree), UNIT_INDEX)
        for column, factor in enumerate(term.factors):
            products[:, column] = self._indices[factor]
        return products


def _gather_elements(name: str, factors: list[Factor]) -> tuple[FactorValues, list[np.ndarray]]:
    tables = [factor.expr.get_candidate_indices() for factor in factors]  # type: ignore[union-attr]
    elements = [table[f.row_indices % len(table), f.entry_indices] for table, f in zip(tables, factors, strict=True)]
    flat_indices = np.unique(np.concatenate(elements))
    output = FactorValues(FlatAccess(name, flat_indices), IterationSpace(len(flat_indices)))
    return output, [np.searchsorted(flat_indices, indices) for indices in elements]


def _gather_rows(expr: Expr, factors: list[Factor]) -> tuple[FactorValues, list[np.ndarray]]:
    tables = [
        node.value if isinstance(node, Const) else node.flat_indices
        for node in walk_expressions(expr)
        if isinstance(node, Const | FlatAccess)
    ]
    first_rows, row_classes = find_distinct_rows(tables, count_rows(expr))
    iterations = IterationSpace(len(first_rows))
    return FactorValues(rebind_counters(select_expr_rows(expr, first_rows), iterations), iterations), [
        row_classes[factor.row_indices % len(row_classes)] * prod(expr.shape) + factor.entry_indices
        for factor in factors
    ]


@dataclass(frozen=True, eq=False)
class Entries:
    """A sparse matrix. Entry (`rows[k]`, `columns[k]`) includes `weights[k]` times the factors in `products[k]`."""

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    products: np.ndarray

    @staticmethod
    def concatenate(parts: Sequence[Entries]) -> Entries:
        return Entries(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def select_subset(self, indices: np.ndarray) -> Entries:
        return Entries(*(array[indices] for array in vars(self).values()))


class QuadraticForm:
    """The lower triangle of `A' W A`, where the last column of `A`, at index `size`, holds the offsets.

    The rows of `A` are linear forms: the predictors, the constant 1, then the residuals of the normal terms. The first
    entries of `W` are three for each predictor, which hold its pseudo-observation.
    """

    def __init__(self, size: int, forms: Entries, precision: Entries, table: _FactorTable) -> None:
        self.size, self.forms, self.precision = size, forms, precision
        self.outputs, self.factor_count = table.outputs, table.size
        # A column of `_design` is a variable with a coefficient. A row of the left operand also has a precision.
        first_entries, columns = find_distinct_rows([forms.columns, forms.products], len(forms.rows))
        self._columns = forms.select_subset(first_entries)
        form_count = max(forms.rows.max(), precision.rows.max()) + 1
        self._design = sparse.csr_array((forms.weights, (forms.rows, columns)), (form_count, len(first_entries)))

    @property
    def is_affordable(self) -> bool:
        lengths = np.diff(self._design.indptr).astype(float)
        left_lengths, right_lengths = lengths[self.precision.rows], lengths[self.precision.columns]
        product_count = left_lengths @ right_lengths
        if left_lengths.sum() > MAX_ENTRY_COUNT or product_count > MAX_PRODUCT_COUNT:
            return False
        return min(product_count, len(self._left_operand[0].rows) * len(self._columns.rows)) <= MAX_ENTRY_COUNT

    @cached_property
    def _left_operand(self) -> tuple[Entries, sparse.coo_array, np.ndarray]:
        """The variable and factors of each row of `A' W`; the rows of `A` for the entries of `W`; their rows in it."""
        selected = self._design[self.precision.rows].tocoo()
        classes = find_distinct_rows([self.precision.products], len(self.precision.rows))[1]
        keys = classes[selected.row] * self._design.shape[1] + selected.col
        _, first_entries, rows = np.unique(keys, return_index=True, return_inverse=True)
        columns = self._columns.select_subset(selected.col[first_entries])
        products = np.hstack([columns.products, self.precision.products[selected.row[first_entries]]])
        return Entries(columns.columns, columns.columns, columns.weights, products), selected, rows

    def _multiply(self, left_weights: np.ndarray, design: sparse.csr_array) -> sparse.coo_array:
        descriptors, selected, rows = self._left_operand
        shape = (len(descriptors.rows), design.shape[0])
        return (sparse.csr_array((left_weights, (rows, self.precision.columns[selected.row])), shape) @ design).tocoo()

    @cached_property
    def _structure(self) -> tuple[Entries, np.ndarray, np.ndarray]:
        """The entries; the sorted keys of the sparse product; the entry that each adds to, or one past the last."""
        descriptors, selected, _ = self._left_operand
        product = self._multiply(np.ones(selected.nnz), abs(self._design))
        keys = np.sort(product.row.astype(np.int64) * product.shape[1] + product.col)
        left, right = np.divmod(keys, product.shape[1])
        rows, columns = descriptors.rows[left], self._columns.columns[right]
        kept = np.flatnonzero((rows >= columns) & (columns < self.size))
        products = np.sort(np.hstack([descriptors.products[left[kept]], self._columns.products[right[kept]]]), axis=1)
        entries = Entries(rows[kept], columns[kept], np.zeros(len(kept)), products)
        first_entries, classes = find_distinct_rows([entries.rows, entries.columns, products], len(kept))
        entry_indices = np.full(len(keys), len(first_entries))
        entry_indices[kept] = classes
        return entries.select_subset(first_entries), keys, entry_indices

    @property
    def entries(self) -> Entries:
        """The entries of the result, whose weights `compute_weights` gives."""
        return self._structure[0]

    def compute_weights(self, pseudo_precision: np.ndarray, pseudo_information: np.ndarray) -> np.ndarray:
        """Return the weights if each predictor `p` adds `information * p - precision * p^2 / 2` to the log density."""
        entries, keys, entry_indices = self._structure
        weights, selected = self.precision.weights.copy(), self._left_operand[1]
        weights[: 3 * len(pseudo_precision)] = np.r_[pseudo_precision, -pseudo_information, -pseudo_information]
        product = self._multiply(weights[selected.row] * selected.data, self._design)
        indices = entry_indices[np.searchsorted(keys, product.row.astype(np.int64) * product.shape[1] + product.col)]
        return np.bincount(indices, product.data, len(entries.rows) + 1)[:-1]


def build_quadratic_form(block: GaussianBlock, variable_indices: dict[str, np.ndarray]) -> QuadraticForm | None:
    """Return the form, or None if it is too large.

    `variable_indices` numbers the flat elements of the block's arrays; an element that is always 0 has `NO_INDEX`.
    """
    size = max(indices.max() for indices in variable_indices.values()) + 1
    roots, form_count = [], 0
    for predictor in block.likelihood.predictors:
        roots.append(build_elementwise_term(predictor.value, form_count + predictor.target.flat_indices.ravel()))
        form_count += predictor.target.flat_indices.size
    predictor_forms, unit_forms = np.arange(form_count), np.full(form_count, form_count)
    unit_term = LinearTerm(np.array([form_count]), np.ones(1), ())
    form_count += 1
    precision_terms = []
    for term in block.normal_terms:
        residual_forms = form_count + np.arange(len(term.multiplicities) * prod(term.value.shape))
        form_count += len(residual_forms)
        roots.append(build_elementwise_term(term.value, residual_forms))
        roots += [build_elementwise_term(term.mean, residual_forms, -1.0)] if term.mean is not None else []
        for expr, matrix in term.precisions:
            if (entry_count := len(term.multiplicities) * prod(expr.shape)) * len(matrix.values) > MAX_ENTRY_COUNT:
                return None
            root = build_elementwise_term(expr, np.arange(entry_count))
            if (expansion := expand_linear_terms(block.graph, [root], block.dependents)) is None:
                return None
            forms = residual_forms.reshape(len(term.multiplicities), -1, matrix.size)
            precision_terms += [(part, forms, matrix, term.multiplicities) for part in expansion]
    if (form_terms := expand_linear_terms(block.graph, roots, block.dependents)) is None:
        return None
    table = _FactorTable([*form_terms, *(part for part, *_ in precision_terms)])

    form_parts = []
    for part in (unit_term, *form_terms):
        variable = part.variable
        columns = (
            variable_indices[variable.name][variable.flat_indices] if variable else np.full(len(part.weights), size)
        )
        entries = Entries(part.form_indices, columns, part.weights, table.build_products(part))
        form_parts.append(entries.select_subset(columns != NO_INDEX))
    pseudo_count = 3 * len(predictor_forms)
    precision_parts = [
        Entries(
            np.r_[predictor_forms, predictor_forms, unit_forms],
            np.r_[predictor_forms, unit_forms, predictor_forms],
            np.ones(pseudo_count),
            table.build_products(unit_term).repeat(pseudo_count, axis=0),
        )
    ]
    for part, forms, matrix, multiplicities in precision_terms:
        rows, left, right = np.unravel_index(part.form_indices[:, None], (len(forms), forms.shape[1], forms.shape[1]))
        precision_parts.append(
            Entries(
                forms[rows, left, matrix.rows].ravel(),
                forms[rows, right, matrix.columns].ravel(),
                (part.weights[:, None] * multiplicities[rows] * matrix.values).ravel(),
                table.build_products(part).repeat(len(matrix.values), axis=0),
            )
        )
    form = QuadraticForm(size, Entries.concatenate(form_parts), Entries.concatenate(precision_parts), table)
    return form if form.is_affordable else None


def number_variables(block: GaussianBlock) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Return the variable of each element of the block's arrays, and the variables of each constraint."""
    variable_indices = {name: np.full(block.graph.arrays[name].size, NO_INDEX) for name in sorted(block.names)}
    constraints: list[tuple[str, np.ndarray]] = []
    count = 0
    for statement in block.statements:
        name, free_elements = statement.target.name, statement.target.flat_indices
        if (field := get_field_structure(statement.distribution)) and field.component_labels is not None:
            assert field.pivots is not None
            elements = free_elements.reshape(-1, len(field.component_labels))
            is_free = ~np.isin(np.arange(elements.shape[1]), field.pivots)
            free_elements = elements[:, is_free]
            for _, areas in group_indices_by_key(field.component_labels):
                if len(areas) > 1:
                    constraints += [(name, row) for row in elements[:, areas[np.argsort(is_free[areas], stable=True)]]]
        variable_indices[name][free_elements.ravel()] = count + np.arange(free_elements.size)
        count += free_elements.size
    for index, (name, elements) in enumerate(constraints):
        variable_indices[name][elements[0]] = count + index
    return variable_indices, [variable_indices[name][elements] for name, elements in constraints]
