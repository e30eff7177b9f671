"""The graph of a plain translation: the model as written, with only the changes that PyMC needs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bugs2pymc.analysis.censoring import find_censored_leaves
from bugs2pymc.analysis.scheduling import StrongComponent
from bugs2pymc.errors import BugsError
from bugs2pymc.ir.editing import build_potential
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    LogMass,
    Take,
)
from bugs2pymc.ir.graph import Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_bounds, evaluate_expr, fold_node
from bugs2pymc.library.traits import ObservableFunction
from bugs2pymc.semantics.resolver import Resolver
from bugs2pymc.semantics.symbol_table import RaggedRangeError, SymbolTable
from bugs2pymc.syntax import tree
from bugs2pymc.transforms import pipeline
from bugs2pymc.transforms.legalization.recurrences import legalize_recurrences
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.translation.idioms.irregular_recurrence import match_irregular_recurrence
from bugs2pymc.translation.row_merging import merge_folded_rows, merge_generated_rows
from bugs2pymc.translation.stochastic_recurrences import match_stochastic_recurrence, peel_first_steps


def build_plain_form(graph: Graph, transforms: Sequence[pipeline.Transform] = ()) -> tuple[list[Rewrite], Graph]:
    """Return the rewrites that PyMC needs to represent `graph` one to one, and the graph to print."""
    rewrites = pipeline.run_transforms(
        merge_generated_rows(graph),
        [
            *pipeline.STRUCTURAL_TRANSFORMS,
            _regroup_rows,
            *transforms,
            _legalize_unmatched_recurrences,
            _legalize_unmatched_recurrences,  # the first pass can split the rows of a matched recurrence
        ],
    )
    return rewrites, _separate_censoring(rewrites[-1].graph, graph)


def _regroup_rows(graph: Graph) -> Rewrite:
    return Rewrite(peel_first_steps(merge_folded_rows(graph)))


def _legalize_unmatched_recurrences(graph: Graph) -> Rewrite | None:
    def has_idiom(component: StrongComponent, graph: Graph) -> object:
        return match_stochastic_recurrence(component, graph) or match_irregular_recurrence(component, graph)

    return legalize_recurrences(graph, is_excluded=has_idiom)


def _separate_censoring(graph: Graph, original_graph: Graph) -> Graph:
    """Replace each censored variable by its interval probability and a truncated variable, generated if a leaf."""
    changes: dict[Statement, list[Statement]] = {}
    for statement, leaf_mask in find_censored_leaves(graph).items():
        distribution = _restore_symbolic_bounds(statement, original_graph)
        changes[statement] = [
            build_potential(statement, LogMass(distribution), "censored", "the probability of lying within the bounds"),
            replace(
                statement,
                distribution=replace(distribution, is_normalized=True),
                role=Role.GENERATED if leaf_mask.all() else statement.role,
                note="the censored values" if leaf_mask.all() else statement.note,
            ),
        ]
    for statement in graph.get_stochastic(Role.OBSERVED):
        if _has_redundant_bounds(statement, graph):
            changes[statement] = [
                replace(statement, distribution=replace(statement.distribution, lower=None, upper=None))
            ]
    return graph.replace_statements(changes) if changes else graph


def _has_redundant_bounds(statement: Stochastic, graph: Graph) -> bool:
    """Return whether the observed `statement` has constant censoring bounds that its values satisfy."""
    distribution = statement.distribution
    bounds = distribution.operands[len(distribution.args) :]
    if not bounds or distribution.is_normalized or not all(isinstance(bound, Const) for bound in bounds):
        return False
    values = ValueStore(graph)
    observed_values, (lower, upper) = evaluate_expr(statement.target, values), evaluate_bounds(distribution, values)
    return not statement.target.shape and bool(((observed_values >= lower) & (observed_values <= upper)).all())


def _restore_symbolic_bounds(statement: Stochastic, original_graph: Graph) -> DistributionCall:
    """Replace each tabulated censoring bound that equals a `dinterval` cut point by that cut point's expression."""
    resolver = Resolver(SymbolTable(dict(original_graph.arrays), "jags", ()), statement.iterations)
    cut_points = []
    for observed_statement in original_graph.get_stochastic(Role.OBSERVED):
        if observed_statement.distribution.family.observable_function is ObservableFunction.INTERVAL and isinstance(
            relation := observed_statement.syntax_node, tree.Stochastic
        ):
            with suppress(BugsError, RaggedRangeError):
                cut_point = resolver(relation.dist.args[1])
                cut_points += (
                    [fold_node(Take(cut_point, np.array(k))) for k in range(cut_point.shape[0])]
                    if len(cut_point.shape) == 1
                    else [cut_point]
                )

    def find_symbolic_bound(bound: Expr | None) -> Expr | None:
        if not isinstance(bound, Const) or bound.source_expr is not None:
            return bound
        return next(
            (
                point
                for point in cut_points
                if isinstance(point, Const) and not point.shape and (point.value == bound.value).all()
            ),
            bound,
        )

    return replace(
        statement.distribution,
        lower=find_symbolic_bound(statement.distribution.lower),
        upper=find_symbolic_bound(statement.distribution.upper),
    )
