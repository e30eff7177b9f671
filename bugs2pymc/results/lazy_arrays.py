"""xarray variables whose values are computed at their first use, through xarray's interface for backends."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing


class ComputedArray(BackendArray):
    def __init__(self, shape: tuple[int, ...], dtype: type, compute_values: Callable[[], np.ndarray]) -> None:
        self.shape, self.dtype, self._compute_values = shape, np.dtype(dtype), compute_values

    def _get_values(self) -> np.ndarray:
        return self._compute_values().reshape(self.shape).astype(self.dtype, copy=False)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, lambda key: self._get_values()[key]
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # `az.compare` copies every group; xarray copies the values before it writes to them

    def __reduce__(self) -> tuple[Any, ...]:
        return indexing.NumpyIndexingAdapter, (self._get_values(),)


def make_lazy_variable(
    dims: tuple[str, ...], shape: tuple[int, ...], dtype: type, compute_values: Callable[[], np.ndarray]
) -> xr.Variable:
    array: Any = indexing.LazilyIndexedArray(ComputedArray(shape, dtype, compute_values))
    return xr.Variable(dims, indexing.MemoryCachedArray(indexing.CopyOnWriteArray(array)))
