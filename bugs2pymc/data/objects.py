"""The reader for Python objects: mappings and data frames of numbers, lists, NumPy arrays and pandas columns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bugs2pymc.data.entries import Entry, make_column_entry, make_container_entry
from bugs2pymc.errors import MAX_QUOTED_CHARACTERS, Diagnostic, Span

type SpanLookup = Callable[[str], Span | None]


class ColumnFrame(dict[str, Any]):
    """A data frame without pandas: equal-length columns by name."""


def make_object_entries(values_by_name: Any, get_span: SpanLookup = lambda name: None) -> tuple[Entry, ...]:
    """Return an entry for each item of a mapping, or each column of a data frame."""
    return tuple(_make_entry(str(name).strip(), value, get_span) for name, value in values_by_name.items())


def _make_entry(name: str, value: Any, get_span: SpanLookup) -> Entry:
    span = get_span(name)
    is_frame = isinstance(value, ColumnFrame) or (hasattr(value, "columns") and hasattr(value, "items"))
    if is_frame or isinstance(value, Mapping):
        return make_container_entry(name, make_object_entries(value, get_span), span, is_frame)
    try:
        entry = make_column_entry(name, _to_float_array(value), span)
        return replace(entry, categories=tuple(map(str, value.dtype.categories))) if _is_categorical(value) else entry
    except (TypeError, ValueError, OverflowError):
        message, help_text = _explain_conversion_failure(value)
        return make_column_entry(name, Diagnostic("bad-data", f"{name} {message}", span, help=help_text), span)


def _is_categorical(value: Any) -> bool:
    return str(getattr(value, "dtype", "")) == "category"


def _to_float_array(value: Any) -> np.ndarray:
    if _is_categorical(value):
        codes = np.asarray(getattr(value, "cat", value).codes, dtype=float)
        return np.where(codes < 0, np.nan, codes + 1)
    if isinstance(value, list | tuple) and any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, value))):
        value = np.ma.stack(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biufOU":
        raise TypeError(array.dtype)
    if array.dtype.kind in "OU":
        array = np.where(_is_missing(array), np.nan, array.astype(object))
    return np.where(np.ma.getmask(value) if np.ma.isMA(value) else False, np.nan, array.astype(float))


def _is_missing(array: np.ndarray) -> np.ndarray:
    # Compare as strings, to detect `pd.NA` without importing pandas. R's JSON writers also encode NA as a string.
    return np.isin(np.vectorize(str, otypes=[object])(array), ("NA", "<NA>", "--", ""))


def _explain_conversion_failure(value: Any) -> tuple[str, str]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return "is not rectangular", "pad the short rows with missing values (None, NaN or null)"
    for index, item in np.ndenumerate(array):
        try:
            _to_float_array(item)
        except (TypeError, ValueError, OverflowError):
            location = f" at [{','.join(str(i + 1) for i in index)}]" if index else ""
            if isinstance(item, str):
                help_text = "code categories as 1, 2, 3, ..., or pass a pandas categorical or an R factor"
                return f"holds the text {str(item)[:MAX_QUOTED_CHARACTERS]!r}{location}, not a number", help_text
            return f"holds a {type(item).__name__}{location}, not a number", "give numbers, or arrays of numbers"
    return "is not an array of numbers", "give each row the same length"
