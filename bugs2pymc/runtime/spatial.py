"""Conditional autoregressions and Gaussian fields.

A map is a zero-based edge list (`area`, `neighbour`) that has each edge once in each direction. `components` has an
indicator row for each connected component, and `free_areas` lists all areas except one in each component.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bugs2pymc.runtime.base import Formula, Size, Tensor, cast_to_float64, mask_logp
from bugs2pymc.runtime.continuous import normal_logp
from bugs2pymc.runtime.functions import log_determinant
from bugs2pymc.runtime.multivariate import mask_nan_logp
from bugs2pymc.runtime.variables import create_custom_variable


def drop_batch_axes(table: Tensor, ndim: int = 1) -> Tensor:
    """Drop all but the last `ndim` axes of `table`, which must be constant along the dropped axes."""
    return table[(0,) * (table.ndim - ndim)] if table.ndim > ndim else table


def gather_areas(x: Tensor, areas: Tensor) -> Tensor:
    return x[..., drop_batch_axes(areas).astype("int64")]


def build_edge_matrix(area: Tensor, neighbour: Tensor, values: Tensor, n: Tensor) -> Tensor:
    """Return the n by n matrix with `values` at (area, neighbour)."""
    rows, columns = (pt.eq(drop_batch_axes(endpoints)[:, None], pt.arange(n)) for endpoints in (area, neighbour))
    return (rows * values[..., None]).mT @ columns.astype("float64")


@cast_to_float64
def car_normal_logp(
    x: Tensor, area: Tensor, neighbour: Tensor, weights: Tensor, components: Tensor, free_areas: Tensor, tau: Tensor
) -> Tensor:
    penalty = pt.sum(weights * (gather_areas(x, area) - gather_areas(x, neighbour)) ** 2, axis=-1) / 2
    return mask_logp(tau > 0, 0.5 * (free_areas.shape[-1] * pt.log(tau / (2 * np.pi)) - tau * penalty))


@cast_to_float64
def car_l1_logp(
    x: Tensor, area: Tensor, neighbour: Tensor, weights: Tensor, components: Tensor, free_areas: Tensor, tau: Tensor
) -> Tensor:
    penalty = pt.sum(weights * pt.abs(gather_areas(x, area) - gather_areas(x, neighbour)), axis=-1) / 2
    return mask_logp(tau > 0, free_areas.shape[-1] * pt.log(tau / 2) - tau * penalty)


@cast_to_float64
def car_vector_logp(
    x: Tensor,
    area: Tensor,
    neighbour: Tensor,
    weights: Tensor,
    components: Tensor,
    free_areas: Tensor,
    precision: Tensor,
) -> Tensor:
    differences = gather_areas(x, area) - gather_areas(x, neighbour)
    penalty = pt.sum(weights[..., None, :] * differences * (precision @ differences), axis=(-2, -1)) / 2
    constant = log_determinant(precision) - precision.shape[-1] * np.log(2 * np.pi)
    return mask_nan_logp(0.5 * (free_areas.shape[-1] * constant - penalty))


class ComponentZeroSumTransform(pm.distributions.transforms.Transform):
    """An isometry onto the values that sum to 0 in each connected component. An area without neighbours is 0."""

    name = "zerosum"

    def __init__(self, ndim_supp: int) -> None:
        self.ndim_supp = ndim_supp

    def compute_layout(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the components, the square roots of their sizes, and the indices and mask of the free areas."""
        components, free_areas = drop_batch_axes(inputs[5], 2), drop_batch_axes(inputs[6]).astype("int64")
        return (
            components,
            pt.sqrt(components.sum(axis=-1)),
            free_areas,
            pt.zeros_like(components[0])[free_areas].set(1.0),
        )

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        components, sqrt_sizes, free_areas, is_free = self.compute_layout(inputs)
        centred_value = value - (value @ components.T / sqrt_sizes**2) @ components
        return (centred_value - ((centred_value * (1 - is_free)) @ components.T / (1 + sqrt_sizes)) @ components)[
            ..., free_areas
        ]

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        components, sqrt_sizes, free_areas, is_free = self.compute_layout(inputs)
        padded_value = pt.zeros((*tuple(value.shape)[:-1], components.shape[-1]))[..., free_areas].set(value)
        pivot_values = -(padded_value @ components.T) / sqrt_sizes
        return pt.switch(
            is_free > 0, padded_value + (pivot_values / (1 + sqrt_sizes)) @ components, pivot_values @ components
        )

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros(tuple(value.shape)[: value.ndim - self.ndim_supp])


def create_intrinsic_car(
    name: str, signature: str, logp: Formula, random: Formula, *params: Tensor, **kwargs: Any
) -> Tensor:
    """Create a field that sums to 0 in each component. Unlike pm.ICAR, it includes the power of the precision."""
    transform = ComponentZeroSumTransform(ndim_supp=1 if signature.endswith("(n)") else 2)
    return create_custom_variable(
        name, signature, logp, random, lambda *_: 0.0, *params, default_transform=transform, **kwargs
    )


def create_connected_car(
    name: str, adj: np.ndarray, weights: Tensor, num: np.ndarray, tau: Tensor, **kwargs: Any
) -> Tensor:
    """Create a car.normal field. Unlike pm.ICAR, it sums to exactly 0 and includes the power of `tau`."""
    n = len(num)
    area, neighbour = np.repeat(np.arange(n), num.astype(int)), adj.astype(int) - 1
    is_reached = np.arange(n) == 0
    while not is_reached[neighbour[is_reached[area]]].all():
        is_reached[neighbour[is_reached[area]]] = True
    if not is_reached.all():
        raise ValueError("translate again with these data, whose map is not connected")

    def compute_logp(x: Tensor, weights: Tensor, _: Tensor, tau: Tensor) -> Tensor:
        penalty = pt.sum(weights * (x[area] - x[neighbour]) ** 2) / 2
        return ((n - 1) * pt.log(tau / (2 * np.pi)) - tau * penalty) / 2

    def draw_field(
        weights: np.ndarray, _: np.ndarray, tau: np.ndarray, rng: np.random.Generator, size: Size
    ) -> np.ndarray:
        precision = np.diag(np.bincount(area, weights))
        np.subtract.at(precision, (area, neighbour), weights)
        return rng.multivariate_normal(np.zeros(n), np.linalg.pinv(tau * precision), size)

    return pm.CustomDist(
        name,
        weights,
        num,
        tau,
        logp=compute_logp,
        random=draw_field,
        signature="(m),(n),()->(n)",
        default_transform=pm.distributions.transforms.ZeroSumTransform([-1]),
        **kwargs,
    )


def build_car_structure(area: np.ndarray, neighbour: np.ndarray, weights: np.ndarray, n: int) -> np.ndarray:
    """Return the precision matrix at tau = 1."""
    matrix = np.zeros((*weights.shape[:-1], n, n))
    rows, columns = (drop_batch_axes(endpoints).astype("int64") for endpoints in (area, neighbour))
    np.subtract.at(np.moveaxis(matrix, (-2, -1), (0, 1)), (rows, columns), np.moveaxis(weights, -1, 0))
    return matrix - matrix.sum(axis=-1, keepdims=True) * np.eye(n)


def draw_car_noise(
    area: np.ndarray, neighbour: np.ndarray, weights: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Draw fields at tau = 1, with zero projection on the null space of the precision matrix."""
    has_shared_weights = (weights == drop_batch_axes(weights)).all()
    eigenvalues, eigenvectors = np.linalg.eigh(
        build_car_structure(area, neighbour, drop_batch_axes(weights) if has_shared_weights else weights, shape[-1])
    )
    rank_tolerance = 1e-13 * shape[-1]  # relative; above the rounding error of an eigenvalue, about n * eps
    is_nonzero = eigenvalues > rank_tolerance * eigenvalues[..., -1:]
    return np.matvec(
        eigenvectors, rng.standard_normal(shape) * is_nonzero / np.sqrt(np.where(is_nonzero, eigenvalues, 1))
    )


def car_normal_random(*params: np.ndarray, rng: np.random.Generator, size: Size = None) -> np.ndarray:
    area, neighbour, weights, components, _, tau = params
    batch_shape = np.broadcast_shapes(weights.shape[:-1], np.shape(tau), () if size is None else size)
    return draw_car_noise(area, neighbour, weights, (*batch_shape, components.shape[-1]), rng) / np.sqrt(tau)[..., None]


def car_vector_random(*params: np.ndarray, rng: np.random.Generator, size: Size = None) -> np.ndarray:
    area, neighbour, weights, components, _, precision = params
    batch_shape = np.broadcast_shapes(weights.shape[:-1], precision.shape[:-2], () if size is None else size)
    noise = draw_car_noise(
        area, neighbour, weights[..., None, :], (*batch_shape, precision.shape[-1], components.shape[-1]), rng
    )
    return np.linalg.solve(np.linalg.cholesky(precision).mT, noise)


@cast_to_float64
def random_walk_logp(x: Tensor, tau: Tensor, times: Tensor) -> Tensor:
    return pt.sum(normal_logp(x[..., 1:], x[..., :-1], tau[..., None]), axis=-1)


def random_walk_random(tau: np.ndarray, times: np.ndarray, rng: np.random.Generator, size: Size = None) -> np.ndarray:
    batch_shape = np.broadcast_shapes(np.shape(tau), times.shape[:-1], () if size is None else size)
    walk = rng.standard_normal((*batch_shape, times.shape[-1])).cumsum(axis=-1) / np.sqrt(tau)[..., None]
    return walk - walk.mean(axis=-1, keepdims=True)


def create_random_walk(name: str, tau: Tensor, times: Tensor, **kwargs: Any) -> Tensor:
    """Create a sum-to-zero random walk with normal increments of precision `tau`."""
    formulas = random_walk_logp, random_walk_random, lambda *_: 0.0
    transform = pm.distributions.transforms.ZeroSumTransform([-1])
    return create_custom_variable(name, "(),(n)->(n)", *formulas, tau, times, default_transform=transform, **kwargs)


@cast_to_float64
def compute_proper_car_precision(
    area: Tensor, neighbour: Tensor, c: Tensor, m: Tensor, tau: Tensor, gamma: Tensor
) -> Tensor:
    n = m.shape[-1]
    return (pt.eye(n) - gamma[..., None, None] * build_edge_matrix(area, neighbour, c, n)) * (tau[..., None] / m)[
        ..., None
    ]


@cast_to_float64
def proper_car_logp(
    x: Tensor,
    mu: Tensor,
    area: Tensor,
    neighbour: Tensor,
    c: Tensor,
    m: Tensor,
    eigenvalues: Tensor,
    tau: Tensor,
    gamma: Tensor,
) -> Tensor:
    """Return the log density from the `eigenvalues` of C, with no matrix factorization."""
    z, precision_eigenvalues = x - mu, 1 - gamma[..., None] * eigenvalues
    cross_term = pt.sum(c * gather_areas(z / m, area) * gather_areas(z, neighbour), axis=-1)
    constant = pt.sum(pt.log(precision_eigenvalues * tau[..., None] / (2 * np.pi * m)), axis=-1)
    return mask_logp(
        (tau > 0) & pt.all(precision_eigenvalues > 0, axis=-1),
        0.5 * (constant - tau * (pt.sum(z**2 / m, axis=-1) - gamma * cross_term)),
    )


def proper_car_random(*params: np.ndarray, rng: np.random.Generator, size: Size = None) -> np.ndarray:
    mu, area, neighbour, c, m, _, tau, gamma = params
    batch_shape = np.broadcast_shapes(mu.shape[:-1], np.shape(tau), np.shape(gamma), () if size is None else size)
    sqrt_m = np.sqrt(drop_batch_axes(m))
    structure = build_car_structure(area, neighbour, drop_batch_axes(c), len(sqrt_m))
    eigenvalues, eigenvectors = np.linalg.eigh((np.diag(np.diag(structure)) - structure) * sqrt_m / sqrt_m[:, None])
    noise = rng.standard_normal((*batch_shape, len(sqrt_m))) / np.sqrt(
        tau[..., None] * (1 - gamma[..., None] * eigenvalues)
    )
    return mu + sqrt_m * (noise @ eigenvectors.T)


def create_proper_car(name: str, *params: Tensor, **kwargs: Any) -> Tensor:
    """Create a normal vector with precision tau (I - gamma C) / m. pm.CAR covers only one choice of C and m."""
    signature = "(n),(e),(e),(e),(n),(n),(),()->(n)"
    return create_custom_variable(
        name, signature, proper_car_logp, proper_car_random, lambda mu, *_: mu, *params, **kwargs
    )


@cast_to_float64
def compute_car_eigenvalues(c: Tensor, adj: Tensor, num: Tensor, m: Tensor) -> Tensor:
    """Return the eigenvalues of C in ascending order, computed from its symmetrized form."""
    area = pt.sum(pt.cumsum(drop_batch_axes(num))[:, None] <= pt.arange(adj.shape[-1]), axis=0)
    sqrt_m = pt.sqrt(m)
    return pt.linalg.eigh(build_edge_matrix(area, adj - 1, c, m.shape[-1]) * sqrt_m[..., None, :] / sqrt_m[..., None])[
        0
    ]


def compute_distances(x: Tensor, y: Tensor, other_x: Tensor, other_y: Tensor) -> Tensor:
    squared_distances = (x[..., None] - other_x[..., None, :]) ** 2 + (y[..., None] - other_y[..., None, :]) ** 2
    return pt.switch(squared_distances > 0, pt.sqrt(pt.switch(squared_distances > 0, squared_distances, 1.0)), 0.0)


@cast_to_float64
def compute_exponential_covariance(
    x: Tensor, y: Tensor, other_x: Tensor, other_y: Tensor, tau: Tensor, phi: Tensor, kappa: Tensor
) -> Tensor:
    distance = compute_distances(x, y, other_x, other_y)
    decay = (phi[..., None, None] * pt.switch(distance > 0, distance, 1.0)) ** kappa[..., None, None]
    is_valid = (phi > 0) & (kappa > 0) & (kappa <= 2)
    return pt.switch(distance > 0, pt.exp(-decay), 1.0) / pt.switch(is_valid, tau, np.nan)[..., None, None]


@cast_to_float64
def compute_disc_covariance(
    x: Tensor, y: Tensor, other_x: Tensor, other_y: Tensor, tau: Tensor, radius: Tensor
) -> Tensor:
    ratio = compute_distances(x, y, other_x, other_y) / radius[..., None, None]
    r = pt.switch(ratio < 1, ratio, 0.0)
    overlap = pt.switch(ratio < 1, 2 / np.pi * (pt.arccos(r) - r * pt.sqrt(1 - r**2)), 0.0)
    return overlap / pt.switch(radius > 0, tau, np.nan)[..., None, None]


@cast_to_float64
def compute_kriging_mean(mu: Tensor, residuals: Tensor, old_covariance: Tensor, cross_covariance: Tensor) -> Tensor:
    factor = pt.linalg.cholesky(old_covariance)
    weights = pt.linalg.solve_triangular(factor, cross_covariance, lower=True, b_ndim=2)
    return mu + pt.vecmat(pt.linalg.solve_triangular(factor, residuals, lower=True, b_ndim=1), weights)


@cast_to_float64
def compute_kriging_covariance(new_covariance: Tensor, old_covariance: Tensor, cross_covariance: Tensor) -> Tensor:
    """Return the conditional covariance at the new sites."""
    jitter = 1e-11  # relative; heuristic: keeps the result positive definite where a new site equals an old one
    weights = pt.linalg.solve_triangular(pt.linalg.cholesky(old_covariance), cross_covariance, lower=True, b_ndim=2)
    return new_covariance * (1 + jitter * pt.eye(new_covariance.shape[-1])) - weights.mT @ weights
