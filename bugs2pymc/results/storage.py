"""Serialization of fits in the formats that `docs/saved-fits.md` specifies."""

import io
import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from bugs2pymc import semantics
from bugs2pymc.errors import BugsError, Source, make_error
from bugs2pymc.files import PathLike, write_atomically
from bugs2pymc.pymc_models.model import PymcModel, decode_pymc_model
from bugs2pymc.results import netcdf
from bugs2pymc.results.groups import DatasetGroup, build_stats_group, build_variable_group
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.variable_draws import VariableDraws, build_variable_draws
from bugs2pymc.sampling.run import ElementDraws, Run, Settings

# Format 2 only adds fits of PyMC models. Other fits are written in format 1, which earlier releases open.
FORMAT_VERSION, BUGS_FORMAT_VERSION = 2, 1


def save_fit(path: PathLike, fit: Posterior) -> None:
    """Write `fit` to `path`. On failure, write it under another name, and raise a `BugsError` with that name."""
    content = encode_fit(fit)
    try:
        write_atomically(path, content)
    except BugsError as exception:
        for directory in (Path(path).absolute().parent, Path(tempfile.gettempdir())):
            with suppress(OSError):
                note = f"the fit was saved as {_write_recovery_file(directory, content)} instead"
                raise BugsError(replace(exception.diagnostics[0], note=note)) from None
        raise


def _write_recovery_file(directory: Path, content: bytes) -> Path:
    """Write `content` to a new file that only its owner can read, without the rename that may just have failed."""
    descriptor, name = tempfile.mkstemp(".nc", "recovered-fit-", directory)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
    except OSError:
        os.unlink(name)
        raise
    return Path(name)


def write_checkpoint(path: PathLike, fit: Posterior) -> None:
    """Write `fit` to `path`. A failure is only a warning, because the run can still finish."""
    try:
        write_atomically(path, encode_fit(fit))
    except BugsError as exception:
        warnings.warn(f"a checkpoint was skipped: {exception.diagnostics[0].message}", stacklevel=1)


def encode_fit(fit: Posterior) -> bytes:
    model, settings, run = fit.model, fit.settings, fit.run
    variables = [
        variable for variable in build_variable_draws(model.graph, run.monitored) if len(variable.flat_indices)
    ]
    posterior, arrays = build_variable_group(variables, model.graph), DatasetGroup()

    def store_array(array: np.ndarray) -> dict[str, Any]:
        name = f"a{len(arrays.variables)}"
        if array.size:
            arrays.variables[name] = ((f"n{array.size}",), downcast_integers(array).ravel())
        return {"array": name if array.size else None, "shape": array.shape}

    def store_arrays(values: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {name: store_array(np.asarray(array)) for name, array in values.items()}

    def store_latent(name: str, draws: ElementDraws) -> dict[str, Any]:
        is_unmonitored = ~np.isin(draws.flat_indices, run.monitored[name].flat_indices if name in run.monitored else [])
        return {"ids": store_array(draws.flat_indices), "unmonitored": store_array(draws.values[..., is_unmonitored])}

    source = model.program.source
    manifest = {
        "model": {"name": source.name, "text": source.text, "dialect": model.dialect},
        "data": store_arrays(model.data),
        "categories": dict(model.categories),
        "inits": [store_arrays(values) for values in model.inits],
        "monitored": {
            variable.name: {"variable": stored_name, "shape": variable.shape, "ids": store_array(variable.flat_indices)}
            for variable, stored_name in zip(variables, posterior.variables, strict=True)
        },
        "latent": {name: store_latent(name, draws) for name, draws in run.latent.items()},
        "stats": list(run.stats),
        "settings": _encode_settings(settings),
        "plan": run.plan,
        "problems": run.problems,
        "versions": dict(fit.versions),
    }
    format_version = BUGS_FORMAT_VERSION
    if isinstance(model, PymcModel):
        format_version, manifest["pymc"] = FORMAT_VERSION, model.encode_metadata()
    groups = {"posterior": posterior, "sample_stats": build_stats_group(run.stats), "bugs2pymc": arrays}
    attributes: dict[str, str | int] = {"bugs2pymc_format": format_version, "bugs2pymc_manifest": json.dumps(manifest)}
    return netcdf.encode_groups(groups, attributes)


def _encode_settings(settings: Settings) -> dict[str, Any]:
    """Return the manifest's `settings` entry. Format 1 fixes the keys, independently of the field names."""
    return {
        "seed": settings.seed,
        "monitor": settings.monitor,
        "chains": settings.chains,
        "ess": settings.ess,
        "draws": settings.draws,
        "burn_in": settings.burn_in,
        "thin": settings.thin,
        "max_time": settings.max_time,
        "method": settings.method,
    }


def _decode_settings(entry: Mapping[str, Any]) -> Settings:
    return Settings(
        seed=entry["seed"],
        monitor=tuple(entry["monitor"]),
        chains=entry["chains"],
        ess=entry["ess"],
        draws=entry["draws"],
        burn_in=entry["burn_in"],
        thin=entry["thin"],
        max_time=entry["max_time"],
        method=entry["method"],
    )


def downcast_integers(array: np.ndarray) -> np.ndarray:
    """Return `array` in the smallest signed integer dtype, up to int32, that represents it exactly, or unchanged."""
    first_value = array.flat[0]
    if first_value != np.round(first_value) or not np.abs(array).max() < 2**31:
        return array
    downcast_array = array.astype(np.min_scalar_type(-int(np.abs(array).max()) - 1))
    return downcast_array if np.array_equal(downcast_array, array) else array


def load_fit[T: Posterior](fit_class: type[T], path: PathLike) -> T:
    if not os.path.isfile(path):
        raise make_error("no-file", f"cannot read {path}: there is no such file")
    try:
        with open(path, "rb") as stream:
            return _read_stream(fit_class, stream, str(path))
    except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError, RuntimeError) as exception:
        message = f"{path} is not a fit saved by bugs2pymc, or it is damaged"
        raise make_error("bad-fit", message, note=str(exception)) from None


def decode_fit[T: Posterior](fit_class: type[T], content: bytes) -> T:
    """The inverse of `encode_fit`. Pickles refer to this function by name."""
    return _read_stream(fit_class, io.BytesIO(content), "the pickled fit")


def _read_stream[T: Posterior](fit_class: type[T], stream: BinaryIO, name: str) -> T:
    with h5py.File(stream) as file:
        if (version := int(file.attrs["bugs2pymc_format"])) > FORMAT_VERSION:
            message = f"{name} is in format {version}, and this version of bugs2pymc reads format {FORMAT_VERSION}"
            raise make_error("newer-format", message, help="upgrade bugs2pymc")
        manifest = json.loads(file.attrs["bugs2pymc_manifest"])
        fit = fit_class(*_read_fit(file, manifest))
    fit.versions = manifest["versions"]
    return fit


def _read_fit(file: h5py.File, manifest: dict[str, Any]) -> tuple[semantics.Model, Settings, Run]:
    def load_array(entry: dict[str, Any], dtype: type | None = float) -> np.ndarray:
        flat_array = netcdf.read_variable(file["bugs2pymc"][entry["array"]]) if entry["array"] else np.empty(0)
        return flat_array.astype(dtype or flat_array.dtype, copy=False).reshape(entry["shape"])

    def load_arrays(entries: dict[str, Any]) -> dict[str, np.ndarray]:
        return {name: load_array(entry) for name, entry in entries.items()}

    monitored = {}
    for name, entry in manifest["monitored"].items():
        dense_draws, flat_indices = (
            netcdf.read_variable(file["posterior"][entry["variable"]]),
            load_array(entry["ids"], np.intp),
        )
        _, subarray_indices = VariableDraws(
            name, tuple(entry["shape"]), flat_indices, dense_draws
        ).compute_subarray_indices()
        monitored[name] = ElementDraws(
            flat_indices, dense_draws.reshape(*dense_draws.shape[:2], -1)[..., subarray_indices]
        )

    latent = {}
    for name, entry in manifest["latent"].items():
        flat_indices, values = load_array(entry["ids"], np.intp), load_array(entry["unmonitored"], None)
        if name in monitored:
            _, latent_columns, monitored_columns = np.intersect1d(
                flat_indices, monitored[name].flat_indices, return_indices=True
            )
            unmonitored_draws, values = values, np.empty((*values.shape[:2], len(flat_indices)))
            values[..., latent_columns] = monitored[name].values[..., monitored_columns]
            values[..., np.delete(np.arange(len(flat_indices)), latent_columns)] = unmonitored_draws
        latent[name] = ElementDraws(flat_indices, values)

    stats = {name: netcdf.read_variable(file["sample_stats"][name]) for name in manifest["stats"]}
    run = Run(monitored, latent, stats, tuple(manifest["plan"]), tuple(manifest["problems"]))
    settings = _decode_settings(manifest["settings"])
    model_entry = manifest["model"]
    inits = [load_arrays(entries) for entries in manifest["inits"]]
    source = Source(model_entry["name"], model_entry["text"])
    if "pymc" in manifest:
        return decode_pymc_model(source, manifest["pymc"], load_arrays(manifest["data"])), settings, run
    model = semantics.load_model(source, load_arrays(manifest["data"]), inits or None, model_entry["dialect"])
    categories = {name: tuple(map(str, labels)) for name, labels in manifest.get("categories", {}).items()}
    return replace(model, categories=categories), settings, run
