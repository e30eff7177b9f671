"""Find an initial point with positive density, using NumPy."""

from collections.abc import Mapping
from functools import cached_property, lru_cache

import numpy as np

from bugs2pymc.analysis.support import compute_row_support
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.initialization.candidates import Perturbation
from bugs2pymc.initialization.feasibility_search import (
    ElementMasks,
    EvaluatedPoint,
    FeasibilitySearch,
    copy_values,
    evaluate_point,
)
from bugs2pymc.initialization.interior_point import find_interior_point
from bugs2pymc.ir.editing import get_span
from bugs2pymc.ir.graph import Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.library.domains import POSITIVE_DEFINITE
from bugs2pymc.transforms.density_splitting import merge_density
from bugs2pymc.transforms.marginalization.discrete import marginalize_discrete
from bugs2pymc.transforms.pipeline import STRUCTURAL_TRANSFORMS, run_transforms
from bugs2pymc.transforms.reparameterization.support_boundaries import convert_support_boundaries_to_bounds
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.simplification.dead_code import eliminate_dead_code

# Heuristic repair budgets, which trade start-up time against failure: for a first attempt, and for the last resort.
SHORT_REPAIR_ITERATIONS = 30
LONG_REPAIR_ITERATIONS = 600
# Heuristic: tried in order, since large covariates make a unit-scale perturbation implausible.
DISPERSION_SCALES = (1.0, 0.2, 0.02, 0.001)
# Heuristic: a dispersed point may lose this multiple of the central |log density|, plus the margin.
MAX_LOG_DENSITY_LOSS_RATIO = 10
LOG_DENSITY_LOSS_MARGIN = 100
# Heuristic: smaller changes to an initial value are rounding error from the forward map and recovery.
REPLACEMENT_RELATIVE_TOLERANCE = 1e-9
REPLACEMENT_ABSOLUTE_TOLERANCE = 1e-12
# Keeps an array in an error message to about one line.
MAX_DISPLAYED_VALUES = 6
# Relative to the largest element of the matrix; heuristic, above rounding error.
SYMMETRY_TOLERANCE = 1e-5


class InitialPoint(ValueStore):
    """One value for every node of a graph."""

    replacement_messages: tuple[str, ...] = ()  # one message per array with replaced initial values


def find_initial_point(
    graph: Graph, initial_values: Mapping[str, np.ndarray] | None = None, rng: np.random.Generator | None = None
) -> InitialPoint:
    """Return a point with positive density: central without `rng`, dispersed with it.

    NaN entries of `initial_values` are unspecified.
    """
    plan = _get_initialization_plan(graph)
    requested_values = ValueStore(graph)
    for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED):
        name = statement.target.name
        if initial_values and name in initial_values:
            flat_indices = statement.target.get_candidate_indices()[graph.compute_unknown_mask(statement.target)]
            requested_values[name][0, flat_indices] = np.ravel(initial_values[name])[flat_indices]
    recovery_rng = rng or np.random.default_rng(0)
    point = plan.find_point(requested_values, rng)
    values = InitialPoint(plan.graph)
    values.arrays = copy_values(point.values, plan.graph).arrays
    for rewrite in reversed(plan.rewrites):
        rewrite.recover(values, recovery_rng)
    values.graph = graph
    plan.generated_search.run_sweep(values, Perturbation(recovery_rng, 0.0 if rng is None else 1.0), {})
    if point.infeasible_rows:
        raise _build_initialization_error(graph, evaluate_point(graph, values), point)
    _check_symmetry(graph, values)
    values.replacement_messages = _describe_replaced_values(requested_values, values)
    return values


class _InitializationPlan:
    """Searches a transformed graph in which constraints have been converted to bounds where possible."""

    def __init__(self, graph: Graph) -> None:
        self.rewrites = run_transforms(
            graph,
            [
                eliminate_dead_code,
                merge_density,
                *STRUCTURAL_TRANSFORMS,
                convert_support_boundaries_to_bounds,
                merge_density,
            ],
        )
        self.graph = self.rewrites[-1].graph
        self.search = FeasibilitySearch(self.graph)
        self.generated_search = FeasibilitySearch(graph, Role.GENERATED)

    @cached_property
    def marginalization(self) -> Rewrite | None:
        return marginalize_discrete(self.graph)

    def find_point(self, requested_values: ValueStore, rng: np.random.Generator | None) -> EvaluatedPoint:
        initial_values = copy_values(requested_values, self.graph)
        for rewrite in self.rewrites:
            rewrite.forward_map(initial_values)
        self._drop_infeasible_values(initial_values)
        pinned_masks = {
            name: ~np.isnan(array[0]) for name, array in initial_values.arrays.items() if requested_values.arrays
        }
        central_point, used_fallback = (
            self._find_central_point(initial_values, pinned_masks) if pinned_masks else self.default_central_point
        )
        if central_point.infeasible_rows or rng is None:
            return central_point
        for statement in self.graph.get_stochastic(Role.LATENT):
            is_fixed = ~np.isnan(evaluate_expr(statement.target, initial_values)) | (
                used_fallback and statement.distribution.family.is_discrete
            )
            initial_values.store_value(
                statement.target, np.where(is_fixed, evaluate_expr(statement.target, central_point.values), np.nan)
            )
        # The log density detects a perturbation that is too large, as for the coefficient of a large covariate.
        min_log_density = (
            central_point.log_density
            - MAX_LOG_DENSITY_LOSS_RATIO * abs(central_point.log_density)
            - LOG_DENSITY_LOSS_MARGIN
        )
        for scale in DISPERSION_SCALES:
            point = self.search.repair_point(
                self.search.generate_point(initial_values, Perturbation(rng, scale), pinned_masks),
                rng,
                pinned_masks,
                SHORT_REPAIR_ITERATIONS,
            )
            if point.log_density > min_log_density:
                return point
        # Data on a support boundary are feasible only if a shape is exactly 1, which the central point may satisfy.
        return (
            point
            if any(_find_boundary_observations(statement, point).any() for statement in point.infeasible_rows)
            else central_point
        )

    def _drop_infeasible_values(self, initial_values: ValueStore) -> None:
        """Set to NaN the `initial_values` that are outside the support for all values of their parents."""
        for statement in self.graph.get_stochastic(Role.LATENT):
            if statement.target.name in initial_values.arrays and not statement.target.shape:
                value, (lower, upper) = (
                    evaluate_expr(statement.target, initial_values)[0],
                    compute_row_support(statement, ValueStore(self.graph)),
                )
                if statement.distribution.family.is_discrete:
                    is_feasible = (value >= lower) & (value <= upper) & (value == np.floor(value))
                else:
                    is_feasible = (value > lower) & (value < upper)
                initial_values.store_value(statement.target, np.where(is_feasible, value, np.nan))

    @cached_property
    def default_central_point(self) -> tuple[EvaluatedPoint, bool]:
        return self._find_central_point(ValueStore(self.graph), {})

    def _find_central_point(
        self, initial_values: ValueStore, pinned_masks: ElementMasks
    ) -> tuple[EvaluatedPoint, bool]:
        """Return a central point, and whether the first short repair failed.

        The fallbacks are releasing `pinned_masks`, linear programming, exact conditional draws, and a long repair.
        """
        rng = np.random.default_rng(0)
        point = self.search.repair_point(
            self.search.generate_point(initial_values, Perturbation(rng), pinned_masks),
            rng,
            pinned_masks,
            SHORT_REPAIR_ITERATIONS,
        )
        if not point.infeasible_rows:
            return point, False
        if pinned_masks:
            point = self.search.repair_point(point, rng, pinned_masks, 2 * SHORT_REPAIR_ITERATIONS)
            point = self.search.repair_point(point, rng, {}, SHORT_REPAIR_ITERATIONS)
        point = find_interior_point(self.graph, point)
        if point.infeasible_rows and self.marginalization:
            search = FeasibilitySearch(self.marginalization.graph)
            marginal_point = search.repair_point(
                search.generate_point(point.values, Perturbation(rng), {}), rng, {}, LONG_REPAIR_ITERATIONS // 4
            )
            if not marginal_point.infeasible_rows:
                self.marginalization.recover(marginal_point.values, rng)
                point = self.search.generate_point(marginal_point.values, Perturbation(rng), {})
        return find_interior_point(self.graph, self.search.repair_point(point, rng, {}, LONG_REPAIR_ITERATIONS)), True


@lru_cache(maxsize=2)
def _get_initialization_plan(graph: Graph) -> _InitializationPlan:
    return _InitializationPlan(graph)


def _describe_replaced_values(requested_values: ValueStore, values: ValueStore) -> tuple[str, ...]:
    messages = []
    for name, requested_array in requested_values.arrays.items():
        is_close = np.isclose(
            requested_array[0], values[name][0], REPLACEMENT_RELATIVE_TOLERANCE, REPLACEMENT_ABSOLUTE_TOLERANCE
        )
        changed_indices = np.flatnonzero(~np.isnan(requested_array[0]) & ~is_close)
        if len(changed_indices):
            first_index, suffix = (
                changed_indices[0],
                f" (and {len(changed_indices) - 1} more of {name})" * (len(changed_indices) > 1),
            )
            messages.append(
                f"the initial value {requested_values.graph.arrays[name].format_element(first_index)} "
                f"= {requested_array[0, first_index]:g} has zero "
                "probability or is on the edge of its range: "
                f"{values[name][0, first_index]:.4g} is used instead{suffix}"
            )
    return tuple(messages)


def _find_boundary_observations(statement: Statement, point: EvaluatedPoint) -> np.ndarray:
    """Return a mask of the infeasible rows that are continuous observations on a constant bound of their support."""
    if (
        not isinstance(statement, Stochastic)
        or statement.role is not Role.OBSERVED
        or statement.distribution.family.is_discrete
    ):
        return np.zeros(statement.iterations.row_count, bool)
    support = statement.distribution.family.support
    value = evaluate_expr(statement.target, point.values)[0].reshape(statement.iterations.row_count, -1)
    support_bounds = [bound for bound in (support.lower, support.upper) if not isinstance(bound, str)]
    return (
        point.infeasible_rows[statement]
        & np.isin(value, support_bounds).any(axis=1)
        & (not statement.distribution.family.is_fractional)
    )


def _check_symmetry(graph: Graph, values: ValueStore) -> None:
    """Raise if a positive definite parameter is asymmetric. The densities read one triangle, so cannot detect it."""
    for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT):
        for param, arg in zip(statement.distribution.family.params, statement.distribution.args, strict=True):
            if param.domain is POSITIVE_DEFINITE:
                matrix = evaluate_expr(arg, values)[0]
                is_asymmetric = np.abs(matrix - matrix.mT) > SYMMETRY_TOLERANCE * np.abs(matrix).max(
                    axis=(1, 2), keepdims=True
                )
                if is_asymmetric.any():
                    row, i, j = np.argwhere(is_asymmetric)[0]
                    raise make_error(
                        "bad-parameter",
                        f"{param.name} in the {statement.distribution.family.name} "
                        f"of {statement.source_name} must be symmetric",
                        get_span(statement),
                        label=statement.iterations.format_counters(row),
                        note=f"at the initial values, its element [{i + 1},{j + 1}] is {matrix[row, i, j]:.6g} "
                        f"and [{j + 1},{i + 1}] is {matrix[row, j, i]:.6g}",
                        help="define each element on one side of the diagonal as a copy of the transposed element",
                    )


def _build_initialization_error(graph: Graph, source_point: EvaluatedPoint, search_point: EvaluatedPoint) -> BugsError:
    """Build the error for a failed search. It names an infeasible observation if any, which the user can check."""
    point = source_point if source_point.infeasible_rows else search_point
    statement = max(
        point.infeasible_rows,
        key=lambda statement: isinstance(statement, Stochastic) and statement.role is Role.OBSERVED,
    )
    row = int(np.argmax(point.infeasible_rows[statement]))
    span, help_text = get_span(statement), "check these data and bounds, or give initial values"
    if not isinstance(statement, Stochastic):
        subject = f"the density of {statement.syntax_node.target.name}" if statement.syntax_node else "a constraint"
        message = f"no initial values were found: {subject} is zero or not a number at every point tried"
        return make_error(
            "no-valid-start", message, span, label=statement.iterations.format_counters(row), help=help_text
        )
    row_statement, array = statement.select_rows(np.array([row])), point.values.graph.arrays[statement.target.name]
    value, *args = (
        _format_value(evaluate_expr(expr, point.values)[0, 0])
        for expr in (row_statement.target, *row_statement.distribution.args)
    )
    distribution_text = f"{row_statement.distribution.family.name}({', '.join(args)})"
    if row_statement.distribution.is_bounded and not row_statement.target.shape:
        distribution_text += " between {:g} and {:g}".format(
            *(bound[0] for bound in compute_row_support(row_statement, point.values))
        )
    if _find_boundary_observations(statement, point)[row]:
        help_text = "the density at the edge of the range is zero or infinite: move such data inside, or censor them"
    other_row_count = int(point.infeasible_rows[statement].sum()) - 1
    return make_error(
        "no-valid-start",
        "no initial values were found that make "
        f"{array.format_element(row_statement.target.flat_indices.flat[0])} = {value} possible",
        span,
        label=statement.iterations.format_counters(row) + f" (and {other_row_count} more)" * bool(other_row_count),
        note=f"at the best values tried, its distribution is {distribution_text}",
        help=help_text,
    )


def _format_value(value: np.ndarray) -> str:
    text = ", ".join(f"{number:.6g}" for number in value.ravel()[:MAX_DISPLAYED_VALUES]) + ", ..." * (
        value.size > MAX_DISPLAYED_VALUES
    )
    return f"({text})" if value.ndim else text
