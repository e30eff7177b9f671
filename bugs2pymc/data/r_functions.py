"""The operators and functions that R data statements may compute with. Each agrees with R or raises an error."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bugs2pymc.data.entries import check_size
from bugs2pymc.data.r_values import (
    CONSTRUCTORS,
    Argument,
    CharacterVector,
    NumericVector,
    RFunction,
    RList,
    RValue,
    bind_arguments,
    get_counts,
    get_numeric_vector,
    make_data_error,
)
from bugs2pymc.errors import Span, suggest_name

# As in R's `:` and seq(), so that rounding error in `last - first` does not drop the last element.
RANGE_TOLERANCE = 1e-10
ARITHMETIC_OPERATORS = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power, "%%": np.mod,
    "%/%": np.floor_divide,
}  # fmt: skip
COMPARISON_OPERATORS = {
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal,
}  # fmt: skip


def _to_array(vector: NumericVector) -> np.ndarray:
    return vector.numbers.reshape(vector.dim or -1, order="F")


def _from_array(array: np.ndarray) -> NumericVector:
    return NumericVector(np.ravel(array, order="F").astype(float), array.shape if array.ndim > 1 else None)


def _get_matrix(arg: Argument) -> np.ndarray:
    """Return `arg` as a matrix. A vector is one column, and a data frame its columns."""
    if isinstance(arg.value, RList) and arg.value.is_frame:
        return _to_array(_bind_vectors(1, list(arg.value.members), arg.span))
    array = _to_array(get_numeric_vector(arg))
    if array.ndim > 2:
        raise make_data_error("expected a vector or a matrix here", arg.span)
    return array if array.ndim == 2 else array[:, None]


def _recycle_vectors(vectors: list[NumericVector], span: Span) -> list[np.ndarray]:
    sizes = [vector.numbers.size for vector in vectors]
    dims = {vector.dim for vector in vectors if vector.dim}
    size = math.prod(min(dims)) if dims else max(sizes)
    if len(dims) > 1 or any(other_size != size and (not other_size or size % other_size) for other_size in sizes):
        shapes = (" x ".join(map(str, _to_array(vector).shape)) for vector in vectors)
        raise make_data_error(f"the sizes do not match: {' and '.join(shapes)}", span)
    return [np.tile(vector.numbers, size // max(vector.numbers.size, 1)) for vector in vectors]


def _apply_elementwise(function: Callable[..., np.ndarray], args: list[Argument], span: Span) -> NumericVector:
    vectors = list(map(get_numeric_vector, args))
    operands = _recycle_vectors(vectors, span)
    with np.errstate(all="ignore"):
        numbers = function(*operands)
    missing_mask = np.isnan(operands).any(axis=0)
    is_logical = numbers.dtype == bool
    if (invalid_mask := np.isnan(numbers) & ~missing_mask).any():
        raise make_data_error(f"element {np.argmax(invalid_mask) + 1} of this result is not a number", span)
    template = next((vector for vector in vectors if vector.dim), vectors[0])
    numbers = np.where(missing_mask, np.nan, numbers) if is_logical else numbers
    return replace(template, numbers=numbers, is_logical=is_logical)


def apply_operator(operator: str, operands: list[Argument], span: Span) -> NumericVector:
    if len(operands) == 1:
        return _apply_elementwise({"-": np.negative, "+": np.positive, "!": np.logical_not}[operator], operands, span)
    if operator == ":":
        first, last = map(_get_finite_number, operands)
        return _make_sequence(first, last, math.copysign(1, last - first), span)
    return _apply_elementwise((ARITHMETIC_OPERATORS | COMPARISON_OPERATORS)[operator], operands, span)


def get_member(container: Argument, name: Span) -> RValue:
    """Return `container$name`."""
    members = container.value.members if isinstance(container.value, RList) else ()
    for member in members:
        if member.name == name.text:
            return member.value
    help_text = suggest_name(name.text, [member.name for member in members])
    raise make_data_error(f"{container.span.text} has no member {name.text}", name, help_text)


def select_elements(container: Argument, indices: list[Argument | None], span: Span) -> NumericVector:
    """Return `container[indices]`, where None is an empty index."""
    is_frame = isinstance(container.value, RList) and len(indices) == 2
    array = _get_matrix(container) if is_frame else _to_array(get_numeric_vector(container))
    if len(indices) == 1:
        if indices[0] and not (vector := get_numeric_vector(indices[0])).is_logical and vector.dim:
            raise make_data_error("a matrix as an index is not supported", span)
        array = array.ravel("F") if indices[0] else array
    elif len(indices) != array.ndim:
        raise make_data_error(f"there are {len(indices)} indices, but the value has {array.ndim}", span)
    positions = [_resolve_index(index, extent) for index, extent in zip(indices, array.shape, strict=False)]
    check_size("this array", math.prod(map(len, positions)), span)
    return _from_array(array[np.ix_(*positions)].squeeze())


def _resolve_index(index: Argument | None, extent: int) -> np.ndarray:
    if index is None:
        return np.arange(extent)
    vector = get_numeric_vector(index)
    numbers, magnitudes = vector.numbers, np.abs(vector.numbers)
    if vector.is_logical and numbers.size == extent and not np.isnan(numbers).any():
        return np.flatnonzero(numbers)
    # Constructors store TRUE as 1, so an index of ones may have been a logical mask.
    is_possible_mask = vector.is_logical or (numbers.size > 1 and (numbers == 1).all())
    is_in_range = ((magnitudes >= 1) & (magnitudes <= extent) & (magnitudes == np.round(magnitudes))).all()
    if is_possible_mask or not is_in_range or len(np.unique(np.sign(numbers))) > 1:
        raise make_data_error(
            f"expected indices from 1 to {extent}, their negatives, or {extent} comparisons without NA", index.span
        )
    positions = magnitudes.astype(int) - 1
    return np.delete(np.arange(extent), positions) if (numbers < 0).any() else positions


def _get_finite_number(arg: Argument) -> float:
    numbers = get_numeric_vector(arg).numbers
    if numbers.size != 1 or not np.isfinite(numbers[0]):
        raise make_data_error("expected one finite number", arg.span)
    return float(numbers[0])


def _make_sequence(first: float, last: float, step: float, span: Span) -> NumericVector:
    if not step or not (step_count := (last - first) / step) >= 0:
        raise make_data_error(f"steps of {step:g} do not lead from {first:g} to {last:g}", span)
    check_size("this value", step_count, span)
    return NumericVector(first + step * np.arange(int(step_count + RANGE_TOLERANCE) + 1))


def _evaluate_seq(args: list[Argument], span: Span) -> RValue:
    arguments = bind_arguments(args, span, "from", "to", "by", "length.out", required_count=0)
    first, last, step = (
        _get_finite_number(arguments[name]) if name in arguments else None for name in ("from", "to", "by")
    )
    if "length.out" not in arguments:
        first, last = (1.0, first) if len(args) == 1 and last is None else (1.0 if first is None else first, last)
        if last is None:
            raise make_data_error("seq() needs `to` or `length.out`", span)
        return _make_sequence(first, last, math.copysign(1, last - first) if step is None else step, span)
    if len(arguments) == 4:
        raise make_data_error("too many arguments for seq()", span)
    (count,) = get_counts(arguments["length.out"])
    if first is not None and last is not None:
        return NumericVector(np.linspace(first, last, count))
    offsets = (1.0 if step is None else step) * np.arange(count)
    return NumericVector((1.0 if first is None else first) + offsets if last is None else last - offsets[::-1])


def _get_only_argument(args: list[Argument], span: Span) -> Argument:
    return bind_arguments(args, span, "x")["x"]


def _get_length(value: RValue) -> int:
    if isinstance(value, RList):
        return len(value.members)
    return len(value.strings) if isinstance(value, CharacterVector) else value.numbers.size


def _get_dim(arg: Argument) -> tuple[int, ...]:
    value = arg.value
    if isinstance(value, RList) and value.is_frame and value.members:
        return _get_length(value.members[0].value), len(value.members)
    if not isinstance(value, NumericVector) or len(value.dim or ()) < 2:
        raise make_data_error("expected a matrix or a data frame here", arg.span, "use length() for a vector")
    return value.dim or ()


def _evaluate_summary(function: Callable[..., float], args: list[Argument], span: Span) -> RValue:
    """Reduce the one vector in `args`, or all of them for the functions that take several."""
    values = [arg for arg in args if arg.name != "na.rm"]
    if span.text not in ("sum", "prod", "min", "max"):
        values = [_get_only_argument(values, span)]
    if span.text == "var" and get_numeric_vector(values[0]).dim:
        raise make_data_error("var() of a matrix is not supported", span)
    numbers = get_numeric_vector(Argument("", CONSTRUCTORS["c"](values, span), span)).numbers
    if any(arg.name == "na.rm" and get_counts(arg)[0] for arg in args):
        numbers = numbers[~np.isnan(numbers)]
    if numbers.size < {"sum": 0, "prod": 0, "sd": 2, "var": 2}.get(span.text, 1):
        raise make_data_error(f"{span.text}() has too few values: {numbers.size}", span)
    return NumericVector(np.array([function(numbers)]))


def _evaluate_with_option(
    function: Callable[..., np.ndarray], option_name: str, args: list[Argument], span: Span
) -> RValue:
    arguments = bind_arguments(args, span, "x", option_name)
    options = [_get_finite_number(arguments[option_name])] if option_name in arguments else []
    return _apply_elementwise(lambda numbers: function(numbers, *options), [arguments["x"]], span)


def _round_numbers(numbers: np.ndarray, digit_count: float = 0) -> np.ndarray:
    # Like R, and unlike np.round, Python rounds the stored binary value: 0.15 is below the tie and gives 0.1.
    return np.array([round(number, int(digit_count)) for number in numbers.tolist()])


def _evaluate_ifelse(args: list[Argument], span: Span) -> RValue:
    arguments = bind_arguments(args, span, "test", "yes", "no", required_count=3)
    test, yes, no = (get_numeric_vector(arguments[name]) for name in ("test", "yes", "no"))
    yes_numbers, no_numbers = (np.resize(vector.numbers, test.numbers.size) for vector in (yes, no))
    numbers = np.where(np.isnan(test.numbers), np.nan, np.where(test.numbers != 0, yes_numbers, no_numbers))
    return NumericVector(numbers, test.dim)


def _evaluate_is_na(args: list[Argument], span: Span) -> RValue:
    vector = get_numeric_vector(_get_only_argument(args, span))
    return replace(vector, numbers=np.isnan(vector.numbers).astype(float), is_logical=True)


def _bind_vectors(axis: int, args: list[Argument], span: Span) -> NumericVector:
    """Evaluate rbind() for `axis` 0 or cbind() for `axis` 1. Only a scalar is recycled."""
    blocks = [_get_matrix(arg) for arg in args]
    if axis == 0:
        blocks = [block.T if get_numeric_vector(arg).dim else block for arg, block in zip(args, blocks, strict=True)]
    lengths = {len(block) for block in blocks if block.size != 1} or {1}
    if len(lengths) > 1 or not blocks:
        raise make_data_error(f"the lengths do not match: {' and '.join(map(str, sorted(lengths)))}", span)
    check_size("this array", max(lengths) * sum(block.shape[1] for block in blocks), span)
    matrix = np.hstack([np.broadcast_to(block, (max(lengths), block.shape[1])) for block in blocks])
    return _from_array(matrix if axis else matrix.T)


def _evaluate_diag(args: list[Argument], span: Span) -> RValue:
    arguments = bind_arguments(args, span, "x", "nrow")
    vector = get_numeric_vector(arguments["x"])
    if vector.dim:
        return NumericVector(np.diag(_get_matrix(_get_only_argument(args, span))))
    is_identity = len(args) == 1 and vector.numbers.size == 1
    size_argument = arguments["x"] if is_identity else arguments.get("nrow")
    size = get_counts(size_argument)[0] if size_argument else vector.numbers.size
    check_size("this array", size**2, span)
    return _from_array(np.diag(np.resize(1.0 if is_identity else vector.numbers, size)))


def _evaluate_factor(args: list[Argument], span: Span) -> RValue:
    """Return the codes of a factor of text with explicit levels. R's default order depends on the locale."""
    arguments = bind_arguments(args, span, "x", "levels")
    labels, levels = arguments["x"].value, arguments["levels"].value if "levels" in arguments else None
    if isinstance(labels, NumericVector) and levels is None:
        codes = np.unique(labels.numbers, return_inverse=True)[1] + 1.0
        return NumericVector(np.where(np.isnan(labels.numbers), np.nan, codes))
    if not (isinstance(labels, CharacterVector) and isinstance(levels, CharacterVector)):
        raise make_data_error("the order of the levels is unknown", span, 'write factor(x, levels = c("a", "b"))')
    code_by_label = {label: code for code, label in enumerate(levels.strings, 1)}
    return NumericVector(np.array([code_by_label.get(label, np.nan) for label in labels.strings], dtype=float))


def _wrap_unary(function: Callable[[Argument], object]) -> RFunction:
    return lambda args, span: _from_array(np.asarray(function(_get_only_argument(args, span))))


def _wrap_vector_function(function: Callable[[np.ndarray], np.ndarray]) -> RFunction:
    def evaluate_call(args: list[Argument], span: Span) -> RValue:
        vector = get_numeric_vector(_get_only_argument(args, span))
        if vector.dim:
            raise make_data_error(f"{span.text}() of a matrix is not supported", span)
        return NumericVector(function(vector.numbers))

    return evaluate_call


def _wrap_elementwise(function: Callable[[np.ndarray], np.ndarray]) -> RFunction:
    return lambda args, span: _apply_elementwise(function, [_get_only_argument(args, span)], span)


ELEMENTWISE_FUNCTIONS = {
    "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs, "floor": np.floor, "ceiling": np.ceil, "log10": np.log10,
    "log2": np.log2, "sin": np.sin, "cos": np.cos,
}  # fmt: skip
SUMMARY_FUNCTIONS: dict[str, Callable[..., float]] = {
    "sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "mean": np.mean, "median": np.median,
    "sd": partial(np.std, ddof=1), "var": partial(np.var, ddof=1),
}  # fmt: skip
FUNCTIONS: dict[str, RFunction] = {
    **CONSTRUCTORS,
    **{name: _wrap_elementwise(function) for name, function in ELEMENTWISE_FUNCTIONS.items()},
    **{name: partial(_evaluate_summary, function) for name, function in SUMMARY_FUNCTIONS.items()},
    "log": partial(_evaluate_with_option, lambda numbers, base=math.e: np.log(numbers) / np.log(base), "base"),
    "round": partial(_evaluate_with_option, _round_numbers, "digits"),
    "seq": _evaluate_seq,
    "seq_len": _wrap_unary(lambda arg: np.arange(get_counts(arg)[0]) + 1),
    "seq_along": _wrap_unary(lambda arg: np.arange(_get_length(arg.value)) + 1),
    "length": _wrap_unary(lambda arg: _get_length(arg.value)),
    "dim": _wrap_unary(_get_dim),
    "nrow": _wrap_unary(lambda arg: _get_dim(arg)[0]),
    "ncol": _wrap_unary(lambda arg: _get_dim(arg)[1]),
    "t": _wrap_unary(lambda arg: _get_matrix(arg).T),
    "as.matrix": _wrap_unary(_get_matrix),
    "rowSums": _wrap_unary(lambda arg: _get_matrix(arg).sum(axis=1)),
    "colSums": _wrap_unary(lambda arg: _get_matrix(arg).sum(axis=0)),
    "cumsum": _wrap_vector_function(np.cumsum),
    "diff": _wrap_vector_function(np.diff),
    "rev": _wrap_vector_function(np.flip),
    "sort": _wrap_vector_function(lambda numbers: np.sort(numbers[~np.isnan(numbers)])),
    "unique": _wrap_vector_function(lambda numbers: numbers[np.sort(np.unique(numbers, return_index=True)[1])]),
    "rbind": partial(_bind_vectors, 0),
    "cbind": partial(_bind_vectors, 1),
    "diag": _evaluate_diag,
    "ifelse": _evaluate_ifelse,
    "is.na": _evaluate_is_na,
    "factor": _evaluate_factor,
    "as.factor": _evaluate_factor,
}
