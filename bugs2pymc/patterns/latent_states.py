"""Discrete latent arrays whose density factorizes as a mixture or as first-order Markov chains.

In a mixture, each row of the density depends on one element. In a chain, it may also depend on the element before.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import broadcast_rows, build_distribution_call, get_density_statements
from bugs2pymc.ir.expressions import ArrayAccess, collect_accesses
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement, Stochastic

NO_ELEMENT = -1


@dataclass(frozen=True, eq=False)
class LatentStates:
    """The array `name`, with all that the density computes from it."""

    name: str
    priors: tuple[Stochastic, ...]  # the latent statements of the array
    lower: float
    upper: float  # infinite for an unbounded count
    deterministics: tuple[Deterministic, ...]  # between the array and `terms`, in topological order
    # The priors and the observed statements that depend on the array, with the last flat index that each row reads.
    terms: dict[Stochastic, np.ndarray]
    time_axis: int | None  # None for a mixture
    lagged_accesses: frozenset[ArrayAccess]  # those that read the element before their term's last one

    @property
    def element_count(self) -> int:
        return sum(prior.iterations.row_count for prior in self.priors)


class _MismatchError(Exception):
    """The array is neither a mixture nor a chain."""


def find_latent_states(graph: Graph) -> Iterator[LatentStates]:
    """Yield each discrete latent array that matches, and that shares no density term with another discrete array."""
    priors = [statement for statement in graph.get_stochastic(Role.LATENT) if statement.distribution.family.is_discrete]
    for name in dict.fromkeys(prior.target.name for prior in priors):
        try:
            states = _match_array(graph, [prior for prior in priors if prior.target.name == name])
        except _MismatchError:
            continue
        other_targets = [prior.target for prior in priors if prior.target.name != name]
        shared_rows = find_descendants(graph, other_targets, is_deterministic).row_masks
        if not any(shared_rows[term].any() for term in states.terms):
            yield states


def _require_match(condition: object) -> None:
    if not condition:
        raise _MismatchError


def _match_array(graph: Graph, priors: list[Stochastic]) -> LatentStates:
    name = priors[0].target.name
    _require_match(all(prior.distribution.family.is_proper and not prior.target.shape for prior in priors))
    _require_match(not any(prior.distribution.family.observable_function for prior in priors))
    _require_match(not any(isinstance(s, Deterministic) and s.target.name == name for s in graph.statements))
    dependent_names = _find_dependent_names(graph, name)
    terms = list(priors)
    for statement in get_density_statements(graph):
        if statement not in priors and _list_read_names(statement, graph) & dependent_names:
            if not isinstance(statement, Stochastic) or statement.role is not Role.OBSERVED:
                raise _MismatchError
            terms.append(statement)
    _require_match(len(terms) > len(priors))
    deterministics = _find_deterministics(graph, name, dependent_names, terms)

    # For each element of an array that depends on the states, the last state that it reads.
    last_indices = {name: np.arange(graph.arrays[name].size)}
    row_indices: dict[Deterministic | Stochastic, np.ndarray] = {}
    for definition in deterministics:
        row_indices[definition] = _find_last_indices(definition, last_indices)
        target = definition.target
        last_indices.setdefault(target.name, np.full(graph.arrays[target.name].size, NO_ELEMENT))
        last_indices[target.name][target.get_candidate_indices()] = row_indices[definition][:, None]
    for term in terms:
        row_indices[term] = _find_last_indices(term, last_indices)
        _require_match((row_indices[term] != NO_ELEMENT).all())
        _require_match(term.target.name != name or (row_indices[term] == term.target.flat_indices).all())

    distances = _find_distances(name, [*terms, *deterministics[::-1]], row_indices, last_indices)
    bounds = [compute_constant_bounds(prior) for prior in priors]
    lower, upper = min(bound[0].min() for bound in bounds), max(bound[1].max() for bound in bounds)
    _require_match(np.isfinite(lower))
    return LatentStates(
        name,
        tuple(priors),
        float(np.ceil(lower)),
        float(np.floor(upper)),
        tuple(deterministics),
        {term: row_indices[term] for term in terms},
        _find_time_axis(graph.arrays[name].shape, distances),
        frozenset(access for access, distance in distances.items() if distance),
    )


def _list_read_names(statement: Statement, graph: Graph) -> set[str]:
    return {access.name for access in collect_accesses(*statement.inputs) if graph.compute_unknown_mask(access).any()}


def _find_dependent_names(graph: Graph, name: str) -> set[str]:
    """Return `name` and the arrays that are computed from it. A whole array counts, since it is printed as one."""
    reads = [(s.target.name, _list_read_names(s, graph)) for s in graph.statements if isinstance(s, Deterministic)]
    names = {name}
    while new_names := {target for target, read_names in reads if read_names & names} - names:
        names |= new_names
    return names


def _find_deterministics(
    graph: Graph, name: str, dependent_names: set[str], terms: list[Stochastic]
) -> list[Deterministic]:
    """Return every statement of the arrays that lie between `name` and `terms`, in topological order."""
    # Without the priors' inputs, a chain is no longer a recurrence.
    roots = graph.replace_statements(
        {
            statement: [_remove_inputs(statement)]
            for statement in graph.get_stochastic(*Role)
            if statement.target.name == name
        }
    )
    components = schedule_statements(roots)
    statements: set[Deterministic] = set()
    worklist: list[Deterministic | Stochastic] = [*terms]
    while worklist:
        read_names = _list_read_names(worklist.pop(), graph) & dependent_names - {name}
        for statement in graph.statements:
            if isinstance(statement, Deterministic | Stochastic) and statement.target.name in read_names:
                if not isinstance(statement, Deterministic):
                    raise _MismatchError
                if statement not in statements:
                    statements.add(statement)
                    worklist.append(statement)
    _require_match(
        all(component.levels is None or statements.isdisjoint(component.statements) for component in components)
    )
    ordered_statements = (component.statements[0] for component in components)
    return [s for s in ordered_statements if isinstance(s, Deterministic) and s in statements]


def _remove_inputs(statement: Stochastic) -> Stochastic:
    return Stochastic(
        iterations=statement.iterations,
        target=statement.target,
        distribution=build_distribution_call("dflat"),
        role=statement.role,
    )


def _iterate_dependencies(
    statement: Deterministic | Stochastic, last_indices: dict[str, np.ndarray]
) -> Iterator[tuple[ArrayAccess, np.ndarray]]:
    """Yield each access to a dependent array, with the last state behind each element: `(rows, elements)`."""
    exprs = (statement.log_density,) if isinstance(statement, Stochastic) else statement.inputs
    for access in collect_accesses(*exprs):
        if access.name in last_indices:
            indices = last_indices[access.name][access.get_candidate_indices()]
            yield access, broadcast_rows(indices, statement.iterations.row_count)


def _find_last_indices(statement: Deterministic | Stochastic, last_indices: dict[str, np.ndarray]) -> np.ndarray:
    columns = [indices.max(axis=1) for _, indices in _iterate_dependencies(statement, last_indices)]
    return np.max([np.full(statement.iterations.row_count, NO_ELEMENT), *columns], axis=0)


def _find_distances(
    name: str,
    statements: list[Deterministic | Stochastic],
    row_indices: dict[Deterministic | Stochastic, np.ndarray],
    last_indices: dict[str, np.ndarray],
) -> dict[ArrayAccess, int]:
    """Return how far each access to `name` lies before its term's last state. `statements` lists readers first."""
    array_distances: dict[str, int] = {}
    access_distances: dict[ArrayAccess, int] = {}
    for statement in statements:
        offset = array_distances.setdefault(statement.target.name, 0) if isinstance(statement, Deterministic) else 0
        for access, indices in _iterate_dependencies(statement, last_indices):
            differences = (row_indices[statement][:, None] - indices)[indices != NO_ELEMENT]
            if len(differences):
                distance = offset + int(differences[0])
                _require_match((differences == differences[0]).all())
                if access.name == name:
                    _require_match(access_distances.setdefault(access, distance) == distance)
                else:
                    _require_match(array_distances.setdefault(access.name, distance) == distance)
    return access_distances


def _find_time_axis(shape: tuple[int, ...], distances: dict[ArrayAccess, int]) -> int | None:
    """Return the axis along which every lagged access reads the preceding element, or None if there is no lag."""
    if not (lags := {access: distance for access, distance in distances.items() if distance}):
        return None
    for axis, extent in enumerate(shape):
        stride = prod(shape[axis + 1 :])
        if all(
            distance == stride and (access.get_candidate_indices() // stride % extent < extent - 1).all()
            for access, distance in lags.items()
        ):
            return axis
    raise _MismatchError
