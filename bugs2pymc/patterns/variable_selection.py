"""Normal, logit and probit regressions in which binary indicators switch coefficients, or the priors of these."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.affine import build_elementwise_term
from bugs2pymc.analysis.definitions import resolve_definition
from bugs2pymc.analysis.linear_terms import Factor, LinearTerm, build_index_offset, expand_linear_terms
from bugs2pymc.analysis.node_rows import NO_ROW, number_rows
from bugs2pymc.analysis.reachability import Reachability, find_descendants, is_deterministic
from bugs2pymc.analysis.substitution import NodeSubstitution, SubstitutionError
from bugs2pymc.analysis.support import compute_constant_bounds
from bugs2pymc.analysis.switches import find_coefficient_statements
from bugs2pymc.ir.editing import broadcast_rows, count_rows, get_density_statements, is_fixed_access, select_entries
from bugs2pymc.ir.expressions import Call, Const, Expr, FlatAccess, Ref, make_scalar, select_expr_rows
from bugs2pymc.ir.graph import Graph, Potential, Role, Statement, Stochastic

# Heuristic bounds on memory: each chain has a square matrix of the coefficients, and all share the design matrix.
MAX_COEFFICIENT_COUNT, MAX_DESIGN_SIZE = 3000, 20_000_000
# Heuristic: every update of an indicator solves for the unswitched coefficients, so more would be slow.
MAX_UNSWITCHED_COUNT = 100
PROPORTIONALITY_TOLERANCE = 1e-12  # relative; allows for rounding only
STATES = (0, 1)
IDENTITY_LINK, LOGIT_LINK, PROBIT_LINK = range(3)


@dataclass(frozen=True, eq=False)
class StateValues:
    """Scalar expressions with a row for each of `rows`, for both states of the indicator that the row depends on."""

    rows: np.ndarray
    exprs: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A normal statement with the identity link, or a binomial one. `weight` is its precision or its trial count."""

    statement: Stochastic
    link: int
    predictor: Expr
    weight: Expr


@dataclass(frozen=True, eq=False)
class VariableSelection:
    """Coefficient `j` adds `design[:, j] * multipliers[j, state]` times its value to the predictors of `likelihoods`.

    `state` is that of the indicator `owners[j]`, or 0 for `NO_ROW`. Nodes are numbered through their statements' rows.
    If there is a `common_precision`, that of each observation is its constant entry of the array times the scalar.
    """

    indicators: list[Stochastic]
    lower_values: np.ndarray  # of the indicators, in state 0
    log_priors: list[StateValues]  # of the indicators
    coefficients: list[Stochastic]
    prior_args: list[list[StateValues]]  # of the coefficients, by argument index
    owners: np.ndarray
    multipliers: np.ndarray
    likelihoods: list[Likelihood]
    design: np.ndarray
    common_precision: tuple[np.ndarray, Expr] | None


def find_variable_selection(graph: Graph) -> VariableSelection | None:
    """Return the regression, if every binary latent node of `graph` is one of its indicators."""
    bounds = {
        statement: compute_constant_bounds(statement)
        for statement in graph.get_stochastic(Role.LATENT)
        if statement.distribution.family.is_discrete and not statement.target.shape
    }
    indicators = [
        statement for statement, (lower, upper) in bounds.items() if (np.floor(upper) - np.ceil(lower) == 1).all()
    ]
    if not 0 < sum(statement.iterations.row_count for statement in indicators) <= MAX_COEFFICIENT_COUNT:
        return None
    try:
        return _Matcher(
            graph, indicators, np.ceil(np.concatenate([bounds[item][0] for item in indicators]))
        ).match_regression()
    except SubstitutionError:
        return None


def _require_condition(condition: object) -> None:
    if not condition:
        raise SubstitutionError


def _is_normal_mixture(statement: Stochastic) -> bool:
    """Return whether the prior is flat, or normal given a latent scale: normal, Student's t or Laplace."""
    return statement.distribution.family.name in ("dflat", "dnorm", "dt", "ddexp")


def _match_likelihood(graph: Graph, statement: Statement) -> Likelihood | None:
    if not isinstance(statement, Stochastic) or statement.target.shape:
        return None
    distribution = statement.distribution
    if distribution.family.is_normal and not (distribution.is_bounded and distribution.is_normalized):
        return Likelihood(statement, IDENTITY_LINK, *distribution.args)
    if "dbeta" not in distribution.family.conjugate_priors.values() or distribution.is_bounded:
        return None
    probability = resolve_definition(distribution.args[0], statement.iterations.row_count, graph)
    trial_count = (*distribution.args[1:], make_scalar(1))[0]
    links = {"ilogit": LOGIT_LINK, "phi": PROBIT_LINK}
    if isinstance(probability, Call) and probability.function.name in links and isinstance(trial_count, Const):
        return Likelihood(statement, links[probability.function.name], probability.args[0], trial_count)
    return None


def _find_predictor_readers(
    graph: Graph, statement: Stochastic, likelihoods: Mapping[Stochastic | Potential, Likelihood]
) -> list[Stochastic | Potential]:
    """Return the children of `statement` if all are `likelihoods` that read it in their predictors only."""
    dependents = find_descendants(graph, [statement.target], is_deterministic)
    readers = [reader for reader in get_density_statements(graph) if dependents.row_masks[reader].any()]
    is_match = statement not in readers and all(
        reader in likelihoods and not any(map(dependents.intersects, reader.inputs[1:])) for reader in readers
    )
    return readers if is_match else []


def _select_scalars(expr: Expr, rows: np.ndarray, entries: np.ndarray) -> Expr:
    """Return the scalar expression whose row `k` is flat entry `entries[k]` of row `rows[k]` of `expr`."""
    if expr.shape and isinstance(expr, Call) and expr.function.is_elementwise:
        return Call(expr.function, tuple(_select_scalars(arg, rows, entries) for arg in expr.args))
    parts = list(select_entries(expr, rows, entries))
    _require_condition(len(parts) == 1)
    return parts[0][1]


def _is_uniform(factor: Factor) -> bool:
    """Return whether all the values of `factor` are one and the same random variable."""
    expr = _select_scalars(factor.expr, factor.row_indices, factor.entry_indices)
    if isinstance(expr, Ref | FlatAccess) and is_fixed_access(expr):
        return not np.ptp(expr.flat_indices)
    return count_rows(expr) == 1


class _Matcher:
    def __init__(self, graph: Graph, indicators: list[Stochastic], lower_values: np.ndarray) -> None:
        self.graph, self.indicators, self.lower_values = graph, indicators, lower_values
        self.substitution = NodeSubstitution(graph, indicators)
        self.coefficients, self.likelihoods = self._choose_statements()
        self.row_counts = [likelihood.statement.iterations.row_count for likelihood in self.likelihoods]
        self.owners = np.full(sum(statement.iterations.row_count for statement in self.coefficients), NO_ROW)

    def _choose_statements(self) -> tuple[list[Stochastic], list[Likelihood]]:
        """Return the coefficients and their children. A parent of coefficients is a hyperparameter instead."""
        dependents, density_statements = self.substitution.dependents, get_density_statements(self.graph)
        matches = {item: match for item in density_statements if (match := _match_likelihood(self.graph, item))}
        readers = {
            statement: children
            for statement in filter(_is_normal_mixture, find_coefficient_statements(self.graph))
            if (children := _find_predictor_readers(self.graph, statement, matches))
        }
        readers = {
            statement: children for statement, children in readers.items() if readers.keys().isdisjoint(children)
        }
        switched_likelihoods = {
            child
            for statement, children in readers.items()
            for child in children
            if dependents.row_masks[statement].any() or dependents.row_masks[child].any()
        }
        coefficients = [statement for statement, children in readers.items() if switched_likelihoods >= set(children)]
        likelihoods = [item for item in density_statements if item in switched_likelihoods]
        for reader in density_statements:
            _require_condition(reader in (*coefficients, *likelihoods) or not dependents.row_masks[reader].any())
        _require_condition(coefficients and {*coefficients, *self.indicators}.isdisjoint(likelihoods))
        _require_condition(not any(dependents.intersects(expr) for item in likelihoods for expr in item.inputs[1:]))
        return coefficients, [matches[item] for item in likelihoods]

    def match_regression(self) -> VariableSelection:
        row_count = sum(self.row_counts)
        _require_condition(
            len(self.owners) <= MAX_COEFFICIENT_COUNT and len(self.owners) * row_count <= MAX_DESIGN_SIZE
        )
        dependents = find_descendants(self.graph, [item.target for item in self.coefficients], is_deterministic)
        design, multipliers = _factorize_designs(self._build_designs(row_count, dependents))
        prior_args = self._tabulate_prior_args(multipliers)
        _require_condition(0 < (self.owners != NO_ROW).sum() >= len(self.owners) - MAX_UNSWITCHED_COUNT)
        log_priors = [
            StateValues(owners, exprs)
            for statement in self.indicators
            for _, owners, exprs in self._substitute_states(statement.log_density, statement.iterations.row_count)
        ]
        return VariableSelection(
            self.indicators,
            self.lower_values,
            log_priors,
            self.coefficients,
            prior_args,
            self.owners,
            multipliers,
            self.likelihoods,
            design,
            self._factorize_precision(dependents),
        )

    def _substitute_states(
        self, expr: Expr, row_count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, tuple[Expr, ...]]]:
        """Yield subsets of the rows of `expr`, with their indicators and their expressions in each state."""
        for part in self.substitution.inline_dependents(expr, row_count):
            values = self.lower_values[part.node_rows]
            exprs = tuple(self.substitution.substitute_values(part.expr, values + state) for state in STATES)
            yield part.rows, part.node_rows, exprs

    def _set_owners(self, columns: np.ndarray, owners: np.ndarray) -> None:
        columns, owners = columns[owners != NO_ROW], owners[owners != NO_ROW]
        self.owners[columns] = np.where(self.owners[columns] == NO_ROW, owners, self.owners[columns])
        _require_condition((self.owners[columns] == owners).all())

    def _expand_rows(self, exprs: list[Expr], dependents: Reachability) -> list[LinearTerm]:
        """Expand an expression of each likelihood, with a form for each of their rows."""
        inputs = [
            build_elementwise_term(expr, np.arange(stop - row_count, stop))
            for expr, row_count, stop in zip(exprs, self.row_counts, np.cumsum(self.row_counts), strict=True)
        ]
        terms = expand_linear_terms(self.graph, inputs, dependents, allows_selection=True)
        if terms is None:
            raise SubstitutionError
        return terms

    def _factorize_precision(self, dependents: Reachability) -> tuple[np.ndarray, Expr] | None:
        if any(likelihood.link != IDENTITY_LINK for likelihood in self.likelihoods):
            return None
        precisions = [likelihood.weight for likelihood in self.likelihoods]
        if len(constants := [item.value for item in precisions if isinstance(item, Const)]) == len(precisions):
            return np.concatenate(list(map(broadcast_rows, constants, self.row_counts))), make_scalar(1)
        if len(precisions) > 1:
            return None
        if count_rows(precisions[0]) == 1:
            return np.ones(self.row_counts[0]), precisions[0]
        terms, rows = self._expand_rows(precisions, dependents), np.arange(self.row_counts[0])
        if len(terms) == 1 and np.array_equal(terms[0].form_indices, rows) and all(map(_is_uniform, terms[0].factors)):
            return terms[0].weights / terms[0].weights[0], select_expr_rows(precisions[0], rows[:1])
        return None

    def _evaluate_factor(self, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of `factor` in each state, which must be constants, and the indicator of each."""
        size = len(factor.row_indices)
        values, owners = np.empty((len(STATES), size)), np.empty(size, np.intp)
        expr = _select_scalars(factor.expr, factor.row_indices, factor.entry_indices)
        for rows, row_owners, exprs in self._substitute_states(expr, size):
            owners[rows] = row_owners
            for state, value in enumerate(exprs):
                if not isinstance(value, Const):
                    raise SubstitutionError
                values[state, rows] = value.value
        return values, owners

    def _build_designs(self, row_count: int, dependents: Reachability) -> np.ndarray:
        """Return the design matrix if all indicators are in state 0, and that if all are in state 1."""
        designs = np.zeros((len(STATES), row_count, len(self.owners)))
        columns_by_array = number_rows(self.graph, self.coefficients)
        for term in self._expand_rows([item.predictor for item in self.likelihoods], dependents):
            if term.variable is None:
                _require_condition(not any(self.substitution.dependents.intersects(item.expr) for item in term.factors))
                continue
            weights = np.tile(term.weights, (len(STATES), 1))
            elements, all_owners = np.tile(term.variable.flat_indices, (len(STATES), 1)), []
            for factor in term.factors:
                values, owners = self._evaluate_factor(factor)
                weights *= values
                all_owners.append(owners)
            if (access := term.indexed_access) and isinstance(access.expr, Ref):
                offsets, owners = self._evaluate_factor(
                    Factor(build_index_offset(access.expr), access.row_indices, np.zeros_like(access.row_indices))
                )
                elements += np.rint(offsets).astype(np.intp)
                all_owners.append(owners)
            known_values = self.graph.arrays[term.variable.name].known_values.ravel()
            _require_condition(((elements >= 0) & (elements < len(known_values))).all())
            for state in STATES:
                columns = columns_by_array[term.variable.name][elements[state]]
                is_variable = columns != NO_ROW
                _require_condition((known_values[elements[state, ~is_variable]] == 0).all())
                entries = (term.form_indices[is_variable], columns[is_variable])
                np.add.at(designs[state], entries, weights[state, is_variable])
                for owners in all_owners:
                    self._set_owners(columns[is_variable], owners[is_variable])
        return designs

    def _tabulate_prior_args(self, multipliers: np.ndarray) -> list[list[StateValues]]:
        prior_args: list[list[StateValues]] = [[], [], []]
        start = 0
        for statement in self.coefficients:
            columns = np.arange(start, start := start + statement.iterations.row_count)
            _require_condition(statement.distribution.args or (self.owners[columns] == NO_ROW).all())
            for index, arg in enumerate(statement.distribution.args):
                for rows, owners, exprs in self._substitute_states(arg, len(columns)):
                    self._set_owners(columns[rows], owners)
                    prior_args[index].append(StateValues(columns[rows], exprs))
                    is_switched = (owners != NO_ROW).any()
                    _require_condition(index < 2 or not is_switched)  # the latent scale's prior
                    # Unless one state has no effect, the states may differ in the variance of the effect only.
                    if index == 0 and not all(isinstance(expr, Const) and not expr.value.any() for expr in exprs):
                        first, second = multipliers[columns[rows]].T
                        _require_condition(((first * second == 0) | ((first == second) & (not is_switched))).all())
        return prior_args


def _factorize_designs(designs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one design matrix, and for each of its columns the multipliers that give those of `designs`."""
    norms = (designs**2).sum(axis=1)
    design = np.where(norms[1] >= norms[0], designs[1], designs[0])
    max_norms = norms.max(axis=0)
    multipliers = np.divide((designs * design).sum(axis=1), max_norms, out=np.ones_like(norms), where=max_norms > 0)
    _require_condition(np.allclose(designs, design * multipliers[:, None], rtol=PROPORTIONALITY_TOLERANCE, atol=0))
    return design, multipliers.T
