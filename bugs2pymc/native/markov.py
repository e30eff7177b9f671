"""Code generation for the forward-backward algorithm and for backward sampling, on the tables of `library.markov`.

The algorithm runs on probabilities, so a step costs multiplications and no `exp`. Weights below MIN_WEIGHT are raised
to it, which avoids subnormal numbers and makes the result an upper bound. The backward pass bounds the error of that.
If the error may be visible, the same algorithm runs again on logarithms.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from bugs2pymc.library.markov import StepColumn, TableColumn
from bugs2pymc.native import jit, vecmath
from bugs2pymc.native.llvm import Number, Value, Variable, call_subroutine
from bugs2pymc.native.memory import round_up_to_block

MIN_WEIGHT = 1e-100  # a product of three such weights is still a normal number
# The relative error is about MIN_WEIGHT times the sum of the scaled backward weights, so this keeps it below rounding.
MAX_BACKWARD_WEIGHT = 1e80
LOG_ZERO = -1e100  # finite, so that differences are never NaN
MAX_BLOCK_VECTORS = 8  # leaves half of 16 registers for temporaries
BLOCK_OVERHEAD_VECTORS = 2  # heuristic: the loop around a block costs as much as this many vectors


class ChainSizes(NamedTuple):
    """The compile-time sizes of a call."""

    weight_count: int
    table_count: int
    step_count: int
    max_state_count: int
    block_vector_count: int  # states are processed in blocks of this many vectors

    @staticmethod
    def from_tables(tables: np.ndarray, steps: np.ndarray) -> "ChainSizes":
        vector_counts = -(-steps[:, StepColumn.SIZE] // jit.get_lane_count())
        block_vector_count = min(
            range(1, MAX_BLOCK_VECTORS + 1),
            key=lambda count: -(-vector_counts // count).sum() * (count + BLOCK_OVERHEAD_VECTORS),
        )
        weight_count, max_state_count = tables[:, TableColumn.SIZE].sum(), steps[:, StepColumn.SIZE].max()
        return ChainSizes(int(weight_count), len(tables), len(steps), int(max_state_count), block_vector_count)

    @property
    def block_width(self) -> int:
        return self.block_vector_count * jit.get_lane_count()

    @property
    def row_width(self) -> int:
        """The doubles that hold a vector over the states of one step."""
        return -(-self.max_state_count // self.block_width) * self.block_width

    @property
    def buffer_sizes(self) -> list[int]:
        """The sizes of two gradients, weights, filtered probabilities, normalizers and three vectors over states."""
        padded_count, row_width = round_up_to_block(self.weight_count + 2 * self.block_width), self.row_width
        scale_count = round_up_to_block(self.step_count + self.block_width)
        return [*[padded_count] * 3, self.step_count * row_width, scale_count, *[row_width] * 3]


class _Probabilities:
    """Arithmetic on weights."""

    zero, one, floor = 0.0, 1.0, MIN_WEIGHT
    add: Callable[..., Value] = staticmethod(Value.__add__)
    multiply: Callable[..., Value] = staticmethod(Value.__mul__)
    divide: Callable[..., Value] = staticmethod(Value.__truediv__)
    from_log: Callable[..., Value] = staticmethod(vecmath.exp)
    to_log: Callable[..., Value] = staticmethod(partial(call_subroutine, vecmath.log))
    from_linear: Callable[..., Value] = staticmethod(lambda x: x)
    to_linear: Callable[..., Value] = staticmethod(lambda x: x)
    multiply_add: Callable[..., Value] = staticmethod(Value.fma)


def add_logarithms(a: Value, b: Value) -> Value:
    return _maximum(a, b) + _Probabilities.to_log(1 + call_subroutine(vecmath.exp, -abs(a - b)))


class _Logarithms(_Probabilities):
    """The same arithmetic on the logarithms of weights."""

    zero, one, floor = LOG_ZERO, 0.0, LOG_ZERO
    add = staticmethod(partial(call_subroutine, add_logarithms))
    multiply = staticmethod(Value.__add__)
    divide = staticmethod(Value.__sub__)
    from_log = to_log = staticmethod(lambda x: x)
    from_linear = staticmethod(_Probabilities.to_log)
    to_linear = staticmethod(partial(call_subroutine, vecmath.exp))
    multiply_add = staticmethod(lambda a, b, c: call_subroutine(add_logarithms, a + b, c))


def _maximum(a: Value, b: Number) -> Value:
    """Return the larger, or `b` if `a` is NaN."""
    return (a > b).select(a, b)


def _load_integer(table: Value, index: Number) -> Value:
    return table[index].cast("fptosi", "i64")


class _Step:
    def __init__(self, steps: Value, index: Value) -> None:
        self.index, self.row = index, steps + index * len(StepColumn)
        self.emission_start, self.size, self.matrix_start, self.matrix_stride, self.previous_size = (
            _load_integer(self.row, int(column)) for column in list(StepColumn)[: StepColumn.MULTIPLICITY]
        )
        self.is_start = self.previous_size.compare_equal(1)


class ChainEmitter:
    """Emits the algorithm. `memory` starts with the result: the gradient for `log_weights`, then the log likelihood."""

    def __init__(
        self,
        sizes: ChainSizes,
        memory: Value,
        log_weights: Value,
        tables: Value,
        steps: Value,
        *,
        has_gradient: bool = True,
    ) -> None:
        self.has_gradient = has_gradient
        self.sizes, self.log_weights, self.tables, self.steps = sizes, log_weights, tables, steps
        self.function, self.lanes = memory.function, jit.get_lane_count()
        (
            self.gradient,
            self.odd_gradient,
            self.weights,
            self.filtered,
            self.normalizers,
            self.beta,
            self.next_beta,
            self.ones,
        ) = (memory + int(offset) for offset in np.cumsum([0, *sizes.buffer_sizes[:-1]]))
        self.math: type[_Probabilities] = _Probabilities

    def emit_log_likelihood(
        self, marginals: Value | None = None, emit_sequel: Callable[[], None] | None = None
    ) -> None:
        """Also store each step's `marginals` in a row of `sizes.row_width`. `emit_sequel` follows the accepted pass."""
        is_exact = self._emit_passes(marginals)
        with self.function.emit_if_else(is_exact) as start_else:
            if emit_sequel:
                emit_sequel()
            start_else()
            self.math = _Logarithms
            self._emit_passes(marginals)
            if emit_sequel:
                emit_sequel()

    def emit_backward_sampling(self, states: Value, step_indices: Value, uniforms: Value, count: Value) -> None:
        function, math_ = self.function, self.math
        column, column_stride = Variable(self.ones), Variable(function.to_value(0))
        with function.emit_for(0, count) as reversed_index:
            index = count - 1 - reversed_index
            step = _Step(self.steps, _load_integer(step_indices, index))
            alpha, total = self._get_filtered(step), Variable(function.make_constant(math_.zero))
            with function.emit_for(0, step.size) as k:
                total.store(math_.multiply_add(alpha[k], column.load()[k * column_stride.load()], total.load()))
                self.beta[k] = total.load()
            threshold = math_.multiply(total.load(), math_.from_linear(uniforms[index]))
            state = Variable(function.to_value(0))
            with function.emit_for(0, step.size - 1) as k:
                state.store(state.load() + (self.beta[k] <= threshold).cast("zext", "i64"))
            states[index] = state.load().cast("sitofp", "double")
            column.store(step.is_start.select(self.ones, self.weights + step.matrix_start + state.load()))
            column_stride.store(step.is_start.select(0, step.matrix_stride))

    def _emit_passes(self, marginals: Value | None) -> Value:
        """Emit both passes, and return whether the error from MIN_WEIGHT is negligible."""
        function, math_, sizes = self.function, self.math, self.sizes
        log_likelihood = Variable(self._emit_weights())
        if self.has_gradient:
            self._fill(self.gradient, 2 * sizes.buffer_sizes[0], math_.zero)
        self._fill(self.ones, sizes.row_width, math_.one)
        with function.emit_for(0, sizes.step_count) as index:
            self._emit_forward_step(_Step(self.steps, index))
        with function.emit_for(0, sizes.step_count, self.lanes) as start:
            self.next_beta.store(math_.to_log(self._load(self.normalizers + start)))
            remaining_count = sizes.step_count - start
            with function.emit_for(0, (remaining_count < self.lanes).select(remaining_count, self.lanes)) as k:
                multiplicity = self.steps[(start + k) * len(StepColumn) + int(StepColumn.MULTIPLICITY)]
                log_likelihood.store(self.next_beta[k].fma(-multiplicity, log_likelihood.load()))
        beta, spare, beta_sum = Variable(self.ones), Variable(self.beta), Variable(self._splat(0.0))
        with function.emit_for(0, sizes.step_count) as reversed_index:
            step = _Step(self.steps, sizes.step_count - 1 - reversed_index)
            self._emit_backward_step(step, beta.load(), spare.load(), beta_sum, marginals)
            beta.store(step.is_start.select(self.ones, spare.load()))
            spare.store(spare.load().compare_equal(self.beta).select(self.next_beta, self.beta))
        if self.has_gradient:
            self._emit_gradient()
        total = log_likelihood.load()
        self.gradient[sizes.weight_count] = (total < LOG_ZERO / 2).select(-math.inf, total)
        return beta_sum.load().reduce_lanes(Value.__add__) < MAX_BACKWARD_WEIGHT

    def _emit_gradient(self) -> None:
        """Store the expected number of uses of each weight, which is the derivative for its logarithm."""
        function, math_, sizes = self.function, self.math, self.sizes
        with function.emit_for(0, sizes.weight_count, self.lanes) as k:
            weights = self._load(self.weights + k)
            gradient = math_.add(self._load(self.gradient + k), self._load(self.odd_gradient + k))
            counts = math_.to_linear(math_.multiply(gradient, weights))
            self.gradient[k] = (weights > math_.floor).select(counts, 0)

    def _emit_weights(self) -> Value:
        """Store the weights, scaled to a maximum of 1 in each table. Return the log of the steps' total scale."""
        function, lanes = self.function, self.lanes
        log_scale, start = Variable(function.make_constant(0)), Variable(function.to_value(0))
        with function.emit_for(0, self.sizes.table_count) as index:
            row, source = self.tables + index * len(TableColumn), self.log_weights + start.load()
            size, maximum = _load_integer(row, int(TableColumn.SIZE)), Variable(self._splat(LOG_ZERO))
            with function.emit_for(0, size, lanes) as k:
                values = self._build_mask(size - k).select(self._load(source + k), LOG_ZERO)
                maximum.store(_maximum(values, maximum.load()))
            shift = maximum.load().reduce_lanes(_maximum)
            with function.emit_for(0, size, lanes) as k:
                self.weights[start.load() + k] = self._load(source + k) - shift.splat(lanes)
            log_scale.store(shift.fma(row[int(TableColumn.MULTIPLICITY)], log_scale.load()))
            start.store(start.load() + size)
        self._fill(self.weights + self.sizes.weight_count, 2 * self.sizes.block_width, 0.0)
        with function.emit_for(0, self.sizes.weight_count, lanes) as k:
            weights = self._load(self.weights + k)
            self.weights[k] = _maximum(self.math.from_log(weights), self.math.floor)
        return log_scale.load()

    def _emit_forward_step(self, step: _Step) -> None:
        """Store weights that the next step normalizes, so that their sum is not on the critical path."""
        math_, alpha, previous_alpha = self.math, self._get_filtered(step), self._get_previous_filtered(step)
        total, normalizer = Variable(self._splat(math_.zero)), self._get_previous_normalizer(step).splat(self.lanes)
        with self._emit_blocks(step) as offsets:
            sums = [Variable(self._splat(math_.zero)) for _ in offsets]
            with self._emit_matrix_rows(step, offsets[0]) as (row_index, matrix_indices):
                factor = previous_alpha[row_index].splat(self.lanes)
                for vector_sum, weight_index in zip(sums, matrix_indices, strict=True):
                    weights = self._load(self.weights + weight_index)
                    vector_sum.store(math_.multiply_add(weights, factor, vector_sum.load()))
            for vector_sum, offset in zip(sums, offsets, strict=True):
                emissions = math_.multiply(self._load(self.weights + step.emission_start + offset), normalizer)
                alpha[offset] = joint = _maximum(math_.multiply(vector_sum.load(), emissions), math_.floor)
                total.store(math_.add(total.load(), self._build_mask(step.size - offset).select(joint, math_.zero)))
        scale = total.load().reduce_lanes(math_.add)
        self.normalizers[step.index] = math_.divide(scale.coerce_operand(math_.one), scale)

    def _emit_backward_step(
        self, step: _Step, beta: Value, previous_beta: Value, beta_sum: Variable, marginals: Value | None
    ) -> None:
        """Add to the gradient, which is divided by the weights until the end, and compute `previous_beta`."""
        math_, alpha, previous_alpha = self.math, self._get_filtered(step), self._get_previous_filtered(step)
        normalizer = self.normalizers[step.index].splat(self.lanes)
        multiplicity = math_.from_linear(step.row[int(StepColumn.MULTIPLICITY)])
        row_weight = math_.multiply(multiplicity, self._get_previous_normalizer(step))
        with self._emit_blocks(step) as offsets:
            messages = []
            for offset in offsets:
                emission_index = step.emission_start + offset
                mask, emissions = self._build_mask(step.size - offset), self._load(self.weights + emission_index)
                scaled_beta = mask.select(math_.multiply(self._load(beta + offset), normalizer), math_.zero)
                posterior = math_.multiply(self._load(alpha + offset), scaled_beta)
                if marginals:
                    marginals[step.index * self.sizes.row_width + offset] = math_.to_linear(posterior)
                self._accumulate(
                    step.index, emission_index, math_.divide(posterior, emissions), multiplicity.splat(self.lanes)
                )
                beta_sum.store(beta_sum.load() + scaled_beta)
                messages.append(math_.multiply(scaled_beta, emissions))
            is_first_block = offsets[0].compare_equal(0)
            with self._emit_matrix_rows(step, offsets[0]) as (row_index, matrix_indices):
                factor = math_.multiply(previous_alpha[row_index], row_weight).splat(self.lanes)
                row_sum = None
                for message, weight_index in zip(messages, matrix_indices, strict=True):
                    weights = self._load(self.weights + weight_index)
                    row_sum = (
                        math_.multiply_add(weights, message, row_sum) if row_sum else math_.multiply(weights, message)
                    )
                    self._accumulate(row_index, weight_index, message, factor)
                assert row_sum
                total = row_sum.reduce_lanes(math_.add)
                if self.sizes.row_width > self.sizes.block_width:
                    total = math_.add(total, is_first_block.select(math_.zero, previous_beta[row_index]))
                previous_beta[row_index] = total

    def _accumulate(self, row_index: Value, weight_index: Value, a: Value, b: Value) -> None:
        """Alternate between two gradients: a load stalls if it overlaps the padding that the last row stored."""
        if self.has_gradient:
            target = self.gradient + ((row_index & 1) * self.sizes.buffer_sizes[0] + weight_index)
            target.store(self.math.multiply_add(a, b, self._load(target)))

    @contextmanager
    def _emit_blocks(self, step: _Step) -> Iterator[list[Value]]:
        """Loop over the blocks of the states of `step`. Yield the first state of each vector in the block."""
        width = self.sizes.block_width
        with self.function.emit_for(0, step.size if self.sizes.row_width > width else width, width) as start:
            yield [start + offset for offset in range(0, width, self.lanes)]

    @contextmanager
    def _emit_matrix_rows(self, step: _Step, column: Value) -> Iterator[tuple[Value, list[Value]]]:
        """Loop over the previous states. Yield the state, and the weight index of each vector of its block."""
        start = Variable(step.matrix_start + column)
        with self.function.emit_for(0, step.previous_size) as row_index:
            yield row_index, [start.load() + offset for offset in range(0, self.sizes.block_width, self.lanes)]
            start.store(start.load() + step.matrix_stride)

    def _get_filtered(self, step: _Step) -> Value:
        return self.filtered + step.index * self.sizes.row_width

    def _get_previous_filtered(self, step: _Step) -> Value:
        return step.is_start.select(self.ones, self._get_filtered(step) + -self.sizes.row_width)

    def _get_previous_normalizer(self, step: _Step) -> Value:
        return step.is_start.select(self.ones, self.normalizers + step.index + -1).load()

    def _build_mask(self, count: Value) -> Value:
        """Return which lanes are among the first `count`."""
        lane_indices = self.function.make_index_vector(range(self.lanes)).cast("sext", "i64")
        return lane_indices < count.splat(self.lanes)

    def _fill(self, target: Value, count: int, value: float) -> None:
        with self.function.emit_for(0, count, self.lanes) as k:
            target[k] = self._splat(value)

    def _load(self, pointer: Value) -> Value:
        return pointer.load(lanes=self.lanes)

    def _splat(self, value: float) -> Value:
        return self.function.make_constant(value, lanes=self.lanes)
