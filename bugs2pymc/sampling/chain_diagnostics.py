"""Per-chain diagnostics: stalled chains, chains in regions of negligible mass, and unbounded densities."""

import numpy as np

from bugs2pymc.errors import format_name_list
from bugs2pymc.initialization.mode_search import NEGLIGIBLE_LOG_MASS_GAP
from bugs2pymc.ir.graph import Role
from bugs2pymc.sampling.compiled_model import CompiledModel

# Heuristic: a working step method changes a continuous coordinate within this many draws.
STALL_WINDOW_DRAW_COUNT = 100
# Heuristic evidence of an unbounded density: the unconstrained distance and log density gained since initialization.
UNBOUNDED_DISTANCE_THRESHOLD, UNBOUNDED_LOG_DENSITY_GAIN_THRESHOLD = 30, 100


def find_stalled_chains(compiled_model: CompiledModel, positions: np.ndarray) -> np.ndarray:
    """Return a mask of the chains with a constant continuous coordinate. R-hat misses chains stalled at one point."""
    sampled_continuous_mask = ~compiled_model.density.discrete_mask & ~compiled_model.cut_mask
    recent_positions = positions[:, -STALL_WINDOW_DRAW_COUNT:, sampled_continuous_mask]
    return (np.ptp(recent_positions, axis=1) == 0).any(axis=1) & (recent_positions.shape[1] == STALL_WINDOW_DRAW_COUNT)


def find_high_mass_chains(compiled_model: CompiledModel, positions: np.ndarray, lp: np.ndarray) -> np.ndarray:
    """Return a mask of the chains whose log mass (mean `lp` plus log volume) is not far below the highest."""
    with np.errstate(divide="ignore"):
        log_mass = lp.mean(axis=1) + np.log(positions[:, :, ~compiled_model.density.discrete_mask].std(axis=1)).sum(
            axis=1
        )
    best_chain = int(np.argmax(log_mass))
    has_low_density = lp.mean(axis=1) < lp[best_chain].mean() - 2 * lp[best_chain].std()
    return ~(
        (log_mass < log_mass[best_chain] - NEGLIGIBLE_LOG_MASS_GAP - 2 * lp[best_chain].std())
        & (has_low_density | np.isinf(log_mass))
    )


def diagnose_unbounded_density(
    compiled_model: CompiledModel, positions: np.ndarray, lp: np.ndarray, starts: np.ndarray
) -> str:
    """Return a problem message if a stalled chain followed an unbounded density to the floating-point limit, or ""."""
    initial_log_density = compiled_model.density.logp_grad(starts)[0].max()
    is_extreme = (
        abs(positions[-1]) > UNBOUNDED_DISTANCE_THRESHOLD + abs(starts).max(axis=0)
    ) & ~compiled_model.density.discrete_mask
    if not (is_extreme.any() and lp[-1] > initial_log_density + UNBOUNDED_LOG_DENSITY_GAIN_THRESHOLD):
        return ""
    array_names = {
        access.name
        for name, access in compiled_model.generated_model.free_variables.items()
        if is_extreme[compiled_model.density.slices[name]].any()
    }
    names = format_name_list(
        statement.source_name
        for statement in compiled_model.graph.get_stochastic(Role.LATENT)
        if statement.target.name in array_names
    )
    return (
        f"the posterior is improper: its density grows without bound at the end of the range of {names}, as when a "
        "model can fit the data exactly, and a chain stalled there; use a prior that excludes that end"
    )
