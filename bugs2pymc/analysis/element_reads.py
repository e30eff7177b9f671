"""The direct dependencies of statement rows: which array elements each row reads, and which rows define them.

`scheduling`, `reachability`, `dependencies` and the scopes of marginalization propagate different facts along these.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bugs2pymc.ir.expressions import Expr, FlatAccess, Ref, collect_accesses
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Graph, Statement


@dataclass(frozen=True, eq=False)
class ElementReads:
    """The elements of array `name` that one access may read, for any value of its random indices.

    `flat_indices` has shape (rows, count). If all rows read the same elements it has one row, as do the results below.
    """

    name: str
    flat_indices: np.ndarray

    @classmethod
    def from_access(cls, access: Ref | FlatAccess) -> "ElementReads":
        return cls(access.name, access.get_candidate_indices())

    @property
    def is_shared_by_rows(self) -> bool:
        return len(self.flat_indices) <= 1

    def select_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the flat indices that `row_indices` read."""
        return self.flat_indices if self.is_shared_by_rows else self.flat_indices[row_indices]

    def compute_unknown_mask(self, graph: Graph) -> np.ndarray:
        """Return a mask of the reads that are dependencies: those of elements that are neither data nor constant."""
        return graph.compute_unknown_mask(FlatAccess(self.name, self.flat_indices))

    def find_defining_statements(self, graph: Graph) -> np.ndarray:
        """Return the index of the statement that defines each element, or UNDEFINED_INDEX for a known element."""
        return np.where(
            self.compute_unknown_mask(graph),
            graph.definitions[self.name].statement_index[self.flat_indices],
            UNDEFINED_INDEX,
        )

    def find_defining_rows(self, graph: Graph) -> np.ndarray:
        """Return the row of its defining statement for each element."""
        return graph.definitions[self.name].row_index[self.flat_indices]


def iterate_reads(exprs: Iterable[Expr], array_names: Container[str]) -> Iterator[ElementReads]:
    """Yield the reads of each access in `exprs` to one of `array_names`. Only one access is expanded at a time."""
    return (ElementReads.from_access(access) for access in collect_accesses(*exprs) if access.name in array_names)


def find_parent_indices(statement: Statement, graph: Graph) -> list[int]:
    """Return the indices of the statements that define the unknown elements that `statement` reads."""
    parent_indices: set[int] = set()
    for reads in iterate_reads(statement.inputs, graph.definitions):
        statement_indices = reads.find_defining_statements(graph)
        parent_indices.update(
            np.flatnonzero(np.bincount(statement_indices[statement_indices != UNDEFINED_INDEX])).tolist()
        )
    return sorted(parent_indices)
