"""The result of a transform: an exactly equivalent graph, and the maps between the old and new latent nodes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import ArrayAccess, collect_accesses
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, draw_values, evaluate_expr
from bugs2pymc.transforms.tuning import Tuner

MAX_CHUNK_VALUES = 400_000  # 3.2 MB of float64, to fit in the CPU cache


@dataclass(frozen=True, eq=False)
class StatementProgram:
    """A recovery or forward map as IR: evaluates the required deterministics of `graph`, then runs `statements`.

    Stochastic statements are drawn if the call has an `rng`, and skipped otherwise.
    """

    graph: Graph
    statements: tuple[Deterministic | Stochastic, ...]
    required_accesses: tuple[ArrayAccess, ...] = ()  # elements to compute besides those that `statements` read
    # Arrays of `graph` that only this program uses. They are stored for one chunk of draws at a time.
    temporary_names: frozenset[str] = frozenset()

    @cached_property
    def _input_plan(self) -> EvaluationPlan:
        inputs = (expr for statement in self.statements for expr in statement.inputs)
        accesses = [*self.required_accesses, *collect_accesses(*inputs)]
        return EvaluationPlan(
            self.graph, collect_accessed_indices(access for access in accesses if access.name in self.graph.definitions)
        )

    @cached_property
    def steps(self) -> list[Deterministic | Stochastic]:
        return [*self._input_plan.steps, *self.statements]

    def __call__(self, values: ValueStore, rng: np.random.Generator | None = None) -> None:
        if not self.temporary_names:
            self._run_steps(values, rng)
            return
        targets = [step.target for step in self.statements if step.target.name not in self.temporary_names]
        for draw_slice, chunk_values in self.run_chunks(values, rng):
            for target in targets:
                values[target.name][draw_slice, target.flat_indices] = evaluate_expr(target, chunk_values)

    def run_chunks(self, values: ValueStore, rng: np.random.Generator | None) -> Iterator[tuple[slice, ValueStore]]:
        """Run the program on a copy of each chunk of `values`. Yield the chunk's slice and its results."""
        max_size = max(
            (step.iterations.row_count * prod(expr.shape) for step in self.statements for expr in step.inputs),
            default=1,
        )
        chunk_size = max(1, min(self._input_plan.chunk_draw_count, MAX_CHUNK_VALUES // max_size))
        for start in range(0, values.draw_count, chunk_size):
            draw_slice = slice(start, start + chunk_size)
            chunk_values = copy_latent_draws(self.graph, values, draw_slice)
            self._run_steps(chunk_values, rng)
            yield draw_slice, chunk_values

    def _run_steps(self, values: ValueStore, rng: np.random.Generator | None) -> None:
        for step in self.steps:
            if isinstance(step, Deterministic):
                values.store_value(step.target, evaluate_expr(step.value, values))
            elif rng is not None:
                values.store_value(step.target, draw_values(step.distribution, step.iterations.row_count, values, rng))


EMPTY_PROGRAM = StatementProgram(Graph({}, ()), ())


@dataclass(frozen=True, eq=False)
class Rewrite:
    """A transform is a function `Graph -> Rewrite | None`, where None means that the graph is unchanged.

    Every array of the old graph keeps its name and shape in the new one, and the joint density keeps its constants.
    The sampler interprets the two programs, and the translation prints their statements.
    """

    graph: Graph
    # What the transform did, with the user's variable names. For users only: no behaviour depends on the text.
    descriptions: tuple[str, ...] = ()
    # Given the latent nodes of the new graph, draws those of the old graph from their exact conditional.
    recover: StatementProgram = EMPTY_PROGRAM
    # Given the latent nodes of the old graph, computes those that only the new graph has.
    forward_map: StatementProgram = EMPTY_PROGRAM
    tuner: Tuner | None = None
    has_dense_basis: bool = False  # every term that reads a reparameterized node depends on all its new coordinates
    transform: Callable[..., object] | None = None  # set by the pipeline

    @property
    def transform_name(self) -> str:
        return self.transform.__name__ if self.transform else ""


def build_recomputation(graph: Graph, statements: Iterable[Deterministic]) -> StatementProgram:
    """Return the recovery for latent nodes that are now the deterministic `statements` of `graph`."""
    return StatementProgram(graph, (), tuple(statement.target for statement in statements))


def copy_latent_draws(graph: Graph, values: ValueStore, draw_indices: slice | np.ndarray) -> ValueStore:
    """Return a copy of the latent nodes of `graph` for the draws at `draw_indices`."""
    latent_values = ValueStore(graph, len(np.arange(values.draw_count)[draw_indices]))
    for name in {statement.target.name for statement in graph.get_stochastic(Role.LATENT)} & values.arrays.keys():
        latent_values.arrays[name] = values[name][draw_indices].copy()
    return latent_values
