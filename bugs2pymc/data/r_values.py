"""R values, and the constructor functions that R and WinBUGS data files use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bugs2pymc.data.entries import MAX_DIMENSIONS, check_size
from bugs2pymc.errors import BugsError, Span, make_error
from bugs2pymc.syntax.r_arguments import match_arguments


@dataclass(frozen=True, slots=True)
class NumericVector:
    """Numbers in source order. `notation` records how `dim` was written, which indicates row- or column-major order."""

    numbers: np.ndarray
    dim: tuple[int, ...] | None = None
    notation: str = ""  # ".Data"; ".Dim" if there is no `.Data`; "" for R-only notation
    is_logical: bool = False  # whether it is the result of a comparison, and so a mask when used as an index


@dataclass(frozen=True, slots=True)
class CharacterVector:
    strings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    value: "RValue"
    span: Span


@dataclass(frozen=True, slots=True)
class RList:
    members: tuple[Argument, ...] = field(default=())
    is_frame: bool = False


type RValue = NumericVector | CharacterVector | RList
type RFunction = Callable[[list[Argument], Span], RValue]

NULL = NumericVector(np.empty(0))


def make_data_error(message: str, span: Span, help: str = "") -> BugsError:
    return make_error("bad-data", message, span, help=help)


def bind_arguments(
    args: list[Argument], call_span: Span, *parameter_names: str, required_count: int = 1
) -> dict[str, Argument]:
    arguments = match_arguments(args, call_span, parameter_names, "bad-data", "put several values in c(...)")
    for name in parameter_names[:required_count]:
        if name not in arguments:
            raise make_data_error(f"{call_span.text}() needs the argument {name}", call_span)
    return arguments


def get_numeric_vector(arg: Argument) -> NumericVector:
    if not isinstance(arg.value, NumericVector):
        raise make_data_error("expected numbers here", arg.span)
    return arg.value


def _get_numbers(arg: Argument) -> np.ndarray:
    return get_numeric_vector(arg).numbers


def _are_counts(numbers: np.ndarray) -> bool:
    return bool((np.isfinite(numbers) & (numbers >= 0) & (numbers == np.round(numbers))).all())


def get_counts(arg: Argument, max_length: int = 1) -> tuple[int, ...]:
    numbers = _get_numbers(arg)
    if not 1 <= numbers.size <= max_length or not _are_counts(numbers):
        raise make_data_error(
            f"expected {'a non-negative integer' if max_length == 1 else 'non-negative integers'}", arg.span
        )
    counts = tuple(int(number) for number in numbers)
    check_size("this array", math.prod(max(count, 1) for count in counts), arg.span)
    return counts


def _make_array(numbers: np.ndarray, dim: tuple[int, ...], span: Span, notation: str = "") -> NumericVector:
    if numbers.size != math.prod(dim):
        expected_size = f"{' x '.join(map(str, dim))} need {math.prod(dim)}"
        raise make_data_error(
            f"there are {numbers.size} values, but the dimensions {expected_size}", span, "write NA for a missing value"
        )
    return NumericVector(numbers, dim, notation)


def _evaluate_c(args: list[Argument], call_span: Span) -> RValue:
    if args and all(isinstance(arg.value, RList) for arg in args):
        return RList(tuple(member for arg in args if isinstance(arg.value, RList) for member in arg.value.members))
    if any(isinstance(arg.value, CharacterVector) for arg in args):
        return CharacterVector(
            tuple(s for arg in args for s in (arg.value.strings if isinstance(arg.value, CharacterVector) else ("",)))
        )
    return NumericVector(np.concatenate([NULL.numbers, *map(_get_numbers, args)]))


def _evaluate_structure(args: list[Argument], call_span: Span) -> RValue:
    attributes = {arg.name: arg for arg in args}
    data_argument = attributes.get(".Data") or attributes.get("")
    if data_argument is None:
        raise make_data_error(
            "structure() has no values", call_span, "write structure(.Data = c(...), .Dim = c(rows, columns))"
        )
    for arg in args:
        is_misspelled = arg.name.lower().lstrip(".") in ("", "dim", "dims", "data") and arg.name not in ("dim", ".Dim")
        if is_misspelled and arg is not data_argument:
            raise make_data_error("expected .Dim = c(rows, columns) here", arg.span)
    value = data_argument.value
    if isinstance(value, RList):
        names, class_attribute = attributes.get(".Names") or attributes.get("names"), attributes.get("class")
        if names and isinstance(names.value, CharacterVector):
            named_members = zip(value.members, names.value.strings, strict=False)
            value = RList(tuple(replace(member, name=name) for member, name in named_members))
        return replace(
            value,
            is_frame=bool(
                class_attribute
                and isinstance(class_attribute.value, CharacterVector)
                and "data.frame" in class_attribute.value.strings
            ),
        )
    dim = attributes.get("dim") or attributes.get(".Dim")
    if dim is None or isinstance(value, CharacterVector):
        return value
    notation = data_argument.name or (".Dim" if dim.name == ".Dim" else "")
    return _make_array(value.numbers, get_counts(dim, MAX_DIMENSIONS), dim.span, notation)


def _fill_array(data_argument: Argument, dim: tuple[int, ...], call_span: Span) -> NumericVector:
    """Return an array of shape `dim`. A scalar is recycled, as in matrix(NA, 3, 2); any other mismatch is an error."""
    numbers = _get_numbers(data_argument)
    check_size("this array", math.prod(dim), call_span)
    return _make_array(np.repeat(numbers, math.prod(dim)) if numbers.size == 1 else numbers, dim, call_span)


def _evaluate_matrix(args: list[Argument], call_span: Span) -> RValue:
    arguments = bind_arguments(args, call_span, "data", "nrow", "ncol", "byrow", "dimnames")
    size = _get_numbers(arguments["data"]).size
    row_count, column_count = (get_counts(arguments[name])[0] if name in arguments else 0 for name in ("nrow", "ncol"))
    row_count = row_count or math.ceil(size / (column_count or 1))
    column_count = column_count or math.ceil(size / (row_count or 1))
    matrix = _fill_array(arguments["data"], (row_count, column_count), call_span)
    if "byrow" in arguments and get_counts(arguments["byrow"])[0]:
        return replace(matrix, numbers=matrix.numbers.reshape(row_count, column_count).ravel("F"))
    return matrix


def _evaluate_array(args: list[Argument], call_span: Span) -> RValue:
    arguments = bind_arguments(args, call_span, "data", "dim", "dimnames")
    if "dim" not in arguments:
        return arguments["data"].value
    return _fill_array(arguments["data"], get_counts(arguments["dim"], MAX_DIMENSIONS), call_span)


def _evaluate_rep(args: list[Argument], call_span: Span) -> RValue:
    arguments = bind_arguments(args, call_span, "x", "times", "length.out", "each")
    numbers = _get_numbers(arguments["x"])
    each = get_counts(arguments["each"])[0] if "each" in arguments else 1
    check_size("this array", numbers.size * each, call_span)
    numbers = np.repeat(numbers, each)
    if "length.out" in arguments and numbers.size:
        return NumericVector(np.resize(numbers, get_counts(arguments["length.out"])))
    if "times" not in arguments:
        return NumericVector(numbers)
    times = _get_numbers(arguments["times"])
    if times.size == numbers.size and _are_counts(times):
        check_size("this array", times.sum(), call_span)
        return NumericVector(np.repeat(numbers, times.astype(int)))
    (repeat_count,) = get_counts(arguments["times"])
    check_size("this array", numbers.size * repeat_count, call_span)
    return NumericVector(np.tile(numbers, repeat_count))


def _evaluate_data_frame(args: list[Argument], call_span: Span) -> RValue:
    """Return a frame whose scalars are recycled to the number of rows. A bare variable names its column."""
    row_count = max((_count_rows(arg.value) for arg in args), default=0)
    check_size("this data frame", row_count * len(args), call_span)
    columns = []
    for arg in args:
        value = arg.value
        if isinstance(value, NumericVector) and value.numbers.size == 1:
            value = NumericVector(np.repeat(value.numbers, row_count))
        elif isinstance(value, NumericVector) and _count_rows(value) != row_count:
            raise make_data_error(f"this column has {_count_rows(value)} rows, but another has {row_count}", arg.span)
        if arg.name != "stringsAsFactors":
            columns.append(Argument(arg.name or arg.span.text, value, arg.span))
    return RList(tuple(columns), is_frame=True)


def _count_rows(value: RValue) -> int:
    if isinstance(value, NumericVector):
        return value.dim[0] if value.dim else value.numbers.size
    return len(value.strings) if isinstance(value, CharacterVector) else 0


def _evaluate_numeric(args: list[Argument], call_span: Span) -> RValue:
    return NumericVector(np.zeros(get_counts(bind_arguments(args, call_span, "length")["length"])))


def _evaluate_as_numeric(args: list[Argument], call_span: Span) -> RValue:
    return NumericVector(_get_numbers(bind_arguments(args, call_span, "x")["x"]))


CONSTRUCTORS: dict[str, RFunction] = {
    "c": _evaluate_c,
    "list": lambda args, call_span: RList(tuple(args)),
    "data.frame": _evaluate_data_frame,
    "structure": _evaluate_structure,
    "matrix": _evaluate_matrix,
    "array": _evaluate_array,
    "rep": _evaluate_rep,
    "numeric": _evaluate_numeric,
    "integer": _evaluate_numeric,
    "logical": _evaluate_numeric,
    "character": lambda args, call_span: CharacterVector(()),
    "as.numeric": _evaluate_as_numeric,
    "as.vector": _evaluate_as_numeric,
    "as.double": _evaluate_as_numeric,
    "as.integer": lambda args, call_span: NumericVector(
        np.trunc(_get_numbers(bind_arguments(args, call_span, "x")["x"]))
    ),
}
