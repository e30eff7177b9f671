"""Print IR statements and expressions as PyTensor code. Subclasses define how constants and arrays are stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from bugs2pymc import library
from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.codegen.axis_layout import (
    SCALAR_LAYOUT,
    AxisLabels,
    AxisLayout,
    CodeValue,
    ValueKind,
    align_axes,
    cast_to_float,
    collapse_constant_axes,
    find_varying_axes,
    insert_axes,
    merge_labels,
    transpose_axes,
)
from bugs2pymc.codegen.function_body import FunctionBody
from bugs2pymc.codegen.selection import AxisIndex, Gather, Selection, build_selection, to_range, unravel_indices
from bugs2pymc.ir.expressions import (
    ArrayAccess,
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    Ref,
    Take,
)
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Statement, Stochastic
from bugs2pymc.library.code import CallCode, Code, make_call, make_literal, make_name

# Functions that return an integer tensor when every argument is an integer.
INTEGER_PRESERVING_FUNCTIONS = frozenset({"+", "-", "*", "neg", "sum"})


class Printer(ABC):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.body = FunctionBody(library.get_runtime_names())
        self.layout = SCALAR_LAYOUT
        self.value_cache: dict[Expr, CodeValue] = {}

    @abstractmethod
    def emit_constant(self, const: Const) -> CodeValue: ...

    @abstractmethod
    def emit_access(self, access: ArrayAccess) -> CodeValue: ...

    @abstractmethod
    def emit_table(self, values: np.ndarray, name_hint: str) -> Code:
        """Return code for `values`, stored outside the source, as a tensor or a NumPy array."""

    def emit_table_tensor(self, values: np.ndarray, name_hint: str) -> Code:
        return self.emit_table(values, name_hint)

    @abstractmethod
    def bind_temporary(self, value: CodeValue, expr: Expr) -> CodeValue:
        """Return `value`, assigned to a temporary variable if `expr` warrants one."""

    @abstractmethod
    def emit_deterministic(self, statement: Deterministic, value: CodeValue) -> None: ...

    @abstractmethod
    def emit_stochastic(self, statement: Stochastic) -> None: ...

    @abstractmethod
    def emit_potential(self, statement: Potential, value: CodeValue) -> None: ...

    @abstractmethod
    def emit_comment(self, statement: Statement) -> None:
        """Emit the comment that precedes `statement`."""

    def choose_layout(self, statement: Statement) -> tuple[Statement, AxisLayout]:
        """Return `statement`, possibly with its rows reordered, and the layout in which to print it."""
        return statement, AxisLayout.from_statement(statement)

    def emit_extents(self) -> Sequence[Code]:
        return [make_literal(extent) for extent in self.layout.extents]

    @contextmanager
    def use_layout(self, layout: AxisLayout) -> Iterator[None]:
        saved_state = self.layout, self.value_cache
        self.layout, self.value_cache = layout, {}
        yield
        self.layout, self.value_cache = saved_state

    def emit_statement(self, statement: Statement) -> None:
        self.emit_comment(statement)
        statement, layout = self.choose_layout(statement)
        with self.use_layout(layout):
            match statement:
                case Deterministic():
                    self.emit_deterministic(statement, self.emit_expression(statement.value))
                case Stochastic():
                    self.emit_stochastic(statement)
                case Potential():
                    self.emit_potential(statement, self.emit_expression(statement.value))

    # Expressions

    def emit_expression(self, expr: Expr) -> CodeValue:
        if expr not in self.value_cache:
            self.value_cache[expr] = self.bind_temporary(self.dispatch_expression(expr), expr)
        return self.value_cache[expr]

    def dispatch_expression(self, expr: Expr) -> CodeValue:
        match expr:
            case Const():
                return self.emit_constant(expr)
            case Ref() | FlatAccess():
                return self.emit_access(expr)
            case Call():
                return self.emit_call(expr)
            case Take():
                return self.emit_take(self.emit_expression(expr.arg), expr.gather_indices)
            case LogDensity():
                return self.emit_log_density(expr)
            case LogMass(distribution):
                axes = self.collect_batch_axes(distribution.operands)
                args, lower, upper = self.emit_arguments_and_bounds(distribution, axes)
                return CodeValue(distribution.family.emit_log_mass(lower, upper, args), axes)

    def collect_batch_axes(self, exprs: Sequence[Expr]) -> AxisLabels:
        return merge_labels([self.emit_expression(expr).axes for expr in exprs])

    def emit_call(self, expr: Call) -> CodeValue:
        function, args = expr.function, [self.emit_expression(arg) for arg in expr.args]
        axes = merge_labels([arg.axes for arg in args])
        is_integer = all(arg.is_integer for arg in args)
        if function.name == "inprod" and not (args[0].axes and args[1].axes):
            matrix, vector = sorted(map(self.to_tensor, args), key=lambda arg: not arg.axes)
            return CodeValue(matrix.code @ vector.code, axes, is_integer=is_integer)
        if function.name in ("^", "pow"):
            args[0] = cast_to_float(args[0])
        elif is_integer and function.integrality == "if_args" and function.name not in INTEGER_PRESERVING_FUNCTIONS:
            args = [cast_to_float(arg) for arg in args]
        rank = len(expr.shape) if function.is_elementwise else None
        code = function.emitter(*(align_axes(arg, axes, rank) for arg in self.prepare_operands(expr, args)))
        return CodeValue(
            code, axes, expr.shape, is_integer=is_integer and function.name in INTEGER_PRESERVING_FUNCTIONS
        )

    def prepare_operands(self, expr: Call, args: list[CodeValue]) -> list[CodeValue]:
        """Convert `args` as needed for the result of `expr` to be a tensor."""
        if expr.function.is_elementwise and any(arg.kind is ValueKind.TENSOR for arg in args):
            return args
        return [self.to_tensor(arg) for arg in args]

    def to_tensor(self, value: CodeValue) -> CodeValue:
        if value.kind is ValueKind.TENSOR:
            return value
        code = make_call("pt.constant", value.code, dtype=make_name("float"))
        return replace(value, code=code, kind=ValueKind.TENSOR, is_integer=False)

    def emit_argument(self, expr: Expr) -> CodeValue:
        """Emit `expr` as a parameter, bound or value of a distribution."""
        return cast_to_float(self.emit_expression(expr))

    def emit_arguments_and_bounds(
        self, distribution: DistributionCall, axes: AxisLabels
    ) -> tuple[list[Code], Code | None, Code | None]:
        rank = len(distribution.family.out_dims)
        lower, upper = (
            None if bound is None else align_axes(self.emit_argument(bound), axes, rank)
            for bound in (distribution.lower, distribution.upper)
        )
        return [align_axes(self.emit_argument(arg), axes) for arg in distribution.args], lower, upper

    def emit_log_density(self, expr: LogDensity) -> CodeValue:
        distribution, axes = expr.distribution, self.collect_batch_axes([*expr.distribution.operands, expr.value])
        args, lower, upper = self.emit_arguments_and_bounds(distribution, axes)
        value = align_axes(self.to_tensor(self.emit_argument(expr.value)), axes)
        density = distribution.family.emit_log_density(value, args)
        if not distribution.is_bounded:
            return CodeValue(density, axes)
        if distribution.is_normalized:
            density = density - distribution.family.emit_log_mass(lower, upper, args)
        conditions = [
            make_call(comparison, value, bound)
            for comparison, bound in (("pt.ge", lower), ("pt.le", upper))
            if bound is not None
        ]
        in_bounds = conditions[0] if len(conditions) == 1 else make_call("pt.and_", *conditions)
        if rank := len(expr.value.shape):
            in_bounds = make_call("pt.all", in_bounds, axis=make_literal(tuple(range(-rank, 0))))
        return CodeValue(make_call("pt.where", in_bounds, density, make_literal(-np.inf)), axes)

    def emit_declaration(self, distribution: DistributionCall, axes: AxisLabels) -> CallCode:
        """Emit the call, without a name, that declares a variable of `distribution` over the batch `axes`."""
        args, lower, upper = self.emit_arguments_and_bounds(distribution, axes)
        return distribution.family.emit_declaration(args, lower, upper, distribution.is_normalized)

    def emit_random_variable(self, statement: Stochastic, label: str, **keywords: Code) -> Code:
        return self.emit_declaration(statement.distribution, self.layout.axes).add_arguments(label, **keywords)

    def broadcast_to_layout(self, value: CodeValue) -> CodeValue:
        """Broadcast `value` to every batch axis of the current layout."""
        if value.axes == self.layout.axes:
            return value
        shape = make_literal((*self.emit_extents(), *value.shape))
        code = make_call("pt.broadcast_to", align_axes(self.to_tensor(value), self.layout.axes), shape)
        return CodeValue(
            code, self.layout.axes, value.shape, is_integer=value.is_integer and value.kind is ValueKind.TENSOR
        )

    # Subscripts

    def emit_take(self, arg: CodeValue, indices: np.ndarray) -> CodeValue:
        batch_shape = [self.emit_extents()[axis] for axis in arg.axes]
        element_indices = np.arange(prod(arg.shape)).reshape(arg.shape)
        rank = len(self.layout.axes)
        labels = arg.axes + tuple(range(rank, rank + len(arg.shape)))
        code = self.to_tensor(arg).code if arg.kind is ValueKind.NUMBER else arg.code
        if not arg.shape and indices.size == 1:
            expanded_code = insert_axes(code, labels, labels + tuple(range(-indices.ndim, 0)), include_leading=True)
            return replace(
                arg,
                code=expanded_code,
                shape=indices.shape,
                kind=ValueKind.TENSOR if arg.kind is ValueKind.NUMBER else arg.kind,
            )
        if len(arg.shape) > 1 and indices.ndim == 1:
            column_major_labels = arg.axes + labels[len(batch_shape) :][::-1]
            for order, flat_order in (
                (labels, element_indices.ravel()),
                (column_major_labels, element_indices.T.ravel()),
            ):
                if np.array_equal(indices, flat_order):
                    code = transpose_axes(code, labels, order)
                    code = (
                        code.call_method("reshape", make_literal((*batch_shape, flat_order.size)))
                        if batch_shape
                        else code.call_method("ravel")
                    )
                    return replace(arg, code=code, shape=indices.shape)
        shape = tuple(self.layout.extents[axis] for axis in arg.axes) + arg.shape
        flat_indices = self.layout.reshape_rows(indices[None])
        tables = [
            np.arange(extent).reshape([-1 if k == axis else 1 for k in range(flat_indices.ndim)])
            for axis, extent in zip(arg.axes, shape, strict=False)
        ]
        if not arg.shape:
            code, shape = insert_axes(code, labels, (*labels, -1), include_leading=True), (*shape, 1)
        tables += unravel_indices(flat_indices, arg.shape or (1,), rank)
        source = self.to_tensor(
            replace(arg, code=code, kind=ValueKind.TENSOR if arg.kind is ValueKind.NUMBER else arg.kind)
        )
        return self.apply_selection(
            source, build_selection([self.build_constant_index(table) for table in tables], shape), indices.shape
        )

    def build_constant_index(self, table: np.ndarray) -> AxisIndex:
        return AxisIndex(table, partial(self.emit_gather, table))

    def emit_gather(self, table: np.ndarray) -> Gather:
        index_range = to_range(table)
        if index_range and index_range.step == 1:
            return Gather(
                make_call("np.arange", make_literal(index_range.start), make_literal(index_range.stop)),
                find_varying_axes(table),
            )
        return Gather(self.emit_table(table.squeeze(), "index"), find_varying_axes(table))

    def apply_selection(self, source: CodeValue, selection: Selection, shape: tuple[int, ...]) -> CodeValue:
        labels, rank = tuple(sorted(selection.labels)), len(self.layout.axes)
        axes = tuple(label for label in labels if label < rank)
        code = insert_axes(
            selection.apply_to(source.code), labels, axes + tuple(range(rank, rank + len(shape))), include_leading=True
        )
        return replace(source, code=code, axes=axes, shape=shape)

    def compute_index_table(self, ref: Ref, axis: int) -> np.ndarray:
        """Return the constant index of `ref` on `axis` as a zero-based table with one axis per label."""
        index = ref.indices[axis]
        assert isinstance(index, Const)
        core_shape = [1] * len(ref.shape)
        if index.shape:
            core_shape[sum(bool(earlier_index.shape) for earlier_index in ref.indices[:axis])] = index.shape[0]
        table = collapse_constant_axes(
            self.layout.reshape_rows(index.value.reshape(len(index.value), *core_shape)), len(self.layout.axes)
        )
        return table.astype(np.intp) - 1

    def build_index(self, ref: Ref, axis: int) -> AxisIndex:
        if isinstance(ref.indices[axis], Const):
            return self.build_constant_index(self.compute_index_table(ref, axis))
        return AxisIndex(None, partial(self.emit_random_index, ref.indices[axis], ref.extents[axis]))

    def emit_random_index(self, index: Expr, extent: int) -> Gather:
        """Emit `index` clipped to 1..`extent`, since a sampler may propose any value."""
        value = self.emit_expression(index)
        code = (
            value.code
            if value.is_integer
            else make_call("pt.round", value.code).call_method("astype", make_name("int"))
        )
        return Gather(make_call("pt.clip", code, make_literal(1), make_literal(extent)) - make_literal(1), value.axes)

    def emit_subscript(self, source: CodeValue, ref: Ref) -> CodeValue:
        """Index `source`, a tensor of the entire array, by `ref`. An out-of-bounds random index yields NaN."""
        indices = [self.build_index(ref, axis) for axis in range(len(ref.indices))]
        value = self.apply_selection(source, build_selection(indices, ref.extents), ref.shape)
        for axis in ref.random_axes:
            minimum, maximum = compute_value_range(ref.indices[axis], self.graph)
            if minimum < 1 or maximum > ref.extents[axis]:
                index = align_axes(self.emit_expression(ref.indices[axis]), value.axes, len(ref.shape))
                in_bounds = make_call(
                    "pt.and_",
                    make_call("pt.ge", index, make_literal(1)),
                    make_call("pt.le", index, make_literal(ref.extents[axis])),
                )
                value = CodeValue(
                    make_call("pt.where", in_bounds, cast_to_float(value).code, make_name("np.nan")),
                    value.axes,
                    ref.shape,
                )
        return value
