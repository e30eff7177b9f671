"""What the algorithms for discrete marginalization share: the choice of variables, and the graph without them."""

from abc import ABC, abstractmethod
from collections.abc import Container
from functools import cached_property

import numpy as np

from bugs2pymc.analysis.dependencies import DependencyGraph
from bugs2pymc.analysis.switches import find_coefficient_statements, find_switched_coefficients
from bugs2pymc.ir.editing import (
    build_potential,
    filter_rows,
    format_target_names,
    group_indices_by_key,
)
from bugs2pymc.ir.expressions import Const, Expr, FlatAccess
from bugs2pymc.ir.graph import Graph, IterationSpace, Potential, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_constants
from bugs2pymc.transforms.bounds import Side
from bugs2pymc.transforms.density_splitting import split_density
from bugs2pymc.transforms.marginalization.discrete.emit import Emitter
from bugs2pymc.transforms.marginalization.discrete.recover import Target
from bugs2pymc.transforms.marginalization.discrete.scalar_ir import CONSTANT, ScalarIR
from bugs2pymc.transforms.marginalization.discrete.scopes import DependentRows, Scopes
from bugs2pymc.transforms.marginalization.discrete.tables import MarginalizationError
from bugs2pymc.transforms.marginalization.discrete.truncation import (
    TruncatedSupports,
)
from bugs2pymc.transforms.marginalization.discrete.variables import DiscreteVariables
from bugs2pymc.transforms.rewrite import Rewrite
from bugs2pymc.transforms.simplification.deduplication import (
    ValueNumbering,
    compute_value_numbering,
    schedule_deterministics,
)

FLAT_PRIOR_NOTE = "its density is part of the discrete marginalization"
DENSITY_NOTE = "the density with the discrete unknowns marginalized"


class Marginalizer(ABC):
    """Selects the variables to marginalize. A subclass provides the algorithm."""

    method_name = ""  # for the notes

    def __init__(
        self, graph: Graph, supports: TruncatedSupports | None, auxiliary_statements: Container[Statement] = ()
    ) -> None:
        self.graph = graph
        self.variables = DiscreteVariables(graph)
        # Supports are out of date if an earlier transform has since left more variables in the graph.
        self.fixed_supports = supports if supports and len(supports.lower) == self.variables.count else None
        self.is_marginalized = np.isfinite(self.variables.lower) & (self.variables.lower <= self.variables.upper)
        self.is_original = np.ones(self.variables.count, bool)
        for statement, variable_indices in self.variables.iterate_statements():
            self.is_original[variable_indices] = statement not in auxiliary_statements
        self.components = schedule_deterministics(graph)

    @cached_property
    def duplicates(self) -> ValueNumbering:
        return compute_value_numbering(self.graph, only_if_profitable=False)

    def exclude_switches(self) -> bool:
        """Exclude the indicators that switch coefficients, if there are several. Return whether there are."""
        if self.variables.is_bounded.sum() < 2 or not find_coefficient_statements(self.graph):
            return False
        dependency_graph = DependencyGraph(self.graph)
        if len(indicators := np.unique(find_switched_coefficients(dependency_graph)[1])) < 2:
            return False
        for statement, variable_indices in self.variables.iterate_statements():
            is_switch = np.isin(dependency_graph.get_element_nodes(statement.target), indicators)
            self.is_marginalized[variable_indices[is_switch]] = False
        return True

    def marginalize_variables(self) -> Rewrite | None:
        while self.is_marginalized.any():
            try:
                return self.try_marginalize()
            except MarginalizationError as exception:
                assert self.is_marginalized[exception.variables].any()
                self.is_marginalized[exception.variables] = False
        return None

    @abstractmethod
    def try_marginalize(self) -> Rewrite | None:
        """Marginalize `is_marginalized`, or raise `MarginalizationError` for some of those variables."""

    def list_targets(self) -> list[Target]:
        selected_elements = self.variables.iterate_selected(self.is_marginalized)
        return [(FlatAccess(name, flat_indices), variables) for name, flat_indices, variables in selected_elements]

    def remove_dependent_rows(self, scopes: Scopes) -> Graph:
        """Return the graph without the dependent rows. Retained latent nodes among them get flat priors."""
        remaining_rows: dict[Statement, np.ndarray] = {}
        for dependent in (*scopes.deterministics, *scopes.factors):
            remaining_rows.setdefault(
                dependent.original_statement, np.ones(dependent.original_statement.iterations.row_count, bool)
            )[dependent.row_indices] = False
        # An index that is random in some rows may be constant in all remaining rows.
        replacements = {
            statement: [
                remainder.map_inputs(lambda expr: fold_constants(expr, self.graph))
                for remainder in filter_rows(statement, row_mask)
            ]
            for statement, row_mask in remaining_rows.items()
        }
        marginalized_rows = {
            statement: self.is_marginalized[variable_indices]
            for statement, variable_indices in self.variables.iterate_statements()
        }
        for dependent in scopes.factors:
            if (
                isinstance(dependent.original_statement, Stochastic)
                and dependent.original_statement.role is Role.LATENT
            ):
                is_retained = (
                    ~marginalized_rows[dependent.original_statement][dependent.row_indices]
                    if dependent.original_statement in marginalized_rows
                    else np.ones(len(dependent.row_indices), bool)
                )
                if is_retained.any():
                    replacements[dependent.original_statement] += self._declare_flat_prior(
                        dependent, is_retained, scopes
                    )
        return self.graph.replace_statements(replacements)

    def _declare_flat_prior(self, dependent: DependentRows, is_retained: np.ndarray, scopes: Scopes) -> list[Statement]:
        (statement,) = filter_rows(dependent.statement, is_retained)
        assert isinstance(statement, Stochastic)
        distribution, rows = statement.distribution, np.arange(statement.iterations.row_count)
        if distribution.family.is_discrete and statement.target.shape:
            raise MarginalizationError(
                dependent.scope.indices
            )  # a flat prior would lose the constraint on the total count
        bounds = tuple(
            bound
            for side in Side
            for bound in (side.get_bound(distribution), side.get_support_argument(distribution))
            if bound is not None
        )
        if not distribution.family.is_discrete and (bound_scopes := scopes.compute_scope(bounds, rows)).nnz:
            raise MarginalizationError(
                bound_scopes.indices
            )  # the marginal density would be discontinuous at each state's bound
        statements: list[Statement] = []
        for declaration in split_density(
            statement, self.graph, FLAT_PRIOR_NOTE, lambda bound: scopes.compute_scope((bound,), rows).nnz > 0
        ):
            if isinstance(declaration, Stochastic):
                statements.append(declaration)
                if not declaration.distribution.family.is_flat:
                    statements.append(
                        build_potential(
                            declaration, build_call("neg", declaration.log_density), "stand_in", FLAT_PRIOR_NOTE
                        )
                    )
        return statements

    def build_notes(self, supports: TruncatedSupports) -> tuple[str, ...]:
        def format_names(variable_mask: np.ndarray) -> str:
            return format_target_names(
                statement
                for statement, variable_indices in self.variables.iterate_statements()
                if variable_mask[variable_indices].any()
            )

        notes = []
        if (is_enumerated := self.is_marginalized & self.variables.is_bounded & self.is_original).any():
            enumerated_names, node_count = format_names(is_enumerated), _format_node_count(is_enumerated)
            notes.append(f"{enumerated_names}: marginalized{self.method_name} ({node_count}), and drawn after sampling")
        if (is_truncated := self.is_marginalized & ~self.variables.is_bounded).any():
            notes.append(
                f"{format_names(is_truncated)}: marginalized{self.method_name} "
                f"up to {supports.upper[is_truncated].max():.0f} "
                f"({_format_node_count(is_truncated)}), "
                "a limit that is checked on the draws, and drawn after sampling"
            )
        return tuple(notes)


def _format_node_count(variable_mask: np.ndarray) -> str:
    return "1 node" if variable_mask.sum() == 1 else f"{variable_mask.sum():,} nodes"


def add_potentials(scalar_ir: ScalarIR, base_graph: Graph, term_nodes: np.ndarray, name: str) -> Graph:
    """Return `base_graph` with the sum of `term_nodes` added to its log density. Duplicates become multiplicities."""
    nodes, counts = np.unique(term_nodes, return_counts=True)
    emitter = Emitter(scalar_ir, base_graph, [nodes])
    values: list[tuple[Expr, int]] = []
    for source, node_indices in group_indices_by_key(scalar_ir.batch_indices[nodes]):
        if source == CONSTANT:
            if constant := scalar_ir.constant_values[nodes[node_indices]] @ counts[node_indices]:
                values.append((Const(np.array([constant])), 1))
        else:
            value, multiplicities = emitter.emit_expression(nodes[node_indices]), counts[node_indices].astype(float)
            values.append(
                (
                    value if (multiplicities == 1).all() else build_call("*", Const(multiplicities), value),
                    len(node_indices),
                )
            )
    potentials = (
        Potential(
            name=f"{name}_summed_{term_number}", value=value, iterations=IterationSpace(row_count), note=DENSITY_NOTE
        )
        for term_number, (value, row_count) in enumerate(values, 1)
    )
    return emitter.build_graph(*potentials)
