"""The sampler's compiled model and step plan for a PyMC model, which has a density but no graph to analyze."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pytensor
from pymc.distributions import Bernoulli, Categorical

from bugs2pymc import codegen, native
from bugs2pymc.errors import format_name_list, make_error
from bugs2pymc.ir.expressions import ArrayAccess, FlatAccess
from bugs2pymc.ir.graph import Graph
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.pymc_models.structure import PYTHON_MODE, ForwardSampler, SampledSubmodel
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.compound.bound_steps import BoundStage, bind_to_coordinates
from bugs2pymc.sampling.plan import SamplingPlan

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.graph.basic import Variable

MAX_JITTER_HALVINGS = 10  # heuristic: after that, the start is practically PyMC's initial point
# PyTensor computes with literals in single precision, and this compiler in double precision.
LOG_DENSITY_RELATIVE_TOLERANCE, LOG_DENSITY_ABSOLUTE_TOLERANCE = 1e-5, 1e-3


@dataclass(frozen=True, eq=False)
class PymcTarget:
    """A `pm.Model`, and how each of its variables gets its draws."""

    model: pm.Model
    initial_point: Mapping[str, np.ndarray]  # by value variable, unconstrained
    sampled_variables: Sequence[Variable]
    computed_names: Sequence[str]  # the deterministics that the compiled code returns
    forward_sampler: ForwardSampler | None
    initial_values: Mapping[str, np.ndarray]  # of each named variable at `initial_point`
    omitted_names: Sequence[str]

    def compile_model(self, graph: Graph) -> CompiledPymcModel:
        computed_names = [name for name in self.computed_names if name in graph.arrays]
        density = native.compile_pymc_model(SampledSubmodel(self.model, self.sampled_variables), computed_names)
        accesses: dict[str, ArrayAccess] = {
            name: FlatAccess(name, np.arange(graph.arrays[name].size)[None])
            for name in density.slices
            if name in graph.arrays
        }
        steps = CoordinateSteps(self._find_value_counts(density)) if density.discrete_mask.any() else None
        plan = PymcPlan(graph, (), cast("Any", steps), tuple(self._describe_plan()))
        compiled_model = CompiledPymcModel(
            plan, graph, codegen.GeneratedModel("", {}, frozenset(), accesses, {}), density, self
        )
        self._verify_density(density, compiled_model.propose_position({}, np.random.default_rng(0))[0])
        return compiled_model

    def get_initial_position(self) -> np.ndarray:
        segments = [self.initial_point[self.model.rvs_to_values[rv].name].ravel() for rv in self.sampled_variables]
        return np.concatenate([[], *segments])

    def _verify_density(self, density: native.Density, position: np.ndarray) -> None:
        """Compare with PyMC's own log density, because a model may use operations that no BUGS model does."""
        model, point = self.model, dict(self.initial_point)
        for rv in self.sampled_variables:
            name = model.rvs_to_values[rv].name
            point[name] = position[density.slices[rv.name]].reshape(point[name].shape).astype(point[name].dtype)
        if not (terms := [*self.sampled_variables, *model.observed_RVs, *model.potentials]):
            return
        with pytensor.config.change_flags(mode=PYTHON_MODE, cxx=""), np.errstate(all="ignore"):
            expected = model.compile_fn(model.logp(terms), inputs=model.value_vars, on_unused_input="ignore")(point)
        actual = density.logp_grad(position)[0]
        if np.isfinite(expected) and not np.isclose(
            actual, expected, LOG_DENSITY_RELATIVE_TOLERANCE, LOG_DENSITY_ABSOLUTE_TOLERANCE
        ):
            message = f"the compiled log density is {actual:.8g} where PyMC's is {expected:.8g}"
            raise make_error("unsupported", message, help="sample this model with pm.sample")

    def _find_value_counts(self, density: native.Density) -> np.ndarray:
        """Return the number of values of each Bernoulli or categorical coordinate, and 0 for the other coordinates."""
        value_counts = np.zeros(density.size, int)
        for rv in self.sampled_variables:
            if isinstance(rv.owner.op, Bernoulli):
                value_counts[density.slices[rv.name]] = 2
            elif isinstance(rv.owner.op, Categorical):
                value_counts[density.slices[rv.name]] = rv.owner.inputs[-1].type.shape[-1] or 0
        return value_counts

    def _describe_plan(self) -> list[str]:
        names_by_description = {
            "sampled by NUTS": [rv.name for rv in self.sampled_variables if "float" in rv.dtype],
            "sampled one element at a time": [rv.name for rv in self.sampled_variables if "float" not in rv.dtype],
            "drawn after sampling": [item.name for item in self.forward_sampler.outputs]
            if self.forward_sampler
            else [],
            "not stored, because large and not monitored": self.omitted_names,
        }
        return [f"{text}: {format_name_list(names)}" for text, names in names_by_description.items() if names]


@dataclass(frozen=True, eq=False)
class CoordinateSteps:
    """Substitutes for a `StepPlan`: single-site steps for the integer coordinates, and NUTS for the others."""

    value_counts: np.ndarray

    def bind_to_density(self, _: codegen.GeneratedModel, density: native.Density) -> tuple[BoundStage, ...]:
        from bugs2pymc.sampling.steps import enumeration, interface, nuts, slice_sampling

        is_enumerated = (self.value_counts > 0) & (self.value_counts <= enumeration.MAX_ENUMERATED_CATEGORIES)
        masks = [
            (enumeration.Enumeration(), is_enumerated),
            (slice_sampling.SliceSampling(), density.discrete_mask & ~is_enumerated),
            (nuts.Nuts(), ~density.discrete_mask),
        ]
        steps = tuple(
            bind_to_coordinates(method, interface.Assignment(np.flatnonzero(mask)), density)
            for method, mask in masks
            if mask.any()
        )
        for step in steps:
            step.model.domains["lower"][is_enumerated] = 0
            step.model.domains["upper"][is_enumerated] = self.value_counts[is_enumerated] - 1
        return (BoundStage(steps),)


@dataclass(frozen=True, eq=False)
class PymcPlan(SamplingPlan):
    fixed_descriptions: tuple[str, ...] = ()

    @property
    def graph(self) -> Graph:
        return self.source_graph

    @property
    def descriptions(self) -> list[str]:
        return list(self.fixed_descriptions)


@dataclass(frozen=True, eq=False)
class CompiledPymcModel(CompiledModel):
    target: PymcTarget

    @property
    def row_count(self) -> int:
        return sum(values.size for values in self.target.initial_values.values())

    @property
    def values_per_draw(self) -> int:
        return 1 + sum(array.size for array in self.graph.arrays.values())

    def propose_position(
        self, initial_values: Mapping[str, np.ndarray], rng: np.random.Generator | None
    ) -> tuple[np.ndarray, Sequence[str]]:
        position = self.target.get_initial_position()
        if rng is not None:
            jitter = rng.uniform(-1, 1, len(position)) * ~self.density.discrete_mask
            candidates = position + jitter * 0.5 ** np.arange(MAX_JITTER_HALVINGS)[:, None]
            position = candidates[np.argmax(np.isfinite(self.density.logp_grad(candidates)[0]))]
        if not initial_values:
            return position, ()
        values = {name: draws[0] for name, draws in self.density.expand(position, self.density.slices).items()}
        for name in values.keys() & initial_values.keys():
            values[name] = np.where(np.isnan(initial_values[name].ravel()), values[name], initial_values[name].ravel())
        return self.density.position(values), ()

    def recover_source_values(self, positions: np.ndarray, rng: np.random.Generator) -> ValueStore:
        values = ValueStore(self.graph, len(positions))
        values.arrays |= self.density.expand(positions)
        if (sampler := self.target.forward_sampler) is not None:
            inputs = {name: value[None] for name, value in self.target.initial_values.items()}
            for name in self.density.slices:
                inputs[name] = values.arrays[name].reshape(len(positions), *inputs[name].shape[1:])
            values.arrays |= sampler.draw_values(inputs, len(positions), rng)
        return values
