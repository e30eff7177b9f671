"""A NumPy interpreter for IR expressions, vectorized over rows and draws, and constant folding."""

from math import prod

import numpy as np

from bugs2pymc import library
from bugs2pymc.ir.expressions import (
    ArrayAccess,
    Call,
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    Ref,
    Take,
    collect_accesses,
    get_children,
    map_children,
)
from bugs2pymc.ir.graph import Graph

# Heuristic: bounds the time of rejection sampling. A draw that is still out of bounds afterwards becomes NaN.
MAX_REJECTION_ROUNDS = 1000
# A last weight of 1 minus the sum of the others can be this far below 0 by rounding alone.
WEIGHT_ROUNDING_TOLERANCE = 1e-14


class ValueStore:
    """`draw_count` draws of a graph's arrays. `values[name]` is flat, writable, and initialized to the known values."""

    def __init__(self, graph: Graph, draw_count: int = 1) -> None:
        self.graph = graph
        self.draw_count = draw_count
        self.arrays: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            self.arrays[name] = np.repeat(self.get_readonly(name), self.draw_count, axis=0)
        return self.arrays[name]

    def get_readonly(self, name: str) -> np.ndarray:
        """Return the array for reading only, so that data are not copied for each draw."""
        return self.arrays[name] if name in self.arrays else self.graph.arrays[name].known_values.reshape(1, -1)

    def store_value(self, target: ArrayAccess, value: np.ndarray) -> None:
        """Assign `value`, which must broadcast to `(draw_count, rows, *shape)`, to the elements of `target`."""
        self[target.name][:, target.flat_indices] = value


_EMPTY_STORE = ValueStore(Graph({}, ()))


def evaluate_expr(expr: Expr, values: ValueStore = _EMPTY_STORE) -> np.ndarray:
    """Return the value of `expr`, shaped `(draws | 1, rows | 1, *shape)`. Unknown or out-of-range elements are NaN."""
    with np.errstate(all="ignore"):
        return _evaluate_node(expr, values)


def _evaluate_node(expr: Expr, values: ValueStore) -> np.ndarray:
    match expr:
        case Const(value):
            return value[None]
        case Ref() if expr.random_axes:
            return _gather_random_indices(expr, values)
        case Ref() | FlatAccess():
            return values.get_readonly(expr.name).take(expr.flat_indices, axis=1)
        case Take(arg, gather_indices):
            value = _evaluate_node(arg, values)
            return value.reshape(*value.shape[:2], -1).take(gather_indices, axis=2)
        case Call(function, args, shape):
            arg_values = [_evaluate_node(arg, values) for arg in args]
            if function.is_elementwise:
                arg_values = [value.reshape(value.shape + (1,) * (2 + len(shape) - value.ndim)) for value in arg_values]
            return np.asarray(function.evaluate_numpy(*arg_values), dtype=float)
        case LogDensity(distribution, value):
            return _evaluate_log_density(distribution, _evaluate_node(value, values), values)
        case LogMass(distribution):
            return distribution.family.compute_log_mass(
                *evaluate_bounds(distribution, values), *(_evaluate_node(arg, values) for arg in distribution.args)
            )


def _gather_random_indices(ref: Ref, values: ValueStore) -> np.ndarray:
    offset, valid_mask = np.zeros((1, 1), np.intp), np.ones((1, 1), bool)
    for axis in ref.random_axes:
        index = _evaluate_node(ref.indices[axis], values)
        in_range = (index >= 1) & (index <= ref.extents[axis])
        offset = offset + np.where(in_range, np.rint(index) - 1, 0).astype(np.intp) * ref.strides[axis]
        valid_mask = valid_mask & in_range
    core_axes = (...,) + (None,) * len(ref.shape)
    flat_indices = ref.flat_indices + offset[core_axes]
    array = values.get_readonly(ref.name)
    draw_indices = np.arange(len(array)).reshape(-1, *[1] * (flat_indices.ndim - 1))
    return np.where(valid_mask[core_axes], array[draw_indices, flat_indices], np.nan)


def evaluate_bounds(distribution: DistributionCall, values: ValueStore) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bound of `distribution`. An absent bound is infinite."""
    rank = 2 + len(distribution.family.out_dims)
    lower = np.full((1,) * rank, -np.inf) if distribution.lower is None else evaluate_expr(distribution.lower, values)
    upper = np.full((1,) * rank, np.inf) if distribution.upper is None else evaluate_expr(distribution.upper, values)
    return lower, upper


def _is_within_bounds(value: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return ((value >= lower) & (value <= upper)).all(axis=tuple(range(2, value.ndim)))


def _evaluate_log_density(distribution: DistributionCall, value: np.ndarray, values: ValueStore) -> np.ndarray:
    args = [_evaluate_node(arg, values) for arg in distribution.args]
    log_density = distribution.family.log_density(value, *args)
    if not distribution.is_bounded:
        return log_density
    lower, upper = evaluate_bounds(distribution, values)
    if distribution.is_normalized:
        log_density = log_density - distribution.family.compute_log_mass(lower, upper, *args)
    return np.where(_is_within_bounds(value, lower, upper) & ~np.isnan(log_density), log_density, -np.inf)


def draw_values(
    distribution: DistributionCall, row_count: int, values: ValueStore, rng: np.random.Generator
) -> np.ndarray:
    """Return an independent variate within the bounds for each draw and row: `(draw_count, row_count, *shape)`."""

    def broadcast_draws(value: np.ndarray) -> np.ndarray:
        return np.broadcast_to(value, (values.draw_count, row_count, *value.shape[2:]))

    args = [evaluate_expr(arg, values) for arg in distribution.args]
    if distribution.family.is_categorical:
        args[0] = np.where((args[0] < 0) & (args[0] > -WEIGHT_ROUNDING_TOLERANCE), 0, args[0])
    args = list(map(broadcast_draws, args))
    with np.errstate(all="ignore"):
        if not distribution.is_bounded:
            return distribution.family.draw_values(rng, *args)
        lower, upper = map(broadcast_draws, evaluate_bounds(distribution, values))
        if distribution.family.has_cdf:
            return distribution.family.draw_truncated(rng, lower, upper, *args)
        value = np.array(distribution.family.draw_values(rng, *args))
        for _ in range(MAX_REJECTION_ROUNDS):
            rejected_mask = ~_is_within_bounds(value, lower, upper)
            if not rejected_mask.any():
                break
            value[rejected_mask] = distribution.family.draw_values(rng, *(arg[rejected_mask] for arg in args))
        value[~_is_within_bounds(value, lower, upper)] = np.nan
        return value


def fold_node(expr: Expr, graph: Graph = _EMPTY_STORE.graph) -> Expr:
    """Fold `expr` to a constant if its children are constants and every element that it accesses is known."""
    if isinstance(expr, Const) or not all(isinstance(child, Const) for child in get_children(expr)):
        return expr
    is_access = isinstance(expr, Ref | FlatAccess)
    if isinstance(expr, Ref | FlatAccess) and expr.name not in graph.arrays:
        return expr
    value = evaluate_expr(expr, ValueStore(graph))[0]
    return expr if is_access and np.isnan(value).any() else Const(value, expr)


def fold_constants(expr: Expr, graph: Graph) -> Expr:
    """Return `expr` with every subexpression that depends only on known elements folded to a constant."""
    return fold_node(map_children(expr, lambda child: fold_constants(child, graph)), graph)


def build_call(name: str, *args: Expr) -> Expr:
    """Return a call of the function or operator `name`, folded if possible. `args` must match its signature."""
    function = library.find_function(name, len(args))
    assert function is not None, name
    if function.is_elementwise:
        shape = max((arg.shape for arg in args), key=len)
    elif name == "c":
        shape = (sum(prod(arg.shape) for arg in args),)
    else:
        pairs = zip(function.arg_dims, args, strict=True)
        sizes = {dim: size for dims, arg in pairs for dim, size in zip(dims, arg.shape, strict=True)}
        shape = tuple(sizes[dim] for dim in function.out_dims)
    return fold_node(Call(function, args, shape))


def compute_known_row_mask(expr: Expr, row_count: int, graph: Graph) -> np.ndarray:
    """Return a mask of the rows in which `expr` accesses only known elements."""
    known_mask = np.ones(row_count, bool)
    for access in collect_accesses(expr):
        value = evaluate_expr(access, ValueStore(graph))[0]
        known_mask &= ~np.isnan(value).reshape(len(value), -1).any(axis=1)
        if not known_mask.any():
            break
    return known_mask
