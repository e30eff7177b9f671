"""Affine forms: expressions as weighted sums of array elements, so that a constraint can be solved for one element."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod

import numpy as np

from bugs2pymc.ir.editing import (
    build_constant,
    find_definitions,
    find_distinct_rows,
    group_indices_by_key,
    is_fixed_access,
    rebind_counters,
    select_entries,
)
from bugs2pymc.ir.expressions import Call, Const, Expr, FlatAccess, Ref, Take
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace
from bugs2pymc.ir.interpreter import build_call

# Heuristic: it stops the inlining of a long deterministic recurrence; deeper elements are treated as opaque.
MAX_INLINING_DEPTH = 30


@dataclass(frozen=True, eq=False)
class AffineTerm:
    """Adds `weights[k]` times entry `entry_indices[k]` of row `row_indices[k]` of `expr` to form `form_indices[k]`."""

    expr: Expr
    form_indices: np.ndarray
    row_indices: np.ndarray
    entry_indices: np.ndarray
    weights: np.ndarray
    depth: int = 0

    def select_subset(self, indices: np.ndarray) -> "AffineTerm":
        return AffineTerm(
            self.expr,
            self.form_indices[indices],
            self.row_indices[indices],
            self.entry_indices[indices],
            self.weights[indices],
            self.depth,
        )

    def gather_entries(self, table: np.ndarray) -> np.ndarray:
        """Return the term's entries of `table`, which is shaped like `expr` or has one number per row."""
        table = table.reshape(len(table), -1)
        return table[self.row_indices % len(table), self.entry_indices % table.shape[1]]


def build_elementwise_term(expr: Expr, form_indices: np.ndarray, weight: float | np.ndarray = 1.0) -> AffineTerm:
    """Return a term that adds each entry of each row of `expr` to its own form in `form_indices`."""
    row_indices, entry_indices = np.divmod(np.arange(len(form_indices)), prod(expr.shape))
    return AffineTerm(expr, form_indices, row_indices, entry_indices, np.broadcast_to(weight, form_indices.shape))


@dataclass(frozen=True, eq=False)
class AffineForms:
    """Affine forms in coordinate format, with the terms sorted by form.

    Form `k` is `offsets[k]` plus, for each term `t` with `form_indices[t] == k`, `weights[t]` times element
    `flat_indices[t]` of the array `array_names[array_indices[t]]`. `graph` has a helper deterministic for each
    nonlinear subexpression, so that every term is an array element.
    """

    graph: Graph
    offsets: np.ndarray
    array_names: list[str]
    form_indices: np.ndarray
    array_indices: np.ndarray
    flat_indices: np.ndarray
    weights: np.ndarray

    @cached_property
    def term_counts(self) -> np.ndarray:
        return np.bincount(self.form_indices, minlength=len(self.offsets))

    @cached_property
    def element_ids(self) -> np.ndarray:
        """For each term, a zero-based identifier of its element, shared by all terms that read that element."""
        return np.unique(self.flat_indices * len(self.array_names) + self.array_indices, return_inverse=True)[1]

    def solve_for_pivots(self, pivots: np.ndarray) -> Iterator[tuple[np.ndarray, Expr]]:
        """Solve `form == 0` for `pivots`, which are terms of distinct forms. Yield (pivot subset, solution) pairs."""
        pivot_by_form = np.full(len(self.offsets), -1)
        pivot_by_form[self.form_indices[pivots]] = np.arange(len(pivots))
        other_terms = np.flatnonzero(pivot_by_form[self.form_indices] >= 0)
        other_terms = other_terms[other_terms != pivots[pivot_by_form[self.form_indices[other_terms]]]]
        term_counts = np.zeros((len(pivots), len(self.array_names)), int)
        np.add.at(term_counts, (pivot_by_form[self.form_indices[other_terms]], self.array_indices[other_terms]), 1)
        patterns = find_distinct_rows([self.array_indices[pivots], term_counts], len(pivots))[1]
        terms_by_pattern = dict(group_indices_by_key(patterns[pivot_by_form[self.form_indices[other_terms]]]))
        for pattern, member_indices in group_indices_by_key(patterns):
            selected_pivots = pivots[member_indices[np.argsort(self.form_indices[pivots[member_indices]])]]
            term_indices = other_terms[terms_by_pattern.get(pattern, slice(0))]
            scale = -1 / self.weights[selected_pivots]
            offset = self.offsets[self.form_indices[selected_pivots]] * scale + 0.0  # no negative zero
            summands: list[Expr] = [build_constant(offset)] if offset.any() or not len(term_indices) else []
            for array_index, indices in group_indices_by_key(self.array_indices[term_indices]):
                term_table = term_indices[indices].reshape(len(selected_pivots), -1)
                summands.append(
                    _build_weighted_sum(
                        self.array_names[array_index],
                        self.flat_indices[term_table],
                        self.weights[term_table] * scale[:, None],
                    )
                )
            yield selected_pivots, reduce(lambda total, summand: build_call("+", total, summand), summands)


def _build_weighted_sum(name: str, flat_indices: np.ndarray, weights: np.ndarray) -> Expr:
    if flat_indices.shape[1] == 1:
        flat_indices, weights = flat_indices[:, 0], weights[:, 0]
    value: Expr = FlatAccess(name, flat_indices)
    if (weights == -1).all():
        value = build_call("neg", value)
    elif (weights != 1).any():
        value = build_call("*", build_constant(weights), value)
    return build_call("sum", value) if value.shape else value


def is_linear(expr: Expr) -> bool:
    """Return whether the outermost operation of `expr` is linear."""
    if not isinstance(expr, Call):
        return isinstance(expr, Const | Take) or is_fixed_access(expr)
    name, is_constant = expr.function.name, [isinstance(arg, Const) for arg in expr.args]
    if name in ("*", "inprod"):
        return any(is_constant)
    if name in ("/", "ifelse"):
        return is_constant[name == "/"]
    return name in ("+", "-", "neg", "sum", "mean", "c")


def build_affine_forms(graph: Graph, form_count: int, input_terms: Iterable[AffineTerm]) -> AffineForms:
    """Build `form_count` forms from `input_terms`, inlining linear deterministics up to `MAX_INLINING_DEPTH`."""
    offsets = np.zeros(form_count)
    array_index_by_name: dict[str, int] = {}
    term_columns = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    helpers: dict[str, Deterministic] = {}

    def append_term(name: str, term: AffineTerm, flat_indices: np.ndarray) -> None:
        term_columns.append(
            (
                term.form_indices,
                np.full(len(flat_indices), array_index_by_name.setdefault(name, len(array_index_by_name))),
                flat_indices,
                term.weights,
            )
        )

    worklist = list(input_terms)
    while worklist:
        term = worklist.pop()
        term = term if term.weights.all() else term.select_subset(term.weights != 0)
        expr = term.expr
        if isinstance(expr, Const):
            np.add.at(offsets, term.form_indices, term.weights * term.gather_entries(expr.value))
        elif not is_linear(expr):
            for member_indices, value in (
                select_entries(expr, term.row_indices, term.entry_indices) if len(term.row_indices) else ()
            ):
                name, rows = (
                    graph.make_unique_name(f"piece{len(graph.arrays) + len(helpers)}"),
                    IterationSpace(len(member_indices)),
                )
                helpers[name] = Deterministic(
                    target=FlatAccess(name, np.arange(rows.row_count)),
                    value=rebind_counters(value, rows),
                    iterations=rows,
                )
                append_term(name, term.select_subset(member_indices), np.arange(rows.row_count))
        elif isinstance(expr, Ref | FlatAccess):
            flat_indices = term.gather_entries(expr.flat_indices)
            known_values = graph.arrays[expr.name].known_values.ravel()[flat_indices]
            is_remaining = np.isnan(known_values)
            np.add.at(offsets, term.form_indices[~is_remaining], (term.weights * known_values)[~is_remaining])
            for statement, member_indices, defining_rows in find_definitions(graph, expr.name, flat_indices):
                if (
                    isinstance(statement, Deterministic)
                    and is_linear(statement.value)
                    and term.depth < MAX_INLINING_DEPTH
                ):
                    worklist.append(inline_definition(term.select_subset(member_indices), statement, defining_rows))
                    is_remaining[member_indices] = False
            append_term(expr.name, term.select_subset(is_remaining), flat_indices[is_remaining])
        else:
            worklist += expand_operation(term)
    if helpers:
        arrays = {
            name: Array(name, np.full(statement.iterations.row_count, np.nan)) for name, statement in helpers.items()
        }
        graph = replace(graph, arrays={**graph.arrays, **arrays}, statements=(*graph.statements, *helpers.values()))
    return AffineForms(
        graph,
        offsets,
        list(array_index_by_name),
        *_merge_like_terms(*map(np.concatenate, zip(*term_columns, strict=True))),
    )


def inline_definition(term: AffineTerm, statement: Deterministic, defining_rows: np.ndarray) -> AffineTerm:
    """Return `term`, an access to elements that `defining_rows` of `statement` define, in terms of their value."""
    assert isinstance(term.expr, Ref | FlatAccess)
    target_indices = statement.target.flat_indices.ravel()
    entry_by_element = np.zeros(target_indices.max() + 1, np.intp)
    entry_by_element[target_indices] = np.arange(len(target_indices)) % prod(statement.target.shape)
    entry_indices = entry_by_element[term.gather_entries(term.expr.flat_indices)]
    return AffineTerm(statement.value, term.form_indices, defining_rows, entry_indices, term.weights, term.depth + 1)


def _merge_like_terms(
    form_indices: np.ndarray, array_indices: np.ndarray, flat_indices: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Sort the terms, add the weights of equal elements within a form, and drop zero weights."""
    order = np.lexsort((flat_indices, array_indices, form_indices))
    keys = np.stack([form_indices, array_indices, flat_indices])[:, order]
    run_starts = np.flatnonzero((np.diff(keys, prepend=-1) != 0).any(axis=0))
    total_weights = np.add.reduceat(weights[order], run_starts)
    return (*keys[:, run_starts[total_weights != 0]], total_weights[total_weights != 0])


def expand_operation(term: AffineTerm) -> list[AffineTerm]:
    """Expand the outermost linear operation of `term` into terms over its arguments."""
    expr = term.expr
    if isinstance(expr, Take):
        return [replace(term, expr=expr.arg, entry_indices=expr.gather_indices.ravel()[term.entry_indices])]
    assert isinstance(expr, Call)
    name, args = expr.function.name, expr.args

    def scale_argument(arg: Expr, factor: float | np.ndarray) -> AffineTerm:
        return replace(
            term, expr=arg, entry_indices=term.entry_indices % prod(arg.shape), weights=term.weights * factor
        )

    match name, args:
        case "+" | "-", (left, right):
            return [scale_argument(left, 1), scale_argument(right, 1 if name == "+" else -1)]
        case "neg", (arg,):
            return [scale_argument(arg, -1)]
        case ("*", (Const(factor), arg)) | ("*", (arg, Const(factor))):
            return [scale_argument(arg, term.gather_entries(factor))]
        case "/", (arg, Const(divisor)):
            return [scale_argument(arg, 1 / term.gather_entries(divisor))]
        case "ifelse", (Const(condition), true_value, false_value):
            return [
                scale_argument(true_value, term.gather_entries(condition) != 0),
                scale_argument(false_value, term.gather_entries(condition) == 0),
            ]
        case "c", _:
            end_offsets = np.cumsum([prod(arg.shape) for arg in args])
            indices_by_argument = group_indices_by_key(np.searchsorted(end_offsets, term.entry_indices, side="right"))
            return [
                replace(
                    term.select_subset(indices),
                    expr=args[k],
                    entry_indices=term.entry_indices[indices] - end_offsets[k] + prod(args[k].shape),
                )
                for k, indices in indices_by_argument
            ]
    (size,) = args[0].shape
    repeated_term = term.select_subset(np.repeat(np.arange(len(term.form_indices)), size))
    vector = build_call("*", *args) if name == "inprod" else args[0]
    entry_indices = np.tile(np.arange(size), len(term.form_indices))
    return [
        replace(
            repeated_term,
            expr=vector,
            entry_indices=entry_indices,
            weights=repeated_term.weights / (size if name == "mean" else 1),
        )
    ]
