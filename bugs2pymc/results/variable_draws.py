"""Posterior draws of BUGS arrays, labelled with BUGS names and indices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bugs2pymc.ir.graph import Graph
from bugs2pymc.sampling.run import ElementDraws
from bugs2pymc.semantics.categories import Labels, get_label

# Names, elements, ranges or expressions. The keys of a mapping are labels. None selects all monitored nodes.
type NodeSelection = str | Sequence[str] | Mapping[str, str] | Sequence[VariableDraws] | None

MAX_BATCH_VALUES = 2_000_000  # 16 MB of float64; heuristic that trades peak memory against per-batch overhead


@dataclass(frozen=True, eq=False)
class VariableDraws:
    """Draws `values` (chain, draw, element) of the elements at the C-order `flat_indices` of an array of `shape`."""

    name: str
    shape: tuple[int, ...]
    flat_indices: np.ndarray
    values: np.ndarray
    axis_labels: Mapping[int, Labels] = field(default_factory=dict)  # of the axes that categorical data index

    @property
    def labels(self) -> list[str]:
        return format_element_labels(self.name, self.shape, self.flat_indices)

    @property
    def category_labels(self) -> list[str]:
        """The categories of each element, such as `north, spring`; empty if no axis has labels."""
        if not self.axis_labels:
            return [""] * len(self.flat_indices)
        indices = np.column_stack(np.unravel_index(self.flat_indices, self.shape)).tolist()
        return [", ".join(get_label(labels, row[axis]) for axis, labels in self.axis_labels.items()) for row in indices]

    @property
    def titles(self) -> list[str]:
        """The BUGS label of each element with its categories, for plots."""
        return [" ".join(pair).rstrip() for pair in zip(self.labels, self.category_labels, strict=True)]

    def compute_subarray_indices(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the 1-based coordinates used on each axis, and each element's flat index in their subarray."""
        indices = np.unravel_index(self.flat_indices, self.shape) if self.shape else ()
        coordinates, subarray_indices = [], np.zeros(len(self.flat_indices), dtype=np.intp)
        for axis_indices in indices:
            axis_coordinates, inverse_indices = np.unique(axis_indices, return_inverse=True)
            coordinates.append(axis_coordinates + 1)
            subarray_indices = subarray_indices * len(axis_coordinates) + inverse_indices
        return coordinates, subarray_indices

    def to_dense(self, known_values: np.ndarray | None = None) -> np.ndarray:
        """Return the draws as (chain, draw, *subarray shape). Missing elements are `known_values`, or NaN."""
        coordinates, subarray_indices = self.compute_subarray_indices()
        shape = (*self.values.shape[:2], *map(len, coordinates))
        if np.array_equal(subarray_indices, np.arange(np.prod(shape[2:]))):
            return self.values.reshape(shape).astype(float, copy=False)
        dense_draws = np.full(
            shape, np.nan if known_values is None else known_values[np.ix_(*(axis - 1 for axis in coordinates))]
        )
        dense_draws.reshape(*shape[:2], -1)[..., subarray_indices] = self.values
        return dense_draws

    def select_elements(self, mask: np.ndarray) -> "VariableDraws":
        return (
            self if mask.all() else replace(self, flat_indices=self.flat_indices[mask], values=self.values[..., mask])
        )

    def drop_undefined(self) -> "VariableDraws":
        """Drop the elements that are NaN in every draw: no statement or data defines them."""
        is_undefined = np.isnan(self.values[0, 0])
        is_undefined[is_undefined] = np.isnan(self.values[..., is_undefined]).all(axis=(0, 1))
        return self.select_elements(~is_undefined)

    def select_varying(self) -> "VariableDraws":
        """Select the finite, non-constant elements, which diagnostics and plots require."""
        minimum, maximum = self.values.min(axis=(0, 1)), self.values.max(axis=(0, 1))
        return self.select_elements(np.isfinite(minimum) & np.isfinite(maximum) & (minimum < maximum))


def format_element_labels(name: str, shape: tuple[int, ...], flat_indices: np.ndarray) -> list[str]:
    if not shape:
        return [name] * len(flat_indices)
    indices = np.column_stack(np.unravel_index(flat_indices, shape)) + 1
    return [f"{name}[{','.join(map(str, index))}]" for index in indices.tolist()]


def build_variable_draws(graph: Graph, draws_by_name: Mapping[str, ElementDraws]) -> list[VariableDraws]:
    """Attach array shapes to `draws_by_name`. Only `deviance` may be absent from `graph.arrays`."""
    return [
        VariableDraws(name, graph.arrays[name].shape if name in graph.arrays else (), draws.flat_indices, draws.values)
        for name, draws in draws_by_name.items()
    ]


def collect_labels(variables: Iterable[VariableDraws]) -> list[str]:
    return [label for variable in variables for label in variable.labels]


def concatenate_draws(variables: Iterable[VariableDraws]) -> np.ndarray:
    """Concatenate the elements of all `variables` into one (chain, draw, element) array."""
    return np.concatenate([variable.values for variable in variables], axis=-1, dtype=float)


def iterate_batches(variables: Iterable[VariableDraws]) -> Iterator[np.ndarray]:
    """Yield `concatenate_draws(variables)` in batches of bounded size, merging small arrays and splitting large."""
    pending_slices: list[np.ndarray] = []
    pending_count = 0
    for variable in variables:
        batch_width = max(1, MAX_BATCH_VALUES // (variable.values.shape[0] * variable.values.shape[1]))
        for start in range(0, len(variable.flat_indices), batch_width):
            pending_slices.append(variable.values[..., start : start + batch_width])
            pending_count += pending_slices[-1].shape[-1]
            if pending_count >= batch_width:
                yield np.concatenate(pending_slices, axis=-1, dtype=float)
                pending_slices, pending_count = [], 0
    if pending_slices:
        yield np.concatenate(pending_slices, axis=-1, dtype=float)


def split_node_list(texts: str | Iterable[str]) -> tuple[str, ...]:
    """Split `texts` at commas outside brackets: `mu,p[2,1]` is two items."""
    items = []
    for text in [texts] if isinstance(texts, str) else texts:
        depth = start = 0
        for index, character in enumerate(text):
            depth += (character in "[(") - (character in "])")
            if character == "," and depth == 0:
                items.append(text[start:index])
                start = index + 1
        items.append(text[start:])
    return tuple(item.strip() for item in items if item.strip())
