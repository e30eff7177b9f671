"""Rewriting of summary statistics, so that `x[i] - mean(x[])` subtracts the fitted mean from a new `x[i]`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from bugs2pymc.ir.graph import Graph
from bugs2pymc.results.prediction.dimensions import Dimension, Dimensions, is_slice
from bugs2pymc.results.prediction.relations import NameDependencies, NestedRelation
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names

FITTED_SUFFIX = " (fitted)"  # no BUGS name contains a space
STANDARDIZING_FUNCTIONS = ("mean", "sd")
# These also occur in ordinary row formulas, so they are statistics only over the rows of constant arrays.
REDUCING_FUNCTIONS = ("sum", "prod", "max", "min", "ranked", "length", "inprod")


class StatisticRewriter:
    """Replaces each name in a statistic of the rows, and each row count in a formula, by its fitted copy."""

    def __init__(
        self,
        relations: Sequence[NestedRelation],
        dimensions: Dimensions,
        row_dimensions: Collection[Dimension],
        fitted_graph: Graph,
        random_names: Collection[str],
    ) -> None:
        self._dimensions, self._row_dimensions = dimensions, row_dimensions
        self._arrays, self._random_names = fitted_graph.arrays, random_names
        dependencies = NameDependencies(relations)
        extent_names = {name for item in relations for name in item.collect_extent_names()}
        extent_names -= {item.name for item in relations if isinstance(item.relation, tree.Stochastic)}  # length(y)
        self._extent_names = extent_names | dependencies.find_ancestors(*extent_names)
        self._row_count_names = {
            name
            for item in relations
            for loop in item.loops
            if dimensions.get_loop_dimension(loop) in row_dimensions
            for name in find_referenced_names(loop.iterable)
            if name in self._arrays and self._arrays[name].size == 1
        }
        indices = (index for item in relations for ref in item.collect_input_refs() for index in ref.indices if index)
        self._index_names = {name for index in indices for name in find_referenced_names(index)}

    def rewrite_relation(self, item: NestedRelation) -> NestedRelation:
        relation = item.relation
        if item.name in self._extent_names:
            return item
        if isinstance(relation, tree.Assignment):
            row_count_names = () if item.name in self._index_names else self._row_count_names
            value = self._rewrite_expr(relation.value, item, row_count_names)
            return replace(item, relation=replace(relation, value=value))
        args = tuple(self._rewrite_expr(arg, item, ()) for arg in relation.dist.args)
        return replace(item, relation=replace(relation, dist=replace(relation.dist, args=args)))

    def _rewrite_expr(self, expr: tree.Expr, item: NestedRelation, row_count_names: Collection[str]) -> tree.Expr:
        if isinstance(expr, tree.Ref):
            return _rename_to_fitted(expr, item) if expr.name in row_count_names else expr
        if isinstance(expr, tree.Call) and self._is_statistic(expr, item):
            return _rename_to_fitted(expr, item)
        if isinstance(expr, tree.Call) and expr.name == "rep":  # its count is an extent
            return expr
        return _map_operands(expr, lambda operand: self._rewrite_expr(operand, item, row_count_names))

    def _is_statistic(self, call: tree.Call, item: NestedRelation) -> bool:
        is_standardizing = call.name in STANDARDIZING_FUNCTIONS
        if not (is_standardizing or call.name in REDUCING_FUNCTIONS):
            return False
        row_counters = {
            loop.counter for loop in item.loops if self._dimensions.get_loop_dimension(loop) in self._row_dimensions
        }
        unit_dimensions = {*self._row_dimensions, *self._dimensions.groups}
        spans_units = False
        for ref in _collect_value_refs(call):
            if ref.name in row_counters:
                return False
            indices = ref.indices or (None,) * len(self._arrays[ref.name].shape if ref.name in self._arrays else ())
            is_random = ref.name in self._random_names
            for axis, index in enumerate(indices):
                # A column statistic such as mean(X[, j]) may use a row counter, but only after its slice.
                uses_row_counter = index is not None and find_referenced_names(index) & row_counters
                if uses_row_counter and not (spans_units and is_standardizing and not is_random):
                    return False
                if is_slice(index):
                    is_unit_axis = self._dimensions.get_dimension(ref.name, axis) in unit_dimensions
                    spans_units |= is_unit_axis or (is_standardizing and not is_random)
            if is_random and not is_standardizing:
                return False
        return spans_units


def _map_operands(expr: tree.Expr, transform: Callable[[tree.Expr], tree.Expr]) -> tree.Expr:
    match expr:
        case tree.Call():
            return replace(expr, args=tuple(map(transform, expr.args)))
        case tree.OperatorChain():
            return replace(expr, operands=tuple(map(transform, expr.operands)))
        case tree.Range():
            return replace(expr, first=transform(expr.first), last=transform(expr.last))
    return expr


def _collect_value_refs(expr: tree.Expr) -> list[tree.Ref]:
    if isinstance(expr, tree.Ref):
        return [expr]
    operands = (
        expr.args if isinstance(expr, tree.Call) else expr.operands if isinstance(expr, tree.OperatorChain) else ()
    )
    return [ref for operand in operands for ref in _collect_value_refs(operand)]


def _rename_to_fitted(expr: tree.Expr, item: NestedRelation) -> tree.Expr:
    if not isinstance(expr, tree.Ref):
        return _map_operands(expr, lambda operand: _rename_to_fitted(operand, item))
    if expr.name in item.counters:
        return expr
    indices = tuple(index and _rename_to_fitted(index, item) for index in expr.indices)
    return replace(expr, name=expr.name + FITTED_SUFFIX, indices=indices)
