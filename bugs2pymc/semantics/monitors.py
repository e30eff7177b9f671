"""Selection of the elements to monitor."""

from collections.abc import Iterable

import numpy as np

from bugs2pymc import syntax
from bugs2pymc.analysis.evaluation_plan import DEVIANCE, is_deviance
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.errors import Source, make_error, suggest_name
from bugs2pymc.ir.expressions import Call, Const, collect_accesses
from bugs2pymc.ir.graph import UNDEFINED_INDEX, Deterministic, Graph, IterationSpace, Role, Statement, Stochastic
from bugs2pymc.semantics.prominence import rank_arrays
from bugs2pymc.semantics.resolver import Resolver
from bugs2pymc.semantics.symbol_table import SymbolTable
from bugs2pymc.syntax import tree

# Larger arrays are not monitored by default, unless all are larger. Heuristic: keeps the summary to about one screen.
MAX_DEFAULT_MONITOR_ELEMENTS = 50


def select_monitors(graph: Graph, monitor_specs: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """Return sorted flat indices by array name for specs such as `p` or `p[2,1:3]`; with no specs, the defaults."""
    indices_by_name: dict[str, np.ndarray] = {}
    for monitor_spec in monitor_specs:
        name, flat_indices = _parse_monitor(graph, monitor_spec)
        indices_by_name[name] = (
            np.union1d(indices_by_name[name], flat_indices) if name in indices_by_name else np.unique(flat_indices)
        )
    return indices_by_name or _select_default_monitors(graph)


def find_defined_indices(graph: Graph, name: str) -> np.ndarray:
    """Return the flat indices of the elements of `name` that are known or defined by a statement."""
    mask = ~np.isnan(graph.arrays[name].known_values.ravel())
    return np.flatnonzero(
        mask | (graph.definitions[name].statement_index != UNDEFINED_INDEX) if name in graph.definitions else mask
    )


def _parse_monitor(graph: Graph, monitor_spec: str) -> tuple[str, np.ndarray]:
    if monitor_spec in graph.arrays:  # the name of a PyMC variable need not be a BUGS identifier
        return monitor_spec, np.arange(graph.arrays[monitor_spec].size)
    node = syntax.parse_expression(Source("<monitor>", monitor_spec))
    if not isinstance(node, tree.Ref):
        raise make_error("bad-monitor", f"cannot monitor {monitor_spec}: give a name, an element or a range", node.span)
    if is_deviance(node.name, graph):
        return DEVIANCE, np.zeros(1, int)
    if node.name not in graph.arrays:
        help_text = suggest_name(node.name, [*graph.arrays, DEVIANCE])
        raise make_error("bad-monitor", f"cannot monitor {node.name}: the model has no such node", help=help_text)
    access = Resolver(SymbolTable(dict(graph.arrays), "jags", ()), IterationSpace()).resolve_access(node)
    if not all(isinstance(index, Const) for index in access.indices):
        raise make_error("bad-monitor", f"cannot monitor {monitor_spec}: its indices must be fixed", node.span)
    return node.name, access.flat_indices.ravel()


def _select_default_monitors(graph: Graph) -> dict[str, np.ndarray]:
    """Select unobserved stochastic nodes, and deterministic ones that are scalar, sorted or no distribution's input."""
    stochastic_statements = graph.get_stochastic(Role.OBSERVED, Role.LATENT, Role.GENERATED)
    ancestor_rows = find_ancestors(
        graph, [expr for statement in stochastic_statements for expr in statement.inputs]
    ).row_masks
    sorting_statements = [statement for statement in graph.statements if _is_sorting(statement)]
    index_lists: dict[str, list[np.ndarray]] = {}
    for statement in graph.statements:
        is_unknown = isinstance(statement, Stochastic) and statement.role is not Role.OBSERVED
        is_output = isinstance(statement, Deterministic) and (
            not ancestor_rows[statement].any()
            or statement in sorting_statements
            or graph.arrays[statement.target.name].size == 1
        )
        if statement.syntax_node and statement.syntax_node.is_expansion:  # omit auxiliary nodes
            is_unknown = is_output = isinstance(statement, Deterministic)
        if isinstance(statement, Stochastic | Deterministic) and (is_unknown or is_output):
            index_lists.setdefault(statement.target.name, []).append(
                statement.target.get_candidate_indices()[graph.compute_unknown_mask(statement.target)]
            )
    # If the likelihood reads an array only in sorted order, its labels are arbitrary and R-hat would reject them.
    unsorted_names = _collect_input_names(
        statement for statement in sorting_statements if ancestor_rows[statement].any()
    )
    unsorted_names -= _collect_input_names(
        statement
        for statement in graph.statements
        if statement not in sorting_statements and (ancestor_rows[statement].any() or isinstance(statement, Stochastic))
    )
    ranks = rank_arrays(graph)
    indices_by_name = {
        name: np.unique(np.concatenate(index_lists[name]))
        for name in sorted(index_lists, key=ranks.__getitem__)
        if name not in unsorted_names
    }
    if not indices_by_name:
        indices_by_name = {
            statement.target.name: find_defined_indices(graph, statement.target.name) for statement in graph.constants
        }
    small_arrays = {
        name: flat_indices
        for name, flat_indices in indices_by_name.items()
        if len(flat_indices) <= MAX_DEFAULT_MONITOR_ELEMENTS
    }
    return (
        small_arrays
        or {name: flat_indices[:MAX_DEFAULT_MONITOR_ELEMENTS] for name, flat_indices in indices_by_name.items()}
        or {DEVIANCE: np.zeros(1, int)}
    )


def _is_sorting(statement: Statement) -> bool:
    value = statement.value if isinstance(statement, Deterministic) else None
    return isinstance(value, Call) and value.function.name in ("sort", "ranked")


def _collect_input_names(statements: Iterable[Statement]) -> set[str]:
    return {access.name for statement in statements for access in collect_accesses(*statement.inputs)}
