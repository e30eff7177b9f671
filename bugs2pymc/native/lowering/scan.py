"""Lowers a `Scan` with a known iteration count: short scans are unrolled, long ones become a `loop` node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan

from bugs2pymc.native import ir, summation, tensor
from bugs2pymc.native.layout import squeeze_shape
from bugs2pymc.native.lowering.translator import Translator, UnsupportedOpError, register_rule
from bugs2pymc.native.tensor import Tensor

MAX_UNROLLED_OP_COUNT = 600  # iterations times body operations; heuristic: trades compile time for loop overhead

type History = list[Tensor]  # the values of one output so far


@register_rule(Scan)
def _lower_scan(op: Any, translator: Translator, node: Apply, *args: Any) -> list[Tensor]:
    info, iteration_count = op.info, translator.evaluate_integers(args[0])
    if info.as_while or info.n_mit_mot or info.n_untraced_sit_sot or not iteration_count:
        raise UnsupportedOpError
    buffers = [*op.outer_mitsot(args), *op.outer_sitsot(args)]
    initial_histories = [
        [buffer[k] for k in range(-min(lags))] for buffer, lags in zip(buffers, _get_taps(op), strict=True)
    ]
    sequences: list[Tensor] = [x[:iteration_count] for x in op.outer_seqs(args)]
    invariants = op.outer_non_seqs(args)
    if iteration_count * len(op.fgraph.apply_nodes) > MAX_UNROLLED_OP_COUNT:
        return _lower_as_loop(op, translator, iteration_count, sequences, initial_histories, invariants)

    # With the index sequences made constant, each iteration reads earlier results directly.
    sequences = [
        tensor.make_constant(translator.evaluate_static(x))
        if variable.dtype.startswith("int") and x.node.dependence <= ir.DATA
        else x
        for variable, x in zip(op.outer_seqs(node.inputs), sequences, strict=True)
    ]
    histories = initial_histories + [[] for _ in range(info.n_nit_sot)]
    for iteration in range(iteration_count):
        results = _lower_iteration(op, translator, [x[iteration] for x in sequences], initial_histories, invariants)
        for history, result in zip(histories, results, strict=True):
            history.append(result)
    return [tensor.stack(history) for history in histories]


def _get_taps(op: Any) -> Sequence[Sequence[int]]:
    return op.info.mit_sot_in_slices + op.info.sit_sot_in_slices


def _lower_iteration(
    op: Any,
    translator: Translator,
    sequence_items: Sequence[Tensor],
    histories: Sequence[History],
    invariants: Sequence[Tensor],
) -> list[Tensor]:
    lagged_values = [history[lag] for history, lags in zip(histories, _get_taps(op), strict=True) for lag in lags]
    return translator.inline_graph(op.inner_inputs, op.inner_outputs, [*sequence_items, *lagged_values, *invariants])


def _lower_as_loop(
    op: Any,
    translator: Translator,
    iteration_count: int,
    sequences: Sequence[Tensor],
    initial_histories: Sequence[History],
    invariants: Sequence[Tensor],
) -> list[Tensor]:
    leaves: list[ir.Node] = []
    saved_state = translator.checks, translator.data_inputs
    translator.checks, translator.data_inputs = [], set()

    def add_parameter(shape: tuple[int, ...], dependence: int) -> Tensor:
        offset, size = sum(leaf.size for leaf in leaves), int(np.prod(shape))
        leaves.append(
            ir.make_leaf(
                "input", squeeze_shape((size,)), offset, max(dependence, ir.PIECEWISE_CONSTANT), is_finite=False
            )
        )
        if dependence <= ir.DATA:
            translator.data_inputs.add(leaves[-1])
        return tensor.from_flat(leaves[-1], shape)

    sequence_items = [add_parameter(x.shape[1:], x.node.dependence) for x in sequences]
    states = [[add_parameter(x.shape, ir.DIFFERENTIABLE) for x in history] for history in initial_histories]
    invariant_args = [x for x in invariants if x.node.dependence > ir.CONSTANT]
    inner_invariants = [
        add_parameter(x.shape, x.node.dependence) if x.node.dependence > ir.CONSTANT else x for x in invariants
    ]
    results = _lower_iteration(op, translator, sequence_items, states, inner_invariants)
    is_valid = Tensor(summation.combine_checks(translator.checks), ())
    translator.checks, translator.data_inputs = saved_state

    # An iteration outputs the next states (each history shifted by 1), then the other results.
    next_states = [x for history, result in zip(states, results, strict=False) for x in (*history[1:], result)]
    body = ir.LoopBody(
        iteration_count,
        False,
        len(sequence_items),
        len(next_states),
        tuple(leaves),
        tuple(x.flat for x in (*next_states, *results[len(states) :], is_valid)),
    )
    loop_args = [*sequences, *(x for history in initial_histories for x in history), *invariant_args]
    columns = tensor.split_loop_results(ir.make_node("loop", tuple(x.flat for x in loop_args), body.shape, body), body)
    translator.checks.append(columns.pop().node)
    newest_state_indices = np.cumsum([len(history) for history in initial_histories], dtype=int) - 1
    output_columns = [*(columns[k] for k in newest_state_indices), *columns[len(next_states) :]]
    outputs = [
        column.reshape(iteration_count, *result.shape) for column, result in zip(output_columns, results, strict=True)
    ]
    state_outputs = [
        tensor.concatenate([tensor.stack(history), output])
        for history, output in zip(initial_histories, outputs, strict=False)
    ]
    return state_outputs + outputs[len(initial_histories) :]
