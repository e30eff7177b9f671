"""Assigns nodes to the registered step methods. Planning uses only the graph, and compiles nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc.analysis import cost
from bugs2pymc.analysis.dependencies import NO_INDEX
from bugs2pymc.errors import Span
from bugs2pymc.ir.editing import get_span
from bugs2pymc.ir.expressions import FlatAccess
from bugs2pymc.ir.graph import Array, Deterministic, Graph
from bugs2pymc.sampling.compound.bound_steps import BoundStage, BoundStep
from bugs2pymc.sampling.compound.stages import find_copy_statements, find_stages, get_source_name
from bugs2pymc.sampling.steps.context import PlanningContext, build_domain_table, build_planning_context
from bugs2pymc.sampling.steps.interface import Assignment, KernelContext, Output, StepMethod
from bugs2pymc.sampling.steps.registry import STEP_METHODS

if TYPE_CHECKING:
    from bugs2pymc.codegen import GeneratedModel
    from bugs2pymc.native import Density, EntryPoint


@dataclass(frozen=True, eq=False)
class Step:
    method: StepMethod
    assignment: Assignment
    output_arrays: tuple[str, ...]  # the array that holds each of the assignment's required outputs


@dataclass(frozen=True, eq=False)
class Stage:
    steps: tuple[Step, ...]
    copy_nodes: np.ndarray  # they hold the values of `cut()`, and are assigned the values of `source_nodes`
    source_nodes: np.ndarray
    source_arrays: tuple[str, ...]
    span: Span | None


@dataclass(frozen=True, eq=False)
class StepPlan:
    graph: Graph  # `context.graph` with a deterministic array for each required output
    context: PlanningContext
    stages: tuple[Stage, ...]

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage.steps]

    @property
    def exports(self) -> tuple[str, ...]:
        """The arrays that the entry points return."""
        source_arrays = (name for stage in self.stages for name in stage.source_arrays)
        return tuple(dict.fromkeys([*source_arrays, *(name for step in self.steps for name in step.output_arrays)]))

    @property
    def descriptions(self) -> tuple[str, ...]:
        return tuple(
            f"stage {stage_number} of cut(), " * (len(self.stages) > 1) + description
            for stage_number, stage in enumerate(self.stages, 1)
            for description in _describe_stage(stage, self.context)
        )

    def list_entry_points(self, generated_model: GeneratedModel) -> list[EntryPoint]:
        """Return the entry points that `bind_to_density` requires of the density."""
        entry_points = [
            *(self._get_outputs_entry(stage.source_arrays, generated_model) for stage in self.stages),
            *(self._get_outputs_entry(step.output_arrays, generated_model) for step in self.steps),
            *(self._get_log_density_entry(step, generated_model) for step in self.steps),
        ]
        return list(dict.fromkeys(filter(None, entry_points)))

    def _get_outputs_entry(self, arrays: tuple[str, ...], generated_model: GeneratedModel) -> EntryPoint | None:
        from bugs2pymc.native import EntryPoint

        labels = {access.name: label for label, access in generated_model.exports.items()}
        return EntryPoint(outputs=tuple(labels[name] for name in arrays)) if arrays else None

    def _get_log_density_entry(self, step: Step, generated_model: GeneratedModel) -> EntryPoint | None:
        from bugs2pymc.native import EntryPoint

        is_changed = np.zeros(self.context.node_count, bool)
        is_changed[step.assignment.changed_nodes] = True
        labels = tuple(
            label
            for label, access in generated_model.free_variables.items()
            if is_changed[self.context.get_nodes(access)].any()
        )
        is_unused = step.method.uses_gradient or step.method.uses_outputs_only
        return None if is_unused else EntryPoint(conditional_variables=labels)

    def _estimate_evaluation_cost(self, step: Step) -> float:
        if step.method.uses_gradient:
            return cost.estimate_leapfrog_cost(self.context.graph)
        if step.output_arrays:
            outputs = [FlatAccess(name, np.arange(self.graph.arrays[name].size)) for name in step.output_arrays]
            return cost.estimate_outputs_cost(self.graph, outputs)
        return cost.VALUE_COST_FRACTION * cost.estimate_evaluation_cost(self.context.graph)

    def find_position_indices(self, generated_model: GeneratedModel, density: Density) -> np.ndarray:
        """Return the position index of each node, or `NO_INDEX`."""
        position_indices = np.full(self.context.node_count, NO_INDEX)
        for label, access in generated_model.free_variables.items():
            nodes = self.context.get_nodes(access).reshape(len(access.flat_indices), -1)
            indices = np.arange(density.size)[density.slices[label]].reshape(len(nodes), -1)
            position_indices[nodes[:, : indices.shape[1]]] = indices  # a simplex has fewer coordinates than elements
        return position_indices

    def bind_to_density(self, generated_model: GeneratedModel, density: Density) -> tuple[BoundStage, ...]:
        """Return the stages in terms of the coordinates and entry points of `density`."""
        position_indices = self.find_position_indices(generated_model, density)
        domains, has_position = build_domain_table(density.size), position_indices != NO_INDEX
        domains[position_indices[has_position]] = self.context.domains[has_position]

        leapfrog_cost = cost.estimate_leapfrog_cost(self.context.graph)

        def get_address(entry_point: EntryPoint | None) -> int:
            return density.get_entry_address(entry_point) if entry_point else 0

        def bind_step(step: Step) -> BoundStep:
            sizes = [self.graph.arrays[name].size for name in step.output_arrays]
            output_slices = {
                name: slice(stop - size, stop)
                for name, size, stop in zip(step.assignment.required_outputs, sizes, accumulate(sizes), strict=True)
            }
            return BoundStep(
                step.method,
                step.assignment,
                KernelContext(
                    density, position_indices, domains, output_slices, free_variables=generated_model.free_variables
                ),
                get_address(self._get_log_density_entry(step, generated_model)),
                get_address(self._get_outputs_entry(step.output_arrays, generated_model)),
                step.assignment.estimated_cost / leapfrog_cost,
                self._estimate_evaluation_cost(step) / leapfrog_cost,
            )

        def bind_stage(stage: Stage) -> BoundStage:
            output_indices, source_count = np.full(self.context.node_count, NO_INDEX), 0
            for name in stage.source_arrays:
                size = self.graph.arrays[name].size
                output_indices[self.context.offsets[name] + np.arange(size)] = source_count + np.arange(size)
                source_count += size
            return BoundStage(
                tuple(map(bind_step, stage.steps)),
                position_indices[stage.copy_nodes],
                output_indices[stage.source_nodes],
                get_address(self._get_outputs_entry(stage.source_arrays, generated_model)),
                source_count,
                stage.span,
            )

        return tuple(map(bind_stage, self.stages))


def plan_steps(graph: Graph, *, method: str = "nuts", first_methods: Sequence[StepMethod] = ()) -> StepPlan | None:
    """Return the steps for an optimized `graph`, or None if NUTS alone suffices.

    `method="metropolis"` replaces NUTS by a random walk, and `method="gibbs"` updates one node at a time.
    `first_methods` claim nodes before the registered methods.
    """
    context = build_planning_context(graph, method)
    output_statements: dict[Output, Deterministic] = {}
    stages = tuple(_plan_stages(context, [*first_methods, *STEP_METHODS], output_statements))
    if len(stages) == 1 and all(step.method.is_default for step in stages[0].steps):
        return None
    arrays = {
        statement.target.name: Array(statement.target.name, np.full(statement.target.flat_indices.size, np.nan))
        for statement in output_statements.values()
    }
    graph = replace(
        context.graph,
        arrays={**context.graph.arrays, **arrays},
        statements=(*context.graph.statements, *output_statements.values()),
    )
    return StepPlan(graph, context, stages)


def _plan_stages(
    context: PlanningContext, methods: Sequence[StepMethod], output_statements: dict[Output, Deterministic]
) -> Iterator[Stage]:
    stage_indices, copy_nodes, source_nodes = np.zeros(context.node_count, np.int8), *np.empty((2, 0), np.intp)
    if all_copies := find_copy_statements(context.graph):
        staging = find_stages(context.dependency_graph)
        stage_indices = staging.stage_indices[: context.node_count]
        copy_nodes, source_nodes = staging.copy_nodes, staging.source_nodes
    for stage_index in range(stage_indices.max(initial=0) + 1):
        in_stage = stage_indices == stage_index
        copies = [statement for statement in all_copies if in_stage[context.get_nodes(statement.target)].any()]
        yield Stage(
            tuple(_plan_stage_steps(context, methods, in_stage & context.latent_mask, output_statements)),
            copy_nodes[in_stage[copy_nodes]],
            source_nodes[in_stage[copy_nodes]],
            tuple(dict.fromkeys(get_source_name(statement, context.graph) for statement in copies)),
            get_span(copies[0]) if copies else None,
        )


def _plan_stage_steps(
    context: PlanningContext,
    methods: Sequence[StepMethod],
    stage_mask: np.ndarray,
    output_statements: dict[Output, Deterministic],
) -> Iterator[Step]:
    context.stage_mask, context.unassigned_mask, context.claimed_masks = stage_mask, stage_mask.copy(), {}
    for method in methods:
        for assignment in list(method.propose_assignments(context)):
            assert context.unassigned_mask[assignment.nodes].all(), f"{type(method).__name__} claims an assigned node"
            context.unassigned_mask[assignment.nodes] = False
            context.claimed_masks.setdefault(type(method), np.zeros_like(stage_mask))[assignment.nodes] = True
            output_arrays = _define_outputs(context.graph, assignment.required_outputs, output_statements)
            yield Step(method, assignment, tuple(output_arrays))


def _define_outputs(
    graph: Graph, outputs: Mapping[str, Output], statements: dict[Output, Deterministic]
) -> Iterator[str]:
    """Yield the array name of each of `outputs`. Add a statement to `statements` for each that has none yet."""
    for output in outputs.values():
        if output not in statements:
            shape = (output.iterations.row_count, *output.value.shape)
            name = graph.make_unique_name(f"step_output{len(statements) + 1}")
            statements[output] = Deterministic(
                target=FlatAccess(name, np.arange(prod(shape)).reshape(shape)),
                value=output.value,
                iterations=output.iterations,
            )
        yield statements[output].target.name


def _describe_stage(stage: Stage, context: PlanningContext) -> Iterator[str]:
    """Describe the methods that claim nodes, then those that only supplement them."""
    groups = [
        (method, [step.assignment for step in steps])
        for method, steps in groupby(stage.steps, lambda step: step.method)
    ]
    for method, assignments in sorted(groups, key=lambda group: not any(len(item.nodes) for item in group[1])):
        yield from method.describe_assignments(assignments, context)
