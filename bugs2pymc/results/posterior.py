"""The draws of a run with their model and settings: the input of every analysis in this package."""

from __future__ import annotations

import math
import platform
import zlib
from functools import cached_property
from importlib.metadata import version
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from bugs2pymc import __version__
from bugs2pymc.results.trust import emit_trust_warnings

if TYPE_CHECKING:
    from bugs2pymc.sampling import Sampler
    from bugs2pymc.sampling.run import Run, Settings
    from bugs2pymc.semantics import Model


class Posterior:
    """State and metadata only. `Fit` adds a method for each analysis, so no analysis module imports `Fit`."""

    def __init__(self, model: Model, settings: Settings, run: Run, sampler: Sampler | None = None) -> None:
        self.model, self.settings, self.run, self.sampler = model, settings, run, sampler
        self.sampler_has_all_draws = sampler is not None  # False for a loaded fit, even after `extend`

    @property
    def name(self) -> str:
        return PurePath(self.model.program.source.name.strip("<>")).name

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains and the number of retained draws per chain."""
        chain_count, draw_count, _ = next(iter(self.run.monitored.values())).values.shape
        return chain_count, draw_count

    @property
    def plan(self) -> tuple[str, ...]:
        """Descriptions of the transforms applied to the model and of the step methods."""
        return self.run.plan

    @property
    def problems(self) -> tuple[str, ...]:
        """Descriptions of the failed convergence checks. Empty if all passed."""
        return self.run.problems

    @property
    def trustworthy(self) -> bool:
        return not self.problems

    @property
    def acceptance_rate(self) -> float | None:
        """The fraction of a given proposal's moves that were accepted; for NUTS, the mean acceptance statistic."""
        rates = self.run.stats.get("acceptance_rate")
        return None if rates is None else float(rates.mean())

    @cached_property
    def versions(self) -> dict[str, str]:
        libraries = {name: version(name) for name in ("pymc", "pytensor", "nutpie", "numpy")}
        return {"bugs2pymc": __version__, **libraries, "python": platform.python_version()}

    def warn_if_untrustworthy(self) -> None:
        if self.problems:
            emit_trust_warnings("These results cannot be trusted: " + "; ".join(self.problems))

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return a generator seeded by the fit's seed and `purpose`, so that results are reproducible."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    def select_draw_indices(self, max_count: float = math.inf) -> np.ndarray:
        """Return about `max_count` evenly spaced indices into the concatenated chains, with shape (chain, draw)."""
        indices = np.arange(math.prod(self.shape)).reshape(self.shape)
        return indices[:, :: max(1, math.ceil(indices.size / max(1, max_count)))]

    def format_headline(self) -> str:
        chain_count, draw_count = self.shape
        method = {"auto": "", "advi": ", approximate (ADVI)"}.get(self.settings.method, f", {self.settings.method}")
        if self.settings.method == "metropolis" and self.acceptance_rate is not None:
            method += f", acceptance rate {self.acceptance_rate:.2f}"
        return f"{chain_count} chain{'s' * (chain_count > 1)} of {draw_count} draws{method}, seed {self.seed}"
