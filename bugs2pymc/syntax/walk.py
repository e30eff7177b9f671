"""Syntax tree traversal."""

from collections.abc import Iterable, Iterator

from bugs2pymc.syntax.tree import (
    Assignment,
    Call,
    Expr,
    Loop,
    OperatorChain,
    Program,
    Range,
    Ref,
    Statement,
    Stochastic,
)

type Node = Statement | Expr


def get_children(node: Node) -> Iterable[Node | None]:
    match node:
        case Loop():
            return node.iterable, *node.body
        case Stochastic():
            return node.target, node.dist, *((node.bounds.lower, node.bounds.upper) if node.bounds else ())
        case Assignment():
            return node.target, node.value
        case Ref():
            return node.indices
        case Call():
            return node.args
        case OperatorChain():
            return node.operands
        case Range():
            return node.first, node.last
    return ()


def walk_tree(root: Program | Node) -> Iterator[Node]:
    """Yield the statements and expressions of `root`, including itself, in pre-order, which is source order."""
    roots: tuple[Node, ...] = (*root.declarations, *root.data, *root.model) if isinstance(root, Program) else (root,)
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        yield node
        stack += [child for child in get_children(node) if child is not None][::-1]


def find_referenced_names(root: Program | Node) -> set[str]:
    return {node.name for node in walk_tree(root) if isinstance(node, Ref)}
