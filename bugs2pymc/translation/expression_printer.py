"""Print readable expressions, in which constants keep their formulas in terms of the data."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.codegen.axis_layout import (
    FULL_SLICE,
    AxisLayout,
    CodeValue,
    ValueKind,
    build_subscript,
    cast_to_float,
    collapse_constant_axes,
    find_varying_axes,
)
from bugs2pymc.codegen.function_body import NameAllocator, to_identifier
from bugs2pymc.codegen.printer import Printer
from bugs2pymc.codegen.sampled_model import is_literal
from bugs2pymc.codegen.selection import AxisIndex, Gather, Selection, build_selection, to_range, unravel_indices
from bugs2pymc.codegen.source_tree import CodeLine
from bugs2pymc.ir.expressions import ArrayAccess, Call, Const, Expr, LoopCounter, Ref, collect_accesses
from bugs2pymc.ir.graph import Graph, Potential, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library.code import CallCode, Code, make_call, make_literal, make_name
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import walk_tree
from bugs2pymc.translation import loops
from bugs2pymc.translation.inputs import collect_array_names, find_integer_arrays, partition_known_values, walk_unfolded
from bugs2pymc.translation.loops import LoopAxis
from bugs2pymc.translation.names import NameMap
from bugs2pymc.translation.sizes import SizeResolver, SymbolicSize, add_offset, build_data_lookup, find_data_keys

ARITHMETIC_OPERATORS = frozenset({"+", "-", "*", "/", "^", "pow", "neg"})
NUMPY_FUNCTIONS = frozenset({"log", "exp", "sqrt", "abs"})
REDUCTIONS = frozenset({"sum", "prod", "mean", "max", "min"})
# In characters. Longer code gets a temporary: a heuristic that trades extra variables against nesting depth.
MAX_EXPRESSION_LENGTH = 500
# In elements. A heuristic: a table of this size fits on about one line, and larger ones go to the data file.
MAX_INLINE_TABLE_SIZE = 12
# A heuristic limit on integer literals folded into an index offset, far below the limits of float64 and int64.
MAX_INDEX_OFFSET = 1e6
# A heuristic: integer values of this magnitude or more stay floats, so that their products do not overflow int64.
INTEGER_LITERAL_THRESHOLD = 1e5


class ExpressionPrinter(Printer, ABC):
    """`arrays` holds the tensor of each BUGS array, with the elements that the emitted code has defined so far."""

    def __init__(self, graph: Graph, program: tree.Program) -> None:
        super().__init__(graph)
        self.constants, self.input_data = partition_known_values(graph)
        self.names = NameMap(graph.arrays, self.body.name_allocator)
        self.sizes = SizeResolver(program, graph, self.input_data, self.names.python_names, self.body.name_allocator)
        self.integer_arrays = find_integer_arrays([*self.constants, *graph.statements])
        self.arrays: dict[str, CodeValue] = {}
        self.tables: dict[str, np.ndarray] = {}
        self.hardcoded_nodes: list[str] = []  # nodes whose code has numbers that are not in the BUGS source
        self.program_literals = {0, 1, np.inf} | {
            node.value for node in walk_tree(program) if isinstance(node, tree.Number)
        }
        self.placeholder_names: Collection[str] = ()  # the arrays that hold placeholder data
        # PyMC samples a discrete `scan` variable by Metropolis steps, which propose values outside its support.
        self.has_discrete_recurrence = any(
            isinstance(statement, Stochastic) and statement.distribution.family.is_discrete
            for component in schedule_statements(graph)
            if component.levels is not None
            for statement in component.statements
        )
        self.table_names = NameAllocator(graph.arrays)
        # For each array axis, the first loop over its full extent, which determines its dimension.
        self.axis_loops: dict[tuple[str, int], LoopAxis] = {}

        self.current_statement: Statement | None = None
        self.loop_axes: list[LoopAxis] | None = []  # None if the current iteration space is ragged
        self.counter_values: dict[str, object] = {}  # the current contents of each counter variable
        self.tensor_counters: set[str] = set()  # the counter variables that hold tensors, not NumPy arrays
        self.active_counter: str | None = None  # the counter of the Python loop being emitted
        # Syntax nodes of the current statement, used to recover expressions that the analysis folded to numbers.
        self.source_refs: dict[object, tree.Ref] = {}
        self.statement_literals: set[float] = set()
        self.statement_calls: list[tree.Call] = []

    # Iteration spaces

    @abstractmethod
    def emit_element_mask(self, array: str, flat_indices: np.ndarray) -> Code | None:
        """Return a Boolean tensor, computed from the data, that selects exactly `flat_indices` of `array`, or None."""

    def emit_loop_mask(self, statement: Statement, array: str, counters: list[str], rows: np.ndarray) -> Code | None:
        """Like `emit_element_mask` for the flat indices `rows`, if the loops of `statement` cover part of `array`."""
        ranges = loops.resolve_loop_ranges(statement, counters, self.sizes)
        if ranges is None or array not in self.input_data:
            return None
        is_missing = np.isnan(self.input_data[array])
        is_selected = is_missing == is_missing.flat[rows[0]]
        in_loops = np.zeros_like(is_selected)
        in_loops[tuple(slice(first.value - 1, last.value) for first, last in ranges)] = True
        if not np.array_equal(np.flatnonzero(is_selected & in_loops), np.sort(rows)) or is_selected[in_loops].all():
            return None
        mask = self.emit_element_mask(array, np.flatnonzero(is_selected))
        for axis, (first, last) in enumerate(ranges):
            outside = [slice((first + -1).code)] * (first.value > 1)
            outside += [slice(last.code, None)] * (last.value < is_missing.shape[axis])
            for part in outside:
                mask = mask and build_subscript(mask, [*[FULL_SLICE] * axis, part]).call_method(
                    "set", make_name("np.False_")
                )
        return mask

    def set_statement(self, statement: Statement) -> None:
        self.current_statement = statement
        nodes = list(walk_tree(statement.syntax_node)) if statement.syntax_node else []
        self.source_refs = {node.span: node for node in nodes if isinstance(node, tree.Ref)}
        self.statement_literals = {node.value for node in nodes if isinstance(node, tree.Number)}
        self.statement_calls = [node for node in nodes if isinstance(node, tree.Call)]

    @contextmanager
    def use_grid(self, statement: Statement, layout: AxisLayout) -> Iterator[None]:
        """Print `statement`, whose rows form a grid, in `layout`."""
        self.set_statement(statement)
        self.loop_axes = loops.find_grid_axes(layout, self.sizes, require_symbolic=False)
        with self.use_layout(layout):
            yield

    def choose_layout(self, statement: Statement) -> tuple[Statement, AxisLayout]:
        """Choose the layout of `statement`. For ragged loops, emit a zero-based array for each counter."""
        self.set_statement(statement)
        layout = AxisLayout.from_statement(statement)
        self.loop_axes = loops.find_grid_axes(layout, self.sizes, require_symbolic=True)
        if self.loop_axes is not None:
            return statement, layout
        counters = list(statement.iterations.counters)
        code: Code | None = None
        elements = loops.match_array_elements(statement, self.graph)
        if elements and (
            mask := self.emit_element_mask(elements[0], elements[2]) or self.emit_loop_mask(statement, *elements)
        ):
            statement, counters = statement.select_rows(np.argsort(elements[2])), elements[1]
            code = make_call("pt.nonzero" if len(counters) > 1 else "pt.flatnonzero", mask)
        elif (
            not self.has_filtered_rows(statement)
            and (axes := loops.find_grid_axes(layout, self.sizes, require_symbolic=False)) is not None
        ):
            self.loop_axes = axes
            return statement, layout
        variables = tuple(map(self.sizes.get_counter_name, counters))
        columns = np.array([statement.iterations.counters[counter] for counter in counters]) - 1
        counter_state = (variables, columns.tobytes(), code)
        if variables and any(self.counter_values.get(variable) != counter_state for variable in variables):
            self.tensor_counters = (
                self.tensor_counters | set(variables) if code else self.tensor_counters - set(variables)
            )
            code = code or loops.match_ragged_loops(statement, self.sizes, variables)
            code = code or self.store_table(columns if len(columns) > 1 else columns[0], "rows")
            self.body.lines.append(CodeLine(variables, code, trailing_comment="from 0"))
            self.counter_values |= dict.fromkeys(variables, counter_state)
        self.current_statement = statement
        return statement, AxisLayout.create_flat(statement.iterations)

    def has_filtered_rows(self, statement: Statement) -> bool:
        """Return whether the rows are those of the loops where the target is missing, or where it is not."""
        variables = [*map(self.sizes.get_counter_name, statement.iterations.counters)]
        code = loops.match_ragged_loops(statement, self.sizes, variables)
        return code is not None and code.contains_call("np.isnan")

    def emit_extents(self) -> Sequence[Code]:
        if self.loop_axes is not None and len(self.loop_axes) == len(self.layout.counters) == len(self.layout.axes):
            return [axis.length for axis in self.loop_axes]
        if self.has_counter_arrays():
            variable = self.sizes.get_counter_name(next(iter(self.layout.iteration_space.counters)))
            is_tensor = variable in self.tensor_counters
            return [make_name(f"{variable}.size") if is_tensor else make_call("len", make_name(variable))]
        return super().emit_extents()

    def is_statement_layout(self) -> bool:
        """Return whether the layout is the one from `choose_layout`. The steps of a recurrence use other layouts."""
        return self.current_statement is not None and self.layout.iteration_space is self.current_statement.iterations

    def has_counter_arrays(self) -> bool:
        return self.is_statement_layout() and self.loop_axes is None and bool(self.layout.iteration_space.counters)

    def emit_counter(self, const: Const, counter: str, offset: int) -> CodeValue | None:
        """Emit `counter + offset`, or return None if `const` came from another statement's counter of that name."""
        column = self.layout.iteration_space.counters.get(counter)
        if not self.is_statement_layout() or column is None or (column != const.value).any():
            return None
        if self.loop_axes is None:
            variable = self.sizes.get_counter_name(counter)
            kind = ValueKind.TENSOR if variable in self.tensor_counters else ValueKind.ARRAY
            return CodeValue(add_offset(make_name(variable), 1 + offset), (0,), kind=kind, is_integer=True)
        if counter == self.active_counter:
            return CodeValue(
                add_offset(make_name(self.sizes.get_counter_name(counter)), offset),
                kind=ValueKind.NUMBER,
                is_integer=True,
            )
        if counter not in self.layout.counters:
            return CodeValue(make_literal(int(column[0]) + offset), kind=ValueKind.NUMBER, is_integer=True)
        label, variable = self.layout.counters.index(counter), self.sizes.get_counter_name(counter)
        values = self.loop_axes[label].values
        if self.counter_values.get(variable) != values:
            self.body.add_assignment(variable, values)
            self.counter_values[variable] = values
        return CodeValue(add_offset(make_name(variable), offset), (label,), kind=ValueKind.ARRAY, is_integer=True)

    # Constants

    def get_target_name(self) -> str | None:
        """Return the name of the array or potential that the current statement defines."""
        if self.current_statement is None:
            return None
        return (
            self.current_statement.name
            if isinstance(self.current_statement, Potential)
            else self.current_statement.target.name
        )

    def store_table(self, values: np.ndarray, name_hint: str) -> Code:
        """Return code for `values` as a NumPy array: inline if small, otherwise read from the data file."""
        target_name = self.get_target_name()
        if values.size <= MAX_INLINE_TABLE_SIZE and values.ndim <= 2:
            has_vector_literal = any(node.name == "c" for node in self.statement_calls)
            if target_name and not (
                has_vector_literal and all({abs(x), x + 1} & self.statement_literals for x in values.ravel().tolist())
            ):
                self.hardcoded_nodes.append(target_name)
            return make_call("np.array", values.tolist())
        if target_name:
            name_hint = f"{target_name} {name_hint}"
        matching_keys = (
            key for key, table in self.tables.items() if table.dtype == values.dtype and np.array_equal(table, values)
        )
        key = next(matching_keys, None) or self.table_names.allocate_name(to_identifier(name_hint))
        self.tables[key] = values
        return (
            build_data_lookup(key).call_method("astype", make_name("int"))
            if values.dtype.kind == "i"
            else build_data_lookup(key)
        )

    def emit_table(self, values: np.ndarray, name_hint: str) -> Code:
        code = self.store_table(values, name_hint)
        keys = find_data_keys([code])
        return self.body.share_code(code, keys.pop()) if keys and values.dtype.kind == "i" else code

    def emit_table_tensor(self, values: np.ndarray, name_hint: str) -> Code:
        return self.to_tensor(CodeValue(self.store_table(values, name_hint), kind=ValueKind.ARRAY)).code

    def emit_constant(self, const: Const) -> CodeValue:
        return self.emit_offset_constant(const, 0)

    def emit_offset_constant(self, const: Const, offset: int) -> CodeValue:
        """Emit `const + offset`, combining offsets so that `t - 1 - 1` becomes `t - 2`."""
        form = const.source_expr
        if isinstance(form, LoopCounter) and (counter := self.emit_counter(const, form.name, offset)):
            return counter
        if isinstance(form, Call) and form.function.name in ("+", "-") and not is_literal(const):
            left, right = form.args
            if isinstance(left, Const) and isinstance(right, Const) and _is_small_integer(right):
                return self.emit_offset_constant(
                    left, offset + int(right.value[0]) * (1 if form.function.name == "+" else -1)
                )
        if form is None or isinstance(form, LoopCounter) or (is_literal(const) and not _is_arithmetic(const)):
            return self.emit_numeric_constant(const.value + offset, const.shape)
        value = self.emit_expression(form)
        return replace(value, code=add_offset(value.code, offset))

    def emit_numeric_constant(self, values: np.ndarray, shape: tuple[int, ...]) -> CodeValue:
        rank = len(self.layout.axes)
        table = collapse_constant_axes(self.layout.reshape_rows(values), rank)
        axes = tuple(axis for axis in find_varying_axes(table) if axis < rank)
        if not axes and not shape:
            if length := self.match_length_call(table.item()):
                return CodeValue(length.code, kind=ValueKind.NUMBER, is_integer=True)
            code = _format_number(number := table.item())
            if (target_name := self.get_target_name()) and not {abs(number), number + 1} & self.program_literals:
                self.hardcoded_nodes.append(target_name)
            return CodeValue(code, kind=ValueKind.NUMBER, is_integer=isinstance(code.value, int))
        table = table.reshape([table.shape[axis] for axis in axes] + list(shape)).astype(float)
        for fill_value, length in (
            self.sizes.match_rep_calls(self.statement_calls, table.size) if not axes and len(shape) == 1 else ()
        ):
            if (table == fill_value).all():
                return CodeValue(make_call("np.full", length.code, float(fill_value)), axes, shape, ValueKind.ARRAY)
        return CodeValue(self.store_table(table, "table"), axes, shape, ValueKind.ARRAY)

    def match_length_call(self, number: float) -> SymbolicSize | None:
        """Return the `length(y)` call of the current statement that was folded to `number`, or None."""
        if number in self.statement_literals:
            return None
        lengths = (node for node in self.statement_calls if node.name == "length" and number % 1 == 0)
        return next(filter(None, (self.sizes.match_size(node, int(number)) for node in lengths)), None)

    def to_tensor(self, value: CodeValue) -> CodeValue:
        code = value.code
        if value.kind is not ValueKind.ARRAY or value.is_integer:
            return super().to_tensor(value)
        array_code = code.args[0] if isinstance(code, CallCode) and code.callee.text == "np.array" else code
        return replace(value, code=make_call("pt.as_tensor", array_code), kind=ValueKind.TENSOR)

    def emit_reduction(self, function: str, arg: CodeValue) -> CodeValue | None:
        """Emit `pt.sum(x)` or `pt.sum(x, axis=0)` and the like, without a redundant ravel or transpose of `arg`."""
        code, is_integer = (arg if function == "sum" else cast_to_float(arg)).code, function == "sum" and arg.is_integer
        match code.node:
            case ast.Attribute(operand, "T") if arg.axes:
                code = Code(operand, code.dependencies)
            case _ if arg.axes:
                return None
            case ast.Call(ast.Attribute(operand, "ravel")):
                code = Code(operand, code.dependencies)
        if len(arg.axes) > 1:
            return None
        return CodeValue(
            make_call(f"pt.{function}", code, **({"axis": 0} if arg.axes else {})), arg.axes, is_integer=is_integer
        )

    def emit_call(self, expr: Call) -> CodeValue:
        if expr.function.name == "+" and (subtrahend := _match_negated_product(expr.args[1])):
            return self.emit_expression(build_call("-", expr.args[0], subtrahend))
        args, function = [self.emit_expression(arg) for arg in expr.args], expr.function.name
        if function == "equals" and all(arg.is_integer for arg in args):
            return (
                self.emit_expression(build_call("==", *expr.args))
                if collect_accesses(expr)
                else super().emit_call(expr)
            )
        if function == "c" and not any(arg.axes for arg in args):
            return CodeValue(
                make_call("pt.concatenate", [cast_to_float(self.to_tensor(arg)).code for arg in args]), (), expr.shape
            )
        if function in REDUCTIONS and (reduced_value := self.emit_reduction(function, args[0])):
            return reduced_value
        if any(arg.kind is ValueKind.TENSOR for arg in args) or function not in ARITHMETIC_OPERATORS | NUMPY_FUNCTIONS:
            return super().emit_call(expr)
        kind = ValueKind.NUMBER if all(arg.kind is ValueKind.NUMBER for arg in args) else ValueKind.ARRAY
        if function in NUMPY_FUNCTIONS:
            return replace(args[0], code=make_call(f"np.{function}", args[0].code), is_integer=False)
        return replace(super().emit_call(expr), kind=kind)

    def prepare_operands(self, expr: Call, args: list[CodeValue]) -> list[CodeValue]:
        if expr.function.name in ARITHMETIC_OPERATORS or (
            expr.function.is_elementwise and any(a.kind is ValueKind.TENSOR for a in args)
        ):
            return args
        return [self.to_tensor(arg) for arg in args]

    def emit_argument(self, expr: Expr) -> CodeValue:
        value = self.emit_expression(expr)
        return self.to_tensor(value) if value.kind is ValueKind.ARRAY else value

    def broadcast_to_layout(self, value: CodeValue) -> CodeValue:
        if value.kind is ValueKind.NUMBER and self.layout.axes:
            extents = self.emit_extents()
            shape = extents[0] if len(extents) == 1 else make_literal(tuple(extents))
            return CodeValue(make_call("pt.full", shape, value.code, dtype=make_name("float")), self.layout.axes)
        return super().broadcast_to_layout(value)

    def bind_temporary(self, value: CodeValue, expr: Expr) -> CodeValue:
        if len(value.code.text) <= MAX_EXPRESSION_LENGTH:
            return value
        return replace(value, code=self.body.add_assignment(self.body.name_allocator.allocate_name("part"), value.code))

    # Array accesses

    def emit_access(self, access: ArrayAccess) -> CodeValue:
        if access.name in self.sizes.variables:
            return CodeValue(make_name(self.sizes.variables[access.name]), kind=ValueKind.NUMBER, is_integer=True)
        source = self.get_array(access.name)
        if isinstance(access, Ref):
            return self.emit_subscript(source, access)
        if not self.graph.arrays[access.name].shape:
            return self.emit_take(source, np.zeros(access.shape, int)) if access.shape else source
        return self.apply_selection(source, self.build_access_selection(access), access.shape)

    def get_array(self, array: str) -> CodeValue:
        return self.arrays[array]

    def build_access_selection(self, access: ArrayAccess) -> Selection:
        shape = self.graph.arrays[access.name].shape
        if isinstance(access, Ref):
            return build_selection([self.build_index(access, axis) for axis in range(len(access.indices))], shape)
        tables = unravel_indices(self.layout.reshape_rows(access.flat_indices), shape, len(self.layout.axes))
        return build_selection(
            [
                replace(self.build_constant_index(table), emit_stop=partial(self.emit_slice_stop, None))
                for table in tables
            ],
            shape,
        )

    def emit_gather(self, table: np.ndarray) -> Gather:
        for counter, column in (
            self.layout.iteration_space.counters.items()
            if self.has_counter_arrays() and find_varying_axes(table) == (0,)
            else ()
        ):
            offsets = table.ravel() - column
            if (offsets == offsets[0]).all() and (value := self.emit_counter(Const(column), counter, int(offsets[0]))):
                return Gather(value.code, value.axes)
        return super().emit_gather(table)

    def build_index(self, ref: Ref, axis: int) -> AxisIndex:
        index = ref.indices[axis]
        if not isinstance(index, Const):
            return super().build_index(ref, axis)
        counter_names = {
            child.source_expr.name
            for child in walk_unfolded(index)
            if isinstance(child, Const) and isinstance(child.source_expr, LoopCounter)
        }
        emit_symbolic = partial(self.emit_symbolic_index, ref, axis)
        # A regular pattern in the data is coincidental: the source must also be valid for other data.
        if index.source_expr is not None and (
            collect_array_names(index)
            or (counter_names and self.has_counter_arrays())
            or self.active_counter in counter_names
        ):
            return AxisIndex(None, emit_symbolic)
        table = self.compute_index_table(ref, axis)
        index_range = to_range(table)
        if (
            index_range
            and len(index_range) == ref.extents[axis]
            and find_varying_axes(table)[0] < len(self.layout.axes)
        ):
            loop = (
                self.loop_axes[find_varying_axes(table)[0]] if self.loop_axes and self.is_statement_layout() else None
            )
            if loop and loop.first == SymbolicSize(None, 1) and isinstance(index.source_expr, LoopCounter):
                self.axis_loops.setdefault((ref.name, axis), loop)
        node = self.source_refs.get(ref.span)
        index_node = node.indices[axis] if node and len(node.indices) > axis else None
        has_unknown_extent = ref.name in self.placeholder_names and isinstance(index_node, tree.Range)
        return AxisIndex(
            table,
            emit_symbolic if counter_names else partial(self.emit_gather, table),
            partial(self.emit_slice_stop, index_node),
            has_unknown_extent,
        )

    def emit_symbolic_index(self, ref: Ref, axis: int) -> Gather:
        index = ref.indices[axis]
        assert isinstance(index, Const)
        value = self.cast_to_integer(index, self.emit_offset_constant(index, -1))
        core_label = len(self.layout.axes) + sum(bool(earlier_index.shape) for earlier_index in ref.indices[:axis])
        return Gather(value.code, value.axes + (core_label,) * len(value.shape))

    def cast_to_integer(self, expr: Expr, value: CodeValue) -> CodeValue:
        if value.is_integer:
            return value
        # A quotient or a root may be slightly below the intended integer, so round before truncating.
        needs_rounding = any(
            isinstance(node, Call) and node.function.integrality == "never" for node in walk_unfolded(expr)
        )
        code = (
            make_call("pt.round" if value.kind is ValueKind.TENSOR else "np.round", value.code)
            if needs_rounding
            else value.code
        )
        code = (
            make_call("int", code) if value.kind is ValueKind.NUMBER else code.call_method("astype", make_name("int"))
        )
        return replace(value, code=code, is_integer=True)

    def emit_slice_stop(self, index_node: tree.Expr | None, label: int, stop: int) -> Code:
        """Emit the slice `stop` in terms of the range `index_node` or the loop on axis `label`."""
        if isinstance(index_node, tree.Range) and (size := self.sizes.match_size(index_node.last, stop)):
            return size.code
        if self.is_statement_layout() and self.loop_axes and label < len(self.loop_axes):
            last = self.loop_axes[label].last
            return (last + (stop - last.value)).code
        return make_literal(stop)

    def emit_random_index(self, index: Expr, extent: int) -> Gather:
        minimum, maximum = compute_value_range(index, self.graph, categorical_only=True)
        if minimum < 1 or maximum > extent or self.has_discrete_recurrence:
            return super().emit_random_index(index, extent)
        offset = -1
        if isinstance(index, Call) and index.function.name == "+":
            for constant, operand in (index.args, index.args[::-1]):
                if isinstance(constant, Const) and _is_small_integer(constant):
                    index, offset = operand, int(constant.value[0]) - 1
        value = self.emit_expression(index)
        code = value.code if value.is_integer else value.code.call_method("astype", make_name("int"))
        return Gather(add_offset(code, offset), value.axes)


def _match_negated_product(expr: Expr) -> Expr | None:
    """Return `2 * x` if `expr` is a product such as `-2 * x` with a negative literal factor."""
    match expr:
        case Call(function, (Const(value, None), factor)) if function.name == "*" and value.size == 1 and value < 0:
            return replace(expr, args=(Const(-value), factor))
    return None


def _is_small_integer(const: Const) -> bool:
    return (
        const.source_expr is None
        and const.value.shape == (1,)
        and const.value[0] % 1 == 0
        and abs(const.value[0]) < MAX_INDEX_OFFSET
    )


def _is_arithmetic(const: Const) -> bool:
    """Return whether Python and NumPy can evaluate the formula of `const` without raising."""
    return all(
        node.value.shape == (1,) and np.isfinite(node.value[0])
        if isinstance(node, Const)
        else isinstance(node, Call) and node.function.name in ARITHMETIC_OPERATORS | NUMPY_FUNCTIONS
        for node in walk_unfolded(const)
    )


def _format_number(number: float) -> Code:
    """Return a literal for `number`, without a decimal point if it is a small integer."""
    return make_literal(int(number) if abs(number) < INTEGER_LITERAL_THRESHOLD and number % 1 == 0 else number)
