"""Builds small PyMC models from source bodies, and computes reference values for them."""

import textwrap

import numpy as np
import pytensor
from pytensor.compile.mode import Mode

from bugs2pymc.native import Density, compile_density

SOURCE_HEADER = """
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

def build_model(data):
    with pm.Model() as model:
        d = {name: pm.Data(name, data[name], shape=np.shape(data[name])) for name in data}
"""


def build_source(body):
    return SOURCE_HEADER + textwrap.indent(textwrap.dedent(body), " " * 8) + "\n    return model\n"


def compile_body(body, data=None, outputs=()):
    return compile_density(build_source(body), data or {}, (), outputs)


def compile_pymc_logp(source, data):
    """Return `Model.logp` as a function of the flat position, run by PyTensor's Python linker with no rewrites."""
    namespace = {"__name__": "generated"}
    with pytensor.config.change_flags(cast_policy="numpy+floatX", cxx=""):
        exec(source, namespace)
        model = namespace["build_model"](data)
        mode = Mode("py", None)
        function = pytensor.function(model.value_vars, model.logp(), mode=mode, on_unused_input="ignore")
        shapes = [_get_value_shape(model, rv, mode) for rv in model.free_RVs]

    def evaluate_logp(x):
        segments = np.split(x, np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1])
        values = [
            segment.reshape(shape).astype(value_var.dtype)
            for segment, shape, value_var in zip(segments, shapes, model.value_vars, strict=True)
        ]
        with np.errstate(all="ignore"):
            return float(function(*values))

    return evaluate_logp


def _get_value_shape(model, rv, mode):
    static_shape, transform = model.rvs_to_values[rv].type.shape, model.rvs_to_transforms[rv]
    if None not in static_shape:
        return static_shape
    return (transform.forward(rv, *rv.owner.inputs) if transform else rv).shape.eval(
        mode=mode.including("canonicalize")
    )


def estimate_gradient(density: Density, x, step=1e-5):
    """Return the gradient of `density` at `x` by central differences."""
    shifts = step * np.eye(density.size)[~density.discrete_mask]
    result = np.zeros(density.size)
    result[~density.discrete_mask] = (density.logp_grad(x + shifts)[0] - density.logp_grad(x - shifts)[0]) / (2 * step)
    return result
