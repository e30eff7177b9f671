"""Joint updates of selection indicators and the coefficients that they switch.

A jump changes an indicator, or exchanges two, and draws their coefficients from a Laplace approximation while the
other coefficients follow by regression. In a normal linear model this is a Gibbs step with all coefficients integrated
out; in any model, a Metropolis test makes it exact. The coefficients are also slice-sampled along conjugate directions,
which depend on the indicators, as no single NUTS metric suits a coefficient both on and off.

The directions come from a precision matrix that warm-up estimates. A coefficient that is off, or in a narrow spike, is
not coupled to the others.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.analysis.switches import find_coefficient_statements, find_switched_coefficients
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import (
    Record,
    build_dtype,
    draw_index,
    draw_uniform,
    evaluate_log_density,
    jittable,
)
from bugs2pymc.sampling.steps.shared.lines import fit_normal, slice_line

# Heuristic limits on the cost of a jump.
MAX_UNSWITCHED_COUNT = 24  # other coefficients that follow a jump, such as an intercept
MAX_FOLLOWER_COUNT = 64  # coefficients that follow one jump, which factors a matrix of this size

FINITE_DIFFERENCE_STEP = 1e-6  # relative; heuristic: truncation error against rounding error
SPIKE_PRECISION_RATIO = 100.0  # heuristic: with this much more precision than in the slab, a coefficient barely follows
MIN_CORRELATION_EIGENVALUE = 1e-9  # keeps the Cholesky factor clear of rounding error
# Heuristic: an indicator exchanges values with its few most correlated partners; others can change one at a time.
PARTNER_COUNT, MIN_PARTNER_CORRELATION = 3, 0.4
MAX_SCREENING_LOG_RATIO = 5.0  # heuristic: a poor Laplace approximation must not prevent a jump
LOGISTIC_SCALE = 0.6  # in standard deviations: a logistic proposal that is close to the normal, with heavier tails

# `start:stop` are the indicator's coefficients. Its state is its value minus `lower`.
INDICATOR_DTYPE = build_dtype("position_index start stop state_count partner_count", "lower")
UNSWITCHED = -1
# Rows of the scratch array `vectors`.
SAVED_ROW, BASE_ROW, ORIGIN_ROW, DIRECTION_ROW, OFFSET_ROW, CENTER_ROW, SD_ROW = range(7)

type Tables = tuple[np.ndarray, ...]  # the arrays of `_JumpKernel`


class IndicatorJumps(StepMethod):
    description = "sampled jointly with the indicators that switch them"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        if context.method != "nuts" or not (context.integer_mask & context.stage_mask).any():
            return
        coefficients, switching_nodes = find_switched_coefficients(context.dependency_graph)
        is_unassigned = context.unassigned_mask[coefficients]
        coefficients, switching_nodes = coefficients[is_unassigned], switching_nodes[is_unassigned]
        if not len(coefficients):
            return
        unswitched = np.empty(0, np.intp)
        for statement in sorted(find_coefficient_statements(context.graph), key=lambda item: item.iterations.row_count):
            nodes = context.get_nodes(statement.target)
            nodes = np.setdiff1d(nodes[context.unassigned_mask[nodes]], coefficients)
            if len(unswitched) + len(nodes) <= MAX_UNSWITCHED_COUNT:
                unswitched = np.concatenate([unswitched, nodes])
        yield Assignment(coefficients, np.union1d(switching_nodes, unswitched), details=(switching_nodes, unswitched))

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        switching_nodes, unswitched = assignment.details
        return _JumpKernel(assignment.nodes, switching_nodes, unswitched, model)

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        for assignment in assignments:
            yield f"{self.description}: {context.format_names(assignment.nodes)}"


class _JumpKernel(Kernel):
    """Coefficients are numbered with the unswitched ones first, then those of each indicator in turn."""

    def __init__(
        self, coefficients: np.ndarray, switching_nodes: np.ndarray, unswitched: np.ndarray, model: KernelContext
    ) -> None:
        indicator_nodes, owners, counts = np.unique(switching_nodes, return_inverse=True, return_counts=True)
        self._density = model.density
        self._indices = model.get_position_indices(np.concatenate([unswitched, coefficients]))
        self._owners = np.concatenate([np.full(len(unswitched), UNSWITCHED), owners])
        self._indicators = indicators = np.zeros(len(indicator_nodes), INDICATOR_DTYPE)
        indicators["position_index"] = model.get_position_indices(indicator_nodes)
        domains = model.domains[indicators["position_index"]]
        indicators["lower"], indicators["state_count"] = domains["lower"], domains["upper"] - domains["lower"] + 1
        indicators["stop"] = len(unswitched) + counts.cumsum()
        indicators["start"] = indicators["stop"] - counts

        size, state_count = len(self._indices), indicators["state_count"].max()
        self._partners = np.zeros((len(indicators), PARTNER_COUNT), np.intp)
        self._precision = np.zeros((size, size))  # between coupled coefficients; the diagonal is not used
        self._diagonal, self._is_coupled = np.ones((state_count, size)), np.zeros((state_count, size), bool)
        capacity = min(size, MAX_FOLLOWER_COUNT + 2 * int(counts.max()))
        tables = (indicators, self._indices, self._owners, self._precision, self._diagonal, self._is_coupled)
        scratch = (*np.zeros((2, capacity), np.intp), np.zeros((capacity, capacity)), np.zeros((SD_ROW + 1, capacity)))
        super().__init__(_update_selection, self._partners, *tables, *scratch)

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        x, indicators, is_off_diagonal = positions[-1].copy(), self._indicators, ~np.eye(len(self._indices), dtype=bool)
        # With 0 for the coefficients that are off, switching them on leaves the predictors as they are.
        is_off = ~(self._estimate_precision(x) * is_off_diagonal).any(axis=0) & (self._owners != UNSWITCHED)
        x[self._indices[is_off]] = 0
        self._precision[:] = 0
        for state_index in range(len(self._diagonal)):
            x[indicators["position_index"]] = indicators["lower"] + np.minimum(
                state_index, indicators["state_count"] - 1
            )
            precision = self._estimate_precision(x)
            self._diagonal[state_index] = precision.diagonal()
            self._is_coupled[state_index] = (precision * is_off_diagonal).any(axis=0)
            np.copyto(self._precision, precision, where=abs(precision) > abs(self._precision))
        # An unswitched coefficient is always read in state 0.
        is_unswitched = self._owners == UNSWITCHED
        self._diagonal[:, is_unswitched] = self._diagonal[:, is_unswitched].max(axis=0)
        self._is_coupled[:, is_unswitched] = True

        variance = positions[:, self._indices].var(axis=0)
        self._is_coupled &= self._diagonal > 0
        np.copyto(self._diagonal, 1 / np.where(variance > 0, variance, 1), where=self._diagonal <= 0)
        slab_diagonal = np.where(self._is_coupled, self._diagonal, np.inf).min(axis=0)
        self._is_coupled &= self._diagonal < SPIKE_PRECISION_RATIO * slab_diagonal
        correlation = self._precision * is_off_diagonal / np.sqrt(np.outer(slab_diagonal, slab_diagonal))
        # Shrink the matrix until it is positive definite, which all its submatrices then are too.
        self._precision /= max(1, MIN_CORRELATION_EIGENVALUE - np.linalg.eigvalsh(correlation)[0])
        self._choose_partners(abs(correlation))

    def _estimate_precision(self, x: np.ndarray) -> np.ndarray:
        """Return the negative Hessian of the log density in the coefficients, with 0 where it is not finite."""
        steps = FINITE_DIFFERENCE_STEP * (1 + abs(x[self._indices]))
        points = np.tile(x, (len(steps) + 1, 1))
        points[np.arange(len(steps)), self._indices] += steps
        gradients = self._density.logp_grad(points)[1][:, self._indices]
        with np.errstate(all="ignore"):
            precision = np.nan_to_num((gradients[-1] - gradients[:-1]) / steps[:, None], posinf=0, neginf=0)
        return (precision + precision.T) / 2

    def _choose_partners(self, correlation: np.ndarray) -> None:
        indicators = self._indicators
        for axis in range(2):
            correlation = np.maximum.reduceat(correlation, indicators["start"], axis)
        np.fill_diagonal(correlation, 0)
        correlation *= indicators["state_count"][:, None] == indicators["state_count"]
        partners = np.argsort(-correlation, axis=1)[:, :PARTNER_COUNT]
        self._partners[:, : partners.shape[1]] = partners
        indicators["partner_count"] = np.minimum((correlation > MIN_PARTNER_CORRELATION).sum(axis=1), PARTNER_COUNT)


@jittable
def _get_state(x: np.ndarray, indicators: np.ndarray, owner: int) -> int:
    return 0 if owner == UNSWITCHED else int(x[indicators[owner].position_index] - indicators[owner].lower)


@jittable
def _select_coefficients(x: np.ndarray, tables: Tables, first: int, second: int) -> tuple[int, int]:
    """List in `selection` the followers, then the coefficients of the indicators `first` and `second`.

    Return the number of followers and the total. Both indicators may be the same, or out of range for none.
    """
    indicators, indices, owners, _, _, is_coupled, selection, selected_indices, _, _ = tables
    size = 0
    for k in range(len(indices)):
        is_follower = owners[k] != first and owners[k] != second and size < MAX_FOLLOWER_COUNT
        if is_follower and is_coupled[_get_state(x, indicators, owners[k]), k]:
            selection[size], selected_indices[size] = k, indices[k]
            size += 1
    follower_count = size
    for k in range(len(indices)):
        if owners[k] == first or owners[k] == second:
            selection[size], selected_indices[size] = k, indices[k]
            size += 1
    return follower_count, size


@jittable
def _factor_rows(x: np.ndarray, tables: Tables, start: int, stop: int) -> None:
    """Compute rows `start:stop` of the Cholesky factor of the selection's precision, given the indicators in `x`."""
    indicators, _, owners, precision, diagonal, is_coupled, selection, _, factor, _ = tables
    for i in range(start, stop):
        k = selection[i]
        state_index = _get_state(x, indicators, owners[k])
        remainder = diagonal[state_index, k]
        for j in range(i):
            entry, other = 0.0, selection[j]
            if is_coupled[state_index, k] and is_coupled[_get_state(x, indicators, owners[other]), other]:
                entry = precision[k, other]
                for column in range(j):
                    entry -= factor[i, column] * factor[j, column]
            factor[i, j] = entry / factor[j, j]
            remainder -= factor[i, j] ** 2
        factor[i, i] = math.sqrt(max(remainder, MIN_CORRELATION_EIGENVALUE * diagonal[state_index, k]))


@jittable
def _compute_direction(factor: np.ndarray, column: int, direction: np.ndarray) -> None:
    """Set `direction[:column + 1]` to that column of the inverse transpose of `factor`; the rest of it is 0."""
    for i in range(column + 1):
        direction[i] = 1.0 if i == column else 0.0
    for i in range(column, -1, -1):
        direction[i] /= factor[i, i]
        for j in range(i):
            direction[j] -= factor[i, j] * direction[i]


@jittable
def _shift_vector(vector: np.ndarray, factor: np.ndarray, column: int, offset: float, direction: np.ndarray) -> None:
    _compute_direction(factor, column, direction)
    for i in range(column + 1):
        vector[i] += offset * direction[i]


@jittable
def _fit_proposal(state: Record, x: np.ndarray, tables: Tables, start: int, stop: int) -> float:
    """Fit a normal to the offset from the base point along each direction `start:stop`. Return the log of its mass."""
    selected_indices, factor, vectors = tables[7:]
    origin, direction = vectors[ORIGIN_ROW], vectors[DIRECTION_ROW]
    for i in range(stop):
        origin[i] = x[selected_indices[i]] = vectors[BASE_ROW, i]
    log_volume = peak = 0.0
    for column in range(start, stop):
        _compute_direction(factor, column, direction)
        center, sd, peak = fit_normal(state, x, (selected_indices, origin, direction, column + 1))
        vectors[CENTER_ROW, column], vectors[SD_ROW, column] = center, sd
        _shift_vector(origin, factor, column, center, direction)
        log_volume += math.log(sd / factor[column, column])
    return peak + log_volume


@jittable
def _compute_log_proposal(tables: Tables, start: int, stop: int) -> float:
    """Return the log proposal density of the coefficients at the offsets in `OFFSET_ROW`."""
    factor, vectors = tables[8:]
    total = 0.0
    for column in range(start, stop):
        scale = LOGISTIC_SCALE * vectors[SD_ROW, column]
        distance = abs(vectors[OFFSET_ROW, column] - vectors[CENTER_ROW, column]) / scale
        total += math.log(factor[column, column] / scale) - distance - 2.0 * math.log1p(math.exp(-distance))
    return total


@jittable
def _attempt_jump(
    state: Record, x: np.ndarray, tables: Tables, pair: tuple[int, int], states: tuple[int, int], log_density: float
) -> float:
    """Propose `states` for the indicators in `pair`, which may be the same. Return the new log density."""
    selected_indices, factor, vectors = tables[7:]
    first, second = tables[0][pair[0]], tables[0][pair[1]]
    saved_values = x[first.position_index], x[second.position_index]
    start, stop = _select_coefficients(x, tables, pair[0], pair[1])
    _factor_rows(x, tables, 0, stop)
    # The base point, where the switched coefficients are 0, is the same for the reverse jump.
    saved, base, offsets, direction = vectors[SAVED_ROW], vectors[BASE_ROW], vectors[OFFSET_ROW], vectors[DIRECTION_ROW]
    for i in range(stop):
        saved[i] = base[i] = x[selected_indices[i]]
    for column in range(stop - 1, start - 1, -1):
        offsets[column] = base[column] * factor[column, column]
        _shift_vector(base, factor, column, -offsets[column], direction)
        base[column] = 0.0
    log_mass = _fit_proposal(state, x, tables, start, stop)
    log_weight = log_density - _compute_log_proposal(tables, start, stop)

    x[first.position_index], x[second.position_index] = first.lower + states[0], second.lower + states[1]
    _factor_rows(x, tables, start, stop)
    log_ratio = _fit_proposal(state, x, tables, start, stop) - log_mass
    # Delayed acceptance: the approximate masses screen the jump, and the exact densities correct for that.
    screening_log_ratio = min(max(log_ratio, -MAX_SCREENING_LOG_RATIO), MAX_SCREENING_LOG_RATIO)
    if math.isfinite(log_ratio) and math.log(draw_uniform(state)) <= screening_log_ratio:
        for column in range(start, stop):
            logistic = math.log(draw_uniform(state) ** -1 - 1.0)
            offsets[column] = vectors[CENTER_ROW, column] + LOGISTIC_SCALE * vectors[SD_ROW, column] * logistic
            _shift_vector(base, factor, column, offsets[column], direction)
        for i in range(stop):
            x[selected_indices[i]] = base[i]
        proposed_log_density = evaluate_log_density(state, x)
        proposed_log_weight = proposed_log_density - _compute_log_proposal(tables, start, stop)
        if math.log(draw_uniform(state)) <= proposed_log_weight - log_weight - screening_log_ratio:
            return proposed_log_density
    x[first.position_index], x[second.position_index] = saved_values
    for i in range(stop):
        x[selected_indices[i]] = saved[i]
    return log_density


@jittable
def _slice_coefficients(state: Record, x: np.ndarray, tables: Tables, log_density: float) -> None:
    """Slice the coupled coefficients along their conjugate directions, and each other coefficient alone."""
    indicators, indices, owners, _, diagonal, _, selection, selected_indices, factor, vectors = tables
    origin, direction = vectors[ORIGIN_ROW], vectors[DIRECTION_ROW]
    _, size = _select_coefficients(x, tables, len(indicators), len(indicators))
    _factor_rows(x, tables, 0, size)
    column = 0
    for k in range(len(indices)):
        if column < size and selection[column] == k:
            _compute_direction(factor, column, direction)
            column += 1
            line_indices = selected_indices[:column]
        else:
            direction[0] = diagonal[_get_state(x, indicators, owners[k]), k] ** -0.5
            line_indices = indices[k : k + 1]
        for i in range(len(line_indices)):
            origin[i] = x[line_indices[i]]
        log_density = slice_line(state, x, (line_indices, origin, direction, len(line_indices)), log_density)


@jittable
def _update_selection(state: Record, x: np.ndarray, partners: np.ndarray, *tables: np.ndarray) -> None:
    indicators, log_density = tables[0], evaluate_log_density(state, x)
    for j in range(len(indicators)):
        if state.should_stop:
            return
        state_count, partner_count = indicators[j].state_count, indicators[j].partner_count
        new_state = (_get_state(x, indicators, j) + 1 + draw_index(state, state_count - 1)) % state_count
        log_density = _attempt_jump(state, x, tables, (j, j), (new_state, new_state), log_density)
        if partner_count:
            partner = partners[j, draw_index(state, partner_count)]
            states = _get_state(x, indicators, partner), _get_state(x, indicators, j)
            if states[0] != states[1]:
                log_density = _attempt_jump(state, x, tables, (j, partner), states, log_density)
    _slice_coefficients(state, x, tables, log_density)
