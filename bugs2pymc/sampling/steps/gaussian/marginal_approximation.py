"""An approximation of the hyperparameters' posterior, fitted to the draws of warm-up.

Each coordinate maps piecewise linearly to a score, through its quantiles. The scores are a mixture, and those of one
component are linear in independent logistic residuals. So it follows skewed marginals, and the L shape of two
variances that compete to explain the same variation.
"""

from typing import NamedTuple

import numpy as np

from bugs2pymc.lazy_imports import special

# The knots lie at equally spaced logistic scores. Warm-up has about a thousand draws, so only the quantiles from 5% to
# 95% are estimated. Two more on each side extend the tails.
KNOT_SPACING, KNOT_COUNT = 1.5, 9
FIRST_SCORE = -KNOT_SPACING * (KNOT_COUNT - 1) / 2
# The tail's intervals, relative to the last estimated one. Heuristic: a light tail traps a chain that reaches it.
TAIL_WIDTHS = np.array([1.2, 3.0])
QUANTILE_PRIOR_DRAW_COUNT = 30  # heuristic: the weight of logistic quantiles against noisy or tied estimates
MAX_COMPONENT_COUNT, EM_ROUND_COUNT = 3, 10  # heuristic: more draws than warm-up has would be needed for more
PARAMETER_PENALTY = 1.2  # in log likelihood: that of AIC, and a margin for the autocorrelation of the draws
# Heuristic: one more component is wider and has no correlations, which would mislead in a tail that warm-up missed.
DEFENSIVE_WEIGHT, DEFENSIVE_WIDENING = 0.2, 1.0
LOGISTIC_DEVIATION = np.pi / np.sqrt(3)


class ScoreMixture(NamedTuple):
    log_weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray  # lower Cholesky factors of the covariances
    penalized_log_likelihood: float = np.nan


def fit_knots(draws: np.ndarray) -> np.ndarray:
    """Return the values of each coordinate at the scores of the knots."""
    scores = FIRST_SCORE + KNOT_SPACING * np.arange(len(TAIL_WIDTHS), KNOT_COUNT - len(TAIL_WIDTHS))
    logistic_knots = draws.mean(axis=0) + draws.std(axis=0) * scores[:, None] / LOGISTIC_DEVIATION
    knots = np.average(
        [np.quantile(draws, special.expit(scores), axis=0), logistic_knots], 0, [len(draws), QUANTILE_PRIOR_DRAW_COUNT]
    )
    lower_tail, upper_tail = (
        knots[outer] + np.cumsum(TAIL_WIDTHS)[:, None] * (knots[outer] - knots[inner])
        for outer, inner in ((0, 1), (-1, -2))
    )
    return np.vstack([lower_tail[::-1], knots, upper_tail]).T


def fit_score_mixture(draws: np.ndarray, knots: np.ndarray) -> ScoreMixture:
    knot_scores = FIRST_SCORE + KNOT_SPACING * np.arange(KNOT_COUNT)
    scores = np.column_stack([np.interp(values, row, knot_scores) for values, row in zip(draws.T, knots, strict=True)])
    best = _fit_components(scores, 1)
    for count in range(2, MAX_COMPONENT_COUNT + 1):
        if (mixture := _fit_components(scores, count)).penalized_log_likelihood <= best.penalized_log_likelihood:
            break
        best = mixture
    size = len(knots)
    return ScoreMixture(
        np.r_[best.log_weights + np.log1p(-DEFENSIVE_WEIGHT), np.log(DEFENSIVE_WEIGHT)],
        np.r_[best.means, np.zeros((1, size))],
        np.r_[best.factors, LOGISTIC_DEVIATION * (1 + DEFENSIVE_WIDENING / np.sqrt(size)) * np.eye(size)[None]],
    )


def _fit_components(scores: np.ndarray, count: int) -> ScoreMixture:
    """Fit a normal mixture by EM, from equal slices along the first principal component."""
    draw_count, size = scores.shape
    covariance = estimate_covariance(scores)
    ranks = np.argsort(np.argsort(scores @ np.linalg.eigh(covariance)[1][:, -1]))
    responsibilities = (ranks * count // draw_count == np.arange(count)[:, None]).astype(float)
    for _ in range(EM_ROUND_COUNT if count > 1 else 1):
        totals = responsibilities.sum(axis=1) + 1  # with one draw at the mean
        means = (responsibilities @ scores + scores.mean(axis=0)) / totals[:, None]
        residuals = scores - means[:, None]
        scatter = (responsibilities[..., None] * residuals).mT @ residuals
        factors = np.linalg.cholesky((scatter + size * covariance) / (totals + size - 2)[:, None, None].clip(1))
        log_weights = np.log(totals / totals.sum())
        log_densities = (log_weights - np.log(np.linalg.diagonal(factors)).sum(axis=1))[:, None]
        log_densities = log_densities - (np.linalg.solve(factors, residuals.mT) ** 2).sum(axis=1) / 2
        log_likelihoods = np.logaddexp.reduce(log_densities)
        responsibilities = np.exp(log_densities - log_likelihoods)
    penalty = PARAMETER_PENALTY * count * (size + 1) * (size + 2) / 2
    return ScoreMixture(log_weights, means, factors, log_likelihoods.sum() - penalty)


def estimate_covariance(draws: np.ndarray) -> np.ndarray:
    """Return the covariance, with the correlations shrunk by the weight of one uncorrelated draw."""
    residuals = draws - draws.mean(axis=0)
    return (residuals.T @ residuals + np.diag(draws.var(axis=0))) / (len(draws) + 1)
