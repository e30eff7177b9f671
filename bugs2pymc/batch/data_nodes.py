"""Syntactic queries that identify which of a model's names are likely to be data."""

from collections import defaultdict
from collections.abc import Iterable

from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree


def find_stochastic_names(program: tree.Program) -> list[str]:
    nodes = (node for statement in program.model for node in walk_tree(statement))
    return list(dict.fromkeys(node.target.name for node in nodes if isinstance(node, tree.Stochastic)))


def find_input_names(program: tree.Program) -> set[str]:
    """Return the names that `program` reads and never defines."""
    nodes = list(walk_tree(program))
    defined_names = {node.target.name for node in nodes if isinstance(node, tree.Stochastic | tree.Assignment)}
    return (
        find_referenced_names(program) - defined_names - {node.counter for node in nodes if isinstance(node, tree.Loop)}
    )


def find_leaf_names(program: tree.Program, names: Iterable[str]) -> list[str]:
    """Return the members of `names` that are not ancestors of another member."""
    parents: dict[str, set[str]] = defaultdict(set)
    for node in walk_tree(program):
        if isinstance(node, tree.Stochastic | tree.Assignment):
            parents[node.target.name] |= find_referenced_names(node)
    names, ancestor_names = list(names), set()
    for name in names:
        visited_names, worklist = {name}, [name]
        while worklist:
            new_parents = parents[worklist.pop()] - visited_names
            visited_names |= new_parents
            worklist += new_parents
        ancestor_names |= visited_names - {name}
    return [name for name in names if name not in ancestor_names]
