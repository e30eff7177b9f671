"""Desugaring of constructs that refer to another node's distribution or take a variable number of terms."""

from dataclasses import replace

from bugs2pymc.errors import make_error
from bugs2pymc.library import find_distribution, list_distribution_names, make_derived_name
from bugs2pymc.semantics.loops import LoopNest
from bugs2pymc.syntax import tree

type NestedRelations = list[tuple[tree.Relation, LoopNest]]

# OpenBUGS functions of (node, x), and the name prefix of the equivalent function of (x, the node's parameters).
NODE_FUNCTION_PREFIXES = {"cumulative": "cdf.", "density": "pdf.", "deviance": "dev."}


def desugar_relations(relations: NestedRelations) -> NestedRelations:
    relations_by_name: dict[str, list[tree.Stochastic]] = {}
    for relation, _ in relations:
        if isinstance(relation, tree.Stochastic):
            relations_by_name.setdefault(relation.target.name, []).append(relation)
    desugared_relations: NestedRelations = []
    for relation, loop_nest in relations:
        if isinstance(relation, tree.Stochastic):
            desugared_relations.append(
                (replace(relation, dist=_desugar_distribution(relation.dist, relations_by_name)), loop_nest)
            )
        else:
            desugared_relations += [
                (desugared_relation, loop_nest)
                for desugared_relation in _desugar_assignment(relation, relations_by_name)
            ]
    return desugared_relations


def _desugar_distribution(call: tree.Call, relations_by_name: dict[str, list[tree.Stochastic]]) -> tree.Call:
    call = replace(call, args=tuple(_desugar_expr(arg, relations_by_name) for arg in call.args))
    if call.name == "sum" and call.args:
        return tree.Call("dsum", (call,), call.span)
    if call.name == "dsum" and len(call.args) > 1:
        return replace(call, args=(tree.OperatorChain(call.args, ("+",) * (len(call.args) - 1), call.span),))
    if call.name in ("spatial.pred", "spatial.unipred") and len(call.args) == 4:
        field = call.args[3]
        matches = relations_by_name.get(field.name, []) if isinstance(field, tree.Ref) else []
        if len(matches) != 1 or not _has_kriging_entries(matches[0].dist.name):
            field_names = filter(_has_kriging_entries, list_distribution_names())
            raise make_error(
                "bad-parameter",
                f"{call.name} needs a node defined by {' or '.join(field_names)}",
                field.span,
            )
        name = matches[0].dist.name + call.name.removeprefix("spatial")
        return tree.Call(name, (*call.args, *matches[0].dist.args), call.span)
    return call


def _has_kriging_entries(name: str) -> bool:
    entry = find_distribution(name)
    return entry is not None and entry.has_kriging_entries


def _desugar_assignment(
    assignment: tree.Assignment, relations_by_name: dict[str, list[tree.Stochastic]]
) -> list[tree.Relation]:
    value = assignment.value
    if isinstance(value, tree.Call) and len(value.args) == 1 and assignment.link is None:
        if value.name in ("replicate.post", "replicate.postM"):
            return [
                replace(
                    _find_stochastic_relation(value, relations_by_name), target=assignment.target, span=assignment.span
                )
            ]
        if value.name == "post.p.value":
            replicate_ref = replace(assignment.target, name=f"{assignment.target.name}.replicate")
            comparison = tree.Call("<", (replicate_ref, value.args[0]), value.span)
            return [
                replace(
                    _find_stochastic_relation(value, relations_by_name), target=replicate_ref, span=assignment.span
                ),
                replace(assignment, value=comparison),
            ]
    return [replace(assignment, value=_desugar_expr(value, relations_by_name))]


def _desugar_expr(node: tree.Expr, relations_by_name: dict[str, list[tree.Stochastic]]) -> tree.Expr:
    match node:
        case tree.Call("dsum", args) if len(args) > 1:
            return tree.OperatorChain(
                tuple(_desugar_expr(arg, relations_by_name) for arg in args), ("+",) * (len(args) - 1), node.span
            )
        case tree.Call(name, (_, point)) if name in NODE_FUNCTION_PREFIXES:
            relation = _find_stochastic_relation(node, relations_by_name)
            if relation.bounds is not None and relation.bounds.kind == "T":
                raise make_error("unsupported", f"{name} of a truncated node is not supported", node.span)
            entry = find_distribution(relation.dist.name)  # derived functions have no aliases
            return tree.Call(
                make_derived_name(NODE_FUNCTION_PREFIXES[name], (entry or relation.dist).name),
                (point, *relation.dist.args),
                node.span,
            )
        case tree.Call("inverse", (_, _, _)):
            return _desugar_expr(replace(node, name="inverse.element"), relations_by_name)
        case tree.Call():
            return replace(node, args=tuple(_desugar_expr(arg, relations_by_name) for arg in node.args))
        case tree.OperatorChain():
            return replace(node, operands=tuple(_desugar_expr(operand, relations_by_name) for operand in node.operands))
    return node


def _find_stochastic_relation(call: tree.Call, relations_by_name: dict[str, list[tree.Stochastic]]) -> tree.Stochastic:
    """Return the `~` relation whose left side is syntactically equal to the first argument of `call`."""
    node = call.args[0]
    matches = (
        [relation for relation in relations_by_name.get(node.name, []) if relation.target == node]
        if isinstance(node, tree.Ref)
        else []
    )
    if len(matches) != 1:
        raise make_error(
            "unsupported",
            f"{call.name} needs a node that is written just as on the left of its one ~ statement",
            node.span,
            help="use the same loop counters in both statements",
        )
    bounds = matches[0].bounds
    return replace(matches[0], bounds=bounds if bounds and bounds.kind == "T" else None)
