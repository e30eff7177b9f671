"""Reverse-mode differentiation.

Adjoints are multiplied with `mul`, which defines 0 * x as 0 for every x. An untaken branch or a state with
probability 0 therefore cannot propagate infinities or NaN into the gradient.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from bugs2pymc.native import evaluate, ir, layout, movement, reductions, spd, tensor
from bugs2pymc.native.algebra import apply_op, call_external, equal, exp, log, where
from bugs2pymc.native.ir import DIFFERENTIABLE, Node, Operand
from bugs2pymc.native.tensor import Tensor, from_flat

RELATIVE_STEP_SIZE = 6e-6  # the cube root of the machine epsilon suits central differences
MIN_STEP_SCALE = 1e-2  # heuristic: near 0, trades truncation error for cancellation in the difference
SQRT_TWO_PI = math.sqrt(2 * math.pi)
HALF_SQRT_PI = math.sqrt(math.pi) / 2


def _build_gamma_density(a: Node, x: Node) -> Node:
    return exp((a - 1) * log(x) - x - apply_op("lgamma", a))


def _build_beta_density(a: Node, b: Node, x: Node) -> Node:
    log_beta = apply_op("lgamma", a) + apply_op("lgamma", b) - apply_op("lgamma", a + b)
    return exp((a - 1) * log(x) + (b - 1) * apply_op("log1p", -x) - log_beta)


# The derivative in the last argument, from the result `y` and the arguments. All others use central differences.
DERIVATIVES: dict[str, Callable[..., Operand]] = {
    "neg": lambda y, x: -1,
    "copy": lambda y, x: 1,
    "abs": lambda y, x: (x > 0) - (x < 0),
    "sqrt": lambda y, x: 0.5 * (1 / y),
    "exp": lambda y, x: y,
    "one_minus_exp": lambda y, x: -exp(x),
    "log": lambda y, x: 1 / x,
    "log1p": lambda y, x: 1 / (1 + x),
    "sigmoid": lambda y, x: y * apply_op("sigmoid", -x),
    "log_sigmoid": lambda y, x: apply_op("sigmoid", -x),
    "ndtr": lambda y, x: _build_normal_kernel(x) * (1 / SQRT_TWO_PI),
    "log_ndtr": lambda y, x: (
        where(x < 0, 1, _build_normal_kernel(x)) / _build_ndtr_or_scaled_tail(x) * (1 / SQRT_TWO_PI)
    ),
    "erfcx": lambda y, x: 2 * x * y - 1 / HALF_SQRT_PI,
    "lgamma": lambda y, x: apply_op("digamma", x),
    "sin": lambda y, x: call_external("cos", x),
    "cos": lambda y, x: -call_external("sin", x),
    "tan": lambda y, x: 1 + y * y,
    "asin": lambda y, x: 1 / apply_op("sqrt", 1 - x * x),
    "acos": lambda y, x: -1 / apply_op("sqrt", 1 - x * x),
    "atan": lambda y, x: 1 / (1 + x * x),
    "sinh": lambda y, x: call_external("cosh", x),
    "cosh": lambda y, x: call_external("sinh", x),
    "tanh": lambda y, x: 1 - y * y,
    "asinh": lambda y, x: 1 / apply_op("sqrt", x * x + 1),
    "acosh": lambda y, x: 1 / apply_op("sqrt", x * x - 1),
    "atanh": lambda y, x: 1 / (1 - x * x),
    "erf": lambda y, x: exp(-(x * x)) / HALF_SQRT_PI,
    "erfinv": lambda y, x: exp(y * y) * HALF_SQRT_PI,
    "erfcinv": lambda y, x: exp(y * y) * -HALF_SQRT_PI,
    "gamma": lambda y, x: y * apply_op("digamma", x),
    "gammainc": lambda y, a, x: _build_gamma_density(a, x),
    "gammaincc": lambda y, a, x: -_build_gamma_density(a, x),
    "gammaincinv": lambda y, a, q: 1 / _build_gamma_density(a, y),
    "gammainccinv": lambda y, a, q: -1 / _build_gamma_density(a, y),
    "betainc": lambda y, a, b, x: _build_beta_density(a, b, x),
    "betaincinv": lambda y, a, b, q: 1 / _build_beta_density(a, b, y),
}


def _build_exp_neg_abs(x: Node) -> Node:
    return ir.make_node("exp", (-abs(x),), x.shape)


def _build_normal_kernel(x: Node) -> Node:
    return exp(-0.5 * (abs(x) * abs(x)))


def _build_scaled_tail(x: Node) -> Node:
    """Return the standard normal tail probability beyond `|x|`, divided by `exp(-x**2 / 2)`."""
    return 0.5 * apply_op("erfcx_positive", abs(x) * math.sqrt(0.5))


def _build_normal_tail(x: Node) -> Node:
    return apply_op("times", _build_scaled_tail(x), _build_normal_kernel(x))


def _expand_sigmoid(x: Node) -> Node:
    return apply_op(
        "times",
        where(x < 0, _build_exp_neg_abs(x), 1),
        ir.make_node("div", (ir.make_scalar(1), 1 + _build_exp_neg_abs(x)), x.shape),
    )


def _build_ndtr_or_scaled_tail(x: Node) -> Node:
    return where(x < 0, _build_scaled_tail(x), 1 - _build_normal_tail(x))


def _expand_log_ndtr(x: Node) -> Node:
    excess = where(x < 0, _build_scaled_tail(x) - 1, -_build_normal_tail(x))
    logarithm = apply_op("log_near_one", _build_ndtr_or_scaled_tail(x), excess, attr="normal")
    return logarithm - where(x < 0, 0.5 * (abs(x) * abs(x)), 0)


# Operations that stay atomic for rewriting and differentiation, and are then expanded in terms of `|x|`, so that
# `f(x)`, `f(-x)` and their derivatives share one `exp`.
COMPOSITE_EXPANSIONS: dict[str, Callable[[Node], Node]] = {
    "sigmoid": _expand_sigmoid,
    "log_sigmoid": lambda x: where(x > 0, 0, x) - ir.make_node("log1p", (_build_exp_neg_abs(x),), x.shape),
    "ndtr": lambda x: where(x < 0, _build_normal_tail(x), 1 - _build_normal_tail(x)),
    "log_ndtr": _expand_log_ndtr,
    "erfcx": lambda x: where(x < 0, 2 * exp(x * x), 0) + where(x < 0, -1, 1) * apply_op("erfcx_positive", abs(x)),
}


def expand_composite_ops(roots: Sequence[Node]) -> list[Node]:
    """Return `roots` with the operations of `COMPOSITE_EXPANSIONS` expanded in all position-dependent nodes."""
    replacements: dict[Node, Node] = {}
    for node in ir.find_ancestors(roots, lambda node: node.dependence > ir.DATA):
        if node.dependence > ir.DATA and node.args:
            args = tuple(replacements.get(arg, arg) for arg in node.args)
            if node.op in COMPOSITE_EXPANSIONS:
                replacements[node] = COMPOSITE_EXPANSIONS[node.op](*args)
            elif node.op in ("detach", "spd_result"):
                replacements[node] = args[0]
            elif args != node.args:
                replacements[node] = ir.make_node(node.op, args, node.shape, node.attr)
    return [replacements.get(root, root) for root in roots]


def build_gradient(total: Node, inputs: Sequence[Node]) -> list[Node]:
    dense_adjoints: dict[Node, Node] = {total: ir.make_scalar(1)}
    # All reads of one array share one scatter, so many small reads of a large array cost only their own size.
    sparse_adjoints: dict[Node, list[tuple[Node, movement.Addressing]]] = defaultdict(list)
    input_set = set(inputs)

    def accumulate_adjoint(node: Node, contribution: Node) -> None:
        dense_adjoints[node] = dense_adjoints[node] + contribution if node in dense_adjoints else contribution

    for node in reversed(ir.find_ancestors([total], lambda node: node.dependence == DIFFERENTIABLE)):
        if node in sparse_adjoints:
            accumulate_adjoint(node, movement.scatter(node.shape, sparse_adjoints.pop(node)))
        if node.dependence < DIFFERENTIABLE or node not in dense_adjoints or not node.args or node in input_set:
            continue
        adjoint = dense_adjoints.pop(node)
        if node.op in ("view", "gather"):
            sparse_adjoints[node.args[0]].append((adjoint, movement.get_addressing(node)))
        else:
            for arg, contribution in _propagate_adjoint(node, adjoint):
                accumulate_adjoint(arg, contribution)
    return [dense_adjoints.get(x, movement.broadcast_scalar(ir.make_scalar(0), x.shape)) for x in inputs]


def _propagate_adjoint(node: Node, adjoint: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each differentiable argument of `node` with its contribution from `adjoint`."""
    if node.op == "concat":
        for segment, start in zip(node.args, movement.compute_segment_offsets(node.args), strict=False):
            if segment.dependence == DIFFERENTIABLE:
                yield (
                    segment,
                    movement.gather_static(adjoint, np.asarray(start + layout.compute_addresses(segment.shape))),
                )
    elif node.op == "scatter":
        for values, addressing in evaluate.iterate_scatter_updates(node.args, node.attr):
            index = (
                addressing
                if isinstance(addressing, Node)
                else ir.make_constant(layout.build_affine_addresses(values.shape, *addressing))
            )
            yield values, movement.gather(adjoint, index)
    elif node.op == "loop":
        yield from _differentiate_loop(node, adjoint)
    elif node.op in evaluate.ELEMENTWISE_OPS or node.op == "call":
        for arg_index, arg in enumerate(node.args):
            if arg.dependence == DIFFERENTIABLE and (
                contribution := _differentiate_elementwise(node, arg_index, adjoint)
            ):
                yield arg, contribution if arg.shape else reductions.reduce("add", contribution)
    else:
        for arg_index, arg in enumerate(node.args):
            if arg.dependence == DIFFERENTIABLE:
                yield arg, _differentiate_structured(node, arg_index, adjoint)


def _differentiate_elementwise(node: Node, arg_index: int, adjoint: Node) -> Node | None:
    args = node.args
    match node.op, arg_index:
        case ("add", _) | ("sub", 0):
            return adjoint
        case "sub", 1:
            return -adjoint
        case "mul", _:
            return adjoint * args[1 - arg_index]
        case "div", 1:
            return -(adjoint * node * (1 / args[1]))
        case ("div", 0) | ("log_near_one", 0):
            return adjoint * (1 / args[node.op == "div"])
        case ("where", 0) | ("log_near_one", 1):
            return None
        case "where", _:
            return where(args[0], adjoint, 0) if arg_index == 1 else where(args[0], 0, adjoint)
        case "max" | "min", _:
            is_first_selected = equal(node, args[0])
            return where(is_first_selected, 0, adjoint) if arg_index else where(is_first_selected, adjoint, 0)
    derivative = DERIVATIVES.get(node.attr or node.op)
    if derivative and arg_index == len(args) - 1:
        return adjoint * derivative(node, *args)
    x = args[arg_index]
    step = RELATIVE_STEP_SIZE * where(equal(x, 0), 1, abs(x))
    forward_value, backward_value = (
        apply_op(node.op, *args[:arg_index], perturbed_arg, *args[arg_index + 1 :], attr=node.attr)
        for perturbed_arg in (x + step, x - step)
    )
    return adjoint * ((forward_value - backward_value) / (2 * step))


def _differentiate_structured(node: Node, arg_index: int, adjoint: Node) -> Node:
    x = node.args[arg_index]
    match node.op:
        case "spd_result":
            return spd.compute_adjoint(node, adjoint) if arg_index else adjoint
        case "markov":  # its value is the gradient, then the log likelihood
            return (from_flat(adjoint, node.shape)[-1] * from_flat(node, node.shape)[:-1]).flat
        case "broadcast":
            return reductions.reduce(
                "add", adjoint, tuple(axis for axis in range(len(node.shape)) if axis not in node.attr)
            )
        case "reduce":
            kind, axes = node.attr
            kept_axes = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
            broadcast_to_input = partial(movement.broadcast, shape=x.shape, axes=kept_axes)
            if kind == "max":
                max_mask = equal(x, broadcast_to_input(node))
                return max_mask * broadcast_to_input(adjoint / reductions.reduce("add", max_mask, axes))
            return broadcast_to_input(adjoint) if kind == "add" else broadcast_to_input(adjoint * node) * (1 / x)
        case "accumulate":
            kind, axis, is_reversed = node.attr
            reverse_sum = ir.make_node(
                "accumulate", (adjoint if kind == "add" else adjoint * node,), x.shape, ("add", axis, not is_reversed)
            )
            return reverse_sum if kind == "add" else reverse_sum * (1 / x)
        case "callback":
            return ir.make_node(
                "callback", (adjoint, *node.args), x.shape, partial(_estimate_adjoint, node.attr, arg_index)
            )
        case "matmul":
            batch_size, row_count, inner_size, column_count = node.attr
            product = from_flat(adjoint, (batch_size, row_count, column_count))
            if arg_index == 0:
                return (product @ from_flat(node.args[1], (batch_size, inner_size, column_count)).T).flat
            return (from_flat(node.args[0], (batch_size, row_count, inner_size)).T @ product).flat
    batch_size, n = node.attr
    shape = (batch_size, n * n + 2) if node.op == "invert" else (batch_size, n, n)
    return _differentiate_matrix_op(node.op, from_flat(node, shape), from_flat(adjoint, shape), n).flat


def _differentiate_loop(node: Node, adjoint: Node) -> Iterator[tuple[Node, Node]]:
    """Build a reversed loop that carries the adjoints of the states and of the loop invariants."""
    body: ir.LoopBody = node.attr
    varying_count = body.sequence_count + body.state_count
    next_offset = sum(x.size for x in body.inputs)

    def add_parameter(size: int) -> Node:
        nonlocal next_offset
        next_offset += size
        return ir.make_leaf(
            "input", layout.squeeze_shape((size,)), next_offset - size, ir.PIECEWISE_CONSTANT, is_finite=False
        )

    differentiable_indices = [k for k, x in enumerate(body.inputs) if x.dependence == DIFFERENTIABLE]
    carried_indices = [k for k in differentiable_indices if k >= body.sequence_count]
    input_order = carried_indices + [k for k in differentiable_indices if k < body.sequence_count]
    seeds = [add_parameter(result.size) for result in body.results]
    carries = [add_parameter(body.inputs[k].size) for k in carried_indices]
    weights = [seed + carries[k] if k < body.state_count else seed for k, seed in enumerate(seeds)]
    products = [reductions.reduce("add", weight * result) for weight, result in zip(weights, body.results, strict=True)]
    input_adjoints = build_gradient(sum(products, ir.make_scalar(0)), [body.inputs[k] for k in input_order])
    for carry_index in range(body.state_count, len(carried_indices)):
        input_adjoints[carry_index] += carries[carry_index]

    previous_states = [
        tensor.concatenate([from_flat(initial_state, (1, initial_state.size)), column[:-1]]).flat
        for initial_state, column in zip(
            node.args[body.sequence_count : varying_count], tensor.split_loop_results(node, body), strict=False
        )
    ]
    sequences = [
        *node.args[: body.sequence_count],
        *previous_states,
        *(column.flat for column in tensor.split_loop_results(adjoint, body)),
    ]
    zeros = [movement.broadcast_scalar(ir.make_scalar(0), carry.shape) for carry in carries]
    inputs = (*body.inputs[:varying_count], *seeds, *carries, *body.inputs[varying_count:])
    reverse_body = ir.LoopBody(body.iteration_count, True, len(sequences), len(carries), inputs, tuple(input_adjoints))
    reverse_loop = ir.make_node(
        "loop", (*sequences, *zeros, *node.args[varying_count:]), reverse_body.shape, reverse_body
    )
    for k, column in zip(input_order, tensor.split_loop_results(reverse_loop, reverse_body), strict=True):
        if node.args[k].dependence == DIFFERENTIABLE:
            yield node.args[k], (column if k < body.sequence_count else column[0]).flat


def _differentiate_matrix_op(op: str, result: Tensor, adjoint: Tensor, n: int) -> Tensor:
    if op == "invert":
        inverse_transpose = tensor.unpack_inverse(result)[0].T
        inverse_adjoint, _, log_det_adjoint = tensor.unpack_inverse(adjoint)
        return log_det_adjoint.reshape(-1, 1, 1) * inverse_transpose + -(
            inverse_transpose @ inverse_adjoint @ inverse_transpose
        )
    lower_mask = tensor.make_constant(np.tri(n))
    if op == "invert_lower":
        return -(result.T @ (lower_mask * adjoint) @ result.T) * lower_mask
    half_diagonal_mask = tensor.make_constant(np.tri(n) - np.eye(n) / 2)
    inverse = tensor.invert_lower(result)
    unsymmetrized_adjoint = inverse.T @ (half_diagonal_mask * (result.T @ (lower_mask * adjoint))) @ inverse
    return (unsymmetrized_adjoint + unsymmetrized_adjoint.T) * half_diagonal_mask


def _estimate_adjoint(
    function: Callable[..., np.ndarray], arg_index: int, adjoint: np.ndarray, *args: np.ndarray
) -> np.ndarray:
    """Return the adjoint of `args[arg_index]` for the opaque `function`, by central differences."""
    x = np.array(args[arg_index], dtype=float).ravel()
    nonzero_mask = adjoint.ravel() != 0
    result = np.zeros(x.size)
    for k, centre in enumerate(x.copy()):
        step = RELATIVE_STEP_SIZE * max(abs(centre), MIN_STEP_SCALE)
        perturbed_values = []
        for x[k] in (centre + step, centre - step, centre):
            if x[k] != centre:
                perturbed_values.append(np.ravel(function(*args[:arg_index], x, *args[arg_index + 1 :]))[nonzero_mask])
        result[k] = (
            adjoint.ravel()[nonzero_mask] @ (perturbed_values[0] - perturbed_values[1]) / (2 * step)
            if len(perturbed_values) == 2
            else 0
        )
    return result
