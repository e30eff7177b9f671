"""Label symmetry of mixtures: its detection, and the order constraints that select one of the equivalent modes.

A symmetry is a combination of elementary swaps that leaves the joint density unchanged at posterior draws. Where
symmetries permute n elements in every way, each of their n! orders has the same posterior mass.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.dependencies import build_incidence_matrix
from bugs2pymc.analysis.evaluation_plan import MAX_CHUNK_ELEMENTS, EvaluationPlan
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.ir.editing import build_distribution_call, collect_accessed_indices
from bugs2pymc.ir.expressions import FlatAccess, Take, collect_accesses
from bugs2pymc.ir.graph import Array, Graph, IterationSpace, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.lazy_imports import csgraph
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import evaluate_broadcast
from bugs2pymc.semantics import Model

# Heuristic limits on the search, which evaluates the density once for each pair of labels and each subset of swaps.
MAX_LABEL_COUNT = 12
MAX_SWAP_COUNT = 11
MAX_SCALAR_LABEL_COUNT = 4  # components whose parameters are separate scalars, such as mu1 and mu2
TEST_DRAW_COUNT = 3
DENSITY_RELATIVE_TOLERANCE = 1e-9  # admits the rounding error of a sum in another order
# Heuristic: two elements are one mode, which needs no constraint, if every chain has both orders this often, and the
# mean distance between them is below this many of its sds. Two independent normals have 1.3.
MIN_ORDER_FREQUENCY = 0.25
MAX_OVERLAP_SEPARATION = 2.0


@dataclass(frozen=True, eq=False)
class Swap:
    """Exchanges the latent elements `first` and `second`; or, if `second` is None, their `values` (a, b) in `first`."""

    first: np.ndarray
    second: np.ndarray | None = None
    values: tuple[float, float] = (0, 0)
    is_reflection: bool = False  # map every x to a + b - x, not only a and b

    def apply_to(self, points: np.ndarray) -> np.ndarray:
        points, old_values = points.copy(), points[..., self.first]
        if self.second is not None:
            points[..., self.first], points[..., self.second] = points[..., self.second], old_values
        else:
            is_swapped = self.is_reflection | np.isin(old_values, self.values)
            points[..., self.first] = np.where(is_swapped, sum(self.values) - old_values, old_values)
        return points


@dataclass(frozen=True, eq=False)
class Symmetry:
    """`permutation` has the image of each latent element, or -1 if `swaps` change its value."""

    swaps: tuple[Swap, ...]
    permutation: np.ndarray

    def apply_to(self, points: np.ndarray) -> np.ndarray:
        return _apply_swaps(self.swaps, points)


def _apply_swaps(swaps: tuple[Swap, ...], points: np.ndarray) -> np.ndarray:
    for swap in swaps:
        points = swap.apply_to(points)
    return points


class LatentSpace:
    """The latent elements of a fit as one vector. `positions` has each array's indices in it, or -1."""

    def __init__(self, fit: Posterior) -> None:
        self.fit, self.graph = fit, fit.model.graph
        self.positions: dict[str, np.ndarray] = {}
        self.elements: list[tuple[str, int]] = []
        for name, draws in fit.run.latent.items():
            self.positions[name] = np.full(self.graph.arrays[name].shape, -1)
            self.positions[name].flat[draws.flat_indices] = len(self.elements) + np.arange(len(draws.flat_indices))
            self.elements += [(name, int(flat_index)) for flat_index in draws.flat_indices]
        self.lower, self.upper = np.zeros((2, len(self.elements)))
        self.is_discrete, self.is_scalar = np.zeros((2, len(self.elements)), bool)
        for statement in self.graph.get_stochastic(Role.LATENT):
            indices = self.positions[statement.target.name].flat[statement.target.flat_indices]
            is_latent = indices >= 0
            indices = indices[is_latent]
            self.lower[indices], self.upper[indices] = (
                bound[is_latent] for bound in compute_constant_bounds(statement)
            )
            self.is_discrete[indices] = statement.distribution.family.is_discrete
            self.is_scalar[indices] = not statement.target.shape
        self.statements = self.graph.get_stochastic(Role.OBSERVED, Role.LATENT)
        accesses = collect_accesses(*(statement.log_density for statement in self.statements))
        self.plan = EvaluationPlan(self.graph, collect_accessed_indices(accesses))

    def get_points(self, draw: int) -> np.ndarray:
        """Return one draw of each chain, with shape (chain, element)."""
        return np.hstack([draws.values[:, draw] for draws in self.fit.run.latent.values()], dtype=float)

    def get_draws(self, index: int) -> np.ndarray:
        name = self.elements[index][0]
        draws = self.fit.run.latent[name]
        return draws.values[..., index - self.positions[name].flat[draws.flat_indices[0]]]

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        values = ValueStore(self.graph, len(points))
        for name, positions in self.positions.items():
            values[name][:, positions.ravel() >= 0] = points[:, positions[positions >= 0]]
        self.plan.evaluate_steps(values)
        terms = (evaluate_broadcast(item.log_density, values, item.iterations.row_count) for item in self.statements)
        return sum((term.sum(axis=1) for term in terms), np.zeros(len(points)))


def _list_swaps(space: LatentSpace, label_count: int, a: int, b: int) -> list[Swap]:
    """Return the elementary swaps of which an exchange of the 0-based labels `a` and `b` may consist."""
    swaps, reflections, scalars = [], [], []
    for positions in space.positions.values():
        indices = positions[positions >= 0]
        for axis in np.flatnonzero(np.array(positions.shape) == label_count):
            first, second = (positions.take(label, axis=axis).ravel() for label in (a, b))
            if np.array_equal(first >= 0, second >= 0) and (first >= 0).any():
                swaps.append(Swap(first[first >= 0], second[first >= 0]))
        lower, upper = space.lower[indices].min(), space.upper[indices].max()
        if space.is_discrete[indices].all():
            if upper - lower + 1 == label_count:
                swaps.append(Swap(indices, values=(lower + a, lower + b)))
            continue
        if indices.size == 1 and label_count <= MAX_SCALAR_LABEL_COUNT:
            scalars.append(indices)
        # The weight of two components, as a probability or on the logit scale.
        is_weight = (lower, upper) == (0, 1) or (lower == -upper and indices.size == 1)
        if label_count == 2 and is_weight and space.is_scalar[indices].all():
            reflections.append(Swap(indices, values=(0, float(lower == 0)), is_reflection=True))
    scalar_swaps = [
        Swap(first, second)
        for first, second in itertools.combinations(scalars, 2)
        if (space.lower[first], space.upper[first]) == (space.lower[second], space.upper[second])
    ]
    reflections.sort(key=lambda swap: -swap.values[1])
    probability_count = sum(swap.values[1] == 1 for swap in reflections)
    return [*swaps, *reflections[:probability_count], *scalar_swaps, *reflections[probability_count:]][:MAX_SWAP_COUNT]


def _find_symmetries(space: LatentSpace) -> Iterator[Symmetry]:
    draw_count, element_count = space.fit.shape[1], len(space.elements)
    points = [space.get_points(draw)[0] for draw in np.linspace(0, draw_count - 1, TEST_DRAW_COUNT).astype(int)]
    log_densities = space.compute_log_density(np.stack(points))
    row_count = sum(statement.target.flat_indices.size for statement in space.statements)
    batch_size = max(1, min(space.plan.chunk_draw_count, MAX_CHUNK_ELEMENTS // row_count))
    extents = {extent for positions in space.positions.values() for extent in positions.shape}
    for label_count in sorted(extents.union(range(MAX_SCALAR_LABEL_COUNT + 1)) & set(range(2, MAX_LABEL_COUNT + 1))):
        for a, b in itertools.combinations(range(label_count), 2):
            swaps = _list_swaps(space, label_count, a, b)
            subsets = [
                subset
                for size in range(1, len(swaps) + 1)
                for subset in itertools.combinations(swaps, size)
                if any(swap.second is not None for swap in subset)
            ]
            for point, log_density in zip(points, log_densities, strict=True):
                subsets = [
                    subset
                    for batch in itertools.batched(subsets, batch_size)
                    for subset, value in zip(
                        batch,
                        space.compute_log_density(np.stack([_apply_swaps(item, point) for item in batch])),
                        strict=True,
                    )
                    if math.isclose(value, log_density, rel_tol=DENSITY_RELATIVE_TOLERANCE)
                ]
            for subset in subsets:
                permutation = _apply_swaps(
                    tuple(swap for swap in subset if swap.second is not None), np.arange(element_count)
                )
                for swap in subset:
                    if swap.second is None:
                        permutation[np.isin(permutation, swap.first)] = -1
                yield Symmetry(subset, permutation)


def _compute_separation(draws: np.ndarray) -> float:
    """Return how distinct the modes of exchangeable `draws` (element, chain, draw) are, or 0 if they are one mode."""
    gaps = np.diff(np.sort(draws, axis=0), axis=0)
    separations = gaps.mean(axis=(1, 2)) / gaps.std(axis=(1, 2))
    min_frequency = min((first < second).mean(axis=1).min() for first, second in itertools.permutations(draws, 2))
    is_one_mode = min_frequency >= MIN_ORDER_FREQUENCY and separations.max() < MAX_OVERLAP_SEPARATION
    return 0 if is_one_mode else float(separations.min())


def _choose_ordered_elements(space: LatentSpace, symmetries: list[Symmetry]) -> tuple[np.ndarray, list[Symmetry]]:
    """Return the best separated scalars that `symmetries` permute in every way, and those that transpose two."""
    identity = np.arange(len(space.elements))
    permutations = np.array([identity, *(symmetry.permutation for symmetry in symmetries)])
    is_moved = permutations != identity
    rows, sources = np.nonzero(is_moved & (permutations >= 0))
    edges = build_incidence_matrix(sources, permutations[rows, sources], (len(identity),) * 2)
    orbits = csgraph.connected_components(edges, directed=False)[1]
    best_separation, best_choice = 0.0, (identity[:0], symmetries[:0])
    for orbit in np.unique(orbits[sources[(space.is_scalar & ~space.is_discrete)[sources]]]):
        members = np.flatnonzero(orbits == orbit)
        is_transposition = (is_moved[:, members].sum(axis=1) == 2) & (permutations[:, members] >= 0).all(axis=1)
        if len(np.unique(is_moved[is_transposition][:, members], axis=0)) == math.comb(len(members), 2):
            separation = _compute_separation(np.stack([space.get_draws(int(index)) for index in members]))
            if separation > best_separation:
                transpositions = list(itertools.compress(symmetries, is_transposition[1:]))
                best_separation, best_choice = separation, (members, transpositions)
    return best_choice


def _add_order_constraint(graph: Graph, smaller: tuple[str, int], larger: tuple[str, int]) -> Graph:
    """Add the observation `1 ~ dinterval(larger, smaller)`."""
    indicator = Array(graph.make_unique_name("ordered"), np.ones(()))
    target, smaller_access, larger_access = (
        FlatAccess(name, np.array([flat_index])) for name, flat_index in ((indicator.name, 0), smaller, larger)
    )
    distribution = build_distribution_call("dinterval", larger_access, Take(smaller_access, np.zeros(1, np.intp)))
    constraint = Stochastic(iterations=IterationSpace(), target=target, distribution=distribution, role=Role.OBSERVED)
    return replace(
        graph, arrays={**graph.arrays, indicator.name: indicator}, statements=(*graph.statements, constraint)
    )


def constrain_labels(fit: Posterior) -> tuple[Model, int]:
    """Return the model restricted to one order of its exchangeable labels, and the number of such orders."""
    if not fit.run.latent:
        return fit.model, 1
    space, graph, order_count = LatentSpace(fit), fit.model.graph, 1
    symmetries, points = list(_find_symmetries(space)), space.get_points(-1)
    while len((choice := _choose_ordered_elements(space, symmetries))[0]):
        members, transpositions = choice
        order_count *= math.factorial(len(members))
        for smaller, larger in itertools.pairwise(members):
            graph = _add_order_constraint(graph, space.elements[smaller], space.elements[larger])
        by_pair = {tuple(members[item.permutation[members] != members]): item for item in transpositions}
        for first, second in itertools.combinations(members, 2):  # exchange sort
            is_unsorted = points[:, first] > points[:, second]
            points[is_unsorted] = by_pair[first, second].apply_to(points[is_unsorted])
        symmetries = [item for item in symmetries if np.array_equal(item.permutation[members], members)]
    inits = tuple(
        {name: np.where(positions >= 0, point[positions], np.nan) for name, positions in space.positions.items()}
        for point in points
    )
    return replace(fit.model, graph=graph, inits=inits) if order_count > 1 else fit.model, order_count
