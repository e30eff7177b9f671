"""Placeholder data of consistent shapes, so that a model can be analysed and translated without data."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product

import numpy as np

from bugs2pymc import library
from bugs2pymc.analysis.reachability import find_ancestors
from bugs2pymc.ir.graph import Graph, Role, Stochastic
from bugs2pymc.semantics.loops import LoopNest, iterate_relations
from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree

# A heuristic: large enough that loops such as `3:(N - 2)` keep several iterations, small enough to analyse quickly.
MIN_PLACEHOLDER_SIZE = 13
# Literal indices from this value up do not enlarge the placeholders: a heuristic that bounds their memory.
LITERAL_INDEX_THRESHOLD = 200
VECTOR_FUNCTIONS = ("length", "sum", "prod", "mean", "sd", "min", "max", "sort", "rank", "order", "inprod")
MATRIX_FUNCTIONS = ("dim", "t", "inverse", "logdet")


def has_data_dependent_structure(program: tree.Program) -> bool:
    """Return whether `program` has ragged loops or ranges, or a statement that depends on which values are missing."""
    for node in walk_tree(program):
        if isinstance(node, tree.Stochastic) and (
            _depends_on_observation(node.dist) or (node.bounds and node.bounds.kind != "T")
        ):
            return True
        if isinstance(node, tree.Range) and any(
            isinstance(child, tree.Ref) and any(child.indices) for child in walk_tree(node)
        ):
            return True
    return False


def _depends_on_observation(call: tree.Call) -> bool:
    """Return whether the meaning of the distribution `call` depends on whether its node is observed."""
    family = library.find_distribution("dsum" if call.name == "sum" else call.name)
    return family is not None and (family.observable_function is not None or family.is_potential)


def find_observable_statements(graph: Graph) -> set[Stochastic]:
    """Return the stochastic statements without stochastic descendants: the likelihood and predictions."""
    stochastic_statements = graph.get_stochastic(*Role)
    ancestor_masks = find_ancestors(
        graph, [expr for statement in stochastic_statements for expr in statement.inputs]
    ).row_masks
    return {statement for statement in stochastic_statements if not ancestor_masks[statement].any()}


def choose_min_sizes(program: tree.Program) -> list[int]:
    """Return the minimum sizes of two placeholder data sets. Both exceed literal indices such as in `z[17]`."""
    refs = (node for node in walk_tree(program) if isinstance(node, tree.Ref))
    literal_indices = [_compute_max_index(index, (), {}) or 0 for ref in refs for index in ref.indices]
    min_size = max(
        [MIN_PLACEHOLDER_SIZE, *(number + 2 for number in literal_indices if number < LITERAL_INDEX_THRESHOLD)]
    )
    return [min_size, min_size + 4]


def generate_placeholder_data(program: tree.Program, min_size: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield candidate data sets with distinct sizes from `min_size` up, varying the extents that no index bounds."""
    statements = list(iterate_relations((*program.data, *program.model)))
    defined_names = {statement.target.name for statement, _ in statements}
    references_by_name: dict[str, list[tuple[tree.Ref, LoopNest]]] = {}
    ranks: dict[str, int] = {}
    inferred_ranks: dict[str, int] = {}
    size_names = {
        symbol
        for declaration in program.declarations
        for index in declaration.indices
        if index
        for symbol in find_referenced_names(index)
    }
    integer_names: set[str] = set()
    for statement, nest in statements:
        counters = {loop.counter for loop in nest}
        for node in (node for root in (*(loop.iterable for loop in nest), statement) for node in walk_tree(root)):
            if isinstance(node, tree.Range):
                size_names |= find_referenced_names(node)
            elif isinstance(node, tree.Call | tree.OperatorChain):
                inferred_ranks |= _infer_operand_ranks(node)
            elif isinstance(node, tree.Ref):
                integer_names.update(*(find_referenced_names(index) for index in node.indices if index))
                if node.name not in defined_names | counters:
                    references_by_name.setdefault(node.name, []).append((node, nest))
        if isinstance(statement, tree.Stochastic):
            args = statement.dist.args
            dist = library.find_distribution(statement.dist.name, len(args))
            for arg, dims in zip(args, dist.arg_dims if dist else (), strict=False):
                ranks |= {arg.name: len(dims)} if isinstance(arg, tree.Ref) and not arg.indices else {}
            if dist and dist.has_trial_count:
                integer_names |= find_referenced_names(args[-1])
    for symbol, references in references_by_name.items():
        ranks[symbol] = max(ranks.get(symbol, 0), *(len(ref.indices) for ref, _ in references)) or inferred_ranks.get(
            symbol, 0
        )
    size_scalars = [symbol for symbol in references_by_name if symbol in size_names and not ranks[symbol]]
    sizes = {symbol: min_size + 3 * ordinal for ordinal, symbol in enumerate(size_scalars)}
    range_bounds = (_compute_max_index(node, (), sizes) for node in walk_tree(program) if isinstance(node, tree.Range))
    for use_large_scalars, default_extent in product(
        (False, True), dict.fromkeys([min_size - 1, *filter(None, range_bounds)])
    ):
        rng = np.random.default_rng(min_size)
        data = {symbol: np.array(float(size)) for symbol, size in sizes.items()}
        for ordinal, (symbol, references) in enumerate(references_by_name.items()):
            if symbol not in data:
                shape = tuple(_infer_extent(references, axis, sizes) or default_extent for axis in range(ranks[symbol]))
                # Scalars increase in source order, so that a lower bound is less than its upper bound.
                values = (
                    rng.uniform(0.1, 0.9, shape)
                    if shape
                    else np.array((ordinal + 1) / (len(references_by_name) + min_size))
                )
                if use_large_scalars and not shape:  # for shape parameters or degrees of freedom
                    values += min_size
                if len(shape) == 2 and shape[0] == shape[1]:
                    values = values @ values.T / shape[0] ** 2 + np.eye(shape[0]) / 2  # positive definite
                data[symbol] = np.ones(shape) if symbol in integer_names | size_names else values
        yield data


def _infer_operand_ranks(node: tree.Call | tree.OperatorChain) -> dict[str, int]:
    """Infer the ranks of unindexed names in `length(x)` or `X %*% b`, which are unlikely to be scalars."""
    if isinstance(node, tree.OperatorChain):
        return dict.fromkeys(_collect_unindexed_names(node.operands), 2) if "%*%" in node.operators else {}
    if node.name in MATRIX_FUNCTIONS or (
        node.name in VECTOR_FUNCTIONS and (len(node.args) == 1 or node.name == "inprod")
    ):
        return dict.fromkeys(_collect_unindexed_names(node.args), 1 + (node.name in MATRIX_FUNCTIONS))
    return {}


def _collect_unindexed_names(nodes: Iterable[tree.Expr]) -> list[str]:
    return [node.name for node in nodes if isinstance(node, tree.Ref) and not node.indices]


def _infer_extent(references: list[tuple[tree.Ref, LoopNest]], axis: int, sizes: Mapping[str, int]) -> int:
    return max(
        (
            _compute_max_index(ref.indices[axis], nest, sizes) or 0
            for ref, nest in references
            if len(ref.indices) > axis
        ),
        default=0,
    )


def _compute_max_index(node: tree.Expr | None, nest: LoopNest, sizes: Mapping[str, int]) -> int | None:
    match node:
        case tree.Number(value):
            return int(value)
        case tree.Range(_, last):
            return _compute_max_index(last, nest, sizes)
        case tree.Ref(symbol, ()):
            loop_ranges = [loop.iterable for loop in nest if loop.counter == symbol]
            return _compute_max_index(loop_ranges[-1], nest[:-1], sizes) if loop_ranges else sizes.get(symbol)
        case tree.OperatorChain(operands, operators) if set(operators) <= {"+", "-"}:
            terms = [_compute_max_index(operand, nest, sizes) for operand in operands]
            signs = [1, *(1 if operator == "+" else -1 for operator in operators)]
            return None if None in terms else sum(sign * (term or 0) for sign, term in zip(signs, terms, strict=True))
    return None
