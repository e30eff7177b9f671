"""Expansion of loop nests to iteration spaces: flat tables of counter values, for ragged loops too."""

from collections.abc import Iterator

import numpy as np

from bugs2pymc import limits
from bugs2pymc.analysis.graph_algorithms import concatenate_ranges
from bugs2pymc.errors import make_error
from bugs2pymc.ir.graph import IterationSpace
from bugs2pymc.semantics.resolver import Resolver
from bugs2pymc.semantics.signatures import flatten_column_major
from bugs2pymc.semantics.symbol_table import RaggedRangeError, SymbolTable, require_integer_constant
from bugs2pymc.syntax import tree

type LoopNest = tuple[tree.Loop, ...]


def iterate_relations(
    statements: tuple[tree.Statement, ...], loop_nest: LoopNest = ()
) -> Iterator[tuple[tree.Relation, LoopNest]]:
    """Yield each relation with its enclosing loops, outermost first."""
    for statement in statements:
        if isinstance(statement, tree.Loop):
            yield from iterate_relations(statement.body, (*loop_nest, statement))
        else:
            yield statement, loop_nest


class LoopExpander:
    """Computes the iteration space of each loop nest, and caches it for all the statements in that nest."""

    def __init__(self, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self.cache: dict[int, IterationSpace] = {}

    def expand_nest(self, loop_nest: LoopNest) -> IterationSpace:
        if not loop_nest:
            return IterationSpace()
        if id(loop_nest[-1]) not in self.cache:
            outer_iterations = self.expand_nest(loop_nest[:-1])
            self.cache[id(loop_nest[-1])] = (
                self.expand_loop(loop_nest[-1], outer_iterations) if outer_iterations.row_count else outer_iterations
            )
        return self.cache[id(loop_nest[-1])]

    def expand_loop(self, loop: tree.Loop, outer_iterations: IterationSpace) -> IterationSpace:
        counts, values = self.compute_counter_values(loop, outer_iterations)
        counters = {
            name: np.repeat(column, counts)
            for name, column in outer_iterations.counters.items()
            if name != loop.counter
        }
        return IterationSpace(len(values), {**counters, loop.counter: values}, (*outer_iterations.loops, loop))

    def compute_counter_values(
        self, loop: tree.Loop, outer_iterations: IterationSpace
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the iteration count of `loop` in each row of `outer_iterations`, and the counter's values."""
        resolver = Resolver(self.symbols, outer_iterations)
        if isinstance(loop.iterable, tree.Range):
            first, last = (
                np.broadcast_to(resolver.resolve_integer(bound, "the bound of a loop"), outer_iterations.row_count)
                for bound in (loop.iterable.first, loop.iterable.last)
            )
            counts = _check_iteration_counts(np.maximum(last - first + 1, 0), loop)
            return counts, concatenate_ranges(first.astype(np.int64), counts)
        try:
            vector = require_integer_constant(
                flatten_column_major(resolver(loop.iterable)),
                loop.iterable.span,
                "a loop's values",
                outer_iterations,
                self.symbols,
            )
        except RaggedRangeError:
            row_results = [
                self.compute_counter_values(loop, outer_iterations.select_rows(np.array([row])))
                for row in range(outer_iterations.row_count)
            ]
            return np.concatenate([row_result[0] for row_result in row_results]), np.concatenate(
                [row_result[1] for row_result in row_results]
            )
        counts = _check_iteration_counts(np.full(outer_iterations.row_count, vector.shape[1]), loop)
        return counts, np.broadcast_to(vector, (outer_iterations.row_count, vector.shape[1])).astype(np.int64).ravel()


def _check_iteration_counts(counts: np.ndarray, loop: tree.Loop) -> np.ndarray:
    if counts.sum() > limits.MAX_LOOP_ITERATIONS:
        raise make_error(
            "too-large",
            f"this loop would run {counts.sum():,.0f} times; the limit is {limits.MAX_LOOP_ITERATIONS:,}",
            loop.span,
        )
    return counts.astype(np.int64)
