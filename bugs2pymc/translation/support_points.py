"""Replace the `initval`s of a `pm.Model` by support points, since PyMC cannot copy a model that has an `initval`."""

from copy import copy
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point


def convert_initvals(model: pm.Model) -> None:
    """Keep the initial point of `model`, and make `pm.do` and `pm.compute_log_likelihood` accept it."""
    for variable, initval in list(model.rvs_to_initial_values.items()):
        if initval is not None:
            _set_support_point(variable, pt.as_tensor(initval).eval(mode="FAST_COMPILE"))
            model.set_initval(variable, None)


def _set_support_point(variable: pt.TensorVariable, values: np.ndarray) -> None:
    """PyMC dispatches on the class of the `Op`, so give `variable` a subclass, which inherits all else."""
    is_uniform = np.unique(values).size == 1  # a scalar also fits the shape after `pm.set_data`
    fill_value = values.flat[0] if is_uniform else values

    def get_support_point(op: Any, rv: pt.TensorVariable, *inputs: Any) -> pt.TensorVariable:
        return pt.full(rv.shape, fill_value, dtype=rv.dtype)

    op = copy(variable.owner.op)
    op.__class__ = type(type(op).__name__, (type(op),), {"__module__": __name__})
    _support_point.register(type(op), get_support_point)
    variable.owner.op = op
