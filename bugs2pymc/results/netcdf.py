"""Serialization of groups as netCDF-4, which is HDF5 with a dimension scale for each axis.

h5py writes the file twenty times as fast as xarray, which is significant in a one-second run.
"""

import io
from collections.abc import Mapping

import h5py
import numpy as np

from bugs2pymc.results.groups import DatasetGroup

# The netCDF format prescribes this name for a dimension without coordinates.
DIMENSION_ONLY_MARKER = "This is a netCDF dimension but not a netCDF variable."


def encode_groups(groups: Mapping[str, DatasetGroup], attributes: Mapping[str, str | int]) -> bytes:
    """Return the file contents. They are built in memory, because HDF5 does not recover from a full disk."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", track_order=True) as file:
        file.attrs.update(attributes)
        for name, group in groups.items():
            _write_group(file.create_group(name, track_order=True), group)
    return buffer.getvalue()


def _write_group(hdf5_group: h5py.Group, group: DatasetGroup) -> None:
    scales: dict[str, h5py.Dataset] = {}
    for name, (dims, values) in group.variables.items():
        is_boolean = values.dtype == bool
        variable = hdf5_group.create_dataset(
            name, data=values.view(np.int8) if is_boolean else values, track_order=True
        )
        if is_boolean:
            variable.attrs["dtype"] = "bool"  # netCDF has no boolean type; this is xarray's convention
        for axis, (dim, length) in enumerate(zip(dims, values.shape, strict=True)):
            if dim not in scales:
                coords = group.coords.get(dim)
                scales[dim] = hdf5_group.create_dataset(dim, (length,), "i8", data=coords, track_order=True)
                scales[dim].make_scale(f"{DIMENSION_ONLY_MARKER}{length:10}" if coords is None else dim)
            variable.dims[axis].attach_scale(scales[dim])


def read_variable(variable: h5py.Dataset) -> np.ndarray:
    """Read a numeric dataset. Raise `ValueError` for other dtypes and for external or virtual storage."""
    if variable.dtype.kind not in "iuf" or variable.external or variable.is_virtual:
        raise ValueError(f"{variable.name} is not a numeric array stored in the file itself")
    return variable[...].astype(bool) if variable.attrs.get("dtype") == "bool" else variable[...]
