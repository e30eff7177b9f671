"""The immutable syntax tree of a BUGS program. It mirrors the source, and each node has a source span."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from bugs2pymc.errors import Source, Span

type Dialect = Literal["jags", "winbugs"]


@dataclass(frozen=True, slots=True)
class Number:
    value: float
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Ref:
    """`name` (no indices) or `name[i, , 1:3]`, where an empty index is None."""

    name: str
    indices: tuple[Expr | None, ...]
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Call:
    """A function, a distribution, or an operator that does not chain: `^`, a comparison, `neg` or `!`."""

    name: str
    args: tuple[Expr, ...]
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class OperatorChain:
    """`a + b - c`: left-associative operators of one precedence. N-ary, so that a long sum does not deepen the tree."""

    operands: tuple[Expr, ...]
    operators: tuple[str, ...]
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Range:
    first: Expr
    last: Expr
    span: Span = field(compare=False)


type Expr = Number | Ref | Call | OperatorChain | Range


@dataclass(frozen=True, slots=True)
class Bounds:
    kind: Literal["T", "I", "C"]
    lower: Expr | None
    upper: Expr | None
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Stochastic:
    """`target ~ dist(args)`, with any `T(,)`, `C(,)` or `I(,)` kept as written."""

    target: Ref
    dist: Call
    bounds: Bounds | None
    span: Span = field(compare=False)
    is_expansion: bool = field(default=False, compare=False)  # whether it defines an auxiliary node of a NIMBLE `~`


@dataclass(frozen=True, slots=True)
class Assignment:
    """`target <- value`, or `link(target) <- value`."""

    target: Ref
    link: str | None
    value: Expr
    span: Span = field(compare=False)
    is_expansion: bool = field(default=False, compare=False)  # whether the source has a NIMBLE `~` in its place


type Relation = Stochastic | Assignment


@dataclass(frozen=True, slots=True)
class Loop:
    """`for (counter in iterable) { body }`. `span` covers only the loop header."""

    counter: str
    iterable: Expr
    body: tuple[Statement, ...]
    span: Span = field(compare=False)


type Statement = Relation | Loop


@dataclass(frozen=True, slots=True)
class Ambiguity:
    """Source text that JAGS and WinBUGS interpret differently, with a description of each interpretation."""

    span: Span
    jags: str
    winbugs: str
    is_minor: bool = False  # only a tolerance differs, so an undetermined dialect is no error


@dataclass(frozen=True, slots=True)
class Program:
    declarations: tuple[Ref, ...]  # `var x[N, 2]`: the indices are the extents
    data: tuple[Statement, ...]
    model: tuple[Statement, ...]
    comments: tuple[Span, ...]
    source: Source
