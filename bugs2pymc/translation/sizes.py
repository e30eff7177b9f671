"""Symbolic loop bounds and extents, such as `N - 1`, which keep the generated source independent of data sizes."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bugs2pymc.codegen.axis_layout import build_subscript
from bugs2pymc.codegen.function_body import NameAllocator, to_identifier
from bugs2pymc.ir.expressions import Call, Const, Expr, Ref
from bugs2pymc.ir.graph import Deterministic, Graph, IterationSpace, Potential, Stochastic
from bugs2pymc.library.code import Code, make_call, make_comprehension, make_literal, make_name, make_runtime_name
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree
from bugs2pymc.translation.inputs import walk_unfolded

LENGTH_PRESERVING_FUNCTIONS = frozenset({"sort", "order", "rank", "cumsum"})


@dataclass(frozen=True)
class SymbolicSize:
    """A symbolic integer, `base + offset`. `base_value` is the value of `base` for the current data."""

    base: Code | None
    offset: int = 0
    base_value: Any = field(default=0, compare=False)  # an array, with one entry per row, if `base` reads a counter

    def __add__(self, increment: int) -> "SymbolicSize":
        return replace(self, offset=self.offset + int(increment))

    @property
    def code(self) -> Code:
        return make_literal(self.offset) if self.base is None else add_offset(self.base, self.offset)

    @property
    def value(self) -> Any:
        return self.base_value + self.offset

    def subtract_size(self, other: "SymbolicSize") -> "SymbolicSize":
        if other.base is None:
            return self + -other.offset
        return SymbolicSize(self.code - other.code, 0, self.value - other.value)


def add_offset(code: Code, offset: int) -> Code:
    return code if not offset else code + offset if offset > 0 else code - -offset


def build_data_lookup(array: str) -> Code:
    return build_subscript(make_name("data"), [make_literal(array)])


def find_data_keys(codes: Iterable[Code]) -> set[str]:
    """Return each `key` for which one of `codes` contains `data[key]` or `data.get(key)`."""
    keys = set()
    for node in (node for code in codes if "data" in code.names for node in ast.walk(code.node)):
        match node:
            case ast.Subscript(ast.Name("data"), ast.Constant(str(key))) | ast.Call(
                ast.Attribute(ast.Name("data"), "get"), [ast.Constant(str(key))]
            ):
                keys.add(key)
    return keys


class SizeResolver:
    """Resolves sizes symbolically. `variables` are the data scalars that determine sizes, emitted as Python ints."""

    def __init__(
        self,
        program: tree.Program,
        graph: Graph,
        input_data: Mapping[str, np.ndarray],
        python_names: Mapping[str, str],
        name_allocator: NameAllocator,
    ) -> None:
        self.graph, self.input_data = graph, input_data
        self.declared_extents = {declaration.name: declaration.indices for declaration in program.declarations}
        self.definitions: dict[str, list[Deterministic | Stochastic]] = {}
        for statement in (*graph.constants, *graph.statements):
            if not isinstance(statement, Potential):
                self.definitions.setdefault(statement.target.name, []).append(statement)
        size_nodes = [
            node.iterable if isinstance(node, tree.Loop) else node
            for node in walk_tree(program)
            if isinstance(node, tree.Loop | tree.Range)
        ]
        size_nodes += [
            node.args[-1] for node in walk_tree(program) if isinstance(node, tree.Call) and node.name == "rep"
        ]
        pending_symbols = {
            symbol for node in (*size_nodes, *program.declarations) for symbol in find_referenced_names(node)
        } - set(self.declared_extents)
        pending_symbols |= {symbol for node in size_nodes for symbol in find_referenced_names(node)}
        self.variables: dict[str, str] = {}
        visited_symbols: set[str] = set()
        while pending_symbols:
            visited_symbols.add(symbol := pending_symbols.pop())
            if formula := self.get_formula(symbol):
                pending_symbols |= find_referenced_names(formula) - visited_symbols
            elif (
                symbol in input_data
                and symbol not in self.definitions
                and not input_data[symbol].shape
                and input_data[symbol] % 1 == 0
            ):
                self.variables[symbol] = python_names[symbol]
        self.assignments: dict[str, Code] = {
            variable: make_call("int", build_data_lookup(symbol)) for symbol, variable in sorted(self.variables.items())
        }
        self.name_allocator = name_allocator
        self.counter_names: dict[str, str] = {}
        self.maxima: dict[str, SymbolicSize] = {}
        self.extents: dict[tuple[str, int], SymbolicSize] = {}
        self.hardcoded_arrays: list[str] = []  # arrays with a numeric extent that is not in the BUGS source

    def resolve_maximum(self, node: tree.Expr) -> SymbolicSize | None:
        """Return the size for the loop bound `node`; for a data element such as `n[i]`, the maximum of its array."""
        size = self.resolve_size(node)
        if (
            size
            or not isinstance(node, tree.Ref)
            or not self.is_data(node.name)
            or np.isinf(self.input_data[node.name]).any()
        ):
            return size
        if node.name not in self.maxima:
            variable = self.name_allocator.allocate_name(to_identifier(f"max {node.name}"))
            self.assignments[variable] = make_call("int", make_call("np.nanmax", build_data_lookup(node.name)))
            self.maxima[node.name] = SymbolicSize(make_name(variable), 0, int(np.nanmax(self.input_data[node.name])))
        return self.maxima[node.name]

    def get_formula(self, symbol: str) -> tree.Expr | None:
        """Return the right-hand side of `symbol <- ...` if it is a scalar constant."""
        match self.definitions.get(symbol):
            case [
                Deterministic(
                    syntax_node=tree.Assignment(link=None, value=value), target=Ref(extents=()), value=Const()
                )
            ]:
                return value
        return None

    def resolve_element(self, ref: tree.Ref, counters: Mapping[str, SymbolicSize]) -> tuple[Code, Any] | None:
        """Return the code and the value of the data element `ref`, or None if an index is unknown or out of range."""
        values = self.input_data[ref.name]
        indices = [size + -1 for index in ref.indices if (size := self.resolve_size(index, counters))]
        if not len(indices) == len(ref.indices) == values.ndim or any(
            np.any((index.value < 0) | (index.value >= extent))
            for index, extent in zip(indices, values.shape, strict=True)
        ):
            return None
        code = build_subscript(build_data_lookup(ref.name), [index.code for index in indices])
        return code, values[tuple(index.value for index in indices)]

    def resolve_size(self, node: tree.Expr | None, counters: Mapping[str, SymbolicSize] = {}) -> SymbolicSize | None:
        match node:
            case tree.Number(value) if value % 1 == 0:
                return SymbolicSize(None, int(value))
            case tree.Ref(symbol, ()) if symbol in counters:
                return counters[symbol]
            case tree.Ref(symbol, ()) if symbol in self.variables:
                return SymbolicSize(make_name(self.variables[symbol]), 0, int(self.input_data[symbol]))
            case tree.Ref(symbol, ()):
                return self.resolve_size(self.get_formula(symbol))
            case tree.Ref(symbol) if self.is_data(symbol):
                element = self.resolve_element(node, counters)
                if element and np.isfinite(element[1]).all():
                    return SymbolicSize(make_call("int", element[0]), 0, element[1].astype(int))
            case tree.Call("length", (tree.Ref(symbol, () | (None,)),)) if self.is_data(symbol):
                return (
                    SymbolicSize(make_call("len", build_data_lookup(symbol)), 0, len(self.input_data[symbol]))
                    if self.input_data[symbol].ndim == 1
                    else None
                )
            case tree.OperatorChain(operands, operators) if set(operators) <= {"+", "-", "*"}:
                terms = [term for operand in operands if (term := self.resolve_size(operand, counters))]
                if len(terms) == len(operands):
                    for operator, term in zip(operators, terms[1:], strict=True):
                        terms[0] = _combine_sizes(terms[0], operator, term)
                    return terms[0]
        return None

    def resolve_loops(
        self, iteration_space: IterationSpace, python_names: Sequence[str]
    ) -> tuple[list[tuple[str, Code]], dict[str, SymbolicSize]] | None:
        """Return a zero-based comprehension clause per loop, and each counter with its value in every iteration."""
        if not python_names or [loop.counter for loop in iteration_space.loops] != list(iteration_space.counters):
            return None
        counters: dict[str, SymbolicSize] = {}
        clauses: list[tuple[str, Code]] = []
        row_count = 1
        for loop, variable in zip(iteration_space.loops, python_names, strict=True):
            if not isinstance(loop.iterable, tree.Range):
                return None
            first, last = (self.resolve_size(bound, counters) for bound in (loop.iterable.first, loop.iterable.last))
            if not first or not last:
                return None
            bounds = [last.code] if first == SymbolicSize(None, 1) else [(first + -1).code, last.code]
            clauses.append((variable, make_call("range", *bounds)))
            lengths = np.broadcast_to(np.maximum(last.value - first.value + 1, 0), row_count)
            row_count = int(lengths.sum())
            column = np.arange(row_count) + np.repeat(first.value - 1 - (lengths.cumsum() - lengths), lengths)
            counters = {
                name: replace(size, base_value=size.base_value.repeat(lengths)) for name, size in counters.items()
            }
            counters[loop.counter] = SymbolicSize(make_name(variable), 1, column)
        return clauses, counters

    def resolve_ragged_pair(self, iteration_space: IterationSpace) -> Code | None:
        """Return the zero-based counters of `for (i in 1:N) for (j in first[i]:last[i])`, or None for other loops."""
        match iteration_space.loops:
            case (tree.Loop(iterable=tree.Range() as outer) as loop, tree.Loop(iterable=tree.Range() as inner)):
                row_count, counter = self.resolve_size(outer.last), self.get_counter_name(loop.counter)
            case _:
                return None
        if not row_count or self.resolve_size(outer.first) != SymbolicSize(None, 1):
            return None
        counters = {loop.counter: SymbolicSize(make_name(counter), 1, np.arange(row_count.value))}
        first, last = (self.resolve_size(bound, counters) for bound in (inner.first, inner.last))
        if not first or not last or np.min(first.value) < 1 or counter not in first.code.names | last.code.names:
            return None
        vectors = [vector for size in (first, last) if (vector := self._vectorize_bound(size, counter, row_count))]
        return make_call(make_runtime_name("index_ragged"), *vectors) if len(vectors) == 2 else None

    def _vectorize_bound(self, bound: SymbolicSize, counter: str, row_count: SymbolicSize) -> Code | None:
        """Return `bound` for all values of the zero-based `counter`, or None if it has no simple vector form."""
        if bound.base is None or counter not in bound.base.names:
            return bound.code
        match bound.base.node:
            case ast.Name():
                return add_offset(make_call("np.arange", row_count.code), bound.offset)
            case ast.Call(args=[ast.Subscript(ast.Subscript(_, ast.Constant(str(array))), ast.Name())]):
                values = build_data_lookup(array)
                is_entire_array = len(self.input_data[array]) == row_count.value
                return add_offset(values if is_entire_array else values[: row_count.code], bound.offset)
        return None

    def _resolve_ragged_extent(self, array: str, axis: int) -> SymbolicSize | None:
        """Return the extent as the maximum index over ragged loops, whose last iterations may be empty."""
        for statement in self.definitions.get(array, ()):
            target = statement.syntax_node and statement.syntax_node.target
            if (
                not target
                or target.name != array
                or len(target.indices) <= axis
                or not (index_node := target.indices[axis])
            ):
                continue
            loop_nest = self.resolve_loops(
                statement.iterations, [*map(self.get_counter_name, statement.iterations.counters)]
            )
            index = loop_nest and self.resolve_size(index_node, loop_nest[1])
            if loop_nest and index and np.max(index.value) == (extent := self.graph.arrays[array].shape[axis]):
                code: Code = make_call("max", make_comprehension(index.code, loop_nest[0]))
                counter_names = [variable for variable, _ in loop_nest[0]]
                if str(index.base) in counter_names and (pair := self.resolve_ragged_pair(statement.iterations)):
                    code = add_offset(pair[counter_names.index(str(index.base))].call_method("max"), index.offset)
                variable = next((name for name, other in self.assignments.items() if other == code), None)
                variable = variable or self.name_allocator.allocate_name(to_identifier(f"max {index_node.span.text}"))
                self.assignments[variable] = code
                return SymbolicSize(make_name(variable), 0, extent)
        return None

    def get_counter_name(self, counter: str) -> str:
        if counter not in self.counter_names:
            self.counter_names[counter] = self.name_allocator.allocate_name(to_identifier(counter))
        return self.counter_names[counter]

    def is_data(self, array: str) -> bool:
        return array in self.input_data and not any(
            isinstance(statement, Deterministic) for statement in self.definitions.get(array, ())
        )

    def match_size(
        self, node: tree.Expr | None, expected_value: int, counters: Mapping[str, SymbolicSize] = {}
    ) -> SymbolicSize | None:
        """Return the symbolic size of `node` if it evaluates to `expected_value`."""
        size = self.resolve_size(node, counters)
        return size if size and size.value == expected_value else None

    def resolve_last_index(
        self, statement: Deterministic | Stochastic, node: tree.Expr | None, expected_value: int
    ) -> SymbolicSize | None:
        """Return the symbolic maximum of the index `node` of `statement`, if it evaluates to `expected_value`."""
        upper_bounds = {
            loop.counter: self.resolve_maximum(loop.iterable.last)
            for loop in statement.iterations.loops
            if isinstance(loop.iterable, tree.Range)
        }
        node = node.last if isinstance(node, tree.Range) else node
        if node is None or not all(
            upper_bounds.get(symbol) for symbol in find_referenced_names(node) & set(statement.iterations.counters)
        ):
            return None
        if any(
            isinstance(child, tree.Ref) and child.indices and find_referenced_names(child) & set(upper_bounds)
            for child in walk_tree(node)
        ):
            size = self.resolve_maximum(node)  # the last element of `first[i]` need not be the maximum
            return size if size and size.value == expected_value else None
        return self.match_size(
            node, expected_value, {counter: bound for counter, bound in upper_bounds.items() if bound}
        )

    def get_extent(self, array: str, axis: int) -> SymbolicSize:
        if (array, axis) not in self.extents:
            self.extents[array, axis] = self._resolve_extent(array, axis)
        return self.extents[array, axis]

    def _resolve_extent(self, array: str, axis: int) -> SymbolicSize:
        shape = self.graph.arrays[array].shape
        candidates = (
            [self.match_size(self.declared_extents[array][axis], shape[axis])]
            if self.declared_extents.get(array)
            else []
        )
        for statement in self.definitions.get(array, ()):
            if (
                statement.syntax_node
                and statement.syntax_node.target.name == array
                and len(statement.syntax_node.target.indices) > axis
            ):
                candidates.append(
                    self.resolve_last_index(statement, statement.syntax_node.target.indices[axis], shape[axis])
                )
        for size in sorted(candidates, key=lambda size: size in self.maxima.values()):
            if size and size.base:
                return size
        if array in self.input_data and not any(candidates):
            values = build_data_lookup(array)
            return SymbolicSize(
                build_subscript(values.get_attribute("shape"), [axis]) if axis else make_call("len", values),
                0,
                shape[axis],
            )
        if not any(candidates) and (source_array := self._find_shape_source(array)):
            return self.get_extent(source_array, axis)
        if not any(candidates) and (extent := self._resolve_signature_extent(array, axis)):
            return extent
        relations = (statement.syntax_node for statement in self.definitions.get(array, ()) if statement.syntax_node)
        nodes = [node for relation in relations for node in walk_tree(relation)]
        calls = [node for node in nodes if isinstance(node, tree.Call)]
        if (
            not any(candidates)
            and len(shape) == 1
            and (rep_match := next(self.match_rep_calls(calls, shape[axis]), None))
        ):
            return rep_match[1]
        ranges = (node for node in nodes if isinstance(node, tree.Range) and not find_referenced_names(node))
        is_source_literal = any(node.name == "c" for node in calls) or any(
            self.match_size(range_node.last, shape[axis]) for range_node in ranges
        )
        if not any(candidates) and not is_source_literal:
            if ragged_extent := self._resolve_ragged_extent(array, axis):
                return ragged_extent
            self.hardcoded_arrays.append(array)
        return SymbolicSize(None, shape[axis])

    def match_rep_calls(self, calls: Iterable[tree.Call], length: int) -> Iterator[tuple[float, SymbolicSize]]:
        """Yield the fill value and symbolic length of each call such as `rep(1, K)` that has `length` elements."""
        for node in calls:
            match node:
                case tree.Call("rep", (tree.Number(fill_value), count_node)) if size := self.match_size(
                    count_node, length
                ):
                    yield fill_value, size

    def _find_shape_source(self, array: str) -> str | None:
        """Return the array that determines the shape: `alpha` for `p ~ ddirch(alpha)` or `p <- sort(2 * alpha)`."""
        match self.definitions.get(array):
            case [Stochastic(distribution=distribution) as statement] if distribution.args:
                source = distribution.args[0]
            case [Deterministic(value=source) as statement]:
                pass
            case _:
                return None
        shape = self.graph.arrays[array].shape
        return next(_iter_shape_sources(source, shape), None) if statement.target.shape == shape else None

    def _resolve_signature_extent(self, array: str, axis: int) -> SymbolicSize | None:
        """Return the extent of `array` from the argument that has the same core dimension, as in `X %*% b`."""
        shape = self.graph.arrays[array].shape
        match self.definitions.get(array):
            case [Deterministic(value=value) as statement] if statement.target.shape == shape:
                calls = (node for node in walk_unfolded(value) if isinstance(node, Call) and node.shape == shape)
                for call in (call for call in calls if call.function.out_dims and not call.function.is_variadic):
                    for dims, arg in zip(call.function.arg_dims, call.args, strict=True):
                        name = next(_iter_shape_sources(arg, arg.shape), None)
                        if name and (dim := call.function.out_dims[axis]) in dims:
                            return self.get_extent(name, dims.index(dim))
        return None


def _iter_shape_sources(expr: Expr, shape: tuple[int, ...]) -> Iterator[str]:
    """Yield the names of the arrays that determine the `shape` of `expr`."""
    match expr:
        case Const(source_expr=Ref() | Call() as form):
            yield from _iter_shape_sources(form, shape)
        case Ref() if expr.shape == expr.extents == shape:
            yield expr.name
        case Call(function, args) if function.is_elementwise or function.name in LENGTH_PRESERVING_FUNCTIONS:
            for arg in args:
                yield from _iter_shape_sources(arg, shape)


def _combine_sizes(left: SymbolicSize, operator: str, right: SymbolicSize) -> SymbolicSize:
    if operator == "-":
        return left.subtract_size(right)
    if operator == "*":
        return SymbolicSize(left.code * right.code, 0, left.value * right.value)
    base = left.base + right.base if left.base and right.base else left.base or right.base
    return SymbolicSize(base, left.offset + right.offset, left.base_value + right.base_value)
