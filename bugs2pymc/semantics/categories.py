"""The category labels of array axes, inferred from how the model indexes with categorical data."""

from collections.abc import Mapping

from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import walk_tree

type Labels = tuple[str, ...]  # the label of index 1, 2, ...
type Axis = tuple[str, int]  # an array's name, and a 0-based axis


def infer_axis_labels(program: tree.Program, categories: Mapping[str, Labels]) -> dict[str, dict[int, Labels]]:
    """Return labels by array and axis, given the `categories` of data arrays.

    `a[g[i]]` gives `a` the labels of `g`, and `d[j] <- a[j] - m` passes them on to `d`. An axis that two different
    sets of labels reach has none.
    """
    if not categories:
        return {}
    candidates: dict[Axis, set[Labels]] = {}
    linked_axes: list[list[Axis]] = []
    for relation in walk_tree(program):
        if isinstance(relation, tree.Assignment | tree.Stochastic):
            axes_by_counter: dict[str, list[Axis]] = {}
            for ref in (node for node in walk_tree(relation) if isinstance(node, tree.Ref)):
                for axis, index in enumerate(ref.indices):
                    if isinstance(index, tree.Ref) and index.name in categories:
                        candidates.setdefault((ref.name, axis), set()).add(categories[index.name])
                    elif isinstance(index, tree.Ref) and not index.indices:
                        axes_by_counter.setdefault(index.name, []).append((ref.name, axis))
            linked_axes += axes_by_counter.values()
    has_changed = True
    while has_changed:
        has_changed = False
        for axes in linked_axes:
            union = {labels for key in axes for labels in candidates.get(key, ())}
            has_changed |= any(candidates.get(key, set()) != union for key in axes)
            candidates |= dict.fromkeys(axes, union)
    axis_labels: dict[str, dict[int, Labels]] = {}
    for (name, axis), label_sets in sorted(candidates.items()):
        if len(label_sets) == 1:
            axis_labels.setdefault(name, {})[axis] = next(iter(label_sets))
    return axis_labels


def get_label(labels: Labels, index: int) -> str:
    """Return the label of the 0-based `index`. An index past the categories, such as a new group, is its own label."""
    return labels[index] if index < len(labels) else str(index + 1)
