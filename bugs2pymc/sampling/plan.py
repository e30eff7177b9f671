"""The sampling plan: a model's transforms and its step methods. Building a plan compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from bugs2pymc.analysis.cost import estimate_leapfrog_cost
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.sampling import cut, methods
from bugs2pymc.sampling.compound.plan import StepPlan, plan_steps
from bugs2pymc.sampling.steps.interface import StepMethod
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.tuning import TransformArguments


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to sample a model, as its differences from the default plan."""

    description: str  # a noun phrase for users, such as "blocked Gibbs sampling"
    estimated_cost: float  # nominal nanoseconds for an effective draw
    step_methods: tuple[StepMethod, ...] = ()  # they claim nodes before the registered methods
    skipped_transforms: frozenset[pipeline.Transform] = frozenset()
    transform_arguments: TransformArguments = field(default_factory=dict)
    # How many times the structure is expected to slow the default plan, beyond a well-conditioned NUTS.
    default_slowdown: float = 1.0
    added_transforms: tuple[pipeline.Transform, ...] = ()  # they run on the graph that the proposer was given

    @property
    def is_default(self) -> bool:
        return not (self.step_methods or self.skipped_transforms or self.transform_arguments or self.added_transforms)


DEFAULT_CANDIDATE = Candidate("the default plan", 0.0)


@dataclass(frozen=True, eq=False)
class SamplingPlan:
    source_graph: Graph
    rewrites: tuple[Rewrite, ...]
    steps: StepPlan | None  # None if NUTS samples everything
    candidate: Candidate = field(default=DEFAULT_CANDIDATE, kw_only=True)

    @property
    def graph(self) -> Graph:
        return self.steps.graph if self.steps else self.rewrites[-1].graph

    @cached_property
    def leapfrog_cost(self) -> float:
        return estimate_leapfrog_cost(self.rewrites[-1].graph)

    @property
    def has_tunable_parameters(self) -> bool:
        return any(rewrite.tuner and rewrite.tuner.tuned_variables for rewrite in self.rewrites)

    @property
    def descriptions(self) -> list[str]:
        descriptions = [description for rewrite in self.rewrites for description in rewrite.descriptions]
        if self.steps:
            descriptions += self.steps.descriptions
        elif latent_statements := self.graph.get_stochastic(Role.LATENT):
            descriptions.append(
                f"sampled by NUTS: {format_name_list(statement.source_name for statement in latent_statements)}"
            )
        else:
            descriptions.append("no Markov chain is needed: the draws are independent")
        if generated_statements := self.source_graph.get_stochastic(Role.GENERATED):
            descriptions.append(
                f"drawn after sampling: {format_name_list(statement.target.name for statement in generated_statements)}"
            )
        return descriptions


def build_plan(
    graph: Graph,
    arguments: TransformArguments | None = None,
    method: str = "auto",
    candidate: Candidate = DEFAULT_CANDIDATE,
) -> SamplingPlan:
    if method in methods.STEPWISE_METHODS:
        stepwise_rewrites, steps = methods.plan_stepwise_method(graph, method)
        return SamplingPlan(graph, tuple(stepwise_rewrites), steps)
    arguments = pipeline.merge_arguments(candidate.transform_arguments, arguments or {})
    if method == "auto":
        arguments = pipeline.merge_arguments(pipeline.keep_switches(None), arguments)
    transforms = [
        *candidate.added_transforms,
        *(transform for transform in pipeline.OPTIMIZING_TRANSFORMS if transform not in candidate.skipped_transforms),
    ]
    rewrites = tuple(
        cut.transform_in_stages(graph, lambda stage_graph: pipeline.optimize(stage_graph, arguments, transforms))
    )
    if method == "advi":
        methods.check_advi_support(rewrites[-1].graph)
    return SamplingPlan(
        graph, rewrites, plan_steps(rewrites[-1].graph, first_methods=candidate.step_methods), candidate=candidate
    )
