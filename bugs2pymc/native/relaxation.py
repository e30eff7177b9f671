"""The density of a model with dequantized counts: exact in value, with the gradient of a smooth surrogate.

Leapfrog steps are reversible and preserve volume under any force, so NUTS stays exact if its weights are exact.
Each real coordinate is its count plus an offset in (-1/2, 1/2). Any normalized density of the offsets given the counts
leaves the posterior unchanged. Ours is proportional to exp(slope * offset), with the slope of the log density at the
counts, so the exact density differs from the surrogate only in second order.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from bugs2pymc.native import derivatives, ir, reductions
from bugs2pymc.native.algebra import apply_op, log, where
from bugs2pymc.native.ir import Node
from bugs2pymc.native.program import IS_EXACT_KEY

MAX_SLOPE = 12.0  # that of a Poisson count with a mean of 1e-5; a steeper one would confine the offset to a sliver
FORCED_ZERO_SLOPE = -2.0  # for a count that can only be 0; about the surrogate's slope there
MIN_SLOPE_MAGNITUDE = 1e-8  # avoids 0 / 0 in the normalizing constant, with an error below the rounding error
# Subtracted from the surrogate, which also stands in where the counts are impossible. No draw moves there, as exp(-200)
# is far below the resolution of a uniform variate, but a trajectory passes through: nutpie stops at an error of 1000.
SURROGATE_PENALTY = 200.0


@dataclass
class Reading:
    """How the operations of `runtime/relaxation.py` are lowered, and the counts that they have produced."""

    is_exact: bool
    offsets: dict[Node, Node] = field(default_factory=dict)  # by the node of the rounded counts


_current_reading: ContextVar[Reading] = ContextVar("current_reading")


@contextmanager
def use_reading(is_exact: bool) -> Iterator[Reading]:
    token = _current_reading.set(reading := Reading(is_exact))
    try:
        yield reading
    finally:
        _current_reading.reset(token)


def select_exact(exact: Node, surrogate: Node) -> Node:
    return exact if _current_reading.get().is_exact else surrogate


def dequantize(x: Node) -> Node:
    if not (reading := _current_reading.get()).is_exact:
        return x
    counts = apply_op("floor", x + 0.5)
    # The copy is a differentiable node that passes no adjoint on, so its own adjoint is the slope.
    differentiable_counts = ir.make_node("copy", (counts,), counts.shape)
    differentiable_counts.dependence = ir.DIFFERENTIABLE
    reading.offsets[differentiable_counts] = x - counts
    return differentiable_counts


def build_density_outputs(
    exact: tuple[Node, Node], surrogate: tuple[Node, Node], offsets: dict[Node, Node], inputs: list[Node]
) -> list[Node]:
    """Return the gradient nodes and the log density, from each reading's sum of terms and validity.

    Where the surrogate is not finite the force is 0, so that no possible point is excluded.
    """
    (exact_total, is_exact_valid), (surrogate_total, is_surrogate_valid) = exact, surrogate
    surrogate_value = where(is_surrogate_valid, surrogate_total - SURROGATE_PENALTY, -math.inf)
    exact_value = where(
        is_exact_valid & (exact_total > -math.inf),
        exact_total + _build_offset_density(exact_total, offsets),
        surrogate_value,
    )
    forces = [_replace_nonfinite(segment, 0.0) for segment in derivatives.build_gradient(surrogate_total, inputs)]
    return [*forces, where(ir.make_leaf("data", (), IS_EXACT_KEY, ir.DATA), exact_value, surrogate_value)]


def _build_offset_density(exact_total: Node, offsets: dict[Node, Node]) -> Node:
    """Return the log density of all offsets, given the counts and the other coordinates."""
    log_density = ir.make_scalar(0)
    for raw_slope, offset in zip(derivatives.build_gradient(exact_total, list(offsets)), offsets.values(), strict=True):
        slope = _replace_nonfinite(raw_slope, FORCED_ZERO_SLOPE)
        slope = apply_op("min", apply_op("max", slope, -MAX_SLOPE), MAX_SLOPE)
        magnitude = apply_op("max", abs(slope), MIN_SLOPE_MAGNITUDE)
        log_normalizer = 0.5 * magnitude + log(apply_op("one_minus_exp", -magnitude) / magnitude)
        log_density += reductions.reduce("add", slope * offset - log_normalizer)
    return log_density


def _replace_nonfinite(x: Node, replacement: float) -> Node:
    return where(abs(x) < math.inf, x, replacement)
