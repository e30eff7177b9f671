"""A complete step method, as a contributor would write it: the conjugate update of a scalar normal mean."""

import math

import numpy as np

from bugs2pymc.ir.expressions import collect_accesses
from bugs2pymc.ir.graph import Role
from bugs2pymc.sampling.steps.interface import Assignment, Kernel, Output, StepMethod
from bugs2pymc.sampling.steps.primitives import draw_normal, evaluate_outputs, jittable


class NormalMean(StepMethod):
    """Handles `mu ~ dflat()` with `y[i] ~ dnorm(mu, precision)`."""

    description = "sampled by a toy method"

    def propose_assignments(self, context):
        (likelihood,) = context.graph.get_stochastic(Role.OBSERVED)
        mean, precision = likelihood.distribution.args
        outputs = {"y": Output(likelihood.target, likelihood.iterations), "precision": Output(precision)}
        yield Assignment(context.get_nodes(*collect_accesses(mean)), required_outputs=outputs)

    def build_kernel(self, assignment, model):
        return Kernel(draw_mean, model.get_position_indices(assignment.nodes), model.allocate_outputs())


@jittable
def draw_mean(state, x, indices, outputs):
    evaluate_outputs(state, x, outputs)
    y, precision = outputs[:-1], outputs[-1]
    x[indices[0]] = np.mean(y) + draw_normal(state) / math.sqrt(len(y) * precision)
