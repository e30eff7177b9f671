"""Reference semantics of every IR operation, in NumPy.

Used for constant folding during compilation. Through a stored `SerializedGraph`, it also computes data-only nodes
once per data set, so that they cost neither compilation nor gradient time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bugs2pymc.lazy_imports import special
from bugs2pymc.native import layout
from bugs2pymc.native.layout import Shape

# Heuristic: below this `|u - 1|`, use `log1p`, because rounding `u` has lost low bits of `u - 1`.
LOG1P_THRESHOLD = 0.25

ELEMENTWISE_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
    "times": np.multiply,  # IEEE multiplication: 0 * inf is NaN
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "trunc": np.trunc,
    "rint": np.rint,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "copy": lambda x: x,
    "detach": lambda x: x,
    "exp": np.exp,
    "one_minus_exp": lambda x: -np.expm1(x),
    "log": np.log,
    "log1p": np.log1p,
    "log_near_one": lambda u, excess: np.where(abs(excess) < LOG1P_THRESHOLD, np.log1p(excess), np.log(u)),
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "ndtr": special.ndtr,
    "log_ndtr": special.log_ndtr,
    "erfcx": special.erfcx,
    "erfcx_positive": special.erfcx,
    "lgamma": special.gammaln,
    "digamma": special.psi,
}
REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum}
REDUCTION_IDENTITIES = {"add": 0.0, "mul": 1.0, "max": -np.inf}
# The C library's functions, by their C names. Any other `call` is to `scipy.special`.
C_FUNCTIONS = frozenset("pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh".split())  # noqa: SIM905


def evaluate_op(op: str, args: Sequence[np.ndarray], shape: Shape, attr: Any) -> np.ndarray:
    result = ELEMENTWISE_OPS[op](*args) if op in ELEMENTWISE_OPS else _evaluate_structured(op, args, shape, attr)
    return np.asarray(result, dtype=float).reshape(shape)


def _evaluate_structured(op: str, args: Sequence[np.ndarray], shape: Shape, attr: Any) -> Any:
    match op:
        case "call":
            return getattr(np if attr in C_FUNCTIONS else special, attr)(*args)
        case "broadcast":
            return np.broadcast_to(args[0].reshape([n if k in attr else 1 for k, n in enumerate(shape)]), shape)
        case "view":
            return layout.pack_array(args[0])[layout.build_affine_addresses(shape, *attr)]
        case "gather":
            return layout.pack_array(args[0])[args[1].astype(np.intp)]
        case "concat":
            return np.concatenate([layout.pack_array(segment) for segment in args])
        case "scatter":
            memory = np.zeros(layout.compute_extent(shape))
            for values, addressing in iterate_scatter_updates(args, attr):
                index = (
                    addressing
                    if isinstance(addressing, np.ndarray)
                    else layout.build_affine_addresses(values.shape, *addressing)
                )
                np.add.at(memory, index.astype(np.intp), values)
            return layout.view_elements(memory, shape)
        case "reduce":
            return REDUCTIONS[attr[0]].reduce(args[0], axis=tuple(attr[1]))
        case "accumulate":
            kind, axis, is_reversed = attr
            flipped_axes = (axis,) if is_reversed else ()
            return np.flip(REDUCTIONS[kind].accumulate(np.flip(args[0], flipped_axes), axis=axis), flipped_axes)
        case "argsort":
            return np.argsort(args[0].reshape(attr), kind="stable")
        case "matmul":
            batch_size, row_count, inner_size, column_count = attr
            return args[0].reshape(batch_size, row_count, inner_size) @ args[1].reshape(
                batch_size, inner_size, column_count
            )
        case "spd_result":
            return args[0]
        case "loop":
            return _evaluate_loop(args, *attr)
        case "callback":
            return attr(*args)
    batch_size, n = attr
    return _map_matrices(MATRIX_FUNCTIONS[op], args[0].reshape(batch_size, n, n), shape)


def _evaluate_loop(
    args: Sequence[np.ndarray],
    iteration_count: int,
    sequence_count: int,
    state_count: int,
    input_ranges: Any,
    *body_fields: Any,
) -> np.ndarray:
    body = SerializedGraph(body_fields[0], body_fields[1], np.array(body_fields[2]))
    inputs, rows = np.zeros(sum(input_ranges[-1])), []
    carried_values = list(args[sequence_count:])
    for iteration in range(iteration_count):
        input_values = [*(x.reshape(iteration_count, -1)[iteration] for x in args[:sequence_count]), *carried_values]
        for (start, size), value in zip(input_ranges, input_values, strict=True):
            inputs[start : start + size] = value
        results = [result.flatten() for result in body.evaluate_results({}, inputs)]
        carried_values[:state_count] = results[:state_count]
        rows += results
    return np.concatenate(rows)


def iterate_scatter_updates[T](args: Sequence[T], addressings: Sequence[Any]) -> Iterator[tuple[T, Any]]:
    """Yield the values of each scatter update with their index array or their `(offset, strides)`."""
    arg_iterator = iter(args)
    for addressing in addressings:
        yield next(arg_iterator), addressing or next(arg_iterator)


def _invert_matrices(matrices: np.ndarray) -> np.ndarray:
    """Return for each matrix its flat inverse, then the sign and the logarithm of its determinant."""
    sign, log_det = np.linalg.slogdet(matrices)
    inverse = np.full_like(matrices, np.nan)
    inverse[sign != 0] = np.linalg.inv(matrices[sign != 0])
    return np.column_stack([inverse.reshape(len(matrices), -1), sign, log_det])


def _invert_from_cholesky(factors: np.ndarray) -> np.ndarray:
    inverse_factors = np.linalg.inv(factors)
    return inverse_factors.mT @ inverse_factors


MATRIX_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cholesky": np.linalg.cholesky,
    "invert_lower": lambda matrices: np.tril(np.linalg.inv(np.tril(matrices))),
    "invert": _invert_matrices,
    "invert_from_cholesky": _invert_from_cholesky,
}


def _map_matrices(function: Callable[[np.ndarray], np.ndarray], matrices: np.ndarray, shape: Shape) -> np.ndarray:
    """Apply `function` to each matrix. A matrix that raises `LinAlgError` gives NaN."""
    with suppress(np.linalg.LinAlgError):
        return function(matrices)
    results = np.full(shape, np.nan).reshape(len(matrices), -1)
    for result, matrix in zip(results, matrices, strict=True):
        with suppress(np.linalg.LinAlgError):
            result[:] = function(matrix[None]).ravel()
    return results


@dataclass(frozen=True)
class SerializedGraph:
    """Serialized IR: instructions `(op, argument indices, shape, attr)`, and the indices of the results."""

    instructions: Sequence[tuple[str, Sequence[int], Shape, Any]]
    result_indices: Sequence[int]
    constants: np.ndarray  # the values of all `const` instructions, whose attr is an offset into this array

    def evaluate_results(self, data: Mapping[str, np.ndarray], inputs: np.ndarray | None = None) -> list[np.ndarray]:
        last_use = {arg: index for index, instruction in enumerate(self.instructions) for arg in instruction[1]}
        last_use.update(dict.fromkeys(self.result_indices, -1))
        values: dict[int, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for index, (op, args, shape, attr) in enumerate(self.instructions):
                if op == "data":
                    values[index] = np.asarray(data[attr], dtype=float).reshape(shape)
                elif op in ("const", "input"):
                    source = self.constants if op == "const" else inputs
                    assert source is not None
                    values[index] = source[attr : attr + int(np.prod(shape))].reshape(shape)
                else:
                    values[index] = evaluate_op(op, [values[arg] for arg in args], tuple(shape), attr)
                for arg in args:
                    if last_use[arg] == index:
                        values.pop(arg, None)
        return [values[index] for index in self.result_indices]
