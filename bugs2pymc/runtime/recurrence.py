"""An irregular recurrence. Its density is evaluated for all rows at once, and only its draws need a scan."""

from collections.abc import Callable
from typing import Any

import pymc as pm
import pytensor
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Tensor


def create_recurrence(name: str, given: Callable[..., Any], steps: Tensor, *params: Tensor, **kwargs: Any) -> Tensor:
    """Declare x ~ given(x, *params), where each element reads only earlier `steps`."""

    def logp(x: Tensor, steps: Tensor, *params: Tensor) -> Tensor:
        return pm.logp(given(x, *params), x)

    def draw(step: Tensor, x: Tensor, rng: Tensor, steps: Tensor, *params: Tensor) -> tuple[Tensor, Tensor]:
        rng, new = given(x, *params, size=x.shape, rng=rng, return_next_rng=True)
        return pt.where(pt.eq(steps, step), new, x), rng

    def dist(steps: Tensor, *args: Tensor) -> Tensor:
        start = [pt.full_like(steps, 0.5, dtype=float), pt.random.shared_rng(seed=None)]
        order = pt.arange(pt.concatenate([[0], steps.ravel()]).max() + 1)
        inputs = [steps, *args[:-1]]  # the last argument is the size
        return pytensor.scan(draw, order, start, inputs, return_updates=False)[0][-1]

    return pm.CustomDist(name, steps, *params, dist=dist, logp=logp, **kwargs)
