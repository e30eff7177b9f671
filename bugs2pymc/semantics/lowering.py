"""Lowering of a relation's right side to IR statements."""

from dataclasses import replace
from math import prod

import numpy as np

from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.ir.expressions import ArrayAccess, Const, DistributionCall, Expr, FlatAccess, Ref, Take
from bugs2pymc.ir.graph import Deterministic, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_node
from bugs2pymc.library import ObservableFunction
from bugs2pymc.semantics.resolver import Resolver
from bugs2pymc.semantics.signatures import find_distribution, match_signature, reshape
from bugs2pymc.semantics.symbol_table import SymbolTable, describe_shape
from bugs2pymc.semantics.targets import RelationFragment
from bugs2pymc.syntax import tree

INVERSE_LINKS = {"log": "exp", "logit": "ilogit", "probit": "phi", "cloglog": "icloglog"}


def infer_value_shape(fragment: RelationFragment, symbols: SymbolTable) -> tuple[int, ...]:
    """Return the shape of the right side, for a left side whose indices do not determine it."""
    relation = fragment.relation
    if isinstance(relation, tree.Assignment):
        return _lower_value(relation, Resolver(symbols, fragment.iterations)).shape
    if not find_distribution(relation.dist, symbols).out_dims:
        return ()
    return tuple(
        size for size in _lower_distribution(relation, Resolver(symbols, fragment.iterations), ())[1] if size != 1
    )


def lower_fragment(fragment: RelationFragment, symbols: SymbolTable) -> list[Deterministic | Stochastic]:
    """Return the IR statements of `fragment`. Stochastic ones are latent until `roles` classifies them."""
    relation, resolver = fragment.relation, Resolver(symbols, fragment.iterations)
    target = fragment.build_target(symbols.arrays[relation.target.name])
    if isinstance(relation, tree.Assignment):
        value = _lower_value(relation, resolver)
        if value.shape != target.shape:
            raise _make_shape_mismatch_error(relation, target, f"the right side is {describe_shape(value.shape)}")
        return [Deterministic(iterations=fragment.iterations, syntax_node=relation, target=target, value=value)]
    definitions = [(target, *_lower_distribution(relation, resolver, target.shape))]
    if definitions[0][1].family.observable_function is ObservableFunction.SUM and target.shape:
        definitions = _split_vector_dsum(relation, target, definitions[0][1])
    statements: list[Deterministic | Stochastic] = []
    for part_target, distribution, shape in definitions:
        if tuple(size for size in shape if size != 1) != part_target.shape:
            raise _make_shape_mismatch_error(
                relation, part_target, f"{relation.dist.name} gives {describe_shape(shape)}"
            )
        target_access: ArrayAccess = (
            part_target
            if part_target.shape == shape
            else FlatAccess(part_target.name, part_target.flat_indices.reshape(-1, *shape))
        )
        statements.append(
            Stochastic(
                iterations=fragment.iterations,
                syntax_node=relation,
                target=target_access,
                distribution=distribution,
                role=Role.LATENT,
            )
        )
    return statements


def _make_shape_mismatch_error(relation: tree.Relation, target: Ref, right_side_text: str) -> BugsError:
    return make_error(
        "wrong-shape",
        f"{relation.target.span.text} is {describe_shape(target.shape)}, but {right_side_text}",
        relation.span,
        help="both sides must have the same shape: use a loop and an index to go element by element",
    )


def _lower_value(relation: tree.Assignment, resolver: Resolver) -> Expr:
    value = resolver(relation.value)
    return build_call(INVERSE_LINKS[relation.link], value) if relation.link else value


def _lower_distribution(
    relation: tree.Stochastic, resolver: Resolver, target_shape: tuple[int, ...]
) -> tuple[DistributionCall, tuple[int, ...]]:
    """Return the distribution call of `relation`, and the shape of its values."""
    call = relation.dist
    family = find_distribution(call, resolver.symbols)
    args = list(map(resolver, call.args))
    if family.observable_function is ObservableFunction.SUM:
        return DistributionCall(family, tuple(args)), args[0].shape
    matched_args, sizes = match_signature(call.name, family.arg_dims, args, [arg.span for arg in call.args])
    padded_shape = (1,) * (len(family.out_dims) - len(target_shape)) + target_shape
    shape = tuple(sizes.get(dim, size) for dim, size in zip(family.out_dims, padded_shape, strict=False))
    if family.preprocessor is not None:
        constants = [
            arg.value[0] if isinstance(arg, Const) and (arg.value == arg.value[0]).all() else None
            for arg in matched_args
        ]
        try:
            family, new_args = family.preprocessor(*constants)
        except ValueError as exception:
            raise make_error("bad-parameter", f"{call.name}: {exception}", call.span) from None
        matched_args = tuple(
            matched_args[arg] if isinstance(arg, int) else Const(np.asarray(arg, float)[None]) for arg in new_args
        )
    distribution = DistributionCall(family, matched_args)
    if (bounds := relation.bounds) is None:
        return distribution, shape
    lower, upper = (
        None if bound_node is None else _lower_bound_expr(bound_node, resolver, shape)
        for bound_node in (bounds.lower, bounds.upper)
    )
    return replace(distribution, lower=lower, upper=upper), shape


def _lower_bound_expr(node: tree.Expr, resolver: Resolver, shape: tuple[int, ...]) -> Expr:
    bound = resolver(node)
    if not bound.shape:
        return fold_node(Take(bound, np.zeros(shape, int))) if shape else bound
    if prod(bound.shape) != prod(shape):
        raise make_error("wrong-shape", f"this bound must be {describe_shape(shape)}, like its node", node.span)
    return reshape(bound, shape)


def _split_vector_dsum(
    relation: tree.Stochastic, target: Ref, distribution: DistributionCall
) -> list[tuple[Ref, DistributionCall, tuple[int, ...]]]:
    """Split a `dsum` of vectors into one scalar constraint per element."""
    (total,) = distribution.args
    if total.shape != target.shape:
        raise _make_shape_mismatch_error(relation, target, f"its terms are {describe_shape(total.shape)}")
    definitions = []
    for flat_index, multi_index in enumerate(np.ndindex(target.shape)):
        axis_indices = iter(multi_index)
        indices = tuple(
            fold_node(Take(index, np.array(next(axis_indices)))) if index.shape else index for index in target.indices
        )
        definitions.append(
            (
                replace(target, indices=indices),
                replace(distribution, args=(fold_node(Take(total, np.array(flat_index))),)),
                (),
            )
        )
    return list(definitions)
