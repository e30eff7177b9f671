"""Parameter domains and distribution supports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bugs2pymc.library.formulas import call_without_warnings
from bugs2pymc.library.numpy_tensor import NUMPY_TENSOR

# Heuristic tolerances: they accept rounding error in data files and reject real violations.
SYMMETRY_TOLERANCE = 1e-7  # relative to the largest element
ROW_SUM_TOLERANCE = 1e-6  # relative to the row's absolute sum, or to 1 if that is smaller
UNIT_STEP_TOLERANCE = 1e-6  # absolute


@dataclass(frozen=True)
class Domain:
    """A predicate with one result per batch element. `description` is worded to follow "must be"."""

    description: str
    predicate: Callable[..., Any]
    bounds: tuple[float | None, float | None] = (None, None)  # of a scalar; they become bounds of a latent argument

    def contains_values(self, *values: Any) -> np.ndarray:
        return np.asarray(call_without_warnings(self.predicate, *values))


@dataclass(frozen=True)
class Param:
    name: str
    domain: Domain


@dataclass(frozen=True)
class Support:
    """The bounds of each element of a value: each a number, or the name of a scalar parameter."""

    lower: float | str = -np.inf
    upper: float | str = np.inf


def make_array_domain(domain: Domain, core_ndim: int = 1) -> Domain:
    """Return the domain of arrays whose every element over the last `core_ndim` axes is in `domain`."""
    return Domain(domain.description, lambda x: domain.predicate(x).all(axis=tuple(range(-core_ndim, 0))))


def _is_integer(x: np.ndarray) -> np.ndarray:
    return np.isfinite(x) & (x == np.floor(x))


def _is_positive_definite(matrix: np.ndarray) -> np.ndarray:
    scale = np.abs(matrix).max(axis=(-2, -1), keepdims=True)
    is_symmetric = (np.abs(matrix - matrix.mT) <= SYMMETRY_TOLERANCE * scale).all(axis=(-2, -1))
    return is_symmetric & np.isfinite(NUMPY_TENSOR.linalg.cholesky(matrix)).all(axis=(-2, -1))


def _is_rate_matrix(matrix: np.ndarray) -> np.ndarray:
    has_valid_signs = ((matrix >= 0) | np.eye(matrix.shape[-1], dtype=bool)).all(axis=(-2, -1))
    return has_valid_signs & (np.abs(matrix.sum(-1)) <= ROW_SUM_TOLERANCE * np.maximum(np.abs(matrix).sum(-1), 1)).all(
        -1
    )


ANY_NUMBER = Domain("a number", lambda x: ~np.isnan(x))
REAL = Domain("finite", np.isfinite)
POSITIVE = Domain("positive", lambda x: (x > 0) & (x < np.inf), (0, None))
NON_NEGATIVE = Domain("zero or positive", lambda x: (x >= 0) & (x < np.inf), (0, None))
GREATER_THAN_ONE = Domain("above 1", lambda x: x > 1, (1, None))
AT_LEAST_TWO = Domain("at least 2", lambda x: (x >= 2) & (x < np.inf), (2, None))
PROBABILITY = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1), (0, 1))
POSITIVE_PROBABILITY = Domain("above 0 and at most 1", lambda x: (x > 0) & (x <= 1), (0, 1))
INTEGER = Domain("an integer", _is_integer)
COUNT = Domain("a non-negative integer", lambda x: _is_integer(x) & (x >= 0), (0, None))
WEIGHTS = Domain("zero or positive, and not all zero", lambda w: NON_NEGATIVE.predicate(w).all(-1) & (w > 0).any(-1))
INCREASING = Domain("increasing", lambda x: (x[..., 1:] > x[..., :-1]).all(-1) & ~np.isnan(x).any(-1))
CONSECUTIVE = Domain("increasing in steps of 1", lambda x: (np.abs(np.diff(x) - 1) < UNIT_STEP_TOLERANCE).all(-1))
POSITIVE_DEFINITE = Domain("symmetric and positive definite", _is_positive_definite)
RATE_MATRIX = Domain("a rate matrix: rows that sum to 0, with no negative rate off the diagonal", _is_rate_matrix)

REAL_LINE = Support()
NON_NEGATIVE_SUPPORT = Support(0.0)
AT_LEAST_ONE_SUPPORT = Support(1.0)
UNIT_INTERVAL = Support(0.0, 1.0)


def make_params(**domains: Domain) -> tuple[Param, ...]:
    return tuple(Param(name, domain) for name, domain in domains.items())
