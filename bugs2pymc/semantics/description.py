"""A short summary of a model's nodes by category."""

from collections import Counter
from collections.abc import Iterable

from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Stochastic
from bugs2pymc.semantics.model import Model


def _format_node_counts(statements: Iterable[Deterministic | Stochastic], graph: Graph) -> str:
    counts: Counter[str] = Counter()
    for statement in statements:
        counts[statement.target.name] += statement.target.flat_indices.size
    return format_name_list(
        f"{name} ({count:,})" if graph.arrays[name].shape else name for name, count in counts.items()
    )


def describe_model(model: Model) -> list[str]:
    graph = model.graph
    latent_statements = graph.get_stochastic(Role.LATENT)
    statements_by_category: dict[str, Iterable[Deterministic | Stochastic]] = {
        "observed": graph.get_stochastic(Role.OBSERVED),
        "continuous unknowns": [
            statement for statement in latent_statements if not statement.distribution.family.is_discrete
        ],
        "discrete unknowns": [
            statement for statement in latent_statements if statement.distribution.family.is_discrete
        ],
        "drawn from their distributions, as no data depend on them": graph.get_stochastic(Role.GENERATED),
        "computed": [statement for statement in graph.statements if isinstance(statement, Deterministic)],
        "constant": graph.constants,
    }
    return [
        f"{category}: {node_counts}"
        for category, statements in statements_by_category.items()
        if (node_counts := _format_node_counts(statements, graph))
    ]
