"""Reparameterize an intrinsic Gaussian field in the eigenbasis of its precision matrix.

The coordinates are independent normals, so partial non-centering applies, and the field sums to zero by construction.
"""

from dataclasses import replace

import numpy as np

from bugs2pymc.ir.editing import build_distribution_call
from bugs2pymc.ir.expressions import Const, FlatAccess, select_expr_rows
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call, evaluate_expr
from bugs2pymc.patterns.normal_terms import get_field_structure
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram, build_recomputation

# The basis is dense, so a larger field would cost more in each gradient than it saves.
MAX_FIELD_SIZE = 600
# Relative to the largest eigenvalue; heuristic, well above the rounding error of `eigh` in the null space.
ZERO_EIGENVALUE_THRESHOLD = 1e-10


def reparameterize_in_eigenbasis(graph: Graph) -> Rewrite | None:
    field_statements, forward_statements = [], []
    for statement in graph.get_stochastic(Role.LATENT):
        if (spectrum := _compute_spectrum(statement)) is None:
            continue
        eigenvalues, eigenvectors, tau_index = spectrum
        array = Array(
            graph.make_unique_name(f"{statement.target.name}.eigen"),
            np.full((statement.iterations.row_count, len(eigenvalues)), np.nan),
        )
        flat_indices = np.arange(array.size).reshape(array.shape)
        row, column = np.divmod(flat_indices.ravel(), len(eigenvalues))
        precision = build_call(
            "*", select_expr_rows(statement.distribution.args[tau_index], row), Const(eigenvalues[column])
        )
        target, distribution = (
            FlatAccess(array.name, flat_indices.ravel()),
            build_distribution_call("dnorm", Const(np.zeros(1)), precision),
        )
        coordinate_prior = replace(
            statement,
            iterations=IterationSpace(array.size),
            target=target,
            distribution=distribution,
            note="in the eigenvectors of its precision",
        )
        value = build_call("matvec", Const(eigenvectors[None]), FlatAccess(array.name, flat_indices))
        field_statements.append(
            Deterministic(
                iterations=statement.iterations, syntax_node=statement.syntax_node, target=statement.target, value=value
            )
        )
        projection = build_call("vecmat", statement.target, Const(eigenvectors[None]))
        forward_statements.append(
            Deterministic(
                iterations=statement.iterations, target=FlatAccess(array.name, flat_indices), value=projection
            )
        )
        graph = graph.replace_statements({statement: [coordinate_prior, field_statements[-1]]}, array)
    if not field_statements:
        return None
    return Rewrite(
        graph,
        recover=build_recomputation(graph, field_statements),
        forward_map=StatementProgram(Graph(graph.arrays, ()), tuple(forward_statements)),
        has_dense_basis=True,
    )


def _compute_spectrum(statement: Stochastic) -> tuple[np.ndarray, np.ndarray, int] | None:
    """Return the positive eigenvalues, their eigenvectors and the index of `tau`; None for other statements."""
    distribution = statement.distribution
    field = get_field_structure(distribution)
    if field is None or field.component_labels is None or len(statement.target.shape) > 1:
        return None
    (((tau_index,), matrix),) = field.precision_terms
    if not 1 < matrix.size <= MAX_FIELD_SIZE:
        return None
    args = [
        np.ones(()) if index == tau_index else evaluate_expr(arg)[0, 0] for index, arg in enumerate(distribution.args)
    ]
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.to_dense())
    is_positive = eigenvalues > ZERO_EIGENVALUE_THRESHOLD * eigenvalues[-1]
    # The density has one factor sqrt(tau) per degree of freedom. Negative weights can change their number.
    doubled_tau_args = [2 * arg if index == tau_index else arg for index, arg in enumerate(args)]
    zero = np.zeros(statement.target.shape)
    degrees_of_freedom = (
        distribution.family.log_density(zero, *doubled_tau_args) - distribution.family.log_density(zero, *args)
    ) / np.log(np.sqrt(2))
    return (
        (eigenvalues[is_positive], eigenvectors[:, is_positive], tau_index)
        if np.isclose(degrees_of_freedom, is_positive.sum())
        else None
    )
