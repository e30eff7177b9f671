"""State augmentation, which makes a chain of indicators with history dependence first-order Markov.

In `z[t] ~ dbern(phi * z[t - 1] + gamma * prod(q[1:(t - 1)]))` each step depends on all earlier steps. With an auxiliary
node that equals the cumulative product with probability 1, each step depends only on the previous step.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bugs2pymc.analysis.intervals import compute_value_range
from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.analysis.value_properties import IntegerPredicate
from bugs2pymc.ir.editing import build_constant, build_distribution_call
from bugs2pymc.ir.expressions import (
    ArrayAccess,
    Call,
    Const,
    Expr,
    FlatAccess,
    Ref,
    make_scalar,
    map_children,
    walk_expressions,
)
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.transforms.simplification.deduplication import schedule_deterministics

# The binary operator and the identity element of each reduction over {0, 1}.
REDUCTION_OPERATORS = {"prod": ("*", 1), "min": ("*", 1), "max": ("pmax", 0), "sum": ("+", 0)}
MIN_PREFIX_LENGTHS = 4  # heuristic: reductions over one array with this many distinct lengths are treated as cumulative
PADDING_INDEX = -1


class _ReductionKey(NamedTuple):
    function_name: str
    array_name: str
    is_complemented: bool  # the reduction is over 1 - element


def augment_state(graph: Graph) -> tuple[Graph, list[Stochastic]]:
    """Return an equivalent graph and its auxiliary statements. Marginalize these: single-site updates cannot mix."""
    binary_analysis = _BinaryAnalysis(graph)
    reductions: dict[_ReductionKey, dict[Expr, np.ndarray]] = defaultdict(dict)
    for subexpr in walk_expressions(*(expr for statement in graph.statements for expr in statement.inputs)):
        if (
            isinstance(subexpr, Call)
            and subexpr.function.name in REDUCTION_OPERATORS
            and (matched_reduction := _match_reduction(subexpr, binary_analysis))
        ):
            reductions[matched_reduction[0]][subexpr] = matched_reduction[1]
    states = {
        statement: _build_point_mass(statement.target, statement.value, statement.iterations, np.ones(1))
        for component in schedule_deterministics(graph)
        if component.levels is not None
        for statement in component.statements
        if isinstance(statement, Deterministic)
        and binary_analysis.is_binary(statement.target)
        and not statement.target.shape
    }
    prefix_statements: list[Stochastic] = []
    substitutions: dict[Expr, Expr] = {}
    for key, calls in reductions.items():
        if (
            len({length for flat_indices in calls.values() for length in (flat_indices != PADDING_INDEX).sum(axis=1)})
            >= MIN_PREFIX_LENGTHS
        ):
            array, prefix_statement, final_states = _build_prefix_states(key, list(calls.values()), graph)
            graph = graph.replace_statements({}, array)
            prefix_statements.append(prefix_statement)
            substitutions.update(zip(calls, final_states, strict=True))

    def substitute_reductions(expr: Expr) -> Expr:
        return substitutions.get(expr) or map_children(expr, substitute_reductions)

    auxiliary_statements = [*prefix_statements, *(state.map_inputs(substitute_reductions) for state in states.values())]
    retained_statements = (
        statement.map_inputs(substitute_reductions) for statement in graph.statements if statement not in states
    )
    return replace(graph, statements=(*retained_statements, *auxiliary_statements)), auxiliary_statements


def _build_point_mass(
    target: ArrayAccess, value: Expr, iteration_space: IterationSpace, upper_bound: np.ndarray
) -> Stochastic:
    distribution = build_distribution_call("dbin", make_scalar(1), value, upper=build_constant(upper_bound))
    return Stochastic(target=target, distribution=distribution, role=Role.LATENT, iterations=iteration_space)


def _match_reduction(call: Call, binary_analysis: "_BinaryAnalysis") -> tuple[_ReductionKey, np.ndarray] | None:
    """If `call` reduces binary elements, return its key and the flat indices that each row accesses."""
    vector, range_mask, is_complemented = call.args[0], np.ones(1), False
    match vector:
        case Call(function, (Const(mask), terms, Const(fill_value))) if (
            function.name == "ifelse"
        ):  # masks a ragged range
            if mask.shape[1:] == terms.shape and (fill_value == REDUCTION_OPERATORS[call.function.name][1]).all():
                vector, range_mask = terms, mask
    match vector:
        case Call(function, (Const(value), terms)) if function.name == "-" and (value == 1).all():
            vector, is_complemented = terms, True
    if (
        isinstance(vector, Ref | FlatAccess)
        and vector.shape == call.args[0].shape
        and binary_analysis.is_binary(vector)
    ):
        return _ReductionKey(call.function.name, vector.name, is_complemented), np.where(
            range_mask, vector.get_candidate_indices(), PADDING_INDEX
        )
    return None


def _build_prefix_states(
    key: _ReductionKey, index_matrices: list[np.ndarray], graph: Graph
) -> tuple[Array, Stochastic, list[FlatAccess]]:
    """Build a trie with a constant root and a state per distinct prefix. Also return each vector's final state."""
    operator, identity = REDUCTION_OPERATORS[key.function_name]
    name = graph.make_unique_name(f"{key.array_name}.{key.function_name}")
    width = max(matrix.shape[1] for matrix in index_matrices)
    table = np.vstack(
        [
            np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])), constant_values=PADDING_INDEX)
            for matrix in index_matrices
        ]
    )
    current_states = np.zeros(len(table), np.intp)
    trie_edges: list[np.ndarray] = []  # per state: parent state, appended element, prefix length
    for depth, column in enumerate(table.T):
        is_active = column != PADDING_INDEX
        unique_edges, inverse_indices = np.unique(
            np.column_stack([current_states, column])[is_active], axis=0, return_inverse=True
        )
        current_states[is_active] = 1 + sum(map(len, trie_edges)) + inverse_indices.ravel()
        trie_edges.append(np.column_stack([unique_edges, np.full(len(unique_edges), depth + 1)]))
    parent_states, element_indices, length = np.vstack(trie_edges).T
    term = FlatAccess(key.array_name, element_indices)
    value = build_call(
        operator,
        FlatAccess(name, parent_states),
        build_call("-", make_scalar(1), term) if key.is_complemented else term,
    )
    target = FlatAccess(name, 1 + np.arange(len(parent_states)))
    statement = _build_point_mass(
        target, value, IterationSpace(len(parent_states)), length if key.function_name == "sum" else np.ones(1)
    )
    array = Array(name, np.append(float(identity), np.full(len(parent_states), np.nan)))
    final_states = np.split(current_states, np.cumsum([len(matrix) for matrix in index_matrices])[:-1])
    return array, statement, [FlatAccess(name, state_indices) for state_indices in final_states]


class _BinaryAnalysis:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._is_integer = IntegerPredicate(graph)
        continuous_targets = [
            statement.target
            for statement in graph.get_stochastic(Role.LATENT)
            if not statement.distribution.family.is_discrete
        ]
        self._continuous_descendants = find_descendants(graph, continuous_targets, is_deterministic)

    def is_binary(self, access: ArrayAccess) -> bool:
        """Return whether the values of `access` are in {0, 1}, and not functions of a continuous latent node."""
        if self._continuous_descendants.intersects(access) or not self._is_integer(access):
            return False
        lower, upper = compute_value_range(access, self._graph)
        return lower >= 0 and upper <= 1
