"""Builds sums, products and maxima over axes."""

import math

import numpy as np

from bugs2pymc.native import evaluate, ir, layout, movement
from bugs2pymc.native.algebra import power
from bugs2pymc.native.ir import DATA, DIFFERENTIABLE, Node, make_scalar
from bugs2pymc.native.layout import Shape

MAX_UNROLLED_TERM_COUNT = 12  # heuristic: unrolling a linear predictor trades code size for loop fusion
MAX_HOISTED_FACTOR_COUNT = 8  # invariant factors hoisted out of one sum; a heuristic bound on the recursion depth


def reduce(kind: str, x: Node, axes: Shape | None = None, factor_limit: int = MAX_HOISTED_FACTOR_COUNT) -> Node:
    """Return the sum (`add`), product (`mul`) or `max` of `x` over `axes` (default: all)."""
    axes = tuple(range(len(x.shape))) if axes is None else axes
    kept_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept_axes)
    if not axes:
        return x
    if x.size == 0:
        return movement.broadcast_scalar(make_scalar(evaluate.REDUCTION_IDENTITIES[kind]), shape)
    if x.op == "broadcast":
        result = reduce(kind, x.args[0], tuple(k for k, axis in enumerate(x.attr) if axis in axes))
        repeat_count = math.prod(x.shape[axis] for axis in axes if axis not in x.attr)
        if kind != "max":
            result = result * repeat_count if kind == "add" else power(result, make_scalar(repeat_count))
        return movement.broadcast(result, shape, tuple(kept_axes.index(axis) for axis in x.attr if axis in kept_axes))
    if kind == "add" and x.op == "neg":
        return -reduce(kind, x.args[0], axes)
    if kind == "add" and x.op == "mul" and x.dependence == DIFFERENTIABLE and factor_limit:
        for factor, cofactor in (x.args, x.args[::-1]):
            if not factor.shape or (factor.op == "broadcast" and not set(factor.attr) & set(axes)):
                return movement.restrict_broadcast(factor, tuple(kept_axes)) * reduce(
                    kind, cofactor, axes, factor_limit - 1
                )
        if (
            len(axes) == 1
            and x.shape[axes[0]] <= MAX_UNROLLED_TERM_COUNT < max(shape, default=0)
            and _is_linear_predictor(x, axes)
        ):
            term_addresses = np.moveaxis(layout.compute_addresses(x.shape), axes[0], 0)
            return sum(
                (
                    movement.gather_static(x.args[0], addresses) * movement.gather_static(x.args[1], addresses)
                    for addresses in term_addresses
                ),
                make_scalar(0),
            )
    return ir.make_node("reduce", (x,), shape, (kind, axes))


def _is_linear_predictor(product: Node, axes: Shape) -> bool:
    """Return whether `product` is data times a coefficient vector. Unrolled, its sum fuses with the row loop."""
    data, coefficients = sorted(product.args, key=lambda factor: factor.dependence)
    return data.dependence <= DATA and coefficients.op == "broadcast" and coefficients.attr == axes
