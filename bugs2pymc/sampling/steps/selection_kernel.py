"""The kernel of collapsed Gibbs steps for variable selection.

A coefficient's effect, its value times its multiplier, is a `base` plus an `increment`. The base has the effect's prior
in the state with the smaller variance, which may be a point mass. The increment exists in the other state only, and is
then called included. Given the bases, the indicators are drawn with the increments integrated out. That needs the
Cholesky factor of the included increments' precision, which is updated as they come and go.

The last row of `gram_matrix` is its diagonal. If the weights change, the other rows are computed when they are needed.
`members` lists the included increments. The last row of `factor` solves the factor for their precision-weighted mean.
"""

import math

import numpy as np

from bugs2pymc.patterns.variable_selection import IDENTITY_LINK, LOGIT_LINK
from bugs2pymc.sampling.steps.primitives import (
    Record,
    build_dtype,
    draw_index,
    draw_normal,
    draw_uniform,
    evaluate_outputs,
    jittable,
)
from bugs2pymc.sampling.steps.shared.augmentation import draw_normal_tail, draw_polya_gamma, draw_reciprocal_wald
from bugs2pymc.sampling.steps.shared.variates import draw_log_gamma

NORMAL_PRIOR, STUDENT_PRIOR, LAPLACE_PRIOR = range(3)
MIN_VARIANCE = 1e-300  # of an increment, so that two states with equal variances need no special case
MIN_RELATIVE_PIVOT = 1e-14  # a smaller pivot of collinear columns is rounding error


def _add_pairs(dtype: np.dtype, integer_fields: str, float_fields: str = "") -> np.dtype:
    pairs = build_dtype(integer_fields, float_fields)
    fields = [(name, dtype[name]) for name in dtype.names or ()]
    return np.dtype([*fields, *((name, pairs[name], 2) for name in pairs.names or ())], align=True)


STATUS_DTYPE = build_dtype("precision_index member_count", "precision", "has_fixed_weights")
OBSERVATION_DTYPE = build_dtype("link weight_index count_index")  # the weight is a precision or a trial count
# `start:stop` are the indicator's coefficients, and `lower` is its value in state 0. Pairs are indexed by state.
INDICATOR_DTYPE = _add_pairs(build_dtype("position_index start stop state", "lower"), "log_prior_indices")
# `included_state`, `variances` and the fields from `effect` to `base_variance` are scratch fields.
COEFFICIENT_DTYPE = _add_pairs(
    build_dtype(
        "position_index owner prior included_state", "effect base mean variance base_mean base_variance", "has_gram_row"
    ),
    "mean_indices scale_indices dof_indices",
    "multipliers variances",
)


@jittable
def _draw_prior_variances(state: Record, coefficient: Record, outputs: np.ndarray, value: float, current: int) -> None:
    """Set the variance of the coefficient in each state, after drawing the latent scale of a heavy-tailed prior."""
    distance = abs(value - outputs[coefficient.mean_indices[current]])
    scale, ratio = outputs[coefficient.scale_indices[current]], 1.0
    if coefficient.prior == STUDENT_PRIOR:
        dof = outputs[coefficient.dof_indices[0]]
        ratio = 0.5 * (dof + scale * distance * distance) * math.exp(-draw_log_gamma(state, 0.5 * (dof + 1.0)))
    elif coefficient.prior == LAPLACE_PRIOR:
        ratio = draw_reciprocal_wald(state, distance * scale)
    for k in range(2):
        scale = outputs[coefficient.scale_indices[k]]
        coefficient.variances[k] = ratio / (scale * scale if coefficient.prior == LAPLACE_PRIOR else scale)


@jittable
def _split_effect(state: Record, coefficient: Record, outputs: np.ndarray, value: float, current: int) -> None:
    """Set the priors of the base and the increment, and draw the base given the effect."""
    multipliers, variances = coefficient.multipliers, coefficient.variances
    first = multipliers[0] * multipliers[0] * variances[0] if multipliers[0] != 0.0 else 0.0
    second = multipliers[1] * multipliers[1] * variances[1] if multipliers[1] != 0.0 else 0.0
    included = coefficient.included_state = 1 if coefficient.owner >= 0 and second >= first else 0
    total_mean, total_variance = multipliers[included] * outputs[coefficient.mean_indices[included]], max(first, second)
    coefficient.base_mean = coefficient.base_variance = 0.0
    if coefficient.owner >= 0:
        coefficient.base_mean = multipliers[1 - included] * outputs[coefficient.mean_indices[1 - included]]
        coefficient.base_variance = min(first, second)
    coefficient.mean = total_mean - coefficient.base_mean
    coefficient.variance = max(total_variance - coefficient.base_variance, MIN_VARIANCE)
    coefficient.base = coefficient.effect = multipliers[current] * value
    if current == included:
        coefficient.base = coefficient.base_mean
        if coefficient.base_variance > 0.0:
            fraction = coefficient.base_variance / total_variance
            coefficient.base += fraction * (coefficient.effect - total_mean)
            coefficient.base += math.sqrt(fraction * coefficient.variance) * draw_normal(state)


@jittable
def _add_multiple(target: np.ndarray, matrix: np.ndarray, row: int, multiple: float) -> None:
    for k in range(len(target) if multiple != 0.0 else 0):
        target[k] += multiple * matrix[row, k]


@jittable
def _compute_gram_row(index: int, tables: tuple) -> None:
    design, weights, gram_matrix = tables[2]
    gram_row, tables[1][index].has_gram_row = gram_matrix[index], True
    for k in range(len(gram_row)):
        gram_row[k] = 0.0
    for row in range(len(design)):
        _add_multiple(gram_row, design, row, weights[row] * design[row, index])


@jittable
def _shift_score(index: int, amount: float, tables: tuple) -> None:
    """Add to the score what it gains if the effect at `index` falls by `amount`."""
    if amount != 0.0 and not tables[1][index].has_gram_row:
        _compute_gram_row(index, tables)
    _add_multiple(tables[3], tables[2][2], index, amount)


@jittable
def _include_increment(index: int, tables: tuple) -> float:
    """Append an increment to the factor, and return the change in the log marginal likelihood."""
    status, coefficients, (_, _, gram_matrix), score, members, factor = tables
    coefficient, size = coefficients[index], status.member_count
    diagonal = status.precision * gram_matrix[len(members), index]
    pivot, shift = diagonal, status.precision * score[index] + coefficient.mean / coefficient.variance
    for i in range(size):
        if not coefficients[members[i]].has_gram_row:
            _compute_gram_row(members[i], tables)
        total = status.precision * gram_matrix[members[i], index]
        for k in range(i):
            total -= factor[i, k] * factor[size, k]
        total = factor[size, i] = total / factor[i, i]
        pivot -= total * total
        shift -= total * factor[len(members), i]
    pivot = max(pivot, MIN_RELATIVE_PIVOT * diagonal) + 1.0 / coefficient.variance
    factor[size, size] = math.sqrt(pivot)
    factor[len(members), size] = shift / factor[size, size]
    members[size], status.member_count = index, size + 1
    prior_term = coefficient.mean * coefficient.mean / coefficient.variance
    return 0.5 * (shift * shift / pivot - prior_term - math.log(pivot * coefficient.variance))


@jittable
def _exclude_increment(index: int, tables: tuple) -> None:
    """Delete an increment's row from the factor, and restore the triangle by Givens rotations."""
    status, _, _, _, members, factor = tables
    start = size = status.member_count = status.member_count - 1
    while members[start] != index:
        start -= 1
    for i in range(start, size):
        members[i] = members[i + 1]
        for k in range(i + 2):
            factor[i, k] = factor[i + 1, k]
    for i in range(start, size):
        norm = math.sqrt(factor[i, i] * factor[i, i] + factor[i, i + 1] * factor[i, i + 1])
        cosine, sine = factor[i, i] / norm, factor[i, i + 1] / norm
        for k in range(i, size + 1):
            row = k if k < size else len(members)
            first, second = factor[row, i], factor[row, i + 1]
            factor[row, i], factor[row, i + 1] = cosine * first + sine * second, cosine * second - sine * first


@jittable
def _update_indicators(
    state: Record, indicators: np.ndarray, first: int, second: int, outputs: np.ndarray, tables: tuple
) -> None:
    """Draw between the current states and the opposite ones, of two indicators or of one that is given twice."""
    status, coefficients = tables[0], tables[1]
    count = 1 if first == second else 2
    for k in range(count):
        indicator = indicators[second if k else first]
        for index in range(indicator.start, indicator.stop):
            if coefficients[index].included_state == indicator.state:
                _exclude_increment(index, tables)
    other_count, log_odds = status.member_count, 0.0
    for phase in range(3):  # weigh the current states, then the opposite ones, then restore the current ones
        status.member_count = other_count
        for k in range(count):
            indicator = indicators[second if k else first]
            indicator.state ^= phase > 0
            log_weight = outputs[indicator.log_prior_indices[indicator.state]]
            for index in range(indicator.start, indicator.stop):
                if coefficients[index].included_state == indicator.state:
                    log_weight += _include_increment(index, tables)
            log_odds += log_weight if phase else -log_weight
        if phase == 1 and draw_uniform(state) * (1.0 + math.exp(-log_odds)) <= 1.0:
            return


@jittable
def update_selection(state: Record, x: np.ndarray, *arrays: np.ndarray) -> None:
    """`score` is the weighted design times the residuals. It ignores the increments until they are drawn."""
    statuses, indicators, coefficients, partners, design, weights, gram_matrix, outputs, score, members, factor = arrays
    status, size = statuses[0], len(coefficients)
    if status.has_fixed_weights:
        evaluate_outputs(state, x, outputs)
    status.precision, status.member_count = outputs[status.precision_index], 0
    tables = (status, coefficients, (design, weights, gram_matrix), score, members, factor)
    for indicator in indicators:
        indicator.state = int(x[indicator.position_index] - indicator.lower)
    for index in range(size):
        score[index] = 0.0
    for row in range(len(design)):
        _add_multiple(score, design, row, weights[row] * outputs[row])
    for index in range(size):
        coefficient = coefficients[index]
        current = indicators[coefficient.owner].state if coefficient.owner >= 0 else 0
        _draw_prior_variances(state, coefficient, outputs, x[coefficient.position_index], current)
        _split_effect(state, coefficient, outputs, x[coefficient.position_index], current)
        _shift_score(index, coefficient.effect - coefficient.base, tables)
    for index in range(size):
        coefficient = coefficients[index]
        coefficient.effect = coefficient.base
        if coefficient.owner < 0 or indicators[coefficient.owner].state == coefficient.included_state:
            _include_increment(index, tables)

    for step in range(2 * len(indicators)):
        first = step // 2
        second = partners[first, draw_index(state, partners.shape[1])] if step % 2 else first
        if step % 2 == 0 or indicators[first].state != indicators[second].state:
            _update_indicators(state, indicators, first, second, outputs, tables)

    for i in range(status.member_count - 1, -1, -1):
        total = factor[size, i] + draw_normal(state)
        for k in range(i + 1, status.member_count):
            total -= factor[k, i] * factor[size, k]
        factor[size, i] = total / factor[i, i]
        coefficients[members[i]].effect += factor[size, i]
        _shift_score(members[i], -factor[size, i], tables)
    for index in range(size):
        coefficient = coefficients[index]
        current = indicators[coefficient.owner].state if coefficient.owner >= 0 else 0
        if coefficient.multipliers[current] == 0.0:
            noise = math.sqrt(coefficient.variances[current]) * draw_normal(state)
            x[coefficient.position_index] = outputs[coefficient.mean_indices[current]] + noise
            continue
        if current != coefficient.included_state:  # the base is the entire effect, and has not moved yet
            precision = status.precision * gram_matrix[size, index] + 1.0 / coefficient.base_variance
            shift = (
                status.precision * score[index]
                + (coefficient.base_mean - coefficient.effect) / coefficient.base_variance
            )
            change = shift / precision + draw_normal(state) / math.sqrt(precision)
            coefficient.effect += change
            _shift_score(index, -change, tables)
        x[coefficient.position_index] = coefficient.effect / coefficient.multipliers[current]
    for indicator in indicators:
        x[indicator.position_index] = indicator.lower + indicator.state


@jittable
def update_reweighted_selection(state: Record, x: np.ndarray, observations: np.ndarray, *arrays: np.ndarray) -> None:
    """Set the weights first. A count becomes a normal observation by Polya-Gamma or by probit data augmentation."""
    _, _, coefficients, _, design, weights, gram_matrix, outputs, _, _, _ = arrays
    evaluate_outputs(state, x, outputs)
    size = len(coefficients)
    for index in range(size):
        coefficients[index].has_gram_row, gram_matrix[size, index] = False, 0.0
    for row in range(len(observations)):
        observation = observations[row]
        weight, count, predictor = outputs[observation.weight_index], outputs[observation.count_index], outputs[row]
        if not math.isfinite(predictor):
            return
        if observation.link != IDENTITY_LINK:
            trial_count, total = weight, 0.0
            if observation.link == LOGIT_LINK:
                weight = draw_polya_gamma(state, int(trial_count), predictor)
                total = count - 0.5 * trial_count - weight * predictor
            else:
                for trial in range(int(trial_count)):
                    sign = 1.0 if trial < count else -1.0
                    total += sign * draw_normal_tail(state, -sign * predictor)
            outputs[row] = total / weight if trial_count else 0.0
        weights[row] = weight
        for index in range(size):
            gram_matrix[size, index] += weight * design[row, index] * design[row, index]
    update_selection(state, x, *arrays)
