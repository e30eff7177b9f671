"""Legalize latent vectors that PyMC cannot represent: partly observed or bounded normals, and multinomial counts."""

from dataclasses import replace

import numpy as np

from bugs2pymc.errors import make_error
from bugs2pymc.ir.editing import broadcast_rows, build_distribution_call, build_potential, format_target_names, get_span
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, Take, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr, fold_node
from bugs2pymc.transforms.density_splitting import (
    declare_flat_elements,
    has_unconstrained_elements,
    mark_split_statements,
    split_density,
)
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram, build_recomputation


def split_normal_vectors(graph: Graph) -> Rewrite | None:
    """Split each partly observed or bounded vector into flat scalar nodes and a density potential."""
    replacements: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.LATENT):
        if statement.target.shape and (
            statement.distribution.is_bounded or not graph.compute_unknown_mask(statement.target).all()
        ):
            if not has_unconstrained_elements(statement.distribution):
                span = get_span(statement)
                raise make_error(
                    "unsupported", f"an unobserved {statement.distribution.family.name} node cannot have bounds", span
                )
            replacements[statement] = split_density(
                statement, graph, "the unknown elements, then the density of the entire vector"
            )
    return Rewrite(graph.replace_statements(replacements)) if replacements else None


def split_count_vectors(graph: Graph) -> Rewrite | None:
    """Split a latent `dmulti` or `dsample` into scalars: a category for one trial, otherwise all counts but one."""
    replacements: dict[Statement, list[Statement]] = {}
    arrays: list[Array] = []
    forward_statements: list[Deterministic] = []
    for statement in graph.get_stochastic(Role.LATENT):
        if not (statement.target.shape and statement.distribution.family.is_discrete):
            continue
        if not statement.distribution.family.has_fixed_total:
            reason = (
                f"{statement.target.name} is an unobserved "
                f"{statement.distribution.family.name} vector with observed descendants"
            )
            raise make_error("unsupported", f"{reason}, which is not supported", get_span(statement))
        total = statement.distribution.args[1]
        if isinstance(total, Const) and (total.value == 1).all():
            name = graph.make_unique_name(f"{statement.target.name}_category{len(arrays) + 1}")
            arrays.append(Array(name, np.full(statement.iterations.row_count, np.nan)))
            category = FlatAccess(name, np.arange(statement.iterations.row_count))
            replacements[statement] = _convert_to_categorical(statement, category)
            value = build_call("inprod", statement.target, _build_category_labels(statement))
            forward_statements.append(Deterministic(target=category, value=value, iterations=statement.iterations))
        else:
            replacements[statement] = _eliminate_one_count(statement, graph)
    if not replacements:
        return None
    new_graph = graph.replace_statements(replacements, *arrays)
    deterministics = [
        new_statement
        for new_statements in replacements.values()
        for new_statement in new_statements
        if isinstance(new_statement, Deterministic)
    ]
    forward_map = StatementProgram(replace(graph, arrays=new_graph.arrays), tuple(forward_statements))
    return Rewrite(
        new_graph,
        (f"{format_target_names(replacements)}: count vectors split into scalar nodes",),
        build_recomputation(new_graph, deterministics),
        forward_map=forward_map,
    )


def _build_category_labels(statement: Stochastic) -> Const:
    return Const(np.arange(1.0, statement.target.shape[0] + 1)[None])


def _build_deterministic(statement: Stochastic, target: FlatAccess, value: Expr, description: str) -> Deterministic:
    return Deterministic(
        target=target, value=value, iterations=statement.iterations, syntax_node=statement.syntax_node, note=description
    )


def _convert_to_categorical(statement: Stochastic, category: FlatAccess) -> list[Statement]:
    description = "one trial: a categorical node and its indicator vector"
    indicators = build_call("==", category, _build_category_labels(statement))
    return [
        replace(
            statement,
            target=category,
            distribution=build_distribution_call("dcat", statement.distribution.args[0]),
            note=description,
        ),
        _build_deterministic(
            statement, FlatAccess(statement.target.name, statement.target.flat_indices), indicators, description
        ),
    ]


def _eliminate_one_count(statement: Stochastic, graph: Graph) -> list[Statement]:
    description = "all counts but one, which is the total minus the others"
    weights, total = statement.distribution.args
    name, flat_indices = statement.target.name, statement.target.flat_indices
    # Every update changes the eliminated count, so it must not be one that is always zero.
    known_weights = broadcast_rows(evaluate_expr(weights, ValueStore(graph))[0], statement.iterations.row_count)
    is_free = np.arange(flat_indices.shape[1]) != np.nan_to_num(known_weights, nan=np.inf).argmax(axis=1)[:, None]
    upper_bound = total if statement.distribution.family.has_trial_count else make_scalar(1)
    bounded_statement = replace(
        statement,
        distribution=replace(
            statement.distribution, upper=fold_node(Take(upper_bound, np.zeros(flat_indices.shape[1], int)))
        ),
    )
    declarations = declare_flat_elements(bounded_statement, is_free, is_excluded_bound=lambda bound: False)
    remainder = (
        build_call(
            "-", total, build_call("sum", FlatAccess(name, flat_indices[is_free].reshape(len(flat_indices), -1)))
        )
        if declarations
        else total
    )
    statements: list[Statement] = [
        *declarations,
        _build_deterministic(statement, FlatAccess(name, flat_indices[~is_free]), remainder, description),
        build_potential(statement, statement.log_density, "density", description),
    ]
    return mark_split_statements(statements, statement, description)
