"""Ranks a model's candidate plans by estimated cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property

from bugs2pymc.ir.graph import Graph
from bugs2pymc.sampling import cut
from bugs2pymc.sampling.plan import DEFAULT_CANDIDATE, Candidate, SamplingPlan, build_plan
from bugs2pymc.sampling.planning.context import CandidateContext
from bugs2pymc.sampling.planning.nuts_cost import estimate_nuts_cost
from bugs2pymc.sampling.planning.registry import PROPOSERS
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.tuning import TransformArguments

# A default plan below this cost, in nanoseconds for an effective draw, ends sooner than Numba loads.
MIN_COST_TO_REPLACE = 500_000

_forced_description: ContextVar[str | None] = ContextVar("forced_description", default=None)


@contextmanager
def force_candidate(description: str) -> Iterator[None]:
    """Use only the candidate whose description contains `description`, for tests and benchmarks."""
    token = _forced_description.set(description)
    try:
        yield
    finally:
        _forced_description.reset(token)


class Planner:
    """`candidates` are in order of estimated cost. Planning compiles nothing."""

    def __init__(self, graph: Graph, method: str = "auto", uses_default_plan: bool = False) -> None:
        self._graph, self._method = graph, method
        self.candidates = [DEFAULT_CANDIDATE] if uses_default_plan else self._rank_candidates()

    @cached_property
    def _default_plan(self) -> SamplingPlan:
        return build_plan(self._graph, method=self._method)

    def build_plan(
        self, candidate: Candidate | None = None, arguments: TransformArguments | None = None
    ) -> SamplingPlan:
        """Return the plan of `candidate`, by default the cheapest."""
        candidate = candidate or self.candidates[0]
        if candidate.is_default and not arguments:
            return self._default_plan
        return build_plan(self._graph, arguments, self._method, candidate)

    def _rank_candidates(self) -> list[Candidate]:
        if self._method != "auto" or cut.has_cut(self._graph):
            return [DEFAULT_CANDIDATE]
        context = CandidateContext(
            pipeline.get_prepared_graph(self._graph, self._default_plan.rewrites), self._default_plan
        )
        candidates = [candidate for propose_candidates in PROPOSERS for candidate in propose_candidates(context)]
        slowdown = max((candidate.default_slowdown for candidate in candidates), default=1.0)
        default = replace(
            DEFAULT_CANDIDATE, estimated_cost=slowdown * estimate_nuts_cost(self._default_plan.rewrites[-1].graph)
        )
        if (description := _forced_description.get()) is not None:
            matches = [candidate for candidate in (default, *candidates) if description in candidate.description]
            if not matches:
                raise LookupError(f"no candidate's description contains {description!r}")
            return matches[:1]
        candidates.sort(key=lambda candidate: candidate.estimated_cost)
        if default.estimated_cost < MIN_COST_TO_REPLACE:
            return [default, *candidates]
        return sorted([default, *candidates], key=lambda candidate: candidate.estimated_cost)
