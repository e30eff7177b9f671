"""Dimension inference: which array axes range over the same units, such as rows, groups or time steps."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from bugs2pymc.results.prediction.relations import NestedRelation
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names, get_children

type Dimension = Hashable


class Dimensions:
    """Two axes are one dimension if one loop counter, or one expression of counters, indexes both."""

    def __init__(self, relations: Sequence[NestedRelation], random_names: Collection[str]) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        series_axes, group_axes, self._counted_axes = [], [], set()
        for item in relations:
            target = item.relation.target
            for ref in (target, *item.collect_input_refs()):
                for axis, index in _enumerate_indices(ref):
                    counters = _find_direct_counters(index, item)
                    if (key := _get_index_key(index, item)) is not None:
                        self._parents[self._find_root((ref.name, axis))] = self._find_root(key)
                        self._counted_axes.add((ref.name, axis))
                    if ref.name not in random_names or index in target.indices:
                        continue
                    if len(counters) == 1 and _is_lagged(counters, item):
                        series_axes.append((ref.name, axis))
                    elif _is_lookup(index, item):
                        group_axes.append((ref.name, axis))
            if isinstance(item.relation, tree.Stochastic):
                # The elements of a multivariate node are as dependent as those of a series.
                series_axes += [(target.name, axis) for axis, index in enumerate(target.indices) if is_slice(index)]
        self.series = {self._find_root(axis) for axis in series_axes}
        self.groups = {self._find_root(axis) for axis in group_axes}  # selected by an index array, as in a[g[i]]

    def _find_root(self, key: Hashable) -> Dimension:
        while (parent := self._parents.get(key, key)) != key:
            key = parent
        return key

    def get_dimension(self, name: str, axis: int) -> Dimension:
        return self._find_root((name, axis))

    def get_loop_dimension(self, loop: tree.Loop) -> Dimension:
        return self._find_root(id(loop))

    def get_array_dimensions(self, name: str) -> dict[int, Dimension]:
        """Return the dimension of each axis of `name` that a loop counter indexes."""
        return {axis: self._find_root((name, axis)) for array_name, axis in self._counted_axes if array_name == name}

    def collect_dimensions(self, names: Iterable[str]) -> set[Dimension]:
        return {dimension for name in names for dimension in self.get_array_dimensions(name).values()}


def is_slice(index: tree.Expr | None) -> bool:
    return index is None or isinstance(index, tree.Range)


def _enumerate_indices(ref: tree.Ref) -> Iterator[tuple[int, tree.Expr]]:
    return ((axis, index) for axis, index in enumerate(ref.indices) if index is not None)


def _find_direct_counters(index: tree.Expr, item: NestedRelation) -> set[str]:
    """Return the loop counters in `index`, except those inside the index of another array."""
    if isinstance(index, tree.Ref):
        return {index.name} & item.counters.keys()
    operands = (child for child in get_children(index) if isinstance(child, tree.Expr.__value__))
    return {counter for operand in operands for counter in _find_direct_counters(operand, item)}


def _get_index_key(index: tree.Expr, item: NestedRelation) -> Hashable | None:
    """Return what `index` ranges over: a loop, an expression of counters, or None if it is the same in every row."""
    direct_counters = _find_direct_counters(index, item)
    if len(direct_counters) == 1:
        return id(item.counters[direct_counters.pop()])
    loop_ids = [id(loop) for loop in item.loops if loop.counter in find_referenced_names(index)]
    return (*loop_ids, index) if loop_ids and not is_slice(index) else None


def _is_lagged(counters: set[str], item: NestedRelation) -> bool:
    """Return whether the target uses `counters` too. The caller has found that it does so in another expression."""
    return any(_find_direct_counters(index, item) == counters for _, index in _enumerate_indices(item.relation.target))


def _is_lookup(index: tree.Expr, item: NestedRelation) -> bool:
    is_counter = isinstance(index, tree.Ref) and index.name in item.counters
    return not (is_counter or is_slice(index)) and bool(find_referenced_names(index) & item.counters.keys())
