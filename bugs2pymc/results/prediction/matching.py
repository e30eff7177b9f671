"""Matching of new data to a fit: the complete data, and the arrays that keep their fitted draws."""

from collections.abc import Collection, Mapping
from itertools import permutations

import numpy as np

from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Graph, Role
from bugs2pymc.results.prediction.dimensions import Dimension
from bugs2pymc.results.prediction.program import PredictiveProgram
from bugs2pymc.semantics.symbol_table import describe_shape

# Heuristic: data that were exported with about seven significant digits still equal the fitted data.
DATA_RELATIVE_TOLERANCE = 1e-6


class DataMatcher:
    """Decides by name what `given_data` replace. `keep` and `redraw` override the decision for their arrays."""

    def __init__(
        self,
        program: PredictiveProgram,
        given_data: Mapping[str, np.ndarray],
        keep: Collection[str],
        redraw: Collection[str],
    ) -> None:
        self._program, self._dimensions, self._dependencies = program, program.dimensions, program.dependencies
        self._graph, self._keep, self._redraw = program.model.graph, set(keep), set(redraw)
        self._stochastic_names = program.stochastic_names & program.required_names
        self._latent_names = {statement.target.name for statement in self._graph.get_stochastic(Role.LATENT)}
        self._fitted_data = {**program.model.data, **self._collect_observed_values()}
        self._given_data = {
            name: self._match_rank(name, value) for name, value in given_data.items() if name in self._graph.arrays
        }
        # An observed array with an observed descendant is a covariate too, so only the others define rows.
        self._leaf_names = {
            name
            for name in program.observed_names
            if name not in self._dependencies.find_ancestors(*program.observed_names - {name})
        } or program.observed_names
        self._persistent_dimensions = self._dimensions.series | self._dimensions.groups
        self._shapes = self._compute_shapes()
        self._check_extents()
        self.redrawn_names = self._find_redrawn_names()
        self.kept_names = self._stochastic_names - self.redrawn_names

    def build_data(self) -> dict[str, np.ndarray]:
        data = {**self._fitted_data, **self._given_data}
        for name, shape in self._shapes.items():
            if name in self._given_data and self._is_test_outcome(name):
                self._check_test_outcome(name)
                data[name] = np.full(data[name].shape, np.nan)
            elif name in self._given_data:
                continue
            elif name in self.kept_names:
                data[name] = _resize_array(data[name], shape)
            elif data[name].shape == shape:  # elements without a distribution, such as a first value, remain data
                data[name] = np.where(_compute_defined_mask(self._graph, name), np.nan, data[name])
            else:
                data[name] = np.full(shape, np.nan)
        return data

    def _collect_observed_values(self) -> dict[str, np.ndarray]:
        """Return the data of each observed array, including values that the model's own formulas computed."""
        values_by_name = {}
        for name in self._program.observed_names:
            known_values = self._graph.arrays[name].known_values
            is_stochastic = _compute_defined_mask(self._graph, name)
            data_values = self._program.model.data.get(name, np.full(known_values.shape, np.nan))
            values_by_name[name] = np.where(is_stochastic, known_values, data_values.reshape(known_values.shape))
        return values_by_name

    def _match_rank(self, name: str, value: np.ndarray) -> np.ndarray:
        fitted_shape = self._fitted_data[name].shape if name in self._fitted_data else self._graph.arrays[name].shape
        if value.ndim == len(fitted_shape):
            return value
        if value.size == 1:  # R does not distinguish a scalar from a vector of length 1
            return value.reshape((1,) * len(fitted_shape))
        if np.prod(fitted_shape) == 1 and not self._dimensions.get_array_dimensions(name).keys() ^ {*range(value.ndim)}:
            return value
        raise build_mismatch_error(
            f"{name} is {describe_shape(value.shape)}, but {describe_shape(fitted_shape)} in the fit"
        )

    def _compute_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the new shape of each stochastic array that has data."""
        names = (self._stochastic_names | self._program.observed_names) & (
            self._fitted_data.keys() | self._given_data.keys()
        )
        data = {**self._fitted_data, **self._given_data}
        given_extents = {
            dimension: value.shape[axis]
            for name, value in self._given_data.items()
            for axis, dimension in self._dimensions.get_array_dimensions(name).items()
        }
        for name in names - self._given_data.keys():  # a loop may be bounded by length(y)
            dimensions = self._dimensions.get_array_dimensions(name)
            shape = tuple(
                given_extents.get(dimensions.get(axis), extent) for axis, extent in enumerate(data[name].shape)
            )
            data[name] = _resize_array(data[name], shape)
        return self._program.compute_shapes(names, data)

    def _check_extents(self) -> None:
        """Reject a resized array unless all arrays that had the same extent in its dimension still do."""
        shapes = {name: value.shape for name, value in {**self._fitted_data, **self._given_data}.items()} | self._shapes
        for name in self._shapes.keys() & self._given_data.keys():
            if self._given_data[name].shape not in (shapes[name], self._get_fitted_shape(name)):
                raise build_mismatch_error(
                    f"{name} is {describe_shape(self._given_data[name].shape)}, but its loops define "
                    f"{describe_shape(shapes[name])}",
                    "give the new loop bound too",
                )
        axes = [
            (name, axis, (dimension, self._get_fitted_shape(name)[axis]), shapes[name][axis])
            for name in sorted(shapes.keys() & self._program.required_names)
            for axis, dimension in self._dimensions.get_array_dimensions(name).items()
            if len(shapes[name]) == len(self._get_fitted_shape(name)) > axis
        ]
        for (name, axis, fitted_axis, extent), (other_name, _, other_axis, other_extent) in permutations(axes, 2):
            is_resized = name in self._given_data and name not in self._shapes and extent != fitted_axis[1]
            if is_resized and other_axis == fitted_axis and other_extent != extent:
                is_loop = other_name in self._shapes
                raise build_mismatch_error(
                    f"{name} has {extent} values along index {axis + 1}, but "
                    f"{'the loop over ' * is_loop}{other_name} has {other_extent}",
                    f"give the new {'loop bound' if is_loop else other_name} too",
                )

    def _get_fitted_shape(self, name: str) -> tuple[int, ...]:
        return (self._fitted_data[name] if name in self._fitted_data else self._graph.arrays[name].known_values).shape

    def _is_history(self, name: str) -> bool:
        """Return whether the data of the observed array `name` are the past of a series."""
        is_series = bool(self._dimensions.collect_dimensions([name]) & self._dimensions.series)
        return is_series or name in self._dependencies.find_ancestors(name)

    def _is_test_outcome(self, name: str) -> bool:
        """Return whether `name` is given in full, as in a test set. Its values are then predicted, not used."""
        return name in self._leaf_names and not self._is_history(name) and not np.isnan(self._given_data[name]).any()

    def _check_test_outcome(self, name: str) -> None:
        for other_name in sorted(self._leaf_names - self._given_data.keys()):
            shared_names = self._dependencies.find_ancestors(name) & self._dependencies.find_ancestors(other_name)
            if informed_names := sorted(shared_names & self.redrawn_names):
                raise build_conditioning_error(name, informed_names[0])

    def _find_changed_dimensions(self) -> dict[str, set[Dimension]]:
        """Return the row, group and series dimensions of each array that has new values at fitted indices."""
        unit_dimensions = self._program.row_dimensions | self._persistent_dimensions
        changes = {}
        for name, value in self._given_data.items():
            fitted_values = self._fitted_data.get(name, self._graph.arrays[name].known_values)
            if value.ndim == fitted_values.ndim:
                overlap = tuple(slice(min(extents)) for extents in zip(value.shape, fitted_values.shape, strict=True))
                is_equal = np.isclose(
                    value[overlap], fitted_values[overlap], DATA_RELATIVE_TOLERANCE, 0, equal_nan=True
                )
                if not is_equal.all():
                    changes[name] = self._dimensions.collect_dimensions([name]) & unit_dimensions
        return {name: dimensions for name, dimensions in changes.items() if dimensions}

    def _find_new_unit_dimensions(self, changes: Mapping[str, set[Dimension]]) -> list[set[Dimension]]:
        """Return sets of dimensions whose joint indices denote new units. An array with all of a set is redrawn."""
        candidates = list(changes.values())
        for name in self._leaf_names & self._shapes.keys():
            dimensions = self._dimensions.get_array_dimensions(name)
            if dimensions and {name, *self._dependencies.find_ancestors(name)} & self._given_data.keys():
                candidates.append(set(dimensions.values()))
            for axis, dimension in dimensions.items():
                if self._shapes[name][axis] < _count_defined_extent(self._graph, name, axis):
                    candidates.append({dimension})
        return [dimensions for dimensions in candidates if not dimensions & self._persistent_dimensions]

    def _find_redrawn_names(self) -> set[str]:
        observed_names, find_ancestors = self._program.observed_names, self._dependencies.find_ancestors
        changes = self._find_changed_dimensions()
        new_units = self._find_new_unit_dimensions(changes)
        names = {name for name in self._stochastic_names if any(self._has_dimensions(name, item) for item in new_units)}
        kept_names = set(self._keep)
        for name in sorted(self._leaf_names):
            # If redrawing would leave nothing of the fit, the nodes are parameters, as in p[k] ~ dbeta(1, 1).
            latent_ancestors = (find_ancestors(name) & self._latent_names) - observed_names
            if latent_ancestors <= names:
                kept_names |= latent_ancestors - self._redraw
        # An omitted covariate keeps its data, although it has a distribution.
        kept_names |= {
            name
            for name in observed_names - self._leaf_names - self._given_data.keys() - self._redraw
            if self._shapes[name] == self._get_fitted_shape(name) and not find_ancestors(name) & {*changes, *names}
        }
        names |= {name for name in self._leaf_names if not self._is_history(name)}
        names |= self._stochastic_names - self._latent_names - self._fitted_data.keys()  # generated in the fit too
        names = (names | self._redraw) - kept_names
        names |= {name for name in self._stochastic_names if find_ancestors(name) & names} - kept_names
        for name in sorted(self._stochastic_names - names - kept_names):
            if name in self._given_data and name not in self._fitted_data:
                raise build_mismatch_error(f"{name} was estimated by the fit, so it cannot be given as data")
            for changed_name in (key for key, dimensions in changes.items() if self._has_dimensions(name, dimensions)):
                if name not in observed_names:
                    raise build_mismatch_error(
                        f"{changed_name} differs from its fitted values, so it may not describe the fitted {name}",
                        f"append the new values to the fitted ones, or say which is meant: --redraw {name} for new "
                        f"units, --keep {name} for the fitted ones (redraw= and keep= in Python)",
                    )
                names.add(name)
        return names & self._stochastic_names

    def _has_dimensions(self, name: str, dimensions: set[Dimension]) -> bool:
        return dimensions <= self._dimensions.collect_dimensions([name])


def _compute_defined_mask(graph: Graph, name: str) -> np.ndarray:
    return (graph.definitions[name].statement_index != UNDEFINED_INDEX).reshape(graph.arrays[name].shape)


def _count_defined_extent(graph: Graph, name: str, axis: int) -> int:
    return int(np.nonzero(_compute_defined_mask(graph, name))[axis].max()) + 1


def _resize_array(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` truncated or padded with NaN to `shape`."""
    resized_values = np.full(shape, np.nan)
    overlap = tuple(slice(min(extents)) for extents in zip(shape, values.shape, strict=True))
    resized_values[overlap] = values[overlap]
    return resized_values


def build_mismatch_error(cause: str, help_text: str = "") -> BugsError:
    return make_error("unmatched-data", f"the new data do not match the fit: {cause}", help=help_text)


def build_conditioning_error(observed_name: str, latent_name: str) -> BugsError:
    return build_mismatch_error(
        f"the values of {observed_name} carry information about {latent_name}, which is drawn anew",
        f"omit the new values of {observed_name}; or fit the model again with them, and NA for what is to be predicted",
    )
