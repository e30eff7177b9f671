"""Category labels in a built PyMC model. The BUGS variables keep their 1-based coordinates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bugs2pymc.semantics import Model
from bugs2pymc.semantics.categories import get_label

if TYPE_CHECKING:
    import pymc as pm


def add_labelled_variables(pymc_model: pm.Model, model: Model) -> pm.Model:
    """Add `<name>_labelled`, with categories as coordinates, for each unobserved array that categorical data index."""
    import pymc as pm

    for name, labels_by_axis in model.axis_labels.items():
        variable, shape = pymc_model.named_vars.get(name), model.graph.arrays[name].shape
        if variable not in pymc_model.unobserved_RVs or variable.ndim != len(shape):
            continue
        dims = list(pymc_model.named_vars_to_dims.get(name, [None] * len(shape)))
        for axis, labels in labels_by_axis.items():
            indices = pymc_model.coords.get(dims[axis]) or range(1, shape[axis] + 1)
            dims[axis] = model.graph.make_unique_name(f"{name}_label_{axis}")
            pymc_model.add_coord(dims[axis], [get_label(labels, int(index) - 1) for index in indices])
        pm.Deterministic(model.graph.make_unique_name(f"{name}_labelled"), variable, pymc_model, dims)
    return pymc_model
