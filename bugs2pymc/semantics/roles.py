"""Classification of stochastic rows as observed, latent or generated, and the semantics of their bounds."""

from dataclasses import replace

import numpy as np

from bugs2pymc import library
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.analysis.value_properties import is_integer
from bugs2pymc.errors import make_error
from bugs2pymc.ir.expressions import Const, DistributionCall, Expr
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_constants
from bugs2pymc.library.multivariate import DDIRCH, DDIRCH_ROUNDED
from bugs2pymc.semantics.symbol_table import SymbolTable
from bugs2pymc.syntax import tree

# Above the rounding error of a float64 sum, and far below that of proportions typed with a few decimals.
SIMPLEX_TOLERANCE = 1e-9


def mark_observed(graph: Graph, symbols: SymbolTable) -> Graph:
    """Split stochastic statements into observed and unobserved rows, and resolve the semantics of their bounds."""
    replacements: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.LATENT):
        unknown_mask = graph.compute_unknown_mask(statement.target)
        missing_counts = unknown_mask.sum(axis=1)
        row_labels = (missing_counts > 0).astype(int) + (
            missing_counts == unknown_mask.shape[1]
        )  # 0 observed, 1 partly, 2 unobserved
        replacements[statement] = []
        for label, substatement in split_statement(statement, row_labels, graph):
            if label == 1 and not substatement.distribution.family.is_partly_observable:
                raise make_error(
                    "partly-observed",
                    f"{statement.target.name} has data for only some of the "
                    f"elements that {substatement.distribution.family.name} defines",
                    _get_relation(statement).target.span,
                    help="give all of them or none; only a multivariate normal or t may be partly observed",
                )
            replacements[statement].append(
                _lower_observed(substatement, graph, symbols)
                if label == 0
                else _lower_unobserved(substatement, symbols)
            )
    return graph.replace_statements(replacements)


def split_statement[B: Statement](statement: B, row_labels: np.ndarray, graph: Graph) -> list[tuple[int, B]]:
    """Split `statement` into one statement for each distinct value of `row_labels`."""
    unique_labels = np.flatnonzero(np.bincount(row_labels)).tolist()
    if len(unique_labels) == 1:
        return [(unique_labels[0], statement)]
    substatements = [(label, statement.select_rows(np.flatnonzero(row_labels == label))) for label in unique_labels]
    return [
        (label, substatement.map_inputs(lambda expr: fold_constants(expr, graph)))  # type: ignore[misc]
        for label, substatement in substatements
    ]


def _get_relation(statement: Stochastic) -> tree.Stochastic:
    assert isinstance(statement.syntax_node, tree.Stochastic)
    return statement.syntax_node


def accepts_fractional_counts(distribution: DistributionCall) -> bool:
    """Return whether the WinBUGS dialect accepts non-integer data for `distribution`."""
    return distribution.family.fractional_variant is not None and not distribution.is_bounded


def _lower_observed(statement: Stochastic, graph: Graph, symbols: SymbolTable) -> Stochastic:
    distribution = statement.distribution
    if distribution.is_bounded and not _is_truncation(statement, symbols):
        distribution = DistributionCall(distribution.family, distribution.args)
    elif distribution.is_bounded:
        distribution = replace(distribution, is_normalized=distribution.family.is_proper)
    if accepts_fractional_counts(distribution):
        count_arrays = [graph.arrays[statement.target.name].known_values.ravel()[statement.target.flat_indices]]
        count_arrays += [size.value for size in distribution.args[1:] if isinstance(size, Const)]
        if not all(is_integer(counts).all() for counts in count_arrays):
            span = _get_relation(statement).span
            symbols.ambiguities[span] = tree.Ambiguity(
                span, jags="an error: a count is not an integer", winbugs="a density that accepts fractional counts"
            )
            if symbols.dialect == "winbugs" and (
                family := library.find_distribution(distribution.family.fractional_variant or "")
            ):
                distribution = replace(distribution, family=family)
    if distribution.family is DDIRCH:
        proportions = graph.arrays[statement.target.name].known_values.ravel()[statement.target.flat_indices]
        if not np.allclose(proportions.sum(axis=1), 1, rtol=0, atol=SIMPLEX_TOLERANCE):
            distribution = replace(distribution, family=DDIRCH_ROUNDED)
    return replace(statement, distribution=distribution, role=Role.OBSERVED)


def _lower_unobserved(statement: Stochastic, symbols: SymbolTable) -> Statement:
    distribution = statement.distribution
    if distribution.family.observable_function:
        value = (
            distribution.args[0]
            if distribution.family.observable_function is library.ObservableFunction.SUM
            else build_call(distribution.family.name, *distribution.args)
        )
        return Deterministic(
            iterations=statement.iterations, syntax_node=statement.syntax_node, target=statement.target, value=value
        )
    if distribution.is_bounded:
        bounds = _get_relation(statement).bounds
        assert bounds is not None
        # With constant operands the normalizing constant is fixed, so I() is a proper prior in either dialect.
        is_constant_prior = bounds.kind == "I" and _are_constant(distribution.operands) and distribution.family.has_cdf
        return replace(
            statement,
            distribution=replace(
                distribution,
                is_normalized=distribution.family.is_proper
                and (is_constant_prior or _is_truncation(statement, symbols)),
            ),
        )
    return statement


def _are_constant(exprs: tuple[Expr, ...]) -> bool:
    return all(isinstance(expr, Const) for expr in exprs)


def _is_truncation(statement: Stochastic, symbols: SymbolTable) -> bool:
    """Return whether the density is normalized over its bounds. In JAGS, `I()` with constant parameters is too."""
    distribution, bounds = statement.distribution, _get_relation(statement).bounds
    assert bounds is not None
    if bounds.kind == "I" and _are_constant(distribution.args) and distribution.family.has_cdf:
        if not _are_constant(distribution.operands):
            symbols.ambiguities[bounds.span] = tree.Ambiguity(
                bounds.span,
                jags="truncation: the density is divided by the probability of the bounds",
                winbugs="a constraint: the density is not divided by the probability of the bounds",
            )
        return symbols.dialect == "jags"
    if bounds.kind == "T" and distribution.family.is_proper and not distribution.family.has_cdf:
        raise make_error("unsupported", f"{distribution.family.name} cannot be truncated", bounds.span)
    return bounds.kind == "T"


def resolve_order_constraints(graph: Graph, symbols: SymbolTable) -> Graph:
    """Treat nodes that bound each other as WinBUGS order constraints, which are not normalized."""
    replacements: dict[Statement, list[Statement]] = {}
    for component in schedule_statements(graph):
        for statement in component.statements:
            if (
                component.has_bound_cycle
                and isinstance(statement, Stochastic)
                and statement.distribution.is_bounded
                and statement.distribution.is_normalized
            ):
                bounds = _get_relation(statement).bounds
                assert bounds is not None
                if bounds.kind == "T":
                    raise make_error(
                        "directed-cycle",
                        f"{statement.target.name} is truncated by nodes that depend on it",
                        bounds.span,
                        help="write I(,) for an order constraint, or bound each node by earlier ones only",
                    )
                symbols.ambiguities.pop(bounds.span, None)
                replacements[statement] = [
                    replace(statement, distribution=replace(statement.distribution, is_normalized=False))
                ]
    return graph.replace_statements(replacements) if replacements else graph


def mark_generated(graph: Graph) -> Graph:
    """Mark as generated the latent rows that neither are evidence nor have any among their descendants."""
    cyclic_statements = {
        statement
        for component in schedule_statements(graph)
        if component.has_bound_cycle
        for statement in component.statements
    }
    evidence = [
        statement
        for statement in graph.get_stochastic(Role.OBSERVED, Role.LATENT)
        if statement in cyclic_statements
        or not graph.compute_unknown_mask(statement.target).all()
        or (statement.distribution.is_bounded and not statement.distribution.is_normalized)
        or statement.distribution.family.is_potential
        or not statement.distribution.family.is_drawable
    ]
    informed_rows = find_ancestors(
        graph, [expr for statement in evidence for expr in (statement.target, *statement.inputs)]
    ).row_masks
    replacements: dict[Statement, list[Statement]] = {}
    for statement in graph.get_stochastic(Role.LATENT):
        substatements = split_statement(statement, (~informed_rows[statement]).astype(int), graph)
        replacements[statement] = [
            replace(substatement, role=Role.GENERATED) if is_generated else substatement
            for is_generated, substatement in substatements
        ]
    return graph.replace_statements(replacements)
