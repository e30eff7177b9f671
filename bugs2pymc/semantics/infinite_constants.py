"""Find nodes that an infinite constant, such as `log(0)` in a predictor, makes impossible.

An infinite constant can be valid: a Poisson mean of `exp(a + log(0))` suits a count of 0. So the densities are
evaluated at trial values of the unknown nodes, and again with the constants made finite.
"""

from collections.abc import Iterator

import numpy as np

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.errors import Diagnostic
from bugs2pymc.ir.editing import collect_accessed_indices, filter_rows, get_span
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    Expr,
    Ref,
    collect_accesses,
    map_children,
    walk_expressions,
)
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.semantics.symbol_table import format_number

# A row that needs a given sign of each of three coefficients fails this many trials with probability 2e-6.
TRIAL_COUNT = 100


def check_infinite_constants(graph: Graph) -> Iterator[Diagnostic]:
    """Report rows whose density is zero at every trial, but not if the infinite constants are finite."""
    statements = [statement for statement in graph.statements if _find_infinite_constant(statement)]
    if not statements:
        return
    finite_graph = graph.replace_statements(
        {statement: [statement.map_inputs(_replace_infinities)] for statement in statements}
    )
    for statement, impossible_mask, finite_impossible_mask in zip(
        graph.get_stochastic(Role.OBSERVED, Role.LATENT),
        _find_impossible_rows(graph),
        _find_impossible_rows(finite_graph),
        strict=True,
    ):
        if len(rows := np.flatnonzero(impossible_mask & ~finite_impossible_mask)):
            yield from _make_diagnostic(statement.select_rows(rows[:1]), len(rows) - 1, graph)


def _find_infinite_constant(statement: Statement) -> Const | None:
    """Return an infinite constant of `statement`. Infinite bounds and cut points are ordinary, and are ignored."""
    exprs = statement.inputs
    if isinstance(statement, Stochastic):
        exprs = () if statement.distribution.family.observable_function else statement.distribution.args
    return next(
        (expr for expr in walk_expressions(*exprs) if isinstance(expr, Const) and np.isinf(expr.value).any()), None
    )


def _replace_infinities(expr: Expr) -> Expr:
    if isinstance(expr, Const):
        return Const(np.nan_to_num(expr.value, nan=np.nan, posinf=1, neginf=-1))
    return map_children(expr, _replace_infinities)


def _find_impossible_rows(graph: Graph) -> list[np.ndarray]:
    """Return a mask for each observed or latent statement of the rows whose density is not finite at any trial."""
    rng, statements = np.random.default_rng(0), graph.get_stochastic(Role.OBSERVED, Role.LATENT)
    accesses = collect_accesses(*(expr for statement in statements for expr in statement.inputs))
    plan = EvaluationPlan(graph, collect_accessed_indices(accesses))
    masks = [np.ones(statement.iterations.row_count, bool) for statement in statements]
    for _ in range(TRIAL_COUNT):
        values = ValueStore(graph)
        for statement in graph.get_stochastic(Role.LATENT):
            known_values = evaluate_expr(statement.target, values)
            trial_values = _draw_trial_values(statement, rng)
            values.store_value(statement.target, np.where(np.isnan(known_values), trial_values, known_values))
        plan.evaluate_steps(values)
        for statement, mask in zip(statements, masks, strict=True):
            if mask.any():
                mask &= ~np.isfinite(evaluate_expr(statement.log_density, values)[0])
        if not any(mask.any() for mask in masks):
            break
    return masks


def _draw_trial_values(statement: Stochastic, rng: np.random.Generator) -> np.ndarray:
    """Draw values of about unit scale within the constant bounds. A count is often at its lower bound."""
    lower, upper = compute_constant_bounds(statement)
    with np.errstate(invalid="ignore"):
        lower = np.where(np.isinf(lower), np.minimum(upper, 2) - 4, lower)
    upper = np.where(np.isinf(upper), np.maximum(lower, -2) + 4, upper)
    if not statement.distribution.family.is_discrete:
        return rng.uniform(lower, upper)
    return np.where(rng.random(lower.shape) < 0.5, np.ceil(lower), np.round(rng.uniform(lower, upper)))


def _make_diagnostic(row_statement: Stochastic, other_row_count: int, graph: Graph) -> Iterator[Diagnostic]:
    """Yield the diagnostic for the single row `row_statement`, at the nearest statement with an infinite constant."""
    ancestor_rows = find_ancestors(graph, row_statement.inputs, is_deterministic).row_masks
    ancestors = (
        subset
        for statement, row_mask in ancestor_rows.items()
        if isinstance(statement, Deterministic)
        for subset in filter_rows(statement, row_mask)
    )
    statements: list[Statement] = [row_statement, *ancestors]
    for statement in statements:
        if constant := _find_infinite_constant(statement):
            row = int(np.argwhere(np.isinf(constant.value))[0, 0])
            element = graph.arrays[row_statement.target.name].format_element(row_statement.target.flat_indices.flat[0])
            yield Diagnostic(
                "invalid-value",
                f"{element}{f' (and {other_row_count} more)' * bool(other_row_count)} has zero density "
                f"for all values of the parameters, because {_describe_infinity(constant, row, graph)}",
                get_span(statement),
                label=statement.iterations.format_counters(row),
                help="leave that row out, or change the formula so that it is finite there",
            )
            return


def _describe_infinity(constant: Const, row: int, graph: Graph) -> str:
    """Describe the innermost infinite subexpression that was folded into `row` of `constant`."""
    row_values = constant.value[row % len(constant.value)].ravel()
    entry = int(np.argmax(np.isinf(row_values)))
    value_text = "Inf" if row_values[entry] > 0 else "-Inf"

    def describe_operand(operand: Expr) -> str:
        assert isinstance(operand, Const)
        if isinstance(access := operand.source_expr, Ref):
            flat_indices = access.get_candidate_indices()
            flat_index = flat_indices[row % len(flat_indices), entry % flat_indices.shape[1]]
            return graph.arrays[access.name].format_element(flat_index)
        return format_number(_get_entry(operand, row, entry))

    match constant.source_expr:
        case Ref():
            return f"{describe_operand(constant)} is {value_text}"
        case Call(function, args):
            operands = [arg for arg in args if isinstance(arg, Const)]
            for operand in operands:
                if np.isinf(operand.value[row % len(operand.value)]).any():
                    return _describe_infinity(operand, row, graph)
            texts = list(map(describe_operand, operands))
            call_text = (
                f"{function.name}({', '.join(texts)})"
                if function.name[0].isalpha()
                else f" {function.name} ".join(texts)
            )
            value_texts = [
                f"{text} is {format_number(_get_entry(operand, row, entry))}"
                for text, operand in zip(texts, operands, strict=True)
                if isinstance(operand.source_expr, Ref)
            ]
            return f"{call_text} is {value_text}" + f" ({', '.join(value_texts)})" * bool(value_texts)
    return f"part of this statement is {value_text}"


def _get_entry(constant: Const, row: int, entry: int) -> float:
    row_values = constant.value[row % len(constant.value)].ravel()
    return row_values[entry % len(row_values)]
