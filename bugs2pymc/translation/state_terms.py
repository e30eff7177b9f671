"""The density terms of a marginalized array, as formulas of one state and, in a chain, of the state before it."""

from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.ir.editing import broadcast_rows, is_fixed_access
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    Ref,
    make_scalar,
    map_children,
    select_expr_rows,
    walk_expressions,
)
from bugs2pymc.ir.graph import Deterministic, Graph, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr
from bugs2pymc.library.distribution import MIN_POSITIVE_VALUE
from bugs2pymc.library.domains import PROBABILITY
from bugs2pymc.patterns.latent_states import LatentStates
from bugs2pymc.translation.inputs import collect_read_names, find_single_definition
from bugs2pymc.translation.row_merging import is_symbolic

MAX_PROBABILITY = 1 - 1e-16  # the largest float64 below 1
PROBE_DRAW_COUNT = 32  # heuristic: random states at which to look for parameters on the boundary of their domain
MAX_INLINED_NODE_COUNT = 60  # heuristic: an expression of this many nodes takes about three lines
CLIPPING_COMMENT = "(clipped, as an impossible state would make the gradient NaN)"


@dataclass(frozen=True, eq=False)
class StateAccess(Ref):
    """An access to the marginalized array, whose value is the state of the term or the one before it."""

    is_previous: bool = False


@dataclass(frozen=True, eq=False)
class StateTerm:
    source: Stochastic  # a key of `LatentStates.terms`
    statement: Stochastic  # reads the states only through `StateAccess`
    unclipped_args: tuple[Expr, ...]
    inlined_statements: tuple[Deterministic, ...]
    has_valid_params: bool  # in PyMC, one invalid parameter sets the log density of every element and state to -inf

    @property
    def source_statements(self) -> list[Statement]:
        return [*self.inlined_statements, self.source]

    @property
    def is_clipped(self) -> bool:
        """Whether a probability or rate is kept away from the boundary of its domain."""
        return self.statement.distribution.args != self.unclipped_args

    @property
    def is_plain(self) -> bool:
        """Whether `pm.logp` of the family's PyMC class is the log density."""
        return self.has_valid_params and not self.statement.distribution.is_bounded


@dataclass(frozen=True, eq=False)
class StateFormulas:
    terms: tuple[StateTerm, ...]
    deterministics: tuple[Deterministic, ...]  # those that the terms still read, in topological order


def build_state_formulas(states: LatentStates, graph: Graph) -> StateFormulas:
    """Return the terms of `states`, with the deterministic statements between them substituted where possible."""
    inliner, probe_values = _Inliner(states, graph), _probe_states(states, graph)
    definitions = [inliner.add_definition(statement) for statement in states.deterministics]
    terms = []
    for source in states.terms:
        statement, inlined_statements = inliner.rewrite_statement(source)
        arg_values = [evaluate_expr(arg, probe_values) for arg in source.distribution.args]
        distribution, has_valid_params = _clip_parameters(statement.distribution, arg_values)
        clipped_statement = replace(statement, distribution=distribution)
        terms.append(
            StateTerm(source, clipped_statement, statement.distribution.args, inlined_statements, has_valid_params)
        )
    read_names = collect_read_names([term.statement for term in terms], definitions)
    return StateFormulas(tuple(terms), tuple(s for s in definitions if s.target.name in read_names))


class _Inliner:
    def __init__(self, states: LatentStates, graph: Graph) -> None:
        self.states, self.graph = states, graph
        self.definitions: dict[Deterministic, tuple[Deterministic, tuple[Deterministic, ...]]] = {}

    def add_definition(self, statement: Deterministic) -> Deterministic:
        self.definitions[statement] = self.rewrite_statement(statement)
        return self.definitions[statement][0]

    def rewrite_statement[S: (Deterministic, Stochastic)](self, statement: S) -> tuple[S, tuple[Deterministic, ...]]:
        """Return `statement` in terms of `StateAccess`, and the statements that were substituted into it."""
        inlined_statements: list[Deterministic] = []
        rewritten = statement.map_inputs(lambda expr: self._rewrite_expr(expr, statement, inlined_statements))
        return rewritten, tuple(dict.fromkeys(inlined_statements))

    def _rewrite_expr(
        self, expr: Expr, reader: Deterministic | Stochastic, inlined_statements: list[Deterministic]
    ) -> Expr:
        if isinstance(expr, Ref | FlatAccess) and expr.name == self.states.name:
            shape = self.graph.arrays[expr.name].shape
            columns = np.unravel_index(expr.get_candidate_indices()[:, 0], shape) if shape else ()
            indices = expr.indices if isinstance(expr, Ref) else tuple(Const(column + 1.0) for column in columns)
            return StateAccess(expr.name, shape, indices, is_previous=expr in self.states.lagged_accesses)
        if isinstance(expr, Ref) and (found := self._find_value(expr, reader)):
            source, value = found
            inlined_statements += [*self.definitions[source][1], source]
            return value
        return map_children(expr, lambda child: self._rewrite_expr(child, reader, inlined_statements))

    def _find_value(self, access: Ref, reader: Deterministic | Stochastic) -> tuple[Deterministic, Expr] | None:
        """Return the statement that defines all of `access`, and its formula in the loops of `reader`."""
        if not is_fixed_access(access):
            return None
        flat_indices = broadcast_rows(access.flat_indices, reader.iterations.row_count)
        source, rows = find_single_definition(self.graph, access.name, flat_indices) or (None, flat_indices)
        if not isinstance(source, Deterministic) or source not in self.definitions:
            return None
        value = select_expr_rows(self.definitions[source][0].value, rows)
        is_short = len(list(walk_expressions(value))) <= MAX_INLINED_NODE_COUNT
        return (source, value) if is_short and is_symbolic(reader.iterations, value) else None


def _probe_states(states: LatentStates, graph: Graph) -> ValueStore:
    """Evaluate the graph at random states. Other unknowns are NaN, so any number is structural."""
    values, size = ValueStore(graph, PROBE_DRAW_COUNT), graph.arrays[states.name].size
    draws = np.random.default_rng(0).integers(int(states.lower), int(states.upper) + 1, (PROBE_DRAW_COUNT, size))
    draws[0], draws[1] = states.lower, states.upper
    values.store_value(FlatAccess(states.name, np.arange(size)), draws)
    compute_variables(graph, values, {statement.target.name for statement in states.deterministics})
    return values


def _clip_parameters(distribution: DistributionCall, arg_values: list[np.ndarray]) -> tuple[DistributionCall, bool]:
    """Return `distribution` with no probability or rate of exactly 0 or 1, and whether `pm.logp` accepts it."""
    family, args = distribution.family, list(distribution.args)
    if family.is_discrete and args and not isinstance(args[0], Const):
        if (family.is_zero_at_zero or family.is_bernoulli or family.is_categorical) and (arg_values[0] == 0).any():
            args[0] = build_call("pmax", args[0], make_scalar(MIN_POSITIVE_VALUE))
        if family.params[0].domain is PROBABILITY and (arg_values[0] == 1).any():
            args[0] = build_call("pmin", args[0], make_scalar(MAX_PROBABILITY))
    has_valid_params = all(
        dims or (param.domain.contains_values(value) | np.isnan(value)).all()
        for param, dims, value in zip(family.params, family.arg_dims, arg_values, strict=False)
    )
    return replace(distribution, args=tuple(args)), has_valid_params
