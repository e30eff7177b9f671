"""Expressions as linear functions of chosen latent elements, with coefficients that depend on the other nodes.

In `affine`, every coefficient is a constant. Here `gamma[j] * X[i, j] * beta[j]` is linear in `beta`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod

import numpy as np

from bugs2pymc.analysis.affine import MAX_INLINING_DEPTH, AffineTerm, expand_operation, inline_definition, is_linear
from bugs2pymc.analysis.reachability import Reachability
from bugs2pymc.ir.editing import count_rows, find_definitions, is_fixed_access
from bugs2pymc.ir.expressions import Call, Const, Expr, FlatAccess, Ref, make_scalar
from bugs2pymc.ir.graph import Deterministic, Graph
from bugs2pymc.ir.interpreter import build_call

BILINEAR_FUNCTIONS = ("*", "inprod", "matvec", "vecmat", "matmul")
# Heuristic bounds on planning time and memory: the entries, and the vectorized steps, of one expansion.
MAX_EXPANDED_ENTRIES, MAX_EXPANSION_STEPS = 40_000_000, 5000
# Heuristic: offsets are expanded to find their zeros and shared factors, which lie within a few definitions.
MAX_OFFSET_INLINING_DEPTH = 4


@dataclass(frozen=True, eq=False)
class Factor:
    """For each `k`, flat entry `entry_indices[k]` of row `row_indices[k]` of `expr`, as `select_entries` takes them."""

    expr: Expr
    row_indices: np.ndarray
    entry_indices: np.ndarray

    def select_subset(self, indices: np.ndarray) -> "Factor":
        return Factor(self.expr, self.row_indices[indices], self.entry_indices[indices])


@dataclass(frozen=True, eq=False)
class LinearTerm:
    """Adds to form `form_indices[k]` the product of `weights[k]` and of the `k`th values of `factors` and `variable`.

    No factor depends on the variables. A term without a `variable` is an offset.
    """

    form_indices: np.ndarray
    weights: np.ndarray
    factors: tuple[Factor, ...]
    variable: FlatAccess | None = None
    # An access with latent indices, which add `build_index_offset` to `variable`. It may then be no variable at all.
    indexed_access: Factor | None = None


type _PendingTerm = tuple[AffineTerm, tuple[Factor, ...]]


class _NonlinearError(Exception):
    """An expression is not linear in the variables."""


def expand_linear_terms(
    graph: Graph, terms: Iterable[AffineTerm], dependents: Reachability, *, allows_selection: bool = False
) -> list[LinearTerm] | None:
    """Return the expansion of `terms`, or None if they are not linear in the variables or exceed the size limits.

    `dependents` holds the variables, which are latent elements, and at least the deterministics that depend on them.
    With `allows_selection`, other nodes may select among the variables, as in `mu[z[i]]` or `ifelse(z[i], a, b)`.
    """
    worklist: list[_PendingTerm] = [(term, ()) for term in terms]
    results: list[LinearTerm] = []
    entry_count = 0
    for _ in range(MAX_EXPANSION_STEPS):
        if not worklist:
            return results
        term, factors = worklist.pop()
        term, factors = _select_subset(term, factors, np.flatnonzero(term.weights))
        if (entry_count := entry_count + len(term.weights)) > MAX_EXPANDED_ENTRIES:
            break
        try:
            expand = _expand_selection if allows_selection and _is_selection(term.expr, dependents) else _expand_term
            for item in expand(graph, term, factors, dependents) if len(term.weights) else ():
                if not isinstance(item, LinearTerm):
                    worklist.append(item)
                elif len(item.weights):
                    results.append(item)
        except _NonlinearError:
            break
    return None


def _select_subset(term: AffineTerm, factors: tuple[Factor, ...], indices: np.ndarray) -> _PendingTerm:
    return term.select_subset(indices), tuple(factor.select_subset(indices) for factor in factors)


def _build_offset(term: AffineTerm, factors: tuple[Factor, ...]) -> LinearTerm:
    return LinearTerm(
        term.form_indices, term.weights, (*factors, Factor(term.expr, term.row_indices, term.entry_indices))
    )


def _build_constant_offset(term: AffineTerm, factors: tuple[Factor, ...], values: np.ndarray) -> LinearTerm:
    """Return the offset for the entries whose `values` are neither 0 nor NaN."""
    indices = np.flatnonzero((values != 0) & ~np.isnan(values))
    term, factors = _select_subset(term, factors, indices)
    return LinearTerm(term.form_indices, term.weights * values[indices], factors)


def _expand_term(
    graph: Graph, term: AffineTerm, factors: tuple[Factor, ...], dependents: Reachability
) -> Iterator[LinearTerm | _PendingTerm]:
    expr = term.expr
    if isinstance(expr, Const):
        yield _build_constant_offset(term, factors, term.gather_entries(expr.value))
        return
    if isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr):
        yield from _expand_access(graph, term, factors, dependents)
        return
    is_dependent = dependents.intersects(expr)
    name = expr.function.name if isinstance(expr, Call) else ""
    if not is_dependent and isinstance(expr, Call) and not expr.function.is_elementwise:
        yield _build_offset(term, factors)  # expanding a sum would only add entries
    elif is_linear(expr):
        for child in expand_operation(replace(term, form_indices=np.arange(len(term.weights)))):
            parent, child_factors = _select_subset(term, factors, child.form_indices)
            yield replace(child, form_indices=parent.form_indices), child_factors
    elif isinstance(expr, Call) and (name in BILINEAR_FUNCTIONS or name == "/"):
        yield _expand_product(term, factors, dependents)
    elif is_dependent:
        raise _NonlinearError
    else:
        yield _build_offset(term, factors)


def _expand_access(
    graph: Graph, term: AffineTerm, factors: tuple[Factor, ...], dependents: Reachability
) -> Iterator[LinearTerm | _PendingTerm]:
    assert isinstance(term.expr, Ref | FlatAccess)
    name, flat_indices = term.expr.name, term.gather_entries(term.expr.flat_indices)
    known_values = graph.arrays[name].known_values.ravel()[flat_indices]
    yield _build_constant_offset(term, factors, known_values)
    is_remaining = np.isnan(known_values)
    mask = dependents.element_masks.get(name)
    is_dependent = np.zeros(len(flat_indices), bool) if mask is None else mask[flat_indices]
    for statement, indices, defining_rows in find_definitions(graph, name, flat_indices):
        if not isinstance(statement, Deterministic):
            continue
        if term.depth >= MAX_INLINING_DEPTH:
            raise _NonlinearError
        if is_dependent[indices].any() or (term.depth < MAX_OFFSET_INLINING_DEPTH and not _is_reduction(statement)):
            defined_term, defined_factors = _select_subset(term, factors, indices)
            yield inline_definition(defined_term, statement, defining_rows), defined_factors
            is_remaining[indices] = False
    yield _build_offset(*_select_subset(term, factors, np.flatnonzero(is_remaining & ~is_dependent)))
    term, factors = _select_subset(term, factors, indices := np.flatnonzero(is_remaining & is_dependent))
    yield LinearTerm(term.form_indices, term.weights, factors, FlatAccess(name, flat_indices[indices]))


def _is_selection(expr: Expr, dependents: Reachability) -> bool:
    if isinstance(expr, Ref) and expr.random_axes:
        selectors = expr.indices
    elif isinstance(expr, Call) and expr.function.name == "ifelse" and not is_linear(expr):
        selectors = expr.args[:1]
    else:
        return False
    return dependents.intersects(expr) and not any(map(dependents.intersects, selectors))


def build_index_offset(ref: Ref) -> Expr:
    """Return what the random indices of `ref` add to its `flat_indices`."""
    offsets = (
        build_call("*", build_call("-", ref.indices[axis], make_scalar(1)), make_scalar(ref.strides[axis]))
        for axis in ref.random_axes
    )
    return reduce(partial(build_call, "+"), offsets)


def list_index_offsets(ref: Ref) -> np.ndarray:
    """Return every value of `build_index_offset(ref)` that is within the array."""
    return reduce(np.add.outer, (np.arange(ref.extents[axis]) * ref.strides[axis] for axis in ref.random_axes)).ravel()


def _expand_selection(
    graph: Graph, term: AffineTerm, factors: tuple[Factor, ...], dependents: Reachability
) -> Iterator[LinearTerm | _PendingTerm]:
    expr = term.expr
    if isinstance(expr, Call):
        condition, *branches = expr.args
        for comparison, branch in zip(("!=", "=="), branches, strict=True):
            is_selected = build_call(comparison, condition, make_scalar(0))
            factor = Factor(is_selected, term.row_indices, term.entry_indices % prod(condition.shape))
            yield replace(term, expr=branch, entry_indices=term.entry_indices % prod(branch.shape)), (*factors, factor)
        return
    assert isinstance(expr, Ref)
    flat_indices, candidates = term.gather_entries(expr.flat_indices), np.unique(expr.get_candidate_indices())
    candidates = candidates[dependents.element_masks[expr.name][candidates]]
    if not any(isinstance(item[0], Deterministic) for item in find_definitions(graph, expr.name, candidates)):
        access = Factor(expr, term.row_indices, term.entry_indices)
        yield LinearTerm(term.form_indices, term.weights, factors, FlatAccess(expr.name, flat_indices), access)
        return
    # Each alternative has its own coefficients, so it gets its own term, with an indicator as a factor.
    offsets = list_index_offsets(expr)
    if len(offsets) * len(flat_indices) > MAX_EXPANDED_ENTRIES:
        raise _NonlinearError
    parents, alternatives = np.divmod(np.arange(len(flat_indices) * len(offsets)), len(offsets))
    term, factors = _select_subset(term, factors, parents)
    is_selected = build_call("==", build_index_offset(expr), Const(offsets[None].astype(float)))
    access_by_row = FlatAccess(expr.name, flat_indices[parents] + offsets[alternatives])
    yield (
        replace(term, expr=access_by_row, row_indices=np.arange(len(parents)), entry_indices=np.zeros_like(parents)),
        (*factors, Factor(is_selected, term.row_indices, alternatives)),
    )


def _is_reduction(statement: Deterministic) -> bool:
    return isinstance(statement.value, Call) and not statement.value.function.is_elementwise


def _expand_product(term: AffineTerm, factors: tuple[Factor, ...], dependents: Reachability) -> _PendingTerm:
    """Move one operand of a product or quotient into the coefficient, and return the term of the other."""
    expr = term.expr
    assert isinstance(expr, Call)
    name, operands = expr.function.name, list(expr.args)
    is_dependent = [dependents.intersects(operand) for operand in operands]
    if all(is_dependent) or (name == "/" and is_dependent[1]):
        raise _NonlinearError
    if name == "/":
        operands[1] = build_call("/", make_scalar(1), operands[1])
    if expr.function.is_elementwise:
        entries = [term.entry_indices % prod(operand.shape) for operand in operands]
    else:  # an (m, inner) matrix times an (inner, n) matrix, where a vector has m = 1 or n = 1
        inner_size = operands[0].shape[-1]
        column_count = prod(operands[1].shape) // inner_size
        if len(term.weights) * inner_size > MAX_EXPANDED_ENTRIES:
            raise _NonlinearError
        parent_indices, inner_indices = np.divmod(np.arange(len(term.weights) * inner_size), inner_size)
        term, factors = _select_subset(term, factors, parent_indices)
        rows, columns = np.divmod(term.entry_indices, column_count)
        entries = [rows * inner_size + inner_indices, inner_indices * column_count + columns]
    # In an offset, the operand with more entries is the one that may be sparse.
    sizes = [0 if isinstance(operand, Const) else count_rows(operand) * prod(operand.shape) for operand in operands]
    kept_side = is_dependent.index(True) if any(is_dependent) else int(name != "/" and sizes[1] > sizes[0])
    kept_term, coefficient = (
        replace(term, expr=operands[side], entry_indices=entries[side]) for side in (kept_side, 1 - kept_side)
    )
    if isinstance(coefficient.expr, Const):
        return replace(kept_term, weights=term.weights * coefficient.gather_entries(coefficient.expr.value)), factors
    return kept_term, (*factors, Factor(coefficient.expr, coefficient.row_indices, coefficient.entry_indices))
