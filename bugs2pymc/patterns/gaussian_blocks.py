"""The latent nodes that are jointly Gaussian a priori, given the others, and how the likelihood reads them.

The analysis is by array, so it costs nothing for each row. An array is in the block or is not.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

import numpy as np

from bugs2pymc.analysis.affine import is_linear
from bugs2pymc.analysis.dependencies import get_log_density_term
from bugs2pymc.analysis.linear_terms import BILINEAR_FUNCTIONS
from bugs2pymc.analysis.reachability import Reachability
from bugs2pymc.analysis.support import get_bound_expressions
from bugs2pymc.ir.editing import build_distribution_call, count_rows, get_density_statements, is_fixed_access
from bugs2pymc.ir.expressions import Call, Expr, FlatAccess, Ref, collect_accesses, get_children, map_children
from bugs2pymc.ir.graph import Array, Deterministic, Graph, IterationSpace, Potential, Role, Statement, Stochastic
from bugs2pymc.library.domains import REAL_LINE
from bugs2pymc.patterns.normal_terms import NormalTerm, is_gaussian, match_normal_term


@dataclass(frozen=True)
class Dependence:
    """The names of the candidate arrays that an expression reads through linear operations only, and otherwise."""

    linear: frozenset[str] = frozenset()
    nonlinear: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.linear | self.nonlinear

    def __or__(self, other: "Dependence") -> "Dependence":
        return Dependence(self.linear | other.linear, self.nonlinear | other.nonlinear)


class LinearityAnalysis:
    """Classifies expressions, and records the `conflicts`: pairs of arrays that cannot both be in the block."""

    def __init__(self, graph: Graph, candidate_names: Iterable[str]) -> None:
        self.conflicts: set[tuple[str, str]] = set()
        self.by_array = {name: Dependence(frozenset([name])) for name in candidate_names}
        previous: dict[str, Dependence] = {}
        while previous != self.by_array:
            previous = dict(self.by_array)
            for statement in graph.statements:
                if isinstance(statement, Deterministic):
                    name = statement.target.name
                    self.by_array[name] = self.by_array.get(name, Dependence()) | self.classify_expr(statement.value)

    def classify_expr(self, expr: Expr) -> Dependence:
        operands = [self.classify_expr(child) for child in get_children(expr)]
        if isinstance(expr, Ref | FlatAccess):
            operands.append(self.by_array.get(expr.name, Dependence()))
        name = expr.function.name if isinstance(expr, Call) else ""
        if name in BILINEAR_FUNCTIONS:
            self.conflicts.update(product(operands[0].linear, operands[1].linear))
        elif name == "/":
            operands[1] = Dependence(nonlinear=operands[1].names)
        elif not is_linear(expr):
            operands = [Dependence(nonlinear=operand.names) for operand in operands]
        return self._add_operands(operands)

    def classify_term(self, term: NormalTerm) -> Dependence:
        """Return the dependence of the residual of `term`, for which its precision counts as nonlinear."""
        residuals = [self.classify_expr(expr) for expr in (term.value, term.mean) if expr is not None]
        precisions = [Dependence(nonlinear=self.classify_expr(expr).names) for expr, _ in term.precisions]
        return self._add_operands([*residuals, *precisions])

    def exclude_inputs(self, expr: Expr) -> None:
        self.conflicts.update((name, name) for name in self.classify_expr(expr).names)

    def _add_operands(self, operands: list[Dependence]) -> Dependence:
        total = Dependence()
        for operand in operands:
            total |= operand
        self.conflicts.update(product(total.linear, total.nonlinear))
        return total


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The density terms that depend on the block and are not normal in it, as functions of linear predictors.

    `graph` has a potential for each term, and a flat latent array for each of `predictors`, which define those arrays.
    """

    graph: Graph
    predictors: tuple[Deterministic, ...]


@dataclass(frozen=True, eq=False)
class GaussianBlock:
    """`statements` declare the block. It occurs in the density through `normal_terms` and `other_terms` alone."""

    graph: Graph
    statements: tuple[Stochastic, ...]
    normal_terms: tuple[NormalTerm, ...]
    other_terms: tuple[Stochastic | Potential, ...]
    analysis: LinearityAnalysis

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(statement.target.name for statement in self.statements)

    @property
    def size(self) -> int:
        return sum(statement.target.flat_indices.size for statement in self.statements)

    def find_linear_names(self, expr: Expr) -> frozenset[str]:
        return self.analysis.classify_expr(expr).linear & self.names

    @cached_property
    def dependents(self) -> Reachability:
        """The block, and every deterministic element of the arrays that depend on it."""
        masks = {
            name: np.zeros(self.graph.arrays[name].size, bool)
            for name, dependence in self.analysis.by_array.items()
            if dependence.names & self.names
        }
        deterministics = [statement for statement in self.graph.statements if isinstance(statement, Deterministic)]
        for target in [*(statement.target for statement in self.statements), *(s.target for s in deterministics)]:
            if target.name in masks:
                masks[target.name][target.flat_indices] = True
        return Reachability(masks, {})

    @property
    def has_linear_predictors(self) -> bool:
        """Whether `likelihood` reads the block through predictors alone. A random index, as in `x[k]`, does not."""
        inputs = (expr for statement in self.likelihood.graph.statements for expr in statement.inputs)
        return not any(
            self.analysis.by_array.get(access.name, Dependence()).linear & self.names
            for access in collect_accesses(*inputs)
        )

    @cached_property
    def likelihood(self) -> Likelihood:
        predictors: list[Deterministic] = []

        def extract_predictors(expr: Expr) -> Expr:
            if not self.find_linear_names(expr):
                return map_children(expr, extract_predictors)
            shape = (count_rows(expr), *expr.shape)
            name = self.graph.make_unique_name(f"predictor{len(predictors) + 1}")
            target = FlatAccess(name, np.arange(prod(shape)).reshape(shape))
            predictors.append(Deterministic(target=target, value=expr, iterations=IterationSpace(shape[0])))
            return target

        statements: list[Statement] = [
            Potential(name="term", value=extract_predictors(get_log_density_term(term)), iterations=term.iterations)
            for term in self.other_terms
        ]
        statements += [
            replace(statement, value=extract_predictors(statement.value))
            for statement in self.graph.statements
            if isinstance(statement, Deterministic)
            and self.analysis.by_array[statement.target.name].nonlinear & self.names
        ]
        flat = build_distribution_call("dflat")
        statements += [
            Stochastic(target=predictor.target, distribution=flat, role=Role.LATENT, iterations=predictor.iterations)
            for predictor in predictors
        ]
        arrays = {
            target.name: Array(target.name, np.full(target.flat_indices.size, np.nan))
            for target in (predictor.target for predictor in predictors)
        }
        return Likelihood(Graph({**self.graph.arrays, **arrays}, tuple(statements)), tuple(predictors))


def find_gaussian_block(graph: Graph, min_relative_size: float = 0.0) -> GaussianBlock | None:
    """Return the block, which takes the largest arrays first. Of `loading * score`, it has the scores.

    It omits the arrays with less than `min_relative_size` times the elements of the largest candidate.
    """
    candidates = [statement for statement in graph.get_stochastic(Role.LATENT) if _is_candidate(statement, graph)]
    sizes: dict[str, int] = {}
    for statement in candidates:
        sizes[statement.target.name] = sizes.get(statement.target.name, 0) + statement.target.flat_indices.size
    if not sizes:
        return None
    analysis = LinearityAnalysis(graph, sizes)
    terms = {statement: match_normal_term(statement) for statement in get_density_statements(graph)}
    dependences = {
        statement: analysis.classify_term(term) if term else analysis.classify_expr(get_log_density_term(statement))
        for statement, term in terms.items()
        if not (isinstance(statement, Stochastic) and statement.distribution.family.is_flat)
    }
    for statement in graph.get_stochastic(Role.LATENT):
        # At a fixed position, the value of a bounded node would change with the block.
        for bound in get_bound_expressions(statement.distribution):
            analysis.exclude_inputs(bound)
    names: set[str] = set()
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        pairs = [pair for other in (name, *names) for pair in ((name, other), (other, name))]
        if analysis.conflicts.isdisjoint(pairs) and sizes[name] >= min_relative_size * max(sizes.values()):
            names.add(name)
    if not names:
        return None
    return GaussianBlock(
        graph,
        tuple(statement for statement in candidates if statement.target.name in names),
        tuple(term for s, dependence in dependences.items() if dependence.linear & names and (term := terms[s])),
        tuple(statement for statement, dependence in dependences.items() if dependence.nonlinear & names),
        analysis,
    )


def _is_candidate(statement: Stochastic, graph: Graph) -> bool:
    prior = (statement.split_source or statement).distribution
    return (
        (is_gaussian(prior) or prior.family.is_flat)
        and not get_bound_expressions(statement.distribution)
        and statement.distribution.family.support == REAL_LINE
        and is_fixed_access(statement.target)
        and bool(graph.compute_unknown_mask(statement.target).all())
    )
