"""The inverse, log determinant and linear systems of symmetric positive definite (SPD) matrices.

A matrix is given by its packed lower triangle. All results come from one Cholesky factor, which is not
differentiated: an `spd_result` node has the value of its first argument, and adds the derivative in the packed matrix
in closed form. So a normal density and its gradient cost one factorization and one inverse, and no matrix product.
"""

import math

import numpy as np

from bugs2pymc.native import algebra, evaluate, ir, layout, movement, routines, tensor
from bugs2pymc.native.ir import Node
from bugs2pymc.native.tensor import Tensor, make_constant, map_elementwise

# Heuristic: from this dimension, halving the elementwise work on a matrix repays the gathers of its operands.
MIN_PACKED_ELEMENTWISE_DIMENSION = 16


def get_dimension(packed: Tensor) -> int:
    return math.isqrt(2 * packed.shape[-1])


def pack_lower_triangle(matrices: Tensor) -> Tensor:
    """Return the lower triangles by rows. The elementwise operations that define `matrices` then skip the rest."""
    rows, columns = np.tril_indices(matrices.shape[-1])
    if matrices.shape[-1] < MIN_PACKED_ELEMENTWISE_DIMENSION:
        return matrices[..., rows, columns]
    addresses = layout.compute_addresses(matrices.node.shape).reshape(matrices.shape)[..., rows, columns]

    def is_elementwise(node: Node) -> bool:
        is_array_op = node.shape == matrices.node.shape and node.dependence > ir.DATA
        return is_array_op and (node.op in evaluate.ELEMENTWISE_OPS or node.op == "call")

    packed_nodes: dict[Node, Node] = {}
    for node in ir.find_ancestors([matrices.node], is_elementwise):
        if is_elementwise(node):
            packed_nodes[node] = algebra.apply_op(node.op, *(packed_nodes[arg] for arg in node.args), attr=node.attr)
        else:
            packed_nodes[node] = movement.gather_static(node, addresses.squeeze()) if node.shape else node
    return Tensor(movement.broadcast_scalar(packed_nodes[matrices.node], addresses.squeeze().shape), addresses.shape)


def unpack_symmetric(packed: Tensor) -> Tensor:
    rows, columns = np.indices((get_dimension(packed),) * 2)
    lower_rows = np.maximum(rows, columns)
    return packed[..., lower_rows * (lower_rows + 1) // 2 + np.minimum(rows, columns)]


def compute_log_determinant(packed: Tensor) -> Tensor:
    """Return the log determinant, which is NaN unless the matrix is positive definite."""
    value = map_elementwise(algebra.log, tensor.get_diagonal(_factorize(packed))).reduce("add", [-1]) * make_constant(2)
    return _attach_derivative("log_determinant", value, packed)


def invert(packed: Tensor) -> Tensor:
    return _attach_derivative("inverse", _invert_detached(packed), packed)


def solve(packed: Tensor, columns: Tensor) -> Tensor:
    """Return `inverse @ columns`. The gradient for k columns costs k n², against n³ through `invert`."""
    return _attach_derivative("solution", _invert_detached(packed) @ columns, packed)


def compute_adjoint(node: Node, adjoint_node: Node) -> Node:
    """Return the adjoint of the packed matrix of the `spd_result` `node`."""
    kind, shape, packed_shape = node.attr
    packed, adjoint = Tensor(node.args[1], packed_shape), Tensor(adjoint_node, shape)
    inverse = _invert_detached(packed)
    if kind == "log_determinant":
        symmetric_sum = adjoint.reshape(*shape, 1) * make_constant(2) * pack_lower_triangle(inverse)
    else:
        # An inverse is the solution for the identity matrix, so one formula serves both.
        product = inverse @ adjoint @ Tensor(node.args[0], shape).T
        symmetric_sum = -(pack_lower_triangle(product) + pack_lower_triangle(product.T))
    rows, columns = np.tril_indices(get_dimension(packed))
    # BLAS would spread the NaN of a failed factorization, even if the density does not use that matrix.
    is_valid = map_elementwise(lambda x: algebra.equal(x, x), _factorize(packed)[..., 0, :1])
    return (is_valid * make_constant(np.where(rows == columns, 0.5, 1)) * symmetric_sum).node


def _factorize(packed: Tensor) -> Tensor:
    matrices = unpack_symmetric(packed)
    return tensor.cholesky(tensor.from_flat(algebra.apply_op("detach", matrices.flat), matrices.shape))


def _invert_detached(packed: Tensor) -> Tensor:
    factor = _factorize(packed)
    if factor.shape[-1] >= routines.MIN_LAPACK_DIMENSION:
        return tensor.invert_from_cholesky(factor)
    inverse_factor = tensor.invert_lower(factor)
    return inverse_factor.T @ inverse_factor


def _attach_derivative(kind: str, value: Tensor, packed: Tensor) -> Tensor:
    if packed.node.dependence < ir.DIFFERENTIABLE:
        return value
    attr = (kind, value.shape, packed.shape)
    return Tensor(ir.make_node("spd_result", (value.node, packed.node), value.node.shape, attr), value.shape)
