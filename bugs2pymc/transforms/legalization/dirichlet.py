"""Fix Dirichlet elements with zero concentration at zero; the others follow a lower-dimensional Dirichlet."""

from dataclasses import replace

import numpy as np

from bugs2pymc.ir.editing import broadcast_rows, build_constant, group_indices_by_key, is_fixed_access
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, Ref, Take
from bugs2pymc.ir.graph import Deterministic, Graph, IterationSpace, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr, fold_node
from bugs2pymc.library.multivariate import DDIRCH
from bugs2pymc.transforms.rewrite import Rewrite, build_recomputation

STATEMENT_DESCRIPTION = "without the elements whose parameter is zero"


def drop_dirichlet_zeros(graph: Graph) -> Rewrite | None:
    replacements: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED):
        if statement.distribution.family is DDIRCH:
            # An unknown parameter evaluates to NaN, which counts as nonzero.
            is_positive = broadcast_rows(
                evaluate_expr(statement.distribution.args[0], ValueStore(graph))[0] != 0, statement.iterations.row_count
            )
            if not is_positive.all() or statement.target.shape == (1,):
                replacements[statement] = _split_off_zeros(statement, is_positive)
    if not replacements:
        return None
    new_graph = graph.replace_statements(replacements)
    deterministics = [
        new_statement
        for new_statements in replacements.values()
        for new_statement in new_statements
        if isinstance(new_statement, Deterministic)
    ]
    return Rewrite(new_graph, recover=build_recomputation(new_graph, deterministics))


def _split_off_zeros(statement: Stochastic, is_positive: np.ndarray) -> list[Statement]:
    name, flat_indices, sizes = statement.target.name, statement.target.flat_indices, is_positive.sum(axis=1)
    is_fixed = ~is_positive | (sizes == 1)[:, None]
    target, value = FlatAccess(name, flat_indices[is_fixed]), build_constant(is_positive[is_fixed])
    statements: list[Statement] = [
        Deterministic(
            target=target,
            value=value,
            iterations=IterationSpace(len(target.flat_indices)),
            syntax_node=statement.syntax_node,
            note=STATEMENT_DESCRIPTION,
        )
    ]
    alpha = statement.distribution.args[0]
    group_by_size = isinstance(alpha, Const) or is_fixed_access(alpha)
    for _, rows in group_indices_by_key(
        sizes if group_by_size else np.unique(is_positive, axis=0, return_inverse=True)[1].ravel()
    ):
        if sizes[rows[0]] > 1:
            subset, keep_mask = statement.select_rows(rows), is_positive[rows]
            distribution = replace(
                subset.distribution, args=(_select_concentrations(subset.distribution.args[0], keep_mask),)
            )
            statements.append(
                replace(
                    subset,
                    target=FlatAccess(name, _select_masked_entries(flat_indices[rows], keep_mask)),
                    distribution=distribution,
                    note=STATEMENT_DESCRIPTION,
                )
            )
    return statements


def _select_masked_entries(values: np.ndarray, keep_mask: np.ndarray) -> np.ndarray:
    return broadcast_rows(values, len(keep_mask))[keep_mask].reshape(len(keep_mask), -1)


def _select_concentrations(alpha: Expr, keep_mask: np.ndarray) -> Expr:
    if (keep_mask == keep_mask[0]).all():
        return fold_node(Take(alpha, np.flatnonzero(keep_mask[0])))
    if isinstance(alpha, Const):
        return Const(_select_masked_entries(alpha.value, keep_mask))
    assert isinstance(alpha, Ref | FlatAccess)
    return FlatAccess(alpha.name, _select_masked_entries(alpha.flat_indices, keep_mask))
