"""Backward sampling of the marginalized variables from their exact joint conditional, as IR statements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from bugs2pymc.analysis.graph_algorithms import concatenate_ranges
from bugs2pymc.ir.editing import build_constant, build_distribution_call
from bugs2pymc.ir.expressions import Call, Const, DistributionCall, Expr, FlatAccess, Ref, make_scalar, select_expr_rows
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr
from bugs2pymc.library.markov import MARKOV_MARGINALS, MARKOV_STATES, StepColumn
from bugs2pymc.library.softmax import DSOFTMAX, compute_state_weights
from bugs2pymc.transforms.marginalization.discrete.chain_tables import ChainTables
from bugs2pymc.transforms.marginalization.discrete.eliminate import Bucket, add_slope
from bugs2pymc.transforms.marginalization.discrete.emit import Emitter
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import ZERO, ScalarIR
from bugs2pymc.transforms.marginalization.discrete.tables import Domains
from bugs2pymc.transforms.rewrite import StatementProgram

type Target = tuple[FlatAccess, np.ndarray]  # marginalized elements, with their variable indices


def build_recovery(
    scalar_ir: ScalarIR,
    base_graph: Graph,
    buckets: list[Bucket],
    domains: Domains,
    targets: Sequence[Target],
    chains: ChainTables | None = None,
    has_marginals: bool = False,
) -> StatementProgram:
    """Return a program that draws `chains`, then each bucket in reverse elimination order, and assigns `targets`.

    `estimate_marginals` needs a program with `has_marginals`, if there are `chains`.
    """
    roots = [nodes for bucket in buckets for nodes in (bucket.log_weights, bucket.slopes)]
    emitter = Emitter(scalar_ir, base_graph, [*roots, *(chains.node_groups if chains else ())])
    chain_args = chains.emit_arguments(emitter) if chains else ()
    tables = []
    for bucket in buckets:
        table = emitter.emit_expression(bucket.log_weights)
        has_slopes = (bucket.slopes != ZERO).any()
        tables.append(add_slope(table, emitter.emit_expression(bucket.slopes)) if has_slopes else table)
    drawn_variables = [bucket.variables for bucket in buckets] + ([chains.variables] if chains else [])
    builder = _RecoveryBuilder(emitter.build_graph(), drawn_variables, domains, targets[0][0].name)
    statements = list(builder.build_chain_draw(chains, chain_args)) if chains else []
    statements += [builder.build_chain_marginals(chains, chain_args)] if chains and has_marginals else []
    statements += [
        statement
        for bucket, table in zip(buckets[::-1], tables[::-1], strict=True)
        for statement in builder.build_conditional_draw(bucket, table)
    ]
    statements += [builder.build_assignment(*target) for target in targets]
    temporary_names = frozenset(builder.graph.arrays.keys() - base_graph.arrays.keys())
    return StatementProgram(builder.graph, tuple(statements), temporary_names=temporary_names)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ChainMarginals(Deterministic):
    """Element `marginal_indices[k]` of the target is the probability of the domain value `value_indices[k]`."""

    marginal_indices: np.ndarray
    value_indices: np.ndarray


def estimate_marginals(recovery: StatementProgram, domains: Domains, values: ValueStore) -> np.ndarray:
    """Return the posterior probability of each domain value: its conditional probability averaged over `values`."""
    mass = np.where(domains.sizes[domains.variable_indices] == 1, float(values.draw_count), 0)
    for _, chunk_values in recovery.run_chunks(values, np.random.default_rng(0)):
        for statement in recovery.statements:
            if isinstance(statement, _ChainMarginals):
                sums = evaluate_expr(statement.target, chunk_values).sum(axis=0).ravel()
                mass[statement.value_indices] += sums[statement.marginal_indices]
            elif isinstance(statement, Stochastic) and statement.distribution.family is DSOFTMAX:
                variables = statement.target.flat_indices
                weights = compute_state_weights(evaluate_expr(statement.distribution.args[0], chunk_values))
                sums = (weights / weights.sum(axis=0)).mean(axis=1) * chunk_values.draw_count
                state, row = np.nonzero(np.arange(len(sums))[:, None] < domains.sizes[variables])
                mass[domains.offsets[variables[row]] + state] += sums[state, row % sums.shape[1]]
    return mass / values.draw_count


class _RecoveryBuilder:
    """Adds temporary arrays to `graph`. `state_array` holds the 0-based state of each variable."""

    def __init__(self, graph: Graph, drawn_variables: list[np.ndarray], domains: Domains, name_prefix: str) -> None:
        self.graph, self.domains, self.name_prefix = graph, domains, name_prefix
        # Single-valued variables are fixed at state 0, as is the last variable, which pads short scopes.
        known_values = np.zeros(len(domains.sizes))
        for variables in drawn_variables:
            known_values[variables] = np.nan
        self.state_array = self._add_array("state", known_values)

    def build_chain_draw(self, chains: ChainTables, args: tuple[Expr, ...]) -> Iterator[Deterministic | Stochastic]:
        indices = np.arange(len(chains.variables))
        name = self._add_array("uniform", np.full(len(indices), np.nan))
        yield Stochastic(
            iterations=IterationSpace(len(indices)),
            target=FlatAccess(name, indices),
            distribution=build_distribution_call("dunif", make_scalar(0), make_scalar(1)),
            role=Role.GENERATED,
        )
        step_indices, uniforms = Const(chains.step_indices[None].astype(float)), FlatAccess(name, indices[None])
        states: Expr = Call(MARKOV_STATES, (*args, step_indices, uniforms), indices.shape)
        if (shifts := chains.lower_values - self.domains.lower_values[chains.variables]).any():
            states = build_call("+", states, Const(shifts[None].astype(float)))
        yield Deterministic(
            iterations=IterationSpace(),
            target=FlatAccess(self.state_array, chains.variables[None]),
            value=states,
            note=f"the states of {self.name_prefix}, by backward sampling",
        )

    def build_chain_marginals(self, chains: ChainTables, args: tuple[Expr, ...]) -> Deterministic:
        domains, sizes = self.domains, chains.steps[:, StepColumn.SIZE]
        shape = (len(sizes), int(sizes.max()))
        name = self._add_array("marginals", np.full(shape, np.nan))
        # `estimate_marginals` counts a variable with one value separately.
        counts = sizes[chains.step_indices] * (domains.sizes[chains.variables] > 1)
        first_indices = (domains.offsets - domains.lower_values)[chains.variables] + chains.lower_values
        return _ChainMarginals(
            iterations=IterationSpace(),
            target=FlatAccess(name, np.arange(prod(shape)).reshape(1, *shape)),
            value=Call(MARKOV_MARGINALS, args, shape),
            marginal_indices=concatenate_ranges(chains.step_indices * shape[1], counts),
            value_indices=concatenate_ranges(first_indices, counts),
        )

    def build_conditional_draw(self, bucket: Bucket, table: Expr) -> Iterator[Deterministic | Stochastic]:
        """Draw the variables of `bucket`. `table` has one row of log weights for each distinct case."""
        layout, shape = bucket.layout, bucket.log_weights.shape
        if (layout.extents > 1).any():
            table_name = self._add_array("log_weights", np.full(shape, np.nan))
            yield Deterministic(
                iterations=IterationSpace(shape[0]),
                target=FlatAccess(table_name, np.arange(bucket.log_weights.size).reshape(shape)),
                value=table,
                note=f"the conditional of {self.name_prefix}, for each distinct case and each state",
            )
            neighbours = FlatAccess(self.state_array, layout.scope % len(self.domains.sizes))
            entry_offset = build_call("inprod", neighbours, Const(layout.strides.astype(float)))
            case_index = self._look_up("case", bucket.weight_rows + 1.0, entry_offset, layout.offsets)
            table = Ref(table_name, shape, (case_index, Const(np.arange(1.0, shape[1] + 1)[None])))
        else:
            table = select_expr_rows(table, bucket.weight_rows[layout.offsets])
        yield Stochastic(
            iterations=IterationSpace(len(bucket.variables)),
            target=FlatAccess(self.state_array, bucket.variables),
            distribution=DistributionCall(DSOFTMAX, (table,)),
            role=Role.GENERATED,
        )

    def build_assignment(self, target: FlatAccess, variables: np.ndarray) -> Deterministic:
        """Convert the states of `variables` to the values of `target`."""
        domains, state = self.domains, FlatAccess(self.state_array, variables)
        first_values = domains.values[domains.offsets]
        if (domains.values[domains.offsets + domains.sizes - 1] - first_values == domains.sizes - 1).all():
            shift = first_values[variables]
            value = build_call("+", state, build_constant(shift)) if shift.any() else state
        else:
            value = self._look_up("values", domains.values.astype(float), state, domains.offsets[variables])
        return Deterministic(
            iterations=IterationSpace(len(variables)), target=target, value=value, note=f"{target.name}, from its state"
        )

    def _look_up(self, suffix: str, table: np.ndarray, index: Expr, offsets: np.ndarray) -> Ref:
        """Return `table[offsets + index]`, with 0-based indices."""
        return Ref(self._add_array(suffix, table), table.shape, (build_call("+", index, Const(offsets + 1.0)),))

    def _add_array(self, suffix: str, known_values: np.ndarray) -> str:
        name = self.graph.make_unique_name(f"{self.name_prefix}.{suffix}")
        self.graph = replace(self.graph, arrays={**self.graph.arrays, name: Array(name, known_values)})
        return name
