"""Entries, the common output of all readers, and the merging of several sources' entries into arrays."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field

import numpy as np

from bugs2pymc import limits
from bugs2pymc.errors import BugsError, Diagnostic, Span, make_error
from bugs2pymc.syntax.lexer import NAME_PATTERN
from bugs2pymc.syntax.tree import Dialect

# `x[]`, `Y[,2]` or `A[,1,3]`: the row number of a table is the first index.
COLUMN_HEADER_REGEX = re.compile(rf"({NAME_PATTERN})\s*\[\s*((?:,\s*[0-9]{{1,9}}\s*)*)\]")
# Heuristic: more than real data have, and leaves room for batch axes within NumPy's dimension limit.
MAX_DIMENSIONS = 16


@dataclass(frozen=True, slots=True)
class Entry:
    """One named value in a source. If `values` is a `Diagnostic`, it is raised only if the model uses `name`."""

    name: str
    values: np.ndarray | Diagnostic
    span: Span | None = None
    column_indices: tuple[int, ...] = ()  # the trailing indices, if this is one column of an array
    row_major_values: np.ndarray | None = None  # the WinBUGS order, if the file's order is ambiguous
    members: tuple["Entry", ...] = ()  # of a list or data frame; they replace it unless the model uses `name`
    categories: tuple[str, ...] = ()  # the labels of the codes 1, 2, ..., if `values` come from a categorical


@dataclass(frozen=True, slots=True)
class EntrySet:
    """The entries of one file or mapping, and the dialect that its format indicates."""

    entries: tuple[Entry, ...]
    dialect: Dialect | None = None
    overrides_earlier: bool = False  # whether its values replace earlier ones of the same name
    intermediate_name: str = ""  # the R variable that this stands for, if it only serves to compute other values


@dataclass(frozen=True, slots=True)
class MergedArrays:
    values: dict[str, np.ndarray] = field(default_factory=dict)
    spans: dict[str, Span] = field(default_factory=dict)
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)


def make_column_entry(header: str, values: np.ndarray | Diagnostic, span: Span | None) -> Entry:
    match = COLUMN_HEADER_REGEX.fullmatch(header)
    if not match:
        return Entry(header, values, span)
    return Entry(match[1], values, span, tuple(int(index.strip()) for index in match[2].split(",")[1:]))


def make_container_entry(name: str, members: tuple[Entry, ...], span: Span | None, is_frame: bool) -> Entry:
    """Return the entry for a list or data frame. The value of a numeric data frame is a matrix, as in rjags."""
    columns = [np.atleast_1d(member.values) for member in members if isinstance(member.values, np.ndarray)]
    if is_frame and len(columns) == len(members) and len({(len(column), column.ndim > 2) for column in columns}) == 1:
        return Entry(name, np.column_stack(columns), span, members=members)
    description = "a table that is not all numbers" if is_frame else "a list, not an array"
    diagnostic = Diagnostic("bad-data", f"{name} is {description}", span, help="refer to its members by name")
    return Entry(name, diagnostic, span, members=members)


def check_size(name: str, element_count: float, span: Span | None) -> None:
    if element_count > limits.MAX_ARRAY_ELEMENTS:
        raise make_error("too-large", f"{name} has more than the limit of {limits.MAX_ARRAY_ELEMENTS:,} elements", span)


def flatten_entries(entries: Iterable[Entry], model_names: Set[str]) -> Iterator[Entry]:
    """Yield `entries`, replacing each list or data frame that is not in `model_names` by its members."""
    for entry in entries:
        if entry.members and entry.name not in model_names:
            yield from flatten_entries(entry.members, model_names)
        elif not entry.name.startswith(".RNG."):
            yield entry


def get_entry_keys(entry_sets: Iterable[EntrySet], model_names: Set[str]) -> set[tuple[str, tuple[int, ...]]]:
    return {
        (entry.name, entry.column_indices)
        for entry_set in entry_sets
        for entry in flatten_entries(entry_set.entries, model_names)
    }


def find_seed_values(entries: Iterable[Entry]) -> Iterator[np.ndarray]:
    """Yield the values of JAGS's `.RNG.seed` and `.RNG.state` in `entries`."""
    for entry in entries:
        yield from find_seed_values(entry.members)
        if entry.name in (".RNG.seed", ".RNG.state"):
            values = _get_entry_values(entry, "jags")
            if not np.isfinite(values).all():
                raise make_error("bad-initial-value", f"{entry.name} must be finite", entry.span)
            yield values


def merge_entry_sets(entry_sets: Iterable[EntrySet], model_names: Set[str], dialect: Dialect) -> MergedArrays:
    entries_by_name: dict[str, list[Entry]] = {}
    for entry_set in entry_sets:
        new_entries = defaultdict(list)
        for entry in flatten_entries(entry_set.entries, model_names):
            new_entries[entry.name].append(entry)
        for name, entries in new_entries.items():
            entries_by_name[name] = (
                entries
                if entry_set.overrides_earlier and not entries[0].column_indices
                else entries_by_name.get(name, []) + entries
            )

    arrays = MergedArrays()
    diagnostics: list[Diagnostic] = []
    for name, entries in entries_by_name.items():
        try:
            arrays.values[name] = _assemble_array(entries, dialect)
        except BugsError as exception:
            diagnostics += exception.diagnostics if name in model_names else ()
            continue
        if len({entry.categories for entry in entries}) == 1 and entries[0].categories:
            arrays.categories[name] = entries[0].categories
        if entries[0].span:
            arrays.spans[name] = entries[0].span
    if diagnostics:
        raise BugsError(*diagnostics)
    return arrays


def _get_entry_values(entry: Entry, dialect: Dialect) -> np.ndarray:
    if isinstance(entry.values, Diagnostic):
        raise BugsError(entry.values)
    return entry.row_major_values if dialect == "winbugs" and entry.row_major_values is not None else entry.values


def _assemble_array(entries: list[Entry], dialect: Dialect) -> np.ndarray:
    """Merge the `entries` of one name into an array. Columns are combined, and duplicate values must be equal."""
    first_entry = entries[0]
    parts = [_get_entry_values(entry, dialect) for entry in entries]
    if not any(entry.column_indices for entry in entries):
        for entry, part in zip(entries[1:], parts[1:], strict=True):
            if not np.array_equal(np.atleast_1d(parts[0]), np.atleast_1d(part), equal_nan=True):
                raise _make_duplicate_error(first_entry, entry)
        return parts[0]

    # A full array covers its shape; a column covers one value of each trailing index.
    extents = [part.shape + entry.column_indices for entry, part in zip(entries, parts, strict=True)]
    for entry, extent in zip(entries, extents, strict=True):
        if len(extent) != len(extents[0]):
            raise _make_duplicate_error(first_entry, entry, "with different numbers of indices")
        if 0 in entry.column_indices or len(extent) > MAX_DIMENSIONS:
            raise make_error("bad-data", f"{entry.name} has no such column", entry.span, help="indices start at 1")
    shape = tuple(map(max, zip(*extents, strict=True)))
    check_size(first_entry.name, math.prod(shape), entries[-1].span)
    array = np.full(shape, np.nan)
    for entry, part in zip(entries, parts, strict=True):
        region_index: tuple[slice | int, ...] = (
            *map(slice, part.shape),
            *(index - 1 for index in entry.column_indices),
        )
        region = array[region_index]
        defined_mask = ~np.isnan(part)
        if (defined_mask & ~np.isnan(region) & (region != part)).any():
            raise _make_duplicate_error(
                next(
                    earlier_entry
                    for earlier_entry in entries
                    if earlier_entry.column_indices in ((), entry.column_indices) or not entry.column_indices
                ),
                entry,
            )
        region[defined_mask] = part[defined_mask]
    return array


def _make_duplicate_error(
    first_entry: Entry, second_entry: Entry, conflict: str = "with different values"
) -> BugsError:
    note = (
        f"it is first given in {first_entry.span.source.name}, line {first_entry.span.line}" if first_entry.span else ""
    )
    return make_error(
        "given-twice",
        f"{second_entry.name} is given twice, {conflict}",
        second_entry.span,
        note=note,
        help="remove one",
    )
