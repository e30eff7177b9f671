"""All that the kernel needs to know about a block, and that planning can compute from the graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bugs2pymc.analysis.dependencies import NO_INDEX, compute_element_offsets
from bugs2pymc.ir.editing import find_distinct_rows
from bugs2pymc.patterns.gaussian_blocks import GaussianBlock
from bugs2pymc.patterns.quadratic_form import QuadraticForm, build_quadratic_form, number_variables
from bugs2pymc.sampling.steps.gaussian.pseudo_observations import PseudoObservations
from bugs2pymc.sampling.steps.gaussian.symbolic_factor import SymbolicFactor, analyze_pattern
from bugs2pymc.sampling.steps.interface import KernelContext

# Nominal nanoseconds, measured on lattices and time series of 500 to 20,000 nodes.
MULTIPLICATION_NANOSECONDS, ENTRY_NANOSECONDS, COLUMN_NANOSECONDS = 0.4, 1.2, 15.0


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """A variable is an element of the block that is not fixed at 0. Free variables come first, then the pivots."""

    block: GaussianBlock
    form: QuadraticForm
    symbolic: SymbolicFactor
    pseudo_observations: PseudoObservations
    constrained_variables: list[np.ndarray]  # for each sum-to-zero constraint, with its pivot first

    @property
    def factor_length(self) -> int:
        return len(self.symbolic.rows) + (len(self.constrained_variables) + 1) * self.symbolic.size + 1

    @property
    def solve_cost(self) -> float:
        """The nominal nanoseconds of one triangular solve with its projection."""
        return ENTRY_NANOSECONDS * self.factor_length + COLUMN_NANOSECONDS * self.symbolic.size / 2

    @property
    def factorization_cost(self) -> float:
        return (
            MULTIPLICATION_NANOSECONDS * self.symbolic.multiplication_count
            + ENTRY_NANOSECONDS * len(self.form.entries.rows)
            + (4 + len(self.constrained_variables) / 2) * self.solve_cost
        )

    @cached_property
    def constraints(self) -> tuple[np.ndarray, np.ndarray]:
        """The start of each constraint's members, and those members as columns of the factor."""
        members = np.concatenate([np.zeros(0, np.intp), *self.constrained_variables])
        return np.cumsum([0, *map(len, self.constrained_variables)]), self.symbolic.ranks[members]

    @cached_property
    def assembly(self) -> tuple[np.ndarray, np.ndarray]:
        """The factors of each distinct coefficient; for each entry of the form, its target and its coefficient."""
        entries, symbolic = self.form.entries, self.symbolic
        first_entries, coefficient_indices = find_distinct_rows([entries.products], len(entries.rows))
        targets = len(symbolic.rows) + symbolic.ranks[entries.columns]
        is_quadratic = entries.rows < symbolic.size
        targets[is_quadratic] = symbolic.find_entries(entries.rows[is_quadratic], entries.columns[is_quadratic])
        return entries.products[first_entries], np.column_stack([targets, coefficient_indices])

    def find_coordinates(self, model: KernelContext) -> np.ndarray:
        """Return the position index of each column of the factor, or `NO_INDEX` for a pivot."""
        offsets = compute_element_offsets(self.block.graph)[0]
        targets = [statement.target for statement in self.block.statements]
        nodes = np.concatenate([offsets[target.name] + target.flat_indices.ravel() for target in targets])
        indices, coordinates = model.get_position_indices(nodes), np.full(self.symbolic.size, NO_INDEX)
        coordinates[self.symbolic.ranks[: len(coordinates) - len(self.constrained_variables)]] = indices
        return coordinates


def build_layout(block: GaussianBlock) -> BlockLayout | None:
    """Return the layout, or None if the block is too dense, or its likelihood has no predictors to approximate."""
    variable_indices, constrained_variables = number_variables(block)
    if not block.has_linear_predictors or (pseudo_observations := PseudoObservations(block)).sets is None:
        return None
    if (form := build_quadratic_form(block, variable_indices)) is None:
        return None
    entries = form.entries.select_subset(form.entries.rows < form.size)
    symbolic = analyze_pattern(form.size, entries.rows, entries.columns)
    return BlockLayout(block, form, symbolic, pseudo_observations, constrained_variables) if symbolic else None
