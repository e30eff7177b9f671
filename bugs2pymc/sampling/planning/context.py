"""What a proposer of candidates knows about the model."""

from dataclasses import dataclass

from bugs2pymc.ir.graph import Graph
from bugs2pymc.sampling.plan import SamplingPlan


@dataclass(frozen=True, eq=False)
class CandidateContext:
    graph: Graph  # legalized, before marginalization and reparameterization
    default_plan: SamplingPlan
