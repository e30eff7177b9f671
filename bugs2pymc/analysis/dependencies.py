"""Element-level dependencies of the log density's terms, as one sparse directed graph of numbered nodes.

Unlike `reachability`, it follows each entry of a vector through elementwise calls, has nodes for subexpressions, and
stops at stochastic nodes. It stores its edges, so that one search finds the terms of each of many elements.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from bugs2pymc.analysis.element_reads import ElementReads
from bugs2pymc.analysis.support import get_bound_expressions
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    Ref,
    Take,
    get_children,
)
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Stochastic
from bugs2pymc.lazy_imports import csgraph, sparse

NO_INDEX = -1
NO_NODES = np.empty(0, np.intp)
# Heuristic: the gradient of an interpolation with this many knots changes too often for NUTS.
DISCONTINUOUS_KNOT_THRESHOLD = 50
# Heuristic bounds on planning memory and time. Beyond them, updates evaluate the full density.
MAX_REACHABILITY_ENTRIES = 20_000_000
MAX_TRAVERSED_EDGES = 5 * MAX_REACHABILITY_ENTRIES
MAX_SEARCH_DEPTH = 3000


def find_discontinuous_arguments(expr: Expr) -> tuple[Expr, ...]:
    """Return the children in which `expr` is discontinuous, or effectively so."""
    match expr:
        case Call(function, args) if function.is_discontinuous:
            return args[:1] if function.is_smooth_after_first_arg else args
        case Call(function, args) if function.name == "interp.lin" and args[1].shape[0] >= DISCONTINUOUS_KNOT_THRESHOLD:
            return args[:2]
        case LogDensity(distribution) if distribution.family.observable_function:
            return distribution.operands
    return ()


def get_log_density_term(statement: Stochastic | Potential) -> Expr:
    return statement.value if isinstance(statement, Potential) else statement.log_density


def build_incidence_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)


def build_one_hot_matrix(columns: np.ndarray, column_count: int) -> sparse.csr_array:
    return build_incidence_matrix(np.arange(len(columns)), columns, (len(columns), column_count))


def compute_element_offsets(graph: Graph) -> tuple[dict[str, int], int]:
    """Return the node of the first element of each array that has a definition, and the number of all elements."""
    sizes = [graph.arrays[name].size for name in graph.definitions]
    return dict(zip(graph.definitions, np.cumsum([0, *sizes]).tolist(), strict=False)), sum(sizes)


class DependencyGraph:
    """The first `element_count` nodes are array elements. The others are subexpressions and terms.

    Bounds are parents of a continuous latent node, because its value changes with them at a fixed position.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.offsets, self.element_count = compute_element_offsets(graph)
        self.node_count = self.element_count
        self._parents, self._children, self._discontinuity_nodes, self._boundary_nodes, self._bound_nodes = (
            [NO_NODES] for _ in range(5)
        )
        for statement in graph.statements:
            if isinstance(statement, Deterministic):
                self._add_edges(self._build_nodes(statement.value), self._build_nodes(statement.target))
            elif (
                isinstance(statement, Stochastic)
                and statement.role is Role.LATENT
                and not statement.distribution.family.is_discrete
            ):
                bounds = self._join_nodes(
                    map(self._build_row_nodes, get_bound_expressions(statement.distribution)), force_new=True
                )
                self._bound_nodes.append(bounds)
                self._add_edges(bounds, self._build_nodes(statement.target))
        self.terms: dict[Stochastic | Potential, np.ndarray] = {}
        for statement in get_density_statements(graph):
            self.terms[statement] = self._allocate_nodes((statement.iterations.row_count,))
            self._add_edges(self._build_nodes(get_log_density_term(statement)), self.terms[statement])
        self.edges = build_incidence_matrix(
            np.concatenate(self._parents), np.concatenate(self._children), (self.node_count, self.node_count)
        )

    def get_element_nodes(self, access: Ref | FlatAccess) -> np.ndarray:
        return self.offsets[access.name] + access.flat_indices

    @cached_property
    def term_nodes(self) -> np.ndarray:
        return np.concatenate([NO_NODES, *self.terms.values()])

    @cached_property
    def term_ancestor_mask(self) -> np.ndarray:
        return self.find_ancestors(self.term_nodes)

    @property
    def discontinuous_mask(self) -> np.ndarray:
        """A mask of the nodes in which the density is discontinuous."""
        # A support boundary that a transform has turned into a node's bound is unreachable.
        bounded_targets = (
            statement.target for statement in self.graph.get_stochastic(Role.LATENT) if statement.has_implied_bounds
        )
        boundary_nodes = np.concatenate(self._boundary_nodes)
        boundary_nodes = boundary_nodes[
            ~self.find_descendants(
                np.concatenate([NO_NODES, *map(self.get_element_nodes, bounded_targets)], axis=None)
            )[boundary_nodes]
        ]
        discontinuity_nodes = np.concatenate([*self._discontinuity_nodes, boundary_nodes])
        return self.find_ancestors(
            discontinuity_nodes[(discontinuity_nodes != NO_INDEX) & self.term_ancestor_mask[discontinuity_nodes]]
        )

    @property
    def bound_ancestor_mask(self) -> np.ndarray:
        """A mask of the nodes that affect the bounds of a continuous latent node, and so its value and Jacobian."""
        bounds = np.concatenate(self._bound_nodes)
        return self.find_ancestors(bounds[bounds != NO_INDEX])

    def find_ancestors(self, nodes: np.ndarray) -> np.ndarray:
        """Return a mask of `nodes` and their ancestors."""
        return self._find_reachable(nodes, self._children, self._parents)

    def find_descendants(self, nodes: np.ndarray) -> np.ndarray:
        return self._find_reachable(nodes, self._parents, self._children)

    def _find_reachable(self, nodes: np.ndarray, tails: list[np.ndarray], heads: list[np.ndarray]) -> np.ndarray:
        root = np.full(len(nodes), self.node_count)
        edges = build_incidence_matrix(
            np.concatenate([*tails, root]), np.concatenate([*heads, nodes]), (self.node_count + 1,) * 2
        )
        mask = np.zeros(self.node_count + 1, bool)
        mask[csgraph.breadth_first_order(edges, self.node_count, return_predecessors=False)] = True
        return mask[:-1]

    def label_components(self) -> np.ndarray:
        """Return a component label for each node. Different components are independent in the posterior."""
        return csgraph.connected_components(
            self.edges.multiply(self.term_ancestor_mask[None, :]).tocsr() > 0, directed=False
        )[1]

    def compute_term_reachability(self, nodes: np.ndarray) -> sparse.csr_array | None:
        """Return a matrix of the `term_nodes` that depend on each of `nodes`, or None if a size limit is exceeded."""
        frontier = build_one_hot_matrix(nodes, self.node_count)
        reachability = sparse.csr_array((len(nodes), len(self.term_nodes)), dtype=bool)
        to_terms, fan_out = build_one_hot_matrix(self.term_nodes, self.node_count).T.tocsr(), np.diff(self.edges.indptr)
        edge_count = 0
        for _ in range(MAX_SEARCH_DEPTH):
            if not frontier.nnz:
                return reachability
            edge_count += int(fan_out[frontier.indices].sum())
            if edge_count > MAX_TRAVERSED_EDGES or reachability.nnz > MAX_REACHABILITY_ENTRIES:
                break
            frontier = frontier @ self.edges
            reachability = reachability + frontier @ to_terms
        return None

    def _allocate_nodes(self, shape: tuple[int, ...]) -> np.ndarray:
        nodes = self.node_count + np.arange(np.prod(shape, dtype=np.intp)).reshape(shape)
        self.node_count += nodes.size
        return nodes

    def _add_edges(self, parents: np.ndarray, targets: np.ndarray) -> None:
        parents, targets = np.broadcast_arrays(*_align_ranks([parents, targets]))
        is_edge = (parents != NO_INDEX) & (targets != NO_INDEX)
        self._parents.append(parents[is_edge])
        self._children.append(targets[is_edge])

    def _join_nodes(self, operands: Iterable[np.ndarray], force_new: bool = False) -> np.ndarray:
        """Return nodes that depend elementwise on all `operands`."""
        random_operands = _align_ranks([operand for operand in operands if (operand != NO_INDEX).any()])
        if not random_operands:
            return np.array([NO_INDEX])
        if len(random_operands) == 1 and not force_new:
            return random_operands[0]
        nodes = self._allocate_nodes(np.broadcast_shapes(*(operand.shape for operand in random_operands)))
        for operand in random_operands:
            self._add_edges(operand, nodes)
        return nodes

    def _reduce_rows(self, nodes: np.ndarray) -> np.ndarray:
        """Return one node per row of `nodes`, which depends on the entire row."""
        if nodes.size == len(nodes) or (nodes == NO_INDEX).all():
            return nodes.reshape(len(nodes), -1)[:, 0] if nodes.size else np.array([NO_INDEX])
        row_nodes = self._allocate_nodes((len(nodes),))
        self._add_edges(nodes, row_nodes)
        return row_nodes

    def _build_row_nodes(self, expr: Expr) -> np.ndarray:
        return self._reduce_rows(self._build_nodes(expr))

    def _build_nodes(self, expr: Expr) -> np.ndarray:
        """Return the node of each element of `expr`. Missing trailing axes, and axes of length 1, broadcast."""
        if isinstance(expr, Const):
            return np.array([NO_INDEX])
        if isinstance(expr, Ref | FlatAccess):
            return self._build_access_nodes(expr)
        if isinstance(expr, Take):
            nodes = self._build_nodes(expr.arg)
            if nodes.ndim == 1:
                return nodes
            return np.broadcast_to(nodes, (len(nodes), *expr.arg.shape)).reshape(len(nodes), -1)[:, expr.gather_indices]
        discontinuous_arguments, boundaries = find_discontinuous_arguments(expr), self._find_support_boundaries(expr)
        is_elementwise = not isinstance(expr, LogDensity | LogMass) and expr.function.is_elementwise
        operands = []
        for child in get_children(expr):
            operands.append(self._build_nodes(child) if is_elementwise else self._build_row_nodes(child))
            if child in discontinuous_arguments or child in boundaries:
                operands[-1] = self._join_nodes(operands[-1:], force_new=True)
                (self._discontinuity_nodes if child in discontinuous_arguments else self._boundary_nodes).append(
                    operands[-1].ravel()
                )
        return self._join_nodes(operands)

    def _find_support_boundaries(self, expr: Expr) -> tuple[Expr, ...]:
        """Return the support bounds of an observed value: the density drops to zero where a bound crosses it."""
        if not isinstance(expr, LogDensity):
            return ()
        value = expr.value
        is_known = isinstance(value, Const) or (
            isinstance(value, Ref | FlatAccess) and not self.graph.compute_unknown_mask(value).any()
        )
        return get_bound_expressions(expr.distribution) if is_known else ()

    def _build_access_nodes(self, access: Ref | FlatAccess) -> np.ndarray:
        random_indices = [access.indices[axis] for axis in access.random_axes] if isinstance(access, Ref) else []
        nodes = np.array([NO_INDEX])
        if access.name in self.offsets:
            reads = ElementReads.from_access(access)
            nodes = np.where(
                reads.compute_unknown_mask(self.graph), self.offsets[reads.name] + reads.flat_indices, NO_INDEX
            )
            nodes = self._reduce_rows(nodes) if random_indices else nodes.reshape(access.flat_indices.shape)
        if not random_indices:
            return nodes
        index_nodes = self._join_nodes(map(self._build_nodes, random_indices), force_new=True)
        self._discontinuity_nodes.append(index_nodes)
        return self._join_nodes([nodes, index_nodes])


def _align_ranks(arrays: list[np.ndarray]) -> list[np.ndarray]:
    rank = max((array.ndim for array in arrays), default=1)
    return [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]
