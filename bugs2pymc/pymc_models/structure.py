"""Splits a PyMC model into the variables that a Markov chain samples and those that are drawn afterwards."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.transforms import _default_transform
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

# PyTensor's Python back end compiles in milliseconds, and these functions are not on the sampler's hot path.
PYTHON_MODE = "FAST_COMPILE"


def find_sampled_variables(model: pm.Model, required_variables: Iterable[Variable] = ()) -> list[Variable]:
    """Return the free variables that an observation, a potential or a constraining transform informs."""
    constrained_variables = [
        variable
        for variable in model.free_RVs
        if type(model.rvs_to_transforms[variable]) is not type(_default_transform(variable.owner.op, variable))
    ]
    informed = set(ancestors([*model.observed_RVs, *model.potentials, *constrained_variables, *required_variables]))
    return [variable for variable in model.free_RVs if variable in informed]


def is_random_given(variable: Variable, known_variables: Sequence[Variable]) -> bool:
    return any(isinstance(ancestor.type, RandomType) for ancestor in ancestors([variable], blockers=known_variables))


class SampledSubmodel:
    """A view of `model` with only the free variables `free_variables`, for the compiler."""

    def __init__(self, model: pm.Model, free_variables: Sequence[Variable]) -> None:
        self._model = model
        self.free_RVs = list(free_variables)
        self.basic_RVs = [*free_variables, *model.observed_RVs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __getitem__(self, name: str) -> Variable:
        return self._model[name]


class ForwardSampler:
    """Draws `outputs` given the values of `inputs`."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._function = compile_function(
            self.inputs, self.outputs, random_seed=0, mode=PYTHON_MODE, on_unused_input="ignore"
        )
        self._generators = find_rng_nodes(self.outputs)
        self._lock = threading.Lock()  # the function and its generators are stateful

    def draw_values(
        self, input_draws: Mapping[str, np.ndarray], draw_count: int, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return flat draws by name. Each of `input_draws` has a leading axis of length `draw_count` or 1."""
        arrays = [input_draws[variable.name].astype(variable.dtype) for variable in self.inputs]
        with self._lock, np.errstate(all="ignore"):
            reseed_rngs(self._generators, int(rng.integers(2**63)))
            rows = [self._function(*(array[draw % len(array), ...] for array in arrays)) for draw in range(draw_count)]
        return {
            variable.name: np.array(draws, dtype=float).reshape(draw_count, -1)
            for variable, draws in zip(self.outputs, zip(*rows, strict=True), strict=True)
        }
