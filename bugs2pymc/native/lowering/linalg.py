"""Lowering rules for linear algebra. Each accepts leading batch axes, so it also applies to `Blockwise`."""

import math
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.math import Dot, Sum

from bugs2pymc.library.markov import MARKOV_LOG_LIKELIHOOD
from bugs2pymc.native import algebra, tensor
from bugs2pymc.native.ir import Node
from bugs2pymc.native.lowering.markov import lower_markov_log_likelihood
from bugs2pymc.native.lowering.translator import Translator, lower_op, register_rule
from bugs2pymc.native.tensor import Tensor

BATCHED_OPS = (Dot, Cholesky, MatrixInverse, Det, SLogDet, SolveTriangular, CholeskySolve, Solve)


@register_rule(Dot)
def _lower_dot(op: Any, translator: Translator, node: Apply, a: Tensor, b: Tensor) -> Tensor:
    inverted_factor = _find_routine_argument("invert_lower", b)
    matrices = inverted_factor and _find_routine_argument("cholesky", inverted_factor)
    if matrices and a.shape == b.shape and a.node is b.T.node:
        return translator.spd_algebra.invert(matrices)
    if b.shape[-1] == b.shape[-2] > a.shape[-2] and (product := translator.spd_algebra.multiply(b, a.T)):
        return product.T
    return translator.spd_algebra.multiply(a, b) or a @ b


@register_rule(Sum)
def _lower_sum(op: Any, translator: Translator, node: Apply, x: Tensor) -> Tensor:
    """Lower a sum. That of the logarithms of a Cholesky factor's diagonal is half a log determinant."""
    axes = range(x.ndim) if op.axis is None else [axis % x.ndim for axis in op.axis]
    if x.node.op == "log" and list(axes) == [x.ndim - 1]:
        matrices = _find_factorized_matrices(Tensor(x.node.args[0], x.shape))
        if matrices:
            return translator.spd_algebra.compute_log_determinant(matrices) * tensor.make_constant(0.5)
    return x.reduce("add", op.axis)


def _find_factorized_matrices(diagonal: Tensor) -> Tensor | None:
    """Return the matrices whose Cholesky factors have this `diagonal`, or None."""
    shape = (*diagonal.shape, diagonal.shape[-1])
    routine = _get_source_node(diagonal)
    if routine.op != "cholesky" or routine.size != math.prod(shape):
        return None
    factors = tensor.from_flat(routine, shape)
    return _find_routine_argument("cholesky", factors) if tensor.get_diagonal(factors) == diagonal else None


def _get_source_node(x: Tensor) -> Node:
    return x.node.args[0] if x.node.op in ("view", "gather") else x.node


def _find_routine_argument(op: str, result: Tensor) -> Tensor | None:
    """Return the matrices of which `result` is the matrix routine `op`, or None."""
    routine = _get_source_node(result)
    if routine.op != op or result.shape[-2:] != (routine.attr[1],) * 2 or result.flat is not routine:
        return None
    return tensor.from_flat(routine.args[0], result.shape)


def lower_normal_log_density(translator: Translator, x: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
    """Return the log density of `pm.MvNormal`. PyMC's formula would factorize `covariance` even if it is an inverse."""
    residuals = x + -mean
    residuals, precision = residuals.reshape(*residuals.shape, 1), translator.spd_algebra.invert(covariance)
    weighted_residuals = translator.spd_algebra.multiply(precision, residuals) or precision @ residuals
    return tensor.map_elementwise(
        lambda distance, log_determinant: algebra.where(
            algebra.equal(log_determinant, log_determinant),
            -0.5 * (distance + log_determinant + x.shape[-1] * math.log(2 * math.pi)),
            -math.inf,
        ),
        (residuals * weighted_residuals).reduce("add", [-2, -1]),
        translator.spd_algebra.compute_log_determinant(covariance),
    )


@register_rule(Cholesky)
def _lower_cholesky(op: Any, translator: Translator, node: Apply, a: Tensor) -> Tensor:
    return tensor.cholesky(a) if op.lower else tensor.cholesky(a.T).T


@register_rule(MatrixInverse, Det, SLogDet)
def _lower_inverse(op: Any, translator: Translator, node: Apply, a: Tensor) -> Any:
    inverse, sign, log_det = tensor.invert(a)
    if isinstance(op, Det):
        return sign * tensor.map_elementwise(algebra.exp, log_det)
    return inverse if isinstance(op, MatrixInverse) else [sign, log_det]


@register_rule(SolveTriangular, CholeskySolve, Solve)
def _lower_solve(op: Any, translator: Translator, node: Apply, a: Tensor, b: Tensor) -> Tensor:
    """Solve through the inverse, which is computed once for all right-hand sides and which the gradient needs."""
    n = a.shape[-1]
    lower_form = a if op.lower else a.T
    strict_lower_mask = tensor.make_constant(np.tri(n, k=-1))
    if isinstance(op, Solve):
        if op.assume_a in ("sym", "her", "pos"):  # only one triangle is read
            a = lower_form * tensor.make_constant(np.tri(n)) + (lower_form * strict_lower_mask).T
        factors = [tensor.invert(a)[0]]
    else:
        if getattr(op, "unit_diagonal", False):
            lower_form = lower_form * strict_lower_mask + tensor.make_constant(np.eye(n))
        inverse = tensor.invert_lower(lower_form)
        factors = [inverse, inverse.T] if isinstance(op, CholeskySolve) else [inverse if op.lower else inverse.T]
    result = b.reshape(*b.shape, 1) if op.b_ndim == 1 else b
    for factor in factors:
        is_identity = result.node is tensor.make_constant(np.eye(n)).node and result.shape[-2:] == (n, n)
        result = (
            factor.broadcast_to(np.broadcast_shapes(factor.shape, result.shape)) if is_identity else factor @ result
        )
    return result.reshape(*result.shape[:-1]) if op.b_ndim == 1 else result


@register_rule(Blockwise)
def _lower_blockwise(op: Any, translator: Translator, node: Apply, *args: Tensor) -> Any:
    if isinstance(op.core_op, BATCHED_OPS):
        return lower_op(op.core_op, translator, node, *args)
    # Other operations are unrolled over the batch.
    batch_ndim = op.batch_ndim(node)
    batch_shape = np.broadcast_shapes(*(arg.shape[:batch_ndim] for arg in args))
    core_node = op._create_dummy_core_node(node.inputs)
    args = tuple(arg.broadcast_to(batch_shape + arg.shape[batch_ndim:]) for arg in args)
    results = [translator.lower_node(core_node, [arg[index] for arg in args]) for index in np.ndindex(batch_shape)]
    return [
        tensor.stack(batch_results).reshape(*batch_shape, *batch_results[0].shape)
        for batch_results in zip(*results, strict=True)
    ]


@register_rule(OpFromGraph)
def _lower_op_from_graph(op: Any, translator: Translator, node: Apply, *args: Any) -> list[Tensor]:
    if op.name == MARKOV_LOG_LIKELIHOOD.name:
        return [lower_markov_log_likelihood(translator, *args)]
    return translator.inline_graph(op.inner_inputs, op.inner_outputs, args)
