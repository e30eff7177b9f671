"""Builds LLVM IR as text, with operators on values and context managers for control flow."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

type Number = Value | float


def format_vector_type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _make_arithmetic_operator(
    float_opcode: str, integer_opcode: str, swap: bool = False
) -> Callable[["Value", Number], "Value"]:
    def emit_operation(self: "Value", other: Number) -> "Value":
        a, b = (self.coerce_operand(other), self) if swap else (self, self.coerce_operand(other))
        return self.emit_instruction(f"{float_opcode if self.kind == 'double' else integer_opcode} {a}, {b.name}")

    return emit_operation


def _make_comparison_operator(float_predicate: str, integer_predicate: str) -> Callable[["Value", Number], "Value"]:
    def emit_comparison(self: "Value", other: Number) -> "Value":
        opcode = f"fcmp {float_predicate}" if self.kind == "double" else f"icmp {integer_predicate}"
        return self.emit_instruction(f"{opcode} {self}, {self.coerce_operand(other).name}", "i1")

    return emit_comparison


class Value:
    """A scalar or vector SSA value. Adding an integer to a pointer advances it by that many doubles."""

    __slots__ = ("function", "kind", "lanes", "name", "type")

    def __init__(self, function: "Function", name: str, kind: str, lanes: int = 1) -> None:
        self.function, self.name, self.kind, self.lanes = function, name, kind, lanes
        self.type = format_vector_type(kind, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def emit_instruction(self, instruction: str, kind: str | None = None) -> "Value":
        return self.function.emit_value(instruction, kind or self.kind, self.lanes)

    def coerce_operand(self, number: Number) -> "Value":
        return number if isinstance(number, Value) else self.function.make_constant(number, self.kind, self.lanes)

    def __add__(self, other: Number) -> "Value":
        if self.kind == "ptr":
            return self.offset_pointer(other)
        return _make_arithmetic_operator("fadd", "add")(self, other)

    __radd__ = __add__
    __sub__, __rsub__ = _make_arithmetic_operator("fsub", "sub"), _make_arithmetic_operator("fsub", "sub", swap=True)
    __mul__ = __rmul__ = _make_arithmetic_operator("fmul", "mul")
    __truediv__, __rtruediv__ = (
        _make_arithmetic_operator("fdiv", "sdiv"),
        _make_arithmetic_operator("fdiv", "sdiv", swap=True),
    )
    __and__, __or__, __xor__ = (
        _make_arithmetic_operator("", "and"),
        _make_arithmetic_operator("", "or"),
        _make_arithmetic_operator("", "xor"),
    )
    __lshift__, __rshift__ = _make_arithmetic_operator("", "shl"), _make_arithmetic_operator("", "ashr")
    __lt__, __le__ = _make_comparison_operator("olt", "slt"), _make_comparison_operator("ole", "sle")
    __gt__, __ge__ = _make_comparison_operator("ogt", "sgt"), _make_comparison_operator("oge", "sge")
    compare_equal, compare_not_equal = _make_comparison_operator("oeq", "eq"), _make_comparison_operator("une", "ne")

    def __neg__(self) -> "Value":
        return self.emit_instruction(f"fneg {self}")

    def __invert__(self) -> "Value":
        return self ^ 1

    def __abs__(self) -> "Value":
        return self.call_intrinsic("fabs")

    def call_intrinsic(self, name: str, *operands: Number) -> "Value":
        suffix = "f64" if self.lanes == 1 else f"v{self.lanes}f64"
        return self.function.emit_call(
            f"llvm.{name}.{suffix}", [self, *map(self.coerce_operand, operands)], "double", self.lanes
        )

    def fma(self, factor: Number, term: Number) -> "Value":
        return self.call_intrinsic("fmuladd", factor, term)

    def select(self, a: Number, b: Number) -> "Value":
        prototype = next((x for x in (a, b) if isinstance(x, Value)), None) or self.function.make_constant(
            0, lanes=self.lanes
        )
        return prototype.emit_instruction(
            f"select {self}, {prototype.coerce_operand(a)}, {prototype.coerce_operand(b)}"
        )

    def cast(self, opcode: str, kind: str) -> "Value":
        return self.emit_instruction(f"{opcode} {self} to {format_vector_type(kind, self.lanes)}", kind)

    def splat(self, lanes: int) -> "Value":
        if lanes == 1:
            return self
        vector_type = format_vector_type(self.kind, lanes)
        first_lane = self.function.emit_value(f"insertelement {vector_type} poison, {self}, i64 0", self.kind, lanes)
        return first_lane.emit_instruction(
            f"shufflevector {first_lane}, {vector_type} poison, <{lanes} x i32> zeroinitializer"
        )

    def extract_lanes(self, start: int, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        if lanes == 1:
            return self.function.emit_value(f"extractelement {self}, i64 {start}", self.kind)
        shuffle_mask = self.function.make_index_vector(range(start, start + lanes))
        return self.function.emit_value(f"shufflevector {self}, {self.type} poison, {shuffle_mask}", self.kind, lanes)

    def any(self) -> "Value":
        integer_type = f"i{self.lanes}"
        return (
            self
            if self.lanes == 1
            else self.function.emit_value(f"bitcast {self} to {integer_type}", integer_type).compare_not_equal(0)
        )

    def reduce_lanes(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes pairwise with `combine` to a scalar."""
        half_lane_count = self.lanes // 2
        return (
            combine(
                self.extract_lanes(0, half_lane_count), self.extract_lanes(half_lane_count, half_lane_count)
            ).reduce_lanes(combine)
            if half_lane_count
            else self
        )

    def offset_pointer(self, index: Number, kind: str = "double") -> "Value":
        if not isinstance(index, Value):
            return self.emit_instruction(f"getelementptr {kind}, {self}, i64 {index}") if index else self
        return self.function.emit_value(f"getelementptr {kind}, {self}, {index}", "ptr", index.lanes)

    def load(self, kind: str = "double", lanes: int = 1) -> "Value":
        return self.function.emit_value(f"load {format_vector_type(kind, lanes)}, {self}, align 4", kind, lanes)

    def store(self, value: Number) -> None:
        self.function.emit_statement(f"store {self.function.to_value(value, 'double')}, {self}, align 4")

    def __getitem__(self, index: Number) -> "Value":
        return self.offset_pointer(index).load()

    def __setitem__(self, index: Number, value: Number) -> None:
        self.offset_pointer(index).store(value)


class Variable:
    """A mutable local variable, backed by an `alloca`."""

    def __init__(self, initial: Value) -> None:
        self.kind, self.lanes = initial.kind, initial.lanes
        self.pointer = initial.function.emit_alloca(initial.type)
        self.store(initial)

    def load(self) -> Value:
        return self.pointer.load(self.kind, self.lanes)

    def store(self, value: Number) -> None:
        self.pointer.store(self.pointer.function.to_value(value, self.kind))


class Function:
    def __init__(self, module: "Module", name: str, kinds: Sequence[str], lanes: int = 1) -> None:
        self.module, self.name = module, name
        self.params = [Value(self, f"%p{index}", kind, lanes) for index, kind in enumerate(kinds)]
        self.lines: list[str] = []
        self.allocas: list[str] = []

    def emit_statement(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit_value(self, instruction: str, kind: str, lanes: int = 1) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, kind, lanes)

    def make_constant(self, number: float, kind: str = "double", lanes: int = 1) -> Value:
        text = f"0x{struct.pack('>d', number).hex()}" if kind == "double" else str(int(number))
        return Value(self, text if lanes == 1 else f"splat ({kind} {text})", kind, lanes)

    def make_index_vector(self, numbers: Sequence[int]) -> Value:
        return Value(self, f"<{', '.join(f'i32 {number}' for number in numbers)}>", "i32", len(numbers))

    def to_value(self, number: Number, kind: str = "i64") -> Value:
        return number if isinstance(number, Value) else self.make_constant(number, kind)

    def emit_alloca(self, type: str) -> Value:
        self.allocas.append(f"%a{len(self.allocas)} = alloca {type}")
        return Value(self, f"%a{len(self.allocas) - 1}", "ptr")

    def emit_call(self, name: str, args: Sequence[Number], kind: str = "void", lanes: int = 1) -> Value:
        """Emit a call to the symbol `name`, or through the pointer `%name`. Python numbers are passed as i64."""
        values, return_type = [self.to_value(arg) for arg in args], format_vector_type(kind, lanes)
        if not name.startswith("%"):
            name = f"@{name}"
            if name not in self.module.declarations:
                self.module.declarations[name] = (
                    f"declare {return_type} {name}({', '.join(arg.type for arg in values)})"
                )
        instruction = f"call {return_type} {name}({', '.join(map(str, values))})"
        if kind != "void":
            return self.emit_value(instruction, kind, lanes)
        self.emit_statement(instruction)
        return Value(self, "", kind)

    def emit_memcpy(self, target: Value, source: Value, count: Number) -> None:
        self.emit_call("llvm.memcpy.p0.p0.i64", [target, source, count * 8, self.make_constant(0, "i1")])

    def emit_zero_fill(self, target: Value, count: Number) -> None:
        self.emit_call(
            "llvm.memset.p0.i64", [target, self.make_constant(0, "i8"), count * 8, self.make_constant(0, "i1")]
        )

    def _create_label(self) -> str:
        self.lines.append("")  # reserve a line number, which makes the label unique
        return f"b{len(self.lines)}"

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        then_label, end_label = self._create_label(), self._create_label()
        self.emit_statement(f"br {condition}, label %{then_label}, label %{end_label}\n{then_label}:")
        yield
        self.emit_statement(f"br label %{end_label}\n{end_label}:")

    @contextmanager
    def emit_if_else(self, condition: Value) -> Iterator[Callable[[], None]]:
        """Like `emit_if`. Calling the yielded function starts the else branch."""
        then_label, else_label, end_label = self._create_label(), self._create_label(), self._create_label()
        self.emit_statement(f"br {condition}, label %{then_label}, label %{else_label}\n{then_label}:")
        yield lambda: self.emit_statement(f"br label %{end_label}\n{else_label}:")
        self.emit_statement(f"br label %{end_label}\n{end_label}:")

    @contextmanager
    def emit_while(self) -> Iterator[Callable[[Value], None]]:
        """Emit a loop that exits when a condition passed to the yielded function is false."""
        header_label, end_label = self._create_label(), self._create_label()

        def continue_if(condition: Value) -> None:
            continue_label = self._create_label()
            self.emit_statement(f"br {condition}, label %{continue_label}, label %{end_label}\n{continue_label}:")

        self.emit_statement(f"br label %{header_label}\n{header_label}:")
        yield continue_if
        self.emit_statement(f"br label %{header_label}\n{end_label}:")

    @contextmanager
    def emit_for(self, start: Number, stop: Number, step: int = 1) -> Iterator[Value]:
        is_known_nonempty = not isinstance(start, Value) and not isinstance(stop, Value) and start < stop
        if is_known_nonempty and start + step >= stop:
            yield self.to_value(start)
            return
        counter = Variable(self.to_value(start))
        with self.emit_while() as continue_if:
            index = counter.load()
            if not is_known_nonempty:
                continue_if(index < stop)
            yield index
            counter.store(index + step)
            if is_known_nonempty:
                continue_if(counter.load() < stop)

    def finish_definition(self, result: Value | None = None, is_exported: bool = False) -> None:
        signature = f"{result.type if result else 'void'} @{self.name}({', '.join(map(str, self.params))})"
        lines = [f"define {'' if is_exported else 'internal '}{signature} nounwind {{"]
        self.module.definitions.append("\n".join([*lines, *self.allocas, *self.lines, f"ret {result or 'void'}", "}"]))
        self.module.declarations[f"@{self.name}"] = ""


class Module:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.declarations: dict[str, str] = {}
        self.imports: set[str] = set()  # the SciPy symbols that `jit.Library` must resolve

    def to_text(self) -> str:
        return "\n".join([*self.declarations.values(), *self.definitions])


def call_subroutine(body: Callable[..., Any], *args: Number) -> Value:
    """Emit a call to `body(*args)`, outlined once per module and lane count. Python numbers are passed as i64.

    The symbol is named after `body.__name__`, which must be unique among subroutines.
    """
    prototype = next(arg for arg in args if isinstance(arg, Value))
    caller, values = prototype.function, [prototype.function.to_value(arg) for arg in args]
    name = f"{body.__name__}.{prototype.lanes}"
    return_kind = "void" if prototype.kind == "ptr" else "double"
    if f"@{name}" not in caller.module.declarations:
        function = Function(caller.module, name, [value.kind for value in values], prototype.lanes)
        function.finish_definition(body(*function.params))
    return caller.emit_call(name, values, return_kind, prototype.lanes)
