"""Posterior sampling. `Sampler` is imported lazily, so that importing `plan` does not load the compiler."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bugs2pymc.sampling.sampler import Sampler

__all__ = ["Sampler"]


def __getattr__(name: str) -> Any:
    if name != "Sampler":
        raise AttributeError(name)
    from bugs2pymc.sampling.sampler import Sampler

    return Sampler
