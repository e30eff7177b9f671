"""Mixtures: categorical labels that are independent given all other nodes, and stick-breaking weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from bugs2pymc.analysis.dependencies import get_log_density_term
from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.analysis.node_rows import NO_ROW
from bugs2pymc.analysis.reachability import find_ancestors, find_descendants, is_deterministic
from bugs2pymc.analysis.substitution import NodeSubstitution, SubstitutionError
from bugs2pymc.analysis.support import compute_constant_bounds, get_bound_expressions, has_random_support
from bugs2pymc.ir.editing import count_rows, find_definitions, get_density_statements
from bugs2pymc.ir.expressions import Const, Expr, collect_accesses, select_expr_rows
from bugs2pymc.ir.graph import Graph, IterationSpace, Potential, Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr

MAX_TABLE_SIZE = 5_000_000  # entries; heuristic: planning holds several index tables of this size
# Two rational functions that agree at random points are identical. The tolerance allows for rounding only.
IDENTITY_TEST_DRAW_COUNT, IDENTITY_TEST_TOLERANCE = 16, 1e-9


@dataclass(frozen=True, eq=False)
class LabelTerms:
    """The terms of the log density in `rows` of `statement`. They depend on the labels in `label_rows`."""

    statement: Stochastic | Potential
    rows: np.ndarray
    label_rows: np.ndarray
    table: Expr  # at each state in turn, for all terms, or for one if they are equal
    table_iterations: IterationSpace


@dataclass(frozen=True, eq=False)
class Mixture:
    labels: Stochastic
    prior: LabelTerms
    likelihoods: tuple[LabelTerms, ...]

    @property
    def weights(self) -> Expr:
        return self.labels.distribution.args[0]

    @property
    def state_count(self) -> int:
        return self.weights.shape[0]


@dataclass(frozen=True, eq=False)
class StickBreaking:
    """Weight `k` of `mixtures` is proportional to `v[k] * prod(1 - v[:k])`, for the beta nodes `v` of `sticks`.

    If there are fewer sticks than weights, the last weight is the remainder.
    """

    sticks: Stochastic  # with its rows in the order of the weights
    mixtures: tuple[Mixture, ...]


_MIXTURE_CACHE: WeakKeyDictionary[Graph, list[Mixture]] = WeakKeyDictionary()


def find_mixtures(graph: Graph) -> list[Mixture]:
    """Return a mixture for each categorical statement in which no term of the density depends on two nodes."""
    if graph in _MIXTURE_CACHE:
        return _MIXTURE_CACHE[graph]
    mixtures = _MIXTURE_CACHE[graph] = []
    for statement in graph.get_stochastic(Role.LATENT):
        if statement.distribution.family.is_categorical and statement.iterations.row_count > 1:
            try:
                mixtures.append(_match_mixture(graph, statement))
            except SubstitutionError:
                continue
    return mixtures


def _match_mixture(graph: Graph, labels: Stochastic) -> Mixture:
    substitution, state_count = NodeSubstitution(graph, [labels]), labels.distribution.args[0].shape[0]
    row_masks = substitution.dependents.row_masks
    readers = [reader for reader in get_density_statements(graph) if row_masks[reader].any()]
    row_count = sum(statement.iterations.row_count for statement in (labels, *readers))
    if row_masks[labels].any() or row_count * state_count > MAX_TABLE_SIZE:
        raise SubstitutionError

    def tabulate_terms(statement: Stochastic | Potential, has_equal_rows: bool = False) -> Iterator[LabelTerms]:
        for part in substitution.inline_dependents(get_log_density_term(statement), statement.iterations.row_count):
            if (part.node_rows == NO_ROW).any():
                continue
            term_count = 1 if has_equal_rows else len(part.rows)
            states, rows = np.divmod(np.arange(state_count * term_count), term_count)
            table = substitution.substitute_values(select_expr_rows(part.expr, rows), states + 1)
            counters = statement.iterations.select_rows(part.rows[rows]).counters or {"_row": rows}
            iterations = IterationSpace(len(rows), {"_state": states, **counters})
            yield LabelTerms(statement, part.rows, part.node_rows, table, iterations)

    for latent in graph.get_stochastic(Role.LATENT):
        # At a fixed position, the value of a continuous node would change with its bounds.
        bounds = () if latent.distribution.family.is_discrete else get_bound_expressions(latent.distribution)
        if any(map(substitution.dependents.intersects, bounds)):
            raise SubstitutionError
    (prior,) = tabulate_terms(labels, all(count_rows(operand) == 1 for operand in labels.inputs))
    return Mixture(labels, prior, tuple(terms for reader in readers for terms in tabulate_terms(reader)))


def find_component_elements(graph: Graph, mixtures: tuple[Mixture, ...]) -> dict[str, np.ndarray]:
    """Return, by array, the flat indices of the latent nodes that belong to one state only: `(state, count)`."""
    state_count, state_masks = mixtures[0].state_count, []
    for state in range(state_count):
        exprs = [
            select_expr_rows(terms.table, np.flatnonzero(terms.table_iterations.counters["_state"] == state))
            for mixture in mixtures
            for terms in mixture.likelihoods
        ]
        state_masks.append(find_ancestors(graph, exprs).element_masks)
    elements = {}
    latent_statements = graph.get_stochastic(Role.LATENT)
    for name in dict.fromkeys(statement.target.name for statement in latent_statements):
        targets = [
            statement.target.flat_indices.ravel() for statement in latent_statements if statement.target.name == name
        ]
        flat_indices = np.sort(np.concatenate(targets))
        is_read = np.array([masks[name][flat_indices] for masks in state_masks])
        is_owned = is_read & (is_read.sum(axis=0) == 1)
        if is_owned.any() and not np.ptp(is_owned.sum(axis=1)):
            elements[name] = flat_indices[is_owned.nonzero()[1]].reshape(state_count, -1)
    return elements


def find_stick_breaking(graph: Graph) -> Iterator[StickBreaking]:
    """Yield the beta statements whose only children are the labels of mixtures, however the weights are written."""
    mixture_by_labels = {mixture.labels: mixture for mixture in find_mixtures(graph)}
    for sticks in graph.get_stochastic(Role.LATENT) if mixture_by_labels else ():
        distribution = sticks.distribution
        if distribution.family.name != "dbeta" or not all(
            isinstance(bound, Const) for bound in distribution.operands[len(distribution.args) :]
        ):
            continue
        row_masks = find_descendants(graph, [sticks.target], is_deterministic).row_masks
        readers = [reader for reader in get_density_statements(graph) if row_masks[reader].any()]
        children = tuple(mixture_by_labels[reader] for reader in readers if reader in mixture_by_labels)
        sticks = sticks.select_rows(np.argsort(sticks.target.flat_indices))
        if (
            len(readers) == len(children)
            and len({mixture.state_count for mixture in children}) == 1
            and all(_has_stick_breaking_weights(graph, sticks, mixture) for mixture in children)
        ):
            yield StickBreaking(sticks, children)


def _has_stick_breaking_weights(graph: Graph, sticks: Stochastic, mixture: Mixture) -> bool:
    stick_count, state_count = sticks.iterations.row_count, mixture.state_count
    if state_count - stick_count not in (0, 1) or mixture.labels.distribution.is_bounded:
        return False
    lower, upper = compute_constant_bounds(sticks)
    # Some draws are close to the bounds, where a clamped weight would differ.
    shapes = np.geomspace(0.25, 4, IDENTITY_TEST_DRAW_COUNT)[:, None]
    fractions = np.random.default_rng(0).beta(shapes, shapes, (len(shapes), stick_count))
    stick_values = lower + (upper - lower) * fractions
    values = ValueStore(graph, len(shapes))
    values.store_value(sticks.target, stick_values)
    outputs = {access.name for access in collect_accesses(mixture.weights) if access.name in graph.definitions}
    compute_variables(graph, values, outputs)  # any other latent parent is NaN, and so fails the comparison
    weights = evaluate_expr(mixture.weights, values)
    expected = np.pad(stick_values, ((0, 0), (0, 1)), constant_values=1)
    expected[:, 1:] *= np.cumprod(1 - stick_values, axis=1)
    expected = expected[:, None, :state_count]
    with np.errstate(all="ignore"):
        difference = weights / weights.sum(axis=2, keepdims=True) - expected / expected.sum(axis=2, keepdims=True)
    return bool((abs(difference) < IDENTITY_TEST_TOLERANCE).all())


def has_exchangeable_components(graph: Graph, mixture: Mixture) -> bool:
    """Return whether the components have parameters, with priors that are alike and that impose no order."""
    elements = find_component_elements(graph, (mixture,))
    for name, flat_indices in elements.items():
        for statement, indices, rows in find_definitions(graph, name, flat_indices.ravel()):
            assert isinstance(statement, Stochastic)
            states = indices // flat_indices.shape[1]
            if np.ptp(np.bincount(states, minlength=mixture.state_count)) or has_random_support(statement.distribution):
                return False
            for operand in statement.inputs:
                if isinstance(operand, Const):
                    values = operand.value[rows % len(operand.value)].reshape(mixture.state_count, -1)
                    if (values != values[0]).any():
                        return False
    return bool(elements)
