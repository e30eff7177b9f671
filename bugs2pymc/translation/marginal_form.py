"""Replace a mixture or a hidden Markov chain by placeholder statements, which `MarginalizationIdiom` prints."""

from dataclasses import dataclass, fields, replace

import numpy as np

from bugs2pymc.analysis.reachability import find_descendants
from bugs2pymc.ir.editing import build_distribution_call, collect_accessed_indices
from bugs2pymc.ir.expressions import Const, DistributionCall, Expr, FlatAccess, Ref, collect_accesses, make_scalar
from bugs2pymc.ir.graph import Graph, Role, Statement, Stochastic
from bugs2pymc.library.code import Code
from bugs2pymc.library.domains import ANY_NUMBER, Param
from bugs2pymc.library.special import DFLAT
from bugs2pymc.patterns.latent_states import LatentStates
from bugs2pymc.syntax import tree
from bugs2pymc.translation.inputs import walk_unfolded
from bugs2pymc.translation.sizes import SizeResolver, SymbolicSize
from bugs2pymc.translation.state_terms import StateFormulas
from bugs2pymc.translation.statement_printer import StatementPrinter


@dataclass(frozen=True, eq=False, kw_only=True)
class MarginalizedTerm(Stochastic):
    """A term of `states`. An observed one reads what the marginal likelihood reads, and a prior is now generated."""

    states: LatentStates
    formulas: StateFormulas
    source_graph: Graph
    variables: dict[str, Code]  # shared by the terms: what the printed likelihood defines for the printed recovery


def replace_terms(graph: Graph, states: LatentStates, formulas: StateFormulas) -> Graph:
    """Return `graph` with placeholders that only order the statements: their densities have no meaning."""
    args = _collect_inputs(graph, states)
    params = tuple(Param(f"input{index}", ANY_NUMBER) for index in range(len(args)))
    inputs = DistributionCall(replace(DFLAT, name="marginal", params=params, signature="", is_flat=False), args)
    replacements: dict[Statement, list[Statement]] = {}
    variables: dict[str, Code] = {}
    for term in states.terms:
        attributes = {field.name: getattr(term, field.name) for field in fields(term)}
        placeholder = MarginalizedTerm(
            **attributes, states=states, formulas=formulas, source_graph=graph, variables=variables
        )
        if term.role is Role.OBSERVED:
            replacements[term] = [replace(placeholder, distribution=inputs)]
        else:
            replacements[term] = [replace(placeholder, distribution=_build_support(term, states), role=Role.GENERATED)]
    return graph.replace_statements(replacements)


def _collect_inputs(graph: Graph, states: LatentStates) -> tuple[Expr, ...]:
    """Return one-row expressions that read the unknown elements and the constants that the terms need."""
    local_names = {statement.target.name for statement in states.deterministics}
    constants = [statement for statement in graph.constants if statement.target.name in local_names]
    statements: list[Statement] = [*constants, *states.deterministics, *states.terms]
    exprs = [expr for statement in statements for expr in statement.inputs]
    accesses = [access for access in collect_accesses(*exprs) if access.name not in {*local_names, states.name}]
    nodes = walk_unfolded(*exprs, *(term.target for term in states.terms))
    refs = {node.name: node for node in nodes if isinstance(node, Ref) and node.name not in local_names}
    return (
        *(FlatAccess(name, np.unique(indices)[None]) for name, indices in collect_accessed_indices(accesses).items()),
        *(Const(np.zeros(1), replace(ref, indices=(make_scalar(1),) * len(ref.indices))) for ref in refs.values()),
    )


def _build_support(prior: Stochastic, states: LatentStates) -> DistributionCall:
    """Return a distribution without parents, from which the range of `prior` as an index follows."""
    if prior.distribution.family.is_categorical:
        return build_distribution_call("dcat", Const(np.ones((1, int(states.upper)))))
    if prior.distribution.family.is_bernoulli:
        return build_distribution_call("dbern", make_scalar(0.5))
    return build_distribution_call("dbin", make_scalar(0.5), make_scalar(states.upper))


def resolve_last_state(states: LatentStates, printer: StatementPrinter) -> SymbolicSize:
    """Return the largest state, as a formula if the data may change it."""
    upper = int(states.upper)
    for prior in states.priors:
        distribution, relation = prior.distribution, prior.syntax_node
        if distribution.family.is_bernoulli:
            return SymbolicSize(None, upper)
        is_plain_categorical = distribution.family.is_categorical and not distribution.is_bounded
        if is_plain_categorical and isinstance(relation, tree.Stochastic):
            length = _resolve_vector_length(relation.dist.args[0], printer.sizes)
            if length and length.value == upper:
                return length
    printer.hardcoded_state_counts.append(states.name)
    return SymbolicSize(None, upper)


def _resolve_vector_length(node: tree.Expr, sizes: SizeResolver) -> SymbolicSize | None:
    """Return the length of a vector such as `p`, `P[z[t], ]` or `p[1:K]`."""
    if not isinstance(node, tree.Ref):
        return None
    for axis, index in enumerate(node.indices or [None]):
        if index is None:
            return sizes.get_extent(node.name, axis)
        if isinstance(index, tree.Range) and sizes.resolve_size(index.first) == SymbolicSize(None, 1):
            return sizes.resolve_size(index.last)
    return None


def find_marginalized_names(graph: Graph) -> set[str]:
    return {statement.states.name for statement in graph.statements if isinstance(statement, MarginalizedTerm)}


def find_late_statements(graph: Graph, names: set[str]) -> set[Statement]:
    """Return the statements to print last, so that the forms with and without the arrays `names` share most lines."""
    if not names:
        return set()
    if not find_marginalized_names(graph):
        return _find_subtrees(graph, [s for s in graph.get_stochastic(Role.LATENT) if s.target.name in names])
    predictions = [s for s in graph.get_stochastic(Role.GENERATED) if not isinstance(s, MarginalizedTerm)]
    likelihoods = [s for s in graph.get_stochastic(Role.OBSERVED) if isinstance(s, MarginalizedTerm)]
    return {*_find_subtrees(graph, predictions), *likelihoods}


def _find_subtrees(graph: Graph, roots: list[Stochastic]) -> set[Statement]:
    row_masks = find_descendants(graph, [root.target for root in roots]).row_masks
    return {*roots, *(statement for statement, row_mask in row_masks.items() if row_mask.any())}
