"""Legalize order constraints: rewrite mutually bounded nodes so that each is bounded only by earlier nodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis import graph_algorithms
from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.ir.editing import (
    build_constant,
    build_distribution_call,
    filter_rows,
    find_definitions,
    format_target_names,
    get_span,
    group_indices_by_key,
    is_fixed_access,
    rebind_counters,
)
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    Ref,
    collect_accesses,
    select_expr_rows,
)
from bugs2pymc.ir.graph import Deterministic, Graph, IterationSpace, Potential, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.lazy_imports import csgraph, sparse
from bugs2pymc.transforms.bounds import BoundConstraint, Side, apply_bound_constraints
from bugs2pymc.transforms.legalization.recurrences import build_dependency_predicate
from bugs2pymc.transforms.rewrite import Rewrite

STATEMENT_DESCRIPTION = "an order constraint: bounded by the preceding nodes"


def legalize_order_constraints(graph: Graph) -> Rewrite | None:
    """Use the product of the unbounded densities on the ordered region, where a `dunif` contributes a factor 1."""
    regions = [
        _OrderedRegion(graph, component) for component in schedule_statements(graph) if component.has_bound_cycle
    ]
    if not regions:
        return None
    replacements = {
        statement: statements for region in regions for statement, statements in region.unbounded_statements.items()
    }
    unbounded_graph = graph.replace_statements(replacements)
    external_constraints, internal_lower_constraints, potential_constraints = (
        [constraint for constraint_list in constraint_lists for constraint in constraint_list]
        for constraint_lists in zip(*(r.build_constraints() for r in regions), strict=True)
    )
    new_graph = apply_bound_constraints(
        unbounded_graph, external_constraints + internal_lower_constraints, STATEMENT_DESCRIPTION
    )
    if any(component.has_bound_cycle for component in schedule_statements(new_graph)):
        new_graph, potential_constraints = (
            apply_bound_constraints(unbounded_graph, external_constraints, STATEMENT_DESCRIPTION),
            internal_lower_constraints + potential_constraints,
        )
    new_graph = replace(
        new_graph, statements=(*new_graph.statements, *map(_build_indicator_potential, potential_constraints))
    )
    return Rewrite(new_graph, (f"{format_target_names(replacements)}: sampled under an order constraint",))


def _build_indicator_potential(constraint: BoundConstraint) -> Potential:
    rows = IterationSpace(len(constraint.flat_indices))
    condition = build_call(
        ">=" if constraint.side is Side.LOWER else "<=",
        FlatAccess(constraint.name, constraint.flat_indices),
        rebind_counters(constraint.bound, rows),
    )
    return Potential(
        name=f"{constraint.name}_order", value=build_call("log", condition), iterations=rows, note="an order constraint"
    )


@dataclass(frozen=True, eq=False)
class _BoundOperand:
    """One operand of the maximum (for a lower bound) or minimum (for an upper bound) that bounds `node_indices`."""

    node_indices: np.ndarray
    side: Side
    value: Expr


class _OrderedRegion:
    """The rows of a cyclic component, numbered as nodes, with the bounds removed from those on a cycle."""

    def __init__(self, graph: Graph, component: StrongComponent) -> None:
        self.graph, self.statements, self.reads_component = (
            graph,
            component.statements,
            build_dependency_predicate(component, graph),
        )
        row_counts = [statement.iterations.row_count for statement in component.statements]
        self.node_offsets = dict(zip(component.statements, np.cumsum([0, *row_counts]).tolist(), strict=False))
        self.statement_indices = np.repeat(np.arange(len(row_counts)), row_counts)
        self.on_cycle = self._find_cycle_nodes()
        self.upper_bounds = np.full(sum(row_counts), np.inf)
        self.unbounded_statements: dict[Statement, list[Statement]] = {}
        self.order_edges = [np.zeros((2, 0), int)]  # columns are (lesser node, greater node)
        self.bounds: list[_BoundOperand] = []
        for statement in component.statements:
            if isinstance(statement, Stochastic):
                self._remove_bounds(statement)

    def _find_dependency_edges(self, statement: Statement, exprs: tuple[Expr, ...]) -> np.ndarray:
        """Return the edges from each node that `exprs` read to the node of `statement` that reads it."""
        edges = [np.zeros((2, 0), int)]
        for access in collect_accesses(*exprs):
            flat_indices = np.broadcast_to(
                access.get_candidate_indices(),
                (statement.iterations.row_count, access.get_candidate_indices().shape[1]),
            )
            for parent, member_indices, rows in find_definitions(self.graph, access.name, flat_indices.ravel()):
                if parent in self.node_offsets:
                    edges.append(
                        np.stack(
                            [
                                self.node_offsets[parent] + rows,
                                self.node_offsets[statement] + member_indices // flat_indices.shape[1],
                            ]
                        )
                    )
        return np.hstack(edges)

    def _find_cycle_nodes(self) -> np.ndarray:
        edges = np.hstack([self._find_dependency_edges(statement, statement.inputs) for statement in self.statements])
        adjacency = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(len(self.statement_indices),) * 2)
        component_labels = csgraph.connected_components(adjacency, connection="strong")[1]
        if (is_self_edge := edges[0] == edges[1]).any():
            raise self._build_cycle_error(edges[0, is_self_edge][0], "is its own bound")
        is_uniform = np.array([_is_uniform(statement) for statement in self.statements])[self.statement_indices]
        for statement in self.statements:
            if isinstance(statement, Stochastic) and not _is_uniform(statement):
                parents, node_indices = self._find_dependency_edges(statement, statement.distribution.args)
                parameter_cycle_labels = component_labels[
                    node_indices[component_labels[parents] == component_labels[node_indices]]
                ]
                if (is_invalid := is_uniform & np.isin(component_labels, parameter_cycle_labels)).any():
                    raise self._build_cycle_error(
                        int(np.argmax(is_invalid)), "is uniform between nodes whose distributions depend on it"
                    )
        return np.bincount(component_labels)[component_labels] > 1

    def _build_cycle_error(self, node: int, reason: str) -> BugsError:
        statement = self.statements[self.statement_indices[node]]
        target = self._build_target_access(np.array([node]))
        return make_error(
            "directed-cycle",
            f"{self.graph.arrays[target.name].format_element(target.flat_indices.flat[0])} {reason}",
            get_span(statement),
            help="nodes may bound each other only so as to put them in an order",
        )

    def _build_target_access(self, node_indices: np.ndarray) -> FlatAccess:
        """Return an access to the targets of `node_indices`, which must belong to one statement."""
        statement = self.statements[self.statement_indices[node_indices[0]]]
        assert not isinstance(statement, Potential)
        return FlatAccess(
            statement.target.name, statement.target.flat_indices[node_indices - self.node_offsets[statement]]
        )

    def _remove_bounds(self, statement: Stochastic) -> None:
        statement_nodes = self.node_offsets[statement] + np.arange(statement.iterations.row_count)
        for subset in filter_rows(statement, self.on_cycle[statement_nodes]):
            if subset.target.shape:
                raise self._build_cycle_error(
                    statement_nodes[0], "is part of a vector, which cannot be in an order constraint"
                )
            node_indices, is_uniform = statement_nodes[self.on_cycle[statement_nodes]], _is_uniform(statement)
            self.upper_bounds[node_indices] = compute_constant_bounds(subset)[1]
            for side in Side:
                for bound in (
                    side.get_bound(subset.distribution),
                    side.get_support_argument(subset.distribution) if is_uniform else None,
                ):
                    if bound is not None:
                        self._expand_bound(_BoundOperand(node_indices, side, bound))
            distribution = (
                build_distribution_call("dflat")
                if is_uniform
                else DistributionCall(subset.distribution.family, subset.distribution.args)
            )
            self.unbounded_statements[statement] = [
                *filter_rows(statement, ~self.on_cycle[statement_nodes]),
                replace(subset, distribution=distribution),
            ]

    def _expand_bound(self, bound: _BoundOperand) -> None:
        """Expand `bound` through max, min and copies into its operands."""
        value, function_name = bound.value, "max" if bound.side is Side.LOWER else "min"
        if isinstance(value, Call) and value.function.name == f"p{function_name}":
            for arg in value.args:
                self._expand_bound(replace(bound, value=arg))
        elif isinstance(value, Call) and value.function.name == function_name and is_fixed_access(value.args[0]):
            (vector,) = collect_accesses(value.args[0])[:1]
            for flat_indices in vector.flat_indices.T:
                self._expand_bound(replace(bound, value=FlatAccess(vector.name, flat_indices)))
        elif isinstance(value, Ref | FlatAccess) and is_fixed_access(value):
            self._expand_access_bound(bound, value.name, np.broadcast_to(value.flat_indices, bound.node_indices.shape))
        else:
            self.bounds.append(bound)

    def _expand_access_bound(self, bound: _BoundOperand, name: str, flat_indices: np.ndarray) -> None:
        known_values = self.graph.arrays[name].known_values.ravel()[flat_indices]
        if (is_known := ~np.isnan(known_values)).any():
            self.bounds.append(_BoundOperand(bound.node_indices[is_known], bound.side, Const(known_values[is_known])))
        for statement, member_indices, rows in find_definitions(self.graph, name, flat_indices):
            node_indices = bound.node_indices[member_indices]
            if statement not in self.node_offsets or statement.target.shape:
                self.bounds.append(
                    _BoundOperand(node_indices, bound.side, FlatAccess(name, flat_indices[member_indices]))
                )
            elif isinstance(statement, Deterministic):
                self._expand_bound(_BoundOperand(node_indices, bound.side, select_expr_rows(statement.value, rows)))
            else:
                self.order_edges.append(
                    np.stack([node_indices, self.node_offsets[statement] + rows][:: bound.side.value])
                )

    def build_constraints(self) -> tuple[list[BoundConstraint], list[BoundConstraint], list[BoundConstraint]]:
        """Return the external constraints, the internal lower constraints and the internal upper constraints."""
        lesser_nodes, greater_nodes = np.unique(np.hstack(self.order_edges), axis=1)
        levels = graph_algorithms.compute_topological_levels(len(self.statement_indices), lesser_nodes, greater_nodes)
        if (levels == graph_algorithms.UNDEFINED_LEVEL).any():
            raise self._build_cycle_error(
                graph_algorithms.find_cycle(levels, lesser_nodes, greater_nodes)[0],
                "must lie both above and below another node",
            )
        external_constraints, internal_lower_constraints, potential_constraints = (
            list[BoundConstraint](),
            list[BoundConstraint](),
            list[BoundConstraint](),
        )
        for _, indices in group_indices_by_key(self.statement_indices[lesser_nodes]):
            internal_lower_constraints += self._convert_to_constraints(
                _BoundOperand(greater_nodes[indices], Side.LOWER, self._build_target_access(lesser_nodes[indices]))
            )
        random_upper_bounds = []  # defined outside the component
        for bound in self.bounds:
            if self.reads_component(bound.value):
                (internal_lower_constraints if bound.side is Side.LOWER else potential_constraints).extend(
                    self._convert_to_constraints(bound)
                )
            elif bound.side is Side.UPPER and isinstance(bound.value, Const):
                np.minimum.at(self.upper_bounds, bound.node_indices, bound.value.value)
            else:
                external_constraints += self._convert_to_constraints(bound)
                random_upper_bounds += [bound] * (bound.side is Side.UPPER)
        # Propagate upper bounds to lesser nodes, so that no node can leave a later node an empty interval.
        inherited_rows = np.full((len(random_upper_bounds), len(levels)), -1)
        for source_rows, upper_bound in zip(inherited_rows, random_upper_bounds, strict=True):
            source_rows[upper_bound.node_indices] = np.arange(len(upper_bound.node_indices))
        for _, indices in group_indices_by_key(-levels[greater_nodes]):
            np.minimum.at(self.upper_bounds, lesser_nodes[indices], self.upper_bounds[greater_nodes[indices]])
            np.maximum.at(inherited_rows.T, lesser_nodes[indices], inherited_rows.T[greater_nodes[indices]])
        for source_rows, upper_bound in zip(inherited_rows, random_upper_bounds, strict=True):
            source_rows[upper_bound.node_indices] = -1
            node_indices = np.flatnonzero(source_rows >= 0)
            external_constraints += self._convert_to_constraints(
                _BoundOperand(node_indices, Side.UPPER, select_expr_rows(upper_bound.value, source_rows[node_indices]))
            )
        node_indices = np.flatnonzero(np.isfinite(self.upper_bounds))
        external_constraints += self._convert_to_constraints(
            _BoundOperand(node_indices, Side.UPPER, Const(self.upper_bounds[node_indices]))
        )
        return external_constraints, internal_lower_constraints, potential_constraints

    def _convert_to_constraints(self, bound: _BoundOperand) -> Iterator[BoundConstraint]:
        for _, indices in group_indices_by_key(self.statement_indices[bound.node_indices]):
            target, value = (
                self._build_target_access(bound.node_indices[indices]),
                select_expr_rows(bound.value, indices),
            )
            if isinstance(value, Const) and value.source_expr is None:
                value = build_constant(value.value)
            yield BoundConstraint(target.name, target.flat_indices, bound.side, value)


def _is_uniform(statement: Statement) -> bool:
    return isinstance(statement, Stochastic) and statement.distribution.family.is_uniform
