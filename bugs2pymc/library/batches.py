"""Arguments with leading batch axes, followed by the core axes of a signature."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

type CoreDims = Sequence[tuple[str, ...]]

# Heuristic: 16 MB of float64 per temporary array. Larger chunks use more memory, smaller ones more Python calls.
MAX_SCRATCH_ELEMENTS = 2_000_000


def compute_batch_shape(args: Sequence[Any], dims: CoreDims) -> tuple[int, ...]:
    return np.broadcast_shapes(
        *(np.shape(arg)[: np.ndim(arg) - len(core_dims)] for arg, core_dims in zip(args, dims, strict=True))
    )


def broadcast_arguments(
    args: Sequence[Any], dims: CoreDims, batch_shape: tuple[int, ...] | None = None
) -> list[np.ndarray]:
    batch_shape = compute_batch_shape(args, dims) if batch_shape is None else batch_shape
    return [
        np.broadcast_to(np.asarray(arg, dtype=float), batch_shape + np.shape(arg)[np.ndim(arg) - len(core_dims) :])
        for arg, core_dims in zip(args, dims, strict=True)
    ]


def unbroadcast_array(array: np.ndarray, core_ndim: int) -> np.ndarray:
    """Reduce each zero-stride batch axis of `array` to length 1, so that a shared matrix is factored once."""
    return array[(*(slice(None if stride else 1) for stride in array.strides[: array.ndim - core_ndim]), ...)]


def unbroadcast_arguments(args: Sequence[np.ndarray], dims: CoreDims) -> list[np.ndarray]:
    return [unbroadcast_array(arg, len(core_dims)) for arg, core_dims in zip(args, dims, strict=True)]


def apply_in_chunks(
    function: Callable[..., np.ndarray],
    args: Sequence[Any],
    dims: CoreDims,
    scratch_size: Callable[[int, int], int] | None,
) -> np.ndarray:
    """Evaluate `function(*args)` in chunks along the first batch axis, to bound memory use.

    `scratch_size(row_count, n)` is the temporary element count for `row_count` batch elements whose longest core axis
    has length `n`.
    """
    if scratch_size is None or not (batch_shape := compute_batch_shape(args, dims)) or not prod(batch_shape):
        return function(*args)
    args = broadcast_arguments(args, dims, batch_shape)
    max_core_length = max((size for arg in args for size in arg.shape[len(batch_shape) :]), default=1)
    chunk_length = max(1, MAX_SCRATCH_ELEMENTS // scratch_size(prod(batch_shape[1:]), max_core_length))
    return np.concatenate(
        [
            function(*(arg[start : start + chunk_length] for arg in args))
            for start in range(0, batch_shape[0], chunk_length)
        ]
    )
