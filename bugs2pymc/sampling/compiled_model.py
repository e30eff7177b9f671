"""A compiled sampling plan: the density, and the maps between its positions and the model's nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from bugs2pymc import codegen, native
from bugs2pymc.initialization.initial_point import find_initial_point
from bugs2pymc.ir.editing import find_definitions
from bugs2pymc.ir.graph import Array, Graph, Stochastic
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.library.distribution import MIN_POSITIVE_VALUE, Distribution
from bugs2pymc.sampling.plan import SamplingPlan
from bugs2pymc.transforms.rewrite import Rewrite


@dataclass(frozen=True, eq=False)
class CompiledModel:
    plan: SamplingPlan
    graph: Graph  # `plan.graph` with the current values of the tuned parameters
    generated_model: codegen.GeneratedModel
    density: native.Density

    @staticmethod
    def from_plan(plan: SamplingPlan) -> CompiledModel:
        generated_model = codegen.generate_model(plan.graph, exports=_collect_exports(plan))
        density = native.compile_density(
            generated_model.source,
            generated_model.data,
            generated_model.structural_keys,
            entry_points=plan.steps.list_entry_points(generated_model) if plan.steps else (),
        )
        return CompiledModel(plan, plan.graph, generated_model, density)

    def replace_arrays(self, arrays: Sequence[Array]) -> CompiledModel:
        """Return a model that shares this machine code, with new values for the known `arrays`."""
        graph = self.graph.replace_statements({}, *arrays)
        generated_model = self.generated_model.replace_known_values(arrays)
        return replace(
            self, graph=graph, generated_model=generated_model, density=self.density.with_data(generated_model.data)
        )

    def with_reading(self, is_exact: bool) -> CompiledModel:
        """Return the model with its exact density, or with the smooth surrogate of one that has dequantized counts."""
        return replace(self, density=self.density.with_reading(is_exact))

    @property
    def row_count(self) -> int:
        """The number of rows that the density evaluates, as a measure of its cost."""
        return sum(statement.iterations.row_count for statement in self.graph.statements)

    @property
    def values_per_draw(self) -> int:
        """The number of values that `compute_transformed_values` stores for each draw."""
        return 1 + sum(access.flat_indices.size for access in self.generated_model.free_variables.values())

    @property
    def slices_by_array(self) -> dict[str, slice]:
        """The slice of a position that holds each latent array that a single statement defines."""
        return {access.name: self.density.slices[name] for name, access in self.generated_model.free_variables.items()}

    @cached_property
    def _families_bounded_at_zero(self) -> dict[str, Distribution]:
        """The family of each continuous free variable whose support starts at 0."""
        return {
            name: statement.distribution.family
            for name, access in self.generated_model.free_variables.items()
            for statement, _, _ in find_definitions(self.graph, access.name, access.flat_indices.ravel())
            if isinstance(statement, Stochastic)
            and statement.distribution.family.support.lower == 0
            and not statement.distribution.family.is_discrete
        }

    @property
    def cut_mask(self) -> np.ndarray:
        """The coordinates that hold values of `cut()`. They are copied from an earlier stage, not sampled."""
        mask = np.zeros(self.density.size, bool)
        for name, access in self.generated_model.free_variables.items():
            mask[self.density.slices[name]] = bool(self.graph.arrays[access.name].cut_source)
        return mask

    def compute_transformed_values(self, positions: np.ndarray) -> ValueStore:
        """Return the transformed graph's latent nodes at `positions`."""
        values = ValueStore(self.graph, len(positions))
        accesses = self.generated_model.free_variables
        for name, draws in self.density.expand(positions).items():
            flat_indices = accesses[name].flat_indices.ravel()
            array = self.graph.arrays[accesses[name].name]
            if family := self._families_bounded_at_zero.get(name):
                # The density is exact where exp(position) underflows, but a value of 0 is an invalid parameter.
                draws = np.maximum(draws, MIN_POSITIVE_VALUE) if family.out_dims else family.clip_to_interior(draws)
            if len(flat_indices) == array.size and (flat_indices[1:] > flat_indices[:-1]).all():
                values.arrays[array.name] = draws
            else:
                values[array.name][:, flat_indices] = draws
        return values

    def recover_source_values(self, positions: np.ndarray, rng: np.random.Generator) -> ValueStore:
        """Return the source model's latent nodes at `positions`, drawing the eliminated ones with `rng`."""
        return self.recover_values(positions, rng, None)

    def recover_values(
        self, positions: np.ndarray, rng: np.random.Generator, last_rewrite: Rewrite | None
    ) -> ValueStore:
        """Return the latent nodes of the graph that `last_rewrite` produced, by undoing the rewrites after it."""
        values = self.compute_transformed_values(positions)
        for rewrite in takewhile(lambda rewrite: rewrite is not last_rewrite, reversed(self.plan.rewrites)):
            rewrite.recover(values, rng)
        return values

    def propose_position(
        self, initial_values: Mapping[str, np.ndarray], rng: np.random.Generator | None
    ) -> tuple[np.ndarray, Sequence[str]]:
        """Return a starting position, central if `rng` is None, and messages about replaced `initial_values`."""
        initial_point = find_initial_point(self.plan.source_graph, initial_values, rng)
        return self.compute_position(initial_point), initial_point.replacement_messages

    def compute_position(self, values: ValueStore) -> np.ndarray:
        """Return the position that corresponds to one draw, `values`, of the source model's latent nodes."""
        values.graph = self.graph
        for rewrite in self.plan.rewrites:
            rewrite.forward_map(values)
        free_variables = self.generated_model.free_variables
        return self.density.position(
            {name: values[access.name][0, access.flat_indices.ravel()] for name, access in free_variables.items()}
        )


def _collect_exports(plan: SamplingPlan) -> list[str]:
    return list(dict.fromkeys(plan.steps.exports)) if plan.steps else []
