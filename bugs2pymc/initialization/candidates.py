"""Generate a candidate initial value for each row of a statement, given its parents."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bugs2pymc.analysis.support import compute_row_support
from bugs2pymc.ir.editing import broadcast_rows
from bugs2pymc.ir.graph import Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.lazy_imports import special
from bugs2pymc.library import Distribution
from bugs2pymc.library.traits import FieldStructure
from bugs2pymc.patterns.normal_terms import get_field_structure

type SearchDirection = Literal["none", "up", "down", "increasing", "decreasing", "uniform"]

# Heuristic: a prior is vague if its log density is below the threshold at its center, and drops little at unit scale.
VAGUE_LOG_DENSITY_THRESHOLD = -1.5
MAX_VAGUE_LOG_DENSITY_DROP = 3.0
# Heuristic: an unbounded node is perturbed by at most max(1, |center| / this), however wide its prior.
UNBOUNDED_STEP_DIVISOR = 10
# Heuristic: at scale 1, a shift on the log or logit scale is at most 1.5 * log(2), which is about 1.
TRANSFORMED_SHIFT_FACTOR = 1.5
# Heuristic: the distance that an unbounded count moves at scale 1.
DISCRETE_STRIDE = 10
# Below 1, so that a simplex or a positive definite matrix stays interior even if the prior draw is degenerate.
MAX_INTERPOLATION_FRACTION = 0.9
# A draw from a field's prior takes an eigendecomposition: 10 ms at this size, and a second at 1,500 areas.
MAX_DRAWN_FIELD_SIZE = 300


@dataclass(frozen=True)
class Perturbation:
    """The `scale` (0: none; 1: the default dispersion) and `direction` of a candidate's offset from the center."""

    rng: np.random.Generator
    scale: float = 0.0
    direction: SearchDirection = "none"

    def draw_offsets(self, count: int) -> np.ndarray:
        """Draw `count` offsets in [-1, 1], signed or sorted according to `direction`."""
        noise = self.rng.uniform(-1, 1, count)
        match self.direction:
            case "up" | "down":
                return np.abs(noise) if self.direction == "up" else -np.abs(noise)
            case "increasing" | "decreasing":
                return np.sort(noise) if self.direction == "increasing" else -np.sort(noise)
        return noise


def generate_candidate(statement: Stochastic, values: ValueStore, perturbation: Perturbation) -> np.ndarray:
    family = statement.distribution.family
    args = [
        broadcast_rows(evaluate_expr(arg, values)[0], statement.iterations.row_count)
        for arg in statement.distribution.args
    ]
    with np.errstate(all="ignore"):
        if statement.target.shape:
            return _generate_vector_candidate(statement, args, perturbation)
        return (_generate_discrete_candidate if family.is_discrete else _generate_continuous_candidate)(
            family, args, *compute_row_support(statement, values), perturbation
        )


def _generate_continuous_candidate(
    family: Distribution, args: list[np.ndarray], lower: np.ndarray, upper: np.ndarray, perturbation: Perturbation
) -> np.ndarray:
    def is_interior(x: np.ndarray) -> np.ndarray:
        return (x > lower) & (x < upper)

    def offset_from_bound(step: np.ndarray | float, from_lower: np.ndarray) -> np.ndarray:
        step = np.fmin(step, (upper - lower) / 2)
        return np.where(from_lower, lower + step, upper - step)

    from_lower = np.abs(lower) <= np.abs(upper)
    unit_step = np.maximum(1, np.where(is_interior(np.zeros(1)), 1, np.minimum(np.abs(lower), np.abs(upper)) / 2))
    unit_scale_value = np.where((lower <= -1) & (upper >= 1), 0, offset_from_bound(unit_step, from_lower))
    center, step = unit_scale_value, unit_step
    if family.is_proper:
        typical_value, sd = family.mean(*args), np.sqrt(family.variance(*args))
        if not np.isfinite(typical_value).all():
            typical_value = np.where(np.isfinite(typical_value), typical_value, family.compute_typical_value(*args))
        typical_log_density = family.log_density(typical_value, *args)
        sd = np.where(np.isfinite(sd), sd, np.exp(-typical_log_density) / 2)
        is_vague = (typical_log_density < VAGUE_LOG_DENSITY_THRESHOLD) & (
            family.log_density(unit_scale_value, *args) > typical_log_density - MAX_VAGUE_LOG_DENSITY_DROP
        )
        # With unbounded support, the center is a value that the user chose, even for a vague prior.
        is_unbounded = np.isinf(lower) & np.isinf(upper)
        sd = np.where(is_unbounded, np.fmin(sd, np.maximum(1, np.abs(typical_value) / UNBOUNDED_STEP_DIVISOR)), sd)
        is_vague &= ~is_unbounded
        nearest_interior_value = np.where(
            is_interior(typical_value), typical_value, offset_from_bound(np.fmin(sd, unit_step), typical_value <= lower)
        )
        center, step = np.where(is_vague, unit_scale_value, nearest_interior_value), np.where(is_vague, unit_step, sd)
        # If the interval is empty, any number suffices to identify the infeasible node.
        center = np.where(lower < upper, center, typical_value)
    if not perturbation.scale:
        return center
    perturbed_value = _perturb_within_bounds(center, step, lower, upper, perturbation)
    return np.where(is_interior(perturbed_value), perturbed_value, center)


def _perturb_within_bounds(
    center: np.ndarray, step: np.ndarray, lower: np.ndarray, upper: np.ndarray, perturbation: Perturbation
) -> np.ndarray:
    """Offset `center` by about `step`, on a log or logit scale where needed to stay within `lower` and `upper`."""
    offsets = perturbation.draw_offsets(len(center))
    lower_distance, upper_distance, width = center - lower, upper - center, upper - lower

    def compute_shift(distance: np.ndarray) -> np.ndarray:
        return TRANSFORMED_SHIFT_FACTOR * np.log1p(perturbation.scale * np.minimum(step / distance, 1)) * offsets

    return np.select(
        [np.isfinite(width), np.isfinite(lower), np.isfinite(upper)],
        [
            lower
            + width
            * special.expit(
                special.logit(lower_distance / width) + compute_shift(lower_distance * upper_distance / width)
            ),
            lower + lower_distance * np.exp(compute_shift(lower_distance)),
            upper - upper_distance * np.exp(-compute_shift(upper_distance)),
        ],
        center + perturbation.scale * step * offsets,
    )


def _generate_discrete_candidate(
    family: Distribution, args: list[np.ndarray], lower: np.ndarray, upper: np.ndarray, perturbation: Perturbation
) -> np.ndarray:
    lower, upper = np.ceil(lower), np.floor(upper)
    typical_value = (
        family.draw_values(perturbation.rng, *args)
        if perturbation.scale and family.is_proper
        else family.compute_typical_value(*args)
    )
    value = np.where(lower <= upper, np.clip(typical_value, lower, upper), typical_value)
    if perturbation.direction == "none":
        return value
    stride = np.ceil(DISCRETE_STRIDE * perturbation.scale)
    low, high = np.where(np.isinf(lower), value - stride, lower), np.where(np.isinf(upper), value + stride, upper)
    candidate = {"up": high, "down": low}.get(
        perturbation.direction, np.floor(low + (high - low + 1) * (perturbation.draw_offsets(len(low)) + 1) / 2)
    )
    return np.where((lower <= upper) & np.isfinite(family.log_density(candidate, *args)), candidate, value)


def _generate_vector_candidate(statement: Stochastic, args: list[np.ndarray], perturbation: Perturbation) -> np.ndarray:
    """Interpolate from the center to a prior draw, which preserves a simplex, a zero sum or positive definiteness."""
    family = statement.distribution.family
    center = family.compute_typical_value(*args)
    if not perturbation.scale:
        return center
    if center.shape[-1] > MAX_DRAWN_FIELD_SIZE and (field := get_field_structure(statement.distribution)):
        return center + perturbation.scale * _draw_field_noise(field, center.shape, perturbation.rng)
    prior_draw = family.draw_values(perturbation.rng, *args)
    if family.is_discrete:
        return prior_draw
    displacement = np.nan_to_num(prior_draw - center)
    if family.is_proper and not family.has_unconstrained_elements:
        return center + displacement * min(perturbation.scale / 2, MAX_INTERPOLATION_FRACTION)
    max_displacement = np.abs(displacement).max(axis=tuple(range(1, displacement.ndim)), keepdims=True)
    return center + displacement * perturbation.scale / np.maximum(max_displacement, 1)


def _draw_field_noise(field: FieldStructure, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw independent noise of about unit range, which sums to 0 wherever `field` does."""
    noise = rng.uniform(-0.5, 0.5, shape)
    if (labels := field.component_labels) is not None:
        for row in noise.reshape(-1, len(labels)):
            row -= (np.bincount(labels, row) / np.bincount(labels))[labels]
    return noise
