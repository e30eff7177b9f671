"""The cost of compiled code, in nominal nanoseconds. It is counted from the operations, so no timing affects it."""

import math
from collections.abc import Sequence

from bugs2pymc.native import derivatives, evaluate, ir
from bugs2pymc.native.ir import DATA, Node

# Measured with AVX2; right to a factor of about 2. These are for each element of an operation's result.
ARITHMETIC_NANOSECONDS, C_FUNCTION_NANOSECONDS, SCIPY_FUNCTION_NANOSECONDS = 0.1, 15.0, 100.0
ELEMENT_NANOSECONDS = {
    **dict.fromkeys(("broadcast", "input"), 0.0),
    **dict.fromkeys(("gather", "scatter", "accumulate", "div", "sqrt"), 0.6),
    **dict.fromkeys(("exp", "one_minus_exp", "log", "log1p", "log_near_one"), 1.5),
    **dict.fromkeys(("erfcx_positive", "lgamma", "digamma"), 4.0),
}
NODE_NANOSECONDS = 1.0  # the latency of an operation, which dominates for scalars
MULTIPLY_ADD_NANOSECONDS = 0.06  # in matrix routines, counted as n³ for a factorization or an inverse
MARKOV_STEP_NANOSECONDS, MARKOV_TRANSITION_NANOSECONDS = 20.0, 0.3
CALLBACK_NANOSECONDS = 50_000.0


def estimate_cost(results: Sequence[Node]) -> float:
    """Return the nominal nanoseconds that computing `results` from a position takes."""
    nodes = ir.find_ancestors(derivatives.expand_composite_ops(results), lambda node: node.dependence > DATA)
    return sum(NODE_NANOSECONDS + _estimate_node_cost(node) for node in nodes if node.dependence > DATA)


def _estimate_node_cost(node: Node) -> float:
    match node.op:
        case "call":
            return node.size * (
                C_FUNCTION_NANOSECONDS if node.attr in evaluate.C_FUNCTIONS else SCIPY_FUNCTION_NANOSECONDS
            )
        case "callback":
            return CALLBACK_NANOSECONDS
        case "loop":
            return node.attr.iteration_count * estimate_cost(node.attr.results)
        case "markov":
            transition_cost = MARKOV_TRANSITION_NANOSECONDS * node.attr.max_state_count**2
            return node.attr.step_count * (MARKOV_STEP_NANOSECONDS + transition_cost)
        case "matmul":
            return MULTIPLY_ADD_NANOSECONDS * math.prod(node.attr)
        case op if op in evaluate.MATRIX_FUNCTIONS:
            return (ELEMENT_NANOSECONDS["div"] + MULTIPLY_ADD_NANOSECONDS * node.attr[1]) * node.size
    element_count = max(arg.size for arg in node.args) if node.op in ("reduce", "scatter") else node.size
    return element_count * ELEMENT_NANOSECONDS.get(node.op, ARITHMETIC_NANOSECONDS)
