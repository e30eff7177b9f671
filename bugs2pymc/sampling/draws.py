"""Storage of retained draws, and their conversion from positions to the source model's nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bugs2pymc import limits
from bugs2pymc.analysis.evaluation_plan import MAX_CHUNK_ELEMENTS, EvaluationPlan, compute_deviance, is_deviance
from bugs2pymc.errors import make_error
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.run import ElementDraws, Run

POSITIONS_KEY = "positions"


def find_latent_indices(graph: Graph) -> dict[str, np.ndarray]:
    indices_by_name: dict[str, list[np.ndarray]] = {}
    for statement in graph.get_stochastic(Role.LATENT):
        indices_by_name.setdefault(statement.target.name, []).append(
            statement.target.get_candidate_indices()[graph.compute_unknown_mask(statement.target)]
        )
    return {name: np.sort(np.concatenate(index_arrays)) for name, index_arrays in indices_by_name.items()}


@dataclass(frozen=True, eq=False)
class Draws:
    """Arrays with leading axes (chain, draw), keyed by (group, variable name)."""

    arrays: Mapping[tuple[str, str], np.ndarray] = field(default_factory=dict)

    @property
    def draw_count(self) -> int:
        return next((array.shape[1] for array in self.arrays.values()), 0)

    @property
    def positions(self) -> np.ndarray:
        """The draws in the density's unconstrained coordinates, with shape (chain, draw, size)."""
        return self.arrays[POSITIONS_KEY, POSITIONS_KEY]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def get_group(self, group: str) -> dict[str, np.ndarray]:
        return {name: array for (array_group, name), array in self.arrays.items() if array_group == group}

    def concatenate(self, *later_draws: "Draws") -> "Draws":
        parts = [part for part in (self, *later_draws) if part.arrays]
        if len(parts) < 2:
            return parts[0] if parts else self
        common_keys = [key for key in parts[0].arrays if all(key in part.arrays for part in parts)]
        return Draws({key: np.concatenate([part.arrays[key] for part in parts], axis=1) for key in common_keys})

    def thin_by_two(self) -> "Draws":
        return Draws({key: array[:, ::2].copy() for key, array in self.arrays.items()})

    @staticmethod
    def from_run(run: Run) -> "Draws":
        arrays = {("stats", name): values for name, values in run.stats.items()}
        for group, variables in (("monitored", run.monitored), ("latent", run.latent)):
            arrays |= {(group, name): element_draws.values for name, element_draws in variables.items()}
        return Draws(arrays)


class DrawExpander:
    """Recovers marginalized nodes, draws generated quantities and computes the monitored nodes."""

    def __init__(self, graph: Graph, monitors: Mapping[str, np.ndarray]) -> None:
        self.graph = graph
        self.monitors = monitors
        self.latent_indices = find_latent_indices(graph)
        self.evaluation_plan = EvaluationPlan(graph, monitors)
        latent_statements = graph.get_stochastic(Role.LATENT)
        continuous_names = {
            statement.target.name for statement in latent_statements if not statement.distribution.family.is_discrete
        }
        self.integer_names = {
            statement.target.name for statement in latent_statements if statement.distribution.family.has_integer_values
        } - continuous_names

    @property
    def min_bytes_per_draw(self) -> int:
        """A lower bound, which assumes that integer nodes fit in int8."""
        latent = sum(
            len(flat_indices) * (1 if name in self.integer_names else 16)
            for name, flat_indices in self.latent_indices.items()
        )
        return latent + 8 * sum(map(len, self.monitors.values())) + 64

    def check_memory_limit(self, draw_count: int, chain_count: int) -> None:
        if self.min_bytes_per_draw * draw_count * chain_count > limits.MAX_DRAW_BYTES:
            raise make_error(
                "too-large",
                f"{draw_count:,} draws a chain would take more than the limit of {limits.MAX_DRAW_BYTES / 1e9:g} GB",
                help="ask for fewer draws with a larger --thin, or monitor fewer nodes",
            )

    def compute_chunk_size(self, compiled_model: CompiledModel) -> int:
        """Return the number of draws to expand at a time, which bounds the memory."""
        return max(
            1, min(self.evaluation_plan.chunk_draw_count, MAX_CHUNK_ELEMENTS // (4 * compiled_model.values_per_draw))
        )

    @np.errstate(all="ignore")  # non-finite values are reported by node
    def __call__(
        self, compiled_model: CompiledModel, positions: np.ndarray, stats: Mapping[str, np.ndarray], seed_key: list[int]
    ) -> Draws:
        """Expand `positions` of shape (chain, draw, size). The result depends on `seed_key` alone."""
        chain_count, draw_count, _ = positions.shape
        flat_positions = positions.reshape(chain_count * draw_count, positions.shape[2])
        chunk_size, rng = self.compute_chunk_size(compiled_model), np.random.default_rng(seed_key)
        chunks = [
            self.expand_chunk(compiled_model, flat_positions[start : start + chunk_size], rng)
            for start in range(0, len(flat_positions), chunk_size)
        ]
        arrays = {
            array_key: np.concatenate([chunk_arrays.pop(array_key) for chunk_arrays in chunks]).reshape(
                chain_count, draw_count, -1
            )
            for array_key in list(chunks[0])
        }
        return Draws(
            {
                (POSITIONS_KEY, POSITIONS_KEY): positions,
                **{("stats", name): value for name, value in stats.items()},
                **arrays,
            }
        )

    def expand_chunk(
        self, compiled_model: CompiledModel, positions: np.ndarray, rng: np.random.Generator
    ) -> dict[tuple[str, str], np.ndarray]:
        values = compiled_model.recover_source_values(positions, rng)
        self.evaluation_plan.evaluate_steps(values, rng)
        arrays = {}
        for name, flat_indices in self.latent_indices.items():
            value = values[name][:, flat_indices]
            fits_int8 = name in self.integer_names and abs(value).max() < np.iinfo(np.int8).max
            arrays["latent", name] = value.astype(np.int8) if fits_int8 else value
        for name, flat_indices in self.monitors.items():
            if is_deviance(name, self.graph):
                arrays["monitored", name] = compute_deviance(self.graph, values)[:, None]
            else:
                arrays["monitored", name] = np.broadcast_to(
                    values.get_readonly(name)[:, flat_indices], (values.draw_count, len(flat_indices))
                )
        return arrays

    def build_run(self, draws: Draws, plan_descriptions: list[str], problems: list[str]) -> Run:
        monitored = {
            name: ElementDraws(self.monitors[name], values) for name, values in draws.get_group("monitored").items()
        }
        latent = {
            name: ElementDraws(self.latent_indices[name], values) for name, values in draws.get_group("latent").items()
        }
        return Run(monitored, latent, draws.get_group("stats"), tuple(plan_descriptions), tuple(problems))
