"""The cost of evaluating a graph's log density, in nominal nanoseconds: counted, so equal on every machine."""

from collections.abc import Iterable
from math import prod
from typing import cast

from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.ir.editing import count_rows
from bugs2pymc.ir.expressions import Call, Const, Expr, LogDensity, LogMass, walk_expressions
from bugs2pymc.ir.graph import Graph, Role, Statement, Stochastic
from bugs2pymc.library.entry import Entry
from bugs2pymc.library.markov import MARKOV_LOG_LIKELIHOOD, count_transitions

# Fitted to the gradients of the models in `benchmarks/workloads.py`; right to a factor of about 3.
CALL_NANOSECONDS, ELEMENT_NANOSECONDS, DENSITY_NANOSECONDS = 300.0, 0.5, 3.0
CHAIN_STEP_NANOSECONDS = 40.0  # for a step of the forward algorithm, besides its transitions
FACTORIZATION_NANOSECONDS = 0.1  # for each unit of a matrix's side cubed
LEAPFROG_NANOSECONDS, COORDINATE_NANOSECONDS = 700.0, 10.0  # NUTS's own work in each step, and for each dimension
VALUE_COST_FRACTION = 0.4  # the cost of a value alone, relative to that with its gradient


def estimate_evaluation_cost(graph: Graph) -> float:
    """Return the nominal nanoseconds of one evaluation of the log density of `graph` with its gradient."""
    return CALL_NANOSECONDS + sum(map(estimate_statement_cost, graph.statements))


def count_dimensions(graph: Graph) -> int:
    return sum(
        statement.iterations.row_count * prod(statement.target.shape) for statement in graph.get_stochastic(Role.LATENT)
    )


def estimate_leapfrog_cost(graph: Graph) -> float:
    """Return the nominal nanoseconds of one step of a NUTS trajectory."""
    return estimate_evaluation_cost(graph) + LEAPFROG_NANOSECONDS + COORDINATE_NANOSECONDS * count_dimensions(graph)


def estimate_outputs_cost(graph: Graph, outputs: Iterable[Expr]) -> float:
    """Return the nominal nanoseconds of evaluating `outputs` from the latent nodes."""
    row_masks = find_ancestors(graph, outputs, is_deterministic).row_masks
    return VALUE_COST_FRACTION * sum(
        estimate_statement_cost(statement)
        for statement in graph.statements
        if is_deterministic(statement) and row_masks[statement].any()
    )


def estimate_statement_cost(statement: Statement) -> float:
    roots = (statement.log_density,) if isinstance(statement, Stochastic) else statement.inputs
    return sum(map(_estimate_operation_cost, walk_expressions(*roots)))


def _estimate_operation_cost(expr: Expr) -> float:
    """Return the cost of the root of `expr`, without its operands."""
    if isinstance(expr, Const):
        return 0.0
    row_count = count_rows(expr)
    if isinstance(expr, LogDensity | LogMass):
        distribution = expr.distribution
        element_count = max(prod(arg.shape) for arg in (expr, *distribution.args) if len(arg.shape) < 2)
        return row_count * element_count * DENSITY_NANOSECONDS + _estimate_matrix_cost(
            distribution.family, distribution.args
        )
    if isinstance(expr, Call) and expr.function is MARKOV_LOG_LIKELIHOOD:
        steps = cast("Const", expr.args[2]).value[0]
        return len(steps) * CHAIN_STEP_NANOSECONDS + count_transitions(steps) * ELEMENT_NANOSECONDS
    if isinstance(expr, Call) and not expr.function.is_elementwise:
        extents = {
            dim: extent
            for dims, arg in zip(expr.function.arg_dims, expr.args, strict=False)
            for dim, extent in zip(dims, arg.shape, strict=False)
        }
        return row_count * prod(extents.values()) * ELEMENT_NANOSECONDS + _estimate_matrix_cost(
            expr.function, expr.args
        )
    return row_count * prod(expr.shape) * ELEMENT_NANOSECONDS


def _estimate_matrix_cost(entry: Entry, args: tuple[Expr, ...]) -> float:
    """Return the cost of factoring the square matrices among `args` that are not constant."""
    return sum(
        count_rows(arg) * (FACTORIZATION_NANOSECONDS * arg.shape[0] + DENSITY_NANOSECONDS) * arg.shape[0] ** 2
        for dims, arg in zip(entry.arg_dims, args, strict=False)
        if len(dims) == 2 and dims[0] == dims[1] and not isinstance(arg, Const)
    )
