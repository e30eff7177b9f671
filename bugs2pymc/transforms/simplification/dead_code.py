"""Dead code elimination: keep only the statements that the log density depends on."""

import numpy as np

from bugs2pymc.analysis.reachability import find_rows_read_by
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.ir.editing import filter_rows, get_density_statements
from bugs2pymc.ir.expressions import collect_accesses
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph, Potential, Statement
from bugs2pymc.transforms.rewrite import Rewrite

# Heuristic: above this fraction of live rows, computing the dead rows costs less than the gathers of a ragged loop.
LIVE_FRACTION_THRESHOLD = 0.5


def eliminate_dead_code(graph: Graph) -> Rewrite | None:
    """Remove generated nodes and deterministics that no density reads. They are recomputed from the source model."""
    density_statements = get_density_statements(graph)
    live_masks = find_rows_read_by(graph, density_statements)
    root_statements: set[Statement] = set(density_statements)
    replacements: dict[Statement, list[Statement]] = {}
    defined_masks = {
        name: definition_map.statement_index != UNDEFINED_INDEX for name, definition_map in graph.definitions.items()
    }
    for component in schedule_statements(graph):
        for statement in component.statements:
            if isinstance(statement, Potential) or statement in root_statements:
                continue
            live_rows = live_masks[statement] & isinstance(statement, Deterministic)
            is_mostly_live = component.levels is None and live_rows.mean() > LIVE_FRACTION_THRESHOLD
            if live_rows.all() or (is_mostly_live and _has_defined_inputs(statement, graph, defined_masks)):
                continue
            replacements[statement] = filter_rows(statement, live_rows)
            defined_masks[statement.target.name][statement.target.flat_indices[~live_rows]] = False
    return Rewrite(graph.replace_statements(replacements)) if replacements else None


def build_live_graph(graph: Graph) -> Graph:
    rewrite = eliminate_dead_code(graph)
    return rewrite.graph if rewrite else graph


def _has_defined_inputs(statement: Statement, graph: Graph, defined_masks: dict[str, np.ndarray]) -> bool:
    for access in collect_accesses(*statement.inputs):
        flat_indices = access.get_candidate_indices()[graph.compute_unknown_mask(access)]
        if len(flat_indices) and not (access.name in defined_masks and defined_masks[access.name][flat_indices].all()):
            return False
    return True
