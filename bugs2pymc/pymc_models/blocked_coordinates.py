"""Finds integer coordinates that a constraint keeps single-site steps from moving, from the density alone."""

import numpy as np

from bugs2pymc.errors import format_name_list
from bugs2pymc.native import Density
from bugs2pymc.sampling.frozen_nodes import MAX_CHUNK_DOUBLES

# Heuristic: every pair of up to 100 coordinates is tried; of more, neighbors and this many random pairs.
MAX_PAIR_COUNT = 5000


def describe_blocked_coordinates(density: Density, positions: np.ndarray) -> str:
    """Return a problem message if two constant coordinates of `positions` can change together but not alone, or ""."""
    if not density.discrete_mask.any():
        return ""
    point, indices = positions[0, -1], np.flatnonzero(density.discrete_mask & (np.ptp(positions, axis=(0, 1)) == 0))
    indices = indices[~_is_movable(density, point, indices[:, None], [(1,), (-1,)])]
    if len(indices) * (len(indices) - 1) // 2 <= MAX_PAIR_COUNT:
        pairs = indices[np.column_stack(np.triu_indices(len(indices), 1))]
    else:
        random_pairs = np.random.default_rng(0).choice(indices, (MAX_PAIR_COUNT, 2))
        pairs = np.concatenate([np.column_stack([indices[:-1], indices[1:]]), random_pairs])
    is_blocked = np.zeros(density.size, bool)
    is_blocked[pairs[_is_movable(density, point, pairs, [(1, -1), (-1, 1), (1, 1), (-1, -1)])]] = True
    if not is_blocked.any():
        return ""
    names = format_name_list(name for name, segment in density.slices.items() if is_blocked[segment].any())
    return (
        f"elements of {names} never changed from their initial values, because a constraint lets them change only "
        "together; compute one of them from the others instead"
    )


def _is_movable(density: Density, point: np.ndarray, groups: np.ndarray, offsets: list[tuple[int, ...]]) -> np.ndarray:
    """Return whether adding one of `offsets` to the coordinates in each row of `groups` leaves a positive density."""
    is_movable, chunk_size = np.zeros(len(groups), bool), 1 + MAX_CHUNK_DOUBLES // len(point)
    for start in range(0, len(groups), chunk_size):
        chunk = groups[start : start + chunk_size]
        for offset in offsets:
            trials = np.tile(point, (len(chunk), 1))
            trials[np.arange(len(chunk))[:, None], chunk] += offset
            is_movable[start : start + chunk_size] |= np.isfinite(density.logp_grad(trials)[0])
    return is_movable
