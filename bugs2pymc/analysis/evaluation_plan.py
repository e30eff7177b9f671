"""Forward evaluation of deterministic nodes, generated quantities and the deviance from draws of the latent nodes."""

from collections.abc import Iterable, Mapping
from math import prod

import numpy as np

from bugs2pymc.analysis.censoring import find_censored_leaves
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.editing import filter_rows
from bugs2pymc.ir.expressions import Expr, FlatAccess, LogMass, walk_expressions
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, draw_values, evaluate_expr

DEVIANCE = "deviance"
# 32 MB of float64 per chunk of draws. Heuristic: trades peak memory against per-call NumPy overhead.
MAX_CHUNK_ELEMENTS = 4_000_000

type OutputSelection = Iterable[str] | Mapping[str, np.ndarray] | None


class EvaluationPlan:
    """The ordered statements that compute `outputs`: array names, flat indices by name, or None for all arrays.

    Elements in `precomputed_indices` are not recomputed. The output `deviance` selects all inputs of the deviance.
    """

    def __init__(
        self, graph: Graph, outputs: OutputSelection = None, precomputed_indices: Mapping[str, np.ndarray] | None = None
    ) -> None:
        required_rows = find_ancestors(
            graph, _build_output_exprs(graph, outputs), _is_forward_evaluated, precomputed_indices
        ).row_masks
        self.steps: list[Deterministic | Stochastic] = []
        for component in schedule_statements(graph):
            if any(
                _is_forward_evaluated(statement) and required_rows[statement].any()
                for statement in component.statements
            ):
                for statement, row_indices in component.iterate_steps():
                    row_indices = row_indices[required_rows[statement][row_indices]]
                    if (
                        isinstance(statement, Deterministic | Stochastic)
                        and _is_forward_evaluated(statement)
                        and len(row_indices)
                    ):
                        self.steps.append(
                            statement
                            if len(row_indices) == statement.iterations.row_count
                            else statement.select_rows(row_indices)
                        )
        stored_element_count = sum(graph.arrays[name].size for name in {step.target.name for step in self.steps})
        max_temporary_size = max(
            (
                step.iterations.row_count * prod(expr.shape)
                for step in self.steps
                for expr in walk_expressions(*step.inputs)
            ),
            default=1,
        )
        # The number of draws to evaluate at a time, which bounds memory use.
        self.chunk_draw_count = max(1, MAX_CHUNK_ELEMENTS // (stored_element_count + max_temporary_size))

    def evaluate_steps(self, values: ValueStore, rng: np.random.Generator | None = None) -> None:
        """Evaluate the statements into `values`. If `rng` is None, generated nodes are left unchanged."""
        for step in self.steps:
            if isinstance(step, Deterministic):
                values.store_value(step.target, evaluate_expr(step.value, values))
            elif rng is not None:
                values.store_value(step.target, draw_values(step.distribution, step.iterations.row_count, values, rng))


def _is_forward_evaluated(statement: Statement) -> bool:
    return isinstance(statement, Deterministic) or (
        isinstance(statement, Stochastic) and statement.role is Role.GENERATED
    )


def _build_output_exprs(graph: Graph, outputs: OutputSelection) -> list[Expr]:
    exprs: list[Expr] = []
    for name in graph.definitions if outputs is None else outputs:
        if is_deviance(name, graph):
            exprs += [term for _, term in collect_likelihood_terms(graph)]
        else:
            flat_indices = outputs[name] if isinstance(outputs, Mapping) else np.arange(graph.arrays[name].size)
            exprs.append(FlatAccess(name, flat_indices[None]))
    return exprs


def compute_variables(
    graph: Graph, values: ValueStore, outputs: OutputSelection = None, rng: np.random.Generator | None = None
) -> None:
    EvaluationPlan(graph, outputs).evaluate_steps(values, rng)


def is_deviance(name: str, graph: Graph) -> bool:
    """Return whether `name` denotes the built-in deviance. A model's own node named `deviance` shadows it."""
    return name == DEVIANCE and name not in graph.arrays


def collect_likelihood_terms(graph: Graph) -> list[tuple[Stochastic, Expr]]:
    """Return each statement that contributes to the deviance, with the expression of its log likelihood per row.

    As in JAGS, an observed `dinterval` contributes 0. As in OpenBUGS, a value censored by `C()` or `I()` contributes
    the log probability of its bounds. Unlike a constrained prior, such a node has no observed or latent descendant.
    """
    graph.require_statements()
    terms: list[tuple[Stochastic, Expr]] = [
        (statement, statement.log_density) for statement in graph.get_stochastic(Role.OBSERVED)
    ]
    leaf_masks = find_censored_leaves(graph)
    for statement in graph.get_stochastic(Role.LATENT):
        if not graph.compute_unknown_mask(statement.target).all():
            terms.append((statement, statement.log_density))
        elif statement in leaf_masks:
            terms += [
                (leaves, LogMass(leaves.distribution)) for leaves in filter_rows(statement, leaf_masks[statement])
            ]
    return terms


def compute_pointwise_log_likelihood(graph: Graph, values: ValueStore) -> list[tuple[Stochastic, np.ndarray]]:
    """Return each log likelihood term as `(draws, rows)`. `values` must already hold the deterministic nodes."""
    return [
        (statement, np.broadcast_to(evaluate_expr(term, values), (values.draw_count, statement.iterations.row_count)))
        for statement, term in collect_likelihood_terms(graph)
    ]


def compute_deviance(graph: Graph, values: ValueStore) -> np.ndarray:
    """Return -2 times the log likelihood of each draw. `values` must already hold the deterministic nodes."""
    return -2 * sum(
        (terms.sum(axis=1) for _, terms in compute_pointwise_log_likelihood(graph, values)), np.zeros(values.draw_count)
    )
