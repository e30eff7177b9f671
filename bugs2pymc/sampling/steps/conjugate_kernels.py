"""The kernels of conjugate Gibbs steps. Fields that end in `_index` index the outputs, unless they say otherwise."""

import math

import numpy as np

from bugs2pymc.sampling.steps.primitives import Record, build_dtype, draw_normal, evaluate_outputs, jittable
from bugs2pymc.sampling.steps.shared.cholesky import factor_in_place
from bugs2pymc.sampling.steps.shared.variates import decode_position, draw_log_gamma, draw_position

END_OF_LIST = -1
# One row of the statement. Its coordinates are consecutive from `position_start`. `first_term` is a scratch field.
NODE_DTYPE = build_dtype("position_start family lower_index upper_index first_term")
# The element `element + outputs[offset_index]` of the statement's array, times `weight` and a row of factors.
_TERM_FIELDS = "element offset_index"
# Adds the value to the parameter `entry + outputs[entry_index]` of the node that has the element.
STATISTIC_DTYPE = build_dtype(f"{_TERM_FIELDS} value_index entry entry_index", "weight")
# One summand of entry `residual_entry` of a residual vector. `entry`, `next_term` and `coefficient` are scratch fields.
NORMAL_TERM_DTYPE = build_dtype(
    f"{_TERM_FIELDS} residual_index residual_entry residual_size precision_index entry next_term", "weight coefficient"
)
ELEMENT_DTYPE = build_dtype("row entry")  # `row` is negative for an element of another statement


@jittable
def _find_element(term: Record, elements: np.ndarray, outputs: np.ndarray) -> int:
    """Return the flat index of the node that `term` reads, or -1 if that is not a node of the statement."""
    element = term.element + outputs[term.offset_index] + 0.5
    return int(element) if 0.0 < element < len(elements) and elements[int(element)].row >= 0 else -1


@jittable
def _sum_statistics(state: Record, x: np.ndarray, tables: tuple) -> None:
    """Compute the parameters of every node's conditional distribution."""
    _, elements, terms, factor_indices, outputs, params, _ = tables
    if state.outputs_entry:
        evaluate_outputs(state, x, outputs)
    for row in range(params.shape[0]):
        for column in range(params.shape[1]):
            params[row, column] = 0.0
    for term_index in range(len(terms)):
        term = terms[term_index]
        element = _find_element(term, elements, outputs)
        if element >= 0:
            value = term.weight * outputs[term.value_index]
            for column in range(factor_indices.shape[1]):
                value *= outputs[factor_indices[term_index, column]]
            params[elements[element].row, term.entry + int(outputs[term.entry_index])] += value


@jittable
def draw_scalar_nodes(state: Record, x: np.ndarray, *tables: np.ndarray) -> None:
    _sum_statistics(state, x, tables)
    nodes, outputs, params = tables[0], tables[4], tables[5]
    for row in range(len(nodes)):
        node = nodes[row]
        lower, upper, index = outputs[node.lower_index], outputs[node.upper_index], node.position_start
        x[index] = draw_position(state, node.family, params[row, 0], params[row, 1], lower, upper, x[index])


@jittable
def draw_dirichlet_nodes(state: Record, x: np.ndarray, *tables: np.ndarray) -> None:
    """The position is PyMC's simplex transform: the centered logarithms of all elements but the last."""
    _sum_statistics(state, x, tables)
    nodes, params = tables[0], tables[5]
    size = params.shape[1]
    for row in range(len(nodes)):
        mean = 0.0
        for k in range(size):
            params[row, k] = draw_log_gamma(state, params[row, k])
            mean += params[row, k] / size
        for k in range(size - 1 if math.isfinite(mean) else 0):
            x[nodes[row].position_start + k] = params[row, k] - mean


@jittable
def draw_wishart_nodes(state: Record, x: np.ndarray, *tables: np.ndarray) -> None:
    """The position is the lower Cholesky factor `L`, by rows, with the logarithm of its diagonal.

    The rate matrix is factored in reverse order, as `U U'` with `U` upper triangular. `U' L` is then Bartlett's factor.
    """
    _sum_statistics(state, x, tables)
    nodes, params, matrix = tables[0], tables[5], tables[6]
    size = len(matrix)
    for row in range(len(nodes)):
        for i in range(size):
            for j in range(size):
                matrix[size - 1 - i, size - 1 - j] = params[row, i * size + j]
        if not factor_in_place(matrix):
            continue
        start = nodes[row].position_start
        for j in range(size):
            chi = math.sqrt(2.0) * math.exp(0.5 * draw_log_gamma(state, 0.5 * (params[row, size * size] - j)))
            for i in range(j, size):
                total = chi if i == j else draw_normal(state)
                for k in range(j, i):
                    total -= matrix[size - 1 - k, size - 1 - i] * x[start + k * (k + 1) // 2 + j]
                x[start + i * (i + 1) // 2 + j] = total / matrix[size - 1 - i, size - 1 - i]
            x[start + j * (j + 3) // 2] = math.log(x[start + j * (j + 3) // 2])


@jittable
def draw_normal_nodes(
    state: Record,
    x: np.ndarray,
    nodes: np.ndarray,
    elements: np.ndarray,
    terms: np.ndarray,
    factor_indices: np.ndarray,
    outputs: np.ndarray,
    shift: np.ndarray,
    precision: np.ndarray,
) -> None:
    """Draw the nodes in turn, updating the residuals in `outputs`. `terms` are sorted by residual."""
    evaluate_outputs(state, x, outputs)
    for node in nodes:
        node.first_term = END_OF_LIST
    for term_index in range(len(terms)):
        term = terms[term_index]
        element, term.coefficient = _find_element(term, elements, outputs), term.weight
        for column in range(factor_indices.shape[1]):
            term.coefficient *= outputs[factor_indices[term_index, column]]
        if element >= 0 and term.coefficient != 0.0:
            node = nodes[elements[element].row]
            term.entry, term.next_term, node.first_term = elements[element].entry, node.first_term, term_index
    size = len(shift)
    for node in nodes:
        for i in range(size):
            shift[i] = 0.0
            for j in range(size):
                precision[i, j] = 0.0
        term_index = group_start = node.first_term
        while term_index != END_OF_LIST:
            term = terms[term_index]
            if terms[group_start].residual_index != term.residual_index:
                group_start = term_index
            row_start = term.precision_index + term.residual_entry * term.residual_size
            for k in range(term.residual_size):
                shift[term.entry] -= term.coefficient * outputs[row_start + k] * outputs[term.residual_index + k]
            other_index = group_start
            while other_index != END_OF_LIST and terms[other_index].residual_index == term.residual_index:
                other = terms[other_index]
                weight = outputs[row_start + other.residual_entry]
                precision[term.entry, other.entry] += term.coefficient * other.coefficient * weight
                other_index = other.next_term
            term_index = term.next_term
        # `shift` is the gradient of the node's log density, and becomes the change in its value.
        start, lower, upper = node.position_start, outputs[node.lower_index], outputs[node.upper_index]
        if size == 1:
            value = decode_position(x[start], lower, upper)[0]
            mean = value + shift[0] / precision[0, 0] if precision[0, 0] > 0.0 else value
            x[start] = draw_position(state, node.family, mean, precision[0, 0], lower, upper, x[start])
            shift[0] = decode_position(x[start], lower, upper)[0] - value
        elif factor_in_place(precision):
            _draw_given_factor(state, shift, precision)
            for i in range(size):
                x[start + i] += shift[i]
        else:
            continue
        term_index = node.first_term
        while term_index != END_OF_LIST:
            term = terms[term_index]
            outputs[term.residual_index + term.residual_entry] += term.coefficient * shift[term.entry]
            term_index = term.next_term


@jittable
def _draw_given_factor(state: Record, shift: np.ndarray, factor: np.ndarray) -> None:
    """Replace `shift` by a normal draw whose precision has this Cholesky `factor`, and times the mean gives `shift`."""
    for i in range(len(shift)):
        for k in range(i):
            shift[i] -= factor[i, k] * shift[k]
        shift[i] /= factor[i, i]
    for i in range(len(shift) - 1, -1, -1):
        shift[i] += draw_normal(state)
        for k in range(i + 1, len(shift)):
            shift[i] -= factor[k, i] * shift[k]
        shift[i] /= factor[i, i]
