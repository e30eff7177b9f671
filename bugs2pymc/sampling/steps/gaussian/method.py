"""The step method that claims a Gaussian block and the differentiable nodes beside it."""

from collections.abc import Iterable, Sequence

import numpy as np

from bugs2pymc.patterns.gaussian_blocks import find_gaussian_block
from bugs2pymc.sampling.steps.context import PlanningContext
from bugs2pymc.sampling.steps.gaussian.kernel import GaussianBlockKernel
from bugs2pymc.sampling.steps.gaussian.layout import BlockLayout, build_layout
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, KernelContext, Output, StepMethod

# Heuristic: above this many, warm-up cannot fit a proposal, and NUTS is faster.
MAX_HYPERPARAMETER_COUNT = 40
# Measured on CAR, state-space and spline models: d hyperparameters take d + d^2 / this proposals in an iteration.
PROPOSAL_DIMENSION_SCALE = 30
HMC_STEP_COUNT = 3  # typical for Poisson and binomial likelihoods


class GaussianBlockMethod(StepMethod):
    description = "sampled as a Gaussian block"

    def propose_assignments(self, context: PlanningContext) -> Iterable[Assignment]:
        if (block := find_gaussian_block(context.graph)) is None:
            return
        block_mask, smooth_mask = context.build_mask(list(block.statements)), ~context.gradient_free_mask
        hyperparameter_nodes = np.flatnonzero(context.unassigned_mask & smooth_mask & ~block_mask)
        if len(hyperparameter_nodes) > MAX_HYPERPARAMETER_COUNT or not smooth_mask[block_mask].all():
            return
        if layout := build_layout(block):
            step_count = HMC_STEP_COUNT if layout.pseudo_observations.count else 1
            yield Assignment(
                np.concatenate([np.flatnonzero(block_mask), hyperparameter_nodes]),
                required_outputs={str(index): Output(*output) for index, output in enumerate(layout.form.outputs)},
                details=(layout, hyperparameter_nodes),
                estimated_cost=estimate_proposal_count(len(hyperparameter_nodes)) * layout.factorization_cost
                + 2 * (step_count + 2) * layout.solve_cost,
            )

    def build_kernel(self, assignment: Assignment, model: KernelContext) -> Kernel:
        layout, hyperparameter_nodes = assignment.details
        return GaussianBlockKernel(layout, hyperparameter_nodes, model)

    def describe_assignments(self, assignments: Sequence[Assignment], context: PlanningContext) -> Iterable[str]:
        layout: BlockLayout
        layout, hyperparameter_nodes = assignments[0].details
        names = context.format_names(np.setdiff1d(assignments[0].nodes, hyperparameter_nodes))
        is_exact = not layout.pseudo_observations.count
        update = "drawn exactly" if is_exact else "whitened and moved by HMC"
        yield f"a Gaussian block of {layout.block.size} nodes, {update} through its Cholesky factor: {names}"
        if len(hyperparameter_nodes):
            condition = "the block integrated out" if is_exact else "the whitened block fixed"
            yield f"sampled by Metropolis with {condition}: {context.format_names(hyperparameter_nodes)}"


def estimate_proposal_count(hyperparameter_count: int) -> float:
    return hyperparameter_count * (1 + hyperparameter_count / PROPOSAL_DIMENSION_SCALE)
