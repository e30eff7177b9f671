"""Assigns buffer offsets to nodes, in the tables shared by all threads or in the per-thread workspace."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bugs2pymc.native import layout
from bugs2pymc.native.ir import Node
from bugs2pymc.native.layout import BLOCK_DOUBLES

OVERREAD_DOUBLES = 4 * BLOCK_DOUBLES  # vector reads that start in the last array end within this margin
HEADER_DOUBLES = BLOCK_DOUBLES  # a workspace starts with the address of the tables

# Table kinds: a node is stored as doubles, or as 32-bit addresses for a gather or a scatter.
VALUE_TABLE, GATHER_TABLE, SCATTER_TABLE = "values", "gather", "scatter"
type TableDescriptor = tuple[
    int, str, int
]  # offset in doubles, kind, and for a scatter the address that padding adds to


def round_up_to_block(size: int) -> int:
    return -(-size // BLOCK_DOUBLES) * BLOCK_DOUBLES


class Arena:
    """Allocates aligned buffers of doubles, with one free list per size."""

    def __init__(self, start: int = 0) -> None:
        self.end = start
        self._free_lists: dict[int, list[int]] = defaultdict(list)

    def allocate_buffer(self, size: int) -> int:
        if self._free_lists[size]:
            return self._free_lists[size].pop()
        start = round_up_to_block(self.end) if size > 1 else self.end
        self.end = start + size
        return start

    def free_buffer(self, start: int, size: int) -> None:
        self._free_lists[size].append(start)


class TableAllocator:
    """Assigns table offsets to the nodes that depend only on the data."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.offsets: dict[tuple[Node, str, int], int] = {}

    def get_offset(self, node: Node, kind: str = VALUE_TABLE, padding_address: int = 0) -> int:
        key = (node, kind, padding_address)
        if key not in self.offsets:
            size = layout.compute_capacity(node.shape)
            self.offsets[key] = self.arena.allocate_buffer(size if kind == VALUE_TABLE else -(-size // 2))
        return self.offsets[key]


def allocate_aligned(size: int) -> np.ndarray:
    """Return at least `size` zeros, aligned to a cache line."""
    unaligned_buffer = np.zeros(size + OVERREAD_DOUBLES + BLOCK_DOUBLES)
    return unaligned_buffer[-unaligned_buffer.ctypes.data // 8 % BLOCK_DOUBLES :]


def fill_tables(size: int, tables: Sequence[TableDescriptor], values: Sequence[np.ndarray]) -> np.ndarray:
    memory = allocate_aligned(size)
    for (offset, kind, padding_address), value in zip(tables, values, strict=True):
        target = memory[offset:] if kind == VALUE_TABLE else memory[offset:].view(np.int32)
        capacity = layout.compute_capacity(value.shape)
        # Padding repeats a real element to avoid slow special cases; scatter padding targets `padding_address`.
        target[:capacity] = padding_address if kind == SCATTER_TABLE else value.flat[0]
        layout.view_elements(target, value.shape)[...] = value
    return memory
