"""Lowering of syntax tree expressions to IR expressions, for all rows of a statement at once."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from bugs2pymc import library, limits
from bugs2pymc.errors import BugsError, Span, make_error
from bugs2pymc.ir.expressions import Call, Const, Expr, LoopCounter, Ref, Take, make_scalar
from bugs2pymc.ir.graph import Array, IterationSpace
from bugs2pymc.ir.interpreter import ValueStore, build_call, compute_known_row_mask, evaluate_expr, fold_node
from bugs2pymc.library import Function
from bugs2pymc.semantics.signatures import (
    find_function,
    flatten_column_major,
    make_argument_count_error,
    match_signature,
    reshape,
    squeeze,
)
from bugs2pymc.semantics.symbol_table import (
    RaggedRangeError,
    SymbolTable,
    collect_used_names,
    describe_shape,
    format_number,
    locate_first_error,
    require_integer_constant,
)
from bugs2pymc.syntax import tree

# Variadic reductions, and the binary function that combines the results for their arguments.
VARIADIC_OPERATORS = {"sum": "+", "prod": "*", "max": "pmax", "min": "pmin"}
# Reductions that accept ragged ranges within one statement, and the value that pads the ranges.
REDUCTION_PADDING = {"sum": 0.0, "mean": 0.0, "inprod": 0.0, "prod": 1.0}
MATRIX_PRODUCTS_BY_RANK = {(2, 2): "matmul", (2, 1): "matvec", (1, 2): "vecmat", (1, 1): "inprod"}
# Longer operator chains become balanced trees. Heuristic: far below the recursion limit, above usual hand-written sums.
BALANCED_TREE_OPERAND_THRESHOLD = 24
# Heuristic: with fewer rows, hoisting saves little, and it discards the source expression that the translation prints.
HOISTING_ROW_THRESHOLD = 2000
# Heuristic: hoisting must at least halve the row count to repay the second resolution.
MIN_HOISTING_ROW_RATIO = 2


@dataclass(frozen=True)
class Resolver:
    symbols: SymbolTable
    iterations: IterationSpace
    # Inside a reduction: the lengths of the ragged ranges resolved so far, each padded to its maximum length.
    padded_lengths: list[np.ndarray] | None = None

    def __call__(self, node: tree.Expr) -> Expr:
        match node:
            case tree.Number(value):
                return make_scalar(value)
            case tree.Ref(name) if name in self.iterations.counters and not node.indices:
                return Const(self.iterations.counters[name].astype(float), LoopCounter(name))
            case tree.Ref():
                return fold_node(self.resolve_access(node), self.symbols.graph)
            case tree.Range():
                return squeeze(self.resolve_range(node))
            case tree.OperatorChain():
                return self.resolve_chain(node)
            case tree.Call():
                return self.resolve_call(node)

    def resolve_integer(self, node: tree.Expr, description: str) -> np.ndarray:
        """Return the constant integer value of `node`: one per row, or one for all rows."""
        expr = self(node)
        if expr.shape:
            raise make_error(
                "wrong-shape", f"{description} must be one number, not {describe_shape(expr.shape)}", node.span
            )
        return require_integer_constant(expr, node.span, description, self.iterations, self.symbols)

    def resolve_range(self, node: tree.Range) -> Const:
        first, last = (
            self.resolve_integer(node.first, "the start of a range"),
            self.resolve_integer(node.last, "the end of a range"),
        )
        lengths = last - first + 1
        if (lengths < 1).any():
            (row,), iteration_text = locate_first_error(lengths < 1, self.iterations)
            bound_texts = (format_number(bound[row % len(bound)]) for bound in (first, last))
            raise make_error(
                "empty-range",
                f"the range {node.span.text} is empty",
                node.span,
                label=f"this is {':'.join(bound_texts)}{iteration_text}",
                note="a range never counts down, and only a loop may run over an empty one",
            )
        is_ragged = lengths.min() < lengths.max()
        exceeds_limit = lengths.max() * (len(lengths) if is_ragged else len(first)) > limits.MAX_ARRAY_ELEMENTS
        if is_ragged and (self.padded_lengths is None or exceeds_limit):
            raise RaggedRangeError(lengths)
        if exceeds_limit:
            raise make_size_limit_error(f"the range {node.span.text}", node.span)
        values = first[:, None] + np.arange(lengths.max())
        if is_ragged and self.padded_lengths is not None:
            self.padded_lengths.append(lengths)
            values = np.minimum(values, last[:, None])
        return Const(values)

    def resolve_index(self, node: tree.Expr) -> Expr:
        index = self(node)
        if isinstance(index, Const):
            values = require_integer_constant(index, node.span, "an index", self.iterations, self.symbols)
            index = Const(values, index.source_expr)
            return flatten_column_major(index) if index.shape else index
        if index.shape:
            require_integer_constant(index, node.span, "a vector of indices", self.iterations, self.symbols)
        return index

    def resolve_access(self, node: tree.Ref) -> Ref:
        array = self.symbols.lookup_array(node)
        index_nodes = self.get_index_nodes(node, array)
        indices = tuple(
            make_full_axis_index(extent) if index is None else self.resolve_index(index)
            for index, extent in zip(index_nodes, array.shape or (1,), strict=False)
        )
        ref = Ref(node.name, array.shape, indices, node.span)
        self.check_index_range(ref, index_nodes, array)
        if len(ref.shape) > 1 and prod(ref.shape) * max(map(_count_index_rows, indices)) > limits.MAX_ARRAY_ELEMENTS:
            raise make_size_limit_error(f"{node.span.text}, over its loops,", node.span)
        return ref if array.shape else replace(ref, indices=())

    def get_index_nodes(self, node: tree.Ref, array: Array) -> tuple[tree.Expr | None, ...]:
        """Return the index nodes of `node`, one per axis. A scalar may be indexed as a vector of length 1."""
        rank = len(array.shape)
        if not node.indices:
            return (None,) * rank
        if len(node.indices) != max(rank, 1):
            index_count_text = f"{len(node.indices)} indices" if len(node.indices) > 1 else "1 index"
            raise make_error(
                "index-count",
                f"{node.name} is {describe_shape(array.shape)}, but it is given {index_count_text}",
                node.span,
                note=self.symbols.describe_shape_origin(node.name),
                help=f"write {node.name}[{','.join([' '] * rank)}] with an index or a blank for each dimension"
                * (rank > 1),
            )
        return node.indices

    def check_index_range(self, ref: Ref, index_nodes: tuple[tree.Expr | None, ...], array: Array) -> None:
        for axis, (node, index, extent) in enumerate(zip(index_nodes, ref.indices, array.shape or (1,), strict=False)):
            if node is None:
                continue
            values = index.value if isinstance(index, Const) else evaluate_known_rows(index, self)
            invalid_mask = (values < 1) | (values > extent)
            if invalid_mask.any():
                error_index, iteration_text = locate_first_error(invalid_mask, self.iterations)
                index_texts = [
                    format_number(values[error_index]) if k == axis else index_node.span.text if index_node else ""
                    for k, index_node in enumerate(index_nodes)
                ]
                extent_text = f"{array.name}[{', '.join(f'1:{n}' for n in array.shape or (1,))}]"
                help_text = f"check the loop's bounds and the size of {array.name}"
                if values[error_index] < 1:
                    is_lagged = isinstance(node, tree.OperatorChain) and set(collect_used_names(node)) <= set(
                        self.iterations.counters
                    )
                    help_text = "start the loop later" if is_lagged else "add 1 to codes that start at 0"
                    help_text = f"BUGS counts from 1: {help_text}"
                raise make_error(
                    "index-out-of-range",
                    f"{array.name}[{', '.join(index_texts)}] is used, but there is only {extent_text}",
                    ref.span,
                    label=f"{node.span.text} is {format_number(values[error_index])}{iteration_text}"
                    * (not isinstance(node, tree.Number)),
                    note=self.symbols.describe_shape_origin(array.name),
                    help=help_text,
                )

    def resolve_chain(self, node: tree.OperatorChain) -> Expr:
        operand_resolver = replace(self, padded_lengths=None) if "%*%" in node.operators else self
        terms = list(zip((node.operators[0], *node.operators), map(operand_resolver, node.operands), strict=True))
        if len(terms) > BALANCED_TREE_OPERAND_THRESHOLD and "%*%" not in node.operators:
            return self.build_balanced_tree(terms, node.span)
        result = terms[0][1]
        for operator, operand in terms[1:]:
            combine_operands = build_matrix_product if operator == "%*%" else partial(build_elementwise_call, operator)
            result = combine_operands([result, operand], node.span)
        return result

    def build_balanced_tree(self, terms: list[tuple[str, Expr]], span: Span) -> Expr:
        """Combine `terms` in a balanced tree, so that the recursion depth of later passes is logarithmic."""
        inverse_operator = terms[0][0] if terms[0][0] in "-/" else {"+": "-", "*": "/"}.get(terms[0][0])
        direct_operator = {"-": "+", "/": "*"}.get(terms[0][0], terms[0][0])

        def reduce_pairwise(operands: list[Expr]) -> Expr:
            midpoint = len(operands) // 2
            return (
                build_elementwise_call(
                    direct_operator, [reduce_pairwise(operands[:midpoint]), reduce_pairwise(operands[midpoint:])], span
                )
                if midpoint
                else operands[0]
            )

        result = reduce_pairwise([terms[0][1], *(term for operator, term in terms[1:] if operator == direct_operator)])
        inverted_terms = [term for operator, term in terms[1:] if operator != direct_operator]
        return (
            build_elementwise_call(inverse_operator, [result, reduce_pairwise(inverted_terms)], span)
            if inverse_operator and inverted_terms
            else result
        )

    def resolve_call(self, node: tree.Call) -> Expr:
        if node.name in ("length", "dim", "t", "rep"):
            return self.resolve_shape_function(node)
        if node.name in VARIADIC_OPERATORS or node.name == "c":
            if not node.args:
                raise make_argument_count_error(node, 1)
        elif find_function(node, self.symbols).is_elementwise:
            args = list(map(self, node.args))
            result = build_elementwise_call(find_function(node, self.symbols), args, node.span)
            if node.span in self.symbols.ambiguities:
                self.refine_ambiguity(node, args)
            return result
        if (hoisted_constant := self.hoist_constant_call(node)) is not None:
            return hoisted_constant
        unpadded_resolver = replace(self, padded_lengths=None)
        try:
            return unpadded_resolver.build_array_call(node, list(map(unpadded_resolver, node.args)))
        except RaggedRangeError:
            if node.name in REDUCTION_PADDING and (padded_reduction := self.resolve_padded_reduction(node)) is not None:
                return padded_reduction
            raise

    def refine_ambiguity(self, node: tree.Call, args: list[Expr]) -> None:
        """Drop or qualify the ambiguity at `node`: `trunc` and `equals` differ by dialect for some values only."""
        variants = [library.find_function(node.name, len(args), dialect) for dialect in ("jags", "winbugs")]
        jags_result, winbugs_result = (
            build_elementwise_call(variant, args, node.span) for variant in variants if variant
        )
        if isinstance(jags_result, Const) and isinstance(winbugs_result, Const):
            if np.array_equal(jags_result.value, winbugs_result.value, equal_nan=True):
                del self.symbols.ambiguities[node.span]
        elif isinstance(jags_result, Call) and node.name in ("trunc", "equals"):
            self.symbols.value_dependent_calls[node.span] = jags_result
            self.symbols.ambiguities[node.span] = replace(
                self.symbols.ambiguities[node.span], is_minor=node.name == "equals"
            )

    def build_array_call(self, node: tree.Call, args: list[Expr]) -> Expr:
        if node.name == "c":
            return squeeze(build_call("c", *map(flatten_column_major, args)))
        if node.name in VARIADIC_OPERATORS:
            reduced_args = [
                build_call(node.name, reshape(arg, (prod(arg.shape),))) if arg.shape else arg for arg in args
            ]
            return self.build_balanced_tree(
                [(VARIADIC_OPERATORS[node.name], reduced_arg) for reduced_arg in reduced_args], node.span
            )
        function = find_function(node, self.symbols)
        matched_args, sizes = match_signature(node.name, function.arg_dims, args, [arg.span for arg in node.args])
        return squeeze(fold_node(Call(function, matched_args, tuple(sizes[dim] for dim in function.out_dims))))

    def resolve_padded_reduction(self, node: tree.Call) -> Expr | None:
        """Lower a reduction over a ragged range, such as `sum(y[1:t])`, without splitting the statement."""
        lengths: list[np.ndarray] = []
        args = list(map(replace(self, padded_lengths=lengths), node.args))
        if not lengths or len(args) != 1 + (node.name == "inprod"):
            return None
        max_length = int(lengths[0].max())
        if any((range_lengths != lengths[0]).any() for range_lengths in lengths) or any(
            arg.shape != (max_length,) for arg in args
        ):
            return None
        in_range = Const((np.arange(max_length) < lengths[0][:, None]).astype(float))
        terms = build_call("*", *args) if node.name == "inprod" else args[0]
        total = build_call(
            "prod" if node.name == "prod" else "sum",
            build_call("ifelse", in_range, terms, make_scalar(REDUCTION_PADDING[node.name])),
        )
        return build_call("/", total, Const(lengths[0])) if node.name == "mean" else total

    def hoist_constant_call(self, node: tree.Call) -> Const | None:
        """Evaluate a loop-invariant constant, such as `mean(x[, j])` in a long loop over `i`, once for each `j`."""
        used_counters = [name for name in self.iterations.counters if name in set(collect_used_names(node))]
        if (
            self.iterations.row_count < HOISTING_ROW_THRESHOLD
            or len(used_counters) != 1
            or len(self.iterations.counters) == 1
        ):
            return None
        _, representative_rows, inverse = np.unique(
            self.iterations.counters[used_counters[0]], return_index=True, return_inverse=True
        )
        if MIN_HOISTING_ROW_RATIO * len(representative_rows) > self.iterations.row_count:
            return None
        try:
            value = Resolver(self.symbols, self.iterations.select_rows(representative_rows))(node)
        except RaggedRangeError as ragged_error:
            raise RaggedRangeError(ragged_error.lengths[inverse]) from None
        return Const(value.value[inverse % len(value.value)]) if isinstance(value, Const) else None

    def resolve_shape_function(self, node: tree.Call) -> Expr:
        if len(node.args) != 1 + (node.name == "rep"):
            raise make_argument_count_error(node, 1 + (node.name == "rep"))
        unpadded_resolver = replace(self, padded_lengths=None)
        arg_node = node.args[0]
        arg = unpadded_resolver(arg_node)
        if node.name == "length":
            return make_scalar(prod(arg.shape))
        if node.name == "dim":
            shape = arg.shape
            if isinstance(arg_node, tree.Ref) and arg_node.name not in self.iterations.counters:
                shape = tuple(prod(index.shape) for index in unpadded_resolver.resolve_access(arg_node).indices)
            return squeeze(Const(np.array([shape or (1,)], dtype=float)))
        if node.name == "t":
            return fold_node(Take(arg, np.arange(prod(arg.shape)).reshape(arg.shape).T)) if len(arg.shape) > 1 else arg
        arg = flatten_column_major(arg)
        counts = require_integer_constant(
            unpadded_resolver(node.args[1]), node.args[1].span, "the count in rep", self.iterations, self.symbols
        )
        if (counts != counts[0]).any():
            raise RaggedRangeError(np.unique(counts, axis=0, return_inverse=True)[1])
        if counts.min() < 0 or not counts.any() or counts[0].shape not in ((), arg.shape):
            raise make_error(
                "wrong-shape", "rep needs a positive count, or a count for each element", node.args[1].span
            )
        if counts[0].sum() * (1 if counts.ndim > 1 else arg.shape[0]) > limits.MAX_ARRAY_ELEMENTS:
            raise make_size_limit_error(node.span.text, node.span)
        repeat = np.repeat if counts.ndim > 1 else np.tile
        return squeeze(fold_node(Take(arg, repeat(np.arange(arg.shape[0]), counts[0].astype(int)))))


def evaluate_known_rows(index: Expr, resolver: Resolver) -> np.ndarray:
    """Return the value of a random `index` in the rows where the data determine it, and NaN in the other rows."""
    graph = resolver.symbols.graph
    known_mask = compute_known_row_mask(index, resolver.iterations.row_count, graph)
    return (
        np.where(known_mask, evaluate_expr(index, ValueStore(graph))[0], np.nan)
        if known_mask.any()
        else np.array([np.nan])
    )


def _count_index_rows(index: Expr) -> int:
    return len(index.value) if isinstance(index, Const) else 1


def make_full_axis_index(extent: int) -> Const:
    """Return the index that selects an entire axis. An axis with `extent` 1 is dropped, as everywhere in BUGS."""
    return Const(np.arange(1.0, extent + 1)[None]) if extent > 1 else make_scalar(1)


def make_size_limit_error(description: str, span: Span) -> BugsError:
    return make_error(
        "too-large",
        f"{description} would have more than {limits.MAX_ARRAY_ELEMENTS:,} elements, which is the limit",
        span,
    )


def build_elementwise_call(function: str | Function, args: list[Expr], span: Span) -> Expr:
    shapes = list(dict.fromkeys(arg.shape for arg in args if arg.shape))
    if len(shapes) > 1:
        raise make_error(
            "wrong-shape",
            f"this combines {describe_shape(shapes[0])} with {describe_shape(shapes[1])}",
            span,
            note="arrays are combined element by element, so they must have the same shape",
        )
    if isinstance(function, str):
        return build_call(function, *args)
    return fold_node(Call(function, tuple(args), shapes[0] if shapes else ()))


def build_matrix_product(args: list[Expr], span: Span) -> Expr:
    left, right = args
    if not left.shape or not right.shape:
        return build_call("*", left, right)
    name = MATRIX_PRODUCTS_BY_RANK.get((len(left.shape), len(right.shape)))
    if name is None or left.shape[-1] != right.shape[0]:
        raise make_error(
            "wrong-shape", f"%*% cannot multiply {describe_shape(left.shape)} by {describe_shape(right.shape)}", span
        )
    return build_call(name, left, right)
