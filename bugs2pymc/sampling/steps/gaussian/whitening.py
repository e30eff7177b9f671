"""Compiled routines for the map from a standard normal `z` to the block: `x = L^-T P (y + z)`.

`L L'` is the precision, `y` is `L^-1` times the linear term, and `P` projects out `G = L^-1 C'` for the sum-to-zero
constraints `C x = 0`. The array `factor` holds `L` (with reciprocals on its diagonal), `y`, an orthonormal basis of
`G`, and last the log Jacobian of the map. Indices are unsigned, so that Numba omits its test for negative ones.
"""

import math

import numpy as np

from bugs2pymc.sampling.steps.primitives import jittable

# Relative to the diagonal. An intrinsic field is singular along its constraints, where any positive pivot is exact.
MIN_RELATIVE_PIVOT = 1e-11
MAX_RUNNING_PRODUCT = 1e100  # a logarithm is taken of products of pivots, which must not overflow


@jittable
def factorize_matrix(
    factor: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    update_starts: np.ndarray,
    updates: np.ndarray,
    work: np.ndarray,
) -> float:
    """Replace the matrix in `factor` by its left-looking Cholesky factor, and return minus its log determinant."""
    log_product, running_product = 0.0, 1.0
    for j in range(len(work)):
        for p in range(starts[j], starts[j + 1]):
            work[rows[p]] = factor[p]
        min_pivot = MIN_RELATIVE_PIVOT * work[j] if work[j] > 0 else 1.0
        for u in range(update_starts[j], update_starts[j + 1]):
            p0, k = updates[u, 0], updates[u, 1]
            count, a0 = starts[k + 1] - p0, factor[p0]
            if updates[u, 2] == 1:
                for i in range(count):
                    work[rows[p0 + i]] -= a0 * factor[p0 + i]
            else:  # the four columns of a panel end with the same rows
                p1, p2, p3 = starts[k + 2] - count, starts[k + 3] - count, starts[k + 4] - count
                a1, a2, a3 = factor[p1], factor[p2], factor[p3]
                for i in range(count):
                    work[rows[p0 + i]] -= (
                        a0 * factor[p0 + i] + a1 * factor[p1 + i] + (a2 * factor[p2 + i] + a3 * factor[p3 + i])
                    )
        reciprocal = 1 / math.sqrt(work[j] if work[j] > min_pivot else min_pivot)
        for p in range(starts[j], starts[j + 1]):
            factor[p] = work[rows[p]] * reciprocal
        factor[starts[j]] = reciprocal
        running_product *= reciprocal
        if not 1 / MAX_RUNNING_PRODUCT < running_product < MAX_RUNNING_PRODUCT:
            log_product, running_product = log_product + math.log(running_product), 1.0
    return log_product + math.log(running_product)


@jittable
def solve_lower(factor: np.ndarray, starts: np.ndarray, rows: np.ndarray, vector: np.ndarray) -> None:
    """Replace `vector` by `L^-1 vector`."""
    for j in range(len(vector)):
        if vector[j] != 0:
            value = vector[j] * factor[starts[j]]
            for p in range(starts[j], starts[j + 1]):
                vector[rows[p]] -= factor[p] * value
            vector[j] = value


@jittable
def project_vector(factor: np.ndarray, entry_count: int, constraint_count: int, vector: np.ndarray) -> float:
    """Apply `P` for the first `constraint_count` constraints. Return half the squared norm of what it removes."""
    removed_norm = 0.0
    for k in range(constraint_count):
        offset, coefficient = np.uint64(entry_count + (k + 1) * len(vector)), 0.0
        for j in range(np.uint64(len(vector))):
            coefficient += factor[offset + j] * vector[j]
        for j in range(np.uint64(len(vector))):
            vector[j] -= coefficient * factor[offset + j]
        removed_norm += 0.5 * coefficient * coefficient
    return removed_norm


@jittable
def read_block(
    source: np.ndarray, coordinates: np.ndarray, member_starts: np.ndarray, members: np.ndarray, vector: np.ndarray
) -> None:
    """Set `vector` to the block's values at the position `source`. The map is an isometry, so it suits gradients too.

    The first member of each constraint has no coordinate. This is the sum-to-zero transform of the generated model.
    """
    for j in range(len(vector)):
        vector[j] = source[coordinates[j]] if coordinates[j] >= 0 else 0.0
    for k in range(len(member_starts) - 1):
        total, root = 0.0, math.sqrt(member_starts[k + 1] - member_starts[k])
        for p in range(member_starts[k], member_starts[k + 1]):
            total += vector[members[p]]
        for p in range(member_starts[k], member_starts[k + 1]):
            vector[members[p]] -= total / (root * (1 + root))
        vector[members[member_starts[k]]] = -total / root


@jittable
def write_block(
    x: np.ndarray,
    z: np.ndarray,
    factor: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    coordinates: np.ndarray,
    member_starts: np.ndarray,
    members: np.ndarray,
    vector: np.ndarray,
) -> float:
    """Write the block for `z` to the position `x`. Return what the log density of `z` adds to that of `x`."""
    size = len(z)
    for j in range(size):
        vector[j] = factor[len(rows) + j] + z[j]
    # The part of `z` that `P` removes is an auxiliary standard normal.
    auxiliary_energy = project_vector(factor, len(rows), len(member_starts) - 1, vector)
    for j in range(size - 1, -1, -1):
        value, vector[j] = vector[j], 0.0
        for p in range(starts[j + 1], starts[j], -1):
            value -= factor[np.uint64(p - 1)] * vector[rows[np.uint64(p - 1)]]
        vector[j] = value * factor[starts[j]]
    for k in range(len(member_starts) - 1):
        shift = vector[members[member_starts[k]]] / (1 + math.sqrt(member_starts[k + 1] - member_starts[k]))
        for p in range(member_starts[k], member_starts[k + 1]):
            vector[members[p]] -= shift
    for j in range(size):
        if coordinates[j] >= 0:
            x[coordinates[j]] = vector[j]
    return factor[len(factor) - 1] - auxiliary_energy
