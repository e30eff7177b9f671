"""The records in which a distribution's entry states the facts that analyses, transforms and step methods use."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Formulas:
    """The names of a distribution's runtime functions, which take the result of its `param_converter`."""

    logp: str
    tails: str | None = None  # log P(X <= x) and log P(X > x); required for truncation and censoring
    quantile: str | None = None  # the default inverts `tails`
    limits: str | None = None  # a support that `Support` cannot express


@dataclass(frozen=True)
class LocationScale:
    """A location-scale family whose first parameter is the location and whose second sets the scale."""

    scale_param: Literal["precision", "inverse_scale", "covariance"]  # the meaning of the second parameter
    is_normal: bool = False
    is_log_scale: bool = False  # the parameters describe log(x)


class SparseMatrix(NamedTuple):
    """A square matrix in coordinate format. Repeated entries add up."""

    size: int
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def to_dense(self) -> np.ndarray:
        matrix = np.zeros((self.size, self.size))
        np.add.at(matrix, (self.rows, self.columns), self.values)
        return matrix


class FieldStructure(NamedTuple):
    """A Gaussian Markov random field. An index refers to the arguments of its distribution."""

    # The precision is a sum of Kronecker products: the product of the arguments at these indices, and a constant.
    precision_terms: tuple[tuple[tuple[int, ...], SparseMatrix], ...]
    mean_index: int | None = None
    # An intrinsic field sums to 0 in each component. One area of each, the pivot, has no coordinate in the position.
    component_labels: np.ndarray | None = None
    pivots: np.ndarray | None = None


@dataclass(frozen=True)
class Conjugacy:
    """A conjugate prior for counts. Its posterior adds one sufficient statistic to each parameter."""

    log_moment: str  # the runtime function of (*params, *statistics) that gives the log marginal likelihood
    shape_param_count: int  # the leading parameters, whose statistics are counts
    has_exposure: bool = False  # the last parameter is a rate, whose statistic is the total exposure


class ObservableFunction(Enum):
    """A function with distribution syntax. An observed value constrains its arguments."""

    INTERVAL = "interval"
    ROUND = "round"
    SUM = "sum"


@dataclass(frozen=True)
class PyMCForm:
    """The alternative declarations that a translation may use, and the properties of PyMC's class.

    A signature is the class followed by the keywords of its arguments, in their BUGS order.
    """

    logit_signature: tuple[str, ...] = ()  # with the logit of the first argument
    sigma_signature: tuple[str, ...] = ()  # with a standard deviation as the second argument
    ordinal_class: str | None = None  # takes the predictor and the cut points
    has_logcdf: bool = False
    has_logccdf: bool = False  # the upper tail has a formula of its own, which does not underflow
    has_exact_upper_tail: bool = False  # the log cdf keeps its digits near 0, so 1 - cdf does not cancel
    starts_at_typical_value: bool = False  # its support point is a mode or median, not the mean
