"""Schedules the position-dependent nodes into steps, fusing nodes of the same shape into one loop."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bugs2pymc.native import evaluate, ir, layout
from bugs2pymc.native.ir import DATA, Node
from bugs2pymc.native.layout import Shape

# Heuristic: LLVM's compile time is superlinear in basic block length, while splits add stores.
MAX_LOOP_NODE_COUNT = 400
MAX_SINK_TARGET_NODE_COUNT = 2 * MAX_LOOP_NODE_COUNT  # heuristic: sinking saves a store, so it may exceed that limit

type Domain = tuple[Shape, bool]  # the shape that a loop iterates over, and whether it is vectorized


@dataclass(eq=False)
class Step:
    """One fused loop or, if `domain` is None, one node with a dedicated routine."""

    domain: Domain | None
    nodes: list[Node]


def is_load(node: Node) -> bool:
    """Return whether `node` is loaded from its source at each use instead of being computed and stored."""
    if node.op == "view" and node.dependence > DATA:
        return not node.shape or node.attr[1][layout.get_vector_axis(node.shape)] == 1
    return node.op == "broadcast"


def get_domain(node: Node) -> Domain | None:
    if node.op == "reduce":
        return node.args[0].shape, True
    if node.op in evaluate.ELEMENTWISE_OPS or node.op in ("call", "view", "gather"):
        return node.shape, bool(node.shape) and node.op != "call"
    return None


def needs_materialized_arg(node: Node, arg_index: int) -> bool:
    """Return whether `node` needs all of argument `arg_index` in memory, rather than only the current element."""
    return get_domain(node) is None or (node.op in ir.MOVEMENT_OPS and arg_index == 0)


def find_dependencies(node: Node) -> dict[Node, bool]:
    """Map each position-dependent node that `node` reads to whether the two can be fused."""
    dependencies: dict[Node, bool] = {}
    for arg_index, arg in enumerate(node.args):
        source = arg.args[0] if is_load(arg) else arg
        if source.dependence > DATA:
            is_fusable = source is arg and arg.op != "reduce" and not needs_materialized_arg(node, arg_index)
            dependencies[source] = dependencies.get(source, True) and is_fusable and get_domain(arg) == get_domain(node)
    return dependencies


def materialize_loads(roots: Sequence[Node]) -> list[Node]:
    """Return `roots` with a `copy` node after each load that must be in memory, including the roots themselves."""
    replacements: dict[Node, Node] = {}

    def materialize_load(node: Node) -> Node:
        return ir.make_node("copy", (node,), node.shape) if is_load(node) else node

    for node in ir.find_ancestors(roots, lambda node: node.dependence > DATA):
        if node.dependence > DATA:
            args = [replacements.get(arg, arg) for arg in node.args]
            args = [
                materialize_load(arg) if needs_materialized_arg(node, k) and arg.dependence > DATA else arg
                for k, arg in enumerate(args)
            ]
            if tuple(args) != node.args:
                replacements[node] = ir.clone_node(node, tuple(args))
    return [materialize_load(replacements.get(root, root)) if root.dependence > DATA else root for root in roots]


def schedule_nodes(roots: Sequence[Node]) -> list[Step]:
    """Schedule small domains first, so that a large loop starts only when all nodes that can fuse with it are ready."""
    nodes = [
        n
        for n in ir.find_ancestors(roots, lambda node: node.dependence > DATA)
        if n.dependence > DATA and not is_load(n)
    ]
    users: dict[Node, list[tuple[Node, bool]]] = defaultdict(list)
    pending_counts = {}
    for node in nodes:
        dependencies = find_dependencies(node)
        pending_counts[node] = len(dependencies)
        for source, is_fusable in dependencies.items():
            users[source].append((node, is_fusable))

    ready_queues: dict[Domain | None, list[tuple[int, Node]]] = {}

    def enqueue_node(node: Node) -> None:
        heapq.heappush(ready_queues.setdefault(get_domain(node), []), (node.serial, node))

    def release_users(node: Node, is_fused: bool) -> None:
        for user, is_fusable in users[node]:
            if is_fusable == is_fused:
                pending_counts[user] -= 1
                if not pending_counts[user]:
                    enqueue_node(user)

    for node in nodes:
        if not pending_counts[node]:
            enqueue_node(node)
    steps = []
    while ready_queues:
        domain = min(ready_queues, key=lambda domain: layout.compute_extent(domain[0]) if domain else 0)
        step = Step(domain, [])
        while ready_queues[domain] and len(step.nodes) < (MAX_LOOP_NODE_COUNT if domain else 1):
            step.nodes.append(heapq.heappop(ready_queues[domain])[1])
            release_users(step.nodes[-1], is_fused=True)
        if not ready_queues[domain]:
            del ready_queues[domain]
        for node in step.nodes:
            release_users(node, is_fused=False)
        steps.append(step)
    return _sink_nodes(steps, users)


def _sink_nodes(steps: list[Step], users: dict[Node, list[tuple[Node, bool]]]) -> list[Step]:
    """Sink each node into the loop of its first users, which avoids storing it."""
    step_indices = {node: index for index, step in enumerate(steps) for node in step.nodes}
    step_sizes = [len(step.nodes) for step in steps]
    for node in sorted(step_indices, key=lambda node: -node.serial):
        if users[node]:
            first_use_index = min(step_indices[user] for user, _ in users[node])
            if step_sizes[first_use_index] < MAX_SINK_TARGET_NODE_COUNT and all(
                is_fusable for user, is_fusable in users[node] if step_indices[user] == first_use_index
            ):
                step_sizes[step_indices[node]] -= 1
                step_sizes[first_use_index] += 1
                step_indices[node] = first_use_index
    result = [Step(step.domain, []) for step in steps]
    for node in sorted(step_indices, key=lambda node: node.serial):
        result[step_indices[node]].nodes.append(node)
    return [step for step in result if step.nodes]
