"""Lookup of library entries by name."""

from collections.abc import Iterable

from bugs2pymc.library import continuous, discrete, functions, multivariate, spatial, special, uncommon
from bugs2pymc.library.derived import derive_functions
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.entry import Entry, Function
from bugs2pymc.syntax.tree import Dialect


class EntryTable[E: Entry]:
    """Entries by name. A name may have several entries, for different arities or dialects."""

    def __init__(self, entries: Iterable[E]) -> None:
        self.by_name: dict[str, list[E]] = {}
        for entry in entries:
            self.add_entry(entry)

    def add_entry(self, entry: E) -> None:
        for name in (entry.name, *entry.aliases):
            self.by_name.setdefault(name, []).append(entry)

    def remove_entries(self, entries: Iterable[E]) -> None:
        removed_entries = set(entries)
        self.by_name = {
            name: remaining_entries
            for name, old_entries in self.by_name.items()
            if (remaining_entries := [e for e in old_entries if e not in removed_entries])
        }

    def replace_entry(self, entry: E) -> None:
        self.by_name[entry.name] = [entry]

    def list_entries(self) -> list[E]:
        return list(dict.fromkeys(entry for entries in self.by_name.values() for entry in entries))

    def find_entry(self, name: str, arity: int | None, dialect: Dialect | None) -> E | None:
        entries = [entry for entry in self.by_name.get(name, ()) if entry.dialect in (None, dialect or "jags")]
        return next((entry for entry in entries if entry.arity == arity), entries[0] if entries else None)

    def list_names(self) -> list[str]:
        return sorted(
            name for name, entries in self.by_name.items() if name[0].isalpha() and not entries[0].is_internal
        )


DISTRIBUTIONS = EntryTable(
    [
        *continuous.CONTINUOUS_DISTRIBUTIONS,
        *uncommon.UNCOMMON_DISTRIBUTIONS,
        *discrete.DISCRETE_DISTRIBUTIONS,
        *multivariate.MULTIVARIATE_DISTRIBUTIONS,
        *spatial.SPATIAL_DISTRIBUTIONS,
        *special.SPECIAL_DISTRIBUTIONS,
    ]
)
FUNCTIONS = EntryTable(
    [
        *functions.OPERATORS,
        *functions.SCALAR_FUNCTIONS,
        *functions.VECTOR_FUNCTIONS,
        *spatial.BOUND_FUNCTIONS,
        *functions.INTERNAL_FUNCTIONS,
    ]
)
DERIVED_FUNCTIONS = EntryTable(entry for dist in DISTRIBUTIONS.list_entries() for entry in derive_functions(dist))


def add_distribution(dist: Distribution) -> None:
    """Add `dist` and its derived functions, replacing any previous entries of the same name."""
    DERIVED_FUNCTIONS.remove_entries(
        entry for entry in DERIVED_FUNCTIONS.list_entries() if entry.source_distribution == dist.name
    )
    DISTRIBUTIONS.replace_entry(dist)
    for entry in derive_functions(dist):
        DERIVED_FUNCTIONS.add_entry(entry)


def find_distribution(name: str, arity: int | None = None, dialect: Dialect | None = "jags") -> Distribution | None:
    """Return the entry for `name`, even if internal. Fall back to another arity if none matches `arity`."""
    return DISTRIBUTIONS.find_entry(name, arity, dialect)


def find_function(name: str, arity: int | None = None, dialect: Dialect | None = "jags") -> Function | None:
    """Return the entry for `name`, even if internal. Fall back to another arity if none matches `arity`."""
    return FUNCTIONS.find_entry(name, arity, dialect) or DERIVED_FUNCTIONS.find_entry(name, arity, dialect)


def describe_dialect_difference(name: str, arity: int) -> tuple[str, str] | None:
    """Return the JAGS and WinBUGS descriptions of `name`, or None if both dialects use the same entry."""
    for find_entry in (find_distribution, find_function):
        jags_entry, winbugs_entry = find_entry(name, arity, "jags"), find_entry(name, arity, "winbugs")
        if jags_entry and winbugs_entry and jags_entry is not winbugs_entry:
            return jags_entry.description, winbugs_entry.description
    return None


def list_distribution_names() -> list[str]:
    return DISTRIBUTIONS.list_names()


def list_function_names() -> list[str]:
    return sorted({*FUNCTIONS.list_names(), *DERIVED_FUNCTIONS.list_names()})
