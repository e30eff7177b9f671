"""Exact marginal posteriors by quadrature, and the comparison of a fit with them."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

import bugs2pymc

PROBABILITIES = np.array([0.01, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.99])
TARGET_ESS = 1000
# A correct fit exceeds 4.5 standard errors in about one comparison of 150,000.
MAX_STANDARD_ERRORS = 4.5
QUADRATURE_ERROR = 0.003  # in probability
MAX_SECONDS = 120


@dataclass(frozen=True)
class Marginal:
    """The exact distribution function of a node, at increasing `points`."""

    points: np.ndarray
    cdf: np.ndarray

    @staticmethod
    def from_log_weights(points, log_weights):
        return Marginal(np.asarray(points, float), np.cumsum(np.exp(log_weights - logsumexp(log_weights))))

    def find_mismatch(self, draws):
        """Describe the first quantile at which `draws` differ by more than Monte Carlo error, or return None."""
        for index in np.unique(np.searchsorted(self.cdf, PROBABILITIES)):
            expected, actual = min(self.cdf[index], 1.0), np.mean(draws <= self.points[index])
            tolerance = MAX_STANDARD_ERRORS * np.sqrt(expected * (1 - expected) / TARGET_ESS) + QUADRATURE_ERROR
            if abs(actual - expected) > tolerance:
                return f"P(<= {self.points[index]:.5g}) is {actual:.3f}, not {expected:.3f}"
        return None


@dataclass(frozen=True)
class Problem:
    model: str
    data: dict
    marginals: dict  # by the name of a scalar node


def integrate_marginal(compute_log_density, lower, upper):
    """Integrate a vectorized log density on a grid that covers every scale, then refine it where the mass is."""
    magnitudes = np.geomspace(1e-9, max(abs(lower), abs(upper)), 6000)
    edges = np.concatenate([np.linspace(lower, upper, 8000), magnitudes, -magnitudes])
    edges = np.unique(edges[(edges >= lower) & (edges <= upper)])
    for _ in range(3):
        with np.errstate(all="ignore"):
            log_weights = compute_log_density((edges[1:] + edges[:-1]) / 2) + np.log(np.diff(edges))
        log_weights = np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf)
        marginal = Marginal.from_log_weights(edges[1:], log_weights)
        # Each local maximum is subdivided too, since a narrow mode can lie between the midpoints of two cells.
        peaks = np.flatnonzero((log_weights[1:-1] > log_weights[:-2]) & (log_weights[1:-1] >= log_weights[2:]))
        peaks = peaks[np.argsort(-log_weights[peaks + 1])[:20]]
        quantiles = np.interp(np.linspace(0, 1, 2000), np.append(0, marginal.cdf), edges)
        edges = np.unique(np.concatenate([edges, quantiles, np.linspace(edges[peaks], edges[peaks + 3], 100).ravel()]))
    return marginal


def classify_fit(problem, seed):
    """Sample with default options, and return "right", "wrong" or "untrustworthy" with the reason."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("ignore", bugs2pymc.TrustWarning)
        fit = bugs2pymc.sample(
            problem.model, problem.data, monitor=list(problem.marginals), seed=seed, max_time=MAX_SECONDS
        )
    if fit.problems:
        return "untrustworthy", fit.problems[0]
    for name, marginal in problem.marginals.items():
        if mismatch := marginal.find_mismatch(fit.draws(name)):
            return "wrong", f"{name}: {mismatch}"
    return "right", ""
