"""Reading of a model with its data and initial values, and dialect inference from all three."""

import inspect
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bugs2pymc.data.documents import Document, split_document
from bugs2pymc.data.entries import EntrySet, find_seed_values, flatten_entries, get_entry_keys, merge_entry_sets
from bugs2pymc.data.files import make_source, read_bytes, read_source
from bugs2pymc.data.formats import read_data
from bugs2pymc.data.runjags import CRITERION_MONITORS
from bugs2pymc.errors import Source, Span, make_error
from bugs2pymc.syntax.dialects import DialectEvidence, collect_dialect_evidence
from bugs2pymc.syntax.tree import Ambiguity, Dialect, Program
from bugs2pymc.syntax.walk import find_referenced_names


@dataclass(frozen=True, slots=True)
class DialectInputs:
    """The inputs as interpreted in one dialect. Arrays are float64 in their BUGS shape, with NaN for NA."""

    program: Program
    data: dict[str, np.ndarray]
    inits: list[dict[str, np.ndarray]]
    data_spans: dict[str, Span]
    init_spans: list[dict[str, Span]]
    monitors: tuple[str, ...] = ()  # from `#monitor#` comments
    required_data: tuple[Span, ...] = ()  # from `#data#` comments
    seed: int | None = None  # from `.RNG.seed` in the initial values
    notes: tuple[str, ...] = ()
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    has_embedded_inits: bool = False  # whether the initial values come from the model's file


@dataclass(frozen=True, slots=True)
class Inputs:
    """Parsed inputs. `dialect` is None if undetermined. `ambiguities` lists the text whose meaning depends on it."""

    dialect: Dialect | None
    ambiguities: tuple[Ambiguity, ...]
    _evidence: DialectEvidence
    _model_names: set[str]
    _data: list[EntrySet]
    _inits: list[list[EntrySet]]
    _document: Document
    _notes: tuple[str, ...]
    _has_embedded_inits: bool

    def resolve_dialect(self, dialect: Dialect) -> DialectInputs:
        data = merge_entry_sets(self._data, self._model_names, dialect)
        inits = [merge_entry_sets(chain, self._model_names, dialect) for chain in self._inits]
        return DialectInputs(
            self._evidence.get_program(dialect),
            data.values,
            [chain.values for chain in inits],
            data.spans,
            [chain.spans for chain in inits],
            tuple(
                monitor.text
                for monitor in self._document.monitors
                if monitor.text in self._model_names or monitor.text.lower() not in CRITERION_MONITORS
            ),
            self._document.required_data,
            _combine_seeds(self._inits),
            self._notes,
            data.categories,
            self._has_embedded_inits,
        )


def read_inputs(
    model: str | os.PathLike[str] | Source | Document,
    data: Any = None,
    inits: Any = None,
    dialect: Dialect | None = None,
) -> Inputs:
    """Read the inputs. `model` is a path or BUGS text; `data` and `inits` (one per chain) may be lists of sources."""
    if dialect not in (None, "jags", "winbugs"):
        raise make_error("bad-option", f"there is no dialect {dialect!r}", help="choose jags or winbugs")
    document = model if isinstance(model, Document) else split_document(_get_model_source(model))
    evidence = collect_dialect_evidence(document.model)
    program = evidence.get_program("jags")
    model_names = find_referenced_names(program)
    data_entry_sets = [
        entry_set for data_source in to_sequence(data) for entry_set in _read_data_file(data_source, model_names)
    ]
    embedded_values = document.read_values(program, data_entry_sets)
    data_entry_sets = embedded_values.data + data_entry_sets
    chains = [
        chain
        for data_source in to_sequence(expand_inits(inits, 1))
        for chain in _group_by_chain(read_data(data_source, model_names, "inits"), model_names)
    ]
    has_embedded_inits = not chains
    chains = chains or _group_by_chain(embedded_values.inits, model_names)

    init_entry_sets = [entry_set for chain in chains for entry_set in chain]
    ambiguities = (*evidence.ambiguities, *_find_order_ambiguities(data_entry_sets + init_entry_sets, model_names))
    dialect = dialect or _select_dialect(
        evidence.strong_evidence,
        _get_format_dialects(data_entry_sets),
        _get_format_dialects(init_entry_sets),
        evidence.weak_evidence,
    )
    notes = (*embedded_values.notes, *_describe_intermediate_variables(data_entry_sets, model_names))
    return Inputs(
        dialect, ambiguities, evidence, model_names, data_entry_sets, chains, document, notes, has_embedded_inits
    )


def select_model(model: str | os.PathLike[str], choice: str | int) -> Document:
    """Pick one model or one version of the data from a file that holds several, by name or by number from 1.

    `"2:1"` is the second model with the first version of its data. Pass the result wherever a model is expected.
    """
    return split_document(_get_model_source(model), str(choice))


def expand_inits(inits: Any, chain_count: int) -> Any:
    """Return `inits`, or if it is a function, its result for each chain. Its argument, if any, is the chain from 1."""
    if not callable(inits):
        return inits
    parameters = inspect.signature(inits).parameters
    if "chain" in parameters:
        return [inits(chain=chain) for chain in range(1, chain_count + 1)]
    needs_chain = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
    return [inits(chain) if needs_chain else inits() for chain in range(1, chain_count + 1)]


def _combine_seeds(chains: list[list[EntrySet]]) -> int | None:
    """Return one seed for the run: the `.RNG.seed` of `chains` if they give one integer, otherwise a hash of all."""
    entries = (entry for chain in chains for entry_set in chain for entry in entry_set.entries)
    numbers = np.concatenate([np.empty(0), *map(np.ravel, find_seed_values(entries))])
    if numbers.size == 1 and numbers[0] >= 0 and numbers[0] % 1 == 0:
        return int(numbers[0])
    return zlib.crc32(numbers.astype("<f8").tobytes()) if numbers.size else None


def _describe_intermediate_variables(entry_sets: list[EntrySet], model_names: set[str]) -> list[str]:
    names = {entry_set.intermediate_name for entry_set in entry_sets} & model_names
    if names:
        names -= {name for name, _ in get_entry_keys(entry_sets, model_names)}
    return [f"the R variable {name} is not data, because it is not in the list that uses it" for name in sorted(names)]


def _get_model_source(model: object) -> Source:
    if isinstance(model, Source):
        return model
    if (
        isinstance(model, str)
        and any(marker in model for marker in ("{", "\n", "<-", " ~"))
        and not os.path.isfile(model)
    ):
        return make_source("<model>", model)
    if isinstance(model, str | os.PathLike):
        return read_source(Path(model))
    raise make_error("bad-argument", f"the model must be a path or BUGS text, not {type(model).__name__}")


def _read_data_file(data_source: Any, model_names: set[str]) -> list[EntrySet]:
    """Read `data_source`, rejecting an empty file: after a failed export, the prior would be reported as posterior."""
    entry_sets = read_data(data_source, model_names)
    is_file = isinstance(data_source, str | os.PathLike) and os.path.isfile(data_source)
    if is_file and not any(entry_set.entries for entry_set in entry_sets) and not read_bytes(Path(data_source)).strip():
        raise make_error(
            "no-data", f"the data file {data_source} is empty", help="leave it out if the model has no data"
        )
    return entry_sets


def to_sequence(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def _group_by_chain(entry_sets: list[EntrySet], model_names: set[str]) -> list[list[EntrySet]]:
    """Group one file's initial values by chain. A repeated name starts a new chain."""
    chains: list[list[EntrySet]] = []
    seen_keys: set[tuple[str, tuple[int, ...]]] = set()
    for entry_set in entry_sets:
        keys = get_entry_keys([entry_set], model_names)
        if not chains or keys & seen_keys:
            chains.append([])
            seen_keys = set()
        chains[-1].append(entry_set)
        seen_keys |= keys
    return chains


def _get_format_dialects(entry_sets: Iterable[EntrySet]) -> frozenset[Dialect]:
    return frozenset(entry_set.dialect for entry_set in entry_sets if entry_set.dialect)


def _select_dialect(*evidence: frozenset[Dialect]) -> Dialect | None:
    """Return the dialect of the first set in `evidence`, ordered strongest first, that has exactly one member."""
    return next((dialect for dialects in evidence if len(dialects) == 1 for dialect in dialects), None)


def _find_order_ambiguities(entry_sets: Iterable[EntrySet], model_names: set[str]) -> Iterable[Ambiguity]:
    for entry_set in entry_sets:
        for entry in flatten_entries(entry_set.entries, model_names):
            if entry.row_major_values is not None and entry.span and entry.name in model_names:
                yield Ambiguity(entry.span, f"{entry.name} is filled by columns", f"{entry.name} is filled by rows")
