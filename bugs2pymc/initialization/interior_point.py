"""Find a narrow feasible region by maximizing the smallest slack of the model's inequality constraints.

Random moves cannot hit a region such as the lines through a set of rounded readings. Each step here solves a linear
program for the Chebyshev center of the linearized constraints, within a trust region.
"""

from collections.abc import Iterator
from itertools import cycle, pairwise
from math import prod

import numpy as np

from bugs2pymc.analysis.affine import build_elementwise_term
from bugs2pymc.analysis.censoring import iterate_censoring_bounds
from bugs2pymc.analysis.dependencies import get_log_density_term
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.analysis.support import get_support_arguments
from bugs2pymc.initialization.feasibility_search import EvaluatedPoint, copy_values, evaluate_point
from bugs2pymc.ir.editing import count_rows, get_density_statements
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    Expr,
    LogDensity,
    make_scalar,
    select_expr_rows,
    walk_expressions,
)
from bugs2pymc.ir.graph import Graph, Potential, Role
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr
from bugs2pymc.transforms.density_splitting import has_unconstrained_elements
from bugs2pymc.transforms.legalization.pivots import Inequalities
from bugs2pymc.transforms.reparameterization.support_boundaries import add_indicator_inequalities

# Heuristic limits on time and memory: the Jacobian is dense, and costs one evaluation of the model per variable.
MAX_VARIABLE_COUNT = 300
MAX_JACOBIAN_ENTRIES = 20_000_000
MAX_PROGRAM_ROWS = 2000  # the constraints with the least slack
MAX_ITERATIONS = 60  # heuristic: enough for the trust region to grow to 1e12 and shrink again
TRUST_REGION_FACTOR = 4
RELATIVE_STEP_SIZE = 1e-7  # for forward differences: about the square root of the machine epsilon
DISPLACEMENT_PENALTY = 1e-6  # heuristic: keeps a variable in place unless moving it increases the slack


def find_interior_point(graph: Graph, point: EvaluatedPoint) -> EvaluatedPoint:
    """Return a feasible point that differs from `point` in continuous nodes only, or `point` if none is found."""
    if not point.infeasible_rows:
        return point
    slack_function = _SlackFunction(graph, point)
    x, radius = slack_function.initial_values, 1.0
    if not 0 < len(x) <= min(MAX_VARIABLE_COUNT, MAX_JACOBIAN_ENTRIES / max(slack_function.slack_count, 1)):
        return point
    for _ in range(MAX_ITERATIONS):
        scale = np.maximum(abs(x), 1)
        with np.errstate(all="ignore"):
            slacks = slack_function(np.vstack([x, x + np.diag(RELATIVE_STEP_SIZE * scale)]))
            jacobian = (slacks[1:] - slacks[0]).T / RELATIVE_STEP_SIZE
            norms = np.linalg.norm(jacobian, axis=1)
        rows = np.flatnonzero(np.isfinite(norms) & (norms > 0))
        distances = slacks[0, rows] / norms[rows]
        if not (distances <= 0).any():
            break
        nearest = np.argsort(distances)[:MAX_PROGRAM_ROWS]
        step, margin = _solve_chebyshev_step((jacobian[rows] / norms[rows, None])[nearest], distances[nearest], radius)
        if not margin > distances.min():
            break
        if (slack_function((x + scale * step)[None])[0, rows] / norms[rows]).min() > distances.min():
            x, radius = x + scale * step, radius * TRUST_REGION_FACTOR
        else:
            radius = abs(step).max() / TRUST_REGION_FACTOR
    new_point = evaluate_point(graph, copy_values(slack_function.compute_values(x[None]), graph))
    return point if new_point.infeasible_rows else new_point


def _solve_chebyshev_step(normals: np.ndarray, distances: np.ndarray, radius: float) -> tuple[np.ndarray, float]:
    """Return the step within `radius` that maximizes the least of `distances + normals @ step`, and that margin."""
    from scipy.optimize import linprog  # slow to import, and seldom needed

    size = normals.shape[1]
    # The unknowns are the positive and negative parts of the step, and the margin.
    result = linprog(
        np.append(np.full(2 * size, DISPLACEMENT_PENALTY), -1),
        A_ub=np.hstack([-normals, normals, np.ones((len(normals), 1))]),
        b_ub=distances,
        bounds=[(0, radius)] * (2 * size) + [(None, 1)],
    )
    return (result.x[:size] - result.x[size:-1], result.x[-1]) if result.success else (np.zeros(size), -np.inf)


class _SlackFunction:
    """The slack of every constraint, as a function of the continuous nodes that the infeasible statements read."""

    def __init__(self, graph: Graph, point: EvaluatedPoint) -> None:
        self._graph, self._point = graph, point
        exprs = [
            get_log_density_term(statement)
            for statement in get_density_statements(graph)
            if statement in point.infeasible_rows
        ]
        element_masks = find_ancestors(graph, exprs, is_deterministic).element_masks
        self._variables = [
            (statement.target.name, flat_indices[element_masks[statement.target.name][flat_indices]])
            for statement in graph.get_stochastic(Role.LATENT)
            if has_unconstrained_elements(statement.distribution) and not statement.distribution.family.is_discrete
            for flat_indices in [statement.target.flat_indices.ravel()]
        ]
        self.initial_values = np.concatenate(
            [[], *(point.values[name][0, indices] for name, indices in self._variables)]
        )
        self._inequalities = _collect_inequalities(graph)
        self.slack_count = len(self._inequalities.is_strict)

    def compute_values(self, points: np.ndarray) -> ValueStore:
        values = ValueStore(self._graph, len(points))
        values.arrays = {name: array.repeat(len(points), axis=0) for name, array in self._point.values.arrays.items()}
        offset = 0
        for name, flat_indices in self._variables:
            values[name][:, flat_indices] = points[:, offset : offset + len(flat_indices)]
            offset += len(flat_indices)
        compute_variables(self._graph, values)
        return values

    def __call__(self, points: np.ndarray) -> np.ndarray:
        values, slacks = self.compute_values(points), np.zeros((len(points), self.slack_count))
        for term in self._inequalities.terms:
            for point_slacks, table in zip(slacks, cycle(evaluate_expr(term.expr, values)), strict=False):
                point_slacks[term.form_indices] += term.weights * term.gather_entries(table)
        return slacks


def _collect_inequalities(graph: Graph) -> Inequalities:
    inequalities = Inequalities()
    for statement in get_density_statements(graph):
        densities = walk_expressions(get_log_density_term(statement))
        ordered_pairs = [
            pair for density in densities if isinstance(density, LogDensity) for pair in _iterate_bounds(density)
        ]
        if not isinstance(statement, Potential) and statement.role is Role.OBSERVED:
            family, args = statement.distribution.family, statement.distribution.args
            if family.is_censoring:
                for rows, lower, upper in iterate_censoring_bounds(statement, graph):
                    ordered_pairs += pairwise([lower, select_expr_rows(args[0], rows), upper])
            elif family.is_bernoulli:
                is_true = evaluate_expr(statement.target, ValueStore(graph))[0] == 1
                list(add_indicator_inequalities(args[0], np.arange(len(is_true)), is_true, graph, inequalities))
        for pair in ordered_pairs:
            for difference in _split_differences(*pair):
                form_indices = inequalities.allocate_forms(count_rows(difference) * prod(difference.shape))
                inequalities.terms.append(build_elementwise_term(difference, form_indices))
    return inequalities


def _iterate_bounds(density: LogDensity) -> Iterator[tuple[Expr | None, Expr | None]]:
    """Yield the pairs (smaller, larger) that the support, the bounds and the parameter domains require."""
    distribution, family = density.distribution, density.distribution.family
    lower, upper = get_support_arguments(distribution)
    yield from pairwise([distribution.lower, density.value, distribution.upper])
    yield from pairwise(
        [lower or _make_bound(family.support.lower), density.value, upper or _make_bound(family.support.upper)]
    )
    for param, arg in zip(family.params, distribution.args, strict=True):
        yield from pairwise([_make_bound(param.domain.bounds[0]), arg, _make_bound(param.domain.bounds[1])])


def _make_bound(value: float | str | None) -> Expr | None:
    return make_scalar(value) if isinstance(value, int | float) and np.isfinite(value) else None


def _split_differences(smaller: Expr | None, larger: Expr | None) -> Iterator[Expr]:
    """Yield `larger - smaller`, separately for each operand of a maximum or minimum, so that each is smooth."""
    worklist = [(smaller, larger)]
    while worklist:
        match worklist.pop():
            case (None, _) | (_, None) | (Const(), Const()):
                pass
            case Call(function, args), second if function.name in ("pmax", "max"):
                worklist += [(arg, second) for arg in args]
            case first, Call(function, args) if function.name in ("pmin", "min"):
                worklist += [(first, arg) for arg in args]
            case first, second if (
                first and second and (first.shape == second.shape or not (first.shape and second.shape))
            ):
                yield build_call("-", second, first)
