"""Marginalize bounded latent nodes that no density reads, such as censored values; recover them afterwards."""

from bugs2pymc.analysis.censoring import find_censored_leaves
from bugs2pymc.ir.editing import build_potential, filter_rows, format_target_names
from bugs2pymc.ir.expressions import LogMass
from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.ir.interpreter import fold_node
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.transforms.simplification.dead_code import build_live_graph

STATEMENT_DESCRIPTION = "marginalized: the probability of lying within its bounds"


def marginalize_censored_leaves(graph: Graph) -> Rewrite | None:
    """Replace each bounded latent leaf by a potential with the log probability of its interval."""
    replacements: dict[Statement, list[Statement]] = {}
    leaves = []
    for statement, leaf_mask in find_censored_leaves(graph).items():
        for leaf in filter_rows(statement, leaf_mask):
            leaves.append(leaf)
            replacements[statement] = [*filter_rows(statement, ~leaf_mask)]
            replacements[statement].append(
                build_potential(leaf, fold_node(LogMass(leaf.distribution)), "mass", STATEMENT_DESCRIPTION)
            )
    if not leaves:
        return None
    description = f"{format_target_names(leaves)}: censored values marginalized, and drawn after sampling"
    return Rewrite(
        build_live_graph(graph.replace_statements(replacements)), (description,), StatementProgram(graph, tuple(leaves))
    )
