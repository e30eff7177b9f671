"""Runs the tuners of a compiled model's rewrites on positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bugs2pymc.initialization.hessian import MAX_EXACT_PROBE_SIZE, estimate_negative_hessian_diagonal
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.sampling.blas import limit_blas_threads
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.tuning import TransformArguments

FINITE_DIFFERENCE_STEP = 1e-3  # in standardized units; heuristic: truncation against rounding error
MAX_EXACT_FIELD_PROBE_SIZE = 600  # elements, at two gradients each; the size up to which a field gets a dense basis


@dataclass(frozen=True, eq=False)
class _PilotDraws:
    compiled_model: CompiledModel
    rewrite: Rewrite
    positions: np.ndarray
    rng: np.random.Generator

    @cached_property
    def values(self) -> ValueStore:
        return self.compiled_model.recover_values(self.positions, self.rng, self.rewrite)

    def compute_derivatives(self, names: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        density, slices = self.compiled_model.density, [self.compiled_model.slices_by_array[name] for name in names]
        # Every term depends on all eigenvector coefficients of a field, so random probes would be too noisy.
        has_field = any(rewrite.has_dense_basis for rewrite in self.compiled_model.plan.rewrites)
        max_exact_size = MAX_EXACT_FIELD_PROBE_SIZE if has_field else MAX_EXACT_PROBE_SIZE
        step_sizes = np.full(density.size, FINITE_DIFFERENCE_STEP)
        gradients = density.logp_grad(self.positions)[1]
        diagonals = np.array(
            [estimate_negative_hessian_diagonal(density, x, slices, step_sizes, max_exact_size) for x in self.positions]
        )
        return [(gradients[:, position_slice], diagonals[:, position_slice]) for position_slice in slices]


def update_parameters(
    compiled_model: CompiledModel, tuning_positions: np.ndarray, chain_positions: np.ndarray
) -> tuple[CompiledModel, np.ndarray]:
    """Return `compiled_model` tuned at `tuning_positions`, and `chain_positions` mapped to its new coordinates."""
    rng = np.random.default_rng(0)
    for rewrite in compiled_model.plan.rewrites:
        if rewrite.tuner is None or not rewrite.tuner.tuned_variables:
            continue
        arrays = rewrite.tuner.update_parameters(_PilotDraws(compiled_model, rewrite, tuning_positions, rng))
        updated_model = compiled_model.replace_arrays(arrays)
        values = compiled_model.recover_values(chain_positions, rng, rewrite)
        rewrite.recover(values, rng)
        values.graph = updated_model.graph
        rewrite.forward_map(values)
        mapped_positions = chain_positions.copy()
        for name in rewrite.tuner.tuned_variables:
            mapped_positions[:, compiled_model.slices_by_array[name]] = values[name]
        if np.isfinite(updated_model.density.logp_grad(mapped_positions)[0]).all():
            compiled_model, chain_positions = updated_model, mapped_positions
    return compiled_model, chain_positions


@limit_blas_threads()
def propose_arguments(
    compiled_model: CompiledModel, positions: np.ndarray, rng: np.random.Generator
) -> TransformArguments:
    """Return arguments for `build_plan` if a tuner finds its rewrite inadequate at `positions`, and otherwise none."""
    return {
        transform: arguments
        for rewrite in compiled_model.plan.rewrites
        if rewrite.tuner
        for transform, arguments in rewrite.tuner.update_arguments(
            _PilotDraws(compiled_model, rewrite, positions, rng)
        ).items()
    }
