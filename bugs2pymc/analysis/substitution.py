"""Expressions at a given value of the discrete node that each of their rows depends on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from bugs2pymc.analysis.node_rows import NO_ROW, number_rows
from bugs2pymc.analysis.reachability import Reachability, find_descendants, is_deterministic
from bugs2pymc.ir.editing import broadcast_rows, group_indices_by_key, is_fixed_access, select_entries
from bugs2pymc.ir.expressions import (
    ArrayAccess,
    Call,
    Const,
    Expr,
    FlatAccess,
    Ref,
    Take,
    collect_accesses,
    map_children,
    select_expr_rows,
)
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_node

# Heuristic: bounds the size of an inlined expression, and so the time to compile it.
MAX_INLINED_ACCESS_COUNT = 200


class SubstitutionError(Exception):
    """A row depends on several nodes, or on one in a way that cannot be inlined."""


@dataclass(frozen=True, eq=False)
class InlinedRows:
    """`expr` is the given expression in `rows`. It reads the node in `node_rows` directly, or none for `NO_ROW`."""

    rows: np.ndarray
    node_rows: np.ndarray
    expr: Expr


class NodeSubstitution:
    """Substitutes values for the scalar nodes of `statements`. A node is identified by its row among all their rows."""

    def __init__(self, graph: Graph, statements: Sequence[Stochastic]) -> None:
        self.graph = graph
        self.dependents: Reachability = find_descendants(graph, [item.target for item in statements], is_deterministic)
        self._node_rows = number_rows(graph, statements)

    def inline_dependents(self, expr: Expr, row_count: int) -> Iterator[InlinedRows]:
        """Partition the rows of `expr`, with the deterministic nodes that depend on the nodes inlined in each part."""
        worklist = [(np.arange(row_count), expr)]
        for _ in range(MAX_INLINED_ACCESS_COUNT):
            rows, expr = worklist.pop()
            accesses = [access for access in collect_accesses(expr) if self._reads_dependent_element(access)]
            if indirect_accesses := [access for access in accesses if not self._is_node_access(access)]:
                worklist += [
                    (rows[subset], part) for subset, part in self._inline_access(expr, indirect_accesses[0], len(rows))
                ]
                continue
            node_rows = [
                broadcast_rows(self._node_rows[access.name][access.flat_indices], len(rows)) for access in accesses
            ]
            if any((other_rows != node_rows[0]).any() for other_rows in node_rows):
                raise SubstitutionError
            yield InlinedRows(rows, node_rows[0] if accesses else np.full(len(rows), NO_ROW), expr)
            if not worklist:
                return
        raise SubstitutionError

    def substitute_values(self, expr: Expr, values: np.ndarray) -> Expr:
        """Return an inlined `expr` with `values`, one for each row or for all, instead of the nodes."""
        if isinstance(expr, Ref | FlatAccess) and self._is_node_access(expr):
            return Const(values.astype(float))
        expr = map_children(expr, lambda child: self.substitute_values(child, values))
        if isinstance(expr, Ref):
            self._check_indices(expr)
        if isinstance(expr, Call) and expr.function.name == "ifelse" and isinstance(condition := expr.args[0], Const):
            branch = expr.args[1 if condition.value.any() else 2]
            if condition.value.size == 1 and branch.shape == expr.shape:
                return branch
        folded_expr = fold_node(expr, self.graph)
        return Const(folded_expr.value) if isinstance(folded_expr, Const) and folded_expr is not expr else folded_expr

    def _check_indices(self, ref: Ref) -> None:
        for index, extent in zip(ref.indices, ref.extents, strict=True):
            if isinstance(index, Const) and not ((index.value >= 1) & (index.value <= extent)).all():
                raise SubstitutionError
        if is_fixed_access(ref) and (unknown_mask := self.graph.compute_unknown_mask(ref)).any():
            definitions = self.graph.definitions.get(ref.name)
            unknown_indices = ref.get_candidate_indices()[unknown_mask]
            if definitions is None or (definitions.statement_index[unknown_indices] == UNDEFINED_INDEX).any():
                raise SubstitutionError

    def _reads_dependent_element(self, access: ArrayAccess) -> bool:
        mask = self.dependents.element_masks.get(access.name)
        return bool(mask is not None and mask.any() and mask[access.get_candidate_indices()].any())

    def _is_node_access(self, access: ArrayAccess) -> bool:
        return (
            access.name in self._node_rows
            and is_fixed_access(access)
            and not access.shape
            and bool((self._node_rows[access.name][access.flat_indices] != NO_ROW).all())
        )

    def _inline_access(self, expr: Expr, access: ArrayAccess, row_count: int) -> Iterator[tuple[np.ndarray, Expr]]:
        """Yield subsets of the rows, each with `expr` after one step towards inlining `access`."""
        if not is_fixed_access(access) or prod(access.shape) > MAX_INLINED_ACCESS_COUNT:
            raise SubstitutionError
        flat_indices = broadcast_rows(access.get_candidate_indices(), row_count)
        if access.shape:
            vector = build_call(
                "c", *(Take(FlatAccess(access.name, column), np.zeros(1, np.intp)) for column in flat_indices.T)
            )
            entries = np.arange(flat_indices.shape[1]).reshape(access.shape)
            value = vector if len(access.shape) == 1 else Take(vector, entries)
            yield np.arange(row_count), _replace_subexpression(expr, access, value, lambda leaf: leaf)
            return
        definitions, elements = self.graph.definitions[access.name], flat_indices[:, 0]
        is_dependent = self.dependents.element_masks[access.name][elements]
        for index, subset in group_indices_by_key(
            np.where(is_dependent, definitions.statement_index[elements], UNDEFINED_INDEX)
        ):
            statement, defining_rows = self.graph.statements[index], definitions.row_index[elements[subset]]
            parts: Iterator[tuple[np.ndarray, Expr]] = iter(
                [(np.arange(len(subset)), select_expr_rows(access, subset))]
            )
            if index != UNDEFINED_INDEX and isinstance(statement, Deterministic):
                targets = statement.target.get_candidate_indices()[defining_rows]
                parts = select_entries(statement.value, defining_rows, (targets == elements[subset, None]).argmax(1))
            for members, value in parts:
                rows = subset[members]
                yield rows, _replace_subexpression(expr, access, value, partial(select_expr_rows, row_indices=rows))


def _replace_subexpression(expr: Expr, old: Expr, new: Expr, transform_leaf: Callable[[Expr], Expr]) -> Expr:
    if expr is old:
        return new
    if isinstance(expr, Const | FlatAccess):
        return transform_leaf(expr)
    return map_children(expr, lambda child: _replace_subexpression(child, old, new, transform_leaf))
