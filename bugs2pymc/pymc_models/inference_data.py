"""ArviZ's groups for the draws of a PyMC model, laid out as `pm.sample` lays them out."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bugs2pymc.pymc_models.model import PymcModel
from bugs2pymc.sampling.run import Run


def build_pymc_inference_data(model: PymcModel, run: Run) -> xr.DataTree:
    def build_dataset(arrays: Mapping[str, np.ndarray], leading_dims: tuple[str, ...]) -> xr.Dataset:
        variables = {}
        for name, values in arrays.items():
            info = model.variables[name]
            shape = (*values.shape[: len(leading_dims)], *info.shape)
            variables[name] = ((*leading_dims, *info.dims), values.reshape(shape).astype(info.dtype, copy=False))
        return assign_coordinates(xr.Dataset(variables))

    def assign_coordinates(dataset: xr.Dataset) -> xr.Dataset:
        return dataset.assign_coords(
            {dim: list(model.coords.get(str(dim), range(size))) for dim, size in dataset.sizes.items()}
        )

    sample_dims = ("chain", "draw")
    groups = {
        "posterior": build_dataset({name: draws.values for name, draws in run.latent.items()}, sample_dims),
        "sample_stats": assign_coordinates(xr.Dataset({name: (sample_dims, item) for name, item in run.stats.items()})),
        "observed_data": build_dataset(model.data, ()),
    }
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})
