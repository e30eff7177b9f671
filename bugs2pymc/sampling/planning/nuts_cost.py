"""The cost of a plan that NUTS samples."""

from bugs2pymc.analysis.cost import count_dimensions, estimate_leapfrog_cost
from bugs2pymc.ir.graph import Graph

# A well-conditioned NUTS takes this many gradients for an effective draw, times the dimension's fourth root.
GRADIENTS_PER_EFFECTIVE_DRAW = 10


def estimate_nuts_cost(graph: Graph) -> float:
    """Return the nominal nanoseconds for an effective draw if NUTS samples `graph` and finds it well conditioned."""
    return GRADIENTS_PER_EFFECTIVE_DRAW * count_dimensions(graph) ** 0.25 * estimate_leapfrog_cost(graph)
