"""Plans update blocks in batches. Conditionally independent blocks share each evaluation of their local terms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bugs2pymc.analysis.dependencies import build_one_hot_matrix
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, KernelContext, Output
from bugs2pymc.sampling.steps.shared.constraints import drop_global_constraints
from bugs2pymc.sampling.steps.shared.independent_sets import find_independent_sets

MIN_NODES_FOR_LOCAL_UPDATES = 20  # heuristic: with fewer nodes, exporting local terms saves too few evaluations


@dataclass(frozen=True, eq=False)
class UpdateBatch:
    """Each row of `blocks` marks the nodes that one update changes.

    Each row of `terms` marks the outputs that depend on a block. If `terms` is None, blocks are updated sequentially.
    """

    blocks: sparse.csr_array
    terms: sparse.csr_array | None = None


def assign_single_sites(context: PlanningContext, node_mask: np.ndarray) -> Iterator[Assignment]:
    """Claim the gradient-free nodes in `node_mask`, as blocks of one node. `get_batch` recovers them."""
    if node_mask.any():
        blocks = build_one_hot_matrix(np.flatnonzero(node_mask), context.node_count)
        for batch, outputs in split_into_batches(context, blocks):
            yield Assignment(batch.blocks.indices, required_outputs=outputs, details=batch)


def get_batch(assignment: Assignment, model: KernelContext) -> UpdateBatch:
    """Return the batch in `assignment.details`. Without one, the nodes are updated one after another."""
    return assignment.details or UpdateBatch(build_one_hot_matrix(assignment.nodes, len(model.position_indices)))


def split_into_batches(
    context: PlanningContext, blocks: sparse.csr_array
) -> Iterator[tuple[UpdateBatch, dict[str, Output]]]:
    """Yield batches of `blocks` of gradient-free nodes, with their outputs: independent sets, then all other blocks."""
    is_sequential = np.ones(blocks.shape[0], bool)
    gradient_free_nodes = np.flatnonzero(context.gradient_free_mask)
    if len(gradient_free_nodes) >= MIN_NODES_FOR_LOCAL_UPDATES and context.term_reachability is not None:
        eligible_rows = np.flatnonzero(~(blocks @ _find_nonlocal_nodes(context)))
        terms = blocks[eligible_rows][:, gradient_free_nodes] @ drop_global_constraints(
            context.dependency_graph, context.term_reachability
        )
        for independent_set in find_independent_sets(terms):
            is_sequential[eligible_rows[independent_set]] = False
            output_terms, outputs = _select_term_outputs(context, terms[independent_set])
            yield UpdateBatch(blocks[eligible_rows[independent_set]], output_terms), outputs
    if is_sequential.any():
        yield UpdateBatch(blocks[np.flatnonzero(is_sequential)]), {}


def _find_nonlocal_nodes(context: PlanningContext) -> np.ndarray:
    """Return a mask of the nodes that change a Jacobian which local terms omit: vectors, and ancestors of bounds."""
    vector_mask = context.build_mask([statement for statement in context.statements if statement.target.shape])
    return (vector_mask & ~context.integer_mask) | context.dependency_graph.bound_ancestor_mask[: context.node_count]


def _select_term_outputs(
    context: PlanningContext, terms: sparse.csr_array
) -> tuple[sparse.csr_array, dict[str, Output]]:
    """Return an output for each statement that has a term in `terms`, and `terms` with only their columns."""
    statements = list(context.dependency_graph.terms)
    statement_indices = np.repeat(
        np.arange(len(statements)), [statement.iterations.row_count for statement in statements]
    )
    used_indices = np.unique(statement_indices[terms.indices])
    outputs = {
        f"terms{index}": Output(context.log_density_terms[statements[index]], statements[index].iterations)
        for index in used_indices
    }
    return terms[:, np.flatnonzero(np.isin(statement_indices, used_indices))].sorted_indices(), outputs
