"""Integrates out the latent nodes of units, once for each class of equal units, on a grid with a checked error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from bugs2pymc.ir.editing import filter_rows, format_target_names
from bugs2pymc.ir.expressions import Const, collect_accesses
from bugs2pymc.ir.graph import Graph, IterationSpace, Potential, Role, Statement
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.patterns.units import MIN_UNIT_COUNT, UnitFamily, find_unit_families
from bugs2pymc.transforms.marginalization.units.copies import UnsupportedUnitError
from bugs2pymc.transforms.marginalization.units.grid import Grid, Rule, build_axes, build_grid
from bugs2pymc.transforms.marginalization.units.recovery import TableCompiler, UnitRecovery, UnitSampler
from bugs2pymc.transforms.marginalization.units.rule_choice import RuleChooser
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.simplification.dead_code import build_live_graph
from bugs2pymc.transforms.tuning import PilotDraws, TransformArguments, Tuner

MAX_CONTINUOUS_COUNT = 2  # nodes in a unit; a grid for 3 exceeds the table limit before it is accurate
MIN_CLASS_SIZE = 8  # heuristic: rejection sampling waits long for a rarer outcome, and NUTS samples its few units fast
MIN_DISCRETE_STATE_COUNT = 50  # heuristic: variable elimination is as fast with fewer states
MAX_FAMILY_COUNT = 12  # heuristic: each has statements of its own, which take time to compile
# On the standard deviation of the error in the log posterior density, which bounds the bias of any posterior mean in
# units of its standard deviation. The Monte Carlo error at an ESS of 4000 is 0.016.
MAX_LOG_DENSITY_ERROR = 0.005


def marginalize_units(
    graph: Graph, compile_table: TableCompiler, rules: Sequence[Rule | None] | None = None
) -> Rewrite | None:
    """`rules` has an entry for each integrable family. None leaves a family as it is."""
    families = find_integrable_families(graph)
    rules = list(rules or [Rule()] * len(families))
    source_graph, checked_grids, samplers, potentials, descriptions = graph, {}, [], [], []
    kept_rows: dict[Statement, np.ndarray] = {}
    for family_index, family in enumerate(families):
        if (rule := rules[family_index]) is None:
            continue
        try:
            grid = build_grid(graph, family, rule)
            samplers.append(UnitSampler(source_graph, family, grid, compile_table))
        except UnsupportedUnitError:
            continue
        graph = grid.program.graph
        if count_continuous_nodes(family):
            tolerance = MAX_LOG_DENSITY_ERROR / len(families)  # their errors may add up
            checked_grids[family_index] = RuleChooser(source_graph, family, compile_table, tolerance), rule, grid
        class_sizes = family.count_class_members(graph)
        potentials.append(
            Potential(
                name=f"{family.get_stochastic(Role.LATENT)[0].target.name}_integrated",
                value=build_call("*", Const(class_sizes.astype(float)), grid.log_integrals),
                iterations=IterationSpace(len(class_sizes)),
            )
        )
        for statement, rows in family.rows.items():
            kept_rows.setdefault(statement, np.ones(statement.iterations.row_count, bool))[rows] = False
        method = "integrated out by quadrature" if count_continuous_nodes(family) else "marginalized"
        descriptions.append(
            f"{format_target_names(family.get_stochastic(Role.LATENT))}: {method} "
            f"in {family.unit_count:,} units ({len(class_sizes):,} distinct), and drawn after sampling"
        )
    if not samplers:
        return None
    graph = graph.replace_statements({statement: filter_rows(statement, mask) for statement, mask in kept_rows.items()})
    return Rewrite(
        build_live_graph(Graph(graph.arrays, (*graph.statements, *potentials), graph.constants)),
        tuple(dict.fromkeys(descriptions)),
        UnitRecovery(source_graph, (), samplers=tuple(samplers)),
        tuner=_GridTuner(rules, checked_grids) if checked_grids else None,
    )


def find_integrable_families(graph: Graph) -> list[UnitFamily]:
    """Return the families with a small grid, restricted to the units that it pays to integrate."""
    families = []
    for family in find_unit_families(graph)[:MAX_FAMILY_COUNT]:
        continuous_count = count_continuous_nodes(family)
        try:
            if continuous_count > MAX_CONTINUOUS_COUNT or not _has_independent_bounds(family):
                continue
            state_count = prod(len(axis.values) for axis in build_axes(family, 0) if not axis.is_indicator)
        except UnsupportedUnitError:
            continue
        if continuous_count:
            unit_classes = family.classify_units(graph)[1]
            family = family.select_units(np.bincount(unit_classes)[unit_classes] >= MIN_CLASS_SIZE)
        if family.unit_count >= MIN_UNIT_COUNT if continuous_count else state_count >= MIN_DISCRETE_STATE_COUNT:
            families.append(family)
    return families


def count_continuous_nodes(family: UnitFamily) -> int:
    return sum(
        family.rows[statement].shape[1]
        for statement in family.get_stochastic(Role.LATENT)
        if not statement.distribution.family.is_discrete
    )


def _has_independent_bounds(family: UnitFamily) -> bool:
    """Return whether proposals follow the prior: a draw normalizes its bounds, so their mass must be constant."""
    unit_arrays = {statement.target.name for statement in family.rows}
    return not any(
        access.name in unit_arrays
        for statement in family.get_stochastic(Role.LATENT)
        if statement.distribution.is_bounded and not statement.distribution.is_normalized
        for access in collect_accesses(*statement.inputs)
    )


@dataclass(frozen=True, eq=False)
class _GridTuner(Tuner):
    rules: list[Rule | None]
    checked_grids: dict[int, tuple[RuleChooser, Rule, Grid]]  # by family index

    def update_arguments(self, pilot_draws: PilotDraws) -> TransformArguments:
        rules = list(self.rules)
        for family_index, (chooser, rule, grid) in self.checked_grids.items():
            rules[family_index] = chooser.choose_rule(rule, grid, pilot_draws.values)
        return {} if rules == self.rules else {marginalize_units: {"rules": rules}}
