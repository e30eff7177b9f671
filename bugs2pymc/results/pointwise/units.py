"""The units that cross-validation leaves out: single observations, or groups of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bugs2pymc.errors import format_name_list, make_error
from bugs2pymc.ir.graph import Graph, Stochastic
from bugs2pymc.results.observations import Observations

NO_UNIT = -1


@dataclass(frozen=True, eq=False)
class Units:
    """`row_units` has the unit index of each row of the concatenated terms. The groups come first."""

    observations: Observations
    row_units: np.ndarray
    group_labels: tuple[str, ...] = ()

    @cached_property
    def count(self) -> int:
        return int(self.row_units.max()) + 1

    @cached_property
    def term_units(self) -> list[np.ndarray]:
        return np.split(self.row_units, np.cumsum([term.row_count for term in self.observations.terms])[:-1])

    @cached_property
    def labels(self) -> np.ndarray:
        labels = np.empty(self.count, object)
        labels[self.row_units[self.observations.sort_order]] = self.observations.format_labels()
        labels[: len(self.group_labels)] = self.group_labels
        return labels.astype(str)


def assign_units(observations: Observations, group: str | None = None) -> Units:
    """Group observations by the loop counter or data vector `group`. Each other observation is a unit of its own."""
    keys = np.concatenate(
        [_get_group_keys(term.statement, observations.graph, group or "") for term in observations.terms]
    )
    is_grouped = ~np.isnan(keys)
    if group is not None and not is_grouped.any():
        counters = [name for term in observations.terms for name in term.statement.iterations.counters]
        raise make_error(
            "bad-option",
            f"group={group!r} is neither a loop counter of an observation nor a data vector with a value for each",
            help=f"the loop counters are {format_name_list(counters)}" if counters else "no observation is in a loop",
        )
    row_units = np.empty(len(keys), np.intp)
    group_keys, row_units[is_grouped] = np.unique(keys[is_grouped], return_inverse=True)
    ungrouped_rows = observations.sort_order[~is_grouped[observations.sort_order]]
    row_units[ungrouped_rows] = len(group_keys) + np.arange(len(ungrouped_rows))
    return Units(observations, row_units, tuple(f"{group}={key:.15g}" for key in group_keys))


def _get_group_keys(statement: Stochastic, graph: Graph, group: str) -> np.ndarray:
    if group in statement.iterations.counters:
        return statement.iterations.counters[group].astype(float)
    shape = graph.arrays[statement.target.name].shape
    if group in graph.arrays and shape and graph.arrays[group].shape == shape[:1]:
        first_indices = np.unravel_index(statement.target.get_candidate_indices()[:, 0], shape)[0]
        return graph.arrays[group].known_values[first_indices]
    return np.full(statement.iterations.row_count, np.nan)
