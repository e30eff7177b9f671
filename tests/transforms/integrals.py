"""Brute-force references for small graphs: the log density at given points, and its integral over the latent nodes."""

import numpy as np
from scipy.special import expit, logsumexp

from bugs2pymc import semantics
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.graph import Potential, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_bounds, evaluate_expr

NA = float("nan")


def build_graph(body, dialect="jags", **data):
    return semantics.load_model(f"model {{\n{body}\n}}", data, dialect=dialect).graph


def build_values(graph, point_count=1, **nodes):
    values = ValueStore(graph, point_count)
    for name, value in nodes.items():
        values[name][:] = np.where(np.isnan(values[name]), np.ravel(value), values[name])
    return values


def compute_log_density(graph, values):
    compute_variables(graph, values)
    total = np.zeros(values.draw_count)
    for statement in get_density_statements(graph):
        terms = evaluate_expr(statement.value if isinstance(statement, Potential) else statement.log_density, values)
        total += np.broadcast_to(terms, (values.draw_count, statement.iterations.row_count)).sum(axis=1)
    return total


def list_latent_elements(graph):
    """Return the sorted names of the latent elements."""
    return sorted(
        graph.arrays[statement.target.name].format_element(flat_index)
        for statement in graph.get_stochastic(Role.LATENT)
        for flat_index in statement.target.flat_indices.ravel()
    )


def has_stochastic_cycle(graph):
    return any(
        component.levels is not None and any(isinstance(statement, Stochastic) for statement in component.statements)
        for component in schedule_statements(graph)
    )


def build_quadrature_grid(graph, point_count=81, integer_count=40, half_width=3.6):
    """Return quadrature points that cover the declared bounds of every latent node, and their log weights."""
    nodes = [
        statement.select_rows(np.array([row]))
        for component in schedule_statements(graph)
        for statement in component.statements
        if isinstance(statement, Stochastic) and statement.role is Role.LATENT
        for row in range(statement.iterations.row_count)
    ]
    grid_indices = np.indices(
        [integer_count if node.distribution.family.is_discrete else point_count for node in nodes]
    ).reshape(len(nodes), -1)
    values = ValueStore(graph, grid_indices.shape[1])
    log_weights = np.zeros(values.draw_count)
    for node, grid_index in zip(nodes, grid_indices, strict=True):
        compute_variables(graph, values)
        support_lower, support_upper = node.distribution.family.compute_support(
            *(evaluate_expr(arg, values) for arg in node.distribution.args)
        )
        lower, upper = evaluate_bounds(node.distribution, values)
        lower, upper = np.maximum(support_lower, lower).ravel(), np.minimum(support_upper, upper).ravel()
        if node.distribution.family.is_discrete:
            value = np.ceil(lower) + grid_index
        else:
            value, log_jacobian = _apply_double_exponential_map(
                (grid_index / (point_count - 1) * 2 - 1) * half_width, lower, upper
            )
            log_weights += log_jacobian + np.log(2 * half_width / (point_count - 1))
        values.store_value(node.target, value[:, None])
    return values, log_weights


def _apply_double_exponential_map(abscissa, lower, upper):
    u, derivative = np.sinh(abscissa), np.cosh(abscissa)
    if np.isfinite(lower).all() and np.isfinite(upper).all():
        with np.errstate(divide="ignore"):
            return lower + (upper - lower) * expit(u), np.log(
                np.maximum(upper - lower, 0) * expit(u) * expit(-u) * derivative
            )
    if np.isfinite(lower).all():
        return lower + np.exp(u), u + np.log(derivative)
    if np.isfinite(upper).all():
        return upper - np.exp(u), u + np.log(derivative)
    return u, np.log(derivative)


def compute_evidence(graph, **grid_options):
    """Return the integral of the joint density over the latent nodes."""
    if not list_latent_elements(graph):
        return np.exp(compute_log_density(graph, ValueStore(graph))[0])
    values, log_weights = build_quadrature_grid(graph, **grid_options)
    return np.exp(logsumexp(compute_log_density(graph, values) + log_weights))


def has_support_boundary(graph, **grid_options):
    """Return whether some grid point within the declared bounds has zero density."""
    values, _ = build_quadrature_grid(graph, point_count=6, half_width=2.5, **grid_options)
    return not np.isfinite(compute_log_density(graph, values)).all()
