"""Combines a density's terms into one sum, and its checks into one boolean."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from bugs2pymc.native import ir, layout, movement, reductions
from bugs2pymc.native.algebra import where
from bugs2pymc.native.ir import DATA, Node

MAX_TERM_VISIT_COUNT = 8  # heuristic: without a limit, a sum with shared subterms could expand exponentially
# Heuristic: summing over a gather's source removes the gather, but evaluates up to this many times as many elements.
MAX_GATHER_SOURCE_RATIO = 2

type WeightedTerm = tuple[Node, Node]  # a term, and weights that depend only on the data


def build_log_density(terms: Sequence[Node], checks: Sequence[Node]) -> tuple[Node, Node]:
    """Return the sum of all elements of `terms`, and whether all elements of `checks` are true.

    Sums are split, so that constant, broadcast and gathered subterms are hoisted out of their loops. The remaining
    terms are reduced once per shape.
    """
    checks = list(checks)
    nodes = ir.find_ancestors(terms, lambda node: node.dependence > DATA)
    use_counts = Counter([*terms, *(arg for node in nodes for arg in node.args)])
    groups: dict[tuple[layout.Shape, bool], dict[Node, list[Node]]] = defaultdict(lambda: defaultdict(list))
    visit_counts: Counter[Node] = Counter()
    worklist = [(term, ir.make_scalar(1)) for term in terms if term.size]
    while worklist:
        term, weight = worklist.pop()
        # A term with other users is computed anyway, so it is not split.
        visit_counts[term] += 1
        can_split = (
            term.dependence > DATA
            and (use_counts[term] <= 1 or term.op in ir.MOVEMENT_OPS)
            and visit_counts[term] <= MAX_TERM_VISIT_COUNT
        )
        if can_split and (subterms := _split_term(term, weight, checks)):
            worklist += subterms
        else:
            sign = -1 if weight.op == "neg" or weight.high < 0 else 1
            groups[term.shape, term.dependence > DATA][sign * weight].append(sign * term)
    sums = [
        _sum_nodes([weight * _sum_nodes(subterms) for weight, subterms in group.items()]) for group in groups.values()
    ]
    totals = [
        reductions.reduce("add", movement.broadcast_scalar(x, shape))
        for x, (shape, _) in zip(sums, groups, strict=True)
    ]
    return _sum_nodes(totals), combine_checks(checks)


def build_conditional_log_density(terms: Sequence[Node], checks: Sequence[Node], inputs: Iterable[Node]) -> Node:
    """Return the sum of the `terms` that depend on `inputs`, or -inf if a check that depends on them fails."""
    dependent_nodes = set(inputs)
    for node in ir.find_ancestors([*terms, *checks], lambda node: node.dependence > DATA):
        if not dependent_nodes.isdisjoint(node.args):
            dependent_nodes.add(node)
    total, is_valid = build_log_density(
        [term for term in terms if term in dependent_nodes], [check for check in checks if check in dependent_nodes]
    )
    return where(is_valid, total, -math.inf)


def _split_term(term: Node, weight: Node, checks: list[Node]) -> list[WeightedTerm] | None:
    """Return simpler terms with the same weighted sum, or None. A `-inf` branch may be appended to `checks` instead."""
    shape, args = term.shape, term.args
    broadcast_args = [movement.broadcast_scalar(arg, shape) if not arg.shape else arg for arg in args]
    match term.op:
        case "add" | "sub":
            return [(broadcast_args[0], weight), (broadcast_args[1], weight if term.op == "add" else -weight)]
        case "neg":
            return [(args[0], -weight)]
        case "mul":
            for factor, cofactor in ((args[0], broadcast_args[1]), (args[1], broadcast_args[0])):
                if factor.dependence <= DATA and factor.is_finite:
                    return [(cofactor, weight * factor)]
        case "reduce" if term.attr[0] == "add" and (not weight.shape or args[0].op == "gather"):
            kept_axes = tuple(axis for axis in range(len(args[0].shape)) if axis not in term.attr[1])
            return [(args[0], movement.broadcast(weight, args[0].shape, kept_axes) if weight.shape else weight)]
        case "broadcast":
            broadcast_axes = tuple(axis for axis in range(len(shape)) if axis not in term.attr)
            return [(args[0], reductions.reduce("add", movement.broadcast_scalar(weight, shape), broadcast_axes))]
        case "gather" if args[1].dependence <= DATA and args[0].size <= MAX_GATHER_SOURCE_RATIO * term.size:
            return [(args[0], movement.scatter(args[0].shape, [(movement.broadcast_scalar(weight, shape), args[1])]))]
        case "concat":
            segment_addresses = [
                start + layout.compute_addresses(x.shape)
                for x, start in zip(args, movement.compute_segment_offsets(args), strict=False)
            ]
            return [
                (x, movement.gather_static(movement.broadcast_scalar(weight, shape), np.asarray(addresses)))
                for x, addresses in zip(args, segment_addresses, strict=True)
            ]
        case "where":
            return _split_where(broadcast_args[0], broadcast_args[1], broadcast_args[2], weight, checks)
    return None


def _split_where(condition: Node, a: Node, b: Node, weight: Node, checks: list[Node]) -> list[WeightedTerm] | None:
    if a.high == -math.inf:
        condition, a, b = ~condition, b, a
    if b.high == -math.inf and weight.low > 0:
        checks.append(condition)
        return [(a, weight)]
    if condition.dependence <= DATA and (min(a.dependence, b.dependence) <= DATA or {a.op, b.op} <= ir.MOVEMENT_OPS):
        return [(a, where(condition, weight, 0)), (b, where(condition, 0, weight))]
    return None


def _sum_nodes(terms: Sequence[Node]) -> Node:
    return reduce(Node.__add__, sorted(terms, key=lambda node: node.serial), ir.make_scalar(0))


def combine_checks(checks: Sequence[Node]) -> Node:
    groups: dict[tuple[layout.Shape, bool], Node] = {}
    worklist, visited_checks = list(checks), set()
    while worklist:
        check = worklist.pop()
        if check in visited_checks:
            continue
        visited_checks.add(check)
        negated_check = check.args[0] if check.op == "not" else check
        if check.op in ("and", "broadcast"):
            worklist += check.args
        elif check.op == "not" and negated_check.op == "or":
            worklist += [~disjunct for disjunct in negated_check.args]
        elif (
            check.op == "not"
            and negated_check.op == "reduce"
            and negated_check.attr[0] == "add"
            and negated_check.args[0].low >= 0
        ):
            worklist.append(~negated_check.args[0])  # the lowered form of `all`
        else:
            key = (check.shape, check.dependence > DATA)
            groups[key] = groups[key] & check if key in groups else check
    return ~_sum_nodes([reductions.reduce("add", ~check) for check in groups.values()])
