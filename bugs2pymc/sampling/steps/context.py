"""What step methods know about the graph while planning. A node is one array element, numbered by `offsets`."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from bugs2pymc.analysis.dependencies import (
    DependencyGraph,
    compute_element_offsets,
    find_discontinuous_arguments,
    get_log_density_term,
)
from bugs2pymc.analysis.support import compute_row_support, get_bound_expressions, has_random_support
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.editing import build_distribution_call, build_potential, get_density_statements
from bugs2pymc.ir.expressions import ArrayAccess, Const, Expr, LogDensity, Ref, walk_expressions
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.sampling.steps.primitives import build_dtype

# The values that a coordinate of the position can take. A continuous coordinate is unbounded; its node's value is
# the coordinate itself, its exponential or its inverse logit, for a `bound_count` of 0, 1 or 2.
DOMAIN_DTYPE = build_dtype("bound_count", "lower upper", "is_integer")


def build_domain_table(size: int) -> np.ndarray:
    """Return a `DOMAIN_DTYPE` table of `size` unbounded continuous coordinates."""
    table = np.zeros(size, DOMAIN_DTYPE)
    table["lower"], table["upper"] = -np.inf, np.inf
    return table


class PlanningContext:
    """Masks have one entry for each node. Costly analyses are lazy, because most models need NUTS alone."""

    def __init__(self, graph: Graph, method: str) -> None:
        self.graph = graph
        self.method = method  # "nuts" by default; "metropolis" or "gibbs" if the user asked for that method
        self.offsets, self.node_count = compute_element_offsets(graph)
        # The statements to sample: the values of `cut()` are latent too, but are copied.
        self.statements = [
            statement
            for statement in graph.get_stochastic(Role.LATENT)
            if not graph.arrays[statement.target.name].cut_source
        ]
        self.latent_mask, self.integer_mask = np.zeros((2, self.node_count), bool)
        for statement in self.statements:
            nodes = self.get_nodes(statement.target)
            self.latent_mask[nodes], self.integer_mask[nodes] = True, statement.distribution.family.is_discrete
        # The planner updates these two: the nodes of the current stage, and those that no method has claimed yet.
        self.stage_mask, self.unassigned_mask = self.latent_mask.copy(), self.latent_mask.copy()
        self.claimed_masks: dict[type, np.ndarray] = {}  # by the class of each earlier method, in the current stage
        self.unconstrained_mask = np.zeros(self.node_count, bool)  # set by a method that finds that no term blocks them

    def get_nodes(self, access: ArrayAccess) -> np.ndarray:
        return self.offsets[access.name] + access.flat_indices

    def build_mask(self, statements: list[Stochastic]) -> np.ndarray:
        mask = np.zeros(self.node_count, bool)
        for statement in statements:
            mask[self.get_nodes(statement.target)] = True
        return mask

    def format_names(self, nodes: np.ndarray) -> str:
        """Format the source names of the variables that contain any of `nodes`."""
        mask = np.zeros(self.node_count, bool)
        mask[nodes] = True
        return format_name_list(
            statement.source_name for statement in self.statements if mask[self.get_nodes(statement.target)].any()
        )

    @cached_property
    def dependency_graph(self) -> DependencyGraph:
        return DependencyGraph(self.graph)

    @cached_property
    def log_density_terms(self) -> dict[Stochastic | Potential, Expr]:
        """One expression for the terms of each statement, so that assignments which require them share an output."""
        return {statement: get_log_density_term(statement) for statement in get_density_statements(self.graph)}

    @cached_property
    def domains(self) -> np.ndarray:
        """A `DOMAIN_DTYPE` table of the nodes. It omits random bounds of integers, which the density enforces."""
        domains = build_domain_table(self.node_count)
        domains["is_integer"] = self.integer_mask
        for statement in self.statements:
            nodes, distribution = self.get_nodes(statement.target), statement.distribution
            if distribution.family.is_discrete:
                lower, upper = compute_row_support(statement, ValueStore(self.graph))
                domains["lower"][nodes], domains["upper"][nodes] = np.ceil(lower), np.floor(upper)
            else:
                support = distribution.family.support
                domains["bound_count"][nodes] = sum(
                    bound is not None or support_bound not in (-np.inf, np.inf)
                    for bound, support_bound in (
                        (distribution.lower, support.lower),
                        (distribution.upper, support.upper),
                    )
                )
        return domains

    @cached_property
    def discontinuous_mask(self) -> np.ndarray:
        """The continuous nodes in which the density is discontinuous."""
        if not _may_be_discontinuous(self.graph):
            return np.zeros(self.node_count, bool)
        mask = self.dependency_graph.discontinuous_mask[: self.node_count] & self.latent_mask & ~self.integer_mask
        for statement in self.statements:
            if statement.target.shape:  # its transform mixes the elements of a row
                nodes = self.get_nodes(statement.target)
                mask[nodes] = mask[nodes].any(axis=tuple(range(1, nodes.ndim)), keepdims=True)
        return mask

    @cached_property
    def gradient_free_mask(self) -> np.ndarray:
        """The nodes, of all stages, that are not left to a joint update of the continuous nodes."""
        if self.method == "gibbs":
            return self.latent_mask
        return self.integer_mask | self.discontinuous_mask if self.method == "nuts" else self.integer_mask

    @cached_property
    def term_reachability(self) -> sparse.csr_array | None:
        """For each gradient-free node in order, the terms that depend on it. None if the matrix is too large."""
        return self.dependency_graph.compute_term_reachability(np.flatnonzero(self.gradient_free_mask))


def build_planning_context(graph: Graph, method: str) -> PlanningContext:
    """Return the context, for a graph in which gradient-free nodes with random bounds are untransformed.

    Under an interval transform, changing a bound would move all the nodes within it.
    """
    context = PlanningContext(graph, method)
    bounded_statements = [
        statement
        for statement in context.statements
        if method == "nuts"
        and not statement.target.shape
        and has_random_support(statement.distribution)
        and context.discontinuous_mask[context.get_nodes(statement.target)].all()
    ]
    if not bounded_statements:
        return context
    replacements: dict[Statement, list[Statement]] = {
        statement: [
            replace(statement, distribution=build_distribution_call("dflat")),
            build_potential(statement, statement.log_density, "prior", "within its bounds"),
        ]
        for statement in bounded_statements
    }
    untransformed_context = PlanningContext(graph.replace_statements(replacements), method)
    untransformed_context.discontinuous_mask |= context.discontinuous_mask
    return untransformed_context


def _may_be_discontinuous(graph: Graph) -> bool:
    """Return False if `graph` is certainly continuous, which avoids building the `DependencyGraph`."""
    definitions = (statement.value for statement in graph.statements if isinstance(statement, Deterministic))
    for expr in walk_expressions(*definitions, *map(get_log_density_term, get_density_statements(graph))):
        boundaries = get_bound_expressions(expr.distribution) if isinstance(expr, LogDensity) else ()
        indices = expr.indices if isinstance(expr, Ref) else ()
        if not all(
            isinstance(argument, Const) for argument in (*find_discontinuous_arguments(expr), *boundaries, *indices)
        ):
            return True
    return False
