"""Python expressions as syntax trees, built with operators and printed by `ast.unparse`."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, reduce
from types import EllipsisType

import numpy as np

_BINARY_OPERATORS: dict[str, ast.operator] = {
    "|": ast.BitOr(), "&": ast.BitAnd(), "+": ast.Add(), "-": ast.Sub(), "*": ast.Mult(), "/": ast.Div(),
    "//": ast.FloorDiv(), "%": ast.Mod(), "@": ast.MatMult(), "**": ast.Pow(),
}  # fmt: skip
_COMPARISON_OPERATORS: dict[str, ast.cmpop] = {
    "<": ast.Lt(), "<=": ast.LtE(), ">": ast.Gt(), ">=": ast.GtE(), "==": ast.Eq(), "!=": ast.NotEq(),
}  # fmt: skip

type Printable = (
    Code | float | str | EllipsisType | slice | tuple[Printable, ...] | list[Printable] | dict[str, Code] | None
)


@dataclass(frozen=True, eq=False)
class Code:
    """An expression and the runtime definitions that it needs. `value` is set only for a numeric literal."""

    node: ast.expr
    dependencies: frozenset[str] = frozenset()
    value: float | None = None

    __array_ufunc__ = None  # Makes a NumPy left operand defer to the reflected operators.

    @cached_property
    def text(self) -> str:
        return ast.unparse(self.node)

    @cached_property
    def names(self) -> frozenset[str]:
        """The variables and modules that the expression reads."""
        return collect_names(self.node)

    @property
    def is_name(self) -> bool:
        return isinstance(self.node, ast.Name)

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def contains_call(self, callee: str) -> bool:
        return any(isinstance(node, ast.Call) and Code(node.func).text == callee for node in ast.walk(self.node))

    def get_attribute(self, attribute_name: str) -> Code:
        return Code(ast.Attribute(self.node, attribute_name), self.dependencies)

    def call_method(self, method_name: str, /, *args: Printable, **keywords: Printable) -> CallCode:
        return make_call(self.get_attribute(method_name), *args, **keywords)

    def __getitem__(self, index: Printable) -> Code:
        subscript = make_literal(index[0] if isinstance(index, tuple) and len(index) == 1 else index)
        return _wrap_node(ast.Subscript(self.node, subscript.node), [self, subscript])

    def __neg__(self) -> Code:
        if self.value is not None:
            return make_literal(-self.value)
        return Code(ast.UnaryOp(ast.USub(), self.node), self.dependencies)

    def __invert__(self) -> Code:
        return Code(ast.UnaryOp(ast.Invert(), self.node), self.dependencies)

    def __add__(self, other: Code | float) -> Code:
        return make_binary(self, "+", other)

    def __radd__(self, other: float) -> Code:
        return make_binary(other, "+", self)

    def __sub__(self, other: Code | float) -> Code:
        return make_binary(self, "-", other)

    def __rsub__(self, other: float) -> Code:
        return make_binary(other, "-", self)

    def __mul__(self, other: Code | float) -> Code:
        return make_binary(self, "*", other)

    def __rmul__(self, other: float) -> Code:
        return make_binary(other, "*", self)

    def __truediv__(self, other: Code | float) -> Code:
        return make_binary(self, "/", other)

    def __rtruediv__(self, other: float) -> Code:
        return make_binary(other, "/", self)

    def __pow__(self, other: Code | float) -> Code:
        return make_binary(self, "**", other)

    def __rpow__(self, other: float) -> Code:
        return make_binary(other, "**", self)

    def __matmul__(self, other: Code) -> Code:
        return make_binary(self, "@", other)


@dataclass(frozen=True, eq=False, kw_only=True)
class CallCode(Code):
    """A call that retains its callee and arguments, so that a name or keywords can be added."""

    callee: Code
    args: tuple[Code, ...]
    keywords: Mapping[str, Code]

    @property
    def is_pymc_call(self) -> bool:
        return self.callee.names == {"pm"}

    def add_arguments(self, *leading_args: Printable, **keywords: Printable) -> CallCode:
        """Return the call with `leading_args` prepended, and `keywords` added or replaced."""
        return make_call(self.callee, *leading_args, *self.args, **{**self.keywords, **keywords})


def collect_names(node: ast.AST) -> frozenset[str]:
    """Return the names that `node` reads from the enclosing scope, which excludes the counters of a comprehension."""
    names: set[str] = set()
    pending_nodes = [node]
    while pending_nodes:
        match child := pending_nodes.pop():
            case ast.Name():
                names.add(child.id)
            case ast.ListComp(generators=generators):
                inner_names = frozenset().union(*map(collect_names, ast.iter_child_nodes(child)))
                names |= inner_names.difference(*(collect_names(generator.target) for generator in generators))
                pending_nodes.append(generators[0].iter)
            case _:
                pending_nodes.extend(ast.iter_child_nodes(child))
    return frozenset(names)


def make_name(dotted_name: str) -> Code:
    identifier, *attribute_names = dotted_name.split(".")
    return reduce(Code.get_attribute, attribute_names, Code(ast.Name(identifier)))


def make_runtime_name(identifier: str) -> Code:
    """Return a reference to a runtime definition, which the generated file must then include."""
    return Code(ast.Name(identifier), frozenset({identifier}))


def make_literal(value: Printable) -> Code:
    """Convert `value` to code, keeping `2` and `2.0` distinct. `Code` is unchanged, also inside a container."""
    match value:
        case Code():
            return value
        case np.generic() | np.ndarray():
            return make_literal(value.tolist())
        case None | bool() | str() | EllipsisType():
            return Code(ast.Constant(value))
        case int() | float():
            return _make_number(value)
        case slice():
            bounds = [None if bound is None else make_literal(bound) for bound in (value.start, value.stop, value.step)]
            return _wrap_node(ast.Slice(*(bound.node if bound else None for bound in bounds)), filter(None, bounds))
        case tuple() | list():
            parts = [make_literal(part) for part in value]
            return _wrap_node(
                (ast.Tuple if isinstance(value, tuple) else ast.List)([part.node for part in parts]), parts
            )
        case dict():
            node = ast.Dict([ast.Constant(key) for key in value], [part.node for part in value.values()])
            return _wrap_node(node, value.values())
    raise TypeError(f"cannot print {value!r} as code")


def make_call(callee: Code | str, /, *args: Printable, **keywords: Printable) -> CallCode:
    callee = make_name(callee) if isinstance(callee, str) else callee
    positional_args = tuple(map(make_literal, args))
    keyword_args = {keyword: make_literal(value) for keyword, value in keywords.items()}
    # `ast.unparse` stores a precedence per node, so an argument that is also an operand would get parentheses.
    node = ast.Call(
        callee.node,
        [copy(arg.node) for arg in positional_args],
        [ast.keyword(keyword, copy(value.node)) for keyword, value in keyword_args.items()],
    )
    dependencies = _wrap_node(node, [callee, *positional_args, *keyword_args.values()]).dependencies
    return CallCode(node, dependencies, callee=callee, args=positional_args, keywords=keyword_args)


def make_binary(left: Code | float, operator: str, right: Code | float) -> Code:
    left, right = make_literal(left), make_literal(right)
    if operator in _COMPARISON_OPERATORS:
        return _wrap_node(ast.Compare(left.node, [_COMPARISON_OPERATORS[operator]], [right.node]), [left, right])
    return _wrap_node(ast.BinOp(left.node, _BINARY_OPERATORS[operator], right.node), [left, right])


def make_not(operand: Code) -> Code:
    return Code(ast.UnaryOp(ast.Not(), operand.node), operand.dependencies)


def make_comprehension(item: Code, loops: Sequence[tuple[str, Code]], condition: Code | None = None) -> Code:
    """Return `[item for variable in iterable ... if condition]`, with a clause for each pair of `loops`."""
    generators = [ast.comprehension(ast.Name(variable), iterable.node, [], 0) for variable, iterable in loops]
    conditions = [condition] if condition else []
    generators[-1].ifs = [code.node for code in conditions]
    return _wrap_node(ast.ListComp(item.node, generators), [item, *(iterable for _, iterable in loops), *conditions])


def parse_code(source: str) -> Code:
    """Return the code of the handwritten expression `source`."""
    return Code(ast.parse(source, mode="eval").body)


def _make_number(value: float) -> Code:
    magnitude = abs(value)
    node = (
        ast.Constant(magnitude)
        if math.isfinite(magnitude)
        else make_name("np.nan" if math.isnan(magnitude) else "np.inf").node
    )
    return Code(ast.UnaryOp(ast.USub(), node) if value < 0 else node, value=value)


def _wrap_node(node: ast.expr, parts: Iterable[Code]) -> Code:
    return Code(node, frozenset().union(*(part.dependencies for part in parts)))
