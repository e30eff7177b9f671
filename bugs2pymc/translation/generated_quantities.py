"""Build IR statements for generated quantities: nodes that transforms eliminated, predictions, and descendants."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bugs2pymc import library
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.errors import make_error
from bugs2pymc.ir.editing import build_distribution_call, filter_rows
from bugs2pymc.ir.expressions import Expr, FlatAccess, make_scalar
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Array, Deterministic, Graph, Role, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.transforms.rewrite import Rewrite

type Definition = Deterministic | Stochastic


def add_generated_quantities(original_graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """Return the last rewrite's graph, extended with statements for every node of `original_graph` that it lacks."""
    graphs = [original_graph, *(rewrite.graph for rewrite in rewrites)]
    recoveries = [rewrite.recover for rewrite in reversed(rewrites)]
    arrays = {name: array for graph in graphs for name, array in graph.arrays.items()}
    arrays |= {
        name: recovery.graph.arrays[name] for recovery in recoveries for name in sorted(recovery.temporary_names)
    }
    graphs += [recovery.graph for recovery in recoveries]
    recovery_statements = [
        _to_generated_statement(statement) for recovery in recoveries for statement in recovery.statements
    ]
    deterministics = [
        statement for graph in graphs for statement in graph.statements if isinstance(statement, Deterministic)
    ]
    sampled_graph = rewrites[-1].graph if rewrites else original_graph
    defined_masks = {name: ~np.isnan(array.known_values.ravel()) for name, array in arrays.items()}
    for name, definition_map in sampled_graph.definitions.items():
        defined_masks[name] |= definition_map.statement_index != UNDEFINED_INDEX
    added_statements: list[Definition] = []
    for statement in (*recovery_statements, *original_graph.get_stochastic(Role.GENERATED), *deterministics):
        flat_indices = statement.target.get_candidate_indices()
        added_statements += filter_rows(statement, ~defined_masks[statement.target.name][flat_indices].any(axis=1))
        defined_masks[statement.target.name][flat_indices] = True
    for statement in original_graph.get_stochastic(Role.LATENT):
        if not defined_masks[statement.target.name][statement.target.flat_indices].all():
            raise make_error(
                "unsupported",
                f"a standalone PyMC file cannot recover {statement.target.name} from the tuned model",
                statement.syntax_node.span if statement.syntax_node else None,
                help="use bugs2pymc run, or translate without --tuned",
            )
    full_graph = Graph(arrays, (*sampled_graph.statements, *added_statements), original_graph.constants)
    required_masks = find_ancestors(
        full_graph,
        [statement.target for statement in added_statements if statement.target.name in original_graph.arrays],
    ).row_masks
    return _reparameterize_stochastic_recurrences(
        full_graph.replace_statements(
            {statement: [] for statement in added_statements if not required_masks[statement].any()}
        )
    )


def _to_generated_statement(statement: Definition) -> Definition:
    if isinstance(statement, Deterministic):
        return statement
    return replace(
        statement,
        distribution=replace(statement.distribution, is_normalized=True),
        role=Role.GENERATED,
        note="drawn from its conditional",
    )


def _reparameterize_stochastic_recurrences(graph: Graph) -> Graph:
    """Rewrite each stochastic recurrence as a deterministic one, by inverse-CDF transforms of uniform variables."""
    recurrent_statements = [
        statement
        for component in schedule_statements(graph)
        if component.levels is not None
        for statement in component.statements
    ]
    for statement in recurrent_statements:
        if isinstance(statement, Stochastic):
            noise = Array(
                graph.make_unique_name(f"{statement.target.name}.uniform"),
                np.full(statement.iterations.row_count, np.nan),
            )
            probability = FlatAccess(noise.name, np.arange(statement.iterations.row_count))
            quantile_statement = Deterministic(
                iterations=statement.iterations,
                syntax_node=statement.syntax_node,
                target=statement.target,
                value=_build_quantile(statement, probability),
            )
            uniform_statement = replace(
                statement,
                target=probability,
                distribution=build_distribution_call("dunif", make_scalar(0), make_scalar(1)),
                note="by its quantiles",
            )
            graph = graph.replace_statements({statement: [uniform_statement, quantile_statement]}, noise)
    return graph


def _build_quantile(statement: Stochastic, probability: Expr) -> Expr:
    distribution = statement.distribution
    quantile = library.make_derived_name("q", distribution.family.name)
    if distribution.family.is_bernoulli:
        return build_call("<", probability, distribution.args[0])
    if distribution.family.is_categorical:
        is_below_threshold = build_call(
            "<",
            build_call("cumsum", distribution.args[0]),
            build_call("*", probability, build_call("sum", distribution.args[0])),
        )
        return build_call("+", build_call("sum", is_below_threshold), make_scalar(1))
    if distribution.is_bounded or library.find_function(quantile, 1 + len(distribution.args)) is None:
        raise make_error(
            "unsupported",
            f"a standalone PyMC file cannot draw {statement.target.name}, "
            f"a recurrence of {distribution.family.name} with no observed descendants",
            statement.syntax_node.span if statement.syntax_node else None,
            help="use bugs2pymc run, or translate without --tuned",
        )
    return build_call(quantile, probability, *distribution.args)
