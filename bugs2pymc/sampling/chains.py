"""Groups of concurrent chains, and their warm-up settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.compound.bound_steps import BoundStage
from bugs2pymc.sampling.compound.window_exchange import WindowExchange
from bugs2pymc.sampling.global_moves import GlobalMoves
from bugs2pymc.sampling.independence import IndependenceChain, IndependenceProposal
from bugs2pymc.sampling.methods import MeanFieldApproximation
from bugs2pymc.sampling.nuts import NutsChain
from bugs2pymc.sampling.preconditioning import PreconditionedChain
from bugs2pymc.sampling.run import Settings

# Above about this many dimensions, nutpie's low-rank adaptation takes longer than the sampling.
MAX_NUTPIE_LOW_RANK_SIZE = 100
POLL_SECONDS = 0.1  # heuristic: latency of progress updates and timeouts against polling overhead


class Chain(Protocol):
    """A Markov chain whose draws depend only on its seed, not on the sequence of `request` calls."""

    @property
    def draw_count(self) -> int: ...
    @property
    def warmup_iteration_count(self) -> int: ...
    @property
    def gradient_count(self) -> float:
        """The work so far, including warm-up, as a number of gradients."""

    def request(self, count: int) -> None: ...
    def wait(self, timeout: float) -> bool: ...
    def take(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class WarmupSettings:
    tune: int
    target_accept: float
    max_depth: int


# The restart policy moves along this schedule. Heuristic: each entry costs more gradients and diverges less often.
WARMUP_SCHEDULE = (WarmupSettings(400, 0.8, 10), WarmupSettings(800, 0.93, 10), WarmupSettings(1500, 0.99, 12))
# Heuristic: the pilot run only has to supply a few typical positions, so it is short.
PILOT_WARMUP = WarmupSettings(100, 0.8, 6)
PILOT_DRAW_COUNT = 30


@dataclass(frozen=True, eq=False)
class SamplingStrategy:
    """What the restart policy can change without a new plan."""

    warmup: WarmupSettings = WARMUP_SCHEDULE[0]
    global_moves: GlobalMoves | None = None
    independence_proposal: IndependenceProposal | None = None  # replaces NUTS

    def get_warmup_length(self, settings: Settings) -> int:
        if self.independence_proposal is not None:
            return 0
        return self.warmup.tune if settings.burn_in is None else settings.burn_in


class EmptyChain:
    """The chain of a zero-dimensional density: every unknown node is generated after sampling."""

    def __init__(self, log_density: float) -> None:
        self.log_density = log_density
        self.draw_count = self.warmup_iteration_count = self.gradient_count = 0

    def request(self, count: int) -> None:
        self.draw_count = max(self.draw_count, count)

    def wait(self, timeout: float) -> bool:
        return True

    def take(self, start: int, stop: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return np.zeros((stop - start, 0)), {"lp": np.full(stop - start, self.log_density)}

    def close(self) -> None:
        pass


class ChainGroup:
    """Concurrent chains. `starts` holds each chain's initial position, or its pilot draws."""

    def __init__(
        self,
        compiled_model: CompiledModel,
        starts: np.ndarray,
        settings: Settings,
        strategy: SamplingStrategy,
        rng: np.random.Generator,
    ):
        create_chain = _build_chain_factory(compiled_model, settings, strategy, starts[0])
        self.chains = [create_chain(start, int(rng.integers(2**31))) for start in starts]
        self._plan, self._thin = compiled_model.plan, settings.thin
        self._tune = strategy.get_warmup_length(settings)

    @property
    def draw_count(self) -> int:
        return min(chain.draw_count for chain in self.chains)

    def count_iterations(self, draw_count: float) -> tuple[float, float]:
        """Return the mean iterations so far, and those until `draw_count` draws, both with the warm-up."""
        iteration_counts = [
            self._tune + chain.draw_count * self._thin if chain.draw_count else chain.warmup_iteration_count
            for chain in self.chains
        ]
        return float(np.mean(iteration_counts)), self._tune + draw_count * self._thin

    def compute_cost(self) -> float:
        """Return the nominal nanoseconds of all iterations so far."""
        return sum(chain.gradient_count for chain in self.chains) * self._plan.leapfrog_cost

    def generate_draws(self, draw_count: int, on_poll: Callable[[], None]) -> None:
        """Sample until each chain has `draw_count` draws. `on_poll` runs meanwhile, and may raise."""
        self.request_draws(draw_count)
        for chain in self.chains:
            while not chain.wait(POLL_SECONDS):
                on_poll()

    def request_draws(self, draw_count: int) -> None:
        """Sample in the background until each chain has `draw_count` draws. A lower count than before pauses them."""
        for chain in self.chains:
            chain.request(draw_count)

    def take_draws(self, start: int, stop: int, stride: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the positions and statistics of draws `start:stop` whose index is a multiple of `stride`."""
        positions, stats = zip(*(chain.take(start, stop) for chain in self.chains), strict=True)
        offset = -start % stride
        stacked_stats = {name: np.stack([chain[name] for chain in stats]) for name in stats[0]}
        return np.stack([chain[offset::stride] for chain in positions]), {
            name: values[:, offset::stride] for name, values in stacked_stats.items()
        }

    def suspend(self, draw_count: int) -> None:
        """Stop sampling and hold no threads until `generate_draws` continues after the first `draw_count` draws."""
        for chain in self.chains:
            if isinstance(chain, NutsChain):
                chain.suspend(draw_count)
            else:
                chain.request(draw_count)

    def close(self) -> None:
        for chain in self.chains:
            chain.close()


def _build_chain_factory(
    compiled_model: CompiledModel, settings: Settings, strategy: SamplingStrategy, first_start: np.ndarray
) -> Callable[[np.ndarray, int], Chain]:
    density, plan, warmup = compiled_model.density, compiled_model.plan.steps, strategy.warmup
    tune = strategy.get_warmup_length(settings)
    if not density.size:
        return lambda start, seed: EmptyChain(density.logp_grad(start)[0])
    if settings.method == "advi":
        approximation = MeanFieldApproximation(density, first_start, settings.seed)
        return lambda start, seed: approximation.create_chain(seed)
    if proposal := strategy.independence_proposal:
        group: list[IndependenceChain] = []
        return lambda start, seed: IndependenceChain(density, proposal, start, seed, settings.thin, group)
    if plan is not None or strategy.global_moves is not None:
        from bugs2pymc.sampling.compound.chain import CompoundChain

        stages = plan.bind_to_density(compiled_model.generated_model, density) if plan else (BoundStage(()),)
        if strategy.global_moves is not None:
            stages = (stages[0].add_steps(*strategy.global_moves.bind_steps(density, plan is not None)),)
        exchange = WindowExchange()
        return lambda start, seed: CompoundChain(
            density, stages, start, seed, tune, warmup.target_accept, settings.thin, exchange
        )
    options: dict[str, Any] = {
        "tune": tune,
        "target_accept": warmup.target_accept,
        "max_depth": warmup.max_depth,
        "thin": settings.thin,
    }
    if first_start.ndim == 2:
        return lambda pilot_draws, seed: PreconditionedChain(pilot_draws, density, seed, **options)
    return lambda start, seed: NutsChain(density, start, seed, low_rank=warmup is not PILOT_WARMUP, **options)


def needs_pilot(compiled_model: CompiledModel, settings: Settings, strategy: SamplingStrategy) -> bool:
    """Return whether the mass matrix comes from a pilot run instead of nutpie's low-rank adaptation."""
    return (
        compiled_model.density.size > MAX_NUTPIE_LOW_RANK_SIZE
        and compiled_model.plan.steps is None
        and strategy.global_moves is None
        and settings.method == "auto"
    )
