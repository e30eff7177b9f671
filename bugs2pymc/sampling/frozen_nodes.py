"""Integer nodes that never moved. R-hat says nothing about them, so each needs a reason to be constant.

A node is concentrated if the chains could have moved it, and is determined if the constraints leave it no other value
given the nodes that did move. Any other constant node may only be blocked by a constraint.
"""

from __future__ import annotations

import numpy as np

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.analysis.linear_constraints import find_linear_forms, solve_equalities, split_into_components
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import collect_accesses
from bugs2pymc.ir.interpreter import evaluate_expr
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.compound.plan import StepPlan

MAX_DISTANCE = 32  # the values that are tried on each side; heuristic: above the range of an enumerated count
MAX_JOINT_VALUE_COUNT = 1024  # of the nodes in one term; heuristic bound on the time of enumerating them
COVERAGE_FACTOR = 12  # random trials for each joint value, which miss it with probability exp(-12)
MAX_CHUNK_DOUBLES = 1 << 21  # 16 MiB of trial positions or terms at a time
MAX_SOLVED_NODE_COUNT = 2000  # heuristic: each takes two integer programs of a few milliseconds
MIN_LOG_DENSITY_GAP = 5.0  # a solution that is this much less probable can be missed by a run of usual length


def describe_frozen_nodes(compiled_model: CompiledModel, positions: np.ndarray) -> str:
    """Return a problem message if `positions`, of shape (chain, draw, size), have frozen nodes. Otherwise return ""."""
    if (step_plan := compiled_model.plan.steps) is None or not positions.size:
        return ""
    context = step_plan.context
    position_indices = step_plan.find_position_indices(compiled_model.generated_model, compiled_model.density)
    nodes = np.flatnonzero(context.integer_mask & (context.domains["lower"] < context.domains["upper"]))
    nodes = nodes[np.ptp(positions, axis=(0, 1))[position_indices[nodes]] == 0]
    check = _FrozenNodeCheck(compiled_model, step_plan, position_indices, positions[:, -1])
    for remove_explained in (check.remove_movable, check.remove_determined, check.remove_solved):
        nodes = remove_explained(nodes) if len(nodes) else nodes
    if not len(nodes):
        return ""
    return (
        f"the draws of {context.format_names(nodes)} never changed from their initial values, although other values "
        "may be possible: a constraint blocks every move; compute one node of the constraint from the others instead"
    )


class _FrozenNodeCheck:
    """Each `remove_` method returns those of the constant `nodes` that it cannot explain at the draws `points`."""

    def __init__(
        self, compiled_model: CompiledModel, step_plan: StepPlan, position_indices: np.ndarray, points: np.ndarray
    ) -> None:
        self.compiled_model, self.context = compiled_model, step_plan.context
        self.position_indices, self.points = position_indices, points
        self.lower, self.upper = self.context.domains["lower"], self.context.domains["upper"]

    def get_values(self, nodes: np.ndarray) -> np.ndarray:
        return self.points[0, self.position_indices[nodes]]

    def remove_movable(self, nodes: np.ndarray) -> np.ndarray:
        """Remove the nodes for which another value alone has a positive density: single-site steps propose it."""
        chunk_size = 1 + MAX_CHUNK_DOUBLES // self.points.shape[1]
        for distance in range(1, MAX_DISTANCE + 1):
            for point, offset in ((point, sign * distance) for point in self.points for sign in (-1, 1)):
                values = self.get_values(nodes) + offset
                candidates = np.flatnonzero((values >= self.lower[nodes]) & (values <= self.upper[nodes]))
                is_movable = np.zeros(len(nodes), bool)
                for start in range(0, len(candidates), chunk_size):
                    chunk = candidates[start : start + chunk_size]
                    trials = np.tile(point, (len(chunk), 1))
                    trials[np.arange(len(chunk)), self.position_indices[nodes[chunk]]] = values[chunk]
                    is_movable[chunk] = np.isfinite(self.compiled_model.density.logp_grad(trials)[0])
                nodes = nodes[~is_movable]
        return nodes

    def remove_determined(self, nodes: np.ndarray) -> np.ndarray:
        """Propagate constraints: remove a node if a term is zero at all its other values, whatever the rest are."""
        rng = np.random.default_rng(0)
        reachability = self.context.dependency_graph.compute_term_reachability(nodes)
        while reachability is not None and len(nodes):
            values = self.get_values(nodes)
            lower = np.maximum(self.lower[nodes], values - MAX_DISTANCE)
            upper = np.minimum(self.upper[nodes], values + MAX_DISTANCE)
            # Trying only the nearby values proves nothing about joint changes.
            is_partial = (lower > self.lower[nodes]) | (upper < self.upper[nodes])
            log_counts = np.log(upper - lower + 1) @ reachability
            is_enumerable = (log_counts <= np.log(MAX_JOINT_VALUE_COUNT + 0.5)) & (
                (reachability.sum(axis=0) == 1) | (is_partial.astype(int) @ reachability == 0)
            )
            node_rows, terms = reachability.multiply(is_enumerable[None, :]).nonzero()
            if not len(terms):
                break
            trial_count = int(COVERAGE_FACTOR * np.exp(log_counts[terms].max()))
            chunk_size = 1 + MAX_CHUNK_DOUBLES // (self.context.node_count + len(terms))
            allows_change = np.zeros(len(terms), bool)
            for start in range(0, trial_count, chunk_size):
                trials = self.points[np.arange(start, min(start + chunk_size, trial_count)) % len(self.points)]
                trial_values = rng.integers(lower, upper, (len(trials), len(nodes)), endpoint=True)
                trials[:, self.position_indices[nodes]] = trial_values
                is_changed = (trial_values != values)[:, node_rows]
                allows_change |= (is_changed & self._find_positive_terms(trials, terms)).any(axis=0)
            remaining_rows = np.setdiff1d(np.arange(len(nodes)), node_rows[~allows_change])
            if len(remaining_rows) == len(nodes):
                break
            nodes, reachability = nodes[remaining_rows], reachability[remaining_rows]
        return nodes

    def _find_positive_terms(self, trials: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return whether each of `terms`, indexed like `DependencyGraph.term_nodes`, is positive in each trial."""
        values = self.compiled_model.compute_transformed_values(trials)
        is_positive, start = np.zeros((len(trials), len(terms)), bool), 0
        exprs = self.context.log_density_terms
        accessed_indices = collect_accessed_indices(collect_accesses(*exprs.values()))
        EvaluationPlan(self.compiled_model.graph, accessed_indices).evaluate_steps(values)
        for statement, expr in exprs.items():
            row_count = statement.iterations.row_count
            if (is_selected := (terms >= start) & (terms < start + row_count)).any():
                log_densities = np.broadcast_to(evaluate_expr(expr, values), (len(trials), row_count))
                is_positive[:, is_selected] = log_densities[:, terms[is_selected] - start] > -np.inf
            start += row_count
        return is_positive

    def remove_solved(self, nodes: np.ndarray) -> np.ndarray:
        """Remove the nodes that linear equalities determine, or whose nearest other solutions are improbable."""
        forms = find_linear_forms(self.context.dependency_graph, self.context.integer_mask)
        integer_nodes = np.flatnonzero(self.context.integer_mask)
        satisfied_rows = np.flatnonzero(
            np.isclose(forms.weights[:, integer_nodes] @ self.get_values(integer_nodes), forms.totals)
        )
        explained_nodes: list[int] = []
        for rows in split_into_components(forms.weights, satisfied_rows):
            members = np.unique(forms.weights[rows].indices)
            for member_index in np.flatnonzero(np.isin(members, nodes)).tolist():
                if len(explained_nodes) >= MAX_SOLVED_NODE_COUNT or not self._is_solved(
                    forms.weights[rows][:, members], members, member_index
                ):
                    return np.setdiff1d(nodes, explained_nodes)  # the run is untrustworthy in any case
                explained_nodes.append(members[member_index])
        return np.setdiff1d(nodes, explained_nodes)

    def _is_solved(self, weights: sparse.csr_array, members: np.ndarray, member_index: int) -> bool:
        values, trial = self.get_values(members), self.points[0].copy()
        for side, offset in enumerate((1, -1)):
            bounds = np.stack([self.lower[members], self.upper[members]])
            bounds[side, member_index] = values[member_index] + offset
            solution, is_conclusive = solve_equalities(weights, weights @ values, bounds, values)
            if solution is not None:
                trial[self.position_indices[members]] = solution
                current, alternative = self.compiled_model.density.logp_grad(np.stack([self.points[0], trial]))[0]
                is_conclusive = -np.inf < alternative < current - MIN_LOG_DENSITY_GAP
            if not is_conclusive:
                return False
        return True
