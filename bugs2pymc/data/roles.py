"""Classification of a document's sections as data or initial values, and grouping of the data into versions."""

import re
from collections.abc import Sequence, Set

from bugs2pymc.data.entries import flatten_entries, get_entry_keys, merge_entry_sets
from bugs2pymc.data.sections import Section
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.syntax.tree import Assignment, Program, Stochastic
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree

# Grouping compares sections in pairs. Past this, conflicting values are reported as duplicates instead.
MAX_VERSIONED_SECTIONS = 50
DATA_TITLE_REGEX = re.compile(r"\W*(?:\w+\W+)?data", re.IGNORECASE)


def classify_sections(
    sections: Sequence[Section], program: Program, has_other_data: bool
) -> tuple[list[Section], list[Section]]:
    """Return the data and inits sections, classified by heading or, without one, by the names that they define."""
    if not sections:
        return [], []
    model_names = find_referenced_names(program)
    stochastic_names, ancestor_names = _find_stochastic_names_and_ancestors(program)
    data: list[Section] = []
    inits: list[Section] = []
    data_names: set[str] = set()
    for section in sections:
        names = {entry.name for entry in flatten_entries(section.entry_set.entries, model_names)} & model_names
        role = section.role
        if not section.heading and not section.is_inits_list and names & (data_names - stochastic_names):
            role = "data"  # another version of the data, after the initial values
        elif role == "data" and data and names and names <= (stochastic_names & ancestor_names) - data_names:
            # A sentence that merely mentions the data must not turn parameters into observations.
            role = role if not section.heading or DATA_TITLE_REGEX.match(section.heading) else None
        elif role is None:
            # Stochastic ancestors cannot be the only data, so they are inits if other data exist.
            is_only_candidate = not (names & ancestor_names or inits or has_other_data)
            if not names or not names <= stochastic_names or is_only_candidate:
                role = "data"
            elif names & ancestor_names and (data or has_other_data):
                role = "inits"
        if role is None:
            raise make_error(
                "unlabelled",
                "cannot tell whether these are data or initial values",
                section.span,
                help='put a line "Data" or "Inits" above them',
            )
        (data if role == "data" else inits).append(section)
        data_names |= names if role == "data" else set()
    return data, inits


def _find_stochastic_names_and_ancestors(program: Program) -> tuple[set[str], set[str]]:
    """Return the names on the left of a `~`, and the names on which any distribution depends."""
    relations = [node for node in walk_tree(program) if isinstance(node, Stochastic | Assignment)]
    stochastic_relations = [relation for relation in relations if isinstance(relation, Stochastic)]
    parent_names: dict[str, set[str]] = {}
    for relation in relations:
        if isinstance(relation, Assignment):
            parent_names.setdefault(relation.target.name, set()).update(find_referenced_names(relation.value))
    pending_names = [name for relation in stochastic_relations for name in find_referenced_names(relation.dist)]
    ancestor_names = set()
    while pending_names:
        ancestor_names.add(name := pending_names.pop())
        pending_names += parent_names.pop(name, ())
    return {relation.target.name for relation in stochastic_relations}, ancestor_names


def group_data_versions(sections: list[Section], model_names: Set[str]) -> list[list[Section]]:
    """Return the alternative data sets in `sections`. Each has its own sections first, then those that it shares."""
    if not 1 < len(sections) <= MAX_VERSIONED_SECTIONS or not _have_conflict(sections, model_names):
        return [sections]
    groups: list[list[Section]] = [[]]
    for section in sections:
        group_keys = get_entry_keys((member.entry_set for member in groups[-1]), model_names)
        if get_entry_keys([section.entry_set], model_names) & group_keys:
            groups.append([])
        groups[-1].append(section)
    versions: list[list[Section]] = []
    for index, group in enumerate(groups):
        version = list(group)
        for other_group in (*groups[:index][::-1], *groups[index + 1 :]):
            for section in other_group:
                version += [] if _have_conflict([*version, section], model_names) else [section]
        if all(_have_conflict(version + earlier_version, model_names) for earlier_version in versions):
            versions.append(version)
    return versions


def _have_conflict(sections: list[Section], model_names: Set[str]) -> bool:
    try:
        merge_entry_sets((section.entry_set for section in sections), model_names, "winbugs")
    except BugsError as exception:
        return any(diagnostic.code == "given-twice" for diagnostic in exception.diagnostics)
    return False
