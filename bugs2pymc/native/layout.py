"""Memory layout of arrays.

The layout depends only on the shape. The longest axis is contiguous and padded to full vectors, so a loop over it
needs no remainder, however short the other axes are. All indices in the IR are addresses in this layout.
"""

from functools import lru_cache

import numpy as np

type Shape = tuple[int, ...]

BLOCK_DOUBLES = 8  # doubles in the widest vector register
# From this length, loops take two vectors per iteration. Heuristic: hides `exp` and `log` latency, but adds padding.
MIN_UNROLLED_AXIS_LENGTH = 192
MAX_CACHED_SHAPE_COUNT = 4096  # heuristic: trades memory for recomputation


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def get_vector_axis(shape: Shape) -> int:
    """Return the longest axis. Ties go to the last, so the choice is stable when other axes are added or removed."""
    return len(shape) - 1 - shape[::-1].index(max(shape))


def pad_length(length: int) -> int:
    alignment = 2 * BLOCK_DOUBLES if length >= MIN_UNROLLED_AXIS_LENGTH else BLOCK_DOUBLES
    return -(-length // alignment) * alignment


@lru_cache(maxsize=MAX_CACHED_SHAPE_COUNT)
def compute_strides(shape: Shape) -> Shape:
    if not shape:
        return ()
    vector_axis = get_vector_axis(shape)
    strides, stride = [1] * len(shape), pad_length(shape[vector_axis])
    for axis in reversed(range(len(shape))):
        if axis != vector_axis:
            strides[axis] = stride
            stride *= shape[axis]
    return tuple(strides)


@lru_cache(maxsize=MAX_CACHED_SHAPE_COUNT)
def compute_extent(shape: Shape) -> int:
    """Return the address of the last element plus 1."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, compute_strides(shape), strict=True))


def compute_capacity(shape: Shape) -> int:
    """Return the number of doubles that a vector loop may access."""
    return compute_extent(shape) + pad_length(max(shape)) - max(shape) if shape else 1


def build_affine_addresses(shape: Shape, offset: int, strides: Shape) -> np.ndarray:
    """Return the array whose element at `index` is `offset + index @ strides`."""
    result = np.array(offset)
    for length, stride in zip(shape, strides, strict=True):
        result = result[..., None] + np.arange(length) * stride
    return result


def compute_addresses(shape: Shape) -> np.ndarray:
    return build_affine_addresses(shape, 0, compute_strides(shape))


def view_elements(memory: np.ndarray, shape: Shape) -> np.ndarray:
    """Return a view of the array of `shape` that is stored at the start of `memory`."""
    return np.ndarray(shape, memory.dtype, memory, 0, [stride * memory.itemsize for stride in compute_strides(shape)])


def pack_array(array: np.ndarray) -> np.ndarray:
    """Return the elements of `array` as a flat buffer in this layout."""
    if array.ndim <= 1:
        return array.reshape(-1)
    memory = np.zeros(compute_extent(array.shape), array.dtype)
    view_elements(memory, array.shape)[...] = array
    return memory
