"""A normal approximation of the likelihood of each linear predictor, fitted to draws by finite differences."""

from __future__ import annotations

import numpy as np

from bugs2pymc.analysis.dependencies import DependencyGraph
from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.ir.editing import broadcast_rows
from bugs2pymc.ir.graph import Potential
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr
from bugs2pymc.lazy_imports import sparse
from bugs2pymc.patterns.gaussian_blocks import GaussianBlock
from bugs2pymc.sampling.steps.shared.independent_sets import find_maximal_independent_set

# Predictors that share no term are perturbed together. Heuristic: with more sets than this, a term has so many
# predictors that separate approximations of them are poor.
MAX_PERTURBATION_SETS = 32
MIN_DIFFERENCE_STEP = 1e-4  # for predictors of magnitude up to 1: the fourth root of the machine epsilon


class PseudoObservations:
    """`sets` pairs predictors that share no term with the terms of each. It is None if there are too many."""

    def __init__(self, block: GaussianBlock) -> None:
        self._block, self._likelihood = block, block.likelihood
        self._terms = [statement for statement in self._likelihood.graph.statements if isinstance(statement, Potential)]
        self.count = sum(predictor.target.flat_indices.size for predictor in self._likelihood.predictors)
        self.sets = self._find_sets() if self.count else []

    def _find_sets(self) -> list[tuple[np.ndarray, sparse.csr_array]] | None:
        dependencies = DependencyGraph(self._likelihood.graph)
        nodes = [dependencies.get_element_nodes(predictor.target).ravel() for predictor in self._likelihood.predictors]
        if (reachability := dependencies.compute_term_reachability(np.concatenate(nodes))) is None:
            return None
        reachability = reachability[:, : sum(term.iterations.row_count for term in self._terms)]
        sets, remaining = [], np.random.default_rng(0).permutation(self.count)
        for _ in range(MAX_PERTURBATION_SETS):
            is_selected = find_maximal_independent_set(reachability[remaining])
            sets.append((remaining[is_selected], reachability[remaining[is_selected]]))
            if not len(remaining := remaining[~is_selected]):
                return sets
        return None

    def fit_to_draws(self, values: ValueStore) -> tuple[np.ndarray, np.ndarray]:
        """Return the precision and the information of each predictor. `values` holds draws of the latent nodes."""
        if not self.sets:
            return np.zeros(0), np.zeros(0)
        EvaluationPlan(self._block.graph).evaluate_steps(values)
        draw_count, plan = values.draw_count, EvaluationPlan(self._likelihood.graph)
        parts = [
            broadcast_rows(evaluate_expr(predictor.value, values), draw_count).reshape(draw_count, -1)
            for predictor in self._likelihood.predictors
        ]
        centers, boundaries = np.hstack(parts), np.cumsum([part.shape[1] for part in parts])[:-1]
        # A step of the posterior's width also gives a curvature to a likelihood with a kink.
        steps = np.maximum(centers.std(axis=0), MIN_DIFFERENCE_STEP * np.maximum(abs(centers).max(axis=0), 1))

        def evaluate_terms(shifts: np.ndarray) -> np.ndarray:
            for predictor, part in zip(
                self._likelihood.predictors, np.hsplit(centers + shifts, boundaries), strict=True
            ):
                values.arrays[predictor.target.name] = part
            plan.evaluate_steps(values)
            return np.hstack(
                [
                    np.broadcast_to(evaluate_expr(t.value, values), (draw_count, t.iterations.row_count))
                    for t in self._terms
                ]
            )

        with np.errstate(all="ignore"):
            base_terms, differences = evaluate_terms(0 * steps), np.zeros((2, *centers.shape))
            for indices, terms in self.sets:
                shifts = np.zeros(self.count)
                shifts[indices] = steps[indices]
                for difference, sign in zip(differences, (1, -1), strict=True):
                    difference[:, indices] = (evaluate_terms(sign * shifts) - base_terms) @ terms.T
            is_valid = np.isfinite(differences).all(axis=0)
            forward, backward = np.where(is_valid, differences, 0).sum(axis=1) / np.maximum(is_valid.sum(axis=0), 1)
            precision = np.maximum(-(forward + backward) / steps**2, 0)
            information = precision * centers.mean(axis=0) + (forward - backward) / (2 * steps)
        is_finite = np.isfinite(precision + information)
        return np.where(is_finite, precision, 0), np.where(is_finite, information, 0)
