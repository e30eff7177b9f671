"""Updates a stage after `cut()`: carries its nodes to the conditional distribution given the new cut values.

That distribution can be thousands of its own standard deviations away, so the cut values move there in segments, as in
the tempered cut algorithm (Plummer, 2015). A segment is short enough if it changes the log density of a few draws by
nearly the same amount. The draws may be shifted along with it, by extrapolating the earlier segments. Where no segment
is short enough, as for an integer, the nodes recover by sweeps that find each node's mode and scale anew.
"""

import math

import numpy as np

from bugs2pymc.sampling.compound.bound_steps import BoundStage
from bugs2pymc.sampling.compound.driver import iterate_stage
from bugs2pymc.sampling.steps.interface import Kernel
from bugs2pymc.sampling.steps.primitives import Record, build_dtype, evaluate_log_density, evaluate_outputs, jittable
from bugs2pymc.sampling.steps.shared.lines import evaluate_on_line, fit_normal, slice_line

PROBE_COUNT = 4  # draws that test a segment; heuristic: cost against the chance of passing a long segment
# The range of the probes' changes in log density is about twice the distance moved, in standard deviations. Heuristic:
# a chain soon recovers from a distance of this many plus that of a typical draw from the mode.
MAX_SEGMENT_SDS = 2.0
MIN_SEGMENT_FRACTION = 1e-6  # of the path; heuristic: a shorter segment suggests a discontinuity
MIN_TREND_RANGES = 3.0  # heuristic: a smaller displacement, in ranges of the probes, is noise and is not extrapolated
SEGMENT_GROWTH_FACTOR, MAX_SEGMENT_COUNT = 4.0, 500  # heuristics; after that many, the remainder is one jump
MAX_UNCHECKED_SEGMENT_COUNT = 2  # heuristic: the burn-in of the stage covers this distance
# Heuristic: recovery ends after this many iterations without a higher log density.
RECOVERY_STALL_COUNT, MAX_RECOVERY_ITERATIONS = 10, 2000
SWEEP_STALL_COUNT = 3  # heuristic: the sweeps cost more than the iterations, so they end sooner
MIN_ASCENT_GAIN = 10.0  # in log density: a coordinate within 4.5 standard deviations of its mode stays

COPY_DTYPE = build_dtype("position_index output_index", "start stop")
# Rows of `vectors`, which follow the probes: means of the probes, and the slopes that they imply.
FIRST_MEAN_ROW, LAST_MEAN_ROW, FIRST_SLOPE_ROW = range(PROBE_COUNT, PROBE_COUNT + 3)
SLOPE_COUNT = 3  # zero, over the last segment, and over the entire path

# The stage's row, the steps, its copies, its position indices (the continuous ones first), and scratch arrays.
type Tables = tuple[np.ndarray, ...]


def build_transport_kernel(stage: BoundStage, stage_rows: np.ndarray, steps: np.ndarray) -> Kernel:
    """Return the kernel that updates `stage`, whose row of the stage table is `stage_rows[0]`."""
    copies = np.zeros(len(stage.copy_indices), COPY_DTYPE)
    copies["position_index"], copies["output_index"] = stage.copy_indices, stage.source_indices
    continuous_indices, integer_indices = np.empty((2, 0), np.intp)
    for step in stage.steps:
        indices = step.model.get_position_indices(step.assignment.changed_nodes)
        is_integer = step.model.domains["is_integer"][indices]
        continuous_indices = np.union1d(continuous_indices, indices[~is_integer])
        integer_indices = np.union1d(integer_indices, indices[is_integer])
    indices = np.concatenate([continuous_indices, integer_indices])
    stage_rows["continuous_count"] = len(continuous_indices)
    scratch = (np.zeros((FIRST_SLOPE_ROW + SLOPE_COUNT, len(indices))), np.zeros(PROBE_COUNT), np.ones((2, 1)))
    return Kernel(_update_cut_stage, np.zeros(stage.source_count), stage_rows, steps, copies, indices, *scratch)


@jittable
def _evaluate_full_density(state: Record, x: np.ndarray) -> float:
    state.log_density_entry = 0
    return evaluate_log_density(state, x)


@jittable
def _set_copies(x: np.ndarray, copies: np.ndarray, fraction: float, is_integer: bool) -> None:
    for copy in copies:
        value = copy.start + fraction * (copy.stop - copy.start) if fraction < 1.0 else copy.stop
        x[copy.position_index] = np.rint(value) if is_integer and copy.start != copy.stop else value


@jittable
def _has_unchanged_node(x: np.ndarray, tables: Tables, previous_values: np.ndarray) -> bool:
    """Return whether any continuous node still has its previous value."""
    has_unchanged_node = False
    for i in range(tables[0][0].continuous_count):
        has_unchanged_node |= x[tables[3][i]] == previous_values[i]
    return has_unchanged_node


@jittable
def _sweep_coordinates(state: Record, x: np.ndarray, tables: Tables, log_density: float) -> None:
    """Slice each continuous node on its current scale, starting from its conditional mode if that is far away."""
    stage_rows, _, _, indices, _, _, line_vectors = tables
    origin, direction = line_vectors[0], line_vectors[1]
    for i in range(stage_rows[0].continuous_count):
        origin[0], direction[0] = x[indices[i]], 1.0
        line = (indices[i : i + 1], origin, direction, len(origin))
        mode, sd, peak = fit_normal(state, x, line)
        if peak > log_density + MIN_ASCENT_GAIN:
            log_density = evaluate_on_line(state, x, line, mode)
            origin[0] += mode
        direction[0] = sd
        log_density = slice_line(state, x, line, log_density)


@jittable
def _reach_typical_set(state: Record, x: np.ndarray, tables: Tables) -> None:
    """Iterate from a position far from the typical set until the log density stops rising."""
    highest_log_density, stall_count = -math.inf, 0
    for _ in range(MAX_RECOVERY_ITERATIONS):
        if stall_count >= RECOVERY_STALL_COUNT or state.should_stop:
            break
        log_density = _evaluate_full_density(state, x)
        stall_count = 0 if log_density > highest_log_density else stall_count + 1
        highest_log_density = max(highest_log_density, log_density)
        if stall_count < SWEEP_STALL_COUNT:
            _sweep_coordinates(state, x, tables, log_density)
        iterate_stage(state, tables[0][0], tables[1], 1)


@jittable
def _draw_probes(state: Record, x: np.ndarray, tables: Tables) -> bool:
    """Draw the probes. Return whether they moved, and began at a typical log density."""
    stage_rows, steps, _, indices, vectors, log_densities, _ = tables
    initial_log_density = _evaluate_full_density(state, x)
    for probe in range(PROBE_COUNT):
        iterate_stage(state, stage_rows[0], steps, stage_rows[0].autocorrelation_time)
        log_densities[probe] = _evaluate_full_density(state, x)
        for i in range(len(indices)):
            vectors[probe, i] = x[indices[i]]
    gain = log_densities[PROBE_COUNT - 1] - initial_log_density
    return gain < MIN_ASCENT_GAIN + len(indices) and not _has_unchanged_node(x, tables, vectors[0])


@jittable
def _test_segment(state: Record, x: np.ndarray, tables: Tables, slope: np.ndarray, length: float) -> bool:
    """Return whether the copies in `x` are near enough for the probes, shifted by `slope * length`. Load the last."""
    _, _, _, indices, vectors, log_densities, _ = tables
    lowest_change, highest_change = math.inf, -math.inf
    for probe in range(PROBE_COUNT):
        for i in range(len(indices)):
            x[indices[i]] = vectors[probe, i] + slope[i] * length
        change = _evaluate_full_density(state, x) - log_densities[probe]
        if not math.isfinite(change):
            return False
        lowest_change, highest_change = min(lowest_change, change), max(highest_change, change)
    return highest_change - lowest_change < 2.0 * (MAX_SEGMENT_SDS + math.sqrt(len(indices)))


@jittable
def _update_slopes(tables: Tables, fraction: float, last_length: float) -> None:
    vectors = tables[4]
    for i in range(tables[0][0].continuous_count):
        mean, lowest, highest = 0.0, math.inf, -math.inf
        for probe in range(PROBE_COUNT):
            mean += vectors[probe, i] / PROBE_COUNT
            lowest, highest = min(lowest, vectors[probe, i]), max(highest, vectors[probe, i])
        if not fraction:
            vectors[FIRST_MEAN_ROW, i] = vectors[LAST_MEAN_ROW, i] = mean
        has_trend = abs(mean - vectors[FIRST_MEAN_ROW, i]) > MIN_TREND_RANGES * (highest - lowest)
        vectors[FIRST_SLOPE_ROW + 1, i] = (mean - vectors[LAST_MEAN_ROW, i]) / last_length if has_trend else 0.0
        vectors[FIRST_SLOPE_ROW + 2, i] = (mean - vectors[FIRST_MEAN_ROW, i]) / fraction if has_trend else 0.0
        vectors[LAST_MEAN_ROW, i] = mean


@jittable
def _follow_path(state: Record, x: np.ndarray, tables: Tables, is_integer: bool) -> None:
    """Move the copies from `start` to `stop`, beginning and ending with current probes."""
    _, _, copies, indices, vectors, _, _ = tables
    distance = 0.0
    for copy in copies:
        distance = max(distance, abs(copy.stop - copy.start))
    min_length = max(1.0 / distance, MIN_SEGMENT_FRACTION) if is_integer else MIN_SEGMENT_FRACTION
    fraction, length, segment_count = 0.0 if distance else 1.0, 1.0, 0
    while fraction < 1.0 and not state.should_stop:
        _update_slopes(tables, fraction, length)
        segment_count += 1
        if segment_count >= MAX_SEGMENT_COUNT:
            length = min_length = 1.0
        length, is_near = min(SEGMENT_GROWTH_FACTOR * length, 1.0 - fraction), False
        while True:
            _set_copies(x, copies, fraction + length, is_integer)
            for row in range(FIRST_SLOPE_ROW, FIRST_SLOPE_ROW + (SLOPE_COUNT if fraction else 1)):
                is_near = is_near or _test_segment(state, x, tables, vectors[row], length)
            if is_near or length <= min_length:
                break
            length = max(0.5 * length, min_length)
        fraction += length
        if not is_near:
            for i in range(len(indices)):
                x[indices[i]] = vectors[PROBE_COUNT - 1, i]
        # The test cannot see a drift into an exponential tail, so a path of several segments also ends with recovery.
        ends_long_path = fraction >= 1.0 and segment_count > MAX_UNCHECKED_SEGMENT_COUNT
        if ends_long_path or not (is_near and _draw_probes(state, x, tables)):
            _reach_typical_set(state, x, tables)
            _draw_probes(state, x, tables)
            if _evaluate_full_density(state, x) == -math.inf:
                segment_count = MAX_SEGMENT_COUNT  # the end of the path may still be possible


@jittable
def _update_cut_stage(state: Record, x: np.ndarray, sources: np.ndarray, *tables: np.ndarray) -> None:
    stage_rows, steps, copies, indices, vectors, _, _ = tables
    stage, flags = stage_rows[0], (state.diverging, state.hit_wall, state.is_transient)
    state.is_transient = False  # an unchecked leapfrog step could leave the path
    state.outputs_entry = stage.sources_entry
    evaluate_outputs(state, x, sources)
    has_changed = False
    for copy in copies:
        has_changed |= x[copy.position_index] != sources[copy.output_index]
    if has_changed:
        _draw_probes(state, x, tables)
        # First the real values, then all integers if the nodes allow that jump, else each integer in turn.
        for phase in range(-2, len(copies)):
            for k in range(len(copies)):
                copy = copies[k]
                copy.start, copy.stop = x[copy.position_index], sources[copy.output_index]
                is_integer = copy.start == np.rint(copy.start) and copy.stop == np.rint(copy.stop)
                if (is_integer and phase == -2) or (phase >= 0 and k != phase):
                    copy.stop = copy.start
            if phase == -1:
                _set_copies(x, copies, 1.0, True)
                is_possible = _evaluate_full_density(state, x) > -math.inf
                _set_copies(x, copies, 0.0, True)
                if not is_possible:
                    continue
            _follow_path(state, x, tables, phase > -2)
            if phase == -1:
                break
    state.diverging, state.hit_wall, state.is_transient = flags  # the path is burn-in
    for copy in copies:  # no path leads to a value that is not finite
        x[copy.position_index] = sources[copy.output_index]
    for i in range(len(indices)):
        vectors[0, i] = x[indices[i]]
    iterate_stage(state, stage, steps, stage.repeat_count)
    if has_changed and _has_unchanged_node(x, tables, vectors[0]):  # this draw still belongs to the previous cut values
        state.diverging, state.hit_wall = True, False
