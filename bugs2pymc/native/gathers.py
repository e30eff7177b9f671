"""Code generation for gathers and scatter-adds at computed addresses."""

from collections.abc import Sequence

from bugs2pymc.native.layout import BLOCK_DOUBLES
from bugs2pymc.native.llvm import Value

# Heuristic: more copies shorten the store-to-load dependency chain, but each must be cleared and summed.
SCATTER_COPY_COUNT = 4


def gather(source: Value, addresses: Sequence[Value]) -> Value:
    """Emit a vector of scalar loads, which measured three times as fast as the gather instruction."""
    if len(addresses) == 1:
        return source[addresses[0]]
    result = source.function.make_constant(0, lanes=len(addresses))
    for lane, address in enumerate(addresses):
        result = result.emit_instruction(f"insertelement {result}, {source[address]}, i64 {lane}")
    return result


def scatter_add(out: Value, values: Value, addresses: Value, count: Value, copy_stride: Value) -> None:
    """Emit the addition of `count` values, a multiple of `BLOCK_DOUBLES`, to `out` at `addresses`.

    Most index tables are sorted or consist of runs, so each block is first tested for equal or consecutive addresses.
    Repeated additions to one address stall on memory, so adjacent values go to separate copies of `out`, `copy_stride`
    apart, which the caller sums. With `copy_stride` 0 there is one copy.
    """
    function = out.function
    copies = [out + copy_stride * k for k in range(SCATTER_COPY_COUNT)]

    def emit_increment(target: Value, value: Value) -> None:
        target.store(target.load(lanes=value.lanes) + value)

    with function.emit_for(0, count, BLOCK_DOUBLES) as start:
        table, terms = addresses.offset_pointer(start, "i32"), values + start
        first_address = table.load("i32")
        relative_addresses = table.load("i32", BLOCK_DOUBLES) - first_address.splat(BLOCK_DOUBLES)
        with function.emit_if_else(relative_addresses.compare_not_equal(0).any()) as begin_equal_branch:
            with function.emit_if_else(
                relative_addresses.compare_not_equal(function.make_index_vector(range(BLOCK_DOUBLES))).any()
            ) as begin_consecutive_branch:
                for k in range(BLOCK_DOUBLES):
                    emit_increment(
                        copies[k % SCATTER_COPY_COUNT] + table.offset_pointer(k, "i32").load("i32"), terms[k]
                    )
                begin_consecutive_branch()
                emit_increment(out + first_address, terms.load(lanes=BLOCK_DOUBLES))
            begin_equal_branch()
            emit_increment(out + first_address, terms.load(lanes=BLOCK_DOUBLES).reduce_lanes(Value.__add__))
