"""The sampler's input settings and its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from bugs2pymc.errors import make_error

SAMPLING_METHODS = ("auto", "metropolis", "gibbs", "advi")


@dataclass(frozen=True)
class Settings:
    seed: int
    monitor: tuple[str, ...] = ()  # names, elements and ranges; empty for the default choice
    chains: int = 4
    ess: float = 1000
    draws: int | None = None  # retained draws per chain; None samples until the ESS and R-hat targets are met
    burn_in: int | None = None
    thin: int = 1
    max_time: float = 1800
    method: str = "auto"
    progress: bool = False


def validate_options(**options: Any) -> dict[str, Any]:
    """Return the `options` that are not None, converted to the types of the fields of `Settings`."""
    overrides = {name: value for name, value in options.items() if value is not None}
    if "ess" in overrides and "draws" in overrides:
        raise make_error("bad-option", "give ess or draws, not both")
    for name, minimum in {"seed": 0, "chains": 1, "draws": 1, "burn_in": 0, "thin": 1}.items():
        if name in overrides:
            if not (isinstance(value := overrides[name], Real) and float(value) >= minimum and value % 1 == 0):
                raise make_error("bad-option", f"{name} must be an integer of at least {minimum}, not {value!r}")
            overrides[name] = int(overrides[name])
    for name in ("ess", "max_time"):
        if name in overrides:
            if not (isinstance(value := overrides[name], Real) and float(value) > 0):
                raise make_error("bad-option", f"{name} must be a positive number, not {value!r}")
            overrides[name] = float(value)
    if overrides.get("method", "auto") not in SAMPLING_METHODS:
        raise make_error(
            "bad-option", f"the method must be one of {', '.join(SAMPLING_METHODS)}, not {overrides['method']!r}"
        )
    return overrides


@dataclass(frozen=True, eq=False)
class ElementDraws:
    """Draws of selected elements of one array: C-order `flat_indices`, and `values` of shape (chain, draw, element)."""

    flat_indices: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Run:
    monitored: Mapping[str, ElementDraws]
    # Every latent element of the source model, including marginalized ones. These and the data determine the rest.
    latent: Mapping[str, ElementDraws]
    stats: Mapping[str, np.ndarray]  # (chain, draw), under ArviZ's names: lp, diverging, n_steps, ...
    plan: tuple[str, ...]  # descriptions of the transforms and step assignments
    problems: tuple[str, ...]  # why the draws cannot be trusted; empty if they can
    was_interrupted: bool = False  # Ctrl-C or SIGTERM ended this call early; not saved
