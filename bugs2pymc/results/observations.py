"""Pointwise log likelihood terms of the observations. A censored value contributes its probability."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.censoring import find_rows_censored_by
from bugs2pymc.analysis.evaluation_plan import collect_likelihood_terms
from bugs2pymc.errors import make_error
from bugs2pymc.ir.editing import broadcast_rows, is_fixed_access
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    LogMass,
    select_expr_rows,
)
from bugs2pymc.ir.graph import Graph, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, compute_known_row_mask, evaluate_bounds, evaluate_expr
from bugs2pymc.results.variable_draws import format_element_labels
from bugs2pymc.syntax import tree

FINGERPRINT_RELATIVE_TOLERANCE = 1e-9  # heuristic: admits rounding error, but not an edit of the data


@dataclass(frozen=True, eq=False)
class LikelihoodTerm:
    """One observation per row of `statement`, whose distribution is the distribution of a replicate."""

    statement: Stochastic
    log_likelihood: Expr
    censoring_interval: DistributionCall | None = (
        None  # for censored values: the distribution with the censoring bounds
    )

    @property
    def row_count(self) -> int:
        return self.statement.iterations.row_count

    def select_rows(self, row_indices: np.ndarray) -> "LikelihoodTerm":
        interval = self.censoring_interval
        return LikelihoodTerm(
            self.statement.select_rows(row_indices),
            select_expr_rows(self.log_likelihood, row_indices),
            interval and interval.map_operands(lambda expr: select_expr_rows(expr, row_indices)),
        )

    @property
    def is_replicable(self) -> bool:
        return self.statement.distribution.family.is_proper and self.statement.distribution.family.is_drawable


class Observations:
    """All observations of a graph. `sort_order` sorts them by array name and flat index, not by statement order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.terms: list[LikelihoodTerm] = []
        self.notes: list[str] = []
        for statement, log_likelihood in collect_likelihood_terms(graph):
            if isinstance(log_likelihood, LogMass):
                self.terms.append(
                    LikelihoodTerm(
                        replace(
                            statement,
                            distribution=DistributionCall(statement.distribution.family, statement.distribution.args),
                        ),
                        log_likelihood,
                        statement.distribution,
                    )
                )
            elif not statement.distribution.family.observable_function:
                self.terms.append(LikelihoodTerm(statement, log_likelihood))
            else:
                self._add_censored_terms(statement)
        if not self.terms:
            raise make_error("no-data", "the model has no observations with a likelihood", note=" ".join(self.notes))
        self.terms.sort(key=lambda term: term.statement.target.name)
        names = np.repeat([term.statement.target.name for term in self.terms], [term.row_count for term in self.terms])
        first_indices = np.concatenate([term.statement.target.get_candidate_indices()[:, 0] for term in self.terms])
        self.sort_order = np.lexsort((first_indices, names))

    def _add_censored_terms(self, statement: Stochastic) -> None:
        """Treat an observed `dinterval` or `dround` as censoring if no other statement informs its latent argument."""
        is_constraint = np.full(
            statement.iterations.row_count, not all(isinstance(arg, Const) for arg in statement.distribution.args)
        )
        if statement.distribution.family.is_censoring and is_fixed_access(argument := statement.distribution.args[0]):
            is_constraint &= ~compute_known_row_mask(argument, statement.iterations.row_count, self.graph)
        for censored_rows in find_rows_censored_by(statement, self.graph):
            is_constraint[censored_rows.indicator_rows] = False
            self.terms.append(_build_censored_term(censored_rows.statement, censored_rows.interval))
        if is_constraint.any():
            self.notes.append(f"{statement.target.name} counts as a constraint and not as an observation.")

    def concatenate_terms(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Concatenate one array per term along the last (row) axis, and sort the result by `sort_order`."""
        return np.concatenate(columns, axis=-1).take(self.sort_order, axis=-1)

    def format_labels(self) -> list[str]:
        labels = [label for term in self.terms for label in format_row_labels(term.statement, self.graph)]
        return [labels[index] for index in self.sort_order]

    def compute_fingerprint(self) -> np.ndarray:
        """Return a checksum of each observation's values, or of its bounds if it is censored."""
        checksums = []
        for term in self.terms:
            values = ValueStore(self.graph)
            observed_values = (
                np.stack(np.broadcast_arrays(*evaluate_bounds(term.censoring_interval, values)), -1)
                if term.censoring_interval
                else None
            )
            observed_values = broadcast_rows(
                (evaluate_expr(term.statement.target, values) if observed_values is None else observed_values)[0],
                term.row_count,
            )
            observed_values = np.nan_to_num(observed_values.reshape(term.row_count, -1), posinf=0, neginf=0)
            checksums.append(observed_values @ np.sqrt(np.arange(observed_values.shape[1]) + 1.0))
        return self.concatenate_terms(checksums)


def _build_censored_term(statement: Stochastic, interval: DistributionCall) -> LikelihoodTerm:
    distribution = statement.distribution
    log_likelihood = (
        build_call("-", LogMass(interval), LogMass(distribution))
        if distribution.is_bounded and distribution.is_normalized
        else LogMass(interval)
    )
    return LikelihoodTerm(statement, log_likelihood, interval)


def get_source_distribution_name(statement: Stochastic) -> str:
    """Return the distribution name in the BUGS source, before any desugaring."""
    return (
        statement.syntax_node.dist.name
        if isinstance(statement.syntax_node, tree.Stochastic)
        else statement.distribution.family.name
    )


def format_row_labels(statement: Stochastic, graph: Graph) -> list[str]:
    """Return the BUGS label of each row's target, such as `y[3]` or `counts[3,1:4]`."""
    array, flat_indices = graph.arrays[statement.target.name], statement.target.get_candidate_indices()
    if flat_indices.shape[1] == 1:
        return format_element_labels(array.name, array.shape, flat_indices[:, 0])
    indices = np.stack(np.unravel_index(flat_indices, array.shape), axis=-1) + 1
    index_ranges = np.stack([indices.min(axis=1), indices.max(axis=1)], axis=-1).tolist()
    return [f"{array.name}[{','.join(f'{a}:{b}' if a < b else str(a) for a, b in row)}]" for row in index_ranges]


def check_same_data(graphs: Sequence[Graph], names: Sequence[str]) -> None:
    reference, *fingerprints = (Observations(graph).compute_fingerprint() for graph in graphs)
    for name, fingerprint in zip(names[1:], fingerprints, strict=True):
        if len(fingerprint) != len(reference):
            cause = f"{len(reference)} observations against {len(fingerprint)}"
        elif not np.allclose(reference, fingerprint, rtol=FINGERPRINT_RELATIVE_TOLERANCE, atol=0):
            cause = (
                f"they differ at {Observations(graphs[0]).format_labels()[np.abs(reference - fingerprint).argmax()]}"
            )
        else:
            continue
        raise make_error(
            "different-data",
            f"{names[0]} and {name} are fits of different data: {cause}",
            help="models can be compared only on the same observations, on the same scale and in the same order",
        )
