"""The `Model` class of pyjags, on this package's sampler: `from bugs2pymc import pyjags`."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bugs2pymc import semantics
from bugs2pymc.data.files import make_source
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.results.trust import emit_trust_warnings
from bugs2pymc.scripts.jags_parser import MONITOR_KINDS, STANDARD_MODULES
from bugs2pymc.scripts.session import Session, reduce_draws, to_jags_axes

__all__ = ["JagsError", "Model", "load_module"]

JagsError = BugsError


def load_module(name: str, modules_dir: str | None = None) -> None:
    """Accept a module of the JAGS distribution. None needs loading."""
    if name not in STANDARD_MODULES:
        raise make_error("unsupported", f"there is no module {name}", help=f"they are {', '.join(STANDARD_MODULES)}")


class Model:
    """A JAGS model with data. Arrays have at least one dimension, and missing elements are masked.

    `refresh_seconds`, `threads` and `chains_per_thread` have no effect: chains always run in parallel.
    """

    def __init__(
        self,
        code: str | bytes | None = None,
        data: Mapping[str, Any] | None = None,
        init: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        chains: int = 4,
        adapt: int = 1000,
        file: str | os.PathLike[str] | None = None,
        encoding: str = "utf-8",
        generate_data: bool = True,
        progress_bar: bool = True,
        refresh_seconds: float | None = None,
        threads: int = 1,
        chains_per_thread: int = 1,
        seed: int | None = None,
    ) -> None:
        if not (file or code):
            raise ValueError("give the model as code or as file")
        if isinstance(init, Sequence) and len(init) != chains:
            raise ValueError(f"init has {len(init)} items, but chains is {chains}")
        text = code.decode(encoding) if isinstance(code, bytes) else code
        model = semantics.load_model(Path(file) if file else make_source("<model>", text or ""), data, init, "jags")
        if model.program.data and not generate_data:
            raise make_error("unsupported", "generate_data=False is not supported", help="remove the data block")
        for note in model.notes:
            warnings.warn(note, stacklevel=2)
        self._session = Session(model, chains, seed, progress=None if progress_bar else False)
        self.chains = self._session.settings.chains
        self.adapt(adapt or 0)

    @property
    def variables(self) -> list[str]:
        return sorted(self._session.model.graph.arrays)

    @property
    def iteration(self) -> int:
        return self._session.iteration

    @property
    def data(self) -> dict[str, np.ndarray]:
        return _mask_missing(self._session.get_data())

    @property
    def parameters(self) -> list[dict[str, np.ndarray]]:
        """Each chain's current unobserved stochastic nodes, which are valid as `init`."""
        return [_mask_missing(self._session.get_parameters(chain)) for chain in range(self.chains)]

    @property
    def state(self) -> list[dict[str, np.ndarray]]:
        """Each chain's current value of every variable."""
        state = self._session.get_state()
        return [_mask_missing({name: values[chain] for name, values in state.items()}) for chain in range(self.chains)]

    def adapt(self, iterations: int) -> bool:
        """Count `iterations` as burn-in, and return True: the sampler adapts by itself before its first draw."""
        self.update(iterations)
        return True

    def update(self, iterations: int) -> None:
        self._session.update(_validate_iterations(iterations, 0))

    def sample(
        self, iterations: int, vars: Iterable[str] | None = None, thin: int = 1, monitor_type: str = "trace"
    ) -> dict[str, np.ndarray]:
        """Return draws of `vars` (by default, all variables) with shape (*variable shape, draw, chain)."""
        if monitor_type not in MONITOR_KINDS:
            raise ValueError(f"monitor_type must be one of {', '.join(MONITOR_KINDS)}, not {monitor_type!r}")
        session = self._session
        nodes = self.variables if vars is None else [vars] if isinstance(vars, str) else vars
        try:
            monitors = [session.add_monitor(node, thin) for node in nodes]
            session.update(_validate_iterations(iterations, 1))
        finally:
            session.monitors.clear()
        if session.problems:
            emit_trust_warnings("These results cannot be trusted: " + "; ".join(session.problems))
        samples = {}
        for monitor in monitors:
            variable = reduce_draws(session.collect_series(monitor).variable, monitor_type)
            samples[monitor.node] = to_jags_axes(variable.to_dense(), monitor_type)
        return _mask_missing(samples)

    def sample_more(
        self,
        iterations: int,
        previous_samples: Mapping[str, np.ndarray],
        vars: Iterable[str] | None = None,
        thin: int = 1,
    ) -> dict[str, np.ndarray]:
        """Return `previous_samples` followed by the draws of `iterations` further iterations."""
        samples = self.sample(iterations, list(previous_samples) if vars is None else vars, thin)
        return _mask_missing(
            {
                name: np.ma.concatenate([previous_samples[name], draws], axis=-2).filled(np.nan)
                for name, draws in samples.items()
            }
        )


def _validate_iterations(iterations: float, minimum: int) -> int:
    if not (iterations >= minimum and iterations % 1 == 0):
        raise ValueError(f"iterations must be an integer of at least {minimum}, not {iterations!r}")
    return int(iterations)


def _mask_missing(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    copies = {name: np.array(values, dtype=float, ndmin=1) for name, values in arrays.items()}
    return {
        name: np.ma.masked_array(values, np.isnan(values)) if np.isnan(values).any() else values
        for name, values in copies.items()
    }
