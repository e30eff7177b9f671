"""Order the statements of a translation topologically, preferring priors first and then BUGS source order."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence

from bugs2pymc.analysis.element_reads import find_parent_indices
from bugs2pymc.analysis.scheduling import StrongComponent, schedule_statements
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.translation.inputs import collect_array_names


def find_parents(statement: Statement, graph: Graph) -> set[Statement]:
    return {graph.statements[statement_index] for statement_index in find_parent_indices(statement, graph)}


def find_predictive_statements(graph: Graph) -> set[Statement]:
    """Return the generated statements that the density does not read, and all their descendants."""
    density_ancestors: set[Statement] = set(get_density_statements(graph))
    components = schedule_statements(graph)
    parent_sets = {statement: find_parents(statement, graph) for statement in graph.statements}
    for component in reversed(components):
        if density_ancestors.intersection(component.statements):
            density_ancestors.update(
                component.statements, *(parent_sets[statement] for statement in component.statements)
            )
    predictive_statements: set[Statement] = set()
    for component in components:
        if not density_ancestors.intersection(component.statements) and any(
            isinstance(statement, Stochastic) or predictive_statements & parent_sets[statement]
            for statement in component.statements
        ):
            predictive_statements.update(component.statements)
    return predictive_statements


def sort_components(
    graph: Graph,
    deferred_statements: Collection[Statement],
    groups: Iterable[Sequence[Statement]] = (),
    late_statements: Collection[Statement] = (),
) -> Iterator[StrongComponent]:
    """Yield the strongly connected components in topological order, with `deferred_statements` last.

    The statements of each of `groups` form one component, which must not create a cycle. `late_statements` are
    last among the deferred statements, or among the others.
    """
    group_components = {statement: StrongComponent(tuple(group), None) for group in groups for statement in group}
    components = list(
        {
            (merged := group_components.get(component.statements[0], component)).statements[0]: merged
            for component in schedule_statements(graph)
        }.values()
    )
    component_indices = {
        statement: index for index, component in enumerate(components) for statement in component.statements
    }
    pending_parents = [
        {component_indices[parent] for statement in component.statements for parent in find_parents(statement, graph)}
        - {index}
        for index, component in enumerate(components)
    ]
    child_indices: list[list[int]] = [[] for _ in components]
    for index, parent_indices in enumerate(pending_parents):
        for parent in parent_indices:
            child_indices[parent].append(index)

    def compute_priority(index: int) -> tuple[bool, bool, bool, int, int]:
        statement = components[index].statements[0]
        is_prior = (
            isinstance(statement, Stochastic) and statement.role is not Role.OBSERVED and not pending_parents[index]
        )
        return (
            statement in deferred_statements,
            statement in late_statements,
            not is_prior,
            statement.syntax_node.span.start if statement.syntax_node else -1,
            index,
        )

    priorities = list(map(compute_priority, range(len(components))))
    ready_heap = sorted(priorities[index] for index, parent_indices in enumerate(pending_parents) if not parent_indices)
    while ready_heap:
        index = heapq.heappop(ready_heap)[-1]
        yield components[index]
        for child in child_indices[index]:
            pending_parents[child].remove(index)
            if not pending_parents[child]:
                heapq.heappush(ready_heap, priorities[child])


class PendingConstants:
    """Constant statements that are not yet emitted. Each is emitted just before its first use."""

    def __init__(self, statements: Sequence[Deterministic]) -> None:
        self.statement_order = {statement: index for index, statement in enumerate(statements)}
        self.pending_by_array: dict[str, list[Deterministic]] = {}
        for statement in statements:
            self.pending_by_array.setdefault(statement.target.name, []).append(statement)

    def pop_dependencies(self, statements: Sequence[Statement]) -> list[Deterministic]:
        dependencies: list[Deterministic] = []
        worklist = list(statements)
        while worklist:
            statement = worklist.pop()
            for array in collect_array_names(
                *statement.inputs, *(() if isinstance(statement, Potential) else [statement.target])
            ):
                dependencies += (definitions := self.pending_by_array.pop(array, []))
                worklist += definitions
        return sorted(dependencies, key=self.statement_order.__getitem__)

    def pop_remaining(self) -> list[Deterministic]:
        return self.pop_dependencies(
            [statement for statements in self.pending_by_array.values() for statement in statements]
        )
