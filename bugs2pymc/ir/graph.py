"""The IR of a model: a graph of vectorized statements. Its size grows with the statement count, not with the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from math import prod
from typing import Self, cast

import numpy as np

from bugs2pymc.errors import make_error
from bugs2pymc.ir.expressions import ArrayAccess, DistributionCall, Expr, LogDensity, select_expr_rows
from bugs2pymc.syntax import tree

UNDEFINED_INDEX = -1


class Role(Enum):
    OBSERVED = "observed"
    LATENT = "latent"  # unobserved or partly observed, and informed by the data
    GENERATED = "generated"  # unobserved, with no observed descendant: drawn after sampling


@dataclass(frozen=True, eq=False)
class Array:
    """A BUGS variable. `known_values` holds its data and constants, with NaN for every other element."""

    name: str
    known_values: np.ndarray
    cut_source: str | None = None  # for the latent copy of a `cut()` value: the array that holds the argument
    is_state_table: bool = False  # values for each state of marginalized discrete nodes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.known_values.shape

    @property
    def size(self) -> int:
        return self.known_values.size

    def format_element(self, flat_index: int) -> str:
        """Return the BUGS name of the element at `flat_index`, such as `y[2,1]`."""
        if not self.shape:
            return self.name
        return f"{self.name}[{','.join(str(i + 1) for i in np.unravel_index(flat_index, self.shape))}]"


@dataclass(frozen=True, eq=False)
class IterationSpace:
    """The iterations (rows) of a statement, with the value of each loop counter in each row, outermost loop first."""

    row_count: int = 1
    counters: Mapping[str, np.ndarray] = field(default_factory=dict)
    loops: tuple[tree.Loop, ...] = field(default=(), repr=False)

    def select_rows(self, row_indices: np.ndarray) -> IterationSpace:
        return IterationSpace(
            len(row_indices), {name: values[row_indices] for name, values in self.counters.items()}, self.loops
        )

    def format_counters(self, row: int) -> str:
        return ", ".join(f"{name} = {values[row]}" for name, values in self.counters.items())

    @cached_property
    def grid_shape(self) -> tuple[int, ...] | None:
        """The extent of each counter if the rows are their Cartesian product in loop order; None if they are ragged."""
        extents = tuple(len(np.unique(values)) for values in self.counters.values())
        if prod(extents) != self.row_count:
            return None
        for axis, values in enumerate(self.counters.values()):
            axis_values = np.moveaxis(values.reshape(extents), axis, -1).reshape(-1, extents[axis])
            if (axis_values != axis_values[0]).any():
                return None
        return extents


@dataclass(frozen=True, eq=False, kw_only=True)
class _StatementBase:
    iterations: IterationSpace
    syntax_node: tree.Relation | None = field(default=None, repr=False)  # for diagnostics and generated comments
    note: str = ""  # the transform that was applied, for the comment in generated source; never tested
    # The statement whose density was split into this one and others, unless a later transform changed its support.
    split_source: Stochastic | None = field(default=None, repr=False)

    def map_inputs(self, transform: Callable[[Expr], Expr]) -> Self:
        """Return the statement with `transform` applied to each of its `inputs`."""
        raise NotImplementedError

    def select_rows(self, row_indices: np.ndarray) -> Self:
        """Return the statement restricted to `row_indices`."""
        return replace(
            self.map_inputs(lambda expr: select_expr_rows(expr, row_indices)),
            iterations=self.iterations.select_rows(row_indices),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Definition(_StatementBase):
    target: ArrayAccess  # with constant indices, and the shape of one row's value

    @property
    def source_name(self) -> str:
        """The variable's name in the BUGS source, even if a transform has reparameterized it."""
        return self.syntax_node.target.name if self.syntax_node else self.target.name

    def select_rows(self, row_indices: np.ndarray) -> Self:
        return replace(
            super().select_rows(row_indices), target=cast("ArrayAccess", select_expr_rows(self.target, row_indices))
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Deterministic(_Definition):
    """`target <- value`. A link function on the left side is lowered to its inverse on the right side."""

    value: Expr

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return (self.value,)

    def map_inputs(self, transform: Callable[[Expr], Expr]) -> Self:
        return replace(self, value=transform(self.value))


@dataclass(frozen=True, eq=False, kw_only=True)
class Stochastic(_Definition):
    """`target ~ distribution`. A source statement whose rows differ in role is split into one statement per role."""

    distribution: DistributionCall
    role: Role
    has_implied_bounds: bool = False  # its bounds keep it where the density of its descendants is positive
    has_redundant_bounds: bool = False  # the joint density is the same without its bounds

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return self.distribution.operands

    @property
    def log_density(self) -> LogDensity:
        return LogDensity(self.distribution, self.target)

    def map_inputs(self, transform: Callable[[Expr], Expr]) -> Self:
        return replace(self, distribution=self.distribution.map_operands(transform))


@dataclass(frozen=True, eq=False, kw_only=True)
class Potential(_StatementBase):
    """One scalar per row, added to the log density. Only transforms create potentials."""

    name: str
    value: Expr

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return (self.value,)

    def map_inputs(self, transform: Callable[[Expr], Expr]) -> Self:
        return replace(self, value=transform(self.value))


type Statement = Deterministic | Stochastic | Potential


@dataclass(frozen=True, eq=False)
class DefinitionMap:
    """For each flat index of an array, the defining statement's index (or `UNDEFINED_INDEX`) and its row index."""

    statement_index: np.ndarray
    row_index: np.ndarray


@dataclass(frozen=True, eq=False)
class Graph:
    """Arrays, and the statements that define their unknown or observed elements, in no particular order."""

    arrays: Mapping[str, Array]
    statements: tuple[Statement, ...]
    constants: tuple[Deterministic, ...] = ()  # folded statements in topological order; results are in `known_values`
    is_opaque: bool = False  # True for a PyMC model: its arrays are known, and its statements are not

    @cached_property
    def definitions(self) -> dict[str, DefinitionMap]:
        """The definition map of each array that at least one statement defines."""
        definitions: dict[str, DefinitionMap] = {}
        for statement_index, statement in enumerate(self.statements):
            if isinstance(statement, Potential):
                continue
            name, flat_indices = statement.target.name, statement.target.get_candidate_indices()
            if name not in definitions:
                size = self.arrays[name].size
                definitions[name] = DefinitionMap(np.full(size, UNDEFINED_INDEX, np.int32), np.zeros(size, np.int32))
            definitions[name].statement_index[flat_indices] = statement_index
            definitions[name].row_index[flat_indices] = np.arange(statement.iterations.row_count)[:, None]
        return definitions

    def require_statements(self) -> None:
        if self.is_opaque:
            raise make_error(
                "needs-bugs-model",
                "this result needs a model in BUGS text, and the fit is of a PyMC model",
                help="pass fit.idata to pm.compute_log_likelihood or pm.sample_posterior_predictive, and then to ArviZ",
            )

    def get_stochastic(self, *roles: Role) -> list[Stochastic]:
        return [
            statement for statement in self.statements if isinstance(statement, Stochastic) and statement.role in roles
        ]

    def compute_unknown_mask(self, access: ArrayAccess) -> np.ndarray:
        """Return a mask of the candidate indices of `access` whose elements are neither data nor constant."""
        return np.isnan(self.arrays[access.name].known_values.ravel()[access.get_candidate_indices()])

    def make_unique_name(self, name: str) -> str:
        while name in self.arrays:
            name += "_"
        return name

    def replace_statements(self, replacements: Mapping[Statement, list[Statement]], *arrays: Array) -> Graph:
        """Return the graph with each key of `replacements` replaced by its list, and `arrays` added or replaced."""
        statements = tuple(
            replacement for statement in self.statements for replacement in replacements.get(statement, [statement])
        )
        return replace(self, arrays={**self.arrays, **{array.name: array for array in arrays}}, statements=statements)
