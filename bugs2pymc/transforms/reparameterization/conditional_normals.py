"""Factorize a short multivariate normal into scalar conditionals, so that each can be partially non-centered."""

from dataclasses import replace

import numpy as np

from bugs2pymc.ir.editing import build_distribution_call, count_rows, is_fixed_access
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess, Ref, Take, make_scalar
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_node
from bugs2pymc.transforms.rewrite import Rewrite

# Heuristic: the conditional means have a number of terms quadratic in the length, which increases compile time.
MAX_VECTOR_LENGTH = 6


def factorize_multivariate_normals(graph: Graph) -> Rewrite | None:
    statements = [
        statement
        for statement in graph.get_stochastic(Role.LATENT)
        if statement.distribution.family.is_normal
        and statement.target.shape
        and not statement.distribution.is_bounded
        and not isinstance(statement.distribution.args[1], Const)
        and statement.target.shape[0] <= MAX_VECTOR_LENGTH
        and graph.compute_unknown_mask(statement.target).all()
    ]
    for statement in statements:
        graph = _split_into_conditionals(statement, graph)
    return Rewrite(graph) if statements else None


def _split_into_conditionals(statement: Stochastic, graph: Graph) -> Graph:
    """Condition each element on the later ones.

    With precision L L', element j has precision L[j,j]^2, and the residual of element i > j enters its mean with
    coefficient -L[i,j]/L[j,j].
    """
    mean, matrix = statement.distribution.args
    (size,) = statement.target.shape
    matrix_count = count_rows(matrix)
    cholesky_factor = Array(
        graph.make_unique_name(f"{statement.target.name}.root"),
        np.full((matrix_count, size, size)[matrix_count == 1 :], np.nan),
    )
    factor_indices = np.arange(cholesky_factor.size).reshape(matrix_count, size, size)
    precision = matrix if statement.distribution.family.has_precision else build_call("inverse", matrix)
    statements: list[Statement] = [
        Deterministic(
            iterations=statement.iterations if matrix_count > 1 else IterationSpace(),
            target=FlatAccess(cholesky_factor.name, factor_indices),
            value=build_call("cholesky", precision),
            note=f"the Cholesky factor of the precision of {statement.target.name}",
        )
    ]

    def select_entry(expr: Expr, index: int) -> Expr:
        if isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr):
            return FlatAccess(expr.name, expr.flat_indices[:, index])
        return fold_node(Take(expr, np.array(index)))

    for j in reversed(range(size)):
        diagonal = FlatAccess(cholesky_factor.name, factor_indices[:, j, j])
        conditional_mean = select_entry(mean, j)
        for i in range(j + 1, size):
            coefficient = build_call("/", FlatAccess(cholesky_factor.name, factor_indices[:, i, j]), diagonal)
            conditional_mean = build_call(
                "-",
                conditional_mean,
                build_call("*", coefficient, build_call("-", select_entry(statement.target, i), select_entry(mean, i))),
            )
        distribution = build_distribution_call("dnorm", conditional_mean, build_call("^", diagonal, make_scalar(2)))
        target = FlatAccess(statement.target.name, statement.target.flat_indices[:, j])
        statements.append(
            replace(
                statement,
                target=target,
                distribution=distribution,
                note=f"element {j + 1}, conditional on the later elements",
            )
        )
    return graph.replace_statements({statement: statements}, cholesky_factor)
