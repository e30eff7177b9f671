"""The text of `check --dump-ir`: the graph before the transforms and after each one."""

from collections.abc import Iterable, Sequence

from bugs2pymc.ir.graph import Graph, Statement
from bugs2pymc.ir.printer import format_statement
from bugs2pymc.transforms.rewrite import Rewrite


def format_rewrites(source_graph: Graph, rewrites: Sequence[Rewrite]) -> str:
    sections = [_format_section("IR of the model as written", source_graph.statements)]
    graph = source_graph
    for rewrite in rewrites:
        if rewrite.graph is not graph:
            graph = rewrite.graph
            sections.append(_format_section(f"IR after {rewrite.transform_name or 'staging'}", graph.statements))
            sections += [
                _format_section(title, program.statements)
                for title, program in (("Its forward map", rewrite.forward_map), ("Its recovery", rewrite.recover))
                if program.statements
            ]
    return "\n\n".join(sections)


def _format_section(title: str, statements: Iterable[Statement]) -> str:
    return "\n".join([f"{title}:", *(f"  {format_statement(statement)}" for statement in statements)])
