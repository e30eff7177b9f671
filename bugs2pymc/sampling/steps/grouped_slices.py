"""Slice steps for the continuous nodes that are left in a Gibbs plan, where NUTS would take longer to compile.

Nodes that share no term of the density move together. That includes the parameters of a mixture's components, because
each term is then counted for the component that its label selects.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from bugs2pymc.analysis.dependencies import NO_INDEX
from bugs2pymc.ir.graph import Stochastic
from bugs2pymc.patterns.mixtures import Mixture, find_component_elements, find_mixtures
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, StepMethod
from bugs2pymc.sampling.steps.primitives import Record, build_dtype, draw_uniform, evaluate_outputs, jittable, logaddexp
from bugs2pymc.sampling.steps.shared.output_table import OutputTable

MAX_SEQUENTIAL_NODE_COUNT = 12  # heuristic: more nodes that share terms are likely correlated, which suits NUTS
# Heuristic: an interval of this many posterior standard deviations takes about four proposals, and seldom cuts a slice.
INITIAL_WIDTH, WIDTH_FACTOR, MIN_WIDTH = 4.0, 6.0, 1e-12
MAX_PROPOSAL_COUNT = 40  # shrinkage narrows an interval about 1e8 times by then; a node that is still pending stays

NODE_DTYPE = build_dtype(
    "position_index bound_count", "width origin left right log_level log_density", "is_pending"
)  # the fields from `origin` on are scratch fields
# The term belongs to the node that the one-based label at `label_index` of the position selects, or else to `node`.
TERM_DTYPE = build_dtype("output_index node label_index")


class GroupedSlices(StepMethod):
    description = "sampled by slice steps"
    uses_outputs_only = True

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        if not (context.unassigned_mask & ~context.integer_mask).any():
            return
        # The terms omit the Jacobian of the nodes whose bounds another node moves.
        bound_mask = context.dependency_graph.bound_ancestor_mask[: context.node_count]
        is_eligible = context.unassigned_mask & ~context.gradient_free_mask & ~bound_mask
        is_eligible &= context.build_mask([item for item in context.statements if not item.target.shape])
        for nodes, mixtures in _list_component_parameters(context):
            if is_eligible[nodes].all() and (assignment := _assign_group(context, nodes, mixtures)):
                is_eligible[nodes] = False
                yield assignment
        sequential_nodes: list[int] = []
        for statement in context.statements:
            nodes = _select_nodes(context, statement, is_eligible)
            if len(nodes) > 1 and (assignment := _assign_group(context, nodes)):
                yield assignment
            else:
                sequential_nodes.extend(nodes)
        if len(sequential_nodes) <= MAX_SEQUENTIAL_NODE_COUNT:
            yield from filter(None, (_assign_group(context, np.array([node])) for node in sequential_nodes))

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        return _GroupKernel(assignment, model)


def _select_nodes(context: PlanningContext, statement: Stochastic, mask: np.ndarray) -> np.ndarray:
    nodes = context.get_nodes(statement.target).ravel()
    return nodes[mask[nodes]]


def _list_component_parameters(context: PlanningContext) -> Iterator[tuple[np.ndarray, tuple[Mixture, ...]]]:
    """Yield each set of nodes with one for each state of some mixtures, and those mixtures."""
    all_mixtures = find_mixtures(context.graph)
    for state_count in sorted({mixture.state_count for mixture in all_mixtures}):
        mixtures = tuple(mixture for mixture in all_mixtures if mixture.state_count == state_count)
        for name, flat_indices in find_component_elements(context.graph, mixtures).items():
            if flat_indices.shape[1] <= MAX_SEQUENTIAL_NODE_COUNT:
                yield from ((context.offsets[name] + column, mixtures) for column in flat_indices.T)


def _assign_group(context: PlanningContext, nodes: np.ndarray, mixtures: tuple[Mixture, ...] = ()) -> Assignment | None:
    """Return the assignment of `nodes`, or None if two of them share a term at some value of the labels."""
    dependency_graph = context.dependency_graph
    if (reachability := dependency_graph.compute_term_reachability(nodes)) is None:
        return None
    terms = np.zeros(len(dependency_graph.term_nodes), TERM_DTYPE)
    terms["label_index"], terms["node"][reachability.indices] = NO_INDEX, reachability.nonzero()[0]
    reader_counts = np.bincount(reachability.indices, minlength=len(terms))
    table, start = OutputTable(), 0
    for statement, term_nodes in dependency_graph.terms.items():
        rows = slice(start, start := start + len(term_nodes))
        if reader_counts[rows].any():
            terms["output_index"][rows] = table.add_output(context.log_density_terms[statement], statement.iterations)
        for mixture in mixtures:
            label_nodes = context.get_nodes(mixture.labels.target)
            for likelihood in (item for item in mixture.likelihoods if item.statement is statement):
                terms["label_index"][rows][likelihood.rows] = label_nodes[likelihood.label_rows]
    if ((reader_counts > 1) & (terms["label_index"] == NO_INDEX)).any():
        return None
    details = (table, terms[reader_counts > 0], bool(mixtures))
    return Assignment(nodes, required_outputs=table.outputs, details=details)


class _GroupKernel(Kernel):
    def __init__(self, assignment: Assignment, model: KernelContext) -> None:
        table, terms, self._shares_width = assignment.details
        terms, self._nodes = terms.copy(), np.zeros(len(assignment.nodes), NODE_DTYPE)
        has_label = terms["label_index"] != NO_INDEX
        terms["label_index"][has_label] = model.position_indices[terms["label_index"][has_label]]
        self._nodes["position_index"] = indices = model.get_position_indices(assignment.nodes)
        self._nodes["bound_count"], self._nodes["width"] = model.domains["bound_count"][indices], INITIAL_WIDTH
        super().__init__(_slice_nodes, self._nodes, terms, table.allocate_buffer())

    def adapt_to_window(self, positions: np.ndarray, gradients: np.ndarray) -> None:
        # Any component may become empty, and so take the scale of its prior.
        sd = positions[:, self._nodes["position_index"]].std(axis=None if self._shares_width else 0)
        self._nodes["width"] = np.maximum(WIDTH_FACTOR * sd, MIN_WIDTH)


@jittable
def _slice_nodes(state: Record, x: np.ndarray, nodes: np.ndarray, terms: np.ndarray, outputs: np.ndarray) -> None:
    for attempt in range(MAX_PROPOSAL_COUNT + 1):  # attempt 0 evaluates the current position
        evaluate_outputs(state, x, outputs)
        for node in nodes:
            position = x[node.position_index]
            node.log_density = position if node.bound_count else 0.0  # the Jacobian
            if node.bound_count == 2:
                node.log_density -= 2.0 * logaddexp(0.0, position)
        for term in terms:
            node_index = term.node if term.label_index == NO_INDEX else int(x[term.label_index]) - 1
            nodes[node_index].log_density += outputs[term.output_index]
        has_pending_node = False
        for node in nodes:
            position = x[node.position_index]
            if attempt == 0:
                node.origin, node.is_pending = position, True
                node.log_level = node.log_density + math.log(draw_uniform(state))
                node.left = position - node.width * draw_uniform(state)
                node.right = node.left + node.width
            elif node.log_level < node.log_density < math.inf:
                node.is_pending = False
            elif position < node.origin:
                node.left = position
            else:
                node.right = position
            if node.is_pending:
                has_pending_node = True
                proposal = node.left + draw_uniform(state) * (node.right - node.left)
                x[node.position_index] = proposal if attempt < MAX_PROPOSAL_COUNT else node.origin
        if not has_pending_node:
            return
