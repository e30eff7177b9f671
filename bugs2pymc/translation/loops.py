"""Translate a statement's loops: to named dimensions if they form a grid, otherwise to arrays of counter values."""

import ast
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.codegen.axis_layout import AxisLayout
from bugs2pymc.codegen.function_body import NameAllocator, to_identifier
from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.library.code import Code, make_call, make_comprehension, make_literal, make_name, make_not
from bugs2pymc.semantics.loops import iterate_relations
from bugs2pymc.syntax import tree
from bugs2pymc.translation.sizes import SizeResolver, SymbolicSize

STACKED_SAMPLE_DIM = "sample"  # ArviZ reserves this name for stacked chains and draws
# In characters. A heuristic that keeps dimension names short when a loop bound is a long expression.
MAX_DIM_SUFFIX_LENGTH = 24


@dataclass(frozen=True)
class LoopAxis:
    """The range `first` to `last`, and the preferred name of its dimension."""

    name_hint: str
    first: SymbolicSize
    last: SymbolicSize

    @property
    def values(self) -> Code:
        return make_call("np.arange", self.first.code, (self.last + 1).code)

    @property
    def key(self) -> str:
        """Axes with equal keys share a dimension. Numeric ranges may be equal by coincidence, so add the name."""
        return self.values.text + self.name_hint * (self.last.base is None)

    @property
    def long_name(self) -> str:
        """A name such as `t_from_2` or `i_K`, used when `name_hint` is already allocated."""
        suffix = self.last.code.text if self.first == SymbolicSize(None, 1) else f"from {self.first.code.text}"
        suffix = suffix.replace("-", "less").replace("+", "plus").replace("data", "")
        suffix = to_identifier(f"x {suffix[:MAX_DIM_SUFFIX_LENGTH]}").removeprefix("x")
        return to_identifier(self.name_hint.removesuffix(suffix) + suffix)

    @property
    def length(self) -> Code:
        return (self.last.subtract_size(self.first) + 1).code


def collect_symbolic_loops(program: tree.Program, sizes: SizeResolver) -> list[LoopAxis]:
    """Return an axis for each loop with symbolic bounds, once per statement in the loop."""
    return [
        LoopAxis(to_identifier(loop.counter), first, last)
        for _, nest in iterate_relations((*program.data, *program.model))
        for loop in nest
        if isinstance(loop.iterable, tree.Range)
        and (first := sizes.resolve_size(loop.iterable.first))
        and (last := sizes.resolve_size(loop.iterable.last))
    ]


class DimensionRegistry:
    """Loops over the same range share a dimension. A counter names the range that it iterates over most often."""

    def __init__(self, label_allocator: NameAllocator, loops: Sequence[LoopAxis]) -> None:
        self.label_allocator = label_allocator
        self.candidate_names: dict[str, list[str]] = {}
        self.dimension_names: dict[tuple[str, int], str] = {}
        self.coords: dict[str, Code] = {}
        use_counts = Counter(loops)
        claimed_names: set[str] = set()
        for loop in sorted(use_counts, key=lambda loop: (loop.first != SymbolicSize(None, 1), -use_counts[loop])):
            candidate_names = self.candidate_names.setdefault(loop.key, [])
            candidate_names.append(loop.long_name if loop.name_hint in claimed_names else loop.name_hint)
            candidate_names.sort(key=len)
            claimed_names.add(loop.name_hint)

    def assign_dimensions(self, axes: Sequence[LoopAxis]) -> list[str]:
        """Return a dimension name per axis. A variable cannot repeat a dimension, so a square matrix gets two."""
        keys = [axis.key for axis in axes]
        dimensions = []
        for index, (axis, key) in enumerate(zip(axes, keys, strict=True)):
            occurrence = keys[:index].count(key)
            if (key, occurrence) not in self.dimension_names:
                candidate_names = self.candidate_names.get(key, [axis.name_hint])
                candidate_names = [*candidate_names, replace(axis, name_hint=candidate_names[0]).long_name]
                unused_names = [
                    candidate
                    for candidate in candidate_names
                    if candidate not in self.label_allocator.used_names and candidate != STACKED_SAMPLE_DIM
                ]
                self.dimension_names[key, occurrence] = self.label_allocator.allocate_name(
                    (unused_names or candidate_names)[0].rstrip("_")
                )
                self.coords[self.dimension_names[key, occurrence]] = axis.values
            dimensions.append(self.dimension_names[key, occurrence])
        return dimensions


def find_grid_axes(layout: AxisLayout, sizes: SizeResolver, *, require_symbolic: bool) -> list[LoopAxis] | None:
    """Return the axes of a grid with unit-step counters. `require_symbolic` requires each loop's full range."""
    if layout.grid_counters is None:
        return None
    loops = {loop.counter: loop.iterable for loop in layout.iteration_space.loops}
    axes = {}
    for counter, column in layout.iteration_space.counters.items():
        values = layout.reshape_rows(column)
        if counter in layout.counters:
            values = np.moveaxis(values, layout.counters.index(counter), 0)
        values = values.reshape(len(values) if counter in layout.counters else 1, -1)[:, 0]
        if (np.diff(values) != 1).any():
            return None
        loop_range = loops.get(counter)
        nodes = (loop_range.first, loop_range.last) if isinstance(loop_range, tree.Range) else (None, None)
        bounds = [sizes.match_size(node, bound) for node, bound in zip(nodes, values[[0, -1]], strict=True)]
        if require_symbolic and not all(bounds):
            return None
        first, last = (
            size or SymbolicSize(None, int(bound)) for size, bound in zip(bounds, values[[0, -1]], strict=True)
        )
        axes[counter] = LoopAxis(to_identifier(counter), first, last)
    return [axes[counter] for counter in layout.counters]


def match_array_elements(statement: Statement, graph: Graph) -> tuple[str, list[str], np.ndarray] | None:
    """If the target is indexed by exactly the loop counters, return its array, those counters and its flat indices."""
    if statement.syntax_node is None or (target := statement.syntax_node.target).name not in graph.arrays:
        return None
    counters = [index.name for index in target.indices if isinstance(index, tree.Ref) and not index.indices]
    shape = graph.arrays[target.name].shape
    if not counters or len(counters) != len(shape) or sorted(counters) != sorted(statement.iterations.counters):
        return None
    return (
        target.name,
        counters,
        np.ravel_multi_index([statement.iterations.counters[counter] - 1 for counter in counters], shape),
    )


def resolve_loop_ranges(
    statement: Statement, counters: Sequence[str], sizes: SizeResolver
) -> list[tuple[SymbolicSize, SymbolicSize]] | None:
    """Return the first and last value of each of `counters`, or None if a bound depends on another counter."""
    iterables = {loop.counter: loop.iterable for loop in statement.iterations.loops}
    ranges = [
        (first, last)
        for counter in counters
        if isinstance(iterable := iterables.get(counter), tree.Range)
        and (first := sizes.resolve_size(iterable.first))
        and (last := sizes.resolve_size(iterable.last))
    ]
    return ranges if len(ranges) == len(counters) else None


def match_ragged_loops(statement: Statement, sizes: SizeResolver, python_names: Sequence[str]) -> Code | None:
    """Return the zero-based counters of the rows of `statement`, as a helper call or a comprehension, or None."""
    iteration_space = statement.iterations
    if not (loop_nest := sizes.resolve_loops(iteration_space, python_names)):
        return None
    clauses, counters = loop_nest
    row_count = len(next(iter(counters.values())).value)
    filters: list[tuple[Code | None, np.ndarray]] = [(None, np.ones(row_count, bool))]
    target = statement.syntax_node and statement.syntax_node.target
    if target and target.name in sizes.input_data and (element := sizes.resolve_element(target, counters)):
        condition, is_missing = make_call("np.isnan", element[0]), np.broadcast_to(np.isnan(element[1]), row_count)
        filters += [(condition, is_missing), (make_not(condition), ~is_missing)]
    for row_filter, mask in filters:
        if all(np.array_equal(size.value[mask], iteration_space.counters[name]) for name, size in counters.items()):
            if row_filter is None and (pair := sizes.resolve_ragged_pair(iteration_space)):
                return pair
            variables = tuple(map(make_name, python_names))
            item = variables[0] if len(variables) == 1 else make_literal(variables)
            table = make_call("np.array", make_comprehension(item, clauses, row_filter))
            return table if len(variables) == 1 else table.get_attribute("T")
    return None


def get_ragged_counters(code: Code) -> list[str]:
    """Return the counters of `code` if it is a comprehension of `match_ragged_loops`, and otherwise none."""
    match code.node.value if isinstance(code.node, ast.Attribute) else code.node:
        case ast.Call(func=ast.Attribute(attr="array"), args=[ast.ListComp(generators=generators)]):
            return [ast.unparse(generator.target) for generator in generators]
    return []
